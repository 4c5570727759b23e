"""`vmap` and `map_over`."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Literal, ParamSpec, Protocol, TypedDict, TypeVar, Unpack, overload

import torch
from torch.compiler import is_compiling
from torch.utils.data import Dataset

from treevmap.call import MappedFunction
from treevmap.compat.tracing import dynamo_is_waiting
from treevmap.core.errors import Problem, listing, title_of
from treevmap.core.events import as_one_call, listeners
from treevmap.core.output import TopK
from treevmap.datasets.map_over import map_over_items
from treevmap.options import check_count, check_flag, check_options
from treevmap.ranks.shares import OnRanks
from treevmap.seeds.binding import as_inner_map

CALL = "_treevmap_call"  # the attribute of a mapped function that holds its MappedFunction
P = ParamSpec("P")
R = TypeVar("R")
Randomness = Literal["error", "different", "same"]
Mode = Literal["strict", "auto", "loop"]


class _Keywords(TypedDict, total=False):
    chunk_size: int | str | None
    batch_size: int | None
    reduce: Any
    checkpoint: bool
    out: Any
    progress: bool | str
    mode: Mode
    compile: bool | Callable[[Any], Any]
    group: Any
    seed: int | torch.Tensor | None


class _Decorator(Protocol):
    def __call__(self, func: Callable[P, R], /) -> Callable[P, R]: ...


@overload
def vmap(
    func: Callable[P, R],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: Randomness = "error",
    **keywords: Unpack[_Keywords],
) -> Callable[P, R]: ...


@overload
def vmap(
    *,
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: Randomness = "error",
    **keywords: Unpack[_Keywords],
) -> _Decorator: ...


def vmap(
    func: Callable[..., Any] | None = None,
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: Randomness = "error",
    *,
    chunk_size: int | str | None = None,
    batch_size: int | None = None,
    reduce: Any = None,
    checkpoint: bool = False,
    out: Any = None,
    progress: bool | str = False,
    mode: Mode = "strict",
    compile: bool | Callable[[Any], Any] = False,
    group: Any = None,
    seed: int | torch.Tensor | None = None,
) -> Any:
    """Map `func` over a batch in any container, and stack the results as a loop would.

    >>> import torch, treevmap
    >>> batch = {"x": torch.ones(4, 3), "scale": torch.arange(4.0)}
    >>> treevmap.vmap(lambda b: b["x"].sum() * b["scale"], chunk_size=3)(batch)
    tensor([0., 3., 6., 9.])

    Without `func`, it returns a decorator.

    Args:
        func: A function of one example.
        in_dims: The dim to map: an int, None (shared), a tuple with a prefix tree of these for
            each positional argument, or a dict of them by parameter name. In a dict, `...` is
            the default key.
        out_dims: Where the mapped dim goes in the result, as a prefix tree.
        randomness: "error" forbids random draws, "different" draws for each example, and "same"
            shares one draw.
        chunk_size: Examples for each run, a memory budget such as "2GiB", or "auto".
        batch_size: The number of examples, for calls with no mapped tensor.
        reduce: "sum", "mean", "var", "max", "min", "argmax", "argmin", "logsumexp" or `topk(k)`
            over the examples, or a prefix tree of them in which None keeps the rows.
        checkpoint: Recompute each chunk in backward, instead of keeping its activations.
        out: A tensor or container to write the result into. It is returned.
        progress: Show a bar that counts examples. A string labels it.
        mode: "strict" keeps torch's rules. "auto" also runs branches and in-place code, in groups
            or as a loop. "loop" calls `func` for each example.
        compile: True makes one native function of `func`, loops and branches included, if its
            tensors are small and on the CPU. A function such as torch.compile gets each stretch
            of ops between loops and branches.
        group: A process group or one-dimensional DeviceMesh whose ranks share the batch.
        seed: Give each example a random stream of its own, whatever the other options: an int, or
            an int64 tensor with a seed for each example. It implies randomness="different".
    """

    def decorate(func: Callable[..., Any]) -> Callable[..., Any]:
        try:
            options = check_options(
                func,
                in_dims=in_dims,
                out_dims=out_dims,
                randomness=randomness,
                chunk_size=chunk_size,
                batch_size=batch_size,
                reduce=reduce,
                checkpoint=checkpoint,
                out=out,
                progress=progress,
                mode=mode,
                compile=compile,
                group=group,
                seed=seed,
            )
            ranks = None if group is None else OnRanks(group)
            call = MappedFunction(func, options, ranks)
        except Problem as problem:
            raise problem.public(title_of(func)) from None

        def mapped(*args: Any, **kwargs: Any) -> Any:
            return call.enter(args, kwargs)

        if is_compiling():
            return mapped
        vars(mapped)[CALL] = call
        # A compiled function's __dict__ holds markers that would make Dynamo skip the map.
        return functools.update_wrapper(mapped, func, updated=())

    return decorate if func is None else decorate(func)


def topk(k: int, largest: bool = True) -> object:
    """A value for `reduce`: the `k` largest values over the examples, and those examples' numbers.

    >>> import torch, treevmap
    >>> best = treevmap.vmap(torch.abs, reduce=treevmap.topk(2))(torch.tensor([3, -7, 1, 7]))
    >>> best.values, best.indices
    (tensor([7, 7]), tensor([1, 3]))

    It gives what `torch.topk(rows, k, dim=0, largest=largest)` would. Ties go to the earlier
    example.
    """
    try:
        check_flag("largest", largest)
        return TopK(check_count("k", k, 0), largest)
    except Problem as problem:
        raise problem.public("topk") from None


class _MapOverOptions(TypedDict, total=False):
    chunk_size: int | str | None
    reduce: Any
    mode: Mode
    randomness: Randomness
    progress: bool | str
    checkpoint: bool
    compile: bool | Callable[[Any], Any]
    seed: int | torch.Tensor | None


_MAP_OVER_DEFAULTS: dict[str, Any] = {"in_dims": 0, "out_dims": 0, "randomness": "error"}
_MAP_OVER_DEFAULTS |= vmap.__kwdefaults__ or {}
_INSTEAD = {
    "in_dims": "Pass what examples share through functools.partial.",
    "out_dims": "Move the dim in the result.",
    "batch_size": "Use chunk_size to bound how many examples run together.",
    "out": "Copy the result, or use vmap.",
    "group": "Give each rank its own examples, as a DistributedSampler does.",
}


def map_over(
    func: Callable[..., Any],
    *iterables: Iterable[Any] | Dataset[Any],
    batched: bool = False,
    **options: Unpack[_MapOverOptions],
) -> Any:
    """Give `[func(*row) for row in zip(*iterables, strict=True)]`, for lists and streams.

    Examples that agree in structure, shapes, dtypes and non-tensor values run together.

    >>> import torch, treevmap
    >>> sentences = [torch.ones(2), torch.ones(3), torch.zeros(2)]
    >>> treevmap.map_over(lambda words: words.cumsum(0), sentences)
    [tensor([1., 2.]), tensor([1., 2., 3.]), tensor([0., 0.])]
    >>> treevmap.map_over(torch.sum, sentences, reduce="max")
    tensor(3.)

    Args:
        func: A function of one item from each iterable.
        *iterables: Lists, datasets, generators or any other iterables. Each is read once.
        batched: Each item is a batch, as from a DataLoader. The results are concatenated.
        **options: chunk_size, reduce, mode, randomness, progress, checkpoint, compile and seed, as
            in `vmap`.
    """
    if is_compiling() or dynamo_is_waiting():
        return torch.compiler.disable(map_over)(func, *iterables, batched=batched, **options)
    try:
        _check_map_over(iterables, batched, options)
        checked = check_options(func, **_MAP_OVER_DEFAULTS | options)
        with as_inner_map(checked.binding.randomness):
            work = functools.partial(map_over_items, func, checked, iterables, batched)
            return as_one_call(func, title_of(func, "map_over"), work) if listeners else work()
    except Problem as problem:
        raise problem.public(title_of(func, "map_over")) from problem.__cause__


def _check_map_over(iterables: tuple[object, ...], batched: object, names: Iterable[str]) -> None:
    known = _MapOverOptions.__annotations__
    for name in names:
        if name not in known:
            remedy = _INSTEAD.get(name, f"Its options are batched, {listing([*known])}.")
            raise Problem(f"it has no option {name}. {remedy}", TypeError)
    check_flag("batched", batched)
    if not iterables:
        raise Problem("it needs at least one iterable of examples.", TypeError)
