"""Gamma, Poisson and binomial draws. Each entry repeats a step until it has a value.

A step is written once, in pointwise ops. `Repeat` runs it for the entries that are not done, and a
native kernel makes a loop of it. The tests for going on are false for NaN, so the loop always ends.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from treevmap.compat.dispatch import no_transforms
from treevmap.compat.transforms import all_rows, is_wrapped, wrap_at
from treevmap.core.frame import current_frame
from treevmap.seeds.splitmix import GAMMA, TILE, mixed, top_bits, wrapped

_LEAST_MEAN = 10  # the least mean for which Hörmann's methods hold


@dataclass(frozen=True)
class Repeat:
    """An op that repeats `step` for each entry while `going` is true, and gives the last value.

    It takes `(going, value, *state)`, all of one shape. `step(value, *state)` gives the next
    `going`, the next value, and new values for the leading items of `state`.
    """

    step: Callable[..., Sequence[Tensor]]

    def __call__(self, *tensors: Tensor) -> Tensor:
        with no_transforms():
            sizes, columns = _with_the_same_rows(tensors)
            if (recorder := current_frame().recorder) is not None:
                (values,) = recorder.add_flow(self, columns, lambda: [columns[1].clone()], False)
            else:
                tiles = zip(*[column.reshape(-1).split(TILE) for column in columns], strict=True)
                values = torch.cat([self._run(*tile) for tile in tiles]).view(columns[0].shape)
        return functools.reduce(lambda rows, level: wrap_at(rows, 0, level), sizes, values)

    def _run(self, going: Tensor, values: Tensor, *state: Tensor) -> Tensor:
        if going.is_meta or not (count := int(going.count_nonzero())):
            return values
        state, rows = (values, *state), None if count == len(going) else going.nonzero()[:, 0]
        if rows is not None:
            state = tuple(tensor.index_select(0, rows) for tensor in state)
        going, *changed = self.step(*state)
        found = self._run(going, *changed, *state[len(changed) :])
        return found if rows is None else values.index_copy(0, rows, found)


def _with_the_same_rows(tensors: Sequence[Tensor]) -> tuple[list[int], list[Tensor]]:
    """The vmap levels that batch any of `tensors`, and the tensors unwrapped, a dim per level."""
    found = [all_rows(tensor) if is_wrapped(tensor) else ({}, tensor) for tensor in tensors]
    levels = sorted({level for sizes, _ in found for level in sizes})
    if not levels:
        return [], [tensor for _, tensor in found]
    aligned = [t[tuple(slice(None) if n in own else None for n in levels)] for own, t in found]
    return levels, [*torch.broadcast_tensors(*aligned)]


@dataclass(frozen=True)
class _Once:
    function: Callable[..., Tensor]

    def __call__(self, value: Tensor, *arguments: Tensor) -> list[Tensor]:
        return [torch.zeros_like(value, dtype=torch.bool), self.function(*arguments)]


def _only_where(
    flags: Tensor, default: Tensor, function: Callable[..., Tensor], *args: Tensor
) -> Tensor:
    """`function(*args).where(flags, default)`, which computes only the entries that it needs."""
    return Repeat(_Once(function))(flags, default, *args)


def _always(like: Tensor) -> Tensor:
    return torch.ones_like(like, dtype=torch.bool)


def _uniforms(seed: Tensor, like: Tensor, count: int) -> list[Tensor]:
    """The next seed, and up to three numbers strictly between 0 and 1."""
    if like.dtype is torch.float64:
        seeds = [seed + wrapped(number * GAMMA) for number in range(1, count + 1)]
        return [seeds[-1], *[(top_bits(mixed(s), 52).double() + 0.5) * 2.0**-52 for s in seeds]]
    word, fields = mixed(seed := seed + GAMMA), [(0, 23), (23, 21), (44, 20)][:count]
    parts = [((word >> start).int() & (1 << bits) - 1, bits) for start, bits in fields]
    return [seed, *[(part.float() + 0.5) * 2.0**-bits for part, bits in parts]]


# ---------------------------------------------------------------- gamma


def _gamma_step(value: Tensor, seed: Tensor, d: Tensor) -> list[Tensor]:
    """Marsaglia and Tsang, "A simple method for generating gamma variables" (2000)."""
    seed, u, v, coin = _uniforms(seed, d, 3)
    normal = (u.log() * -2).sqrt() * (v * math.tau).cos()
    t = normal / (d * 9).sqrt()
    bound = normal * normal / 2 + d * (3 * (t.log1p() - t) - t * t * (t + 3))
    return [(t <= -1) | (coin.log() > bound), d * (t + 1) ** 3, seed]


def _log_of_boost(seeds: Tensor, shape: Tensor) -> Tensor:
    return _uniforms(~seeds, shape, 1)[1].log() / shape


def gamma_in_parts(seeds: Tensor, shape: Tensor) -> tuple[Tensor, Tensor]:
    """A gamma draw as `first * exp(second)`, in parts as that can underflow for a small `shape`."""
    d = shape + (is_small := shape < 1) - 1 / 3
    values = Repeat(_gamma_step)(_always(d), d, seeds, d)
    return values, _only_where(is_small, torch.zeros_like(d), _log_of_boost, seeds, shape)


def _gamma(seeds: Tensor, shape: Tensor) -> Tensor:
    factor, exponent = gamma_in_parts(seeds, shape)
    return factor * exponent.exp()


# ---------------------------------------------------------------- small counts


def _search_step(k: Tensor, u: Tensor, mass: Tensor, a: Tensor, b: Tensor) -> list[Tensor]:
    """Inversion by sequential search. The mass of k + 1 is that of k times (a - b k) / (k + 1)."""
    # Also stop once the mass is below `least`, since rounding may keep u from ever reaching 0.
    least, tried = torch.finfo(k.dtype).eps / 64, k
    for _ in range(6):
        u, mass = u - mass, mass * (a - b * tried) / (tried := tried + 1)
        going = u.minimum(mass - least) > 0
        k, mass = k + going, mass * going
    return [going, k, u, mass]


def _by_search(seeds: Tensor, log_of_first: Tensor, a: Tensor, b: Tensor) -> Tensor:
    u = _uniforms(seeds, a, 1)[1]
    return Repeat(_search_step)(_always(a), torch.zeros_like(a), u, log_of_first.exp(), a, b)


def _small_poisson(seeds: Tensor, mean: Tensor) -> Tensor:
    return _by_search(seeds, -mean, mean, torch.zeros_like(mean))


def _small_binomial(seeds: Tensor, n: Tensor, p: Tensor) -> Tensor:
    return _by_search(seeds, n * (-p).log1p(), n.floor() * (odds := p / (1 - p)), odds)


# ---------------------------------------------------------------- large counts
# Hörmann, "The transformed rejection method for generating Poisson random variables" (PTRS) and
# "The generation of binomial random variates" (BTRS), both of 1993.


def _log_mass(k: Tensor, mean: Tensor) -> Tensor:
    """The Poisson log mass at `k`, plus log(2 pi mean) / 2. Stirling's series cancels big terms."""
    excess, inverse = (k - mean) + 1, (k + 1).reciprocal()
    rest = inverse * ((square := inverse * inverse) * (1 / 360 - square / 1260) - 1 / 12)
    return excess - (k + 0.5) * (excess / mean).log1p() + rest


