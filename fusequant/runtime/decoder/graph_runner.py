"""Runs a decode step from a graph, captured once for each size. Without graphs it runs eagerly."""

import contextlib
import functools
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from fusequant.kernels.cpu import Cpu
from fusequant.kernels.cpu.graph import CpuGraph
from fusequant.kernels.cuda import carve_out
from fusequant.kernels.cuda.attention_steps import FEW_KEYS
from fusequant.kernels.formats import ceil_div
from fusequant.runtime.decoder.attention import GroupedAttention
from fusequant.runtime.decoder.decoder import Decoder
from fusequant.runtime.decoder.forward_batch import ForwardBatch
from fusequant.runtime.decoder.kv_cache import Ints, PagePool, Window
from fusequant.runtime.decoder.pieces import PiecewiseGraph, Replayable
from fusequant.runtime.decoder.projector import Projector

# During a capture, PyTorch refuses any other thread a random number from that GPU.
CAPTURE_LOCK = threading.Lock()
_MOST_GRAPHS = 48
_MOST_CPU_TOKENS = 4  # a CPU's graph holds every layer's tensors, and more tokens hide Python's time anyway


@contextlib.contextmanager
def capturing(graph: torch.cuda.CUDAGraph, memory: "torch.cuda._POOL_HANDLE | None" = None) -> Iterator[None]:
    """Records what the block launches on the current stream, while other threads go on. Hold `CAPTURE_LOCK`.

    `torch.cuda.graph` would first wait for the whole GPU, and empty the allocator's cache.
    """
    graph.capture_begin(memory, capture_error_mode="thread_local")
    try:
        yield
    finally:
        graph.capture_end()


class Shape(NamedTuple):
    """All that a graph depends on, apart from addresses."""

    tokens: int
    pages: int
    hidden_states: bool
    one_each: bool = False


class DecodeStep(NamedTuple):
    """A row for each token, as in `ForwardBatch`, but on the host."""

    positions: Ints
    seq_lens: Ints
    slot_mapping: dict[Window, Ints]
    block_tables: dict[Window, Ints]


class _Graph:
    """Its numbers lie in one buffer, so that a step costs one copy. Rows of padding read and write page 0.

    Each run takes a copy of `batch`, which has found nothing yet.
    """

    def __init__(self, shape: Shape, pool: PagePool, like: Tensor, cos_sin_cache: Tensor) -> None:
        windows, row = list(pool.ref_counts), ceil_div(shape.tokens, 16) * 16
        self.host = torch.zeros((2 + len(windows) * (1 + shape.pages), row), dtype=torch.int32, device="cpu")
        self.numbers, self._host_array = torch.zeros_like(self.host, device=like.device), self.host.numpy()

        def views(numbers: Tensor) -> tuple[Tensor, Tensor, dict[Window, Tensor], dict[Window, Tensor]]:
            positions, seq_lens, *slots = numbers[: 2 + len(windows), : shape.tokens]
            tables = numbers[2 + len(windows) :].view(len(windows), row, shape.pages)[:, : shape.tokens]
            return positions, seq_lens, dict(zip(windows, slots, strict=True)), dict(zip(windows, tables, strict=True))

        positions, seq_lens, *by_window = views(self.host)
        slots, tables = ({window: view.numpy() for window, view in each.items()} for each in by_window)
        self.step = DecodeStep(positions.numpy(), seq_lens.numpy(), slots, tables)
        self.input_ids = like.new_zeros(shape.tokens, dtype=torch.int64)
        embedded = like.new_zeros(shape.tokens, like.shape[1])
        self.batch = ForwardBatch(
            embedded, self.input_ids, *views(self.numbers), cos_sin_cache, one_each=shape.one_each
        )
        self.captured: tuple[Replayable, list[Tensor]] | None = None

    def load(self, step: DecodeStep) -> None:
        own, count = self.step, len(step.positions)
        self._host_array.fill(0)
        own.positions[:count], own.seq_lens[:count], own.seq_lens[count:] = step.positions, step.seq_lens, 1
        for window, table in step.block_tables.items():
            own.slot_mapping[window][:count] = step.slot_mapping[window]
            own.block_tables[window][:count, : table.shape[1]] = table
        self.send()

    def send(self) -> None:
        self.numbers.copy_(self.host, non_blocking=True)  # from pageable memory, so it is read before this returns


