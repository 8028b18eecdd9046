"""The base model's `forward`: turns transformers' padded batch into flat tokens, and the decoder's result back."""

from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast, MoeModelOutputWithPast

from fusequant.errors import FuseQuantError
from fusequant.kernels.capture import is_capturing
from fusequant.models import hf_compat
from fusequant.models.families import family_of
from fusequant.models.families.layers import Unsupported, require
from fusequant.models.generation import engine
from fusequant.models.generation.early_step import EarlyStep, is_step
from fusequant.models.generation.kv_cache import KVCache, Mask, Paged
from fusequant.runtime.decoder.kv_cache import Ints
from fusequant.runtime.decoder.model_runner import ModelRunner, Wanted

WANTED = "fusequant_wanted"  # a `Wanted` from our own loop, which then also handles any `Unsupported`
# What tokenizers, `generate` and the head's loss pass down, and no layer reads.
_WITHOUT_EFFECT = {
    *("token_type_ids", "cache_position", "tokenizer", "assistant_tokenizer"),
    *("logits_to_keep", "labels", "shift_labels", "ignore_index", "num_items_in_batch"),
}
_MOST_POSITIONS = 1 << 22  # the cos_sin_cache has a row for each


class _NoGradient(torch.autograd.Function):
    """Fails as the quantized modules do, so that a backward pass can't train the head alone in silence."""

    @staticmethod
    def forward(context: object, state: Tensor, source: Tensor) -> Tensor:
        return state.detach()

    @staticmethod
    def backward(context: object, *gradients: Tensor) -> NoReturn:
        raise FuseQuantError(
            "quantized layers are for inference and have no gradient; call fusequant.dequantize to train"
        )


def _padded_states(
    runner: ModelRunner, paged: Paged, inputs: Tensor, mask: Mask, positions: Ints, wanted: Wanted
) -> list[Tensor]:
    (batch, columns), flat, counts = mask.shape, inputs.flatten(0, 1), mask.sum(1)

    def on_device(where: Mask) -> Tensor:
        return torch.from_numpy(np.flatnonzero(where)).to(inputs.device, non_blocking=True)

    if mask.all():
        states = runner.extend(paged.tables, flat, counts, positions.ravel(), wanted)
        states = [state.unflatten(0, (batch, -1)) for state in states]
    else:
        states = runner.extend(paged.tables, flat[on_device(mask)], counts, positions[mask], wanted)
        rows, columns = (on_device(counts > 0), 1) if wanted.last_only else (on_device(mask), columns)
        states = [s.new_zeros(batch * columns, *s.shape[1:]).index_copy_(0, rows, s) for s in states]
        states = [state.unflatten(0, (batch, -1)) for state in states]
        # Generation reads the last column even where that is padding.
        if (ends_padded := ~mask[:, -1] & (paged.tables.lengths > 0)).any():
            rows = on_device(ends_padded)
            given = inputs[rows, -1], np.flatnonzero(ends_padded), positions[ends_padded, -1]
            for state, last in zip(states, runner.query(paged.tables, *given, wanted), strict=True):
                state[rows, -1] = last
    return states


def extend(
    runner: ModelRunner, paged: Paged, inputs: Tensor, mask: Mask, positions: Ints, wanted: Wanted
) -> list[Tensor]:
    """Adds columns to a cache, or after an error none. Each result is [batch, columns, ...], with zeros for padding."""
    columns = paged.mask.shape[1]
    try:
        with runner.pool.lock:  # no other call's rope comes between the tokens and the padding after them
            states = _padded_states(runner, paged, inputs, mask, positions, wanted)
        paged.record(inputs, mask, positions)
    except BaseException:
        paged.truncate(columns)
        raise
    return states


