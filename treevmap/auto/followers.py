"""Lets a run that takes a gradient stay batched past a branch on which nearly all rows agree.

Dropping to the first example would waste a backward pass. So the few rows that disagree become
followers: from here on they compute with the first row's values, and their results are dropped.
They then get a run of their own.
"""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from treevmap.auto.context import Context
from treevmap.auto.verdict import Stop
from treevmap.compat.dispatch import no_function_modes, raw_access
from treevmap.compat.tensors import is_dense, storage_key
from treevmap.compat.thread_state import saved_tensor_hooks
from treevmap.compat.transforms import (
    inside_reverse_mode_transform,
    layers,
    level_of,
    physical,
    vmap_levels,
)
from treevmap.containers.protocol import as_is
from treevmap.core.frame import current_frame
from treevmap.watch.storages import map_tensors

_MOST_FOLLOWERS = 0.25  # of the rows. Their work is done twice


class Followers:
    def __init__(self, context: Context, stop: Stop, alive: Iterable[Tensor]) -> None:
        assert stop.labels is not None
        self.level, self.memory, self.stop = context.level, context.memory, stop
        self.position = context.position
        # Holding the storages keeps new ones from getting the same keys.
        self.old = {storage_key(t): physical(t).untyped_storage() for t in alive}
        with raw_access():
            self.leads = stop.labels == stop.labels[0]
            self.level.picked = self.leads.nonzero()[:, 0]

    def with_leaders_values(self, arguments: Any) -> Any:
        """Give followers the first row's values, as their own could raise on this path."""
        return map_tensors(self._replaced, arguments)

    def _replaced(self, tensor: Tensor) -> Tensor:
        level = self.level
        if not level.maps(tensor) or storage_key(tensor) not in self.old:
            return tensor
        if vmap_levels(tensor) != [level.number]:  # an inner map sees a part of the first row
            return tensor
        own = next(layer for layer in layers(tensor) if level_of(layer) == level.number)
        with raw_access():
            first, leads = level.rows(own)[0].detach(), self.leads.to(tensor.device)
        # Hide the tensors that `where` saves from a checkpoint, whose recomputation may not run it.
        hidden = saved_tensors_hooks(as_is, as_is) if saved_tensor_hooks(True) else nullcontext()
        with no_function_modes(), hidden:
            copy = torch.where(level.wrap(leads), tensor, first)
        self.memory.freeze([tensor, copy], self.position)
        return copy


def follow(context: Context, stop: Stop) -> bool:
    """Try to continue all rows with the first row's answer, instead of splitting them at `stop`."""
    level, labels = context.level, stop.labels
    assert labels is not None
    if context.followers is not None or level.number != 1:
        return False
    if context.is_under_grad or not inside_reverse_mode_transform() or context.memory.written:
        return False
    with raw_access():
        if int((labels != labels[0]).sum()) > _MOST_FOLLOWERS * level.size:
            return False
    frame, alive = current_frame(), [t for t in context.escapes.alive() if level.maps(t)]
    derivative = frame.derivative
    variables = derivative.inputs if derivative is not None and derivative.keeps_graph else ()
    # In an outer backward pass, a follower's zero gradient could turn into NaN.
    if any(physical(t).requires_grad for t in (*alive, *variables)):
        return False
    if not all(
        type(physical(t)) is Tensor and is_dense(t) and vmap_levels(t) == [1] for t in alive
    ):
        return False
    context.followers = Followers(context, stop, alive)
    return True
