"""Binds the arguments of a call to the user's function, to make a flat `Program`."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Final

import torch
from torch import Tensor

from treevmap.compat.dispatch import raw_access
from treevmap.compat.tensors import storage_key
from treevmap.compat.tracing import DYNAMO_READS_GRAD
from treevmap.containers.dims import Dims
from treevmap.containers.search import nearby, tensors_in
from treevmap.containers.spec import Constant
from treevmap.core.errors import Problem, name_examples, name_of, title_of
from treevmap.core.frame import current_frame
from treevmap.core.level import Level
from treevmap.core.lines import is_unconditional
from treevmap.core.output import AllStacked, Assignment, ChunkOutput, OutputLeaf, Reduced, Stacked
from treevmap.core.program import InGroups, Program, ReadOutput, Watch
from treevmap.core.rows import Rows
from treevmap.core.spec import FIRST_LEAF, Leaf
from treevmap.members.examples import MemberExamples
from treevmap.members.gradients import InputGradients, differs_in_gradients, watched_inputs
from treevmap.members.slots import Common, Members
from treevmap.members.unsplit import MemberAssignment
from treevmap.pipeline.bind.arguments import Arguments, InDims, measure, read_arguments
from treevmap.pipeline.bind.inputs import InputReader
from treevmap.pipeline.bind.not_batches import advise
from treevmap.pipeline.bind.outputs import IrregularReader, OutputReader
from treevmap.pipeline.bind.restack import restack_assignments
from treevmap.pipeline.bind.suspects import warn_of_inputs
from treevmap.pipeline.chunks.sources import Sources, with_aliases_marked
from treevmap.pipeline.collect.collector import Collector
from treevmap.seeds.binding import Seed, keys_for


@dataclass(slots=True, eq=False)
class Binding:
    """The options that decide how a function's arguments and results are batched."""

    in_dims: Final[InDims]
    out_dims: Final[Dims]  # `out_dims` and `reduce`, merged into one tree
    batch_size: Final[int | None]
    randomness: Final[str]
    mode: Final[str]
    keeps_rows: Final[bool]  # whether the result may hold one object per example
    name: Final[str] = "vmap"  # in messages
    reader: Final[type[OutputReader] | None] = None  # replaces the usual reader of outputs
    seed: Final[Seed] = None


def bind(
    func: Callable[..., object],
    args: Sequence[object],
    kwargs: dict[str, object],
    binding: Binding,
    is_traced: bool = False,
    keeps_common: bool = True,
    numbers: Sequence[int] | None = None,
) -> Program:
    """Flatten the arguments into a `Program`.

    With `keeps_common`, a tensor that all members of a stack hold stays unbatched. `numbers` are
    the positions of the examples in a larger batch, if they are part of one.
    """
    # A trace would miss a write to a tensor that members share, so it never keeps one unbatched.
    portable = is_traced
    reader = InputReader(portable, binding.mode != "loop", keeps_common and not portable)
    if binding.name != "vmap":
        reader.remedy = ""  # its usual remedy names in_dims, which this call lacks
    try:
        arguments = read_arguments(reader, func, args, kwargs, binding.in_dims)
        size, dims = measure(reader, arguments, binding.batch_size), reader.dims
    except Problem as problem:
        advise(problem, args if binding.name == "vmap" else ())
        raise
    if reader.passed and not is_traced:
        warn_of_inputs(arguments, binding.name, dims, size, reader.passed)
    is_strict, leaves = binding.mode == "strict", reader.leaves
    if binding.seed is not None or (not is_traced and current_frame().stream is not None):
        arguments.keys = keys = keys_for(binding.seed, binding.randomness, leaves, size, numbers)
        if keys.index is not None:
            reader.leaf(keys.key, 0)
    watched = watched_inputs(leaves) if DYNAMO_READS_GRAD or not is_traced else []
    gradients = InputGradients(leaves, dims, watched, size) if watched else None
    marked = (
        leaves
        if is_strict or is_traced
        else with_aliases_marked(leaves, dims, arguments.shared_tensors)
    )
    sources = Sources(marked, dims, is_strict)
    is_irregular = not is_strict and any(source.needs_loop for source in sources)
    function = BoundFunction(
        arguments,
        binding,
        portable=portable,
        is_irregular=is_irregular,
        gradients=gradients,
        numbers=numbers,
    )
    whole = None if arguments.slots else reader.leaves
    is_uneven = is_irregular or (
        whole is None and any(slot.is_uneven() for slot in arguments.slots)
    )
    stacking_common = None
    if whole is None and any(type(slot) is Common for slot in arguments.slots):
        stacking_common = functools.partial(bind, func, args, kwargs, binding, keeps_common=False)
    return Program(
        function=function,
        sources=sources,
        dims=dims,
        size=size,
        randomness=binding.randomness,
        whole=whole,
        is_uneven=is_uneven,
        has_uneven_gradients=whole is None and any(map(differs_in_gradients, leaves)),
        is_lazy=reader.is_lazy,
        checks_values=not is_strict and not is_traced,
        stacking_common=stacking_common,
        shared_members=frozenset()
        if whole is not None or is_traced
        else _shared_members(arguments, leaves),
    )


