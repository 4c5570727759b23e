"""Keeps type promotion as in a loop: a 0-dim tensor has low priority, but loses that if batched.

These rules sit on very common ops, so they are under a dispatch key that `watch.traits` can leave
off. A trace cannot switch that key on, so it gets those that it can use as ordinary kernels.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from treevmap.compat.devices import autocast_is_on
from treevmap.compat.operators import BATCHED, Op, aten_op
from treevmap.compat.transforms import innermost_vmap, is_batched, level_of
from treevmap.core.frame import current_frame
from treevmap.core.installs import RULES, TRACED_RULES
from treevmap.core.kernels import override
from treevmap.core.switches import DTYPES, add_switched_kernel
from treevmap.watch.traits import Trait

_FULL_FLOATS = (torch.float32, torch.float64)
_HALVES = (torch.float16, torch.bfloat16)
_PROMOTING = """
    eq.Tensor ne.Tensor lt.Tensor le.Tensor gt.Tensor ge.Tensor where.self clamp.Tensor
    clamp_min.Tensor clamp_max.Tensor addcmul addcdiv lerp.Tensor clamp_min_.Tensor
    clamp_max_.Tensor gcd_ lcm_ bitwise_left_shift_.Tensor bitwise_right_shift_.Tensor
"""
_BITWISE = "bitwise_and_.Tensor bitwise_or_.Tensor bitwise_xor_.Tensor"
_SCALING = "mul.Tensor mul_.Tensor div.Tensor div_.Tensor div.Tensor_mode floor_divide"
_ON_FLOATS = "atan2 copysign.Tensor xlogy.Tensor ldexp.Tensor special_xlog1py special_zeta"


def promoted(values: Sequence[Any]) -> list[Any]:
    """`values`, with the 0-dim tensors cast to the dtype that one example computes in."""
    tensors = [v for v in values if isinstance(v, Tensor) and v.dtype is not torch.bool]
    scalars = [tensor for tensor in tensors if not tensor.dim()]
    if not scalars:
        return list(values)
    dtype = functools.reduce(torch.promote_types, [scalar.dtype for scalar in scalars])
    if full := [tensor.dtype for tensor in tensors if tensor.dim()]:
        like = torch.empty(1, dtype=functools.reduce(torch.promote_types, full), device="meta")
        dtype = torch.result_type(like, torch.empty((), dtype=dtype, device="meta"))
    return [value.to(dtype) if any(value is s for s in scalars) else value for value in values]


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, Tensor) or not value.dim()


def _is_mapped_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.dim() and is_batched(value)


def _with_promoted_scalars(op: Op, *args: Any, **kwargs: Any) -> Any:
    values = promoted(args)
    if op.overloadpacket.__name__.endswith("_"):
        values[0] = args[0]
    is_changed = any(ours is not theirs for ours, theirs in zip(values, args, strict=True))
    return op(*values, **kwargs) if is_changed else NotImplemented


def _as_floats(op: Op, *operands: Any, **kwargs: Any) -> Any:
    """Cast ints to floats first, as torch does. vmap would give both the narrower int dtype."""
    dtype = torch.result_type(*operands)
    if dtype.is_floating_point or dtype.is_complex:
        return NotImplemented
    dtype = torch.get_default_dtype()
    return op(*[v.to(dtype) if isinstance(v, Tensor) else v for v in operands], **kwargs)


def _in_own_dtype(op: Op, tensor: Tensor, bits: Any) -> Any:
    """Cast `bits` to `tensor`'s dtype. vmap would widen a 0-dim `tensor` and write to that copy."""
    if not isinstance(bits, Tensor) or tensor.dtype is torch.bool or bits.is_floating_point():
        return NotImplemented
    return op(tensor, bits.to(tensor.dtype))


def _scaled(op: Op, tensor: Any, scale: Any, **kwargs: Any) -> Any:
    """Scale half precision in float32, as torch does. vmap would round the scalar to half first."""
    name, dtype = op.overloadpacket.__name__, torch.result_type(tensor, scale)
    if name == "div" and kwargs.get("rounding_mode") is None and dtype not in _HALVES:
        return _as_floats(op, tensor, scale, **kwargs)
    if dtype not in _HALVES or getattr(tensor, "dtype", None) != dtype or not _is_scalar(scale):
        return NotImplemented
    # For an in-place op vmap casts nothing, so only an int scale would be rounded.
    if name.endswith("_"):
        is_int = isinstance(scale, Tensor) and not scale.is_floating_point()
        return op(tensor, scale.float()) if is_int else NotImplemented
    wide = scale.float() if isinstance(scale, Tensor) else scale
    return op(tensor.float(), wide, **kwargs).to(dtype)


def _is_usual(args: Sequence[Any]) -> bool:
    """Whether no operand can be narrowed: all have one dtype, or the usual one of their kind."""
    dtypes = {getattr(arg, "dtype", None) for arg in args}
    return dtypes <= _USUAL or len(dtypes - {torch.bool}) == 1 or dtypes <= _USUAL_DOUBLES


_USUAL = {None, torch.bool, torch.int64, torch.float32}
_USUAL_DOUBLES = {None, torch.bool, torch.int64, torch.float64}


def _rules() -> Iterator[tuple[Op, Callable[..., Any]]]:
    table: dict[str, Callable[..., Any]] = {
        _PROMOTING: _with_promoted_scalars,
        _BITWISE: _in_own_dtype,
        _SCALING: _scaled,
        _ON_FLOATS: _as_floats,
    }
    for names, rule in table.items():
        yield from [(op, rule) for op in filter(None, map(aten_op, names.split()))]


def _apply(rule: Callable[..., Any], op: Op, args: Any, kwargs: Any) -> Any:
    if _is_usual(args) or not any(map(_is_mapped_scalar, args)):
        return NotImplemented
    # Note the cast: it may be in torch's own code, where the bytecode scan does not look.
    for tracer in current_frame().tracers:
        tracer.traits.found |= Trait.CASTS
    return rule(op, *args, **kwargs)


def _kernel(rule: Callable[..., Any], op: Op, *args: Any, **kwargs: Any) -> Any:
    for tracer in current_frame().tracers:
        tracer.promotions += 1
    result = _apply(rule, op, args, kwargs)
    return op(*args, **kwargs) if result is NotImplemented else result


def _is_plain_addmm(args: Any, kwargs: Any) -> bool:
    bias, left, right = args
    if kwargs or bias.dtype != left.dtype or bias.dtype not in _FULL_FLOATS or autocast_is_on():
        return False
    level = innermost_vmap()
    return level is not None and level[0] in (level_of(left), level_of(right))


def _addmm(op: Op, args: Any, kwargs: Any) -> Any:
    """torch's rule, without its product of the bias and 1, which would meet our kernel on `mul`."""
    bias, left, right = args
    return torch.add(bias, torch.mm(left, right))


@RULES.part
def _add_kernels() -> None:
    override(RULES, torch.ops.aten.addmm.default, DTYPES, _addmm, _is_plain_addmm)
    for op, rule in _rules():
        add_switched_kernel(RULES, op, DTYPES, functools.partial(_kernel, rule))


@TRACED_RULES.part
def _add_kernels_for_traces() -> None:
    """Add only the promotion rules. The others may get a Python number and could not pass it on."""
    for op in filter(None, map(aten_op, _PROMOTING.split())):
        override(TRACED_RULES, op, BATCHED, functools.partial(_apply, _with_promoted_scalars))
