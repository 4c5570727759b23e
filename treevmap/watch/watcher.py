"""The function mode that auto mode and control flow build on, and the kinds of torch function."""

import enum
from collections.abc import Collection
from typing import Any, Protocol

from torch import Tensor

from treevmap.compat.dispatch import function_modes
from treevmap.compat.tracing import constant_while_tracing
from treevmap.core.level import Level
from treevmap.watch.escapes import Escapes
from treevmap.watch.interception import Caller
from treevmap.watch.lookups import with_aliases
from treevmap.watch.storages import tensors_among


class Watcher(Caller):
    """Sees each torch call that the user's code makes at `level`. Subclasses handle the calls."""

    def __init__(self, escapes: Escapes) -> None:
        super().__init__()
        self.level, self.escapes = escapes.level, escapes

    def allow_writes(self, key: int | None) -> Collection[int]:
        """Allow writes to storage `key`, where an inner branch has a separate row for each example.

        If this watcher runs a branch itself, returns the levels that its examples came from.
        """
        raise NotImplementedError

    def begin_flow(self) -> "Supervisor | None":
        """Called when a `cond` or a `while_loop` begins."""
        return None


class Supervisor(Protocol):
    """Lets a watcher that can rerun the function steer one `cond` or `while_loop`."""

    level: Level

    def decide(self, predicate: Tensor) -> Tensor | bool:
        """Return a bool to run as a plain `if` or `while`, or else the predicate to branch on."""

    def after_branches(self, failure: str, results: list[Tensor], aliased: list[Tensor]) -> None:
        """Called after the branches. `failure` is why they could not run, or empty if they did.

        `aliased` are tensors that a plain `if` would return as they are, but `results` has copied.
        """


def watchers() -> list[Watcher]:
    """The watchers of this thread, outermost first."""
    return [mode for mode in function_modes() if isinstance(mode, Watcher)]


# ---------------------------------------------------------------- kinds
# Tells from a torch function what it may write to.

_AUGMENTED = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_IN_PLACE_OPERATORS = ("__setitem__", *[f"__i{name}__" for name in _AUGMENTED.split()])
# Functions with these words in their names may write in place, though no underscore says so.
_UNDECLARED = ("batch_norm", "instance_norm", "fake_quant", "rrelu_with_noise")
_METADATA = "dim size numel __len__ ndimension is_floating_point is_complex element_size __hash__"
_ATTRIBUTES = "shape ndim dtype device layout is_cuda is_cpu is_meta is_sparse is_nested"


class Kind(enum.Enum):
    METADATA = enum.auto()  # reads what all rows have in common
    PURE = enum.auto()  # writes only if a keyword argument says so
    IN_PLACE = enum.auto()
    OPAQUE = enum.auto()  # only the dispatcher can tell


KINDS: dict[Any, Kind] = {
    **{getattr(Tensor, name): Kind.METADATA for name in _METADATA.split()},
    **{getattr(Tensor, name).__get__: Kind.METADATA for name in _ATTRIBUTES.split()},
}


@constant_while_tracing
def writes_first_argument(func: Any) -> bool:
    name: str = getattr(func, "__name__", "").partition(".")[0]
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def kind_of(func: Any) -> Kind:
    """Classify `func`. Only torch's functions are cached, as `KINDS` would keep a user's alive."""
    name, module = getattr(func, "__name__", ""), getattr(func, "__module__", None)
    is_torchs = type(func).__module__ == "builtins" and (module or "torch").split(".")[0] == "torch"
    if not is_torchs or any(word in name for word in _UNDECLARED):
        return Kind.OPAQUE
    KINDS[func] = Kind.IN_PLACE if writes_first_argument(func) else Kind.PURE
    return KINDS[func]


def targets_of(kind: Kind, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """What a call that is not opaque writes to."""
    named = _named_targets(kind, args, kwargs)
    return named and with_aliases(named)


def _named_targets(kind: Kind, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    if kwargs.get("out") is not None:
        return tensors_among([kwargs["out"]])
    if kind is Kind.IN_PLACE or kwargs.get("inplace"):
        return tensors_among(args[:1] or [*kwargs.values()][:1])
    if kwargs.get("max_norm") is not None and len(args) > 1:  # an embedding renormalizes its table
        return tensors_among(args[1:2])
    return []
