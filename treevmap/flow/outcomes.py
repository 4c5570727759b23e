"""Joins what the examples got on their different paths through control flow."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treevmap.compat.dispatch import without_function_modes
from treevmap.compat.transforms import level_of
from treevmap.core.errors import mismatch
from treevmap.core.output import describe_tensor
from treevmap.core.spec import TreeSpec
from treevmap.flow.narrowing import Narrowing
from treevmap.flow.numbers import as_number
from treevmap.flow.promotion import LeafType, converted, promoted
from treevmap.flow.subset import Subset, union


class Outcome(NamedTuple):
    """The result of one path, taken by the examples of `subset`.

    A leaf that is flagged in `with_rows` has a row for each of these examples, along dim 0.
    """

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
    paths: Sequence[Outcome],
    outer: Narrowing | None,
    root: str,
    in_first: Tensor | None = None,
    on_copy: Callable[[Tensor, Tensor], None] | None = None,
) -> Any:
    """Merge the paths' results into one tree, in which each example has the values of its path.

    For two paths, the optional mask `in_first` says which examples took the first. If a path
    returns an existing tensor and the merge copies it, `on_copy(original, copy)` is called.
    """
    spec, everyone, leaves = paths[0].spec, union([path.subset for path in paths]), []
    places = [
        range(len(path.leaves)) if path.spec == spec else spec.positions_in(path.spec, root)
        for path in paths
    ]
    # If all paths return one tensor at two leaves, the merged tree does too.
    made: dict[tuple[int, ...], Tensor] = {}
    with without_function_modes():
        for index, first in enumerate(paths[0].leaves):
            sources = [(path, place[index]) for path, place in zip(paths, places, strict=True)]
            whole = [path.leaves[i] for path, i in sources if not path.with_rows[i]]
            if len(whole) == len(sources) and all(leaf is first for leaf in whole):
                leaves.append(first)
                continue
            if (key := tuple(id(path.leaves[i]) for path, i in sources)) in made:
                leaves.append(made[key])
                continue
            are_numbers = [path.are_numbers[i] for path, i in sources]
            if len(whole) == 2 and in_first is not None and _can_select(in_first, *whole):
                a, b = whole if outer is None else map(outer.narrowed, whole)
                leaf = a.where(in_first, b)  # both branches returned existing tensors
            else:
                parts = [path.rows(i, outer) for path, i in sources]
                if len({(part.shape[1:], part.dtype, part.device) for part in parts}) > 1:
                    parts = _made_alike(parts, sources, spec.path_of(index, root))
                leaf = everyone.put(torch.cat(parts))
            if on_copy is not None:
                for original in whole:
                    on_copy(original, leaf)
            leaves.append(made.setdefault(key, as_number(leaf) if all(are_numbers) else leaf))
    return spec.unflatten(leaves)


def _can_select(mask: Tensor, a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype is b.dtype and a.device == b.device == mask.device


def _made_alike(parts: list[Tensor], sources: list[tuple[Outcome, int]], path: str) -> list[Tensor]:
    types = [LeafType(one.leaves[i].dtype, one.are_numbers[i]) for one, i in sources]
    wanted = promoted(types)
    device = parts[types.index(wanted) if wanted in types else 0].device
    for place, ((one, i), part) in enumerate(zip(sources, parts, strict=True)):
        if types[place].is_number:
            # Prefer the unwrapped leaf to its rows, as it may still have its `exact` value.
            number = one.leaves[i] if level_of(one.leaves[i]) < 0 else part
            parts[place] = converted(number, types[place], wanted).to(device).expand_as(part)
    kinds = [describe_tensor(part.shape[1:], part.dtype, part.device) for part in parts]
    if other := next((kind for kind in kinds if kind != kinds[0]), None):
        raise mismatch(kinds[0], other, path)
    return parts
