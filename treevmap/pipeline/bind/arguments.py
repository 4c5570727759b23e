"""Matches `in_dims` to the arguments of a call, and finds the size of the batch."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Final

from torch import Tensor

from treevmap.containers.dims import Dims
from treevmap.containers.equality import same
from treevmap.containers.protocol import by_key
from treevmap.containers.registry import container_for
from treevmap.containers.search import everything_in, tensors_in
from treevmap.containers.spec import Node, Passed
from treevmap.core.errors import Problem, argument_name, listing, parameters_of
from treevmap.core.program import Source
from treevmap.core.spec import Leaf, TreeSpec
from treevmap.members.slots import Slot, Stack
from treevmap.pipeline.bind.inputs import InputReader
from treevmap.seeds.binding import Keys

_Kind = inspect.Parameter
# An argument's position or keyword, its value, its dims, and whether in_dims singled it out.
_Match = tuple[int | str, object, Dims, bool]


class ByName:
    """`in_dims` as a dict. The signature is read once, when `vmap` is called."""

    def __init__(self, func: Callable[..., Any], dims: dict[Any, Any]) -> None:
        parameters = parameters_of(func)
        if parameters is None:
            raise Problem("in_dims names parameters, but func has no signature. Use a tuple.")
        self.dims = dims
        self.positional = [p.name for p in parameters if p.kind <= _Kind.POSITIONAL_OR_KEYWORD]
        self.rest = next((p.name for p in parameters if p.kind is _Kind.VAR_POSITIONAL), None)
        self.more = next((p.name for p in parameters if p.kind is _Kind.VAR_KEYWORD), None)
        self.declared = {p.name for p in parameters}
        unknown = [repr(name) for name in dims if name is not ... and name not in self.declared]
        if unknown and self.more is None:
            raise Problem(
                f"in_dims names {listing(unknown)}, but the parameters are: "
                f"{listing([p.name for p in parameters], 40)}."
            )
        # A call must pass each mapped parameter, unless its default is None. Any other default
        # could be data, which would silently go unmapped.
        optional = {p.name for p in parameters if p.default is None} | {self.rest, self.more, ...}
        self.required = [name for name in dims if dims[name] is not None and name not in optional]

    def match(self, args: Sequence[object], kwargs: dict[str, object]) -> Iterator[_Match]:
        dims, default = self.dims, self.dims.get(...)
        names = self.positional[: len(args)]
        absent = [repr(name) for name in self.required if name not in names and name not in kwargs]
        if absent:
            raise Problem(f"in_dims maps {listing(absent)}, which this call does not pass.")
        for position, value in enumerate(args):
            name = names[position] if position < len(names) else self.rest
            yield position, value, dims.get(name, default), name in dims
        for keyword, value in kwargs.items():
            name = keyword if keyword in dims or keyword in self.declared else self.more
            yield keyword, value, dims.get(name, default), keyword in dims


InDims = int | tuple[Dims, ...] | ByName | None


@dataclass(slots=True, eq=False)
class Arguments:
    """The arguments of one example, without their tensors."""

    func: Final[Callable[..., object]]
    positional: Final[list[TreeSpec]]
    named: Final[dict[str, TreeSpec]]
    keywords: Final[dict[str, object]]  # passed on untouched, except those in `named`
    shared: Final[list[object]]  # the values whose dim is None
    batched: Final[list[tuple[int, int, object]]]  # (size, mapped dim, container)
    stacks: Final[list[Stack]]
    slots: Final[Sequence[Slot]]  # each builds one part of a stack's example
    known_ids: Final[set[int]]
    keys: Keys | None = None  # the keys of the examples' random streams

    def call(self, leaves: Sequence[object], has_stream: bool = False) -> object:
        if self.keys is not None and not has_stream:
            return self.keys.call(functools.partial(self.call, has_stream=True), leaves)
        args = []
        for spec in self.positional:
            args.append(leaves[spec.index] if type(spec) is Leaf else spec.unflatten(leaves))
        if not self.keywords:
            return self.func(*args)
        named = {name: spec.unflatten(leaves) for name, spec in self.named.items()}
        return self.func(*args, **(self.keywords | named))

    def shared_tensors(self) -> list[Tensor]:
        if not self.shared and not self.keywords:
            return []
        keywords = [value for name, value in self.keywords.items() if name not in self.named]
        return tensors_in([self.shared, keywords])

    def shared_ids(self) -> set[int]:
        if not self.known_ids:  # cached, as searching for each leaf of each chunk is quadratic
            self.known_ids.update([0, *map(id, self.shared_tensors())])
        return self.known_ids

    def holds(self, cls: type, key: object, value: object) -> bool:
        """Whether an object of `cls` among the arguments has `value` at `key`."""
        nodes = [spec for _, spec in self.walk() if isinstance(spec, Node) and spec.cls is cls]
        found = [c.value for n in nodes for k, c in n.children() if k == key and type(c) is Passed]
        container = container_for(cls)
        for shared in everything_in([self.shared, self.keywords]):
            if type(shared) is cls and container is not None:
                found.append(by_key(container.flatten(shared)[0]).get(key))
        return any(same(held, value) for held in found)

    def walk(self) -> Iterator[tuple[str, TreeSpec]]:
        roots: list[tuple[int | str, TreeSpec]] = [*enumerate(self.positional), *self.named.items()]
        for key, spec in roots:
            yield from spec.walk(argument_name(self.func, key))

    def path_of(self, wanted: TreeSpec) -> str:
        is_leaf = type(wanted) is Leaf
        found = (p for p, spec in self.walk() if spec is wanted or (is_leaf and wanted == spec))
        return next(found, "seed")


def read_arguments(
    reader: InputReader,
    func: Callable[..., object],
    args: Sequence[object],
    kwargs: dict[str, object],
    in_dims: InDims,
) -> Arguments:
    positional: list[TreeSpec] = []
    named: dict[str, TreeSpec] = {}
    if type(in_dims) is ByName:
        for key, value, dim, is_named in in_dims.match(args, kwargs):
            spec = reader.argument(func, key, value, dim, is_named)
            positional.append(spec) if isinstance(key, int) else named.update({key: spec})
    elif type(in_dims) is not tuple:
        for value in args:
            positional.append(reader.argument(func, len(positional), value, in_dims, False))
    elif len(in_dims) == len(args):
        for value, dim in zip(args, in_dims):  # noqa: B905
            positional.append(reader.argument(func, len(positional), value, dim, True))
    else:
        raise Problem(
            f"in_dims has {len(in_dims)} entries, but the call has {len(args)} positional "
            "arguments. Give one entry for each (self counts), or a dict of dims by name."
        )
    slots = () if reader.merger is None else reader.merger.slots
    reader.merger = None  # the two refer to each other, which would keep the members alive
    return Arguments(
        func=func,
        positional=positional,
        named=named,
        keywords=kwargs,
        shared=reader.shared,
        batched=reader.batched,
        stacks=reader.stacks,
        slots=slots,
        known_ids=set(),
    )


# ---------------------------------------------------------------- sizes

_MOST_SIZES, _MOST_PATHS = 3, 3  # how many an error lists


def measure(reader: InputReader, arguments: Arguments, batch_size: int | None) -> int:
    """Return the batch size that all leaves agree on, and make `reader.dims` non-negative."""
    leaves, dims = reader.leaves, reader.dims
    try:
        sizes = [leaf.shape[dim] for leaf, dim in zip(leaves, dims)]  # noqa: B905 - strict is slow
    except (AttributeError, IndexError, RuntimeError):
        sizes = [_size_of(reader, arguments, index) for index in range(len(leaves))]
    if arguments.batched:
        sizes += [size for size, _, _ in arguments.batched]
    if batch_size is not None:
        sizes.append(batch_size)
    if not sizes:
        raise Problem(
            "no argument holds a tensor to map. Pass one by position, name it in a dict of "
            "in_dims, or give batch_size."
        )
    if sizes != [sizes[0]] * len(sizes):
        raise _sizes_differ(reader, arguments, batch_size)
    if dims and min(dims) < 0:
        dims[:] = [d % leaf.dim() if d < 0 else d for leaf, d in zip(leaves, dims, strict=True)]
    size: int = sizes[0]
    return size


def _size_of(reader: InputReader, arguments: Arguments, index: int) -> int:
    leaf, dim = reader.leaves[index], reader.dims[index]
    if isinstance(leaf, Source):
        return len(leaf.tensors())
    if not -leaf.dim() <= dim < leaf.dim():
        raise Problem(
            f"has {leaf.dim()} dims, so dim {dim} is out of range. {reader.remedy}",
            path=arguments.path_of(Leaf(index)),
        )
    size: int = leaf.size(dim)
    return size


def _sizes_differ(reader: InputReader, arguments: Arguments, batch_size: int | None) -> Problem:
    groups: dict[int, list[str]] = {}
    for path, spec in arguments.walk():
        if type(spec) is Leaf:
            size = _size_of(reader, arguments, spec.index)
            groups.setdefault(size, []).append(f"{path} (dim {reader.dims[spec.index]})")
    for size, dim, value in arguments.batched:
        groups.setdefault(size, [f"a {type(value).__name__} (batch dim {dim})"])
    if batch_size is not None:
        groups.setdefault(batch_size, []).append(reader.size_option)
    ranked = sorted(groups, key=lambda size: -len(groups[size]))
    lines = [f"  {size}: {listing(groups[size], _MOST_PATHS)}" for size in ranked[:_MOST_SIZES]]
    if len(ranked) > _MOST_SIZES:
        lines.append(f"  and {len(ranked) - _MOST_SIZES} more sizes")
    sharing = ", or give None in in_dims to what all examples share" if reader.remedy else ""
    return Problem("\n".join(["the mapped sizes differ.", *lines, f"Make them agree{sharing}."]))
