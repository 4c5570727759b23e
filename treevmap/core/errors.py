"""Exceptions, warnings, and the names that their messages use, which are found only on failure."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from treevmap.compat.wording import forbids_draws, is_out_of_memory
from treevmap.core.frame import interrupt_behind

FILLS_SHARED = (
    "vmap: a draw differs between examples, so it cannot fill a tensor that they share. "
    'Draw a new tensor, as torch.randn does, or use mode="auto".'
)
_RAISED_FOR = "treevmap: raised for example"
_INNER_MAP = "treevmap: an inner map raised for its example"


class OutputMismatchError(RuntimeError, ValueError):
    """Outputs differ between examples or chunks in a way that cannot be stacked."""


class PerExampleValueError(RuntimeError):
    """Vectorized code used a value that differs between examples and is not a stackable tensor."""


class LoopFallbackWarning(UserWarning):
    """`mode="auto"` could not vectorize the function, or `compile=` could not compile it."""


class LoopDifferenceWarning(UserWarning):
    """The call ran, but something in it may differ from what a loop would give."""


class MemoryBudgetWarning(UserWarning):
    """One example alone needs more memory than `chunk_size` allows."""


class Refused(RuntimeError):
    """Something that no mode can map, so that falling back to a loop would only hide it."""


class OrderMatters(Exception):
    """Examples were to run out of order, but cannot, as they change state that they share."""


class Problem(Exception):
    """An error at a place in a tree. As it propagates, each container adds its key to `path`."""

    def __init__(self, text: str, kind: type[Exception] = ValueError, path: str = "") -> None:
        self.text = text
        self.kind = kind
        self.path = path

    def inside(self, accessor: str) -> "Problem":
        self.path = accessor + self.path
        return self

    def __str__(self) -> str:
        return f"{shorten(self.path)} {self.text}" if self.path else self.text

    def public(self, title: str) -> Exception:
        error = self.kind(f"{title}: {self}")
        for note in getattr(self, "__notes__", ()):
            error.add_note(note)
        return error


class WriteToAlias(Problem):
    """A write to a copy of an input cannot be copied back, so none of the chunk's copies were."""


def mismatch(first: str, other: str, path: str = "") -> Problem:
    return Problem(
        f"differs between examples: {shorten(first)} for one, {shorten(other)} for another. "
        "Every example must return the same structure, with tensors of one shape and dtype. "
        "Return whatever varies as a tensor, padded if need be.",
        OutputMismatchError,
        path,
    )


def shorten(text: str, limit: int = 160) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 4 :]}"


def listing(items: list[str], limit: int = 12) -> str:
    rest = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + rest


def name_examples(error: BaseException, numbers: Sequence[int], remedy: str = "") -> None:
    """Add a note on which examples were running. An earlier one is reworded as an inner map's."""
    notes = getattr(error, "__notes__", [])
    notes[:] = [note.replace(_RAISED_FOR, _INNER_MAP) for note in notes]
    if len(numbers) == 1:
        error.add_note(f"{_RAISED_FOR} {numbers[0]}.")
    elif numbers:
        error.add_note(f"{_RAISED_FOR}s {span_of(numbers)}. {remedy}".rstrip())


def span_of(numbers: Sequence[int]) -> str:
    if len(numbers) > 1 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"{numbers[0]} to {numbers[-1]}"
    return listing([*map(str, numbers)], 6)


def notes_on_examples(error: BaseException) -> list[str]:
    notes = getattr(error, "__notes__", ())
    return [note for note in notes if note.startswith((_RAISED_FOR, _INNER_MAP))]


def forget_examples(error: BaseException) -> None:
    """Remove the note of `name_examples`, for a map whose rows are not the user's examples."""
    notes = getattr(error, "__notes__", [])
    notes[:] = [note for note in notes if not note.startswith(_RAISED_FOR)]


def names_examples(error: BaseException) -> bool:
    return any(note.startswith(_RAISED_FOR) for note in getattr(error, "__notes__", ()))


def first_sentence(error: BaseException) -> str:
    text = " ".join(str(error).split()).split(". ")[0]
    return f"{type(error).__name__}: {text.rstrip('.')}"


def is_final(error: BaseException) -> bool:
    """Whether `error` must propagate, since a fallback such as a loop would only hide it."""
    is_refusal = forbids_draws(error) or isinstance(error, Refused)
    return is_refusal or is_out_of_memory(error) or interrupt_behind(error) is not None


# ---------------------------------------------------------------- names
# What errors call a function and its arguments.


def name_of(func: Callable[..., Any]) -> str:
    while isinstance(func, functools.partial):
        func = func.func
    return getattr(func, "__name__", type(func).__name__)


def title_of(func: Callable[..., Any], wrapper: str = "vmap") -> str:
    return f"{wrapper}({name_of(func)})"


def parameters_of(func: Callable[..., Any]) -> list[inspect.Parameter] | None:
    """The parameters of `func`, or None if it has no signature to read."""
    try:
        target = func.forward if isinstance(func, torch.nn.Module) else func
        return list(inspect.signature(target).parameters.values())
    except (TypeError, ValueError):
        return None


def argument_name(func: Callable[..., Any], key: int | str) -> str:
    if isinstance(key, str):
        return key
    for position, parameter in enumerate(parameters_of(func) or ()):
        if parameter.kind is parameter.VAR_POSITIONAL:
            return f"{parameter.name}[{key - position}]"
        if position == key:
            return parameter.name
    return f"args[{key}]"
