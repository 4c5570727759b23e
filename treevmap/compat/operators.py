"""The dispatcher's operators, and the keys that kernels are registered for."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import _dispatch_has_kernel_for_dispatch_key as has_kernel
from torch._C import _dispatch_tls_is_dispatch_key_included as is_key_included
from torch._C import _ExcludeDispatchKeyGuard as excluding_keys
from torch._C import _IncludeDispatchKeyGuard as including_key
from torch._ops import OpOverload as Op
from torch.library import Library

__all__ = ["Op", "excluding_keys", "has_kernel", "including_key", "is_key_included"]

AT_RANDOM_OPS = "VmapMode"  # the key of torch's legacy vmap. Non-random ops fall through it
BATCHED = "FuncTorchBatched"  # reached at each vmap level that batches an argument
AT_EACH_VMAP = "FuncTorchVmapMode"  # reached just before that, whatever the arguments
ABOVE_TRANSFORMS = "FuncTorchDynamicLayerFrontMode"  # reached before any transform sees the op
SPARE_KEYS = "TESTING_ONLY_GenericMode", "TESTING_ONLY_GenericWrapper"  # both above the transforms


def has_batching_rule(name: str) -> bool:
    return has_kernel(name, BATCHED) or has_kernel(name, "FuncTorchBatchedDecomposition")


def aten_op(name: str) -> Op | None:
    """The op called "add.Tensor" or "sin", unless this torch lacks it."""
    packet, _, overload = name.removeprefix("aten::").partition(".")
    if not torch._C._dispatch_has_kernel(f"aten::{name.removeprefix('aten::')}"):
        return None
    op: Op = getattr(getattr(torch.ops.aten, packet), overload or "default")
    return op


def aten_names() -> list[str]:
    return [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]


def ops_without_rule(prefix: str = "aten::") -> Iterator[Op]:
    """The ops without a batching rule, which torch's vmap loops over or refuses."""
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith(prefix) and not name.endswith("out") and not has_batching_rule(name):
            library, _, rest = name.partition("::")
            packet, _, overload = rest.partition(".")
            ops = getattr(getattr(torch.ops, library), packet, None)
            op = getattr(ops, overload or "default", None)
            if op is not None and not any(argument.is_out for argument in op._schema.arguments):
                yield op


def past_this_level(op: Op, args: Any, kwargs: Any) -> Any:
    """Call `op` without the innermost vmap's batching rule. That vmap must batch no argument."""
    keys = torch.DispatchKeySet(torch.DispatchKey.FuncTorchBatched)
    with excluding_keys(keys):
        return op(*args, **kwargs)


@functools.cache
def is_composite(op: Op) -> bool:
    return bool(has_kernel(op.name(), "CompositeImplicitAutograd"))


def decomposed(op: Op, *args: Any, **kwargs: Any) -> Any:
    """`op` in simpler ops, as torch itself defines it."""
    if is_composite(op):
        return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    from torch._decomp import decomposition_table

    return decomposition_table[op](*args, **kwargs)


key_named: Callable[[str], Any] = functools.cache(torch._C._dispatch_key_parse)


def autocast_key(device_type: str) -> str:
    return f"Autocast{torch._C._dispatch_key_for_device(device_type)}"


def twin_for_numbers(op: Op) -> Op | None:
    """The overload to call in place of `op` when its second argument is a Python number."""
    takes_numbers = torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__)
    twin = getattr(op.overloadpacket, "Scalar", None) if takes_numbers else None
    return None if twin is op else twin


def places_without_numbers(op: Op) -> list[int]:
    """The positions of the tensor arguments for which Python may not pass a number."""
    if torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__):
        return []
    arguments = enumerate(op._schema.arguments)
    return [place for place, a in arguments if str(a.type) == "Tensor" and not a.kwarg_only]


def named_arguments(op: Op, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call by name, with the defaults."""
    arguments = op._schema.arguments
    given = {a.name: a.default_value for a in arguments if a.has_default_value()}
    return given | dict(zip([a.name for a in arguments], args, strict=False)) | kwargs


def remove_kernels(library: Library) -> None:
    library._destroy()


def set_key_included(key: str, is_included: bool) -> None:
    torch._C._dispatch_tls_set_dispatch_key_included(key_named(key), is_included)


def argument_names(op: Op) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


_aten = torch.ops.aten
# Functions that reduce flags over all examples at once, and their result when the check passes.
CHECKS_OF_ALL_ROWS = {torch._is_all_true: True, torch._is_any_true: False}
IS_ALL_TRUE = _aten._is_all_true.default
# The ops by which torch checks values, and what all entries of their first argument must be.
CHECKS: dict[Op, int] = {
    IS_ALL_TRUE: True,
    _aten._assert_async.default: True,
    _aten._assert_async.msg: True,
    _aten._linalg_check_errors.default: 0,
}
READS = frozenset({_aten._local_scalar_dense.default, _aten.item.default, _aten.is_nonzero.default})
OF_SHAPES = frozenset({_aten.is_same_size.default, _aten._has_same_storage_numel.default})
SPECIAL_ZEROS = _aten._efficientzerotensor.default
RESHAPES = frozenset({_aten.view.default, _aten._unsafe_view.default, _aten._reshape_alias.default})
CAST = _aten._to_copy.default


@functools.cache
def functional_twin(op: Op) -> Op | None:
    """The out-of-place version of `op`, or None. An op that writes nothing is its own twin."""
    if not op._schema.is_mutable:
        return op
    name = op.overloadpacket.__name__
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    for twin in [getattr(packet, overload) for overload in packet.overloads()] if packet else ():
        if not twin._schema.is_mutable and _input_types(twin) == _input_types(op):
            return twin if torch._C._dispatch_has_kernel(twin.name()) else None
    return None


def _input_types(op: Op) -> list[str]:
    return [str(argument.type) for argument in op._schema.arguments if not argument.is_out]


def torchs_decomposition(op: Op) -> Any:
    """A function that computes `op` in simpler ops, or None if torch has none."""
    from torch._decomp import decomposition_table

    if is_composite(op) and op not in decomposition_table:
        return functools.partial(decomposed, op)
    return decomposition_table.get(op) or getattr(op, "impl_aten", None)


def has_one_result(op: Op) -> bool:
    return [str(value.type) for value in op._schema.returns] == ["Tensor"]


SAMPLE_DIRICHLET = _aten._sample_dirichlet.default
SLOPE_OF_DIRICHLET = _aten._dirichlet_grad.default
SLOPE_OF_GAMMA = _aten._standard_gamma_grad.default  # of a gamma sample, by its concentration


def decomposed_attention(
    query: torch.Tensor, key: Any, value: Any, mask: Any, *args: Any, **kwargs: Any
) -> Any:
    if mask is not None and mask.dtype is torch.bool:  # this kernel takes only masks to add
        mask = torch.where(mask, 0, -torch.inf).to(query.dtype)
    return _aten._scaled_dot_product_attention_math(query, key, value, mask, *args, **kwargs)[0]
