"""`out=`: collects into the caller's own tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treevmap.compat.dtensors import is_sharded_along
from treevmap.compat.tensors import requires_grad
from treevmap.compat.transforms import current_level
from treevmap.core.errors import LoopDifferenceWarning, Problem
from treevmap.core.output import ChunkOutput, Stacked
from treevmap.core.program import Program
from treevmap.core.rows import Rows
from treevmap.core.spec import Leaf, TreeSpec, describe
from treevmap.pipeline.collect.collector import Collector
from treevmap.pipeline.collect.numbers import ReducedNumber, is_number
from treevmap.pipeline.collect.sinks import Gather, Sink
from treevmap.runtime.lines import warn_user
from treevmap.tree.flatten import flatten
from treevmap.tree.spec import Constant
from treevmap.watch.overlap import overlapping, overlaps_itself, same_rows

_NUMBER_IN_OUT = (
    "holds a Python number, so it is left as it is and not reduced. Put a tensor there, or give it "
    "None in reduce."
)
_SHARDED_OUT = "is sharded along its rows, which needs a batch that is mapped shard by shard."


def _ends(spec: TreeSpec, root: str = "out") -> dict[str, TreeSpec]:
    """The leaves and the values other than None, by path."""
    return {
        path: part
        for path, part in spec.walk(root)
        if isinstance(part, Leaf) or (isinstance(part, Constant) and part.value is not None)
    }


def _parts(result: Any, root: str) -> dict[str, Any]:
    """The values in the result of a reduction, by path. That of topk has two."""
    if not isinstance(result, tuple):
        return {root: result}
    return dict(zip(_ends(flatten(result)[1], root), result, strict=True))


def _returned_number(
    first: ChunkOutput, end: TreeSpec | None, target: TreeSpec | None
) -> ReducedNumber | None:
    """The leaf at `end`, if `out` holds the very number that each example returns there."""
    leaf = first.leaves[end.index] if type(end) is Leaf else None
    if isinstance(leaf, ReducedNumber) and isinstance(target, Constant) and is_number(target.value):
        return leaf if leaf.constant == target.value else None
    return None


class Target:
    """Checks `out` against the first chunk, before anything is written."""

    def __init__(self, out: object, program: Program) -> None:
        if current_level() is not None:
            raise Problem("out= cannot be used inside another vmap or a torch.func transform.")
        self.out, self.program, self.rows = out, program, Rows(0, program.size)
        tensors, spec = flatten(out, "out")
        self.ends = _ends(spec)
        self.tensors = {p: tensors[end.index] for p, end in self.ends.items() if type(end) is Leaf}
        self.collector: Collector | None = None
        self.reduced: dict[str, int] = {}  # by path: the index of each reduced output leaf
        self.unmapped: dict[str, Tensor] = {}
        self.aliases_inputs = False
        self._check_memory()

    def _check_memory(self) -> None:
        paths = [*self.tensors]
        for path, tensor in self.tensors.items():
            if torch.is_grad_enabled() and requires_grad(tensor):
                raise Problem("requires grad. Pass a detached tensor.", RuntimeError, path)
            if overlaps_itself(tensor):
                raise Problem(
                    "has elements that share memory, as an expanded tensor does. "
                    "Allocate it with torch.empty, or call .contiguous().",
                    path=path,
                )
        for a, b in overlapping([*self.tensors.values()]):
            raise Problem(f"overlaps {paths[a]}. Give each its own memory.", path=paths[b])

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
        if self.aliases_inputs:  # an output may view an input that another is about to overwrite
            output = ChunkOutput(output.rows, output.spec, [x.cloned() for x in output.leaves])
        self.collector.add(output)

    def result(self) -> object:
        assert self.collector is not None
        results = self.collector.output().results()
        values = self.unmapped.copy()
        for path, index in self.reduced.items():
            values |= _parts(results[index], path)
        for path, value in values.items():
            self.tensors[path].copy_(value)
        return self.out

    def _sinks(self, first: ChunkOutput) -> dict[int, Sink]:
        ends = self._open_unmapped(_ends(first.spec))
        filled = self._plan_reductions(first, ends)
        sinks: dict[int, Sink] = {}
        dims: dict[str, int] = {}
        for path in [path for path in ends | self.ends if path not in filled]:
            end, target = ends.get(path), self.ends.get(path)
            if path in self.unmapped and path in self.tensors:
                self._check(path, self.unmapped[path].shape, self.unmapped[path].dtype)
            elif (number := _returned_number(first, end, target)) is not None:
                if not number.is_setting:
                    warn_user(LoopDifferenceWarning(f"{path} {_NUMBER_IN_OUT}"))
            elif type(end) is not Leaf or path not in self.tensors:
                if type(end) is Leaf or end is None or end != target:
                    raise Problem(
                        f"holds {describe(target)}, but the function returns {describe(end)} there."
                        " out must have the structure and the non-tensor values of the result, "
                        "and a tensor for each number that is reduced.",
                        path=path,
                    )
            elif type(leaf := first.leaves[end.index]) is not Stacked:
                raise Problem("must be a torch.return_types.topk of two tensors.", path=path)
            else:
                shape = [*leaf.tensor.shape]
                shape[leaf.dim], dims[path] = self.rows.count, leaf.dim
                self._check(path, shape, leaf.tensor.dtype)
                if is_sharded_along(self.tensors[path], leaf.dim):
                    raise Problem(_SHARDED_OUT, path=path)
                sinks[end.index] = Gather(self.tensors[path], leaf.dim, self.rows)
        self._check_inputs(dims)
        return sinks

    def _plan_reductions(self, first: ChunkOutput, ends: dict[str, TreeSpec]) -> set[str]:
        """Check the targets of the leaves that have no rows, and give the paths concerned."""
        filled: set[str] = set()
        for root, end in ends.items():
            if type(end) is not Leaf or type(first.leaves[end.index]) is Stacked:
                continue
            try:
                samples = _parts(first.leaves[end.index].result(self.rows), root)
            except Problem as problem:
                raise problem.inside(root) from None
            if samples.keys() <= self.tensors.keys():
                for path, sample in samples.items():
                    # A Python number takes the target's dtype.
                    like = (
                        sample if isinstance(sample, Tensor) else self.tensors[path].new_empty(())
                    )
                    self._check(path, like.shape, like.dtype)
                self.reduced[root] = end.index
                filled |= {root, *samples}
        return filled

    def _open_unmapped(self, ends: dict[str, TreeSpec]) -> dict[str, TreeSpec]:
        """Replace each output whose dim is None by the `_ends` within it, and note its tensors."""
        opened: dict[str, TreeSpec] = {path: end for path, end in ends.items() if type(end) is Leaf}
        for root, constant in ends.items():
            if isinstance(constant, Constant):
                tensors, spec = flatten(constant.value, root)
                opened |= (inner := _ends(spec, root))
                self.unmapped |= {p: tensors[e.index] for p, e in inner.items() if type(e) is Leaf}
        return {path: opened[path] for path in ends | opened if path in opened}

    def _check(self, path: str, shape: Sequence[int], dtype: torch.dtype) -> None:
        target = self.tensors[path]
        if tuple(target.shape) != tuple(shape) or target.dtype != dtype:
            raise Problem(
                f"has shape {list(target.shape)} and dtype {target.dtype}, but the result has "
                f"shape {list(shape)} and dtype {dtype}. Allocate it to match.",
                path=path,
            )

    def _check_inputs(self, dims: dict[str, int]) -> None:
        """Writing a chunk must not change what later chunks read."""
        inputs: list[tuple[Tensor, int | None]] = []  # each with the dim of its rows, if any
        for source in self.program.sources:
            inputs += [(t, None if source.gathers else source.dim) for t in source.tensors()]
        inputs += [(tensor, None) for tensor in self.program.function.shared_tensors()]
        paths, targets = [*dims], [self.tensors[path] for path in dims]
        for a, b in overlapping([*targets, *[tensor for tensor, _ in inputs]]):
            if a < len(targets):
                tensor, dim = inputs[b - len(targets)]
                if dim is None or not same_rows(targets[a], dims[paths[a]], tensor, dim):
                    raise Problem(
                        "overlaps an input, other than row by row. Give it its own memory.",
                        path=paths[a],
                    )
                self.aliases_inputs = True
