"""Tensor subclasses that override `__torch_function__`, which vmap's wrapper would hide.

Each is treated as a container of one plain tensor, so the subclass is rebuilt around the wrapper.
"""

from typing import Any

from torch import Tensor

from treevmap.compat.dispatch import no_function_modes
from treevmap.compat.transforms import is_batchedtensor
from treevmap.containers.protocol import Container, as_is


def _length(value: object) -> int | None:
    has_length = value.dim() > 0 if isinstance(value, Tensor) else isinstance(value, (list, tuple))
    return len(value) if has_length else None  # type: ignore[arg-type]


def _flatten(tensor: Tensor) -> tuple[dict[str, Tensor], Any]:
    # Index the tensor as a loop would, to learn an example's class and which attributes have rows.
    cls, attributes = type(tensor[...]), dict(vars(tensor))
    if cls is not type(tensor):
        attributes = vars(tensor[...])
    with no_function_modes():
        children = {"": tensor.as_subclass(Tensor)}
    held = {name: value for name, value in attributes.items() if _length(value)}
    none = vars(tensor[:0]) if held and tensor.dim() else {}
    for name, value in attributes.items():
        is_batched = isinstance(value, Tensor) and is_batchedtensor(value)
        if is_batched or (name in held and _length(none.get(name)) == 0):
            children[name] = value
    return children, (cls, {k: v for k, v in attributes.items() if k not in children})


def _unflatten(children: dict[str, Tensor], meta: Any) -> Tensor:
    cls, attributes = meta
    with no_function_modes():
        tensor: Tensor = children.pop("").as_subclass(cls)
    vars(tensor).update(attributes | children)
    return tensor


SUBCLASS = Container(_flatten, _unflatten, share=as_is)
