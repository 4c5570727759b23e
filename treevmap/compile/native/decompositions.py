"""Ops in terms of those that have a lowering, where torch's own decomposition will not do.

They are ordinary torch code for one example, which is recorded. So a Python loop is unrolled.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from treevmap.compat.operators import Op, aten_op, torchs_decomposition
from treevmap.compat.tensors import is_true_for_all
from treevmap.compile.ir import broadcast_shape

aten = torch.ops.aten
Function = Callable[..., Any]
F = TypeVar("F", bound=Function)
DECOMPOSITIONS: dict[Op, Function] = {}
_LARGEST_MATRIX = 32


def decomposes(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        DECOMPOSITIONS.update(dict.fromkeys(filter(None, map(aten_op, names)), function))
        return function

    return register


def _counting(size: int) -> Tensor:
    return torch.arange(size, device="cpu")


# ---------------------------------------------------------------- sums and products

decomposes("mv")(lambda a, x: a.mm(x[:, None])[:, 0])
decomposes("dot", "vdot")(lambda a, b: a[None].mm(b[:, None])[0, 0])
decomposes("stack")(lambda parts, dim=0: torch.cat([part.unsqueeze(dim) for part in parts], dim))
decomposes("fill.Tensor")(lambda x, value: value.to(x.dtype).expand(x.shape))
decomposes("_unsafe_view")(torch.reshape)


@decomposes("mean", "mean.dim")
def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    total = x.sum(dim, keepdim, dtype=dtype)
    return total / (x.numel() // max(total.numel(), 1))


@decomposes("var.correction")
def _variance(x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Tensor:
    wide = x.double()
    total = (wide - _mean(wide, dim, True)).square().sum(dim, keepdim)
    freedom = x.numel() // max(total.numel(), 1) - (1 if correction is None else correction)
    return total.div(max(freedom, 0)).to(x.dtype)


@decomposes("special_ndtri")
def _normal_quantile(p: Tensor) -> Tensor:
    """Formula 26.2.23 of Abramowitz and Stegun, refined by two steps of Halley's method."""
    wide = p.double()
    tail = wide.minimum(1 - wide)
    t = (-2 * tail.log()).sqrt()
    below = 1 + t * (1.432788 + t * (0.189269 + t * 0.001308))
    x: Tensor = (2.515517 + t * (0.802853 + t * 0.010328)) / below - t
    for _ in range(2):
        step = ((x * -math.sqrt(0.5)).erfc() / 2 / tail - 1) * (x * x / 2 - t * t / 2).exp()
        step = step * math.sqrt(math.tau)
        x = x - step / (1 + x * step / 2)
    x = x.where(tail != 0, -math.inf)
    return x.where(wide < 0.5, -x).to(torch.result_type(p, 1.0))


@decomposes("binary_cross_entropy")
def _binary_cross_entropy(p: Tensor, target: Tensor, *args: Any) -> Any:
    """torch's decomposition lacks the check of its kernel."""
    is_true_for_all((p >= 0) & (p <= 1) & (target >= 0) & (target <= 1))
    return torchs_decomposition(aten.binary_cross_entropy.default)(p, target, *args)


# ---------------------------------------------------------------- writes to a view


def _written_to(view: Function) -> Function:
    def scatter(x: Tensor, values: Tensor, *args: Any) -> Tensor:
        view(x := x.clone(memory_format=torch.contiguous_format), *args).copy_(values)
        return x

    return scatter


for _name, _view in {
    "select": aten.select.int,
    "slice": aten.slice.Tensor,
    "diagonal": aten.diagonal.default,
}.items():
    decomposes(f"{_name}_scatter")(_scatter := _written_to(_view))
    decomposes(f"{_name}_backward")(
        lambda grad, shape, *args, scatter=_scatter: scatter(grad.new_zeros(shape), grad, *args)
    )


# ---------------------------------------------------------------- indexing


def _not_negative(index: Tensor) -> Tensor:
    """Record a check that `index` is not negative. Ops like `gather` do not count from the end."""
    is_true_for_all(index >= 0)
    return index


def _along(dim: int, x: Tensor, index: Tensor) -> list[Tensor | None]:
    return [*[None] * (dim % x.dim()), index.reshape(-1)]


