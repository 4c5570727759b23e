"""Lets any `autograd.Function` run under our derivatives, though torch.func would refuse it.

Its forward runs on a stand-in for `ctx`. Each tensor that it leaves there becomes an extra output
of a Function that torch.func accepts, and backward gets a stand-in with those tensors again.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from treevmap.compat.graph import (
    BackwardHookFunction,
    apply_as_formula,
    gradient_hooks,
    has_setup_context,
    is_formula_of_op,
)
from treevmap.compat.tensors import requires_grad
from treevmap.compat.transforms import is_any_map_running, is_gradient_wrapper
from treevmap.core.errors import is_final
from treevmap.runtime.frame import current_frame
from treevmap.runtime.lines import is_raised_by_user
from treevmap.transforms.kernel import kernel
from treevmap.transforms.lifting import Tree
from treevmap.tree.flatten import flatten
from treevmap.watch.storages import tensors_among
from treevmap.watch.writes import WriteTracker


def adapt(function: Any, args: Sequence[Any]) -> Any:
    """`function.apply(*args)` under a transform, or NotImplemented if torch can do that itself."""
    has_rule = function.generate_vmap_rule or function.vmap is not torch.autograd.Function.vmap
    if has_setup_context(function) and (has_rule or not is_any_map_running()):
        return NotImplemented
    if is_formula_of_op(function):
        return apply_as_formula(function, args)
    if function is BackwardHookFunction:  # torch looks for a node of this name in the graph
        if current_frame().auto_runs:
            raise RuntimeError("vmap cannot call a module's backward hook once for each example")
        return apply_as_formula(function, args)
    return _vectorized_or_looped(_Call(function, args).apply, function.apply, args)


def through_hooks(tree: Tree, slopes: Sequence[Any]) -> list[Any]:
    """Call the hooks of the parameters in `tree`, as autograd saw only stand-ins for those."""
    slopes = [*slopes]
    for place in tree.places.values():
        for hook in gradient_hooks(tree.tensors[place]) if slopes[place] is not None else ():
            hooked = functools.partial(_hooked, hook)
            slopes[place] = _vectorized_or_looped(hooked, hooked, (slopes[place],))
    return slopes


def _hooked(hook: Callable[[Tensor], Tensor | None], slope: Tensor) -> Tensor:
    return slope if (changed := hook(slope)) is None else changed


def _vectorized_or_looped(
    vectorized: Callable[..., Any], plain: Callable[..., Any], args: Sequence[Any]
) -> Any:
    inputs = WriteTracker(tensors_among(args))
    try:
        return vectorized(*args)
    except RuntimeError as error:
        if is_final(error) or is_raised_by_user(error) or inputs.written():
            raise
    return kernel(plain)(*args)


class _Context:
    """Stands in for `ctx`. `call` takes what is said to autograd."""

    __slots__ = ("__dict__", "_call")

    def __init__(self, call: "_Call", attributes: Any) -> None:
        self._call = call
        vars(self).update(attributes)

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = self.to_save = tensors

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        self.saved_for_forward = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        self._call.marked_dirty += tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self._call.marked_constant += tensors

    def set_materialize_grads(self, value: bool) -> None:
        self._call.wants_zeros = value


class _Call:
    """One call of `function`. It holds no tensors after its forward, as levels may end."""

    def __init__(self, function: Any, args: Sequence[Any]) -> None:
        self.function, self.wants_zeros = function, True
        self.needs = tuple(isinstance(arg, Tensor) and requires_grad(arg) for arg in args)
        self.input_kinds = [*map(_kind, args)]
        self.marked_dirty: list[Tensor] = []
        self.marked_constant: list[Tensor] = []

    def apply(self, *args: Any) -> Any:
        outputs = [*_Adapted.apply(self, *args)[: len(self.kinds)]]  # type: ignore[no-untyped-call]
        for index in self.constants:
            outputs[index] = outputs[index].detach()
        for index, position in self.dirty.items():  # this gives the input its new history
            outputs[index] = args[position].copy_(outputs[index])
        return outputs[0] if self.is_single else tuple(outputs)

    def forward(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """The outputs, and then the other tensors that backward needs."""
        function = self.function
        ctx = _Context(self, {"needs_input_grad": self.needs, "saved_tensors": ()})
        if has_setup_context(function):
            function.setup_context(ctx, args, value := function.forward(*args))
        else:
            value = function.forward(ctx, *args)
        self.is_single = not isinstance(value, tuple)
        outputs = [value] if self.is_single else [*value]
        self.kinds = [*map(_kind, outputs)]
        positions = {id(arg): position for position, arg in enumerate(args)}
        constant, dirty = ({*map(id, ts)} for ts in (self.marked_constant, self.marked_dirty))
        self.marked_constant, self.marked_dirty = [], []
        self.constants = [i for i, y in enumerate(outputs) if id(y) in constant]
        self.dirty = {i: positions[id(y)] for i, y in enumerate(outputs) if id(y) in dirty}
        places = positions | {
            id(y): len(args) + i
            for i, y in enumerate(outputs)
            if i in self.dirty or id(y) not in positions
        }
        self.leaves, self.spec = flatten(vars(ctx), "ctx", lambda v: isinstance(v, nn.Module))
        self.places: dict[int, int] = {}  # of the tensors in `leaves`, among inputs and outputs
        for index, leaf in enumerate(self.leaves):
            if isinstance(leaf, Tensor):
                if id(leaf) not in places:
                    if _is_in_own_graph(leaf):
                        raise RuntimeError("vmap cannot keep a graph from forward for backward")
                    places[id(leaf)] = len(args) + len(outputs)
                    outputs.append(leaf.detach())
                self.places[index], self.leaves[index] = places[id(leaf)], None
        # torch refuses to save an input that is also an output.
        return tuple(
            (y.clone() if i in self.dirty else y.view_as(y))
            if isinstance(y, Tensor) and id(y) in positions
            else y
            for i, y in enumerate(outputs)
        )

    def context(self, saved: Sequence[Tensor]) -> _Context:
        given = dict(zip(self.places, saved, strict=True))
        leaves = [given.get(index, leaf) for index, leaf in enumerate(self.leaves)]
        return _Context(self, self.spec.unflatten(leaves))

    def backward(self, saved: Sequence[Tensor], *grads: Tensor | None) -> tuple[Any, ...]:
        filled = _with_zeros(grads, self.kinds) if self.wants_zeros else grads[: len(self.kinds)]
        found = self.function.backward(self.context(saved), *filled)
        return (found if isinstance(found, tuple) else (found,))[: len(self.needs)]


def _is_in_own_graph(tensor: Tensor) -> bool:
    """Whether a Function's forward has made it require grad. A captured weight does so anyway."""
    is_weight = isinstance(tensor, nn.Parameter) or is_gradient_wrapper(tensor)
    return tensor.requires_grad and not is_weight


