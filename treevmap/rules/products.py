"""Catches the ops that give a weight's gradient for each example, and keeps their factors."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treevmap.compat.dispatch import is_in_backward, no_autocast
from treevmap.compat.operators import Op
from treevmap.compat.transforms import is_batched, is_gradient_wrapper, physical, running_maps
from treevmap.core.frame import current_frame
from treevmap.core.installs import FACTORS
from treevmap.core.level import Level
from treevmap.factored.catching import ExampleDim, can_factor, caught, is_factoring
from treevmap.factored.terms import (
    SMALLEST,
    MatrixSum,
    Outer,
    SparseRows,
    are_cheaper,
    full,
    widened,
)
from treevmap.rules.registry import before_transforms, factoring_rule

aten = torch.ops.aten
# Below this many entries over all examples, dense gradients are quicker than factors.
_LEAST_SAVED = 1 << 19


def _examples() -> int:
    """The number of examples in a full chunk, even if the current chunk is smaller.

    The small chunks that measure memory must keep the same gradients factored as a full one.
    """
    return max(current_frame().chunk_size, math.prod(size for _, size, _ in running_maps()))


def _applies(entries: int, *tensors: Tensor) -> bool:
    """Whether to keep factors: only for plain floats of one dtype."""
    if entries < SMALLEST or not can_factor() or entries * _examples() < _LEAST_SAVED:
        return False
    rows = [*map(physical, tensors)]
    are_plain = all(type(t) is Tensor and t.numel() and t.dtype == rows[0].dtype for t in rows)
    return are_plain and rows[0].is_floating_point()


def _private_copy(factor: Tensor) -> Tensor:
    """A copy, since the user's function may still write to the tensor behind `factor`."""
    wide = widened(factor)
    return (
        wide.clone(memory_format=torch.contiguous_format) if wide is factor else wide.contiguous()
    )


def _block_of_product(left: Tensor, right: Tensor) -> MatrixSum:
    (_, height, inner), width = left.shape, right.shape[2]
    if not are_cheaper(inner * (height + width), (height, width)):
        return MatrixSum((height, width), [full(torch.bmm(widened(left), widened(right)))])
    return MatrixSum((height, width), [Outer(_private_copy(left.mT), _private_copy(right))])


def _product(left: Tensor, right: Tensor) -> Tensor:
    shape = (*left.shape[:2], right.shape[2])
    return caught(aten.bmm.default, (left, right), shape, _block_of_product)


def of_matrices(left: Tensor, right: Tensor) -> Any:
    shape = left.shape[0], right.shape[1]
    if left.shape[1] != right.shape[0] or not _applies(math.prod(shape), left, right):
        return NotImplemented
    examples = ExampleDim(left, right)
    return examples.wrap(_product(examples.rows(left), examples.rows(right)), shape)


@factoring_rule("mm", when=lambda args, _: is_in_backward() and all(map(is_batched, args)))
def _weight_gradient(level: Level, op: Op, left: Tensor, right: Tensor) -> Any:
    return of_matrices(left, right) if left.dim() == right.dim() == 2 else NotImplemented


@factoring_rule("outer", "ger")
def _outer(level: Level, op: Op, a: Tensor, b: Tensor) -> Any:
    return of_matrices(a[:, None], b[None]) if a.dim() == b.dim() == 1 else NotImplemented


@before_transforms("outer", "ger", install=FACTORS)
def _outer_as_product(op: Op, a: Tensor, b: Tensor) -> Any:
    """Run a large `outer` as `mm`, so that its result can stay factored.

    The backward of `w @ x` calls `outer`, and autograd would decompose it before vmap sees it.
    """
    is_plain = a.dim() == b.dim() == 1 and a.dtype == b.dtype and a.is_floating_point()
    is_large = (
        is_plain
        and is_factoring()
        and len(a) * len(b) >= max(SMALLEST, _LEAST_SAVED // _examples())
    )
    if not (is_large and is_gradient_wrapper(b) and is_batched(a) and is_batched(b)):
        return NotImplemented
    with no_autocast():
        return a[:, None].mm(b[None])


@factoring_rule("embedding_dense_backward")
def _table_gradient(
    level: Level, op: Op, grad: Tensor, indices: Tensor, count: int, padding: int, scales: bool
) -> Any:
    width = grad.shape[-1]
    if scales or not _applies(count * width, grad):
        return NotImplemented
    examples = ExampleDim(grad, indices)
    ids, rows = examples.rows(indices.reshape(-1)).long(), examples.rows(grad.reshape(-1, width))
    rows = rows if padding < 0 else rows.masked_fill((ids == padding)[..., None], 0)
    starts = torch.arange(examples.count, device=ids.device)[:, None] * count

    def block_of(rows: Tensor, places: Tensor, *_: Any) -> MatrixSum:
        return MatrixSum((count, width), [SparseRows(places % count, _private_copy(rows))])

    height = examples.count * count
    tables = caught(op, (rows, ids + starts, height, -1, False), (height, width), block_of)
    return examples.wrap(tables, (count, width))


def _patches(x: Tensor, kernel: Sequence[int], stride: Any, padding: Any, dilation: Any) -> Tensor:
    """Unfold (examples, images, channels, *size) into (examples, filter entries, positions)."""
    dims = len(kernel)
    x = torch.constant_pad_nd(x, [amount for amount in padding[::-1] for _ in range(2)])
    for dim, (size, step, gap) in enumerate(zip(kernel, stride, dilation, strict=True), 3):
        x = x.unfold(dim, (size - 1) * gap + 1, step)[..., ::gap]
    x = x.permute(0, 2, *range(3 + dims, 3 + 2 * dims), 1, *range(3, 3 + dims))
    return x.reshape(len(x), x.shape[1] * math.prod(kernel), -1)


@factoring_rule("convolution_backward")
def _filter_gradient(
    level: Level, op: Op, grad: Tensor, x: Tensor, weight: Tensor, *rest: Any
) -> Any:
    _, *steps, is_transposed, _, groups, wanted = rest
    if (
        not wanted[1]
        or is_transposed
        or is_batched(weight)
        or not _applies(weight.numel(), grad, x)
    ):
        return NotImplemented
    others = [wanted[0], False, wanted[2]]
    of_x, _, of_bias = op(grad, x, weight, *rest[:-1], others) if any(others) else [None] * 3
    kernel = weight.shape[2:]
    steps = [[*values] * (len(kernel) // len(values)) for values in steps]
    examples = ExampleDim(grad, x)
    left = examples.rows(grad).transpose(1, 2).flatten(2)
    right = _patches(examples.rows(x), kernel, *steps).mT
    if groups == 1:
        rows = _product(left, right)
    else:
        # Each group has its own product. Those are small, so they are computed in full.
        left, right = (t.unflatten(1, (groups, -1)).flatten(0, 1) for t in (left, right.mT))
        shape = (len(left), left.shape[1], right.shape[1])

        def block_of(left: Tensor, right: Tensor) -> MatrixSum:
            matrices = torch.bmm(widened(left), widened(right)).view(-1, len(weight), shape[2])
            return MatrixSum((len(weight), shape[2]), [full(matrices)])

        rows = caught(aten.bmm.default, (left, right.mT), shape, block_of)
    return of_x, examples.wrap(rows, weight.shape), of_bias
