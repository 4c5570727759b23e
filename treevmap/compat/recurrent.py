"""An RNN caches its weights, and hands their addresses to cuDNN. Mapped weights have none."""

import functools
import threading
import weakref

from torch import nn
from torch.compiler import is_compiling

from treevmap.compat.kernels import is_in_call
from treevmap.compat.transforms import is_wrapped

_mapped = threading.local()  # the RNNs that have cached mapped weights


@functools.cache
def guard_rnn_caches() -> None:
    """Like our kernels, the guard stays, and acts only within treevmap's calls."""
    original = nn.RNNBase.flatten_parameters

    @functools.wraps(original)
    def flatten_parameters(self: nn.RNNBase) -> None:
        weights = [] if is_compiling() or not is_in_call() else self._flat_weights
        if any(weight is not None and is_wrapped(weight) for weight in weights):
            vars(_mapped).setdefault("rnns", weakref.WeakSet()).add(self)
        else:
            original(self)

    nn.RNNBase.flatten_parameters = flatten_parameters  # type: ignore[method-assign]


def refresh_rnn_caches() -> None:
    """`functional_call` puts the weights back, but leaves ours in the cache."""
    for rnn in [*vars(_mapped).pop("rnns", ())]:
        rnn._update_flat_weights()
