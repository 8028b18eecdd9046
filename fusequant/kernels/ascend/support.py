"""What the Ascend back end needs of a machine."""

import os
import shutil

import torch

from fusequant.errors import FuseQuantError
from fusequant.kernels import npu
from fusequant.kernels.tilelang_jit import missing_runtime

_NAMES_OF_THE_950 = ("Ascend950", "Ascend910_95")  # the second is from early releases of CANN


def missing_torch_npu() -> str | None:
    try:
        npu.runtime()
    except (ImportError, OSError, RuntimeError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch_npu":
            release = torch.__version__.split("+")[0]
            return f"torch_npu is not installed; install CANN, and then `pip install torch-npu=={release}`"
        return f"torch_npu can't be imported ({error}); install CANN and source its set_env.sh"
    return None


def missing_toolchain() -> str | None:
    """Looks where TileLang does."""
    home = os.environ.get("BISHENG_HOME")
    if not shutil.which("bisheng") and not (home and os.path.isfile(os.path.join(home, "bin", "bisheng"))):
        return "CANN's compiler, bisheng, was not found; source CANN's set_env.sh, or set BISHENG_HOME"
    return missing_runtime()


def device_unsupported_reason(device: torch.device) -> str | None:
    """Raises for an older NPU, on which even the reference can't run."""
    if unsupported_reason := missing_torch_npu():
        return unsupported_reason
    if not npu.is_npu(device):
        return f"the tensors are on {device}, not on an NPU"
    name = npu.properties(device).name
    if not name.startswith(_NAMES_OF_THE_950):
        raise FuseQuantError(
            f"{device} is an {name}, but fusequant needs an Ascend 950: the 910B, the 910C and earlier NPUs have no "
            "FP8 or FP4. Run the model on the CPU, or unquantized"
        )
    return missing_toolchain()
