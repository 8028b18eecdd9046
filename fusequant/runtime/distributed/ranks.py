"""The processes that run one model together, on torch.distributed."""

import contextlib
import datetime
import os
from collections.abc import Iterator
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from fusequant.errors import FuseQuantError
from fusequant.kernels import npu
from fusequant.kernels.forcing import say_once

TIMEOUT_SECONDS = 300
_TRANSPORTS = {"cuda": "nccl", npu.DEVICE_TYPE: "hccl"}
_LAUNCH_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_MESSAGE_BYTES = 2048


class _KnownToAll(FuseQuantError):
    """The other ranks have it too, or can't be told."""


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def own_device(device: torch.device) -> torch.device:
    """An accelerator without an index is the one for this process's place on its host."""
    if device.type == "cpu" or device.index is not None:
        return device
    if not (count := torch.get_device_module(device).device_count()):
        raise FuseQuantError(f"this host has no {device.type} device")
    return torch.device(device.type, int(os.environ.get("LOCAL_RANK", 0)) % count)


def start_group(device: torch.device, seconds: int = TIMEOUT_SECONDS) -> None:
    """Start the default process group from what torchrun set."""
    if missing := [name for name in _LAUNCH_VARIABLES if name not in os.environ]:
        raise FuseQuantError(
            f"expert parallelism needs a process group, and {missing[0]} isn't set; "
            "start the program with torchrun, or call torch.distributed.init_process_group first"
        )
    transport = _TRANSPORTS.get(device.type, "gloo")
    if transport != "gloo":
        devices = torch.get_device_module(device)
        devices.set_device(device)
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > devices.device_count():
            if npu.is_npu(device):
                raise FuseQuantError(f"each rank needs an NPU; start at most {devices.device_count()} on this host")
            say_once("has more ranks than GPUs on this host, so they share them and talk over gloo, which is slow")
            transport = "gloo"
    try:
        dist.init_process_group(transport, timeout=datetime.timedelta(seconds=seconds))
    except (RuntimeError, ValueError) as error:
        raise FuseQuantError(f"the ranks didn't meet over {transport}: {_first_line(error)}") from error


class Ranks:
    """A process group, or the default one, and the device on which this rank computes."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self.group, self.device = group, device
        self.rank, self.count = dist.get_rank(group), dist.get_world_size(group)

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def _lost(self, error: RuntimeError) -> FuseQuantError:
        return _KnownToAll(f"rank {self.rank} lost another rank, which died or hangs: {_first_line(error)}")

    def reduce(self, tensor: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
        """In place."""
        try:
            dist.all_reduce(tensor, operation, self.group)
        except RuntimeError as error:
            raise self._lost(error) from error
        return tensor

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        """The source's tensor, on this one's device."""
        copy = tensor.to(self.device, copy=True, memory_format=torch.contiguous_format)
        try:
            dist.broadcast(copy, group=self.group, group_src=source)
        except RuntimeError as error:
            raise self._lost(error) from error
        return copy.to(tensor.device)

    def broadcast_bytes(self, data: bytes) -> bytes:
        """The first rank's, of any length."""
        if not (size := int(self.broadcast(torch.tensor(len(data), device="cpu")))):
            return b""
        buffer = torch.frombuffer(bytearray(data[:size].ljust(size)), dtype=torch.uint8)
        return self.broadcast(buffer).numpy().tobytes()

    def _meet(self, number: Tensor | int, failure: str | None) -> tuple[bool, str | None]:
        """Whether all ranks gave one number, and any rank's failure. Every meeting has this shape, so any two match."""
        own = torch.as_tensor(number, dtype=torch.int64, device=self.device)
        failed = torch.full_like(own, -1 if failure is None else self.rank)
        most, negated_least, culprit = self.reduce(torch.stack([own, -own, failed]), dist.ReduceOp.MAX).tolist()
        if culprit < 0:
            return most == -negated_least, None
        text = (failure or "").encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
        told = self.broadcast(torch.tensor(list(text), dtype=torch.uint8, device="cpu"), culprit)
        return False, f"rank {culprit} failed: {bytes(told.tolist()).decode(errors='replace').rstrip()}"

    def meet(self, number: Tensor | int = 0, otherwise: str = "the ranks are out of step") -> None:
        """Wait for the others. All raise if their numbers differ, or if one has failed in `together`."""
        agreed, failure = self._meet(number, None)
        if not agreed:
            raise _KnownToAll(failure or otherwise)

    def check_same_tokens(self, ids: Tensor, shape_checksum: int) -> None:
        """Ranks with different tokens would add up unrelated rows, in silence."""
        ids = ids.flatten().long()
        checksum = ((ids + 1) * torch.arange(1, len(ids) + 1, device=ids.device).square()).sum() + shape_checksum
        self.meet(checksum, "the ranks were given different tokens; under expert parallelism, all make the same calls")

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """An error on one rank is raised on the others too, at their next `meet` or at the end of this block."""
        try:
            yield
        except _KnownToAll:
            raise
        except Exception as error:
            with contextlib.suppress(_KnownToAll):
                self._meet(0, _first_line(error))
            raise
        self.meet()
