"""`group=`: each rank runs its share of the batch, and all get the whole result."""

import contextlib
import copy
import functools
import hashlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from numbers import Number
from typing import Any

import torch
import torch.distributed as dist
from torch import Generator, Tensor

from treevmap.chunks.collect import Collector, Fold, Gather, Rows
from treevmap.chunks.job import Job
from treevmap.chunks.reductions import REDUCTIONS, Partial
from treevmap.chunks.split import Loan
from treevmap.errors import OutputMismatchError, Problem
from treevmap.internals import (
    current_level,
    has_tangent,
    outside_transforms,
    raw_access,
    requires_grad,
    version,
)
from treevmap.randomness import Draws
from treevmap.tree.equality import same
from treevmap.tree.inputs import Batch
from treevmap.tree.layout import Constant, Filling, Node, Rowwise, build, walk
from treevmap.tree.lookup import ATOMS
from treevmap.tree.piece import ROOT, Piece, describe_tensor, is_uniform, mismatch
from treevmap.tree.scan import tensors_in
from treevmap.tree.walker import Walker


def process_group(group: Any) -> Any:
    if dist.is_available():
        if isinstance(group, dist.ProcessGroup):
            return group
        if getattr(group, "ndim", None) == 1 and hasattr(group, "get_group"):
            return group.get_group()
    raise Problem(
        "group must be a torch.distributed process group that this rank is in, or a "
        f"one-dimensional DeviceMesh, not {group!r}."
    )


class Ranks:
    """The collectives of one call."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.rank, self.count = dist.get_rank(group), dist.get_world_size(group)
        self.only_cuda = dist.get_backend(group) == "nccl"

    def share(self, size: int, rank: int) -> range:
        each, extra = divmod(size, self.count)
        start = rank * each + min(rank, extra)
        return range(start, start + each + (rank < extra))

    def everyone(self, work: Callable[[], Any]) -> list[Any]:
        """What `work` returns on each rank. If it raises on any, this raises on all."""
        failure: BaseException | None = None
        try:
            report = (None, work())
        except BaseException as error:  # an interrupted rank must not leave the others waiting
            failure = error
            kind = error.kind if isinstance(error, Problem) else type(error)
            known = next(base for base in kind.__mro__ if base.__module__ == "builtins")
            report = ((known, f"{kind.__name__}: {error}"), None)  # type: ignore[assignment]
        reports: list[Any] = [None] * self.count
        with outside_transforms():
            dist.all_gather_object(reports, report, self.group)
        if isinstance(failure, Problem):
            failure.text += f" (on rank {self.rank})"
        elif failure is not None:
            failure.add_note(f"treevmap: raised on rank {self.rank}.")
        if failure is not None:
            raise failure
        for rank, (failed, _) in enumerate(reports):
            if failed is not None:
                raise Problem(f"rank {rank} raised {failed[1]}", _relayed(failed[0]))
        return [result for _, result in reports]

    def _sendable(self, tensor: Tensor) -> Tensor:
        return (tensor.cuda() if self.only_cuda else tensor).contiguous()

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        """As bytes, since backends lack some dtypes."""
        sent = self._sendable(tensor.resolve_conj()).reshape(-1).view(torch.uint8)
        received = [torch.empty_like(sent) for _ in range(self.count)]
        if tensor.numel():
            dist.all_gather(received, sent, self.group)
        return [part.view(tensor.dtype).view(tensor.shape).to(tensor.device) for part in received]

    def all_sum(self, tensor: Tensor) -> Tensor:
        sent = self._sendable(tensor)
        dist.all_reduce(sent, dist.ReduceOp.SUM, self.group)
        return sent.to(tensor.device)


def _relayed(kind: type[BaseException]) -> type[Exception]:
    """The same built-in class as on the failed rank, so that one handler suits all ranks."""
    try:
        return kind if issubclass(kind, Exception) and kind("probe") else RuntimeError
    except TypeError:
        return RuntimeError


_WRITE = (
    "is changed by the function, which the other ranks would miss. Return the new value instead, "
    "or leave out group=."
)


class ShareJob(Job):
    """Hands the function copies, so a write is refused before it reaches the caller's data."""

    def advance(self, run: Any, size: int, count: int | None = None, private: Any = None) -> None:
        # Shared arguments, and the members that a loop runs, are not copied.
        batch = self.batch
        members = [stack.members[row] for stack in batch.stacks for row in self.rows]
        watched = (batch.func, batch.shared, batch.kwargs, members)
        before = {(id(tensor), version(tensor)) for tensor in tensors_in(watched)}
        super().advance(run, size, count, private=lambda view: True)
        if before - {(id(tensor), version(tensor)) for tensor in tensors_in(watched)}:
            raise Problem(_WRITE, RuntimeError, "a module or a shared argument")

    def lend(self, loans: Sequence[Loan]) -> None:
        for loan in loans:
            loan.watch_values()

    def write_back(self, loans: Sequence[Loan], piece: Piece) -> None:
        for loan in loans:
            if loan.was_written():
                raise Problem(_WRITE, RuntimeError, self.batch.path_of(loan.index))
        if piece.updates:
            raise Problem(_WRITE, RuntimeError, self.batch.stacks[0].path)


