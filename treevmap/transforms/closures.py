"""Function modes for the code inside an `autograd.Function`.

That code can reach tensors that are not its arguments, such as the weights of a module, and its
backward can start a backward pass of its own, which would add their gradients to `.grad`.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from treevmap.compat.dispatch import no_transforms
from treevmap.compat.graph import nodes_behind
from treevmap.compat.tensors import is_dense, requires_grad
from treevmap.compat.transforms import (
    DEAD_LEVEL,
    current_level,
    is_batched,
    is_wrapped,
    level_of,
    physical,
    unwrap_for_grad,
    wrap_for_grad,
)
from treevmap.watch.interception import Apply, Caller
from treevmap.watch.storages import map_tensors, tensors_among

USE_A_LOOP = 'Pass it to the Function as an argument, or use mode="auto".'
_GET_GRAD, _SET_GRAD = Tensor.grad.__get__, Tensor.grad.__set__  # type: ignore[union-attr]
_NEED_STORAGE = (Tensor.tolist, Tensor.numpy, Tensor.__array__)


def _edges(tensors: Any) -> list[Any]:
    listed = [tensors] if isinstance(tensors, (Tensor, GradientEdge)) else tensors
    return [get_gradient_edge(t) if isinstance(t, Tensor) else t for t in listed]


def _is_over(args: Sequence[Any]) -> bool:
    """Whether these arguments of `autograd.grad` come from a `torch.func.vjp` that has returned."""
    return any(level_of(tensor) == DEAD_LEVEL for tensor in tensors_among(args[:1]))


class ThroughSeed(RuntimeError):
    """A `backward()` inside a Function's backward reached the graph of the incoming gradient."""


