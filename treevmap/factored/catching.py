"""Makes one op give a `Factored` in place of its dense result."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from treevmap.compat.dispatch import DispatchMode, no_autocast
from treevmap.compat.replaceable import ARGUMENTS_OF_VMAP_RULE
from treevmap.compat.tensors import reshaped
from treevmap.compat.transforms import all_rows, current_level, is_wrapped, wrap_at
from treevmap.core.frame import current_frame
from treevmap.core.installs import RULES
from treevmap.core.kernels import below_this_level
from treevmap.core.level import level_numbered
from treevmap.factored import handlers  # noqa: F401 - fills the table
from treevmap.factored.forms import Form, Part
from treevmap.factored.layout import strides_for
from treevmap.factored.tensor import Factored, Product, as_dense, may_overflow, view_of
from treevmap.factored.terms import MatrixSum
from treevmap.watch.storages import map_tensors


def is_factoring() -> bool:
    return current_frame().is_factoring


def can_factor() -> bool:
    """Whether a batching rule may return a `Factored`.

    Every running transform must be one of our maps, so that all results leave through our code.
    """
    frame, numbers = current_frame(), range(1, (current_level() or 0) + 1)
    return frame.is_factoring and frame.recorder is None and all(map(level_numbered, numbers))


class ExampleDim:
    """The examples of all maps that batch any of `tensors`, along one dim."""

    def __init__(self, *tensors: Tensor) -> None:
        sizes = [pair for t in filter(is_wrapped, tensors) for pair in all_rows(t)[0].items()]
        self.sizes = dict(sorted(sizes))
        self.count = math.prod(self.sizes.values())

    def rows(self, tensor: Tensor) -> Tensor:
        own, rows = all_rows(tensor) if is_wrapped(tensor) else ({}, tensor)
        if own == self.sizes:
            return rows.flatten(0, len(own) - 1)
        rows = rows[tuple(slice(None) if level in own else None for level in self.sizes)]
        return rows.expand(*self.sizes.values(), *tensor.shape).flatten(0, len(self.sizes) - 1)

    def wrap(self, rows: Tensor, shape: Sequence[int]) -> Tensor:
        if rows.shape != (whole := (*self.sizes.values(), *shape)):
            rows = reshaped(rows, whole)
        for level in self.sizes:
            rows = wrap_at(rows, 0, level)
        return rows


class _Catch(DispatchMode):
    """Returns a `Factored` for `op`. It acts below autograd, so the op is recorded as usual."""

    def __init__(self, op: Any, shape: Sequence[int], block_of: Callable[..., MatrixSum]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.op, self.shape, self.block_of = op, tuple(shape), block_of

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is not self.op or any(issubclass(cls, Factored) for cls in types):
            return op(*args, **kwargs or {})
        size, like = math.prod(self.shape), args[0]
        form = Form((Part(self.block_of(*args), (((size, 1),),)),))
        product = Product(form, size, like.dtype)
        # For float16, `may_overflow` normalizes the terms in place. Marking the product as shared
        # keeps `dense` from returning a term's tensor without its scale.
        product.is_shared = like.dtype is torch.float16
        if may_overflow(form, like.dtype):
            return product.dense().view(self.shape)
        return view_of(product, self.shape, strides_for(self.shape), like.device)


def caught(
    op: Any, args: Sequence[Any], shape: Sequence[int], block_of: Callable[..., MatrixSum]
) -> Tensor:
    """Run `op(*args)`, but return a `Factored` of `shape` that holds `block_of(*args)`."""

    def run() -> Any:
        with no_autocast(), _Catch(op, shape, block_of):  # autocast has cast `args` already
            return op(*args)

    return below_this_level(run, args[0])


@RULES.part
def _hide_from_users() -> None:
    """Give dense tensors to the vmap rule of a Function or custom op, which sees unwrapped ones."""

    def densifying(unwrap: Callable[..., Any]) -> Callable[..., Any]:
        def unwrapped(*args: Any) -> Any:
            values, dims = unwrap(*args)
            return map_tensors(as_dense, values), dims

        return unwrapped

    RULES.replace(ARGUMENTS_OF_VMAP_RULE, densifying)
