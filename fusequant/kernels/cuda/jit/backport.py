"""Rewrites a traced kernel for a chip before Hopper, so that no kernel's own source has to know of those."""

from pathlib import Path
from typing import Any

from tilelang import tvm

from fusequant.kernels.cuda.chips import Chip

_DEPENDENT_LAUNCH = ("tl.pdl_trigger", "tl.pdl_sync")
_SOURCE = "pragma_import_c"


def _header(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def backport(function: Any, chip: Chip) -> Any:
    """Without dependent launch, and with headers that stand in for the instructions that the chip lacks."""
    tirx, before, after = tvm.tirx, "" if chip.fp8 else _header("before_fp8.cuh"), _header("before_hopper.cuh")

    def rewritten(node: Any) -> Any:
        if isinstance(node, tirx.Evaluate):
            is_launch = isinstance(node.value, tirx.Call) and node.value.op.name in _DEPENDENT_LAUNCH
            return tirx.Evaluate(0) if is_launch else None
        if _SOURCE not in node.annotations:
            return None
        annotations = {**node.annotations, _SOURCE: before + str(node.annotations[_SOURCE]) + after}
        parts = node.iter_vars, node.reads, node.writes, node.name_hint, node.body, node.init
        return tirx.SBlock(*parts, node.alloc_buffers, node.match_buffers, annotations)

    body = tirx.stmt_functor.ir_transform(function.body, None, rewritten, ["tirx.Evaluate", "tirx.SBlock"])
    # Arguments may overlap. TileLang assumes that they don't, unless a kernel has dependent launch.
    pointers = [buffer.data for buffer in function.buffer_map.values()]
    return function.with_body(body).with_attr("tl.non_restrict_params", pointers)
