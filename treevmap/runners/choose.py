"""Builds the runner for one call from the options."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling

from treevmap.chunks.job import Runner
from treevmap.chunks.reductions import condense
from treevmap.internals import current_level, forward_ad_is_on
from treevmap.options import Options
from treevmap.randomness import Draws
from treevmap.runners.auto import Auto
from treevmap.runners.checkpoint import Checkpointed, Trial
from treevmap.runners.compiled import compile_body, run_compiled
from treevmap.runners.loop import loop
from treevmap.runners.traced import Cautious
from treevmap.runners.vectorized import split_rows, vectorize
from treevmap.tree.inputs import Batch
from treevmap.tree.piece import Piece


class Runners:
    """Lives as long as the mapped function."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.body = None if options.compiler is None else compile_body(options.compiler)
        self.warned: set[str] = set()

    def for_call(self, batch: Batch, is_chunked: bool) -> tuple[Runner, Runner]:
        """The runner, and the same without compilation."""
        options = self.options
        plain = self._uncompiled(batch)
        same = _same_draws() if options.randomness == "same" and is_chunked else None
        checkpoints = options.checkpoint and torch.is_grad_enabled()
        eager = Checkpointed(plain) if checkpoints else plain
        run = eager if self.body is None or is_compiling() else self._compiled(batch, plain, eager)
        return (run, eager) if same is None else (same(run), same(eager))

    def _uncompiled(self, batch: Batch) -> Runner:
        options = self.options
        watch = (lambda *_: Cautious()) if options.mode == "auto" else None

        def strict(tensors: list[Tensor], rows: Sequence[int]) -> Piece:
            piece = vectorize(options, batch, tensors, len(rows), watch)
            return split_rows(piece, rows) if batch.stacks else piece

        run: Runner = strict
        if options.mode == "loop":
            run = functools.partial(loop, options, batch)
        elif options.mode == "auto" and not is_compiling():
            run = Auto(options, batch, self.warned)
        return (lambda tensors, rows: condense(run(tensors, rows))) if options.reduces else run

    def _compiled(self, batch: Batch, plain: Runner, eager: Runner) -> Runner:
        assert self.body is not None
        compiled: Runner = functools.partial(run_compiled, self.body, self.options, batch)
        # Dynamo compiles again for sizes 0 and 1, which is not worth it for one leftover row.
        smallest = 1 if self.options.chunk_size == 1 else 2
        chosen = [compiled] if eager is plain else []

        def run(tensors: list[Tensor], rows: Sequence[int]) -> Piece:
            # Compiled code can run neither under an eager transform nor on dual tensors.
            if len(rows) < smallest or current_level() is not None or forward_ad_is_on():
                return eager(tensors, rows)
            if not chosen:
                # A checkpoint cannot see, and so cannot undo, the side effects of compiled code.
                pairs = zip(tensors, batch.dims, strict=True)
                first = [tensor.narrow(dim, 0, 1) for tensor, dim in pairs]
                trial = Trial(plain, first, rows[:1])
                chosen.append(eager if trial.has_side_effects else Checkpointed(compiled, trial))
            return chosen[0](tensors, rows)

        return run


def _same_draws() -> Callable[[Runner], Runner]:
    """Every chunk starts from the generator states that the first one found."""
    draws = Draws()

    def wrap(run: Runner) -> Runner:
        def rewound(tensors: list[Tensor], rows: Sequence[int]) -> Piece:
            draws.rewind()
            with draws:
                return run(tensors, rows)

        return rewound

    return wrap
