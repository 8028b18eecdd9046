"""V3.2, V4 and an FP8 cache on the CUDA back ends: first-use checks, launches, and every chip's limits."""

import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fusequant as fq
from fusequant.bench.long_context import MODELS
from fusequant.kernels import dispatch
from fusequant.kernels.cuda import sparse_steps
from fusequant.kernels.cuda.chips import CHIPS, HOPPER
from fusequant.kernels.cuda.jit import compiler
from fusequant.kernels.first_use import copied
from fusequant.models.generation.eligibility import describe
from fusequant.models.kernel_pack import needed_kernels
from fusequant.runtime.decoder.graph_runner import Shape, _Graph
from fusequant.runtime.decoder.kv_cache import PagePool
from fusequant.runtime.decoder.projector import Projector
from tests.kernels.machine_code import instructions
from tests.kernels.test_checked_steps import device_as, plant, torch_attention, with_flipped_input  # noqa: F401
from tests.kernels.test_compiler import has, waits_for_the_previous_kernel
from tests.models.generation.support import SIZES, in_pieces, patched, token_errors, tokens
from tests.support import poisoned

BF16, slow = torch.bfloat16, pytest.mark.exhaustive
RELEASED = fq.Recipe("nvfp4", kv_cache="fp8", indexer="deepseek")
# Each kernel's step.
STEPS = {name: name for name in ("project_plain", "make_rows", "route_by_table", "spread_streams", "merge_streams")}
STEPS |= {"index_scores": "choose_keys", "top_k": "choose_keys", "attend_to_keys": "sparse_attention"}


class TorchLaunches(TorchDispatchMode):
    """The operators that would launch a kernel of PyTorch's."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor | tuple | list) and not func.is_view and "empty" not in str(func):
            self.names.append(str(func))
        return result


def launches_of_a_step(kind, layers, pages, recipe):
    kinds = {
        "num_hidden_layers": layers,
        "layer_types": [kind] * layers,
        "mlp_layer_types": ["hash_moe", "moe"][:layers],
    }
    widths = {"hidden_size": 128, "o_lora_rank": 128, "sliding_window": 128, "index_topk": 512}
    with fq.set_backend("reference"):
        model = patched("cpu", "deepseek_v4", recipe, BF16, **kinds, **widths)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):  # as a loaded model has it
            buffer.data = buffer.float()
    decoder = describe(model.model)
    pool = PagePool(decoder.cache_specs, BF16, torch.device("cpu"))
    batch = _Graph(Shape(1, pages, False), pool, decoder.embedding, torch.zeros(1, decoder.rope.width)).batch
    with torch.no_grad(), compiler.listing(HOPPER) as ours, TorchLaunches() as theirs:
        decoder(batch, pool.layers, Projector(dispatch.BACKENDS["hopper"], True))
    return [kernel_id[0].split(":")[1] for kernel_id in ours] + theirs.names


@pytest.mark.parametrize(
    ("kind", "tokens", "count"),
    [
        ("sliding_attention", 4096, 15),
        ("heavily_compressed_attention", 131072, 16),
        ("compressed_sparse_attention", 32768, 18),
        ("compressed_sparse_attention", 1 << 20, 19),
    ],
)
def test_a_layer_of_v4_takes_at_most_twenty_launches(host_model, kind, tokens, count):
    recipe = MODELS["V4-Flash"].recipe
    one, two = (launches_of_a_step(kind, layers, tokens // 64, recipe) for layers in (1, 2))
    assert len(two) - len(one) == count, " ".join(two)
    one.remove("route_by_table")  # the first layer's; the others route inside their GEMV
    assert len(one) - count <= 5, " ".join(one)  # the streams' start and end, and two runs of numbers


def errors_against_the_reference(device, family, recipe, **sizes):
    """Of each token of a prefill, of single steps and of drafted tokens."""
    with fq.set_backend("reference"):
        model, ids = patched("cpu", family, recipe, BF16, **sizes), tokens("cpu", 1, 38)
    with fq.set_decoder("fused"), torch.no_grad():
        with fq.set_backend("reference"):
            expected = in_pieces(model, ids, (33, 1, 1))[-1]
        return token_errors(in_pieces(model.to(device), ids.to(device), (33, 1, 1))[-1].cpu(), expected)


@pytest.mark.matrix
@slow
@pytest.mark.usefixtures("few_multiprocessors")
@pytest.mark.parametrize(
    ("arch", "family", "recipe"),
    [
        (HOPPER, "deepseek_v4", RELEASED),
        (HOPPER, "deepseek_v32", RELEASED),
        (HOPPER, "qwen3_moe", RELEASED),
        ("sm_86", "deepseek_v4", "nvfp4"),
        ("sm_120a", "glm_moe_dsa", "nvfp4"),
    ],
    ids=lambda value: "released" if value is RELEASED else value,
)
def test_every_kernel_passes_its_check_and_the_model_is_the_reference_s(device_as, arch, family, recipe):  # noqa: F811
    """BF16 swaps routes and keys that nearly tie, and with them a few tokens."""
    errors = errors_against_the_reference(device_as(arch), family, recipe)
    backend = dispatch.CUDA_BACKENDS[CHIPS[arch].backend]
    checked = {key[0].__name__ for key, _ in backend.faults if callable(key[0])}
    assert set(backend.faults.values()) == {None} and "sparse_attention" in checked
    assert ("choose_keys" in checked) == ("index_topk" in SIZES[family])
    assert errors.median() < 0.03 and errors[:, -5:].median() < 0.05


@pytest.fixture
def few_multiprocessors(monkeypatch):
    monkeypatch.setattr("fusequant.kernels.settings.usable_multiprocessors", lambda device: 4)
    monkeypatch.setattr("fusequant.runtime.decoder.model_runner.GRAPH_TOKENS", 3)


def calls_of_a_step(monkeypatch):
    """The last of each step's calls by a tiny V4, on the reference."""
    steps, calls = dispatch.BACKENDS["reference"], {}

    def spy(name, step, *arguments):
        calls[name] = arguments
        return step(*arguments)

    with monkeypatch.context() as spying, fq.set_backend("reference"), fq.set_decoder("fused"), torch.no_grad():
        for name in set(STEPS.values()):
            spying.setattr(steps, name, functools.partial(spy, name, getattr(steps, name)))
        kinds = {"num_hidden_layers": 2, "layer_types": SIZES["deepseek_v4"]["layer_types"][:2]}
        model = patched("cpu", "deepseek_v4", RELEASED, BF16, **kinds, mlp_layer_types=["hash_moe", "moe"])
        in_pieces(model, tokens("cpu", 1, 40), (39,))
    return calls


