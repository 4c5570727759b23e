"""Sums over the examples that go from the factors straight into a running total."""

import torch
from torch import Tensor

from treevmap.compat.dispatch import no_autocast, raw_access
from treevmap.rules.factored.forms import Form, Network, add_sum, values_of
from treevmap.rules.factored.layout import NoFactors, strides_for
from treevmap.rules.factored.tensor import Factored, Product, view_of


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
            Network(rows.form())  # it raises now if the sum could not be built later
            total = _Sum(rows, dtype or rows.dtype)
            return view_of(total, rows.shape[1:], strides_for(rows.shape[1:]), rows.device)
        except NoFactors:
            pass
    return rows.sum(0, dtype=dtype)


def add_into(total: Tensor, addend: Tensor) -> Tensor:
    """`total.add_(addend)`, where that may come from `lazy_sum`."""
    product = addend.product if type(addend) is Factored else None
    with no_autocast():
        is_done = type(product) is _Sum and product.rows and add_sum(product.rows, total)
    return total if is_done else total.add_(addend)
