"""Tensor subclasses that override `__torch_function__`, which vmap's wrapper would hide.

Each is a container of one plain tensor, and is put around the wrapper again.
"""

from typing import Any

from torch import Tensor, nn

from treevmap.compat.dispatch import no_function_modes
from treevmap.compat.transforms import is_batchedtensor
from treevmap.containers.protocol import Container, as_is


def _flatten(tensor: Tensor) -> tuple[dict[str, Tensor], Any]:
    cls, attributes = type(tensor), dict(vars(tensor))
    with no_function_modes():
        children = {"": tensor.as_subclass(Tensor)}
    held = {name: value for name, value in attributes.items() if isinstance(value, Tensor)}
    if held or isinstance(tensor, nn.Parameter):
        # A loop would index it. That shows the class of an example, and which attributes have rows.
        indexed = tensor[None]
        if isinstance(tensor, nn.Parameter) and type(indexed) is not Tensor:
            cls, attributes = type(indexed), {k: v for k, v in attributes.items() if k[0] != "_"}
        for name, value in held.items():
            if is_batchedtensor(value) or getattr(vars(indexed).get(name), "ndim", 0) > value.ndim:
                children[name] = value
    return children, (cls, {k: v for k, v in attributes.items() if k not in children})


def _unflatten(children: dict[str, Tensor], meta: Any) -> Tensor:
    cls, attributes = meta
    with no_function_modes():
        tensor: Tensor = children.pop("").as_subclass(cls)
    vars(tensor).update(attributes | children)
    return tensor


SUBCLASS = Container(_flatten, _unflatten, share=as_is)
