"""Whether tensors share memory, judged from their strides."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.compiler import is_compiling

from treevmap.compat.tensors import storage_key
from treevmap.compat.transforms import physical


def overlaps_itself(tensor: Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return tensor.numel() > 0
        reach += stride * (size - 1)
    return False


class _Region(NamedTuple):
    """A tensor's span of bytes, from `start` to `end`. `dims` say which of them it covers."""

    start: int
    end: int
    dims: list[tuple[int, int]]  # stride in bytes and size, the widest stride last
    owner: int


def _region(tensor: Tensor, owner: int) -> _Region:
    width = tensor.element_size()
    pairs = zip(tensor.stride(), tensor.shape, strict=True)
    dims = sorted((stride * width, size) for stride, size in pairs if stride and size > 1)
    start = int(tensor.storage_offset()) * width
    return _Region(start, start + width + sum(s * (n - 1) for s, n in dims), dims, owner)


def _folded(regions: list[_Region]) -> list[_Region] | None:
    """The regions modulo their widest stride, so that different columns of a table do not meet.

    None if they have no stride, or if a region would wrap around.
    """
    period = max((region.dims[-1][0] for region in regions if region.dims), default=0)
    if not period:
        return None
    found = []
    for start, end, dims, owner in regions:
        if dims and dims[-1][0] == period:
            end, dims = end - period * (dims[-1][1] - 1), dims[:-1]
        offset = (start - regions[0].start) % period
        found.append(_Region(offset, offset + end - start, dims, owner))
    return found if all(region.end <= period for region in found) else None


def _meetings(regions: list[_Region]) -> Iterator[tuple[int, int]]:
    """The owners of each pair of regions that may share a byte, found by a sweep over the spans."""
    runs: list[list[_Region]] = []
    end = 0
    for region in sorted(regions):
        if not runs or region.start >= end:
            runs.append([])
        runs[-1].append(region)
        end = max(end, region.end)
    for run in runs:
        if len(run) > 1 and (folded := _folded(run)) is not None:
            yield from _meetings(folded)
            continue
        reaching: list[_Region] = []
        for region in run:
            reaching = [other for other in reaching if other.end > region.start]
            yield from ((other.owner, region.owner) for other in reaching)
            reaching.append(region)


def overlapping(tensors: Sequence[Tensor]) -> Iterator[tuple[int, int]]:
    """The positions of the pairs that may share memory, in n log n steps plus one for each pair."""
    if is_compiling():  # a trace has no memory to look at
        return
    by_storage: dict[int | None, list[int]] = {}
    for position, tensor in enumerate(tensors):
        by_storage.setdefault(storage_key(tensor), []).append(position)
    for key, positions in by_storage.items():
        if key is not None and len(positions) > 1:
            positions = [i for i in positions if not tensors[i].is_nested and tensors[i].numel()]
            regions = {i: _region(physical(tensors[i]), i) for i in positions}
            for a, b in _meetings([*regions.values()]):
                if any(_meetings([regions[a], regions[b]])):  # folding just two may separate them
                    yield min(a, b), max(a, b)


def shares_memory(a: Tensor, b: Tensor) -> bool:
    return any(overlapping((a, b)))


def same_rows(a: Tensor, a_dim: int, b: Tensor, b_dim: int) -> bool:
    """Whether each row i of `a` overlaps no row of `b` other than row i."""
    if a.stride(a_dim) * a.element_size() != b.stride(b_dim) * b.element_size():
        return False
    return a.shape[a_dim] < 2 or not (
        shares_memory(a.narrow(a_dim, 1, a.shape[a_dim] - 1), b.narrow(b_dim, 0, 1))
        or shares_memory(b.narrow(b_dim, 1, b.shape[b_dim] - 1), a.narrow(a_dim, 0, 1))
    )


def span_of(tensor: Tensor) -> tuple[int, int]:
    """The range of bytes in its storage that `tensor` reaches, gaps included."""
    return _region(physical(tensor), 0)[:2]


def overlaps_in_part(a: Tensor, b: Tensor) -> bool:
    """Whether two views of a storage overlap but differ. As in torch, False if either has gaps."""
    ours, theirs = _region(a, 0), _region(b, 1)
    pairs = (a, ours), (b, theirs)
    if any(region.end - region.start != t.numel() * t.element_size() for t, region in pairs):
        return False
    is_same = ours[:2] == theirs[:2] and a.stride() == b.stride()
    return not is_same and ours.start < theirs.end and theirs.start < ours.end
