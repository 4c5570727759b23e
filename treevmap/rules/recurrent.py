"""Recurrent layers: torch's fused kernel if the weights are shared, or else step by step.

Signatures follow torch's own.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.functional import dropout, linear

from treevmap.compat.containers import cached_weights, refresh_cached_weights
from treevmap.compat.operators import Op, aten_op
from treevmap.compat.transforms import innermost_vmap, is_wrapped
from treevmap.core.frame import current_frame, frame_with, is_in_call
from treevmap.core.installs import RULES
from treevmap.core.level import Level
from treevmap.rules.registry import before_transforms, decomposition, is_any_batched, rule
from treevmap.watch.random_ops import while_observing_draws

# One step: the projected input, the projected hidden state and the old state give the new state.
Step = Callable[[Tensor, Tensor, list[Tensor]], list[Tensor]]


def lstm_step(inputs: Tensor, hidden: Tensor, state: list[Tensor]) -> list[Tensor]:
    admit, forget, candidate, reveal = (inputs + hidden).chunk(4, -1)
    cell = forget.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return [reveal.sigmoid() * cell.tanh(), cell]


def gru_step(inputs: Tensor, hidden: Tensor, state: list[Tensor]) -> list[Tensor]:
    width = state[0].shape[-1]
    # Gating the unused third too is cheaper than slicing it off first.
    reset, keep, _ = (inputs + hidden).sigmoid().chunk(3, -1)
    candidate = (inputs[..., -width:] + reset * hidden[..., -width:]).tanh()
    return [candidate + keep * (state[0] - candidate)]


def tanh_step(inputs: Tensor, hidden: Tensor, state: list[Tensor]) -> list[Tensor]:
    return [(inputs + hidden).tanh()]


def relu_step(inputs: Tensor, hidden: Tensor, state: list[Tensor]) -> list[Tensor]:
    return [(inputs + hidden).relu()]


def _as_list(state: Any) -> list[Tensor]:
    return [state] if isinstance(state, Tensor) else list(state)


def _cell(
    step: Step,
    x: Tensor,
    state: Any,
    input_weight: Tensor,
    hidden_weight: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> Any:
    old = _as_list(state)
    if any(part.shape != (*x.shape[:-1], hidden_weight.shape[1]) for part in old):
        return NotImplemented
    new = step(linear(x, input_weight, input_bias), linear(old[0], hidden_weight, hidden_bias), old)
    return new[0] if len(new) == 1 else tuple(new)


def _scan(
    step: Step, x: Tensor, state: list[Tensor], weights: Sequence[Any], has_bias: bool, order: int
) -> tuple[Tensor, list[Tensor]]:
    input_bias, hidden_bias = weights[2:4] if has_bias else (None, None)
    outputs = []
    for inputs in linear(x, weights[0], input_bias).unbind()[::order]:
        state = step(inputs, linear(state[0], weights[1], hidden_bias), state)
        if len(weights) % 2:  # an LSTM with proj_size
            state[0] = linear(state[0], weights[-1])
        outputs.append(state[0])
    return torch.stack(outputs[::order]), state


def _layers(
    step: Step,
    x: Tensor,
    state: Any,
    weights: Sequence[Tensor],
    has_bias: bool,
    depth: int,
    dropout_rate: float,
    is_training: bool,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> tuple[Tensor, ...]:
    orders = (1, -1) if is_bidirectional else (1,)
    each = len(weights) // (depth * len(orders))
    x = x.transpose(0, 1) if is_batch_first else x
    finals: list[list[Tensor]] = []
    for layer in range(depth):
        if layer and dropout_rate and is_training:
            x = dropout(x, dropout_rate)
        outputs = []
        for order in orders:
            number = len(finals)
            start = [part[number] for part in _as_list(state)]
            layer_weights = weights[number * each : (number + 1) * each]
            output, final = _scan(step, x, start, layer_weights, has_bias, order)
            outputs.append(output)
            finals.append(final)
        x = torch.cat(outputs, -1) if is_bidirectional else outputs[0]
    stacked = [torch.stack(parts) for parts in zip(*finals, strict=True)]
    return x.transpose(0, 1) if is_batch_first else x, *stacked


def _before_transforms(step: Step, op: Op, x: Tensor, state: Any, weights: Any, *rest: Any) -> Any:
    """Run step by step under `grad`, which would split the fused op into ops that vmap refuses."""
    has_dropout = rest[1] > 1 and rest[2] > 0 and rest[3]
    if has_dropout or (innermost_vmap() is None and is_any_batched([x, state, weights])):
        return _layers(step, x, state, weights, *rest)
    return NotImplemented


def _fused(
    step: Step, level: Level, op: Op, x: Tensor, state: Any, weights: Any, *rest: Any
) -> Any:
    if any(map(level.maps, weights)):
        return _layers(step, x, state, weights, *rest)
    dim = 0 if rest[-1] else 1
    states = [level.fold(part, 1) for part in _as_list(state)]
    output, *finals = op(
        level.fold(x, dim), states if len(states) > 1 else states[0], weights, *rest
    )
    results = level.unfold(output, dim), *[level.unfold(final, 1) for final in finals]
    return tuple(result.contiguous() for result in results)


def _with_dropout_apart(op: Op, x: Tensor, *args: Any) -> Any:
    """Run one layer at a time, with plain dropout between the layers.

    cuDNN keeps the state of its own dropout outside the generator, where nothing can rewind it.
    """
    sizes = args[:1] if op.name().endswith(".data") else ()
    state, weights, has_bias, depth, rate, is_training, *rest = args[len(sizes) :]
    if x.is_cpu or not (depth > 1 and rate > 0 and is_training):
        return NotImplemented
    each, finals = len(weights) // depth, []
    starts = zip(*[part.chunk(depth) for part in _as_list(state)], strict=True)
    for layer, start in enumerate(starts):
        layer_arguments = (
            [*start] if len(start) > 1 else start[0],
            weights[layer * each : (layer + 1) * each],
        )
        x, *final = op(
            dropout(x, rate) if layer else x,
            *sizes,
            *layer_arguments,
            has_bias,
            1,
            0.0,
            True,
            *rest,
        )
        finals.append(final)
    return x, *[torch.cat(parts) for parts in zip(*finals, strict=True)]


_STEPS = {"lstm": lstm_step, "gru": gru_step, "rnn_tanh": tanh_step, "rnn_relu": relu_step}
for _name, _step in _STEPS.items():
    before_transforms(f"{_name}.input")(functools.partial(_before_transforms, _step))
    rule(f"{_name}.input")(functools.partial(_fused, _step))
    decomposition(f"{_name}_cell")(functools.partial(_cell, _step))
    for _op in filter(None, map(aten_op, (f"{_name}.input", f"{_name}.data"))):
        while_observing_draws(_op, _with_dropout_apart)


# ---------------------------------------------------------------- cached weights
# An RNN caches its weights, and hands their addresses to cuDNN. Mapped weights have no address.


@RULES.part
def _guard_flattening() -> None:
    def guarded(original: Callable[[nn.RNNBase], None]) -> Callable[[nn.RNNBase], None]:
        @functools.wraps(original)
        def flatten_parameters(rnn: nn.RNNBase) -> None:
            weights = [] if is_compiling() or not is_in_call() else cached_weights(rnn)
            if not any(weight is not None and is_wrapped(weight) for weight in weights):
                original(rnn)
            elif (mapped := current_frame().mapped_rnns) is not None:
                mapped.append(rnn)

        return flatten_parameters

    RULES.replace((nn.RNNBase, "flatten_parameters"), guarded)


@contextlib.contextmanager
def refreshing_rnn_caches() -> Iterator[None]:
    """On exit, refresh the weight cache of each RNN that ran with mapped weights.

    `functional_call` puts an RNN's weights back, but leaves the mapped ones in its cache.
    """
    mapped: list[nn.RNNBase] = []
    try:
        with frame_with(mapped_rnns=mapped):
            yield
    finally:
        for rnn in mapped:
            refresh_cached_weights(rnn)
