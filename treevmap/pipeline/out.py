"""`out=`: collects into the caller's own tensors."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from treevmap.compat.dtensors import is_sharded_along, local_part
from treevmap.compat.tensors import requires_grad
from treevmap.compat.transforms import current_level
from treevmap.containers.flatten import flatten
from treevmap.containers.spec import Constant
from treevmap.core.errors import LoopDifferenceWarning, Problem
from treevmap.core.lines import warn_user
from treevmap.core.output import ChunkOutput, OutputLeaf, Stacked
from treevmap.core.program import Program
from treevmap.core.rows import Rows
from treevmap.core.spec import FIRST_LEAF, Leaf, Pair, TreeSpec, are_containers, describe
from treevmap.pipeline.collect.collector import Collector
from treevmap.pipeline.collect.numbers import ReducedNumber, is_number
from treevmap.pipeline.collect.sinks import Gather, Sink
from treevmap.watch.overlap import overlapping, overlaps_itself, same_rows

_NUMBER_IN_OUT = (
    "holds a Python number, so it is left as it is and not reduced. Put a tensor there, or give it "
    "None in reduce."
)
_SHARDED_OUT = "is sharded along its rows, which needs a batch that is mapped shard by shard."
_NONE = Constant(None)


class Buffers:
    """The tensors of `out`, which are checked to be safe to write to."""

    def __init__(self, out: object) -> None:
        self.tensors, self.spec = flatten(out, "out")
        for index, tensor in enumerate(self.tensors):
            if torch.is_grad_enabled() and requires_grad(tensor):
                text = "requires grad. Pass a detached tensor."
                raise Problem(text, RuntimeError, self.path_of(index))
            if overlaps_itself(tensor):
                raise Problem(
                    "has elements that share memory, as an expanded tensor does. "
                    "Allocate it with torch.empty, or call .contiguous().",
                    path=self.path_of(index),
                )
        for a, b in overlapping([*map(local_part, self.tensors)]):
            text = f"overlaps {self.path_of(a)}. Give each its own memory."
            raise Problem(text, path=self.path_of(b))

    def path_of(self, index: int) -> str:
        return self.spec.path_of(index, "out")

    def paired(self, part: TreeSpec, result: object, root: str) -> list[tuple[Tensor, Any]]:
        """Pair each tensor in `part` of `out` with its value in `result`, which must fit it."""
        values, spec = flatten(result, root)
        pairs: list[tuple[Tensor, Any]] = []
        for path, ours, theirs in _differences(part, spec, root):
            if type(ours) is Leaf and type(theirs) is Leaf:
                target, value = self.tensors[ours.index], values[theirs.index]
                _check_fit(target, value.shape, value.dtype, path)
            elif type(ours) is Leaf and isinstance(theirs, Constant) and is_number(theirs.value):
                target, value = self.tensors[ours.index], theirs.value
                _check_fit(target, (), target.dtype, path)
            else:
                raise _other_structure(ours, theirs, path)
            pairs.append((target, value))
        return pairs


def _differences(out: TreeSpec, result: TreeSpec, root: str) -> Iterator[Pair]:
    """Pair up the two specs, skipping containers and equal constants. A missing key is None."""
    for path, ours, theirs in out.match(result, root):
        is_equal = isinstance(ours or _NONE, Constant) and (ours or _NONE) == (theirs or _NONE)
        if not (is_equal or are_containers(ours, theirs)):
            yield path, ours, theirs


def _other_structure(ours: TreeSpec | None, theirs: TreeSpec | None, path: str) -> Problem:
    return Problem(
        f"holds {describe(ours)}, but the function returns {describe(theirs)} there. out must have "
        "the structure and the non-tensor values of the result, and a tensor for each number that "
        "is reduced.",
        path=path,
    )


def _check_fit(target: Tensor, shape: Sequence[int], dtype: torch.dtype, path: str) -> None:
    if tuple(target.shape) != tuple(shape) or target.dtype != dtype:
        raise Problem(
            f"has shape {list(target.shape)} and dtype {target.dtype}, but the result has "
            f"shape {list(shape)} and dtype {dtype}. Allocate it to match.",
            path=path,
        )


class Target:
    """Collects chunks into `out`, which is checked against the first chunk before any write."""

    def __init__(self, out: object, program: Program) -> None:
        if current_level() is not None:
            raise Problem("out= cannot be used inside another vmap or a torch.func transform.")
        self.out, self.buffers = out, Buffers(out)
        self.program, self.rows = program, Rows(0, program.size)
        self.collector: Collector | None = None
        # Results without a batch dim, such as reductions, are copied into `out` at the end.
        # Each entry is (path, spec in `out`, spec in the output).
        self.rowless: list[tuple[str, TreeSpec, TreeSpec]] = []
        self.aliases_inputs = False

    def add(self, output: ChunkOutput) -> None:
        for index, leaf in enumerate(output.leaves):
            if any(map(requires_grad, leaf.tensors())):
                raise Problem(
                    "requires grad, which out= would lose. Call under torch.no_grad(), or "
                    "leave out out=.",
                    RuntimeError,
                    output.spec.path_of(index, "output"),
                )
        self.collector = self.collector or Collector(self.rows, sinks=self._sinks(output))
        # An output may be a view of an input that writing another output would overwrite.
        if self.aliases_inputs:
            output = ChunkOutput(output.rows, output.spec, [x.cloned() for x in output.leaves])
        self.collector.add(output)

    def result(self) -> object:
        assert self.collector is not None
        results = self.collector.output().results()
        for path, ours, theirs in self.rowless:
            for target, value in self.buffers.paired(ours, theirs.unflatten(results), path):
                target.copy_(value)
        return self.out

    def _sinks(self, first: ChunkOutput) -> dict[int, Sink]:
        sinks: dict[int, Sink] = {}
        gathers: dict[str, Gather] = {}  # the same, by path
        for path, ours, theirs in _differences(self.buffers.spec, first.spec, "out"):
            if ours is None or theirs is None or theirs.is_container:
                raise _other_structure(ours, theirs, path)
            if type(theirs) is not Leaf:  # its out_dims is None
                self.buffers.paired(ours, theirs.unflatten(()), path)
                self.rowless.append((path, ours, theirs))
            elif type(leaf := first.leaves[theirs.index]) is Stacked:
                sinks[theirs.index] = gathers[path] = self._gather(ours, leaf, path)
            elif not _is_left_alone(ours, leaf, path):
                try:
                    sample = leaf.result(self.rows)
                except Problem as problem:
                    raise problem.inside(path) from None
                self.buffers.paired(ours, sample, path)
                self.rowless.append((path, ours, theirs))
        self._check_inputs(gathers)
        return sinks

    def _gather(self, ours: TreeSpec, leaf: Stacked, path: str) -> Gather:
        if type(ours) is not Leaf:
            raise _other_structure(ours, FIRST_LEAF, path)
        target, shape = self.buffers.tensors[ours.index], [*leaf.tensor.shape]
        shape[leaf.dim] = self.rows.count
        _check_fit(target, shape, leaf.tensor.dtype, path)
        if is_sharded_along(target, leaf.dim):
            raise Problem(_SHARDED_OUT, path=path)
        return Gather(target, leaf.dim, self.rows)

    def _check_inputs(self, gathers: dict[str, Gather]) -> None:
        """Refuse an `out` that overlaps an input so that one chunk would change another's rows."""
        inputs: list[tuple[Tensor, int | None]] = []  # each with the dim of its rows, if any
        for source in self.program.sources:
            inputs += [(t, None if source.gathers else source.dim) for t in source.tensors()]
        inputs += [(tensor, None) for tensor in self.program.function.shared_tensors()]
        paths, targets = [*gathers], [gather.whole for gather in gathers.values()]
        for a, b in overlapping([*targets, *[tensor for tensor, _ in inputs]]):
            if a < len(targets):
                tensor, dim = inputs[b - len(targets)]
                if dim is None or not same_rows(targets[a], gathers[paths[a]].dim, tensor, dim):
                    raise Problem(
                        "overlaps an input, other than row by row. Give it its own memory.",
                        path=paths[a],
                    )
                self.aliases_inputs = True


def _is_left_alone(ours: TreeSpec, leaf: OutputLeaf, path: str) -> bool:
    """Whether `out` already holds the number that each example returns, so needs no write."""
    if not (isinstance(leaf, ReducedNumber) and isinstance(ours, Constant)):
        return False
    is_held = is_number(ours.value) and leaf.constant == ours.value
    if is_held and not leaf.is_setting:
        warn_user(LoopDifferenceWarning(f"{path} {_NUMBER_IN_OUT}"))
    return bool(is_held)
