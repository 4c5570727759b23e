"""Puts Python kernels into torch's dispatcher, and tells when they should act.

Kernels are process-wide and stay, as adding hundreds for each call would be too slow. Outside a
treevmap call each hands straight over to the kernel that it replaced.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import (
    _dispatch_has_kernel_for_dispatch_key,
)
from torch._C._functorch import (
    CVmapInterpreterPtr,
    TransformType,
    peek_interpreter_stack,
)
from torch._ops import OpOverload as Op
from torch.compiler import is_dynamo_compiling, is_exporting

from treevmap.compat.threads import (
    drop_thread_value,
    has_thread_value,
    set_thread_value,
    thread_flag,
    thread_value,
)
from treevmap.compat.tracing import never_compiled

__all__ = ["Op"]

BATCHED = "FuncTorchBatched"  # reached at each vmap level that batches an argument
AT_EACH_VMAP = "FuncTorchVmapMode"  # reached just before that, whatever the arguments
ABOVE_TRANSFORMS = "FuncTorchDynamicLayerFrontMode"  # reached before any transform sees the op

_CALL, _TRACE = "treevmap.call", "treevmap.trace"
_aten = torch.library.Library("aten", "IMPL")


is_in_call, begin_call, end_call = thread_flag(_CALL)


@contextlib.contextmanager
def within_call() -> Iterator[None]:
    """For a part of a call that runs after it has returned."""
    is_outermost = not is_in_call()
    begin_call()
    try:
        yield
    finally:
        if is_outermost:
            end_call()


def _mark_trace(step: int) -> None:
    depth = thread_value(_TRACE) + step if has_thread_value(_TRACE) else step
    if depth > 0:
        set_thread_value(_TRACE, depth)
    else:
        forget_trace()


def forget_trace() -> None:
    """A trace that breaks off leaves its calls open."""
    drop_thread_value(_TRACE)


# As an op, the mark is part of a traced graph, and works whenever that is run or traced again.
_own = torch.library.Library("treevmap", "DEF")
_own.define("mark_trace(int step) -> ()")
_own.impl("mark_trace", _mark_trace, "CompositeImplicitAutograd")


def mark_trace(step: int) -> None:
    """A traced call begins (+1) or ends (-1). An exported graph must not depend on treevmap."""
    if not is_dynamo_compiling():
        _mark_trace(step)
    elif not is_exporting():
        torch.ops.treevmap.mark_trace.default(step)


key_named: Callable[[str], Any] = functools.cache(torch._C._dispatch_key_parse)


def register_kernel(op: Op, kernel: Callable[..., Any], key: str) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it overrides a kernel
        _aten.impl(op, never_compiled(kernel), key, with_keyset=True, allow_override=True)


Test = Callable[[Any, Any], bool]  # of an op's args and kwargs
Handler = Callable[[Op, Any, Any], Any]
_handlers: dict[tuple[Op, str], list[tuple[Handler, Test | None]]] = {}


def override(op: Op, key: str, handler: Handler, when: Test | None = None) -> None:
    """Within treevmap's calls, `handler(op, args, kwargs)` runs first.

    If it returns NotImplemented, the kernel that was there runs. `when` lets a common op skip it.
    """
    if (op, key) in _handlers:  # under a dispatch mode, a second Python kernel would call itself
        _handlers[op, key].insert(0, (handler, when))
        return
    handlers = _handlers[op, key] = [(handler, when)]
    found = torch.library.get_kernel(op, key_named(key))
    # A number in the place of a tensor reaches a Python kernel bare, and cannot be handed on so.
    takes_numbers = torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__)
    for_numbers = getattr(op.overloadpacket, "Scalar", None) if takes_numbers else None

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        is_on = has_thread_value(_CALL) or has_thread_value(_TRACE)
        for handler, when in handlers if is_on else ():
            if when is None or when(args, kwargs):
                with torch._C.DisableTorchFunction():
                    result = handler(op, args, kwargs)
                if result is not NotImplemented:
                    return result
        if for_numbers not in (None, op) and not isinstance(args[1], torch.Tensor):
            return for_numbers(*args, **kwargs)
        return found.call_boxed(keys, *args, **kwargs)

    register_kernel(op, kernel, key)


def has_batching_rule(name: str) -> bool:
    has = _dispatch_has_kernel_for_dispatch_key
    return has(name, BATCHED) or has(name, "FuncTorchBatchedDecomposition")


def aten_op(name: str) -> Op | None:
    """The op called "add.Tensor" or "sin", unless this torch lacks it."""
    packet, _, overload = name.removeprefix("aten::").partition(".")
    if not torch._C._dispatch_has_kernel(f"aten::{name.removeprefix('aten::')}"):
        return None
    op: Op = getattr(getattr(torch.ops.aten, packet), overload or "default")
    return op


def aten_names() -> list[str]:
    return [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]


def ops_without_rule() -> Iterator[Op]:
    """Those that torch runs in a hidden loop, or refuses."""
    for name in aten_names():
        if not name.endswith("out") and not has_batching_rule(name):
            op = aten_op(name)
            if op is not None and not any(argument.is_out for argument in op._schema.arguments):
                yield op


def past_this_level(op: Op, args: Any, kwargs: Any) -> Any:
    """Call `op`, none of whose arguments the innermost vmap batches."""
    keys = torch.DispatchKeySet(torch.DispatchKey.FuncTorchBatched)
    with torch._C._ExcludeDispatchKeyGuard(keys):
        return op(*args, **kwargs)


def decomposed(op: Op, *args: Any, **kwargs: Any) -> Any:
    """`op` in simpler ops, as torch itself defines it."""
    if _dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd"):
        return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    from torch._decomp import decomposition_table

    return decomposition_table[op](*args, **kwargs)


def innermost_vmap() -> tuple[int, int] | None:
    """The level and size of the innermost transform, if that is a vmap."""
    layer = peek_interpreter_stack()
    if layer is None or layer.key() != TransformType.Vmap:
        return None
    return layer.level(), CVmapInterpreterPtr(layer).batchSize()


_waiting: dict[int, Callable[[], torch.Tensor]] = {}
_own.define("below(Tensor like, int key) -> Tensor")
_own.impl("below", never_compiled(lambda _, key: _waiting[key]()), "CompositeImplicitAutograd")


def below_this_level(run: Callable[[], torch.Tensor], like: torch.Tensor) -> torch.Tensor:
    """`run()`, where the ops of a batching rule end up. A mode entered in the rule is not seen."""
    _waiting[id(run)] = run
    try:
        result: torch.Tensor = torch.ops.treevmap.below.default(like, id(run))
        return result
    finally:
        del _waiting[id(run)]
