"""Decides whether a model runs on the fused decoder, and keeps its runner, pages and graphs between calls."""

import contextlib
import functools
import itertools
import threading
import weakref
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fusequant.errors import FuseQuantError
from fusequant.kernels import dispatch, forcing, settings
from fusequant.kernels.ascend import Ascend
from fusequant.kernels.cpu import Cpu
from fusequant.kernels.cuda import sampling
from fusequant.kernels.cuda.checked import CheckedCuda
from fusequant.kernels.cuda.jit import compiler
from fusequant.kernels.steps import Steps
from fusequant.kernels.tilelang_jit import KernelId
from fusequant.models.attention_options import options_of
from fusequant.models.families.layers import Stock, Unsupported, require, text_model
from fusequant.models.generation import choice
from fusequant.models.generation.eligibility import Snapshot, describe
from fusequant.models.methods import Method
from fusequant.models.placement.offload import execution_device, forward_name
from fusequant.runtime.decoder import npu
from fusequant.runtime.decoder.decoder import Decoder
from fusequant.runtime.decoder.kv_cache import PagePool
from fusequant.runtime.decoder.model_runner import ModelRunner, rehearse
from fusequant.runtime.decoder.projector import MOST_GEMV_TOKENS, CpuProjector, Projector
from fusequant.runtime.decoder.stages import HeadProjector, StagedDecoder
from fusequant.runtime.distributed.expert_shard import own_shard
from fusequant.runtime.modules.base import QuantModule
from fusequant.runtime.modules.host_experts import HostExperts

_ATTRIBUTE = "_fusequant_engine"


def _key(base: PreTrainedModel) -> tuple[str, settings.Settings, int]:
    return choice.wanted(), settings.current(), id(base.config)


@dataclass
class _Engine:
    """The base model holds it. Nothing in it refers back, so deleting the model frees both at once."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    key: tuple[str, settings.Settings, int] | None = None
    snapshot: Snapshot | None = None
    runner: ModelRunner | str = ""  # or why there is none
    pool: "weakref.ref[PagePool] | None" = None
    last_call: str | None = None  # why it went to the modules

    def is_current(self, base: PreTrainedModel, is_compared: bool = False) -> bool:
        return self.key == _key(base) and self.snapshot is not None and (is_compared or self.snapshot.is_current())

    def __reduce__(self) -> tuple[object, ...]:
        return _Engine, ()


def _engine_of(base: PreTrainedModel) -> _Engine:
    return vars(base).get(_ATTRIBUTE) or vars(base).setdefault(_ATTRIBUTE, _Engine())


def release(base: PreTrainedModel) -> None:
    vars(base).pop(_ATTRIBUTE, None)


def move(base: Stock, *arguments: object, **named: object) -> PreTrainedModel:
    """The base model's `_apply`, so that `to` leaves no graphs and pages on the old device."""
    type(base)._apply(base, *arguments, **named)
    if (engine := vars(base).get(_ATTRIBUTE)) and engine.snapshot and not engine.snapshot.is_current():
        engine.snapshot, engine.runner = None, ""
    return base


def projector_for(decoder: Decoder, backends: set[str]) -> Projector:
    """`backends` are the layers'. The reference's steps serve where those have none of their own for this model."""
    backend = dispatch.BACKENDS[min(backends)]
    if len(backends) == 1 and backend.step_limits and decoder.fits(backend.step_limits):
        return Projector(backend, True)
    if backends == {"ascend"}:
        return Projector(Ascend(), False)
    if backends == {"cpu"}:
        return CpuProjector(backend, False)
    if backends <= dispatch.CUDA_BACKENDS.keys() and decoder.embedding.is_cuda:
        return Projector(dispatch.REFERENCE_ON_CUDA, False)
    return Projector(dispatch.BACKENDS["reference"], backends == {"reference"})


def kernels_of(decoder: Decoder, projector: Projector, arch: str, *heads: nn.Module) -> list[KernelId]:
    """Every kernel that a batch or a prompt of any size needs."""
    with compiler.listing(arch) as kernels, decoder.alone():
        rehearse(decoder, projector)
        for head, tokens in itertools.product(heads, (1, 2, MOST_GEMV_TOKENS)):
            projector.linears(decoder.embedding.new_zeros(tokens, decoder.embedding.shape[1]), head)
    for dtype in (decoder.embedding.dtype, torch.float32):  # the logits', and a processor's scores'
        kernels += sampling.kernel_ids(dtype)
    return list(dict.fromkeys(kernels))


