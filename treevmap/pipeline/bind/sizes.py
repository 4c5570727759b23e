"""Finds the size of the batch, and explains why there is none."""

from collections.abc import Sequence

from treevmap.core.errors import Problem, listing
from treevmap.core.program import Source
from treevmap.core.spec import Leaf, TreeSpec
from treevmap.pipeline.bind.arguments import Arguments
from treevmap.pipeline.bind.inputs import InputReader
from treevmap.tree.spec import Nest

_MOST_SIZES = 3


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
    indices: dict[int, list[int]] = {}
    for path, spec in arguments.walk():
        if type(spec) is Leaf:
            size = _size_of(reader, arguments, spec.index)
            groups.setdefault(size, []).append(f"{path} (dim {reader.dims[spec.index]})")
            indices.setdefault(size, []).append(spec.index)
    for size, dim, value in arguments.batched:
        if size not in indices:
            groups.setdefault(size, []).append(f"a {type(value).__name__} (batch dim {dim})")
    if batch_size is not None:
        groups.setdefault(batch_size, []).append(reader.size_option)
    ranked = sorted(groups, key=lambda size: -len(groups[size]))
    has_list = any(map(_is_long_list, arguments.positional))
    most = 2 if has_list or len(ranked) > _MOST_SIZES else 12
    lines = [f"  {size}: {listing(groups[size], most)}" for size in ranked[:_MOST_SIZES]]
    lines += [f"  and {len(ranked) - _MOST_SIZES} more sizes"] * (len(ranked) > _MOST_SIZES)
    odd = {index for size in ranked[1:] for index in indices.get(size, ())}
    remedy = "Make them agree, or give None in in_dims to what all examples share."
    if not reader.remedy or has_list:
        remedy = "Make them agree."
    elif 0 < len(odd) <= 4 and not arguments.named:
        dims = tuple(_dims_sharing(spec, reader.dims, odd) for spec in arguments.positional)
        remedy = f"To share the odd ones between examples: in_dims={dims!r}"
    text = "\n".join(["the mapped sizes differ.", *lines, remedy])
    return Problem(text.replace("Ellipsis", "..."))


def _is_long_list(spec: TreeSpec) -> bool:
    """Its items are more likely examples than fields."""
    return type(spec) is Nest and spec.shape.type is list and spec.shape.num_children > 2


def _dims_sharing(spec: TreeSpec, dims: Sequence[int], odd: set[int]) -> object:
    """The dims of this call, with None for the leaves in `odd`."""
    indices = [part.index for _, part in spec.walk() if type(part) is Leaf]
    found = {None if index in odd else dims[index] for index in indices}
    if len(found) <= 1:
        return found.pop() if found else None
    entries = {key: _dims_sharing(child, dims, odd) for key, child in spec.children()}
    values = list(entries.values())
    usual = max(values, key=lambda dim: (type(dim) is int, values.count(dim)))
    return {key: dim for key, dim in entries.items() if dim != usual} | {...: usual}
