"""Rules that each cover a whole class of ops, for the ops that no other file has a rule for."""

import functools
from typing import Any

import torch
from torch import Tensor

from treevmap.compat.operators import Op, aten_op, decomposed, has_batching_rule, ops_without_rule
from treevmap.compat.tensors import requires_grad
from treevmap.core.errors import Refused
from treevmap.core.installs import RULES
from treevmap.core.level import Level
from treevmap.rules import (  # noqa: F401 - they come first
    attention,
    derivatives,
    embeddings,
    folded,
    foreach,
    indexing,
    layout,
    linalg,
    losses,
    mapped_indices,
    module_hooks,
    products,
    recurrent,
    shared_functions,
    statistics,
    torch_cond,
)
from treevmap.rules.dtypes import promoted
from treevmap.rules.registry import add_rule, rule
from treevmap.watch.storages import tensors_among

# torch has decompositions of these ops, but does not use them under vmap. Others are left out as
# they would be wrong here: `max_unpool2d`'s checks no index, and `isin`'s mishandles NaN.
_DECOMPOSED = """
    _chunk_cat _native_batch_norm_legit_no_training _weight_norm _weight_norm_interface
    _upsample_nearest_exact1d.vec _upsample_nearest_exact2d.vec _upsample_nearest_exact3d.vec
    _upsample_lanczos2d_aa.vec affine_grid_generator_backward binary_cross_entropy_with_logits
    chain_matmul column_stack cummaxmin_backward diagflat fft_ihfft2 fft_ihfftn
    fill_diagonal_ isclose kl_div linalg_cond.p_str linalg_matrix_rank linalg_matrix_rank.tol_tensor
    linalg_pinv.rcond_tensor linalg_tensorsolve lu_solve margin_ranking_loss matrix_exp_backward
    moveaxis.int multilabel_margin_loss norm_except_dim pad_sequence
    stft stft.center subtract.Scalar trace_backward triplet_margin_loss vander
    ctc_loss.IntList ctc_loss.Tensor _fused_rms_norm_backward
"""
# torch has a rule for this op, but it mixes up the examples of nested maps, as in `jacrev`.
_DECOMPOSED_INSTEAD = "_prelu_kernel_backward"
# Pointwise, though not tagged so.
_POINTWISE = (
    "mish_backward infinitely_differentiable_gelu_backward _standard_gamma_grad _dirichlet_grad"
)


def _decomposed(level: Level, op: Op, *args: Any, **kwargs: Any) -> Any:
    return decomposed(op, *args, **kwargs)


def _pointwise(level: Level, op: Op, *args: Any, **kwargs: Any) -> Any:
    """Run a pointwise op, which may be in place, on the rows of all examples at once."""
    is_in_place = _twin_of(op) is not None
    if is_in_place and not level.maps(args[0]):
        return NotImplemented
    ndim = max(tensor.dim() for tensor in tensors_among(args))
    if is_in_place and ndim > args[0].dim():
        return NotImplemented
    values = promoted(args)
    if is_in_place:
        values[0] = args[0]
    for position, value in enumerate(values):
        if level.maps(value):
            rows = level.rows(value)
            padding = ndim - value.dim()
            values[position] = rows[(slice(None), *[None] * padding)] if padding else rows
    result = op(*values, **kwargs)
    return args[0] if is_in_place else level.wrap(result)


def _through_twin(level: Level, op: Op, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Run an in-place op as its out-of-place variant, followed by a copy."""
    twin = _twin_of(op)
    if twin is None or not level.maps(target):
        return NotImplemented
    tensors = tensors_among((target, *args, *kwargs.values()))
    is_recorded = torch.is_grad_enabled() and any(map(requires_grad, tensors))
    # Autograd may save the input, and the copy below overwrites `target`, so pass a clone.
    result = twin(target.clone() if is_recorded else target, *args, **kwargs)
    if result.shape != target.shape:
        raise Refused(
            f"vmap: {op.name()} cannot write a result of shape {list(result.shape)} into a tensor "
            f"of shape {list(target.shape)}. Use the op without the underscore."
        )
    if not torch.can_cast(result.dtype, target.dtype):
        return NotImplemented
    return target.copy_(result)


def _view_and_clone(level: Level, op: Op, *args: Any, **kwargs: Any) -> Any:
    view = _view_behind(op)
    assert view is not None
    views = view(*args, **kwargs)
    if isinstance(views, Tensor):
        return views.clone(memory_format=torch.contiguous_format)
    return [part.clone(memory_format=torch.contiguous_format) for part in views]


@functools.cache
def _twin_of(op: Op) -> Op | None:
    name, dot, overload = op.name().partition(".")
    if not name.endswith("_") or name.endswith("__"):
        return None
    return aten_op(name[:-1] + dot + overload) or aten_op(_TWINS.get(op.name(), "none"))


def _view_behind(op: Op) -> Op | None:
    view = aten_op(op.name().replace("_copy", "")) if torch.Tag.view_copy in op.tags else None
    return view if view is not None and has_batching_rule(view.name()) else None


_TWINS = {
    "aten::floor_divide_.Tensor": "floor_divide",
    "aten::pow_.Tensor": "pow.Tensor_Tensor",
    "aten::float_power_.Tensor": "float_power.Tensor_Tensor",
}

rule(*_DECOMPOSED.split())(_decomposed)
rule(*_DECOMPOSED_INSTEAD.split(), replaces=True)(_decomposed)
rule(*_POINTWISE.split())(_pointwise)


@RULES.part
def _add_rules_by_class() -> None:
    for op in [*ops_without_rule()]:
        if {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view} & {*op.tags}:
            continue
        twin = _twin_of(op)
        if (
            torch.Tag.pointwise in (twin or op).tags
            and torch.Tag.data_dependent_output not in op.tags
        ):
            add_rule(op, _pointwise)
        elif twin is not None and has_batching_rule(twin.name()):
            add_rule(op, _through_twin)
        elif _view_behind(op) is not None:
            add_rule(op, _view_and_clone)
