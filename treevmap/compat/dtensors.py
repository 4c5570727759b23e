"""Helpers for DTensors and FSDP that avoid importing them up front."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

# Before, FSDP does not hook a batched output, and so never reduces the gradients.
FSDP_TRAINS_UNDER_VMAP = torch.__version__ >= "2.13"


def is_dtensor(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor and hasattr(tensor, "placements")


def local_part(tensor: Any) -> Tensor:
    """This rank's part of a DTensor. Any other tensor is returned as it is."""
    part: Tensor = tensor.to_local() if is_dtensor(tensor) else tensor
    return part


def is_sharded_along(tensor: Tensor, dim: int) -> bool:
    """Whether `dim` is sharded. A slice along it is then a gathered copy, so writes are lost."""
    # Not `is_shard`, which is False for the strided shards that a view or FSDP makes.
    return any(getattr(place, "dim", None) == dim for place in getattr(tensor, "placements", ()))


def arrived(tensor: Tensor) -> Tensor:
    """Wait for an asynchronous collective's plain result. Any other tensor is returned as it is."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def start_of_fsdp() -> tuple[object, str]:
    """The class and the name of the first method that FSDP calls in a module's forward pass."""
    import torch.distributed.fsdp

    method = torch.distributed.fsdp._fully_shard._fsdp_state.FSDPState._root_pre_forward
    return torch.distributed.fsdp._fully_shard._fsdp_state.FSDPState, method.__name__


def cancel_fsdp_forward(state: Any) -> None:
    """Reset FSDP's training state, the only thing it changes before `start_of_fsdp`'s method."""
    from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState

    state._training_state = TrainingState.IDLE


def is_fsdp_root(state: Any) -> bool:
    return getattr(state, "_is_root", None) is not False  # it is None until the first pass


def mixes_dtensors(error: BaseException) -> bool:
    return "mixed torch.Tensor and DTensor" in str(error)


def is_to_local(node: Any) -> bool:
    return bool(node.name() == "_ToTorchTensorBackward")


def edges_since(tensors: Iterable[Tensor], number: int) -> Iterator[tuple[Any, Any]]:
    """Each `(node, next node)` edge behind `tensors`, for nodes numbered `number` or later.

    Autograd numbers its nodes per thread, so `number` must come from this thread.
    """
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and node._sequence_nr() >= number:
            seen.add(node)
            for following, _ in node.next_functions:
                pending.append(following)
                yield node, following
