"""Full-size DeepSeek-V2-Lite in nvfp4 with its routed experts in main memory: computed there, against offloaded."""

import functools
import gc
import tempfile

import torch
from transformers import DeepseekV2Config, PreTrainedModel

import fusequant as fq
from fusequant.bench.compare import check_close
from fusequant.bench.cpu import bandwidth
from fusequant.bench.full_size import random_model
from fusequant.bench.model import V2_LITE, prompt_of
from fusequant.bench.timing import decode_rate, prefill_rate
from fusequant.models.reports import tensor_bytes


def _stacks(model: PreTrainedModel) -> dict[str, fq.nn.QuantExperts]:
    return {name: module for name, module in model.named_modules() if isinstance(module, fq.nn.QuantExperts)}


def _offloading(model: PreTrainedModel) -> dict[str, int | str]:
    stacks = _stacks(model)
    owners = {key.rpartition(".")[0] for key, _ in (*model.named_parameters(), *model.named_buffers())}
    return {name: 0 for name in owners if not name.startswith(tuple(stacks))} | dict.fromkeys(stacks, "cpu")


def measure() -> list[dict[str, str | float]]:
    model = random_model(DeepseekV2Config(**V2_LITE), "nvfp4", torch.device("cuda"))
    limit, rows = bandwidth(), list[dict[str, str | float]]()
    config, (name, stack) = model.config, next(iter(_stacks(model).items()))
    read = sum(map(tensor_bytes, _stacks(model).values())) * config.num_experts_per_tok / stack.num_experts
    weights, indices = torch.rand(3, stack.num_experts, device="cuda").topk(config.num_experts_per_tok)
    routed = torch.randn(3, config.hidden_size, device="cuda", dtype=torch.bfloat16), indices, weights
    expected = stack(*routed)
    ways = {
        "cpu_experts": functools.partial(fq.load, device_map="cuda", cpu_experts=True),
        "offloaded": functools.partial(fq.load, device_map=_offloading(model)),
    }
    with tempfile.TemporaryDirectory() as folder:
        fq.save(model.cpu(), folder)  # in a few large copies
        del model, stack
        for way, load in ways.items():
            gc.collect()
            torch.cuda.reset_peak_memory_stats()
            model = load(folder)
            check_close(way, model.get_submodule(name)(*routed), expected, 0.01)
            rate = decode_rate(model, prompt_of(1, 128), 64 if way == "cpu_experts" else 9)
            rows.append(
                {
                    "experts": way,
                    "peak GPU memory, GB": torch.cuda.max_memory_allocated() / 1e9,
                    "tokens/s": rate,
                    f"% of {limit / 1e9:.0f} GB/s": 100 * rate * read / limit,
                    "prefill of 4,096, tokens/s": prefill_rate(model.generate, prompt_of(1, 4096)),
                }
            )
            del model
    return rows
