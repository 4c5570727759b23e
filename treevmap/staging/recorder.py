"""Takes down the ops that the function runs for one example, below vmap and autograd.

An op that depends on nothing of the example is not taken down. Its result is right as it is, and
becomes an input of the record. So new weights change the inputs, and not the record. A tensor that
is right as it is for all examples is called shared here.
"""

import inspect
from typing import Any, Self

import torch
from torch import Tensor

from treevmap.compat.dispatch import DispatchMode, no_function_modes, written_by
from treevmap.compat.operators import CAST, CHECKS, IS_ALL_TRUE, READS, RESHAPES, Op
from treevmap.compat.tensors import storage_key
from treevmap.runtime.level import Level
from treevmap.runtime.lines import is_user_file
from treevmap.staging.blocks import Form, Variable, filled_in
from treevmap.staging.ops import (
    as_draw,
    draws_numbers,
    has_sparse_gradient,
    is_ordinary,
    made_harmless,
)
from treevmap.staging.scopes import Memory, NotRecordable, Value, form_of, layout_of
from treevmap.staging.tracking import Tracker, is_plain_tensor
from treevmap.watch.interception import Listener
from treevmap.watch.logs import UndoLog
from treevmap.watch.storages import is_new_constant, tensors_among

aten = torch.ops.aten
_NUMBERS = frozenset({int, float, bool, type(None)})
_CLONE, _RESHAPE = aten.clone.default, aten.reshape.default


