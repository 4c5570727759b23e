"""The few ops on whole tensors that all others are made of.

Each is a function of the lowering, the types of its results, and the op's arguments, with an
`Array` for each tensor.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from treevmap.compat.operators import CAST, Op, aten_op
from treevmap.compile.ir import Type, View, broadcast_shape
from treevmap.compile.native import scalars
from treevmap.compile.native.arrays import Array, Indices, Shared, dense
from treevmap.compile.native.code import UNROLLED, Code, Index, NoLowering, Variable, Vector

if TYPE_CHECKING:
    from treevmap.compile.native.lowering import Lowering

Rule = Callable[..., Any]
RULES: dict[Op, Rule] = {}
_MOST_CHOICES = 8  # indexing into up to this many entries uses selects, which need no memory


def lowers(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(filter(None, map(aten_op, names.split())), rule))
        return rule

    return register


# ---------------------------------------------------------------- pointwise ops and views


def _meta(value: Any) -> Any:
    if not isinstance(value, Array):
        return value
    return torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device="meta")


def pointwise(
    name: str, lowering: "Lowering", types: list[Type], *args: Any, **options: Any
) -> Array:
    (result,), code, function = types, lowering.code, scalars.POINTWISE[name]
    dtype = (
        torch.result_type(_meta(args[0]), _meta(args[-1]))
        if name in scalars.TESTS
        else result.dtype
    )
    dtypes = [torch.bool if name == "where" else dtype, *[dtype] * (len(args) - 1)]
    operands = [x.expand(result.shape) if isinstance(x, Array) else x for x in args]

    def value_of(x: Any, dtype: torch.dtype, index: Indices) -> Any:
        if isinstance(x, Array):
            return x.at(index).to(dtype)
        return None if x is None else code.constant(x, dtype)

    def entry(index: Indices) -> Vector:
        values = [value_of(x, kind, index) for x, kind in zip(operands, dtypes, strict=True)]
        if name in scalars.DIVISIONS and not dtype.is_floating_point and not values[1].constant:
            lowering.fail_where(values[1].compare("eq", 0))
        return function(*values, **options)

    return lowering.arena.build(result.shape, result.dtype, entry)


def view(
    op: Op, lowering: "Lowering", types: list[Type], x: Array, *args: Any, **options: Any
) -> Any:
    """Lower a view op. torch works out the new strides, on a meta tensor."""
    if types and types[0].dtype != x.dtype:
        if types[0].dtype.itemsize != x.dtype.itemsize or torch.bool in (types[0].dtype, x.dtype):
            raise NoLowering
        dtype = types[0].dtype
        return lowering.arena.build(x.shape, dtype, lambda i: x.at(i).convert("bitcast", dtype))
    views = op(_meta(x), *args, **options)
    views, plus = [views] if isinstance(views, Tensor) else views, lowering.code.plus
    return [
        Array(x.storage, tuple(t.shape), t.stride(), plus(x.offset, t.storage_offset()))
        for t in views
    ]


@lowers("reshape")
def _reshape(lowering: "Lowering", types: list[Type], x: Array, shape: Sequence[int]) -> Array:
    try:
        strides = _meta(x).view(shape).stride()
    except RuntimeError:
        return dense(lowering.arena.snapshot(x).storage, shape)
    return x._replace(shape=tuple(shape), strides=strides)


@lowers(f"clone detach alias lift_fresh_copy to.dtype to.device {CAST.name()}")
def _cast(lowering: "Lowering", types: list[Type], x: Array, *args: Any, **options: Any) -> Array:
    if (dtype := types[0].dtype) == x.dtype:
        return x
    return lowering.arena.build(x.shape, dtype, lambda index: x.at(index).to(dtype))


def constant(lowering: "Lowering", tensor: Tensor) -> Array:
    values, code = tensor.reshape(-1).tolist(), lowering.code
    if len({*map(repr, values)}) == 1:
        return lowering.arena.filled(tensor.shape, code.constant(values[0], tensor.dtype))
    return dense(Shared.of_constants(code, tensor.dtype, values), tensor.shape)


def _filled(find: Callable[..., Any]) -> Rule:
    def rule(lowering: "Lowering", types: list[Type], *args: Any, **options: Any) -> Array:
        return lowering.arena.filled(
            types[0].shape, lowering.code.constant(find(*args), types[0].dtype)
        )

    return rule


lowers("zeros_like new_zeros zero empty_like new_empty new_empty_strided")(_filled(lambda *_: 0))
lowers("ones_like new_ones")(_filled(lambda *_: 1))
lowers("full_like new_full fill.Scalar")(_filled(lambda *args: args[-1]))


def through_view(
    place: View, lowering: "Lowering", types: list[Type], whole: Array, values: Array | None = None
) -> Array:
    ordered = whole.permute(place.order)
    if values is not None:
        ordered = lowering.writable(ordered, values)
    elif not ordered.is_dense():
        ordered = lowering.arena.snapshot(ordered)
    part = Array(ordered.storage, place.shape, place.strides, place.offset)
    if values is None:
        return part
    part.copy_from(values)
    return lowering.written(ordered).permute([*map(place.order.index, range(len(place.order)))])


@lowers("cat")
def _cat(lowering: "Lowering", types: list[Type], parts: list[Array], dim: int = 0) -> Array:
    whole, start = lowering.arena.empty(types[0].shape, types[0].dtype), 0
    for part in filter(Array.numel, parts):
        whole.narrow(dim % len(whole.shape), start, part.shape[dim]).copy_from(part)
        start += part.shape[dim]
    return lowering.written(whole)


@lowers("flip")
def _flip(lowering: "Lowering", types: list[Type], x: Array, dims: Sequence[int]) -> Array:
    def entry(index: Indices) -> Vector:
        code, flipped = lowering.code, [*index]
        for dim in dims if index else ():
            flipped[dim] = code.plus(code.times(index[dim], -1), x.shape[dim] - 1)
        return x.at(flipped)

    return lowering.arena.build(x.shape, x.dtype, entry)


# ---------------------------------------------------------------- reductions and products


def _fold(
    code: Code, shape: Sequence[int], state: list[Vector], step: Callable[..., list[Vector]]
) -> list[Vector]:
    """`state = step(index, *state)` for each index of `shape`."""
    if math.prod(shape) <= UNROLLED:
        return functools.reduce(lambda state, index: step(index, *state), code.grid(shape), state)
    variables = [Variable(code, code.type_of(value.dtype)) for value in state]

    def get() -> list[Vector]:
        return [Vector(code, v.get(), old.dtype) for v, old in zip(variables, state, strict=True)]

    def put(values: list[Vector]) -> None:
        for variable, value in zip(variables, values, strict=True):
            variable.set(value.name)

    put(state)
    for index in code.grid(shape):
        put(step(index, *get()))
    return get()


def _reduced(
    lowering: "Lowering",
    types: list[Type],
    x: Array,
    dims: int | Sequence[int] | None,
    start: list[Vector],
    step: Callable[..., list[Vector]],
) -> list[Array]:
    """Reduce `x` over `dims`. `step` gets an entry, its flat index within `dims`, and the state."""
    ndim, code = len(x.shape), lowering.code
    listed = range(ndim) if dims is None or not ndim else [dims] if isinstance(dims, int) else dims
    last = sorted(dim % ndim for dim in listed)
    x = x.permute([*[dim for dim in range(ndim) if dim not in last], *last])
    outer, inner = x.shape[: ndim - len(last)], x.shape[ndim - len(last) :]
    numbers = dense(x.storage, inner)
    results = [lowering.arena.empty(outer, value.dtype) for value in start]
    for index in code.grid(outer):
        found = _fold(
            code,
            inner,
            start,
            lambda rest, *state, at=index: step(x.at((*at, *rest)), numbers.position(rest), *state),
        )
        for result, value in zip(results, found, strict=True):
            result.put(index, value)
    return [dense(lowering.written(result).storage, types[0].shape) for result in results]


def _lowest(dtype: torch.dtype) -> Any:
    return (
        -math.inf if dtype.is_floating_point else dtype is not torch.bool and torch.iinfo(dtype).min
    )


def _highest(dtype: torch.dtype) -> Any:
    return math.inf if dtype.is_floating_point else dtype is torch.bool or torch.iinfo(dtype).max


def _reduction(
    combine: Rule, first: Callable[[torch.dtype], Any], is_logical: bool = False
) -> Rule:
    """A reduction's rule. `dim=[]` means no dims for `any` and `all`, and all dims otherwise."""

    def rule(
        lowering: "Lowering", types: list[Type], x: Array, dim: Any = None, *_: Any, **__: Any
    ) -> Any:
        dtype = torch.bool if is_logical else types[0].dtype
        start, dims = (
            lowering.code.constant(first(dtype), dtype),
            None if dim == [] and not is_logical else dim,
        )
        found = _reduced(
            lowering, types, x, dims, [start], lambda v, _, s: [combine(s, v.to(dtype))]
        )
        return _cast(lowering, types, found[0])

    return rule


