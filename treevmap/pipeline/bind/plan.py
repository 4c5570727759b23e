"""Binds a call of plain tensors without reading any tree, since the last such call has."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from treevmap.compat.tracing import is_jit_tracing
from treevmap.core.program import Program
from treevmap.pipeline.bind.function import Binding
from treevmap.pipeline.chunks.sources import Sources


class TensorsPlan:
    """What `bind` decided for arguments that were all plain tensors. It holds none of them."""

    def __init__(self, program: Program) -> None:
        self.function, self.dims, self.randomness = (
            program.function,
            program.dims,
            program.randomness,
        )

    @staticmethod
    def suits(args: Sequence[object], binding: Binding) -> bool:
        dims = binding.in_dims if type(binding.in_dims) is tuple else (binding.in_dims,)
        are_tensors = bool(args) and all(
            type(arg) is Tensor and not arg.requires_grad and arg.grad is None for arg in args
        )
        is_simple = binding.mode == "strict" and binding.batch_size is None
        return are_tensors and is_simple and all(type(dim) is int and dim >= 0 for dim in dims)

    def bind(self, args: Sequence[Any]) -> Program | None:
        """None unless `args` are such tensors again, of one size."""
        dims, size = self.dims, -1
        if len(args) != len(dims) or is_jit_tracing():  # it wants the same graph each time
            return None
        for arg, dim in zip(args, dims):  # noqa: B905 - strict is slow
            if (
                type(arg) is not Tensor
                or arg.requires_grad
                or arg.grad is not None
                or arg.dim() <= dim
            ):
                return None
            if size >= 0 and size != arg.size(dim):
                return None
            size = arg.size(dim)
        return Program(
            function=self.function,
            sources=Sources(args, dims, is_strict=True),
            dims=dims,
            size=size,
            randomness=self.randomness,
            whole=[*args],
        )
