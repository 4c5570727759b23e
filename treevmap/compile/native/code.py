"""Writes LLVM's IR as text, which is many times quicker than building it as objects."""

import contextlib
import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

SCALARS = {
    torch.bool: "i1",
    torch.uint8: "i8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float32: "float",
    torch.float64: "double",
}
UNROLLED = 16  # code for up to this many entries is unrolled. More entries get a loop
Index = int | str  # a number, or the name of an i64 that is the same for all lanes


class Machine(NamedTuple):
    lanes: int
    bits: int  # of the machine's vector registers
    has_sleef: bool  # whether to call the vector math that torch brings, or the C library's


class NoLowering(Exception):
    """The block has to run op by op."""


class Vector:
    """One entry of a tensor, for all lanes. Its operators follow C's rules."""

    __slots__ = ("code", "constant", "dtype", "name")

    def __init__(self, code: "Code", name: str, dtype: torch.dtype, constant: Any = None) -> None:
        self.code, self.name, self.dtype, self.constant = code, name, dtype, constant

    def __str__(self) -> str:
        return f"{self.code.type_of(self.dtype)} {self.name}"

    def like(self, other: Any) -> "Vector":
        return other if type(other) is Vector else self.code.constant(other, self.dtype)

    def is_unsigned(self) -> bool:
        return self.dtype in (torch.uint8, torch.bool)

    def apply(self, on_floats: str, on_ints: str, other: Any) -> "Vector":
        op = on_floats if self.dtype.is_floating_point else on_ints
        return self.code.vector(f"{op} {self}, {self.like(other).name}", self.dtype)

    def __add__(self, other: Any) -> "Vector":
        return self.apply("fadd", "or" if self.dtype is torch.bool else "add", other)

    def __sub__(self, other: Any) -> "Vector":
        return self.apply("fsub", "sub", other)

    def __mul__(self, other: Any) -> "Vector":
        return self.apply("fmul", "mul", other)

    def __truediv__(self, other: Any) -> "Vector":
        return self.apply("fdiv", "udiv" if self.is_unsigned() else "sdiv", other)

    def __and__(self, other: Any) -> "Vector":
        return self.apply("", "and", other)

    def __or__(self, other: Any) -> "Vector":
        return self.apply("", "or", other)

    def __xor__(self, other: Any) -> "Vector":
        return self.apply("", "xor", other)

    def __invert__(self) -> "Vector":
        return self ^ -1

    def __neg__(self) -> "Vector":
        if self.dtype.is_floating_point:
            return self.code.vector(f"fneg {self}", self.dtype)
        return self.like(0) - self

    def compare(self, relation: str, other: Any) -> "Vector":
        """Compare lane by lane. With a NaN operand, only "ne" is true."""
        if self.dtype.is_floating_point:
            test = f"fcmp {'u' if relation == 'ne' else 'o'}{relation}"
        elif relation in ("eq", "ne"):
            test = f"icmp {relation}"
        else:
            test = f"icmp {'u' if self.is_unsigned() else 's'}{relation}"
        return self.code.vector(f"{test} {self}, {self.like(other).name}", torch.bool)

    def __lt__(self, other: Any) -> "Vector":
        return self.compare("lt", other)

    def __gt__(self, other: Any) -> "Vector":
        return self.compare("gt", other)

    def is_nan(self) -> "Vector":
        return self.compare("ne", self)

    def where(self, flags: "Vector", other: Any) -> "Vector":
        return self.code.vector(f"select {flags}, {self}, {self.like(other)}", self.dtype)

    def call(self, intrinsic: str, *others: Any) -> "Vector":
        code, operands = self.code, [self, *map(self.like, others)]
        kind = code.type_of(self.dtype)
        name = f"llvm.{intrinsic}.v{code.lanes}f{8 * self.dtype.itemsize}"
        code.declarations.add(f"declare {kind} @{name}({', '.join([kind] * len(operands))})")
        return code.vector(f"call {kind} @{name}({', '.join(map(str, operands))})", self.dtype)

    def convert(self, op: str, dtype: torch.dtype) -> "Vector":
        return self.code.vector(f"{op} {self} to {self.code.type_of(dtype)}", dtype)

    def to(self, dtype: torch.dtype) -> "Vector":
        own = self.dtype
        if dtype is own:
            return self
        if dtype is torch.bool:
            return self.compare("ne", 0)
        if self.constant is not None and not own.is_floating_point:
            return self.code.constant(self.constant, dtype)
        if own.is_floating_point and dtype.is_floating_point:
            return self.convert("fpext" if dtype.itemsize > own.itemsize else "fptrunc", dtype)
        if own.is_floating_point:  # without `freeze`, a value out of range would be undefined
            wide = torch.int64 if dtype in (torch.int64, torch.uint8) else torch.int32
            return self.code.vector(f"freeze {self.convert('fptosi', wide)}", wide).to(dtype)
        if dtype.is_floating_point:
            return self.convert("uitofp" if self.is_unsigned() else "sitofp", dtype)
        if own is torch.bool or dtype.itemsize > own.itemsize:
            return self.convert("zext" if self.is_unsigned() else "sext", dtype)
        return self.convert("trunc" if dtype.itemsize < own.itemsize else "bitcast", dtype)

    def lane(self, number: int) -> str:
        return self.code.value(f"extractelement {self}, i32 {number}")

    def any(self) -> str:
        bits = self.code.value(f"bitcast {self} to i{self.code.lanes}")
        return self.code.value(f"icmp ne i{self.code.lanes} {bits}, 0")


