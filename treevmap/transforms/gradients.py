"""The derivatives of torch.func, over any container."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import torch
from torch import Tensor
from torch.compiler import is_compiling

from treevmap.api import Randomness, vmap
from treevmap.compat.graph import gradient_hooks
from treevmap.compat.tracing import break_graph, constant_while_tracing
from treevmap.compat.transforms import outside_inference_mode
from treevmap.compat.wording import forbids_draws, is_refusal_of_vmap, needs_storage
from treevmap.core.errors import Problem, forget_examples, title_of
from treevmap.core.frame import current_frame
from treevmap.seeds.stream import no_draws_if
from treevmap.transforms.lifting import Argnums, Lifted, Tree
from treevmap.transforms.reverse import Pullback, gradient, in_forward_mode, with_rules

P = ParamSpec("P")
Function = Callable[..., Any]
ChunkSize = int | str | None
_LARGE = 1 << 14  # from this many entries in a weight, factors beat a compiled dense gradient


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


@constant_while_tracing
def _has_hooks(parameter: Tensor) -> bool:
    return bool(gradient_hooks(parameter))


def _is_traced(inputs: Tree) -> bool:
    """Whether Dynamo is tracing, in which case torch's own transform must be used.

    That transform would skip the parameters' hooks, so this breaks the graph if there are any.
    """
    if is_compiling() and any(_has_hooks(inputs.tensors[i]) for i in inputs.places.values()):
        break_graph()
    return is_compiling()


def _gradient(lifted: Lifted) -> tuple[Any, Any, Any]:
    tensors = lifted.inputs.tensors
    recorder = None if is_compiling() else current_frame().recorder
    is_large = recorder and any(
        t.dim() > 1 and t.numel() >= _LARGE and not recorder.has(t) for t in tensors
    )
    # Fall back to eager code, which keeps factors. With control flow, compiling gains more.
    if recorder and is_large and not recorder.has_flow:
        recorder.has_factors = True
        recorder.refuse("its per-example gradients are faster as factors")
    if _is_traced(lifted.inputs):
        by_torch = torch.func.grad_and_value(lambda inputs: lifted(*inputs), has_aux=True)
        slopes, (value, aux) = by_torch(tensors)
    else:
        slopes, value, aux = gradient(lifted, lifted.inputs)
    return lifted.inputs.of_derivatives(slopes), value, lifted.aux.unflatten(aux)


def grad(func: Callable[P, Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[P, Any]:
    """`torch.func.grad` for any container. The gradient has the container's class.

    >>> import torch, treevmap, types
    >>> line = types.SimpleNamespace(slope=torch.tensor(2.0), steps=torch.tensor(3), unit="m")
    >>> treevmap.grad(lambda p: p.slope * p.steps)(line)
    namespace(slope=tensor(3.), steps=None, unit='m')

    Integer and bool tensors give None, and other leaves pass through. A module gives a dict of its
    trainable parameters by name. It takes any model that `backward()` takes.
    """

    def apply(lifted: Lifted) -> Any:
        slopes, _, aux = _gradient(lifted)
        return (slopes, aux) if has_aux else slopes

    return _transform("grad", func, argnums, has_aux, apply)


def grad_and_value(
    func: Callable[P, Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[P, Any]:
    """`grad`, and what the function returned.

    >>> import torch, treevmap
    >>> treevmap.grad_and_value(lambda d: d["x"] ** 2)({"x": torch.tensor(3.0)})
    ({'x': tensor(6.)}, tensor(9.))
    """

    def apply(lifted: Lifted) -> Any:
        slopes, value, aux = _gradient(lifted)
        return slopes, (value, aux) if has_aux else value

    return _transform("grad_and_value", func, argnums, has_aux, apply)


class _Flat:
    """`lifted`, with its output flattened to tensors too. `check` validates input and output."""

    def __init__(self, lifted: Lifted, check: Callable[[Tree], Tree]) -> None:
        self.lifted, self.check, self.inputs = lifted, check, check(lifted.inputs)

    def __call__(self, *tensors: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        value, aux = self.lifted(*tensors)
        self.outputs = self.check(Tree(value, "output"))
        return self.outputs.tensors, aux + self.outputs.other_tensors()

    def of_duals(self) -> Function:
        return self if is_compiling() else in_forward_mode(self.inputs, self)

    def value(self, outputs: Sequence[Tensor], aux: Sequence[Tensor]) -> Any:
        return self.outputs.with_tensors(
            outputs, aux[len(aux) - len(self.outputs.other_tensors()) :]
        )

    def with_aux(self, results: tuple[Any, ...], aux: Sequence[Tensor]) -> tuple[Any, ...]:
        return (*results, self.lifted.aux.unflatten(aux)) if self.lifted.has_aux else results

    def pullback(self) -> tuple[list[Tensor], Callable[..., Sequence[Tensor]], list[Tensor]]:
        if _is_traced(self.inputs):
            return torch.func.vjp(self, *self.inputs.tensors, has_aux=True)  # type: ignore[return-value]
        pull = Pullback(self, self.inputs)
        return pull.outputs, pull, pull.aux

    def jacobian(self, blocks: Sequence[Sequence[Tensor]], aux: Sequence[Tensor]) -> Any:
        """Build the Jacobian's containers from `blocks[output][input]`, and add any aux."""
        jacobian = self.outputs.of_derivatives([*map(self.inputs.of_derivatives, blocks)])
        return (jacobian, self.lifted.aux.unflatten(aux)) if self.lifted.has_aux else jacobian


