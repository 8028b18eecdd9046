"""The kernels of fp8-channel, int8 and int4: from their source on emulated instructions, and on a Hopper."""

import ctypes
import functools
import itertools

import pytest
import torch

from fusequant.doctor import checks
from fusequant.kernels import dispatch
from fusequant.kernels.cuda import hopper
from fusequant.kernels.cuda.ampere import Ampere
from fusequant.kernels.cuda.blackwell import gemms as blackwell
from fusequant.kernels.cuda.gemm.backends.base import Job, Problem, tensors_of
from fusequant.kernels.cuda.gemm.backends.fp8 import plan_fp8_tokens
from fusequant.kernels.cuda.gemm.backends.gemv import project
from fusequant.kernels.cuda.specs import WEIGHT_NAMES
from fusequant.kernels.cuda.support import layer_unsupported_reason
from fusequant.kernels.first_use import copied
from fusequant.kernels.formats import DATA_DTYPES, FP8_CHANNEL, INT4, INT8, SCALE_DTYPES, Format, Quantized, Weight
from fusequant.kernels.plans import spec_of
from fusequant.kernels.reference import casts, fused
from fusequant.kernels.reference import steps as reference
from fusequant.kernels.steps import Projection
from fusequant.runtime.recipes import SCHEMES, Scheme
from tests.kernels import host_model as host
from tests.kernels import test_step_kernels
from tests.kernels.host_model import warps
from tests.kernels.test_emulated_gemms import assert_dense, assert_grouped, emulated, random_weight
from tests.kernels.test_layer_kernels import ONE_PRODUCT, assert_rows_close
from tests.support import activations, assert_same_bytes, assert_same_values, poisoned, relative_error, with_non_finite

BF16, FP16, matrix, slow = torch.bfloat16, torch.float16, pytest.mark.matrix, pytest.mark.exhaustive
RECIPES = "fp8-channel", "int8", "int4"
AWQ = Format("uint4", (1, 128), "fp16")
CHANNEL, BYTES, NIBBLES = (SCHEMES[recipe] for recipe in RECIPES)
DECODED = [FP8_CHANNEL, INT8, *(Format(e, (1, 32), s) for e in ("int4", "uint4") for s in ("bf16", "fp16"))]
KINDS = {BF16: "bf16", FP16: "f16"}


