"""Finds the size of the batch, and explains why there is none."""

from treevmap.core.errors import Problem, listing
from treevmap.core.program import Source
from treevmap.core.spec import Leaf
from treevmap.pipeline.bind.arguments import Arguments
from treevmap.pipeline.bind.inputs import InputReader

_MOST_SIZES, _MOST_PATHS = 3, 3  # that an error lists


def measure(reader: InputReader, arguments: Arguments, batch_size: int | None) -> int:
    """The size that the reader's leaves have in common. Its negative dims become positive."""
    leaves, dims = reader.leaves, reader.dims
    try:
        sizes = [leaf.shape[dim] for leaf, dim in zip(leaves, dims)]  # noqa: B905 - strict is slow
    except (AttributeError, IndexError, RuntimeError):
        sizes = [_size_of(reader, arguments, index) for index in range(len(leaves))]
    if arguments.batched:
        sizes += [size for size, _, _ in arguments.batched]
    if batch_size is not None:
        sizes.append(batch_size)
    if not sizes:
        raise Problem(
            "no argument holds a tensor to map. Pass one by position, name it in a dict of "
            "in_dims, or give batch_size."
        )
    if sizes != [sizes[0]] * len(sizes):
        raise _sizes_differ(reader, arguments, batch_size)
    if dims and min(dims) < 0:
        dims[:] = [d % leaf.dim() if d < 0 else d for leaf, d in zip(leaves, dims, strict=True)]
    size: int = sizes[0]
    return size


def _size_of(reader: InputReader, arguments: Arguments, index: int) -> int:
    leaf, dim = reader.leaves[index], reader.dims[index]
    if isinstance(leaf, Source):
        return len(leaf.tensors())
    if not -leaf.dim() <= dim < leaf.dim():
        raise Problem(
            f"has {leaf.dim()} dims, so dim {dim} is out of range. {reader.remedy}",
            path=arguments.path_of(Leaf(index)),
        )
    size: int = leaf.size(dim)
    return size


def _sizes_differ(reader: InputReader, arguments: Arguments, batch_size: int | None) -> Problem:
    groups: dict[int, list[str]] = {}
    for path, spec in arguments.walk():
        if type(spec) is Leaf:
            size = _size_of(reader, arguments, spec.index)
            groups.setdefault(size, []).append(f"{path} (dim {reader.dims[spec.index]})")
    for size, dim, value in arguments.batched:
        groups.setdefault(size, [f"a {type(value).__name__} (batch dim {dim})"])
    if batch_size is not None:
        groups.setdefault(batch_size, []).append(reader.size_option)
    ranked = sorted(groups, key=lambda size: -len(groups[size]))
    lines = [f"  {size}: {listing(groups[size], _MOST_PATHS)}" for size in ranked[:_MOST_SIZES]]
    if len(ranked) > _MOST_SIZES:
        lines.append(f"  and {len(ranked) - _MOST_SIZES} more sizes")
    sharing = ", or give None in in_dims to what all examples share" if reader.remedy else ""
    return Problem("\n".join(["the mapped sizes differ.", *lines, f"Make them agree{sharing}."]))
