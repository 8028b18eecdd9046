"""The operators as a caller meets them: errors, empty input, settings and torch.compile."""

import copy
import pickle

import pytest
import torch

import fusequant as fq
from fusequant import ops
from fusequant.bench.operator_cases import CASES
from tests.support import activations, assert_same_bytes, moved

X = torch.ones(4, 256, dtype=torch.bfloat16)
DATA, SF = X.to(torch.float8_e4m3fn), torch.ones(4, 2)
FP4 = torch.zeros(4, 128, dtype=torch.int8), torch.ones(4, 8)
COUNTS = torch.zeros(4, dtype=torch.int64)

MISTAKES = [
    ("x must have dtype", lambda: ops.per_token_cast(X.double(), "e4m3", 128)),
    ("x must be a tensor", lambda: ops.per_block_cast(None, "e4m3", (32, 32))),
    ("x must be a matrix", lambda: ops.per_token_cast(X[0], "e4m3", 128)),
    ("x must be a matrix", lambda: ops.per_token_cast(X[:, :0], "e4m3", 128)),
    ("fmt must be", lambda: ops.per_token_cast(X, "e5m2", 128)),
    ("even width", lambda: ops.per_token_cast(X[:, 1:], "e2m1", 32)),
    ("num_per_channels", lambda: ops.per_token_cast(X, "e4m3", 48)),
    ("num_per_channels", lambda: ops.per_token_cast(X, "e4m3", 128.0)),
    ("needs round_sf", lambda: ops.per_token_cast(X, "e4m3", 128, use_packed_ue8m0=True)),
    ("x_block_size", lambda: ops.per_token_cast(X, "e4m3", 128, (1, 128))),
    ("x_block_size", lambda: ops.per_token_cast((DATA, SF), "e4m3", 128)),
    ("x_block_size says", lambda: ops.cast_back(ops.per_token_cast(X[:1], "e4m3", 128), "bf16", (128, 128))),
    ("out must be a pair", lambda: ops.per_token_cast(X, "e4m3", 128, out=DATA)),
    ("out's data must have dtype", lambda: ops.per_token_cast(X, "e2m1", 128, out=(DATA, SF))),
    ("out's data must have shape", lambda: ops.per_token_cast(X, "e4m3", 128, out=(DATA[1:], SF))),
    ("out's data is written", lambda: ops.per_token_cast(X, "e4m3", 128, out=(DATA[:1].expand(4, 256), SF))),
    ("out's sf must be on", lambda: ops.per_token_cast(X, "e4m3", 128, out=(DATA, SF.to("meta")))),
    ("out_sf is written", lambda: ops.per_token_cast_with_sf_only(X, "e4m3", 128, True, out_sf=SF)),
    ("sf must have shape", lambda: ops.per_token_cast_with_precomputed_sf(X, "e4m3", 32, SF)),
    ("sf must have dtype", lambda: ops.per_token_cast_with_precomputed_sf(X, "e4m3", 128, SF, False, True, True)),
    ("x is written", lambda: ops.per_token_cast_and_cast_back(X.T, "e4m3", 32)),
    ("x is written", lambda: ops.per_token_cast_and_cast_back(X.clone().requires_grad_(), "e4m3", 32)),
    ("block_size", lambda: ops.per_block_cast(X, "e4m3", (64, 64))),
    ("block_size", lambda: ops.per_block_cast(X, "e4m3", 128)),
    ("x's data must have dtype", lambda: ops.per_block_cast_lossless((DATA, FP4[1]), "e4m3", (1, 32), (32, 32))),
    ("out_block_size", lambda: ops.per_block_cast_lossless(FP4, "e4m3", (1, 32), (1, 32))),
    ("fmt must be", lambda: ops.per_channel_cast(X, "e2m1", 32)),
    ("num_per_tokens", lambda: ops.per_channel_cast(X, "e4m3", 64)),
    ("num_per_channels", lambda: ops.per_channel_cast((DATA, SF), "e4m3", 32)),
    ("x must be a pair", lambda: ops.cast_back(DATA, "bf16", (1, 128))),
    ("x's sf must have shape", lambda: ops.per_token_cast_back((DATA, SF), "bf16", 32)),
    ("x_special_fmt", lambda: ops.cast_back((DATA, SF), "bf16", (1, 128), "e5m6")),
    ("out_dtype", lambda: ops.unpack_from_e2m1fn_x2(FP4[0], torch.int32)),
    ("width must be even", lambda: ops.swiglu_forward(X[:, 1:], "bf16")),
    ("psum_num_tokens_per_expert", lambda: ops.swiglu_forward(X, "bf16", COUNTS)),
    ("topk_weights must have shape", lambda: ops.swiglu_forward(X, "bf16", topk_weights=SF)),
    ("routed_scaling_factor", lambda: ops.swiglu_forward(X, "bf16", routed_scaling_factor=2.0)),
    ("clamp_value", lambda: ops.swiglu_forward(X, "bf16", clamp_value=-1)),
    ("clamped_count", lambda: ops.swiglu_forward(X, "bf16", clamped_count=COUNTS)),
    ("act_x_grad", lambda: ops.swiglu_backward(X, X, "bf16")),
    ("weight must have dtype", lambda: ops.rms_norm_and_per_token_cast(X, X[0].float(), 1e-6, "e4m3", 128)),
    ("residual", lambda: ops.rms_norm_and_per_token_cast(X, X[0], 1e-6, "e4m3", 128, X[1:])),
    ("eps", lambda: ops.rms_norm_and_per_token_cast(X, X[0], float("nan"), "e4m3", 128)),
    ("swizzled scales", lambda: ops.cast_back(fq.nn.FP4Prologue("mxfp8", swizzled=True)(X), "fp32", (1, 32))),
    ("token_alignment", lambda: ops.set_token_alignment(0)),
    ("num_ai_cores", lambda: ops.set_num_ai_cores(10**6)),
    ("clamp_min_value", lambda: ops.set_amax_clamp_for_quant("e4m3", False, 0.0)),
    ("fmt must be", lambda: ops.get_amax_clamp_for_quant("bf16")),
]


