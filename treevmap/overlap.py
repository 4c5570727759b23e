"""Whether tensors share memory, judged from their strides."""

from typing import Any

from torch import Tensor

from treevmap.internals import physical, storage_key


def overlaps_itself(tensor: Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return tensor.numel() > 0
        reach += stride * (size - 1)
    return False


def _bytes(tensor: Tensor) -> tuple[int, int]:
    start = int(tensor.storage_offset()) * tensor.element_size()
    reach = sum(
        stride * (size - 1) for stride, size in zip(tensor.stride(), tensor.shape, strict=True)
    )
    return start, start + (reach + 1) * tensor.element_size() * (tensor.numel() > 0)


def may_overlap(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one storage cover a common byte. Slices of a row are told apart."""
    a, b = physical(a), physical(b)
    (a_start, a_end), (b_start, b_end) = _bytes(a), _bytes(b)
    if a_end <= b_start or b_end <= a_start:
        return False
    if a.dim() and b.dim() and a.dtype == b.dtype and a.stride(0) == b.stride(0) > 0:
        (a_start, a_end), (b_start, b_end) = _bytes(a[0]), _bytes(b[0])
        if max(a_end, b_end) - min(a_start, b_start) <= a.stride(0) * a.element_size():
            return may_overlap(a[0], b[0])
    return True


def same_rows(a: Tensor, a_dim: int, b: Tensor, b_dim: Any) -> bool:
    """Whether row i of one overlaps no other row than i of the other."""
    if (
        type(b_dim) is not int
        or a.stride(a_dim) * a.element_size() != b.stride(b_dim) * b.element_size()
    ):
        return False
    if a.shape[a_dim] < 2:
        return True
    return not (
        may_overlap(a.narrow(a_dim, 1, a.shape[a_dim] - 1), b.narrow(b_dim, 0, 1))
        or may_overlap(b.narrow(b_dim, 1, b.shape[b_dim] - 1), a.narrow(a_dim, 0, 1))
    )


def shares_memory(a: Any, b: Any) -> bool:
    are_tensors = isinstance(a, Tensor) and isinstance(b, Tensor)
    return are_tensors and storage_key(a) == storage_key(b) is not None and may_overlap(a, b)
