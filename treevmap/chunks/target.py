"""`out=`: collects into the caller's own tensors."""

from typing import Any

import torch
from torch import Tensor

from treevmap.chunks.collect import Collector, Fold, Gather, Sink
from treevmap.chunks.reductions import Partial, finish
from treevmap.errors import Problem
from treevmap.internals import current_level, requires_grad, storage_key
from treevmap.overlap import may_overlap, overlaps_itself, same_rows
from treevmap.tree.inputs import Batch
from treevmap.tree.layout import Constant, Layout, walk
from treevmap.tree.members import Column
from treevmap.tree.piece import Piece, describe
from treevmap.tree.walker import Walker

_ROOT = "out"


def _ends(layout: Layout) -> dict[str, Layout]:
    """The tensors and the values other than None, by path."""
    return {
        path: part
        for path, part in walk(layout, _ROOT)
        if isinstance(part, int) or (isinstance(part, Constant) and part.value is not None)
    }


def _inputs_by_storage(batch: Batch) -> dict[Any, list[tuple[Tensor, int | None]]]:
    """The input tensors, each with the dim of its rows if it has one."""
    inputs: list[tuple[Tensor, int | None]] = [(t, None) for t in batch.shared_tensors()]
    for leaf, dim in zip(batch.leaves, batch.dims, strict=True):
        inputs += [(t, None) for t in leaf.tensors] if type(leaf) is Column else [(leaf, dim)]
    found: dict[Any, list[tuple[Tensor, int | None]]] = {}
    for tensor, dim in inputs:
        found.setdefault(storage_key(tensor), []).append((tensor, dim))
    return found


class Target(Collector):
    """Checks `out` against the first piece, before anything is written."""

    def __init__(self, out: Any, batch: Batch) -> None:
        super().__init__(batch.size)
        if current_level() is not None:
            raise Problem("out= cannot be used inside another vmap or a torch.func transform.")
        self.out, self.batch = out, batch
        walker = Walker()
        try:
            self.ends = _ends(walker.root(out, 0))
        except Problem as problem:
            raise problem.inside(_ROOT) from None
        self.tensors = {p: walker.leaves[i] for p, i in self.ends.items() if isinstance(i, int)}
        self.late: list[tuple[Tensor, Any]] = []  # written once, after the last chunk
        self.aliases_inputs = False
        self.inputs = _inputs_by_storage(batch)
        self._check_overlaps()

    def _check_overlaps(self) -> None:
        by_storage: dict[Any, list[tuple[str, Tensor]]] = {}
        for path, tensor in self.tensors.items():
            if torch.is_grad_enabled() and requires_grad(tensor):
                raise Problem("requires grad. Pass a detached tensor.", RuntimeError, path)
            if overlaps_itself(tensor):
                raise Problem(
                    "has elements that share memory, as an expanded tensor does. "
                    "Allocate it with torch.empty, or call .contiguous().",
                    path=path,
                )
            neighbours = by_storage.setdefault(storage_key(tensor), [])
            for other_path, other in neighbours:
                if may_overlap(tensor, other):
                    raise Problem(f"overlaps {other_path}. Give each its own memory.", path=path)
            neighbours.append((path, tensor))

    def make_sinks(self, piece: Piece) -> list[Sink]:
        sinks: dict[int, Sink] = {}
        ends = _ends(piece.layout)
        fixed = self._unmapped_tensors(ends)
        for path in {**ends, **self.ends}:
            part, target = ends.get(path), self.ends.get(path)
            if path in fixed and path in self.tensors:
                self._check(path, fixed[path].shape, fixed[path].dtype)
                self.late.append((self.tensors[path], fixed[path]))
            elif isinstance(part, int) and path in self.tensors:
                sinks[part] = self._sink(piece, part, path)
            elif isinstance(part, int) or part is None or part != target:
                raise Problem(
                    f"holds {describe(target)}, but the function returns {describe(part)} there. "
                    "out must have the structure and the non-tensor values of the result.",
                    path=path,
                )
        return [sinks[index] for index in range(len(sinks))]

    def _unmapped_tensors(self, ends: dict[str, Layout]) -> dict[str, Tensor]:
        """Open the outputs whose dim is None, in `ends`, and return their tensors."""
        found = {}
        for path, part in list(ends.items()):
            if isinstance(part, Constant):
                walker = Walker()
                del ends[path]
                for rest, end in _ends(walker.root(part.value, 0)).items():
                    ends[full := path + rest.removeprefix(_ROOT)] = end
                    if isinstance(end, int):
                        found[full] = walker.leaves[end]
        return found

    def _sink(self, piece: Piece, index: int, path: str) -> Sink:
        leaf, dim, target = piece.leaves[index], piece.dims[index], self.tensors[path]
        if type(dim) is str:
            sample = finish(piece, index, leaf, self.size)
            self._check(path, sample.shape, sample.dtype)
            self.late.append((target, fold := Fold(self.first, index, self.size)))
            return fold
        self._check(path, (*leaf.shape[:dim], self.size, *leaf.shape[dim + 1 :]), leaf.dtype)
        self._check_inputs(path, dim)
        sink = Gather(self.first, index, self.size)
        sink.buffer = target
        return sink

    def _check(self, path: str, shape: Any, dtype: torch.dtype) -> None:
        target = self.tensors[path]
        if tuple(target.shape) != tuple(shape) or target.dtype != dtype:
            raise Problem(
                f"has shape {list(target.shape)} and dtype {target.dtype}, but the result has "
                f"shape {list(shape)} and dtype {dtype}. Allocate it to match.",
                path=path,
            )

    def _check_inputs(self, path: str, dim: int) -> None:
        """Writing a chunk must not change what later chunks read."""
        target, key = self.tensors[path], storage_key(self.tensors[path])
        for tensor, tensor_dim in self.inputs.get(key, ()):
            if may_overlap(target, tensor):
                if not same_rows(target, dim, tensor, tensor_dim):
                    raise Problem(
                        "overlaps an input, other than row by row. Give it its own memory.",
                        path=path,
                    )
                self.aliases_inputs = True

    def add(self, piece: Piece, count: int) -> None:
        for index, leaf in enumerate(piece.leaves):
            if requires_grad(leaf.state[0] if type(leaf) is Partial else leaf):
                raise Problem(
                    "requires grad, which out= would lose. Call under torch.no_grad(), or "
                    "leave out out=.",
                    RuntimeError,
                    piece.path_of(index),
                )
        if self.first is None:
            self.begin(piece)
        if self.aliases_inputs:  # an output may view an input that another is about to overwrite
            piece.leaves = [x.clone() if isinstance(x, Tensor) else x for x in piece.leaves]
        super().add(piece, count)

    def result(self) -> Any:
        for target, source in self.late:
            target.copy_(source.result() if isinstance(source, Sink) else source)
        return self.out
