"""The ops that a `Factored` answers without building its dense value."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from numbers import Real
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from treevmap.compat.devices import widest_float
from treevmap.compat.dispatch import no_dispatch_modes
from treevmap.factored import forms
from treevmap.factored.forms import Form
from treevmap.factored.layout import NoFactors, order_of, strides_for
from treevmap.factored.tensor import (
    HANDLERS,
    Factored,
    Joined,
    Product,
    as_dense,
    factored,
    view_of,
)
from treevmap.factored.terms import magnitudes, nonzero

F = TypeVar("F", bound=Callable[..., Any])
aten = torch.ops.aten
_KNOWN = (Factored, Tensor, nn.Parameter)


def _handles(*ops: Any) -> Callable[[F], F]:
    def register(handler: F) -> F:
        HANDLERS.update(dict.fromkeys(ops, handler))
        return handler

    return register


def _require(condition: object) -> None:
    if not condition:
        raise NoFactors


def _without(values: Sequence[int], dims: Collection[int]) -> list[int]:
    return [value for index, value in enumerate(values) if index not in dims]


def _strided(x: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    if type(x) is Factored and x.content() is not None:
        return view_of(x.product, shape, strides, x.device)
    return (x.dense() if type(x) is Factored else x).as_strided(shape, strides)


def _broadcast(*tensors: Tensor) -> list[Tensor]:
    """Broadcast to one shape. A `Factored` whose dense value is built becomes a plain tensor."""
    ndim = max(x.dim() for x in tensors)
    shapes = [(1,) * (ndim - x.dim()) + x.shape for x in tensors]
    shape = [*map(max, zip(*shapes, strict=True))]
    found = []
    for x, own in zip(tensors, shapes, strict=True):
        _require(type(x) in _KNOWN and not x.is_complex() and x.layout is torch.strided)
        _require(all(size in (1, whole) for size, whole in zip(own, shape, strict=True)))
        strides = (0,) * (ndim - x.dim()) + x.stride()
        found.append(_strided(x, shape, [s * (n > 1) for s, n in zip(strides, own, strict=True)]))
    _require(any(type(x) is Factored for x in found))
    return found


def _order(x: Tensor) -> Sequence[int] | None:
    return order_of(x.shape, x.stride())


# ---------------------------------------------------------------- views and copies


@_handles(
    *(aten.view.default, aten._unsafe_view.default, aten.detach.default, aten.alias.default),
    *(aten.transpose.int, aten.permute.default, aten.t.default, aten.expand.default),
    *(aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
    aten.slice.Tensor,
)
def _view(op: Any, x: Factored, *args: Any, implicit: bool = False) -> Any:
    arguments = [tuple(arg) if isinstance(arg, list) else arg for arg in args]
    shape, strides = _layout_after(op, x.shape, x.stride(), *arguments)
    layout = x.product, shape, strides, x.device, int(x.storage_offset())
    _require(shape.numel() >= x.numel())
    if x.is_inference() == torch.is_inference_mode_enabled():
        return view_of(*layout)
    # A view must be an inference tensor exactly if its base is one.
    with torch.inference_mode(x.is_inference()):
        return view_of(*layout)


@functools.lru_cache(4096)
def _layout_after(
    op: Any, shape: Sequence[int], strides: Sequence[int], *args: Any
) -> tuple[torch.Size, Sequence[int]]:
    with no_dispatch_modes():
        shell = op(torch.empty_strided(shape, strides, device="meta"), *args)
    return shell.shape, shell.stride()


@_handles(aten.select.int)
def _example(op: Any, x: Factored, dim: int, index: int) -> Any:
    """Selects one example's values, as auto mode does when it drops the other rows."""
    count = x.shape[dim := dim % x.dim()]
    _require(-count <= index < count > 1 and count * x.stride(dim) == x.product.size)
    values = x.product.example(index % count, count)
    return values.as_strided(_without(x.shape, [dim]), _without(x.stride(), [dim]))


