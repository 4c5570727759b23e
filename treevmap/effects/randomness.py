"""Snapshots of random generators: the default ones, and any that the code is seen to use."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Generator, Tensor

from treevmap.compat.dispatch import FunctionMode, no_dispatch_modes, raw_access
from treevmap.core.errors import Problem


def default_generators() -> list[Generator]:
    found = [torch.default_generator]
    for backend in (torch.cuda, torch.xpu):
        if backend.is_initialized():
            found += backend.default_generators
    return found


def generator_in(args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Generator | None:
    found = (kwargs.get("generator") if kwargs else None) or (args[-1] if args else None)
    return found if type(found) is Generator else None


class RngSnapshot(FunctionMode):
    """The state of the generators at one moment.

    While it is entered as a mode, it also notes the user's own generators, before their first draw.
    """

    def __init__(self, prepare: Callable[[Generator], None] | None = None) -> None:
        super().__init__()
        self.prepare = prepare  # runs on each generator, before its state is noted
        self.states: dict[Generator, Tensor] = {}
        # The function may make a generator on every run, so only those used since are rewound.
        self.used: set[Generator] = set()
        self.defaults = default_generators()
        for generator in self.defaults:
            self.note(generator)

    def note(self, generator: Generator) -> None:
        self.used.add(generator)
        if generator not in self.states:
            if self.prepare is not None:
                self.prepare(generator)
            with raw_access():
                self.states[generator] = generator.get_state()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if (generator := generator_in(args, kwargs)) is not None:
            self.note(generator)
        return func(*args, **(kwargs or {}))

    def now(self) -> "RngSnapshot":
        """The present state of the same generators."""
        present = RngSnapshot()
        for generator in self.states:
            present.note(generator)
        return present

    def rewind(self) -> None:
        with raw_access():
            for generator in self.used:
                generator.set_state(self.states[generator])
        self.used = set(self.defaults)

    def moved(self) -> bool:
        with raw_access(), no_dispatch_modes():
            return any(not g.get_state().equal(self.states[g]) for g in self.used)

    def forbid_draws(self) -> None:
        """Enforce `randomness="error"` where torch cannot."""
        if self.moved():
            self.rewind()
            raise Problem(
                'the function draws random numbers, which randomness="error" forbids. Pass '
                'randomness="different" for a draw per example, or "same" for one shared draw.',
                RuntimeError,
            )
