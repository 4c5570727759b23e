"""The insides of modules, distributions and torch's pytree registry."""

import weakref
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import SUPPORTED_NODES as PYTREE_NODES

__all__ = ["PYTREE_NODES"]

_MODULE_STORES = ("_parameters", "_buffers", "_modules")
_MODULE_FIELDS = frozenset(vars(nn.Module())) - {"training"}
_HOOK_TABLES = sorted(field for field in _MODULE_FIELDS if "_hooks" in field)
_CALL_HOOKS = [field for field in _HOOK_TABLES if "state_dict" not in field]
_RNN_CACHE = "_flat_weight_refs"


def open_module(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """A module's attributes by their public names, and the bookkeeping of nn.Module itself."""
    state = vars(module)
    attributes = {k: v for k, v in state.items() if k not in _MODULE_FIELDS and k != _RNN_CACHE}
    books: dict[str, Any] = {"_is_full_backward_hook": state["_is_full_backward_hook"]}
    for store in _MODULE_STORES:
        attributes.update(state[store])
        books[store] = list(state[store])
    # Hook ids are unique in the process. Renumbered, equal hooks compare equal.
    ids = sorted({key for field in _CALL_HOOKS for key in state[field]})
    for field in _CALL_HOOKS:
        if state[field]:
            books[field] = {-1 - ids.index(key): hook for key, hook in state[field].items()}
    books["_non_persistent_buffers_set"] = sorted(state["_non_persistent_buffers_set"])
    return attributes, books


def close_module(cls: type, attributes: dict[str, Any], books: dict[str, Any]) -> nn.Module:
    state, attributes = {**books}, dict(attributes)
    for store in _MODULE_STORES:
        state[store] = {name: attributes.pop(name) for name in books[store]}
    for field in _HOOK_TABLES:
        state[field] = OrderedDict(books.get(field, ()))
    state["_non_persistent_buffers_set"] = set(books["_non_persistent_buffers_set"])
    state.update(attributes)
    if issubclass(cls, nn.RNNBase):
        state[_RNN_CACHE] = [w if w is None else weakref.ref(w) for w in state["_flat_weights"]]
    module: nn.Module = object.__new__(cls)
    for name, value in state.items():
        module.__dict__[name] = value
    return module


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    """The live table: assigning to it runs no hooks."""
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
