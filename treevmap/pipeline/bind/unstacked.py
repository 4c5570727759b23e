"""Takes a batch apart into its examples, for `unstack` and for the steps of a `scan`."""

from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

from torch import Tensor

from treevmap.core.errors import Problem
from treevmap.core.spec import FIRST_LEAF
from treevmap.members.examples import MemberExamples
from treevmap.pipeline.bind.arguments import measure, read_arguments
from treevmap.pipeline.bind.inputs import InputReader


class Unstacked:
    """A batch, flattened so that its examples can be built one by one.

    `name` is an identity function, such as `lambda tree: tree`. Errors call the batch by the name
    of its parameter.
    """

    def __init__(
        self, name: Callable[[Any], Any], batch: object, dim: int, size: int | None
    ) -> None:
        reader = InputReader(portable=False, merges=False)
        reader.option, reader.remedy, reader.size_option = "dim", "", "length"
        self.arguments = read_arguments(reader, name, [batch], {}, dim)
        if not reader.leaves and not reader.batched and size is None:
            raise Problem("there is no tensor to unstack.")
        self.size = measure(reader, self.arguments, size)
        self.tensors: list[Tensor] = reader.leaves
        self.dims: list[int] = reader.dims

    def each(self) -> Sequence[Any]:
        arguments, pairs = self.arguments, zip(self.tensors, self.dims, strict=True)
        columns = [tensor.unbind(dim) for tensor, dim in pairs]
        if arguments.positional[0] is FIRST_LEAF:
            return columns[0]
        rows = zip(*columns, strict=True) if columns else repeat((), self.size)
        if not arguments.slots:
            return [*map(arguments.positional[0].unflatten, map(list, rows))]
        members = (MemberExamples(arguments, leaves, row) for row, leaves in enumerate(rows))
        return [arguments.call(example.leaves) for example in members]

    def has_only_tensors(self) -> bool:
        """False if the batch holds its examples one by one, as a lazy stack does."""
        return all(slot.is_stacked for slot in self.arguments.slots)

    def example(self, leaves: Sequence[Tensor]) -> Any:
        """Build one example from `leaves`. It requires `has_only_tensors()`."""
        if self.arguments.slots:
            return self.arguments.call(MemberExamples(self.arguments, leaves, 0).leaves)
        return self.arguments.positional[0].unflatten([*leaves])