class InnerPasses(Caller):
    """Collects in `gradients` what nested `backward()` calls would add to `.grad` of `variables`.

    Any other leaf does get a new `.grad`, for the Function to read, but only until this mode ends.
    """

    def __init__(self, variables: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self.variables = {id(variable): variable for variable in variables}
        self.gradients: dict[int, Tensor | None] = {}  # by the id of the variable
        self.earlier_gradients: dict[int, tuple[Tensor, Tensor | None]] = {}  # of other leaves
        # The nodes of Functions' incoming gradients, which have no history in plain `backward()`.
        self.seeds: set[object] = set()

    def note_seeds(self, grads: Sequence[Tensor | None]) -> None:
        self.seeds.update(grad.grad_fn for grad in tensors_among(grads))

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        for leaf, gradient in self.earlier_gradients.values():
            leaf.grad = gradient

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.backward or func is torch.autograd.backward:
            return self._backward(*args, **kwargs)
        if func is torch.autograd.grad and not (kwargs.get("is_grads_batched") or _is_over(args)):
            return self.differentiate(*args, **kwargs)
        if func == _GET_GRAD and id(args[0]) in self.variables:
            return self.gradients.get(id(args[0]))
        if func == _SET_GRAD and id(args[0]) in self.variables:
            self.gradients[id(args[0])] = args[1]
            return None
        return func(*args, **kwargs)

    def run(self, outputs: Any, inputs: Any, **options: Any) -> Any:
        """The outermost backward pass."""
        edges = _edges(outputs), _edges(inputs)
        with self:
            return torch.autograd.grad(*edges, **options)

    def differentiate(self, outputs: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        """`torch.autograd.grad`, with this mode in force in the Functions that it runs."""
        if current_level() is not None:  # under a transform, each Function has its own mode
            return torch.autograd.grad(outputs, inputs, *args, **options)
        wants_zeros = options.pop("materialize_grads", False)
        edges = _edges(outputs), _edges(inputs)
        self.check_path(*edges)
        with _Pushed(self):  # pass edges: given tensors, torch would pop this mode again
            found = torch.autograd.grad(*edges, *args, **options)
        pairs = zip(inputs, found, strict=True)
        return tuple(torch.zeros_like(x) if g is None and wants_zeros else g for x, g in pairs)

    def check_path(self, outputs: list[GradientEdge], inputs: list[GradientEdge]) -> None:
        """Raise if the pass runs through an incoming gradient's graph, which `backward()` lacks."""
        seeds = self.seeds.intersection(nodes_behind(edge.node for edge in outputs))
        if not {*nodes_behind(seeds)}.isdisjoint(edge.node for edge in inputs):
            raise ThroughSeed(
                "The backward of an autograd.Function differentiates through the gradient that it "
                "was given. Detach that gradient, or call jacrev or vjp under torch.no_grad()."
            )

    def _backward(
        self,
        outputs: Any,
        gradient: Any = None,
        *,
        grad_tensors: Any = None,
        inputs: Any = None,
        **options: Any,
    ) -> None:
        targets = self._reached(outputs) if inputs is None else tensors_among([inputs])
        seeds = grad_tensors if gradient is None else gradient
        found = self.differentiate(outputs, targets, seeds, allow_unused=True, **options)
        for target, slope in zip(targets, found, strict=True):
            if slope is not None:
                self._accumulate(target, slope)

    def _reached(self, outputs: Any) -> list[Tensor]:
        """The variables and other leaves at which a backward pass from `outputs` ends."""
        variables = [v for v in self.variables.values() if v.requires_grad]
        nodes = self._nodes_between(_edges(outputs), variables)
        return variables + [node.variable for node in nodes if hasattr(node, "variable")]

    def _nodes_between(self, outputs: list[GradientEdge], variables: list[Tensor]) -> list[Any]:
        ends = self.seeds | {edge.node for edge in _edges(variables)}
        return nodes_behind([edge.node for edge in outputs], ends)

    def _accumulate(self, target: Tensor, slope: Tensor) -> None:
        key = id(target)
        if key in self.variables:
            earlier = self.gradients.get(key)
            self.gradients[key] = slope if earlier is None else earlier + slope
        elif key in self.earlier_gradients and target.grad is not None:
            target.grad = target.grad + slope
        else:
            self.earlier_gradients.setdefault(key, (target, target.grad))
            target.grad = slope.clone()  # it may be a seed, and the Function may write to `.grad`


class _Pushed:
    """Pushes a mode on the stack again, without running its own `__enter__` and `__exit__`."""

    def __init__(self, mode: InnerPasses) -> None:
        self.mode = mode

    def __enter__(self) -> None:
        super(Caller, self.mode).__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *exception: object) -> None:
        super(Caller, self.mode).__exit__()


class Closure(InnerPasses):
    """Replaces each tensor that the code captures with a variable to differentiate by.

    The variables belong to the gradient `level`, or to plain autograd if that is 0. `apply` runs a
    nested Function.
    """

    def __init__(self, level: int, apply: Callable[[Any, Sequence[Any], "Closure"], Any]) -> None:
        super().__init__()
        self.level, self.apply = level, apply
        self.replacements: dict[int, Tensor] = {}  # by the id of the original
        self.originals: dict[int, Tensor] = {}  # held, so that their ids are not reused
        self.recorded: list[weakref.ref[Tensor]] = []  # the results that got a graph

    def on_capture(self, tensor: Tensor) -> Tensor:
        """The replacement for a captured tensor that has no variable yet."""
        raise NotImplementedError

    def variable(self, tensor: Tensor, needs_grad: bool) -> Tensor:
        """A new tensor with the value of `tensor`. Outer derivatives see through it."""
        if self.level:
            variable = wrap_for_grad(tensor, self.level)
            if needs_grad:
                variable.requires_grad_()
        else:
            variable = as_variable(tensor, keeps_graph=True) if needs_grad else tensor
        vars(variable).update(vars(tensor))
        return variable

    def replace(self, original: Tensor, variable: Tensor) -> Tensor:
        self.originals[id(original)], self.replacements[id(original)] = original, variable
        return variable

    def replaced(self, tensor: Tensor) -> Tensor:
        if self.level and level_of(tensor) >= self.level:
            return tensor
        if id(tensor) not in self.replacements:
            if (variable := self.on_capture(tensor)) is tensor:
                return tensor
            self.replace(tensor, variable)
        return self.replacements[id(tensor)]

    def released(self, tensor: Tensor) -> Tensor:
        """A result, as the code outside gets it."""
        tensor = self.replaced(tensor)
        return unwrap_for_grad(tensor, self.level) if self.level else tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = args[0] if args else None
        if self.level and func in _NEED_STORAGE and not is_batched(own := self.replaced(args[0])):
            with no_transforms():
                return func(physical(own).detach(), *args[1:], **kwargs or {})
        if func is torch.autograd.grad and _is_over(args):
            return func(*args, **map_tensors(self.replaced, kwargs))
        args, kwargs = map_tensors(self.replaced, (args, kwargs or {}))
        result = NotImplemented
        if type(func) is Apply and not kwargs:
            result = self.apply(func.apply.__self__, args, self)
        if result is NotImplemented:
            result = super().__torch_function__(func, types, args, kwargs)
        if torch.is_grad_enabled() and isinstance(result, Tensor) and result.grad_fn is not None:
            self.recorded.append(weakref.ref(result))
        # Return the original from an in-place op, or `self.count += 1` would store our variable.
        return first if isinstance(first, Tensor) and result is args[0] else result

    def check_path(self, outputs: list[GradientEdge], inputs: list[GradientEdge]) -> None:
        """Refuse a captured weight that went to a nested Function, which no mode could see."""
        variables = [v for v in self.replacements.values() if v.requires_grad]
        nodes = {*self._nodes_between(outputs, variables)}
        leaves = {id(node.variable) for node in nodes if hasattr(node, "variable")}
        if any(id(t) in leaves or t.grad_fn in nodes for t in self.originals.values()):
            raise RuntimeError(
                "vmap: an autograd.Function that runs for each example in turn hands a "
                f"captured weight to another Function. {USE_A_LOOP}"
            )


def as_variable(tensor: Tensor, keeps_graph: bool) -> Tensor:
    """A new tensor to differentiate by, so that a tensor given twice gets two gradients."""
    if not (keeps_graph and tensor.requires_grad):
        return tensor.detach().requires_grad_()
    with torch.enable_grad():
        return tensor.view_as(tensor) if is_dense(tensor) else tensor.clone()


def is_constant(tensor: Tensor) -> bool:
    """Whether it is the same for all examples, and no derivative follows it."""
    return not (is_wrapped(tensor) or requires_grad(tensor))


def is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.requires_grad
