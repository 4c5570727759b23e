"""Batching rules of our own, where torch has none, a slow one or a wrong one."""

import functools
import importlib

from treevmap.compat.tracing import constant_while_tracing

# `general` comes last: it covers what the others leave.
_FAMILIES = (
    *("attention", "dtypes", "embeddings", "folded", "formats", "indexing", "linalg", "losses"),
    *("recurrent", "statistics", "general"),
)


@functools.cache
def install_rules() -> None:
    """At the first call, so that importing treevmap leaves torch's dispatcher as it is."""
    for family in _FAMILIES:
        importlib.import_module(f"{__name__}.{family}")


@constant_while_tracing
def install_rules_while_tracing() -> bool:
    install_rules()
    return True
