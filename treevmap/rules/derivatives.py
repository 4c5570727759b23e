"""Ops whose derivatives in torch are wrong, or raise, when they are differentiated again.

Most of torch's formulas for them treat a saved mean or factorization as a constant. Only where that
matters, the ops are computed from plain ops, whose derivatives are right to any order.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, linalg

from treevmap.compat.operators import Op, decomposed
from treevmap.compat.transforms import derivative_modes, is_recording, not_recording, physical
from treevmap.core.frame import current_frame
from treevmap.core.level import Level
from treevmap.rules.losses import MEAN, reduced
from treevmap.rules.registry import F, before_transforms, rewrite, rule
from treevmap.watch.storages import map_tensors, tensors_among


def modes_around(args: Iterable[object]) -> str:
    """How an op on `args` is differentiated, outermost first. "fr" is forward over reverse."""
    if not is_recording():
        return ""
    modes, outermost = derivative_modes(), current_frame().derivative
    while outermost is not None and outermost.level:
        outermost = outermost.outer
    # A later backward() adds an outer "r". Count it only over forward mode: over reverse mode
    # alone, it gives the same result as in plain autograd.
    may_train = "f" in modes and torch.is_grad_enabled()
    may_train = may_train and any(physical(t).requires_grad for t in tensors_among(args))
    return "r" + modes if outermost is not None or may_train else modes


def _twice(modes: str) -> bool:
    return len(modes) > 1


def _thrice(modes: str) -> bool:
    return len(modes) > 2


def _forward(modes: str) -> bool:
    return "f" in modes


def _over_forward(modes: str) -> bool:
    return "f" in modes[1:]


def _in_plain_ops(names: str, when: Callable[[str], bool], parts_of: str = "") -> Callable[[F], F]:
    """Registers `function(*args)` to compute the leading results of the ops in `names`.

    The op itself still runs, unseen by autograd. It checks the arguments, updates any running
    statistics, and gives the dtypes and the other results. `parts_of` names composite ops that call
    it. We decompose those ourselves, since torch's decomposition would bypass this rule.
    """

    @before_transforms(*parts_of.split())
    def take_apart(op: Op, *args: Any, **kwargs: Any) -> Any:
        return decomposed(op, *args, **kwargs) if when(modes_around(args)) else NotImplemented

    def register(function: F) -> F:
        @before_transforms(*names.split())
        def replace(op: Op, *args: Any, **kwargs: Any) -> Any:
            if not when(modes_around(args)):
                return NotImplemented
            with not_recording():
                results = op(*args, **kwargs)
            ours = function(*args, **kwargs)
            if ours is NotImplemented:
                return ours
            if isinstance(results, Tensor):
                return ours.to(results.dtype)
            ours = [ours] if isinstance(ours, Tensor) else ours
            return *(a.to(b.dtype) for a, b in zip(ours, results, strict=False)), *results[
                len(ours) :
            ]

        return function

    return register


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _standardized(x: Tensor, dims: list[int], eps: float) -> Tensor:
    centered = _wide(x) - _wide(x).mean(dims, keepdim=True)
    return centered * (centered.square().mean(dims, keepdim=True) + eps).rsqrt()


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@_in_plain_ops("layer_norm native_layer_norm", _twice)
def _layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: Any,
) -> Tensor:
    return _affine(_standardized(x, [*range(-len(shape), 0)], eps), weight, bias)


@_in_plain_ops("batch_norm native_batch_norm _native_batch_norm_legit", _twice, "instance_norm")
def _batch_norm(x: Tensor, *args: Any) -> Tensor:
    shape, (is_training, _, eps) = (-1, *[1] * (x.dim() - 2)), args[4:7]
    vectors: list[Any] = [v if v is None else v.reshape(shape) for v in args[:4]]
    weight, bias, mean, variance = vectors
    if is_training:
        return _affine(_standardized(x, [0, *range(2, x.dim())], eps), weight, bias)
    return _affine((_wide(x) - mean) * (_wide(variance) + eps).rsqrt(), weight, bias)


@_in_plain_ops("_weight_norm", lambda modes: modes not in ("", "r"))
def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(_wide(v), 2, dim))


@_in_plain_ops("_safe_softmax", _over_forward)
def _safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Attention's softmax, which gives zeros for a row whose keys are all masked."""
    is_masked = x.isneginf().all(dim, keepdim=True)
    return x.masked_fill(is_masked, 0).softmax(dim, dtype).masked_fill(is_masked, 0)


@_in_plain_ops("glu", _forward)
def _glu(x: Tensor, dim: int = -1) -> Tensor:
    values, gates = x.chunk(2, dim)
    return values * gates.sigmoid()