def _everywhere(dim: int, index: Tensor) -> list[Any]:
    """The indices of `gather`, for all dims."""
    ndim = index.dim()
    grids = [_counting(size).view(-1, *[1] * (ndim - 1 - d)) for d, size in enumerate(index.shape)]
    grids[dim] = _not_negative(index)
    return grids


decomposes("index_select")(
    lambda x, dim, index: aten.index(x, _along(dim, x, _not_negative(index)))
)
decomposes("embedding")(lambda table, index, *_: aten.index(table, [_not_negative(index)]))
decomposes("gather")(lambda x, dim, index, **_: aten.index(x, _everywhere(dim, index)))
decomposes("take")(lambda x, index: aten.index(x.reshape(-1), [index]))


def _scatter_with(accumulates: bool) -> Function:
    def scatter(x: Tensor, dim: int, index: Tensor, values: Any) -> Tensor:
        if isinstance(values, Tensor):
            values = values[tuple(map(slice, index.shape))]
        return x.index_put(
            _everywhere(dim, index), torch.as_tensor(values, dtype=x.dtype), accumulates
        )

    return scatter


decomposes("scatter.src", "scatter.value")(_scatter_with(False))
decomposes("scatter_add")(_scatter_with(True))


@decomposes("index_add")
def _index_add(x: Tensor, dim: int, index: Tensor, values: Tensor, alpha: Any = 1) -> Any:
    scaled = values if alpha == 1 else (values * alpha).to(x.dtype)
    return aten.index_put(x, _along(dim, x, _not_negative(index)), scaled, True)


@decomposes("index_copy")
def _index_copy(x: Tensor, dim: int, index: Tensor, values: Tensor) -> Any:
    return aten.index_put(x, _along(dim, x, _not_negative(index)), values)


@decomposes("searchsorted.Tensor")
def _search(bounds: Tensor, values: Tensor, **options: Any) -> Tensor:
    """Bisection, in the same steps as torch's kernel takes."""
    if options.get("sorter") is not None:
        bounds = bounds.gather(-1, options["sorter"])
    size, is_right = bounds.shape[-1], options.get("right") or options.get("side") == "right"
    low = torch.zeros_like(values, dtype=torch.int64)
    high = low + size
    for _ in range(size.bit_length()):
        middle = (low + high) >> 1
        place = middle.clamp(max=size - 1)
        bound = aten.index(bounds, [place]) if bounds.dim() == 1 else bounds.gather(-1, place)
        is_above, is_open = ~(bound > values if is_right else bound >= values), low < high
        low, high = (
            (middle + 1).where(is_open & is_above, low),
            middle.where(is_open & ~is_above, high),
        )
    return low.int() if options.get("out_int32") else low


decomposes("bucketize.Tensor")(lambda values, bounds, **options: _search(bounds, values, **options))


# ---------------------------------------------------------------- sorting


@decomposes("topk")
def _top(x: Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any) -> Any:
    return [part.narrow(dim, 0, k) if x.dim() else part for part in x.sort(dim, largest)]


# ---------------------------------------------------------------- small linear algebra


def _size_of(a: Tensor) -> int:
    if not 0 < a.shape[-1] == a.shape[-2] <= _LARGEST_MATRIX:
        raise NotImplementedError
    return a.shape[-1]


def _broadcast(b: Tensor, a: Tensor) -> Tensor:
    """Expand `b` to the batch dims that it and `a` broadcast to."""
    return b.expand(*broadcast_shape([a.shape[:-2], b.shape[:-2]]), *b.shape[-2:])


def _first_set(flags: Sequence[Tensor]) -> Tensor:
    """The number of the first flag that is set, counted from 1, as LAPACK reports it. Else 0."""
    info = torch.zeros_like(flags[0], dtype=torch.int32)
    for number, flag in reversed([*enumerate(flags, 1)]):
        info = info.masked_fill(flag, number)
    return info


def _swapped(a: Tensor, row: int, other: Tensor) -> Tensor:
    """`a` with two rows exchanged."""
    rows, other = _counting(a.shape[-2])[:, None], other[..., None, None]
    picked = a.gather(-2, other.expand(*a.shape[:-2], 1, a.shape[-1]))
    return picked.where(rows == row, a[..., row : row + 1, :].where(rows == other, a))


