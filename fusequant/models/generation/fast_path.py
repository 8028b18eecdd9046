"""Decides whether a call to generate can take the fused decoder, and keeps a model's sessions between calls."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerationMode

from fusequant.errors import FuseQuantError
from fusequant.kernels.cuda import steps
from fusequant.kernels.cuda.jit import compiler
from fusequant.kernels.forcing import say_once
from fusequant.kernels.steps import Mixing
from fusequant.models.generation.eligibility import Undescribable, describe
from fusequant.models.generation.sampling import sample
from fusequant.runtime.decoder.decoder import Decoder
from fusequant.runtime.decoder.sessions import Session, programs_of
from fusequant.runtime.modules.base import QuantModule

_MOST_SESSIONS = 4
_HANDLED = {
    "attention_mask",
    "generation_config",
    "logits_processor",
    "prefix_allowed_tokens_fn",
    "stopping_criteria",
    "streamer",
    "tokenizer",
}
_SLOW_SETTINGS = ("output_attentions", "output_hidden_states", "prefill_chunk_size", "token_healing", "guidance_scale")


class _Sessions:
    """By batch size, the latest last. Graphs hold addresses, so they last only while the model's `fingerprint` does."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.fingerprint: Any = None
        self.by_batch: dict[int, Session] = {}

    @contextlib.contextmanager
    def borrowed(self, decoder: Decoder, backend: Any, batch: int) -> Iterator[Session]:
        """One that an error or an interruption leaves in any state is not kept."""
        session = self.by_batch.pop(batch, None)
        while len(self.by_batch) >= _MOST_SESSIONS:
            del self.by_batch[next(iter(self.by_batch))]
        session = session or Session(decoder, backend, batch)
        yield session
        self.by_batch[batch] = session


_sessions: "weakref.WeakKeyDictionary[Any, _Sessions]" = weakref.WeakKeyDictionary()


def release(model: Any) -> None:
    _sessions.pop(model, None)


def _fingerprint(modules: list[Any], decoder: Decoder) -> Any:
    held = (tensor for module in modules for kind in (module._parameters, module._buffers) for tensor in kind.values())
    tensors = [(tensor.data_ptr(), tensor.dtype) for tensor in held if tensor is not None]
    routings = [layer.feed_forward.router and layer.feed_forward.router.routing for layer in decoder.layers]
    settings = [(id(module), vars(module).get("clamp")) for module in modules]
    numbers = [value for value in vars(decoder).values() if isinstance(value, float | Mixing)]
    return tensors, routings, settings, len(decoder.layers), numbers


def steps_for(modules: list[Any], dtype: torch.dtype) -> Any:
    kinds = {module._signature: module for module in modules if isinstance(module, QuantModule)}
    if (names := {module._backend(dtype).name for module in kinds.values()}) != {"hopper"}:
        raise Undescribable(f"it runs on the {'+'.join(sorted(names))} back end")
    return steps


def _compile(decoder: Decoder, backend: Any) -> None:
    if backend is steps:
        arch = compiler.architecture(decoder.embedding.device)
        try:
            compiler.prepare(programs_of(decoder, backend, arch), arch)
        except FuseQuantError as error:
            raise Undescribable(str(error)) from error


def _check_options(model: Any, options: dict[str, Any]) -> None:
    settings = {name: value for name, value in options.items() if name not in _HANDLED and value is not None}
    config, others = model._prepare_generation_config(options.get("generation_config"), **settings)
    unusual = [name for name, value in others.items() if value is not None and value is not False]
    unusual += [name for name in _SLOW_SETTINGS if getattr(config, name, None)]
    unusual += ["use_cache=False"] * (config.use_cache is False)
    unusual += ["cache_implementation"] * (config.cache_implementation not in (None, "dynamic"))
    if (mode := config.get_generation_mode()) not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        unusual.append(mode.value)
    if unusual:
        raise Undescribable(f"the call asks for {unusual[0]}")
    if config.return_dict_in_generate and hasattr(model.config, "index_topk"):
        raise Undescribable("the call asks for the cache, which has an indexer's keys")


def _padding(mask: Tensor | None) -> Tensor | None:
    """How many tokens pad each row, if any do."""
    if mask is None or (live := mask != 0).all():
        return None
    if mask.ndim != 2 or not (live[:, 1:] >= live[:, :-1]).all() or not live[:, -1].all():
        raise Undescribable("the attention mask has padding that isn't on the left")
    return (~live).sum(1)


def generate(model: Any, ids: Tensor, options: dict[str, Any]) -> Any:
    """Raises `Undescribable` before it has done anything that a caller would notice."""
    if options.get("cache_implementation") == "static":
        options = options | {"cache_implementation": None}
    named = dict(model.named_modules())
    decoder, modules = describe(model, named.items()), list(named.values())
    backend = steps_for(modules, decoder.embedding.dtype)
    _check_options(model, options)
    sessions = _sessions.setdefault(model, _Sessions())
    streamer = options.get("streamer")

    def loop(
        _: Any, ids: Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **rest: Any
    ) -> Any:
        try:
            starts = _padding(rest.get("attention_mask"))
        except Undescribable as reason:  # transformers may have made the mask, so this shows only now
            say_slow(reason)
            return model._sample(ids, logits_processor, stopping_criteria, generation_config, streamer=streamer, **rest)
        cache = rest.get("cache", rest.get("past_key_values"))
        with sessions.borrowed(decoder, backend, len(ids)) as session:
            choosing = logits_processor, stopping_criteria, generation_config
            return sample(decoder, session, ids, starts, *choosing, streamer, cache)

    if not sessions.lock.acquire(blocking=False):
        raise Undescribable("another thread is generating with this model")
    device = decoder.embedding.device
    try:
        # Tensors made in inference mode could not be written by a later call outside it.
        with torch.cuda.device(device if device.type == "cuda" else -1), torch.inference_mode(False), torch.no_grad():
            if sessions.fingerprint != (fingerprint := _fingerprint(modules, decoder)):
                sessions.by_batch.clear()
                _compile(decoder, backend)
                sessions.fingerprint = fingerprint
            return model.generate(ids, **options, custom_generate=loop)
    finally:
        sessions.lock.release()


def say_slow(reason: Undescribable) -> None:
    say_once(f"leaves this call to model.generate, without its fast path: {reason}")
