"""Writes and decodes the published checkpoint formats, with none of fusequant's code."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

from tests.models.tiny import tiny_model

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
_V4_LINEAR = r"(attn\.(wq_a|wq_b|wkv|wo_a|wo_b)|indexer\.wq_b|\.w[123])\.weight"
_LINEAR = re.compile(rf".*(_proj|_with_mqa)\.weight|.*{_V4_LINEAR}")
_SUFFIX = re.compile(r"\.(weight(_packed|_scale(_inv|_2)?|_global_scale)?|scale|input(_global)?_scale)$")


def _fp8(rows, width):
    return (torch.randn(rows, width) * 90).clamp(-448, 448).to(E4M3)


def _fp4(rows, width):
    return torch.randint(256, (rows, width // 2), dtype=torch.uint8)


def _grid(rows, width, block):
    return -(-rows // block[0]), -(-width // block[1])


def _floats(rows, width, block=(128, 128)):
    return (torch.rand(_grid(rows, width, block)) + 0.5) * 2e-4


def _exponents(rows, width, block, around):
    return torch.randint(around - 1, around + 2, _grid(rows, width, block), dtype=torch.uint8)


def _nvfp4(rows, width):
    return _fp4(rows, width), (torch.rand(_grid(rows, width, (1, 16))) * 400 + 8).to(E4M3), (torch.rand(()) + 1) * 3e-5


def modelopt_nvfp4(rows, width):
    codes, scale, outer = _nvfp4(rows, width)
    return {"weight": codes, "weight_scale": scale, "weight_scale_2": outer, "input_scale": (torch.rand(()) + 1) / 900}


def compressed_nvfp4(rows, width):
    codes, scale, outer = _nvfp4(rows, width)
    outers = {"weight_global_scale": 1 / outer[None], "input_global_scale": (torch.rand(1) + 1) * 400}
    return {"weight_packed": codes, "weight_scale": scale, **outers}


def deepseek_fp8(rows, width):
    return {"weight": _fp8(rows, width), "weight_scale_inv": _floats(rows, width)}


def v4_fp8(rows, width, block=(128, 128)):
    return {"weight": _fp8(rows, width), "scale": _exponents(rows, width, block, 115).view(E8M0)}


def v4_fp4(rows, width):
    return {"weight": _fp4(rows, width).view(torch.int8), "scale": _exponents(rows, width, (1, 32), 120).view(E8M0)}


def _mxfp4(name):
    return lambda *shape: {name: _fp4(*shape), "weight_scale": _exponents(*shape, (1, 32), 120)}


def _mxfp8(rows, width):
    return {"weight": _fp8(rows, width), "weight_scale": _exponents(rows, width, (1, 32), 115)}


def compressed(bits, inputs, **layout):
    common = {"num_bits": bits, "type": "float", "symmetric": True}
    group = {"targets": ["Linear"], "weights": common | layout}
    group["input_activations"] = inputs and common | {"group_size": inputs, "dynamic": True}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ["lm_head"]}


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **more}


FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
UE8M0 = FP8 | {"scale_fmt": "ue8m0"}
# A matrix's tensors, the config, and the scheme that the report should name.
FORMATS = {
    "deepseek": (deepseek_fp8, FP8, "fp8"),
    "deepseek ue8m0": (deepseek_fp8, UE8M0, "e4m3:128x128:fp32 × e4m3:1x128:pow2"),
    "modelopt nvfp4": (modelopt_nvfp4, modelopt("NVFP4"), "nvfp4-a4"),
    "modelopt nvfp4 weights": (modelopt_nvfp4, modelopt("W4A16_NVFP4"), "nvfp4"),
    "modelopt nvfp4, stale config": (modelopt_nvfp4, FP8, "nvfp4-a4"),
    "modelopt mxfp4": (_mxfp4("weight"), modelopt("MXFP4"), "e2m1:1x32:e8m0 × e2m1:1x32:e8m0"),
    "modelopt mxfp8": (_mxfp8, modelopt("MXFP8"), "mxfp8"),
    "modelopt block": (
        lambda *shape: {"weight": _fp8(*shape), "weight_scale": _floats(*shape)[:, None, :, None]},
        modelopt("FP8_PB_WO"),
        "e4m3:128x128:fp32 × unquantized",
    ),
    "compressed nvfp4": (compressed_nvfp4, compressed(4, 16, group_size=16), "nvfp4-a4"),
    "compressed mxfp4": (_mxfp4("weight_packed"), compressed(4, None, group_size=32), "e2m1:1x32:e8m0 × unquantized"),
    "compressed mxfp8": (_mxfp8, compressed(8, 32, group_size=32), "mxfp8"),
    "compressed block": (
        lambda *shape: {"weight": _fp8(*shape), "weight_scale": _floats(*shape).bfloat16()},
        compressed(8, 128, block_structure=[128, 128]),
        "fp8",
    ),
}


def read_tensors(folder):
    return {name: value.clone() for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}


def write_tensors(folder, tensors):
    save_file({name: value.contiguous() for name, value in tensors.items()}, folder / "model.safetensors")


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def publish(folder, tensors_for, config, family="deepseek_v3", experts=None, **sizes):
    """A tiny model whose linears hold random codes. `experts` gives the routed experts another format."""
    tiny_model(family, **sizes).save_pretrained(folder)
    tensors = read_tensors(folder)
    for name in [name for name in sorted(tensors) if _LINEAR.fullmatch(name) and "weights_proj" not in name]:
        make = experts if experts and ".experts." in name else tensors_for
        made = make(*tensors.pop(name).shape)
        tensors |= {f"{name.removesuffix('.weight')}.{suffix}": value for suffix, value in made.items()}
    write_tensors(folder, tensors)
    edit_config(folder, quantization_config=config)
    return folder


def _decoded(parts, square):
    codes = parts.get("weight_packed", parts.get("weight"))
    scale = next(parts[name] for name in ("weight_scale", "weight_scale_inv", "scale") if name in parts)
    if codes.dtype == E4M3:
        values = codes.double()
        block = (1, 32) if len(scale) == len(codes) else square
    else:
        nibbles = codes.view(torch.uint8).long()
        values = E2M1[torch.stack([nibbles & 15, nibbles >> 4], -1).flatten(1)].double()
        block = 1, 16 if scale.dtype == E4M3 else 32
    scale = 2 ** (scale.view(torch.uint8).double() - 127) if scale.dtype in (torch.uint8, E8M0) else scale.double()
    scale = scale.reshape(_grid(*values.shape, block)).repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    values *= scale[: len(values), : values.shape[1]]
    return (values * parts.get("weight_scale_2", 1) / parts.get("weight_global_scale", 1)).float()


def decode(source, target, square=(128, 128)):
    """An FP32 copy of a checkpoint, under the same names."""
    tensors = read_tensors(source)
    for stem in {_SUFFIX.sub("", name) for name, value in tensors.items() if value.itemsize == 1}:
        parts = {name.rpartition(".")[2]: tensors.pop(name) for name in list(tensors) if _SUFFIX.sub("", name) == stem}
        tensors[f"{stem}.weight"] = _decoded(parts, square)
    config = json.loads((source / "config.json").read_text())
    target.mkdir()
    (target / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k != "quantization_config"}))
    write_tensors(target, tensors)
    return target