class _Share(Collector):
    def add(self, piece: Piece, count: int) -> None:
        for index, leaf in enumerate(piece.leaves):
            if any(requires_grad(t) or has_tangent(t) for t in _tensors_of(leaf)):
                raise Problem(
                    "requires grad, and autograd cannot cross ranks. Call under torch.no_grad(), "
                    "detach it, or take gradients inside the function with torch.func.grad.",
                    RuntimeError,
                    piece.path_of(index),
                )
        super().add(piece, count)

    def summary(self) -> dict[str, tuple[str, int | None]]:
        """What all ranks must agree on, by path, with the index of each leaf."""
        found: dict[str, tuple[str, int | None]] = {}
        for path, part in walk(self.first.layout, ROOT):
            if isinstance(part, int):
                found[path] = (f"{self._describe(part)}, by {self.first.dims[part]!r}", part)
            elif isinstance(part, Rowwise):
                found[path] = (part.describe(), part.index)
            elif isinstance(part, Constant):
                found[path] = (_fingerprint(part.value), None)
            elif isinstance(part, Node):
                found[path] = (part.cls.__name__, None)
        return found

    def _describe(self, index: int) -> str:
        leaf, dim = self.leaf(index), self.first.dims[index]
        if type(leaf) is Partial:
            return describe_tensor(leaf.state[0].shape, leaf.dtype, leaf.state[0].device.type)
        shape = leaf.shape if type(dim) is str else leaf.shape[:dim] + leaf.shape[dim + 1 :]
        return describe_tensor(shape, leaf.dtype, leaf.device.type)

    def leaf(self, index: int) -> Any:
        sink = self.sinks[index]
        if isinstance(sink, Gather) and len(sink.kept) > 1:
            sink.kept = [sink.result()]
        return sink.partial if isinstance(sink, Fold) else sink.result()


def _fingerprint(value: Any) -> str:
    """Equal on ranks whose values are equal, as far as that can be told without sending them."""
    if type(value) in ATOMS or isinstance(value, Number):
        return repr(value)
    sums = [f"{list(t.shape)} summing to {t.sum().item()}" for t in tensors_in(value)]
    return " ".join([type(value).__name__, *sorted(sums)])


def _tensors_of(leaf: Any) -> list[Tensor]:
    return [leaf] if isinstance(leaf, Tensor) else tensors_in(leaf)


@contextlib.contextmanager
def _seeded(ranks: Ranks, randomness: str, first_states: list[Tensor]) -> Iterator[list[bytes]]:
    """Make the ranks draw alike or apart. Yields what must be equal on all ranks afterwards."""
    digests: list[bytes] = []
    if randomness == "error":
        yield digests
        return
    after: list[tuple[Generator, Tensor]] = []

    def reseed(generator: Generator) -> None:
        with raw_access():
            seed = int(torch.randint(2**31, (), generator=generator, device=generator.device))
            after.append((generator, generator.get_state()))
        # The CPU generator uses only 32 bits of its seed.
        generator.manual_seed((seed + 0x9E3779B1 * ranks.rank) % 2**32)

    if randomness == "same":
        for generator, state in zip(_own_defaults(), first_states, strict=False):
            generator.set_state(state)
    draws = Draws(reseed if randomness == "different" else None)
    try:
        with draws:
            yield digests
    finally:
        for generator, state in after:  # ranks that were seeded alike stay alike
            generator.set_state(state)
    if randomness == "same":
        own = [
            state for generator, state in draws.states.items() if generator not in draws.defaults
        ]
        digests += [hashlib.sha256(bytes(state.tolist())).digest() for state in own]


def _own_defaults() -> list[Generator]:
    on_gpu = torch.cuda.is_initialized()
    gpu = [torch.cuda.default_generators[torch.cuda.current_device()]] if on_gpu else []
    return [torch.default_generator, *gpu]


