"""Runs an empty batch on a made-up example, as many torch kernels fail or give a wrong shape."""

import contextlib
import functools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from treevmap.compat.devices import started_accelerator
from treevmap.compat.dispatch import DispatchMode, no_function_modes, raw_access
from treevmap.compat.graph import nodes_behind
from treevmap.compat.transforms import layers
from treevmap.core.errors import Problem
from treevmap.core.frame import frame_with
from treevmap.core.output import ChunkOutput
from treevmap.core.program import Chunk, Executor, Program
from treevmap.core.rows import Rows
from treevmap.pipeline.execute.loop import loop
from treevmap.pipeline.execute.vectorized import vectorized
from treevmap.watch.interception import Caller
from treevmap.watch.journal import undone
from treevmap.watch.storages import tensors_among

_CHECKS_INDICES = ("::index", "gather", "scatter", "embedding", "nll_loss", "::take", "::put")
_CHECKS_FLOATS = ("multinomial", "binary_cross_entropy")


def _fractions(position: int, shape: torch.Size) -> Tensor:
    """Values that suit a logarithm or a probability, and that are seldom degenerate."""
    # Not from a generator of torch, as the map around this one may forbid draws.
    noise = bytearray(random.Random(position).randbytes(4 * math.prod(shape) + 4))
    return torch.frombuffer(noise, dtype=torch.int32)[1:].view(shape) / 2**33 + 0.5


def _identities(position: int, shape: torch.Size) -> Tensor:
    is_square = len(shape) > 1 and shape[-1] == shape[-2]
    return torch.eye(shape[-1], device="cpu") if is_square else torch.ones((), device="cpu")


def _shares(position: int, shape: torch.Size) -> Tensor:
    return torch.tensor(1 / max(1, shape[-1] if shape else 1), device="cpu")


# The made-up examples to try, in order. Each is (what fills floats, the value of integers).
_FILLS = ((_fractions, 0), (_identities, 1), (_identities, 0), (_shares, 0))


def on_no_rows(mode: str) -> Executor:
    return functools.partial(_run, vectorized if mode == "strict" else loop)


def _run(on_one_row: Executor, program: Program, chunk: Chunk) -> ChunkOutput:
    """Run a made-up example to learn the output's structure, and return that with no rows."""
    failures = []
    for floats, integers in _FILLS:
        pairs = enumerate(zip(chunk.tensors, program.dims, strict=True))
        example = [
            _made_up(t, dim, functools.partial(floats, i), integers) for i, (t, dim) in pairs
        ]
        try:
            with undone(), frame_with(is_made_up=True), _checked(), _Earlier() as earlier:
                output = on_one_row(program, Chunk(Rows(0, 1), example))
        except Exception as error:
            failures.append(error)
            continue
        # Force the gradients to zero: the derivative at a made-up point times zero could be NaN.
        tensors = [layer for leaf in output.leaves for t in leaf.tensors() for layer in layers(t)]
        for node in nodes_behind(tensors, ends=earlier.nodes):
            if not hasattr(node, "variable"):  # a leaf's node serves other graphs too, so no hook
                node.register_hook(_zero_gradients)
        return _emptied(output, chunk.rows)
    with contextlib.suppress(RuntimeError, IndexError, ValueError), undone():
        return vectorized(program, chunk)
    failures[0].add_note("treevmap: the batch is empty, so this ran on a made-up example.")
    raise failures[0]


class _Earlier(Caller):
    """Collects in `nodes` the `grad_fn`s of tensors from before the run, where its graph ends."""

    def __init__(self) -> None:
        super().__init__()
        self.nodes: set[object] = set()
        self.seen = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._note(tensors_among((*args, *(kwargs or {}).values())), self.nodes)
        result = func(*args, **kwargs or {})
        self._note(tensors_among([result]), set())
        return result

    def _note(self, tensors: list[Tensor], nodes: set[object]) -> None:
        with no_function_modes():
            for layer in [layer for t in tensors for layer in layers(t) if layer not in self.seen]:
                self.seen[layer] = True
                nodes.add(layer.grad_fn)


class _TriedOnHost(DispatchMode):
    """Tries ops on the CPU first, where a bad made-up index raises. On a GPU it would be fatal."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.name()
        reads_floats = any(word in name for word in _CHECKS_FLOATS)

        def on_host(value: Any) -> Any:
            if isinstance(value, (list, tuple)):
                return [*map(on_host, value)]
            if not isinstance(value, Tensor):
                return None if isinstance(value, torch.Generator) else value
            if value.is_floating_point() and not reads_floats:  # no need to copy a large table
                return torch.empty(value.shape, dtype=value.dtype, device="cpu")
            return value.to("cpu", copy=True)

        is_far = any(t.device.type not in ("cpu", "meta") for t in tensors_among(args))
        if is_far and (reads_floats or any(word in name for word in _CHECKS_INDICES)):
            with contextlib.suppress(NotImplementedError), torch.random.fork_rng([]):
                op(*on_host(args), **{key: on_host(value) for key, value in kwargs.items()})
        return op(*args, **kwargs)


def _checked() -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if started_accelerator() is None else _TriedOnHost()  # type: ignore[no-untyped-call]


def _zero_gradients(gradients: Sequence[Tensor | None], _: object) -> tuple[Tensor | None, ...]:
    return tuple(None if grad is None else torch.zeros_like(grad) for grad in gradients)


def _emptied(output: ChunkOutput, rows: Rows) -> ChunkOutput:
    leaves = []
    for index, leaf in enumerate(output.leaves):
        try:
            leaves.append(leaf.emptied())
        except Problem as problem:
            raise problem.inside(output.spec.path_of(index, "output")) from None
    return ChunkOutput(rows, output.spec, leaves)


def _made_up(
    empty: Tensor, dim: int, floats: Callable[[torch.Size], Tensor], integers: int
) -> Tensor:
    shape = torch.Size(size for index, size in enumerate(empty.shape) if index != dim)
    with raw_access():
        is_inexact = empty.is_floating_point() or empty.is_complex()
        values = floats(shape) if is_inexact else torch.tensor(integers, device="cpu")
    row = values.to(empty.device, empty.dtype).expand(shape).unsqueeze(dim)
    # Join the row to `empty`, so that it has the same autograd history and outer batch dims.
    return torch.cat([empty, row], dim)
