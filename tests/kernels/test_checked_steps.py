"""The decoder on chips that we never ran on: on the host model, and on a Hopper that acts as one."""

import contextvars
import copy

import pytest
import torch

import fusequant as fq
from fusequant.kernels import dispatch, forcing
from fusequant.kernels.cuda import sdpa, step_samples
from fusequant.kernels.cuda.ampere import Ampere
from fusequant.kernels.cuda.chips import CHIPS, HOPPER
from fusequant.kernels.cuda.gemm.backends import gemv, gemv_ring
from fusequant.kernels.cuda.jit import compiler
from fusequant.models.generation import engine
from tests.kernels import test_step_kernels
from tests.kernels.host_model import stand_ins
from tests.models.tiny import FAMILIES, WHOLE_RUNS, tiny_model
from tests.support import relative_error

PROMPT, STEPS = torch.arange(5, 12)[None], 4
# Casts turn one step's rounding into the next one's neighbouring code. These are what `fusequant doctor` allows.
WITH_CASTS, WITHOUT_CASTS = 0.08, 0.02


@pytest.fixture
def torch_attention(monkeypatch):
    monkeypatch.setattr(torch.ops.aten, "_scaled_dot_product_flash_attention", stand_ins.flash_attention)
    monkeypatch.setattr(torch.ops.aten, "_scaled_dot_product_efficient_attention", stand_ins.efficient_attention)


@pytest.fixture(params=["host", pytest.param("hopper", marks=pytest.mark.gpu)])
def device_as(request, monkeypatch):
    """No back end is forced, since a forced one doesn't fall back."""

    def set_up(arch):
        forcing.say_once.cache_clear()
        device = request.getfixturevalue("act_as")(arch)
        if request.param == "hopper":
            return device
        for name in ("host_model", "torch_attention"):
            request.getfixturevalue(name)
        monkeypatch.setattr(compiler, "_assumed", contextvars.ContextVar("assumed", default=arch))

        def choose(wanted, device, unsupported_reason):
            return dispatch.Choice("reference" if wanted == "reference" or unsupported_reason else CHIPS[arch].backend)

        choose.cache_clear = dispatch._choose.cache_clear
        monkeypatch.setattr(dispatch, "_choose", choose)
        return torch.device("cpu")

    return set_up


def patched(family, recipe, device):
    """Every token takes every expert, so that no rounding can flip a route."""
    model = tiny_model(family, **WHOLE_RUNS, num_experts_per_tok=4)
    with fq.set_backend("reference"):
        fq.patch(model, recipe)
    return copy.deepcopy(model).to(device), model


