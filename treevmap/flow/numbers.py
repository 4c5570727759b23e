"""Turns Python numbers in a carry or a branch's result into tensors, which can differ by example.

Such a tensor has a weak type, as JAX calls it: it takes the dtype of the tensors that it meets.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from treevmap.compat.devices import widest_float
from treevmap.compat.dispatch import (
    PlainSubclass,
    no_function_modes,
    no_subclass_overrides,
    without_function_modes,
)
from treevmap.compat.tensors import is_true_for_all
from treevmap.compat.transforms import is_batched, is_wrapped
from treevmap.containers.flatten import flatten
from treevmap.containers.search import tensors_in
from treevmap.core.frame import current_frame
from treevmap.core.level import after_the_run
from treevmap.watch.storages import map_tensors, tensors_among

T = TypeVar("T")
_PYTHON_NUMBERS = frozenset({bool, int, float, complex})
_OPERATORS = "add sub mul truediv floordiv mod pow and or xor lshift rshift"
_FUNCTIONS = (
    "add sub rsub mul div true_divide floor_divide remainder fmod pow where stack "
    "maximum minimum max min fmax fmin clamp clip clamp_min clamp_max"
)
_PROMOTING = {*_FUNCTIONS.split(), *(f"__{name}__" for name in _OPERATORS.split())}
# Adding up to `_COUNTING_STEP` needs no overflow check: from below `_LARGE_INT`, it would take
# 2**46 such steps to overflow.
_LARGE_INT, _COUNTING_STEP = 2**62, 2**16


class NumberTensor(PlainSubclass):
    """A tensor that stands for a Python number, and is as immutable: `t += 1` makes a new one.

    Arithmetic among numbers gives a number. Anything else gives a plain tensor.
    """

    exact: Any = None  # the Python number, if all examples are known to have that one

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if len(types) > 1 and (others := tuple(t for t in types if t not in (cls, Tensor))):
            # Another subclass's override would decline our class, which it does not know.
            return others[0].__torch_function__(func, others, args, kwargs or {})
        name = getattr(func, "__name__", "")
        is_write = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if is_write and args and type(args[0]) is cls:
            args[0].exact = None
        with no_subclass_overrides():
            if name in _PROMOTING:
                return _weakly(func, args, kwargs or {})
            return func(*args, **kwargs or {})


def as_number(tensor: Tensor, exact: Any = None) -> Tensor:
    """Mark a tensor as a number, in place. Nobody else may hold it yet."""
    tensor.__class__ = NumberTensor
    if exact is not None:
        vars(tensor)["exact"] = exact
        if type(exact) is int and abs(exact) >= _LARGE_INT:
            current_frame().has_large_ints = True
    return tensor


def _exact(operand: Any) -> Any:
    return getattr(operand, "exact", None) if isinstance(operand, Tensor) else operand


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _overflow(dtype: torch.dtype) -> OverflowError:
    return OverflowError(
        f"treevmap: a Python int in control flow is held as {dtype}, and its value does not fit. "
        "Use a float or a wider dtype. To let it wrap around, make it a tensor."
    )


# ---------------------------------------------------------------- a number meets a tensor


def fits(number: Tensor, dtype: torch.dtype) -> bool:
    """Whether `dtype` holds the number of each example. Floats may be rounded."""
    if _is_inexact(dtype) or number.dtype is not torch.int64 or dtype in (torch.int64, torch.bool):
        return torch.can_cast(number.dtype, dtype)
    if type(value := _exact(number)) is int:
        return torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max
    return number.is_meta or is_true_for_all(number.to(dtype).long() == number)


def cast(number: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast a number. A float is rebuilt from its Python value, as the tensor may be rounded."""
    if type(value := _exact(number)) is float and number.dtype is not dtype:
        return torch.tensor(value, dtype=dtype, device=number.device)
    return number.to(dtype)


