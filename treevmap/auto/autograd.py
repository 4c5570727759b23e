"""Rules that keep calls of autograd vectorized in auto mode.

They work on the unwrapped tensor, which lies under vmap's wrapper and holds all rows. Rows are
independent, so each row of its gradient is that example's own gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from treevmap.auto.context import Context
from treevmap.auto.verdict import Stop, Stopped
from treevmap.compat.dispatch import no_function_modes
from treevmap.compat.graph import has_hooks, nodes_behind
from treevmap.compat.tensors import (
    requires_grad,
    requires_grad_here,
    storage_key,
    take_place,
)
from treevmap.compat.transforms import (
    is_batchedtensor,
    is_gradient_wrapper,
    is_wrapped,
    level_of,
    peeled,
)
from treevmap.core.lines import user_line
from treevmap.watch.storages import map_tensors

_DIRECTLY = "it uses autograd's hooks or graph directly"


def getter(name: str) -> Any:
    return getattr(Tensor, name).__get__


def _listed(tensors: Any) -> list[Any]:
    return [tensors] if tensors is None or isinstance(tensors, Tensor) else list(tensors)


def _is_classic(context: Context, tensors: Sequence[Any]) -> bool:
    """Whether this is plain autograd. A call from inside torch.func is left to vmap's own rules."""
    are_tensors = all(isinstance(tensor, Tensor) for tensor in tensors)
    return (
        are_tensors and context.level.is_innermost() and not any(map(is_gradient_wrapper, tensors))
    )


def _is_made_leaf(context: Context, tensor: Tensor) -> bool:
    return context.level.maps(tensor) and any(peeled(tensor)[0] is t for t in context.made_leaves)


def _like(context: Context, tensor: Tensor, unwrapped: Tensor | None) -> Tensor | None:
    """Wrap `unwrapped` as a mapped tensor, with its rows on the same dim as those of `tensor`."""
    return None if unwrapped is None else context.level.wrap(unwrapped, peeled(tensor)[1] or 0)


def _set_requires_grad(
    context: Context, func: Any, tensor: Tensor, requires_grad: bool = True
) -> Any:
    if not _is_classic(context, [tensor]):
        return func(tensor, requires_grad)
    if not context.level.maps(tensor):
        if tensor.requires_grad != requires_grad and not context.log.has_made(tensor):
            context.cannot("it sets requires_grad on a tensor that examples share", may_pass=True)
        with context.level.lifted():
            return func(tensor, requires_grad)
    unwrapped = peeled(tensor)[0]
    if (
        context.members_of(tensor)
        or is_wrapped(unwrapped)
        or (unwrapped.requires_grad and not requires_grad)
    ):
        context.cannot(_DIRECTLY)
    if requires_grad and not unwrapped.requires_grad:
        take_place(tensor, context.as_made_leaf(tensor))
    return tensor if func is Tensor.requires_grad_ else None


def _is_flagged_unseen(context: Context, tensor: Tensor) -> bool:
    """Whether vmap's wrapper itself requires grad, which autograd does not see.

    `Parameter(x)` and `Variable(x)` set the flag there.
    """
    return level_of(tensor) == context.level.number and tensor.requires_grad


def _check_flag(context: Context, tensor: Tensor) -> None:
    if _is_flagged_unseen(context, tensor):
        context.keep_first_only(
            Stop(user_line(), "it makes a Parameter or Variable of a mapped tensor")
        )
        context.findings.differs_from_loop = True
        raise Stopped


def _requires_grad(context: Context, func: Any, tensor: Tensor) -> Any:
    _check_flag(context, tensor)
    flags = {member.requires_grad for member in context.members_of(tensor)}
    if len(flags) > 1:
        context.cannot("it reads requires_grad, in which the members differ")
    return flags.pop() if flags else requires_grad_here(tensor)


