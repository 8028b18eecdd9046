"""Generating tokens."""

from typing import Any

from torch import Tensor

from fusequant.errors import FuseQuantError
from fusequant.models.generation import fast_path
from fusequant.models.generation.eligibility import Undescribable
from fusequant.models.placement.offload import input_device


def generate(model: Any, input_ids: Tensor | None = None, **options: Any) -> Any:
    """Takes the arguments of `model.generate` and gives its result. Tokens and mask may be on any device."""
    if not callable(getattr(model, "generate", None)):
        raise FuseQuantError(f"{type(model).__name__} can't generate; load the model with its language-model head")
    if input_ids is not None:
        if not isinstance(input_ids, Tensor) or input_ids.ndim != 2 or input_ids.is_floating_point():
            raise FuseQuantError("input_ids must be an integer tensor of shape (batch, tokens)")
        if input_ids.numel() == 0:
            raise FuseQuantError("input_ids is empty; give at least one token")
        # On a GPU, an id outside the embedding would take the whole CUDA context down.
        vocabulary = model.get_input_embeddings().num_embeddings
        if ((input_ids < 0) | (input_ids >= vocabulary)).any():
            raise FuseQuantError(f"input_ids must lie in [0, {vocabulary}); use this model's own tokenizer")
        input_ids = input_ids.to(input_device(model))
    if isinstance(options.get("attention_mask"), Tensor):
        options["attention_mask"] = options["attention_mask"].to(input_device(model))
    if input_ids is not None and input_ids.is_cuda:
        try:
            return fast_path.generate(model, input_ids, options)
        except Undescribable as reason:
            fast_path.say_slow(reason)
    return model.generate(input_ids, **options)
