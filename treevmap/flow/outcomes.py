"""The trees that go through control flow: their Python numbers, and joining what the paths give."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from treevmap.compat.dispatch import without_function_modes
from treevmap.compat.transforms import is_wrapped
from treevmap.core.errors import mismatch
from treevmap.core.output import describe_tensor
from treevmap.core.spec import TreeSpec
from treevmap.flow.narrowing import Narrowing
from treevmap.flow.subset import Subset, union
from treevmap.tree.equality import same_values
from treevmap.tree.flatten import flatten

_NUMBERS = frozenset({bool, int, float, complex})
# These take the dtype of a tensor that they are joined to.
_were_numbers = WeakTensorKeyDictionary()


def with_tensors_for_numbers(tree: Any, beside: Sequence[Tensor] = ()) -> Any:
    """They take the precision and the device of the tensors in the tree and `beside` it."""
    if type(tree) is Tensor or (type(tree) is tuple and {*map(type, tree)} == {Tensor}):
        return tree
    leaves, spec = flatten(tree, is_leaf=lambda value: type(value) in _NUMBERS, opens_records=True)
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if len(tensors) == len(leaves):
        return tree
    tensors += beside
    tensors = [tensor for tensor in tensors if not tensor.is_cpu] or tensors
    reals = [t.dtype.to_real() for t in tensors if t.is_floating_point() or t.is_complex()]
    real = functools.reduce(torch.promote_types, reals, torch.get_default_dtype())
    dtypes = {float: real, complex: real.to_complex()}
    device = tensors[0].device if tensors else None
    for index, leaf in enumerate(leaves):
        if type(leaf) in _NUMBERS:
            leaves[index] = torch.tensor(leaf, dtype=dtypes.get(type(leaf)), device=device)
            _were_numbers[leaves[index]] = True
    return spec.unflatten(leaves)


def with_numbers_beside(tree: Any, predicate: object) -> Any:
    """For a state of numbers alone, only the predicate tells the device."""
    with without_function_modes():
        if not isinstance(predicate, Tensor) or predicate.is_cpu:
            return tree
        leaves, spec = flatten(tree)
        if not all(leaf.is_cpu and was_number(leaf) for leaf in leaves):
            return tree
    return spec.unflatten([copy_of_number(leaf.to(predicate.device)) for leaf in leaves])


def was_number(tensor: Tensor) -> bool:
    return tensor in _were_numbers and not is_wrapped(tensor)


def copy_of_number(tensor: Tensor) -> Tensor:
    _were_numbers[copy := tensor.clone()] = True
    return copy


class Outcome(NamedTuple):
    """What the examples of `subset` ended with. A leaf in `with_rows` has theirs along dim 0."""

    subset: Subset
    spec: TreeSpec
    leaves: list[Tensor]
    with_rows: list[bool]

    def part(self, positions: Tensor) -> "Outcome":
        with without_function_modes():
            taken = {
                id(leaf): leaf.index_select(0, positions.to(leaf.device))
                for leaf, has_rows in zip(self.leaves, self.with_rows, strict=True)
                if has_rows
            }
        leaves = [taken.get(id(leaf), leaf) for leaf in self.leaves]
        return Outcome(self.subset.part(positions), self.spec, leaves, self.with_rows)

    def rows(self, index: int, outer: Narrowing | None) -> Tensor:
        leaf = self.leaves[index]
        if self.with_rows[index]:
            return leaf
        return self.subset.take(leaf if outer is None else outer.narrowed(leaf))


def joined(
    paths: Sequence[Outcome], outer: Narrowing | None, root: str, in_first: Tensor | None = None
) -> Any:
    """The tree in which each example has the values of its own path.

    For two paths, `in_first` may say whether an example took the first.
    """
    spec, everyone, leaves = paths[0].spec, union([path.subset for path in paths]), []
    places = [
        range(len(path.leaves)) if path.spec == spec else spec.positions_in(path.spec, root)
        for path in paths
    ]
    with without_function_modes():
        for index, first in enumerate(paths[0].leaves):
            sources = [(path, place[index]) for path, place in zip(paths, places, strict=True)]
            whole = [path.leaves[i] for path, i in sources if not path.with_rows[i]]
            if len(whole) == len(sources) and all(leaf is first for leaf in whole):
                leaves.append(first)
                continue
            if len(whole) == 2 and in_first is not None and _can_select(in_first, *whole):
                whole = whole if outer is None else [*map(outer.narrowed, whole)]
                leaves.append(whole[0].where(in_first, whole[1]))  # the branches only picked one
                continue
            parts = [path.rows(i, outer) for path, i in sources]
            if len({(part.shape[1:], part.dtype, part.device) for part in parts}) > 1:
                are_numbers = [path.leaves[i] in _were_numbers for path, i in sources]
                parts = _made_alike(parts, are_numbers, spec.path_of(index, root))
            leaves.append(everyone.put(torch.cat(parts)))
    return spec.unflatten(leaves)


def _can_select(mask: Tensor, a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype is b.dtype and a.device == b.device == mask.device


def _fits(number: Tensor, dtype: torch.dtype) -> bool:
    if dtype.is_floating_point or dtype.is_complex or not torch.can_cast(number.dtype, dtype):
        return torch.can_cast(number.dtype, dtype)
    return same_values(number.to(dtype).to(number.dtype), number)


def _made_alike(parts: list[Tensor], are_numbers: list[bool], path: str) -> list[Tensor]:
    pairs = [*zip(parts, are_numbers, strict=True)]
    widest = functools.reduce(torch.promote_types, [part.dtype for part in parts])
    model = next((part for part, is_number in pairs if not is_number), parts[0].to(widest))
    parts = [
        part.to(model) if is_number and _fits(part, model.dtype) else part
        for part, is_number in pairs
    ]
    kinds = [describe_tensor(part.shape[1:], part.dtype, part.device) for part in parts]
    if other := next((kind for kind in kinds if kind != kinds[0]), None):
        raise mismatch(kinds[0], other, path)
    return parts
