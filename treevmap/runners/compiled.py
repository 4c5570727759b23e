"""`compile=`: compiles the body of one chunk. The loop over chunks stays in Python."""

import collections
import itertools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from treevmap.chunks.reductions import Partial, condense
from treevmap.chunks.split import borrow, give_back
from treevmap.errors import Problem
from treevmap.internals import dynamo_is_waiting, storage_key
from treevmap.options import Options
from treevmap.runners.vectorized import split_rows, vectorize
from treevmap.tree.inputs import Batch
from treevmap.tree.outputs import Unsplit
from treevmap.tree.piece import Piece

_numbers = itertools.count()


def _body(options: Options, batch: Batch, tensors: list[Tensor], size: int) -> Piece:
    if not is_compiling() and dynamo_is_waiting():
        piece: Piece = torch.compiler.disable(_body)(options, batch, tensors, size)
        return piece
    if tensors:  # a size read from a shape can become symbolic
        size = tensors[0].shape[batch.dims[0]]
    try:
        return condense(vectorize(options, batch, tensors, size))
    except Problem:  # a graph break in a try block makes Dynamo give up this whole frame
        raise


def compile_body(compiler: Callable[[Any], Any]) -> Callable[..., Piece]:
    # Dynamo counts recompilations per code object, so each mapped function gets its own.
    name = f"chunk_{next(_numbers)}"
    code = _body.__code__.replace(co_name=name, co_qualname=name)
    body: Callable[..., Piece] = compiler(FunctionType(code, _body.__globals__, name))
    return body


def _copy(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.clone()
    if type(leaf) is Partial:
        return Partial((_copy(leaf.state[0]), _copy(leaf.state[1])), leaf.dtype)
    if type(leaf) is Unsplit:
        leaf.leaves = [tensor.clone() for tensor in leaf.leaves]
    return leaf


def _is_standard(tensor: Tensor) -> bool:
    return tensor.stride() == torch.empty(tensor.shape, device="meta").stride()


def run_compiled(
    body: Callable[..., Piece],
    options: Options,
    batch: Batch,
    tensors: list[Tensor],
    rows: Sequence[int],
) -> Piece:
    # Strides that depend on the whole batch, and the bases of views, would cause recompilation.
    inputs = list(tensors)
    owners = collections.Counter(map(storage_key, tensors))  # copies would part aliases
    lent = [i for i, t in enumerate(tensors) if owners[storage_key(t)] == 1 and not _is_standard(t)]
    loans = borrow(tensors, batch.dims, range(len(rows)), inputs, lent)
    inputs = [tensor if tensor.requires_grad else tensor.detach() for tensor in inputs]
    piece = body(options, batch, inputs, 0 if inputs else len(rows))
    give_back(batch, loans)
    # CUDA graphs reuse their output buffers on the next run.
    piece.leaves = [_copy(leaf) for leaf in piece.leaves]
    return split_rows(piece, rows)