@_handles(aten.index_select.default)
def _examples(op: Any, x: Any, dim: int, rows: Tensor) -> Any:
    _require(type(x) is Factored and rows.dim() == 1 and len(rows) > 1)
    dim %= x.dim()
    if (cut := _cut_of([x])) is not None:
        _require(dim != cut[0])
        return _cat(op, [op(piece, dim, rows) for piece in _pieces(x, *cut)], cut[0])
    shape = (*x.shape[:dim], len(rows), *x.shape[dim + 1 :])
    return factored(forms.picked(x.form(), dim, rows.long()), shape, x.dtype)


@_handles(aten.clone.default, aten._to_copy.default)
def _copy(op: Any, x: Factored, memory_format: Any = None, dtype: Any = None, **rest: Any) -> Any:
    """Copy or widen the factors. A narrowing cast must round the dense value.

    Otherwise `g - g.half()` would be zero.
    """
    dtype, keeps_order = dtype or x.dtype, memory_format in (None, torch.preserve_format)
    _require(dtype.is_floating_point and torch.promote_types(x.dtype, dtype) == dtype)
    _require((rest.get("device") or x.device) == x.device and not rest.get("pin_memory"))
    _require(keeps_order or memory_format == torch.contiguous_format)
    if (cut := _cut_of([x])) is not None:
        return _cat(op, [piece.to(dtype) for piece in _pieces(x, *cut)], cut[0])
    return factored(x.form(), x.shape, dtype, _order(x) if keeps_order else None)


# ---------------------------------------------------------------- gradients side by side


@_handles(aten.cat.default)
def _cat(op: Any, parts: Sequence[Tensor], dim: int = 0) -> Any:
    first = parts[0]
    _require(all(type(part) in _KNOWN for part in parts) and first.dim() > 1)
    dim = dim + first.dim() * (dim < 0)
    kinds = {(part.dim(), part.dtype, part.device, *_without(part.shape, [dim])) for part in parts}
    if dim != first.dim() - 1 or len(kinds) > 1 or not all(part.numel() for part in parts):
        return torch.cat([*map(as_dense, parts)], dim)
    pieces = [
        part.clone(memory_format=torch.contiguous_format).view(-1, part.shape[-1]) for part in parts
    ]
    shape = (*first.shape[:-1], sum(part.shape[-1] for part in parts))
    product = Product(Joined(pieces), math.prod(shape), first.dtype)
    return view_of(product, shape, strides_for(shape), first.device)


def _cut_of(tensors: Sequence[Tensor]) -> tuple[int, list[int]] | None:
    """The dim and the widths of the pieces of the first tensor that came from `cat`, if any did."""
    for x in tensors:
        if type(x) is Factored and isinstance(content := x.content(), Joined):
            widths = [piece.shape[1] for piece in content.pieces]
            dims = [*zip(x.shape, x.stride(), strict=True)]
            _require((sum(widths), 1) in dims)
            return dims.index((sum(widths), 1)), widths
    return None