class GraphRunner:
    """Call it inside `pool.locked`. Its graphs never run at the same time, and so share their memory."""

    graph_type = _Graph

    def __init__(self, decoder: Decoder, projector: Projector, pool: PagePool) -> None:
        self.decoder, self.projector, self.pool = decoder, projector, pool
        self.captures = pool.device.type == "cuda" and (not decoder.ranks or decoder.ranks.captures)
        self.graphs: OrderedDict[Shape, _Graph] = OrderedDict()
        self._addresses: tuple[int, int] | None = None
        self._streams: dict[torch.device, list[torch.cuda.Stream]] = {}
        self._recorded: defaultdict[torch.device, WeakSet[torch.cuda.CUDAGraph]] = defaultdict(WeakSet)

    def padded_tokens(self, tokens: int) -> int:
        """A GPU trades a little work for fewer graphs."""
        multiple = 1 if tokens <= 8 or not self.captures else 8 if tokens <= 64 else 32
        return ceil_div(tokens, multiple) * multiple

    def _streams_on(self, device: torch.device) -> list[torch.cuda.Stream]:
        """The one that is captured, and one for products beside it."""
        if device not in self._streams:
            self._streams[device] = [torch.cuda.Stream(device) for _ in range(2)]
        return self._streams[device]

    @contextlib.contextmanager
    def _record(self, unifies: bool, device: torch.device) -> Iterator[torch.cuda.CUDAGraph]:
        graph, other = torch.cuda.CUDAGraph(keep_graph=unifies), next(iter(self._recorded[device]), None)
        with torch.cuda.stream(self._streams_on(device)[0]), capturing(graph, None if other is None else other.pool()):
            yield graph
        if unifies:
            carve_out.unify(graph, device)
            graph.instantiate()
        self._recorded[device].add(graph)

    def _unifies(self, batch: ForwardBatch) -> bool:
        """On an H100, one carve-out saves a layer 2.5 µs for one token whose grouped attention is one launch.

        With more tokens, more keys or latent attention, it can cost as much or more.
        """
        is_grouped = all(isinstance(layer.attention, GroupedAttention) for layer in self.decoder.layers)
        return is_grouped and len(batch.positions) == 1 and batch.most_keys <= FEW_KEYS and not self.decoder.ranks

    def _capture(self, batch: ForwardBatch, hidden_states: bool) -> tuple[Replayable, list[Tensor]]:
        record, device = functools.partial(self._record, self._unifies(batch)), self.pool.device
        graph = PiecewiseGraph(record)
        projector = Projector(self.projector.steps, self.projector.uses_gemv, self._streams_on(device)[1])
        step = functools.partial(self.decoder, replace(batch), self.pool.layers, projector, hidden_states)
        with CAPTURE_LOCK:
            return graph, graph.capture(device, step)

    def _graph(self, shape: Shape, cos_sin_cache: Tensor) -> _Graph:
        if self._addresses != (addresses := (self.pool.version, cos_sin_cache.data_ptr())):
            self.graphs.clear()
            self._addresses = addresses
        if shape not in self.graphs:
            self.graphs[shape] = self.graph_type(shape, self.pool, self.decoder.embedding, cos_sin_cache)
        self.graphs.move_to_end(shape)
        if len(self.graphs) > _MOST_GRAPHS:
            self.graphs.popitem(last=False)
        return self.graphs[shape]

    def has(self, shape: Shape, cos_sin_cache: Tensor) -> bool:
        """Whether such a step would only replay."""
        is_valid = self._addresses == (self.pool.version, cos_sin_cache.data_ptr())
        return is_valid and shape in self.graphs and self.graphs[shape].captured is not None

    def _run(self, graph: _Graph, shape: Shape) -> list[Tensor]:
        def step() -> list[Tensor]:
            return self.decoder(replace(graph.batch), self.pool.layers, self.projector, shape.hidden_states)

        if not graph.captured:
            is_native = isinstance(self.projector.steps, Cpu) and self.decoder.plain_attentions
            if is_native and shape.tokens <= _MOST_CPU_TOKENS:
                graph.captured = (recorded := CpuGraph()), recorded.capture(step)
                return graph.captured[1]
            if not self.captures:
                return step()
            # Another rank may have this graph already, so only the replay joins them.
            with self.decoder.alone():
                step()  # an eager run compiles and sets up what a capture can't
            graph.captured = self._capture(graph.batch, shape.hidden_states)
        graph.captured[0].replay()  # the first time too: the reference sums in another order in a graph
        return graph.captured[1]

    def __call__(self, inputs: Tensor, step: DecodeStep, shape: Shape, cos_sin_cache: Tensor) -> list[Tensor]:
        """`inputs` are ids, or their embeddings."""
        graph, count = self._graph(shape, cos_sin_cache), inputs.shape[0]
        graph.load(step)
        embedded = graph.batch.inputs_embeds
        if inputs.is_floating_point():
            embedded[:count] = inputs
        else:
            self.decoder.embed(inputs, embedded[:count])
            if self.decoder.reads_ids:
                graph.input_ids[:count] = inputs
        if count < shape.tokens:
            embedded[count:] = 0  # so that all padding takes the same experts
        with self.decoder.ranks.step() if self.decoder.ranks else contextlib.nullcontext():
            return [state[:count].clone() for state in self._run(graph, shape)]