def _is_input(context: Context, tensor: Tensor) -> bool:
    """Whether `tensor` is an input, whose `.grad` comes from the caller and is written back."""
    with no_function_modes():  # an inner map may have given it a `.grad`
        is_given = is_batchedtensor(tensor) and tensor.grad is not None
    is_input = is_given or any(tensor is leaf for leaf in context.inputs)
    return is_input and not _is_made_leaf(context, tensor)


def _graph_attribute(context: Context, func: Any, tensor: Tensor, *value: Any) -> Any:
    _check_flag(context, tensor)
    if func in _GRADIENT and _is_input(context, tensor):
        if context.gradients or len({m.grad is None for m in context.members_of(tensor)}) > 1:
            context.cannot("it reads a gradient that differs from the one before the call")
        context.uses_input_gradients = True
        return NotImplemented
    if any(member.requires_grad for member in context.members_of(tensor)):
        context.cannot("it reads the gradient state of a member's tensor")
    if not requires_grad(tensor) or not _is_classic(context, [tensor]):
        return NotImplemented
    if not context.level.maps(tensor):
        if func == getter("is_leaf"):
            return NotImplemented
        _needs_rows(context, tensor, _DIRECTLY)
    if not _is_made_leaf(context, tensor):
        return False if func == getter("is_leaf") else context.cannot(_DIRECTLY)
    unwrapped, dim = peeled(tensor)
    if value:
        rows = None if value[0] is None else context.level.rows(value[0]).movedim(0, dim or 0)
        return func(unwrapped, None if rows is None else rows.contiguous())
    return _like(context, tensor, unwrapped.grad) if func == getter("grad") else func(unwrapped)


def _needs_rows(context: Context, tensor: Tensor, reason: str) -> None:
    """Drop to the first example. If this run made `tensor`, the next run makes it batched."""
    position = context.log.made.get(storage_key(tensor))
    context.stop(Stop(user_line(), reason, redo=() if position is None else (position,)))


def _hook(context: Context, func: Any, tensor: Tensor, *args: Any) -> Any:
    is_per_example = context.level.is_innermost() or is_gradient_wrapper(tensor)
    return context.cannot(_DIRECTLY) if is_per_example else NotImplemented


def _real_outputs(
    context: Context, outputs: list[Tensor], seeds: Any
) -> tuple[list[Tensor], list[Tensor]]:
    """The unwrapped outputs and their `grad_outputs`, each with the rows along dim 0."""
    seeds = _listed(seeds) if seeds is not None else [None] * len(outputs)
    if any(seed is None and y.numel() != 1 for y, seed in zip(outputs, seeds, strict=True)):
        context.cannot("it takes the gradient of what is not a scalar")
    with torch.enable_grad():
        rows = [*map(context.level.rows, outputs)]
        return rows, [
            torch.ones_like(unwrapped) if seed is None else context.level.rows(seed)
            for unwrapped, seed in zip(rows, seeds, strict=True)
        ]


def _grad(
    context: Context, func: Any, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any
) -> Any:
    outputs, inputs, maps = _listed(outputs), _listed(inputs), context.level.maps
    if not _is_classic(context, [*outputs, *inputs]) or not any(map(maps, [*outputs, *inputs])):
        return NotImplemented
    for tensor in inputs:
        if not maps(tensor):
            _needs_rows(context, tensor, "it takes a gradient of a tensor that examples share")
    if options.get("is_grads_batched"):
        context.cannot(_DIRECTLY)
    rows, seeds = _real_outputs(context, outputs, grad_outputs)
    with context.level.lifted():
        found = func(rows, [peeled(tensor)[0] for tensor in inputs], seeds, **options)
    return tuple(
        _like(context, tensor, unwrapped) for tensor, unwrapped in zip(inputs, found, strict=True)
    )


def _leaves_behind(outputs: Sequence[Tensor]) -> list[Tensor]:
    leaves = [node.variable for node in nodes_behind(outputs) if hasattr(node, "variable")]
    return leaves + [y for y in outputs if y.is_leaf and y.requires_grad]


