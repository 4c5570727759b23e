"""A tensor that is held as factors, under vmap's wrapper, where the user never sees it.

The ops in `HANDLERS` are computed from the factors. Any other op builds the dense value, once. From
then on, the tensor and all its views use that dense value.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treevmap.compat.dispatch import (
    WrapperTensor,
    no_autocast,
    no_dispatch_modes,
    raw_access,
    written_by,
)
from treevmap.core.events import Cause, timed
from treevmap.core.frame import current_frame
from treevmap.factored.forms import Form, Network, Part, add_sum, picked, values_of
from treevmap.factored.layout import NoFactors, in_memory, strides_for, viewed
from treevmap.factored.terms import Full

_STAY_FACTORED = "Project, contract or reduce the gradient before any other use."
HANDLERS: dict[Any, Callable[..., Any]] = {}  # they may raise `NoFactors`


class Joined(NamedTuple):
    """Matrices side by side, as `cat` gives them. Each is contiguous, and may be a `Factored`."""

    pieces: Sequence[Tensor]


class Product:
    """The storage that a `Factored` and its views share. Its `Form` is flat, in memory order."""

    def __init__(self, content: Form | Joined | None, size: int, dtype: torch.dtype) -> None:
        self.content = content
        self.size, self.dtype = size, dtype
        self.is_shared = True  # whether other products may hold its blocks too
        self.values: Tensor | None = None
        # The index and values of an example that was built alone. The user may write to them.
        self.taken: tuple[int, Tensor] | None = None

    def dense(self) -> Tensor:
        if self.values is None:
            size = (
                f"a gradient is built in full, as {self.size * self.dtype.itemsize / 2**20:.3g} MiB"
            )
            with timed("dense gradient", Cause("", size, _STAY_FACTORED)):
                self.values, self.content = _memory(self._built().to(self.dtype)), None
            if self.taken is not None:
                index, values = self.taken
                self.values.view(-1, len(values))[index] = values
        return self.values

    def _built(self) -> Tensor:
        content = self.content
        if isinstance(content, Joined):
            return torch.cat([*map(as_dense, content.pieces)], 1)
        assert isinstance(content, Form)
        term = content.blocks[0].value.terms[0]
        if type(term) is Full and not self.is_shared:
            return term.right
        return values_of(content, (), self.dtype)

    def example(self, index: int, count: int) -> Tensor:
        """One example's values, built without the others'. Only one index can be taken this way."""
        if self.taken is None and isinstance(self.content, Form):
            shape = (count, self.size // count)
            form = seen(self.content, shape, strides_for(shape))
            rows = torch.tensor([index], device=form.blocks[0].value.device)
            self.taken = index, _memory(values_of(picked(form, 0, rows), (), self.dtype))
        if self.values is not None or self.taken is None or self.taken[0] != index:
            raise NoFactors
        return self.taken[1]


def _memory(values: Tensor) -> Tensor:
    """Flatten `values` into a normal tensor, even if it is an inference tensor.

    Autograd refuses an inference tensor as a view of a normal one.
    """
    values = values.contiguous().view(-1)
    if not values.is_inference():
        return values
    with no_dispatch_modes(), torch.inference_mode(False):
        empty = torch.empty(0, dtype=values.dtype, device=values.device)
        return empty.set_(values.untyped_storage(), values.storage_offset(), values.shape, (1,))


def seen(form: Form, shape: Sequence[int], strides: Sequence[int]) -> Form:
    """The form of the view with `shape` and `strides`, given the flat `form` of its storage."""
    return form.mapped(lambda part: Part(part.value, viewed(part.dims[0], shape, strides)))


class Factored(WrapperTensor):
    product: Product

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.dense())

    def dense(self) -> Tensor:
        return self.product.dense().as_strided(self.shape, self.stride(), self.storage_offset())

    def content(self) -> Form | Joined | None:
        """The factors or values that it holds, unless the user may have written to its memory."""
        return self.product.content if self.product.taken is None else None

    def form(self) -> Form:
        if not isinstance(content := self.content(), Form):
            raise NoFactors
        self.product.is_shared = True
        return seen(content, self.shape, self.stride())

    def take_layout_of(self, changed: Tensor) -> None:
        """Adopt the shape and strides that an op such as `t_()` gave to the dense value."""
        values, start = self.product.dense(), changed.storage_offset()
        if values.untyped_storage() is not changed.untyped_storage():
            raise RuntimeError("vmap: set_() cannot replace a mapped tensor. Assign a new one.")
        with no_dispatch_modes():
            torch.ops.aten.as_strided_.default(self, changed.shape, changed.stride(), start)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, handler = kwargs or {}, HANDLERS.get(op)
        if handler is not None and all(kind is Factored for kind in types):
            try:
                with no_autocast():
                    result = handler(op, *args, **kwargs)
                # Outside all maps, as in a later backward pass, a new `Factored` could become a
                # user's `.grad`. So return its dense value there.
                is_exposed = type(result) is Factored and current_frame().level is None
                if not is_exposed or op.is_view or result is args[0]:
                    return result
                return result.dense()
            except NoFactors:
                pass
        if handler is None and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result  # below autograd, torch does not decompose composite ops for us
        result = op(*_densified(args), **{name: _densified(v) for name, v in kwargs.items()})
        written = [tensor for tensor in written_by(op, args, kwargs) if isinstance(tensor, Tensor)]
        if torch.Tag.inplace_view in op.tags and isinstance(args[0], Factored):
            args[0].take_layout_of(result)
        return written[0] if len(written) == 1 and isinstance(result, Tensor) else result


def view_of(
    product: Product,
    shape: Sequence[int],
    strides: Sequence[int],
    device: torch.device,
    offset: int = 0,
) -> Factored:
    tensor: Factored = Factored.wrapping(shape, strides, offset, product.dtype, device)
    tensor.product = product
    return tensor


def stored(form: Form, order: Sequence[int] | None) -> Form:
    """The inverse of `seen`, for dims that lie in memory in this `order`."""
    return form.mapped(lambda part: Part(part.value, (in_memory(part.dims, order),)))


def factored(
    form: Form, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None
) -> Factored:
    device = form.blocks[0].value.device
    is_product = len(form.blocks) > 1 or form.scales or form.weights
    if may_overflow(form, dtype) or (is_product and dtype is torch.float64 and form.is_extreme()):
        raise NoFactors
    product = Product(form := stored(form, order), math.prod(shape), dtype)
    if is_product or len(form.blocks[0].dims[0]) > 1:
        Network(form)  # raise `NoFactors` now if the dense value could not be built later
    return view_of(product, shape, strides_for(tuple(shape), order), device)


def may_overflow(form: Form, dtype: torch.dtype) -> bool:
    """Whether a float16 value could overflow. Loss scaling needs the same overflows as a loop."""
    if dtype is not torch.float16 or form.blocks[0].value.device.type == "meta":
        return False
    return not form.peak() < torch.finfo(dtype).max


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


# ---------------------------------------------------------------- totals
# Sums over the examples that go from the factors straight into a running total.


class _Sum(Product):
    def __init__(self, rows: Factored, dtype: torch.dtype) -> None:
        super().__init__(None, rows.shape[1:].numel(), dtype)
        self.rows: Form | None = rows.form()

    def dense(self) -> Tensor:
        if self.values is None:
            assert self.rows is not None
            with raw_access(), no_autocast():
                self.values, self.rows = values_of(self.rows, [0], self.dtype).reshape(-1), None
        return self.values


def lazy_sum(rows: Tensor, dtype: torch.dtype | None) -> Tensor:
    """`rows.sum(0)`. If they are factored, it is computed only once it is used."""
    if type(rows) is Factored and not rows.requires_grad and isinstance(rows.content(), Form):
        try:
            Network(rows.form())  # raise `NoFactors` now if the sum could not be built later
            total = _Sum(rows, dtype or rows.dtype)
            return view_of(total, rows.shape[1:], strides_for(rows.shape[1:]), rows.device)
        except NoFactors:
            pass
    return rows.sum(0, dtype=dtype)


def add_into(total: Tensor, addend: Tensor) -> Tensor:
    """`total.add_(addend)`. An `addend` from `lazy_sum` is added straight from its factors."""
    product = addend.product if type(addend) is Factored else None
    with no_autocast():
        is_done = type(product) is _Sum and product.rows and add_sum(product.rows, total)
    return total if is_done else total.add_(addend)
