"""llama.cpp as a peer, on random weights of a GraniteMoE's shapes. It needs its programs on the PATH, and `gguf`."""

import importlib.util
import json
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedConfig

from fusequant.errors import FuseQuantError


class Timing(NamedTuple):
    size: int
    read: float  # bytes a token
    decode: float
    prefill: float


def unsupported_reason() -> str | None:
    missing = [name for name in ("llama-bench", "llama-quantize") if not shutil.which(name)]
    missing += ["the Python package gguf"] * (importlib.util.find_spec("gguf") is None)
    return f"{' and '.join(missing)} could not be found" if missing else None


def _shapes(config: PreTrainedConfig) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, width, experts = config.hidden_size, config.intermediate_size, config.num_local_experts
    keys = hidden // config.num_attention_heads * config.num_key_value_heads
    yield from {"token_embd": (config.vocab_size, hidden), "output_norm": (hidden,)}.items()
    layer = {
        **dict.fromkeys(("attn_norm", "ffn_norm"), (hidden,)),
        **dict.fromkeys(("attn_q", "attn_output"), (hidden, hidden)),
        **dict.fromkeys(("attn_k", "attn_v"), (keys, hidden)),
        **dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), (experts, width, hidden)),
        "ffn_down_exps": (experts, hidden, width),
        "ffn_gate_inp": (experts, hidden),
    }
    yield from ((f"blk.{i}.{name}", shape) for i in range(config.num_hidden_layers) for name, shape in layer.items())


def _write(config: PreTrainedConfig, path: Path) -> None:
    import gguf

    writer, generator, made = gguf.GGUFWriter(path, "granitemoe"), np.random.default_rng(0), {}
    settings = {
        "context_length": 4096,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "expert_count": config.num_local_experts,
        "expert_used_count": config.num_experts_per_tok,
        "vocab_size": config.vocab_size,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "logit_scale": config.logits_scaling,
        "tokenizer_model": "none",
    }
    for name, value in settings.items():
        getattr(writer, f"add_{name}")(value)
    for name, shape in _shapes(config):
        if shape not in made:
            values = generator.standard_normal(shape, np.float32) / 50 + (len(shape) == 1)
            made[shape] = values if len(shape) == 1 or "gate_inp" in name else values.astype(np.float16)
        writer.add_tensor(f"{name}.weight", made[shape])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _output(*command: object) -> str:
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise FuseQuantError(f"{command[0]} failed: {result.stderr[-500:]}")
    return result.stdout


def measure(config: PreTrainedConfig, kinds: Sequence[str], prompt: int, tokens: int) -> dict[str, Timing]:
    import gguf

    timings, active = {}, config.num_experts_per_tok / config.num_local_experts
    with tempfile.TemporaryDirectory() as folder:
        source, path = Path(folder, "f16.gguf"), Path(folder, "quantized.gguf")
        _write(config, source)
        for kind in kinds:
            _output("llama-quantize", source, path, kind, torch.get_num_threads())
            sizes = {tensor.name: tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors}
            options = "-p", prompt, "-n", tokens, "-t", torch.get_num_threads(), "-ngl", 0, "-r", 3, "-o", "json"
            prefill, decode = (
                max(row["samples_ts"]) for row in json.loads(_output("llama-bench", "-m", path, *options))
            )
            read = sum(size * (active if "_exps" in name else 1) for name, size in sizes.items())
            timings[kind] = Timing(sum(sizes.values()), read, decode, prefill)
    return timings