def _backward(context: Context, func: Any, outputs: Any, seeds: Any = None, **options: Any) -> Any:
    """`backward()` for all rows. Shared leaves get the summed gradient only if the run is kept."""
    outputs, seeds = _listed(outputs), options.get("gradient", options.get("grad_tensors", seeds))
    if not _is_classic(context, outputs):
        return NotImplemented
    if options.get("inputs") is not None or options.get("create_graph") or context.reads_hooked:
        context.cannot(_DIRECTLY)
    if context.uses_input_gradients:
        context.cannot("it runs a backward pass after using the gradient of an input")
    rows, seeds = _real_outputs(context, outputs, seeds)
    leaves = _leaves_behind(rows)
    for leaf in leaves:
        if not _is_of_example(context, leaf) and (has_hooks(leaf) or context.is_made_here(leaf)):
            _needs_rows(context, leaf, _DIRECTLY)
    _backward_for_later(context, rows, seeds, leaves, options.get("retain_graph"))
    return None


def _is_of_example(context: Context, leaf: Tensor) -> bool:
    is_made = context.level.is_first_only and (
        context.is_made_here(leaf) or leaf in context.level.example_views
    )
    return is_made or any(leaf is made for made in context.made_leaves)


def _backward_for_later(
    context: Context, outputs: list[Tensor], seeds: Any, leaves: list[Tensor], keeps_graph: Any
) -> None:
    are_of_example = [_is_of_example(context, leaf) for leaf in leaves]
    may_drop_rows = not (all(are_of_example) or context.level.is_first_only)
    with context.level.lifted():
        keeps = bool(keeps_graph or may_drop_rows)
        found = torch.autograd.grad(outputs, leaves, seeds, retain_graph=keeps, allow_unused=True)
        triples = [
            (leaf, g, made) for leaf, g, made in zip(leaves, found, are_of_example, strict=True)
        ]
        _accumulate([(leaf, grad) for leaf, grad, made in triples if made and grad is not None])
    if sums := [(leaf, grad) for leaf, grad, made in triples if not made and grad is not None]:
        context.gradients.append(SharedGradients(sums, outputs if may_drop_rows else [], seeds))


def _accumulate(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    if pairs:
        torch.autograd.backward([leaf for leaf, _ in pairs], [grad for _, grad in pairs])


class SharedGradients:
    def __init__(self, sums: list[tuple[Tensor, Tensor]], rows: list[Tensor], seeds: list[Tensor]):
        self.sums, self.rows, self.seeds = sums, rows, seeds

    def keep_first_row(self) -> bool:
        """Keep only the first row's gradients. False if the graph has changed too much for that."""
        leaves = [leaf for leaf, _ in self.sums]
        try:
            with torch.enable_grad():
                firsts = [y[0] for y in self.rows], leaves, [seed[0] for seed in self.seeds]
                self.sums = [
                    *zip(leaves, torch.autograd.grad(*firsts, retain_graph=True), strict=True)
                ]
        except RuntimeError:
            return False
        return True

    def apply(self) -> None:
        _accumulate(self.sums)


_ATTRIBUTES = [*map(getter, ("grad", "grad_fn", "is_leaf")), Tensor.grad.__set__]  # type: ignore[union-attr]
_GRADIENT = _ATTRIBUTES[0], _ATTRIBUTES[-1]  # reading and setting `.grad`
_FLAGS = [Tensor.requires_grad_, Tensor.requires_grad.__set__]  # type: ignore[attr-defined]
VECTORIZED: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(_FLAGS, _set_requires_grad),
    getter("requires_grad"): _requires_grad,
    **dict.fromkeys(_ATTRIBUTES, _graph_attribute),
    **dict.fromkeys((Tensor.register_hook, Tensor.retain_grad), _hook),
    torch.autograd.grad: _grad,
    **dict.fromkeys((Tensor.backward, torch.autograd.backward), _backward),
}

# ---------------------------------------------------------------- once a run is first-only


