"""One run of the user's function on stacks: the examples that it gets, and what it does to them."""

from collections.abc import Callable, MutableMapping, Sequence
from typing import cast

from torch import Tensor, nn
from torch.compiler import is_compiling

from treevmap.bind.arguments import Arguments
from treevmap.bind.steps import Blank, Common, Stack, Stateful, Step, Varying
from treevmap.chunks.loans import countable
from treevmap.chunks.sources import WRITE_TO_COMMON
from treevmap.compat.tensors import version
from treevmap.containers.modules import stands_for
from treevmap.containers.plain import Attribute, blank, take_over
from treevmap.containers.protocol import by_key
from treevmap.containers.standins import StandIn, TensorStandIn, origin_of
from treevmap.core.errors import PerExampleValueError, Problem
from treevmap.effects.writes import WriteTracker
from treevmap.tree.equality import same

_SMALL = 1 << 14  # elements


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
        self.common: list[tuple[Common, WriteTracker]] = []
        self.refusals = Refusals(arguments)
        for step in arguments.steps:
            is_built = row is None or step.is_stacked
            self.leaves[step.index] = self._example(step) if is_built else step.in_row(row or 0)

    def _example(self, step: Step) -> object:
        if isinstance(step, Stateful):
            return self._watched(step)
        if isinstance(step, Varying):
            return (TensorStandIn if step.is_entry() else StandIn)(step.members, self.refusals)
        if isinstance(step, Common):
            return self._guarded(step)
        if isinstance(step, Blank):
            return blank(type(step.members[0]))
        if isinstance(step, Stack) and step.problem is not None:
            path = self.arguments.path_of(step) + step.problem.path
            raise Problem(step.problem.text, path=path)
        return step.example.unflatten(self.leaves)

    def _watched(self, step: Stateful) -> object:
        example = step.example.unflatten(self.leaves)
        if step.blank is not None:
            example = take_over(self.leaves[step.blank.index], example)
        stands_for(example, step.members[0])
        children, meta = step.example.container.flatten(example)
        self.watched.append((step, dict(by_key(children)), meta))
        return example

    def _guarded(self, step: Common) -> object:
        """A write is refused only after the run. So it meets a copy, where that costs little."""
        tensor = cast(Tensor, step.members[0])
        if is_compiling():
            return tensor
        is_small = tensor.numel() <= _SMALL and not isinstance(tensor, nn.Parameter)
        if is_small or version(tensor) is None:
            tensor = countable(tensor.clone)
        self.common.append((step, WriteTracker([tensor])))
        return tensor

    def made(self, stand_in: StandIn) -> bool:
        """False for a stand-in of an outer map."""
        return origin_of(stand_in) is self.refusals

    def examples(self) -> list[object]:
        return [self.leaves[step.index] for step, _, _ in self.watched]

    def changes(self) -> list[tuple[Stateful, dict[object, object], list[object]]]:
        """What the function assigned to the examples of members, such as rebound buffers."""
        for common, tracker in self.common:
            if tracker.written():
                raise Problem(WRITE_TO_COMMON, path=self.arguments.path_of(common))
        found = []
        for step, before, meta in self.watched:
            container, name = step.example.container, step.example.cls.__name__
            children, new_meta = container.flatten(self.leaves[step.index])
            after = by_key(children)
            remedy = "Pass the members in a ModuleList, and use" if step.is_stacked else "Use"
            removed = [key for key in before if key not in after]
            is_mapping = issubclass(step.example.cls, MutableMapping) and not step.is_stacked
            can_remove = is_mapping and Attribute not in map(type, removed)
            if (removed and not can_remove) or not (is_compiling() or same(meta, new_meta)):
                raise Problem(
                    f"the function removes something from a member's {name}, or registers a "
                    f"buffer, parameter or hook on it. That cannot be written back. {remedy} "
                    'mode="auto".'
                )
            changed = {k: v for k, v in after.items() if k not in before or before[k] is not v}
            if not changed and not removed:
                continue
            if container.update is None:
                raise Problem(
                    f"the function changes a member's {name}, which cannot be written back. "
                    f'{remedy} mode="auto".'
                )
            if step.is_common or len({*map(id, step.members)}) < len(step.members):
                raise Problem(
                    f"one {name} is part of several members, and the function assigns to it. "
                    'Give each member its own, or use mode="loop".'
                )
            found.append((step, changed, removed))
        return found
