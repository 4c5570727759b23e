"""Reads arguments: the spec of one example, and the tensors to fill it from."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Number

from torch import Tensor

from treevmap.containers.dims import Dims
from treevmap.containers.ensembles import Ensemble
from treevmap.containers.flatten import Plan
from treevmap.containers.protocol import Children, Container
from treevmap.containers.registry import ATOMS, container_for
from treevmap.containers.search import captured_by
from treevmap.containers.spec import Constant, CopiedForEachRun, Passed, accessor
from treevmap.core.errors import Problem, argument_name
from treevmap.core.spec import TreeSpec
from treevmap.members.merging import Merger
from treevmap.members.slots import Examples, Stack
from treevmap.pipeline.bind.not_batches import refuse_dataset
from treevmap.pipeline.bind.reader import Reader


class InputReader(Reader):
    """Flattens the arguments of a call into the spec of one example and the mapped leaves.

    With `merges`, the members of a stack are merged into one batched example. A loop takes them as
    they are. With `keeps_common`, a tensor that all members hold stays unbatched.
    """

    option, size_option = "in_dims", "batch_size"
    remedy = "To share it between examples, give it None in in_dims."

    def __init__(self, portable: bool, merges: bool, keeps_common: bool = False) -> None:
        self.leaves, self.dims, self.ancestors, self.portable = [], [], [], portable
        self.merges, self.keeps_common, self.is_lazy = merges, keeps_common, False
        self.passed: list[object] = []  # non-tensor values that got a dim, and stay unmapped
        self.merger: Merger | None = None
        self.stacks: list[Stack] = []
        self.shared: list[object] = []
        self.batched: list[tuple[int, int, object]] = []  # (size, mapped dim, container)

    def argument(
        self, func: Callable[..., object], key: int | str, value: object, dim: Dims, is_named: bool
    ) -> TreeSpec:
        """Read one argument. `key` is its position or name. `is_named`: it has its own in_dims."""
        if type(value) is Tensor and type(dim) is int:
            return self.leaf(value, dim)
        if type(value) is Tensor and dim is None:
            self.shared.append(value)
            return Constant(value)
        found = len(self.leaves) + len(self.batched)
        try:
            spec = self.tree(value, dim)
            if type(dim) is int and found == len(self.leaves) + len(self.batched):
                self._check_without_data(value, is_named)
        except Problem as problem:
            raise problem.inside(argument_name(func, key)) from None
        return spec

    def _check_without_data(self, value: object, is_named: bool) -> None:
        container = container_for(type(value))
        if container is not None and container.batch_shape is not None:
            return
        for item in value if type(value) in (list, tuple) else [value]:  # type: ignore[attr-defined]
            self.refuse_lone_module(item)
        self._refuse_numbers(value)
        is_empty = container is not None and hasattr(value, "__len__") and len(value) == 0
        if is_named and value is not None and not is_empty:
            raise Problem(
                f"is a {type(value).__name__} with no tensor to map, but in_dims gives it a dim. "
                + self.remedy
            )

    def _refuse_numbers(self, value: object, path: str = "") -> None:
        if _is_numbers(value):
            raise Problem(
                f"is a {type(value).__name__} of numbers. To map it, convert it with "
                f"torch.tensor. {self.remedy}",
                path=path,
            )

    def constant(self, value: object, dim: Dims) -> TreeSpec:
        self.passed.append(value)
        return Passed(value)

    def opaque(self, value: object, dim: Dims) -> TreeSpec:
        owners = [owner for owner in self.ancestors if _is_rebuilt_by_field(owner)]
        if any(held is owner for held in captured_by(value) for owner in owners):
            raise Problem(
                "is a callable that is bound to the whole batch, so it would not see one example. "
                "Make it a plain method or a property. If it reads no mapped field, give it None "
                "in in_dims."
            )
        return super().opaque(value, dim)

    def unmapped(self, value: object) -> TreeSpec:
        container = container_for(type(value))
        if container is not None and container.share is None and not container.inferred:
            return self.node(value, container, None)
        self.shared.append(value)
        if container is None or container.share is None:
            return Constant(value)
        return CopiedForEachRun(value, container.share)

    def plan(
        self, value: object, container: Container, children: Children, meta: object, dim: Dims
    ) -> TreeSpec | Plan:
        if container.batch_shape is None or dim is None:
            if container.inferred:
                self.refuse_lone_module(value)
                if not self.portable:
                    refuse_dataset(value, dim)
            if type(dim) is dict and type(children) is dict:
                for key in [key for key in children if type(dim.get(key)) is int]:
                    self._refuse_numbers(children[key], accessor(type(value), key))
            return super().plan(value, container, children, meta, dim)
        shape = container.batch_shape(meta)
        meta, dims, batch_dim = self.match_within(value, container, children, meta, dim, len(shape))
        if batch_dim is not None and batch_dim < len(shape):
            self.batched.append((shape[batch_dim], batch_dim, value))
            self.is_lazy = self.is_lazy or container.is_lazy
            if type(value) is Examples:
                return self._stack(None, value.members)
            if type(value) is Ensemble:
                self.stacks.append(self.need_merger().ensemble(container, value))
                return self.stacks[-1]
            if container.stack_dim is not None and container.stack_dim(meta) == batch_dim:
                return self._stack(container, list(children))
            meta = container.remove_dim(meta, batch_dim)  # type: ignore[misc]
        return meta, dims, None

    def _stack(self, container: Container | None, members: Sequence[object]) -> Stack:
        if not members:
            raise Problem("has no members, so there is no example to learn the output from.")
        self.stacks.append(self.need_merger().stack(container, members, self.merges))
        return self.stacks[-1]

    def need_merger(self) -> Merger:
        self.merger = self.merger or Merger(self.leaf, self.keeps_common)
        return self.merger


def _is_rebuilt_by_field(value: object) -> bool:
    container = container_for(type(value))
    return container is not None and container.inferred


def _is_numbers(value: object) -> bool:
    """A sequence of numbers, or a mapping of such sequences."""
    if isinstance(value, Mapping):
        return bool(value) and all(type(v) is list and _is_numbers(v) for v in value.values())
    if type(value) in ATOMS or not isinstance(value, Sequence) or hasattr(value, "_fields"):
        return False
    return bool(value) and all(isinstance(item, Number) or _is_numbers(item) for item in value)