def _is_faster(decoder: Decoder, backends: set[str]) -> bool:
    """It pays where all layers have kernels."""
    on_gpu = decoder.embedding.is_cuda and backends <= dispatch.CUDA_BACKENDS.keys()
    return on_gpu or backends in ({"cpu"}, {"ascend"})


def _read(base: PreTrainedModel) -> tuple[Decoder, Projector]:
    decoder = describe(base)
    on_host = HostExperts.within(base)
    modules = [module for module in base.modules() if isinstance(module, QuantModule) and module not in on_host]
    kinds = {(module._signature, execution_device(module)): module for module in modules}
    backends = {module._backend(decoder.embedding.dtype, device).name for (_, device), module in kinds.items()}
    backends = backends or {dispatch.choose(decoder.embedding.device).name}  # only its experts are quantized
    is_wanted = choice.wanted() == "fused" or options_of(base).kv_cache == "fp8" or _is_faster(decoder, backends)
    offloads = isinstance(decoder, StagedDecoder) and any(stage.place.is_offloaded for stage in decoder.stages)
    require(not (offloads and "ascend" in backends), "it has offloaded layers, which an NPU's graph can't hold")
    require(is_wanted, f"the modules are as fast on the {'+'.join(sorted(backends))} back end")
    return decoder, projector_for(decoder, backends)


def _runner(decoder: Decoder, projector: Projector, in_place: bool, pool: PagePool | None) -> ModelRunner:
    """`in_place` says that the steps can read pages where they lie."""
    in_place = in_place and bool(decoder.plain_attentions)
    if isinstance(decoder, StagedDecoder):
        decoder, projector = replace(decoder, projector=projector), HeadProjector(projector.steps, False)
    return ModelRunner(decoder, projector, in_place, pool)


@functools.singledispatch
def _runner_on(steps: Steps, decoder: Decoder, projector: Projector, pool: PagePool | None) -> ModelRunner:
    """A back end that has steps of its own registers its way below."""
    return _runner(decoder, projector, False, pool)


@_runner_on.register
def _cpu_runner(steps: Cpu, decoder: Decoder, projector: Projector, pool: PagePool | None) -> ModelRunner:
    return _runner(decoder, projector, True, pool)


@_runner_on.register
def _npu_runner(steps: Ascend, decoder: Decoder, projector: Projector, pool: PagePool | None) -> ModelRunner:
    return npu.new_runner(decoder, projector, pool)


@_runner_on.register
def _cuda_runner(steps: CheckedCuda, decoder: Decoder, projector: Projector, pool: PagePool | None) -> ModelRunner:
    arch = compiler.architecture(decoder.embedding.device)
    try:
        steps.prepare(kernel_ids := kernels_of(decoder, projector, arch), arch)
    except FuseQuantError as error:
        raise Unsupported(str(error)) from error
    if all(map(steps.has_run, kernel_ids)):
        return _runner(decoder, projector, True, pool)
    # The checks come first, since the runner has a better way around two steps than the reference.
    with torch.no_grad(), torch.autocast(decoder.embedding.device.type, enabled=False), decoder.alone():
        rehearse(decoder, projector)
    replaced = steps.replaced_steps
    return _runner(decoder, Projector(steps, "project" not in replaced), "decode_attention" not in replaced, pool)


def new_runner(decoder: Decoder, projector: Projector, pool: PagePool | None = None) -> ModelRunner:
    return _runner_on(projector.steps, decoder, projector, pool)


def _own_runner(base: PreTrainedModel, is_compared: bool = False) -> ModelRunner:
    require(choice.wanted() != "modules", "the modules were chosen")
    engine = _engine_of(base)
    with engine.lock:
        if not engine.is_current(base, is_compared):
            pool, engine.snapshot, engine.runner = engine.pool() if engine.pool else None, None, ""
            engine.key = _key(base)
            try:
                runner = engine.runner = new_runner(*_read(base), pool)
                engine.pool = weakref.ref(runner.pool)
            except Unsupported as reason:
                engine.runner = str(reason)
            engine.snapshot = Snapshot(base)
        engine.last_call = None
        if isinstance(engine.runner, str):
            raise Unsupported(engine.runner)
        return engine.runner


