"""Tells which examples can run together: those of one structure, shapes, dtypes and values."""

from collections.abc import Hashable
from numbers import Number
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from treevmap.compat.tensors import is_dense
from treevmap.containers.protocol import Container
from treevmap.containers.registry import ATOMS, container_for
from treevmap.tree.flatten import DEPTH_LIMIT
from treevmap.tree.parents import WEAK
from treevmap.tree.search import is_array


class Signatures:
    """Gives each example a hashable key. Examples with equal keys may still fail to merge.

    It must not outlive the examples, as it knows objects by their ids.
    """

    def __init__(self) -> None:
        self.bytes = 0  # of the tensors and arrays so far
        self.counted: dict[int, Tensor] = {}
        self.containers: dict[type, Container | None] = {}
        self.known: dict[int, tuple[object, Hashable]] = {}  # for objects that many examples hold
        self.codes: dict[Hashable, int] = {}

    def tensors(self) -> list[Tensor]:
        return [*self.counted.values()]

    def of(self, value: Any, depth: int = 0) -> Hashable:
        cls: Any = type(value)
        if cls is Tensor:
            return self._of_tensor(value)
        if cls in ATOMS:
            return value.hex() if cls is float else (cls, value)
        if depth > DEPTH_LIMIT // 2:
            return id(value)
        if cls is tuple or cls is list:
            return cls, *[self.of(item, depth + 1) for item in value]
        if cls is dict:
            return (
                cls,
                *value,
                *map(type, value),
                *[self.of(item, depth + 1) for item in value.values()],
            )
        if (known := self.known.get(id(value))) is None:
            self.known[id(value)] = value, id(value)  # for a cycle
            code = self.codes.setdefault(self._of_object(value, depth + 1), len(self.codes))
            known = self.known[id(value)] = value, code
        return known[1]

    def _of_tensor(self, tensor: Tensor) -> Hashable:
        if not is_dense(tensor):
            return id(tensor)
        if id(tensor) not in self.counted:
            self.counted[id(tensor)] = tensor
            self.bytes += tensor.nbytes
        return tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad

    def _of_object(self, value: Any, depth: int) -> Hashable:
        cls: Any = type(value)
        if cls not in self.containers:
            self.containers[cls] = container_for(cls)
        container = self.containers[cls]
        if cls in WEAK:  # it may lead back to its own example
            return id(cls)
        if container is not None and not (container.inferred and isinstance(value, nn.Module)):
            return cls, self.of(container.flatten(value), depth)
        if isinstance(value, Tensor):
            return id(value) if is_lazy(value) else (cls, self._of_tensor(value))
        if isinstance(value, Number):  # 0.0 equals -0.0
            return cls, repr(value)
        self.bytes += getattr(value, "nbytes", 0) if is_array(value) else 0
        try:
            return cls, hash(value)
        except TypeError:
            return id(value)
