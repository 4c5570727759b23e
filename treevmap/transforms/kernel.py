"""`kernel()`: makes a function that needs real storage mappable and differentiable."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar, cast, overload

import torch
from torch import Tensor

from treevmap.compat.devices import back_on
from treevmap.compat.graph import next_node_number
from treevmap.compat.transforms import (
    current_level,
    draws_are_shared,
    is_wrapped,
    outside_transforms,
)
from treevmap.containers.flatten import flatten
from treevmap.core.errors import Problem, title_of
from treevmap.core.events import Cause, timed
from treevmap.core.frame import in_new_frame, refuse_recording
from treevmap.core.spec import TreeSpec
from treevmap.factored.tensor import as_dense
from treevmap.rules.shared_functions import has_linear_backward
from treevmap.transforms.closures import as_variable
from treevmap.watch.draws import DrawPolicy, RngSnapshot
from treevmap.watch.overlap import shares_memory
from treevmap.watch.writes import WriteTracker

P = ParamSpec("P")
R = TypeVar("R")

_FOR_EACH = Cause(
    "",
    "a kernel is launched for each example",
    "Write it in torch's ops, or give treevmap.kernel its fold, and map no weight.",
)


def _dense(tensor: Any) -> Any:
    tensor = as_dense(tensor)
    if tensor is None or (tensor.is_contiguous() and 0 not in tensor.stride()):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class _FlatKernel:
    """A kernel from flat tensors to flat tensors. `folds` flags the inputs that `fold=` names."""

    def __init__(self, run: Callable[..., Sequence[Tensor]], folds: Sequence[bool]) -> None:
        self.run, self.folds = run, folds
        self.drew = False

    def launch(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Call the kernel on unwrapped tensors. Its own backward gets dense gradients too."""
        inputs = [*map(_dense, tensors)]
        tracker = WriteTracker(inputs)
        outputs = self.run(*inputs)
        for tensor in tracker.written():
            if not any(shares_memory(tensor, output) for output in outputs):
                raise Problem("writes to an argument, which may be a copy. Return the result.")
        for output in outputs:
            if output.grad_fn is not None:
                output.register_hook(_dense)
        return outputs

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        if current_level() is None:
            return self.launch(tensors)
        return in_new_frame(False, self._transformed, tensors)

    def _transformed(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if not any(map(is_wrapped, tensors)):
            first_node = next_node_number()
            with RngSnapshot() as draws, outside_transforms():
                outputs = self.launch(tensors)
            if draws.moved() and not draws_are_shared():
                raise Problem(
                    "draws random numbers but gets no mapped argument, so all examples would share "
                    'one draw. Pass it a mapped tensor, or use randomness="same".',
                    RuntimeError,
                )
            if has_linear_backward([*outputs], first_node):
                return outputs
        return cast(Sequence[Tensor], _Transformed.apply(self, *tensors))  # type: ignore[no-untyped-call]

    def backward(self, needs: Sequence[bool], used: Sequence[int]) -> "_FlatKernel":
        """This kernel's backward, as a kernel of its inputs and the `used` outputs' gradients."""
        count = len(self.folds)

        def run(*tensors: Tensor) -> Sequence[Tensor]:
            keeps_graph = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
            with torch.enable_grad():
                inputs = [
                    as_variable(tensor, keeps_graph) if need else tensor
                    for tensor, need in zip(tensors, needs, strict=False)
                ]
                results = self.launch(inputs)
                pairs = zip(used, tensors[count:], strict=True)
                live = [(results[i], grad) for i, grad in pairs if results[i].requires_grad]
            wanted = [tensor for tensor, need in zip(inputs, needs, strict=True) if need]
            if not live:
                raise RuntimeError(
                    "kernel: it has no backward. Write it as an autograd.Function, or detach its "
                    "arguments."
                )
            outputs, grads = zip(*live, strict=True)
            return torch.autograd.grad(
                outputs, wanted, grads, create_graph=keeps_graph, materialize_grads=True
            )

        # A folded launch would sum a weight's gradient over the examples.
        can_fold = all(fold for fold, need in zip(self.folds, needs, strict=True) if need)
        return _FlatKernel(run, [fold and can_fold for fold in self.folds])


class _Transformed(torch.autograd.Function):
    """Takes a kernel down through the active transforms, one level at a time."""

    calls_users_backward = True

    @staticmethod
    def forward(kernel: _FlatKernel, *tensors: Tensor) -> tuple[Tensor, ...]:
        with RngSnapshot() as draws, torch.enable_grad():
            outputs = kernel.launch([tensor.detach() for tensor in tensors])
        if any(output.requires_grad for output in outputs):
            raise Problem(
                "uses a tensor that requires grad and is not an argument, whose gradient a "
                "torch.func transform would lose. Pass it as an argument, or detach it.",
                RuntimeError,
            )
        kernel.drew = kernel.drew or bool(draws.moved())
        return tuple(outputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.kernel = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.set_materialize_grads(False)  # the kernel's own Function decides whether to get zeros

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        if ctx.kernel.drew:
            raise RuntimeError(
                "kernel: under torch.func, backward runs the kernel again, and would get other "
                "random numbers. Draw them outside, and pass them as an argument."
            )
        needs = ctx.needs_input_grad[1:]
        if not (used := [i for i, grad in enumerate(grads) if grad is not None]):
            return None, *[None] * len(needs)
        kernel = ctx.kernel.backward(needs, used)
        kernel.folds = [*kernel.folds, *[any(kernel.folds)] * len(used)]
        found = iter(kernel(*ctx.saved_tensors, *[grads[i] for i in used]))
        return None, *[next(found) if need else None for need in needs]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError("kernel: forward mode is not supported. Use grad or jacrev.")

    @staticmethod
    def vmap(info: Any, in_dims: Any, kernel: _FlatKernel, *tensors: Tensor) -> tuple[Any, Any]:
        size, dims = info.batch_size, in_dims[1:]
        folds = all(fold for fold, dim in zip(kernel.folds, dims, strict=True) if dim is not None)
        with DrawPolicy(info.randomness, must_repeat=True) as draws:
            outputs = _folded(kernel, tensors, dims, size) if folds else None
            if outputs is None or (info.randomness == "same" and draws.moved()):
                with timed("hidden loop", _FOR_EACH):
                    outputs = _one_by_one(kernel, tensors, dims, size, draws)
        kernel.drew = kernel.drew or bool(draws.moved())
        return tuple(outputs), (0,) * len(outputs)


def _folded(kernel: _FlatKernel, tensors: Sequence[Tensor], dims: Any, size: int) -> list[Tensor]:
    """One launch, with the mapped dim merged into the kernel's own batch dim."""
    inputs, lengths = [], set()
    for tensor, dim, folds in zip(tensors, dims, kernel.folds, strict=True):
        if folds:
            rows = tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
            lengths.add(rows.shape[1] if rows.dim() > 1 else None)
            tensor = rows.flatten(0, 1) if rows.dim() > 1 else rows
        inputs.append(tensor)
    length = lengths.pop()
    if lengths or length is None:
        raise Problem("has fold arguments that lack a common dim 0. Give each one, or unfold it.")
    outputs = kernel(*inputs)
    for output in outputs:
        if output.shape[:1] != (size * length,):
            raise Problem(
                f"returned shape {list(output.shape)} for a folded batch of {size * length}. With "
                "fold, dim 0 of every output must be the batch. Otherwise leave out fold."
            )
    return [output.unflatten(0, (size, length)) for output in outputs]


def _one_by_one(
    kernel: _FlatKernel, tensors: Sequence[Tensor], dims: Any, size: int, draws: DrawPolicy
) -> list[Tensor]:
    if size == 0:
        raise Problem("has no example to learn its output's shape from: the batch is empty.")
    pairs = zip(tensors, dims, strict=True)
    columns = [[tensor] * size if dim is None else tensor.unbind(dim) for tensor, dim in pairs]
    results = []
    for inputs in zip(*columns, strict=True):
        draws.start_run()
        # Clone the outputs, as the kernel may reuse its output buffer.
        results.append([out.clone() for out in kernel(*inputs)])
    return [torch.stack(column) for column in zip(*results, strict=True)]


def _call(fn: Callable[..., Any], fold: Sequence[int], args: Any, kwargs: dict[str, Any]) -> Any:
    if any(position >= len(args) for position in fold):
        raise Problem(f"has fold={tuple(fold)}, but got {len(args)} positional arguments.")
    flats = [flatten(value) for value in (*args, kwargs)]
    inputs = [tensor for tensors, _ in flats for tensor in tensors]
    folds = [position in fold for position, (tensors, _) in enumerate(flats) for _ in tensors]
    # autograd keeps `run` alive, so `run` must not hold the input tensors through `flats`.
    layout = [(len(tensors), spec) for tensors, spec in flats]
    specs: list[TreeSpec] = []  # of the outputs of the first launch
    device = torch.get_default_device()

    def run(*tensors: Tensor) -> Sequence[Tensor]:
        given = iter(tensors)
        *values, keywords = [spec.unflatten([next(given) for _ in range(n)]) for n, spec in layout]
        with back_on(device):
            outputs, spec = flatten(fn(*values, **cast(dict[str, Any], keywords)))
        if not outputs:
            raise Problem("returned no tensor. It must return its results, not write to arguments.")
        specs[:] = specs or [spec]
        if spec == specs[0]:
            return outputs
        return [outputs[index] for index in specs[0].positions_in(spec, "output")]

    refuse_recording("it calls a foreign kernel")
    results = _FlatKernel(run, folds)(*inputs)
    return specs[0].unflatten([*results])


@overload
def kernel(fn: Callable[P, R], fold: int | Iterable[int] = ()) -> Callable[P, R]: ...


@overload
def kernel(*, fold: int | Iterable[int] = ()) -> Callable[[Callable[P, R]], Callable[P, R]]: ...


def kernel(fn: Callable[..., Any] | None = None, fold: int | Iterable[int] = ()) -> Any:
    """Make a foreign kernel mappable, in any mode and under plain `torch.vmap`.

    >>> import numpy as np, torch, treevmap
    >>> @treevmap.kernel(fold=(0,))
    ... def sort_rows(x):
    ...     return torch.from_numpy(np.sort(x.numpy()))
    >>> treevmap.vmap(sort_rows)(torch.tensor([[[2, 1]], [[4, 3]]])).tolist()
    [[[1, 2]], [[3, 4]]]

    Args:
        fn: An `autograd.Function.apply`, a custom op, or any function that needs real storage.
            It gets contiguous tensors, must not write to them, and returns its results.
        fold: The positions of the arguments whose dim 0 is the kernel's own batch dim, as it
            must be of every output. If only these are mapped, the kernel launches once.
            Otherwise it launches once for each example.
    """
    positions = (fold,) if isinstance(fold, int) else tuple(fold)
    if not all(type(position) is int and position >= 0 for position in positions):
        raise ValueError(f"kernel: fold must hold positions of arguments, not {fold!r}.")
    if fn is None:
        return lambda fn: kernel(fn, positions)
    if not callable(fn):
        raise TypeError(f"kernel: fn must be callable, not {fn!r}.")

    def mappable(*args: Any, **kwargs: Any) -> Any:
        try:
            return _call(fn, positions, args, kwargs)
        except Problem as problem:
            problem.path = problem.path or "it"
            raise problem.public(title_of(fn, "kernel")) from None

    return functools.update_wrapper(mappable, fn, updated=())
