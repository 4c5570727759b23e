"""Lifts torch.func's transforms from lists of tensors to any container."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.func import functional_call

from treevmap.containers.modules import trainable_parameters
from treevmap.core.errors import Problem
from treevmap.core.spec import TreeSpec
from treevmap.tree.flatten import flatten
from treevmap.tree.spec import Constant

Argnums = int | tuple[int, ...]


def is_differentiable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


class _Holder(nn.Module):
    def __init__(self, modules: Sequence[nn.Module]) -> None:
        super().__init__()
        self.held = nn.ModuleList(modules)

    def forward(self, run: Callable[[], object]) -> object:
        return run()


class Tree:
    """A container, as the list of its differentiable `tensors`. A module has its trainable ones."""

    def __init__(self, value: object, root: str) -> None:
        self.leaves, self.spec = flatten(value, root, lambda leaf: isinstance(leaf, nn.Module))
        self.names = [
            trainable_parameters(leaf) if isinstance(leaf, nn.Module) else None
            for leaf in self.leaves
        ]
        self.tensors: list[Tensor] = []
        self.places: dict[int, int] = {}  # of parameters by id, as modules may share one
        self.tensor_places: dict[int, int] = {}  # of the other tensors, by their leaf's index
        for index, (leaf, parameters_by_name) in enumerate(
            zip(self.leaves, self.names, strict=True)
        ):
            if parameters_by_name is None and is_differentiable(leaf):
                self.tensor_places[index] = len(self.tensors)
                self.tensors.append(leaf)
            for parameter in (parameters_by_name or {}).values():
                if id(parameter) not in self.places:
                    self.places[id(parameter)] = len(self.tensors)
                    self.tensors.append(parameter)

    def _filled(self, values: Sequence[object], other: Callable[[Tensor], object]) -> list[Any]:
        return [
            {
                name: values[self.places[id(parameter)]]
                for name, parameter in parameters_by_name.items()
            }
            if parameters_by_name is not None
            else (values[self.tensor_places[index]] if index in self.tensor_places else other(leaf))
            for index, (leaf, parameters_by_name) in enumerate(
                zip(self.leaves, self.names, strict=True)
            )
        ]

    def of_derivatives(self, values: Sequence[object]) -> object:
        """The container with one of `values` for each of its tensors, and None for the others."""
        return self.spec.unflatten(self._filled(values, lambda leaf: None))

    def using(self, tensors: Sequence[Tensor], use: Callable[[Any], object]) -> object:
        """`use` the container with other `tensors`. Modules have them only for that time."""
        leaves = self._filled(tensors, lambda leaf: leaf)
        modules = {
            i: self.leaves[i]
            for i, parameters_by_name in enumerate(self.names)
            if parameters_by_name is not None
        }
        leaves = [modules.get(index, leaf) for index, leaf in enumerate(leaves)]
        if not modules:
            return use(self.spec.unflatten(leaves))
        # Each slot is named once: torch restores the wrong tensor to a layer that has two names.
        holder = _Holder([*modules.values()])
        parameters = {
            name: tensors[self.places[id(parameter)]]
            for prefix, part in holder.named_modules()
            for name, parameter in part.named_parameters(prefix, False, remove_duplicate=False)
            if id(parameter) in self.places
        }
        return functional_call(
            holder, parameters, lambda: use(self.spec.unflatten(leaves)), tie_weights=False
        )


class Lifted:
    """One call of `func`, as a function of the tensors of the arguments at `argnums`."""

    def __init__(
        self, func: Callable[..., Any], argnums: Argnums, has_aux: bool, args: Any, kwargs: Any
    ) -> None:
        self.func, self.has_aux, self.args, self.kwargs = func, has_aux, args, kwargs
        self.positions = _positions(argnums, len(args))
        self.is_single = isinstance(argnums, int)
        chosen = [args[position] for position in self.positions]
        self.inputs = Tree(chosen[0] if self.is_single else tuple(chosen), "the argument")
        self.aux: TreeSpec = Constant(None)
        if not self.inputs.tensors:
            raise Problem(
                "argnums names no floating-point tensor and no trainable parameter.", RuntimeError
            )

    def __call__(self, *tensors: Tensor) -> tuple[Any, list[Tensor]]:
        """The function's value, and the tensors of its aux."""
        value: Any = self.inputs.using(tensors, self._call)
        if not self.has_aux:
            return value, []
        if not isinstance(value, tuple) or len(value) != 2:
            raise Problem("with has_aux=True the function must return (output, aux).", RuntimeError)
        aux, self.aux = flatten(value[1], "aux")
        return value[0], aux

    def _call(self, chosen: Any) -> object:
        given = dict(zip(self.positions, [chosen] if self.is_single else chosen, strict=True))
        return self.func(*[given.get(i, arg) for i, arg in enumerate(self.args)], **self.kwargs)


def _positions(argnums: Argnums, count: int) -> list[int]:
    numbers = [argnums] if isinstance(argnums, int) else argnums
    if not isinstance(numbers, (list, tuple)) or not all(isinstance(n, int) for n in numbers):
        raise Problem(f"argnums must be an int or a tuple of ints, not {argnums!r}.", RuntimeError)
    positions = [number % max(1, count) for number in numbers if -count <= number < count]
    if not positions or len({*positions}) < len(numbers):
        raise Problem(
            f"argnums={argnums!r} must name different ones of the {count} positional arguments.",
            RuntimeError,
        )
    return positions
