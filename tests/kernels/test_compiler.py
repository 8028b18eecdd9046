"""Kernels compile to machine code for each target, with no GPU, and hold the instructions that they should."""

import os
import pickle
import re
import subprocess
import sys

import pytest
import torch
from transformers import DeepseekV2Config, DeepseekV3Config, Qwen3MoeConfig

import fusequant as fq
from fusequant.bench.model import V2_LITE
from fusequant.doctor.conversions import PROBES
from fusequant.kernels.cuda import tilings
from fusequant.kernels.cuda.chips import CHIPS, TARGETS, chip_of, on_hopper
from fusequant.kernels.cuda.jit import compiler, cute_compiler
from fusequant.kernels.cuda.quant import elementwise
from fusequant.kernels.cuda.quant.activations import Quantizer
from fusequant.kernels.cuda.specs import Epilogue, RingTiling
from fusequant.kernels.formats import INT8, MXFP4, MXFP8, NVFP4, Format, is_microscaled
from fusequant.kernels.steps import Sinkhorn
from fusequant.kernels.tilelang_jit import PRINT_SOURCE
from fusequant.models.kernel_pack import needed_kernels
from fusequant.runtime.modules.inventory import kernels_of
from fusequant.runtime.recipes import SCHEMES
from tests.kernels import machine_code
from tests.kernels.machine_code import instructions
from tests.models.tiny import WHOLE_RUNS, tiny_model

pytestmark = [
    pytest.mark.matrix,
    pytest.mark.skipif(bool(compiler.missing_toolchain()), reason=str(compiler.missing_toolchain())),
]

# Each of the others takes the sources of one of these.
MAIN_TARGETS = "sm_90a", "sm_100a", "sm_120a"
RELINQUISHES = "UVIRTCOUNT.DEALLOC"  # the permit to allocate tensor memory
BF16, FP32 = torch.bfloat16, torch.float32
PLAIN = elementwise.operand(BF16)
FP8 = elementwise.operand(torch.float8_e4m3fn, Format("e4m3", (1, 128)))
FP4 = elementwise.operand(torch.int8, MXFP4, torch.int32)
SORT = "cuda.moe.routing:sort_routes", torch.int64, False
ELEMENTWISE = [
    elementwise.cast_kernel(PLAIN, FP8.format, FP32, 7168, True, "nearest"),
    elementwise.cast_kernel(FP8, FP4.format, torch.int32, 7168, False, "stochastic"),
    elementwise.cast_kernel(PLAIN, Format("e4m3", (128, 128)), FP32, 7168, True, "nearest"),
    elementwise.rescale_kernel(FP4, PLAIN, True),
    elementwise.lossless_kernel(FP4, Format("e4m3", (32, 32)), FP32, True),
    elementwise.swiglu_kernel(BF16, FP8, True, (True, True, True, True)),
    elementwise.swiglu_backward_kernel((BF16,) * 3, 2048, True, (True, True, True, False), True),
    elementwise.norm_kernel(BF16, FP8, 7168, True, True),
    ("cuda.moe.routing:sort_routes", torch.int64, True),
    ("cuda.moe.routing:cut_tiles",),
    ("cuda.moe.routing:dispatch", BF16, FP8, tilings.DISPATCH, True),
    ("cuda.moe.routing:combine", BF16, FP32, tilings.COMBINE, None),
    ("cuda.gemm.epilogue:epilogue", Epilogue(FP32, BF16, True, True, True, True), tilings.EPILOGUE),
    ("cuda.blackwell.kernels.scale_tiles:swizzle_scales", torch.uint8),
]


def layer_kernels(arch, recipes=SCHEMES):
    """What these recipes' layers ask for."""
    for recipe in recipes:
        layers = (
            fq.nn.QuantMLP(2048, 1024, False, recipe, device="meta"),
            fq.nn.QuantExperts(4, 2048, 1024, recipe, device="meta"),
        )
        yield from (kernel_id for layer in layers for kernel_id in kernels_of(layer, BF16, arch))


