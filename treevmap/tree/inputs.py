"""Reads the arguments of one call into a `Batch`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from treevmap.errors import Problem, argument_name, listing
from treevmap.protocol import Children, Container
from treevmap.tree.layout import (
    Constant,
    Filling,
    Layout,
    Part,
    Shared,
    build,
    build_all,
    step,
    walk,
)
from treevmap.tree.lookup import ATOMS, container_for
from treevmap.tree.members import Stack
from treevmap.tree.scan import captured_by, tensors_in
from treevmap.tree.walker import MAX_DEPTH, MappingWalker, Plan


class Batch(MappingWalker):
    """One call: the layout of an example's arguments, and the leaves to fill it from."""

    __slots__ = (
        "args",
        "func",
        "known_shared",
        "kwargs",
        "merges",
        "named",
        "opened",
        "shared",
        "size",
        "sized",
        "stacks",
        "ties",
    )
    option = "in_dims"
    remedy = "To share it between examples, give it None in in_dims."

    def __init__(
        self,
        func: Callable[..., Any],
        kwargs: dict[str, Any],
        portable: bool = False,
        merges: bool = True,
    ) -> None:
        self.leaves, self.dims, self.depth, self.portable = [], [], 0, portable
        self.func = func
        self.merges = merges  # a loop takes the members of a stack as they are
        self.args: list[Any] = []
        self.kwargs = kwargs  # passed on untouched, except those in `named`
        self.named: dict[str, Layout] = {}
        self.shared: list[Any] = []
        self.known_shared: set[int] | None = None
        self.stacks: list[Stack] = []
        self.sized: list[tuple[int, int, Any]] = []  # size, dim and value of batched containers
        self.opened: list[Any] = []  # unregistered objects that were taken apart
        self.ties: dict[tuple[int, ...], Layout] = {}  # what the members of stacks share
        self.size = 0

    def call(self, filling: Filling) -> Any:
        args, kwargs = build_all(self.args, filling), self.kwargs
        if self.named:
            kwargs = {**kwargs, **{name: build(p, filling) for name, p in self.named.items()}}
        return self.func(*args, **kwargs)

    def shared_tensors(self) -> list[Tensor]:
        if not self.shared and not self.kwargs:
            return []
        keywords = [value for name, value in self.kwargs.items() if name not in self.named]
        return tensors_in([self.shared, keywords])

    def shared_ids(self) -> set[int]:
        if self.known_shared is None:
            self.known_shared = {id(tensor) for tensor in self.shared_tensors()}
        return self.known_shared

    def settings(self) -> list[Any]:
        """The ints and strings among the arguments, which may decide how much work there is."""
        values = [*self.shared, *self.kwargs.values()]
        values += [part.value for part in self.args if type(part) is Constant]
        return [value for value in values if type(value) in (int, bool, str, torch.Size)]

    def parts(self) -> Iterator[tuple[str, Layout]]:
        arguments: list[tuple[Any, Layout]] = [*enumerate(self.args), *self.named.items()]
        for key, layout in arguments:
            yield from walk(layout, argument_name(self.func, key))

    def path_of(self, index: int) -> str:
        return next(path for path, part in self.parts() if type(part) is int and part == index)

    # ------------------------------------------------------------ reading

    def read(self, key: int | str, value: Any, dim: Any, is_own_dim: bool) -> Layout:
        """The layout of one argument. `is_own_dim`: in_dims singled it out."""
        found = len(self.leaves) + len(self.sized)
        try:
            layout = self.root(value, dim)
            if type(dim) is int and found == len(self.leaves) + len(self.sized):
                self._check_without_data(value, is_own_dim)
        except Problem as problem:
            raise problem.inside(argument_name(self.func, key)) from None
        return layout

    def _check_without_data(self, value: Any, is_own_dim: bool) -> None:
        container = container_for(type(value))
        if container is not None and container.batch_shape is not None:
            return
        for item in value if type(value) in (list, tuple) else [value]:
            self.refuse_lone_module(item)
        self._refuse_numbers(value)
        is_empty = container is not None and hasattr(value, "__len__") and len(value) == 0
        if is_own_dim and value is not None and not is_empty:
            raise Problem(
                f"is a {type(value).__name__} with no tensor to map, but in_dims gives it a dim. "
                + self.remedy
            )

    def _refuse_numbers(self, value: Any, path: str = "") -> None:
        if _is_numbers(value):
            raise Problem(
                f"is a {type(value).__name__} of numbers. To map it, convert it with "
                f"torch.tensor. {self.remedy}",
                path=path,
            )

    def opaque(self, value: Any) -> Layout:
        if any(held is owner for held in captured_by(value) for owner in self.opened[-MAX_DEPTH:]):
            raise Problem(
                "is a callable that is bound to the whole batch, so it would not see one example. "
                "Make it a plain method or a property. If it reads no mapped field, give it None "
                "in in_dims."
            )
        return super().opaque(value)

    def unmapped(self, value: Any) -> Layout:
        container = container_for(type(value))
        if container is not None and container.share is None and not container.inferred:
            return self.node(value, container, None)
        self.shared.append(value)
        if container is None or container.share is None:
            return Constant(value)
        return Shared(value, container.share)

    def plan(
        self, value: Any, container: Container, children: Children, meta: Any, dim: Any
    ) -> Part | Plan:
        if container.batch_shape is None or dim is None:
            if container.inferred:
                self.refuse_lone_module(value)
                self.opened.append(value)
            if type(dim) is dict and type(children) is dict:
                for key in [key for key in children if type(dim.get(key)) is int]:
                    self._refuse_numbers(children[key], step(type(value), key))
            return super().plan(value, container, children, meta, dim)
        shape = container.batch_shape(meta)
        meta, dims, dim = self.match_within(value, container, children, meta, dim, len(shape))
        if dim is not None and dim < len(shape):
            self.sized.append((shape[dim], dim, value))
            if container.stack_dim is not None and container.stack_dim(meta) == dim:
                return self._stack(container, list(children))
            meta = container.remove_dim(meta, dim)  # type: ignore[misc]
        return meta, dims, None

    def _stack(self, container: Container, members: list[Any]) -> Stack:
        if not members:
            raise Problem("has no members, so there is no example to learn the output from.")
        stack = Stack(container, members)
        if self.merges:
            stack.merge(self, self.ties)
        self.stacks.append(stack)
        return stack

    # ------------------------------------------------------------ sizes

    def measure(self, batch_size: int | None) -> None:
        """Find the size of the batch, once all arguments are read."""
        try:
            sizes = [leaf.shape[dim] for leaf, dim in zip(self.leaves, self.dims)]  # noqa: B905
        except (IndexError, RuntimeError):
            sizes = [self._size_of(index) for index in range(len(self.leaves))]
        if self.sized:
            sizes += [size for size, _, _ in self.sized]
        if batch_size is not None:
            sizes.append(batch_size)
        if not sizes:
            raise Problem(
                "no argument holds a tensor to map. Pass one by position, name it in a dict of "
                "in_dims, or give batch_size."
            )
        self.size = size = sizes[0]
        if sizes != [size] * len(sizes):
            raise self._sizes_differ(batch_size)
        if self.dims and min(self.dims) < 0:
            pairs = zip(self.leaves, self.dims, strict=True)
            self.dims = [dim % len(leaf.shape) if dim < 0 else dim for leaf, dim in pairs]
        if self.stacks and not is_compiling():
            for path, part in self.parts():
                if isinstance(part, Stack):
                    part.path = path

    def _size_of(self, index: int) -> int:
        leaf, dim = self.leaves[index], self.dims[index]
        if isinstance(leaf, Tensor) and not -leaf.dim() <= dim < leaf.dim():
            raise Problem(
                f"has {leaf.dim()} dims, so dim {dim} is out of range. {self.remedy}",
                path=self.path_of(index),
            )
        return int(leaf.size(dim) if isinstance(leaf, Tensor) else leaf.shape[dim])

    def _sizes_differ(self, batch_size: int | None) -> Problem:
        groups: dict[Any, list[str]] = {}
        indices: dict[Any, list[int]] = {}
        for path, part in self.parts():
            if isinstance(part, int):
                size = self._size_of(part)
                groups.setdefault(size, []).append(f"{path} (dim {self.dims[part]})")
                indices.setdefault(size, []).append(part)
        for size, dim, value in self.sized:
            if size not in indices:
                groups.setdefault(size, []).append(f"a {type(value).__name__} (batch dim {dim})")
        if batch_size is not None:
            groups.setdefault(batch_size, []).append("batch_size")
        ranked = sorted(groups, key=lambda size: -len(groups[size]))
        lines = [f"  {size}: {listing(groups[size])}" for size in ranked]
        odd = {index for size in ranked[1:] for index in indices.get(size, ())}
        remedy = "Make them agree, or give None in in_dims to what all examples share."
        if not self.remedy:
            remedy = "Make them agree."
        elif 0 < len(odd) <= 4 and not self.named:
            dims = tuple(self._dims_sharing(layout, odd) for layout in self.args)
            remedy = f"To share the odd ones between examples: in_dims={dims!r}"
        return Problem(
            "\n".join(["the mapped sizes differ.", *lines, remedy]).replace("Ellipsis", "...")
        )

    def _dims_sharing(self, layout: Layout, odd: set[int]) -> Any:
        """The dims of this call, with None for the leaves in `odd`."""
        indices = [part for _, part in walk(layout) if isinstance(part, int)]
        dims = {None if index in odd else self.dims[index] for index in indices}
        if isinstance(layout, int) or len(dims) <= 1:
            return dims.pop() if dims else None
        entries = {key: self._dims_sharing(part, odd) for key, part in layout.children()}
        values = list(entries.values())
        usual = max(values, key=lambda dim: (type(dim) is int, values.count(dim)))
        return {key: dim for key, dim in entries.items() if dim != usual} | {...: usual}


def _is_numbers(value: Any) -> bool:
    """A sequence of numbers, or a mapping of such sequences."""
    if isinstance(value, Mapping):
        return bool(value) and all(type(v) is list and _is_numbers(v) for v in value.values())
    if type(value) in ATOMS or not isinstance(value, Sequence) or hasattr(value, "_fields"):
        return False
    return bool(value) and all(isinstance(item, Number) or _is_numbers(item) for item in value)
