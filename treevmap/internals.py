"""Every private torch name that treevmap uses, and nothing else."""

import contextlib
import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

try:
    from torch._C import (
        DisableTorchFunction,
        _DisableFuncTorch,
        _DisableTorchDispatch,
        _storage_Use_Count,
    )
    from torch._C import _is_any_autocast_enabled as autocast_is_on
    from torch._C._autograd import _top_saved_tensors_default_hooks
    from torch._C._dynamo.eval_frame import (
        _FrameAction,
        _FrameExecStrategy,
        get_eval_frame_callback,
        set_code_exec_strategy,
    )
    from torch._C._functorch import (
        CVmapInterpreterPtr,
        RandomnessType,
        TransformType,
        _add_batch_dim,
        _unwrap_batched,
        _vmap_decrement_nesting,
        _vmap_increment_nesting,
        get_interpreter_stack,
        get_unwrapped,
        is_batchedtensor,
        maybe_get_bdim,
        maybe_get_level,
    )
    from torch._C._functorch import is_functorch_wrapped_tensor as is_wrapped
    from torch._C._functorch import maybe_current_level as current_level
    from torch._functorch import apis as _apis
    from torch._functorch import predispatch as _predispatch
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
    from torch._functorch.vmap import vmap_increment_nesting
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import SUPPORTED_NODES as PYTREE_NODES
except ImportError as error:
    raise ImportError(
        f"treevmap needs a private name that torch {torch.__version__} lacks ({error}). "
        "It works with torch 2.11 to 2.16: install one of those, or a newer treevmap."
    ) from error

__all__ = ["PYTREE_NODES", "autocast_is_on", "current_level", "is_batchedtensor", "is_wrapped"]

F = TypeVar("F", bound=Callable[..., Any])

# ---------------------------------------------------------------- vmap levels


class _Eager:
    """A vmap level, as a context that gives its number."""

    __slots__ = ("randomness", "size")
    wrap = staticmethod(_add_batch_dim)
    unwrap = staticmethod(_unwrap_batched)

    def level(self, size: int, randomness: str) -> "_Eager":
        self.size, self.randomness = size, randomness
        return self

    def __enter__(self) -> int:
        return _vmap_increment_nesting(self.size, self.randomness)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        _vmap_decrement_nesting()


class _Traced:
    """Dynamo and export trace only these twins, which cost three times as much."""

    def level(self, size: int, randomness: str) -> contextlib.AbstractContextManager[int]:
        self.size = size
        _predispatch.lazy_load_decompositions()
        return vmap_increment_nesting(size, randomness)  # Dynamo unwinds it on a graph break

    def wrap(self, tensor: Tensor, dim: int, level: int) -> Tensor:
        return _predispatch._add_batch_dim(tensor, dim, level)

    def unwrap(self, tensor: Tensor, level: int) -> tuple[Tensor, int | None]:
        if not is_batchedtensor(tensor):
            return tensor, None
        # A trace cannot read levels: a tensor of an outer level comes back expanded.
        return _predispatch._remove_batch_dim(tensor, level, self.size, 0), 0


def primitives() -> _Eager | _Traced:
    """level, wrap and unwrap, for one run."""
    if is_compiling():
        return _Traced()
    if not _predispatch.DECOMPOSITIONS_LOADED:
        _predispatch.lazy_load_decompositions()
    return _Eager()


def swap_vmap_impl(replacement: Callable[..., Any]) -> Callable[..., Any]:
    """Replace the one function behind every torch.vmap, and return the one that was there."""
    found: Callable[..., Any] = _apis.vmap_impl  # type: ignore[attr-defined]
    _apis.vmap_impl = replacement  # type: ignore[attr-defined]
    return found


def inside_reverse_mode_transform() -> bool:
    return any(layer.key() == TransformType.Grad for layer in get_interpreter_stack() or ())


def draws_are_shared() -> bool:
    """Whether one draw may serve all examples of every active vmap."""
    maps = [layer for layer in get_interpreter_stack() or () if layer.key() == TransformType.Vmap]
    return all(CVmapInterpreterPtr(layer).randomness() == RandomnessType.Same for layer in maps)


def forward_ad_is_on() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def outside_transforms() -> contextlib.AbstractContextManager[Any]:
    return temporarily_clear_interpreter_stack()


no_function_modes = DisableTorchFunction
no_dispatch_modes = _DisableTorchDispatch


@contextlib.contextmanager
def raw_access() -> Iterator[None]:
    """Ops on unwrapped tensors, unseen by transforms, function modes and autograd."""
    with DisableTorchFunction(), _DisableFuncTorch(), torch.no_grad():
        yield


def forbids_hooks(error: BaseException) -> bool:
    return "saved tensor hooks" in str(error)


def forbids_draws(error: BaseException) -> bool:
    return "randomness error mode" in str(error)


def saved_tensor_hooks() -> Any:
    return _top_saved_tensors_default_hooks(True)


# ---------------------------------------------------------------- wrapped tensors


