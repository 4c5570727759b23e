"""One run of the user's function on stacks: the examples that it gets, and what it does to them."""

from collections.abc import Callable, Sequence

from torch.compiler import is_compiling

from treevmap.bind.arguments import Arguments
from treevmap.bind.members import Stack, Stateful, Step, Varying
from treevmap.containers.modules import stands_for
from treevmap.containers.protocol import by_key
from treevmap.containers.standins import StandIn, TensorStandIn, origin_of
from treevmap.core.errors import PerExampleValueError, Problem
from treevmap.tree.equality import same


class Refusals:
    """The origin of a run's stand-ins. With `narrow`, a use of one makes the run go on alone."""

    def __init__(self, arguments: Arguments) -> None:
        self.arguments = arguments
        self.narrow: Callable[[str], int] | None = None

    def value_among(self, values: Sequence[object]) -> object:
        step = next(step for step in self.arguments.steps if step.members is values)
        text = f"{self.arguments.path_of(step)} differs between examples"
        if self.narrow is not None:
            return values[self.narrow(text)]
        raise PerExampleValueError(
            f"vmap: {text} (in value, shape or presence) and cannot be stacked, so vectorized code "
            'can only pass it on. To read it, use mode="auto" or mode="loop", or store it as one '
            "tensor."
        )


class Run:
    """`leaves` are those given, then the values of the steps. With `row`, it is that of a loop."""

    def __init__(self, arguments: Arguments, leaves: Sequence[object], row: int | None) -> None:
        self.arguments = arguments
        self.leaves = [*leaves, *[None] * len(arguments.steps)]
        self.watched: list[tuple[Stateful, dict[object, object], object]] = []
        self.refusals = Refusals(arguments)
        for step in arguments.steps if row is None else ():
            self.leaves[step.index] = self._example(step)
        for stack in () if row is None else arguments.stacks:
            self.leaves[stack.index] = stack.member(row)  # type: ignore[arg-type]

    def _example(self, step: Step) -> object:
        if isinstance(step, Varying):
            return (TensorStandIn if step.is_entry() else StandIn)(step.members, self.refusals)
        if isinstance(step, Stack) and step.problem is not None:
            path = self.arguments.path_of(step) + step.problem.path
            raise Problem(step.problem.text, path=path)
        example = step.example.unflatten(self.leaves)
        if isinstance(step, Stateful):
            stands_for(example, step.members[0])
            children, meta = step.example.container.flatten(example)
            self.watched.append((step, dict(by_key(children)), meta))
        return example

    def made(self, stand_in: StandIn) -> bool:
        """False for a stand-in of an outer map."""
        return origin_of(stand_in) is self.refusals

    def examples(self) -> list[object]:
        return [self.leaves[step.index] for step, _, _ in self.watched]

    def changes(self) -> list[tuple[Stateful, dict[object, object]]]:
        """What the function assigned to the examples of members, such as rebound buffers."""
        found = []
        for step, before, meta in self.watched:
            container, name = step.example.container, step.example.cls.__name__
            children, new_meta = container.flatten(self.leaves[step.index])
            after = by_key(children)
            if any(k not in after for k in before) or not (is_compiling() or same(meta, new_meta)):
                raise Problem(
                    f"the function removes something from a member's {name}, or registers a "
                    'buffer, parameter or hook on it. That cannot be written back: use mode="auto".'
                )
            changed = {k: v for k, v in after.items() if k not in before or before[k] is not v}
            if changed and container.update is None:
                raise Problem(
                    f"the function changes a member's {name}, which cannot be written back. "
                    'Use mode="auto".'
                )
            if changed and len({id(member) for member in step.members}) < len(step.members):
                raise Problem(
                    f"one {name} is part of several members, and the function assigns to it. "
                    'Give each member its own, or use mode="loop".'
                )
            if changed:
                found.append((step, changed))
        return found