class Variable:
    """A value that can change. LLVM keeps it in a register."""

    def __init__(self, code: "Code", kind: str) -> None:
        self.code, self.kind, self.address = code, kind, code.allocate(kind)

    def get(self) -> str:
        return self.code.value(f"load {self.kind}, ptr {self.address}")

    def set(self, name: Index) -> None:
        self.code.add(f"store {self.kind} {name}, ptr {self.address}")


class Code:
    """The body of one function."""

    def __init__(self, target: Machine) -> None:
        self.target, self.lanes = target, target.lanes
        self.lines: list[str | list[str]] = []  # a list is a gap that may be filled later
        self.allocations: list[str] = []
        self.declarations: set[str] = set()
        self.numbers = itertools.count()

    def type_of(self, dtype: torch.dtype) -> str:
        return f"<{self.lanes} x {SCALARS[dtype]}>"

    def add(self, line: str) -> None:
        self.lines.append(line)

    def value(self, text: str) -> str:
        self.lines.append(f"{(name := f'%v{next(self.numbers)}')} = {text}")
        return name

    def vector(self, text: str, dtype: torch.dtype) -> Vector:
        return Vector(self, self.value(text), dtype)

    def allocate(self, kind: str) -> str:
        self.allocations.append(f"{(name := f'%v{next(self.numbers)}')} = alloca {kind}")
        return name

    def constant(self, number: Any, dtype: torch.dtype) -> Vector:
        number = rounded(number, dtype)
        return Vector(self, f"splat ({SCALARS[dtype]} {literal(number)})", dtype, number)

    def splat(self, scalar: Index, dtype: torch.dtype) -> Vector:
        if isinstance(scalar, int):
            return self.constant(scalar, dtype)
        kind = self.type_of(dtype)
        first = self.value(f"insertelement {kind} poison, {SCALARS[dtype]} {scalar}, i32 0")
        mask = f"<{self.lanes} x i32> zeroinitializer"
        return self.vector(f"shufflevector {kind} {first}, {kind} poison, {mask}", dtype)

    def gathered(self, scalars: Sequence[str], dtype: torch.dtype) -> Vector:
        name, kind = "poison", self.type_of(dtype)
        for lane, scalar in enumerate(scalars):
            name = self.value(f"insertelement {kind} {name}, {SCALARS[dtype]} {scalar}, i32 {lane}")
        return Vector(self, name, dtype)

    def shuffled(self, kind: str, first: str, second: str, places: Sequence[int]) -> str:
        mask = f"<{len(places)} x i32> <{', '.join(f'i32 {place}' for place in places)}>"
        return self.value(f"shufflevector {kind} {first}, {kind} {second}, {mask}")

    # ------------------------------------------------------------ indices and loops

    def plus(self, a: Index, b: Index) -> Index:
        if isinstance(a, int) and isinstance(b, int):
            return a + b
        return a if b == 0 else b if a == 0 else self.value(f"add i64 {a}, {b}")

    def times(self, a: Index, b: int) -> Index:
        if isinstance(a, int) or b == 0:
            return 0 if isinstance(a, str) else a * b
        return a if b == 1 else self.value(f"mul i64 {a}, {b}")

    def label(self) -> str:
        return f"b{next(self.numbers)}"

    @contextlib.contextmanager
    def only_if(self, flag: str) -> Iterator[None]:
        inside, after = self.label(), self.label()
        self.add(f"br i1 {flag}, label %{inside}, label %{after}\n{inside}:")
        yield
        self.add(f"br label %{after}\n{after}:")

    @contextlib.contextmanager
    def forever(self) -> Iterator[str]:
        """Write an endless loop. Yields the label after it, which `go_on_if` can break to."""
        start, after = self.label(), self.label()
        self.add(f"br label %{start}\n{start}:")
        yield after
        self.add(f"br label %{start}\n{after}:")

    def go_on_if(self, flag: str, otherwise: str) -> None:
        self.add(f"br i1 {flag}, label %{(following := self.label())}, label %{otherwise}")
        self.add(f"{following}:")

    @contextlib.contextmanager
    def counting(self, count: Index) -> Iterator[str]:
        counter = Variable(self, "i64")
        counter.set(0)
        with self.forever() as after:
            self.go_on_if(self.value(f"icmp slt i64 {(index := counter.get())}, {count}"), after)
            yield index
            counter.set(self.plus(index, 1))

    def grid(self, shape: Sequence[int], unrolled: int = UNROLLED) -> Iterator[tuple[Index, ...]]:
        """All indices of `shape`. The code that the caller writes for each may be in a loop."""
        if math.prod(shape) <= unrolled:
            yield from itertools.product(*map(range, shape))
        elif shape[0] == 1:
            yield from ((0, *rest) for rest in self.grid(shape[1:], unrolled))
        else:
            with self.counting(shape[0]) as first:
                yield from ((first, *rest) for rest in self.grid(shape[1:], min(unrolled, 4)))

    def text(self) -> str:
        parts = [[line] if isinstance(line, str) else line for line in self.lines]
        return "\n".join(itertools.chain(self.allocations, *parts))


def rounded(number: Any, dtype: torch.dtype) -> Any:
    """`number` as a tensor of `dtype` would store it. Ints wrap around."""
    if dtype is torch.bool:
        return bool(number)
    if dtype is torch.float32:
        limit = 2.0**128 - 2.0**103  # from here on it rounds to infinity
        number = math.copysign(math.inf, number) if abs(number) >= limit else number
        return struct.unpack("f", struct.pack("f", number))[0]
    if dtype is torch.float64:
        return float(number)
    if not math.isfinite(number):
        raise NoLowering
    lowest = torch.iinfo(dtype).min
    return (int(number) - lowest) % (1 << 8 * dtype.itemsize) + lowest


def literal(number: Any) -> str:
    return f"0x{struct.pack('>d', number).hex()}" if type(number) is float else str(int(number))
