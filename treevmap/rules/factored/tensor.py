"""A tensor that is held as blocks of factors, under vmap's wrapper, where the user never sees it.

It answers the ops in `HANDLERS` from the factors. Any other op builds the dense value, once, and
from then on it and all its views stand for that.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from treevmap.compat.dispatch import WrapperTensor, no_dispatch_modes, written_by
from treevmap.core.events import emit, listeners, running_examples
from treevmap.rules.factored.terms import Block

HANDLERS: dict[Any, Callable[..., Any]] = {}  # they may return NotImplemented


class Product:
    """The memory that a `Factored` and its views share: for each example, its blocks in a row.

    With `is_squared` the entries are squared. With `weights` they are multiplied by those.
    """

    def __init__(
        self,
        blocks: Sequence[Block],
        dtype: torch.dtype,
        is_squared: bool = False,
        weights: Tensor | None = None,
    ) -> None:
        self.blocks, self.dtype, self.is_squared, self.weights = blocks, dtype, is_squared, weights
        self.count, self.device = len(blocks[0].terms[0][1]), blocks[0].terms[0][1].device
        self.widths = [math.prod(block.shape) for block in blocks]
        self.width = sum(self.widths)
        self.values: Tensor | None = None
        self.taken: tuple[int, Tensor] | None = None  # one example's values, which may be written

    def is_linear(self) -> bool:
        return not self.is_squared and self.weights is None

    def dense(self) -> Tensor:
        if self.values is None:
            if listeners:
                emit("dense gradient", running_examples())
            values = side_by_side([block.dense().flatten(1) for block in self.blocks])
            values = values.square_() if self.is_squared else values
            values = values if self.weights is None else values.mul_(self.weights)
            self.values, self.blocks = values.to(self.dtype), ()
            if self.taken is not None:
                self.values[self.taken[0]] = self.taken[1]
        return self.values

    def example(self, index: int) -> Tensor | None:
        """One example's values, built without the others'. Only one index can be taken this way."""
        if self.values is not None or not self.is_linear():
            return None
        if self.taken is None:
            rows = torch.tensor([index], device=self.device)
            parts = [block.picked(rows).flatten() for block in self.blocks]
            self.taken = index, side_by_side(parts).to(self.dtype)
        return self.taken[1] if self.taken[0] == index else None


def side_by_side(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


class Factored(WrapperTensor):
    product: Product

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.dense())

    def dense(self) -> Tensor:
        return self.product.dense().as_strided(self.shape, self.stride(), self.storage_offset())

    def take_layout_of(self, changed: Tensor) -> None:
        """Adopt the shape and strides that an op such as `t_()` gave to the dense value."""
        values, start = self.product.dense(), changed.storage_offset()
        if values.untyped_storage() is not changed.untyped_storage():
            raise RuntimeError("vmap: set_() cannot replace a mapped tensor. Assign a new one.")
        with no_dispatch_modes():
            torch.ops.aten.as_strided_.default(self, changed.shape, changed.stride(), start)

    def row_dim(self) -> int | None:
        """The dim of the examples, if the factors can still answer for all of them."""
        return None if self.product.taken else self.dim_of_examples()

    def dim_of_examples(self) -> int | None:
        """The examples' dim, or None unless the other dims cover each example's entries once."""
        product, reach, found = self.product, 1, None
        if product.values is not None or self.numel() != product.count * product.width:
            return None
        for stride, size, dim in sorted(
            zip(self.stride(), self.shape, range(self.dim()), strict=True)
        ):
            if size > 1 and stride != reach:
                return None
            is_rows = size == product.count and (stride == product.width or size == 1)
            found = dim if is_rows and (found is None or dim < found) else found
            reach *= size
        return found

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, handler = kwargs or {}, HANDLERS.get(op)
        result = NotImplemented if handler is None else handler(op, *args, **kwargs)
        if result is not NotImplemented:
            return result
        result = op(*_densified(args), **{name: _densified(v) for name, v in kwargs.items()})
        written = [tensor for tensor in written_by(op, args, kwargs) if isinstance(tensor, Tensor)]
        if torch.Tag.inplace_view in op.tags and isinstance(args[0], Factored):
            args[0].take_layout_of(result)
        return written[0] if len(written) == 1 and isinstance(result, Tensor) else result


def view_of(
    product: Product, shape: Sequence[int], strides: Sequence[int], offset: int = 0
) -> Factored:
    tensor: Factored = Factored.wrapping(shape, strides, offset, product.dtype, product.device)
    tensor.product = product
    return tensor


def _densified(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [*map(_densified, value)]
    return value.dense() if isinstance(value, Factored) else value


def as_dense(tensor: Tensor) -> Tensor:
    """A plain tensor with the same values and history. It may share their memory."""
    if not isinstance(tensor, Factored):
        return tensor
    dense = tensor.dense()
    return tensor.clone() if tensor.requires_grad else dense  # once dense, a clone is plain
