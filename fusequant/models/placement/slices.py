"""Reads one rank's slices of a checkpoint's tensors, and quantizes them to the bytes that one process would."""

import functools
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from fusequant.errors import FuseQuantError
from fusequant.kernels.formats import Format, Quantized
from fusequant.kernels.reference import casts
from fusequant.models.checkpoints.contents import Contents
from fusequant.models.checkpoints.conversions import Derived, Readable, sources_of
from fusequant.models.checkpoints.files import reading
from fusequant.models.checkpoints.shards import DTYPES
from fusequant.models.checkpoints.stored import Stored, check_finite
from fusequant.models.placement.tensor_parallel import COLUMNS, ROWS, Cut, Share
from fusequant.models.quantization.packer import Packer, decoded
from fusequant.models.quantization.plan import Plan
from fusequant.models.quantization.targets import Matrix
from fusequant.runtime.distributed.ranks import Ranks
from fusequant.runtime.packed_weight import PackedWeight


def read_columns(entry: Readable, start: int, stop: int) -> Tensor:
    if isinstance(entry, Derived):
        return entry.read()[:, start:stop].contiguous()
    dtype, (rows, width) = DTYPES[entry.kind], entry.shape
    raw = torch.empty((rows, (stop - start) * dtype.itemsize), dtype=torch.uint8, device="cpu")
    with reading(entry.path), open(entry.path, "rb", buffering=0) as file:
        for index, row in enumerate(raw.numpy()):
            file.seek(entry.offset + (index * width + start) * dtype.itemsize)
            if file.readinto(row.data) != len(row):
                raise FuseQuantError(f"{entry.path} ends inside {entry.name}; was it changed while it was read?")
    return raw.view(dtype)


def _sliced(entry: Readable, dim: int, start: int, stop: int) -> Readable:
    if dim == ROWS:
        return entry.rows(start, stop - start)
    read = functools.partial(read_columns, entry, start, stop)
    return Derived(entry.name, entry.kind, (entry.shape[0], stop - start), sources_of(entry), read)


def _sliced_matrix(stored: Stored, cut: Cut) -> Stored:
    if (fmt := stored.format) is None or stored.scale is None:
        return replace(stored, weight=_sliced(stored.weight, *cut))
    weight = _sliced(stored.weight, cut.dim, *(cut[1:] if cut.dim == ROWS else map(fmt.data_columns, cut[1:])))
    if cut.dim == COLUMNS and fmt.is_per_row:
        return replace(stored, weight=weight)
    ends = (fmt.scales_shape(end, end)[cut.dim] for end in cut[1:])
    return replace(stored, weight=weight, scale=_sliced(stored.scale, cut.dim, *ends))


def _as_derived(entry: Readable, zeroed: bool = False) -> Derived:
    """transformers would read all of an `Entry`'s tensor, by its name."""
    zeros = functools.partial(torch.zeros, entry.shape, dtype=DTYPES[entry.kind], device="cpu")
    return Derived(entry.name, entry.kind, entry.shape, sources_of(entry), zeros if zeroed else entry.read)


def keep_share(contents: Contents, share: Share) -> None:
    """From now on, `contents` reads nothing of the other ranks'."""
    for key, cut in share.cuts.items():
        if key in contents.tensors:
            contents.tensors[key] = _as_derived(_sliced(contents.tensors[key], *cut))
        else:
            name = key.removesuffix(".weight")
            contents.matrices[name] = _sliced_matrix(contents.matrices[name], cut)
            contents.converted.add(key)
    for key in share.zeroed:
        contents.tensors[key] = _as_derived(contents.tensors[key], zeroed=True)


class SlicePacker(Packer):
    """A scale that spans a cut comes from the largest magnitude of all ranks' slices."""

    def __init__(self, plan: Plan, contents: Contents, share: Share, ranks: Ranks) -> None:
        super().__init__(plan, contents)
        self.contents, self.cuts, self.ranks = contents, share.cuts, ranks

    def _largest(self, amax: float) -> float:
        bits = torch.tensor(amax, dtype=torch.float32, device="cpu").view(torch.int32)  # ordered as the numbers are
        return bits.fill_(self.ranks.largest(int(bits))).view(torch.float32).item()

    def _by_rows(self, values: Tensor, fmt: Format) -> Quantized:
        """Each row's largest magnitude joins it as one more column, and so sets its scale."""
        amax = values.abs().amax(1, keepdim=True).to(self.ranks.host, torch.float32)
        self.ranks.meet()  # a rank that has failed says so here
        amax = self.ranks.reduce(amax, dist.ReduceOp.MAX).to(values)
        codes, scales = casts.quantize(torch.cat([values, amax], 1), fmt)
        return Quantized(codes[:, :-1], scales, fmt)

    def pack(self, matrix: Matrix, into: PackedWeight, at: tuple[int, ...]) -> None:
        cut, fmt = self.cuts.get(matrix.key), into.format
        spans_cut = cut and (into.tensor_scale is not None or (fmt.is_per_row and cut.dim == COLUMNS))
        if not spans_cut or self.contents.matrices[matrix.name].format == fmt:
            return super().pack(matrix, into, at)
        values = check_finite(matrix.key, decoded(self.source.matrix(matrix), matrix, into.codes.device))
        if fmt.is_per_row:
            return into.store(self._by_rows(values.to(into.codes.device), fmt), at)
        into.assign(values, matrix.key, at, self._largest(max(values.abs().amax().item(), self.shared_amax(matrix))))