def replayable_runner(base: PreTrainedModel) -> ModelRunner | None:
    """The last call's, if its graphs can run without a fault. They may be stale all the same."""
    engine = _engine_of(base)
    with engine.lock:
        runner, snapshot = engine.runner, engine.snapshot
        if isinstance(runner, str) or snapshot is None or engine.key != _key(base):
            return None
        return runner if runner.is_self_contained and snapshot.allows_replay() else None


def has_same_layers(base: PreTrainedModel) -> bool:
    """The part of the snapshot that `replayable_runner` has not compared."""
    return (snapshot := _engine_of(base).snapshot) is not None and snapshot.has_same_layers()


def needs_gradients(base: PreTrainedModel) -> bool:
    """Call this after `runner_for`. Walking the modules would take longer than a step."""
    return (_engine_of(base).snapshot or Snapshot(base)).needs_gradients()


class _Outvoted(Unsupported):
    """Every rank has raised it."""


def _vote(base: PreTrainedModel, form: int, reason: Unsupported | None = None) -> None:
    """The decoder's collectives aren't the modules', so ranks take it only if all can, and in one `form`."""
    if (shard := own_shard(base)) is None:
        return
    ranks = shard.ranks
    least, most = ranks.extremes(form if reason is None else ranks.rank - ranks.count)
    if least < 0:
        told = ranks.broadcast_bytes(str(reason).encode(), culprit := least + ranks.count).decode()
        raise _Outvoted(str(reason) if reason else f"on rank {culprit}, {told}")
    if least != most:
        raise _Outvoted("the ranks' back ends differ")


def agree(base: PreTrainedModel, inputs: Tensor) -> None:
    """Once nothing on this rank speaks against the decoder for a call. Another rank may `dissent`."""
    if shard := own_shard(base):
        _vote(base, 0)
        ids = inputs.new_zeros(0) if inputs.is_floating_point() else inputs
        shard.ranks.check_same_tokens(ids, len(inputs) + (inputs.shape[1] << 24))


def dissent(base: PreTrainedModel, reason: Unsupported) -> None:
    """Sends the other ranks' call to the modules too."""
    if not isinstance(reason, _Outvoted):
        with contextlib.suppress(_Outvoted):
            _vote(base, 0, reason)


def on_all_ranks(base: PreTrainedModel, holds: bool) -> bool:
    return not shard.ranks.largest(not holds) if (shard := own_shard(base)) else holds


def runner_for(base: PreTrainedModel, is_compared: bool = False) -> ModelRunner:
    """All ranks call it together, and all get a runner or none does.

    Comparing a large model's snapshot takes a millisecond. `is_compared` says that the caller has done so.
    """
    try:
        runner = _own_runner(base, is_compared)
    except Unsupported as reason:
        _vote(base, 0, reason)
        raise
    _vote(base, 2 * runner.graphs.captures + runner.in_place)  # these decide how steps are cut and padded
    return runner


def fall_back(base: PreTrainedModel, reason: Unsupported) -> None:
    """Call this before the modules run."""
    if choice.wanted() == "fused":
        raise FuseQuantError(f"the fused decoder was forced, but {reason}. Choose the decoder 'auto'.") from None
    if options_of(base).kv_cache == "fp8":
        forcing.say_once(f"keeps this call's cache unquantized, since only the fused decoder has an FP8 one: {reason}")
    if choice.wanted() == "auto":
        _engine_of(base).last_call = str(reason)
        if base.device.type in ("cuda", "npu"):
            forcing.say_once(f"leaves a call to the modules, without its fused decoder: {reason}")


def decoder_status(model: Stock, with_last_call: bool = True) -> str:
    """Is "fused", or why the modules run, or why they ran in the latest call."""
    base = text_model(model)
    try:
        require(choice.wanted() != "modules", "the modules were chosen")
        _read(base)
        require(isinstance(vars(base).get(forward_name(base)), Method), "its forward is not fusequant's")
    except Unsupported as reason:
        return str(reason)
    engine = vars(base).get(_ATTRIBUTE) or _Engine()
    if isinstance(engine.runner, str):  # such as a kernel that didn't compile
        return engine.runner if engine.is_current(base) else "fused"
    return (with_last_call and engine.last_call) or "fused"
