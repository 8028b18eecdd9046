"""What a model needs on a device besides its weights: the cache's pages, and a prefill's activations."""

import contextlib

import numpy as np
from torch import nn

from fusequant.kernels.formats import ceil_div
from fusequant.kernels.steps import PAGE_SIZE
from fusequant.models.families import family_of
from fusequant.models.families.layers import Stock, Unsupported, text_model
from fusequant.models.generation.eligibility import describe
from fusequant.runtime.decoder.forward_batch import MOST_KEYS, MOST_SCORES
from fusequant.runtime.decoder.kv_cache import Window, least_pages, tail_only_windows, tail_pages, window_pages
from fusequant.runtime.decoder.model_runner import CHUNK_TOKENS
from fusequant.runtime.distributed.expert_shard import shard_of
from fusequant.runtime.modules.experts import QuantExperts
from fusequant.runtime.modules.mlp import QuantMLP

_FP32 = 4


def layers_of(model: Stock) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if type(module).__name__ in model._no_split_modules}


def _pages(window: Window, tail_only: set[int], tokens: int, batch: int) -> int:
    """Most windows' pages go back to the pool only after a chunk. Page 0 is nobody's."""
    pages = batch * ceil_div(tokens, PAGE_SIZE)
    if window and pages:
        with_chunk = min(pages, batch * window_pages(window) + CHUNK_TOKENS // PAGE_SIZE)
        pages = tail_pages(window, np.full(batch, tokens)) if window in tail_only else with_chunk
    return max(pages + 1, least_pages(window, tail_only)) if pages else 0


def _key_width(model: Stock) -> int:
    """A rank caches only its own heads of keys, but all of a latent."""
    keys = (module for name, module in model.named_modules() if name.endswith("self_attn.k_proj"))
    return getattr(next(keys, None), "out_features", 1)


def cache_bytes(model: Stock, whole: Stock, tokens: int, batch: int) -> list[int]:
    """For each layer of `model`, which may be one rank's shard of `whole`: its pages, or what the modules keep."""
    config, dtype = model.config.get_text_config(), model.config.dtype
    with contextlib.suppress(Unsupported):
        tail_only = tail_only_windows(layers := describe(text_model(model)).cache_specs)
        return [
            sum(_pages(s.window, tail_only, tokens, batch) * s.page_rows * s.row_bytes(dtype) for s in specs)
            for specs in layers
        ]
    values = (family_of(config.model_type).cached_values(config, i, tokens) for i in range(config.num_hidden_layers))
    own, of_all = _key_width(model), _key_width(whole)
    return [batch * count * dtype.itemsize * own // of_all for count in values]


def _feed_forward_width(module: nn.Module, top_k: int) -> int:
    """The values that it holds at once for each token: gate, up, their SwiGLU and the result, of every route."""
    if isinstance(module, QuantExperts):
        hidden, width = module.hidden_size, module.intermediate_size
    elif (down := module._parameters.get("down_proj")) is not None:
        hidden, width = down.shape[-2:]
    elif isinstance(module, QuantMLP):
        return module.hidden_size + 3 * module.intermediate_size
    else:
        return 0
    # Ranks that share only the experts also copy each route's input and result, and weigh the result in FP32.
    copies = 4 if (shard := shard_of(module)) and not shard.with_tensors else 1
    return top_k * (copies * hidden + 3 * width)


def _block_bytes(block: nn.Module, rows: int, keys: int, top_k: int, itemsize: int) -> int:
    """Of attention, or of a feed-forward block. A projection's result is copied once, by rope or a cast."""
    total = 0
    for name, module in block.named_modules():
        if name == "kv_b_proj":
            total += min(keys, MOST_KEYS) * getattr(module, "out_features", 0) * itemsize
        elif name == "indexer":
            total += 2 * min(rows * keys, MOST_SCORES) * _FP32
        else:
            total += rows * (2 * getattr(module, "out_features", 0) + _feed_forward_width(module, top_k)) * itemsize
    return total


def activation_bytes(model: Stock, tokens: int, batch: int) -> int:
    """An estimate of the most at one time, from the widths of the layers. Prompts go through them in chunks."""
    config, itemsize = model.config.get_text_config(), model.config.dtype.itemsize
    rows, top_k = min(batch * tokens, CHUNK_TOKENS), getattr(config, "num_experts_per_tok", None) or 1
    blocks = (block for layer in layers_of(model).values() for block in layer.children())
    widest = max((_block_bytes(block, rows, batch * tokens, top_k, itemsize) for block in blocks), default=0)
    # The embeddings, a block's input and two updates, and the residual streams before and after them.
    residuals = rows * (4 + 2 * getattr(config, "hc_mult", 1)) * config.hidden_size * itemsize
    scores = 3 * min(batch, rows) * config.vocab_size * _FP32  # the logits, processed, and their softmax
    return widest + residuals + scores
