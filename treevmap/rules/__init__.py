"""Batching rules of our own, where torch has none, a slow one or a wrong one."""

import functools
import importlib

from treevmap.compat.recurrent import guard_rnn_caches
from treevmap.compat.tracing import constant_while_tracing
from treevmap.compat.transforms import load_decompositions


@functools.cache
def install_rules() -> None:
    """At the first call, so that importing treevmap leaves torch's dispatcher as it is."""
    load_decompositions()  # torch adds rules of its own here
    importlib.import_module(f"{__name__}.general")
    guard_rnn_caches()


@constant_while_tracing
def install_rules_while_tracing() -> bool:
    install_rules()
    return True
