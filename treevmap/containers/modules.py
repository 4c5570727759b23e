"""Modules, and `nn.ModuleList` as a batch of them."""

from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.utils import parametrize
from torch.utils.weak import WeakIdKeyDictionary

from treevmap.compat.containers import close_module, close_script, open_module, open_script
from treevmap.compat.tensors import requires_grad
from treevmap.containers.protocol import Children, Container, as_is, register


class _ParametrizedClass:
    """Makes parametrized classes equal if their base is, since torch makes one for each module."""

    def __init__(self, cls: type) -> None:
        self.cls = cls

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ParametrizedClass) and self.cls.__bases__ == other.cls.__bases__

    def __repr__(self) -> str:
        return self.cls.__name__


def _flatten(module: nn.Module) -> tuple[dict[str, Any], Any]:
    attributes, bookkeeping = open_module(module)
    cls = type(module)
    is_parametrized = "parametrizations" in attributes and parametrize.is_parametrized(module)
    return attributes, (_ParametrizedClass(cls) if is_parametrized else cls, bookkeeping)


def _unflatten(attributes: dict[str, Any], meta: Any) -> nn.Module:
    cls, bookkeeping = meta
    return close_module(
        cls.cls if type(cls) is _ParametrizedClass else cls, attributes, bookkeeping
    )


class _Script:
    """The code of a TorchScript module, which keeps its attributes in C++."""

    def __init__(self, model: nn.Module, code: object) -> None:
        self.model, self.code = model, code

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Script) and repr(self.code) == repr(other.code)


def _update(module: nn.Module, changed: dict[str, Any]) -> None:
    for name, value in changed.items():
        setattr(module, name, value)


def _flatten_script(module: nn.Module) -> tuple[dict[str, Any], Any]:
    attributes, code = open_script(module)
    return attributes, _Script(module, code)


SCRIPT = Container(
    _flatten_script,
    lambda found, meta: close_script(meta.model, found),
    update=_update,
    inferred=True,
)
MODULE = Container(_flatten, _unflatten, update=_update, inferred=True)


def _flatten_list(members: nn.ModuleList) -> tuple[Children, Any]:
    attributes, meta = _flatten(members)
    names = [str(position) for position in range(len(members))]
    return [attributes.pop(name) for name in names], ((len(members),), attributes, meta)


def _unflatten_list(members: list[nn.Module], meta: Any) -> nn.Module:
    _, attributes, module_meta = meta
    return _unflatten({str(i): m for i, m in enumerate(members)} | attributes, module_meta)


def _same_meta(meta: Any, *_: int) -> Any:
    """Leave `meta` as it is. A ModuleList's only batch dim is its members, handled as a stack."""
    return meta


register(
    nn.ModuleList,
    _flatten_list,
    _unflatten_list,
    batch_shape=lambda meta: meta[0],
    remove_dim=_same_meta,
    insert_dim=_same_meta,
    share=as_is,
    stack_dim=lambda meta: 0,
    stack=lambda members, dim: nn.ModuleList(members),
)


_members: WeakIdKeyDictionary = WeakIdKeyDictionary()


def stands_for(example: object, member: object) -> None:
    """Link `example` to `member`, whose parameters show which of the stacked ones are trainable."""
    if isinstance(example, nn.Module) and not is_compiling():
        _members[example] = member


def trainable_parameters(module: nn.Module) -> dict[str, Tensor]:
    """The parameters that require grad, by name. Tied ones appear once."""
    found: dict[int, tuple[str, Tensor]] = {}
    for prefix, part in module.named_modules():
        original = part if is_compiling() else _members.get(part, part)
        flags = dict(original.named_parameters(recurse=False))
        for name, tensor in part.named_parameters(recurse=False):
            if requires_grad(flags.get(name, tensor)):
                found.setdefault(id(tensor), (f"{prefix}.{name}".lstrip("."), tensor))
    return dict(found.values())
