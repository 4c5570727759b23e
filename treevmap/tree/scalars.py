"""Flattening in which some Python values are leaves too."""

from collections.abc import Collection
from typing import Any

from torch import nn

from treevmap.containers.plain import is_record
from treevmap.containers.registry import container_for
from treevmap.containers.standins import StandIn
from treevmap.core.spec import TreeSpec
from treevmap.tree.dims import Dims
from treevmap.tree.flatten import Flattener
from treevmap.tree.spec import Constant


def flatten_with_scalars(tree: object, kinds: Collection[type]) -> tuple[list[Any], TreeSpec]:
    """The tensors, and the values of these exact types that are data and not settings."""
    reader = _ScalarReader(kinds)
    return reader.leaves, reader.tree(tree, 0)


def _holds_settings(value: object) -> bool:
    container = container_for(type(value))
    return isinstance(value, nn.Module) or (container is not None and bool(container.batch_shape))


class _ScalarReader(Flattener):
    def __init__(self, kinds: Collection[type]) -> None:
        super().__init__()
        self.kinds = kinds

    def must_open(self, value: object, dim: Dims) -> bool:
        return is_record(value) or super().must_open(value, dim)

    def constant(self, value: object, dim: Dims) -> TreeSpec:
        if type(value) in self.kinds and not any(map(_holds_settings, self.ancestors)):
            return self.leaf(value, dim)
        return Constant(value)

    def stand_in(self, value: StandIn, dim: Dims) -> TreeSpec:
        return self.constant(value, dim)
