"""The IR of a record, which describes one example and holds none of the user's tensors."""

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treevmap.compat.operators import Op, argument_names

aten = torch.ops.aten


class Var(str):
    """The name of a tensor within a block. It is assigned once."""

    __slots__ = ()


class Type(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def numel(self) -> int:
        return math.prod(self.shape)

    def is_inexact(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex

    def filled(self, value: float) -> Tensor:
        return torch.full(self.shape, value, dtype=self.dtype, device=self.device)


def type_of(tensor: Tensor) -> Type:
    return tuple.__new__(Type, (tuple(tensor.shape), tensor.dtype, tensor.device))  # twice as fast


def broadcast_shape(shapes: Iterable[Sequence[int]]) -> tuple[int, ...]:
    """Like `torch.broadcast_shapes`, which is avoided as it takes half a second to import SymPy."""
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in columns)[::-1]


class Instruction(NamedTuple):
    """`op` is a torch op that mutates nothing, or an instance of one of the classes below."""

    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    outputs: Sequence[Var]

    def inputs(self) -> list[Var]:
        return vars_among((*self.args, *self.kwargs.values()))


_text_of = functools.lru_cache(1024)(repr)


@dataclass(eq=False, repr=False)
class Block:
    """A function of one example. Blocks are equal if they compute the same."""

    inputs: list[Var]
    instructions: list[Instruction]
    results: list[Var]
    types: dict[Var, Type]
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    text: str = field(default="", init=False)

    def __repr__(self) -> str:
        """Blocks are compared as text, which tells 1 from 1.0 and 0.0 from -0.0, unlike `==`."""
        if not self.text:
            lines = [f"{var}:{_text_of(self.types[var])}" for var in self.inputs]
            for op, args, kwargs, outputs in self.instructions:
                name = id(op) if type(op) is Op else op
                lines.append(f"{' '.join(outputs)}={name}{args}{kwargs or ''}")
            self.text = f"({';'.join(lines)};{' '.join(self.results)};{self.default_dtype})"
        return self.text

    def __hash__(self) -> int:
        return hash(self.text or repr(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Block) and repr(self) == repr(other)

    def types_of(self, variables: Iterable[Var]) -> list[Type]:
        return [self.types[var] for var in variables]

    def walk(self) -> Iterator[Instruction]:
        """Its instructions, and those of the blocks within them."""
        for instruction in self.instructions:
            yield instruction
            for block in blocks_of(instruction.op):
                yield from block.walk()


# ---------------------------------------------------------------- our own ops


@dataclass(frozen=True)
class Expect:
    """Checks that all entries of the argument equal `value`, as the recorded run assumed."""

    value: int


class Literal:
    """A constant tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.detach().contiguous()
        data = self.tensor.cpu().reshape(-1).view(torch.uint8).tolist()
        self.text = f"Literal({type_of(tensor)}, {hashlib.sha1(bytes(data)).hexdigest()})"

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True)
class View:
    """An `as_strided` view of a dense tensor whose dims lie in memory in `order`.

    With one argument it reads the view. With two, it copies the tensor and sets the viewed entries.
    """

    order: tuple[int, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def __call__(self, whole: Tensor, values: Tensor | None = None) -> Tensor:
        numbers = torch.arange(whole.numel(), device=whole.device).view(whole.shape)
        in_memory = numbers.permute(self.order).contiguous()
        places = in_memory.as_strided(self.shape, self.strides, self.offset).reshape(-1)
        if values is None:
            return whole.reshape(-1)[places].reshape(self.shape)
        return whole.reshape(-1).index_put((places,), values.reshape(-1)).reshape(whole.shape)


@dataclass(frozen=True)
class NoGrad:
    """The argument was used under `no_grad`. Unlike `detach`, that lets a tangent pass."""

    def __call__(self, tensor: Tensor) -> Tensor:
        with torch.no_grad():
            return tensor.clone()


DETACH, NO_GRAD = aten.detach.default, NoGrad()


@dataclass(frozen=True)
class Cond:
    """Its arguments are the predicate, and the inputs that both blocks take."""

    true: Block
    false: Block


@dataclass(frozen=True)
class Loop:
    """Its arguments are the carry, the `xs` and what the body captures. It gives a carry and `ys`.

    Without a number of `steps` it has no `xs` or `ys`, and runs while the first carry is true.
    """

    body: Block
    carried: int
    scanned: int = 0
    steps: int | None = None
    reverse: bool = False

    def split(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        end = self.carried + self.scanned
        return [*operands[: self.carried]], [*operands[self.carried : end]], [*operands[end:]]


@dataclass(frozen=True)
class Reverse:
    """The reverse-mode derivative of `loop`. It runs the loop, keeps each carry, and goes back.

    It takes the loop's arguments, and cotangents for its `seeded` results. It gives cotangents for
    the `wanted` arguments. `step` does the same for one step, and its last input counts the steps
    already reversed. A carry is either both seeded and wanted, or neither.
    """

    loop: Loop
    step: Block
    seeded: tuple[int, ...]
    wanted: tuple[int, ...]
    given: tuple[int, ...]  # the seeded results whose cotangents are not just zeros


FLOW = (Cond, Loop, Reverse)


def blocks_of(op: Any) -> tuple[Block, ...]:
    if type(op) is Cond:
        return op.true, op.false
    if type(op) is Reverse:
        return op.loop.body, op.step
    return (op.body,) if type(op) is Loop else ()


def loop_of(op: Any) -> Loop | None:
    return op if type(op) is Loop else op.loop if type(op) is Reverse else None


def result_types(op: Cond | Loop | Reverse, operands: Sequence[Type]) -> list[Type]:
    if isinstance(op, Cond):
        return op.true.types_of(op.true.results)
    if isinstance(op, Reverse):
        return [operands[index] for index in op.wanted]
    types = op.body.types_of(op.body.results)
    ys = [y._replace(shape=(op.steps or 0, *y.shape)) for y in types[op.carried :]]
    return types[: op.carried] + ys


# ---------------------------------------------------------------- arguments


def vars_among(values: Iterable[Any]) -> list[Var]:
    found = []
    for value in values:
        if type(value) is Var:
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += vars_among(value)
    return found


def filled_in(value: Any, find: Callable[[Any], Any], kind: type = Var) -> Any:
    """`value` with `find(part)` in place of each part of that `kind`."""
    if isinstance(value, kind):
        return find(value)
    if isinstance(value, (list, tuple)):
        return [item if type(item) is int else filled_in(item, find, kind) for item in value]
    if type(value) is dict:
        return {key: filled_in(item, find, kind) for key, item in value.items()}
    return value


# ---------------------------------------------------------------- dead code

_DIVISIONS = (aten.div, aten.floor_divide, aten.remainder, aten.fmod)
_CHECKED = {"index", "indices", "target"}


def can_fail(instruction: Instruction, block: Block) -> bool:
    """Whether the op can raise, as for a bad index. Eager code raises even for an unused result."""
    op = instruction.op
    if type(op) is not Op:
        inner = [(step, part) for part in blocks_of(op) for step in part.instructions]
        return type(op) is Expect or any(can_fail(*pair) for pair in inner)
    if op.overloadpacket in _DIVISIONS:
        is_whole = not block.types[instruction.outputs[0]].is_inexact()
        return is_whole and (type(divisor := instruction.args[1]) is Var or divisor == 0)
    return not _CHECKED.isdisjoint(argument_names(op)) and not op.is_view


@functools.lru_cache(256)
def pruned(block: Block, keeps_checks: bool = True) -> Block:
    """`block` without unused instructions. With `keeps_checks`, those that can raise stay."""
    needed, kept = {*block.results}, []
    for instruction in reversed(block.instructions):
        if not needed.isdisjoint(instruction.outputs) or (
            keeps_checks and can_fail(instruction, block)
        ):
            needed.update(instruction.inputs())
            kept.append(instruction)
    return Block(block.inputs, kept[::-1], block.results, block.types, block.default_dtype)
