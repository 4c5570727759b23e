"""The insides of modules, distributions and torch's pytree registry."""

import copy
import operator
import re
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import SUPPORTED_NODES as PYTREE_NODES

__all__ = ["PYTREE_NODES"]

_MODULE_FIELDS = frozenset(vars(nn.Module())) - {"training"}
_HOOK_TABLES = sorted(field for field in _MODULE_FIELDS if "hooks" in field)
_CALL_HOOKS = [field for field in _HOOK_TABLES if "state_dict" not in field]
_STORES = ("_parameters", "_buffers", "_modules")
_RNN_CACHES = ("_flat_weights", "_flat_weight_refs")
_flags_of = operator.itemgetter(
    "_non_persistent_buffers_set", "_is_full_backward_hook", *_CALL_HOOKS
)
_stores_of = operator.itemgetter(*_STORES)
# The names of the parameters, buffers, submodules and unsaved buffers, the kind of backward hook,
# and the call hooks. It is a plain tuple, as each call makes one for each module.
Bookkeeping = tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...], tuple[str, ...], Any, Any]


def open_module(module: nn.Module) -> tuple[dict[str, Any], Bookkeeping]:
    """A module's attributes by their public names, and the bookkeeping of nn.Module itself."""
    state = vars(module)
    caches = _RNN_CACHES if isinstance(module, nn.RNNBase) else ()
    attributes = {k: v for k, v in state.items() if k not in _MODULE_FIELDS and k not in caches}
    parameters, buffers, modules = state["_parameters"], state["_buffers"], state["_modules"]
    hooks = None
    if any(map(state.__getitem__, _CALL_HOOKS)):
        # Hook ids are unique in the process. Renumber them, so that equal hooks compare equal.
        ids = sorted({key for field in _CALL_HOOKS for key in state[field]})
        hooks = {f: {-1 - ids.index(k): h for k, h in state[f].items()} for f in _CALL_HOOKS}
    unsaved, kind = sorted(state["_non_persistent_buffers_set"]), state["_is_full_backward_hook"]
    bookkeeping = (tuple(parameters), tuple(buffers), tuple(modules), tuple(unsaved), kind, hooks)
    return {**attributes, **parameters, **buffers, **modules}, bookkeeping


def attribute_columns(modules: Sequence[nn.Module]) -> dict[str, Sequence[Any]] | None:
    """Each attribute's values across `modules`, read in bulk for speed.

    None if the modules have call hooks, or if their bookkeeping differs.
    """
    states, count = [*map(vars, modules)], len(modules)
    flags = [*map(_flags_of, states)]
    if any(flags[0][2:]) or flags.count(flags[0]) < count:
        return None
    columns: dict[str, Sequence[Any]] = {}
    for tables in (states, *zip(*map(_stores_of, states), strict=True)):
        if not any(tables):
            continue
        if (names := [*map(list, tables)]).count(names[0]) < count:
            return None
        columns.update(zip(names[0], zip(*[t.values() for t in tables], strict=True), strict=True))
    return columns


def close_module(cls: type, attributes: dict[str, Any], bookkeeping: Bookkeeping) -> nn.Module:
    parameters, buffers, modules, unsaved, kind, call_hooks = bookkeeping
    state: dict[str, Any] = {field: OrderedDict() for field in _HOOK_TABLES}
    for field, hooks in (call_hooks or {}).items():
        state[field] = OrderedDict(hooks)
    state["_non_persistent_buffers_set"], state["_is_full_backward_hook"] = set(unsaved), kind
    if issubclass(cls, nn.RNNBase):
        weights = [attributes.get(name) for name in attributes["_flat_weights_names"]]
        state["_flat_weights"] = weights
        state["_flat_weight_refs"] = [_gone if w is None else weakref.ref(w) for w in weights]
    attributes = dict(attributes)
    for store, names in zip(_STORES, (parameters, buffers, modules), strict=True):
        state[store] = {name: attributes.pop(name) for name in names}
    state.update(attributes)
    module: nn.Module = object.__new__(cls)
    for name, value in state.items():
        module.__dict__[name] = value
    return module


