"""One run of the user's function on stacks: the examples that it gets, and what it does to them."""

from collections.abc import Callable, MutableMapping, Sequence
from typing import Protocol, cast

from torch import Tensor, nn
from torch.compiler import is_compiling

from treevmap.compat.containers import mark_parameters
from treevmap.compat.tensors import version
from treevmap.containers.equality import same
from treevmap.containers.modules import SCRIPT, stands_for
from treevmap.containers.plain import Attribute
from treevmap.containers.protocol import by_key
from treevmap.containers.standins import StandIn, TensorStandIn, origin_of
from treevmap.core.errors import PerExampleValueError, Problem
from treevmap.core.spec import TreeSpec
from treevmap.members.slots import WRITE_TO_COMMON, Common, Slot, Stack, Stateful, Varying
from treevmap.watch.writes import WriteTracker, countable

_SMALL = 1 << 14  # elements


class WithStacks(Protocol):
    """What this file needs of the arguments of a call."""

    @property
    def slots(self) -> Sequence[Slot]: ...

    @property
    def stacks(self) -> Sequence[Stack]: ...

    @property
    def batched(self) -> Sequence[tuple[int, int, object]]: ...

    def path_of(self, wanted: TreeSpec) -> str: ...


class Refusals:
    """Handles a use of a stand-in: raises, or in auto mode calls `keep_first_only`."""

    def __init__(self, arguments: WithStacks) -> None:
        self.arguments = arguments
        self.keep_first_only: Callable[[str], int] | None = None

    def value_among(self, values: Sequence[object]) -> object:
        slot = next(slot for slot in self.arguments.slots if slot.members is values)
        text = f"{self.arguments.path_of(slot)} differs between examples"
        if self.keep_first_only is not None:
            return values[self.keep_first_only(text)]
        raise PerExampleValueError(
            f"vmap: {text} (in value, shape or presence) and cannot be stacked, so vectorized code "
            'can only pass it on. To read it, use mode="auto" or mode="loop", or store it as one '
            "tensor."
        )


class MemberExamples:
    """Builds the example of each stack: batched over all rows, or for one `row` of a loop.

    `self.leaves` holds the given leaves, followed by the values of the slots.
    """

    def __init__(self, arguments: WithStacks, leaves: Sequence[object], row: int | None) -> None:
        self.arguments = arguments
        self.leaves = [*leaves, *[None] * len(arguments.slots)]
        self.watched: list[tuple[Stateful, dict[object, object], object]] = []
        self.common: list[tuple[Common, WriteTracker]] = []
        self.refusals = Refusals(arguments)
        for slot in arguments.slots:
            is_built = row is None or slot.is_stacked
            self.leaves[slot.index] = self._example(slot) if is_built else slot.in_row(row or 0)

    def _example(self, slot: Slot) -> object:
        if isinstance(slot, Stateful):
            return self._watched(slot)
        if isinstance(slot, Varying):
            return (TensorStandIn if slot.is_entry() else StandIn)(slot.members, self.refusals)
        if isinstance(slot, Common):
            return self._guarded(slot)
        if isinstance(slot, Stack) and slot.problem is not None:
            path = self.arguments.path_of(slot) + slot.problem.path
            raise Problem(slot.problem.text, path=path)
        return slot.example.unflatten(self.leaves)

    def _watched(self, slot: Stateful) -> object:
        example = slot.example.unflatten(self.leaves)
        stands_for(example, slot.members[0])
        if isinstance(example, nn.Module) and not is_compiling():
            mark_parameters(example)
        children, meta = slot.example.container.flatten(example)
        self.watched.append((slot, dict(by_key(children)), meta))
        return example

    def _guarded(self, slot: Common) -> object:
        """Track writes to a common tensor.

        A write is noticed only after the run, so a small tensor is cloned to protect the original.
        """
        tensor = cast(Tensor, slot.members[0])
        if is_compiling():
            return tensor
        is_small = tensor.numel() <= _SMALL and not isinstance(tensor, nn.Parameter)
        if is_small or version(tensor) is None:
            tensor = countable(tensor.clone)
        self.common.append((slot, WriteTracker([tensor])))
        return tensor

    def made(self, stand_in: StandIn) -> bool:
        """Whether this run made the stand-in, and not an outer map."""
        return origin_of(stand_in) is self.refusals

    def examples(self) -> list[object]:
        return [self.leaves[slot.index] for slot, _, _ in self.watched]

    def changes(self) -> list[tuple[Stateful, dict[object, object], list[object]]]:
        """What the function assigned to the examples of members, such as rebound buffers."""
        for common, tracker in self.common:
            if tracker.written():
                raise Problem(WRITE_TO_COMMON, path=self.arguments.path_of(common))
        found = []
        for slot, before, meta in self.watched:
            container, name = slot.example.container, slot.example.cls.__name__
            children, new_meta = container.flatten(self.leaves[slot.index])
            after = by_key(children)
            remedy = "Pass the members in a ModuleList, and use" if slot.is_stacked else "Use"
            removed = [key for key in before if key not in after]
            is_mapping = issubclass(slot.example.cls, MutableMapping) and not slot.is_stacked
            can_remove = is_mapping and Attribute not in map(type, removed)
            if (removed and not can_remove) or not (is_compiling() or same(meta, new_meta)):
                raise Problem(
                    f"the function removes something from a member's {name}, or registers a "
                    f"buffer, parameter or hook on it. That cannot be written back. {remedy} "
                    'mode="auto".'
                )
            changed = {k: v for k, v in after.items() if k not in before or before[k] is not v}
            # TorchScript may return a new Python object for the same tensor.
            if container is SCRIPT:
                changed = {k: v for k, v in changed.items() if not same(before.get(k), v, True)}
            if not changed and not removed:
                continue
            if container.update is None:
                raise Problem(
                    f"the function changes a member's {name}, which cannot be written back. "
                    f'{remedy} mode="auto".'
                )
            if slot.is_common or len({*map(id, slot.members)}) < len(slot.members):
                raise Problem(
                    f"one {name} is part of several members, and the function assigns to it. "
                    'Give each member its own, or use mode="loop".'
                )
            found.append((slot, changed, removed))
        return found
