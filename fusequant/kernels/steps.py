"""The steps that a decoder takes between its GEMMs, and their arguments.

`reference.steps` defines each, with `reference.sparse` and `reference.streams`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fusequant.kernels.formats import Format, Quantized, ceil_div

PAGE_SIZE = 64  # tokens. A cache is [slots, heads, width], and page p is its slots from p × PAGE_SIZE on.
MOST_CHOSEN = 4096  # keys that an indexer's kernels pick for a query


class Update(NamedTuple):
    """What a block adds to the residual: up to two `terms`, after any weighted sum of each token's `rows`.

    `add_norm` skips a row whose weight is zero, as is that of another rank's route, which a GEMV doesn't write.
    """

    terms: tuple[Tensor, ...] = ()
    rows: Tensor | None = None
    row_weights: Tensor | None = None


class Routing(NamedTuple):
    """`scoring` is "softmax", "sigmoid" or "sqrtsoftplus".

    Only the `top_groups` whose best `group_top` scores sum highest compete.
    """

    scoring: str
    top_k: int
    groups: int = 1
    top_groups: int = 1
    group_top: int = 1
    normalized: bool = False
    factor: float = 1.0
    rounded: bool = False  # logits, weights and the steps of sqrtsoftplus pass through the model's dtype


class Sinkhorn(NamedTuple):
    """A hyper-connection has several residual `streams`, whose mix takes `rounds` of normalization."""

    streams: int
    rounds: int
    eps: float


class Head(NamedTuple):
    """A query's or key's row: its first `normed` values pass an RMSNorm, and some from `rotated_from` on rotate."""

    width: int
    normed: int
    rotated_from: int


class Rotary(NamedTuple):
    """`pairing` says which two values rotate together: "halves", "pairs", or "pairs_to_halves", which also moves them.

    A `latent` key has no value beside it: its normed part is one. That part is stored as `cast` would leave it.
    """

    query: Head
    key: Head
    rotated: int
    pairing: str
    latent: bool = False
    cast: Format | None = None


class NewTokens(NamedTuple):
    """The arguments of `rope_and_store`, up to the cache."""

    projected: Sequence[Tensor]
    norms: Sequence[Tensor | None]
    eps: float
    input_scale: Tensor | None
    rotary: Rotary
    positions: Tensor
    cos_sin_cache: Tensor
    slot_mapping: Tensor


class Span(NamedTuple):
    """One request's rows among the queries and among the keys. Its query i sees its keys up to i + `offset`."""

    first_query: int
    queries: int
    first_key: int
    keys: int
    offset: int


class Varlen(NamedTuple):
    """Requests of different lengths, laid end to end. `table` holds the same numbers on the device."""

    spans: tuple[Span, ...]
    table: Tensor


class Pages(NamedTuple):
    """For each query, the pages of its sequence and how many tokens of it there are."""

    block_table: Tensor
    seq_lens: Tensor


class Projection(NamedTuple):
    """A product for few tokens. A `routed` one has a stack of experts, and a row of its result for each route.

    `next` is the weight that will multiply its result, which a back end may start to read.
    """

    x: Tensor
    weight: Quantized
    activations: Format | None
    bias: Tensor | None = None
    routed: bool = False
    next: Quantized | None = None


class Reader(NamedTuple):
    """A layer that reads a norm's result. `shape` is its weight's, in values."""

    weights: Format
    activations: Format | None
    shape: tuple[int, ...]
    input_scale: Tensor | None


class RowFormat(NamedTuple):
    """A cache's row of `width` values, of which the first are `coded` as E4M3, with a scale for each `block`.

    Its bytes hold the other values in `dtype`, the codes, the scales, and zeros up to a multiple of 16. A `pow2` scale
    is one E8M0 byte, and any other an FP32.
    """

    dtype: torch.dtype
    width: int
    coded: int
    block: int
    pow2: bool = False

    @property
    def cast(self) -> Format:
        return Format("e4m3", (1, self.block), "e8m0" if self.pow2 else "fp32")

    @property
    def sizes(self) -> list[int]:
        """The bytes of those four parts."""
        scales = ceil_div(self.coded, self.block) * (1 if self.pow2 else 4)
        used = [(self.width - self.coded) * self.dtype.itemsize, self.coded, scales]
        return [*used, -sum(used) % 16]


