"""transformers' greedy and sampling loop, over a session. Its own processors and criteria decide every token."""

from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from fusequant.runtime.decoder.decoder import Decoder
from fusequant.runtime.decoder.sessions import Session

_MOST_RESERVED = 1024  # new tokens; the caches grow if more come


class _Report:
    """A step's tokens, and whether each sequence goes on, on their way to the host."""

    def __init__(self, like: Tensor) -> None:
        self.values = torch.empty((2, len(like)), dtype=torch.int64, device="cpu", pin_memory=like.is_cuda)
        self.arrived = torch.cuda.Event() if like.is_cuda else None

    def send(self, tokens: Tensor, unfinished: Tensor) -> None:
        self.values.copy_(torch.stack([tokens, unfinished]), non_blocking=True)
        if self.arrived:
            self.arrived.record()

    def receive(self) -> tuple[Tensor, bool]:
        if self.arrived:
            self.arrived.synchronize()
        return self.values[0].clone(), bool(self.values[1].any())


def _with_cache(output: dict[str, Any], cache: Any, decoder: Decoder, session: Session, length: int) -> Any:
    for index, (layer, (rows,)) in enumerate(zip(decoder.layers, session.caches, strict=True)):
        if cache is not None:
            key_width = layer.attention.key_width  # type: ignore[union-attr]
            cache.update(*rows[:, :, :length].clone().tensor_split([key_width], -1), index)
    name = "cache" if "cache" in GenerateDecoderOnlyOutput.__dataclass_fields__ else "past_key_values"
    return GenerateDecoderOnlyOutput(**output, **{name: cache})


def sample(
    decoder: Decoder,
    session: Session,
    ids: Tensor,
    starts: Tensor | None,
    processors: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
    cache: Any,
) -> Any:
    """Each step is launched before the host looks at the one before, so the GPU never waits. The last is wasted."""
    logits = session.prefill(decoder, ids, starts, min(config.max_length - ids.shape[1], _MOST_RESERVED))
    wanted = config.return_dict_in_generate
    all_scores, all_logits = (
        () if wanted and asked else None for asked in (config.output_scores, config.output_logits)
    )
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    padding = config._pad_token_tensor.to(ids.device) if pads else None
    report, unfinished, goes_on = _Report(ids), torch.ones_like(ids[:, 0], dtype=torch.bool), True
    while goes_on:
        logits = logits.clone() if wanted or len(processors) else logits
        scores = processors(ids, logits)
        all_scores = None if all_scores is None else (*all_scores, scores)  # type: ignore[assignment]
        all_logits = None if all_logits is None else (*all_logits, logits)  # type: ignore[assignment]
        tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0] if config.do_sample else scores.argmax(-1)
        tokens = tokens if padding is None else tokens.where(unfinished, padding)
        ids = torch.cat([ids, tokens[:, None]], -1)
        unfinished &= ~criteria(ids, all_scores)
        report.send(tokens, unfinished)
        if ids.shape[1] < config.max_length:
            logits = session.step(decoder, tokens)
        on_host, goes_on = report.receive()
        goes_on &= ids.shape[1] < config.max_length
        if streamer is not None:
            streamer.put(on_host)
    if streamer is not None:
        streamer.end()
    if not wanted:
        return ids
    output = {"sequences": ids, "scores": all_scores, "logits": all_logits}
    return _with_cache(output, cache, decoder, session, ids.shape[1] - 1)
