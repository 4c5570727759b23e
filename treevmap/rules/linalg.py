"""Matrix ops. To avoid copying a shared matrix, the examples become columns of the other side."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from treevmap.compat.operators import Op
from treevmap.compat.transforms import level_of
from treevmap.core.level import Level
from treevmap.rules.dtypes import promoted
from treevmap.rules.registry import (
    decomposition,
    raise_as_one_example,
    rewrite,
    rule,
    rule_on_demand,
)


def _is_thin(left: Tensor, right: Tensor) -> bool:
    """Whether folding pays: it copies `right` and the result, so `left` must be the larger part."""
    rows, inner, columns = *left.shape[-2:], right.shape[-1]
    return columns * (rows + inner) <= rows * inner or columns == 1


def _may_gain(args: Sequence[Tensor], _: object) -> bool:
    left, right = args
    are_matrices = level_of(left) < level_of(right) and left.dim() == right.dim() == 2
    return are_matrices and _is_thin(left, right)


@rule_on_demand("mm", when=_may_gain)
@rule_on_demand("bmm", when=lambda args, _: level_of(args[0]) != level_of(args[1]))
def _product(level: Level, op: Op, left: Tensor, right: Tensor) -> Any:
    ndim = 2 if op is torch.ops.aten.mm.default else 3
    if left.dim() != ndim or right.dim() != ndim:
        return NotImplemented
    if not level.maps(left):
        if _is_thin(left, right):
            return level.unfold(op(level.fold(right.mT, -2), left.mT), -2).mT.contiguous()
    elif ndim == 3 and not level.maps(right):
        return level.unfold(op(level.fold(left, 1), right), 1).contiguous()
    return NotImplemented


def _solved(
    level: Level, solve: Callable[..., Any], factors: Sequence[Tensor], sides: Tensor, left: bool
) -> Any:
    """`solve(*factors, sides)`, whose first result has the shape of `sides`.

    The first factor is the matrix, and any other is a vector for each matrix.
    """
    matrix = factors[0]
    if matrix.dim() < 2 or sides.dim() < 2:
        raise RuntimeError("vmap: a solver needs matrices, but one example has under 2 dims.")
    shape = torch.broadcast_shapes(matrix.shape[:-2], sides.shape[:-2])
    sides = sides.expand(*shape, *sides.shape[-2:])
    # torch's own broadcasting of LU factors gives wrong results, so they are expanded here.
    factors = [f.expand(*shape, *f.shape[matrix.dim() - 2 :]) for f in factors]
    if not any(map(level.maps, factors)):
        dim = -1 if left else -2
        results = solve(*factors, level.fold(sides, dim))
        if isinstance(results, Tensor):
            return level.unfold(results, dim)
        return level.unfold(results[0], dim), *results[1:]
    results = solve(*map(level.rows, factors), level.rows(sides))
    return level.wrap(results) if isinstance(results, Tensor) else tuple(map(level.wrap, results))


@rule("linalg_solve_triangular", replaces=True)
def _solve_triangular(level: Level, op: Op, matrix: Tensor, sides: Tensor, **options: Any) -> Any:
    solve = functools.partial(op, **options)
    return _solved(level, solve, [matrix], sides, options.get("left", True))


@rule("cholesky_solve", "triangular_solve", replaces=True)
def _solve_sides_first(level: Level, op: Op, sides: Tensor, matrix: Tensor, *flags: bool) -> Any:
    return _solved(level, lambda matrix, sides: op(sides, matrix, *flags), [matrix], sides, True)


@rule("linalg_lu_solve", "linalg_ldl_solve", replaces=True)
def _solve_factored(
    level: Level, op: Op, factors: Tensor, pivots: Tensor, sides: Tensor, **options: Any
) -> Any:
    def solve(factors: Tensor, pivots: Tensor, sides: Tensor) -> Any:
        # The kernel uses the stride of this dim even if its size is 1, so reset the strides.
        if factors.shape[-3:-2] == (1,):
            factors = factors.mT.clone(memory_format=torch.contiguous_format).mT
        return op(factors, pivots.contiguous(), sides, **options)

    return _solved(level, solve, [factors, pivots], sides, options.get("left", True))


@rule("_linalg_solve_ex", replaces=True)
def _solve(level: Level, op: Op, matrix: Tensor, sides: Tensor, **options: Any) -> Any:
    is_vector = sides.dim() == 1 or sides.shape == matrix.shape[:-1]
    left = options.get("left", True)
    if level.maps(matrix) or matrix.dim() < 2 or not sides.dim() or (is_vector and not left):
        return NotImplemented
    sides = sides[..., None] if is_vector else sides
    # With fewer dims than `matrix`, torch may read `sides` as a batch of vectors.
    sides = sides[(None,) * (matrix.dim() - sides.dim())]
    dim = -1 if left else -2
    result, *factors = op(matrix, level.fold(sides, dim), **options)
    result = level.unfold(result, dim)
    return result[..., 0] if is_vector else result, *factors


@rule("linalg_lu", "ormqr")
def _over_leading_dims(level: Level, op: Op, *args: Any, **kwargs: Any) -> Any:
    if args[0].dim() < 2:
        return NotImplemented
    results = op(*[level.rows(arg) if isinstance(arg, Tensor) else arg for arg in args], **kwargs)
    return level.wrap(results) if isinstance(results, Tensor) else tuple(map(level.wrap, results))


@rule("triu", "tril", replaces=True)
def _needs_a_matrix(level: Level, op: Op, matrix: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Raise for fewer than 2 dims. torch's rule would treat the batch dim as a matrix dim."""
    return raise_as_one_example(op, matrix) if matrix.dim() < 2 else NotImplemented


@rewrite("linalg_pinv.atol_rtol_tensor", replaces=True)
def _pinv(matrix: Tensor, **tolerances: Any) -> Any:
    """Handle an empty matrix. With a mapped tolerance, torch's rule would drop the batch dim."""
    return NotImplemented if matrix.numel() else matrix.mT.clone()


@rewrite("block_diag", replaces=True)
def _block_diag(blocks: Sequence[Tensor]) -> Any:
    if any(block.dim() > 2 for block in blocks):
        return NotImplemented
    blocks = [torch.atleast_2d(block) for block in promoted(blocks)]
    width, start, rows = sum(block.shape[1] for block in blocks), 0, []
    for block in blocks:
        rows.append(torch.constant_pad_nd(block, (start, width - start - block.shape[1])))
        start += block.shape[1]
    return torch.cat(rows)


@decomposition("bilinear")
def _bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if weight.dim() != 3 or a.shape[:-1] != b.shape[:-1] or b.shape[-1:] != weight.shape[2:]:
        return NotImplemented
    half = torch.nn.functional.linear(a, weight.mT.flatten(0, 1))
    result = (half.unflatten(-1, (len(weight), b.shape[-1])) * b[..., None, :]).sum(-1)
    return result if bias is None else result + bias


@decomposition("pdist")
def _pdist(points: Tensor, p: float = 2) -> Any:
    if points.dim() != 2 or p < 0 or not points.numel():
        return NotImplemented
    first, second = torch.triu_indices(len(points), len(points), 1, device=points.device)
    return torch.cdist(points, points, p, "donot_use_mm_for_euclid_dist")[first, second]