def _checked_inputs(runner: ModelRunner, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
    """The modules name what is wrong with any others."""
    embedding = runner.decoder.embedding
    if isinstance(input_ids, Tensor) and inputs_embeds is None:
        inputs, fits = input_ids, input_ids.ndim == 2 and input_ids.dtype in (torch.int32, torch.int64)
    elif isinstance(inputs_embeds, Tensor) and input_ids is None and not runner.decoder.reads_ids:
        inputs = inputs_embeds
        fits = inputs.ndim == 3 and (inputs.shape[2], inputs.dtype) == (embedding.shape[1], embedding.dtype)
    else:
        raise Unsupported("the call needs input_ids or inputs_embeds")
    require(fits and inputs.numel() and inputs.device == embedding.device, "the call's inputs don't fit the model")
    return inputs


def _check_options(base: PreTrainedModel, options: dict[str, Any]) -> None:
    for name, words in (("output_attentions", "attention maps"), ("output_router_logits", "router logits")):
        require(not options.pop(name, getattr(base.config, name, False)), f"the call asks for {words}")
    unknown = [name for name, value in options.items() if value is not None and name not in _WITHOUT_EFFECT]
    require(not unknown, f"the call has {', '.join(unknown)}")


def _on_host(given: Tensor | None) -> Tensor | None:
    return given.cpu() if isinstance(given, Tensor) else given


def _mask(attention_mask: Tensor | None, batch: int, past: int, columns: int) -> Mask:
    if attention_mask is None:
        return np.ones((batch, past + columns), bool)
    is_plain = isinstance(attention_mask, Tensor) and attention_mask.shape == (batch, past + columns)
    require(is_plain, "the call's attention mask isn't [batch, cached and new tokens]")
    mask = (attention_mask.cpu() != 0).numpy()
    require(mask[:, past:].any(), "the call has nothing but padding")
    return mask


def _positions(position_ids: Tensor | None, batch: int, past: int, columns: int) -> Ints:
    if position_ids is None:
        return np.broadcast_to(np.arange(past, past + columns), (batch, columns))
    fits = position_ids.shape in ((1, columns), (batch, columns)) and not position_ids.is_floating_point()
    require(fits, "the call's position_ids aren't [batch, tokens]")
    return np.broadcast_to(position_ids.cpu().long().numpy(), (batch, columns))


def _fused(
    base: PreTrainedModel,
    wanted: Wanted | None,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    cache: Cache | None = None,
    inputs_embeds: Tensor | None = None,
    use_cache: bool | None = None,
    past_key_values: Cache | None = None,
    **options: Any,
) -> BaseModelOutputWithPast | MoeModelOutputWithPast | tuple[object, ...]:
    """Raises `Unsupported` before it has added anything to the cache."""
    given = inputs_embeds if input_ids is None else input_ids
    require(not (isinstance(given, Tensor) and is_capturing(given)), "the call is in a graph's capture")
    cache, config, early = past_key_values if cache is None else cache, base.config, None
    hidden_states = options.pop("output_hidden_states", config.output_hidden_states) or False
    if input_ids is not None and isinstance(cache, KVCache) and is_step(input_ids, cache):
        attention_mask, position_ids = _on_host(attention_mask), _on_host(position_ids)  # later, this would wait
        if wanted is None and not hidden_states:
            early = EarlyStep.launch(base, cache.paged, input_ids, attention_mask, position_ids)

    is_compared = wanted is not None or (early is not None and engine.has_same_layers(base))
    runner = engine.runner_for(base, is_compared)
    inputs = _checked_inputs(runner, input_ids, inputs_embeds)
    return_dict = options.pop("return_dict", config.return_dict)
    is_tied = getattr(config, "tie_last_hidden_states", None) is not False
    require(hidden_states is False or (hidden_states is True and is_tied), "the call asks for some hidden states")
    _check_options(base, options)
    source = inputs if inputs.is_floating_point() else runner.decoder.embedding
    if torch.is_grad_enabled() and not source.requires_grad:
        require(not engine.needs_gradients(base), "some of its weights need gradients")

    require(isinstance(cache, Cache | None), "the call's cache is no transformers Cache")
    (batch, columns), past = inputs.shape[:2], 0 if cache is None else int(cache.get_seq_length())
    mask, positions = _mask(attention_mask, batch, past, columns), _positions(position_ids, batch, past, columns)
    if position_ids is None and not runner.decoder.rope.counts_padding:
        positions = mask.cumsum(1)[:, past:] - 1
    positions = np.where(mask[:, past:], positions, np.minimum(np.maximum(positions, 0), _MOST_POSITIONS - 1))
    require(positions.min() >= 0 and positions.max() < _MOST_POSITIONS, "the call's position_ids are out of range")
    if cache is None and (config.use_cache if use_cache is None else use_cache):
        cache = DynamicCache(config=config)
    if cache is None:
        require(attention_mask is not None or (np.diff(positions) == 1).all(), "the call packs several sequences a row")
        paged = Paged.empty(base, runner, batch)
    else:
        paged = KVCache.adopt(cache, base, runner, mask[:, :past], attention_mask is not None).paged

    engine.agree(base, inputs)
    if early and early.answers(runner, paged, positions):
        states = [early.keep(inputs)]
    else:
        wanted = (wanted or Wanted())._replace(hidden_states=hidden_states)
        states = extend(runner, paged, inputs, mask[:, past:], positions, wanted)
    if torch.is_grad_enabled() and source.requires_grad:
        states[-1] = _NoGradient.apply(states[-1], source)
    kind = MoeModelOutputWithPast if family_of(config.model_type).experts else BaseModelOutputWithPast
    fields: dict[str, Any] = {hf_compat.CACHE: cache, "hidden_states": tuple(states) if hidden_states else None}
    output = kind(states[-1], **fields)
    return output.to_tuple() if return_dict is False else output


def forward(base: PreTrainedModel, *arguments: Any, **named: Any) -> Any:
    if not torch.compiler.is_compiling():
        wanted = named.pop(WANTED, None)
        try:
            return _fused(base, wanted, *arguments, **named)
        except Unsupported as reason:
            engine.dissent(base, reason)
            if wanted:
                raise
            engine.fall_back(base, reason)
    return type(base).forward(base, *arguments, **named)
