"""Autograd's graph and hooks."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch._functorch.autograd_function import custom_function_call
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd.forward_ad import _set_fwd_grad_enabled
from torch.autograd.function import BackwardCFunction, _SingleLevelFunction, once_differentiable
from torch.nn.modules._functions import BackwardHookFunction

__all__ = ["BackwardHookFunction"]


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def nodes_behind(roots: Iterable[Any], ends: Collection[object] = ()) -> list[Any]:
    """The nodes behind `roots`, which are tensors or nodes. The search stops short of `ends`."""
    with DisableTorchFunction():
        pending, found = [root.grad_fn if isinstance(root, Tensor) else root for root in roots], {}
    while pending:
        node: Any = pending.pop()
        if node is not None and node not in found and node not in ends:
            found[node] = True
            pending += [following for following, _ in node.next_functions]
    return [*found]


next_node_number = torch._C._autograd._get_sequence_nr


def functions_behind(tensors: Iterable[Tensor], first_number: int) -> list[Any]:
    """The Function nodes behind `tensors`, among the nodes numbered `first_number` or later."""
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    found: list[Any] = []
    seen = {None, *pending}
    for node in pending:
        if node is None or node._sequence_nr() < first_number:
            continue
        if isinstance(node, _PYTHON_NODES):
            found.append(node)
        for following, _ in node.next_functions:
            if following not in seen:
                seen.add(following)
                pending.append(following)
    return [node for node in found if not is_custom_node(node) or backward_of(node._forward_cls)]


# The second is the node that `once_differentiable` adds, which raises if it is run.
_PYTHON_NODES = (BackwardCFunction, torch._C._functions.Error)  # type: ignore[attr-defined]


@contextlib.contextmanager
def hooks_paused(tensor: Tensor) -> Iterator[None]:
    table = tensor._backward_hooks or {}
    hooks = dict(table)
    table.clear()
    try:
        yield
    finally:
        table.update(hooks)


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_custom_node(node: object) -> bool:
    """Whether `node` belongs to an autograd.Function."""
    return isinstance(node, BackwardCFunction)


def has_setup_context(function: Any) -> bool:
    """Whether a Function defines its own `setup_context`.

    This reads the class dicts, because we patch the inherited attribute on the newest torch.
    """
    classes = {*function.__mro__} - {*torch.autograd.Function.__mro__}
    found = [vars(cls)["setup_context"] for cls in classes if "setup_context" in vars(cls)]
    default = _SingleLevelFunction.setup_context
    return any(getattr(method, "__func__", method) is not default for method in found)


def backward_of(function: Any) -> Any:
    """What a Function has defined as `backward` or as `vjp`, or None."""
    default = torch.autograd.Function.backward
    methods = [method for method in (function.backward, function.vjp) if method is not default]
    if len(methods) > 1:
        raise RuntimeError(f"{function.__name__} has both backward and vjp. Keep only one of them.")
    return methods[0] if methods else None


def call_backward(function: Any, ctx: Any, grads: Sequence[Tensor | None]) -> Any:
    backward = backward_of(function) or function.backward  # torch's default raises
    is_boxed = getattr(function, "boxed_grads_call", False)
    return backward(ctx, [*grads]) if is_boxed else backward(ctx, *grads)


def is_once_differentiable(function: Any) -> bool:
    method, code = backward_of(function), once_differentiable(lambda ctx: None).__code__
    while method is not None and getattr(method, "__code__", None) is not code:
        method = getattr(method, "__wrapped__", None)
    return method is not None


def new_context(function: Any, needs_input_grad: tuple[bool, ...]) -> Any:
    """A `ctx` of torch's own class for `function`, which is not a node of any graph."""
    cls = function._backward_cls
    if "unattached" not in vars(cls):
        # These properties would read the graph node, so shadow them with plain attributes.
        plain = dict.fromkeys(["needs_input_grad", "saved_tensors", "materialize_grads"])
        methods = {"name": lambda ctx: cls.__name__, "next_functions": (), "metadata": None}
        methods["saved_variables"] = property(lambda ctx: ctx.saved_tensors)
        cls.unattached = type(cls.__name__, (cls,), plain | methods)
    ctx = cls.unattached()
    ctx.needs_input_grad, ctx.saved_tensors, ctx.materialize_grads = needs_input_grad, (), True
    ctx.metadata = {}
    return ctx


def trial_backward(node: Any, make_gradient: Callable[..., Tensor]) -> Any:
    """Call the backward of a Function's node on a copy of its `ctx`, which it may consume."""
    function = node._forward_cls
    if getattr(function, "clear_saved_tensors_on_access", False):
        raise RuntimeError("the saved tensors can be read only once")
    ctx = new_context(function, node.needs_input_grad)
    vars(ctx).update(vars(node), saved_tensors=node.saved_tensors)
    grads = [make_gradient(m.shape, dtype=m.dtype, device=m.device) for m in node._input_metadata]
    # Each vmap level has added one output that is not a tensor, whose gradient is None.
    maps = len(getattr(node, "_pt_out_dims", ()))
    return call_backward(function, ctx, [*grads[: len(grads) - maps], *[None] * maps])


def apply_by_torch(function: Any, args: Sequence[Any]) -> Any:
    """`function.apply(*args)` under a transform, as it is without treevmap."""
    return custom_function_call(function, *args)


def for_one_level(function: Any, *args: Any) -> Any:
    """Record a Function with `setup_context` for the innermost transform, and for no other."""
    with enable_single_level_autograd_function():
        return _single_level_twin(function).apply(*args)


@functools.cache
def _single_level_twin(function: Any) -> Any:
    methods = {name: vars(function)[name] for name in ("forward", "setup_context", "backward")}
    return type(function.__name__, (_SingleLevelFunction,), methods)


def is_formula_of_op(function: type) -> bool:
    """Whether `register_autograd` has made this Function."""
    return function.__name__.startswith("GeneratedBackwardFor_")


def apply_as_formula(function: Any, args: Any) -> Any:
    """Record `function` for the innermost transform only, as a built-in op's formula is.

    Its forward sends the op on to the other transforms, which see it as one op.
    """
    with enable_single_level_autograd_function():
        return _as_formula(function).apply(*args)


@functools.cache
def _as_formula(function: Any) -> Any:
    def forward(ctx: Any, *args: Any) -> Any:
        with torch.enable_grad(), _set_fwd_grad_enabled(True):  # for the outer transforms
            return function.forward(ctx, *args)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(function.backward)}
    return type(function.__name__, (_SingleLevelFunction,), methods)


def leads_to_other_leaves(tensor: Tensor, own: set[Any]) -> bool:
    """Whether the graph of `tensor` has a leaf outside `own`. If not, add its nodes to `own`."""
    pending, seen = [torch.autograd.graph.get_gradient_edge(tensor).node], set()
    while pending:
        node: Any = pending.pop()
        if node is not None and node not in own and node not in seen:
            if hasattr(node, "variable"):
                return True
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    own |= seen
    return False


def gradient_hooks(tensor: Tensor) -> list[Callable[[Tensor], Tensor | None]]:
    return [*(tensor._backward_hooks or {}).values()]
