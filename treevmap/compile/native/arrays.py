"""Where a kernel keeps the entries of a tensor. A view is only another way to index them."""

import collections
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from treevmap.compile.native.code import SCALARS, UNROLLED, Code, Index, Vector, literal

Indices = Sequence[Index]


def _in_memory(dtype: torch.dtype) -> torch.dtype:
    return torch.uint8 if dtype is torch.bool else dtype


class Storage:
    """Loads and stores a tensor's entries by their flat position."""

    def __init__(self, code: Code, dtype: torch.dtype) -> None:
        self.code, self.dtype, self.stored = code, dtype, _in_memory(dtype)
        self.scalar = SCALARS[self.stored]

    def address(self, lane: int, position: Index) -> str:
        raise NotImplementedError

    def _at(self, pointer: str, position: Index) -> str:
        return self.code.value(f"getelementptr {self.scalar}, ptr {pointer}, i64 {position}")

    def load(self, position: Index) -> Vector:
        return self.load_each([position] * self.code.lanes)

    def load_each(self, positions: Indices) -> Vector:
        """Load from a separate position for each lane."""
        addresses = itertools.starmap(self.address, enumerate(positions))
        scalars = [self.code.value(f"load {self.scalar}, ptr {at}") for at in addresses]
        return self.code.gathered(scalars, self.stored).to(self.dtype)

    def store(self, position: Index, value: Vector) -> None:
        self.store_each([position] * self.code.lanes, value)

    def store_each(self, positions: Indices, value: Vector) -> None:
        value = value.to(self.stored)
        for lane, position in enumerate(positions):
            self.code.add(
                f"store {self.scalar} {value.lane(lane)}, ptr {self.address(lane, position)}"
            )


class CallerRows(Storage):
    """A batched tensor in the caller's memory. `rows` has a pointer to each lane's row."""

    def __init__(self, code: Code, dtype: torch.dtype, rows: Sequence[str]) -> None:
        super().__init__(code, dtype)
        self.rows = rows

    def address(self, lane: int, position: Index) -> str:
        return self._at(self.rows[lane], position)


class Shared(Storage):
    """A tensor that is the same for all lanes. `values` are its entries, if they are known."""

    def __init__(
        self, code: Code, dtype: torch.dtype, pointer: str, values: Sequence[Any] | None = None
    ) -> None:
        super().__init__(code, dtype)
        self.pointer, self.values = pointer, values

    @staticmethod
    def of_constants(code: Code, dtype: torch.dtype, values: Sequence[Any]) -> "Shared":
        name, scalar = f"@constants{next(code.numbers)}", SCALARS[_in_memory(dtype)]
        entries = ", ".join(f"{scalar} {literal(value)}" for value in values)
        code.declarations.add(f"{name} = private constant [{len(values)} x {scalar}] [{entries}]")
        return Shared(code, dtype, name, values)

    def address(self, lane: int, position: Index) -> str:
        return self._at(self.pointer, position)

    def load(self, position: Index) -> Vector:
        if self.values is not None and isinstance(position, int):
            return self.code.constant(self.values[position], self.dtype)
        scalar = self.code.value(f"load {self.scalar}, ptr {self.address(0, position)}")
        return self.code.splat(scalar, self.stored).to(self.dtype)


class Scratch(Storage):
    """The kernel's own memory, with one vector for each entry."""

    def __init__(self, code: Code, dtype: torch.dtype, pointer: str) -> None:
        super().__init__(code, dtype)
        self.pointer, self.kind = pointer, code.type_of(self.stored)

    @staticmethod
    def on_stack(code: Code, dtype: torch.dtype, size: int) -> "Scratch":
        return Scratch(code, dtype, code.allocate(f"[{size} x {code.type_of(_in_memory(dtype))}]"))

    def address(self, lane: int, position: Index) -> str:
        return self._at(
            self.pointer, self.code.plus(self.code.times(position, self.code.lanes), lane)
        )

    def load(self, position: Index) -> Vector:
        text = f"load {self.kind}, ptr {self.address(0, position)}, align {self.stored.itemsize}"
        return self.code.vector(text, self.stored).to(self.dtype)

    def store(self, position: Index, value: Vector) -> None:
        at = self.address(0, position)
        self.code.add(f"store {value.to(self.stored)}, ptr {at}, align {self.stored.itemsize}")


