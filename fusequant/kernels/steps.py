"""The arguments of the steps that a decoder takes between its GEMMs. `reference.steps` defines each step."""

from typing import NamedTuple

from torch import Tensor

from fusequant.kernels.formats import Format, Quantized

# What `attend_to_prompt` takes: the widths of a head's own key, of its query and of its value.
PROMPT_WIDTHS = (64, 64, 64), (128, 128, 128), (128, 192, 128)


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


class Mixing(NamedTuple):
    """A residual of several `streams`, whose mix takes `rounds` of Sinkhorn's normalization."""

    streams: int
    rounds: int
    eps: float


class Head(NamedTuple):
    """A query's or key's row: its first `normed` values pass an RMSNorm, and some from `rotated_from` on rotate."""

    width: int
    normed: int
    rotated_from: int


class Rotary(NamedTuple):
    """`pairing` says which two values turn together: "halves", "pairs", or "pairs_to_halves", which also moves them.

    A `latent` key has no value beside it: its normed part is one. That part is stored as `cast` would leave it.
    """

    query: Head
    key: Head
    rotated: int
    pairing: str
    latent: bool = False
    cast: Format | None = None


class Place(NamedTuple):
    """A batch's place in its caches: the slots filled before this call, and each row's first slot that isn't padding.

    `angles` has a row for each position, of cosines and then sines.
    """

    length: Tensor
    starts: Tensor
    angles: Tensor


class Projection(NamedTuple):
    """A product for very few tokens. A `routed` one has a stack of experts, and a row of its result for each route."""

    x: Tensor
    weight: Quantized
    activations: Format | None
    bias: Tensor | None = None
    routed: bool = False
