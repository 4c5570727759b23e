"""An `autograd.Function` of tensors that all examples share.

It runs once, so its backward gets the sum of the examples' gradients. That gives the loop's result
only if the backward is linear, as a straight-through estimator is and clipping is not. So the
backward is tried on zeros, and unless each of its ops is linear, every example gets its own call.
"""

from typing import Any

import torch
from torch import Tensor

from treevmap.compat.dispatch import is_in_backward, only_function_modes, written_by
from treevmap.compat.graph import functions_behind, next_node_number, trial_backward
from treevmap.compat.replaceable import RULES_OF_FUNCTIONS
from treevmap.compat.tensors import requires_grad, storage_key
from treevmap.compat.transforms import VMAP, batched_at, layers, not_recording, running_maps
from treevmap.core.frame import is_in_call
from treevmap.core.installs import RULES
from treevmap.watch.filling import mapped_flag, widened
from treevmap.watch.storages import StorageWatcher, map_tensors, tensors_among

_OF_ONE = """
    _to_copy _unsafe_view clone div div_ empty_like flip gather index index_select mean neg neg_
    new_empty new_zeros repeat roll sum tril triu zeros_like
"""
# The positions of the arguments in which each op is jointly linear.
_LINEAR_IN = {
    **dict.fromkeys([*_OF_ONE.split(), "cat", "stack"], (0,)),
    **dict.fromkeys(["add", "add_", "sub", "sub_"], (0, 1)),
    **dict.fromkeys(["masked_fill", "masked_fill_", "index_put", "index_put_"], (0, 2)),
    "where": (1, 2),
}
_PRODUCTS = {"mul", "mul_", "mm", "mv", "bmm", "dot"}


class _OnlyLinear(StorageWatcher):
    """Raises before an op that is not linear in the marked tensors, or that has a side effect."""

    def __init__(self) -> None:
        super().__init__()
        self.was_in_backward = is_in_backward()

    def zeros(self, *args: Any, **kwargs: Any) -> Tensor:
        gradient = torch.zeros(*args, **kwargs)
        self.marked.add(storage_key(gradient))
        return gradient

    def count_marked(self, values: Any) -> int:
        return sum(storage_key(tensor) in self.marked for tensor in tensors_among(values))

    def is_linear(self, value: Any) -> bool:
        if isinstance(value, (list, tuple)):
            return all(map(self.is_linear, value))
        return value is None or self.count_marked([value]) > 0 or not torch.as_tensor(value).any()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, options = func.overloadpacket.__name__, kwargs or {}
        count = self.count_marked([*args, *options.values()])
        if name in _PRODUCTS or func.is_view:
            is_linear = count == 1
        else:
            terms = [args[position] for position in _LINEAR_IN.get(name, ()) if count]
            is_linear = self.count_marked(terms) == count and self.is_linear(terms)
        written = tensors_among(written_by(func, args, options))
        if (
            (count and (not is_linear or options.get("rounding_mode")))
            or not all(map(self.log.has_made, written))
            or torch.Tag.nondeterministic_seeded in func.tags
            or is_in_backward() != self.was_in_backward
        ):
            raise ArithmeticError(name)
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if count and name == "_to_copy" and not (result.is_floating_point() or result.is_complex()):
            raise ArithmeticError(name)  # a cast to int or bool rounds, which is not linear
        return result


def has_linear_backward(outputs: list[Tensor], first_node: int) -> bool:
    """Whether every Function behind `outputs` has a backward that a trial shows to be linear.

    Only the nodes made since node number `first_node` are tried.
    """
    with only_function_modes([]), not_recording():
        for node in functions_behind([t for y in outputs for t in layers(y)], first_node):
            try:
                with _OnlyLinear() as watcher:
                    slopes = tensors_among([trial_backward(node, watcher.zeros)])
            except Exception:
                # If the backward itself is broken, it raises again when it really runs.
                return False
            # A result was not seen to derive from the gradients, as with a kernel outside torch.
            if watcher.count_marked(slopes) < len(slopes):
                return False
    return True


def _sharing(tensor: Tensor) -> list[tuple[int, int]]:
    """The level and the size of each running map whose examples share `tensor`."""
    return [(level, size) for level, size, _ in running_maps() if not batched_at(tensor, level)]


def _with_rows(tensor: Tensor) -> Tensor:
    return widened(tensor, [mapped_flag(*shared, tensor.device) for shared in _sharing(tensor)])


@RULES.part
def _mend_rule() -> None:
    def mended(table: dict[Any, Any]) -> dict[Any, Any]:
        def rule(interpreter: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
            first_node = next_node_number()
            value = table[VMAP](interpreter, function, *args, **kwargs)
            is_users = not function.__module__.startswith(("treevmap.", "torch."))
            if not (is_in_call() if is_users else hasattr(function, "calls_users_backward")):
                return value
            shared = [y for y in tensors_among([value]) if requires_grad(y) and _sharing(y)]
            if not shared or has_linear_backward(shared, first_node):
                return value
            if any(y is arg for y in shared for arg in args):
                raise RuntimeError(
                    f"vmap: {function.__name__} writes to a tensor that all examples share, but "
                    "each example needs a backward of its own. Return a new tensor instead."
                )
            # Batch the arguments, so that each example gets its own backward. For a user's
            # Function, tensors without grad stay shared, since its code may read their values.
            args = map_tensors(
                lambda t: t if is_users and not requires_grad(t) else _with_rows(t), args
            )
            return table[VMAP](interpreter, function, *args, **kwargs)

        return table | {VMAP: rule}

    RULES.replace(RULES_OF_FUNCTIONS, mended)
