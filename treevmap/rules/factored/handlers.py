"""The ops that a `Factored` answers without building its dense value."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, TypeVar

import torch
from torch import Tensor

from treevmap.compat.dispatch import no_dispatch_modes
from treevmap.rules.factored.tensor import HANDLERS, Factored, Product, side_by_side, view_of
from treevmap.rules.factored.terms import Block, full, widened

F = TypeVar("F", bound=Callable[..., Any])
aten = torch.ops.aten


def _handles(*ops: Any) -> Callable[[F], F]:
    def register(handler: F) -> F:
        HANDLERS.update(dict.fromkeys(ops, handler))
        return handler

    return register


def _linear(value: Any) -> int | None:
    """The dim of the examples, if `value` is still a plain sum of terms."""
    return value.row_dim() if isinstance(value, Factored) and value.product.is_linear() else None


def _like(x: Factored, blocks: Sequence[Block], **how: Any) -> Factored:
    return view_of(Product(blocks, x.dtype, **how), x.shape, x.stride())


def _layout(x: Tensor) -> list[tuple[int, int]]:
    return [
        (size, stride if size > 1 else 0) for size, stride in zip(x.shape, x.stride(), strict=True)
    ]


def _without(values: Sequence[int], dim: int) -> list[int]:
    return [value for index, value in enumerate(values) if index != dim]


# ---------------------------------------------------------------- bookkeeping


@_handles(
    *(aten.view.default, aten._unsafe_view.default, aten.detach.default, aten.alias.default),
    *(aten.transpose.int, aten.permute.default, aten.t.default, aten.expand.default),
    *(aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
)
def _view(op: Any, x: Factored, *args: Any, **kwargs: Any) -> Any:
    with no_dispatch_modes():
        shell = op(torch.empty_strided(x.shape, x.stride(), device="meta"), *args, **kwargs)
    return view_of(x.product, shell.shape, shell.stride(), int(x.storage_offset()))


@_handles(aten.select.int)
def _example(op: Any, x: Factored, dim: int, index: int) -> Any:
    """Selects one example's values, as auto mode does when a run goes on alone."""
    is_example = x.product.count > 1 and dim == x.dim_of_examples()
    values = x.product.example(index % x.product.count) if is_example else None
    if values is None:
        return NotImplemented
    return values.as_strided(_without(x.shape, dim), _without(x.stride(), dim))


def _in_order(x: Factored) -> Sequence[Block] | None:
    """The blocks of a contiguous copy of `x`."""
    if _linear(x) != 0:
        return None
    if x.is_contiguous():
        return x.product.blocks
    block, *others = x.product.blocks
    is_transposed = x.dim() == 3 and x.shape[:0:-1] == block.shape and x.stride(1) == 1
    turned = block.transposed() if is_transposed and not others else None
    return None if turned is None else [turned]


def _contiguous(blocks: Sequence[Block], like: Tensor, shape: Sequence[int]) -> Factored:
    with no_dispatch_modes():
        strides = torch.empty(shape, device="meta").stride()
    return view_of(Product(blocks, like.dtype), shape, strides)


@_handles(aten.clone.default)
def _clone(op: Any, x: Factored, memory_format: Any = None) -> Any:
    if memory_format in (None, torch.preserve_format) and _linear(x) is not None:
        return _like(x, x.product.blocks)
    blocks = _in_order(x) if memory_format == torch.contiguous_format else None
    return NotImplemented if blocks is None else _contiguous(blocks, x, x.shape)


@_handles(aten.cat.default)
def _cat(op: Any, parts: Sequence[Tensor], dim: int = 0) -> Any:
    first = next(part for part in parts if isinstance(part, Factored))
    count = first.product.count
    if dim not in (1, -1) or any(
        (p.dim(), len(p), p.dtype) != (2, count, first.dtype) for p in parts
    ):
        return NotImplemented
    blocks: list[Block] = []
    for part in parts:
        part_blocks = _in_order(part) if isinstance(part, Factored) else None
        dense = part.dense() if part_blocks is None and isinstance(part, Factored) else part
        blocks += part_blocks or [Block((1, part.shape[1]), [full(dense.clone()[:, None])])]
    return _contiguous(blocks, first, (count, sum(part.shape[1] for part in parts)))