lowers("sum sum.dim_IntList")(_reduction(operator.add, lambda _: 0))
lowers("prod prod.dim_int")(_reduction(operator.mul, lambda _: 1))
lowers("amax max")(_reduction(scalars.maximum, _lowest))
lowers("amin min")(_reduction(scalars.minimum, _highest))
lowers("any any.dim any.dims")(_reduction(operator.or_, lambda _: False, is_logical=True))
lowers("all all.dim all.dims")(_reduction(operator.and_, lambda _: True, is_logical=True))


def _extreme(relation: str, worst: Callable[[torch.dtype], Any]) -> Rule:
    """A rule for the max or min and its index. The first NaN wins, or else the first of a tie."""

    def rule(lowering: "Lowering", types: list[Type], x: Array, dim: Any = None, *_: Any) -> Any:
        def step(value: Vector, number: Any, best: Vector, place: Vector) -> list[Vector]:
            wins = value.compare(relation, best) | (value.is_nan() & ~best.is_nan())
            return [value.where(wins, best), code.splat(number, torch.int64).where(wins, place)]

        code = lowering.code
        start = [code.constant(worst(x.dtype), x.dtype), code.constant(0, torch.int64)]
        return _reduced(lowering, types, x, dim, start, step)[-len(types) :]

    return rule


