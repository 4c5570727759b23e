"""What a recorded run is made of. It holds no tensors, so it can be the key of compiled code."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from treevmap.compat.operators import Op


class Variable(str):
    """The name of a tensor within a block."""

    __slots__ = ()


class Form(NamedTuple):
    """What a variable holds for one example. A tensor that is not `mapped` is the same for all."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    mapped: bool
    requires_grad: bool


class Instruction(NamedTuple):
    """`op` is one of torch's ops, a `Branches`, a `Scan`, a `While` or `EXPECT`."""

    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    outputs: Sequence[Variable]
    written: Sequence[Variable] = ()  # `op` gets copies of these, which then are the last outputs

    def inputs(self) -> list[Variable]:
        return variables_among((*self.args, *self.kwargs.values()))


_name = functools.cache(str)
EXPECT = "expect"  # Python was told that all entries of the first argument equal the second


class Draw(NamedTuple):
    """Random numbers that depend on no tensor. `fill(empty, *args)` makes any amount of them."""

    fill: Any
    args: tuple[Any, ...]


@dataclass(eq=False, repr=False, kw_only=True)
class Block:
    """A function of one example. Blocks are equal if they compute the same."""

    inputs: list[Variable]
    draws: dict[Variable, Draw]
    instructions: list[Instruction]
    results: list[Variable]
    forms: dict[Variable, Form]
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)

    @functools.cached_property
    def text(self) -> str:
        """Unlike the numbers themselves, text tells 1 from 1.0 and 0.0 from -0.0."""
        calls = [(_name(op) if type(op) is Op else op, *rest) for op, *rest in self.instructions]
        edges = [tuple(self.forms[name]) for name in (*self.inputs, *self.draws, *self.results)]
        return repr((self.inputs, self.draws, calls, self.results, edges, self.default_dtype))

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Block) and self.text == other.text


class Branches(NamedTuple):
    """Its arguments are the predicate, the inputs of `true`, and those of `false`."""

    true: Block
    false: Block
    dtypes: tuple[torch.dtype, ...]  # of the outputs. A branch may give a number of another one

    def blocks(self) -> tuple[Block, Block]:
        return self.true, self.false


class Scan(NamedTuple):
    """Its arguments are the carry, the `xs`, and what the body captures.

    The body gives the next carry and the `y`. In `xs` and `ys` the steps lie along dim 1.
    """

    body: Block
    steps: range
    stacked: int  # how many of the body's results are `y`


class While(NamedTuple):
    """Its arguments are the state, which begins with the predicate, and what the body captures."""

    body: Block


def variables_among(values: Iterable[Any]) -> list[Variable]:
    found = []
    for value in values:
        if type(value) is Variable:
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += variables_among(value)
    return found


def filled_in(value: Any, find: Any, kind: type = Variable) -> Any:
    """`value` with `find(part)` in place of each part of that `kind`."""
    if isinstance(value, (list, tuple)):
        return [
            find(item)
            if isinstance(item, kind)
            else item
            if type(item) in _ATOMS
            else filled_in(item, find, kind)
            for item in value
        ]
    if type(value) is dict:
        return {key: filled_in(item, find, kind) for key, item in value.items()}
    return find(value) if isinstance(value, kind) else value


_ATOMS = frozenset({int, float, bool, type(None)})