def _gone() -> None:
    """Acts as a dead weak reference, which makes an RNN look up a computed weight again."""


class ModuleView(nn.Module):
    """A module that shares the `__dict__` of `viewed`, and saves and loads state as that does."""

    __slots__ = ("viewed",)
    viewed: nn.Module

    def __init__(self, viewed: nn.Module) -> None:
        object.__setattr__(self, "viewed", viewed)
        object.__setattr__(self, "__dict__", vars(viewed))

    def __getattr__(self, name: str) -> Any:
        """Ask `viewed`, since a TorchScript module keeps even `training` in C++."""
        return type(self.viewed).__getattr__(self.viewed, name)

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        """Bypass the submodules' overrides. An RNN's would hand its stacked weights to cuDNN."""
        for module in self.viewed.modules() if recurse else [self.viewed]:
            nn.Module._apply(module, fn, recurse=False)
        return self

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.viewed._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.viewed._load_from_state_dict(*args, **kwargs)


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """The module's own dict of parameters, not a copy. Assigning to it runs no hooks."""
    return module._parameters


def own_collections(module: nn.Module) -> list[Any]:
    """The lists and dicts among the attributes that nn.Module itself does not manage."""
    caches = _RNN_CACHES if isinstance(module, nn.RNNBase) else ()
    attributes = vars(module).items()
    found = [(name, value) for name, value in attributes if type(value) in (list, dict)]
    return [value for name, value in found if name not in _MODULE_FIELDS and name not in caches]


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own dict of buffers, not a copy. Assigning to it runs no hooks."""
    return module._buffers


BATCH_SHAPE_FIELD = "_batch_shape"
PARAMETER_ALIAS_FIELD = "_param"  # whichever of probs and logits was given
WISHART_BATCH_DIMS_FIELD = "_batch_dims"
# Fields that skip broadcasting or are absent from arg_constraints, with their event dims.
DISTRIBUTION_EVENT_DIMS = {
    "_unbroadcasted_scale_tril": 2,
    "_unbroadcasted_cov_factor": 2,
    "_unbroadcasted_cov_diag": 1,
    "_capacitance_tril": 2,
    "df": 0,
}


def transform_caches(transform: torch.distributions.Transform) -> dict[str, Any]:
    """Empty values for the fields in which a transform remembers its inverse and last call."""
    empty: dict[str, Any] = {"_cached_x_y": (None, None)}
    if not isinstance(transform, torch.distributions.transforms._InverseTransform):
        empty["_inv"] = None
    return {name: value for name, value in empty.items() if name in vars(transform)}


def cached_weights(rnn: nn.RNNBase) -> Sequence[Tensor | None]:
    return rnn._flat_weights


def refresh_cached_weights(rnn: nn.RNNBase) -> None:
    rnn._update_flat_weights()


def open_script(module: Any) -> tuple[dict[str, Any], Any]:
    """The attributes of a scripted or traced module, and the code of its methods."""
    native = module._c
    found = torch._C._jit_debug_module_iterators(native)["named_attributes"]  # type: ignore[attr-defined]
    attributes = {name: dict(module._modules.items()).get(name, value) for name, value in found}
    code = [native._get_method(name).code_with_constants for name in native._method_names()]
    return attributes, [(re.sub(r"___torch_mangle_\d+\.", "", text), held) for text, held in code]


def close_script(model: Any, attributes: dict[str, Any]) -> nn.Module:
    """A module with the code of `model`, and these attributes."""

    def fill(module: Any) -> None:
        for name, value in attributes.items():
            if isinstance(value, nn.Module):
                module._modules[name] = value
            module._c.setattr(name, getattr(value, "_c", value))

    scripts: Any = torch.jit
    built: nn.Module = scripts.RecursiveScriptModule._construct(copy.copy(model._c), fill)
    return built


def mark_parameters(module: nn.Module) -> None:
    """Make `isinstance(weight, nn.Parameter)` true for the module's own mapped weights."""
    for weight in module._parameters.values():
        if type(weight) is torch.Tensor and torch._C._functorch.is_batchedtensor(weight):
            weight._is_param = True
