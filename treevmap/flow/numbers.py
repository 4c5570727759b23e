"""Python numbers in a state or in a branch's result. They become tensors, to differ by example."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from treevmap.compat.dispatch import PlainSubclass, without_function_modes
from treevmap.runtime.frame import current_frame
from treevmap.tree.flatten import flatten
from treevmap.tree.search import tensors_in

T = TypeVar("T")
_PYTHON_NUMBERS = frozenset({bool, int, float, complex})


class NumberTensor(PlainSubclass):
    """A tensor that stands for a Python number. Like that, it is a value: `t += 1` makes a new one.

    Arithmetic among numbers gives a number. The class is dropped when the outermost loop ends.
    """


def as_number(tensor: Tensor) -> Tensor:
    """Only for a tensor that nobody else holds yet."""
    tensor.__class__ = NumberTensor
    return tensor


def _arithmetic(name: str) -> Callable[..., Any]:
    plain = getattr(Tensor, f"__{name}__")

    def method(self: Tensor, *others: Any) -> Any:
        if any(
            type(other) not in _PYTHON_NUMBERS and type(other) is not NumberTensor
            for other in others
        ):
            return plain(self, *others)
        if (name.endswith("truediv") or float in map(type, others)) and not _is_inexact(self):
            self = self.to(_precision(()))
        result = plain(self, *others)
        return result if result is self else as_number(result)

    return method


for _name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split():  # noqa: SIM905
    for _method, _plain in ((_name, _name), (f"i{_name}", _name), (f"r{_name}", f"r{_name}")):
        setattr(NumberTensor, f"__{_method}__", _arithmetic(_plain))
for _name in ("neg", "abs"):
    setattr(NumberTensor, f"__{_name}__", _arithmetic(_name))


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _precision(beside: Sequence[Tensor]) -> torch.dtype:
    """That of the tensors `beside` a float. Without any, float64 if all the map's inputs are."""
    reals = {tensor.dtype.to_real() for tensor in beside if _is_inexact(tensor)}
    if not reals:
        inputs = {t.dtype.to_real() for t in current_frame().inputs if _is_inexact(t)}
        reals = inputs if len(inputs) == 1 else reals
    return functools.reduce(torch.promote_types, reals, torch.get_default_dtype())


def _is_python_number(value: object) -> bool:
    return type(value) in _PYTHON_NUMBERS


def with_tensors_for_numbers(tree: Any, beside: Sequence[Tensor] = ()) -> Any:
    """They take the precision and the device of the tensors in the tree and `beside` it."""
    if isinstance(tree, Tensor) or (
        type(tree) is tuple and {*map(type, tree)} <= {Tensor, NumberTensor}
    ):
        return tree
    leaves, spec = flatten(tree, is_leaf=_is_python_number, opens_records=True)
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if len(tensors) == len(leaves):
        return tree
    tensors += beside
    tensors = [tensor for tensor in tensors if not tensor.is_cpu] or tensors
    real, device = _precision(tensors), tensors[0].device if tensors else None
    dtypes = {float: real, complex: real.to_complex()}
    for index, leaf in enumerate(leaves):
        if _is_python_number(leaf):
            leaves[index] = as_number(
                torch.tensor(leaf, dtype=dtypes.get(type(leaf)), device=device)
            )
    return spec.unflatten(leaves)


def with_numbers_beside(tree: Any, predicate: object) -> Any:
    """For a state of numbers alone, only the predicate tells the device."""
    with without_function_modes():
        if not isinstance(predicate, Tensor) or predicate.is_cpu:
            return tree
        leaves, spec = flatten(tree)
        if not all(leaf.is_cpu and type(leaf) is NumberTensor for leaf in leaves):
            return tree
    return spec.unflatten([as_number(leaf.to(predicate.device)) for leaf in leaves])


def for_the_caller(tree: T) -> T:
    """Outside all loops, the numbers in `tree` become plain tensors."""
    if type(tree) is not Tensor and not current_frame().is_in_loop:
        for tensor in tensors_in(tree):
            if type(tensor) is NumberTensor:
                tensor.__class__ = Tensor  # type: ignore[assignment]
    return tree