@pytest.mark.parametrize(("message", "mistake"), MISTAKES, ids=[message for message, _ in MISTAKES])
def test_a_mistake_names_its_argument(message, mistake):
    with pytest.raises(fq.FuseQuantError, match=message):
        mistake()


def arguments_for(case, rows, device):
    x = torch.randn(max(rows, 1), 256).bfloat16()
    arguments = case.inputs(x)
    if rows == 0:
        cut = lambda v: tuple(map(cut, v)) if isinstance(v, tuple) else v[:0] if v.ndim == 2 else v  # noqa: E731
        arguments = cut(arguments)
    return moved(arguments, device) if rows else torch.utils._pytree.tree_map(lambda v: v.to(device), arguments)


def flat(value):
    return [value] if isinstance(value, torch.Tensor) else [tensor for part in value for tensor in flat(part)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_zero_rows_give_zero_rows(device, case):
    empty, full = (flat(case.call(ops, *arguments_for(case, rows, device))) for rows in (0, 3))
    assert [(len(t), t.shape[1], t.dtype) for t in empty] == [(0, t.shape[1], t.dtype) for t in full]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_compiles_whole_for_any_row_count(device, case):
    torch.compiler.reset()
    compiled = torch.compile(lambda *arguments: case.call(ops, *arguments), fullgraph=True, backend="aot_eager")
    for rows in (5, 131, 260):
        arguments = arguments_for(case, rows, device)
        assert_same_bytes(compiled(*moved(arguments, device)), case.call(ops, *arguments))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_benchmark_s_torch_peer_does_the_same_work(case):
    arguments = arguments_for(case, 128, "cpu")
    ours, theirs = flat(case.call(ops, *moved(arguments, "cpu")))[0], flat(case.plain(*arguments))[0]
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert (ours.float() != theirs.float()).float().mean() < 0.1


@pytest.mark.matrix
def test_inductor_keeps_layouts_buffers_and_counts(device):
    def pipeline(x, out, counts):
        hidden = ops.swiglu_forward_and_per_token_cast(x, "e4m3", 32, None, None, None, True, True, True, 1.0, counts)
        return hidden, ops.per_token_cast(ops.cast_back(hidden, "bf16", (1, 32)), "e2m1", 32, out=out)

    def run(function):
        out, counts = moved(FP4, device), COUNTS.to(device, copy=True)
        return *function(x, out, counts), out, counts

    x = torch.randn(4, 512, device=device).bfloat16()
    actual, expected = run(torch.compile(pipeline, fullgraph=True)), run(pipeline)
    assert_same_bytes(actual, expected)
    assert (actual[0].format, actual[0].sf.stride()) == (expected[0].format, expected[0].sf.stride())


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_replays_from_a_cuda_graph(case):
    held, fresh = arguments_for(case, 131, "cuda"), arguments_for(case, 131, "cuda")
    expected = case.call(ops, *moved(fresh, "cuda"))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = case.call(ops, *held)
    for old, new in zip(flat(held), flat(fresh), strict=True):
        old.copy_(new)
    graph.replay()
    assert_same_bytes(actual, expected)


def test_transposed_and_expanded_input(device):
    for x in (activations(256, 9).to(device).T, activations(1, 256).to(device).expand(9, 256)):
        assert_same_bytes(ops.per_token_cast(x, "e4m3", 128), ops.per_token_cast(x.contiguous(), "e4m3", 128))


def test_a_result_is_a_tuple_that_keeps_its_format():
    result = ops.per_token_cast(torch.nn.Parameter(X), "e2m1", 128, round_sf=True)
    for same in (result, copy.deepcopy(result), pickle.loads(pickle.dumps(result))):
        assert isinstance(same, tuple)
        assert same.format == fq.Format("e2m1", (1, 128), "pow2")
        assert_same_bytes(same, (result.data, result.sf))


def test_settings_change_operators_but_not_recipes():
    layer, x = fq.nn.QuantLinear.from_linear(torch.nn.Linear(256, 8)), activations(4, 256)
    before = layer(x), ops.get_num_ai_cores()
    ops.set_amax_clamp_for_quant("e4m3", False, 448e3)
    ops.set_token_alignment(2)
    ops.set_num_ai_cores(1)
    assert ops.per_token_cast(X, "e4m3", 128).sf.unique().item() == 1e3
    assert ops.swiglu_forward(X, "fp32", torch.tensor([1, 3], dtype=torch.int32)).any(1).tolist() == [1, 0, 1, 0]
    assert torch.equal(layer(x), before[0])
    ops.reset_runtime_config()
    settings = ops.get_amax_clamp_for_quant("e4m3"), ops.get_token_alignment(), ops.get_num_ai_cores()
    assert settings == (1e-4, 128, before[1])