def gemms_of(weights):
    """Each GEMM, with the targets that use it. What differs only in its epilogue counts as one."""
    found = {}
    for arch in MAIN_TARGETS:
        for kernel_id in layer_kernels(arch, [name for name, scheme in SCHEMES.items() if scheme.weights == weights]):
            if kernel_id[0].endswith(("_gemm", "gemv")):
                key = tuple(p._replace(with_row_scales=False) if hasattr(p, "operand") else p for p in kernel_id)
                key = (kernel_id[0],) if kernel_id[0].endswith("gemv") else key
                found[key] = kernel_id, tuple(dict.fromkeys((*found.get(key, (None, ()))[1], arch)))
    return dict(found.values())


def shard_of(weights):
    """Three formats share these GEMMs. NVFP4 takes every tiling, and the others one of each kernel and target."""
    gemms = gemms_of(weights)
    if not is_microscaled(weights):  # these reuse the others' tilings, so each target's last stands for all
        tiled = {arch: each for each, archs in gemms.items() for arch in archs if hasattr(each[1], "wgmma")}
        in_cpp = {each[0]: each for each in gemms if each[0].endswith(("prefill_fp8_gemm", "streamed_gemm"))}
        return {kernel_id: gemms[kernel_id] for kernel_id in (*tiled.values(), *in_cpp.values())}
    if weights not in (MXFP4, MXFP8):
        return gemms
    shared = {(name, tiling[:3]) for name, tiling, *_ in gemms_of(NVFP4)}
    kept = {(p[0], archs) if (p[0], p[1][:3]) in shared else p: p for p, archs in gemms.items()}
    return {kernel_id: gemms[kernel_id] for kernel_id in kept.values()}


def has(code, pattern):
    return any(re.match(pattern, name) for name in code)


def waits_for_the_previous_kernel(code):
    """With dependent launch, a load through the read-only cache could see that kernel's unfinished output."""
    return "ACQBULK" in code and not has(code, r"LDG.*CONSTANT")


def test_the_elementwise_kernels_compile_for_every_target():
    for kernel_id, arch, code in instructions(dict.fromkeys(ELEMENTWISE, tuple(MAIN_TARGETS))):
        assert waits_for_the_previous_kernel(code), (kernel_id, arch)


def matrix_instructions(kernel_id, arch):
    name, tiling, *choices = kernel_id
    if name.endswith("tensor_memory_gemm"):
        return {"UTCQMMA", "UTCCP", RELINQUISHES}
    if name.endswith("tensor_memory_fp8_gemm"):
        return {"UTCQMMA", "LDTM", RELINQUISHES}
    if name.endswith("gemv") and tiling.parts[0].activations == INT8:
        return {"IMMA"}
    if name.endswith("prefill_fp8_gemm"):
        return {"IGMMA" if INT8 in choices[0] else "QGMMA", "UTMASTG"}
    if name.endswith("streamed_gemm"):
        return {"QGMMA" if choices[0].operand.itemsize == 1 else "HMMA"}
    if INT8 in choices:
        return {"IGMMA" if tiling.wgmma else "IMMA"}
    if name.endswith("warp_gemm"):
        return {"OMMA.SF" if choices[0].weights == NVFP4 else "QMMA.SF"}
    in_fp8 = name.endswith(("fp8_gemm", "casting_gemm"))
    if "multistage" in name:
        return {"LDGSTS", "QMMA" if in_fp8 and arch == "sm_89" else "HMMA"}
    if getattr(tiling, "wgmma", False):
        return {"QGMMA" if in_fp8 else "HGMMA"}
    return {"QMMA" if in_fp8 and arch.startswith("sm_12") else "HMMA"}


@pytest.mark.parametrize("weights", dict.fromkeys(scheme.weights for scheme in SCHEMES.values()), ids=str)
def test_the_gemms_compile_to_their_targets_matrix_instructions(weights, pytestconfig):
    built = list(instructions(gemms_of(weights) if pytestconfig.option.exhaustive else shard_of(weights)))
    assert {arch for _, arch, _ in built} == set(MAIN_TARGETS)
    for kernel_id, arch, code in built:
        assert all(has(code, name) for name in matrix_instructions(kernel_id, arch)), (kernel_id, arch)
        assert waits_for_the_previous_kernel(code), (kernel_id, arch)


