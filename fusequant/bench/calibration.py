"""Streaming calibration to nvfp4: peak MB for 2 and 20 layers, and on a GPU one layer of V3's size from FP8."""

import gc
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import fusequant as fq
from fusequant.bench import memory
from fusequant.models.calibration.convert import convert
from fusequant.models.calibration.sample import Mixture

Row = dict[str, object]
_VOCABULARY, _WINDOW = 4096, 512
# The other defaults of transformers' config are V3's: 256 experts of 7168 × 2048, of which a token takes 8.
_V3_LAYER = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
_SMALL = {"hidden_size": 512, "moe_intermediate_size": 256, "num_experts": 8, "num_experts_per_tok": 2}
_SMALL |= {"num_attention_heads": 8, "head_dim": 64}


def _ids(tokens: int, seed: int) -> torch.Tensor:
    return torch.randint(_VOCABULARY, (tokens // _WINDOW, _WINDOW), generator=torch.Generator().manual_seed(seed))


def _calibrate(source: str, out: str, tokens: int, device: str = "cpu") -> int:
    convert(source, Path(out), fq.Recipe("nvfp4"), torch.device(device), "5GB", Mixture(_ids(tokens, 0), []))
    return sum(path.stat().st_size for path in Path(out).glob("*.safetensors"))


def _save_in_fp8(folder: str, model_type: str, sizes: Mapping[str, int], device: str) -> None:
    with torch.device(device):
        config = AutoConfig.for_model(model_type, vocab_size=_VOCABULARY, **sizes)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    fq.patch(model, "fp8")
    fq.save(model, folder)


def _check(source: str, out: str, device: str) -> Row:
    """Random weights leave nothing to gain, so this only holds the result near plain rounding's."""
    ids = _ids(_WINDOW, 1).to(device)
    with torch.no_grad(), fq.set_backend("reference"):  # no kernel is on trial here, so none is compiled
        model = fq.load(source, device_map=device)
        expected = model(ids).logits.float()
        fq.dequantize(model)
        fq.patch(model, "nvfp4")
        others = (each(ids).logits.float() for each in (model, fq.load(out, device_map=device)))
        plain, calibrated = ((each - expected).norm(dim=-1).median().item() for each in others)
    if not calibrated < 1.5 * plain:
        raise fq.FuseQuantError(f"calibration's error is {calibrated:.3g}, and plain rounding's only {plain:.3g}")
    return {"error / plain rounding's": calibrated / plain}


def _on_gpu(scratch: str, tokens: int) -> Row:
    source, out = f"{scratch}/v3", f"{scratch}/v3-nvfp4"
    _save_in_fp8(source, "deepseek_v3", _V3_LAYER, "cuda")
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    packed = _calibrate(source, out, tokens, "cuda")
    seconds, peak = time.perf_counter() - start, torch.cuda.max_memory_reserved()
    work = f"a layer of V3's size, {tokens:,} tokens, GPU memory"
    return {"work": work, "packed": packed / 1e6, "peak": peak / 1e6, "seconds": seconds} | _check(source, out, "cuda")


def measure() -> list[Row]:
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as scratch:
        for layers in (2, 20):
            source, out = f"{scratch}/{layers}", f"{scratch}/{layers}-nvfp4"
            _save_in_fp8(source, "qwen3_moe", _SMALL | {"num_hidden_layers": layers}, "cpu")
            row = memory._row(f"{layers} small layers, 1,024 tokens, main memory", _calibrate, source, out, 1024)
            sizes = {key: row[key] for key in ("work", "packed", "peak")}
            rows.append(sizes | {"seconds": None} | _check(source, out, "cpu"))
        if torch.cuda.is_available():
            rows.append(_on_gpu(scratch, 8192))
    return rows
