"""The state of a recording: the open blocks, and which value each real tensor stands for."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from treevmap.auto.stops import Stop
from treevmap.compat.dispatch import PlainSubclass, WrapperTensor, no_function_modes, no_transforms
from treevmap.compat.graph import has_hooks, is_custom_node
from treevmap.compat.tensors import is_dense, key_of_storage, storage_key
from treevmap.runtime.level import Level
from treevmap.runtime.lines import user_line
from treevmap.staging.blocks import EXPECT, Block, Form, Variable
from treevmap.staging.scopes import Memory, NotRecordable, Scope, Value, form_of, layout_of

_DETACH = torch.ops.aten.detach.default


class Record(NamedTuple):
    """`samples` are what the block gave for the one example."""

    block: Block
    captured: list[Value | Tensor]
    samples: list[Tensor]

    def forms(self) -> list[Form]:
        return [self.block.forms[variable] for variable in self.block.results]


def is_plain_tensor(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) or isinstance(tensor, PlainSubclass)
    return is_plain and is_dense(tensor) and not isinstance(tensor, WrapperTensor)


class Tracker:
    def __init__(self, level: Level) -> None:
        super().__init__()
        self.level, self.scope = level, Scope(None)
        self.memories: dict[int | None, Memory] = {}
        self.recent: dict[int, tuple[Value, Tensor]] = {}  # by id, to save time
        self.unused: dict[int | None, tuple[Scope, object]] = {}  # shared, new, and not read yet
        self.refusal: Stop | None = None
        self.has_gradients = self.has_loops = self.is_paused = False
        self.first_flow = ""  # the line of the first loop or branch
        self.first_read = ""  # the line at which Python first read a value

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or Stop(user_line(), reason)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For our own ops on real tensors."""
        was_paused, self.is_paused = self.is_paused, True
        try:
            with no_function_modes(), no_transforms():
                yield
        finally:
            self.is_paused = was_paused

    # ------------------------------------------------------------ tensors and their values

    def memory_of(self, tensor: Tensor) -> Memory | None:
        """None for a tensor whose real values are right for all examples."""
        memory = self.memories.get(storage_key(tensor))
        is_done = memory is not None and not (memory.scope.is_open or memory.whole.form.mapped)
        return None if is_done else memory

    def is_mapped(self, tensor: Tensor) -> bool:
        if found := self.recent.get(id(tensor)):
            return found[0].form.mapped
        return (memory := self.memory_of(tensor)) is not None and memory.whole.form.mapped

    def define(self, tensor: Tensor, value: Value) -> None:
        """For a tensor with a new storage."""
        storage = tensor.untyped_storage()
        self.memories[key_of_storage(storage)] = Memory(
            storage, self.scope, layout_of(tensor), value
        )
        self.remember(tensor, value)

    def remember(self, tensor: Tensor, value: Value) -> None:
        """Holding any other tensor could keep auto mode from giving it rows."""
        if value.form.mapped:
            self.recent[id(tensor)] = value, tensor

    def value_of(self, tensor: Tensor) -> Value | Tensor:
        """The tensor itself, if it is an input of the whole record."""
        value = found[0] if (found := self.recent.get(id(tensor))) else self._looked_up(tensor)
        if value is None:
            if not is_plain_tensor(tensor):
                raise NotRecordable("it uses a tensor subclass or a sparse tensor")
            self.unused.pop(storage_key(tensor), None)
            self.has_gradients |= tensor.requires_grad and torch.is_grad_enabled()
            return tensor
        if self.has_gradients and tensor.requires_grad:
            node = tensor.grad_fn
            if node is None or is_custom_node(node) or not value.form.requires_grad:
                raise NotRecordable("its gradient passes an autograd.Function or a new leaf")
            if has_hooks(tensor) or tensor.retains_grad:
                raise NotRecordable("it puts a hook on a tensor")
        return value

    def _looked_up(self, tensor: Tensor) -> Value | None:
        if (memory := self.memory_of(tensor)) is None:
            return None
        if not memory.scope.is_open:
            raise NotRecordable("it uses a tensor that Python kept from a branch or a step")
        if memory.is_stale:
            raise NotRecordable("it reads a tensor that a loop changes in place")
        layout = layout_of(tensor)
        return memory.known(layout) or memory.view(layout, self.scope)

    def variable_of(self, tensor: Tensor, keeps_gradient: bool = True) -> Variable:
        """`x.detach()` has the layout of `x`, so each use decides whether a gradient flows."""
        scope = self.scope
        variable = scope.variable_of(self.value_of(tensor))
        form = scope.forms[variable]
        if form.requires_grad and not (keeps_gradient and tensor.requires_grad):
            cut = form._replace(requires_grad=False)
            return scope.add(_DETACH, [variable], {}, cut)[0].variable
        return variable

    def expect(self, tensor: Tensor, value: int) -> None:
        self.first_read = self.first_read or user_line()
        self.scope.add(EXPECT, [self.variable_of(tensor, False), value], {})

    def before_read(self, tensor: Tensor) -> None:
        """Python reads the one example's `tensor`. Compiled code checks that the others agree."""
        if self.refusal is not None or not self.is_mapped(tensor):
            return
        if tensor.dtype is not torch.bool or tensor.numel() != 1:
            return self.refuse("it reads the value of a tensor")
        with self.paused():
            self.expect(tensor, bool(tensor))

    # ------------------------------------------------------------ blocks

    def _copies(self, samples: Sequence[Tensor]) -> list[Tensor]:
        with self.paused():
            return [sample.clone(memory_format=torch.contiguous_format) for sample in samples]

    def parameters(self, samples: Sequence[Tensor]) -> tuple[list[Tensor], list[Value]]:
        """Copies of `samples` that stand for inputs of the present scope."""
        copies = self._copies(samples)
        values = [self.scope.new(form_of(copy, True, True)) for copy in copies]
        self.has_gradients |= any(value.form.requires_grad for value in values)
        for copy, value in zip(copies, values, strict=True):
            self.define(copy, value)
        return copies, values

    def close(self, parameters: list[Value], results: list[Tensor]) -> Record:
        scope = self.scope
        with no_function_modes():
            block = scope.block(parameters, [*map(self.variable_of, results)])
        return Record(block, [value for value, _ in scope.captures.values()], results)

    def record(
        self,
        run: Callable[[list[Tensor]], list[Tensor]],
        samples: Sequence[Tensor],
        is_branch: bool,
    ) -> Record:
        """Record `run`, on tensors like `samples`, as a block within the present one."""
        outer, self.scope = self.scope, Scope(self.scope, is_branch)
        try:
            copies, parameters = self.parameters(samples)
            return self.close(parameters, run(copies))
        finally:
            self.scope.is_open, self.scope = False, outer
            self.recent.clear()

    def add_flow(
        self, op: object, args: Any, samples: Sequence[Tensor], forms: Sequence[Form]
    ) -> list[Tensor]:
        """Add an instruction of control flow. Gives tensors that stand for its outputs."""
        copies = self._copies(samples)
        forms = [
            form_of(c, True, form.requires_grad) for c, form in zip(copies, forms, strict=True)
        ]
        for copy, value in zip(copies, self.scope.add(op, args, {}, *forms), strict=True):
            self.define(copy, value)
            with self.paused():
                if node := copy.grad_fn:  # a copy's history has only the steps that were recorded
                    node.register_prehook(functools.partial(_refuse_backward, weakref.ref(self)))
        return copies


def _refuse_backward(tracker: "weakref.ref[Tracker]", gradients: object) -> None:
    if (alive := tracker()) is not None:
        alive.refuse("it differentiates control flow")
