"""Tells which outputs come from a stack, since metadata does not travel through user code."""

from typing import Any

from torch.compiler import is_compiling

from treevmap.protocol import Container, by_key
from treevmap.tree.equality import same
from treevmap.tree.inputs import Batch
from treevmap.tree.lookup import container_for
from treevmap.tree.members import Stack
from treevmap.tree.scan import holds_data


def stack_resembled(batch: Batch, value: Any, container: Container) -> Stack | None:
    """The input stack whose example `value` seems to be, or to come from.

    Such a result is stacked the same way: lazy in gives lazy out.
    """
    stacks = [stack for stack in batch.stacks if type(stack.members[0]) is type(value)]
    if not stacks:
        return None
    if container.stack is not None and container.stack_dim is None:
        return next((s for s in stacks if _looks_same(s.members[0], value)), None)
    if container.inferred and not holds_data(value):
        return None
    keys = _keys_of(value)
    dense = [
        _overlap(keys, _keys_of(other))
        for _, _, other in batch.sized
        if type(other) is type(value) and not _is_stack(other)
    ]
    scores = [_overlap(keys, _keys_of(stack.members[0])) for stack in stacks]
    best = stacks[scores.index(max(scores))]
    is_example = not is_compiling() and id(value) == best.last_example
    return best if is_example or max(scores) > max([0.0, *dense]) else None


def _looks_same(member: Any, value: Any) -> bool:
    container: Any = container_for(type(value))
    return same(container.flatten(member)[0], container.flatten(value)[0])


def _is_stack(value: Any) -> bool:
    container: Any = container_for(type(value))
    hook = container.stack_dim
    return hook is not None and hook(container.flatten(value)[1]) is not None


def _keys_of(value: Any) -> set[Any]:
    container: Any = container_for(type(value))
    return set(by_key(container.flatten(value)[0]))


def _overlap(a: set[Any], b: set[Any]) -> float:
    return len(a & b) / len(a | b) if a or b else 1.0
