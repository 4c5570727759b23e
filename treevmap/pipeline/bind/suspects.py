"""Warns of non-tensor inputs that seem to belong to the batch, but are not mapped."""

from collections.abc import Iterator

import torch

from treevmap.containers.registry import ATOMS
from treevmap.containers.search import reachable
from treevmap.containers.spec import Nest, Node, Passed
from treevmap.core.errors import LoopDifferenceWarning, title_of
from treevmap.core.lines import warn_user
from treevmap.core.spec import Leaf, TreeSpec
from treevmap.pipeline.bind.arguments import Arguments

_REGISTER = "Teach treevmap the class with treevmap.register, or keep the shape in a property."


def warn_of_inputs(
    arguments: Arguments, name: str, dims: list[int], size: int, passed: list[object]
) -> None:
    """Warn of lists and shapes that describe the whole batch, but reach each example unchanged.

    `passed` holds the arguments' non-tensor values. A look at them spares most calls the search.
    """
    if len(passed) < size and not any(map(_may_hold_shape, passed)):
        return
    title = title_of(arguments.func, name)
    for path, spec in arguments.walk():
        if _is_column(spec, size):
            text = (
                "holds as many values as the batch has examples, but not in a tensor, so every "
                "example sees all of them. To map them, make them a tensor, or a NonTensorStack in "
                'a TensorDict with mode="auto".'
            )
            text += " To share them, give them None in in_dims." if name == "vmap" else ""
            warn_user(LoopDifferenceWarning(f"{title}: {path} {text}"))
        used = {dims[index] for index in _leaves_of_object(spec)}
        for place, shape in _shapes_in(spec, path) if used else ():
            if any(shape[dim : dim + 1] == (size,) for dim in used):
                text = f"holds {shape}, the shape of the whole batch, which is stale in an example."
                warn_user(LoopDifferenceWarning(f"{title}: {place} {text} {_REGISTER}"))


def _may_hold_shape(value: object) -> bool:
    return type(value) is torch.Size or (type(value) not in ATOMS and any(_shapes(value)))


def _shapes(value: object) -> Iterator[torch.Size]:
    return (item for item in reachable(value) if type(item) is torch.Size and item)


def _is_column(spec: TreeSpec, size: int) -> bool:
    """A list of values or a tuple of strings, as a DataLoader collates them."""
    cls = spec.shape.type if type(spec) is Nest else spec.cls if type(spec) is Node else None
    if cls not in (list, tuple) or len(items := [item for _, item in spec.children()]) != size:
        return False
    kinds = {type(item.value) if type(item) is Passed else None for item in items}
    return bool(items) and (kinds == {str} if cls is tuple else None not in kinds)


def _leaves_of_object(spec: TreeSpec) -> list[int]:
    """The leaf indices in `spec` if it is an object of an unregistered class, or else `[]`."""
    if not isinstance(spec, Node) or not spec.container.inferred:
        return []
    return [part.index for _, part in spec.walk() if type(part) is Leaf]


def _shapes_in(spec: TreeSpec, path: str) -> Iterator[tuple[str, torch.Size]]:
    """Each `torch.Size`, with its path, in an object's fields and their built-in containers."""
    for key, child in spec.children():
        if type(child) is Passed:
            yield from ((path + spec.accessor(key), shape) for shape in _shapes(child.value))
        elif type(child) is Nest or (type(child) is Node and child.cls in (dict, list, tuple)):
            yield from _shapes_in(child, path + spec.accessor(key))
