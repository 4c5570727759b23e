"""A fast path for calls on plain tensors, which reuses what binding decided for an earlier call."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any

from torch import Tensor

from treevmap.compat.tracing import is_jit_tracing
from treevmap.compat.transforms import unwrap_at, wrap_at
from treevmap.core.frame import current_frame
from treevmap.core.level import Level
from treevmap.core.program import Chunk, Program
from treevmap.core.rows import Rows
from treevmap.members.gradients import watched_inputs
from treevmap.pipeline.bind.function import Binding, BoundFunction
from treevmap.pipeline.execute.blame import blame
from treevmap.pipeline.execute.vectorized import advise_on
from treevmap.watch.traits import Traits, has_default_dtypes


class TensorsPlan:
    """Runs an unchunked batch in strict mode, bypassing the pipeline. It keeps no user tensors.

    On a small batch, the objects that the pipeline passes along cost as much as the work itself.
    """

    def __init__(self, program: Program, most_rows: int, traits: Traits) -> None:
        self.traits = traits
        assert isinstance(program.function, BoundFunction)
        self.program, self.most_rows = replace(program, sources=(), whole=None), most_rows
        self.function, self.dims = program.function, program.dims
        self.func, self.out_dims = self.function.arguments.func, self.function.binding.out_dims

    @staticmethod
    def suits(args: Sequence[Any], binding: Binding) -> bool:
        dims = binding.in_dims if type(binding.in_dims) is tuple else (binding.in_dims,)
        are_tensors = bool(args) and all(type(arg) is Tensor for arg in args)
        are_dims = all(type(dim) is int and dim >= 0 for dim in dims)
        is_simple = binding.batch_size is None and binding.randomness != "same"
        is_simple = is_simple and binding.seed is None
        return are_tensors and are_dims and is_simple and not watched_inputs(args)

    def size_of(self, args: Sequence[Any]) -> int:
        """The size of the batch, or 0 if the plan does not hold for `args`."""
        size = None
        if len(args) != len(self.dims) or current_frame().stream is not None or is_jit_tracing():
            return 0
        for arg, dim in zip(args, self.dims):  # noqa: B905 - strict is slow
            if (
                type(arg) is not Tensor
                or arg.requires_grad
                or arg.grad is not None
                or arg.is_nested
            ):
                return 0
            if len(shape := arg.shape) <= dim or size not in (None, shape[dim]):
                return 0
            size = shape[dim]
        return size if size and size <= self.most_rows else 0

    def run(self, args: Sequence[Tensor], size: int) -> object:
        level = Level(size, self.program.randomness)
        frame, traits = current_frame(), self.traits
        frame.is_undemanding = traits.is_undemanding
        if traits.promotions:
            frame.has_default_dtypes = has_default_dtypes(traits, (self.func, *args))
        try:
            with level as number:
                level.frame.inputs = args
                value = self.func(*map(wrap_at, args, self.dims, repeat(number)))
                result, dim = unwrap_at(value, number) if type(value) is Tensor else (None, -1)
                if type(result) is not Tensor or dim is None or dim != self.out_dims:
                    result, output = None, self.function.read(value, None, level, Rows(0, size), ())
        except Exception as error:
            if isinstance(error, RuntimeError):
                advise_on(error, args)
            blame(error, self.program, Chunk(Rows(0, size), [*args]))
            raise
        return output.unflatten() if result is None else result
