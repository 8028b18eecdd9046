"""What the Hopper back end can run. Each function returns the obstacle, or None."""

import torch

from fusequant.kernels.cuda import compiler, packs
from fusequant.kernels.cuda.specs import MAX_EXPERTS
from fusequant.kernels.formats import Format

_WIDEST_HELD_ROW = 1 << 17


def device_obstacle(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"the tensors are on {device}, not on a Hopper GPU"
    major, minor = torch.cuda.get_device_capability(device)
    if torch.version.hip or (major, minor) != (9, 0):
        packs.chosen(f"sm_{major}{minor}{'a' if major >= 9 else ''}")  # refuses a pack for another GPU
        return f"{torch.cuda.get_device_name(device)} is not a Hopper GPU"
    return compiler.missing_runtime() or (None if packs.chosen(compiler.ARCH) else compiler.missing_toolchain())


def format_obstacle(fmt: Format) -> str | None:
    return f"Hopper has no kernel that casts to {fmt}" if fmt.scale == "e4m3" else None


def row_obstacle(width: int) -> str | None:
    """For the operators that hold a whole row on chip."""
    return f"the Hopper kernels hold rows of at most {_WIDEST_HELD_ROW} values" if width > _WIDEST_HELD_ROW else None


def layer_obstacle(weights: Format, activations: Format | None, widths: tuple[int, ...], experts: int) -> str | None:
    """For a layer whose products sum over `widths`."""
    formats = ((weights, (128, 128)), (activations, (1, 128)))
    if not all(f and f.element == "e4m3" and f.block == block and f.scale in ("fp32", "pow2") for f, block in formats):
        return f"Hopper has no kernel for {weights} weights with {activations or 'unquantized'} activations"
    if any(width % 16 for width in widths):
        return "the Hopper kernels need input widths that are multiples of 16"
    if experts > MAX_EXPERTS:
        return f"the Hopper kernels take at most {MAX_EXPERTS} experts"
    return None
