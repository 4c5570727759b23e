"""Each branch gets containers of its own. What it assigns to them reaches only its examples."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from treevmap.containers.protocol import Container, by_key
from treevmap.containers.registry import ATOMS, container_for
from treevmap.tree.flatten import flatten
from treevmap.tree.spec import accessor


class Place(NamedTuple):
    """The child at `key` of one of the caller's containers."""

    owner: object
    container: Container
    key: object

    def value(self) -> object:
        return _children(self.container, self.owner)[self.key]

    def assign(self, value: object) -> None:
        assert self.container.update is not None
        self.container.update(self.owner, {self.key: value})


class OperandCopies:
    """`values` are the operands in new containers, around the same tensors."""

    def __init__(self, operands: tuple[Any, ...]) -> None:
        self.values: Any = operands
        self.pairs: list[tuple[str, object, object, Container, dict[object, object]]] = []
        if any(type(operand) is not Tensor for operand in operands):
            leaves, spec = flatten(operands, opens_records=True)
            self.values = spec.unflatten(leaves)
            self._pair("operands", operands, self.values)

    def _pair(self, path: str, theirs: object, ours: object) -> None:
        container = None if theirs is ours else container_for(type(ours))
        if container is None or isinstance(ours, Tensor) or type(theirs) is not type(ours):
            return
        given, copied = _children(container, theirs), _children(container, ours)
        if container.update is not None:
            self.pairs.append((path, theirs, ours, container, copied))
        for key in given.keys() & copied.keys():
            self._pair(path + accessor(type(ours), key), given[key], copied[key])

    def assignments(self) -> Iterator[tuple[str, Place, object]]:
        """The path, the place and the new value of each child that was replaced."""
        for path, theirs, ours, container, before in self.pairs:
            for key, value in _children(container, ours).items():
                old = before.get(key, value)
                if old is not value and not (type(old) is type(value) in ATOMS and old == value):
                    yield path + accessor(type(ours), key), Place(theirs, container, key), value


def _children(container: Container, value: object) -> dict[object, object]:
    return dict(by_key(container.flatten(value)[0]))