@pytest.mark.parametrize("arch", [arch for arch, chip in CHIPS.items() if chip.tma and arch not in MAIN_TARGETS])
def test_the_other_blackwells_compile_one_kernel_of_each_kind(arch, tmp_path, pytestconfig):
    kernel_ids = [*dict.fromkeys(layer_kernels(arch))]
    if not pytestconfig.option.exhaustive:
        kernel_ids = [*{kernel_id[0]: kernel_id for kernel_id in kernel_ids}.values()]
    cute = [*filter(cute_compiler.is_cute, kernel_ids)]
    assert all(map(waits_for_the_previous_kernel, cute_instructions(cute, arch, tmp_path).values()))
    built = list(instructions({kernel_id: (arch,) for kernel_id in kernel_ids if kernel_id not in cute}))
    native = "tensor_memory_gemm" if CHIPS[arch].tensor_memory else "warp_gemm"
    assert any(kernel_id[0].endswith(native) for kernel_id, *_ in built)
    for kernel_id, _, code in built:
        wanted = matrix_instructions(kernel_id, arch) if kernel_id[0].endswith("_gemm") else ()
        assert all(has(code, name) for name in wanted) and waits_for_the_previous_kernel(code), kernel_id


ATTENTION_PRODUCTS = (
    "split_kv_attention",
    "clustered_attention",
    "absorb_queries",
    "rope_and_absorb",
    "expand_latents",
    "_step",
)


def test_the_decoder_s_steps_compile_for_hopper(tmp_path):
    """They differ by recipe only in the GEMVs, so one model mixes two."""
    tiny_model("deepseek_v3", **WHOLE_RUNS).config.save_pretrained(tmp_path)
    kernel_ids = needed_kernels(str(tmp_path), fq.Recipe("fp8", experts="nvfp4"), "sm_90a", "auto", print)
    kernel_ids.append(("cuda.residual.hyper_connection:weigh_streams", Sinkhorn(4, 20, 1e-6)))
    kernel_ids.append(("cuda.attention.prefill:prefill_attention", BF16, 128, 64, 128))
    steps = ("cuda.attention.", "cuda.residual.", "cuda.moe.router", "cuda.gemm.gemv")
    by_name = {kernel_id[0]: kernel_id for kernel_id in kernel_ids if kernel_id[0].startswith(steps)}
    assert len(by_name) == 11
    for kernel_id, _, code in instructions(dict.fromkeys(by_name.values(), ("sm_90a",))):
        assert waits_for_the_previous_kernel(code) and (has(code, "HGMMA") or "prefill" not in kernel_id[0]), kernel_id
        assert has(code, "HMMA") == kernel_id[0].endswith(("gemv", *ATTENTION_PRODUCTS)), kernel_id


# The first layers of DeepSeek-V2-Lite, DeepSeek-V3 and Qwen3-30B-A3B, which have all their kinds.
MODELS = (
    DeepseekV2Config(**V2_LITE | {"num_hidden_layers": 2}),
    DeepseekV3Config(num_hidden_layers=2, first_k_dense_replace=1),
    Qwen3MoeConfig(num_hidden_layers=1, head_dim=128),
)


def model_kernels(arch, configs, recipes, folder):
    for config in configs:
        config.save_pretrained(folder)
        for recipe in recipes:
            yield from needed_kernels(str(folder), fq.Recipe(recipe), arch, "bfloat16", pytest.fail)


def assert_suits_its_chip(kernel_id, arch, code):
    name = kernel_id[0]
    if name.endswith(("_gemm", "gemv")):
        assert all(has(code, wanted) for wanted in matrix_instructions(kernel_id, arch)), kernel_id
    elif "prefill" not in name:
        assert has(code, "HMMA") == name.endswith(ATTENTION_PRODUCTS), kernel_id
    if chip_of(arch).tma:
        assert "prefill" in name or waits_for_the_previous_kernel(code), kernel_id
        assert has(code, "UTMALDG") or not name.endswith((":fp8_gemm", ":decoding_gemm")), kernel_id
    else:
        assert not has(code, "UTMA|ACQBULK|PREEXIT|SYNCS"), kernel_id
    assert chip_of(arch).fp8 or not has(code, r"F2FP.*E4M3"), kernel_id