@_in_plain_ops("mse_loss", _twice)
def _mse_loss(x: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    return reduced(_wide(x - target).square(), reduction)


@_in_plain_ops("huber_loss", _twice)
def _huber_loss(x: Tensor, target: Tensor, reduction: int = MEAN, delta: float = 1.0) -> Tensor:
    gap = _wide(x - target)
    losses = torch.where(gap.abs() < delta, gap.square() / 2, delta * (gap.abs() - delta / 2))
    return reduced(losses, reduction)


_WITH_NORMS = """
    cosine_similarity linalg_matrix_norm.str_ord linalg_norm linalg_norm.ord_str pairwise_distance
    triplet_margin_loss
"""


@_in_plain_ops("linalg_vector_norm norm.ScalarOpt_dim", _thrice, _WITH_NORMS)
def _vector_norm(x: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False, **how: Any) -> Any:
    if p is None or not 1 < p < math.inf:
        return NotImplemented
    x = _wide(x.to(how.get("dtype") or x.dtype))
    total = (x.square() if p == 2 and not x.is_complex() else x.abs() ** p).sum(dim, keepdim)
    is_zero = total == 0  # the slope there is 0, as in torch
    return (total.masked_fill(is_zero, 1) ** (1 / p)).masked_fill(is_zero, 0)


@_in_plain_ops("_linalg_solve_ex", _over_forward, "linalg_solve linalg_solve_ex linalg_tensorsolve")
def _solve(matrix: Tensor, sides: Tensor, left: bool = True, **_: Any) -> Tensor:
    factors, pivots, _ = linalg.lu_factor_ex(matrix)
    is_vector = sides.dim() == 1 or sides.shape == matrix.shape[:-1]
    solved: Tensor = linalg.lu_solve(
        factors, pivots, sides[..., None] if is_vector else sides, left=left
    )
    return solved[..., 0] if is_vector else solved


def _factors_of_det(matrix: Tensor) -> Tensor:
    """Numbers whose product is the determinant. Each swap of rows turns a sign."""
    factors, pivots, _ = linalg.lu_factor_ex(matrix)
    is_swapped = pivots != torch.arange(1, matrix.shape[-1] + 1, device=matrix.device)
    diagonal = factors.diagonal(0, -2, -1)
    return torch.where(is_swapped, -diagonal, diagonal)


@_in_plain_ops("_linalg_det", _over_forward, "det linalg_det")
def _det(matrix: Tensor) -> Tensor:
    return math.prod(_factors_of_det(matrix).unbind(-1), start=matrix.new_ones(matrix.shape[:-2]))


@_in_plain_ops("_linalg_slogdet", _over_forward, "logdet slogdet linalg_slogdet")
def _slogdet(matrix: Tensor) -> tuple[Tensor, Tensor]:
    factors = _factors_of_det(matrix)
    return factors.sgn().prod(-1), factors.abs().log().sum(-1)


@_in_plain_ops("cholesky_inverse", _twice)
def _cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    eye = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
    inverse: Tensor = linalg.solve_triangular(factor.mH if upper else factor, eye, upper=False)
    return inverse.mH @ inverse


@_in_plain_ops("linalg_householder_product", _over_forward)
def _householder_product(vectors: Tensor, scales: Tensor) -> Tensor:
    eye = torch.eye(*vectors.shape[-2:], dtype=vectors.dtype, device=vectors.device)
    product, vectors = eye.expand(vectors.shape).clone(), vectors.tril(-1) + eye
    for i in reversed(range(scales.shape[-1])):
        vector = vectors[..., i, None]
        product = product - scales[..., i, None, None] * vector @ (vector.mH @ product)
    return product


@_in_plain_ops("triangular_solve", _forward)
def _triangular_solve(
    sides: Tensor,
    matrix: Tensor,
    upper: bool = True,
    transposes: bool = False,
    is_unit: bool = False,
) -> tuple[Tensor, Tensor]:
    used = matrix.mT if transposes else matrix
    solved = linalg.solve_triangular(used, sides, upper=upper != transposes, unitriangular=is_unit)
    return solved, matrix.expand(*solved.shape[:-2], -1, -1).clone()


@_in_plain_ops("scatter_reduce.two", _forward)
def _scatter_product(
    x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, **options: bool
) -> Any:
    """`scatter_reduce` with "prod", whose tangent in torch is always zero.

    Each slice of `source` is scattered into its own tensor of ones, and those are multiplied.
    """
    if how != "prod" or not x.dim():
        return NotImplemented
    dim, source = dim % x.dim(), source[tuple(map(slice, index.shape))]
    places, values = (t.movedim(dim, 0).unsqueeze(dim + 1) for t in (index, source))
    product = x.new_ones(len(places), *x.shape).scatter(dim + 1, places, values).prod(0)
    return product * (x if options.get("include_self", True) else x.scatter(dim, index, 1))


def _mixes_precisions(args: Sequence[object], _: object) -> bool:
    sizes = {t.element_size() for t in tensors_among(args) if t.is_floating_point()}
    return sizes == {2, 4}


@rule(
    *[f"native_{kind}_norm_backward" for kind in ("layer", "group", "batch")],
    replaces=True,
    when=_mixes_precisions,
)
def _norm_backward(level: Level, op: Op, grad: Tensor, x: Tensor, *args: Any) -> Any:
    """Autocast gives a norm layer half inputs and float32 weights, which torch's rules refuse."""
    by_x, *others = op(*map_tensors(_wide, (grad, x, *args)))
    return by_x if by_x is None else by_x.to(x.dtype), *others


@rule("native_batch_norm", replaces=True, when=_mixes_precisions)
def _mixed_batch_norm(level: Level, op: Op, x: Tensor, *args: Any) -> Any:
    """Widen a half input, since torch's rule refuses it together with float32 weights."""
    if x.element_size() != 2:
        return NotImplemented
    y, *statistics = op(_wide(x), *args)
    return y.to(x.dtype), *statistics


@rewrite("masked_select_backward", replaces=True)
def _masked_select_backward(grad: Tensor, x: Tensor, mask: Tensor) -> Tensor:
    """torch's rule is wrong if the mask is larger than `x`."""
    return grad.new_zeros(torch.broadcast_shapes(x.shape, mask.shape)).masked_scatter(mask, grad)


@rewrite("_weight_norm_interface_backward")
def _weight_norm_backward(
    grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    """Autograd calls this op, which has no rule in torch, only if backward is not recorded."""
    unit = v / norms
    along = (grad * unit).movedim(dim, 0).reshape(v.shape[dim], -1).sum(1).reshape(g.shape)
    return (g / norms * (grad - unit * along)).to(v.dtype), along.to(g.dtype)
