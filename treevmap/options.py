"""The options of `vmap`, checked once."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from treevmap.chunks.collectives import process_group
from treevmap.chunks.reductions import REDUCTIONS
from treevmap.chunks.sizing import Sizer, parse_budget
from treevmap.errors import Problem, listing
from treevmap.tree.arguments import ByName
from treevmap.tree.dims import leaves_of, with_reduce


def _choice(name: str, value: Any, choices: tuple[str, ...], kind: type[Exception]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise Problem(
            f"{name} must be one of {listing([*map(repr, choices)])}, not {value!r}.", kind
        )
    return value


def _count(name: str, value: Any, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise Problem(f"{name} must be an int, not {value!r}.", TypeError) from None
    if number < least:
        raise Problem(f"{name} must be at least {least}, not {number}.")
    return number


def _dims(name: str, dims: Any) -> Any:
    if type(dims) is not int:
        for leaf in leaves_of(dims):
            if leaf is not None and type(leaf) is not int:
                raise Problem(f"{name} may hold only ints and None, but it holds {leaf!r}.")
    return dims


def _in_dims(func: Callable[..., Any], dims: Any) -> Any:
    if isinstance(dims, dict):
        return ByName(func, _dims("in_dims", dims))
    if isinstance(dims, tuple):
        return _dims("in_dims", tuple(dims))
    if dims is not None and type(dims) is not int:
        raise Problem(
            "in_dims must be an int, None, a tuple with an entry for each positional argument, or "
            f"a dict by parameter name, not {dims!r}."
        )
    return dims


def _flag(name: str, value: Any, also: str = "", allowed: bool = False) -> Any:
    if type(value) is not bool and not allowed:
        raise Problem(f"{name} must be True or False{also}, not {value!r}.", TypeError)
    return value


class Options:
    def __init__(
        self,
        func: Callable[..., Any],
        in_dims: Any,
        out_dims: Any,
        randomness: str,
        chunk_size: Any,
        batch_size: Any,
        reduce: Any,
        checkpoint: bool,
        out: Any,
        progress: bool | str,
        mode: str,
        compile: Any,
        group: Any,
    ) -> None:
        if not callable(func):
            raise Problem(f"func must be callable, not {func!r}.", TypeError)
        self.func = func
        self.in_dims = _in_dims(func, in_dims)
        self.out_dims = with_reduce(_dims("out_dims", out_dims), reduce)
        self.reduces = reduce is not None
        for name in leaves_of(reduce):
            if name is not None:
                _choice("reduce", name, tuple(REDUCTIONS), ValueError)
        self.randomness = _choice(
            "randomness", randomness, ("error", "different", "same"), RuntimeError
        )
        self.batch_size = None if batch_size is None else _count("batch_size", batch_size, 0)
        self.checkpoint = _flag("checkpoint", checkpoint)
        self.out = out
        self.progress = _flag("progress", progress, " or a label", isinstance(progress, str))
        self.mode = _choice("mode", mode, ("strict", "auto", "loop"), ValueError)
        _flag("compile", compile, " or a compiler", callable(compile))
        self.compiler = torch.compile if compile is True else compile or None
        self.group = None if group is None else process_group(group)

        self.sizer: Sizer | None = None
        self.chunk_size: int | None = None
        if isinstance(chunk_size, str):
            budget = None if chunk_size == "auto" else parse_budget(chunk_size)
            # Backward needs the recomputed chunk and its gradients at once.
            self.sizer = Sizer(budget, scale=2 if checkpoint else 1)
        elif chunk_size is not None:
            self.chunk_size = _count("chunk_size", chunk_size, 1)

        self._refuse_conflicts(out_dims)
        self.keeps_rows = out is None
        has_effects = checkpoint or progress is not False or out is not None or group is not None
        # These need real values and real side effects, so a trace stops at them.
        self.needs_eager = has_effects or self.sizer is not None or mode == "loop"
        # Without these, one chunk's output is the result as it stands.
        self.is_plain = mode == "strict" and not (has_effects or self.reduces or self.compiler)

    def _refuse_conflicts(self, out_dims: Any) -> None:
        conflicts = (
            (
                self.compiler is not None and self.mode != "strict",
                f"compile cannot be combined with mode={self.mode!r}, which has to run Python on "
                "real values",
            ),
            (
                self.checkpoint and self.out is not None,
                "checkpoint cannot be combined with out, which holds no gradients",
            ),
            (
                self.checkpoint and self.group is not None,
                "checkpoint cannot be combined with group, as autograd cannot cross ranks",
            ),
            (
                self.reduces and out_dims is None,
                "reduce cannot be combined with out_dims=None, which leaves no rows to reduce",
            ),
        )
        for applies, text in conflicts:
            if applies:
                raise Problem(f"{text}. Leave out one of them.")
