"""Loops over the rows for one torch call that cannot be batched. The rest stays vectorized."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from treevmap.auto.context import Context
from treevmap.auto.values import is_random, split
from treevmap.compat.dispatch import raw_access
from treevmap.compat.graph import next_node_number
from treevmap.compat.tensors import is_dense, storage_key
from treevmap.compat.wording import is_out_of_memory
from treevmap.core.events import Cause, timed
from treevmap.core.frame import refuse_recording
from treevmap.rules.shared_functions import has_linear_backward
from treevmap.watch.draws import DrawPolicy
from treevmap.watch.journal import TensorJournal
from treevmap.watch.storages import map_tensors, storages_among, tensors_among

_IN_TORCH_OPS = "Write it in torch's ops, or use treevmap.kernel with fold."


def call_per_row(
    context: Context, reason: str, func: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    level = context.level
    mapped = {id(t): t for t in tensors_among((*args, *kwargs.values())) if level.maps(t)}
    if not level.is_innermost() or context.takes_slow_path():
        context.cannot(reason)
    refuse_recording("it makes a call there for each example")
    with timed("hidden loop", Cause("", reason, _IN_TORCH_OPS)), level.lifted():
        columns = {key: level.rows(tensor).unbind() for key, tensor in mapped.items()}
        results, drew = _results(context, reason, func, (args, kwargs), columns)
    kinds = [*map(_kind, results)]
    if any(kind != kinds[0] for kind in kinds):
        if drew or any(is_random(context, tensor) for tensor in mapped.values()):
            context.refuse_draw()
        numbers: dict[Hashable, int] = {}
        with raw_access():
            labels = torch.tensor(
                [numbers.setdefault(k, len(numbers)) for k in kinds], device="cpu"
            )
        split(context, labels)
    if isinstance(results[0], Exception) and len({*map(str, results)}) == 1:
        raise results.pop() from None  # every example raises this, so the function may catch it
    if isinstance(results[0], Exception) or not _can_join(results[0]):
        context.cannot(reason)
    if not mapped and not drew and len(results) == 1:
        return results[0]
    result = _joined(context, results)
    given = storages_among((*args, *kwargs.values()))
    for tensor, first in zip(tensors_among([result]), tensors_among(results[:1]), strict=True):
        if storage_key(first) in given:  # the loop has a view here
            level.set_first_row(tensor, first)  # in case the run drops to its first row later
            context.memory.freeze([tensor, first], context.position)
    return result


def _results(
    context: Context, reason: str, func: Any, given: Any, columns: dict[int, Any]
) -> tuple[list[Any], bool]:
    """What the call returns or raises for each row, and whether it draws."""
    randomness, results = context.program.randomness, []
    args, kwargs = given
    is_flat = not kwargs and not any(isinstance(arg, (list, tuple, dict, slice)) for arg in args)

    def call(row: int) -> Any:
        try:
            if is_flat:
                return func(*[columns[id(a)][row] if id(a) in columns else a for a in args])
            row_args, keywords = map_tensors(
                lambda t: columns[id(t)][row] if id(t) in columns else t, given
            )
            return func(*row_args, **keywords)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return error.with_traceback(None)

    first_node = next_node_number()
    # If the call writes to anything but its own results, stop, to keep the loop's order of writes.
    with DrawPolicy(randomness, must_repeat=not columns) as draws:
        with TensorJournal() as journal:
            results.append(call(0))
        if journal.log.writes:
            journal.log.writes.undo()
            draws.rewind()
            context.cannot(reason)
        drew = bool(draws.moved())
        differs = bool(columns) or (drew and randomness == "different")
        is_shared = not differs and has_linear_backward(tensors_among(results), first_node)
        for row in range(1, 1 if is_shared else context.level.size):
            if drew:
                draws.start_run()
            results.append(call(row))
    return results, drew and randomness == "different"


def _kind(result: Any) -> Any:
    """A key that is equal for rows whose results can stay in one batch."""
    if isinstance(result, Tensor):
        return result.shape, result.dtype, result.device, result.requires_grad
    if isinstance(result, (list, tuple)):
        return tuple(map(_kind, result))
    return result if type(result) in _VALUES else type(result)


_VALUES = (type(None), bool, int, float, complex, str, torch.dtype)


def _can_join(result: Any) -> bool:
    if isinstance(result, (list, tuple)):
        return all(map(_can_join, result))
    return is_dense(result) if isinstance(result, Tensor) else type(result) in _VALUES


def _joined(context: Context, results: Sequence[Any]) -> Any:
    first = results[0]
    if isinstance(first, Tensor):
        return context.level.wrap(torch.stack(list(results)), 0)
    if not isinstance(first, (list, tuple)) or type(first) is torch.Size:
        return first
    items = [_joined(context, column) for column in zip(*results, strict=True)]
    return getattr(type(first), "_make", type(first))(items)
