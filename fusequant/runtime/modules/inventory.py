"""Which kernels a quantized layer needs. They are found by running its back end on meta tensors, so none is missed."""

from types import ModuleType

import torch

from fusequant.kernels import dispatch
from fusequant.kernels.cuda.jit import compiler
from fusequant.kernels.cuda.quant import elementwise
from fusequant.kernels.cuda.support import FAMILIES
from fusequant.kernels.formats import AMAX_FLOORS, Weight
from fusequant.runtime.modules.base import QuantModule
from fusequant.runtime.modules.block_diagonal import QuantBlockDiagonal
from fusequant.runtime.modules.experts import QuantExperts
from fusequant.runtime.modules.linear import QuantLinear
from fusequant.runtime.modules.mlp import QuantMLP
from fusequant.runtime.packed_weight import PackedWeight


def _empty(*shape: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _rehearse_packing(weight: PackedWeight, dtype: torch.dtype) -> None:
    if weight.tensor_scale is None:
        codes, scales = (part.view(-1, part.shape[-1]) for part in weight.part())
        values = _empty(len(codes), weight.shape[-1], dtype=dtype)
        elementwise.cast(values, weight.format, AMAX_FLOORS[weight.format.element], codes, scales)


def _rehearse_forward(backend: ModuleType, module: QuantModule, dtype: torch.dtype) -> None:
    """One token is enough: a layer's first call prepares the kernels for every count."""
    activations = module.scheme.activations
    if isinstance(module, QuantLinear):
        backend.linear(_empty(1, module.in_features, dtype=dtype), module.weight.part(), module.bias, activations)
    elif isinstance(module, QuantBlockDiagonal):
        for weight in (module.weight.part(), *(Weight.of(*part, module.weight.format) for part in module.groups()[:1])):
            backend.linear(_empty(1, module.in_features, dtype=dtype), weight, None, activations)
    elif isinstance(module, QuantMLP):
        x, gate_up, down = _empty(1, module.hidden_size, dtype=dtype), module.gate_up.part(), module.down.part()
        backend.mlp(x, gate_up, module.gate_up_bias, down, module.down_bias, activations, module.clamp)
    elif isinstance(module, QuantExperts):
        x, gate_up, down = _empty(1, module.hidden_size, dtype=dtype), module.gate_up.part(), module.down.part()
        for router_dtype in (dtype, torch.float32):
            routes = _empty(1, 1, dtype=torch.int64), _empty(1, 1, dtype=router_dtype)
            backend.experts(x, *routes, gate_up, down, activations, module.clamp)


def programs_of(module: QuantModule, dtype: torch.dtype, arch: str) -> list[compiler.Program]:
    """What it takes to pack the weights of this meta module from `dtype`, and to run it on input of that dtype."""
    with compiler.listing(arch) as programs:
        for weight in module._weights():
            _rehearse_packing(weight, dtype)
        if module._obstacle(dtype) is None:
            _rehearse_forward(dispatch.BACKENDS[FAMILIES[arch]], module, dtype)
    return programs
