"""Lifts derivatives from lists of tensors to any container."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from treevmap.compat.containers import own_collections, parameters_of
from treevmap.containers.modules import trainable_parameters
from treevmap.containers.protocol import as_is
from treevmap.core.errors import Problem
from treevmap.core.spec import Leaf, TreeSpec
from treevmap.runtime.frame import current_frame
from treevmap.tree.flatten import flatten
from treevmap.tree.spec import Constant

Argnums = int | tuple[int, ...]


def is_differentiable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _tensordict_plugin(part: nn.Module) -> Any:
    """None unless `part` is a TensorDictParams. Importing tensordict would take a second."""
    library = sys.modules.get("tensordict.nn")
    if library is None or not isinstance(part, library.TensorDictParams):
        return None
    from treevmap.containers import tensordicts

    return tensordicts


def _slots(parts: Sequence[nn.Module]) -> list[tuple[Any, Any, Any]]:
    """Each table in which these modules can keep a parameter, with each of its keys and values."""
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

    def other_tensors(self) -> list[Tensor]:
        """Those that have no derivative."""
        return [t for t in self.leaves if isinstance(t, Tensor) and not is_differentiable(t)]

    def with_tensors(self, tensors: Sequence[Tensor], others: Sequence[Tensor]) -> object:
        rest = iter(others)
        return self.spec.unflatten(self._filled(tensors, lambda leaf: next(rest)))

    def using(self, tensors: Sequence[Tensor], use: Callable[[Any], object]) -> object:
        """`use` the container with other `tensors`. Modules have them only for that time."""
        leaves = self._filled(tensors, lambda leaf: leaf)
        modules = {
            i: self.leaves[i]
            for i, parameters_by_name in enumerate(self.names)
            if parameters_by_name is not None
        }
        leaves = [modules.get(index, leaf) for index, leaf in enumerate(leaves)]
        return self.with_parameters(tensors, lambda: use(self.spec.unflatten(leaves)))

    def with_parameters(self, tensors: Sequence[Tensor], work: Callable[[], object]) -> object:
        """Do `work` while the modules have their share of `tensors` as parameters."""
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
        given = {keys: (path, leaves[index]) for keys, path, index in _leaf_paths(spec, root)}
        found: dict[int, Tensor] = {}
        places = self._filled(range(len(self.tensors)), lambda leaf: None)
        for keys, path, index in _leaf_paths(self.spec, root):
            entry = places[index]
            for name, place in entry.items() if type(entry) is dict else [(None, entry)]:
                more = () if name is None else tuple(name.split("."))
                _, value = given.pop((*keys, *more), (None, None))
                if place is None:
                    continue
                shape = self.tensors[place].shape
                if value is None or value.shape != shape:
                    got = "missing" if value is None else f"of shape {list(value.shape)}"
                    where = path if name is None else f"{path}[{name!r}]"
                    raise Problem(
                        f"is {got}. Give one of shape {list(shape)}.", RuntimeError, where
                    )
                found.setdefault(place, value)
        for path, value in given.values():
            if is_differentiable(value) and not any(self.names):  # a module may also have buffers
                raise Problem("has no counterpart. Leave it out.", RuntimeError, path)
        return [found[place] for place in range(len(self.tensors))]


def _leaf_paths(spec: TreeSpec, root: str) -> Iterator[tuple[tuple[str, ...], str, int]]:
    """The keys, the path and the index of each leaf. A key "a.b" counts as "a" and then "b"."""
    pending: list[tuple[tuple[str, ...], str, TreeSpec]] = [((), root, spec)]
    while pending:
        keys, path, spec = pending.pop()
        if type(spec) is Leaf:
            yield keys, path, spec.index
        pending += [
            ((*keys, *str(key).split(".")), path + spec.accessor(key), child)
            for key, child in spec.children()
        ]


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
