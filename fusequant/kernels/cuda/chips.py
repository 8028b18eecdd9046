"""The GPUs that have kernels, by their compile target. Choices read a chip's row, and never its name."""

from typing import NamedTuple

HOPPER = "sm_90a"


class Chip(NamedTuple):
    backend: str
    shared_bytes: int  # that one thread block may have
    xorsign: bool = True  # minima and maxima of magnitudes
    fp8: bool = True  # conversions and products
    tma: bool = True  # and what came with it: dependent launch, and BF16's own multiplication and conversions
    wgmma: bool = False
    e2m1_conversions: bool = False
    tensor_memory: bool = False  # and tcgen05's block-scaled products
    block_scaled_mma: bool = False  # a warp's own
    torch_scaled_mm: bool = False  # torch's block-scaled GEMM runs on it
    torch_grouped_mm: bool = False  # and its grouped one
    runs_on: str | None = None  # the GPU that acts as this chip


_LARGE, _SMALL = 227 * 1024, 99 * 1024
_SM_10X = Chip("blackwell", _LARGE, e2m1_conversions=True, torch_scaled_mm=True)
_SM_12X = _SM_10X._replace(shared_bytes=_SMALL)

CHIPS = {
    "sm_80": Chip("ampere", 163 * 1024, xorsign=False, fp8=False, tma=False),  # A100
    "sm_86": Chip("ampere", _SMALL, fp8=False, tma=False),  # RTX 30, A10, A40
    "sm_89": Chip("ampere", _SMALL, tma=False),  # Ada: RTX 40, L4, L40
    HOPPER: Chip("hopper", _LARGE, wgmma=True),  # H100, H200
    "sm_100a": _SM_10X._replace(tensor_memory=True, torch_grouped_mm=True),  # B200
    "sm_103a": _SM_10X._replace(tensor_memory=True),  # B300
    "sm_110a": _SM_10X._replace(tensor_memory=True),  # Thor
    "sm_120a": _SM_12X._replace(block_scaled_mma=True),  # RTX 50, RTX PRO
    "sm_121a": _SM_12X._replace(block_scaled_mma=True),  # GB10
}
# For a family's later cards. They leave out our block-scaled GEMMs, whose faults could be hangs.
PORTABLE = {"sm_100f": _SM_10X, "sm_110f": _SM_10X, "sm_120f": _SM_12X}
TARGETS = CHIPS | PORTABLE


def on_hopper(arch: str) -> str:
    """The name under which a Hopper acts as this chip."""
    return arch if arch == HOPPER else f"{arch} on {HOPPER}"


def chip_of(arch: str) -> Chip:
    """A Hopper that acts as another chip keeps that chip's row, less the instructions that only Blackwell has."""
    name, _, host = arch.partition(" on ")
    chip = TARGETS[name]
    return Chip(chip.backend, chip.shared_bytes, chip.xorsign, chip.fp8, chip.tma, runs_on=host) if host else chip


def is_known(arch: str) -> bool:
    return arch.partition(" on ")[0] in TARGETS


def own_target(major: int, minor: int) -> str:
    return f"sm_{major}{minor}{'a' if major >= 9 else ''}"


def target_for(major: int, minor: int) -> str | None:
    """A GPU's own target, or else the newest whose machine code it runs."""
    earlier = (f"sm_{major}{each}{suffix}" for each in range(minor, -1, -1) for suffix in ("", "f"))
    return next((arch for arch in (own_target(major, minor), *earlier) if arch in TARGETS), None)


def code_target(arch: str) -> str:
    """What the machine code is for."""
    return chip_of(arch).runs_on or arch


def ptx_target(arch: str) -> str:
    """What the PTX is for. An earlier chip's runs on a Hopper too."""
    return code_target(arch) if chip_of(arch).tma else arch.partition(" on ")[0]