lowers("argmax max.dim")(_extreme("gt", _lowest))
lowers("argmin min.dim")(_extreme("lt", _highest))


def _running(combine: Rule, first: int) -> Rule:
    def rule(lowering: "Lowering", types: list[Type], x: Array, dim: int, **_: Any) -> Any:
        if not x.shape:
            return _cast(lowering, types, x)
        code, dtype = lowering.code, types[0].dtype
        wide = torch.float64 if dtype.is_floating_point else dtype  # as torch's own kernel
        order = [*[d for d in range(len(x.shape)) if d != dim % len(x.shape)], dim]
        result = lowering.arena.empty(x.shape, dtype)
        source, target = x.permute(order), result.permute(order)

        def step(index: Indices, rest: Indices, total: Vector) -> list[Vector]:
            total = combine(total, source.at((*index, *rest)).to(dtype).to(wide))
            target.put((*index, *rest), total.to(dtype))
            return [total]

        for index in code.grid(source.shape[:-1]):
            _fold(
                code,
                source.shape[-1:],
                [code.constant(first, wide)],
                functools.partial(step, index),
            )
        return lowering.written(result)

    return rule


lowers("cumsum")(_running(operator.add, 0))
lowers("cumprod")(_running(operator.mul, 1))


@lowers("mm bmm")
def _product(lowering: "Lowering", types: list[Type], a: Array, b: Array) -> Array:
    """Several columns are summed at once, so that no add has to wait for the one before."""
    (shape, dtype, _), code = types[0], lowering.code
    result = target = lowering.arena.empty(shape, dtype)
    if shape[-1] < shape[-2]:
        order = [*range(len(shape) - 2), -1, -2]
        a, b, target = b.permute(order), a.permute(order), result.permute(order)
    *outer, columns = target.shape
    width = next(width for width in (4, 3, 2, 1) if columns % width == 0)

    def step(index: Indices, places: Indices, rest: Indices, *totals: Vector) -> list[Vector]:
        left, rights = a.at((*index, *rest)), [b.at((*index[:-1], *rest, j)) for j in places]
        pairs = zip(rights, totals, strict=True)
        if dtype.is_floating_point:
            return [left.call("fmuladd", right, total) for right, total in pairs]
        return [left * right + total for right, total in pairs]

    for *index, tile in code.grid((*outer, columns // width), UNROLLED // width):
        places = [code.plus(code.times(tile, width), column) for column in range(width)]
        zeros = [code.constant(0, dtype)] * width
        totals = _fold(code, a.shape[-1:], zeros, functools.partial(step, index, places))
        for place, total in zip(places, totals, strict=True):
            target.put((*index, place), total)
    return lowering.written(result)


@lowers("sort sort.stable")
def _sort(
    lowering: "Lowering",
    types: list[Type],
    x: Array,
    dim: int = -1,
    descending: bool = False,
    **_: Any,
) -> list[Array]:
    """Sort by Batcher's bitonic network, with all comparisons one way. Indices break ties."""
    code, shape = lowering.code, x.shape
    x = x if shape else x.expand((1,))
    results = [lowering.arena.copy(x), lowering.arena.empty(x.shape, torch.int64)]
    order = [*[d for d in range(len(x.shape)) if d != dim % len(x.shape)], dim]
    values, places = (result.permute(order) for result in results)
    size, pairs = x.shape[dim], []
    for stage in range(1, (size - 1).bit_length() + 1):
        for mask in ((1 << stage) - 1, *[1 << shift for shift in range(stage - 2, -1, -1)]):
            pairs += [(i, i ^ mask) for i in range(size) if i < i ^ mask < size]
    table = Shared.of_constants(code, torch.int64, [*itertools.chain(*pairs)])

    def entry(position: Index) -> Index:
        if isinstance(position, int):
            return pairs[position // 2][position % 2]
        return code.value(f"load i64, ptr {table.address(0, position)}")

    for index in code.grid(values.shape):
        places.put(index, code.splat(index[-1], torch.int64))
    for *outer, pair in code.grid((*values.shape[:-1], len(pairs))):
        low, high = ((*outer, entry(code.plus(code.times(pair, 2), end))) for end in (0, 1))
        a, b = (values.at(low), values.at(high))[:: -1 if descending else 1]
        is_less, is_more = ((p < q) | (q.is_nan() & ~p.is_nan()) for p, q in ((a, b), (b, a)))
        swaps = is_more | (~is_less & (places.at(low) > places.at(high)))
        for array in (values, places):
            first, second = array.at(low), array.at(high)
            array.put(low, second.where(swaps, first))
            array.put(high, first.where(swaps, second))
    return [dense(lowering.written(result).storage, shape) for result in results]


# ---------------------------------------------------------------- indexing


class _Indexing:
    """The entries of `x[indices]`."""

    def __init__(self, lowering: "Lowering", x: Array, indices: Sequence[Array | None]) -> None:
        self.lowering, self.x = lowering, x
        self.dims = [dim for dim, index in enumerate(indices) if index is not None]
        given = [index for index in indices if index is not None]
        if not x.numel() or any(index.dtype in (torch.bool, torch.uint8) for index in given):
            raise NoLowering
        picked = broadcast_shape([index.shape for index in given])
        self.indices = [index.expand(picked) for index in given]
        rest = [size for dim, size in enumerate(x.shape) if dim not in self.dims]
        is_run = self.dims[-1] - self.dims[0] < len(self.dims)
        self.start = self.dims[0] if is_run else 0
        self.end = self.start + len(picked)
        self.shape = (*rest[: self.start], *picked, *rest[self.start :])

    def _checked(self, index: Vector, size: int) -> Vector:
        """Wrap a negative index. One out of range fails the kernel, or is 0 in an inactive lane."""
        index = index.to(torch.int64)
        if index.constant is not None and -size <= index.constant < size:
            return index.like(index.constant % size)
        index = index.code.vector(f"freeze {index}", torch.int64)
        index = (index + size).where(index < 0, index)
        self.lowering.fail_where(is_bad := (index < 0) | (index > size - 1))
        return index.like(0).where(is_bad, index)

    def places(self, index: Indices) -> list[tuple[Vector | None, Any]]:
        """Where in `x` the result's entry at `index` lies, as (lane mask, position) pairs.

        With too many candidates, there is one pair instead: None and a position for each lane.
        """
        x, code, rest = self.x, self.lowering.code, iter((*index[: self.start], *index[self.end :]))
        first = x.position([0 if dim in self.dims else next(rest) for dim in range(len(x.shape))])
        unknown = []
        for dim, array in zip(self.dims, self.indices, strict=True):
            value = self._checked(array.at(index[self.start : self.end]), x.shape[dim])
            if value.constant is None:
                unknown.append((value, dim))
            else:
                first = code.plus(first, value.constant * x.strides[dim])
        if math.prod(x.shape[dim] for _, dim in unknown) > _MOST_CHOICES:
            moved = sum(
                (value * x.strides[dim] for value, dim in unknown), code.splat(first, torch.int64)
            )
            return [(None, [moved.lane(lane) for lane in range(code.lanes)])]
        places: list[tuple[Vector | None, Any]] = []
        for choice in itertools.product(*[range(x.shape[dim]) for _, dim in unknown]):
            pairs = [*zip(unknown, choice, strict=True)]
            flags = [value.compare("eq", number) for (value, _), number in pairs]
            moved_by = sum(number * x.strides[dim] for (_, dim), number in pairs)
            places.append(
                (
                    functools.reduce(operator.and_, flags) if flags else None,
                    code.plus(first, moved_by),
                )
            )
        return places

    def read(self, places: list[tuple[Vector | None, Any]]) -> Vector:
        storage, (_, first) = self.x.storage, places[0]
        value = storage.load_each(first) if isinstance(first, list) else storage.load(first)
        for flags, position in places[1:]:
            assert flags is not None
            value = storage.load(position).where(flags, value)
        return value

    def write(self, places: list[tuple[Vector | None, Any]], value: Vector) -> None:
        storage = self.x.storage
        for flags, position in places:
            if isinstance(position, list):
                storage.store_each(position, value)
            else:
                storage.store(
                    position, value if flags is None else value.where(flags, storage.load(position))
                )


@lowers("index.Tensor _unsafe_index.Tensor")
def _index(lowering: "Lowering", types: list[Type], x: Array, indices: Sequence[Any]) -> Array:
    entries = _Indexing(lowering, x, indices)
    return lowering.arena.build(entries.shape, x.dtype, lambda i: entries.read(entries.places(i)))


@lowers("index_put _unsafe_index_put _index_put_impl")
def _index_put(
    lowering: "Lowering", types: list[Type], x: Array, indices: Any, values: Array, *flags: bool
) -> Array:
    target = lowering.writable(x, values, *filter(None, indices))
    entries = _Indexing(lowering, target, indices)
    while len(values.shape) > len(entries.shape):
        values = values.select(0)
    values = values.expand(entries.shape)
    for index in lowering.code.grid(entries.shape):
        places, value = entries.places(index), values.at(index).to(x.dtype)
        entries.write(places, value + entries.read(places) if flags and flags[0] else value)
    return lowering.written(target)
