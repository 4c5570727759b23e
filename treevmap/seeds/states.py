"""Sees the function save, restore or seed a generator, by replacing the methods of `Generator`.

All of torch's ways to do that end in those methods: `fork_rng`, checkpoints, `torch.manual_seed`.
The running stream follows changes to the default generators. Unless `seed=` is given, changes are
also reported to `watch.reseeding`.
"""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from torch import Generator, Tensor

from treevmap.compat.devices import is_default
from treevmap.compat.dispatch import is_in_backward, is_raw_access
from treevmap.compat.replaceable import GENERATOR_METHODS
from treevmap.compat.tracing import is_compiler_tracing, never_compiled
from treevmap.core.frame import current_frame, refuse_recording
from treevmap.core.installs import GENERATORS
from treevmap.seeds.stream import (
    Stream,
    current_stream,
    draw_in_backward_from,
    split_off_bookmark,
    with_bookmark,
)
from treevmap.watch.draws import bytes_of, state_of
from treevmap.watch.interception import tell_of_seed
from treevmap.watch.reseeding import Reseeding, reseedings

Method = Callable[..., Any]

_RESTORED_OUTSIDE = (
    "treevmap: this generator state was saved in a map whose examples have streams of their own, "
    "as with seed=. It can be restored within that map or in its backward pass. Elsewhere, save "
    "the state before the map."
)
_SEEDED_AGAIN = (
    "treevmap: backward sets a seed to repeat draws that came from an example's stream, and under "
    "seed= that cannot tell which draws are meant. Use torch.get_rng_state and "
    'torch.set_rng_state in its place, or randomness="different" with mode="loop".'
)
# Recent seeds that the function gave torch under `seed=`, where they have no effect on the draws.
_ignored_seeds: deque[int] = deque(maxlen=4096)


def _is_ours() -> bool:
    """Whether treevmap or a compiler, and not the function, is handling the state."""
    return is_raw_access() or is_compiler_tracing()


def _is_seeded(stream: Stream | None) -> bool:
    return stream is not None and stream.torchs_state is None


def _reseedings() -> list[Reseeding]:
    frame = current_frame()
    return [] if frame.level is None or _is_seeded(frame.stream) else reseedings()


def _get_state(original: Method, generator: Generator) -> Tensor:
    state: Tensor = original(generator)
    if not current_frame().is_call or _is_ours():
        return state
    for reseeding in _reseedings():
        reseeding.note_saving(generator)
    stream = current_stream()
    if stream is None or not is_default(generator) or stream.has_stepped_aside():
        return state
    return with_bookmark(state, stream.bookmark())


def _set_state(original: Method, generator: Generator, *args: Any) -> Any:
    state, bookmark = split_off_bookmark(args[0]) if len(args) == 1 else (None, None)
    if bookmark is None:
        return _set(original, generator, *args)
    if _is_ours() or not is_default(generator):
        return _set(original, generator, state)
    stream, before = current_stream(), bytes_of(state_of(generator))
    if stream is None and not is_in_backward():
        raise RuntimeError(_RESTORED_OUTSIDE)
    result = _observed(original, generator, (state,), is_seed=False)
    if stream is None:
        draw_in_backward_from(bookmark, until=before)
    else:
        stream.go_to(bookmark)
    return result


def _observed(original: Method, generator: Generator, args: Sequence[Any], is_seed: bool) -> Any:
    """Call `original`, and tell the running levels which state it has set."""
    followers = _reseedings()
    for reseeding in followers:
        reseeding.look_at(generator)
    result = original(generator, *args)
    seed = generator.initial_seed() if is_seed else None
    are_alike = [reseeding.note_setting(generator, seed) for reseeding in followers]
    if any(are_alike):
        tell_of_seed(generator)
    return result


def _set(original: Method, generator: Generator, *args: Any, is_seed: bool = False) -> Any:
    """Call `original`, which gives `generator` a state that has no bookmark."""
    if not (current_frame().is_call or _ignored_seeds) or _is_ours():
        return original(generator, *args)
    result = _observed(original, generator, args, is_seed)
    refuse_recording("it sets a seed" if is_seed else "it restores a generator's state")
    if is_default(generator):
        stream = current_stream()
        is_repeat = stream is not None and stream.follow(bytes_of(state_of(generator)))
        if is_seed and not is_repeat:
            _check_seed(generator.initial_seed(), stream)
    return result


def _check_seed(seed: int, stream: Stream | None) -> None:
    """Track the seeds that `seed=` ignores, and raise if a backward pass sets one of them again.

    That is allowed if the stream has already gone back to repeat its draws.
    """
    is_known = seed in _ignored_seeds
    if is_in_backward():
        if is_known and (stream is None or not stream.is_repeating):
            raise RuntimeError(_SEEDED_AGAIN)
    elif _is_seeded(stream) and not is_known:
        _ignored_seeds.append(seed)
    elif is_known and not _is_seeded(stream):  # from now on, this seed refers to torch's own draws
        _ignored_seeds.remove(seed)


def _seed(original: Method, generator: Generator) -> int:
    """`Generator.seed` picks a random seed, so note that each example would get its own."""
    followers = [] if _is_ours() else _reseedings()
    for reseeding in followers:
        reseeding.look_at(generator)
    seed: int = original(generator)
    for reseeding in followers:
        reseeding.random_seeds.add(seed)
        reseeding.note_setting(generator, seed)
    return seed


def _clone_state(original: Method, generator: Generator) -> Generator:
    """A clone counts as a new generator that is given a saved state."""
    clone: Generator = original(generator)
    _set(lambda _: None, clone)
    return clone


def _around(handler: Method, original: Method) -> Method:
    @functools.wraps(original)
    @never_compiled
    def method(*args: Any) -> Any:
        return handler(original, *args)

    return method


@GENERATORS.part
def _replace_methods() -> None:
    handlers: dict[str, Method] = {
        "get_state": _get_state,
        "set_state": _set_state,
        "manual_seed": functools.partial(_set, is_seed=True),
        "seed": _seed,
        "clone_state": _clone_state,
        "__setstate__": _set,
    }
    for name, handler in handlers.items():
        GENERATORS.replace((GENERATOR_METHODS, name), functools.partial(_around, handler))
