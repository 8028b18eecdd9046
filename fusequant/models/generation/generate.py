"""`generate`, for a patched model and as `fusequant.generate`."""

import contextlib
import functools
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.generation import BaseStreamer

from fusequant.errors import FuseQuantError
from fusequant.kernels.forcing import say_once
from fusequant.models import hf_compat
from fusequant.models.families import prediction
from fusequant.models.families.layers import Stock, Unsupported, require, text_model
from fusequant.models.generation import drafts, engine
from fusequant.models.generation.eligibility import is_hooked
from fusequant.models.generation.forward import forward
from fusequant.models.generation.sampling import Loop
from fusequant.models.generation.speculation import SpeculativeLoop
from fusequant.models.methods import Method
from fusequant.models.placement.offload import forward_name, input_device, is_only_placed
from fusequant.models.quantization.plan import PLAN_ATTRIBUTE

_NO_DRAFTS = "generates without the prediction layer's drafts: "


def _takes_own_loop(model: Stock, config: GenerationConfig, named: dict[str, Any]) -> bool:
    """It calls neither the model nor its base after the prefill."""
    base, is_stock = model.base_model, type(model).__module__.startswith("transformers.")
    is_watched = is_hooked(model) or is_hooked(model.lm_head) or base._forward_hooks or base._forward_pre_hooks
    is_plain = named.get("use_cache") and isinstance(named.get(hf_compat.CACHE), DynamicCache)
    return bool(
        is_stock
        and is_plain
        and not (is_watched or config.output_hidden_states)
        and isinstance(vars(base).get("forward"), Method)
    )


def _predicting_loop(
    model: Stock,
    ids: Tensor,
    config: GenerationConfig,
    processors: LogitsProcessorList,
    named: dict[str, Any],
    is_own: bool,
) -> Loop | None:
    """Drafts change no result, so a call that can't have them goes on without."""
    try:
        require(is_own, "the call has no DynamicCache, or a hook or hidden states show each step")
        source = drafts.PredictionLayer(model, len(ids), named[hf_compat.CACHE], processors, bool(config.do_sample))
        return SpeculativeLoop(model, ids, config, named, source)
    except Unsupported as reason:
        say_once(f"{_NO_DRAFTS}{reason}")
        return None


class _Fused:
    """transformers finds its decoding loops on a model's class. So a call runs on a stand-in of a subclass with
    these methods, which has the model's own `__dict__`."""

    __slots__ = ()
    _model: Stock
    _predicts: bool  # whether this call drafts with the model's prediction layer
    _is_stateful = False  # transformers 5.17 refuses drafts for V4, whose cache only our loop can take back

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self._model(*arguments, **named)

    def get_compiled_call(self, *arguments: Any) -> Any:
        return self._model.get_compiled_call(*arguments)

    def _prepare_generation_config(self, *arguments: Any, **named: Any) -> tuple[GenerationConfig, dict[str, Any]]:
        """Our prediction layers draft within `_sample`, which has none of assisted generation's limits."""
        config, rest = hf_compat.prepare_generation_config(self._model, *arguments, **named)
        has_others = config.prompt_lookup_num_tokens is not None or config.assistant_early_exit is not None
        is_asked = config.use_mtp and not has_others and config.num_beams in (None, 1)
        if predicts := bool(is_asked and prediction.named_layers(self._model)):
            config.use_mtp = False
        object.__setattr__(self, "_predicts", predicts)
        return config, rest

    def _get_candidate_generator(self, generation_config: GenerationConfig, **named: Any) -> Any:
        try:
            return self._model._get_candidate_generator(generation_config, **named)
        except (ValueError, RuntimeError, OSError, TypeError, AttributeError) as error:
            if not generation_config.use_mtp or self._model.config.model_type not in prediction.LAYOUTS:
                raise
            raise FuseQuantError(
                "use_mtp=True needs prediction layers, which this model lacks and transformers could not read; "
                "load it with fusequant.load(..., mtp=True)"
            ) from error

    def _assisted_decoding(
        self,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        synced_gpus: bool = False,
        streamer: BaseStreamer | None = None,
        inputs_tensor: Tensor | None = None,
        assistant_model: Stock = None,
        assistant_tokenizer: object = None,
        tokenizer: object = None,
        **named: Any,
    ) -> Any:
        model, config, loop = self._model, generation_config, None
        is_own = not synced_gpus and assistant_tokenizer is None and _takes_own_loop(model, config, named)
        if engine.on_all_ranks(model.base_model, is_own):
            with contextlib.suppress(Unsupported):
                source = drafts.source_for(model, input_ids, config, logits_processor, assistant_model, named)
                loop = SpeculativeLoop(model, input_ids, config, named, source)
        if loop:
            return loop.run(logits_processor, stopping_criteria, streamer)
        if getattr(model, "_is_stateful", False):
            raise ValueError(f"{type(model).__name__} takes drafts only in the fused decoder's loop, not in this call")
        choosing, assisting = (logits_processor, stopping_criteria, config), (assistant_model, assistant_tokenizer)
        stock = type(model)._assisted_decoding
        return stock(self, input_ids, *choosing, synced_gpus, streamer, inputs_tensor, *assisting, tokenizer, **named)

    def _sample(
        self,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        synced_gpus: bool = False,
        streamer: BaseStreamer | None = None,
        **named: Any,
    ) -> Any:
        model, config = self._model, generation_config
        is_own = engine.on_all_ranks(model.base_model, not synced_gpus and _takes_own_loop(model, config, named))
        loop = _predicting_loop(model, input_ids, config, logits_processor, named, is_own) if self._predicts else None
        if is_own and not loop:
            with contextlib.suppress(Unsupported):  # `forward` says why
                loop = Loop(model, input_ids, config, named)
        if loop:
            return loop.run(logits_processor, stopping_criteria, streamer)
        choosing = logits_processor, stopping_criteria, config
        return model._sample(input_ids, *choosing, synced_gpus, streamer, **named)


