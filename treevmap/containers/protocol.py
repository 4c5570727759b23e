"""The container protocol, and the registry of classes that follow it."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

Children = dict[Any, Any] | list[Any] | tuple[Any, ...]
C = TypeVar("C", bound=type)


@dataclass(frozen=True, eq=False, slots=True)
class Container:
    """How to handle one kind of container. `register` explains the fields."""

    flatten: Callable[[Any], tuple[Children, Any]]
    unflatten: Callable[[Any, Any], Any]
    batch_shape: Callable[[Any], Sequence[int]] | None = None
    remove_dim: Callable[[Any, int], Any] | None = None
    insert_dim: Callable[[Any, int, int], Any] | None = None
    share: Callable[[Any], Any] | None = None
    stack_dim: Callable[[Any], int | None] | None = None
    stack: Callable[[list[Any], int], Any] | None = None
    update: Callable[[Any, dict[Any, Any]], Any] | None = None
    # Nobody registered the class: it is opened only if it is mapped and holds data.
    inferred: bool = False
    # An uninitialized parameter, which the function materializes for all examples at once.
    is_lazy: bool = False
    # As a member of a stack, it reaches a loop as a copy, so assignments to it are not written
    # back. `update` is then used only where it is nested inside a member.
    is_copied: bool = False


BY_CLASS: dict[type, Container] = {}
_abstract: dict[type, Container] = {}


def register(
    cls: C,
    flatten: Callable[[Any], tuple[Children, Any]],
    unflatten: Callable[[Any, Any], Any],
    *,
    batch_shape: Callable[[Any], Sequence[int]] | None = None,
    remove_dim: Callable[[Any, int], Any] | None = None,
    insert_dim: Callable[[Any, int, int], Any] | None = None,
    share: Callable[[Any], Any] | None = None,
    stack_dim: Callable[[Any], int | None] | None = None,
    stack: Callable[[list[Any], int], Any] | None = None,
    update: Callable[[Any, dict[Any, Any]], Any] | None = None,
) -> C:
    """Teach treevmap to take `cls` and its subclasses apart. Returns `cls`.

    >>> import torch, treevmap
    >>> class Volts:
    ...     def __init__(self, values):
    ...         self.values = values
    >>> _ = treevmap.register(
    ...     Volts, lambda v: ({"values": v.values}, None), lambda c, _: Volts(c["values"])
    ... )
    >>> treevmap.vmap(lambda v: v.values.sum())(Volts(torch.ones(2, 3)))
    tensor([3., 3.])

    Args:
        cls: The class. An abstract base class also covers its virtual subclasses.
        flatten: `obj -> (children, meta)`. `children` is a dict, list or tuple of trees.
            `meta` is whatever else `unflatten` needs, and is never mapped.
        unflatten: `(children, meta) -> obj`. It gets a dict if `flatten` gave one, else a list.
        batch_shape: `meta -> shape`, for a container with batch dims of its own.
        remove_dim: `(meta, dim) -> meta` without that batch dim.
        insert_dim: `(meta, dim, size) -> meta` with a new batch dim.
        share: `obj -> obj`: what the function receives when `obj` is not mapped.
        stack_dim: `meta -> dim`, if the children are a list of members along that batch dim.
        stack: `(examples, dim) -> obj`: holds results one by one, not as stacked tensors.
        update: `(member, changed_children)`: applies to a member of a stack the
            assignments that the function made to its example.
    """
    hooks = (batch_shape, remove_dim, insert_dim, share, stack_dim, stack, update)
    if not isinstance(cls, type):
        raise TypeError(f"register: expected a class, not {cls!r}.")
    if cls.__module__ == "builtins" or cls is Tensor:
        raise ValueError(f"register: {cls.__name__} is built in. Register a subclass of it.")
    if not all(map(callable, (flatten, unflatten, *(h for h in hooks if h is not None)))):
        raise TypeError(f"register({cls.__name__}): flatten, unflatten and hooks must be callable.")
    if len({batch_shape is None, remove_dim is None, insert_dim is None}) > 1:
        raise ValueError(
            f"register({cls.__name__}): give batch_shape, remove_dim and insert_dim together."
        )
    if stack_dim is not None and (batch_shape is None or stack is None):
        raise ValueError(f"register({cls.__name__}): stack_dim needs batch_shape and stack too.")
    add(cls, Container(flatten, unflatten, *hooks))
    return cls


def add(cls: type, container: Container) -> None:
    global _abstract
    BY_CLASS[cls] = container
    if isinstance(cls, abc.ABCMeta):
        # A new dict, as another thread may be iterating over the old one.
        _abstract = {**_abstract, cls: container}


def registered(cls: type) -> Container | None:
    """The container of the nearest registered base class."""
    for base in cls.__mro__:
        if base in BY_CLASS:
            return BY_CLASS[base]
    for base, container in _abstract.items():
        if issubclass(cls, base):
            return container
    return None


def by_key(children: Children) -> dict[Any, Any]:
    """A dict as it is, and a list or tuple by position."""
    return children if isinstance(children, dict) else dict(enumerate(children))


def in_order(children: Children) -> list[Any]:
    return list(children.values() if isinstance(children, dict) else children)


def as_is(value: Any) -> Any:
    return value


def without(shape: tuple[Any, ...], dim: int) -> tuple[Any, ...]:
    return shape[:dim] + shape[dim + 1 :]


def with_item(shape: Sequence[Any], dim: int, item: Any) -> tuple[Any, ...]:
    return (*shape[:dim], item, *shape[dim:])
