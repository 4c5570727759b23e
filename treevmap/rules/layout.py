"""Ops that change a tensor's shape in place, or address its memory.

Run on the unwrapped tensor, they would change the caller's own tensor or reach other examples.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from treevmap.compat.dispatch import is_in_backward
from treevmap.compat.operators import Op
from treevmap.compat.tensors import is_held_only_by_caller, storage_key
from treevmap.compat.transforms import forward_ad_is_on, is_batched, physical
from treevmap.core.frame import current_frame
from treevmap.core.installs import FACTORS, RULES
from treevmap.core.kernels import override
from treevmap.core.level import Level
from treevmap.core.lines import is_user_file
from treevmap.core.switches import ON_DEMAND, switch_on
from treevmap.factored.tensor import Factored
from treevmap.rules.function_rules import RANKS, channels_last
from treevmap.rules.registry import before_transforms, rule
from treevmap.watch.lookups import change_view

_SQUEEZE = torch.ops.aten.squeeze_.dim
_IN_PLACE_VIEWS = "t_ transpose_ unsqueeze_ squeeze_ squeeze_.dims swapaxes_ swapdims_"


def _refuse(op: Op, what: str, remedy: str) -> None:
    name = op.overloadpacket.__name__
    raise RuntimeError(f'vmap: {name} {what}. {remedy}, or use mode="auto".')


def _inputs() -> Iterator[Tensor]:
    """The inputs of all running maps."""
    frame = current_frame()
    yield from frame.inputs
    level = frame.level
    while level is not None:
        yield from level.outer_inputs
        level = level.outer


def _is_of_members(tensor: Tensor) -> bool:
    level = current_frame().level
    while level is not None and not any(physical(tensor) is physical(t) for t in level.gathered):
        level = level.outer
    return level is not None


def _become(op: Op, tensor: Tensor, view: Tensor) -> Tensor:
    """Make the Python object `tensor` stand for `view`, without changing the unwrapped tensor."""
    if _is_of_members(tensor):
        _refuse(op, "cannot change the shape of a member's own tensor", "Take a view instead")
    change_view(tensor, view)
    return tensor


@before_transforms(*_IN_PLACE_VIEWS.split(), "as_strided_")
@before_transforms("squeeze_.dim", install=FACTORS)
def _change_of_view(op: Op, tensor: Tensor, *args: Any) -> Any:
    """Run an in-place view op, such as `t_`, out of place, and make `tensor` stand for the result.

    A `Factored` needs this too: autograd replays its views, and would miss one made in place.
    """
    is_factored = type(physical(tensor)) is Factored
    if not (is_batched(tensor) or is_factored) or not is_held_only_by_caller(tensor):
        return NotImplemented
    view = getattr(torch.ops.aten, op.overloadpacket.__name__.rstrip("_"))(tensor, *args)
    return _become(op, tensor, view)


@RULES.part
def _see_squeeze() -> None:
    """The `squeeze_.dim` kernel would slow `matmul`, so it is off until Python calls it."""

    def switching(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def squeeze_(*args: Any, **kwargs: Any) -> Tensor:
            if not is_compiling() and (level := current_frame().level) is not None:
                switch_on(ON_DEMAND, level.switched)
            return original(*args, **kwargs)

        return squeeze_

    override(RULES, _SQUEEZE, ON_DEMAND, lambda op, args, _: _change_of_view(op, *args))
    RULES.replace((Tensor, "squeeze_"), switching)


@before_transforms("resize_", "resize_as_")
def _resize(op: Op, tensor: Tensor, shape: Sequence[int] | Tensor, **options: Any) -> Any:
    # Leave torch's internal resizes alone, since it resizes only tensors that it is about to fill.
    # They are told apart by the extra reference that torch holds.
    if not is_batched(tensor) or not is_held_only_by_caller(tensor):
        return NotImplemented
    size = tuple(shape.shape if isinstance(shape, Tensor) else shape)
    if options.get("memory_format") in (None, torch.contiguous_format):
        if size == tensor.shape:
            return tensor
        if not tensor.numel():
            return _become(op, tensor, tensor.new_empty(size))
        is_dense = tensor.is_contiguous() and physical(tensor).is_contiguous()
        if is_dense and math.prod(size) <= tensor.numel():
            return _become(op, tensor, tensor.view(-1)[: math.prod(size)].view(size))
    return _refuse(op, "would reach the memory of other examples", "Reshape, slice or pad instead")


@before_transforms(*[f"set_.source_{s}" for s in ("Tensor", "Tensor_storage_offset")], "set_")
def _set(op: Op, *args: Any) -> Any:
    if any(isinstance(arg, Tensor) and is_batched(arg) for arg in args):
        _refuse(op, "cannot give each example its own storage", "Use copy_")
    return NotImplemented


@before_transforms("as_strided")
def _as_strided(op: Op, tensor: Tensor, size: Any, stride: Any, offset: int | None = None) -> Any:
    """Refuse an explicit offset into a mapped input, unless the code reads `storage_offset`.

    In a loop, an input's examples share one storage, and an offset counts from its start.
    """
    if offset is None or not is_batched(tensor) or is_in_backward() or forward_ad_is_on():
        return NotImplemented
    if storage_key(tensor) in map(storage_key, _inputs()) and not _reads_own_offset():
        _refuse(op, "with an offset would read another example of an input", "Clone it first")
    return NotImplemented


def _reads_own_offset() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None and "storage_offset" in frame.f_code.co_names


# ---------------------------------------------------------------- formats
# Memory formats, which torch can neither read from a mapped tensor nor give to one.


@rule("_to_copy", replaces=True, when=lambda args, kwargs: "memory_format" in kwargs)
def _converted(level: Level, op: Op, tensor: Tensor, **options: Any) -> Any:
    if RANKS.get(options.get("memory_format", torch.preserve_format)) != tensor.dim():
        return NotImplemented
    return channels_last(op(tensor, **(options | {"memory_format": torch.preserve_format})))


@rule("squeeze_", replaces=True)
def _squeeze_in_place(level: Level, op: Op, tensor: Tensor) -> Any:
    """torch's rule also drops the dim of the examples, in a chunk of one."""
    return tensor.squeeze_([*range(tensor.dim())])