def assert_compile(kernel_ids, arch, folder):
    cute = [*filter(cute_compiler.is_cute, kernel_ids)]
    for kernel_id, code in (cute_instructions(cute, arch, folder) if cute else {}).items():
        assert_suits_its_chip(kernel_id, arch, code)
    for built in instructions({kernel_id: (arch,) for kernel_id in kernel_ids if kernel_id not in cute}):
        assert_suits_its_chip(*built)


STEPS = (
    "add_norm",
    "route",
    "rope_and_store",
    "absorb_queries",
    "split_kv_attention",
    ":merge",
    "expand_latents",
    "gemv",
)
# What differs from the targets above: the steps, and every kind of kernel on the least of the chips.
SHARDS = {
    "sm_80": (("fp8", "nvfp4-a4"), ("",)),
    "sm_86": (("mxfp8",), ("_gemm", "split_kv_attention")),
    "sm_89": (("fp8", "mxfp4"), ("_gemm", "gemv", "quantizer")),
    on_hopper("sm_80"): (("nvfp4-a4",), ("_gemm", "quantizer")),
    "sm_100a": (("fp8",), STEPS),
    "sm_120a": (("nvfp4",), STEPS),
    "sm_120f": (("fp8", "mxfp4"), ("fp8_gemm", "quantizer")),
}


