"""Matches `in_dims` to the arguments of a call."""

import inspect
from collections.abc import Callable
from typing import Any

from treevmap.errors import Problem, listing, parameters_of
from treevmap.tree.inputs import Batch

_Kind = inspect.Parameter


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
        # A default other than None could be data, which would go unmapped.
        optional = {p.name for p in parameters if p.default is None} | {self.rest, self.more, ...}
        self.required = [name for name in dims if dims[name] is not None and name not in optional]

    def read(self, batch: Batch, args: tuple[Any, ...]) -> None:
        dims, default = self.dims, self.dims.get(...)
        names = self.positional[: len(args)]
        absent = [repr(n) for n in self.required if n not in names and n not in batch.kwargs]
        if absent:
            raise Problem(f"in_dims maps {listing(absent)}, which this call does not pass.")
        for position, value in enumerate(args):
            name = names[position] if position < len(names) else self.rest
            batch.args.append(batch.read(position, value, dims.get(name, default), name in dims))
        for keyword, value in batch.kwargs.items():
            name = keyword if keyword in dims or keyword in self.declared else self.more
            batch.named[keyword] = batch.read(
                keyword, value, dims.get(name, default), keyword in dims
            )


def read_arguments(batch: Batch, args: tuple[Any, ...], in_dims: Any) -> None:
    if type(in_dims) is ByName:
        in_dims.read(batch, args)
        return
    is_tuple = type(in_dims) is tuple
    if is_tuple and len(in_dims) != len(args):
        raise Problem(
            f"in_dims has {len(in_dims)} entries, but the call has {len(args)} positional "
            "arguments. Give one entry for each (self counts), or a dict of dims by name."
        )
    for position, value in enumerate(args):
        dim = in_dims[position] if is_tuple else in_dims
        batch.args.append(batch.read(position, value, dim, is_tuple))
