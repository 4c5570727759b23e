"""Gives each branch and loop step its own random stream, split off the example's stream.

The draws after a branch or a loop then do not depend on how much was drawn inside it.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from treevmap.seeds.stream import Stream

Function = Callable[..., Any]


def _in_stream(stream: Stream, key: Tensor, offset: int, function: Function, *args: Any) -> Any:
    with stream.at(key + 0, offset):  # in a branch, `+ 0` narrows the key to the branch's rows
        return function(*args)


def branches(stream: Stream, *functions: Function) -> list[Function]:
    def wrapped(function: Function) -> Function:
        return lambda *operands: _in_stream(stream, stream.key, offset, function, *operands)

    offset = stream.split()
    return [*map(wrapped, functions)]


def while_functions(stream: Stream, cond_fn: Function, body_fn: Function) -> list[Function]:
    """Wrap a `while_loop`'s two functions, so that the carry also holds a random key."""
    of_cond, of_body, stride = stream.split(), stream.split(), stream.stride()
    return [
        lambda pair: _in_stream(stream, pair[1], of_cond, cond_fn, pair[0]),
        lambda pair: (_in_stream(stream, pair[1], of_body, body_fn, pair[0]), pair[1] + stride),
    ]


def scan_step(stream: Stream, step: Function) -> Function:
    """Wrap a `scan`'s step, so that the carry also holds a random key."""
    offset, stride = stream.split(), stream.stride()

    def with_key(pair: Any, x: Any) -> Any:
        carry, y = _in_stream(stream, pair[1], offset, step, pair[0], x)
        return (carry, pair[1] + stride), y

    return with_key
