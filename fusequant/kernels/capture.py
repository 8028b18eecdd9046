"""Inside a graph capture the host can't read a result, so shapes must be fixed and no check may wait for one."""

import torch
from torch import Tensor

from fusequant.kernels import npu


def is_capturing(place: Tensor | torch.device) -> bool:
    device = place.device if isinstance(place, Tensor) else place
    if npu.is_npu(device):
        return npu.runtime().npu.is_current_stream_capturing()
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
