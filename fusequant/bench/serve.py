"""Requests of mixed lengths, so many at a time: full-size V2-Lite in fp8 on a GPU, and a tiny one on a CPU."""

import functools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer, models
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import (
    AutoModelForCausalLM,
    ContinuousBatchingConfig,
    DeepseekV2Config,
    GenerationConfig,
    PreTrainedTokenizerFast,
)

import fusequant as fq
from fusequant.bench.model import V2_LITE, patched_copy, random_v2_lite
from fusequant.bench.timing import Clock
from fusequant.models.families.layers import Stock
from fusequant.models.serving.engine import Engine
from fusequant.models.serving.request import Request, SamplingParams
from fusequant.models.serving.runner import Limits


class Workload(NamedTuple):
    """Lengths are log-uniform between their bounds."""

    requests: int
    at_a_time: int
    prompt: tuple[int, int]
    answer: tuple[int, int]


ON_A_GPU, ON_A_CPU = Workload(512, 64, (32, 1024), (16, 512)), Workload(128, 16, (8, 256), (4, 128))
_TINY = V2_LITE | {"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 512, "moe_intermediate_size": 128}
_TINY |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "kv_lora_rank": 64}
_TINY |= {"n_routed_experts": 8, "num_experts_per_tok": 2}
_GREEDY = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
# A whole batch takes the stock model over a minute on an H100. Cutting answers spares it padding, and so flatters it.
_STOCK_BATCHES, _STOCK_TOKENS = 2, 128
# Without cuDNN, which may plan anew for each length that it meets, and so slow the stock model.
_UNPLANNED_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _Job(NamedTuple):
    prompt: list[int]
    new_tokens: int


class _Times(NamedTuple):
    sent: float
    first_token: float
    last_token: float


def _jobs(work: Workload, vocabulary: int, seed: int) -> list[_Job]:
    """Every seed has the same lengths, and other tokens. So a warm-up leaves no prefix behind."""
    sizes, tokens = np.random.default_rng(0), np.random.default_rng(seed)
    lengths = ((low * (high / low) ** sizes.random(work.requests)).round() for low, high in (work.prompt, work.answer))
    return [_Job(tokens.integers(1, vocabulary, int(n)).tolist(), int(m)) for n, m in zip(*lengths, strict=True)]


def _scheduled(engine: Engine, at_a_time: int, jobs: Sequence[_Job]) -> tuple[list[_Times], list[list[str]]]:
    """A request is sent as soon as another has ended. Its tokens are timed as they arrive, as text."""
    sent, arrivals, texts = list[float](), [list[float]() for _ in jobs], [list[str]() for _ in jobs]
    ended = 0
    while ended < len(jobs):
        for id in range(len(sent), min(ended + at_a_time, len(jobs))):
            sent.append(time.perf_counter())
            engine.submit(Request(id, jobs[id].prompt, SamplingParams(max_tokens=jobs[id].new_tokens)))
        outputs, now = engine.outputs.get(), time.perf_counter()
        for output in outputs:
            if output.error:
                raise fq.FuseQuantError(output.error)
            arrivals[output.id].append(now)
            texts[output.id].append(output.text)
            ended += bool(output.finish_reason)
    if list(map(len, texts)) != [job.new_tokens for job in jobs]:
        raise fq.FuseQuantError("the scheduler's answers have the wrong lengths")
    return [_Times(start, own[0], own[-1]) for start, own in zip(sent, arrivals, strict=True)], texts


def _padded(generate: Callable[..., Tensor], device: torch.device, size: int, jobs: Sequence[_Job]) -> list[_Times]:
    """A batch runs until its longest answer ends, but each counts as ended at its own last token."""
    times = []
    for batch in (jobs[first : first + size] for first in range(0, len(jobs), size)):
        start, clock, width = time.perf_counter(), Clock(), max(len(job.prompt) for job in batch)
        ids = torch.tensor([[0] * (width - len(job.prompt)) + job.prompt for job in batch], device=device)
        count = max(job.new_tokens for job in batch)
        generate(ids, attention_mask=(ids > 0).long(), max_new_tokens=count, streamer=clock, **_GREEDY)
        times += [_Times(start, clock.times[1], clock.times[job.new_tokens]) for job in batch]
    return times


def _stock_continuous(stock: Stock, work: Workload, warm_up: Sequence[_Job], jobs: Sequence[_Job]) -> list[_Times]:
    pages = work.at_a_time * ((work.prompt[1] + work.answer[1]) // 256 + 2)  # of its own 256 tokens
    with stock.continuous_batching_context_manager(
        generation_config=GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=work.answer[1]),
        continuous_batching_config=ContinuousBatchingConfig(num_blocks=pages, max_batch_tokens=4 * work.prompt[1]),
    ) as manager:
        for name, part in (("warm-up", warm_up), ("timed", jobs)):
            sent, times = dict[str, tuple[int, float]](), dict[int, _Times]()
            while len(times) < len(part):
                for index in range(len(sent), min(len(times) + work.at_a_time, len(part))):
                    sent[id := f"{name} {index}"] = index, time.perf_counter()
                    manager.add_request(part[index].prompt, id, part[index].new_tokens, record_timestamps=True)
                if (result := manager.get_result(timeout=600)) is None or result.error:
                    raise RuntimeError(result.error if result else "it gave no answer")
                index, start = sent[result.request_id]
                times[index] = _Times(start, result.timestamps[0], result.timestamps[-1])
    return [times[index] for index in range(len(jobs))]


