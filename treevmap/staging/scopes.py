"""The blocks that are being recorded, and which variable holds the values of a real tensor."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treevmap.staging.blocks import Block, Draw, Form, Instruction, Variable

_VARIABLE = operator.attrgetter("variable")
Layout = tuple[Any, ...]  # where a tensor lies in its storage


_numbered = functools.cache(lambda number: Variable(f"%{number}"))


class Scope:
    """A block while it is recorded."""

    def __init__(self, outer: "Scope | None", is_branch: bool = False) -> None:
        self.outer, self.is_branch, self.is_open = outer, is_branch, True
        self.instructions: list[Instruction] = []
        self.forms: dict[Variable, Form] = {}
        self.draws: dict[Variable, Draw] = {}
        self.captures: dict[int, tuple[Value | Tensor, Variable]] = {}

    def new(self, form: Form) -> "Value":
        self.forms[variable := _numbered(len(self.forms))] = form
        return Value(self, variable, form)

    def add(
        self,
        op: Any,
        args: Any,
        kwargs: dict[str, Any],
        *forms: Form,
        written: Sequence[Variable] = (),
    ) -> "list[Value]":
        outputs = [*map(self.new, forms)]
        self.instructions.append(Instruction(op, args, kwargs, [*map(_VARIABLE, outputs)], written))
        return outputs

    def draw(self, draw: Draw, form: Form) -> "Value":
        """A branch gets its numbers from outside, so that it can run as a part of one kernel."""
        if self.is_branch and self.outer is not None:
            return self.outer.draw(draw, form)
        self.draws[(value := self.new(form)).variable] = draw
        return value

    def variable_of(self, value: "Value | Tensor") -> Variable:
        """A tensor, or a value of an outer scope, becomes an input."""
        if type(value) is Value and value.scope is self:
            return value.variable
        if id(value) not in self.captures:
            form = form_of(value, False, True) if isinstance(value, Tensor) else value.form
            self.captures[id(value)] = value, self.new(form).variable
        return self.captures[id(value)][1]

    def block(self, parameters: "list[Value]", results: list[Variable]) -> Block:
        inputs = [value.variable for value in parameters] + [
            variable for _, variable in self.captures.values()
        ]
        return Block(
            inputs=inputs,
            draws=self.draws,
            instructions=self.instructions,
            results=results,
            forms=self.forms,
        )


class Value(NamedTuple):
    scope: Scope
    variable: Variable
    form: Form


def form_of(tensor: Tensor, mapped: bool, has_gradient: bool) -> Form:
    requires_grad = has_gradient and tensor.requires_grad
    return Form(tuple(tensor.shape), tensor.dtype, tensor.device, mapped, requires_grad)


def layout_of(tensor: Tensor) -> Layout:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.is_conj()


@dataclass(slots=True, eq=False)
class Memory:
    """A storage that a recorded op has made. `whole` is the present value of all of it.

    A block cannot change a value, so a write makes a new `whole`, and views are then taken anew.
    Views are known by their layouts: holding them would change what auto mode sees of the run.
    """

    storage: object  # held, so that no other one gets its address
    scope: Scope
    layout: Layout
    whole: Value
    views: dict[Layout, Value] = field(default_factory=dict)
    was_written: bool = False
    is_stale: bool = False  # a compiled loop wrote to a copy of it

    def known(self, layout: Layout) -> Value | None:
        value = self.whole if layout == self.layout else self.views.get(layout)
        return value if value is not None and value.scope.is_open else None

    def view(self, layout: Layout, scope: Scope) -> Value:
        """Picks the entries out of `whole`."""
        args = [scope.variable_of(self.whole), self._place(layout)]
        form = self.whole.form._replace(shape=tuple(layout[0]))
        self.views[layout] = scope.add(_entries, args, {}, form)[0]
        return self.views[layout]

    def write(self, layout: Layout, value: Value, scope: Scope) -> None:
        whole = value
        if layout != self.layout:
            old, new = self.whole.form, value.form
            form = old._replace(
                mapped=old.mapped or new.mapped,
                requires_grad=old.requires_grad or new.requires_grad,
            )
            args = [scope.variable_of(self.whole), self._place(layout), scope.variable_of(value)]
            whole = scope.add(_with_entries, args, {}, form)[0]
        self.whole, self.views, self.was_written = whole, {layout: value}, True

    def _place(self, layout: Layout) -> "_Place":
        if layout[3:] != self.layout[3:]:
            raise NotRecordable("it writes to a tensor that it also views with another dtype")
        strides = self.layout[1]
        order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
        return _Place(order, [*layout[0]], [*layout[1]], layout[2] - self.layout[2])


class NotRecordable(Exception):
    """Its text says what the function does that compiled code could not."""


@dataclass
class _Place:
    """A view's place among the entries of a tensor, whose dims lie in memory in `order`."""

    order: list[int]
    shape: list[int]
    strides: list[int]
    offset: int

    def is_reshape(self, whole: Tensor) -> bool:
        order = [dim for dim in self.order if whole.shape[dim] > 1]
        is_dense = all(
            size == 1 or stride == math.prod(self.shape[dim + 1 :])
            for dim, (size, stride) in enumerate(zip(self.shape, self.strides, strict=True))
        )
        return is_dense and order == sorted(order) and math.prod(self.shape) == whole.numel()

    def positions(self, whole: Tensor) -> Tensor:
        numbers = torch.arange(whole.numel(), device=whole.device).view(whole.shape)
        in_memory = numbers.permute(self.order).contiguous().view(-1)
        return in_memory.as_strided(self.shape, self.strides, self.offset).reshape(-1)


def _entries(whole: Tensor, place: _Place) -> Tensor:
    if place.is_reshape(whole):
        return whole.reshape(place.shape)
    return whole.reshape(-1).index_select(0, place.positions(whole)).reshape(place.shape)


def _with_entries(whole: Tensor, place: _Place, values: Tensor) -> Tensor:
    flat = whole.reshape(-1).index_put((place.positions(whole),), values.reshape(-1))
    return flat.reshape(whole.shape)
