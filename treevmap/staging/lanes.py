"""Batches the graph of one example, and keeps each entry of a tiny tensor as a vector of its own.

Such a vector over the examples is a lane. A view or a `cat` of lanes is then only bookkeeping, and
a sum or a small product is a chain of adds. So Inductor can make one SIMD loop over the examples,
where it would otherwise vectorize over dims of 2 or 4. Larger tensors go through torch.vmap.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from treevmap.compat.operators import CAST, RESHAPES, Op, argument_names, named_arguments
from treevmap.staging.blocks import Form, Variable, filled_in
from treevmap.staging.ops import draws_numbers
from treevmap.watch.storages import tensors_among

aten = torch.ops.aten
WIDTH = 16  # entries, up to which a tensor is packed with its examples along the last dim
_MOST_OPS = 256  # for one op of the example

# Ops that only move entries. Running one on the entries' positions shows where each goes.
_MOVES = {
    getattr(aten, name)
    for name in (
        *("view", "_unsafe_view", "reshape", "expand", "permute", "t", "transpose", "squeeze"),
        *("unsqueeze", "select", "slice", "diagonal", "alias", "clone", "flip", "roll", "repeat"),
        *("cat", "unbind", "split", "split_with_sizes", "as_strided", "select_scatter"),
        *("slice_scatter", "diagonal_scatter", "select_backward", "slice_backward", "diag_embed"),
        *("index", "index_select", "gather", "index_put", "tril", "triu"),
    )
}
_FILLED = {aten.full_like, aten.zeros_like, aten.ones_like, aten.empty_like, aten.new_zeros}
_FILLED |= {aten.new_ones, aten.new_full, aten.new_empty}
_FOLDS = {aten.sum: aten.add.Tensor, aten.mean: aten.add.Tensor, aten.any: aten.logical_or.default}
_FOLDS |= {aten.all: aten.logical_and.default}
_EXTREMES = {aten.amax: aten.maximum.default, aten.amin: aten.minimum.default}


@dataclass(slots=True, eq=False)
class Held:
    """A tensor of the example in the batched graph: as `lanes`, as a `whole`, or both.

    A mapped `whole` has the examples along dim 0. A lane that all examples share has no dims.
    """

    example: Tensor  # on the meta device
    device: torch.device
    is_mapped: bool
    whole: fx.Node | None = None
    lanes: list[fx.Node] | None = None
    constant: Tensor | None = None  # its values, if the graph alone decides them


def is_packed(form: Form) -> bool:
    return form.mapped and 0 < math.prod(form.shape) <= WIDTH


class Batcher:
    """Builds the batched `graph`. `anchor` has an entry for each example."""

    def __init__(self, uses_lanes: bool, has_gradients: bool) -> None:
        self.graph, self.uses_lanes = fx.Graph(), uses_lanes
        self.has_gradients = has_gradients
        self.folds = _FOLDS if has_gradients else _FOLDS | _EXTREMES  # ties share a gradient
        self.anchor = self.graph.placeholder("anchor")
        self.count = self.graph.call_method("size", (self.anchor, 0))
        self.made: dict[str, fx.Node] = {}
        self.mapped: set[fx.Node] = {self.anchor}
        self.numbers: dict[fx.Node, Any] = {}  # the lanes that are constants
        self.arithmetic = 0  # how many ops compute something

    def call(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """The same call gives the same node."""
        if (key := repr((id(op), args, kwargs))) not in self.made:
            self.made[key] = node = self.graph.call_function(op, args, kwargs)
            if not self.mapped.isdisjoint(node.all_input_nodes):
                self.mapped.add(node)
        return self.made[key]

    # ------------------------------------------------------------ between lanes and wholes

    def unpacked(self, node: fx.Node, form: Form) -> Held:
        held = Held(
            torch.empty(form.shape, dtype=form.dtype, device="meta"), form.device, form.mapped
        )
        self.mapped.update([node] * form.mapped)
        if not is_packed(form):
            held.whole = node
            return held
        held.whole = self.call(
            aten.reshape.default, self.call(aten.t.default, node), [self.count, *form.shape]
        )
        if self.uses_lanes:
            held.lanes = [
                self.call(aten.select.int, node, 0, i) for i in range(held.example.numel())
            ]
        return held

    def packed(self, held: Held, form: Form) -> fx.Node:
        if not is_packed(form):
            return self.whole(held, form.mapped)
        if held.lanes is not None:
            return self.call(aten.stack.default, [*map(self._for_all, held.lanes)])
        flat = self.call(
            aten.reshape.default, self.whole(held, True), [self.count, held.example.numel()]
        )
        return self.call(aten.t.default, flat)

    def _for_all(self, lane: fx.Node) -> fx.Node:
        return lane if lane in self.mapped else self.call(aten.expand.default, lane, [self.count])

    def whole(self, held: Held, with_rows: bool = False) -> fx.Node:
        shape = [*held.example.shape]
        if held.whole is None:
            assert held.lanes is not None
            lanes = [*map(self._for_all, held.lanes)] if held.is_mapped else held.lanes
            stacked = self.call(aten.stack.default, lanes, -1)
            held.whole = self.call(
                aten.reshape.default, stacked, [self.count] * held.is_mapped + shape
            )
        if with_rows and not held.is_mapped:
            return self.call(aten.expand.default, held.whole, [self.count, *shape])
        return held.whole

    def lanes(self, held: Held) -> list[fx.Node]:
        if held.lanes is None and held.constant is not None:
            held.lanes = [self._number(value, held) for value in held.constant.reshape(-1).tolist()]
        elif held.lanes is None:
            size = held.example.numel()
            flat = self.call(
                aten.reshape.default, held.whole, [self.count] * held.is_mapped + [size]
            )
            held.lanes = [self.call(aten.select.int, flat, -1, i) for i in range(size)]
        return held.lanes

    def _number(self, value: object, like: Held) -> fx.Node:
        node = self.call(aten.full.default, [], value, dtype=like.example.dtype, device=like.device)
        self.numbers[node] = value
        return node

    def _fits(self, held: Held) -> bool:
        """A large result of torch.vmap stays whole, or a layer of a network would take it apart."""
        size = held.example.numel()
        return size > 0 and (
            held.lanes is not None or size <= (WIDTH if held.is_mapped else _MOST_OPS)
        )

    # ------------------------------------------------------------ one graph, and one op

    def inline(self, example: fx.GraphModule, inputs: Sequence[Held]) -> list[Held]:
        given = iter(inputs)
        values: dict[fx.Node, Any] = {}
        for node in example.graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "placeholder":
                values[node] = next(given)
            elif node.op == "output":
                return [*args[0]]
            elif node.op == "get_attr":
                constant = getattr(example, node.target)
                held = values[node] = _like(constant, False)
                held.whole = self.call(
                    torch.tensor, constant.tolist(), dtype=constant.dtype, device=constant.device
                )
            elif node.target is operator.getitem:
                values[node] = args[0][args[1]]
            else:
                values[node] = self.apply(node.target, args, dict(kwargs), node.meta.get("val"))
        raise AssertionError

    def apply(self, op: Any, args: Any, kwargs: dict[str, Any], fake: Any) -> Any:
        given: list[Held] = []
        filled_in((args, kwargs), given.append, Held)
        packet = getattr(op, "overloadpacket", None)
        if packet in _FILLED:  # its values do not depend on the example
            like = args[0].example
            plain = self.apply(
                aten.empty.memory_format,
                [[*like.shape]],
                {"dtype": like.dtype, "device": args[0].device},
                args[0],
            )
            args, given = [plain, *args[1:]], [plain]
        is_random = type(op) is Op and draws_numbers(op, args, kwargs)
        is_mapped = is_random or any(held.is_mapped for held in given)
        fakes = fake if isinstance(fake, (list, tuple)) else [fake]
        results = [None if one is None else _like(one, is_mapped) for one in fakes]
        found = [result for result in results if result is not None]
        is_small = (
            self.uses_lanes
            and not is_random
            and all(0 < one.example.numel() <= _MOST_OPS for one in found)
        )
        if is_small and len(results) == 1 and all(held.constant is not None for held in given):
            found[0].constant = _evaluated(op, args, kwargs)
        # The hash behind a hundred seeded draws would take minutes to compile, as lanes or for
        # many steps at once. So it stays whole, and counts for more.
        is_hash = any(r.example.dtype is torch.int64 and r.example.numel() > WIDTH for r in found)
        self.arithmetic += WIDTH * (is_hash and is_mapped)
        may_split = is_small and is_mapped and not is_hash and all(map(self._fits, given))
        if not (may_split and self._in_lanes(op, args, kwargs, given, found)):
            node = self._on_wholes(op, args, kwargs, given, is_random)
            for index, result in enumerate(results):
                if result is not None:
                    result.whole = (
                        node if fakes is not fake else self.call(operator.getitem, node, index)
                    )
        return results if fakes is fake else results[0]

    def _on_wholes(
        self, op: Any, args: Any, kwargs: dict[str, Any], given: list[Held], is_random: bool
    ) -> fx.Node:
        if not is_random and not any(held.is_mapped for held in given):
            return self.call(
                op, *filled_in(args, self.whole, Held), **filled_in(kwargs, self.whole, Held)
            )
        self.arithmetic += 1
        variables = {id(held): Variable(index) for index, held in enumerate(given)}
        template = filled_in((args, kwargs), lambda held: variables[id(held)], Held)
        dims = (*[0 if held.is_mapped or is_random else None for held in given], 0)
        tensors = (*[self.whole(held, is_random) for held in given], self.anchor)
        node = self.graph.call_function(_mapped(op, template[0], template[1], dims), tensors)
        self.mapped.add(node)
        return node

    def _in_lanes(
        self, op: Any, args: Any, kwargs: dict[str, Any], given: list[Held], results: list[Held]
    ) -> bool:
        """Give the results their lanes, if there is a rule for that."""
        packet, result = getattr(op, "overloadpacket", None), results[0]
        if packet in _MOVES and op is not aten.view.dtype:
            return self._move(op, args, kwargs, results)
        if len(results) > 1 or len({held.device for held in (*given, result)}) > 1:
            return False
        # A lane rounds to its dtype, where torch would sum half precision in float32.
        can_sum = (
            all(held.example.dtype is result.example.dtype for held in given)
            and result.example.element_size() != 2
        )
        if op is CAST:
            result.lanes = self._spread(args[0], result, result.example.dtype)
        elif op is aten.tanh.default and self._has_quick_tanh(args[0]):
            result.lanes = [self.call(_tanh, lane) for lane in self.lanes(args[0])]
            self.arithmetic += 12 * len(result.lanes)
        elif op is aten.detach.default or torch.Tag.pointwise in getattr(op, "tags", ()):
            result.lanes = self._pointwise(op, args, kwargs, given, result)
        elif packet in self.folds and can_sum and result.example.dtype is not torch.uint8:
            result.lanes = self._reduced(op, args, kwargs)
        elif op in (aten.mm.default, aten.bmm.default) and can_sum:
            result.lanes = self._product(*args)
        return result.lanes is not None

    def _has_quick_tanh(self, held: Held) -> bool:
        is_single = held.example.dtype is torch.float32
        return is_single and held.device.type == "cpu" and not self.has_gradients

    def _move(self, op: Any, args: Any, kwargs: dict[str, Any], results: list[Held]) -> bool:
        pool = [self._number(0, results[0])]  # for entries that the op fills with zeros

        def positions(held: Held) -> Tensor:
            start = len(pool)
            pool.extend(self._spread(held, held, results[0].example.dtype))
            return torch.arange(start, len(pool)).view(held.example.shape)

        named = named_arguments(op, args, kwargs)
        indices: list[Held] = []
        filled_in([named.get("index"), named.get("indices")], indices.append, Held)
        if named.get("accumulate") or any(index.constant is None for index in indices):
            return False
        names = argument_names(op)
        moved = [
            filled_in(
                arg,
                (lambda held: held.constant) if name in ("index", "indices") else positions,
                Held,
            )
            for name, arg in zip(names, args, strict=False)
        ]
        op = aten.reshape.default if op in RESHAPES else op
        for result, places in zip(results, tensors_among([op(*moved, **kwargs)]), strict=True):
            result.lanes = [pool[place] for place in places.reshape(-1).tolist()]
        return True

    def _spread(self, held: Held, result: Held, dtype: torch.dtype) -> list[fx.Node]:
        """The lane of `held` for each entry of `result`, to which it broadcasts."""
        lanes = self.lanes(held)
        if held.example.dtype is not dtype:
            lanes = [self.call(CAST, lane, dtype=dtype) for lane in lanes]
        places = _positions(held).expand(result.example.shape)
        return [lanes[place] for place in places.reshape(-1).tolist()]

    def _pointwise(
        self, op: Any, args: Any, kwargs: dict[str, Any], given: list[Held], result: Held
    ) -> list[fx.Node] | None:
        # How torch promotes depends on the number of dims, which lanes do not keep.
        numeric = [held.example for held in given if held.example.dtype is not torch.bool]
        dtypes = {example.dtype for example in numeric}
        if len(dtypes) > 1 and len(numeric) > 2:
            return None
        common = torch.result_type(*numeric) if len(dtypes) > 1 else next(iter(dtypes), torch.bool)
        columns = {
            id(held): self._spread(
                held, result, torch.bool if held.example.dtype is torch.bool else common
            )
            for held in given
        }
        adds = op is aten.add.Tensor and not kwargs and len(numeric) == 2
        lanes = []
        for row in zip(*columns.values(), strict=True):
            lane_of = dict(zip(columns, row, strict=True))
            entries, keywords = filled_in((args, kwargs), functools.partial(_by_id, lane_of), Held)
            lanes.append(
                self._fold(op, entries) if adds else self._compute(op, *entries, **keywords)
            )
        return lanes

    def _compute(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        known = len(self.made)
        node = self.call(op, *args, **kwargs)
        self.arithmetic += len(self.made) - known
        return node

    def _fold(self, op: Any, lanes: Sequence[fx.Node]) -> fx.Node:
        if op is aten.add.Tensor:  # the gradient of a slice is mostly zeros
            lanes = [lane for lane in lanes if self.numbers.get(lane) != 0] or lanes[:1]
        return functools.reduce(functools.partial(self._compute, op), lanes)

    def _reduced(self, op: Any, args: Any, kwargs: dict[str, Any]) -> list[fx.Node]:
        lanes, places = self.lanes(args[0]), _positions(args[0])
        dims = named_arguments(op, args, kwargs).get("dim")
        dims = [dims] if isinstance(dims, int) else [*(dims or range(places.dim()))]
        dims = dims if places.dim() else []
        size = math.prod(places.shape[dim] for dim in dims)
        groups = places.movedim(dims, [*range(-len(dims), 0)]).reshape(-1, size).tolist()
        folded = [
            self._fold(self.folds[op.overloadpacket], [lanes[i] for i in group]) for group in groups
        ]
        if op.overloadpacket is aten.mean:
            return [self._compute(aten.div.Tensor, lane, size) for lane in folded]
        return folded

    def _product(self, a: Held, b: Held) -> list[fx.Node] | None:
        if a.example.numel() * b.example.shape[-1] > _MOST_OPS:
            return None
        left, right = torch.broadcast_tensors(
            _positions(a).unsqueeze(-2), _positions(b).mT.unsqueeze(-3)
        )
        pairs = torch.stack([left, right], -1).flatten(0, -3).tolist()
        ours, theirs = self.lanes(a), self.lanes(b)
        return [
            self._fold(
                aten.add.Tensor,
                [self._compute(aten.mul.Tensor, ours[i], theirs[j]) for i, j in terms],
            )
            for terms in pairs
        ]


def _tanh(x: Tensor) -> Tensor:
    """Within 6e-7 of the value. On the CPU, torch's own takes most of a small network's time."""
    square = x * x
    series = x + x * square * (
        -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
    )
    return series.where(square < 0.09, 1 - 2 / ((x + x).exp() + 1))


def _by_id(table: dict[int, fx.Node], held: Held) -> fx.Node:
    return table[id(held)]


def _like(model: Tensor | Held, is_mapped: bool) -> Held:
    tensor = model.example if isinstance(model, Held) else model
    return Held(
        torch.empty([*tensor.shape], dtype=tensor.dtype, device="meta"), model.device, is_mapped
    )


def _positions(held: Held) -> Tensor:
    return torch.arange(held.example.numel()).view(held.example.shape)


def _evaluated(op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    args, kwargs = filled_in((args, kwargs), lambda held: held.constant, Held)
    result: Tensor = op(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
    return result.zero_() if "empty" in op.name() else result


def _mapped(op: Any, args: Any, kwargs: Any, dims: tuple[int | None, ...]) -> Callable[..., Any]:
    """`op` under torch.vmap. A variable in `args` and `kwargs` is the position of a tensor."""
    op, args = (aten.reshape.default, args[:2]) if op in RESHAPES else (op, args)
    graph = fx.Graph()  # unlike a closure over `args`, Dynamo traces this quickly
    inputs = [graph.placeholder(f"x{index}") for index in range(len(dims))]
    args, kwargs = filled_in((args, kwargs), lambda variable: inputs[int(variable)])
    graph.output(graph.call_function(op, tuple(args), kwargs))
    call = fx.GraphModule({}, graph).forward

    def mapped(*tensors: Tensor) -> Any:
        return torch.func.vmap(call, dims, randomness="different")(*tensors)

    return mapped
