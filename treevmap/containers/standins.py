"""Stand-ins for values that differ between examples and cannot be stacked.

Vectorized code can move or copy a stand-in, and the result then holds each example's own value.
Any other use raises, or in auto mode makes the run go on with one example.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch

ABSENT: Any = object()  # the value of an example that lacks the key


class Origin(Protocol):
    """The run that made a stand-in."""

    def value_among(self, values: Sequence[object]) -> object:
        """The value of the one example that the run goes on with. Strict mode raises."""


class StandIn:
    """Stands in for strings and other Python values."""

    _cloned = False

    def __init__(self, values: Sequence[Any], origin: Origin) -> None:
        self._rows, self._origin = values, origin

    def _value(self) -> Any:
        return self._origin.value_among(self._rows)

    def __getattr__(self, name: str) -> Any:
        # Libraries probe for attributes, so only one that a real value has counts as a use.
        if not name.startswith("_") and any(hasattr(value, name) for value in self._rows):
            return getattr(self._value(), name)
        raise AttributeError(name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance` answer as it would for the real values."""
        return class_of(self._rows) or type(self)

    def __deepcopy__(self, memo: Any) -> "StandIn":
        return self

    def __repr__(self, **_: Any) -> str:
        return "<differs between examples>"


def class_of(values: Sequence[object]) -> type | None:
    """The class of all `values`, if they are all `str`, all `int` or all `float`. Otherwise None.

    A stand-in can pose as these classes, since nobody compares their instances with `is`.
    """
    classes = {value.__class__ for value in values}  # they may be an outer map's stand-ins
    return classes.pop() if len(classes) == 1 and classes <= {str, int, float} else None


def _resolved(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_resolved, value))
    if type(value) is dict:
        return {key: _resolved(item) for key, item in value.items()}
    return value._value() if issubclass(type(value), StandIn) else value


def _forward(name: str) -> Any:
    special = {"bool": bool, "int": int, "float": float, "str": str, "iter": iter, "hash": hash}

    def method(self: StandIn, *args: Any, **kwargs: Any) -> Any:
        value = self._value()
        if name in special:
            return special[name](value)  # type: ignore[operator]
        found = getattr(value, f"__{name}__", None)
        return NotImplemented if found is None else found(*_resolved(args), **kwargs)

    return method


_UNARY = "len iter bool int float complex index hash str format neg pos abs invert round fspath"
_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_OTHER = "eq ne lt le gt ge getitem setitem contains array"
for _name in f"{_UNARY} {_OTHER} {_BINARY} r{_BINARY.replace(' ', ' r')}".split():
    setattr(StandIn, f"__{_name}__", _forward(_name))


class TensorStandIn(StandIn, torch.Tensor):  # type: ignore[misc]
    """Stands in for ragged or missing tensors.

    It is a tensor, so that `tensordict * 2` raises instead of skipping it.
    """

    def __new__(cls, values: Sequence[Any], origin: Origin) -> "TensorStandIn":
        with torch.inference_mode(False):
            return _BLANK.as_subclass(cls)

    __hash__ = torch.Tensor.__hash__

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        flat = [*args, *(kwargs or {}).values()]
        flat += [item for arg in flat if isinstance(arg, (list, tuple)) for item in arg]
        self = next(arg for arg in flat if isinstance(arg, cls))
        if func in (torch.Tensor.clone, torch.clone):
            clone = cls(self._rows, self._origin)
            clone._cloned = True
            return clone
        if func in _HARMLESS:
            return func(next(v for v in self._rows if isinstance(v, torch.Tensor)))
        return func(*_resolved(args), **_resolved(kwargs or {}))


_BLANK = torch.empty(0, device="cpu")
_HARMLESS = (torch.Tensor.device.__get__, torch.Tensor.is_nested.__get__)  # type: ignore[attr-defined]


def value_in_row(stand_in: StandIn, row: int) -> Any:
    value = stand_in._rows[row]
    return value.clone() if stand_in._cloned and value is not ABSENT else value


def origin_of(stand_in: StandIn) -> Origin:
    return stand_in._origin
