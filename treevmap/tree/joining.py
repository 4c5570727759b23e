"""Puts the rows of pieces on their dims, and joins pieces."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from treevmap.errors import Problem
from treevmap.internals import as_plain_tensor
from treevmap.tree.lookup import container_for
from treevmap.tree.piece import Piece, aligned, check_alike, join_rowwise


def place_rows(piece: Piece, index: int, ndim: int) -> int:
    """Where leaf `index`, of `ndim` dims in all, has its rows. Negative dims become positive."""
    dim = piece.dims[index]
    if type(dim) is not int:
        return 0
    if not -ndim <= dim < ndim:
        raise Problem(
            f"has {ndim} dims, counting the new one, so out_dims {dim} is out of range.",
            IndexError,
            piece.path_of(index),
        )
    piece.dims[index] = dim % ndim
    return int(dim % ndim)


def join(pieces: Iterable[Piece], counts: list[int], combine: Callable[..., Tensor]) -> Piece:
    """One piece from several: `combine` is torch.stack for examples, torch.cat for groups."""
    pieces = iter(pieces)
    first = next(pieces)
    flat, updates = [*first.leaves], [*first.updates]
    for piece in pieces:  # keeping thousands of pieces alive would set off the garbage collector
        flat += aligned(first, piece)
        updates += piece.updates
    columns = [flat[index :: len(first.dims)] for index in range(len(first.dims))]
    joined = Piece(first.layout, [], list(first.dims))
    for index, column in enumerate(columns):
        if first.dims[index] is None:
            joined.leaves.append(join_rowwise(column, counts))
            continue
        adds_dim = combine is torch.stack
        dim = place_rows(joined, index, column[0].dim() + adds_dim)
        check_alike(first, index, column, None if adds_dim else dim)
        joined.leaves.append(plain_tensor(combine(column, dim)))
    joined.updates = updates
    return joined


def plain_tensor(tensor: Tensor) -> Tensor:
    """A result that has rows must not keep a class which says that it has none."""
    if type(tensor) is Tensor or container_for(type(tensor)) is None:
        return tensor
    return as_plain_tensor(tensor)
