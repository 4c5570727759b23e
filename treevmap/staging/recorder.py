"""Takes down the ops that the function runs for one example, below vmap and autograd.

An op that depends on nothing of the example is not taken down. Its result is right as it is, and
becomes an input of the record. So new weights change the inputs, and not the record.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from treevmap.auto.stops import Stop
from treevmap.compat.dispatch import (
    DispatchMode,
    PlainSubclass,
    no_function_modes,
    no_transforms,
    written_by,
)
from treevmap.compat.graph import is_custom_node
from treevmap.compat.operators import CHECKS, IS_ALL_TRUE, READS, RESHAPES
from treevmap.compat.tensors import is_dense, storage_key
from treevmap.runtime.level import Level
from treevmap.runtime.lines import user_line
from treevmap.staging.blocks import EXPECT, Block, Form, Instruction, Variable, filled_in
from treevmap.staging.ops import as_draw, draws_numbers, made_harmless
from treevmap.staging.scopes import Layout, Memory, NotRecordable, Scope, Value, form_of, layout_of
from treevmap.watch.journal import UndoLog
from treevmap.watch.storages import is_new_constant, tensors_among

aten = torch.ops.aten
_PLAIN = (Tensor, nn.Parameter, PlainSubclass)
_OWN_BACKWARD = "it is differentiated through an autograd.Function or a leaf of its own"


class Record(NamedTuple):
    """`samples` are what the block gave for the one example."""

    block: Block
    captured: list[Value | Tensor]
    samples: list[Tensor]

    def forms(self) -> list[Form]:
        return [self.block.forms[variable] for variable in self.block.results]


class Recorder(DispatchMode):
    """After a `refusal` it takes down nothing more, and only logs writes to shared tensors."""

    def __init__(self, level: Level) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.level, self.scope = level, Scope(None)
        self.memories: dict[int | None, Memory] = {}
        self.unused: dict[int | None, tuple[Scope, object]] = {}  # new, and no input so far
        self.refusal: Stop | None = None
        self.shared_writes = UndoLog()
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
        return (memory := self.memory_of(tensor)) is not None and memory.whole.form.mapped

    def define(self, tensor: Tensor, value: Value) -> Memory:
        storage, layout = tensor.untyped_storage(), layout_of(tensor)
        memory = Memory(storage=storage, scope=self.scope, layout=layout, whole=value)
        self.memories[storage_key(tensor)] = memory
        return memory

    def value_of(self, tensor: Tensor) -> Value | Tensor:
        memory = self.memory_of(tensor)
        if memory is None:
            if not (type(tensor) in _PLAIN or isinstance(tensor, PlainSubclass)) or not is_dense(
                tensor
            ):
                raise NotRecordable("it uses a tensor subclass or a sparse tensor")
            self.unused.pop(storage_key(tensor), None)
            self.has_gradients |= tensor.requires_grad and torch.is_grad_enabled()
            return tensor
        if not memory.scope.is_open:
            raise NotRecordable("it uses a tensor that Python kept from a branch or a step")
        if memory.is_stale:
            raise NotRecordable("it reads a tensor that a loop changes in place")
        layout = layout_of(tensor)
        value = memory.known(layout) or memory.view(layout, self.scope)
        if tensor.requires_grad and self.has_gradients and not _has_plain_history(tensor, value):
            raise NotRecordable(_OWN_BACKWARD)
        return value

    def variable_of(self, tensor: Tensor, keeps_gradient: bool = True) -> Variable:
        """`x.detach()` has the layout of `x`, so each use decides whether a gradient flows."""
        scope = self.scope
        variable = scope.variable_of(self.value_of(tensor))
        form = scope.forms[variable]
        if form.requires_grad and not (keeps_gradient and tensor.requires_grad):
            return scope.add(
                aten.detach.default, [variable], {}, form._replace(requires_grad=False)
            )[0].variable
        return variable

    def expect(self, tensor: Tensor, value: int) -> None:
        self.first_read = self.first_read or user_line()
        self.scope.add(EXPECT, [self.variable_of(tensor, False), value], {})

    def before_read(self, tensor: Tensor) -> None:
        """Python reads the one example's `tensor`. Compiled code checks that the others agree."""
        if not self.is_mapped(tensor):
            return
        if tensor.dtype is not torch.bool or tensor.numel() != 1:
            self.refuse("it reads the value of a tensor")
        elif self.refusal is None:
            with self.paused():
                self.expect(tensor, bool(tensor))

    # ------------------------------------------------------------ every op

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused:
            return func(*args, **kwargs)
        with no_function_modes():
            written = written_by(func, args, kwargs)
            written = written and tensors_among(written)
            try:
                for tensor in written:
                    self._before_write(tensor)
                if self.refusal is None:
                    return self._take_down(func, args, kwargs, written)
            except _TooLate as late:
                self.refuse(late.reason)
                return late.result
            except NotRecordable as error:
                self.refuse(str(error))
            return func(*args, **kwargs)

    def _before_write(self, tensor: Tensor) -> None:
        memory, key = self.memory_of(tensor), storage_key(tensor)
        if memory is None and self.unused.get(key, (None,))[0] is not self.scope:
            self.shared_writes.keep(tensor)
            self.refuse("it writes in place to a tensor that examples share")
        elif memory is not None and memory.scope is not self.scope:
            self.refuse("a branch or a step writes in place to a tensor that it captures")
        elif tensor.requires_grad and not torch.is_grad_enabled() and self.has_gradients:
            self.refuse("it writes under no_grad to a tensor that has a gradient")

    def _take_down(self, op: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
        tensors = tensors_among((*args, *kwargs.values()) if kwargs else args)
        memories = [*filter(None, map(self.memory_of, tensors))]
        is_random = draws_numbers(op, args, kwargs)
        mapped = is_random or any(memory.whole.form.mapped for memory in memories)
        writes_unrecorded = written and not all(map(self.memory_of, written))
        if not mapped and (writes_unrecorded or (tensors and not memories and op is not _CLONE)):
            return self._shared(op, args, kwargs, tensors)
        if writes_unrecorded or not hasattr(op, "tags"):
            raise NotRecordable(f"it calls {op} in a way that cannot be recorded")
        if mapped and op in CHECKS:
            self.expect(args[0], CHECKS[op])
            return args[0].new_ones(()) if op is IS_ALL_TRUE else None
        if op in READS:
            self.before_read(args[0])
            return op(*args, **kwargs)
        if is_random and (self.level.randomness != "different" or kwargs.get("generator")):
            raise NotRecordable('it draws with randomness="same", or from a generator of its own')
        draw = as_draw(op, args) if is_random else None
        before = [(layout_of(tensor), self.variable_of(tensor)) for tensor in written]
        # The one example may not get here, so it must not raise for the others.
        safe = made_harmless(op, args, self._harmless) if self.scope.outer is not None else args
        result = op(*safe, **kwargs)
        try:
            outputs = [result] if type(result) is Tensor else tensors_among((result,))
            if draw is not None:
                self._assign(result, self.scope.draw(draw, form_of(result, True, False)), written)
            elif outputs or written:
                self._add(
                    Instruction(op, args, kwargs, ()), tensors, outputs, written, before, mapped
                )
            elif mapped:
                raise NotRecordable(f"Python reads the result of {op}")
        except NotRecordable as error:
            raise _TooLate(str(error), result) from None
        return result

    def _harmless(self, tensor: Tensor, value: int) -> Tensor:
        return torch.full_like(tensor, value) if self.is_mapped(tensor) else tensor

    def _shared(self, op: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        result = op(*args, **kwargs)
        given = {*map(storage_key, tensors)}
        for tensor in tensors_among((result,)):
            key = storage_key(tensor)
            if key is not None and (key not in given or is_new_constant(op, tensor)):
                self.unused[key] = self.scope, tensor.untyped_storage()
        return result

    def _add(
        self,
        call: Instruction,
        tensors: list[Tensor],
        outputs: list[Tensor],
        written: list[Tensor],
        before: list[tuple[Layout, Variable]],
        mapped: bool,
    ) -> None:
        scope, op = self.scope, call.op
        given = {*map(storage_key, tensors)}
        is_view = not written and storage_key(outputs[0]) in given
        if is_view:
            return self._add_view(call, outputs)
        if any(
            layout[:3] != layout_of(t)[:3] for t, (layout, _) in zip(written, before, strict=True)
        ):
            if (
                op.overloadpacket in (aten.set_, aten.resize_, aten.resize_as_)
                or "out" in call.kwargs
            ):
                raise NotRecordable("it resizes a tensor")
            return None  # it only changed the layout, and the next use takes that view
        # The op writes to a copy, which then takes the place of its target.
        pairs = zip(written, before, strict=True)
        copies = {
            id(t): scope.add(_CLONE, [variable], {}, scope.forms[variable])[0].variable
            for t, (_, variable) in pairs
        }
        keeps_gradient, variables = torch.is_grad_enabled(), []

        def find(tensor: Tensor) -> Variable:
            variables.append(copies.get(id(tensor)) or self.variable_of(tensor, keeps_gradient))
            return variables[-1]

        args = filled_in(call.args, find, Tensor)
        kwargs = call.kwargs and filled_in(call.kwargs, find, Tensor)
        has_gradient = keeps_gradient and any(
            scope.forms[variable].requires_grad for variable in variables
        )
        forms = [_form_of_output(tensor, mapped, has_gradient) for tensor in outputs]
        for tensor, value in zip(outputs, scope.add(op, args, kwargs, *forms), strict=True):
            if id(tensor) not in copies:
                self._assign(tensor, value, ())
        for tensor in written:
            form = _form_of_output(tensor, mapped, has_gradient)
            self._assign(
                tensor, scope.add(aten.alias.default, [copies[id(tensor)]], {}, form)[0], written
            )

    def _add_view(self, call: Instruction, outputs: list[Tensor]) -> None:
        memory, scope = self.memory_of(outputs[0]), self.scope
        if memory is None:
            return
        base, layouts = self.value_of(call.args[0]), [*map(layout_of, outputs)]
        if call.op is aten.as_strided.default or all(map(memory.known, layouts)):
            return
        variable = scope.variable_of(base)
        form = scope.forms[variable]
        forms = [_form_of_output(tensor, form.mapped, form.requires_grad) for tensor in outputs]
        # A view needs the strides that the one example had, and a reshape does not.
        op, rest = (
            (_RESHAPE, [[*outputs[0].shape]]) if call.op in RESHAPES else (call.op, call.args[1:])
        )
        rest = filled_in(rest, self.variable_of, Tensor)
        memory.views.update(
            zip(layouts, scope.add(op, [variable, *rest], call.kwargs, *forms), strict=True)
        )

    def _assign(self, tensor: Tensor, value: Value, written: Sequence[Tensor]) -> None:
        if written:
            self.memories[storage_key(tensor)].write(layout_of(tensor), value, self.scope)
        elif is_dense(tensor) and type(tensor) is Tensor:
            self.define(tensor, value)
        else:
            raise NotRecordable("it uses a tensor subclass or a sparse tensor")

    # ------------------------------------------------------------ blocks

    def parameters(self, samples: Sequence[Tensor]) -> tuple[list[Tensor], list[Value]]:
        """Copies of `samples` that stand for inputs of the present scope."""
        with self.paused():
            copies = [sample.clone(memory_format=torch.contiguous_format) for sample in samples]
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

    def add_flow(
        self, op: object, args: Any, samples: Sequence[Tensor], forms: Sequence[Form]
    ) -> list[Tensor]:
        """Add an instruction of control flow. Gives tensors that stand for its outputs."""
        with self.paused():
            copies = [sample.clone(memory_format=torch.contiguous_format) for sample in samples]
        pairs = [*zip(copies, forms, strict=True)]
        forms = [form_of(copy, True, form.requires_grad) for copy, form in pairs]
        for copy, value in zip(copies, self.scope.add(op, args, {}, *forms), strict=True):
            self.define(copy, value)
            if copy.requires_grad:  # the history of a copy has only the steps that were recorded
                with self.paused():
                    copy.register_hook(lambda _: self.refuse("it differentiates control flow"))
        return copies


class _TooLate(Exception):
    """The op cannot be recorded, but has run, and must not run again."""

    def __init__(self, reason: str, result: object) -> None:
        self.reason, self.result = reason, result


def _form_of_output(tensor: Tensor, mapped: bool, has_gradient: bool) -> Form:
    """Below autograd, a result does not say yet whether it requires grad."""
    dtype = tensor.dtype
    has_gradient = has_gradient and (dtype.is_floating_point or dtype.is_complex)
    return Form(tuple(tensor.shape), dtype, tensor.device, mapped, has_gradient)


def _has_plain_history(tensor: Tensor, value: Value) -> bool:
    """Whether the recorded ops give `tensor` the gradient that autograd gives it."""
    node = tensor.grad_fn
    return value.form.requires_grad and node is not None and not is_custom_node(node)


_CLONE, _RESHAPE = aten.clone.default, aten.reshape.default
