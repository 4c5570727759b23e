"""The random streams of the running examples, which random ops use in place of torch's RNG."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from treevmap.compat.dispatch import no_dispatch_modes, no_transforms, raw_access
from treevmap.compat.operators import AT_RANDOM_OPS, Op, named_arguments, set_key_included
from treevmap.compat.tracing import is_compiler_tracing
from treevmap.compat.transforms import (
    all_rows,
    current_level,
    is_batched,
    is_wrapped,
    physical,
    running_maps,
    wrap_at,
)
from treevmap.core.errors import Problem
from treevmap.core.frame import (
    begin_frame,
    current_frame,
    frame_with,
    in_new_frame,
    refuse_recording,
)
from treevmap.core.installs import GENERATORS, STREAMS
from treevmap.core.level import level_numbered
from treevmap.seeds.samplers import sample
from treevmap.seeds.splitmix import GAMMA, TILE, mixed, stride_from, wrapped
from treevmap.watch.draws import is_in_state, state_of
from treevmap.watch.random_ops import observing_draws

# ---------------------------------------------------------------- bookmarks
# A stream's position, appended to a generator's state so that it survives a copy of that state.

_SIGNATURE = int.from_bytes(b"treevmap")  # the last word of a state that has a bookmark
_WORD = 8  # bytes


class Bookmark(NamedTuple):
    serial: int  # of the stream
    offset: int
    level: int
    is_implicit: bool
    sizes: dict[int, int]  # of each vmap level that has its own keys
    keys: Tensor  # unwrapped, with a dim for each level in `sizes`


def with_bookmark(state: Tensor, bookmark: Bookmark) -> Tensor:
    """Append `bookmark` to `state` as int64: the keys, the levels, their sizes, and 7 scalars."""
    serial, offset, level, is_implicit, sizes, keys = bookmark
    numbers = [*sizes, *sizes.values(), serial, offset, level, is_implicit, len(sizes), len(state)]
    with raw_access(), no_dispatch_modes():
        keys = torch.zeros_like(keys, device="cpu") if keys.is_meta else keys.cpu()
        words = torch.cat([keys.flatten(), torch.tensor([*numbers, _SIGNATURE], device="cpu")])
        return torch.cat([state, words.view(torch.uint8)])


def split_off_bookmark(state: object) -> tuple[object, Bookmark | None]:
    if not isinstance(state, Tensor):  # torch will refuse it
        return state, None
    with raw_access(), no_dispatch_modes():
        unwrapped = physical(state)
        if (unwrapped.dtype, unwrapped.dim(), unwrapped.is_cpu) != (torch.uint8, 1, True) or len(
            unwrapped
        ) < 8 * _WORD:
            return state, None
        *numbers, signature = _words(unwrapped[-7 * _WORD :]).tolist()
        if signature != _SIGNATURE:
            return state, None
        serial, offset, level, is_implicit, depth, length = numbers
        words = _words(unwrapped[length : -7 * _WORD])
        keys, levels, sizes = words.split([len(words) - 2 * depth, depth, depth])
        by_level = dict(zip(levels.tolist(), sizes.tolist(), strict=True))
        keys = keys.view(sizes.tolist())
        return unwrapped[:length], Bookmark(
            serial, offset, level, bool(is_implicit), by_level, keys
        )


def _words(part: Tensor) -> Tensor:
    return part.clone().view(torch.int64)  # the copy is aligned


# ---------------------------------------------------------------- stream

_serials = itertools.count()
_OF_OTHER_EXAMPLES = (
    "treevmap: the generator state was saved while other examples were running, as in a branch or "
    'an inner map, so their streams cannot go back to it. Restore it there, or use mode="loop".'
)


class Stream:
    """`key` is an int64 for each example. `offset` is the same for all, and moves with each draw.

    Auto mode and `compile=` also start implicit streams, without `seed=`. These have
    `torchs_state`, and leave the draws to torch if the function seeds torch or passes `generator=`.
    """

    def __init__(self, key: Tensor, offset: int = 0, torchs_state: Tensor | None = None) -> None:
        self.key, self.offset, self.torchs_state = key, offset, torchs_state
        self.level, self.serial = current_level() or 0, next(_serials)
        self.is_repeating = False  # whether it has gone back, to make draws again
        # What to do when torch's generator is given one of these states, by their hashes.
        self.on_state: dict[int, Callable[[], None]] = {}

    def has_stepped_aside(self) -> bool:
        state = self.torchs_state
        return state is not None and not is_in_state(torch.default_generator, state)

    def bookmark(self) -> Bookmark:
        with raw_access(), no_dispatch_modes():
            sizes, keys = all_rows(self.key) if is_batched(self.key) else ({}, physical(self.key))
        is_implicit = self.torchs_state is not None
        return Bookmark(self.serial, self.offset, self.level, is_implicit, sizes, keys)

    def go_to(self, bookmark: Bookmark) -> None:
        """Go to a bookmark. It may be another stream's, as when backward repeats a branch."""
        if bookmark.serial != self.serial:
            refuse_recording("it restores a generator's state across a branch or a step")
            running = {number: size for number, size, _ in running_maps()}
            if not bookmark.sizes.items() <= running.items():
                raise RuntimeError(_OF_OTHER_EXAMPLES)
            key = functools.reduce(
                lambda rows, level: wrap_at(rows, 0, level), bookmark.sizes, bookmark.keys
            )
            self.key, self.level, self.serial = key, bookmark.level, bookmark.serial
        self.offset, self.is_repeating = bookmark.offset, True

    def follow(self, state: bytes) -> bool:
        """React to torch's generator being set to `state`, as by a seed. True if it is a repeat.

        The first time, the stream just goes on. Each later time, it goes back to where it was then.
        """
        if (action := self.on_state.get(hash(state))) is not None:
            action()
        elif self.torchs_state is None:
            self.on_state[hash(state)] = functools.partial(self.go_to, self.bookmark())
        return action is not None

    def split(self) -> int:
        """The offset of a new stream, for code whose number of draws differs between examples."""
        self.offset = wrapped(self.offset + GAMMA)
        return mixed(self.offset)

    def stride(self) -> int:
        """What a loop adds to the key at each step."""
        return stride_from(self.split())

    def at(self, key: Tensor, offset: int) -> contextlib.AbstractContextManager[None]:
        return frame_with(stream=Stream(key, offset, self.torchs_state))

    def draw(self, op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of a random op, or NotImplemented to leave that to torch."""
        if is_compiler_tracing():  # the draw is traced now, and made when the compiled code runs
            return NotImplemented
        given, before = named_arguments(op, args, kwargs), self.offset
        if self.torchs_state is not None:
            if given.get("generator") or self.has_stepped_aside():
                return NotImplemented
        elif given.get("generator") is not None:
            text = "with seed=, every draw comes from the example's stream. Leave out generator=."
            raise Problem(text, RuntimeError)
        if any(kind == "error" for _, _, kind in self._foreign_maps()):
            return NotImplemented
        try:
            return sample(self, op, given)
        except BaseException:
            self.offset = before
            raise

    def _foreign_maps(self) -> list[tuple[int, int, str]]:
        """The levels that plain torch.vmap has opened within the function."""
        maps = running_maps() if (current_level() or 0) > self.level else []
        return [found for found in maps if found[0] > self.level and not level_numbered(found[0])]

    def keys(self) -> tuple[dict[int, int], Tensor]:
        """The sizes of the levels that batch the keys, and the unwrapped keys, a dim per level."""
        sizes, keys = all_rows(self.key) if is_wrapped(self.key) else ({}, self.key)
        for dim, number in reversed([*enumerate(sizes)]):
            if getattr(level_numbered(number), "is_first_only", False):
                keys = keys.select(dim, 0)
                del sizes[number]
        if max(sizes, default=0) > (current_level() or 0):
            raise Problem(
                "with seed=, code that runs for each example in turn, as a kernel does, cannot "
                'draw. Draw before it, or use mode="loop".',
                RuntimeError,
            )
        for number, size, kind in self._foreign_maps():
            if kind == "different":
                rows = torch.arange(1, size + 1, device=keys.device) * GAMMA
                sizes[number], keys = size, mixed(mixed(keys + self.offset)[..., None] + rows)
        return sizes, keys

    def values(
        self,
        shape: Sequence[int],
        device: torch.device,
        convert: Callable[[Tensor], Tensor],
        per_word: int = 1,
    ) -> Tensor:
        """The next numbers. `convert` turns each word into `per_word` of them, side by side."""
        count = -(-(size := math.prod(shape)) // per_word)
        with no_transforms():
            sizes, keys = self.keys()
            keys = keys.to(device).reshape(-1, 1)
            rows = _numbers(keys, self.offset, count, convert, per_word)
            rows = rows.view(len(keys), count * per_word)
            rows = rows if rows.shape[1] == size else rows[:, :size].contiguous()
            rows = rows.view((*sizes.values(), *shape))
        self.offset = wrapped(self.offset + count * GAMMA)
        for level in sizes:
            rows = wrap_at(rows, 0, level)
        return rows

    def word(self) -> Tensor:
        return self.values((), self.key.device, lambda words: words)


def _numbers(
    keys: Tensor, offset: int, count: int, convert: Callable[[Tensor], Tensor], per_word: int
) -> Tensor:
    """Apply `convert` to the `count` words that follow `offset` in each key's stream."""
    if len(keys) * count <= TILE or not keys.is_cpu or current_frame().recorder is not None:
        return convert(
            mixed(keys + (torch.arange(1, count + 1, device=keys.device) * GAMMA + offset))
        )
    steps = torch.arange(1, min(count, TILE) + 1, device=keys.device) * GAMMA
    tiles = (
        convert(mixed(part + (steps[: count - start] + wrapped(start * GAMMA + offset)))).flatten()
        for part in keys.split(TILE // len(steps))
        for start in range(0, count, TILE)
    )
    first, done = next(tiles), 0
    numbers = first.new_empty(len(keys) * count * per_word)
    for tile in itertools.chain([first], tiles):
        numbers[done : (done := done + len(tile))] = tile
    return numbers


@contextlib.contextmanager
def drawing_from(
    key: Tensor, torchs_state: Tensor | None = None, offset: int = 0
) -> Iterator[Stream]:
    STREAMS.install()
    GENERATORS.install()
    stream = Stream(key, offset, torchs_state)
    with frame_with(stream=stream), observing_draws(_ignore):
        yield stream


def draw_in_backward_from(bookmark: Bookmark, until: bytes) -> None:
    """Draw from `bookmark` in a backward pass outside the map, until torch's RNG is set to `until`.

    If that never happens, autograd resets the thread's state when the running node returns.
    """
    state = state_of(torch.default_generator) if bookmark.is_implicit else None
    stream = Stream(bookmark.keys, torchs_state=state)
    stream.go_to(bookmark)
    observers = current_frame().draw_observers
    end_frame = begin_frame(is_call=True, stream=stream, draw_observers=(*observers, _ignore))
    set_key_included(AT_RANDOM_OPS, True)

    def end() -> None:
        set_key_included(AT_RANDOM_OPS, bool(observers))
        end_frame()

    stream.on_state[hash(until)] = end


def _ignore(source: object) -> None:
    """An observer of draws. Random ops reach a stream only while they are observed."""


def with_the_same_draws(function: Callable[..., Any], skips: int = 0) -> Callable[..., Any]:
    """Wrap `function`, so that each call after the first `skips` draws from the present offset."""
    if (stream := current_stream()) is None:
        return function
    offset, calls = stream.offset, itertools.count()

    def again(args: Any, kwargs: Any) -> Any:
        with drawing_from(stream.key, stream.torchs_state, offset) as repeated:
            repeated.is_repeating = True
            return function(*args, **kwargs)

    return lambda *args, **kwargs: (
        function(*args, **kwargs)
        if next(calls) < skips
        else in_new_frame(True, again, args, kwargs)
    )


def no_draws_if(randomness: str) -> contextlib.AbstractContextManager[None]:
    """Hide the stream if `randomness` is "error", so that a draw raises.

    An inner map may usually draw from it, unless its rows are not examples, as in a Jacobian.
    """
    is_needed = randomness == "error" and not is_compiling() and current_stream() is not None
    return frame_with(stream=None) if is_needed else contextlib.nullcontext()


def implicit_keys(count: int) -> tuple[Tensor, Tensor]:
    """Draw `count` keys from torch's generator, and return them with its state afterwards."""
    keys = torch.empty(count, dtype=torch.int64, device="cpu").random_()
    return keys, state_of(torch.default_generator)


def current_stream() -> Stream | None:
    return current_frame().stream