# ---------------------------------------------------------------- arithmetic


def _scale_of(x: Factored, dim: int, other: Any) -> Tensor | None:
    """`other` as one number for each example, if it is that."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    if isinstance(other, Real):
        return torch.full((x.shape[dim],), float(other), dtype=dtype, device=x.device)
    if type(other) is not Tensor or other.dim() > x.dim() or other.is_complex():
        return None
    shape = [1] * (x.dim() - other.dim()) + [*other.shape]
    keeps_dtype = not other.dim() or torch.promote_types(x.dtype, other.dtype) == x.dtype
    if not keeps_dtype or other.numel() != shape[dim] or shape[dim] not in (1, x.shape[dim]):
        return None
    return other.to(x.device, dtype, copy=True).reshape(-1).expand(x.shape[dim])


def _in_base_order(x: Factored, dim: int, other: Any) -> Tensor | None:
    """`other`, if all examples share it, flat and in the order of an example's entries."""
    shape, strides = _without(x.shape, dim), _without(x.stride(), dim)
    if type(other) is not Tensor or other.dtype != x.dtype or other.dim() > x.dim():
        return None
    other = other[(None,) * (x.dim() - other.dim())]
    if _without(other.shape, dim) != shape or (other.shape[dim] > 1 and other.stride(dim)):
        return None
    order = sorted(range(len(shape)), key=lambda index: -strides[index])
    return widened(other.select(dim, 0).permute(order).reshape(-1))


def _scaled(x: Factored, scale: Tensor) -> Any:
    # Factors would misplace the NaNs of an infinite scale. On a device, asking would mean waiting.
    if scale.is_cpu and not scale.isfinite().all():
        return NotImplemented
    return _like(x, [block.scaled(scale) for block in x.product.blocks])


@_handles(aten.mul.Tensor, aten.mul.Scalar)
def _mul(op: Any, a: Any, b: Any) -> Any:
    x, other = (a, b) if isinstance(a, Factored) else (b, a)
    if (dim := _linear(x)) is None:
        return NotImplemented
    if isinstance(other, Factored):
        is_square = other.product is x.product and _layout(other) == _layout(x)
        return _like(x, x.product.blocks, is_squared=True) if is_square else NotImplemented
    if (scale := _scale_of(x, dim, other)) is not None:
        return _scaled(x, scale)
    weights = _in_base_order(x, dim, other)
    return (
        NotImplemented if weights is None else _like(x, x.product.blocks, weights=weights.clone())
    )


@_handles(aten.div.Tensor, aten.div.Scalar, aten.neg.default)
def _div(op: Any, x: Any, other: Any = -1) -> Any:
    scale = None if (dim := _linear(x)) is None else _scale_of(x, dim, other)
    return NotImplemented if scale is None else _scaled(x, 1 / scale)


@_handles(aten.pow.Tensor_Scalar)
def _pow(op: Any, x: Factored, exponent: Any) -> Any:
    is_square = isinstance(exponent, Real) and exponent == 2 and _linear(x) is not None
    return _like(x, x.product.blocks, is_squared=True) if is_square else NotImplemented


@_handles(aten.add.Tensor)
def _add(op: Any, a: Any, b: Any, alpha: Any = 1) -> Any:
    """The gradient of a weight that is used twice."""
    if (
        alpha != 1
        or _linear(a) is None
        or _linear(b) is None
        or (a.shape, a.dtype) != (b.shape, b.dtype)
    ):
        return NotImplemented
    is_alike = _layout(a) == _layout(b)
    ours, theirs = (x.product.blocks if is_alike else _in_order(x) for x in (a, b))
    if ours is None or theirs is None or [x.shape for x in ours] != [x.shape for x in theirs]:
        return NotImplemented
    pairs = zip(ours, theirs, strict=True)
    blocks = [Block(x.shape, [*x.scaled_terms(), *y.scaled_terms()]) for x, y in pairs]
    return _like(a, blocks) if is_alike else _contiguous(blocks, a, a.shape)