def assert_replaced(kernel, device, calls):
    step, backend = STEPS[kernel], dispatch.CUDA_BACKENDS["hopper"]
    with torch.no_grad(), poisoned():
        actual = getattr(backend, step)(*copied(calls[step], device))
    expected = getattr(dispatch.BACKENDS["reference"], step)(*copied(calls[step], device))
    assert f"{step} failed its first-use check: it disagrees" in backend.failures()
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=0.02)


def test_kernels_that_write_nothing_give_way_to_the_reference(device_as, monkeypatch):  # noqa: F811
    calls, device = calls_of_a_step(monkeypatch), device_as(HOPPER)
    monkeypatch.setattr(compiler, "kernel", lambda *_: lambda *_: None)
    for kernel in STEPS:
        assert_replaced(kernel, device, calls)
    assert dispatch.CUDA_BACKENDS["hopper"].replaced_steps == set(STEPS.values())


@pytest.mark.matrix
@slow
@pytest.mark.parametrize("kernel", STEPS)
def test_a_kernel_that_reads_its_input_backwards_is_replaced(device_as, monkeypatch, kernel):  # noqa: F811
    calls, device = calls_of_a_step(monkeypatch), device_as(HOPPER)
    monkeypatch.setattr("fusequant.kernels.settings.usable_multiprocessors", lambda device: 4)
    plant(monkeypatch, kernel, with_flipped_input)
    assert_replaced(kernel, device, calls)


def real_kernels(arch, folder):
    for model in MODELS.values():
        model.config(4).save_pretrained(folder)
        for kernel_id in needed_kernels(str(folder), model.recipe, arch, "bfloat16", pytest.fail):
            if kernel_id[0].startswith(sparse_steps.KERNELS):
                yield kernel_id


@pytest.mark.matrix
@pytest.mark.skipif(bool(compiler.missing_toolchain()), reason=str(compiler.missing_toolchain()))
@pytest.mark.parametrize("arch", [pytest.param(arch, marks=() if arch == HOPPER else slow) for arch in CHIPS])
def test_the_kernels_of_the_real_models_compile_within_each_chip_s_limits(arch, tmp_path, pytestconfig):
    """They are those that `fusequant build` packs. By default, only the largest of each name."""
    kernel_ids = sorted(set(real_kernels(arch, tmp_path)), key=lambda kernel_id: (len(str(kernel_id)), str(kernel_id)))
    by_name = {kernel_id[0]: kernel_id for kernel_id in kernel_ids}
    assert len(by_name) == len(STEPS) + CHIPS[arch].wgmma  # `decode_pages`
    from_decoded = {each[-1] for each in kernel_ids if "attention.sparse" in each[0] and not each[1].coded}
    assert from_decoded == {True} if CHIPS[arch].wgmma else not from_decoded
    wanted = kernel_ids if pytestconfig.option.exhaustive else by_name.values()
    for kernel_id, _, code in instructions(dict.fromkeys(wanted, (arch,))):
        assert not CHIPS[arch].tma or waits_for_the_previous_kernel(code), kernel_id
        multiplies = kernel_id[0].endswith(("attend_to_keys", "index_scores"))
        assert has(code, "HGMMA" if multiplies and kernel_id[-1] else "HMMA") == multiplies, kernel_id
        assert not has(code, "STL"), f"{kernel_id} spills registers"
