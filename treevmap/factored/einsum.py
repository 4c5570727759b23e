"""Multiplies labelled tensors in the cheapest order, which may be to build the dense gradient."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treevmap.factored.layout import Label, size_of

_WRITE = 30  # writing a number takes about as long as this many multiplications


class Operand(NamedTuple):
    tensor: Tensor
    labels: tuple[Label, ...]  # one for each dim

    def along(self, labels: Sequence[Label]) -> Tensor:
        """A view with a dim for each of `labels`. A label that this operand lacks gets size 1."""
        if labels == self.labels:
            return self.tensor
        order = [self.labels.index(label) for label in labels if label in self.labels]
        return self.tensor.permute(order).view([x[2] if x in self.labels else 1 for x in labels])


def operand(tensor: Tensor, labels: Sequence[Label]) -> Operand:
    """Reshape `tensor` to one dim for each label, dropping the labels of size 1."""
    labels = tuple(label for label in labels if label[2] > 1)
    shape = tuple(label[2] for label in labels)
    return Operand(tensor if tensor.shape == shape else tensor.reshape(shape), labels)


def einsum(operands: Sequence[Operand], kept: Sequence[Label]) -> Tensor:
    """Their product, summed over all labels but `kept`. It may be a view of an operand."""
    kept = tuple(label for label in kept if label[2] > 1)

    def run(step: Any, labels: tuple[Label, ...]) -> Tensor:
        parts = [operands[step]] if type(step) is int else [Operand(run(*p), p[1]) for p in step]
        numbers = {x: i for i, x in enumerate({x: 0 for part in parts for x in part.labels})}
        if len(parts) == 1 and parts[0].labels == labels:
            return parts[0].tensor
        pairs = [(part.tensor, [numbers[x] for x in part.labels]) for part in parts]
        return torch.einsum(*itertools.chain(*pairs), [numbers[x] for x in labels])

    return run(_plan(tuple(part.labels for part in operands), kept), kept)


@functools.lru_cache(1024)
def _plan(operands: tuple[tuple[Label, ...], ...], kept: tuple[Label, ...]) -> Any:
    """The cheapest order of products, as a tree of steps.

    A step is either an operand's index, or two (step, labels of its result) pairs to multiply.
    """
    everyone = frozenset(range(len(operands)))
    rank = {x: i for i, x in enumerate(dict.fromkeys(itertools.chain(kept, *operands)))}

    def labels_of(group: frozenset[int]) -> tuple[Label, ...]:
        needed = {*kept}.union(*[operands[index] for index in everyone - group])
        return tuple(sorted(needed & {x for i in group for x in operands[i]}, key=rank.__getitem__))

    @functools.cache
    def cheapest(group: frozenset[int]) -> tuple[int, Any]:
        if len(group) == 1:
            return 0, min(group)
        options, others = [], sorted(group)[1:]
        for size in range(1, len(group)):
            for part in map(frozenset, itertools.combinations(others, size)):
                sides = [(cheapest(side), labels_of(side)) for side in (group - part, part)]
                # torch's result has the first operand's labels first, so this order avoids a
                # transpose.
                shared = {*sides[0][1]} & {*sides[1][1]}
                sides.sort(key=lambda side: [rank[x] for x in side[1] if x not in shared])
                cost = size_of({*sides[0][1], *sides[1][1]}) + _WRITE * size_of(labels_of(group))
                step = tuple((found[1], labels) for found, labels in sides)
                options.append((cost + sum(found[0] for found, _ in sides), step))
        return min(options, key=lambda option: option[0])

    return cheapest(everyone)[1]
