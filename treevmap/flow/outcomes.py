"""Joins what the examples got on their different paths through control flow."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treevmap.compat.dispatch import without_function_modes
from treevmap.core.errors import mismatch
from treevmap.core.output import describe_tensor
from treevmap.core.spec import TreeSpec
from treevmap.flow.narrowing import Narrowing
from treevmap.flow.numbers import as_number
from treevmap.flow.subset import Subset, union
from treevmap.tree.equality import same_values


class Outcome(NamedTuple):
    """What the examples of `subset` ended with. A leaf in `with_rows` has theirs along dim 0."""

    subset: Subset
    spec: TreeSpec
    leaves: list[Tensor]
    with_rows: list[bool]
    are_numbers: list[bool]

    def part(self, positions: Tensor) -> "Outcome":
        with without_function_modes():
            taken = {
                id(leaf): leaf.index_select(0, positions.to(leaf.device))
                for leaf, has_rows in zip(self.leaves, self.with_rows, strict=True)
                if has_rows
            }
        leaves = [taken.get(id(leaf), leaf) for leaf in self.leaves]
        return self._replace(subset=self.subset.part(positions), leaves=leaves)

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
            are_numbers = [path.are_numbers[i] for path, i in sources]
            if len(whole) == 2 and in_first is not None and _can_select(in_first, *whole):
                whole = whole if outer is None else [*map(outer.narrowed, whole)]
                leaf = whole[0].where(in_first, whole[1])  # the branches only picked one
            else:
                parts = [path.rows(i, outer) for path, i in sources]
                if len({(part.shape[1:], part.dtype, part.device) for part in parts}) > 1:
                    parts = _made_alike(parts, are_numbers, spec.path_of(index, root))
                leaf = everyone.put(torch.cat(parts))
            leaves.append(as_number(leaf) if all(are_numbers) else leaf)
    return spec.unflatten(leaves)


def _can_select(mask: Tensor, a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype is b.dtype and a.device == b.device == mask.device


def fits(number: Tensor, dtype: torch.dtype) -> bool:
    if dtype.is_floating_point or dtype.is_complex or not torch.can_cast(number.dtype, dtype):
        return torch.can_cast(number.dtype, dtype)
    return same_values(number.to(dtype).to(number.dtype), number)


def _made_alike(parts: list[Tensor], are_numbers: list[bool], path: str) -> list[Tensor]:
    pairs = [*zip(parts, are_numbers, strict=True)]
    widest = functools.reduce(torch.promote_types, [part.dtype for part in parts])
    model = next((part for part, is_number in pairs if not is_number), parts[0].to(widest))
    parts = [
        part.to(model) if is_number and fits(part, model.dtype) else part
        for part, is_number in pairs
    ]
    kinds = [describe_tensor(part.shape[1:], part.dtype, part.device) for part in parts]
    if other := next((kind for kind in kinds if kind != kinds[0]), None):
        raise mismatch(kinds[0], other, path)
    return parts