@pytest.mark.parametrize("arch", SHARDS)
def test_one_of_each_kind_of_a_model_s_kernels_suits_its_chip(arch, tmp_path):
    recipes, kinds = SHARDS[arch]
    by_name = {each[0]: each for each in model_kernels(arch, MODELS[:1], recipes, tmp_path) if each[0].endswith(kinds)}
    assert all(any(name.endswith(kind) for name in by_name) for kind in kinds)
    assert_compile(by_name.values(), arch, tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", TARGETS)
def test_every_kernel_of_three_models_in_every_recipe_suits_its_chip(arch, tmp_path):
    assert_compile(dict.fromkeys(model_kernels(arch, MODELS, SCHEMES, tmp_path)), arch, tmp_path)


def test_the_experts_ring_compiles_alone(tmp_path):
    """With no other kernel in its file, whose includes could stand in for its own."""
    gemvs = [each for each in model_kernels("sm_90a", MODELS[:1], ["fp8"], tmp_path) if each[0].endswith("gemv")]
    ring = next(each for each in gemvs if isinstance(each[1].tiling, RingTiling))
    assert compiler.build([ring], "sm_90a")


def test_a_kernel_beyond_its_chip_s_limits_is_noticed():
    prefill = machine_code.source_of(("cuda.attention.prefill:prefill_attention", BF16, 128, 64, 128), "sm_90a")
    limits = {arch: machine_code.exceeded_limits(prefill, "Used 168 registers", (), CHIPS[arch]) for arch in CHIPS}
    assert [arch for arch in CHIPS if limits[arch]] == ["sm_80", "sm_86", "sm_89", "sm_120a", "sm_121a"]
    assert "registers" in machine_code.exceeded_limits(prefill, "Used 200 registers", (), CHIPS["sm_90a"])[0]


def cute_instructions(kernel_ids, arch, tmp_path):
    """The DSL can abort inside LLVM, so it gets a process of its own, which names each kernel before it starts."""
    script = (
        "import pickle, sys; from tests.kernels.machine_code import cute_instructions_of\n"
        "kernel_ids, arch = pickle.load(open(sys.argv[1], 'rb'))\n"
        "results = [print('compiling', p, flush=True) or cute_instructions_of(p, arch) for p in kernel_ids]\n"
        "pickle.dump(results, open(sys.argv[1], 'wb'))"
    )
    (path := tmp_path / "exchange").write_bytes(pickle.dumps((kernel_ids, arch)))
    result = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert result.returncode == 0, f"{result.stdout.splitlines()[-1:]} ended with {result.returncode}: {result.stderr}"
    return dict(zip(kernel_ids, pickle.loads(path.read_bytes()), strict=True))


def quantizers(arch):
    """Each format in each layout that the layers use, with their sources taken in turn, and then the other sources."""
    by_output = {}
    for kernel_id in filter(cute_compiler.is_cute, layer_kernels(arch)):
        by_output.setdefault((kernel_id[1].format, kernel_id[1].target), {})[kernel_id[1]] = None
    return [
        *(list(specs)[i % len(specs)] for i, specs in enumerate(by_output.values())),
        Quantizer(BF16, "rms_norm", NVFP4, "swizzled", depth=2),
        Quantizer(torch.float16, "rms_norm", MXFP4, "linear", aligned=False),
        Quantizer(FP32, "plain", NVFP4, "linear", given_scale=True),
        Quantizer(BF16, "swiglu", NVFP4, "swizzled", tiled=True, input_scales="expert"),
        Quantizer(torch.float8_e4m3fn, "linear", MXFP8, "swizzled"),
        Quantizer(torch.int8, "swizzled", NVFP4, "interleaved"),
    ]


@pytest.mark.parametrize("arch", MAIN_TARGETS)
def test_conversions_and_quantizers_use_the_hardware_s_instructions_where_it_has_them(arch, tmp_path, pytestconfig):
    specs, has_e2m1 = quantizers(arch), arch != "sm_90a"
    if has_e2m1 and not pytestconfig.option.exhaustive:  # both Blackwells get the same source, so they take turns
        specs = specs[arch == "sm_120a" :: 2]
    kernel_ids = [
        *(("cuda.quant.cute.probe:probe", *p) for p in PROBES),
        *(("cuda.quant.cute.quantizer:quantizer", s) for s in specs),
    ]
    code = {kernel_id[1:]: names for kernel_id, names in cute_instructions(kernel_ids, arch, tmp_path).items()}
    for way, pattern in {"nearest": r"F2I(\.NTZ)?$", "zero": r"F2I\.TRUNC", "down": r"F2I\.FLOOR"}.items():
        assert has(code["round", way], pattern)
    assert has(code["encode", "e4m3"], r"F2FP\.SATFINITE\.E4M3") and has(code["decode", "e4m3"], r"F2FP\.F16\.E4M3")
    assert has(code["encode", "e2m1"], r"F2FP\.SATFINITE\.E2M1") == has_e2m1
    assert has(code["decode", "e2m1"], r"F2FP\.F16\.E2M1") == has_e2m1
    for spec in specs:
        encodes_fp4 = spec.format in (NVFP4, MXFP4) and spec.source not in ("linear", "swizzled")
        assert has(code[spec,], r"F2FP\.SATFINITE\.E2M1") == (encodes_fp4 and has_e2m1), spec
        assert waits_for_the_previous_kernel(code[spec,]), spec


def test_a_compiler_that_aborts_is_named(tmp_path):
    with pytest.raises(AssertionError, match=r"compiling.*no_such_function"):
        cute_instructions([("cuda.quant.cute.probe:no_such_function",)], "sm_90a", tmp_path)


def test_processes_share_the_disk_cache_and_keep_standard_output_clean(tmp_path):
    kernel_ids = [SORT, ("cuda.quant.cute.probe:probe", "round", "zero")]
    script = f"import torch; from fusequant.kernels.cuda.jit import compiler; compiler.prepare({kernel_ids}, 'sm_90a')"
    caches = {"TILELANG_CACHE_DIR": str(tmp_path / "a cache"), cute_compiler.CACHE_VARIABLE: str(tmp_path / "é $b")}
    environment = os.environ | caches | {PRINT_SOURCE: "1"}

    def start(preamble=""):
        command = [sys.executable, "-c", preamble + script]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def finish(process):
        output, errors = process.communicate()
        assert (process.returncode, output) == (0, ""), errors
        assert "sort_routes_kernel" in errors

    for process in [start(), start()]:
        finish(process)
    finish(start("import sys, tilelang.contrib.nvcc as n; n.compile_cuda = sys.modules['cutlass'] = None; "))
