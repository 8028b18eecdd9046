"""Quantizes each tensor as `from_pretrained` reads it, through transformers' quantizer interface.

transformers finds the files, renames and stacks tensors and places them. This intercepts the ones that belong to a
site, and swaps the site's stand-in into the model once its last tensor has come.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from fusequant.errors import FuseQuantError
from fusequant.models.files import check_weights_file
from fusequant.models.patching import mark_patched
from fusequant.models.planning import Plan, make_plan
from fusequant.models.reports import tensor_bytes
from fusequant.models.sites import Site
from fusequant.runtime.base import QuantModule
from fusequant.runtime.recipes import Recipe

_METHOD = "fusequant-on-load"


class LoadAborted(BaseException):
    """Carries an error past transformers, which would log an `Exception` and read the rest of the checkpoint."""


@register_quantization_config(_METHOD)
class QuantizeOnLoad(QuantizationConfigMixin):
    def __init__(self, recipe: Recipe | None = None) -> None:
        self.quant_method, self.recipe = _METHOD, recipe  # type: ignore[assignment]
        self.awaited: set[str] = set()  # the sites' tensors that have not come yet

    def __deepcopy__(self, memo: Any) -> "QuantizeOnLoad":
        """from_pretrained copies its options, but `load` reads `awaited` from the one that it passed."""
        return self

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD, "recipe": str(self.recipe)}


class _Intercept(ConversionOps):
    def __init__(self, quantizer: "_StreamingQuantizer") -> None:
        self.quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], *patterns: Any, **context: Any) -> dict[str, Any]:
        try:
            for name, values in input_dict.items():
                self.quantizer.take(context["model"], name, values[0] if isinstance(values, list) else values)
                context["missing_keys"].discard(name)
        except Exception as error:
            raise LoadAborted from error
        return {}


@register_quantizer(_METHOD)
class _StreamingQuantizer(HfQuantizer):
    is_trainable = False

    def __init__(self, quantization_config: QuantizeOnLoad, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self.recipe = quantization_config.recipe
        self.plan: Plan | None = None
        self.shapes: dict[str, torch.Size] = {}
        self.site_of: dict[str, Site] = {}  # by parameter name
        self.awaited = quantization_config.awaited
        self.unfinished: dict[str, QuantModule] = {}

    def is_serializable(self) -> bool:
        return False

    def validate_environment(self, *arguments: Any, device_map: Any = None, **options: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) and self.recipe else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise FuseQuantError("device_map offloads layers, which packed weights don't support; use a smaller recipe")

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **options: Any) -> None:
        for path in checkpoint_files or ():
            check_weights_file(path)
        self.shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        if self.recipe is not None:
            self.plan = make_plan(model, self.recipe)
            # The head may be tied to the embedding, so it waits until the end.
            sites = (site for site in self.plan.sites.values() if site.name != self.plan.head)
            self.site_of = {f"{site.name}.{key}": site for site in sites for key in site.shapes}
            self.awaited.update(self.site_of)

    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        return param_name in self.site_of

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if param_name not in self.site_of or param.ndim < 2:
            return param.element_size()
        return self.site_of[param_name].scheme.weights.bytes_per_value()

    def get_quantize_ops(self) -> ConversionOps:
        return _Intercept(self)

    def take(self, model: Any, name: str, values: Tensor) -> None:
        site = self.site_of[name]
        if site.name not in self.unfinished:
            self.unfinished[site.name] = site.empty(values.device, values.dtype)
        site.write(self.unfinished[site.name], name.removeprefix(f"{site.name}."), values)
        self.awaited.discard(name)
        if not any(f"{site.name}.{key}" in self.awaited for key in site.shapes):
            model.set_submodule(site.name, self.unfinished.pop(site.name))

    def misshapen(self, model: Any) -> list[tuple[str, torch.Size, torch.Size]]:
        """Each tensor's name, shape and proper shape. With a quantizer present, transformers 5.17 doesn't check."""
        shapes = ((name, tensor.shape) for name, tensor in model.state_dict().items())
        return [(name, shape, self.shapes[name]) for name, shape in shapes if shape != self.shapes.get(name, shape)]

    def finish(self, model: Any) -> None:
        """Leave the model as `patch` would have, with no trace of this quantizer."""
        for owner, attribute in (
            (model, "hf_quantizer"),
            (model, "quantization_method"),
            (model.config, "quantization_config"),
        ):
            vars(owner).pop(attribute, None)
        # Reversing the conversions that ran through this quantizer would stop a later save_pretrained.
        vars(model).pop("_weight_conversions", None)
        for module in model.modules():
            vars(module).pop("is_quantized", None)
            vars(getattr(module, "config", module)).pop("_is_quantized", None)
        if self.plan is None:
            return
        # Weights are tied only now, so the skeleton counted a tied head twice.
        packed = (model.get_submodule(name) for name in self.plan.sites if name != self.plan.head)
        unpacked = sum(self.shapes[name].numel() for name in self.site_of) * model.dtype.itemsize
        self.plan.bytes_before = tensor_bytes(model) - sum(map(tensor_bytes, packed)) + unpacked
        if head := self.plan.head:
            model.set_submodule(head, self.plan.sites[head].quantized(model.get_submodule(head)))
        mark_patched(model, self.plan)