def _pieces(x: Tensor, dim: int, widths: list[int]) -> Sequence[Tensor]:
    if type(x) is not Factored:
        return torch.split(x, widths, dim)
    _require(_cut_of([x]) == (dim, widths))
    content, found = x.content(), []
    assert isinstance(content, Joined)
    for piece, width in zip(content.pieces, widths, strict=True):
        shape, strides = [*x.shape], [step // sum(widths) * width for step in x.stride()]
        shape[dim], strides[dim] = width, 1
        found.append(_strided(piece, shape, strides))
    return found


def _by_pieces(
    work: Callable[..., Tensor], tensors: Sequence[Tensor], cut: tuple[int, list[int]]
) -> list[Tensor]:
    return [work(*pieces) for pieces in zip(*[_pieces(x, *cut) for x in tensors], strict=True)]


# ---------------------------------------------------------------- entry by entry


def _operands(a: Any, b: Any) -> tuple[list[Tensor], torch.dtype]:
    """Both as tensors of one shape, and the dtype of their product."""
    with no_dispatch_modes():  # `result_type` needs no values
        dtype, device = torch.result_type(a, b), (a if type(a) is Factored else b).device
    _require(dtype.is_floating_point)
    pair = [
        torch.full((), float(x), dtype=widest_float(device), device=device)
        if isinstance(x, Real)
        else x.to(device)
        if type(x) is Tensor and not x.dim()
        else x
        for x in (a, b)
    ]
    _require(pair[0].device == pair[1].device)
    return _broadcast(*pair), dtype


@_handles(aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar)
def _times(op: Any, a: Any, b: Any) -> Any:
    (a, b), dtype = _operands(a, b)
    if (cut := _cut_of([a, b])) is not None:
        plain = op.overloadpacket.Tensor
        return _cat(op, _by_pieces(lambda x, y: plain(x, y).to(dtype), (a, b), cut), cut[0])
    divides = op.overloadpacket is aten.div
    x, other = (a, b) if type(a) is Factored else (b, a)
    _require(not divides or type(b) is Tensor)
    if type(other) is Factored:
        return factored(x.form().times(other.form()), x.shape, dtype, _order(x))
    return factored(forms.times(x.form(), other, dtype, divides), x.shape, dtype, _order(x))


@_handles(aten.neg.default)
def _negative(op: Any, x: Factored) -> Any:
    return _times(aten.mul.Scalar, x, -1)


@_handles(aten.pow.Tensor_Scalar)
def _square(op: Any, x: Factored, exponent: Any) -> Any:
    _require(isinstance(exponent, Real) and exponent == 2)
    return _times(aten.mul.Tensor, x, x)


@_handles(aten.add.Tensor, aten.sub.Tensor)
def _plus(op: Any, a: Any, b: Any, alpha: Any = 1) -> Any:
    if isinstance(a, Real) or isinstance(b, Real):  # Python's `sum` starts with 0
        x, number = (a, b) if isinstance(b, Real) else (b, a)
        _require(number == 0 and x is a)
        return _copy(op, x)
    (a, b), dtype = _operands(a, b)
    if (cut := _cut_of([a, b])) is not None:
        return _cat(op, _by_pieces(functools.partial(op, alpha=alpha), (a, b), cut), cut[0])
    _require(type(a) is type(b))
    alpha = alpha if op is aten.add.Tensor else -alpha
    b = b if alpha == 1 else _times(aten.mul.Scalar, b, alpha)
    return factored(forms.plus(a.form(), b.form()), a.shape, dtype, _order(a))


@_handles(aten.mul_.Tensor, aten.mul_.Scalar, aten.div_.Tensor, aten.div_.Scalar)
@_handles(aten.neg_.default, aten.pow_.Scalar, aten.add_.Tensor, aten.sub_.Tensor)
def _in_place(op: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    _require(type(x) is Factored and x.content() is not None and _order(x) is not None)
    twins = getattr(aten, op.overloadpacket.__name__.rstrip("_"))
    twin = getattr(twins, "Tensor_Scalar" if twins is aten.pow else op.__name__.partition(".")[2])
    result = HANDLERS[twin](twin, x, *args, **kwargs)
    _require(type(result) is Factored and result.dtype == x.dtype and result.shape == x.shape)
    _require(x.numel() == x.product.size and _order(result) == _order(x))
    x.product.content = result.product.content
    return x


# ---------------------------------------------------------------- sums


def _contracted(tensors: Sequence[Tensor], dims: Collection[int], dtype: torch.dtype) -> Tensor:
    """The product of one or two tensors of one shape, summed over `dims`."""
    shape, lazy = _without(tensors[0].shape, dims), [x for x in tensors if type(x) is Factored]
    if (cut := _cut_of(tensors)) is not None:
        working = dtype if dtype.itemsize >= 4 else torch.float32
        sums = _by_pieces(lambda *pieces: _contracted(pieces, dims, working), tensors, cut)
        if cut[0] in dims:
            return functools.reduce(torch.add, sums).to(dtype)
        return torch.cat(sums, len(_without(range(cut[0]), dims))).to(dtype)
    if not lazy:  # a piece that was dense all along, such as a bias's gradient
        every = [*range(tensors[0].dim())]
        pairs = [item for x in tensors for item in (_unexpanded(x).to(dtype), every)]
        return torch.einsum(*pairs, _without(every, dims)).expand(shape).contiguous()
    weights = tuple(forms.part_of(x) for x in tensors if type(x) is not Factored)
    form = functools.reduce(Form.times, [x.form() for x in lazy]).times(Form(weights=weights))
    result = forms.contracted(form, dims, dtype)
    if isinstance(result, Form):
        return factored(result, shape, dtype)
    return result.reshape(shape).contiguous()


def _unexpanded(x: Tensor) -> Tensor:
    return x[tuple(slice(None if stride else 1) for stride in x.stride())]


def _reduced(x: Tensor, dims: Sequence[int] | None) -> set[int]:
    found = {dim % x.dim() for dim in dims or range(x.dim()) if -x.dim() <= dim < x.dim()}
    _require(not dims or len(found) == len(dims))  # let torch raise its own error
    return found


def _with_dims(result: Tensor, x: Tensor, dims: Collection[int], keepdim: bool) -> Tensor:
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    return result.view(shape) if keepdim else result


@_handles(aten.sum.dim_IntList, aten.sum.default, aten.mean.dim, aten.mean.default)
def _sum(op: Any, x: Factored, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    dims, dtype = _reduced(x, dims), dtype or x.dtype
    _require(dtype.is_floating_point and x.content() is not None)
    if op.overloadpacket is aten.mean:
        x = _times(aten.div.Scalar, x, math.prod(x.shape[dim] for dim in dims))
    return _with_dims(_contracted([x], dims, dtype), x, dims, keepdim)


@_handles(aten.linalg_vector_norm.default, aten.norm.ScalarOpt_dim)
def _norm(
    op: Any, x: Factored, order: Any = 2, dims: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    dims, dtype = _reduced(x, dims), dtype or x.dtype
    _require(order == 2 and dtype.is_floating_point and x.content() is not None)
    if x.dtype is torch.float64 and _is_extreme(x):  # no wider dtype could hold the squares
        unit = nonzero(magnitudes(x.dense(), tuple(dims)))
        norms = unit * torch.linalg.vector_norm(x.dense() / unit, 2, [*dims], keepdim=True)
        return norms.to(dtype).view(norms.shape if keepdim else _without(x.shape, dims))
    squares = _contracted([x, x], dims, widest_float(x.device))
    return _with_dims(squares.sqrt().to(dtype), x, dims, keepdim)


def _is_extreme(x: Tensor) -> bool:
    content = x.content() if type(x) is Factored else None
    if isinstance(content, Joined):
        return any(map(_is_extreme, content.pieces))
    return content is not None and content.is_extreme()


@_handles(aten.bmm.default, aten.mm.default, aten.mv.default, aten.dot.default)
def _matrix_product(op: Any, a: Tensor, b: Tensor) -> Any:
    ranks = {aten.bmm.default: (3, 3), aten.mm.default: (2, 2), aten.mv.default: (2, 1)}
    _require((a.dim(), b.dim()) == ranks.get(op, (1, 1)) and a.dtype == b.dtype)
    _require(a.device == b.device and a.numel() and b.numel())
    _require(a.shape[-1] == b.shape[-min(2, b.dim())] and a.shape[:-2] == b.shape[:-2])
    inner = a.dim() - 1
    if b.dim() > 1:  # as (batch, rows, inner, columns)
        a = _strided(a, (*a.shape, 1), (*a.stride(), 0))
        b = _strided(b, (*b.shape[:-2], 1, *b.shape[-2:]), (*b.stride()[:-2], 0, *b.stride()[-2:]))
    return _contracted(_broadcast(a, b), {inner}, a.dtype)
