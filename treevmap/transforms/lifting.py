"""Lifts derivatives from lists of tensors to any container."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from treevmap.compat.containers import own_collections, parameters_of
from treevmap.containers.flatten import flatten
from treevmap.containers.modules import trainable_parameters
from treevmap.containers.protocol import as_is
from treevmap.containers.spec import Constant
from treevmap.core.errors import Problem
from treevmap.core.frame import current_frame
from treevmap.core.spec import Leaf, TreeSpec, are_containers

Argnums = int | tuple[int, ...]


def is_differentiable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _tensordict_plugin(part: nn.Module) -> Any:
    """The tensordict plugin if `part` is a TensorDictParams. Avoids tensordict's slow import."""
    library = sys.modules.get("tensordict.nn")
    if library is None or not isinstance(part, library.TensorDictParams):
        return None
    from treevmap.containers import tensordicts

    return tensordicts


def _slots(parts: Sequence[nn.Module]) -> list[tuple[Any, Any, Any]]:
    """`(table, key, tensor)` for each tensor in the lists and dicts that can hold parameters."""
    tables = []
    for part in parts:
        tables += [parameters_of(part), *own_collections(part)]
        tables += plugin.tables_within(part) if (plugin := _tensordict_plugin(part)) else []
    return [
        (table, key, value)
        for table in tables
        for key, value in (enumerate(table) if type(table) is list else table.items())
        if isinstance(value, Tensor)
    ]


def _fill(parts: Sequence[nn.Module], slots: Sequence[tuple[Any, Any, Any]]) -> None:
    for table, key, value in slots:
        table[key] = value
    for part in parts:
        if plugin := _tensordict_plugin(part):
            plugin.forget_cached_entries(part)


class Tree:
    """A container flattened to its differentiable `tensors`: for a module, the trainable ones."""

    def __init__(self, value: object, root: str) -> None:
        self.leaves, self.spec = flatten(value, root, lambda leaf: isinstance(leaf, nn.Module))
        self.tensors: list[Tensor] = []
        # The index in `tensors` of each parameter, by id, since modules may share a parameter.
        self.places: dict[int, int] = {}
        # For each leaf, the places of its tensors by name. A lone tensor has the name "".
        self.places_by_leaf = [self._add(leaf) for leaf in self.leaves]

    def _add(self, leaf: Tensor | nn.Module) -> dict[str, int]:
        if isinstance(leaf, nn.Module):
            parameters = trainable_parameters(leaf)
            for parameter in parameters.values():
                if id(parameter) not in self.places:
                    self.places[id(parameter)] = len(self.tensors)
                    self.tensors.append(parameter)
            return {name: self.places[id(parameter)] for name, parameter in parameters.items()}
        if not is_differentiable(leaf):
            return {}
        self.tensors.append(leaf)
        return {"": len(self.tensors) - 1}

    def _filled(self, values: Sequence[object], other: Callable[[Tensor], object]) -> list[Any]:
        """The leaves, with `values` in place of `tensors`. A module becomes a dict of its values.

        A leaf that is not differentiable becomes `other(leaf)`.
        """
        filled: list[Any] = []
        for index, leaf in enumerate(self.leaves):
            places = self.places_by_leaf[index]
            if isinstance(leaf, nn.Module):
                filled.append({name: values[place] for name, place in places.items()})
            else:
                filled.append(values[places[""]] if places else other(leaf))
        return filled

    def of_derivatives(self, values: Sequence[object]) -> object:
        """The container with one of `values` for each of its tensors, and None for the others."""
        return self.spec.unflatten(self._filled(values, lambda leaf: None))

    def other_tensors(self) -> list[Tensor]:
        """The tensors that are not differentiable, such as ints and bools."""
        return [t for t in self.leaves if isinstance(t, Tensor) and not is_differentiable(t)]

    def with_tensors(self, tensors: Sequence[Tensor], others: Sequence[Tensor]) -> object:
        rest = iter(others)
        return self.spec.unflatten(self._filled(tensors, lambda leaf: next(rest)))

    def using(self, tensors: Sequence[Tensor], use: Callable[[Any], object]) -> object:
        """Call `use` on the container rebuilt around `tensors`. Modules are restored afterwards."""
        leaves = [
            tensors[places[""]] if "" in places else leaf
            for leaf, places in zip(self.leaves, self.places_by_leaf, strict=True)
        ]
        return self.with_parameters(tensors, lambda: use(self.spec.unflatten(leaves)))

    def with_parameters(self, tensors: Sequence[Tensor], work: Callable[[], object]) -> object:
        """Call `work` with the modules' parameters temporarily replaced by those in `tensors`."""
        modules = [leaf for leaf in self.leaves if isinstance(leaf, nn.Module)]
        parts = [part for module in modules for part in module.modules()]
        slots = [slot for slot in _slots(parts) if id(slot[2]) in self.places]
        try:
            _fill(parts, [(table, key, tensors[self.places[id(old)]]) for table, key, old in slots])
            return work()
        finally:
            _fill(parts, slots)

    def matched(self, derivatives: object, root: str) -> list[Tensor]:
        """The inverse of `of_derivatives`. Entries are matched by their keys, in any order."""
        leaves, spec = flatten(derivatives, root)
        found: dict[int, Tensor] = {}
        for path, ours, theirs in self.spec.match(spec, root):
            if are_containers(ours, theirs):
                continue
            given = _by_dotted_name(theirs, leaves)
            index = ours.index if type(ours) is Leaf else None
            places = {} if index is None else self.places_by_leaf[index]
            for name, place in places.items():
                value, shape = given.get(name), self.tensors[place].shape
                if value is None or value.shape != shape:
                    got = "missing" if value is None else f"of shape {list(value.shape)}"
                    where = f"{path}[{name!r}]" if name else path
                    raise Problem(
                        f"is {got}. Give one of shape {list(shape)}.", RuntimeError, where
                    )
                found.setdefault(place, value)
            if index is None and any(map(is_differentiable, given.values())):
                raise Problem("has no counterpart. Leave it out.", RuntimeError, path)
        return [found[place] for place in range(len(self.tensors))]


def _by_dotted_name(spec: TreeSpec | None, leaves: Sequence[Tensor]) -> dict[str, Tensor]:
    """The tensors within `spec`, named as `named_parameters` would. A lone tensor has no name."""
    if type(spec) is Leaf:
        return {"": leaves[spec.index]}
    return {
        f"{key}.{name}".strip("."): tensor
        for key, child in (spec.children() if spec else ())
        for name, tensor in _by_dotted_name(child, leaves).items()
    }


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
        derivative = None if is_compiling() else current_frame().derivative
        adopted = as_is if derivative is None else derivative.adopted
        args = [given[i] if i in given else adopted(arg) for i, arg in enumerate(self.args)]
        return self.func(*args, **self.kwargs)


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
