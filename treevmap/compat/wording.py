"""Recognizes torch's errors by their wording or traceback, as they have no classes of their own."""

import traceback
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

_NEEDS_STORAGE = ("have storage", "autograd.Function", "Batching rule not implemented")
_REFUSALS = (
    *("vmap", "functorch", "batched tensor", "BatchedTensor"),
    "doesn't match the broadcast shape",
)
_SHORTAGES = (
    *("can't allocate memory", "DefaultCPUAllocator: not enough memory", "bad_alloc"),  # hosts
    *("CUDA error: out of memory", "HIP error: out of memory", "driver error: out of memory"),
    *("_ALLOC_FAILED", "_ALLOCATION_FAILED"),  # cuBLAS, cuDNN, cuFFT and their kin
    "FIND was unable to find an engine",  # cuDNN, when no algorithm's workspace fits
    *("MPS backend out of memory", "Invalid buffer size", "OUT_OF_DEVICE_MEMORY"),
)


def forbids_draws(error: BaseException) -> bool:
    return "randomness error mode" in str(error)


def has_escaped_tensor(error: BaseException) -> bool:
    return any(
        phrase in str(error) for phrase in ("may have escaped", "escaped?", "batched == nullptr")
    )


def reads_a_truth_value(error: BaseException) -> bool:
    return "data-dependent control flow" in str(error)


def needs_storage(error: BaseException) -> bool:
    return any(phrase in str(error) for phrase in _NEEDS_STORAGE)


def is_refusal_of_vmap(error: BaseException) -> bool:
    return any(phrase in str(error) for phrase in _REFUSALS)


def mixes_devices(error: BaseException) -> bool:
    return "Expected all tensors to be on the same device" in str(error)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in _SHORTAGES)


def saves_inference_tensor(error: BaseException) -> bool:
    return "inference tensor" in str(error).lower()


def is_refusal_of_grad(error: BaseException) -> bool:
    """Whether `error` is about something that `torch.func.grad` refuses in any mode."""
    phrases = ("support saved tensor hooks", "requires_grad_() inside of a functorch")
    return any(phrase in str(error) for phrase in phrases)


def needs_setup_context(error: BaseException) -> bool:
    return "must override the setup_context" in str(error)


def writes_to_capture(error: BaseException) -> bool:
    return any(text in str(error) for text in ("mutate a captured Tensor", "Batch norm got"))


def is_about_tensors(error: BaseException) -> bool:
    """Tells torch's `IndexError`, `ValueError` or `TypeError` from those of lists and numbers."""
    phrases = ("tensor", "out of bounds", "out of range in self", "dimension", "vmap")
    return any(phrase in str(error).lower() for phrase in phrases)


def may_depend_on_values(error: BaseException) -> bool:
    """False for an error about shapes or dtypes, which are the same for all examples."""
    text, phrases = str(error).lower(), ("shape", "size", "dimension", "dtype", "not implemented")
    is_of_range = any(phrase in text for phrase in ("out of bounds", "constraint", "support"))
    return is_of_range or not any(phrase in text for phrase in phrases)


# ---------------------------------------------------------------- validation
# Recovers the details of a distribution's failed check of its values.

_CHECKS = (Distribution.__init__.__code__, Distribution._validate_sample.__code__)


class FailedCheck(NamedTuple):
    subject: str  # such as "the parameter loc of Normal"
    constraint: object
    value: Tensor
    valid: Tensor


def failed_check(error: BaseException) -> FailedCheck | None:
    """Read the failed check behind `error` from the locals of its frame. None if there is none.

    `error` is either the check's own, or was raised while the check formatted its message.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for check, callee in zip(frames, [*frames[1:], None], strict=True):
        if check.f_code not in _CHECKS or "valid" not in (found := check.f_locals):
            continue
        # The check raised, or its message did: nothing else in it calls `__format__` or `__repr__`.
        if callee is None or callee.f_code.co_name in ("__format__", "__repr__"):
            subject = f"the parameter {found['param']}" if "param" in found else "a sample"
            constraint = found.get("constraint", found.get("support"))
            owner = type(found["self"]).__name__
            return FailedCheck(f"{subject} of {owner}", constraint, found["value"], found["valid"])
    return None
