"""The one test of whether tensors were written to."""

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, UntypedStorage

from treevmap.compat.dispatch import raw_access
from treevmap.compat.tensors import is_dense, requires_grad, storage_key, version
from treevmap.compat.transforms import physical
from treevmap.containers.equality import any_differs, same_values

# For each storage, the number of writes that torch's version counter may have missed.
_updates: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()


def count_write(tensor: Tensor) -> None:
    """Tell every `WriteTracker` of a write that torch's version counter may miss."""
    if storage_key(tensor) is not None:
        storage = physical(tensor).untyped_storage()
        _updates[storage] = _updates.get(storage, 0) + 1


def _write_count(tensor: Tensor) -> int | None:
    count = version(tensor)
    if count is None or storage_key(tensor) is None:
        return count
    return count + _updates.get(physical(tensor).untyped_storage(), 0)


class WriteTracker:
    """Tells which of `tensors` are written to from now on.

    With `by_value` it also sees the writes that nobody counts, as through `.data` or NumPy, at
    the price of a copy and a device sync.
    """

    __slots__ = ("counts", "tensors", "values")

    def __init__(self, tensors: Sequence[Tensor], by_value: bool = False) -> None:
        self.tensors = tensors
        self.counts = [*map(_write_count, tensors)]
        self.values: list[Tensor] = []
        if by_value:
            with raw_access():
                self.values = [physical(tensor).clone() for tensor in tensors]

    def _is_counted_as_written(self, index: int) -> bool:
        """Where no count exists, as in a trace, assume a write unless the tensor requires grad."""
        tensor, count = self.tensors[index], self.counts[index]
        if count is None and not self.values:
            return not requires_grad(tensor)
        return _write_count(tensor) != count

    def _differs(self, index: int) -> bool | Tensor:
        if not self.values:
            return False
        with raw_access():
            before, now = self.values[index], physical(self.tensors[index])
            is_far = not (now.is_cpu or now.is_meta) and is_dense(now) and before.shape == now.shape
            return any_differs(before, now) if is_far else not same_values(before, now)

    def was_written(self, index: int) -> bool:
        return self._is_counted_as_written(index) or bool(self._differs(index))

    def written(self) -> list[Tensor]:
        """The tensors that are known to have been written to."""
        known = [i for i, count in enumerate(self.counts) if count is not None or self.values]
        return [self.tensors[index] for index in known if self.was_written(index)]


def were_written(trackers: Sequence[WriteTracker]) -> list[bool]:
    """`was_written(0)` of each tracker, with only one sync for each device."""
    answers = [t._is_counted_as_written(0) or t._differs(0) for t in trackers]
    far = {index: answer for index, answer in enumerate(answers) if isinstance(answer, Tensor)}
    for device in {answer.device for answer in far.values()}:
        indices = [index for index, answer in far.items() if answer.device == device]
        with raw_access():
            values = torch.stack([far[index] for index in indices]).tolist()
        for index, value in zip(indices, values, strict=True):
            answers[index] = value
    return [*map(bool, answers)]


def countable(copy: Callable[[], Tensor]) -> Tensor:
    """Call `copy` outside inference mode, since inference tensors do not count their writes."""
    if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
        return copy()
    with torch.inference_mode(False), torch.no_grad():
        return copy()
