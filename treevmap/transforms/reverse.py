"""Reverse mode over lists of tensors, for any code that `backward()` can differentiate.

Outside all transforms it is plain autograd, so a loop over the examples runs any model. Within a
transform, it opens a level as `torch.func.grad` does, and adapts the code that `grad` would refuse.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from treevmap.compat.graph import functions_behind, leads_to_other_leaves, next_node_number
from treevmap.compat.replaceable import CHECKPOINTS_UNDER_TRANSFORMS
from treevmap.compat.tensors import requires_grad
from treevmap.compat.transforms import (
    current_level,
    forward_ad_is_on,
    gradient_level,
    is_batchedtensor,
    only_maps_are_running,
    unwrap_for_grad,
    without_dead_wrappers,
    wrap_for_grad,
)
from treevmap.compat.wording import saves_inference_tensor
from treevmap.core.errors import Problem
from treevmap.core.frame import current_frame, frame_with, in_new_frame, is_in_call
from treevmap.core.installs import FACTORS, HIDDEN_CALLS, RULES
from treevmap.factored.terms import SMALLEST
from treevmap.transforms import checkpoints  # noqa: F401 - it adds to RULES
from treevmap.transforms.closures import InnerPasses, ThroughSeed, as_variable
from treevmap.transforms.functions import adapt, through_hooks
from treevmap.transforms.lifting import Tree
from treevmap.watch.fsdp import guard_fsdp

T = TypeVar("T")
Flat = Callable[..., tuple[Any, list[Tensor]]]  # from tensors to a value and the tensors of its aux


def with_rules(work: Callable[[], T]) -> T:
    """Derivatives need treevmap's rules too, even if no map is running."""
    if is_in_call():
        return work()
    RULES.install()
    return in_new_frame(True, work)


class Derivative:
    """Records a function of `inputs` with plain autograd."""

    level = 0  # the number of the transform's level, if it has one

    def __init__(self, tree: Tree, pulls_later: bool) -> None:
        self.tree = tree  # the argument that `inputs` stand for
        self.outer: Derivative | None = current_frame().derivative
        self.keeps_graph = torch.is_grad_enabled()
        # If nothing differentiates the result again, backward need not be recorded.
        self.is_last = not (self.keeps_graph or self.outer) and only_maps_are_running()
        self.pulls_later = pulls_later
        self.inputs: list[Tensor] = []
        self.own_nodes: set[object] = set()
        self.first_node = next_node_number()
        self.has_functions = False

    def adapt(self, function: Any, args: Sequence[Any]) -> Any:
        """Called for each autograd.Function that is applied under a transform."""
        self.has_functions = True
        return adapt(function, args)

    def parameter_behind(self, tensor: Tensor) -> Tensor | None:
        """The module's parameter for which `tensor` stands in, if there is one."""
        return self._parameters.get(id(tensor))

    @functools.cached_property
    def _parameters(self) -> dict[int, Tensor]:
        return {id(self.inputs[i]): self.tree.tensors[i] for i in self.tree.places.values()}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        guard_fsdp()
        with frame_with(derivative=self):
            try:
                HIDDEN_CALLS.hold(id(self), current_frame())
                yield
            finally:
                HIDDEN_CALLS.release(id(self))

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with torch.enable_grad(), self.running():
            tensors, local = self.tree.tensors, current_frame().local
            self.inputs = [*map(self._variable, local.replaced(tensors) if local else tensors)]
            yield

    def _variable(self, tensor: Tensor) -> Tensor:
        variable = as_variable(tensor, self.keeps_graph)
        if variable.is_leaf:
            self.own_nodes.add(torch.autograd.graph.get_gradient_edge(variable).node)
        return variable

    def adopted(self, value: T) -> T:
        """Prepare an argument that is not differentiated, before the function gets it."""
        return value

    def released(self, tensor: Tensor) -> Tensor:
        """A result, as the caller gets it. It keeps its graph only if the caller can use that."""
        if not tensor.requires_grad:
            return tensor
        is_useful = self.keeps_graph and leads_to_other_leaves(tensor, self.own_nodes)
        return tensor if is_useful else tensor.detach()

    def can_recompute(self) -> bool:
        """Whether a checkpoint's backward will find the transforms that are running now."""
        return not self.pulls_later and current_level() is None

    def slopes(
        self, outputs: Sequence[Tensor], seeds: Sequence[Any], keeps: bool, records: bool
    ) -> list[Tensor]:
        pairs = [pair for pair in zip(outputs, seeds, strict=True) if pair[0].requires_grad]
        found: Sequence[Tensor | None] = [None] * len(self.inputs)
        if pairs:
            outputs, seeds = zip(*pairs, strict=True)
            if is_in_call() and any(tensor.numel() >= SMALLEST for tensor in self.inputs):
                FACTORS.install()
            with frame_with(is_factoring=not forward_ad_is_on()):
                found = self._backward(outputs, seeds, retain_graph=keeps, create_graph=records)
        slopes = zip(self.inputs, through_hooks(self.tree, found), strict=True)
        return [torch.zeros_like(x) if slope is None else slope for x, slope in slopes]

    def _backward(self, outputs: Sequence[Tensor], seeds: Sequence[Any], **options: Any) -> Any:
        """Run backward. Add the gradients that Functions' inner passes give captured weights."""
        options.update(grad_outputs=seeds, allow_unused=True)
        if not (nodes := functions_behind(outputs, self.first_node)):
            return torch.autograd.grad(outputs, self.inputs, **options)
        # Autograd skips nodes that lead to no requested input, so request these nodes' inputs too.
        edges = [GradientEdge(*edge) for node in nodes for edge in node.next_functions if edge[0]]
        passes = InnerPasses(self.inputs)
        with contextlib.ExitStack() as hooks:
            for node in nodes:
                hooks.enter_context(node.register_prehook(passes.note_seeds))
            found: Any = self.tree.with_parameters(
                self.inputs, lambda: passes.run(outputs, [*self.inputs, *edges], **options)
            )
        inner = [passes.gradients.get(id(x)) for x in self.inputs]
        pairs = zip(found, inner, strict=False)
        return [a if b is None else b if a is None else a + b for a, b in pairs]


