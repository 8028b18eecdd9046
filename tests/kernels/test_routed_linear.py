"""One routed product, of which gpt-oss's experts are made, on the GPUs' GEMMs."""

import pytest
import torch

from fusequant.kernels import samples
from fusequant.kernels.cuda.ampere import Ampere
from fusequant.kernels.cuda.backend import plan_by_route
from fusequant.kernels.cuda.gemm.backends.base import Job, Problem, tensors_of
from fusequant.kernels.cuda.hopper import UNSORTED, Hopper
from fusequant.kernels.cuda.jit import compiler
from fusequant.kernels.formats import MXFP4
from fusequant.kernels.plans import spec_of
from fusequant.kernels.reference import layers
from fusequant.runtime.modules.experts import QuantExperts
from fusequant.runtime.modules.inventory import kernels_of
from fusequant.runtime.recipes import SCHEMES, Scheme
from tests.kernels.test_ampere import device_as  # noqa: F401
from tests.kernels.test_emulated_gemms import decoded
from tests.kernels.test_layer_kernels import ONE_PRODUCT, assert_rows_close
from tests.support import moved, poisoned

RELEASE, BF16 = Scheme(MXFP4), torch.bfloat16


def problem_of(scheme):
    return Problem(scheme.weights, scheme.activations, BF16, (4, 40, 160), experts=4)


def assert_matches_the_reference(gemm, problem, device):
    weight = samples.random_weight(problem.weights, problem.shape, False, torch.Generator().manual_seed(0))
    x = torch.randn(5, 160, generator=torch.Generator().manual_seed(0)).to(BF16)
    indices = torch.tensor([[3, 0], [4, 3], [0, 1], [3, -1], [1, 3]])
    # Unrounded, since two roundings to BF16 can lie a whole step apart.
    expected, named = layers.routed_linear(x.float(), indices, weight, problem.activations), (indices % 5 < 4).flatten()
    if problem.weights.is_int4:  # the reference doesn't round its weights to 16 bits
        expected = torch.einsum("tk,trnk->trn", x.double(), decoded(weight, BF16)[indices % 4]).flatten(0, 1)
    x, indices, weight = moved((x, indices, weight), device)
    with poisoned():
        actual = plan_by_route(gemm, Job(problem, spec_of(x), 10), spec_of(indices))(x, indices, tensors_of(weight))
    assert_rows_close(actual.cpu()[named], expected[named].double(), ONE_PRODUCT)


@pytest.mark.matrix
@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize(
    "scheme",
    [RELEASE, *(pytest.param(SCHEMES[name], marks=pytest.mark.exhaustive) for name in ("fp8", "int4"))],
    ids=str,
)
def test_by_gemv_and_by_grouped_gemm(device_as, scheme, is_sorted):  # noqa: F811
    gemm = Ampere().gemms([problem_of(scheme)], "sm_80")[0] if is_sorted else UNSORTED
    assert_matches_the_reference(gemm, problem_of(scheme), device_as("sm_80"))


def test_listing_its_kernels_takes_no_index_from_memory_that_none_has_written():
    problem, x, indices = problem_of(RELEASE), torch.ones(5, 160, dtype=BF16), torch.zeros(5, 2, dtype=torch.int64)
    weight = samples.random_weight(problem.weights, problem.shape, False, torch.Generator().manual_seed(0))
    job, gemm = Job(problem, spec_of(x), 10), Ampere().gemms([problem], "sm_80")[0]
    with compiler.listing("sm_80") as kernel_ids, poisoned():
        rows = plan_by_route(gemm, job, spec_of(indices))(x, indices, tensors_of(weight))
    assert kernel_ids and rows.shape == (10, 40) and not rows.any()


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [RELEASE, *SCHEMES.values()], ids=str)
def test_by_every_gemm_of_hopper_s(gpu, scheme):
    for gemm in Hopper().gemms([problem_of(scheme)], "sm_90a"):
        assert_matches_the_reference(gemm, problem_of(scheme), gpu)


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_100a", "sm_120a"])
def test_the_release_s_experts_compile(arch):
    experts = QuantExperts(128, 2880, 2880, RELEASE, alpha=1.702, device="meta")
    kernel_ids = [kernel for kernel in kernels_of(experts, BF16, arch) if "gemm" in kernel[0]]
    assert kernel_ids
    compiler.prepare(kernel_ids, arch)
