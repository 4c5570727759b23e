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
from treevmap.containers.search import captured_by, reachable
from treevmap.core.errors import Problem
from treevmap.ranks.local import Local, Locals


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


class Uses(NamedTuple):
    """Which DTensors the results of a rank depend on, in terms that the other ranks understand."""

    shapes: list[torch.Size]  # of all the used DTensors, sorted
    known: list[torch.Size]  # the shapes of what `trainable_in` has found, used or not
    positions: set[int]  # the indices in `known` of the used ones
    others: set[str]  # shape and first values of each used one that `trainable_in` missed


def used_by(results: Sequence[Tensor], local: Locals) -> list[Local]:
    nodes = set(nodes_behind(results))
    return [met for met in local.met.values() if met.tensor.grad_fn in nodes]


def uses_of(used: Sequence[Local], known: Sequence[DTensor]) -> Uses:
    positions = {id(tensor): position for position, tensor in enumerate(known)}
    others = [met.tensor for met in used if id(met.whole) not in positions]
    return Uses(
        shapes=sorted(met.whole.shape for met in used),
        known=[tensor.shape for tensor in known],
        positions={positions[id(met.whole)] for met in used if id(met.whole) in positions},
        others={f"{tensor.shape} {tensor.flatten()[:8].tolist()}" for tensor in others},
    )


def used_anywhere(all_ranks: Sequence[Uses], known: Sequence[DTensor]) -> list[DTensor]:
    """The DTensors of `known` that any rank uses.

    A DTensor that cannot be matched across ranks by its position must be used by all, or we raise.
    """
    first = all_ranks[0]
    is_matched = all(uses.known == first.known for uses in all_ranks)
    for rank, uses in enumerate(all_ranks):
        if uses.others != first.others if is_matched else uses.shapes != first.shapes:
            raise Problem(
                f"ranks 0 and {rank} use different replicated weights, and these cannot be matched "
                "up. Pass the weights or their module as an argument, with None in in_dims."
            )
    positions = {position for uses in all_ranks if is_matched for position in uses.positions}
    return [known[position] for position in positions]


class _Tied(torch.autograd.Function):
    """Returns the first `count` tensors, and makes backward reach the other inputs too."""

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
    """Return `results` so that they require grad, and their backward pass reaches all `inputs`.

    An idle rank's `discarded` results get zero gradients, as DDP waits for each weight's gradient.
    """
    anchor = torch.zeros((), requires_grad=True)
    tensors = (*results, *discarded, *inputs, anchor)
    return _Tied.apply(len(results), len(discarded), *tensors)  # type: ignore[no-untyped-call,no-any-return]
