"""The options of `vmap`, checked once."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Final, cast

import torch

from treevmap.compile.batched import Compiler
from treevmap.containers.dims import leaves_of, with_reduce
from treevmap.core.errors import Problem, listing
from treevmap.core.output import TopK
from treevmap.pipeline.bind.arguments import ByName, InDims
from treevmap.pipeline.bind.function import Binding
from treevmap.pipeline.chunks.sizing import Budget, parse_budget
from treevmap.pipeline.collect.reductions import REDUCTIONS
from treevmap.seeds.binding import check_seed


@dataclass(slots=True, eq=False)
class Options:
    binding: Final[Binding]
    chunk_size: Final[int | Budget | None]
    reduce: Final[object]
    checkpoint: Final[bool]
    out: Final[object]
    progress: Final[bool | str]
    compiler: Final[Compiler | None]
    # Whether the call needs real values or has real side effects, so that a trace must stop at it.
    needs_eager: Final[bool]


def changed(options: Options, binding: dict[str, Any], **fields: Any) -> Options:
    """A copy of `options` with `fields` replaced. `binding` has the changes to its `Binding`."""
    return replace(options, binding=replace(options.binding, **binding), **fields)


def check_options(
    func: Callable[..., object],
    *,
    in_dims: object,
    out_dims: object,
    randomness: object,
    chunk_size: object,
    batch_size: object,
    reduce: object,
    checkpoint: object,
    out: object,
    progress: Any,
    mode: object,
    compile: Any,
    group: object,
    seed: object,
) -> Options:
    if not callable(func):
        raise Problem(f"func must be callable, not {func!r}.", TypeError)
    randomness = _choice("randomness", randomness, ("error", "different", "same"), RuntimeError)
    if seed is not None and randomness == "same":
        raise Problem("seed cannot be combined with randomness='same'. Give equal seeds instead.")
    binding = Binding(
        in_dims=_in_dims(func, in_dims),
        out_dims=with_reduce(_dims("out_dims", out_dims), _reductions(reduce)),
        batch_size=None if batch_size is None else check_count("batch_size", batch_size, 0),
        randomness=randomness if seed is None else "different",
        seed=check_seed(seed),
        mode=_choice("mode", mode, ("strict", "auto", "loop"), ValueError),
        keeps_rows=out is None,
    )
    check_flag("checkpoint", checkpoint)
    check_flag("progress", progress, " or a label", isinstance(progress, str))
    check_flag("compile", compile, " or a compiler", callable(compile))
    size = _chunk_size(chunk_size)
    has_effects = checkpoint or progress is not False or out is not None or group is not None
    has_effects = has_effects or seed is not None  # a trace would miss the per-example RNG streams
    options = Options(
        binding=binding,
        chunk_size=size,
        reduce=reduce,
        checkpoint=bool(checkpoint),
        out=out,
        progress=progress,
        compiler=torch.compile if compile is True else compile or None,
        needs_eager=bool(has_effects) or isinstance(size, Budget) or mode == "loop",
    )
    if (conflict := _conflict(options, out_dims, group)) is not None:
        raise Problem(f"{conflict}. Leave out one of them.")
    return options


def _conflict(options: Options, out_dims: object, group: object) -> str | None:
    if options.compiler is not None and options.binding.mode == "loop":
        return "compile cannot be combined with mode='loop', which runs each example in Python"
    if options.checkpoint and options.out is not None:
        return "checkpoint cannot be combined with out, which holds no gradients"
    if options.checkpoint and group is not None:
        return "checkpoint cannot be combined with group, as autograd cannot cross ranks"
    if options.reduce is not None and out_dims is None:
        return "reduce cannot be combined with out_dims=None, which leaves no rows to reduce"
    return None


def _chunk_size(value: object) -> int | Budget | None:
    if isinstance(value, str):
        return Budget(None if value == "auto" else parse_budget(value))
    return None if value is None else check_count("chunk_size", value, 1)


def _reductions(reduce: object) -> object:
    for name in leaves_of(reduce):
        if name is not None and type(name) is not TopK:
            _choice("reduce", name, tuple(REDUCTIONS), ValueError, " or treevmap.topk(k)")
    return reduce


def _choice(
    name: str, value: Any, choices: tuple[str, ...], kind: type[Exception], also: str = ""
) -> str:
    if not isinstance(value, str) or value not in choices:
        raise Problem(
            f"{name} must be one of {listing([*map(repr, choices)])}{also}, not {value!r}.", kind
        )
    return value


def check_count(name: str, value: Any, least: int) -> int:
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


def _in_dims(func: Callable[..., object], dims: Any) -> InDims:
    if isinstance(dims, dict):
        return ByName(func, _dims("in_dims", dims))
    if isinstance(dims, tuple):
        return tuple(_dims("in_dims", tuple(dims)))
    if dims is not None and type(dims) is not int:
        raise Problem(
            "in_dims must be an int, None, a tuple with an entry for each positional argument, or "
            f"a dict by parameter name, not {dims!r}."
        )
    return cast(InDims, dims)


def check_flag(name: str, value: Any, also: str = "", allowed: bool = False) -> None:
    if type(value) is not bool and not allowed:
        raise Problem(f"{name} must be True or False{also}, not {value!r}.", TypeError)
