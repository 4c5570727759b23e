"""Order statistics, counts and ranges."""

from typing import Any

import torch
from torch import Tensor

from treevmap.compat.operators import Op, decomposed
from treevmap.core.level import Level
from treevmap.rules.registry import raise_for_any_example, rewrite, rule

# `isin` compares each element with at most this many values. For more, sorting is cheaper.
_MOST_COMPARISONS = 32


@rule("max", "min", replaces=True)
def _extreme(level: Level, op: Op, x: Tensor) -> Any:
    """Split the gradient among ties, as a loop does. torch's rule gives it all to one of them."""
    if not x.numel() or not x.dim():
        return NotImplemented
    return x.amax() if op is torch.ops.aten.max.default else x.amin()


@rule("median", "nanmedian", replaces=True)
def _median(level: Level, op: Op, x: Tensor) -> Any:
    if not x.numel():
        return NotImplemented
    flat = x.reshape(-1).contiguous()
    found = (flat.median(0) if op is torch.ops.aten.median.default else flat.nanmedian(0)).values
    if not x.is_floating_point():
        return found
    # Ties share the gradient. The term added to `found` is zero, and only passes on the gradient.
    ties = (flat == found.detach()) & found.isfinite()
    return torch.where(
        ties.any(),
        found.detach() + torch.where(ties, flat - flat.detach(), 0).sum() / ties.sum().clamp(min=1),
        found,
    )


@rule("quantile", "quantile.scalar", "nanquantile", "nanquantile.scalar")
def _quantile(
    level: Level,
    op: Op,
    x: Tensor,
    q: Any,
    dim: int | None = None,
    keepdim: bool = False,
    **how: Any,
) -> Any:
    if dim is not None and not -max(x.dim(), 1) <= dim < max(x.dim(), 1):
        return NotImplemented
    if level.maps(q):
        # This raises for a q outside [0, 1], which the decomposition checks only for plain tensors.
        torch.zeros(1, device=q.device).gather(0, (~((q >= 0) & (q <= 1))).long().reshape(-1))
        return decomposed(op, x, q, dim, keepdim, **how)
    is_flat = dim is None or not x.dim()
    rows, place = (
        (level.rows(x.reshape(-1)), 1) if is_flat else (level.rows(x), (dim or 0) % x.dim() + 1)
    )
    q_dims = q.dim() if isinstance(q, Tensor) else 0
    result = level.wrap(op(rows, q, place, keepdim and not is_flat, **how), q_dims)
    return result.reshape((*result.shape, *[1] * x.dim())) if keepdim and is_flat else result


@rewrite("histc")
def _histc(x: Tensor, bins: int = 100, least: Any = 0, most: Any = 0) -> Any:
    if x.dtype not in (torch.float, torch.double) or bins < 1 or least > most:
        return NotImplemented
    if not x.numel():
        return torch.zeros(bins, dtype=x.dtype, device=x.device)
    flat = x.detach().reshape(-1)
    if least == most:
        # Raise as `histc` does if any example has NaN or inf.
        raise_for_any_example(lambda rows: torch.stack(rows.aminmax()).histc(1), flat)
        least, most = flat.amin(), flat.amax()
        margin = (least == most) * (least.abs() * torch.finfo(x.dtype).eps).clamp(min=1)
        least, most = least - margin, most + margin
    else:  # the kernel computes in the tensor's precision
        least, most = (torch.full((), end, dtype=x.dtype, device=x.device) for end in (least, most))
    places = ((flat - least) * bins / (most - least)).long().clamp(0, bins - 1)
    counts = torch.zeros(bins, dtype=x.dtype, device=x.device)
    return counts.scatter_add(0, places, ((flat >= least) & (flat <= most)).to(x.dtype))


@rule("isin.Tensor_Tensor", "isin.Tensor_Scalar", "isin.Scalar_Tensor")
def _isin(level: Level, op: Op, elements: Any, tested: Any, **options: Any) -> Any:
    invert = options.get("invert", False)
    if not level.maps(tested):
        return level.wrap(op(level.rows(elements), tested, invert=invert))
    if isinstance(elements, Tensor):
        tested = tested.to(torch.result_type(elements, tested))
        elements = elements.to(tested.dtype)
    tested = tested.reshape(-1)
    if not isinstance(elements, Tensor):
        found = (tested == elements).any()
    elif len(tested) <= _MOST_COMPARISONS:
        found = (elements[..., None] == tested).any(-1)
    else:
        ordered, wanted = tested.sort().values, elements.reshape(-1)
        # NaNs sort last, and would mislead the search.
        keys = ordered.nan_to_num(torch.inf, torch.inf, -torch.inf)
        places = torch.searchsorted(keys, wanted.contiguous()).clamp(max=len(ordered) - 1)
        found = (ordered[places] == wanted).reshape(elements.shape)
    return ~found if invert else found


_ENDS = ("Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")


@rewrite(*[f"linspace.{ends}" for ends in _ENDS], replaces=True)
def _linspace(start: Any, end: Any, steps: int, **options: Any) -> Any:
    tensors = [value for value in (start, end) if isinstance(value, Tensor)]
    is_complex = any(t.is_complex() for t in tensors) or complex in (type(start), type(end))
    dtype = options.get("dtype") or torch.get_default_dtype()
    if steps < 0 or is_complex or any(t.dim() for t in tensors) or not dtype.is_floating_point:
        return NotImplemented
    device = options.get("device") or tensors[0].device
    wide = torch.promote_types(dtype, torch.float32)
    start, end = (torch.as_tensor(v, dtype=wide, device=device).detach() for v in (start, end))
    if steps < 2:
        return start.expand(steps).to(dtype, copy=True)
    shares = torch.linspace(0, 1, steps, dtype=wide, device=device)
    return torch.lerp(start.expand(steps), end.expand(steps), shares).to(dtype)


@rewrite(*[f"logspace.{ends}" for ends in _ENDS], replaces=True)
def _logspace(start: Any, end: Any, steps: int, base: float = 10.0, **options: Any) -> Any:
    exponents = _linspace(start, end, steps, **options)
    return exponents if exponents is NotImplemented else base**exponents


@rule("any.dims", "all.dims", replaces=True)
def _over_no_dims(level: Level, op: Op, x: Tensor, dim: Any = None, *_: Any, **__: Any) -> Any:
    """Reduce nothing for `dim=[]`. torch's rule would reduce all dims, as `sum` does."""
    return NotImplemented if dim is None or len(dim) else op(x[None], [0])