def _kind(value: object) -> tuple[Any, ...] | None:
    return (value.shape, value.dtype, value.device) if isinstance(value, Tensor) else None


def _with_zeros(values: Sequence[Any], kinds: Sequence[Any]) -> list[Any]:
    """A tensor that got no gradient or tangent gets zeros."""
    pairs = zip(values, kinds, strict=False)
    return [_zeros(kind) if value is None else value for value, kind in pairs]


def _zeros(kind: tuple[Any, ...] | None) -> Tensor | None:
    return None if kind is None else torch.zeros(kind[0], dtype=kind[1], device=kind[2])


class _Adapted(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, *args: Any) -> Any:
        return call.forward(args)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> None:
        ctx.call = call = inputs[0]
        values = (*inputs[1:], *outputs)
        ctx.save_for_backward(*(saved := [values[place] for place in call.places.values()]))
        ctx.save_for_forward(*saved)
        ctx.extras = [*map(_kind, outputs[len(call.kinds) :])]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        """What forward has saved beside its outputs gets no gradient, as without a transform."""
        backward = ctx.call.backward
        return None, *_vectorized_or_looped(backward, backward, (ctx.saved_tensors, *grads))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        call = ctx.call
        context = call.context(ctx.saved_tensors)
        context.saved_tensors = getattr(context, "saved_for_forward", ())
        filled = _with_zeros(tangents, call.input_kinds) if call.wants_zeros else tangents
        found = call.function.jvp(context, *filled)
        return *([found] if call.is_single else found), *map(_zeros, ctx.extras)
