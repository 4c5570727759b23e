"""What can be told of DTensors without importing them."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch._C._autograd import _get_sequence_nr as next_node_number

__all__ = ["next_node_number"]


def is_dtensor(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor and hasattr(tensor, "placements")


def local_part(tensor: Any) -> Tensor:
    """What this rank holds of a DTensor. Any other tensor as it is."""
    part: Tensor = tensor.to_local() if is_dtensor(tensor) else tensor
    return part


def is_sharded_along(tensor: Tensor, dim: int) -> bool:
    """If so, a slice along `dim` is a gathered copy, and a write to it is lost."""
    # `is_shard` denies the strided shards that a view or FSDP makes, but they have a dim too.
    return any(getattr(place, "dim", None) == dim for place in getattr(tensor, "placements", ()))


def arrived(tensor: Tensor) -> Tensor:
    """The plain tensor that an asynchronous collective fills, once it has. Any other as it is."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def start_of_fsdp() -> tuple[object, str]:
    """The first method that FSDP calls as one of its modules starts, by its owner and its name."""
    import torch.distributed.fsdp

    method = torch.distributed.fsdp._fully_shard._fsdp_state.FSDPState._root_pre_forward
    return torch.distributed.fsdp._fully_shard._fsdp_state.FSDPState, method.__name__


def cancel_fsdp_forward(state: Any) -> None:
    """Takes back the one thing that FSDP has done before `start_of_fsdp`."""
    from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState

    state._training_state = TrainingState.IDLE


def is_fsdp_root(state: Any) -> bool:
    return getattr(state, "_is_root", None) is not False  # it is None until the first pass


def mixes_dtensors(error: BaseException) -> bool:
    return "mixed torch.Tensor and DTensor" in str(error)


def is_to_local(node: Any) -> bool:
    return bool(node.name() == "_ToTorchTensorBackward")


def edges_since(tensors: Iterable[Tensor], number: int) -> Iterator[tuple[Any, Any]]:
    """The nodes behind `tensors` from this thread's `number` on, each with one that it leads to."""
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and node._sequence_nr() >= number:
            seen.add(node)
            for following, _ in node.next_functions:
                pending.append(following)
                yield node, following
