"""torch's random ops, in terms of a stream's words."""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from treevmap.compat.devices import widest_float
from treevmap.compat.dispatch import no_autocast, no_dispatch_modes, raw_access
from treevmap.compat.operators import (
    SAMPLE_DIRICHLET,
    SLOPE_OF_DIRICHLET,
    SLOPE_OF_GAMMA,
    Op,
    aten_op,
    decomposed_attention,
)
from treevmap.compat.replaceable import DRAW_OF_DIRICHLET
from treevmap.compat.tensors import is_true_for_all, requires_grad
from treevmap.compat.transforms import vmap_levels
from treevmap.core.errors import FILLS_SHARED, Problem
from treevmap.core.frame import current_frame
from treevmap.core.installs import RULES
from treevmap.seeds import rejection
from treevmap.seeds.splitmix import scaled, top_bits, wrapped
from treevmap.watch.interception import applying_in_calls
from treevmap.watch.random_ops import while_observing_draws

T = TypeVar("T")
Given = dict[str, Any]  # the arguments of an op, by name


class Words(Protocol):
    def values(
        self,
        shape: Sequence[int],
        device: torch.device,
        convert: Callable[[Tensor], Tensor],
        per_word: int = 1,
    ) -> Tensor: ...


class Like(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def working(self) -> "Like":
        """The same, with the float dtype to compute in, which is at least float32."""
        is_wide = self.dtype is torch.float64 or self.dtype is torch.int64
        return self._replace(dtype=widest_float(self.device) if is_wide else torch.float32)


def _like(tensor: Tensor) -> Like:
    return Like(tuple(tensor.shape), tensor.dtype, tensor.device)


def _digits(dtype: torch.dtype) -> int:
    return 1 - round(math.log2(torch.finfo(dtype).eps))


def _last_whole(dtype: torch.dtype) -> int:
    """The largest integer up to which the dtype holds all integers exactly."""
    if dtype.is_floating_point:
        return 1 << _digits(dtype)
    return 1 if dtype is torch.bool else torch.iinfo(dtype).max


def _laid_out_like(model: Tensor, values: Tensor, memory_format: Any = None) -> Tensor:
    """`values` with the strides that `empty_like(model)` would have."""
    if memory_format is None and model.is_contiguous():
        return values
    with raw_access(), no_dispatch_modes():
        meta = torch.empty_strided(model.shape, model.stride(), device="meta")
        strides = torch.empty_like(meta, memory_format=memory_format).stride()
    order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
    return values.permute(order).contiguous().movedim([*range(len(order))], order)


# ---------------------------------------------------------------- from words to numbers


def _halves(words: Tensor, bits: int) -> Tensor:
    """The last `bits` bits, at most 31, of each half of each word."""
    if current_frame().recorder is None and sys.byteorder == "little":
        halves = words.view(torch.int32)
    else:  # the same numbers, in ops that fuse
        halves = torch.stack([words, words >> 32], -1)
    return halves & ((1 << bits) - 1)


def _uniform(stream: Words, like: Like) -> Tensor:
    """Uniform in [0, 1). It takes no more bits than the dtype holds, or rounding could give 1."""
    shape, dtype, device = like
    if dtype.is_complex:
        pairs = _uniform(stream, Like((*shape, 2), dtype.to_real(), device))
        return torch.view_as_complex(pairs)
    bits, working = _digits(dtype), like.working().dtype

    def convert(words: Tensor) -> Tensor:
        whole = _halves(words, bits) if bits < 32 else top_bits(words, bits)
        return (whole.to(working) * 2.0**-bits).to(dtype)

    return stream.values(shape, device, convert, 2 if bits < 32 else 1)


def _inner(stream: Words, like: Like) -> Tensor:
    """Uniform in (0, 1), so that its logarithm is finite and not zero."""
    like = like.working()
    return _uniform(stream, like).clamp(min=2.0 ** -(_digits(like.dtype) + 1))


def _normal(stream: Words, like: Like) -> Tensor:
    shape, dtype, device = like
    if dtype.is_complex:
        pairs = _normal(stream, Like((*shape, 2), dtype.to_real(), device))
        return torch.view_as_complex(pairs * math.sqrt(0.5))
    if dtype is torch.float64:
        normal: Tensor = torch.special.ndtri(_inner(stream, like))
        return normal

    def box_muller(words: Tensor) -> Tensor:
        radius = (((top_bits(words, 32).float() + 0.5) * 2.0**-32).log() * -2).sqrt()
        angle = (words & 0xFFFFFFFF).float() * (math.tau * 2.0**-32)
        return torch.stack([radius * angle.cos(), radius * angle.sin()], -1)

    return stream.values(shape, device, box_muller, 2)


def _integers(stream: Words, like: Like, low: int, high: int) -> Tensor:
    span = high - low
    is_narrow = span <= 1 << 16  # half a word is then uniform to within 2**-15

    def convert(words: Tensor) -> Tensor:
        if is_narrow:  # a product is faster than a remainder
            words = (_halves(words, 31).long() * span) >> 31
        elif span <= 1 << 21:
            words = (top_bits(words, 42) * span) >> 42
        elif span in (1 << 63, 1 << 64):
            words = (words ^ low) & wrapped(span - 1)
        elif (1 << 63) % span <= 1 << 48:  # else a remainder would favor the small numbers
            words = top_bits(words, 63) % span
        else:
            words = scaled(words, span)
        return (words + low if low else words).to(like.dtype)

    return stream.values(like.shape, like.device, convert, 2 if is_narrow else 1)


# ---------------------------------------------------------------- ops that fill a tensor


def _affine(values: Tensor, shift: float, scale: float) -> Tensor:
    """`values * scale + shift`. As in torch, both parts of a complex number are shifted."""
    values = values if scale == 1 else values * scale
    return values + (complex(shift, shift) if values.is_complex() else shift) if shift else values


def _fill_uniform(stream: Words, like: Like, low: float = 0, high: float = 1) -> Tensor:
    values = _affine(_uniform(stream, like), low, high - low)
    if (low, high) == (0, 1) or like.dtype.is_complex:
        return values
    return values.where(values < high, low)  # rounding may give `high`, which is excluded


def _fill_random(stream: Words, like: Like, low: int = 0, high: int | None = None) -> Tensor:
    if high is None:
        high = 1 << 63 if low == -(1 << 63) else _last_whole(like.dtype) + 1
    elif like.dtype.is_floating_point:
        # Lower the largest value to one that the dtype holds, or rounding could reach `high`.
        lost = max((high - 1).bit_length() - _digits(like.dtype), 0)
        high = max((high - 1) >> lost << lost, low) + 1
    return _integers(stream, like, low, high)


def _fill_bernoulli(stream: Words, like: Like, p: float) -> Tensor:
    last = round(p * 2**31) - 1

    def convert(words: Tensor) -> Tensor:
        return (_halves(words, 31) <= last).to(like.dtype)

    return stream.values(like.shape, like.device, convert, 2)


def _fill_geometric(stream: Words, like: Like, p: float) -> Tensor:
    return (_inner(stream, like).log() / math.log1p(-p)).ceil().clamp(min=1)


def _fill_cauchy(stream: Words, like: Like, median: float, sigma: float) -> Tensor:
    return _affine(((_inner(stream, like) - 0.5) * math.pi).tan(), median, sigma)


# Each sampler, and its parameters' defaults in the order of the method, such as `Tensor.normal_`.
_FILLS: dict[str, tuple[Callable[..., Tensor], dict[str, object]]] = {
    "uniform": (_fill_uniform, {"from": 0, "to": 1}),
    "normal": (
        lambda s, like, *moments: _affine(_normal(s, like), *moments),
        {"mean": 0, "std": 1},
    ),
    "log_normal": (
        lambda s, like, *moments: _affine(_normal(s, like), *moments).exp(),
        {"mean": 1, "std": 2},
    ),
    "exponential": (lambda s, like, rate: _inner(s, like).log() * (-1 / rate), {"lambd": 1}),
    "cauchy": (_fill_cauchy, {"median": 0, "sigma": 1}),
    "geometric": (_fill_geometric, {"p": None}),
    "bernoulli": (_fill_bernoulli, {"p": None}),
    "random": (_fill_random, {"from": 0, "to": None}),
}
_FACTORIES = {"rand": "uniform", "randn": "normal", "randint": "random"}


@functools.lru_cache(256)
def _check_as_torch_does(name: str, dtype: torch.dtype, *parameters: object) -> None:
    with raw_access(), no_dispatch_modes():
        fill = getattr(torch.empty(1, dtype=dtype, device="cpu"), f"{name}_")
        fill(*parameters, generator=torch.Generator("cpu"))


def _dtype_of(given: Given) -> torch.dtype | None:
    """The dtype that the op was given. A default from its schema is an int, and not a dtype."""
    return dtype if isinstance(dtype := given.get("dtype"), torch.dtype) else None


def _filled(stream: Words, name: str, given: Given) -> Tensor:
    model = given.get("out") if given.get("self") is None else given["self"]
    dtype = _dtype_of(given) or (None if model is None else model.dtype)
    dtype = dtype or (torch.int64 if name == "random" else None)
    device = given.get("device") or (model.device if model is not None else torch.device("cpu"))
    shape = given["size"] if "size" in given else given["self"].shape
    like = Like(tuple(shape), dtype or torch.get_default_dtype(), device)
    if min(shape, default=0) < 0:
        raise RuntimeError(f"A draw cannot have the shape {list(shape)}.")
    if "high" in given:
        given = {"from": given.get("low", 0), "to": int(given["high"])}
    fill, defaults = _FILLS[name]
    parameters = [given.get(key, default) for key, default in defaults.items()]
    _check_as_torch_does(name, like.dtype, *parameters)
    return fill(stream, like, *parameters).to(like.dtype)


# ---------------------------------------------------------------- ops with tensors as parameters


def _require(holds: Tensor, what: str) -> None:
    if not (holds.is_meta or is_true_for_all(holds)):
        raise RuntimeError(f"A draw needs {what}.")


def _with_zero_gradient(values: Tensor, *parameters: Tensor) -> Tensor:
    """Tie `values` to `parameters` with a zero gradient, as torch does, so that backward works."""
    values = values.detach()
    for parameter in filter(requires_grad, parameters) if torch.is_grad_enabled() else ():
        always = torch.ones((), dtype=torch.bool, device=values.device)
        values = values.where(always, parameter.to(values.dtype))
    return values


def _bernoulli(stream: Words, given: Given) -> Tensor:
    p: Any = given.get("p", given["self"])
    if not isinstance(p, Tensor):
        return _filled(stream, "bernoulli", given)
    like = _like(given["self"])
    _check_as_torch_does("uniform", p.dtype)
    _check_as_torch_does("bernoulli", like.dtype)
    _require((p >= 0) & (p <= 1), "probabilities from 0 to 1")
    hits = _uniform(stream, like._replace(dtype=p.dtype).working()) < p.expand(like.shape)
    return _with_zero_gradient(hits.to(like.dtype), p)


def _normal_around(stream: Words, given: Given) -> Tensor:
    mean, std = given["mean"], given["std"]
    if not (tensors := [t for t in (mean, std) if isinstance(t, Tensor)]):
        return _filled(stream, "normal", given)
    _require(torch.as_tensor(std) >= 0, "a standard deviation of at least 0")
    shape = torch.broadcast_shapes(*[t.shape for t in tensors])
    like = _like(given.get("out", tensors[0]))._replace(shape=shape)
    _check_as_torch_does("normal", like.dtype)
    return _with_zero_gradient((_normal(stream, like) * std + mean).to(like.dtype), *tensors)


def _multinomial(stream: Words, given: Given) -> Tensor:
    weights, count = given["self"].detach(), given["num_samples"]
    if weights.dim() not in (1, 2) or not weights.is_floating_point() or count < 1:
        raise RuntimeError("multinomial needs floats with 1 or 2 dims, and at least one sample.")
    if weights.shape[-1] < (1 if given["replacement"] else count):
        raise RuntimeError("multinomial cannot take more samples than there are categories.")
    if "out" in given and given["out"].dtype is not torch.int64:
        raise RuntimeError("multinomial needs int64 for out=.")
    like = _like(weights := weights.to(widest_float(weights.device)))
    totals = (bounds := weights.cumsum(-1))[..., -1:]
    _require((weights >= 0) & (totals > 0) & totals.isfinite(), "finite weights, not all 0")
    if count > 1 and not given["replacement"]:  # a race with exponential waiting times
        return torch.topk(weights / -_inner(stream, like).log(), count).indices
    points = _uniform(stream, like._replace(shape=(*like.shape[:-1], count))) * totals
    if count == 1:
        return torch.sum(bounds <= points, -1, keepdim=True)
    return torch.searchsorted(bounds + torch.zeros_like(points[..., :1]), points, right=True)


def _permutation(stream: Words, given: Given) -> Tensor:
    device = given["out"].device if "out" in given else given["device"] or torch.device("cpu")
    count, dtype = given["n"], given["out"].dtype if "out" in given else _dtype_of(given)
    dtype = dtype or torch.int64
    if dtype is torch.bool or dtype.is_complex or not 0 <= count <= _last_whole(dtype) + 1:
        raise RuntimeError(f"randperm cannot make {count} different numbers of {dtype}.")
    return stream.values((count,), device, lambda words: words).argsort().to(dtype)


def _dropout(stream: Words, given: Given) -> tuple[Tensor, Tensor]:
    x, kept = given["input"], 1 - given["p"]
    if not (0 <= kept <= 1 and (x.is_floating_point() or x.is_complex())):
        raise RuntimeError("dropout needs floats, and a probability from 0 to 1.")
    mask = _laid_out_like(x, _fill_bernoulli(stream, _like(x)._replace(dtype=torch.bool), kept))
    return x * mask * (1 / kept if kept else 0), mask


def _leaky_relu(stream: Words, given: Given) -> Tensor:
    x: Tensor = given["self"]
    _check_as_torch_does("uniform", x.dtype, given["lower"], given["upper"])
    slopes = _fill_uniform(stream, _like(x), given["lower"], given["upper"]).where(x <= 0, 1)
    given["noise"].copy_(slopes)
    return (x * slopes).contiguous()


def _by_rejection(stream: Words, method: Callable[..., T], *parameters: Tensor) -> T:
    """Call `method` with a seed for each entry, since entries need different numbers of draws."""
    shape, dtype, device = _like(parameters[0])
    if not dtype.is_floating_point or any(tensor.dtype is not dtype for tensor in parameters):
        raise RuntimeError("This draw needs parameters of one floating dtype.")
    wide = [tensor.detach().to(_like(tensor).working().dtype) for tensor in parameters]
    return method(stream.values(shape, device, lambda words: words), *wide)


def _poisson(stream: Words, given: Given) -> Tensor:
    _require((rate := given["self"]) >= 0, "a rate of at least 0")
    return _with_zero_gradient(_by_rejection(stream, rejection.poisson, rate).to(rate.dtype), rate)


def _binomial(stream: Words, given: Given) -> Tensor:
    count, chance = torch.broadcast_tensors(given["count"], given["prob"])
    values = _by_rejection(stream, rejection.binomial, count, chance)
    return _with_zero_gradient(values.to(count.dtype), count, chance)


def _gamma(stream: Words, given: Given) -> Tensor:
    values = _by_rejection(stream, rejection.gamma, shape := given["self"])
    values = values.to(shape.dtype).clamp(min=torch.finfo(shape.dtype).tiny)
    if not (requires_grad(shape) and torch.is_grad_enabled()):
        return values
    return values.addcmul(shape - shape.detach(), SLOPE_OF_GAMMA(shape.detach(), values))


def _dirichlet(stream: Words, given: Given) -> Tensor:
    factor, exponent = _by_rejection(stream, rejection.gamma_in_parts, shape := given["self"])
    gammas, limits = factor * (exponent - exponent.amax(-1, True)).exp(), torch.finfo(shape.dtype)
    shares = (gammas / gammas.sum(-1, True)).to(shape.dtype)
    return shares.clamp(limits.tiny, 1 - limits.eps / 2)


@RULES.part
def _vectorize_dirichlet() -> None:
    """Replace the autograd.Function behind `Dirichlet` and `Beta`, which transforms refuse."""

    def draw(shape: Tensor) -> Tensor:
        shares: Tensor = SAMPLE_DIRICHLET(fixed := shape.detach())
        if not (requires_grad(shape) and torch.is_grad_enabled()):
            return shares
        total = fixed.sum(-1, True).expand_as(fixed)
        moved: Tensor = SLOPE_OF_DIRICHLET(shares, fixed, total) * (shape - fixed)
        return shares + moved - shares * moved.sum(-1, True)

    RULES.replace(DRAW_OF_DIRICHLET, lambda original: applying_in_calls(original, draw))


_SAMPLERS: dict[str, Callable[[Words, Given], Any]] = {
    "bernoulli": _bernoulli,
    "normal": _normal_around,
    "multinomial": _multinomial,
    "randperm": _permutation,
    "native_dropout": _dropout,
    "rrelu_with_noise": _leaky_relu,
    "poisson": _poisson,
    "binomial": _binomial,
    "_standard_gamma": _gamma,
    "_sample_dirichlet": _dirichlet,
}
_DENSE = (None, torch.strided)


def sample(stream: Words, op: Op, given: Given) -> Any:
    full_name: str = op.overloadpacket.__name__
    name = full_name.rstrip("_").removesuffix("_like").replace("normal_functional", "normal")
    if (given.get("layout") or getattr(given.get("self"), "layout", None)) not in _DENSE:
        raise NotImplementedError(f"{full_name} can only draw a dense tensor.")
    with no_autocast():
        if name in _SAMPLERS:
            values = _SAMPLERS[name](stream, given)
        elif (name := _FACTORIES.get(name, name)) in _FILLS:
            values = _filled(stream, name, given)
        else:
            text = f"with seed=, {full_name} cannot draw from the example's stream."
            raise Problem(f"{text} Draw before the map, or leave out seed=.", RuntimeError)
    if (target := given["self"] if full_name.endswith("_") else given.get("out")) is None:
        if full_name.endswith("_like"):
            return _laid_out_like(given["self"], values, given.get("memory_format"))
        return values
    if not {*vmap_levels(values)} <= {*vmap_levels(target)}:
        raise RuntimeError(FILLS_SHARED)
    return (target if target.shape == values.shape else target.resize_(values.shape)).copy_(values)


def _attention(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Decompose attention with dropout, since a fused kernel would not draw from the stream."""
    has_dropout = len(args) > 4 and args[4] > 0 and current_frame().stream is not None
    return decomposed_attention(*args, **kwargs) if has_dropout else NotImplemented


if (_op := aten_op("scaled_dot_product_attention")) is not None:
    while_observing_draws(_op, _attention)