def run_on_ranks(
    group: Any,
    randomness: str,
    read: Callable[[], tuple[Batch, Collector]],
    run: Callable[[Job], None],
) -> Any:
    """`read` takes the call apart, and `run` works through a job."""
    ranks = Ranks(group)
    state: list[Any] = []

    def begin() -> Any:
        if current_level() is not None:
            raise Problem("group= cannot be used inside another vmap or torch.func transform.")
        state.extend(read())
        is_source = randomness == "same" and ranks.rank == 0
        return state[0].size, [g.get_state() for g in _own_defaults()] if is_source else []

    starts = ranks.everyone(begin)
    sizes = [size for size, _ in starts]
    if len(set(sizes)) > 1:
        raise Problem(
            f"the ranks disagree on the batch size: {sizes}, in rank order. Every rank must pass "
            "the whole batch, and treevmap picks its share."
        )
    batch, collector = state
    shares = [ranks.share(batch.size, rank) for rank in range(ranks.count)]
    # A rank without a share repeats the first example, only to learn the output's structure.
    rows = shares[ranks.rank] or shares[0]
    local = _Share(len(rows))

    def work() -> Any:
        with _seeded(ranks, randomness, starts[0][1]) as digests:
            run(ShareJob(batch, rows, local))
        lists = {i: _portable(local.leaf(i)) for i, s in enumerate(local.sinks) if type(s) is Rows}
        return local.summary(), digests, pickle.dumps(lists)

    reports = ranks.everyone(work)
    _check_agreement(reports)
    whole = Piece(local.first.layout, [None] * len(local.sinks), local.first.dims)
    # Ranks may hold the same keys in different orders, so rank 0 sets the order.
    for path in reports[0][0]:
        if (index := reports[ranks.rank][0][path][1]) is None:
            continue
        if whole.dims[index] is None:
            lists = [pickle.loads(sent)[summary[path][1]] for summary, _, sent in reports]
            whole.leaves[index] = _merge_rows(lists, shares, local.leaf(index))
        else:
            whole.leaves[index] = _merge(ranks, shares, local.leaf(index), whole.dims[index])
    if type(collector) is Collector:
        collector.add(whole, batch.size)
    else:  # out= may be wrong on one rank only
        ranks.everyone(lambda: collector.add(whole, batch.size))
    return collector.result()


def _check_agreement(reports: list[Any]) -> None:
    first, first_digests, _ = reports[0]
    for rank, (summary, digests, _) in enumerate(reports):
        for path in {**first, **summary}:
            ours, theirs = (table.get(path, ("nothing",))[0] for table in (first, summary))
            if ours != theirs:
                raise mismatch(path, f"{ours} (rank 0)", f"{theirs} (rank {rank})")
        if digests and first_digests and digests != first_digests:
            raise Problem(
                f'randomness="same", but the function\'s own generator is in another state on rank '
                f"{rank} than on rank 0. Seed it alike on all ranks.",
                OutputMismatchError,
            )


def _portable(rows: list[Any]) -> list[Any]:
    """The objects of a `Rowwise` leaf. Tensors are cloned, or pickle would send their bases."""
    found = []
    for row in rows:
        walker = Walker()
        layout = walker.root(build(row, Filling([])), 0)
        found.append(build(layout, Filling([leaf.clone() for leaf in walker.leaves])))
    return found


def _merge_rows(lists: list[list[Any]], shares: list[range], own: list[Any]) -> list[Any]:
    if is_uniform(own) and all(same(values, lists[0][:1]) for values in lists):
        return own
    # Copies, as one value may stand for several rows.
    rows = [
        [copy.copy(values[0]) for _ in share] if len(values) == 1 else values
        for values, share in zip(lists, shares, strict=True)
    ]
    return [Constant(value) for values in rows for value in values]


def _merge(ranks: Ranks, shares: list[range], leaf: Any, dim: Any) -> Any:
    if not shares[0]:
        return leaf
    if type(leaf) is not Partial:
        padded = leaf.new_zeros((*leaf.shape[:dim], len(shares[0]), *leaf.shape[dim + 1 :]))
        padded.narrow(dim, 0, leaf.shape[dim]).copy_(leaf)
        pairs = zip(ranks.all_gather(padded), shares, strict=True)
        return torch.cat([part.narrow(dim, 0, len(share)) for part, share in pairs], dim)
    reduction, (value, extra) = REDUCTIONS[dim], leaf.state
    if reduction.adds:
        value = value if shares[ranks.rank] else torch.zeros_like(value)
        return Partial((ranks.all_sum(value), None), leaf.dtype)
    # A backend's max drops NaN, and none has logsumexp, so these states are merged here.
    extras = [None] * ranks.count if extra is None else ranks.all_gather(extra)
    triples = zip(ranks.all_gather(value), extras, shares, strict=True)
    states = [(part, more) for part, more, share in triples if share]
    return Partial(functools.reduce(reduction.merge, states), leaf.dtype)