class Registers(Storage):
    """Entries as SSA values. They spill to memory only if a position is known only at run time."""

    def __init__(self, code: Code, dtype: torch.dtype, values: Sequence[Vector]) -> None:
        super().__init__(code, dtype)
        self.values, self.spilled = values, None
        # A spill's stores go here, right after the values, so that no later loop repeats them.
        self.gap: list[Any] = []
        code.lines.append(self.gap)

    spilled: Scratch | None

    def _local(self) -> Scratch:
        if self.spilled is None:
            self.spilled = Scratch.on_stack(self.code, self.dtype, len(self.values))
            lines, self.code.lines = self.code.lines, self.gap
            for position, value in enumerate(self.values):
                self.spilled.store(position, value)
            self.code.lines = lines
        return self.spilled

    def load(self, position: Index) -> Vector:
        return self.values[position] if isinstance(position, int) else self._local().load(position)

    def address(self, lane: int, position: Index) -> str:
        return self._local().address(lane, position)


class Array(NamedTuple):
    storage: Storage
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: Index = 0

    @property
    def dtype(self) -> torch.dtype:
        return self.storage.dtype

    def numel(self) -> int:
        return math.prod(self.shape)

    def position(self, index: Indices) -> Index:
        code, known, unknown = self.storage.code, 0, self.offset
        for entry, stride in zip(index, self.strides, strict=True):
            if isinstance(entry, int):
                known += entry * stride
            else:
                unknown = code.plus(unknown, code.times(entry, stride))
        return code.plus(unknown, known)

    def at(self, index: Indices) -> Vector:
        return self.storage.load(self.position(index))

    def put(self, index: Indices, value: Vector) -> None:
        self.storage.store(self.position(index), value)

    def permute(self, order: Sequence[int]) -> "Array":
        shape, strides = (
            tuple(sizes[dim] for dim in order) for sizes in (self.shape, self.strides)
        )
        return self._replace(shape=shape, strides=strides)

    def expand(self, shape: Sequence[int]) -> "Array":
        own = [
            stride if size != 1 else 0
            for size, stride in zip(self.shape, self.strides, strict=True)
        ]
        return self._replace(shape=tuple(shape), strides=(*[0] * (len(shape) - len(own)), *own))

    def narrow(self, dim: int, start: int, size: int) -> "Array":
        offset = self.storage.code.plus(self.offset, start * self.strides[dim])
        return self._replace(shape=(*self.shape[:dim], size, *self.shape[dim + 1 :]), offset=offset)

    def select(self, index: Index) -> "Array":
        offset = self.position((index, *[0] * (len(self.shape) - 1)))
        return Array(self.storage, self.shape[1:], self.strides[1:], offset)

    def is_dense(self) -> bool:
        triples = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return self.offset == 0 and all(size == 1 or ours == usual for size, ours, usual in triples)

    def copy_from(self, source: "Array", flags: Vector | None = None) -> None:
        """Copy `source` into this array. With `flags`, only the flagged lanes change."""
        if source.storage is self.storage and source[1:] == self[1:]:
            return
        for index in self.storage.code.grid(self.shape):
            value = source.at(index).to(self.dtype)
            self.put(index, value if flags is None else value.where(flags, self.at(index)))


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def dense(storage: Storage, shape: Sequence[int]) -> Array:
    return Array(storage, tuple(shape), dense_strides(shape))


class _Borrowed(Scratch):
    """A part of the arena, which is freed for reuse when the lowering drops its last view of it."""

    free: list[int]
    start: int

    def __del__(self) -> None:
        self.free.append(self.start)


class Arena:
    """Makes the arrays of a kernel. Large ones lie in memory that the launch provides."""

    def __init__(self, code: Code) -> None:
        self.code, self.bytes = code, 0
        self.free: dict[int, list[int]] = collections.defaultdict(list)  # starts, by size

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Array:
        code, count = self.code, math.prod(shape)
        if count <= UNROLLED:
            return dense(Scratch.on_stack(code, dtype, count), shape)
        size = -(-count * code.lanes * dtype.itemsize // 64) * 64
        if not (free := self.free[size]):
            free.append(self.bytes)
            self.bytes += size
        start = free.pop()
        storage = _Borrowed(code, dtype, code.value(f"getelementptr i8, ptr %arena, i64 {start}"))
        storage.free, storage.start = free, start
        return dense(storage, shape)

    def build(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        entry: Callable[[Indices], Vector],
        unrolled: int = UNROLLED,
    ) -> Array:
        if math.prod(shape) <= unrolled:
            values = [*map(entry, self.code.grid(shape))]
            return dense(Registers(self.code, dtype, values), shape)
        array = self.empty(shape, dtype)
        for index in self.code.grid(shape, unrolled):
            array.put(index, entry(index))
        return array

    def filled(self, shape: Sequence[int], value: Vector) -> Array:
        return dense(Registers(self.code, value.dtype, [value]), ()).expand(shape)

    def copy(self, source: Array) -> Array:
        """A dense array that can be written to."""
        array = self.empty(source.shape, source.dtype)
        array.copy_from(source)
        return array

    def snapshot(self, source: Array) -> Array:
        """A dense array that no later write changes."""
        return self.build(source.shape, source.dtype, source.at)