def _flag_for_first(context: Context, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if _is_classic(context, [tensor]) else func(tensor, *args, **kwargs)


def _attribute_for_first(context: Context, func: Any, tensor: Tensor, *value: Any) -> Any:
    context.findings.differs_from_loop |= _is_flagged_unseen(context, tensor)
    if func in _GRADIENT and _is_input(context, tensor):
        context.findings.differs_from_loop = True  # only in a loop does backward update this .grad
        return func(tensor, *value)
    if members := context.members_of(tensor):
        return func(members[0], *value)
    if not _is_made_leaf(context, tensor):
        if tensor.requires_grad and func in _GRADIENT:
            _settle_gradients(context, [tensor])
        return NotImplemented
    unwrapped, dim = peeled(tensor)
    if value:
        rows = None if value[0] is None else context.level.first_row(value[0]).unsqueeze(dim or 0)
        return func(unwrapped, None if rows is None else rows.expand(unwrapped.shape).contiguous())
    return _like(context, tensor, unwrapped.grad) if func == getter("grad") else func(unwrapped)


def _settle_gradients(context: Context, leaves: Sequence[Tensor]) -> None:
    """Apply the deferred gradients, undoably, before the function uses a shared leaf's `.grad`."""
    shared = [leaf for leaf in leaves if leaf.is_leaf and not _is_of_example(context, leaf)]
    owed = [leaf for gradients in context.gradients for leaf, _ in gradients.sums]
    for leaf in [*shared, *owed] if shared else ():
        context.log.writes.keep_gradient(leaf)
    with context.level.lifted():
        while shared and context.gradients:
            context.gradients.pop(0).apply()


def _grad_for_first(
    context: Context, func: Any, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any
) -> Any:
    """`autograd.grad` for the first row.

    The graph built so far leads to the unwrapped inputs and not to their first rows. So this takes
    the gradient of all rows, and selects the first.
    """
    outputs, inputs, level = _listed(outputs), _listed(inputs), context.level
    if not _is_classic(context, [*outputs, *inputs]):
        return func(outputs, inputs, grad_outputs, **options)
    are_in_graph = [level.maps(tensor) and peeled(tensor)[0].requires_grad for tensor in inputs]
    wanted = [
        peeled(t)[0] if is_in_graph else level.first_row(t)
        for t, is_in_graph in zip(inputs, are_in_graph, strict=True)
    ]
    outputs, seeds = map_tensors(level.first_row, (outputs, grad_outputs))
    with level.lifted():
        found = [*func(outputs, wanted, seeds, **options)]
    shift = bool(options.get("is_grads_batched"))
    for index, (tensor, grad) in enumerate(zip(inputs, found, strict=True)):
        if are_in_graph[index] and grad is not None:
            with torch.enable_grad():
                found[index] = grad.select((peeled(tensor)[1] or 0) + shift, 0)
        if grad is not None:
            context.note_new(grad, ())
    return tuple(found)


def _backward_for_first(
    context: Context, func: Any, outputs: Any, seeds: Any = None, **options: Any
) -> Any:
    if not _is_classic(context, _listed(outputs)):
        return NotImplemented
    context.findings.differs_from_loop |= context.uses_input_gradients
    seeds = options.get("gradient", options.get("grad_tensors", seeds))
    outputs, seeds = map_tensors(context.level.first_row, (_listed(outputs), seeds))
    leaves = _leaves_behind(outputs)
    is_special = options.get("inputs") is not None or options.get("create_graph")
    is_special = is_special or (
        context.findings.stop is not None and context.findings.stop.labels is None
    )
    if is_special or context.log.writes or not leaves or any(map(has_hooks, leaves)):
        _settle_gradients(context, leaves)
        return NotImplemented
    _backward_for_later(context, outputs, seeds, leaves, options.get("retain_graph"))
    return None


FIRST_ONLY: dict[Any, Any] = {
    **dict.fromkeys(_FLAGS, _flag_for_first),
    **dict.fromkeys([*_ATTRIBUTES, getter("requires_grad")], _attribute_for_first),
    torch.autograd.grad: _grad_for_first,
    **dict.fromkeys((Tensor.backward, torch.autograd.backward), _backward_for_first),
}
