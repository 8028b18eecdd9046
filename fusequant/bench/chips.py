"""Full-size DeepSeek-V2-Lite in `fp8`, in tokens a second, on a Hopper that acts as each other chip."""

import functools
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

import fusequant as fq
from fusequant.bench.model import packed_v2_lite, prompt_of
from fusequant.bench.timing import decode_rate, prefill_rate
from fusequant.errors import FuseQuantError
from fusequant.kernels import dispatch
from fusequant.kernels.cuda.chips import HOPPER
from fusequant.kernels.cuda.jit.compiler import ACT_AS

_CHIPS = HOPPER, "sm_100a", "sm_120a", "sm_89", "sm_86", "sm_80"  # on a Hopper, each other chip is one of these
_NEW_TOKENS = 64


@torch.no_grad()
def _rates(arch: str) -> dict[str, float]:
    os.environ[ACT_AS] = arch
    torch.manual_seed(0)
    model = packed_v2_lite("fp8")
    with fq.set_decoder("fused"):
        rates = {f"batch {batch}": decode_rate(model, prompt_of(batch, 128), _NEW_TOKENS) for batch in (1, 32)}
        rates["prefill of 4,096"] = prefill_rate(functools.partial(fq.generate, model), prompt_of(1, 4096))
    if fallback := dispatch.choose(model.device).fallback:
        raise FuseQuantError(f"as {arch}, {fallback}")
    return rates


def measure() -> Iterator[dict[str, Any]]:
    """A GPU's chip is found once, so each gets a process."""
    rates = {}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for arch in _CHIPS:
            own = rates[arch] = pool.submit(_rates, arch).result()
            yield {"as": arch, **own, **{f"{work} / Hopper's": own[work] / rates[HOPPER][work] for work in own}}
