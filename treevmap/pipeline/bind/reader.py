"""The base of the input and output readers. It refuses data that would silently go unmapped."""

from torch import nn

from treevmap.containers.dims import LEAF_DIMS, Dims, match
from treevmap.containers.flatten import Flattener, Plan
from treevmap.containers.protocol import Children, Container, in_order
from treevmap.containers.search import holds_data, is_array
from treevmap.containers.spec import Passed
from treevmap.core.errors import Problem
from treevmap.core.spec import TreeSpec


class Reader(Flattener):
    adds_dim = False  # True for outputs, whose dims count the batch dim that is yet to be added
    remedy = ""  # ends the error for a value that cannot be mapped

    def constant(self, value: object, dim: Dims) -> TreeSpec:
        return Passed(value)

    def opaque(self, value: object, dim: Dims) -> TreeSpec:
        if is_array(value):
            kind = "a NumPy" if type(value).__module__.startswith("numpy") else "another library's"
            raise Problem(f"is {kind} array. Convert it with torch.as_tensor. {self.remedy}")
        if holds_data(value):
            raise Problem(
                f"is a {type(value).__name__} whose tensors cannot be reached. Use a list or "
                f"dict, or teach treevmap the class with treevmap.register. {self.remedy}"
            )
        return self.constant(value, dim)

    def refuse_lone_module(self, value: object) -> None:
        if isinstance(value, nn.Module):
            raise Problem(
                f"is a single {type(value).__name__} module, which has no batch dim. "
                "A batch of modules is an nn.ModuleList or the result of treevmap.stack, and its "
                f"only dim is 0. {self.remedy}"
            )

    def match_within(
        self,
        value: object,
        container: Container,
        children: Children,
        meta: object,
        dim: Dims,
        ndim: int,
    ) -> Plan:
        """Dims for a container with a batch shape. Negative dims count back from `ndim`."""
        stack_dim = None if container.stack_dim is None else container.stack_dim(meta)
        if type(dim) is int:
            dim = dim if 0 <= dim < ndim else self.wrap_dim(dim, ndim, value)
            # A member has no dim for the stack itself, so later dims shift by one.
            skips = stack_dim is not None and dim > stack_dim
            return meta, dim - 1 if skips else dim, dim
        if type(dim) in LEAF_DIMS:
            return meta, dim, None
        if stack_dim is not None:
            raise Problem(
                f"is a {type(value).__name__}, which holds its members one by one, so "
                f"{self.option} cannot address their keys. Give it one dim, or make it dense."
            )
        dims = [
            self.wrap_dim(d, ndim, value) if type(d) is int else d
            for d in match(dim, value, children, self.option)
        ]
        used = [d for d, child in zip(dims, in_order(children), strict=True) if child is not None]
        if used and all(type(d) is int and d == used[0] for d in used):
            return meta, dims, used[0]
        # The entries have different dims, so keep only the batch dims before the first mapped one.
        assert container.batch_shape is not None and container.remove_dim is not None
        count = len(container.batch_shape(meta))
        kept = [d if type(d) is int else count if type(d) in LEAF_DIMS else 0 for d in used]
        for position in reversed(range(min([count, *kept]), count)):
            meta = container.remove_dim(meta, position)
        return meta, dims, None

    def wrap_dim(self, dim: int, ndim: int, value: object) -> int:
        is_output = self.adds_dim
        if dim < -ndim or (is_output and dim >= ndim):
            raise Problem(
                f"is a {type(value).__name__} with {ndim} batch dims"
                f"{', counting the new one' if is_output else ''}, so dim {dim} is out of range. "
                f"In {self.option}, dims count within its batch shape.",
                IndexError if is_output else ValueError,
            )
        return dim + ndim if dim < 0 else dim