class Slots(NamedTuple):
    """Where each token's rows go. With a `format`, the cache is bytes, and any `scales` replace the rows' own."""

    cache: Tensor
    format: RowFormat | None
    slot_mapping: Tensor
    scales: Tensor | None = None


class Keys(NamedTuple):
    """The rows of a cache that each query sees. The queries divide evenly among the block table's rows, in order.

    Row i stands for the `stride` tokens from i × `stride` on, and lies in the page of the last. A query sees the rows
    whose tokens are all among its `seq_lens`: the latest `window` of them, or those that it has `chosen`, or all.
    """

    cache: Tensor
    format: RowFormat | None
    pages: Pages
    stride: int = 1
    window: int | None = None
    chosen: Tensor | None = None  # as `choose_keys` gives them

    @property
    def width(self) -> int:
        return self.format.width if self.format else self.cache.shape[2]

    @property
    def most(self) -> int:
        """No query sees more rows."""
        if self.chosen is not None:
            return self.chosen.shape[1]
        rows = max(self.pages.block_table.shape[1] * PAGE_SIZE // self.stride, 1)
        return min(rows, self.window or rows)


class Transform(NamedTuple):
    """What happens to each head's `width` values, in this order.

    `norm` is "rms" or "layer". Rope is as in `Rotary`, and may turn the `inverse` way. After a rounding to the model's
    dtype come an orthonormal `hadamard` transform, another rounding, and a `cast` and back.
    """

    width: int
    norm: str | None = None
    eps: float = 0.0
    rotated_from: int = 0
    rotated: int = 0
    pairing: str = "pairs"
    inverse: bool = False
    hadamard: bool = False
    cast: Format | None = None


class Angles(NamedTuple):
    positions: Tensor
    cos_sin_cache: Tensor


class Rows(NamedTuple):
    """[tokens, heads × width] to transform, and to write to any `slots`. `affine` is the norm's weight and any bias."""

    x: Tensor
    transform: Transform
    affine: Sequence[Tensor] = ()
    slots: Slots | None = None


class Compression(NamedTuple):
    """A compressor's work. `recent` keeps each token's values and gates, and `entries` a row for each group."""

    values: Tensor
    gates: Tensor
    bias: Tensor  # [rate, columns]
    transform: Transform
    weight: Tensor  # of the transform's norm
    recent: Tensor
    entries: Tensor
    format: RowFormat | None


class Groups(NamedTuple):
    """One or more `rows` whose tokens may end a group, and their `sequences` in the two caches' block tables.

    `seq_lens` and `slot_mapping`, which is `recent`'s, have every token. A sequence's tokens are neighbours, in order.
    """

    rows: Tensor
    sequences: Tensor
    seq_lens: Tensor
    slot_mapping: Tensor
    recent_table: Tensor
    entry_table: Tensor


class HyperConnection(NamedTuple):
    """The last one has only the rows of `weight` that merge the streams."""

    weight: Tensor
    bias: Tensor
    scales: Tensor


class Limits(NamedTuple):
    """The models that a back end's steps take. Every width is a `multiple`."""

    dtypes: tuple[torch.dtype, ...]
    multiple: int
    widest_head: int
    widest_latent: int
    most_streams: int
    most_chosen: int = MOST_CHOSEN
    few_keys: int = 0  # attention is faster if block tables no wider than this show that the keys are few

    def take_indexer(self, width: int, top_k: int) -> bool:
        return width % self.multiple == 0 and width <= self.widest_head and top_k <= self.most_chosen

    def take(self, rotary: Rotary) -> bool:
        widths = *rotary.query, *rotary.key, rotary.rotated
        is_narrow = rotary.query.width <= self.widest_head and rotary.key.normed <= self.widest_latent
        return is_narrow and all(width % self.multiple == 0 for width in widths)


class Steps(Protocol):
    """A `window` is the number of latest keys that a query sees, its own included."""

    step_limits: Limits | None  # None where the steps are plain PyTorch, which takes any model

    def add_norm(
        self,
        residual: Tensor,
        update: Update,
        multiplier: float,
        weight: Tensor,
        eps: float,
        router: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor | None]: ...

    def total(self, rows: Tensor, row_weights: Tensor, terms: Sequence[Tensor]) -> Tensor:
        """What an `Update` of these adds up to."""

    def add_norm_for(
        self,
        readers: Iterable[Reader],
        residual: Tensor,
        update: Update,
        multiplier: float,
        weight: Tensor,
        eps: float,
        router: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor | None, Mapping[int, Quantized]]:
        """`add_norm`, and any casts that its launch also made, by their readers' places."""

    def route(
        self, logits: Tensor, bias: Tensor | None, routing: Routing, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]: ...

    def weigh_streams(
        self, logits: Tensor, bias: Tensor, scales: Tensor, sinkhorn: Sinkhorn
    ) -> tuple[Tensor, Tensor, Tensor]: ...

    def rope_and_store(
        self,
        projected: Sequence[Tensor],
        norms: Sequence[Tensor | None],
        eps: float,
        input_scale: Tensor | None,
        rotary: Rotary,
        positions: Tensor,
        cos_sin_cache: Tensor,
        slot_mapping: Tensor,
        cache: Tensor,
    ) -> Tensor: ...

    def prefill_attention(
        self,
        queries: Tensor,
        keys: Tensor,
        common: Tensor | None,
        values: Tensor,
        varlen: Varlen,
        scale: float,
        window: int | None = None,
    ) -> tuple[Tensor, Tensor]: ...

    def absorb_queries(self, queries: Tensor, weight: Tensor | Quantized, key_width: int) -> Tensor: ...

    def decode_attention(
        self,
        queries: Tensor,
        cache: Tensor,
        pages: Pages,
        scale: float,
        width: int,
        window: int | None = None,
        weight: Tensor | Quantized | None = None,
    ) -> Tensor: ...

    def rope_and_attend(
        self,
        tokens: NewTokens,
        cache: Tensor,
        pages: Pages,
        scale: float,
        width: int,
        window: int | None,
        weight: Tensor | Quantized | None,
    ) -> Tensor:
        """`rope_and_store`, any `absorb_queries`, and `decode_attention`, for tokens that each end a sequence."""

    def project(
        self,
        projections: Sequence[Projection],
        dtype: torch.dtype,
        indices: Tensor | None = None,
        gated: bool = False,
        clamp: float | None = None,
        settled: bool = False,
    ) -> list[Tensor]:
        """Only the last can be routed. `settled` indices are those of a gated `project` just before."""

    def projects_many(self, projections: Sequence[Projection], top_k: int, gated: bool) -> bool:
        """Whether `project` is the fastest way for more than a few tokens too. The first x has a row for each."""

    def norm_and_project(
        self, projections: Sequence[Projection], update: Update, multiplier: float, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """`add_norm` of a residual that is each projection's x, and their products of its norm. For one token."""

    def route_and_project(
        self,
        projections: Sequence[Projection],
        logits: Tensor,
        bias: Tensor | None,
        routing: Routing,
        clamp: float | None,
        first_expert: int,
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """`route`, and a gated `project` by those routes, whose stack has the experts from `first_expert` on.

        Indices count from there. A route to any other expert gets the stack's length, and a weight of zero.
        """

    def project_plain(self, x: Tensor, weights: Sequence[Tensor]) -> list[Tensor]: ...

    def make_rows(
        self,
        jobs: Sequence[Rows],
        angles: Angles | None = None,
        compressions: Sequence[Compression] = (),
        groups: Groups | None = None,
    ) -> list[Tensor]: ...

    def choose_keys(self, queries: Tensor, head_weights: Tensor, keys: Keys, count: int) -> Tensor:
        """A back end's choice may come in any order, with each -1 last."""

    def sparse_attention(
        self,
        queries: Tensor,
        sources: Sequence[Keys],
        scale: float,
        width: int,
        sinks: Tensor | None = None,
        weight: Tensor | Quantized | None = None,
    ) -> Tensor: ...

    def route_by_table(
        self, logits: Tensor, table: Tensor, input_ids: Tensor, routing: Routing, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]: ...

    def spread_streams(
        self, streams: Tensor, update: Update, mixing: Tensor | None, weight: Tensor
    ) -> tuple[Tensor, Tensor]: ...

    def merge_streams(
        self,
        streams: Tensor,
        products: Tensor,
        connection: HyperConnection,
        sinkhorn: Sinkhorn,
        streams_eps: float,
        weight: Tensor,
        eps: float,
        router: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]: ...
