"""Copies the operands' containers for each branch, so that assignments reach only its examples."""

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from treevmap.compat.tensors import storage_key, version, write_counter
from treevmap.compat.transforms import physical
from treevmap.containers.flatten import flatten
from treevmap.containers.protocol import Container, by_key
from treevmap.containers.registry import ATOMS, container_for
from treevmap.containers.spec import accessor
from treevmap.core.errors import Problem
from treevmap.core.frame import current_frame
from treevmap.core.level import after_the_run
from treevmap.flow.numbers import NumberTensor


class Place(NamedTuple):
    """The child at `key` of one of the caller's containers."""

    owner: object
    container: Container
    key: object

    def value(self, path: str) -> object:
        if self.key not in (children := _children(self.container, self.owner)):
            raise Problem(
                "is added by one branch only, so some examples would lack it. Add it before, or "
                'in both branches, or use mode="auto".',
                RuntimeError,
                path,
            )
        return children[self.key]

    def assign(self, value: object) -> None:
        assert self.container.update is not None
        self.container.update(self.owner, {self.key: value})


class _Copy(NamedTuple):
    path: str
    theirs: object  # the caller's container
    ours: object  # the branch's
    container: Container
    children: dict[object, object]  # of `ours`, before the branch ran


class OperandCopies:
    """`values` are the operands in new containers, around the same tensors."""

    def __init__(self, operands: tuple[Any, ...]) -> None:
        self.values: Any = operands
        self.pairs: list[_Copy] = []
        if any(type(operand) is not Tensor for operand in operands):
            leaves, spec = flatten(operands, opens_records=True)
            self.values = spec.unflatten(leaves)
            self._pair("operands", operands, self.values)

    def _pair(self, path: str, theirs: object, ours: object) -> None:
        container = None if theirs is ours else container_for(type(ours))
        if container is None or isinstance(ours, Tensor) or type(theirs) is not type(ours):
            return
        given, copied = _children(container, theirs), _children(container, ours)
        self.pairs.append(_Copy(path, theirs, ours, container, copied))
        for key in given.keys() & copied.keys():
            self._pair(path + accessor(type(ours), key), given[key], copied[key])

    def assignments(self) -> Iterator[tuple[str, Place, object]]:
        """The path, the place and the new value of each child that was replaced or added."""
        for path, theirs, ours, container, before in self.pairs:
            now = _children(container, ours)
            changed = [key for key in now if key not in before or _differ(before[key], now[key])]
            if before.keys() - now.keys() or (changed and container.update is None):
                raise Problem(
                    "is changed by a branch in a way that cannot be limited to some examples, such "
                    'as removing an entry. Return a new container, or use mode="auto".',
                    RuntimeError,
                    path,
                )
            for key in changed:
                yield path + accessor(type(ours), key), Place(theirs, container, key), now[key]


def _differ(old: object, new: object) -> bool:
    return old is not new and not (type(old) is type(new) in ATOMS and old == new)


def _children(container: Container, value: object) -> dict[object, object]:
    return dict(by_key(container.flatten(value)[0]))


def refuse_lost_writes(original: Tensor, copy: Tensor) -> None:
    """Raise after the run if `copy` was written to. It copies `original`, which a branch returned.

    A Python loop would alias the two, so the write would change `original` too. This is an error
    only if `original` outlives the run, as an input or an output does. A temporary may be read
    again as well, but detecting that would slow down every op.
    """
    frame, key = current_frame(), storage_key(original)
    if key is None or type(original) is NumberTensor:
        return
    # In a loop, a tensor that is not an input of the run lives only as long as its step.
    if frame.is_in_loop and key not in map(storage_key, frame.inputs):
        return
    rows = physical(original)
    memory, counter = weakref.ref(rows.untyped_storage()), write_counter(physical(copy))
    count = version(counter)

    def check() -> None:
        if memory() is not None and version(counter) != count:
            raise RuntimeError(
                "cond: a branch returns a tensor that it was given, and the result is then written "
                "to in place. A loop would change that tensor too, but a batch gets a copy. Clone "
                'the tensor in the branch, or use mode="auto".'
            )

    after_the_run(check)
