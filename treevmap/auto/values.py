"""Answers Python when it asks for a mapped tensor's value, or a shape that depends on it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treevmap.auto.context import Context
from treevmap.auto.followers import follow
from treevmap.auto.verdict import stop_at_read
from treevmap.compat.dispatch import no_dispatch_modes, raw_access
from treevmap.compat.operators import BATCHED, Op, aten_op
from treevmap.compat.tensors import requires_grad
from treevmap.compat.transforms import layers, level_of, physical, vmap_levels
from treevmap.containers.protocol import as_is
from treevmap.core.frame import current_frame
from treevmap.core.installs import VALUE_READS
from treevmap.core.kernels import override
from treevmap.factored.tensor import as_dense

TOO_FEW = "too few examples take the same path"


def answer(context: Context, tensor: Tensor, convert: Callable[[Tensor], Tensor] = as_is) -> Any:
    """`convert(tensor).tolist()`, if it is the same for all rows. `convert` is elementwise."""
    number = context.level.number
    if vmap_levels(tensor)[0] != number:
        context.cannot("it reads a value inside an inner vmap")
    if is_random(context, tensor):
        context.refuse_draw()
    rows = convert(as_dense(context.level.rows(_at_level(tensor, number))))
    # If an outer map also batches the values, the run of that map answers the read.
    if vmap_levels(rows) or type(physical(rows)) is not Tensor:
        answered = [_read(row) for row in rows] if not vmap_levels(rows) else rows.tolist()
        with raw_access():
            rows = torch.tensor(answered, dtype=rows.dtype, device="cpu")
    with raw_access(), no_dispatch_modes():
        rows = _on_host(rows)
        if (labels := _labels(rows)) is None:
            return rows[0].tolist()
        is_truth, first = convert is Tensor.bool, rows[0].tolist()
    # Follow only at a branch: after `item()`, the rows are unlikely to agree again.
    if is_truth and follow(context, stop_at_read(TOO_FEW, labels)):
        return first
    split(context, labels)


def _on_host(rows: Tensor) -> Tensor:
    return physical(rows).cpu()


def _at_level(tensor: Tensor, number: int) -> Tensor:
    """`tensor` without the wrappers of inner `grad` transforms."""
    return next(layer for layer in layers(tensor) if level_of(layer) == number)


def _read(row: Tensor) -> Any:
    """The values as Python numbers. A wrapper subclass may support only `item`."""
    return [*map(_read, row)] if row.dim() else row.item()


def is_random(context: Context, tensor: Tensor) -> bool:
    return context.draws is not None and context.draws.is_random(tensor)


def split(context: Context, labels: Tensor) -> Any:
    with raw_access():  # show a checkpoint that the labels are new, and not the user's data
        torch.ops.aten.lift_fresh(labels)
    context.stop(stop_at_read(TOO_FEW, labels))


def _labels(rows: Tensor) -> Tensor | None:
    """A number for each row, equal where the bits are equal. None if all are."""
    if rows.dtype is torch.bool and rows.dim() == 1:
        return rows if 0 < int(rows.count_nonzero()) < len(rows) else None
    bits = rows.resolve_conj().contiguous().view(len(rows), -1).view(torch.uint8)
    if bits.equal(bits[:1].expand_as(bits)):
        return None
    width = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(bits.shape[1])
    return bits.unique(dim=0, return_inverse=True)[1] if width is None else bits.view(width)[:, 0]


# ---------------------------------------------------------------- inside torch's own code


def _agreed(op: Op, args: Any, kwargs: Any) -> Any:
    """The kernel for value reads that no watcher sees: in torch's own code and in TorchScript.

    Only a value on which all rows agree is answered. Otherwise the whole call is made row by row.
    """
    tensor = args[0]
    runs = current_frame().auto_runs
    context = next((run for run in runs if run.level.number == level_of(tensor)), None)
    if context is None or not context.level.is_innermost() or tensor.numel() != 1:
        return NotImplemented
    rows = context.level.rows(tensor).reshape(-1)
    if context.level.is_first_only:  # as in a backward pass through the run's batched part
        return op(rows[0])
    if is_random(context, tensor) or vmap_levels(rows) or type(physical(rows)) is not Tensor:
        return NotImplemented
    if op is not torch.ops.aten.is_nonzero.default and requires_grad(tensor):
        return NotImplemented  # in a loop, torch refuses it for an argument such as `alpha=`
    rows = rows.bool() if op is torch.ops.aten.is_nonzero.default else rows
    with raw_access(), no_dispatch_modes():
        rows = _on_host(rows)
        return rows[0].item() if _labels(rows) is None else NotImplemented


@VALUE_READS.part
def _add_kernels() -> None:
    for op in filter(None, map(aten_op, ("is_nonzero", "item", "_local_scalar_dense"))):
        override(VALUE_READS, op, BATCHED, _agreed)


# ---------------------------------------------------------------- shapes
# Ops whose output shape depends on values. Rows that give the same shape run as one group.


def is_mask(context: Context, value: object) -> bool:
    return context.level.maps(value) and value.dtype is torch.bool and value.dim() > 0  # type: ignore[attr-defined]


def _places(context: Context, mask: Tensor) -> Tensor:
    """The indices at which the flattened `mask` is true."""
    flat = mask.reshape(-1)
    count = answer(context, flat.sum())
    slots = torch.where(flat, flat.cumsum(0) - 1, count)  # false entries go to a spare slot
    numbers = torch.arange(len(flat), device=mask.device)
    return torch.zeros(count + 1, dtype=torch.long, device=mask.device).scatter(0, slots, numbers)[
        :count
    ]


def indices_of(context: Context, mask: Tensor) -> tuple[Tensor, ...]:
    """`mask.nonzero(as_tuple=True)`."""
    places, found = _places(context, mask), []
    for size in mask.shape[:0:-1]:
        found.append(places % max(size, 1))
        places = places // max(size, 1)
    return places, *found[::-1]


def _nonzero(context: Context, func: Any, x: Tensor, *others: Any, **options: Any) -> Any:
    as_tuple = options.pop("as_tuple", func is torch.where)
    if others or options or not context.level.maps(x) or not x.dim():
        return NotImplemented
    indices = indices_of(context, x != 0)
    return indices if as_tuple else torch.stack(indices, 1)


def _masked_select(context: Context, func: Any, x: Tensor, mask: Tensor, **options: Any) -> Any:
    if options or not is_mask(context, mask):
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[_places(context, mask)]


def _unique(context: Context, func: Any, x: Tensor, **options: Any) -> Any:
    if options.get("dim") is not None or not context.level.maps(x) or not x.numel():
        return NotImplemented
    if x.is_floating_point() and requires_grad(x):  # `unique` has no derivative
        return NotImplemented
    flat = x.reshape(-1)
    ordered, order = (flat, None) if "consecutive" in func.__name__ else flat.sort()
    is_first = torch.cat(
        [torch.ones_like(ordered[:1], dtype=torch.bool), ordered[1:] != ordered[:-1]]
    )
    starts = _places(context, is_first)
    results = [ordered[starts]]
    if options.get("return_inverse"):
        numbers = is_first.cumsum(0) - 1
        results.append(
            (numbers if order is None else numbers.scatter(0, order, numbers)).reshape(x.shape)
        )
    if options.get("return_counts"):
        results.append(torch.cat([starts[1:], starts.new_full((1,), len(flat))]) - starts)
    return tuple(results) if len(results) > 1 else results[0]


DYNAMIC: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.nonzero, Tensor.nonzero, torch.argwhere, Tensor.argwhere), _nonzero),
    torch.where: _nonzero,
    **dict.fromkeys((torch.masked_select, Tensor.masked_select), _masked_select),
    **dict.fromkeys((torch.unique, Tensor.unique), _unique),
    **dict.fromkeys((torch.unique_consecutive, Tensor.unique_consecutive), _unique),
}
