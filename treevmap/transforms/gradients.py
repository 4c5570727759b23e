"""`grad` and the Jacobians of torch.func, over any container."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from treevmap.api import Randomness, vmap
from treevmap.core.errors import Problem
from treevmap.core.names import title_of
from treevmap.transforms.lifting import Argnums, Lifted, Tree

Function = Callable[..., Any]
ChunkSize = int | str | None


def _transform(
    name: str, func: Function, argnums: Argnums, has_aux: bool, apply: Callable[[Lifted], Any]
) -> Function:
    def transformed(*args: Any, **kwargs: Any) -> Any:
        try:
            return apply(Lifted(func, argnums, has_aux, args, kwargs))
        except Problem as problem:
            raise problem.public(title_of(func, name)) from None

    return (
        transformed if is_compiling() else functools.update_wrapper(transformed, func, updated=())
    )


def _gradient(lifted: Lifted) -> tuple[Any, Any, Any]:
    tensors = lifted.inputs.tensors
    slopes, (value, aux) = torch.func.grad_and_value(lambda inputs: lifted(*inputs), has_aux=True)(
        tensors
    )
    return lifted.inputs.of_derivatives(slopes), value, lifted.aux.unflatten(aux)


def grad(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """`torch.func.grad` for any container. The gradient has the container's class.

    >>> import torch, treevmap, types
    >>> line = types.SimpleNamespace(slope=torch.tensor(2.0), steps=torch.tensor(3), unit="m")
    >>> treevmap.grad(lambda p: p.slope * p.steps)(line)
    namespace(slope=tensor(3.), steps=None, unit='m')

    Integer and bool tensors give None, and other leaves pass through. A module gives a dict of its
    trainable parameters by name.
    """

    def apply(lifted: Lifted) -> Any:
        gradient, _, aux = _gradient(lifted)
        return (gradient, aux) if has_aux else gradient

    return _transform("grad", func, argnums, has_aux, apply)


def grad_and_value(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """`grad`, and what the function returned.

    >>> import torch, treevmap
    >>> treevmap.grad_and_value(lambda d: d["x"] ** 2)({"x": torch.tensor(3.0)})
    ({'x': tensor(6.)}, tensor(9.))
    """

    def apply(lifted: Lifted) -> Any:
        gradient, value, aux = _gradient(lifted)
        return gradient, (value, aux) if has_aux else value

    return _transform("grad_and_value", func, argnums, has_aux, apply)


class _Jacobian:
    """`lifted`, with its output as a list of tensors too."""

    def __init__(self, lifted: Lifted) -> None:
        self.lifted, self.inputs = lifted, _real(lifted.inputs)

    def __call__(self, *tensors: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        value, aux = self.lifted(*tensors)
        self.outputs = _real(Tree(value, "output"))
        return self.outputs.tensors, aux

    def result(self, blocks: Sequence[Sequence[Tensor]], aux: Sequence[Tensor]) -> Any:
        """`blocks` are by output, then by input."""
        jacobian = self.outputs.of_derivatives([*map(self.inputs.of_derivatives, blocks)])
        return (jacobian, self.lifted.aux.unflatten(aux)) if self.lifted.has_aux else jacobian


def _real(tree: Tree) -> Tree:
    if not tree.tensors or any(tensor.is_complex() for tensor in tree.tensors):
        raise Problem("a Jacobian needs real floating-point inputs and outputs.", RuntimeError)
    return tree


def _over_basis(
    like: Sequence[Tensor], push: Callable[[tuple[Tensor, ...]], Any], **options: Any
) -> Any:
    """Map `push` over the unit vectors of tensors `like` these. Only a chunk's exist at a time."""
    kinds = [(tensor.shape, tensor.dtype, tensor.device) for tensor in like]
    starts = [0, *itertools.accumulate(tensor.numel() for tensor in like)]

    def at(number: Tensor) -> Any:
        units = [
            (torch.arange(start, start + shape.numel(), device=device) == number.to(device))
            .to(dtype)
            .view(shape)
            for start, (shape, dtype, device) in zip(starts, kinds, strict=False)
        ]
        return push(tuple(units))

    return vmap(at, **options)(torch.arange(starts[-1], device=like[0].device))


def jacrev(
    func: Function, argnums: Argnums = 0, *, has_aux: bool = False, chunk_size: ChunkSize = None
) -> Function:
    """`torch.func.jacrev` for any container. `chunk_size` counts output entries, or is a budget.

    >>> import torch, treevmap
    >>> treevmap.jacrev(lambda d: d["x"] * 2, chunk_size=1)({"x": torch.ones(2)})["x"].tolist()
    [[2.0, 0.0], [0.0, 2.0]]
    """
    vmap(func, chunk_size=chunk_size)  # a bad size is refused now

    def apply(lifted: Lifted) -> Any:
        flat = _Jacobian(lifted)
        outputs, pull, aux = torch.func.vjp(flat, *flat.inputs.tensors, has_aux=True)  # type: ignore[misc]
        rows = _over_basis(outputs, lambda units: pull([*units]), chunk_size=chunk_size)
        parts = [block.split([y.numel() for y in outputs]) for block in rows]
        blocks = [
            [block[i].reshape((*y.shape, *block[i].shape[1:])) for block in parts]
            for i, y in enumerate(outputs)
        ]
        return flat.result(blocks, aux)

    return _transform("jacrev", func, argnums, has_aux, apply)


def jacfwd(
    func: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    randomness: Randomness = "error",
    chunk_size: ChunkSize = None,
) -> Function:
    """`torch.func.jacfwd` for any container. `chunk_size` counts input entries, or is a budget.

    >>> import torch, treevmap
    >>> treevmap.jacfwd(torch.sum, chunk_size=2)(torch.ones(3))
    tensor([1., 1., 1.])
    """
    vmap(func, randomness=randomness, chunk_size=chunk_size)

    def apply(lifted: Lifted) -> Any:
        flat = _Jacobian(lifted)
        inputs = tuple(flat.inputs.tensors)

        def push(units: tuple[Tensor, ...]) -> Any:
            return torch.func.jvp(flat, inputs, units, has_aux=True)[1:]

        columns, aux = _over_basis(inputs, push, randomness=randomness, chunk_size=chunk_size)
        blocks = [
            [
                part.movedim(0, -1).reshape((*part.shape[1:], *x.shape))
                for part, x in zip(block.split([x.numel() for x in inputs]), inputs, strict=True)
            ]
            for block in columns
        ]
        return flat.result(blocks, [tensor[0] for tensor in aux])

    return _transform("jacfwd", func, argnums, has_aux, apply)


def hessian(func: Function, argnums: Argnums = 0, *, chunk_size: ChunkSize = None) -> Function:
    """`torch.func.hessian` for any container. `chunk_size` counts input entries, or is a budget.

    >>> import torch, treevmap
    >>> treevmap.hessian(lambda x: x.prod(), chunk_size=1)(torch.tensor([2.0, 3.0])).tolist()
    [[0.0, 1.0], [1.0, 0.0]]
    """
    return jacfwd(jacrev(func, argnums), argnums, chunk_size=chunk_size)
