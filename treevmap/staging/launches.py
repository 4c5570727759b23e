"""Compiles a block without loops, for any number of examples and for several steps at once."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from treevmap.compat.tracing import (
    compiled_as_one_loop,
    for_any_size,
    is_failure_of_compiler,
)
from treevmap.core.errors import first_sentence
from treevmap.staging.blocks import Block, Form
from treevmap.staging.lanes import Batcher, Held, is_packed
from treevmap.staging.scopes import NotRecordable
from treevmap.staging.tracing import traced
from treevmap.watch.storages import tensors_among

aten = torch.ops.aten
FEWEST_ROWS = 2  # Dynamo would compile anew for one row
_KEPT = 128  # kernels
_MOST_OPS = 2500  # beyond that, lanes take too long to compile
_OPS_PER_LAUNCH = 1500
_MOST_STEPS = 16


class Steps(NamedTuple):
    """A loop body takes `carried` inputs from its last results, then `sliced` new ones."""

    carried: int
    sliced: int
    is_while: bool


class Kernel:
    """The compiled `block`, from packed tensors to packed tensors. Without a compiler it is eager.

    For a loop, a launch makes `steps` steps. It takes the inputs of the block, then the draws, and
    for a scan a flag for each step that says whether it counts. What is new at each step, and what
    a step gives beside its carry, has the steps along a first dim.
    """

    def __init__(self, block: Block, compiler: Any, loop: Steps | None) -> None:
        self.block, self.loop, self.steps = block, loop, 1
        self.has_gradients = any(form.requires_grad for form in block.forms.values())
        # The gradient of several steps would take long to compile, and gain little.
        self.is_masked = loop is not None and (loop.is_while or not self.has_gradients)
        self.rows_dims: list[int | None] = []  # of the inputs
        self.example = traced(block, self.is_masked)
        batcher = self._batched(compiler is not None)
        if batcher.arithmetic > _MOST_OPS:
            batcher = self._batched(False)
        if self.is_masked and not self.has_gradients and compiler is not None:
            most = _OPS_PER_LAUNCH // (3 if loop and loop.is_while else 1)  # it also wastes steps
            self.steps = max(1, min(most // (batcher.arithmetic + 1), _MOST_STEPS))
            batcher = self._batched(batcher.uses_lanes) if self.steps > 1 else batcher
        self.eager = fx.GraphModule({}, batcher.graph).forward
        is_trivial = compiler is None or not batcher.arithmetic
        self.compiled, self.failure = None, ""
        self.latest: list[tuple[Any, Sequence[Any], Sequence[Any]]] = []
        if compiler is torch.compile and not is_trivial:
            self.compiled = torch.compile(self.eager, fullgraph=True, backend=self._inductor)
        elif not is_trivial:
            self.compiled = compiler(self.eager)
        del self.example

    def _inductor(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        code, latest = compiled_as_one_loop(graph, inputs), self.latest

        def noting(*args: Any) -> Any:
            results = code(*args)
            latest[:] = [(code, args, results)]
            return results

        return noting

    def launcher(self, count: int) -> Callable[..., Any]:
        """Gives the results, and a flag that all was as expected if the block expects anything.

        All its calls must have the same shapes. Dynamo's checks take longer than a small launch, so
        after one call that passed them it calls Inductor's code directly.
        """
        if self.compiled is None:
            return self.eager
        if count < FEWEST_ROWS:
            return self._for_one_row
        direct = None

        def launch(*inputs: Tensor) -> Any:
            nonlocal direct
            if direct is not None:
                return direct(inputs)
            given, found, latest = self._checked(inputs)
            if self.loop is not None and not self.has_gradients and latest:
                direct = _like_call(latest[0], given, found)
            return found

        return launch

    def _checked(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Any, list[Any]]:
        if self.failure or self.compiled is None:
            raise NotRecordable(self.failure)
        given = [*map(for_any_size, inputs, self.rows_dims)]
        try:
            return given, self.compiled(*given), [*self.latest]
        except Exception as error:
            if is_failure_of_compiler(error):  # trying again would take as long
                self.failure = f"compiling it failed with {first_sentence(error)}"
                raise NotRecordable(self.failure) from error
            raise
        finally:
            self.latest.clear()

    def _for_one_row(self, *inputs: Tensor) -> Any:
        pairs = zip(inputs, self.rows_dims, strict=True)
        results, checks = self._checked(
            [t if dim is None else torch.cat([t, t], dim) for t, dim in pairs]
        )[1]
        carried = len(results) if self.loop is None else self.loop.carried
        for index, form in enumerate(self.forms):
            if form.mapped:
                results[index] = results[index].narrow(rows_dim(form) + (index >= carried), 0, 1)
        return results, checks

    def _batched(self, uses_lanes: bool) -> Batcher:
        block, batcher = self.block, Batcher(uses_lanes, self.has_gradients)
        carried, sliced, is_while = self.loop or (0, 0, False)
        forms = [block.forms[variable] for variable in (*block.inputs, *block.draws)]
        stepped = {*range(carried, carried + sliced), *range(len(block.inputs), len(forms))}
        if self.is_masked and not is_while:
            device = forms[0].device if forms else torch.device("cpu")
            stepped.add(len(forms))
            forms.append(Form((), torch.bool, device, False, False))
        with batcher.graph.inserting_after(batcher.anchor):
            inputs = [batcher.graph.placeholder(f"x{i}") for i in reversed(range(len(forms)))][::-1]
        self.rows_dims = [0]
        self.rows_dims += [
            rows_dim(form) + (i in stepped) if form.mapped else None for i, form in enumerate(forms)
        ]
        self.forms = [block.forms[variable] for variable in block.results]
        if self.loop is not None:
            self.forms = [form._replace(mapped=True) for form in self.forms]
        held = [
            None if i in stepped else batcher.unpacked(*pair)
            for i, pair in enumerate(zip(inputs, forms, strict=True))
        ]
        columns: list[list[fx.Node]] = [[] for _ in self.forms[carried:]]
        checks = []
        for step in range(self.steps):
            given = [
                one or batcher.unpacked(batcher.call(aten.select.int, node, 0, step), form)
                for one, node, form in zip(held, inputs, forms, strict=True)
            ]
            mask = (
                []
                if not self.is_masked
                else [_flag(batcher, given[0]) if is_while else given.pop()]
            )
            results = batcher.inline(self.example, [*mask, *given])
            checks += [
                batcher.call(aten.all.default, batcher.whole(c)) for c in results[len(self.forms) :]
            ]
            for i, result in enumerate(results[:carried]):
                args = [*mask, result, given[i]]
                held[i] = batcher.apply(aten.where.self, args, {}, given[i]) if mask else result
            for column, result, form in zip(
                columns, results[carried:], self.forms[carried:], strict=False
            ):
                column.append(batcher.packed(result, form))
        outputs = [
            batcher.packed(one, form)
            for one, form in zip(held[:carried], self.forms, strict=False)
            if one
        ]
        outputs += [batcher.call(aten.stack.default, c) if self.loop else c[0] for c in columns]
        outputs = [
            batcher.call(aten.contiguous.default, node) if self.loop else node for node in outputs
        ]
        checks = checks and [
            batcher.call(aten.all.default, batcher.call(aten.stack.default, checks))
        ]
        batcher.graph.output((outputs, checks))
        batcher.graph.eliminate_dead_code()
        return batcher


def _like_call(
    latest: Any, given: list[Tensor], found: Any
) -> Callable[[Sequence[Tensor]], Any] | None:
    """`code(*args)` gave `results` when Dynamo made `found` from `given`. Does that for others."""
    code, args, results = latest
    inputs = {id(tensor): index for index, tensor in enumerate(given)}
    outputs = {id(tensor): index for index, tensor in enumerate((*results, *given))}
    tensors = tensors_among(args)
    if not (
        {*map(id, tensors)} <= inputs.keys() and {*map(id, tensors_among(found))} <= outputs.keys()
    ):
        return None
    sizes = [None if isinstance(arg, Tensor) else arg for arg in args]
    sources = [*zip(map(inputs.get, map(id, args)), sizes, strict=True)]
    places = [[outputs[id(tensor)] for tensor in part] for part in found]

    def call(given: Sequence[Tensor]) -> Any:
        made = (
            *code(*[size if index is None else given[index] for index, size in sources]),
            *given,
        )
        return [[made[index] for index in part] for part in places]

    return call


def rows_dim(form: Form) -> int:
    return int(is_packed(form))


def _flag(batcher: Batcher, predicate: Held) -> Held:
    flag = Held(predicate.example.reshape(()), predicate.device, True)
    result: Held = batcher.apply(aten.reshape.default, [predicate, []], {}, flag)
    return result


kernel_of = functools.lru_cache(_KEPT)(Kernel)
