"""Makes a backward pass reach the same DTensors on all ranks, whatever their examples did.

Otherwise one rank would skip a weight in the optimizer's collectives, and the others would wait.
"""

import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from treevmap.compat.graph import nodes_behind
from treevmap.core.errors import Problem
from treevmap.ranks.local import Locals
from treevmap.tree.search import captured_by, reachable


def trainable_in(roots: Sequence[object]) -> list[DTensor]:
    """The DTensors that require grad in `roots` and what functions capture, in a fixed order."""
    found: dict[int, DTensor] = {}
    pending, opened = [roots], set()
    while pending:
        for value in reachable(pending.pop()):
            if type(value) is DTensor and value.requires_grad:
                found[id(value)] = value
            elif callable(value) and id(value) not in opened:
                opened.add(id(value))
                pending.append(captured_by(value))
                if type(value) is types.FunctionType:
                    pending.append([*map(value.__globals__.get, value.__code__.co_names)])
    return [*found.values()]


class Reached(NamedTuple):
    """Which DTensors the results of a rank depend on, in terms that the other ranks understand."""

    shapes: list[torch.Size]  # of the known ones, which `trainable_in` has found
    known: set[int]  # positions among those
    others: list[str]


def reached_by(results: Sequence[Tensor], local: Locals, known: Sequence[DTensor]) -> Reached:
    nodes, positions = set(nodes_behind(results)), {id(t): i for i, t in enumerate(known)}
    used = {key: met.tensor for key, met in local.met.items() if met.tensor.grad_fn in nodes}
    others = [t.detach() for key, t in used.items() if key not in positions]
    return Reached(
        shapes=[tensor.shape for tensor in known],
        known={positions[key] for key in used if key in positions},
        others=sorted({f"{[*t.shape]} {t.flatten()[:8].tolist()}" for t in others}),
    )


def reached_anywhere(all_ranks: Sequence[Reached], known: Sequence[DTensor]) -> list[DTensor]:
    first = all_ranks[0]
    for rank, other in enumerate(all_ranks):
        if other.others != first.others or (other.known and other.shapes != first.shapes):
            raise Problem(
                f"ranks 0 and {rank} use different replicated weights, and these cannot be matched "
                "up. Pass the weights or their module as an argument, with None in in_dims."
            )
    return [known[position] for position in sorted(set().union(*[r.known for r in all_ranks]))]


class _Tied(torch.autograd.Function):
    """Passes the first `count` tensors on. Backward visits the others too."""

    @staticmethod
    def forward(ctx: Any, count: int, zeroed: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.zeros = [t.new_zeros(()).expand(t.shape) for t in tensors[count : count + zeroed]]
        ctx.rest = len(tensors) - count - zeroed
        return tuple(tensor.detach() for tensor in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *grads, *ctx.zeros, *[None] * ctx.rest


def tied(
    results: Sequence[Tensor], discarded: Sequence[Tensor], inputs: Sequence[Tensor]
) -> Sequence[Tensor]:
    """`results`, which all require grad then, and lead to all `inputs`.

    The `discarded` results of an idle rank get zeros, as DDP waits for each weight's gradient.
    """
    anchor = torch.zeros((), requires_grad=True)
    tensors = (*results, *discarded, *inputs, anchor)
    return _Tied.apply(len(results), len(discarded), *tensors)  # type: ignore[no-untyped-call,no-any-return]
