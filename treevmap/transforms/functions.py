"""Lets any `autograd.Function` run under our derivatives, with the contract of plain autograd.

Its forward, backward and jvp each run in a gradient level of their own, where `requires_grad` and
inner backward passes work as they do for one example. The tensors that it captures become
further inputs (closure conversion). The transforms outside see only `_Node`, which they accept.
If vmap refuses the code, it runs for each example in turn.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual
from torch.utils.weak import WeakIdKeyDictionary

from treevmap.compat.graph import (
    BackwardHookFunction,
    apply_as_formula,
    apply_by_torch,
    backward_of,
    call_backward,
    for_one_level,
    gradient_hooks,
    has_setup_context,
    is_formula_of_op,
    is_once_differentiable,
    new_context,
)
from treevmap.compat.tensors import requires_grad
from treevmap.compat.transforms import (
    current_level,
    derivative_modes,
    forward_ad_is_on,
    gradient_level,
    is_any_map_running,
    is_batched,
    is_wrapped,
    level_of,
    not_recording,
    physical,
    running_maps,
    tangents_enabled,
    without_dead_wrappers,
    wrap_for_grad,
)
from treevmap.containers.flatten import flatten
from treevmap.core.errors import Problem, is_final
from treevmap.core.frame import current_frame
from treevmap.core.lines import is_raised_by_user
from treevmap.transforms.closures import USE_A_LOOP, Closure, is_constant, is_weight
from treevmap.transforms.kernel import kernel
from treevmap.transforms.lifting import Tree, is_differentiable
from treevmap.watch.storages import map_tensors, tensors_among
from treevmap.watch.writes import WriteTracker

Kind = tuple[torch.Size, torch.dtype, torch.device]


class _CannotLoop(RuntimeError):
    """Running the Function for each example in turn would not help."""


class _Captures(Exception):
    """A Function that runs for one example has met a tensor that has to become its input."""


def adapt(function: Any, args: Sequence[Any], outer: Closure | None = None) -> Any:
    """`function.apply(*args)` under a transform, or NotImplemented to leave that to torch.

    `outer` is the closure of the Function within which this one runs.
    """
    if function.__module__.startswith("treevmap.") and has_setup_context(function):
        return NotImplemented
    if is_formula_of_op(function):
        return apply_as_formula(function, args)
    if function is BackwardHookFunction:  # torch looks for a node of this name in the graph
        if current_frame().auto_runs:
            raise RuntimeError("vmap cannot call a module's backward hook once for each example")
        return apply_as_formula(function, args)
    call = _Call(function, args)
    inputs = _Inputs(tensors_among([arg for arg in args if isinstance(arg, Tensor)]), outer)
    return _vectorized_or_looped(
        lambda: _Vectorized(call).apply(inputs), lambda: _looped(call, inputs), inputs.tensors
    )


def through_hooks(tree: Tree, slopes: Sequence[Any]) -> list[Any]:
    """Apply the hooks of `tree`'s parameters to the gradients `slopes`.

    Autograd did not call them, because it differentiated substitutes for the parameters.
    """
    slopes = [*slopes]
    for place in tree.places.values():
        for hook in gradient_hooks(tree.tensors[place]) if slopes[place] is not None else ():
            # Skip our own hooks: they update `.grad` of an ensemble's member, which is not touched
            # here.
            if not str(getattr(hook, "func", hook).__module__).startswith("treevmap."):
                slopes[place] = _hooked(hook, slopes[place])
    return slopes


def _hooked(hook: Callable[[Tensor], Tensor | None], slope: Tensor) -> Any:
    def call(slope: Tensor) -> Tensor:
        return slope if (changed := hook(slope)) is None else changed

    return _vectorized_or_looped(lambda: call(slope), lambda: kernel(call)(slope), [slope])


def _vectorized_or_looped(
    vectorized: Callable[[], Any], looped: Callable[[], Any], tensors: Sequence[Tensor]
) -> Any:
    tracker = WriteTracker([*tensors])
    try:
        return vectorized()
    except RuntimeError as error:
        is_hopeless = is_final(error) or isinstance(error, (_CannotLoop, NotImplementedError))
        if is_hopeless or is_raised_by_user(error) or tracker.written():
            raise
    return looped()


class _Inputs:
    """The tensor arguments of one call, and after them the tensors that it captures."""

    def __init__(self, arguments: list[Tensor], outer: Closure | None) -> None:
        self.tensors, self.count, self.outer = arguments, len(arguments), outer
        self.names = WeakIdKeyDictionary()  # the index in `tensors` of each captured tensor
        for tensor in arguments[:]:  # backward may also reach a weight through its module
            if is_weight(tensor) or _parameters_behind(tensor):
                self.capture(tensor)

    def capture(self, tensor: Tensor) -> int:
        """The index in `tensors` of a tensor that the Function captures. A new one is appended."""
        own = tensor if self.outer is None else self.outer.replaced(tensor)
        if (place := self.names.get(own)) is None:
            place = len(self.tensors)
            self.tensors.append(own)
        for name in (tensor, own, *_parameters_behind(tensor)):
            self.names.setdefault(name, place)
        return int(place)


def _parameters_behind(tensor: Tensor) -> list[Tensor]:
    """The module parameters that running derivatives replaced with `tensor`, innermost first."""
    found, derivative = [], current_frame().derivative
    while derivative is not None:
        if (parameter := derivative.parameter_behind(tensor)) is not None:
            found.append(tensor := parameter)
        derivative = derivative.outer
    return found


class _Call:
    """One call of `function`, without its tensor arguments."""

    def __init__(self, function: Any, args: Sequence[Any]) -> None:
        self.function = function
        self.positions = [i for i, arg in enumerate(args) if isinstance(arg, Tensor)]
        self.others = [None if isinstance(arg, Tensor) else arg for arg in args]
        self.needs = tuple(isinstance(arg, Tensor) and requires_grad(arg) for arg in args)
        self.kinds = [*map(_kind, args)]

    def is_recorded(self, inputs: Sequence[Tensor]) -> bool:
        """Whether autograd would make a node for the call. True if unclear: see `check_trained`."""
        if forward_ad_is_on() or not torch.is_grad_enabled() or any(self.needs):
            return forward_ad_is_on() or torch.is_grad_enabled()
        derivative = current_frame().derivative
        return (
            derivative is not None
            and not derivative.keeps_graph
            and backward_of(self.function) is not None
            and any(map(_parameters_behind, inputs))
        )

    def check_trained(self, slopes: Sequence[Tensor | None]) -> None:
        """Refuse gradients of captured weights if it is unclear whether backward should run.

        Under no_grad, an argument that comes from another model's weight does not require grad,
        though it would in `backward()` on one example.
        """
        if not any(self.needs) and any(slope is not None for slope in slopes):
            raise _CannotLoop(
                f"vmap: {self.function.__name__}.backward trains weights, but autograd runs it "
                "only if an argument requires grad. Call requires_grad_() on one."
            )

    def arguments(self, tensors: Sequence[Any]) -> tuple[Any, ...]:
        given = dict(zip(self.positions, tensors, strict=False))
        return tuple(given.get(i, other) for i, other in enumerate(self.others))

    def forward(self, ctx: Any, args: tuple[Any, ...]) -> Any:
        function = self.function
        if not has_setup_context(function):
            return function.forward(ctx, *args)
        has_rule = function.vmap is not torch.autograd.Function.vmap
        is_ruled = has_rule and is_any_map_running()
        value = _by_own_rule(function, args) if is_ruled else function.forward(*args)
        function.setup_context(ctx, args, value)
        return value

    def backward(self, ctx: Any, grads: Sequence[Any]) -> list[Any]:
        """The gradient of each tensor argument that needs one."""
        found = call_backward(self.function, ctx, grads)
        found = found if isinstance(found, tuple) else (found,)
        count = len(self.needs)
        if len(found) < count or any(extra is not None for extra in found[count:]):
            raise _CannotLoop(
                f"{self.function.__name__}.backward must return a gradient or None for each of "
                f"the {count} arguments, but it returned {len(found)} values."
            )
        return [found[i] if self.needs[i] else None for i in self.positions]

    def refuse_unknown(self, what: str) -> _CannotLoop:
        name = self.function.__name__
        return _CannotLoop(f"vmap: {name}.backward {what} that forward did not use. {USE_A_LOOP}")


def _by_own_rule(function: Any, args: tuple[Any, ...]) -> Any:
    """Call the Function through its own vmap rule, on detached arguments to get no graph."""
    detached = [arg.detach() if isinstance(arg, Tensor) else arg for arg in args]
    originals = {id(copy): arg for copy, arg in zip(detached, args, strict=True)}
    return map_tensors(lambda y: originals.get(id(y), y), apply_by_torch(function, detached))


def _kind(value: object) -> Kind | None:
    return (value.shape, value.dtype, value.device) if isinstance(value, Tensor) else None


def _or_zeros(value: Tensor | None, kind: Kind | None) -> Tensor | None:
    if value is not None or kind is None:
        return value
    return torch.zeros(kind[0], dtype=kind[1], device=kind[2])


@contextlib.contextmanager
def _own_level() -> Iterator[int]:
    """A gradient level for the Function, or plain autograd if no transform is running."""
    with contextlib.nullcontext(0) if current_level() is None else gradient_level() as level:
        yield level


class _InForward(Closure):
    """Makes each tensor that forward captures one more of the `inputs`."""

    def __init__(self, level: int, inputs: _Inputs) -> None:
        super().__init__(level, adapt)
        self.inputs = inputs
        self.by_input: dict[int, Tensor] = {}  # the variables, by the id of their input

    def variable_of(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self.by_input:
            self.by_input[id(tensor)] = self.variable(tensor, requires_grad(tensor))
        return self.by_input[id(tensor)]

    def on_capture(self, tensor: Tensor) -> Tensor:
        if is_constant(tensor):
            return _writable(tensor, self.level)
        return self.variable_of(self.inputs.tensors[self.inputs.capture(tensor)])


class _AfterForward(Closure):
    """The closure for backward or jvp, where a captured tensor can no longer become an input.

    `maps` are the maps that were running in forward.
    """

    def __init__(self, level: int, call: _Call, maps: Sequence[object]) -> None:
        super().__init__(level, adapt)
        self.call, self.maps = call, maps
        self.unknown: list[Tensor] = []  # the variables of tensors that forward did not use

    def on_capture(self, tensor: Tensor) -> Tensor:
        # A wrapped tensor under a running transform is torch.func's own, not an outer one.
        is_outer = is_wrapped(tensor) and current_level() is None
        if not (self.level or is_outer or is_weight(tensor)):
            return tensor
        if is_batched(tensor) and running_maps()[: len(self.maps)] != self.maps:
            raise self.call.refuse_unknown("uses a mapped tensor")
        if is_constant(tensor):
            return _writable(tensor, self.level)
        value = without_dead_wrappers(tensor) if self.level else physical(tensor)
        variable = self.variable(value, requires_grad(tensor))
        self.variables[id(variable)] = variable
        self.unknown.append(variable)
        return variable

    def backward(self, ctx: Any, grads: Sequence[Any], captured: Sequence[Tensor]) -> list[Any]:
        """The gradient of each tensor argument, and then of each of the `captured` variables."""
        self.variables.update({id(variable): variable for variable in captured})
        self.note_seeds(grads)
        with self:
            found = self.call.backward(ctx, grads)
        if any(self.gradients.get(id(variable)) is not None for variable in self.unknown):
            raise self.call.refuse_unknown("trains a weight")
        trained = [self.gradients.get(id(variable)) for variable in captured]
        self.call.check_trained(trained)
        return [*map_tensors(self.released, [*found, *trained])]


def _writable(constant: Tensor, level: int) -> Tensor:
    """Make a captured tensor, such as a running mean, writable within a gradient level."""
    return wrap_for_grad(constant, level) if type(constant) in (Tensor, nn.Parameter) else constant


def _tensors_within(value: object) -> list[Tensor]:
    """The tensors in an attribute of `ctx`, as far as they can be found.

    One that is missed still works if backward runs under the same maps. Otherwise using it raises.
    """
    try:
        leaves, _ = flatten(value, "ctx", lambda part: isinstance(part, nn.Module))
    except Problem:
        return []
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


class _Vectorized:
    """Runs a call for all examples at once. It keeps what backward needs to get its `ctx` back.

    A *place* is an index into the tensors that `_Node` takes: the inputs, the differentiable
    outputs, and whatever else forward has left on `ctx`.
    """

    def __init__(self, call: _Call) -> None:
        self.call, self.maps = call, running_maps()
        self.differentiable: list[int] = []  # the indexes of the differentiable outputs
        self.dirty: dict[int, int] = {}  # for `mark_dirty`: output index -> its argument's place

    def apply(self, inputs: _Inputs) -> Any:
        call = self.call
        with not_recording(), gradient_level() as level:
            closure, given = _InForward(level, inputs), inputs.tensors[: inputs.count]
            arguments = [t if is_constant(t) else closure.variable_of(t) for t in given]
            ctx = new_context(call.function, call.needs)
            with closure:
                value = call.forward(ctx, call.arguments(arguments))
            outputs = [*value] if isinstance(value, tuple) else [value]
            tensors = self._take_down(ctx, closure, inputs, arguments, outputs)
            results = map_tensors(closure.released, outputs)
        if (self.differentiable and call.is_recorded(inputs.tensors)) or self.dirty:
            linked = _link(self, tensors)
            for index, output in zip(self.differentiable, linked, strict=True):
                results[index] = output
        for index, place in self.dirty.items():  # this gives the argument its new history
            results[index] = inputs.tensors[place].copy_(results[index])
        return tuple(results) if isinstance(value, tuple) else results[0]

    def _take_down(
        self,
        ctx: Any,
        closure: Closure,
        inputs: _Inputs,
        arguments: Sequence[Tensor],
        outputs: Sequence[Any],
    ) -> list[Tensor]:
        """Store what forward has set on `ctx`, and return the tensor at each place."""
        if any(y() is not None and all(y() is not z for z in outputs) for y in closure.recorded):
            raise RuntimeError("vmap cannot keep a graph from forward for backward")
        self.attributes = dict(vars(ctx))
        saved, for_jvp = ctx.to_save or (), ctx.saved_for_forward or ()
        if any(t.grad_fn is not None for t in tensors_among([saved]) if closure.replaced(t) is t):
            raise RuntimeError("vmap cannot keep a graph from forward for backward")
        held = [t for t in _tensors_within([*self.attributes.values()]) if not is_constant(t)]
        own = closure.replaced
        for tensor in tensors_among([saved, for_jvp, held, outputs]):
            own(tensor)  # this adds it to `inputs` if it is a newly captured tensor

        tensors, self.input_count = [*inputs.tensors], len(inputs.tensors)
        variables = [*map(own, arguments), *map(own, tensors[inputs.count :])]
        places = {id(variable): place for place, variable in reversed([*enumerate(variables)])}
        self.captured = [places[id(variable)] for variable in variables[inputs.count :]]
        flags = [variable.requires_grad for variable in variables]

        constant = {id(own(t)) for t in ctx.non_differentiable or ()}
        dirty = {id(own(t)) for t in ctx.dirty_tensors or ()}
        self.kinds = [*map(_kind, outputs)]
        for index, output in enumerate(outputs):
            if not isinstance(output, Tensor):
                continue
            if (key := id(own(output))) in dirty:
                self.dirty.setdefault(index, places[key])
            if is_differentiable(output) and key not in constant:
                if key in dirty or key not in places:
                    places[key] = len(tensors)
                self.differentiable.append(index)
                tensors.append(closure.released(output.clone() if key in dirty else output))
                flags.append(any(self.call.needs))

        def place_of(tensor: Tensor | None) -> Any:
            if tensor is not None and id(own(tensor)) not in places:
                places[id(own(tensor))] = len(tensors)
                tensors.append(closure.released(tensor))
                flags.append(tensor.requires_grad)
            return None if tensor is None else places[id(own(tensor))]

        self.saved, self.for_jvp = [*map(place_of, saved)], [*map(place_of, for_jvp)]
        self.names = WeakIdKeyDictionary()
        for tensor in held:
            self.names.setdefault(tensor, place_of(tensor))
        for tensor, place in inputs.names.items():
            self.names.setdefault(tensor, self.captured[place - inputs.count])
        named = self.names.values()
        self.kept = sorted({*self.saved, *self.for_jvp, *self.captured, *named} - {None})
        self.flags = [flags[place] for place in self.kept]
        self.count = len(tensors)
        return tensors

    @contextlib.contextmanager
    def _restored(
        self, kept: Sequence[Tensor], saved: Sequence[int | None]
    ) -> Iterator[tuple[Any, _AfterForward, list[Tensor]]]:
        """Yield `ctx` as forward left it, the closure to run in, and the captured variables."""
        with _own_level() as level:
            closure = _AfterForward(level, self.call, self.maps)
            variables: dict[Any, Any] = {None: None}
            variables.update(zip(self.kept, map(closure.variable, kept, self.flags), strict=True))
            for tensor, place in self.names.items():
                closure.replace(tensor, variables[place])
            ctx = new_context(self.call.function, self.call.needs)
            # Replace tensor attributes now, since a foreign kernel would bypass the closure's mode.
            for name, value in self.attributes.items():
                is_direct = isinstance(value, Tensor) or type(value) is tuple
                vars(ctx)[name] = map_tensors(closure.replaced, value) if is_direct else value
            ctx.saved_tensors = tuple(variables[place] for place in saved)
            yield ctx, closure, [variables[place] for place in self.captured]

    def _filled(self, values: Sequence[Any], kinds: Sequence[Any], closure: Closure) -> list[Any]:
        if self.attributes["materialize_grads"]:
            values = [*map(_or_zeros, values, kinds)]
        return [None if value is None else closure.variable(value, False) for value in values]

    def backward(self, kept: Sequence[Tensor], grads: Sequence[Tensor | None]) -> list[Any]:
        """The gradient of each input."""
        given = dict(zip(self.differentiable, grads, strict=True))
        with self._restored(kept, self.saved) as (ctx, closure, captured):
            grads = self._filled([*map(given.get, range(len(self.kinds)))], self.kinds, closure)
            return closure.backward(ctx, grads, captured)

    def backward_of_one(self, kept: Sequence[Tensor], grads: Sequence[Tensor | None]) -> list[Any]:
        is_recorded = any(tensor.requires_grad for tensor in tensors_among([kept, grads]))
        with torch.set_grad_enabled(is_recorded):
            # Clone the gradients, as the user's backward may write to them.
            found = self.backward(kept, map_tensors(torch.clone, grads))
        return found if is_recorded else map_tensors(Tensor.detach, found)

    def jvp(self, kept: Sequence[Tensor], tangents: Sequence[Tensor | None]) -> list[Any]:
        """The tangent of each differentiable output."""
        call = self.call
        given = dict(zip(call.positions, tangents, strict=False))
        with self._restored(kept, self.for_jvp) as (ctx, closure, _):
            tangents = self._filled([*map(given.get, range(len(call.kinds)))], call.kinds, closure)
            with closure:
                found = call.function.jvp(ctx, *tangents)
            found = map_tensors(closure.released, found if isinstance(found, tuple) else (found,))
        return [_or_zeros(found[index], self.kinds[index]) for index in self.differentiable]


def _link(run: _Vectorized, tensors: Sequence[Tensor]) -> Any:
    """Attach the differentiable outputs to the autograd graph through `_Node`, and return them."""
    derivative, level = current_frame().derivative, current_level()
    is_only = derivative is not None and derivative.is_last and derivative.level == level
    if is_only and not forward_ad_is_on():  # a shortcut: torch makes two classes per level
        own = [t if level_of(t) == level else wrap_for_grad(t, level or 0) for t in tensors]
        return for_one_level(_Node, run, *own)
    return _Node.apply(run, *tensors)  # type: ignore[no-untyped-call]


class _Node(torch.autograd.Function):
    """Returns outputs that were computed already. Its derivatives call the user's Function."""

    generate_vmap_rule = calls_users_backward = True

    @staticmethod
    def forward(run: _Vectorized, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(y.detach() for y in tensors[run.input_count :][: len(run.differentiable)])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> None:
        ctx.run, *tensors = run, *_ = inputs
        tensors[run.input_count : run.input_count + len(outputs)] = outputs
        ctx.save_for_backward(*(kept := [tensors[place] for place in run.kept]))
        ctx.save_for_forward(*kept)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        run, kept = ctx.run, ctx.saved_tensors
        found = _vectorized_or_looped(
            lambda: run.backward(kept, grads),
            lambda: kernel(run.backward_of_one)(kept, grads),
            tensors_among([kept, grads]),
        )
        sources = [*filter(requires_grad, tensors_among([grads]))]
        if torch.is_grad_enabled() and sources and is_once_differentiable(run.call.function):
            name = run.call.function.__name__
            found = map_tensors(lambda slope: _Final.apply(name, slope, *sources), found)  # type: ignore[no-untyped-call]
        return None, *found, *[None] * (run.count - len(found))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        if derivative_modes().count("f") < 2:
            return tuple(ctx.run.jvp(ctx.saved_tensors, tangents))
        with tangents_enabled():  # torch turned tangents off here, even for outer forward modes
            primals = [unpack_dual(tensor).primal for tensor in ctx.saved_tensors]
            return tuple(ctx.run.jvp(primals, tangents))


class _Final(torch.autograd.Function):
    """Wraps a gradient from a `once_differentiable` backward, to raise if it is differentiated.

    The gradient has no graph to its `sources` itself, so this node takes them as inputs.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(name: str, slope: Tensor, *sources: Tensor) -> Tensor:
        return slope.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.title = inputs[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise RuntimeError(f"{ctx.title}.backward is once_differentiable, so it has no derivative.")

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor, *others: Tensor) -> Tensor:
        return tangent


# ---------------------------------------------------------------- for each example in turn


def _looped(call: _Call, inputs: _Inputs) -> Any:
    for module in (arg for arg in call.others if isinstance(arg, nn.Module)):
        for tensor in (*module.parameters(), *module.buffers()):
            if not is_constant(tensor):
                inputs.capture(tensor)
    is_recorded = call.is_recorded(inputs.tensors)
    while True:
        # A weight that is both an argument and captured must stay one tensor.
        distinct = {id(tensor): tensor for tensor in inputs.tensors}
        order = [[*distinct].index(id(tensor)) for tensor in inputs.tensors]
        flags = [*map(requires_grad, distinct.values())]
        run = functools.partial(_for_one_example, call, inputs.names, order, flags)
        tensors = [t if is_recorded else t.detach() for t in distinct.values()]
        try:
            return kernel(functools.wraps(call.function, updated=())(run))(*tensors)
        except _Captures as found:
            inputs.capture(found.args[0])


def _for_one_example(
    call: _Call,
    names: WeakIdKeyDictionary,
    order: Sequence[int],
    flags: Sequence[bool],
    *tensors: Tensor,
) -> Any:
    """Apply the Function to one example. `flags` say which tensors require grad.

    `kernel` runs this without a graph, and again with one for backward. Both runs use `flags`.
    """
    is_tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    given = [
        tensor if is_tracked and tensor.requires_grad else tensor.detach().requires_grad_(flag)
        for tensor, flag in zip(tensors, flags, strict=True)
    ]
    value = _OneExample.apply(call, names, *[given[i] for i in order])  # type: ignore[no-untyped-call]
    return value if is_tracked else map_tensors(Tensor.detach, value)


class _InOneForward(Closure):
    """Stops forward at a captured tensor that has to be an input, so that it can start again."""

    def on_capture(self, tensor: Tensor) -> Tensor:
        is_outer = level_of(tensor) > 0 and current_level() is None
        if is_outer or _parameters_behind(tensor):
            raise _Captures(tensor)
        return tensor


class _OneExample(torch.autograd.Function):
    """The Function on unwrapped tensors, with this node as its `ctx`."""

    @staticmethod
    def forward(ctx: Any, call: _Call, names: WeakIdKeyDictionary, *tensors: Tensor) -> Any:
        closure = _InOneForward(0, adapt)
        for tensor, place in names.items():
            closure.replace(tensor, tensors[place])
        ctx.treevmap_state = call, closure.originals, closure.replacements, tensors
        ctx.needs_input_grad = call.needs
        with closure:
            value = call.forward(ctx, call.arguments(tensors))
        if ctx.dirty_tensors and any(call.needs):
            raise RuntimeError(
                f"vmap: {call.function.__name__} has to run for each example in turn, and then it "
                'cannot change an argument in place. Return a new tensor, or use mode="auto".'
            )
        ctx.to_save = map_tensors(closure.replaced, ctx.to_save)
        return map_tensors(closure.replaced, value)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        call, originals, replacements, tensors = ctx.treevmap_state
        closure = _AfterForward(0, call, [None])
        closure.originals, closure.replacements = {**originals}, {**replacements}
        return None, None, *closure.backward(ctx, grads, tensors[len(call.positions) :])
