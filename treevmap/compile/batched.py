"""Runs a block without control flow under vmap: op by op, or through a compiler."""

import functools
import itertools
import types
from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.compiler import is_compiling

from treevmap.compat.operators import Op, has_batching_rule, has_one_result, is_composite
from treevmap.compat.tracing import for_any_size, is_failure_of_compiler
from treevmap.compile.ir import Block, Instruction, can_fail, filled_in
from treevmap.compile.replay import NotRecordable, replay
from treevmap.core.errors import LoopFallbackWarning, first_sentence
from treevmap.core.frame import frame_with
from treevmap.core.installs import RULES
from treevmap.core.kernels import mark_trace
from treevmap.core.level import Level, TracedLevel
from treevmap.core.lines import warn_user
from treevmap.core.switches import ON_DEMAND, switched_off

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]
_numbers = itertools.count()
_failed: set[tuple[Compiler, Block]] = set()  # not retried, as each failed compilation is slow


class Batched(NamedTuple):
    """A tensor with the examples along dim 0, or one that they all share."""

    tensor: Tensor
    has_rows: bool

    def rows(self, count: int) -> Tensor:
        return self.tensor if self.has_rows else self.tensor.expand(count, *self.tensor.shape)

    def take(self, rows: Tensor) -> "Batched":
        if not self.has_rows:
            return self
        return Batched(self.tensor.index_select(0, rows.to(self.tensor.device)), True)

    def narrow(self, start: int, count: int) -> "Batched":
        return Batched(self.tensor.narrow(0, start, count), True) if self.has_rows else self

    def unbind(self) -> "list[Batched]":
        """Unbind along each example's own dim 0, not the batch dim."""
        return [Batched(step, self.has_rows) for step in self.tensor.unbind(int(self.has_rows))]


def _mapped(level: Level, run: Callable[..., Any], inputs: Sequence[Any]) -> list[Batched]:
    with level.opened() as level.number:
        if level.is_traced:
            mark_trace()
        results = run(*[level.wrap_all([x], [0])[0] if has_rows else x for x, has_rows in inputs])
        return [Batched(*_rows_first(*level.unwrap(result))) for result in results]


def _rows_first(tensor: Tensor, dim: int | None) -> tuple[Tensor, bool]:
    return (tensor.movedim(dim, 0) if dim else tensor), dim is not None


@functools.lru_cache(256)
def _check_rules(block: Block) -> None:
    """Check that vmap can batch the ops: one example's run may pick a kernel that vmap avoids."""
    for op in (instruction.op for instruction in block.instructions):
        if type(op) is Op and "rnn" in op.name() and not has_batching_rule(op.name()):
            raise NotRecordable(f"torch cannot vectorize {op}")


def by_torch(block: Block, inputs: Sequence[Batched], count: int) -> list[Batched]:
    _check_rules(block)
    with frame_with(
        has_default_dtypes=_has_default_dtypes(block), is_undemanding=_is_undemanding(block)
    ):
        return _mapped(Level(count, "error"), lambda *tensors: replay(block, tensors), inputs)


@functools.lru_cache(256)
def _has_default_dtypes(block: Block) -> bool:
    variables = [*block.inputs, *[var for step in block.instructions for var in step.outputs]]
    return len({kind.dtype for kind in block.types_of(variables)} - {torch.bool, torch.int64}) < 2


@functools.lru_cache(256)
def _is_undemanding(block: Block) -> bool:
    ops = (step.op for step in block.instructions if type(step.op) is Op)
    return not any((op, ON_DEMAND) in RULES.handlers for op in ops)


def is_for_compiler(instruction: Instruction, block: Block) -> bool:
    """Whether to give the op to the compiler.

    Compiled code may crash on a bad index, and lacks our dtype rules for 0-dim operands.
    """
    op, operands = instruction.op, block.types_of(instruction.inputs())
    if type(op) is not Op or can_fail(instruction, block) or "rnn" in op.name():
        return False
    is_narrow = any(t.dtype.itemsize < 4 and t.dtype is not torch.bool for t in operands)
    is_known = op.namespace == "aten" or has_batching_rule(op.name()) or is_composite(op)
    return is_known and not (is_narrow and any(not kind.shape for kind in operands))


def _body(graph: fx.GraphModule, anchor: Tensor, inputs: Sequence[Any]) -> list[Batched]:
    level = (TracedLevel if is_compiling() else Level)(anchor.shape[0], "error")
    return _mapped(level, graph.forward, inputs)


@functools.lru_cache(128)
def _compiled(compiler: Compiler, block: Block, layout: object) -> Callable[..., list[Batched]]:
    graph = fx.Graph()
    nodes = {var: graph.placeholder(f"input{index}") for index, var in enumerate(block.inputs)}
    for op, args, kwargs, outputs in block.instructions:
        operands, keywords = filled_in([args, kwargs], nodes.__getitem__)
        node = graph.call_function(op, tuple(operands), keywords)
        for index, var in enumerate(outputs):
            nodes[var] = node if has_one_result(op) else graph.call_function(getitem, (node, index))
    graph.output([nodes[var] for var in block.results])
    # Dynamo counts recompilations for each code object, so each block gets its own.
    name = f"block_{next(_numbers)}"
    body = types.FunctionType(_body.__code__.replace(co_name=name), _body.__globals__, name)
    return functools.partial(compiler(body), fx.GraphModule({}, graph))


def by_compiler(
    compiler: Compiler, block: Block, inputs: Sequence[Batched], count: int
) -> list[Batched]:
    is_one_row = count < 2 or not any(x.has_rows for x in inputs)  # Dynamo recompiles for size 1
    if is_one_row or (compiler, block) in _failed:
        return by_torch(block, inputs, count)
    tensors = [(for_any_size(x.tensor, 0 if x.has_rows else None), x.has_rows) for x in inputs]
    anchor = next(tensor for tensor, has_rows in tensors if has_rows)
    layout = tuple((has_rows, tensor.requires_grad) for tensor, has_rows in tensors)
    try:
        with switched_off():
            results = _compiled(compiler, block, layout)(anchor, tensors)
    except Exception as error:
        if not is_failure_of_compiler(error):
            raise
        _failed.add((compiler, block))
        text = f"a part of the function is not compiled: {first_sentence(error)}"
        warn_user(LoopFallbackWarning(f"vmap: {text}. The result is right, but slower."))
        return by_torch(block, inputs, count)
    if compiler is torch.compile:
        return results
    # CUDA graphs reuse their output buffers on the next run.
    return [x._replace(tensor=x.tensor.clone()) for x in results]