def _candidate(seed: Tensor, a: Tensor, b: Tensor, center: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The next seed, a count, and a height under the hat function."""
    seed, u, v = _uniforms(seed, a, 2)
    slope = a / (edge := 0.5 - (u := u - 0.5).abs())
    return seed, ((2 * slope + b) * u + center).floor(), v / (slope / edge + b)


def _poisson_step(k: Tensor, seed: Tensor, mean: Tensor) -> list[Tensor]:
    b = 0.931 + 2.53 * (spread := mean.sqrt())
    seed, k, height = _candidate(seed, 0.02483 * b - 0.059, b, mean + 0.43)
    height = height * (1.1239 + 1.1328 / (b - 3.4)) * spread * math.sqrt(math.tau)
    return [(k < 0) | (height.log() > _log_mass(k, mean)), k, seed]


def _binomial_step(k: Tensor, seed: Tensor, n: Tensor, mean: Tensor, *hat: Tensor) -> list[Tensor]:
    a, b, scale = hat
    seed, k, height = _candidate(seed, a, b, mean + 0.5)
    return [(k < 0) | (k > n) | (height.log() + scale > _log_of_both(k, n, mean)), k, seed]


def _log_of_both(k: Tensor, n: Tensor, mean: Tensor) -> Tensor:
    """A binomial mass is proportional to the Poisson masses of the successes and the failures."""
    return _log_mass(k, mean) + _log_mass(n - k, n - mean)


def _large_binomial(seeds: Tensor, n: Tensor, p: Tensor) -> Tensor:
    b = 1.15 + 2.53 * (spread := ((mean := n * p) * (1 - p)).sqrt())
    scale = ((2.83 + 5.1 / b) * spread).log() + _log_of_both((mean + p).floor(), n, mean)
    hat = 0.0248 * b + 0.01 * p - 0.0873, b, scale
    return Repeat(_binomial_step)(mean < math.inf, mean, seeds, n, mean, *hat)


def _poisson(seeds: Tensor, mean: Tensor) -> Tensor:
    small = _only_where(mean < _LEAST_MEAN, mean, _small_poisson, seeds, mean)
    return Repeat(_poisson_step)((mean >= _LEAST_MEAN) & (mean < math.inf), small, seeds, mean)


def _binomial(seeds: Tensor, count: Tensor, chance: Tensor) -> Tensor:
    n, p = count.clamp(min=0), chance.minimum(1 - chance).clamp(min=0)
    k = _only_where((mean := n * p) < _LEAST_MEAN, mean, _small_binomial, seeds, n, p)
    k = _only_where(mean >= _LEAST_MEAN, k, _large_binomial, seeds, n, p)
    return (n - k).where(chance > 0.5, k)


def gamma(seeds: Tensor, shape: Tensor) -> Tensor:
    return _only_where(_always(shape), shape, _gamma, seeds, shape)  # a single op records quickly


def poisson(seeds: Tensor, mean: Tensor) -> Tensor:
    return _only_where(_always(mean), mean, _poisson, seeds, mean)


def binomial(seeds: Tensor, count: Tensor, chance: Tensor) -> Tensor:
    return _only_where(_always(count), count, _binomial, seeds, count, chance)
