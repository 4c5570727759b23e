"""An RNN caches its weights, and hands their addresses to cuDNN. Mapped weights have none."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from torch import nn
from torch.compiler import is_compiling

from treevmap.compat.containers import cached_weights, refresh_cached_weights
from treevmap.compat.transforms import is_wrapped
from treevmap.runtime.frame import current_frame, frame_with, is_in_call
from treevmap.runtime.installs import RULES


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
    """`functional_call` puts an RNN's weights back, but leaves the mapped ones in its cache."""
    mapped: list[nn.RNNBase] = []
    try:
        with frame_with(mapped_rnns=mapped):
            yield
    finally:
        for rnn in mapped:
            refresh_cached_weights(rnn)
