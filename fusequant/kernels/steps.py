"""The steps that a decoder takes between its GEMMs, and their arguments. `reference.steps` defines each."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fusequant.kernels.formats import Format, Quantized

PAGE_SIZE = 64  # tokens. A cache is [slots, heads, width], and page p is its slots from p × PAGE_SIZE on.


class Update(NamedTuple):
    """What a block adds to the residual: up to two `terms`, after any weighted sum of each token's `rows`."""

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
    """A product for very few tokens. A `routed` one has a stack of experts, and a row of its result for each route."""

    x: Tensor
    weight: Quantized
    activations: Format | None
    bias: Tensor | None = None
    routed: bool = False


class Limits(NamedTuple):
    """The models that a back end's steps take. Every width is a `multiple`."""

    dtypes: tuple[torch.dtype, ...]
    multiple: int
    widest_head: int
    widest_latent: int
    most_streams: int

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

    def project(
        self,
        projections: Sequence[Projection],
        dtype: torch.dtype,
        indices: Tensor | None = None,
        gated: bool = False,
        clamp: float | None = None,
    ) -> list[Tensor]: ...
