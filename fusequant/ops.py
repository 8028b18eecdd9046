"""Quantization operators, with the names, arguments and bytes of `tile_kernels.quant`. See docs/operators.md."""

from fusequant.kernels.ops.casts import (
    cast_back,
    per_block_cast,
    per_block_cast_lossless,
    per_block_cast_with_precomputed_sf,
    per_block_cast_with_sf_only,
    per_channel_cast,
    per_token_cast,
    per_token_cast_and_cast_back,
    per_token_cast_back,
    per_token_cast_with_precomputed_sf,
    per_token_cast_with_sf_only,
    unpack_from_e2m1fn_x2,
)
from fusequant.kernels.ops.fused import (
    rms_norm_and_per_token_cast,
    swiglu_backward,
    swiglu_forward,
    swiglu_forward_and_per_token_cast,
)
from fusequant.kernels.ops.nvfp4 import nvfp4_cast, swiglu_forward_and_nvfp4_cast
from fusequant.kernels.settings import (
    get_amax_clamp_for_quant,
    get_num_ai_cores,
    get_token_alignment,
    reset_runtime_config,
    set_amax_clamp_for_quant,
    set_num_ai_cores,
    set_token_alignment,
)

__all__ = [
    "cast_back",
    "get_amax_clamp_for_quant",
    "get_num_ai_cores",
    "get_token_alignment",
    "nvfp4_cast",
    "per_block_cast",
    "per_block_cast_lossless",
    "per_block_cast_with_precomputed_sf",
    "per_block_cast_with_sf_only",
    "per_channel_cast",
    "per_token_cast",
    "per_token_cast_and_cast_back",
    "per_token_cast_back",
    "per_token_cast_with_precomputed_sf",
    "per_token_cast_with_sf_only",
    "reset_runtime_config",
    "rms_norm_and_per_token_cast",
    "set_amax_clamp_for_quant",
    "set_num_ai_cores",
    "set_token_alignment",
    "swiglu_backward",
    "swiglu_forward",
    "swiglu_forward_and_nvfp4_cast",
    "swiglu_forward_and_per_token_cast",
    "unpack_from_e2m1fn_x2",
]
