"""Snapshots of this thread's random generators, and `randomness` across several runs."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Self, TypeVar

import torch
from torch import Generator, Tensor

from treevmap.compat.devices import accelerator_generators, default_generator, identity_of
from treevmap.compat.dispatch import no_dispatch_modes, raw_access
from treevmap.core.errors import Problem
from treevmap.core.frame import current_frame, frame_with
from treevmap.watch.random_ops import observing_draws

T = TypeVar("T")


def state_of(generator: Generator) -> Tensor:
    with raw_access(), no_dispatch_modes():
        return generator.get_state()


def is_in_state(generator: Generator, state: Tensor) -> bool:
    with raw_access(), no_dispatch_modes():
        return generator.get_state().equal(state)


def bytes_of(state: Tensor) -> bytes:
    with raw_access():
        return ctypes.string_at(state.data_ptr(), state.nbytes)


def is_unused(generator: Generator) -> bool:
    """Whether nothing was drawn from it since it was seeded."""
    with raw_access():
        seeded = Generator(generator.device).manual_seed(generator.initial_seed())
    return is_in_state(generator, state_of(seeded))


class RngSnapshot:
    """While entered, saves the state of each generator before this thread first draws from it.

    Draws of other threads go unseen, so code that draws nothing never has a generator rewound. A
    custom kernel's draws go unseen too. To cover them, `must_repeat` saves the accelerator's
    generators on entry, so those are rewound no matter who draws from them.
    """

    def __init__(
        self, prepare: Callable[[Generator], None] | None = None, must_repeat: bool = True
    ) -> None:
        self.always = accelerator_generators if must_repeat else list
        self.prepare = prepare  # runs on each generator, before its state is noted
        self.states: dict[int, tuple[Generator, Tensor]] = {}
        # Only generators used since the last rewind are rewound, as each run may make a new one.
        self.used: set[int] = set()
        self.entered: list[observing_draws] = []

    def __enter__(self) -> Self:
        for generator in self.always():
            self.note(generator)
        self.entered.append(observing_draws(self.before_draw))
        self.entered[-1].__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self.entered.pop().__exit__(*exception)

    def before_draw(self, source: Generator | torch.device) -> None:
        generator = source if isinstance(source, Generator) else default_generator(source)
        if generator is not None:
            self.note(generator)

    def note(self, generator: Generator) -> None:
        if (key := identity_of(generator)) not in self.states:
            if self.prepare is not None:
                with raw_access():  # so that it is not taken for the function's own seeding
                    self.prepare(generator)
            self.states[key] = generator, state_of(generator)
        self.used.add(key)

    def now(self) -> "RngSnapshot":
        """The present state of the same generators."""
        present = RngSnapshot()
        for generator, _ in self.states.values():
            present.note(generator)
        return present

    def moved(self) -> list[tuple[Generator, Tensor]]:
        """The generators that were drawn from, with their earlier states."""
        return [self.states[key] for key in self.used if not is_in_state(*self.states[key])]

    def rewind(self, everything: bool = False) -> None:
        self.used = set(self.states) if everything else self.used
        for generator, state in self.moved():
            with raw_access():
                generator.set_state(state)
        self.used = {*map(identity_of, self.always())} & self.used

    def fork(self) -> "RngSnapshot":
        """Rewind the generators, and return a snapshot of their state before the rewind."""
        reached = self.now()
        self.rewind()
        return reached

    def has_rejoined(self, reached: "RngSnapshot") -> bool:
        """Whether the generators are again in the state `reached`, which `fork` returned."""
        return all(is_in_state(*pair) for pair in (self.states | reached.states).values())


class DrawPolicy(RngSnapshot):
    """Makes runs that follow one another obey `randomness`, as the examples of one run do.

    Each `with` block is a run. Within one, `start_run` begins another.
    """

    def __init__(self, randomness: str, must_repeat: bool = False) -> None:
        super().__init__(must_repeat=must_repeat or randomness == "same")
        self.randomness = randomness

    def start_run(self) -> None:
        if self.randomness == "same":
            self.rewind()

    def __enter__(self) -> Self:
        self.start_run()
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        if exception[0] is None and self.randomness == "error" and self.moved():
            self.rewind()
            raise Problem(
                'the function draws random numbers, which randomness="error" forbids. Pass '
                'randomness="different" for a draw per example, or "same" for one shared draw.',
                RuntimeError,
            )

    def call(self, run: Callable[..., T], *args: object) -> T:
        with self:
            return run(*args)

    def call_between_reads(self, run: Callable[..., object], *args: object) -> None:
        """Run some examples of a stream, without rewinding the draws made in reading the stream."""
        if self.randomness != "same":
            run(*args)
            return
        of_reader = self.now()
        self.rewind(everything=True)
        self.call(run, *args)
        of_reader.rewind(everything=True)


def forbid_later_draws(draws: RngSnapshot) -> None:
    """Make later draws an error: after drawing different amounts, examples cannot share a draw."""
    if (snapshots := current_frame().uneven_draws) is not None:
        snapshots.append(draws.now())


@contextlib.contextmanager
def one_stream_of_draws() -> Iterator[None]:
    """Surrounds a run with `randomness="same"`, and enforces `forbid_later_draws`."""
    with frame_with(uneven_draws=[]):
        yield
        refuse_uneven_draws()


def refuse_uneven_draws() -> None:
    """Raise for draws after `forbid_later_draws`. Call it before a rewind, which hides them."""
    if any(snapshot.moved() for snapshot in current_frame().uneven_draws or ()):
        raise Problem(
            'with randomness="same", it draws after a cond or while_loop in which examples drew '
            'different amounts. Draw before that, or use randomness="different" or mode="auto".',
            RuntimeError,
        )