# ---------------------------------------------------------------- sums


def _dots(product: Product, other: Tensor) -> Tensor:
    pairs = zip(product.blocks, other.split(product.widths), strict=True)
    return torch.stack([block.dot(part.view(block.shape)) for block, part in pairs]).sum(0)


def _squared_norms(product: Product) -> Tensor:
    return torch.stack([block.squared_norms() for block in product.blocks]).sum(0)


def _reduced_dims(x: Tensor, dims: Sequence[int] | None) -> set[int]:
    return {dim % x.dim() for dim in dims or range(x.dim())}


def _per_example(x: Factored, dim: int, dims: set[int], values: Tensor, keepdim: bool) -> Tensor:
    kept = [index for index in range(x.dim()) if keepdim or index not in dims]
    return values.view([x.shape[index] if index == dim else 1 for index in kept])


def _covers_entries(x: Tensor, dim: int, dims: set[int]) -> bool:
    return dim not in dims and all(i in dims or n == 1 for i, n in enumerate(x.shape) if i != dim)


@_handles(aten.sum.dim_IntList)
def _sum(op: Any, x: Factored, dims: Any, keepdim: bool = False, dtype: Any = None) -> Any:
    dim, product, dims = x.row_dim(), x.product, _reduced_dims(x, dims)
    if dtype is not None and not dtype.is_floating_point:
        return NotImplemented
    if dim is not None and dims == {dim} and not keepdim:
        sums = [b.sum_of_squares() if product.is_squared else b.sum() for b in product.blocks]
        total = side_by_side([part.flatten() for part in sums])
        total = total if product.weights is None else total.mul_(product.weights)
        total = total.to(dtype or x.dtype)
        return total.as_strided(_without(x.shape, dim), _without(x.stride(), dim)).contiguous()
    if dim is None or product.is_linear() or not _covers_entries(x, dim, dims):
        return NotImplemented
    values = _squared_norms(product) if product.weights is None else _dots(product, product.weights)
    return _per_example(x, dim, dims, values.to(dtype or x.dtype), keepdim)


@_handles(aten.linalg_vector_norm.default, aten.norm.ScalarOpt_dim)
def _norm(
    op: Any, x: Factored, order: Any = 2, dims: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    dim, dims = _linear(x), _reduced_dims(x, dims)
    if (
        dim is None
        or order != 2
        or dtype == torch.double != x.dtype
        or not _covers_entries(x, dim, dims)
    ):
        return NotImplemented
    return _per_example(
        x, dim, dims, _squared_norms(x.product).sqrt().to(dtype or x.dtype), keepdim
    )


@_handles(aten.bmm.default)
def _dot(op: Any, a: Any, b: Any) -> Any:
    """The forms that vmap gives to a dot product with a shared vector, or with itself."""
    x, other = (a, b) if isinstance(a, Factored) else (b, a)
    if (a.shape[1], b.shape[2]) != (1, 1) or _linear(x) != 0:
        return NotImplemented
    if isinstance(other, Factored):
        if other.product is not x.product or _linear(other) != 0:
            return NotImplemented
        return _squared_norms(x.product).to(x.dtype).view(-1, 1, 1)
    shared = _in_base_order(x, 0, other.mT)
    return NotImplemented if shared is None else _dots(x.product, shared).to(x.dtype).view(-1, 1, 1)


@_handles(aten.mv.default, aten.mm.default)
def _dot_with_columns(op: Any, x: Any, other: Tensor) -> Any:
    if _linear(x) != 0 or type(other) is not Tensor or x.dtype != other.dtype:
        return NotImplemented
    columns = widened(other).T if other.dim() == 2 else widened(other)[None]
    if not 0 < len(columns) <= _MOST_QUERIES:
        return NotImplemented
    dots = [_dots(x.product, column.contiguous()) for column in columns]
    return torch.stack(dots, 1).to(x.dtype).view(len(x), *other.shape[1:])


_MOST_QUERIES = 8  # for more, one product with the dense value is as fast
