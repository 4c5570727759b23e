"""Ways to see the ops that torch runs, and to keep ours from being seen."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch._C import DisableTorchFunction as no_function_modes
from torch._C import DisableTorchFunctionSubclass as no_subclass_overrides
from torch._C import _DisableAutocast as no_autocast
from torch._C import _DisableFuncTorch as no_transforms
from torch._C import _DisableTorchDispatch as no_dispatch_modes
from torch._C import _len_torch_dispatch_stack as count_of_dispatch_modes
from torch._C import _len_torch_function_stack as count_of_function_modes
from torch.overrides import TorchFunctionMode
from torch.overrides import _get_current_function_mode_stack as function_modes
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as dispatch_modes

from treevmap.compat.tracing import never_compiled

__all__ = [
    "count_of_dispatch_modes",
    "count_of_function_modes",
    "dispatch_modes",
    "function_modes",
    "no_autocast",
    "no_dispatch_modes",
    "no_function_modes",
    "no_subclass_overrides",
    "no_transforms",
]


class raw_access:
    """Ops on unwrapped tensors, unseen by transforms, function modes and autograd."""

    __slots__ = ("guards", "was_enabled")

    def __enter__(self) -> None:
        self.guards = no_function_modes(), no_transforms()
        for guard in self.guards:
            guard.__enter__()
        self.was_enabled = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        torch._C._set_grad_enabled(self.was_enabled)
        for guard in self.guards[::-1]:
            guard.__exit__(kind, error, traceback)


def is_raw_access() -> bool:
    """Whether transforms are switched off, as they are in `raw_access`."""
    key = torch._C.DispatchKey.FuncTorchDynamicLayerFrontMode
    return torch._C._dispatch_tls_is_dispatch_key_excluded(key)


def without_dispatch_modes() -> contextlib.AbstractContextManager[None]:
    """Takes all dispatch modes off the stack. Tensor subclasses keep their handlers."""
    return _disable_current_modes() if count_of_dispatch_modes() else contextlib.nullcontext()


class without_function_modes:
    """Takes all function modes off the stack. Tensor subclasses keep their overrides."""

    __slots__ = ("modes",)

    def __enter__(self) -> None:
        depth = torch._C._len_torch_function_stack()
        self.modes = [torch._C._pop_torch_function_stack() for _ in range(depth)]

    def __exit__(self, *exception: object) -> None:
        for mode in reversed(self.modes):
            torch._C._push_on_torch_function_stack(mode)


class FunctionMode(TorchFunctionMode):
    def __exit__(self, *exception: object) -> None:
        """Pop this mode only if it is on top: Ctrl-C can strike while torch has taken it off."""
        depth = torch._C._len_torch_function_stack()
        if depth and torch._C._get_function_stack_at(depth - 1) is self:
            torch._C._pop_torch_function_stack()


class DispatchMode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let Dynamo run under this mode. If it is skipped, `torch.cond` is wrong under vmap."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """True would make torch import Dynamo, which takes a second and slows every op."""
        return False

    def __enter__(self) -> Self:
        """Only push the mode. torch's `__enter__` also sets global flags, which threads garble."""
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *exception: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()  # type: ignore[no-untyped-call]
        never_compiled(cls.__torch_dispatch__)


@functools.cache
def _schema_facts(op: Any) -> tuple[list[str], list[str]]:
    arguments = op._schema.arguments if hasattr(op, "_schema") else []
    writes = [a.name for a in arguments if a.alias_info is not None and a.alias_info.is_write]
    return [a.name for a in arguments], writes


def written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a dispatcher op writes to."""
    names, writes = _schema_facts(op)
    if not writes and "running_mean" not in names:
        return []
    given = dict(zip(names, args, strict=False)) | kwargs
    # Norm layers update their statistics without declaring it.
    if (given.get("training") or given.get("use_input_stats")) and "running_mean" in names:
        writes = [*writes, "running_mean", "running_var"]
    return [given.get(name) for name in writes]


class PlainSubclass(torch.Tensor):
    """torch's functions treat its instances as plain tensors, and return plain ones."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


class WrapperTensor(PlainSubclass):
    """A tensor without memory. Our dispatch modes let it handle an op, and see the ops it runs."""

    @classmethod
    def wrapping(
        cls, shape: Any, strides: Any, offset: int, dtype: torch.dtype, device: torch.device
    ) -> Any:
        return cls._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=device)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class without_mode:
    """Takes a function mode off the stack, as torch does while that mode handles a call."""

    def __init__(self, mode: object) -> None:
        self.mode = mode

    def __enter__(self) -> None:
        self.taken = [torch._C._pop_torch_function_stack()]
        while self.taken[-1] is not self.mode:
            self.taken.append(torch._C._pop_torch_function_stack())
        for mode in self.taken[-2::-1]:
            torch._C._push_on_torch_function_stack(mode)

    def __exit__(self, *exception: object) -> None:
        for _ in self.taken[1:]:
            torch._C._pop_torch_function_stack()
        for mode in self.taken[::-1]:
            torch._C._push_on_torch_function_stack(mode)


@contextlib.contextmanager
def only_function_modes(modes: Sequence[object]) -> Iterator[None]:
    """`modes` replace the function modes that are on the stack."""
    with without_function_modes():
        try:
            for mode in modes:
                torch._C._push_on_torch_function_stack(mode)
            yield
        finally:
            while torch._C._len_torch_function_stack():
                torch._C._pop_torch_function_stack()


def snapshots_allowed() -> contextlib.AbstractContextManager[None]:
    """Enable PythonTLSSnapshot, for a kernel that turns transforms off under a dispatch mode.

    torch 2.11 fails there without it.
    """
    key = torch._C.DispatchKey.PythonTLSSnapshot
    return torch._C._SetExcludeDispatchKeyGuard(key, False)