def _differentiable(tree: Tree) -> Tree:
    if not tree.tensors:
        raise Problem("the function must return a floating-point tensor.", RuntimeError)
    return tree


def vjp(func: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`torch.func.vjp` for any container. Cotangents are matched to the outputs by key.

    >>> import torch, treevmap
    >>> value, pull = treevmap.vjp(lambda d: {"y": d["x"] ** 2}, {"x": torch.tensor(3.0)})
    >>> value, pull({"y": torch.tensor(1.0)})
    ({'y': tensor(9.)}, ({'x': tensor(6.)},))
    """

    def apply(lifted: Lifted) -> tuple[Any, ...]:
        flat = _Flat(lifted, _differentiable)
        outputs, pull, aux = flat.pullback()

        def pull_back(
            cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None
        ) -> Any:
            try:
                seeds = flat.outputs.matched(cotangents, "cotangents")
            except Problem as problem:
                raise problem.public(title_of(func, "vjp")) from None
            return flat.inputs.of_derivatives(pull(seeds, retain_graph, create_graph))

        return flat.with_aux((flat.value(outputs, aux), pull_back), aux)

    result: tuple[Any, ...] = _transform("vjp", func, _all(primals), has_aux, apply)(*primals)
    return result


def jvp(
    func: Function,
    primals: tuple[Any, ...],
    tangents: tuple[Any, ...],
    *,
    strict: bool = False,
    has_aux: bool = False,
) -> tuple[Any, ...]:
    """`torch.func.jvp` for any container. Tangents are matched to the primals by key.

    >>> import torch, treevmap
    >>> point, direction = {"x": torch.tensor(3.0)}, {"x": torch.tensor(1.0)}
    >>> treevmap.jvp(lambda d: d["x"] ** 2, (point,), (direction,))
    (tensor(9.), tensor(6.))
    """
    if not (isinstance(primals, tuple) and isinstance(tangents, tuple)):
        raise RuntimeError("jvp: primals and tangents must be tuples, with an entry per argument.")

    def apply(lifted: Lifted) -> tuple[Any, ...]:
        flat = _Flat(lifted, _differentiable)
        pair = tuple(flat.inputs.tensors), tuple(flat.inputs.matched(tangents, "tangents"))
        push = functools.partial(
            torch.func.jvp, flat.of_duals(), *pair, strict=strict, has_aux=True
        )
        run: Any = push if is_compiling() else lambda: with_rules(outside_inference_mode()(push))
        outputs, pushed, aux = run()
        return flat.with_aux((flat.value(outputs, aux), flat.outputs.of_derivatives(pushed)), aux)

    result: tuple[Any, ...] = _transform("jvp", func, _all(primals), has_aux, apply)(*primals)
    return result


def _all(primals: Sequence[object]) -> tuple[int, ...]:
    return tuple(range(len(primals)))


def _real(tree: Tree) -> Tree:
    if not tree.tensors or any(tensor.is_complex() for tensor in tree.tensors):
        raise Problem("a Jacobian needs real floating-point inputs and outputs.", RuntimeError)
    return tree


def _over_basis(like: Sequence[Tensor], push: Callable[[list[Tensor]], Any], **options: Any) -> Any:
    """Map `push` over the standard basis of the tensors `like`, built one chunk at a time."""
    kinds = [(tensor.shape, tensor.dtype, tensor.device) for tensor in like]
    starts = [0, *itertools.accumulate(tensor.numel() for tensor in like)]

    def jacobian_row(number: Tensor) -> Any:
        units = [
            (torch.arange(start, start + shape.numel(), device=device) == number.to(device))
            .to(dtype)
            .view(shape)
            for start, (shape, dtype, device) in zip(starts, kinds, strict=False)
        ]
        return push(units)

    try:
        with no_draws_if(options.get("randomness", "error")):
            return vmap(jacobian_row, **options)(torch.arange(starts[-1], device=like[0].device))
    except Exception as error:
        forget_examples(error)
        raise


def _else_as_loop(over_basis: Callable[..., Any]) -> Any:
    """Run the backward passes vectorized, or else once per output entry. Repeating them is safe."""
    try:
        return over_basis()
    except RuntimeError as error:
        if not (needs_storage(error) or is_refusal_of_vmap(error) or forbids_draws(error)):
            raise
    return over_basis(mode="loop", randomness="different")


def jacrev(
    func: Callable[P, Any],
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    chunk_size: ChunkSize = None,
) -> Callable[P, Any]:
    """`torch.func.jacrev` for any container. `chunk_size` counts output entries, or is a budget.

    >>> import torch, treevmap
    >>> treevmap.jacrev(lambda d: d["x"] * 2, chunk_size=1)({"x": torch.ones(2)})["x"].tolist()
    [[2.0, 0.0], [0.0, 2.0]]
    """
    vmap(func, chunk_size=chunk_size)  # a bad size is refused now

    def apply(lifted: Lifted) -> Any:
        flat = _Flat(lifted, _real)
        outputs, pull, aux = flat.pullback()

        def push(units: list[Tensor]) -> list[Tensor]:
            return [slope.to_dense() if slope.is_sparse else slope for slope in pull(units)]

        over_basis = functools.partial(_over_basis, outputs, push, chunk_size=chunk_size)
        rows = over_basis() if is_compiling() else _else_as_loop(over_basis)
        sizes = [y.numel() for y in outputs]
        parts = [block.split(sizes) if len(sizes) > 1 else [block] for block in rows]
        blocks = [
            [block[i].reshape((*y.shape, *block[i].shape[1:])) for block in parts]
            for i, y in enumerate(outputs)
        ]
        return flat.jacobian(blocks, aux)

    return _transform("jacrev", func, argnums, has_aux, apply)


def jacfwd(
    func: Callable[P, Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    randomness: Randomness = "error",
    chunk_size: ChunkSize = None,
) -> Callable[P, Any]:
    """`torch.func.jacfwd` for any container. `chunk_size` counts input entries, or is a budget.

    >>> import torch, treevmap
    >>> treevmap.jacfwd(torch.sum, chunk_size=2)(torch.ones(3))
    tensor([1., 1., 1.])
    """
    vmap(func, randomness=randomness, chunk_size=chunk_size)

    def apply(lifted: Lifted) -> Any:
        flat = _Flat(lifted, _real)
        inputs = tuple(flat.inputs.tensors)

        def push(units: list[Tensor]) -> Any:
            return torch.func.jvp(flat.of_duals(), inputs, tuple(units), has_aux=True)[1:]

        push = push if is_compiling() else outside_inference_mode()(push)
        columns, aux = _over_basis(inputs, push, randomness=randomness, chunk_size=chunk_size)
        blocks = [
            [
                part.movedim(0, -1).reshape((*part.shape[1:], *x.shape))
                for part, x in zip(block.split([x.numel() for x in inputs]), inputs, strict=True)
            ]
            for block in columns
        ]
        return flat.jacobian(blocks, [tensor[0] for tensor in aux])

    return _transform("jacfwd", func, argnums, has_aux, apply)


def hessian(
    func: Callable[P, Any], argnums: Argnums = 0, *, chunk_size: ChunkSize = None
) -> Callable[P, Any]:
    """`torch.func.hessian` for any container. `chunk_size` counts input entries, or is a budget.

    >>> import torch, treevmap
    >>> treevmap.hessian(lambda x: x.prod(), chunk_size=1)(torch.tensor([2.0, 3.0])).tolist()
    [[0.0, 1.0], [1.0, 0.0]]
    """
    return jacfwd(jacrev(func, argnums), argnums, chunk_size=chunk_size)