def _weakly(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a function that promotes dtypes, so that only the tensors decide the result's dtype."""
    with no_function_modes():
        given = tensors_among((*args, *kwargs.values()))
        numbers = {t.dtype for t in given if type(t) is NumberTensor}
        dtypes = {t.dtype for t in given if type(t) is not NumberTensor} - {torch.bool}
    if not dtypes or numbers <= dtypes:
        return func(*args, **kwargs)
    dtype = functools.reduce(torch.promote_types, dtypes)
    if dtype is torch.float64 and torch.float32 in numbers:
        args = map_tensors(lambda t: cast(t, dtype) if type(_exact(t)) is float else t, args)
    # Cast only the result. As with a Python number, half precision must not round the operands.
    result = func(*args, **kwargs)
    with no_function_modes():
        own = result.dtype if type(result) is Tensor else torch.bool
    if own is torch.bool or not torch.can_cast(own, dtype):
        return result
    if not _is_inexact(dtype) and not all(fits(t, dtype) for t in given if type(t) is NumberTensor):
        raise _overflow(dtype)
    return result.to(dtype) if own in numbers - dtypes else result


# ---------------------------------------------------------------- arithmetic among numbers


def _among_numbers(name: str, operands: Sequence[Any]) -> Any:
    """Apply the operator `name` to numbers, with Python's semantics rather than torch's."""
    values = [*map(_exact, operands)]
    if type(values[0]) is type(values[-1]) is int and name != "__truediv__":
        exact = getattr(operator, name)(*values)
        if type(exact) is float or not -(2**63) <= exact < 2**63:
            return exact  # keep it in Python: a later `%` may bring it back into int64's range
        with (
            no_function_modes()
            if not any(map(is_wrapped, tensors_among(operands)))
            else contextlib.nullcontext()
        ):
            return as_number(_by_torch(name, *operands), exact)
    with no_function_modes():
        dtypes = {x.dtype for x in operands if type(x) is NumberTensor}
    if not dtypes <= {torch.int64, torch.bool} or name in ("__and__", "__or__", "__xor__"):
        return as_number(_by_torch(name, *operands))
    if name == "__truediv__" or not {float, complex}.isdisjoint(map(type, operands)):
        return as_number(_by_torch(name, *map_tensors(lambda t: t.to(_precision(())), operands)))
    if torch.bool in dtypes:  # True + True is 2
        operands = map_tensors(Tensor.long, operands)
    result = _by_torch(name, *operands)
    if name not in ("__floordiv__", "__mod__", "__rshift__"):
        _check_range(name, operands, values, result)
    return as_number(result)


def _by_torch(name: str, first: Any, *others: Any) -> Any:
    if isinstance(first, Tensor):
        return getattr(Tensor, name)(first, *others)
    return getattr(Tensor, f"__r{name[2:]}")(*others, first)


def _check_range(name: str, operands: Sequence[Any], values: list[Any], result: Tensor) -> None:
    """Raise if `result` overflowed int64, which is detected by repeating the op in floats."""
    frame, step = current_frame(), values[0] or values[-1]
    is_counting = name in ("__add__", "__sub__") and step and abs(step) <= _COUNTING_STEP
    if ((is_counting or len(operands) == 1) and not frame.has_large_ints) or result.is_meta:
        return
    wide = widest_float(result.device)
    a, *b = (x.to(wide) if isinstance(x, Tensor) else float(x) for x in operands)
    estimate: Any = a * 2.0 ** b[0] if name == "__lshift__" else getattr(operator, name)(a, *b)
    if name == "__pow__" and not is_true_for_all((estimate == 0) | (estimate.abs() >= 1)):
        raise _overflow(torch.int64)  # a negative exponent
    if frame.has_large_ints or not is_true_for_all(estimate.abs() < _LARGE_INT):
        frame.has_large_ints = True
        if not is_true_for_all((estimate - result).abs() < _LARGE_INT):
            raise _overflow(torch.int64)


def _operator(name: str, is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: Tensor, *others: Any) -> Any:
        operands = (*others, self) if is_reflected else (self, *others)
        kind = type(others[0]) if others else NumberTensor
        if kind in _PYTHON_NUMBERS or kind is NumberTensor:
            with no_subclass_overrides():
                return _among_numbers(name, operands)
        if kind is Tensor:
            with no_subclass_overrides():
                return _weakly(getattr(Tensor, name), operands, {})
        return getattr(Tensor, f"__r{name[2:]}" if is_reflected else name)(self, *others)

    return method


for _name in _OPERATORS.split():
    for _prefix in ("", "i", "r"):
        setattr(NumberTensor, f"__{_prefix}{_name}__", _operator(f"__{_name}__", _prefix == "r"))
for _name in ("__neg__", "__abs__"):
    setattr(NumberTensor, _name, _operator(_name))

# ---------------------------------------------------------------- numbers in trees


def _precision(beside: Sequence[Tensor]) -> torch.dtype:
    """The dtype for a Python float: that of the tensors `beside` it, or of the map's inputs."""
    with no_function_modes():
        reals = {t.dtype.to_real() for t in beside if _is_inexact(t.dtype)}
        if not reals:
            inputs = {t.dtype.to_real() for t in current_frame().inputs if _is_inexact(t.dtype)}
            reals = inputs if len(inputs) == 1 else reals
    return functools.reduce(torch.promote_types, reals, torch.get_default_dtype())


def _is_python_number(value: object) -> bool:
    return type(value) in _PYTHON_NUMBERS


def with_tensors_for_numbers(tree: Any, beside: Sequence[Tensor] = ()) -> Any:
    """Numbers become tensors, with the precision and device of those in `tree` and `beside`."""
    if isinstance(tree, Tensor) or (
        type(tree) is tuple and {*map(type, tree)} <= {Tensor, NumberTensor}
    ):
        return tree
    leaves, spec = flatten(tree, is_leaf=_is_python_number, opens_records=True)
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if len(tensors) == len(leaves):
        return tree
    tensors += beside
    with no_function_modes():
        tensors = [tensor for tensor in tensors if not tensor.is_cpu] or tensors
        real, device = _precision(tensors), tensors[0].device if tensors else None
    dtypes = {float: real, complex: real.to_complex()}
    for index, leaf in enumerate(leaves):
        if type(leaf) is int and not -(2**63) <= leaf < 2**63:
            raise _overflow(torch.int64)
        if _is_python_number(leaf):
            tensor = torch.tensor(leaf, dtype=dtypes.get(type(leaf)), device=device)
            leaves[index] = as_number(tensor, leaf)
    return spec.unflatten(leaves)


def with_numbers_beside(tree: Any, predicate: object) -> Any:
    """If `tree` holds only numbers, move them to the predicate's device, the only one known."""
    with without_function_modes():
        if not isinstance(predicate, Tensor) or predicate.is_cpu:
            return tree
        leaves, spec = flatten(tree)
        if not all(type(leaf) is NumberTensor and leaf.is_cpu for leaf in leaves):
            return tree
    return spec.unflatten([as_number(leaf.to(predicate.device), leaf.exact) for leaf in leaves])


def for_the_caller(tree: T, stays_weak: bool = False) -> T:
    """Turn the numbers in `tree` into plain tensors, unless a `while_loop` or `scan` is running.

    With `stays_weak`, they stay weakly typed until the map has run, because a Python loop over
    the examples would get Python numbers here.
    """
    if type(tree) is not Tensor and not (frame := current_frame()).is_in_loop:
        for number in [tensor for tensor in tensors_in(tree) if type(tensor) is NumberTensor]:
            if not (stays_weak and frame.is_call):
                _make_plain(number)
            elif not is_batched(number):  # a batched number does not outlive its level
                after_the_run(functools.partial(_make_plain, number))
    return tree


def _make_plain(number: Tensor) -> None:
    vars(number).pop("exact", None)
    number.__class__ = Tensor
