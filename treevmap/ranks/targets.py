"""`out=` for a sharded batch. The usual way copies into slices, which DTensor would gather."""

from typing import cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from treevmap.core.errors import Problem
from treevmap.ranks.collectives import Ranks
from treevmap.tree.flatten import flatten
from treevmap.watch.overlap import overlapping


def filled(ranks: Ranks, out: object, result: object) -> object:
    """`out`, after `result` was copied into it."""
    with ranks.round():  # out= may be wrong on one rank only
        (targets, spec), (values, found) = flatten(out, "out"), flatten(result)
        try:
            positions = spec.positions_in(found, "out")
        except Problem as problem:
            raise Problem("must have the structure of the result.", path=problem.path) from None
        values = [values[positions[index]] for index in range(len(targets))]
        for index, (target, value) in enumerate(zip(targets, values, strict=True)):
            if (text := _misfit(target, value)) is not None:
                raise Problem(text, path=spec.path_of(index, "out"))
        plain = [t.to_local() if type(t) is DTensor else t for t in targets]
        for a, b in overlapping(plain):
            text = f"overlaps {spec.path_of(a, 'out')}. Give each its own memory."
            raise Problem(text, path=spec.path_of(b, "out"))
    # Cloned first, as a result may view an input that another is about to overwrite.
    for target, value in zip(targets, [value.clone() for value in values], strict=True):
        is_gathered = type(value) is DTensor and type(target) is not DTensor
        target.copy_(cast(DTensor, value).full_tensor() if is_gathered else value)
    return out


def _misfit(target: Tensor, value: Tensor) -> str | None:
    if torch.is_grad_enabled() and (target.requires_grad or value.requires_grad):
        return "would lose gradients. Call under torch.no_grad(), or leave out out=."
    if (target.shape, target.dtype) != (value.shape, value.dtype):
        return (
            f"has shape {list(target.shape)} and dtype {target.dtype}, but the result has shape "
            f"{list(value.shape)} and dtype {value.dtype}. Allocate it to match."
        )
    return None
