"""Which container handles a class. Nothing is cached, so late registrations count."""

import enum
import functools
import importlib
import sys
import types

import optree
import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import UninitializedBuffer, UninitializedParameter

from treevmap.compat.tensors import overrides_functions
from treevmap.compat.tracing import constant_while_tracing
from treevmap.containers import distributions as _  # noqa: F401 - registers on import
from treevmap.containers import modules, plain, protocol, pytrees, subclasses
from treevmap.containers.protocol import Container
from treevmap.containers.standins import StandIn

ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, torch.Size, torch.dtype, torch.device}
)
PLAIN_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})
# Instances of these are never opened, whatever they refer to.
OPAQUE = (
    type,
    enum.Enum,
    functools.partial,
    types.ModuleType,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.MethodType,
    StandIn,
)

# A plugin loads once its library is in use.
_loaded: set[str] = set()
_PLUGINS = {
    "tensordict": "treevmap.containers.tensordicts",
    "transformers.tokenization_utils_base": "treevmap.containers.encodings",
}


def _load_plugins() -> None:
    for library, plugin in _PLUGINS.items():
        if library in sys.modules and library not in _loaded:
            importlib.import_module(plugin)
            _loaded.add(library)


class _Traceable:
    """Holds containers as attributes. Dynamo can trace reading one, but not a registry lookup."""


@constant_while_tracing
def _attribute_for(cls: type) -> str:
    container = container_for(cls)
    setattr(_Traceable, name := f"container_{id(container)}", container)
    return name


def container_for(cls: type) -> Container | None:
    """The container that handles `cls`, or None if its instances are leaves."""
    if is_dynamo_compiling():
        return getattr(_Traceable, _attribute_for(cls))  # type: ignore[no-any-return]
    if (container := protocol.BY_CLASS.get(cls)) is not None:
        return container
    if cls in ATOMS or cls in PLAIN_TENSORS:
        return None
    if cls in plain.BUILTIN:
        return plain.BUILTIN[cls]
    _load_plugins()
    if (container := protocol.registered(cls)) is not None:
        return container
    if issubclass(cls, tuple) and optree.is_structseq_class(cls):
        return plain.STRUCT_SEQUENCE
    if issubclass(cls, torch.Tensor):
        is_special = issubclass(cls, (StandIn, UninitializedParameter, UninitializedBuffer))
        return subclasses.SUBCLASS if overrides_functions(cls) and not is_special else None
    if (container := pytrees.pytree_container(cls)) is not None:
        return container
    if issubclass(cls, torch.nn.Module):
        is_script = issubclass(cls, getattr(torch.jit, "ScriptModule", ()))
        return modules.SCRIPT if is_script else modules.MODULE
    return None if issubclass(cls, OPAQUE) else plain.infer(cls)
