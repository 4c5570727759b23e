"""The collectives that the ranks of one call take part in."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from treevmap.compat.transforms import outside_transforms
from treevmap.core.errors import Problem

_HOST = torch.device("cpu")


def process_group(group: Any) -> Any:
    if dist.is_available():
        if isinstance(group, dist.ProcessGroup):
            return group
        if getattr(group, "ndim", None) == 1 and hasattr(group, "get_group"):
            return group.get_group()
    raise Problem(
        "group must be a torch.distributed process group that this rank is in, or a "
        f"one-dimensional DeviceMesh, not {group!r}."
    )


class Round:
    """What this rank sends at the end of `Ranks.round`, and what all ranks sent, by rank."""

    sent: object = None
    received: list[Any]

    def send(self, value: object) -> None:
        self.sent = value


class Ranks:
    """The collectives of one call. `device` is the accelerator that holds its data, if any does."""

    def __init__(self, group: Any, device: torch.device | None) -> None:
        self.group, self.device = group, device or group.bound_device_id
        self.rank, self.count = dist.get_rank(group), dist.get_world_size(group)
        # The device types that the backend can send from. It reads like "cpu:gloo,cuda:nccl".
        self.carriers = [pair.split(":")[0] for pair in dist.get_backend_config(group).split(",")]

    def carrier(self, device: torch.device) -> torch.device:
        """The device that a tensor on `device` must move to, so that the backend can send it."""
        if device.type in self.carriers:
            return device
        return _HOST if "cpu" in self.carriers else self.device or torch.device(self.carriers[0])

    @contextlib.contextmanager
    def round(self) -> Iterator[Round]:
        """Run the block, then all-gather what it sent. If it raises on any rank, raise on all."""
        failure: BaseException | None = None
        try:
            yield (reported := Round())
            report = (None, reported.sent)
        except BaseException as error:  # an interrupted rank must not leave the others waiting
            failure = error
            kind = error.kind if isinstance(error, Problem) else type(error)
            known = next(base for base in kind.__mro__ if base.__module__ == "builtins")
            text = "\n".join([f"{kind.__name__}: {error}", *getattr(error, "__notes__", ())])
            report = ((known, text), None)  # type: ignore[assignment]
        reports: list[Any] = [None] * self.count
        # Select this rank's device: objects are sent through the current one, which is the same
        # on all ranks unless the user has set it.
        with outside_transforms(), torch.accelerator.device_index(self.carrier(_HOST).index), _HOST:
            dist.all_gather_object(reports, report, self.group)
        if isinstance(failure, Problem):
            failure.text += f" (on rank {self.rank})"
        elif failure is not None:
            failure.add_note(f"treevmap: raised on rank {self.rank}.")
        if failure is not None:
            raise failure
        for rank, (failed, _) in enumerate(reports):
            if failed is not None:
                raise Problem(f"rank {rank} raised {failed[1]}", _relayed(failed[0]))
        reported.received = [sent for _, sent in reports]

    def _sendable(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.carrier(tensor.device)).contiguous()

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        """Every rank's `tensor`. They travel as bytes, since backends lack some dtypes."""
        sent = self._sendable(tensor.resolve_conj()).reshape(-1).view(torch.uint8)
        received = [torch.empty_like(sent) for _ in range(self.count)]
        if tensor.numel():
            dist.all_gather(received, sent, self.group)
        return [part.view(tensor.dtype).view(tensor.shape).to(tensor.device) for part in received]

    def first_row(self, tensor: Tensor, dim: int) -> Tensor:
        """The first row of rank 0's `tensor`, with `dim` kept."""
        row = tensor.new_zeros(*tensor.shape[:dim], 1, *tensor.shape[dim + 1 :])
        sent = self._sendable(row.copy_(tensor.narrow(dim, 0, 1)) if self.rank == 0 else row)
        if sent.numel():
            dist.broadcast(sent.view(-1).view(torch.uint8), group=self.group, group_src=0)
        return sent.to(tensor.device)

    def all_sum(self, tensor: Tensor) -> Tensor:
        sent = self._sendable(tensor)
        dist.all_reduce(sent, dist.ReduceOp.SUM, self.group)
        return sent.to(tensor.device)


def _relayed(kind: type[BaseException]) -> type[Exception]:
    """The same built-in class as on the failed rank, so that one handler suits all ranks."""
    try:
        return kind if issubclass(kind, Exception) and kind("probe") else RuntimeError
    except TypeError:
        return RuntimeError