class _Leveled(Derivative):
    def _backward(self, outputs: Sequence[Tensor], seeds: Sequence[Any], **options: Any) -> Any:
        """Needs no search for captured weights: `adapt` has made them inputs of their Functions."""

        def run() -> Any:
            return torch.autograd.grad(outputs, self.inputs, seeds, allow_unused=True, **options)

        return self.tree.with_parameters(self.inputs, run) if self.has_functions else run()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with gradient_level() as self.level, super().recording():
            yield

    def _variable(self, tensor: Tensor) -> Tensor:
        return wrap_for_grad(tensor, self.level).requires_grad_()

    def adopted(self, value: Any) -> Any:
        """Wrap a batched float tensor at this level, so that `requires_grad_()` works on it."""
        is_mapped = type(value) is Tensor and is_batchedtensor(value) and not vars(value)
        return (
            wrap_for_grad(value, self.level) if is_mapped and value.is_floating_point() else value
        )

    def released(self, tensor: Tensor) -> Tensor:
        return unwrap_for_grad(without_dead_wrappers(tensor), self.level)

    def can_recompute(self) -> bool:
        is_innermost = current_level() == self.level
        return (
            self.is_last and not self.pulls_later and is_innermost and CHECKPOINTS_UNDER_TRANSFORMS
        )


class _Forward(Derivative):
    """Marks that forward mode is running, in a level that torch has opened."""

    def can_recompute(self) -> bool:
        return False


def in_forward_mode(tree: Tree, func: Callable[..., T]) -> Callable[..., T]:
    """`func`, for `torch.func.jvp` to call, with its autograd.Functions adapted."""

    def run(*duals: Tensor) -> T:
        derivative = _Forward(tree, pulls_later=False)
        derivative.level, derivative.inputs = current_level() or 0, [*duals]
        derivative.is_last = False
        with derivative.running():
            return func(*duals)

    return run


def _with_derivative(work: Callable[[Derivative], T], tree: Tree, pulls_later: bool) -> T:
    is_outermost = current_level() is None and current_frame().derivative is None
    # Plain autograd would have to detach the inputs, and so drop the tangents of dual tensors.
    if is_outermost and not (torch.is_inference_mode_enabled() or forward_ad_is_on()):
        try:
            return work(Derivative(tree, pulls_later))
        except RuntimeError as error:
            # Retry in a gradient level. Its wrappers let autograd save an inference tensor, and
            # hide the history of the gradient that a Function's backward gets.
            if not (saves_inference_tensor(error) or isinstance(error, ThroughSeed)):
                raise
    return work(_Leveled(tree, pulls_later))


def gradient(func: Flat, tree: Tree) -> tuple[list[Tensor], Tensor, list[Tensor]]:
    """The gradient of `func(*tree.tensors)` by each tensor, its value and its aux."""

    def work(derivative: Derivative) -> tuple[list[Tensor], Tensor, list[Tensor]]:
        with derivative.recording():
            value, aux = func(*derivative.inputs)
            if not isinstance(value, Tensor) or value.dim():
                is_tensor = isinstance(value, Tensor)
                got = f"shape {list(value.shape)}" if is_tensor else f"a {type(value).__name__}"
                raise Problem(
                    f"the function must return a scalar Tensor, but it returned {got}. Sum it, or "
                    "use jacrev or vjp.",
                    RuntimeError,
                )
            records = not derivative.is_last
            slopes = derivative.slopes([value], [None], keeps=records, records=records)
            release = derivative.released
            return [*map(release, slopes)], release(value), [*map(release, aux)]

    return with_rules(lambda: _with_derivative(work, tree, pulls_later=False))


class Pullback:
    """Runs `func(*tree.tensors)` for `outputs` and `aux`. Call it with cotangents for gradients."""

    def __init__(self, func: Flat, tree: Tree) -> None:
        def work(derivative: Derivative) -> None:
            self.derivative = derivative
            with derivative.recording():
                self.recorded, aux = func(*derivative.inputs)
                self.outputs = [*map(derivative.released, self.recorded)]
                self.aux = [*map(derivative.released, aux)]

        with_rules(lambda: _with_derivative(work, tree, pulls_later=True))

    def __call__(
        self, seeds: Sequence[Tensor], keeps: bool = True, records: bool | None = None
    ) -> list[Tensor]:
        derivative = self.derivative
        if records is None:
            records = torch.is_grad_enabled() and (
                bool(derivative.level)
                or not only_maps_are_running()
                or any(map(requires_grad, (*self.outputs, *seeds)))
            )

        def work() -> list[Tensor]:
            with derivative.running(), torch.inference_mode(False):
                return derivative.slopes(self.recorded, seeds, keeps, records)

        return with_rules(work)