def layers(tensor: Tensor) -> list[Tensor]:
    """`tensor`, and what each transform's wrapper holds, down to the real tensor."""
    found = [tensor]
    while is_wrapped(tensor):
        tensor = get_unwrapped(tensor)
        found.append(tensor)
    return found


def physical(tensor: Tensor) -> Tensor:
    while is_wrapped(tensor):
        tensor = get_unwrapped(tensor)
    return tensor


def vmap_levels(tensor: Tensor) -> list[int]:
    """The levels that batch `tensor`, innermost first."""
    return [maybe_get_level(layer) for layer in layers(tensor) if is_batchedtensor(layer)]


def batched_at(tensor: Tensor, level: int) -> bool:
    outermost = maybe_get_level(tensor)
    if outermost <= level:
        return outermost == level
    return level in vmap_levels(tensor)


def may_be_batched_at(tensor: Tensor, level: int) -> bool:
    """A trace cannot read levels, so there any batching counts."""
    return is_batchedtensor(tensor) if is_compiling() else batched_at(tensor, level)


def rows_at(tensor: Tensor, level: int) -> Tensor:
    """The values of all examples of `level`, along dim 0, from under any gradient wrappers."""
    while maybe_get_level(tensor) != level:
        tensor = get_unwrapped(tensor)
    rows, dim = get_unwrapped(tensor), maybe_get_bdim(tensor)
    return rows.movedim(dim, 0) if dim else rows


def requires_grad(tensor: Tensor) -> bool:
    """Unlike the attribute, this looks through batching."""
    if tensor.requires_grad:
        return True
    if is_compiling() or not is_wrapped(tensor):
        return False
    return any(layer.requires_grad for layer in layers(tensor))


def requires_grad_here(tensor: Tensor) -> bool:
    """What the attribute would say if no vmap were active."""
    return next(layer for layer in layers(tensor) if not is_batchedtensor(layer)).requires_grad


def autograd_forbids_writes(tensor: Tensor) -> bool:
    """Whether `tensor` is a leaf that requires grad, or a view of one."""
    if is_compiling():
        return tensor.requires_grad and tensor.is_leaf
    roots = (layer if layer._base is None else layer._base for layer in layers(tensor))
    return any(root.requires_grad and root.is_leaf for root in roots)


def has_tangent(tensor: Tensor) -> bool:
    return forward_ad_is_on() and (
        is_wrapped(tensor) or torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
    )


def version(tensor: Tensor) -> int | None:
    """The count of in-place writes. Inference tensors keep none."""
    tensor = physical(tensor)
    return None if tensor.is_inference() else tensor._version


def storage_key(tensor: Tensor) -> int | None:
    """Equal for tensors that share memory. None if there is no plain storage."""
    try:
        key: int = (physical(tensor) if is_wrapped(tensor) else tensor).untyped_storage()._cdata
    except (RuntimeError, NotImplementedError):
        return None
    return key


def has_no_views(tensor: Tensor) -> bool:
    storage = physical(tensor).untyped_storage()
    return bool(_storage_Use_Count(storage._cdata) == 2)  # the tensor and `storage`


class _Unwrapped(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Any) -> Tensor:
        inner: Tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
        return inner.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing to save."""

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def as_plain_tensor(tensor: Tensor) -> Tensor:
    """Drop a tensor's subclass, whether that is a label on it or a wrapper around it."""
    if hasattr(tensor, "__tensor_flatten__"):
        return cast(Tensor, _Unwrapped.apply(tensor))  # type: ignore[no-untyped-call]
    with DisableTorchFunction():
        return tensor.as_subclass(Tensor)


# ---------------------------------------------------------------- dispatch


class DispatchMode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """torch.cond goes through Dynamo, and is wrong under vmap if a mode makes it skip that."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """torch's way imports Dynamo, which takes a second, and then slows every op."""
        return False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()  # type: ignore[no-untyped-call]
        skip = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
        set_code_exec_strategy(cls.__torch_dispatch__.__code__, skip)


@functools.cache
def _schema_facts(op: Any) -> tuple[list[str], list[str]]:
    arguments = op._schema.arguments if hasattr(op, "_schema") else []
    writes = [a.name for a in arguments if a.alias_info is not None and a.alias_info.is_write]
    return [a.name for a in arguments], writes


def updates_statistics(op: Any) -> bool:
    return "running_mean" in _schema_facts(op)[0]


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


# ---------------------------------------------------------------- Dynamo


DYNAMO_LISTS_ATTRIBUTES = torch.__version__ >= "2.13"  # whether it can trace obj.__dict__.items()


def constant_while_tracing(function: F) -> F:
    """torch.compiler.assume_constant_result, without its slow import of Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def dynamo_is_waiting() -> bool:
    """Whether this runs eagerly after a graph break, so that Dynamo would compile each callee."""
    return bool(get_eval_frame_callback())


def break_graph() -> None:
    torch._dynamo.graph_break()


# ---------------------------------------------------------------- modules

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


# ---------------------------------------------------------------- distributions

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
