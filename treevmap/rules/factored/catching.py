"""Makes one op give a `Factored` in place of its dense result."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from treevmap.compat.dispatch import DispatchMode, no_autocast
from treevmap.rules.factored import handlers  # noqa: F401 - fills the table
from treevmap.rules.factored.tensor import Factored, Product, view_of
from treevmap.rules.factored.terms import Block
from treevmap.runtime.frame import current_frame
from treevmap.runtime.kernels import below_this_level


def is_factoring() -> bool:
    return current_frame().is_factoring


class _Catch(DispatchMode):
    """Returns a `Factored` for `op`. It acts below autograd, so the op is recorded as usual."""

    def __init__(self, op: Any, shape: Sequence[int], block_of: Callable[..., Block]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.op, self.shape, self.block_of = op, shape, block_of

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is not self.op or any(issubclass(cls, Factored) for cls in types):
            return op(*args, **kwargs or {})
        strides = [torch.Size(self.shape[dim + 1 :]).numel() for dim in range(len(self.shape))]
        return view_of(Product([self.block_of(*args)], args[0].dtype), self.shape, strides)


def caught(
    op: Any, args: Sequence[Any], shape: Sequence[int], block_of: Callable[..., Block]
) -> Tensor:
    """`op(*args)`, which has `shape`, held as `block_of(*args)`."""

    def run() -> Any:
        with no_autocast(), _Catch(op, shape, block_of):  # autocast has cast `args` already
            return op(*args)

    return below_this_level(run, args[0])
