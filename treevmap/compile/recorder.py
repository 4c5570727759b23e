"""Records the ops that run on one example's plain tensors.

Only ops that depend on the example are recorded. The others simply run, and their results become
inputs of the record, as weights do. So no value in a record can go stale.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from treevmap.compat.devices import autocast_is_on
from treevmap.compat.dispatch import (
    DispatchMode,
    PlainSubclass,
    WrapperTensor,
    count_of_dispatch_modes,
    count_of_function_modes,
    no_dispatch_modes,
    no_function_modes,
    no_transforms,
    written_by,
)
from treevmap.compat.graph import is_custom_node
from treevmap.compat.operators import (
    CHECKS,
    IS_ALL_TRUE,
    OF_SHAPES,
    READS,
    RESHAPES,
    SPECIAL_ZEROS,
    Op,
    decomposed,
    functional_twin,
    is_composite,
    named_arguments,
)
from treevmap.compat.tensors import clone_with_history, is_dense, storage_key
from treevmap.compat.transforms import current_level, forward_ad_is_on
from treevmap.compat.wording import is_out_of_memory
from treevmap.compile.ir import (
    DETACH,
    NO_GRAD,
    Block,
    Expect,
    Instruction,
    Type,
    Var,
    View,
    type_of,
)
from treevmap.core.events import Cause
from treevmap.core.lines import user_line
from treevmap.watch.draws import RngSnapshot
from treevmap.watch.logs import UndoLog
from treevmap.watch.random_ops import source_of_draws
from treevmap.watch.storages import is_new_constant, map_tensors, tensors_among

T = TypeVar("T")
aten = torch.ops.aten
# After recorded control flow, tensors hold dummy values, so a Python `while` on them might not end.
_MOST_READS = 10_000
_MOST_COPIED = 1 << 16  # entries. A tensor that NumPy may write to is copied up to this size
_SPECIAL = (
    aten.as_strided.default,
    aten.clone.default,
    aten.embedding.default,
    aten.gather.default,
)
_PRODUCTS = {aten.mul.Tensor: 2, aten.div.Tensor: 1}  # how many leading arguments are factors
_NUMBERS = (int, float, bool)
_numbered = functools.cache(lambda number: Var(f"%{number}"))


@dataclass(slots=True)
class Value:
    var: Var
    has_grad: bool  # whether it depends on an input of its block that requires grad


class Scope:
    """A block while it is recorded."""

    def __init__(self, outer: "Scope | None") -> None:
        self.outer, self.is_open = outer, True
        self.may_differentiate = torch.is_grad_enabled()
        self.has_gradients = False
        self.instructions: list[Instruction] = []
        self.types: dict[Var, Type] = {}
        self.parameters: list[Var] = []
        self.captured: dict[Var, Tensor] = {}
        self.known: dict[int, _Known] = {}  # by the id of the tensor

    def new(self, kind: Type) -> Var:
        self.types[var := _numbered(len(self.types))] = kind
        return var

    def add(self, op: Any, args: Any, kind: Type, has_grad: bool) -> Value:
        self.instructions.append(Instruction(op, args, {}, [var := self.new(kind)]))
        return Value(var, has_grad)

    def close(self) -> None:
        self.is_open = False
        self.known.clear()  # break a reference cycle, which would keep the tensors until a GC run

    def block(self, results: list[Var]) -> Block:
        return Block([*self.parameters, *self.captured], self.instructions, results, self.types)


@dataclass(slots=True, eq=False)
class Memory:
    """A storage that holds the example's values. `whole` is the present value of all of it.

    A block cannot change a value, so a write makes a new `whole`, and views are then taken anew.
    """

    tensor: Tensor  # the first tensor seen with this storage. It is dense
    scope: Scope
    whole: Value
    layout: tuple[Any, ...] | None = None  # the original layout of `tensor`, filled in lazily
    writes: int = 0
    is_stale: bool = False  # whether eager code would have written to it, but the record did not
    twins: tuple[Tensor, ...] = ()  # tensors that would share this storage in eager code

    def has_grad(self) -> bool:
        return self.whole.has_grad and self.tensor.requires_grad


@dataclass(slots=True)
class _Known:
    tensor: Tensor  # held, so that no other one gets its id
    value: Value
    memory: Memory | None  # None for a tensor that all examples share
    writes: int
    is_input: bool


def is_plain_tensor(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) or isinstance(tensor, PlainSubclass)
    return is_plain and not isinstance(tensor, WrapperTensor) and is_dense(tensor)


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    kind = tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), kind


@functools.cache
def _is_ordinary(op: Any) -> bool:
    """Whether `op` needs none of the special cases in `Recorder._take_down`."""
    if type(op) is not Op or op in CHECKS or op in READS or op is DETACH:
        return False
    tags = (torch.Tag.nondeterministic_seeded, torch.Tag.dynamic_output_shape)
    is_special = op in _SPECIAL or op in RESHAPES or op in OF_SHAPES
    writes = functional_twin(op) is not op or "batch_norm" in op.name()
    return not (is_special or writes or is_composite(op) or any(tag in op.tags for tag in tags))


class Recorder(DispatchMode):
    """Records each op. One that cannot be recorded sets `refusal`, and the function runs on."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.scope = Scope(None)
        self.memories: dict[int | None, Memory] = {}
        # New tensors that all examples share.
        self.fresh: dict[int | None, tuple[Scope, Tensor]] = {}
        self.zeros: set[int | None] = set()  # see `_known_zeros`
        self.stop: object = None  # see `stopping_gradient`
        self.shared_writes = UndoLog()
        self.refusal: Cause | None = None
        self.first_read = ""  # the user's line where Python first read an example's value
        self.has_flow = False  # once control flow is recorded, tensors may hold dummy values
        self.reads, self.is_paused = 0, False
        self.is_watched = bool(count_of_dispatch_modes())  # by another mode, such as a checkpoint's
        self.draws: RngSnapshot | None = None  # to rewind the draws that caused the refusal
        # Whether a branch or a step has code that changes Python state, even if it did not run.
        self.may_change_state = False
        self.has_factors = False  # whether it refused only because eager code keeps factors

    def refuse(self, reason: str, remedy: str = "") -> None:
        self.refusal = self.refusal or Cause(user_line(), reason, remedy)

    def unrecorded(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function` on plain tensors, unrecorded. A checkpoint's mode still sees its ops."""
        if not self.is_watched:
            with no_function_modes(), no_transforms(), no_dispatch_modes():
                return function(*args)
        before, self.is_paused = self.is_paused, True
        try:
            with no_function_modes(), no_transforms():
                return function(*args)
        finally:
            self.is_paused = before

    # ------------------------------------------------------------ tensors and their values

    def has(self, tensor: Tensor) -> bool:
        """Whether `tensor` may differ between examples."""
        return storage_key(tensor) in self.memories

    def define(self, tensor: Tensor, value: Value, is_input: bool = False) -> None:
        memory = self.memories.get(key := storage_key(tensor))
        if memory is None:
            if key is None or tensor.is_nested:
                return self.refuse("it makes a sparse tensor")
            memory = self.memories[key] = Memory(tensor, self.scope, value)
        self.scope.known[id(tensor)] = _Known(tensor, value, memory, memory.writes, is_input)

    def parameter(self, sample: Tensor, requires_grad: bool) -> Tensor:
        """A copy of `sample` that stands for the next input of the block."""
        tensor = self.unrecorded(writable_copy, sample, requires_grad)
        with no_function_modes():
            has_grad = tensor.requires_grad
            self.scope.parameters.append(var := self.scope.new(type_of(tensor)))
            self.scope.has_gradients |= has_grad
            self.define(tensor, Value(var, has_grad), is_input=True)
        return tensor

    def value_of(self, tensor: Tensor, is_grad_enabled: bool | None = None) -> Value:
        """The recorded value of `tensor`, passed through NO_GRAD if this use gets no gradient.

        That is decided at each use, because `x.detach()` shares its recorded value with `x`.
        """
        scope = self.scope
        known = scope.known.get(id(tensor))
        if known is None or (known.memory is not None and known.writes != known.memory.writes):
            known = self._looked_up(tensor)
        if not scope.has_gradients:
            return known.value
        node = None if known.is_input or not tensor.requires_grad else tensor.grad_fn
        if is_custom_node(node) and not hasattr(node, "flow"):
            self.refuse("its gradient passes an autograd.Function", "Write it with torch's ops.")
        is_enabled = torch.is_grad_enabled() if is_grad_enabled is None else is_grad_enabled
        if not known.value.has_grad or (is_enabled and (known.is_input or node is not None)):
            return known.value
        return scope.add(NO_GRAD, [known.value.var], type_of(tensor), False)

    def _looked_up(self, tensor: Tensor) -> _Known:
        scope, memory = self.scope, self.memories.get(storage_key(tensor))
        if memory is not None and memory.is_stale:
            self.refuse("it reads a tensor that a branch or a loop changes in place")
        if memory is None or memory.scope is not scope:
            if memory is not None and not memory.scope.is_open:
                self.refuse("it uses a tensor that Python kept from a branch or a step")
            return self._captured(tensor, memory)
        value = memory.whole
        if (view := self._view_of(memory, tensor)) is not None:
            value = scope.add(view, [value.var], type_of(tensor), value.has_grad)
        self.define(tensor, value)
        return scope.known[id(tensor)]

    def _captured(self, tensor: Tensor, memory: Memory | None) -> _Known:
        scope = self.scope
        has_grad = scope.may_differentiate and tensor.requires_grad
        scope.has_gradients |= has_grad
        scope.captured[var := scope.new(type_of(tensor))] = tensor
        known = _Known(tensor, Value(var, has_grad), memory, memory.writes if memory else 0, True)
        if not is_plain_tensor(tensor):
            self.refuse("it uses a tensor subclass or a sparse tensor")
        elif memory is None and not has_grad and _may_be_numpys(tensor):
            # Capture a copy for each use, since NumPy may write to the tensor in between.
            scope.captured[var] = self.unrecorded(tensor.clone)
            return known
        scope.known[id(tensor)] = known
        return known

    def before_change(self, tensor: Tensor) -> None:
        """Give earlier uses of the shared `tensor` a copy, because it is about to change."""
        key = storage_key(tensor)
        scope: Scope | None = self.scope
        while scope is not None:
            for var, captured in scope.captured.items():
                if storage_key(captured) == key:
                    scope.captured[var] = self.unrecorded(clone_with_history, captured)
                    scope.known.pop(id(captured), None)
            scope = scope.outer

    def _view_of(self, memory: Memory, tensor: Tensor) -> View | None:
        """The part of `memory` that `tensor` views, or None if it is all of it."""
        memory.layout = whole = memory.layout or layout_of(memory.tensor)
        if (layout := layout_of(tensor)) == whole:
            return None
        if layout[3] != whole[3]:
            self.refuse("it writes to a tensor that it also views with another dtype")
        order = sorted(range(len(whole[1])), key=lambda dim: -whole[1][dim])
        return View(tuple(order), layout[0], layout[1], layout[2] - whole[2])

    def stopping_gradient(self, op: Any, tensor: Tensor) -> Tensor:
        """Run and record DETACH or NO_GRAD. The detaches that autograd makes are not recorded."""
        self.stop = op
        try:
            return op(tensor)  # type: ignore[no-any-return]
        finally:
            self.stop = None

    def expect(self, tensor: Tensor, value: int) -> None:
        var = self.value_of(tensor).var
        self.scope.instructions.append(Instruction(Expect(value), [var], {}, []))

    # ------------------------------------------------------------ every op

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_paused:
            return op(*args, **kwargs or {})
        with no_function_modes():
            if _is_ordinary(op) and not (self.zeros and op in _PRODUCTS):
                known = self.scope.known
                for arg in args[0] if args and type(args[0]) is list else args:
                    # Fast path: most ops have an operand that an earlier recorded op made.
                    if (found := known.get(id(arg))) is not None and found.memory is not None:
                        return self._add(op, args, kwargs or {})
            return self._take_down(op, args, kwargs or {})

    def _operands(self, args: Iterable[Any], values: list[Value]) -> list[Any]:
        """`args` with each tensor replaced by its variable. Appends their values to `values`."""
        operands: list[Any] = []
        for arg in args:
            if (cls := type(arg)) is list:
                arg = self._operands(arg, values)
            elif cls is Tensor or (cls not in _NUMBERS and isinstance(arg, Tensor)):
                values.append(value := self.value_of(arg))
                arg = value.var
            operands.append(arg)
        return operands

    def _add(self, op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
        scope = self.scope
        values: list[Value] = []
        operands = self._operands(args, values)
        keywords = kwargs and dict(
            zip(kwargs, self._operands(kwargs.values(), values), strict=True)
        )
        try:
            result = op(*args, **kwargs)
        except (RuntimeError, IndexError) as error:
            if is_out_of_memory(error) or not (scope.outer or self.has_flow):
                raise
            result = _made_up(op, args, kwargs)
        outputs, has_grad = [], scope.has_gradients and any(value.has_grad for value in values)
        for tensor in (result,) if type(result) is Tensor else tensors_among((result,)):
            outputs.append(var := scope.new(kind := type_of(tensor)))
            self.define(tensor, Value(var, has_grad and kind.is_inexact()))
        if not outputs:
            self.refuse(f"Python reads the result of {op}")
        scope.instructions.append(Instruction(op, operands, keywords, outputs))
        return result

    def add_directly(self, op: Op, func: Callable[..., Tensor], args: Any, more: list[int]) -> Any:
        """Run `func(*args)` and record it as `op`, with `more` inserted after the first argument.

        This bypasses the dispatch mode, and takes a third of the time. Returns None if another mode
        or a transform may change the call, if no argument is the example's, or if the call fails.
        """
        is_only_mode = count_of_dispatch_modes() == 1 and not count_of_function_modes()
        if (
            not is_only_mode
            or current_level() is not None
            or autocast_is_on()
            or forward_ad_is_on()
        ):
            return None
        scope, tensors = self.scope, args[0] if type(args[0]) is list else args
        for tensor in tensors:
            if type(tensor) is Tensor and storage_key(tensor) in self.memories:
                break
        else:
            return None
        values: list[Value] = []
        operands = self._operands(args, values)
        try:
            with no_dispatch_modes():
                result = func(*args)
        except (RuntimeError, IndexError):
            return None
        has_grad = scope.has_gradients and result.requires_grad
        self.define(result, Value(var := scope.new(type_of(result)), has_grad))
        operands[1:1] = more
        scope.instructions.append(tuple.__new__(Instruction, (op, operands, {}, [var])))
        return result

    def _take_down(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = tensors_among((*args, *kwargs.values()))
        if type(op) is not Op or any(isinstance(t, WrapperTensor) for t in tensors):
            self.refuse(f"it calls {op}, which cannot be recorded")
            return op(*args, **kwargs)
        if (zeros := self._known_zeros(op, args, kwargs)) is not None:
            self.zeros.add(storage_key(zeros))
            return zeros
        if op not in READS and is_composite(op):  # as under inference mode
            with self:
                return decomposed(op, *args, **kwargs)
        if torch.Tag.nondeterministic_seeded in op.tags and (
            source := source_of_draws(op, args, kwargs)
        ):
            self.refuse('it draws with randomness="same", or from a generator of its own')
            self.draws = self.draws or RngSnapshot(must_repeat=False)
            self.draws.before_draw(source)
        if targets := tensors_among(written_by(op, args, kwargs)):
            return self._write(op, args, kwargs, targets)
        # Record a clone of a weight, though it is shared. The example's values may be written to
        # it later, and its gradient must still reach the weight.
        keeps_history = op is aten.clone.default and args[0].requires_grad
        if not (any(map(self.has, tensors)) or (keeps_history and torch.is_grad_enabled())):
            return self._run_shared(op, args, kwargs, tensors)
        if self.stop is not None and op in (DETACH, aten.clone.default):
            value, result = self.value_of(args[0]), op(*args, **kwargs)
            self.define(result, self.scope.add(self.stop, [value.var], type_of(result), False))
            return result
        if op in OF_SHAPES:
            return op(*args, **kwargs)
        if op in READS or op in CHECKS:
            return self._read(op, args)
        if op is DETACH or op is aten.as_strided.default:
            return self._alias(op, args, kwargs)
        if op is aten.index.Tensor:
            args = args[0], self._without_masks(args[1])
        elif torch.Tag.dynamic_output_shape in op.tags:
            self.refuse(f"the shape of the result of {op} depends on values")
        elif op.overloadpacket in (aten.embedding, aten.gather) and args[0].requires_grad:
            named = named_arguments(op, args, kwargs)
            if torch.is_grad_enabled() and (named.get("sparse") or named.get("sparse_grad")):
                self.refuse("it has a sparse gradient")
        result = self._add(op, args, kwargs)
        if op in RESHAPES:  # record a reshape, as a view would need this example's strides
            last = self.scope.instructions.pop()
            operands = [last.args[0], [*result.shape]]
            self.scope.instructions.append(last._replace(op=aten.reshape.default, args=operands))
        elif op is aten.clone.default and (args[0].is_conj() or args[0].is_neg()):
            # torch makes this copy below autograd, so it has no `grad_fn`. Marking it as an input
            # keeps `value_of` from stopping its gradient.
            self.scope.known[id(result)].is_input = True
        return result

    def _known_zeros(self, op: Op, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """Plain zeros if `op` makes a ZeroTensor, or multiplies one. Otherwise None.

        Forward mode uses a ZeroTensor as a constant's tangent, and its ops are very slow. As in
        torch, the product of these zeros with infinity is zero too.
        """
        if op is SPECIAL_ZEROS:
            return self._run_shared(aten.zeros.default, args, kwargs, [])  # type: ignore[no-any-return]
        factors = args[: _PRODUCTS.get(op, 0)]
        if self.zeros.isdisjoint(map(storage_key, tensors_among(factors))):
            return None
        return self._run_shared(aten.zeros_like.default, [op(*args)], {}, [])  # type: ignore[no-any-return]

    def _run_shared(self, op: Op, args: Any, kwargs: dict[str, Any], given: list[Tensor]) -> Any:
        result = op(*args, **kwargs)
        for tensor in (
            () if op.is_view and op is not aten.lift_fresh.default else tensors_among([result])
        ):
            key = storage_key(tensor)
            if key not in map(storage_key, given) or is_new_constant(op, tensor):
                self.fresh[key] = self.scope, tensor
        return result

    def _alias(self, op: Op, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """`as_strided` is not recorded: its result is recognized by its layout when it is used."""
        result: Tensor = op(*args, **kwargs)
        known = self.scope.known.get(id(args[0]))
        if op is DETACH and known is not None:
            self.scope.known[id(result)] = replace(known, tensor=result, is_input=False)
        return result

    def _read(self, op: Op, args: Any) -> Any:
        """Let Python read a value, and record a check that the other examples have the same."""
        if op in CHECKS:
            self.expect(args[0], CHECKS[op])
            return args[0].new_ones(()) if op is IS_ALL_TRUE else None
        self.first_read, self.reads = self.first_read or user_line(), self.reads + 1
        if self.has_flow and self.reads > _MOST_READS:
            raise RuntimeError("a loop in Python depends on the result of control flow")
        value = op(*args)
        if args[0].dtype is torch.bool:
            self.expect(args[0], value)
        else:
            self.refuse("it reads the value of a tensor", "Keep it in a tensor.")
        return value

    def _without_masks(self, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Turn masks into integer indices, so the record shows how many entries each picks."""
        found: list[Tensor | None] = []
        for index in indices:
            if index is None or index.dtype not in (torch.bool, torch.uint8):
                found.append(index)
                continue
            if self.has(index):
                self.refuse("it indexes by a mask, so a shape depends on values")
            found += index.nonzero().unbind(1)
        return found

    # ------------------------------------------------------------ writes

    def _write(self, op: Op, args: Any, kwargs: dict[str, Any], targets: list[Tensor]) -> Any:
        """An in-place op is recorded as its out-of-place variant."""
        is_shared = not any(map(self.has, tensors_among((*args, *kwargs.values()))))
        if torch.Tag.inplace_view in op.tags:
            return self._change_of_view(op, args, kwargs)
        are_own = [self._prepare(target, is_shared) for target in targets]
        if is_shared or not all(are_own):
            return op(*args, **kwargs)
        keywords = {name: value for name, value in kwargs.items() if not _is_among(value, targets)}
        if op is aten.copy_.default:
            results, values = [args[1]], [self.value_of(args[1])]
        elif (twin := functional_twin(op)) is not None and twin is not op:
            results = tensors_among([self._add(twin, args, keywords)])
            values = [self.scope.known[id(result)].value for result in results]
        else:
            self.refuse(f"it calls {op}, which writes to a buffer")
            return op(*args, **kwargs)
        for target, result, value in zip(targets, results, values, strict=True):
            if op is not aten.copy_.default and (
                result.shape != target.shape or not torch.can_cast(result.dtype, target.dtype)
            ):
                self.refuse(f"{op} resizes or casts its result")
                return op(*args, **kwargs)
            if self.memories[storage_key(target)].has_grad() and not _is_seen_by_autograd(target):
                self._assign_unseen(op, target, value)
            else:
                self._assign(target, value)
            target.copy_(result)
        if op.name().startswith("aten::_foreach"):
            return None
        return targets[0] if len(targets) == 1 else tuple(targets)

    def _change_of_view(self, op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
        """After `t_()` and the like, the next use finds the tensor by its new layout."""
        tensor = args[0]
        if (memory := self.memories.get(storage_key(tensor))) is None:
            self.before_change(tensor)
            self.fresh.pop(storage_key(tensor), None)
        elif memory.scope is not self.scope or op.overloadpacket in (aten.set_, aten.resize_):
            self.refuse("it changes the shape of a tensor in place")
        else:
            memory.layout = memory.layout or layout_of(memory.tensor)
            self.scope.known.pop(id(tensor), None)
        return op(*args, **kwargs)

    def _prepare(self, target: Tensor, is_shared: bool) -> bool:
        """Whether the block may write to `target`. If not, the run is refused."""
        key, scope = storage_key(target), self.scope
        self.zeros.discard(key)
        if key not in self.memories:
            owner, first = self.fresh.get(key, (None, target))
            if owner is not scope:
                self.shared_writes.keep(target)
                self.refuse("it writes in place to a tensor that examples or steps share")
                return False
            if not is_shared:
                value = self._captured(first, None).value
            self.before_change(target)
            if is_shared:
                return True
            self.define(first, value)
        memory = self.memories[key]
        if memory.scope is not scope:
            self.refuse("a branch or a step writes in place to a tensor that it captures")
        return memory.scope is scope

    def _assign(self, target: Tensor, value: Value) -> None:
        scope, memory, kind = self.scope, self.memories[storage_key(target)], type_of(target)
        given, has_grad = scope.types[value.var], value.has_grad and kind.is_inexact()
        if given[1:] != kind[1:]:
            cast = [value.var, kind.device, kind.dtype]
            value = scope.add(aten.to.device, cast, kind._replace(shape=given.shape), has_grad)
        if given.shape != kind.shape:
            value = scope.add(aten.expand.default, [value.var, [*kind.shape]], kind, has_grad)
        whole = memory.whole
        if (view := self._view_of(memory, target)) is None:
            memory.whole = value
        else:
            operands, has_grad = [whole.var, value.var], whole.has_grad or has_grad
            memory.whole = scope.add(view, operands, scope.types[whole.var], has_grad)
        self.note_write(memory)
        self.define(target, value)

    def _assign_unseen(self, op: Op, target: Tensor, value: Value) -> None:
        """Record a write that autograd does not see: it changes the values, but not the gradient.

        Only `clamp_` is allowed, which distributions apply to their draws through `detach()`.
        """
        if op.overloadpacket is not aten.clamp_:
            self.refuse("it writes without a gradient to a tensor that has one")
        memory, add = self.memories[storage_key(target)], self.scope.add
        kind = self.scope.types[old := memory.whole.var]
        self._assign(target, value)
        before, after = (add(DETACH, [v], kind, False) for v in (old, memory.whole.var))
        zero = add(aten.sub.Tensor, [old, before.var], kind, True)
        zero = add(aten.nan_to_num.default, [zero.var], kind, True)
        memory.whole = add(aten.add.Tensor, [after.var, zero.var], kind, True)

    def note_write(self, memory: Memory) -> None:
        memory.writes += 1
        for twin in memory.twins:
            self.make_stale(twin)

    def make_stale(self, tensor: Tensor) -> None:
        """Refuse later reads of `tensor`: eager code would write to it, the record to a copy."""
        if (memory := self.memories.get(key := storage_key(tensor))) is None:
            if self.fresh.get(key, (None,))[0] is not self.scope:
                return self.refuse("it writes in place to a tensor that examples share")
            self.define(tensor, self.value_of(tensor))
            memory = self.memories[key]
        if memory.scope is not self.scope:
            self.refuse("a branch or a step writes in place to a tensor that it captures")
        memory.is_stale, memory.writes = True, memory.writes + 1

    # ------------------------------------------------------------ control flow

    def open_scope(self) -> Scope:
        self.scope = Scope(self.scope)
        return self.scope

    def close_scope(self) -> None:
        assert self.scope.outer is not None
        self.scope.close()
        self.scope = self.scope.outer

    def add_flow(
        self,
        op: object,
        operands: Sequence[Tensor],
        make_outputs: Callable[[], list[Tensor]],
        is_grad_enabled: bool,
    ) -> list[Tensor]:
        """Record the control flow `op`, and return tensors that stand for its outputs."""
        with no_function_modes():
            values = [self.value_of(tensor, is_grad_enabled) for tensor in operands]
            has_grad, scope = any(value.has_grad for value in values), self.scope
            outputs = self.unrecorded(make_outputs)
            names = [scope.new(type_of(tensor)) for tensor in outputs]
            scope.instructions.append(Instruction(op, [value.var for value in values], {}, names))
            for tensor, var in zip(outputs, names, strict=True):
                self.define(tensor, Value(var, has_grad and scope.types[var].is_inexact()))
        return outputs


def writable_copy(sample: Tensor, requires_grad: bool) -> Tensor:
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return writable_copy(sample, requires_grad)
    tensor = (sample.detach() if sample.requires_grad else sample).clone().contiguous()
    if requires_grad and (tensor.is_floating_point() or tensor.is_complex()):
        tensor.requires_grad = True
        return tensor.clone()  # a leaf could not be written to
    return tensor


def _is_seen_by_autograd(target: Tensor) -> bool:
    return target.requires_grad and torch.is_grad_enabled()


def _may_be_numpys(tensor: Tensor) -> bool:
    return not tensor.untyped_storage().resizable() and tensor.numel() <= _MOST_COPIED


def _is_among(value: object, tensors: Sequence[Tensor]) -> bool:
    return any(value is tensor for tensor in tensors)


def _made_up(op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
    """A dummy result for an op that failed on this example, which may never take this path."""
    device = tensors_among(args)[0].device
    args, kwargs = map_tensors(lambda tensor: tensor.to("meta"), (args, kwargs))
    result = op(*args, **kwargs)
    return map_tensors(lambda tensor: torch.ones_like(tensor, device=device), result)