on_both = pytest.mark.parametrize(
    "device_as", ["emulated", pytest.param("hopper", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture
def device_as(request):
    return functools.partial(emulated, request) if request.param == "emulated" else request.getfixturevalue("act_as")


@functools.cache
def decoders():
    """Each takes pairs of runs and their scales, and gives both halves of what a thread holds."""
    from fusequant.kernels.cuda.gemm.weights import FULL_HEADER

    functions = (
        f'extern "C" void {name}_{kind}(uint *a, uint *rows, uint *scales, int count) {{ FQ_EACH(i, 2 * count) '
        f"fq::decode<fq::{name}, fq::{kind}>(a + 16 * i, rows + i / 2 * {2 * fmt.bits}, scales + i / 2 * 2, i % 2); }}"
        for fmt, kind in itertools.product(DECODED, KINDS.values())
        for name in [WEIGHT_NAMES[fmt]]
    )
    return host.library(warps.adapted(FULL_HEADER + "\n".join(functions)))


@pytest.mark.parametrize("dtype", KINDS, ids=str)
@pytest.mark.parametrize("fmt", DECODED, ids=str)
def test_every_code_decodes_to_the_reference_s_value_rounded_once(host_model, fmt, dtype):
    """Scales have every mantissa, both signs, and sizes that FP16 holds. Each code comes in every place of a run."""
    runs, codes = 4096, 1 << fmt.bits
    every = (torch.arange(runs)[:, None] + torch.randperm(codes).repeat(2)[:32]) % codes
    every = every.where(every & 127 != 127, 0) if fmt == FP8_CHANNEL else every  # NaN, which no cast gives
    data = (every[:, ::2] | every[:, 1::2] << 4 if fmt.is_int4 else every).byte().view(DATA_DTYPES[fmt.element])
    sf, words = torch.ones(runs, 1), torch.zeros(runs, 2, dtype=BF16)
    if fmt.is_int4:
        scales = (1 + torch.randperm(runs) % 1024 / 1024) * 2.0 ** torch.randint(-14, 11, (runs,))
        scales = (scales * torch.randn(runs).sign()).index_fill_(0, torch.tensor([7]), 0)
        words = torch.stack([scales, torch.randint(16, (runs,))], 1).to(SCALE_DTYPES[fmt.scale])
        words[:, 1] *= fmt.has_zero_points
        sf = words[:, : 1 + fmt.has_zero_points]
    held = torch.empty(runs // 2, 4, 4, 2, 2, dtype=dtype)  # the eight, its place in that, the row, and its half
    pointers = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (held, data, words))
    decoders()[f"{WEIGHT_NAMES[fmt]}_{KINDS[dtype]}"](*pointers, runs // 2)
    actual = held.permute(0, 3, 1, 4, 2).reshape(runs, 32)
    assert_same_values(actual, casts.dequantize(Quantized(data, sf, fmt)).to(dtype))


@matrix
@pytest.mark.parametrize(
    ("fmt", "dtype", "source"),
    [
        (INT8, BF16, "plain"),
        pytest.param(FP8_CHANNEL, BF16, "plain", marks=slow),
        pytest.param(INT8, torch.float32, "plain", marks=slow),
        pytest.param(FP8_CHANNEL, FP16, "swiglu", marks=slow),
    ],
    ids=str,
)
def test_tokens_are_cast_under_their_own_scale_or_a_static_one(kernel_device, fmt, dtype, source):
    x = with_non_finite(activations(40, 4128)).to(dtype)
    x[2], x[3, :255], x[3, 255:] = 0, torch.arange(-127, 128) / 2, 0  # ties, under a static scale of 1
    values = fused.activate(x, 7.0) if source == "swiglu" else x
    problem = Problem(fmt, fmt, dtype, (2, 8, values.shape[1]), source, with_input_scales=True)
    for given in ([0.0, 0.0], [1.0, 0.5], [0.0, 3e-3]):
        weight = Weight.of(x, x, None, torch.tensor(given, device=kernel_device), fmt)
        with poisoned():
            on_device = x.to(kernel_device)
            cast = plan_fp8_tokens(Job(problem, spec_of(on_device), len(x), 7.0))
            actual = Quantized(*copied(cast(on_device, tensors_of(weight), None)[:2], "cpu"), fmt)
        expected = casts.quantize_static(values, fmt, torch.tensor(max(given)))
        if source == "plain":
            assert_same_bytes(actual.data, expected.data)
            assert_same_values(actual.sf, expected.sf)
        else:
            assert torch.equal(actual.sf.isnan(), expected.sf.isnan())
            assert relative_error(*(casts.dequantize(each).nan_to_num() for each in (actual, expected))) < ONE_PRODUCT


def offered(arch, scheme, experts=0):
    """Those that take any shape and a bias. The others have their tests in test_fused_gemms.py."""
    shape = (experts, 2, 70, 160) if experts else (2, 70, 1440)
    problems = [Problem(scheme.weights, scheme.activations, BF16, shape, with_bias=not experts, experts=experts)]
    backend = {"sm_90a": hopper.Hopper(), "sm_120a": dispatch.CUDA_BACKENDS["blackwell"]}.get(arch, Ampere())
    return [gemm for gemm in backend.gemms(problems, arch) if gemm != hopper.UNSORTED]


def cases(usual, others, experts=0):
    """A Hopper runs every GEMM of four chips. The emulation takes those that are named, by their place in that list."""
    schemes = {"fp8-channel": CHANNEL, "int8": BYTES, "int4": NIBBLES, "awq": Scheme(AWQ)}
    schemes |= {"bare fp8": Scheme(FP8_CHANNEL), "bare int8": Scheme(INT8)}
    every = {
        f"{arch}-{name}-{i}": (arch, scheme, gemm)
        for arch in ("sm_80", "sm_89", "sm_90a", "sm_120a")
        for name, scheme in schemes.items()
        for i, gemm in enumerate(offered(arch, scheme, experts))
    }
    chosen = [("hopper", every, [pytest.mark.gpu]), ("emulated", usual, []), ("emulated", others, [slow])]
    return pytest.mark.parametrize(
        ("device_as", "arch", "scheme", "gemm"),
        [
            pytest.param(on, *every[name], id=f"{on}-{name}", marks=marks)
            for on, names, marks in chosen
            for name in names
        ],
        indirect=["device_as"],
    )


@matrix
@cases(
    ["sm_90a-int8-2"],
    [
        *("sm_90a-fp8-channel-0", "sm_90a-fp8-channel-5", "sm_90a-int8-4", "sm_90a-int4-0", "sm_90a-int4-2"),
        *("sm_90a-awq-1", "sm_90a-awq-4", "sm_90a-bare fp8-3", "sm_90a-bare int8-0", "sm_80-fp8-channel-1"),
        *("sm_80-awq-2", "sm_80-bare int8-2", "sm_89-fp8-channel-0", "sm_120a-int8-1", "sm_120a-fp8-channel-0"),
    ],
)
def test_dense_gemms_with_ragged_sizes_and_a_bias(device_as, arch, scheme, gemm):
    width = 1664 if scheme.weights == AWQ else 1440
    assert_dense(device_as(arch), gemm, scheme, 19, 70, width)


@matrix
@cases(
    [],
    ["sm_80-int8-0", "sm_80-int4-2", "sm_90a-int8-4", "sm_90a-fp8-channel-0", "sm_90a-int4-0", "sm_90a-int4-3"],
    experts=4,
)
def test_grouped_gemms_with_empty_and_ragged_experts(device_as, arch, scheme, gemm):
    width = 256 if scheme.weights == AWQ else 160
    assert_grouped(device_as(arch), gemm, scheme, 40, width, scheme.takes_input_scales)


@matrix
@slow
@on_both
@pytest.mark.parametrize(
    ("gemm", "fmt"), [(hopper.DECODING_DENSE[0], AWQ), (blackwell.decoding("sm_120a"), INT8)], ids=["skinny", "tiled"]
)
def test_fp16_models(device_as, gemm, fmt):
    assert_dense(device_as("sm_120a"), gemm, Scheme(fmt), 5, 36, 384, FP16)


@matrix
@on_both
@pytest.mark.parametrize(
    ("arch", "scheme", "with_input_scales", "gated"),
    [
        ("sm_90a", CHANNEL, True, True),
        pytest.param("sm_90a", BYTES, False, False, marks=slow),
        pytest.param("sm_90a", NIBBLES, False, True, marks=slow),
        pytest.param("sm_90a", Scheme(AWQ), False, False, marks=slow),
        pytest.param("sm_80", BYTES, True, False, marks=slow),
        pytest.param("sm_80", Scheme(FP8_CHANNEL), False, True, marks=slow),
    ],
    ids=str,
)
def test_gemvs_of_shared_and_routed_experts(device_as, arch, scheme, with_input_scales, gated):
    device, width = device_as(arch), 1152 if scheme.weights == AWQ else 1184
    x, parts = (torch.randn(2, width) * torch.tensor([[2], [9]])).to(BF16), (2,) * gated
    shared, routed = (
        random_weight(scheme, *shape, width, with_input_scales=with_input_scales)
        for shape in ((*parts, 40), (3, *parts, 24))
    )
    projections = (
        Projection(x, shared, scheme.activations, torch.randn(40 << gated).to(BF16)),
        Projection(x, routed, scheme.activations, None, True),
    )
    arguments = projections, BF16, torch.tensor([[2, 0], [1, 2]]), gated, 30.0
    with poisoned():
        actual = project(*copied(arguments, device))
    for ours, theirs in zip(actual, reference.project(*arguments), strict=True):
        # The reference doesn't round INT4 to 16 bits, so roundings of the result, or of gate and up, can flip.
        assert_rows_close(ours, theirs.double(), ONE_PRODUCT * (2 + gated if scheme.weights.is_int4 else 1))


@matrix
@pytest.mark.parametrize("fmt", [AWQ, *(pytest.param(f, marks=slow) for f in (INT4, INT8, FP8_CHANNEL))], ids=str)
def test_latent_attention_reads_the_weights(kernel_device, fmt):
    weight, queries = random_weight(Scheme(fmt), 3 * 56, 256), torch.randn(2, 3, 32).to(BF16)
    actual, absorbed = test_step_kernels.on_both(kernel_device, "absorb_queries", queries, weight, 24)
    assert_rows_close(actual, absorbed.double(), 1e-3)
    arguments = absorbed, *test_step_kernels.scattered_pages([70, 3], 1, 264), 0.05, 32, None, weight
    actual, expected = test_step_kernels.on_both(kernel_device, "decode_attention", *arguments)
    assert_rows_close(actual, expected.double(), 2 * ONE_PRODUCT)


@matrix
@pytest.mark.parametrize(
    ("fmt", "given"),
    [(INT8, 0.02), *(pytest.param(*case, marks=slow) for case in ((INT8, 0.0), (FP8_CHANNEL, None)))],
    ids=str,
)
def test_a_latent_is_stored_as_its_cast_leaves_it(kernel_device, fmt, given):
    test_step_kernels.test_rope_and_store(kernel_device, test_step_kernels.latent(128, 512, 64, "pairs", fmt), given)


@pytest.mark.parametrize(
    ("scheme", "width", "dtype", "reason"),
    [
        *((SCHEMES[recipe], 10944, dtype, None) for recipe in RECIPES for dtype in KINDS),
        (BYTES, 48, torch.float32, None),
        (NIBBLES, 256, torch.float32, "use torch.bfloat16"),
        (Scheme(AWQ), 10944, BF16, "multiples of 128"),
        (Scheme(INT4._replace(scale="fp32")), 256, BF16, "no kernel"),
        (Scheme(INT4, FP8_CHANNEL), 256, BF16, "no kernel"),
        (Scheme(INT8, FP8_CHANNEL), 256, BF16, "no kernel"),
        (Scheme(FP8_CHANNEL, SCHEMES["mxfp8"].activations), 256, BF16, "no kernel"),
    ],
    ids=str,
)
def test_what_has_no_kernel_is_named(scheme, width, dtype, reason):
    found = layer_unsupported_reason(scheme.weights, scheme.activations, (width,), 0, dtype)
    assert found is None if reason is None else reason in found


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("kind", ["QuantLinear", "QuantMLP", "QuantExperts"])
def test_a_layer_on_a_hopper(gpu, recipe, kind):
    assert checks.layer("cuda", kind, recipe).startswith("off by")
    assert dispatch.choose(gpu) == ("hopper", None)