@decomposes("linalg_lu_factor_ex")
def _lu_factor(a: Tensor, pivot: bool = True, **_: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Gaussian elimination with partial pivoting."""
    pivots, are_zero = [], []
    for k in range(_size_of(a)):
        pivots.append(a[..., k:, k].abs().argmax(-1) + k)
        a = _swapped(a, k, pivots[-1])
        are_zero.append((head := a[..., k, k]) == 0)
        a[..., k + 1 :, k] /= head.masked_fill(are_zero[-1], 1)[..., None]
        a[..., k + 1 :, k + 1 :] -= a[..., k + 1 :, k : k + 1] * a[..., k : k + 1, k + 1 :]
    return a, (torch.stack(pivots, -1) + 1).int(), _first_set(are_zero)


@decomposes("linalg_solve_triangular")
def _solve_triangular(
    a: Tensor, b: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if not left:
        return _solve_triangular(a.mT, b.mT, not upper, True, unitriangular).mT
    x = _broadcast(b, a).clone()
    for k in range(_size_of(a))[:: -1 if upper else 1]:
        if not unitriangular:
            x[..., k, :] /= a[..., k, k : k + 1]
        rest = slice(0, k) if upper else slice(k + 1, None)
        x[..., rest, :] -= a[..., rest, k : k + 1] * x[..., k : k + 1, :]
    return x


@decomposes("linalg_lu_solve")
def _lu_solve(
    lu: Tensor, pivots: Tensor, b: Tensor, left: bool = True, adjoint: bool = False
) -> Tensor:
    if not left:
        return _lu_solve(lu, pivots, b.mT, True, not adjoint).mT
    x = _broadcast(b, lu)
    swaps = [*enumerate((pivots.long() - 1).unbind(-1))]
    for row, other in () if adjoint else swaps:
        x = _swapped(x, row, other)
    factors = lu.mT if adjoint else lu
    x = _solve_triangular(factors, x, upper=False, unitriangular=not adjoint)
    x = _solve_triangular(factors, x, upper=True, unitriangular=adjoint)
    for row, other in reversed(swaps) if adjoint else ():
        x = _swapped(x, row, other)
    return x


@decomposes("_linalg_solve_ex")
def _solve(a: Tensor, b: Tensor, left: bool = True, **_: Any) -> Any:
    is_vector = b.dim() == 1 or b.shape == a.shape[:-1]
    lu, pivots, info = _lu_factor(a)
    x = _lu_solve(lu, pivots, b[..., None] if is_vector else b, left)
    return x[..., 0] if is_vector else x, lu, pivots, info


@decomposes("linalg_inv_ex")
def _inverse(a: Tensor, **_: Any) -> Any:
    lu, pivots, info = _lu_factor(a)
    return _lu_solve(lu, pivots, torch.eye(a.shape[-1], dtype=a.dtype, device="cpu")), info


def _signed_diagonal(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The LU diagonal, signed so that its product is the determinant, then `lu` and the pivots."""
    lu, pivots, _ = _lu_factor(a)
    diagonal = lu.diagonal(dim1=-2, dim2=-1)
    return diagonal.where(pivots == _counting(a.shape[-1]) + 1, -diagonal), lu, pivots


@decomposes("_linalg_det")
def _determinant(a: Tensor) -> Any:
    diagonal, lu, pivots = _signed_diagonal(a)
    return diagonal.prod(-1), lu, pivots


@decomposes("_linalg_slogdet")
def _log_determinant(a: Tensor) -> Any:
    diagonal, lu, pivots = _signed_diagonal(a)
    return diagonal.sign().prod(-1), diagonal.abs().log().sum(-1), lu, pivots


@decomposes("linalg_cholesky_ex")
def _cholesky(a: Tensor, upper: bool = False, **_: Any) -> Any:
    a, have_failed = (a.mT if upper else a).clone(memory_format=torch.contiguous_format), []
    for k in range(_size_of(a)):
        have_failed.append(~(a[..., k, k] > 0))
        a[..., k:, k] /= a[..., k, k : k + 1].sqrt()
        column = a[..., k + 1 :, k]
        a[..., k + 1 :, k + 1 :] -= column[..., :, None] * column[..., None, :]
    return a.tril().mT if upper else a.tril(), _first_set(have_failed)


@decomposes("cholesky_solve")
def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mT if upper else factor
    return _solve_triangular(lower.mT, _solve_triangular(lower, b, upper=False), upper=True)
