"""Compiling a model's kernels ahead of time, from its config alone."""

import copy
import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from fusequant.errors import FuseQuantError
from fusequant.kernels.cuda.chips import TARGETS, chip_of
from fusequant.kernels.cuda.jit import compiler, cute_compiler, packs
from fusequant.kernels.formats import FLOAT_DTYPES
from fusequant.kernels.tilelang_jit import quiet_tilelang
from fusequant.models.attention_options import AttentionOptions, attach
from fusequant.models.checkpoints.files import Origin
from fusequant.models.checkpoints.reader import meta_model, read_declared, read_settings, stock_config
from fusequant.models.families.layers import Unsupported, text_model
from fusequant.models.generation import engine
from fusequant.models.generation.eligibility import describe
from fusequant.models.progress import progress
from fusequant.models.quantization.plan import Plan, make_plan
from fusequant.runtime.modules.base import QuantModule
from fusequant.runtime.modules.inventory import kernels_of
from fusequant.runtime.recipes import Recipe

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOAT_DTYPES}


def _dtype(name: str, config: PreTrainedConfig) -> torch.dtype:
    if name == "auto":
        if config.dtype is None:
            raise FuseQuantError(f"the config names no dtype; pass --dtype with one of {', '.join(_DTYPES)}")
        name = str(config.dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise FuseQuantError(f"the dtype must be one of {', '.join(_DTYPES)}; not {name!r}. Pass one as --dtype")
    return _DTYPES[name]


def _quantized_modules(plan: Plan, dtype: torch.dtype, with_input_scales: bool) -> dict[str, QuantModule]:
    modules = {name: target.empty(torch.device("meta"), dtype) for name, target in plan.targets.items()}
    for weight in (weight for module in modules.values() for weight in module._weights()):
        if with_input_scales and weight.takes_input_scales:
            weight.hold_input_scales()
    return modules


def _decoder_kernels(
    stock: Any, modules: dict[str, QuantModule], options: AttentionOptions, arch: str
) -> list[compiler.KernelId]:
    model = copy.deepcopy(stock)
    attach(model, options)
    for name, module in modules.items():
        model.set_submodule(name, module)
    try:
        decoder = describe(text_model(model))
    except Unsupported:
        return []
    return engine.kernels_of(
        decoder, engine.projector_for(decoder, {chip_of(arch).backend}), arch, model.get_output_embeddings()
    )


def needed_kernels(
    name_or_dir: str, recipe: Recipe | None, arch: str, dtype_name: str, note: Callable[[str], None]
) -> list[compiler.KernelId]:
    """Without a recipe, for the formats that the config declares."""
    origin = Origin.checked(name_or_dir)
    settings = read_settings(origin)
    config, _ = stock_config(origin, settings)
    dtype, declared = _dtype(dtype_name, config), read_declared(origin, settings)
    model = meta_model(origin, config, dtype)
    as_declared = [Recipe(scheme) for scheme in declared.likely_schemes()] or [Recipe()]
    recipes = [recipe] if recipe and (recipe.linears or recipe.experts or not recipe.kv_cache) else as_declared
    plans = [make_plan(model, each) for each in recipes]
    variants = [_quantized_modules(plan, dtype, False) for plan in plans]
    for plan in plans if declared.groups else ():
        if any(target.scheme.takes_input_scales for target in plan.targets.values()):
            variants.append(_quantized_modules(plan, dtype, True))
    modules = [module for variant in variants for module in variant.values()]
    unsupported_reasons = [module._unsupported_reason(dtype) for module in modules]
    if all(unsupported_reasons):
        raise FuseQuantError(f"nothing to build: {unsupported_reasons[0]}")
    for unsupported_reason in dict.fromkeys(filter(None, unsupported_reasons)):
        note(f"{unsupported_reasons.count(unsupported_reason)} layers will run in plain PyTorch: {unsupported_reason}")
    kernel_ids = [kernel_id for module in modules for kernel_id in kernels_of(module, dtype, arch)]
    options = AttentionOptions.of(recipe, settings)
    if options.kv_cache == "fp8" and (settings.get("quantization_config") or {}).get("kv_cache_scheme"):
        options = dataclasses.replace(options, scales=dict.fromkeys(range(config.num_hidden_layers), (1.0, 1.0)))
    kernel_ids += (kernel_id for variant in variants for kernel_id in _decoder_kernels(model, variant, options, arch))
    return list(dict.fromkeys(kernel_ids))


def build_pack(
    name_or_dir: str, recipe: Recipe | None, arch: str, folder: Path, dtype_name: str, note: Callable[[str], None]
) -> packs.Pack:
    if arch not in TARGETS:
        raise FuseQuantError(f"there are no kernels for the architecture {arch!r}; choose one of {', '.join(TARGETS)}")
    if unsupported_reason := compiler.missing_toolchain(arch):
        raise FuseQuantError(unsupported_reason)
    pack = packs.open_for_writing(folder, arch)
    kernel_ids = needed_kernels(name_or_dir, recipe, arch, dtype_name, note)
    if any(map(cute_compiler.is_cute, kernel_ids)) and (unsupported_reason := cute_compiler.missing_dsl()):
        raise FuseQuantError(unsupported_reason)
    compiled: dict[compiler.KernelId, object] = {}
    step = 2 * (os.cpu_count() or 1)
    for first in progress(range(0, len(kernel_ids), step), "Compiling"):
        batch = kernel_ids[first : first + step]
        compiled.update(zip(batch, compiler.build(batch, arch), strict=True))
    with quiet_tilelang():
        return pack.add(compiled, compiler.export)
