"""Python kernels that act only within treevmap's calls.

They stay in the dispatcher, as adding hundreds for each call would be too slow. Outside a call,
each hands straight over to the kernel that it replaced.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting

from treevmap.compat.dispatch import no_function_modes
from treevmap.compat.operators import ABOVE_TRANSFORMS, SPARE_KEYS, Op, key_named, twin_for_numbers
from treevmap.compat.thread_state import (
    TORCH_LEAVE,
    TORCH_LEAVE_WORKS,
    has_thread_value,
    leave_transforms,
    set_thread_value,
    thread_value,
)
from treevmap.compat.tracing import (
    constant_while_tracing,
    dynamo_function_call,
    never_compiled,
    trace_as_one_call,
    traced_tensors,
)
from treevmap.compat.transforms import is_wrapped, physical, watch_top_level
from treevmap.core.frame import current_frame
from treevmap.core.installs import (
    AUTOCAST,
    DYNAMO,
    FACTORS,
    RULES,
    TRACED_RULES,
    Handler,
    Install,
    Test,
)

_TRACE = "treevmap.trace"

_SHARING_OPS = (TRACED_RULES, FACTORS, AUTOCAST)  # these can have handlers for the same op and key


def override(
    install: Install, op: Op, key: str, handler: Handler, when: Test | None = None
) -> None:
    """Make `handler(op, args, kwargs)` run first for `op` under `key`, within treevmap's calls.

    If it returns NotImplemented, the earlier kernel runs. `when(args, kwargs)` is a quick test that
    lets a common op skip the handler.
    """
    for other in _SHARING_OPS if install in _SHARING_OPS else (install,):
        # Share the existing kernel: under a dispatch mode, a second one would call itself.
        if (op, key) in other.handlers:
            other.handlers[op, key].insert(0, (handler, when))
            return
    handlers = install.handlers[op, key] = [(handler, when)]
    is_switched, own = key in SPARE_KEYS, torch.DispatchKeySet(key_named(key))
    found = None if is_switched else torch.library.get_kernel(op, key_named(key))
    # A Python kernel may get a number in place of a tensor, which only the Scalar overload takes.
    for_numbers = twin_for_numbers(op)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        for handler, when in handlers if current_frame().is_call or _is_in_traced_call() else ():
            if when is None or when(args, kwargs):
                with no_function_modes():
                    result = handler(op, args, kwargs)
                if result is not NotImplemented:
                    return result
        if for_numbers is not None and not isinstance(args[1], Tensor):
            return for_numbers(*args, **kwargs)
        if found is None:
            return op.redispatch(keys - own, *args, **kwargs)
        return found.call_boxed(keys, *args, **kwargs)

    install.add_kernel(op, key, kernel)


def mark_trace() -> None:
    """Switch our kernels on until the vmap level that a trace has just opened ends.

    A trace has no frame to tell the kernels that a call is running. Under Dynamo the mark is an op
    in the graph, so it acts whenever the graph is run or traced again. An exported graph must not
    depend on treevmap, so it gets no mark.
    """
    if not is_dynamo_compiling():
        _mark_trace()
    elif _prepare_for_dynamo():
        torch.ops.treevmap.mark_trace.default()


@constant_while_tracing
def _prepare_for_dynamo() -> bool:
    """Install `DYNAMO`, and return whether the graph gets a mark.

    This must not be traced: in traced code, torch 2.11's `is_exporting()` is always True.
    """
    DYNAMO.install()
    return not is_exporting()


@DYNAMO.part
def _replace_tracing() -> None:
    """Make Dynamo keep a Function's backward when a mapped argument needs a gradient.

    Dynamo inlines `forward` if no argument requires grad, and vmap's wrapper hides that flag.
    """

    def keeping(original: Callable[..., Any]) -> Callable[..., Any]:
        def call_apply(function: Any, translator: Any, args: Any, kwargs: Any) -> Any:
            tensors = traced_tensors([*args, *kwargs.values()]) if _is_in_traced_call() else ()
            hides_grad = any(is_wrapped(t) and physical(t).requires_grad for t in tensors)
            trace = trace_as_one_call if hides_grad and torch.is_grad_enabled() else original
            return trace(function, translator, args, kwargs)

        return call_apply

    DYNAMO.replace(dynamo_function_call(), keeping)


@DYNAMO.part
def _replace_cleanup() -> None:
    """Fix how Dynamo closes levels after an error. A level left open keeps `mark_trace` on."""
    if not TORCH_LEAVE_WORKS:
        DYNAMO.replace(TORCH_LEAVE, lambda _: never_compiled(leave_transforms))


def _mark_trace() -> None:
    TRACED_RULES.install()
    if not _is_in_traced_call():
        set_thread_value(_TRACE, watch_top_level())


def _is_in_traced_call() -> bool:
    return has_thread_value(_TRACE) and thread_value(_TRACE)()


_waiting: dict[int, Callable[[], Tensor]] = {}


def below_this_level(run: Callable[[], Tensor], like: Tensor) -> Tensor:
    """Call `run` below vmap, from a batching rule. A dispatch mode it enters acts only there."""
    _waiting[id(run)] = run
    try:
        result: Tensor = torch.ops.treevmap.below.default(like, id(run))
        return result
    finally:
        del _waiting[id(run)]


@RULES.part
def _add_ops() -> None:
    library = RULES.library("treevmap", "FRAGMENT")
    library.define("mark_trace() -> ()")
    library.impl("mark_trace", never_compiled(_mark_trace), ABOVE_TRANSFORMS)
    library.impl("mark_trace", lambda: None, "CompositeImplicitAutograd")
    library.define("below(Tensor like, int key) -> Tensor")
    library.impl("below", never_compiled(lambda _, k: _waiting[k]()), "CompositeImplicitAutograd")
