"""Tells which outputs come from a stack, since metadata does not travel through user code."""

from typing import Any

from treevmap.containers.protocol import Container, by_key
from treevmap.members.examples import MemberExamples
from treevmap.members.slots import Stack
from treevmap.tree.equality import same


def stack_behind(members: MemberExamples, value: object, container: Container) -> Stack | None:
    """The input stack that `value` is to be stacked like: lazy in gives lazy out.

    That is the stack whose example is `value` itself. Failing that, it is a stack of the same class
    that has a key, or the whole set of keys, in common with `value` and with no dense input.
    """
    stacks = [
        s for s in members.arguments.stacks if s.container and type(s.members[0]) is type(value)
    ]
    if not stacks:
        return None
    if container.stack is not None and container.stack_dim is None:  # non-tensor data has no keys
        held = container.flatten(value)[0]
        return next((s for s in stacks if same(container.flatten(s.members[0])[0], held)), None)
    for stack in stacks:
        if members.leaves[stack.index] is value:
            return stack
    marks = _marks(value, container)
    for _, _, other in members.arguments.batched:
        if type(other) is type(value) and not _is_stack(other, container):
            marks = marks - _marks(other, container)
    return next((stack for stack in stacks if marks & _marks(stack.members[0], container)), None)


def _is_stack(value: object, container: Container) -> bool:
    hook = container.stack_dim
    return hook is not None and hook(container.flatten(value)[1]) is not None


def _marks(value: object, container: Container) -> set[Any]:
    keys = [*by_key(container.flatten(value)[0])]
    return {*keys, ("all", *sorted(map(str, keys)))}
