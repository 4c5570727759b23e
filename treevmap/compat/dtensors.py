"""What can be told of DTensors without importing them."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch._C._autograd import _get_sequence_nr as next_node_number

__all__ = ["next_node_number"]


def is_dtensor(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor and hasattr(tensor, "placements")


def is_sharded_along(tensor: Tensor, dim: int) -> bool:
    """If so, a slice along `dim` is a gathered copy, and a write to it is lost."""
    return any(placement.is_shard(dim) for placement in getattr(tensor, "placements", ()))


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