def _shared_members(arguments: Arguments, leaves: Sequence[object]) -> frozenset[int | None]:
    shared = frozenset(map(storage_key, arguments.shared_tensors()))
    members = [leaf.members for leaf in leaves if type(leaf) is Members] if shared else []
    return shared.intersection(storage_key(tensor) for tensors in members for tensor in tensors)


@dataclass(slots=True, eq=False)
class BoundFunction:
    """The `FlatFunction` of one call."""

    arguments: Final[Arguments]
    binding: Final[Binding]
    portable: Final[bool]
    # Whether the call loops over a sparse or nested input. Its outputs may then be such too.
    is_irregular: Final[bool]
    gradients: Final[InputGradients | None]
    numbers: Final[Sequence[int] | None]

    def on_chunk(
        self,
        leaves: list[Tensor],
        rows: Rows,
        level: Level,
        watch: Watch | None,
    ) -> ChunkOutput:
        arguments, gradients = self.arguments, self.gradients and self._gradients_at(level)
        members = MemberExamples(arguments, leaves, None) if arguments.slots else None
        if watch is None:
            if gradients is not None:
                gradients.give(leaves)
            value = arguments.call(leaves if members is None else members.leaves)
        else:
            with watch(
                level, leaves, () if members is None else members.examples()
            ) as keep_first_only:
                if gradients is not None:
                    gradients.give(leaves)
                if members is not None:
                    members.refusals.keep_first_only = None if self.portable else keep_first_only
                value = arguments.call(leaves if members is None else members.leaves)
            if members is not None:
                members.refusals.keep_first_only = None
            rows = rows if self.portable else level.finished(rows)
        return self._output(value, members, leaves, rows, level)

    def on_sample(self, leaves: list[Tensor]) -> tuple[list[Any], ReadOutput]:
        arguments = self.arguments
        members = MemberExamples(arguments, leaves, None) if arguments.slots else None
        if self.gradients is not None:
            self.gradients.give(leaves)
        value = arguments.call(leaves if members is None else members.leaves)
        is_lone = type(value) is Tensor and members is None
        roots = [value, () if members is None else members.examples()]
        held = [value] if is_lone and self.gradients is None else tensors_in([*roots, leaves])
        return held, lambda level, rows: self._output(value, members, leaves, rows, level)

    def has_seed(self) -> bool:
        return self.arguments.keys is not None

    def _gradients_at(self, level: Level) -> InputGradients | None:
        """None in a trace that cannot read `.grad`. A function that reads it then runs eagerly."""
        return self.gradients if DYNAMO_READS_GRAD or not level.is_traced else None

    def _output(
        self,
        value: object,
        members: MemberExamples | None,
        leaves: list[Tensor],
        rows: Rows,
        level: Level,
    ) -> ChunkOutput:
        gradients, binding = self.gradients and self._gradients_at(level), self.binding
        assignments: Sequence[Assignment] = (
            () if gradients is None else gradients.assigned(leaves, level, rows)
        )
        if members is None and type(value) is Tensor and type(binding.out_dims) is int:
            tensor, dim = level.unwrap(value)
            if dim == binding.out_dims and type(tensor) is Tensor:  # the usual case needs no reader
                return ChunkOutput(rows, FIRST_LEAF, (Stacked(tensor, dim),), assignments)
        return self.read(value, members, level, rows, assignments)

    def read(
        self,
        value: object,
        members: MemberExamples | None,
        level: Level,
        rows: Rows,
        assignments: Sequence[Assignment],
    ) -> ChunkOutput:
        """The output of a vectorized run that returned `value`."""
        arguments, binding = self.arguments, self.binding
        reader_class = OutputReader if binding.reader is None else binding.reader
        reader = reader_class(arguments, members, level, binding.keeps_rows, self.portable)
        spec, found = reader.read(value, binding.out_dims)
        if members is not None:
            assignments = [*assignments, *self._assigned(members, level, rows)]
        return ChunkOutput(rows, spec, self._numbered(found, rows), assignments)

    def _numbered(self, leaves: Sequence[OutputLeaf], rows: Rows) -> Sequence[OutputLeaf]:
        """Make reductions such as argmax index into the whole batch, and not into this chunk."""
        if type(leaves) is AllStacked or not any(isinstance(leaf, Reduced) for leaf in leaves):
            return leaves
        if self.numbers is not None:
            with raw_access():
                rows = Rows(0, rows.count, torch.tensor(self.numbers_of(rows), device="cpu"))
        return [leaf.renumbered(rows) for leaf in leaves]

    def numbers_of(self, rows: Rows) -> Sequence[int]:
        numbers, positions = self.numbers, rows.positions()
        return positions if numbers is None else [numbers[position] for position in positions]

    def is_part_of_stream(self) -> bool:
        return self.numbers is not None

    def _assigned(
        self, members: MemberExamples, level: Level | None, rows: Rows
    ) -> list[MemberAssignment]:
        reader = OutputReader(self.arguments, members, level, portable=self.portable)
        return [
            MemberAssignment(slot, reader.unsplit(changed), removed, rows)
            for slot, changed, removed in members.changes()
        ]

    def _values(
        self, examples: Iterable[Sequence[Tensor]], start: int, in_groups: InGroups | None
    ) -> Iterator[tuple[Sequence[Tensor], MemberExamples | None, object]]:
        """The leaves and the members of each example, and what the function returns for it."""
        arguments, numbers = self.arguments, self.numbers
        if in_groups is not None:
            all_leaves = [*examples]
            built = [
                MemberExamples(arguments, leaves, row)
                for row, leaves in enumerate(all_leaves, start)
            ]
            first = start if numbers is None else numbers[start]
            values = in_groups(_OnLeaves(arguments), [members.leaves for members in built], first)
            yield from zip(all_leaves, built, values, strict=True)
            return
        for row, leaves in enumerate(examples, start):
            members = MemberExamples(arguments, leaves, row) if arguments.slots else None
            try:
                value = arguments.call(leaves if members is None else members.leaves)
            except Exception as error:
                if numbers is not None:
                    name_examples(error, numbers[row : row + 1])
                elif not (is_unconditional(error) or current_frame().is_made_up):
                    name_examples(error, [row])
                raise
            yield leaves, members, value

    def on_examples(
        self, examples: Iterable[Sequence[Tensor]], rows: Rows, in_groups: InGroups | None = None
    ) -> ChunkOutput:
        arguments, dims = self.arguments, self.binding.out_dims
        collector = Collector(rows, frees_chunks=False)
        # Bare tensor results of one shape and dtype. Stacking them is faster than the collector.
        alike: list[Tensor] = []
        assignments: list[Assignment] = []
        if (gradients := self.gradients) is not None:
            specs = [
                spec for stack in arguments.stacks if stack.is_stacked for _, spec in stack.walk()
            ]
            of_members = {spec.index for spec in specs if type(spec) is Leaf}
            examples = map(functools.partial(gradients.given_in_loop, of_members), examples)
        reader_class = IrregularReader if self.is_irregular else self.binding.reader or OutputReader
        kind, joins_alike = None, dims == 0 and reader_class.stacks_tensors
        for row, (leaves, members, value) in enumerate(
            self._values(examples, rows.start, in_groups), rows.start
        ):
            if gradients is not None:
                assignments += gradients.assigned(leaves, None, Rows(row, 1), of_members)
            if members is not None and members.watched:
                assignments += self._assigned(members, None, Rows(row, 1))
            if type(value) is Tensor and joins_alike and len(alike) == row - rows.start:
                kind = kind or (value.shape, value.dtype)
                if kind == (value.shape, value.dtype):
                    alike.append(value.clone())  # the next example may overwrite it
                    continue
            if alike and len(alike) == row - rows.start:
                collector.add(_stacked(alike, rows.start))
            reader = reader_class(arguments, members, None, self.binding.keeps_rows)
            spec, found = reader.read(value, dims)
            collector.add(ChunkOutput(Rows(row, 1), spec, self._numbered(found, Rows(row, 1))))
        output = _stacked(alike, rows.start) if len(alike) == rows.count else collector.output()
        return ChunkOutput(rows, output.spec, output.leaves, assignments)

    def finish(self, size: int) -> None:
        if self.arguments.slots:
            restack_assignments(self.arguments, size)

    def title(self) -> str:
        return title_of(self.arguments.func, self.binding.name)

    def path_of(self, index: int) -> str:
        for owner, gradient in self.gradients.index_of.items() if self.gradients else ():
            if gradient == index:
                return f"{self.path_of(owner)}.grad"
        return self.arguments.path_of(Leaf(index))

    def shared_tensors(self) -> list[Tensor]:
        return self.arguments.shared_tensors()

    def captured(self) -> list[object]:
        arguments = self.arguments
        listed = [spec for s in arguments.stacks if s.container is None for _, spec in s.walk()]
        common = [spec.value for spec in listed if isinstance(spec, Constant)]
        return nearby([arguments.func, *arguments.shared, *arguments.keywords.values(), *common])

    def callees(self) -> list[object]:
        arguments = self.arguments
        if not (arguments.shared or arguments.keywords or arguments.stacks):
            return []
        members = [member for stack in arguments.stacks for member in stack.members[:1]]
        return [*filter(callable, (*arguments.shared, *arguments.keywords.values(), *members))]

    def roots(self, leaves: Sequence[Tensor] | None) -> Iterator[object]:
        arguments = self.arguments
        yield from (arguments.func, *arguments.shared, *arguments.keywords.values())
        yield from leaves or ()
        yield from arguments.stacks
        for root in (*arguments.positional, *arguments.named.values()):
            yield from [spec.value for _, spec in root.walk() if isinstance(spec, Constant)]

    def settings(self) -> list[object]:
        arguments = self.arguments
        values = [*arguments.shared, *arguments.keywords.values()]
        values += [spec.value for spec in arguments.positional if isinstance(spec, Constant)]
        return [value for value in values if type(value) in (int, bool, str, torch.Size)]


class _OnLeaves:
    """Adapts `func` to take flat leaves. It holds `func` and `shared` for `nearby` to find."""

    def __init__(self, arguments: Arguments) -> None:
        self.call, self.func, self.shared = arguments.call, arguments.func, arguments.shared
        self.__name__ = name_of(arguments.func)

    def __call__(self, leaves: Sequence[object]) -> object:
        return self.call(leaves)


def _stacked(tensors: list[Tensor], start: int) -> ChunkOutput:
    return ChunkOutput(Rows(start, len(tensors)), FIRST_LEAF, (Stacked(torch.stack(tensors), 0),))