class Recorder(Tracker, DispatchMode, Listener):
    """After a `refusal` it takes down nothing more, and only logs writes to shared tensors."""

    def __init__(self, level: Level) -> None:
        super().__init__(level)
        self.shared_writes = UndoLog()

    def __enter__(self) -> Self:
        self.listen()
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        self.stop_listening()

    def on_function(self, cls: Any) -> None:
        """Such a rule gets the real tensors, and may reach their memory without an op."""
        if is_user_file(inspect.getfile(cls.vmap)):
            self.refuse(f"{cls.__name__} has a vmap rule of its own")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused:
            return func(*args, **kwargs)
        with no_function_modes():
            is_usual = is_ordinary(func) and not self.has_gradients
            if is_usual and (result := self._take_down_quickly(func, args, kwargs)) is not None:
                return result
            written = written_by(func, args, kwargs)
            written = written and tensors_among(written)
            for tensor in written:
                self._before_write(tensor)
            results: list[Any] = []  # an op that has run must not run again
            try:
                if self.refusal is None:
                    self._take_down(func, args, kwargs, written, results)
            except NotRecordable as error:
                self.refuse(str(error))
            return results[0] if results else func(*args, **kwargs)

    def _take_down_quickly(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """For the usual op, whose tensors this block has just made. Each call records thousands."""
        scope, recent, variables, mapped = self.scope, self.recent, [], False
        for arg in args:
            if type(arg) is Tensor:
                if (found := recent.get(id(arg))) is None or found[0].scope is not scope:
                    return None
                mapped = mapped or found[0].form.mapped
                arg = found[0].variable
            elif type(arg) not in _NUMBERS and (type(arg) is not list or tensors_among(arg)):
                return None
            variables.append(arg)
        result: Tensor = op(*args, **kwargs)
        form = Form(tuple(result.shape), result.dtype, result.device, mapped, False)
        self.define(result, value := scope.add(op, variables, kwargs, form)[0])
        if op is CAST:  # vmap casts each Python number that meets a mapped scalar
            recent[id(result)] = value, result
        return result

    def _before_write(self, tensor: Tensor) -> None:
        self.recent.clear()
        memory, key = self.memory_of(tensor), storage_key(tensor)
        if memory is None and self.unused.get(key, (None,))[0] is not self.scope:
            self.shared_writes.keep(tensor)
            self.refuse("it writes in place to a tensor that examples share")
        elif memory is not None and memory.scope is not self.scope:
            self.refuse("a branch or a step writes in place to a tensor that it captures")
        elif tensor.requires_grad and not torch.is_grad_enabled() and self.has_gradients:
            self.refuse("it writes under no_grad to a tensor that has a gradient")
        elif memory is not None and memory.whole.form.requires_grad and not tensor.requires_grad:
            self.refuse("it writes through detach() to a tensor that has a gradient")

    def _take_down(
        self, op: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor], results: list[Any]
    ) -> None:
        tensors = tensors_among((*args, *kwargs.values()) if kwargs else args)
        is_random = draws_numbers(op, args, kwargs)
        mapped = is_random or any(map(self.is_mapped, tensors))
        writes_to_shared = written and not all(map(self.memory_of, written))
        if not mapped and (writes_to_shared or self._stays_shared(op, tensors)):
            results.append(op(*args, **kwargs))
            return self._note_unused(op, tensors, results[0])
        if writes_to_shared or type(op) is not Op:
            raise NotRecordable(f"it calls {op} in a way that cannot be recorded")
        if has_sparse_gradient(op, args, kwargs) and torch.is_grad_enabled():
            raise NotRecordable("it has a sparse gradient")
        if op in READS:
            return self.before_read(args[0])
        if mapped and op in CHECKS:
            self.expect(args[0], CHECKS[op])
            return results.append(args[0].new_ones(()) if op is IS_ALL_TRUE else None)
        if is_random and (self.level.randomness != "different" or kwargs.get("generator")):
            raise NotRecordable('it draws with randomness="same", or from a generator of its own')
        layouts = [*map(layout_of, written)]
        # The one example may not get here, and must not raise for that.
        safe = made_harmless(op, args, self._harmless) if self.scope.outer is not None else args
        results.append(result := op(*safe, **kwargs))
        outputs = [result] if type(result) is Tensor else tensors_among((result,))
        if is_random and (draw := as_draw(op, args)) is not None:
            value = self.scope.draw(draw, form_of(result, True, False))
            self._write(result, value) if written else self.define(result, value)
        elif layouts != [*map(layout_of, written)]:
            # `t_()` and the like only change the layout, and the next use takes that view.
            if op.overloadpacket in (aten.set_, aten.resize_, aten.resize_as_) or kwargs:
                raise NotRecordable("it resizes a tensor")
        elif written:
            self._add(op, args, kwargs, outputs, written, mapped)
        elif not outputs:
            if mapped:
                raise NotRecordable(f"Python reads the result of {op}")
        elif (memory := self.memory_of(outputs[0])) is not None:
            self._add_view(op, args, kwargs, outputs, memory)
        elif op.is_view and storage_key(outputs[0]) == storage_key(tensors[0]):
            return  # a view of a shared tensor, with the shape of a mapped one
        else:
            self._add(op, args, kwargs, outputs, [], mapped)

    def _stays_shared(self, op: Any, tensors: list[Tensor]) -> bool:
        """Whether an op on tensors that are not mapped can be left out of the record."""
        if not tensors or op is _CLONE:  # mapped values may yet be written to a clone
            return False
        # Within a branch or a step, only the examples that get there may add to a gradient.
        is_conditional = self.scope.outer is not None and torch.is_grad_enabled()
        has_gradient = is_conditional and any(tensor.requires_grad for tensor in tensors)
        if has_gradient and type(op) is Op and not op.is_view:
            return False
        return not any(map(self.memory_of, tensors))

    def _harmless(self, tensor: Tensor, value: int, is_valid: object) -> Tensor:
        return torch.full_like(tensor, value) if self.is_mapped(tensor) else tensor

    def _note_unused(self, op: Any, tensors: list[Tensor], result: object) -> None:
        given = {*map(storage_key, tensors)}
        for tensor in tensors_among((result,)):
            key = storage_key(tensor)
            if key is not None and (key not in given or is_new_constant(op, tensor)):
                self.unused[key] = self.scope, tensor.untyped_storage()

    def _add(
        self,
        op: Any,
        args: Any,
        kwargs: dict[str, Any],
        outputs: list[Tensor],
        written: list[Tensor],
        mapped: bool,
    ) -> None:
        scope, keeps_gradient, variables = self.scope, torch.is_grad_enabled(), {}

        def find(tensor: Tensor) -> Variable:
            if id(tensor) not in variables:
                variables[id(tensor)] = self.variable_of(tensor, keeps_gradient)
            return variables[id(tensor)]

        args, kwargs = filled_in(args, find, Tensor), kwargs and filled_in(kwargs, find, Tensor)
        has_gradient = any(scope.forms[variable].requires_grad for variable in variables.values())
        forms = [_form_of_output(tensor, mapped, has_gradient) for tensor in (*outputs, *written)]
        values = scope.add(op, args, kwargs, *forms, written=[*map(find, written)])
        for tensor, value in zip(outputs, values, strict=False):
            if not is_plain_tensor(tensor):
                raise NotRecordable("it uses a tensor subclass or a sparse tensor")
            if id(tensor) not in variables:
                self.define(tensor, value)
        for tensor, value in zip(written, values[len(outputs) :], strict=True):
            self._write(tensor, value)

    def _write(self, tensor: Tensor, value: Value) -> None:
        self.memories[storage_key(tensor)].write(layout_of(tensor), value, self.scope)

    def _add_view(
        self, op: Any, args: Any, kwargs: dict[str, Any], outputs: list[Tensor], memory: Memory
    ) -> None:
        base, layouts = self.value_of(args[0]), [*map(layout_of, outputs)]
        if op is aten.as_strided.default or all(map(memory.known, layouts)):
            return
        variable = self.scope.variable_of(base)
        form = self.scope.forms[variable]
        forms = [_form_of_output(tensor, form.mapped, form.requires_grad) for tensor in outputs]
        # A view needs the strides that the one example had, and a reshape does not.
        op, rest = (_RESHAPE, [forms[0].shape]) if op in RESHAPES else (op, args[1:])
        rest = filled_in(rest, self.variable_of, Tensor)
        values = self.scope.add(op, [variable, *rest], kwargs, *forms)
        for tensor, layout, value in zip(outputs, layouts, values, strict=True):
            memory.views[layout] = value
            self.remember(tensor, value)


def _form_of_output(tensor: Tensor, mapped: bool, has_gradient: bool) -> Form:
    """Below autograd, a result does not say yet whether it requires grad."""
    dtype = tensor.dtype
    has_gradient = has_gradient and (dtype.is_floating_point or dtype.is_complex)
    return Form(tuple(tensor.shape), dtype, tensor.device, mapped, has_gradient)
