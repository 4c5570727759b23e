"""Notices where a strict run may differ from a loop: it catches an error, or reads the graph."""

import sys
import traceback
from collections.abc import Callable
from functools import partial
from types import CodeType, FrameType, TracebackType
from typing import Any, NamedTuple, Self

from torch import Tensor

from treevmap.compat.tensors import requires_grad_here
from treevmap.compat.tracing import never_compiled
from treevmap.compat.transforms import innermost_vmap, is_batched, is_batchedtensor
from treevmap.compat.wording import is_about_tensors, is_refusal_of_vmap, may_depend_on_values
from treevmap.core.errors import Problem, first_sentence
from treevmap.core.frame import current_frame, frame_with
from treevmap.core.installs import GRAPH_ATTRIBUTES
from treevmap.core.lines import is_framework_file, is_library_file, is_user_file, is_user_raise
from treevmap.watch.traits import GRAPH_NAMES, Trait, Traits, traits_in, traits_near

TraceFunction = Callable[[FrameType, str, Any], Any]
_IMPORTER = "<frozen importlib._bootstrap>"


class Difference(NamedTuple):
    """Why a run may have taken another path than the loop."""

    place: str
    reason: str
    depends_on_values: bool = False


class Tracer:
    """Watches one run with `sys.settrace`, which slows Python code down.

    To limit that cost, it traces a function's first run, to learn its `Traits`, and later runs only
    if the function can catch an error. A debugger or a coverage tool keeps getting its events.
    """

    def __init__(self, traits: Traits) -> None:
        self.traits = traits
        self.differences: list[Difference] = []
        # Hold the bound method, or Python would free the trace function when it replaces itself.
        self.on_call = self._on_call
        self.promotions, self.is_importing = 0, False
        self.catching: dict[int, bool] = {}  # by the id of a code object: whether it may catch
        self.seen: list[CodeType] = []  # keeps those ids from being reused

    def __enter__(self) -> Self:
        self.outer: Any = sys.gettrace()
        self.in_frame = frame_with(tracers=(*current_frame().tracers, self))
        self.in_frame.__enter__()
        self._learn(self.traits.found)
        if not self.traits.is_complete or Trait.CATCHES in self.traits.found:
            sys.settrace(self.on_call)
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        self.stop()
        GRAPH_ATTRIBUTES.release(id(self))
        self.in_frame.__exit__()
        if kind is None:
            self.traits.complete(self.promotions)

    def stop(self) -> None:
        if sys.gettrace() is self.on_call:  # else a debugger has taken over
            sys.settrace(self.outer)

    def _learn(self, found: Trait) -> None:
        self.traits.found |= found
        if Trait.READS_GRAPH in found:
            GRAPH_ATTRIBUTES.hold(id(self), current_frame())

    @never_compiled
    def _on_call(self, frame: FrameType, event: str, value: Any) -> Any:
        others = None
        if self.outer is not None:
            others = self.outer(frame, event, value)
            sys.settrace(self.on_call)  # coverage.py's tracer reinstalls itself when called
        if self.is_importing:
            return others
        if (code := frame.f_code).co_filename == _IMPORTER:
            # torch imports much on first use. That code tells nothing about the function.
            self.is_importing = True
            return partial(self._on_import_event, others)
        if (catches := self.catching.get(id(code))) is None:
            catches = self.catching[id(code)] = self._first_sight(frame)
        if not catches:
            return others
        if code.co_name == "__exit__" and (error := sys.exception()) is not None:
            self._note(frame.f_back or frame, error, error.__traceback__)
        frame.f_trace_lines = others is not None
        return partial(self._on_event, others)

    @never_compiled
    def _on_import_event(
        self, others: TraceFunction | None, frame: FrameType, event: str, value: Any
    ) -> Any:
        self.is_importing = event != "return"
        return partial(self._on_import_event, others and others(frame, event, value))

    def _first_sight(self, frame: FrameType) -> bool:
        self.seen.append(code := frame.f_code)
        found = traits_in(code, code.co_filename)
        if is_framework_file(code.co_filename):
            self._learn(found)
        else:
            is_method = code.co_argcount and "." in code.co_qualname.rpartition("<locals>.")[2]
            owner = frame.f_locals.get(code.co_varnames[0]) if is_method else None
            self._learn(traits_near(code, frame.f_globals, type(owner)))
        return Trait.CATCHES in found

    @never_compiled
    def _on_event(
        self, others: TraceFunction | None, frame: FrameType, event: str, value: Any
    ) -> Any:
        if event == "exception":
            self._note(frame, value[1], value[2])
        return partial(self._on_event, others and others(frame, event, value))

    def _note(self, frame: FrameType, error: BaseException, path: TracebackType | None) -> None:
        """Note `error` in a frame that can catch it. If the run returns, the error was caught."""
        while not _is_from_torch(error, path):
            context = error.__context__  # the function may have translated torch's error
            if context is None or context is current_frame().handled:
                return
            error, path = context, context.__traceback__
        is_refusal = is_refusal_of_vmap(error)
        # Ignore a library that catches vmap's refusal: it has its own way to the same result.
        if not (is_refusal and is_library_file(frame.f_code.co_filename)):
            reason = f"catches an error ({first_sentence(error)})"
            is_of_values = not is_refusal and may_depend_on_values(error)
            self.differences.append(Difference(_place_of(frame), reason, is_of_values))


def _is_from_torch(error: BaseException, path: TracebackType | None) -> bool:
    if path is None or is_user_raise(path):
        return False
    *_, (last, _) = traceback.walk_tb(path)
    if isinstance(error, (IndexError, ValueError, TypeError, AssertionError)):
        return is_about_tensors(error) or not is_user_file(last.f_code.co_filename)
    return isinstance(error, (RuntimeError, Problem))


def _place_of(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


class _GraphAttribute:
    """Replaces a tensor attribute such as `grad_fn`, to notice or correct what user code reads.

    vmap's wrapper never has a graph, even if the tensor that it wraps has one.
    """

    def __init__(self, original: Any) -> None:
        self.original = original

    def __set__(self, tensor: Tensor, value: object) -> None:
        self.original.__set__(tensor, value)

    @never_compiled
    def __get__(self, tensor: Tensor | None, cls: type | None = None) -> Any:
        if tensor is None:  # function modes tell attributes apart by torch's own descriptors
            return self.original
        value, caller = self.original.__get__(tensor), sys._getframe(1)
        name = self.original.__name__
        if name == "register_hook":  # the hook would get the sum of all examples' gradients
            differs = not (is_batched(tensor) or tensor.is_leaf) and innermost_vmap() is not None
        else:
            differs = is_batchedtensor(tensor)
        if not differs or is_framework_file(caller.f_code.co_filename):
            return value
        frame = current_frame()
        if not frame.tracers or frame.auto_runs or not requires_grad_here(tensor):
            return value
        if name == "requires_grad":
            return True
        frame.tracers[-1].differences.append(Difference(_place_of(caller), f"uses {name}"))
        return value


@GRAPH_ATTRIBUTES.part
def _replace_attributes() -> None:
    for name in GRAPH_NAMES:
        GRAPH_ATTRIBUTES.replace((Tensor, name), _GraphAttribute)