def _row(way: str, at_a_time: int, jobs: Sequence[_Job], times: Sequence[_Times]) -> dict[str, str | float]:
    (sent, first, last), counts = np.array(times).T, np.array([job.new_tokens for job in jobs])
    row: dict[str, str | float] = {"way": way, "requests": len(jobs), "at a time": at_a_time}
    row["output tokens/s"] = float(counts.sum() / (last.max() - sent.min()))
    latencies = {"first token": first - sent, "later token": (last - first) / (counts - 1), "request": last - sent}
    for name, seconds in latencies.items():
        row[f"{name}, median ms"], row[f"{name}, p99 ms"] = (1e3 * np.percentile(seconds, (50, 99))).tolist()
    return row


def _models() -> tuple[Stock, Stock, Workload]:
    if torch.cuda.is_available():
        stock = random_v2_lite()
        return stock, patched_copy(stock, "fp8"), ON_A_GPU
    stock, ours = (
        AutoModelForCausalLM.from_config(DeepseekV2Config.from_dict(_TINY), dtype=torch.bfloat16) for _ in range(2)
    )
    ours.load_state_dict(stock.state_dict())
    fq.patch(ours, "fp8")
    return stock.eval(), ours.eval(), ON_A_CPU


def _our_rows(model: Stock, work: Workload, warm_up: list[_Job], jobs: list[_Job]) -> list[dict[str, str | float]]:
    model.config.eos_token_id = model.generation_config.eos_token_id = None
    words = models.WordLevel({f"w{token}": token for token in range(model.config.vocab_size)})
    size, tokenizer = work.at_a_time, PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words))
    padded = functools.partial(_padded, functools.partial(fq.generate, model), model.device)
    alone = Workload(4, 1, (work.prompt[1] // 8,) * 2, (work.answer[1] // 2,) * 2)
    checked, *singles = _jobs(alone, model.config.vocab_size, 3)
    with Engine(model, tokenizer, Limits(size, 2 * size * (work.prompt[1] + work.answer[1]))) as engine:
        ids = fq.generate(model, torch.tensor([checked.prompt]), max_new_tokens=checked.new_tokens, **_GREEDY)
        expected = str(tokenizer.decode(ids[0, len(checked.prompt) :])).split()
        # Further on, one rounding can part the two for good.
        if "".join(_scheduled(engine, 1, [checked])[1][0]).split()[:4] != expected[:4]:
            raise fq.FuseQuantError("the scheduler's answer differs from fq.generate's, so it was not timed")
        rows = [
            _row("scheduler", 1, singles, _scheduled(engine, 1, singles)[0]),
            _row("fq.generate", 1, singles, padded(1, singles)),
        ]
        _scheduled(engine, size, warm_up)
        rows.append(_row("scheduler", size, jobs, _scheduled(engine, size, jobs)[0]))
    padded(size, warm_up[:size])
    return [*rows, _row("fq.generate, padded", size, jobs, padded(size, jobs))]


def _all_rows() -> Iterator[dict[str, str | float]]:
    stock, ours, work = _models()
    size, (jobs, warm_up) = work.at_a_time, (_jobs(work, stock.config.vocab_size, seed) for seed in (1, 2))
    with fq.set_decoder("fused"):
        yield from _our_rows(ours, work, warm_up[: 2 * size], jobs)
    del ours
    brief = [job._replace(new_tokens=4) for job in warm_up[:size]]
    some = [job._replace(new_tokens=min(job.new_tokens, _STOCK_TOKENS)) for job in jobs[: _STOCK_BATCHES * size]]
    padded = functools.partial(_padded, stock.generate, stock.device, size)
    with sdpa_kernel(_UNPLANNED_ATTENTION):
        padded(brief)
        yield _row("stock BF16, padded", size, some, padded(some))
    try:
        yield _row("stock BF16, continuous", size, jobs, _stock_continuous(stock, work, brief, jobs))
    except (RuntimeError, ValueError) as error:
        print(f"transformers' continuous batching can't run this model: {error}", file=sys.stderr)


def measure() -> Iterator[dict[str, str | float]]:
    scheduled: dict[str | float, float] = {}  # the scheduler's row is the first of each width
    for row in _all_rows():
        rate = float(row["output tokens/s"])
        yield row | {"the scheduler's ratio": scheduled.setdefault(row["at a time"], rate) / rate}
