"""torch's pointwise ops, on one entry of each operand. The operands have one dtype already."""

import ctypes
import functools
import math
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from treevmap.compile.native.code import SCALARS, NoLowering, Vector


@functools.cache
def _sleef(name: str) -> int | None:
    """The address of a vector function that torch's own kernels call, where torch exports it."""
    for path in (Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"):
        if hasattr(library := ctypes.CDLL(str(path)), f"Sleef_{name}"):
            return ctypes.cast(getattr(library, f"Sleef_{name}"), ctypes.c_void_p).value
    return None


def math_call(name: str, *operands: Vector) -> Vector:
    """A function of the C library's `math.h`."""
    code, dtype = operands[0].code, operands[0].dtype
    scalar, is_double = SCALARS[dtype], dtype is torch.float64
    width = min(code.target.bits // (8 * dtype.itemsize), code.lanes)
    accuracy = {"fmod": "", "nextafter": "", "hypot": "_u05", "erfc": "_u15"}.get(name, "_u10")
    address = _sleef(f"{name}{'d' if is_double else 'f'}{width}{accuracy}")
    overflows = name in ("acosh", "asinh")  # Sleef's versions overflow long before the result does
    if address is None or overflows or not code.target.has_sleef:
        name = name if is_double else f"{name}f"
        code.declarations.add(f"declare {scalar} @{name}({', '.join([scalar] * len(operands))})")
        lanes = [", ".join(f"{scalar} {x.lane(i)}" for x in operands) for i in range(code.lanes)]
        return code.gathered([code.value(f"call {scalar} @{name}({a})") for a in lanes], dtype)
    kind, whole, parts = f"<{width} x {scalar}>", code.type_of(dtype), []
    for start in range(0, code.lanes, width):
        places = range(start, start + width)
        given = ", ".join(
            f"{kind} {code.shuffled(whole, x.name, 'poison', places)}" for x in operands
        )
        parts.append(code.value(f"call {kind} inttoptr (i64 {address} to ptr)({given}) #1"))
    while len(parts) > 1:
        pairs, kind = zip(parts[::2], parts[1::2], strict=True), f"<{width} x {scalar}>"
        width *= 2
        parts = [code.shuffled(kind, a, b, range(width)) for a, b in pairs]
    return Vector(code, parts[0], dtype)


# ---------------------------------------------------------------- exp and tanh
# Calling a library spills all vector registers, so the most common functions are inlined.


def _exp_in_parts(x: Vector) -> tuple[Vector, Vector]:
    """`q` and the int `n`, with exp(x) = (1 + q) * 2**n. It sums Taylor's series for `q`."""
    is_double = x.dtype is torch.float64
    n = (x * math.log2(math.e)).call("rint")
    high = 355 / 512 if not is_double else round(math.log(2) * 2**32) / 2**32  # n * high is exact
    low = math.log(2) - high + 2.3190468138462996e-17  # adds the rounding error of math.log(2)
    r = n.call("fmuladd", -low, n.call("fmuladd", -high, x))
    degree = 13 if is_double else 7
    series = x.like(1 / math.factorial(degree))
    for power in range(degree - 1, 1, -1):
        series = series.call("fmuladd", r, 1 / math.factorial(power))
    return (r * r).call("fmuladd", series, r), n.to(torch.int32)


def _power_of_two(n: Vector, dtype: torch.dtype) -> Vector:
    whole, bias, digits = (torch.int64, 1023, 52) if dtype is torch.float64 else (n.dtype, 127, 23)
    return (n + bias).to(whole).apply("", "shl", digits).convert("bitcast", dtype)


def _clipped(x: Vector, low: float, high: float) -> Vector:
    return x.like(high).where(x > high, x.like(low).where(x < low, x))


def exp(x: Vector) -> Vector:
    q, n = _exp_in_parts(_clipped(x, *((-746, 710) if x.dtype is torch.float64 else (-104, 89))))
    half = n.apply("", "ashr", 1)  # 2**n itself may be out of range
    return (q + 1) * _power_of_two(half, x.dtype) * _power_of_two(n - half, x.dtype)


def tanh(x: Vector) -> Vector:
    size = x.call("fabs")
    q, n = _exp_in_parts(x.like(20).where(size > 20, size) * 2)
    scale = _power_of_two(n, x.dtype)
    grown = q.call("fmuladd", scale, scale - 1)  # exp(2x) - 1, without cancellation
    return (grown / (grown + 2)).call("copysign", x)


# ---------------------------------------------------------------- arithmetic


def maximum(a: Vector, b: Vector) -> Vector:
    return a.where((a > b) | a.is_nan(), b)


def minimum(a: Vector, b: Vector) -> Vector:
    return a.where((a < b) | a.is_nan(), b)


def _clamp(x: Vector, min: Vector | None = None, max: Vector | None = None) -> Vector:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def _rounding(intrinsic: str) -> Callable[[Vector], Vector]:
    return lambda x: x.call(intrinsic) if x.dtype.is_floating_point else x


def _round(x: Vector, decimals: int = 0) -> Vector:
    if decimals:
        raise NoLowering
    return _rounding("rint")(x)


def _abs(x: Vector) -> Vector:
    return x.call("fabs") if x.dtype.is_floating_point else (-x).where(x < 0, x)


def _sign(x: Vector) -> Vector:
    return x if x.dtype is torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _signbit(x: Vector) -> Vector:
    return (x.like(1).call("copysign", x) if x.dtype.is_floating_point else x) < 0


def _truncated(a: Vector, b: Vector) -> Vector:
    """Divide ints, avoiding the CPU's traps on x / 0 and MIN / -1. `ops.pointwise` reports 0."""
    if not a.is_unsigned() and b.constant in (None, 0, -1):
        is_minus_one = b.compare("eq", -1)
        return (-a).where(is_minus_one, a / b.like(1).where(is_minus_one | b.compare("eq", 0), b))
    return a / (b if b.constant else b.like(1).where(b.compare("eq", 0), b))


def _fmod(a: Vector, b: Vector) -> Vector:
    return math_call("fmod", a, b) if a.dtype.is_floating_point else a - _truncated(a, b) * b


def _has_other_sign(rest: Vector, divisor: Vector) -> Vector:
    return rest.compare("ne", 0) & ((rest < 0) ^ (divisor < 0))


def _remainder(a: Vector, b: Vector) -> Vector:
    rest = _fmod(a, b)
    return (rest + b).where(_has_other_sign(rest, b), rest)


def _floor_divide(a: Vector, b: Vector) -> Vector:
    """Python's definition, in which `a` is the quotient times `b` plus the remainder."""
    rest = _fmod(a, b)
    step = _has_other_sign(rest, b).to(a.dtype)
    if not a.dtype.is_floating_point:
        return _truncated(a, b) - step
    nearly = (a - rest) / b - step
    whole = nearly.call("floor")
    whole = (whole + 1).where(nearly - whole > 0.5, whole)
    whole = whole.where(nearly.compare("ne", 0), a.like(0).call("copysign", a / b))
    return whole.where(b.compare("ne", 0), a / b)


def _divide(a: Vector, b: Vector, rounding_mode: str | None = None) -> Vector:
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    if not a.dtype.is_floating_point:
        return _truncated(a, b)
    return (a / b).call("trunc") if rounding_mode else a / b


def _power(a: Vector, b: Vector) -> Vector:
    exponent, one = b.constant, a.like(1)
    is_float = a.dtype.is_floating_point
    if exponent in (0, 1, 2, 3) or (not is_float and exponent in range(64)):
        return functools.reduce(operator.mul, [a] * int(exponent), one)
    if not is_float:
        raise NoLowering
    if exponent in (-1, -2):
        return one / _power(a, a.like(-exponent))
    if exponent in (0.5, -0.5):
        return a.call("sqrt") if exponent > 0 else one / a.call("sqrt")
    return math_call("pow", a, b)


def _shift(direction: str) -> Callable[[Vector, Vector], Vector]:
    """As in torch, an out-of-range count shifts out all bits. LLVM leaves that undefined."""

    def shift(a: Vector, b: Vector) -> Vector:
        last = 8 * a.dtype.itemsize - 1
        is_valid = ~((b < 0) | (b > last))
        if direction == "right" and not a.is_unsigned():
            return a.apply("", "ashr", b.where(is_valid, last))
        op = "lshr" if direction == "right" else "shl"
        return a.apply("", op, b.where(is_valid, 0)).where(is_valid, 0)

    return shift


def _scaled(b: Vector, alpha: Any) -> Vector:
    return b if getattr(alpha, "constant", alpha) == 1 else b * alpha


def _relation(name: str) -> Callable[[Vector, Vector], Vector]:
    return lambda a, b: a.compare(name, b)


_MATH = """
    acos acosh asin asinh atan atan2 atanh cos cosh erf erfc exp2 expm1 hypot lgamma log log10 log1p
    log2 nextafter sin sinh tan
"""
RELATIONS = ("eq", "ne", "lt", "le", "gt", "ge")
POINTWISE: dict[str, Callable[..., Vector]] = {
    **{name: functools.partial(math_call, name) for name in _MATH.split()},
    **{name: _relation(name) for name in RELATIONS},
    **{name: _rounding(name) for name in ("floor", "ceil", "trunc")},
    "add": lambda a, b, alpha=1: a + _scaled(b, alpha),
    "sub": lambda a, b, alpha=1: a - _scaled(b, alpha),
    "rsub": lambda a, b, alpha=1: b - _scaled(a, alpha),
    "mul": operator.mul,
    "div": _divide,
    "floor_divide": _floor_divide,
    "fmod": _fmod,
    "remainder": _remainder,
    "pow": _power,
    "neg": operator.neg,
    "abs": _abs,
    "sign": _sign,
    "sgn": _sign,
    "signbit": _signbit,
    "copysign": lambda a, b: a.call("copysign", b),
    "round": _round,
    "reciprocal": lambda x: x.like(1) / x,
    "sqrt": lambda x: x.call("sqrt"),
    "rsqrt": lambda x: x.like(1) / x.call("sqrt"),
    "exp": exp,
    "tanh": tanh,
    "sigmoid": lambda x: x.like(1) / (exp(-x) + 1),
    "maximum": maximum,
    "minimum": minimum,
    "clamp": _clamp,
    "clamp_min": maximum,
    "clamp_max": minimum,
    "relu": lambda x: maximum(x, x.like(0)),
    "isnan": Vector.is_nan,
    "where": lambda flags, a, b: a.where(flags, b),
    **dict.fromkeys(("bitwise_and", "logical_and"), operator.and_),
    **dict.fromkeys(("bitwise_or", "logical_or"), operator.or_),
    **dict.fromkeys(("bitwise_xor", "logical_xor"), operator.xor),
    **dict.fromkeys(("bitwise_not", "logical_not"), operator.invert),
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), _shift("left")),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), _shift("right")),
}
TESTS = (*RELATIONS, "isnan", "signbit")  # they compute in their operands' dtype, and give bools
DIVISIONS = ("div", "floor_divide", "fmod", "remainder")