@torch.no_grad()
def assert_generates_as_the_reference(model, on_the_cpu, tolerance, prompt=PROMPT):
    """Where the reference's two best logits all but tie, either token is its own."""
    options = {"max_new_tokens": STEPS, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    with fq.set_decoder("fused"):
        out = model.generate(prompt.to(model.device), **options)
    with fq.set_backend("reference"), fq.set_decoder("modules"):
        expected = on_the_cpu(out.sequences.cpu()).logits[:, -STEPS - 1 : -1].float()
    assert relative_error(torch.stack(out.logits, 1), expected) < tolerance
    chosen = expected.gather(2, out.sequences.cpu()[:, -STEPS:, None])[..., 0]
    assert (expected.amax(2) - chosen <= 3 * tolerance * expected.std()).all()


def runner_of(model):
    with fq.set_decoder("fused"):
        return engine.runner_for(model.base_model)


def fallback_in(report):
    (fallback,) = {swap.fallback for swap in report.swapped.values()}
    return fallback


def plant(monkeypatch, name, fault):
    """`fault` stands between a launch and each kernel of this name."""

    def kernel(kernel_id, device, real=compiler.kernel):
        found = real(kernel_id, device)
        is_planted = kernel_id[0].endswith(f":{name}") and not compiler.is_listing()
        return (lambda *arguments: fault(found, *arguments)) if is_planted else found

    monkeypatch.setattr(compiler, "kernel", kernel)


def with_flipped_input(kernel, first, *others):
    kernel(first.flip(-1), *others)


def without_a_store(kernel, *arguments):
    kernel(*arguments[:-3], arguments[-3].clone(), *arguments[-2:])


def refused_launch(kernel, *arguments):
    raise RuntimeError("too much shared memory")


def refused_source(kernel, *arguments):
    raise compiler.CompileError("ptxas fatal")


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("kernel", "fault", "step", "reason"),
    [
        ("add_norm", with_flipped_input, "add_norm", "disagrees"),
        ("route", with_flipped_input, "route", "disagrees"),
        ("rope_and_store", without_a_store, "rope_and_store", "disagrees"),
        ("absorb_queries", refused_source, "absorb_queries", "ptxas fatal"),
        ("split_kv_attention", with_flipped_input, "decode_attention", "disagrees"),
        ("expand_latents", refused_launch, "decode_attention", "too much shared memory"),
        ("gemv", with_flipped_input, "project", "disagrees"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_planted_kernel_alone_is_replaced_and_named(device_as, monkeypatch, caplog, kernel, fault, step, reason):
    device, backend = device_as("sm_120a"), dispatch.CUDA_BACKENDS["blackwell"]
    model, on_the_cpu = patched("deepseek_v2", "nvfp4", device)
    plant(monkeypatch, kernel, fault)
    assert_generates_as_the_reference(model, on_the_cpu, WITHOUT_CASTS)
    report, runner = fq.report(model), runner_of(model)
    assert report.backend == "blackwell" and f"{step} failed its first-use check" in fallback_in(report)
    assert reason in fallback_in(report) and sum(reason in record.getMessage() for record in caplog.records) == 1
    assert backend.replaced_steps == {step} and ";" not in fallback_in(report)
    assert (runner.in_place, runner.projector.uses_gemv) == (step != "decode_attention", step != "project")
    assert all(bool(graph.captured) == (device.type == "cuda") for graph in runner.graphs.graphs.values())


@pytest.mark.matrix
@pytest.mark.skipif(bool(compiler.missing_toolchain()), reason=str(compiler.missing_toolchain()))
def test_a_kernel_that_doesn_t_compile_is_tried_once_and_leaves_the_others(monkeypatch):
    good, bad = ("cuda.moe.routing:cut_tiles",), ("cuda.quant.cute.probe:no_such_function",)
    monkeypatch.setattr(compiler, "_kernels", {})
    with pytest.raises(compiler.CompileError):
        dispatch.CUDA_BACKENDS["hopper"].prepare([bad], HOPPER)
    (backend := Ampere()).prepare([good, bad], "sm_80")
    compiler.prepare([good], "sm_80")
    monkeypatch.setattr(compiler, "build", lambda *what: pytest.fail(f"compiled {what} again"))
    backend.prepare([good, bad], "sm_80")
    assert list(compiler._kernels) == [(good, "sm_80")]


@pytest.mark.matrix
def test_a_wrong_mask_in_flash_attention_leaves_the_prefill_to_the_next_kernel(device_as, monkeypatch):
    device = device_as("sm_86")
    model, on_the_cpu = patched("deepseek_v2", "nvfp4", device)
    real = torch.ops.aten._scaled_dot_product_flash_attention

    def from_the_top_left(q, k, v, *, is_causal, scale):
        seen = q.shape[2] if is_causal else None
        return real(q, k[:, :, :seen], v[:, :, :seen], is_causal=is_causal, scale=scale)

    monkeypatch.setattr(torch.ops.aten, "_scaled_dot_product_flash_attention", from_the_top_left)
    monkeypatch.setattr("fusequant.runtime.decoder.model_runner.GRAPH_TOKENS", 1)
    assert_generates_as_the_reference(model, on_the_cpu, WITHOUT_CASTS)
    assert (
        fallback_in(fq.report(model)) == "flash_attention failed its first-use check: it disagrees with the reference"
    )
    assert not dispatch.CUDA_BACKENDS["ampere"].replaced_steps


@pytest.mark.matrix
def test_a_hopper_checks_and_replaces_only_what_no_hopper_has_run(device_as, monkeypatch):
    device, backend = device_as(HOPPER), dispatch.CUDA_BACKENDS["hopper"]
    monkeypatch.setattr(engine, "rehearse", lambda *what, real=engine.rehearse: rehearsed.append(1) or real(*what))
    rehearsed, (model, on_the_cpu) = [], patched("deepseek_v2", "nvfp4", device)
    assert_generates_as_the_reference(model, on_the_cpu, WITHOUT_CASTS)
    assert len(rehearsed) == 1 and not backend.faults  # once, to list the kernels
    model, on_the_cpu = patched("deepseek_v2", "int4", device)
    for name in ("gemv", "skinny_gemm"):
        plant(monkeypatch, name, with_flipped_input)
    assert_generates_as_the_reference(model, on_the_cpu, WITHOUT_CASTS)
    faults = {fault.split()[0] for fault in fallback_in(fq.report(model)).split("; ")}
    assert faults == {"project", "Skinny", "Unsorted"} and not runner_of(model).projector.uses_gemv


@pytest.mark.matrix
@pytest.mark.parametrize("batch", [3, 10])
def test_a_hopper_s_batch_takes_the_ring(device_as, monkeypatch, batch):
    model, on_the_cpu = patched("deepseek_v2", "nvfp4", device_as(HOPPER))
    monkeypatch.setattr(gemv_ring, "_pays", lambda _, work: work.tokens > 2)
    monkeypatch.setattr(gemv, "Gemv", lambda *fields, real=gemv.Gemv: configs.append(real(*fields)) or configs[-1])
    configs, prompt = [], (PROMPT + 7 * torch.arange(batch)[:, None]) % model.config.vocab_size
    assert_generates_as_the_reference(model, on_the_cpu, WITHOUT_CASTS, prompt)
    assert {each.gated for each in configs if isinstance(each.tiling, gemv_ring.RingTiling)} == {True, False}


@pytest.mark.matrix
def test_a_forced_back_end_raises_for_a_faulty_step(device_as, monkeypatch):
    model, _ = patched("deepseek_v2", "nvfp4", device_as("sm_80"))
    plant(monkeypatch, "add_norm", refused_launch)
    with fq.set_backend("ampere"), pytest.raises(fq.FuseQuantError, match="add_norm failed its first-use check"):
        runner_of(model)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("arch", "family", "recipe"),
    [
        ("sm_80", "qwen3_moe", "fp8"),
        *(
            pytest.param(arch, "deepseek_v3", recipe, marks=pytest.mark.exhaustive)
            for arch in ("sm_90a", "sm_100a", "sm_80")
            for recipe in ("fp8-channel", "int8", "int4")
        ),
        *(
            pytest.param(arch, family, "nvfp4", marks=pytest.mark.exhaustive)
            for arch in ("sm_100a", "sm_120a", "sm_89", "sm_86", "sm_80")
            for family in FAMILIES
        ),
        *(
            pytest.param(arch, "deepseek_v3", recipe, marks=pytest.mark.exhaustive)
            for arch in ("sm_89", "sm_86", "sm_80")
            for recipe in ("fp8", "mxfp8", "mxfp4")
        ),
    ],
)
def test_every_kernel_passes_and_the_model_matches_the_reference(device_as, monkeypatch, arch, family, recipe):
    def on_the_call_s_own_kernels(step, twin, arguments, agrees=step_samples.agrees):
        with compiler.listing() as checked:
            agrees(step, twin, arguments)
        with compiler.listing() as called:
            step(*arguments)
        assert set(checked) == set(called)
        return agrees(step, twin, arguments)

    monkeypatch.setattr(step_samples, "agrees", on_the_call_s_own_kernels)
    model, on_the_cpu = patched(family, recipe, device_as(arch))
    tolerance = WITHOUT_CASTS if recipe in ("nvfp4", "int4") else WITH_CASTS
    assert_generates_as_the_reference(model, on_the_cpu, tolerance)
    monkeypatch.setattr("fusequant.runtime.decoder.model_runner.GRAPH_TOKENS", 1)
    assert_generates_as_the_reference(model, on_the_cpu, tolerance, torch.arange(3, 83).view(2, 40))
    report, backend = fq.report(model), dispatch.CUDA_BACKENDS[CHIPS[arch].backend]
    assert (report.backend, fallback_in(report)) == (CHIPS[arch].backend, None)
    assert runner_of(model).projector.steps is backend and set(backend.faults.values()) == {None}


@pytest.mark.parametrize(("own", "shared", "value_width"), [(128, 64, 128), (16, 0, 24)])
def test_flash_attention_and_the_requests_that_it_leaves(request, monkeypatch, device, own, shared, value_width):
    if device.type == "cpu":
        request.getfixturevalue("torch_attention")
    monkeypatch.setattr(dispatch.BACKENDS["hopper"], "prefill_attention", sdpa.flash_attention)
    test_step_kernels.assert_prefills(device, own, shared, value_width, torch.bfloat16)
