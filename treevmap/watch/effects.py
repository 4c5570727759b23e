"""Stops the user's Python code before it can change anything that outlives the run.

Code can only make such a change through an object from before the run, which it gets by name. So as
each function starts, we follow its names to all that it can reach, and stop it if in doubt.
"""

import collections
import contextlib
import dis
import functools
import gc
import itertools
import sys
import traceback
import types
from collections.abc import Iterator
from types import CodeType, FrameType

from torch import Tensor, nn

from treevmap.containers.search import held_by

# These packages have effects only through ops, which the caller watches. `_UNTRUSTED` lists the
# parts of them that have other effects.
_TRUSTED = ("builtins", "math", "optree", "tensordict", "torch", "treevmap")
_UNTRUSTED = (
    *("torch.distributed.", "torch.nn.parallel.", "torch.optim.", "torch.serialization"),
    *("torch.utils.data.", "torch.utils.tensorboard."),
)
# These have an effect of their own, or reach objects that the code does not name.
_REFUSED = {"breakpoint", "input", "open", "print", "manual_seed", "seed", "set_rng_state", "numpy"}
_REFUSED |= {"delattr", "eval", "exec", "getattr", "globals", "locals", "setattr", "vars"}
_REFUSED |= {"__delattr__", "__dict__", "__import__", "__setattr__", "add_module", "memmap_"}
_REFUSED |= {"DELETE_ATTR", "DELETE_GLOBAL", "IMPORT_NAME", "STORE_GLOBAL"}
# These methods change a container, which is harmless until the run reaches an older container.
_CHANGING = {*dir(list), *dir(set), *dir(collections.deque), *dir(collections.OrderedDict), "set"}
_CHANGING -= {*dir(tuple), *dir(frozenset), *dir(types.MappingProxyType)}
_CHANGING |= {"DELETE_SUBSCR", "STORE_SLICE", "STORE_SUBSCR"}
# Classes that are written in C, but hide no state.
_PLAIN = {tuple, list, set, frozenset, dict, functools.partial, types.MethodType}
_PLAIN |= {object, type, type(None), type(...), bool, int, float, complex, str, bytes}
_PLAIN |= {range, slice, property, staticmethod, classmethod, collections.OrderedDict}
_PLAIN |= {types.FunctionType, types.ModuleType, types.SimpleNamespace}
# Mutable types that lack `__setitem__`. A partial is mutable through its dict of keywords.
_MUTABLE = (set, functools.partial)
_MOST_OBJECTS = 10_000


class GiveUp(BaseException):
    """Stops the run. It is no `Exception`, so that the user's code does not catch it."""


def _is_trusted(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _TRUSTED and not str(module).startswith(_UNTRUSTED)


def _is_checked(frame: FrameType) -> bool:
    """Whether to check this code. The standard library is trusted if a trusted package calls it."""
    module = frame.f_globals.get("__name__") or ""
    if module.partition(".")[0] in sys.stdlib_module_names or module.startswith("namedtuple_"):
        is_finalizer = module == "weakref"  # it runs amid any code, whenever an object dies
        return not is_finalizer and (frame.f_back is None or _is_checked(frame.f_back))
    return not _is_trusted(module)


@functools.lru_cache(1024)
def _changes_containers(code: CodeType) -> bool:
    """Whether the code may change a container. Raises `GiveUp` if it may change anything else."""
    steps = [*dis.get_instructions(code)]
    new = code.co_varnames[:1] if code.co_name in ("__init__", "__post_init__") else ()
    for before, step in itertools.pairwise(steps):
        is_stored = step.opname == "STORE_ATTR" and before.argrepr.split(", ")[-1] not in new
        is_nonlocal = step.opname.endswith("E_DEREF") and step.argval in code.co_freevars
        # Python drops a tracer that raises, so the handlers of a `try` would run unchecked.
        has_try = before.opname == "PUSH_EXC_INFO" and step.opname != "WITH_EXCEPT_START"
        if is_stored or is_nonlocal or has_try:
            raise GiveUp
    words = {*code.co_names, *(step.opname for step in steps)}
    if words & _REFUSED or any(word.startswith("register_") for word in words):
        raise GiveUp
    is_in_place = any(step.opname == "BINARY_OP" and "=" in step.argrepr for step in steps)
    return is_in_place or bool(words & _CHANGING)


def _reached_through(value: object, names: set[str]) -> Iterator[object]:
    """The objects that code using `names` can reach from `value`.

    Raises `GiveUp` if `value` hides its state, as iterators, files, arrays and NumPy's RNGs do.
    """
    if isinstance(value, types.BuiltinFunctionType):
        if not _is_trusted(value.__module__) or value.__name__ in _REFUSED:
            raise GiveUp
        return
    if isinstance(value, types.ModuleType) and _is_trusted(value.__name__):
        return
    for cls in {*(value if isinstance(value, type) else type(value)).__mro__} - _PLAIN:
        if cls.__module__ == "builtins" or not _is_trusted(cls.__module__):
            is_in_c = types.WrapperDescriptorType in map(type, vars(cls).values())
            # As with an `except` block, these would run unchecked after the tracer has raised.
            has_cleanup = {"__exit__", "__del__"} & vars(cls).keys()
            if has_cleanup or (is_in_c and not issubclass(cls, BaseException)):
                raise GiveUp
            yield from map(vars(cls).get, names & vars(cls).keys())
    if isinstance(value, nn.Module):
        yield from nn.Module.children(value)
    if not isinstance(value, type):
        yield from held_by(value, names)


class _Reach:
    """The names in the code that has run so far, and the objects that they lead to."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.objects: dict[int, object] = {}
        self.has_container = self.changes_containers = False
        self.imports = _running_imports()

    def before_call(self, frame: FrameType, event: str, argument: object) -> None:
        try:
            if _is_checked(frame):
                self._add(frame)
        except GiveUp:
            if _running_imports() == self.imports:  # a module must not be left half imported
                raise

    def _add(self, frame: FrameType) -> None:
        names = frame.f_code.co_names
        self.changes_containers |= _changes_containers(frame.f_code)
        # A comprehension gets its iterator as the variable ".0".
        pending = [value for name, value in frame.f_locals.items() if name != ".0"]
        pending += map(frame.f_globals.get, names)
        if not self.names.issuperset(names):
            self.names.update(names)
            for old in self.objects.values():
                pending += _reached_through(old, self.names)
        while pending and len(self.objects) < _MOST_OBJECTS:
            value = pending.pop()
            if id(value) not in self.objects and (type(value) is not Tensor or vars(value)):
                self.objects[id(value)] = value
                is_container = hasattr(type(value), "__setitem__") or isinstance(value, _MUTABLE)
                self.has_container |= is_container and not isinstance(value, Tensor)
                pending += _reached_through(value, self.names)
        if pending or (self.has_container and self.changes_containers):
            raise GiveUp


def _running_imports() -> int:
    return sum(frame.f_code.co_name == "<module>" for frame, _ in traceback.walk_stack(None))


@contextlib.contextmanager
def refusing_side_effects() -> Iterator[None]:
    """Raises `GiveUp` in place of a call that may have a side effect."""
    with contextlib.ExitStack() as stack:
        stack.callback(gc.enable if gc.isenabled() else gc.disable)
        gc.disable()  # a collection would run finalizers, which swallow the tracer's `GiveUp`
        stack.callback(sys.settrace, sys.gettrace())
        sys.settrace(_Reach().before_call)
        yield
