"""The gradients of random directions of an attention's output, at the outputs of its projections."""

import contextlib
import functools

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from fusequant.models.calibration.layerwise import Stepper

_LONGEST = 2048  # tokens in a row. Every head's scores are kept, which for V3 takes 4 GB at this length.


def probe(
    stepper: Stepper, attention: str, linears: dict[str, tuple[Tensor, Tensor | None]]
) -> dict[str, list[Tensor]]:
    """`linears` has the weight and bias of each target that is still to be rounded. Each batch gets one probe.

    A target with no gradient, such as a sparse attention's indexer, is left out.
    """
    if stepper.batches[0].shape[1] > _LONGEST:
        return {}
    outputs: dict[str, Tensor] = {}

    def linear(name: str, x: Tensor) -> Tensor:
        output = F.linear(x, *linears[name]).requires_grad_()
        outputs.setdefault(name, output)
        return output.clone()  # the caller may change it in place

    found: dict[str, list[Tensor]] = {name: [] for name in linears}
    generator = torch.Generator(stepper.device).manual_seed(0)
    stand_ins = {name: functools.partial(linear, name) for name in linears}
    # A GPU's fused attention sums its gradients in no fixed order, and a resumed run must write the same bytes.
    with (
        torch.enable_grad(),
        torch.autograd.set_multithreading_enabled(False),  # its own thread would warn that it has no CUDA context
        contextlib.nullcontext() if stepper.device.type == "cpu" else sdpa_kernel(SDPBackend.MATH),
    ):
        for batch, copies in enumerate(stepper.batches):
            outputs.clear()
            output = tree_leaves(stepper.output_of(attention, batch, stand_ins))[0]
            direction = torch.randn(output.shape, generator=generator, device=output.device, dtype=output.dtype)
            gradients = torch.autograd.grad(output, list(outputs.values()), direction, allow_unused=True)
            for name, gradient in zip(outputs, gradients, strict=True):
                if gradient is not None and gradient.shape[:-1].numel() == copies.numel() // stepper.copies:
                    found[name].append(gradient.reshape(1, -1, copies.shape[1], gradient.shape[-1]))
    return {name: each for name, each in found.items() if len(each) == len(stepper.batches)}
