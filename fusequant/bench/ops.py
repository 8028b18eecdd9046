"""Operators on BF16 rows of 7168, in GB/s of bytes read and written, and host time a call in µs."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

import fusequant as fq
from fusequant.bench.compare import check_close, tensors_of
from fusequant.bench.operator_cases import CASES, Case
from fusequant.bench.timing import Inputs, copies, graph_us, wall_us
from fusequant.kernels.tilelang_jit import quiet_tilelang
from fusequant.models.progress import progress

WIDTH, MANY_ROWS = 7168, 8192


def make_inputs(case: Case, rows: int) -> Inputs:
    count = copies(rows * WIDTH)
    return [case.inputs(torch.randn(rows, WIDTH, device="cuda", dtype=torch.bfloat16)) for _ in range(count)]


def _checked_bytes(case: Case, arguments: Any) -> int:
    """Compare with the reference, and count the bytes that the call must move."""
    with fq.set_backend("reference"):
        expected = tensors_of(case.call(fq.ops, *tree_map(torch.clone, arguments)))
    for actual, wanted in zip(tensors_of(case.call(fq.ops, *arguments)), expected, strict=True):
        check_close(case.name, actual, wanted, 0 if case.exact else 2e-3)
    return sum(tensor.nbytes for tensor in (*tree_leaves(arguments), *expected))


@functools.cache
def _tile_kernels() -> Any:
    try:
        import tile_kernels.config
        import tile_kernels.quant
    except ImportError:
        print("tile-kernels is not installed, so its columns stay empty", file=sys.stderr)
        return None
    return tile_kernels


def _best_of_tile_kernels(case: Case, clock: Callable[..., float], inputs: Inputs) -> float | None:
    """Its dependent launch is a setting, so it gets the better of both."""
    peer = _tile_kernels()
    if peer is None:
        return None
    call = functools.partial(case.call, peer.quant)
    # Its unpack copies constants from the host, which a graph can't capture.
    clock = wall_us if case.name.startswith("unpack") else clock
    times = []
    for dependent_launch in (True, False):
        peer.config.set_pdl(dependent_launch)
        with quiet_tilelang():
            times.append(clock(call, inputs))
    return min(times)


def _row(case: Case, rows: int) -> dict[str, Any]:
    inputs, call = make_inputs(case, rows), functools.partial(case.call, fq.ops)
    kilobytes = _checked_bytes(case, inputs[0]) / 1e3

    def side_by_side(clock: Callable[..., float]) -> tuple[float, float | None]:
        """The better of two, as for the peer."""
        first, peer = clock(call, inputs), _best_of_tile_kernels(case, clock, inputs)
        return min(first, clock(call, inputs)), peer

    ours, theirs = side_by_side(graph_us)
    host, their_host = (None, None) if rows == MANY_ROWS else side_by_side(wall_us)
    torch.compiler.reset()
    plain = torch.compile(case.plain, dynamic=False, fullgraph=True)
    compiled = min(graph_us(plain, inputs) for _ in range(2))
    return {
        "operator": case.name,
        "rows": rows,
        "fusequant": kilobytes / ours,
        "tile-kernels": theirs and kilobytes / theirs,
        "torch.compile": kilobytes / compiled,
        "× tile-kernels": theirs and theirs / ours,
        "× torch.compile": compiled / ours,
        "host": host,
        "tile-kernels host": their_host,
    }


def measure() -> list[dict[str, Any]]:
    work = [(case, MANY_ROWS) for case in CASES] + [(case, case.few_rows) for case in CASES]
    return [_row(case, rows) for case, rows in progress(work, "Operators")]