@functools.cache
def _fused_class(kind: type) -> type:
    return type(kind.__name__, (_Fused, kind), {"__slots__": ("_model", "_predicts"), "__module__": kind.__module__})


def model_generate(model: Stock, *arguments: Any, **named: Any) -> Any:
    kind = model.__class__
    try:
        engine.runner_for(text_model(model))
    except Unsupported as reason:
        engine.fall_back(text_model(model), reason)
        configs = model.generation_config, named.get("generation_config"), *arguments[1:2]
        if not (named.get("use_mtp") or any(getattr(config, "use_mtp", None) for config in configs)):
            return kind.generate(model, *arguments, **named)
    fused: object = object.__new__(_fused_class(kind))
    object.__setattr__(fused, "__dict__", vars(model))
    object.__setattr__(fused, "_model", model)
    return kind.generate(fused, *arguments, **named)


def install(model: Stock) -> None:
    """Leaves a method that someone else has set, and goes inside accelerate's hook."""
    if "forward" not in vars(base := text_model(model)) or is_only_placed(base):
        setattr(base, forward_name(base), Method(base, "forward", forward))
        base._apply = Method(base, "_apply", engine.move)
    if "generate" not in vars(model) and hasattr(model, "generate") and hasattr(model, "lm_head"):
        model.generate = Method(model, "generate", model_generate)


def uninstall(model: Stock) -> None:
    base = text_model(model)
    for owner, name in ((model, "generate"), (base, "forward"), (base, "_apply")):
        if isinstance(vars(owner).get(name), Method):
            delattr(owner, name)
    if isinstance(vars(base).get("_old_forward"), Method):
        base._old_forward = MethodType(type(base).forward, base)
    engine.release(base)


def _checked_ids(model: Stock, ids: Tensor) -> Tensor:
    if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.dtype not in (torch.int64, torch.int32):
        raise FuseQuantError("input_ids must be an integer tensor of shape (batch, tokens), in int64 or int32")
    # On a GPU, an id outside the embedding would take the whole CUDA context down.
    vocabulary = model.get_input_embeddings().num_embeddings
    if ((ids < 0) | (ids >= vocabulary)).any():
        raise FuseQuantError(f"input_ids must lie in [0, {vocabulary}); use this model's own tokenizer")
    return ids


def generate(model: Stock, inputs: Tensor | None = None, *arguments: Any, **options: Any) -> Any:
    """`model.generate`, with the ids checked, and its tensors moved to the model's device."""
    if not callable(getattr(model, "generate", None)):
        raise FuseQuantError(f"{type(model).__name__} can't generate; load the model with its language-model head")
    if (named_ids := options.pop("input_ids", None)) is not None and inputs is not None:
        raise FuseQuantError("give the tokens as inputs or as input_ids, not as both")
    if (inputs := named_ids if inputs is None else inputs) is not None:
        inputs = _checked_ids(model, inputs).to(input_device(model))
        if inputs.numel() == 0 and options.get("inputs_embeds") is None:
            raise FuseQuantError("input_ids is empty; give at least one token")
    for name in (
        "attention_mask",
        "position_ids",
        "inputs_embeds",
        "negative_prompt_ids",
        "negative_prompt_attention_mask",
    ):
        if isinstance(options.get(name), Tensor):
            options[name] = options[name].to(input_device(model))
    if PLAN_ATTRIBUTE in vars(model):
        install(model)  # a model that an earlier release pickled lacks the methods
        if (
            options.get("cache_implementation") == "static"
            and engine.decoder_status(model, with_last_call=False) == "fused"
        ):
            del options["cache_implementation"]  # it asks for graphs, and pages have them
    elif options.get("use_mtp") and prediction.named_layers(model):
        say_once(_NO_DRAFTS + "only a quantized model has the fused decoder")
        options["use_mtp"] = False
    return model.generate(inputs, *arguments, **options)
