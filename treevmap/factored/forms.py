"""The algebra of factored gradients.

A form is an entrywise product of one or two blocks (each a `MatrixSum`), of scales, and of weights
(dense tensors). All operations on forms are built from `times`, `plus` and `contracted`.
"""

import functools
import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treevmap.factored.einsum import Operand, einsum, operand
from treevmap.factored.layout import (
    Dims,
    Label,
    NoFactors,
    dims_for,
    labelled,
    merged,
    of_strides,
    size_of,
)
from treevmap.factored.terms import (
    SMALLEST,
    Full,
    MatrixSum,
    Outer,
    SparseRows,
    Term,
    full,
    magnitudes,
    nonzero,
    widened,
    widest,
)

Labels = tuple[Label, ...]
_MOST_WEIGHTS = 3  # with more, the search for the cheapest einsum order gets slow
# At this scale, entries below 5e-29 underflow in a float32 product of normalized operands.
_HUGE = 2.0**32
_MOST_EXPONENT = 480  # squares of numbers up to 2**480 can be summed in float64


class Part(NamedTuple):
    value: Any  # a `MatrixSum`, or a tensor
    dims: Dims


class Form(NamedTuple):
    blocks: tuple[Part, ...] = ()
    scales: tuple[Part, ...] = ()  # float64, and small: the same for all entries of a matrix
    weights: tuple[Part, ...] = ()

    def mapped(self, change: Any) -> "Form":
        return Form(*[tuple(map(change, parts)) for parts in self])

    def times(self, other: "Form") -> "Form":
        form = Form(*[ours + theirs for ours, theirs in zip(self, other, strict=True)])
        if len(form.blocks) > 2 or len(form.weights) > _MOST_WEIGHTS:
            raise NoFactors
        return form

    def peak(self) -> Tensor:
        """An upper bound on the size of its entries."""
        peaks: list[Tensor] = [part.value.abs().amax() for part in (*self.scales, *self.weights)]
        peaks += [part.value.peak() for part in self.blocks]
        return functools.reduce(torch.mul, peaks)

    def is_extreme(self) -> bool:
        """Whether a product of its scales, or its square, could leave the range of float64."""
        scales = [part.value for part in self.scales]
        scales += [term.normalized() for part in self.blocks for term in part.value.merged_terms()]
        exponents = [scale.frexp().exponent.abs().max() for scale in scales if not scale.is_meta]
        return sum(map(int, exponents)) > _MOST_EXPONENT


def part_of(tensor: Tensor) -> Part:
    return Part(tensor, of_strides(tensor.shape, tensor.stride()))


class Placed(NamedTuple):
    """A block, with the labels of its three axes."""

    block: MatrixSum
    examples: Labels
    rows: Labels
    columns: Labels

    def entries(self) -> set[Label]:
        return {*self.rows, *self.columns}

    def as_form(self, labels: Sequence[Sequence[Label]]) -> Form:
        return Form((Part(self.block, dims_for(labels, sum(self[1:], ()))),))


class Network:
    """A form as an einsum."""

    def __init__(self, *forms: Form) -> None:
        parts = [part for form in forms for group in form for part in group]
        self.labels, strides = labelled(tuple((part.dims, _axes(part.value)) for part in parts))
        found = iter([*map(_labelled, parts, strides)])
        self.forms = [[[next(found) for _ in group] for group in form] for form in forms]
        self.blocks: list[Placed] = self.forms[0][0]
        self.scales: list[Operand] = self.forms[0][1]
        self.weights: list[Operand] = self.forms[0][2]

    def all_labels(self) -> Labels:
        return tuple(itertools.chain(*self.labels))

    def linear(self, index: int = 0) -> tuple[Placed, Tensor | None] | None:
        """Form `index` as a block and a scale for each example, or None if it has other parts."""
        (placed, *others), scales, weights = self.forms[index]
        if others or weights or sum(map(len, placed[1:])) < len(self.all_labels()):
            return None
        if not scales:
            return placed, None
        sizes = [label[2] for label in placed.examples]
        return placed, _product(scales).along(placed.examples).expand(sizes).reshape(-1)


def _axes(value: MatrixSum | Tensor) -> tuple[int, ...]:
    return (value.shape[1], math.prod(value.shape)) if type(value) is MatrixSum else ()


def _labelled(part: Part, strides: dict[Label, int]) -> Any:
    value = part.value
    if type(value) is not MatrixSum:
        sizes = [label[2] for label in strides]
        return Operand(value.as_strided(sizes, [*strides.values()]), tuple(strides))
    bounds = itertools.pairwise((math.inf, *_axes(value)[::-1], 0))
    axes = [tuple(x for x, step in strides.items() if low <= step < high) for high, low in bounds]
    if [*map(size_of, axes)] != [value.count, *value.shape]:
        raise NoFactors
    return Placed(value, *axes)


def _product(operands: Sequence[Operand]) -> Operand:
    if len(operands) == 1:
        return operands[0]
    labels = tuple({label: 0 for each in operands for label in each.labels})
    return Operand(functools.reduce(torch.mul, [each.along(labels) for each in operands]), labels)


# ---------------------------------------------------------------- products and sums


def times(form: Form, factor: Tensor, dtype: torch.dtype, divides: bool = False) -> Form:
    """Multiply by a dense `factor` of the same shape. It is copied, as the user may write to it."""
    net = Network(form, Form(weights=(part_of(factor),)))
    values, labels = net.forms[1][2][0]
    is_scale = not any(placed.entries().intersection(labels) for placed in net.blocks)
    if any(placed.examples and {*sum(placed[1:], ())} <= {*labels} for placed in net.blocks):
        raise NoFactors  # `factor` is as large as the dense value, so factors save nothing
    # Cast an int or bool factor to the dtype of the product.
    values = values if values.is_floating_point() else values.to(dtype)
    values = widest(values) if is_scale else widened(values)
    values = (values.reciprocal() if divides else values).contiguous()
    bounds = values if is_scale else torch.stack(values.aminmax())
    # With an infinite scale, factors would give NaNs in other places than the dense value does.
    # Only the CPU checks this, since on a GPU it would force a sync.
    if values.is_cpu and not math.isfinite(bounds.sum()):
        raise NoFactors
    dims = dims_for(net.labels, labels)
    if is_scale:
        return form.times(Form(scales=(Part(values.clone(), dims),)))
    size = nonzero(magnitudes(bounds, (0,)))
    scale = Part(widest(size), dims_for(net.labels, ()))
    form = form.times(Form((), (scale,), (Part(values / size, dims),)))
    return _with_weight_in_factor(Network(form), ()) or form


def plus(a: Form, b: Form) -> Form:
    net = Network(a, b)
    if (first := net.linear(0)) is None or (second := net.linear(1)) is None:
        raise NoFactors
    (ours, our_scale), (theirs, their_scale) = first, second
    if ours.examples != theirs.examples or ours.block.dtype != theirs.block.dtype:
        raise NoFactors
    if ours[2:] != theirs[2:] and any(type(term) is SparseRows for term in theirs.block.terms):
        (ours, our_scale), (theirs, their_scale) = second, first
    terms = [term.scaled(their_scale) for term in theirs.block.terms]
    if ours[2:] != theirs[2:]:
        if ours[2:] != theirs[:1:-1]:
            raise NoFactors
        terms = [*map(_transposed, terms)]
    terms = [*[term.scaled(our_scale) for term in ours.block.terms], *terms]
    return ours._replace(block=MatrixSum(ours.block.shape, terms)).as_form(net.labels)


def _transposed(term: Term) -> Term:
    if type(term) is SparseRows:
        raise NoFactors
    # Normalizing works in place, so do it before the two terms share their tensors.
    scale = term.normalized()
    return (
        Outer(term.right, term.left, scale) if type(term) is Outer else full(term.right.mT, scale)
    )


def picked(form: Form, dim: int, rows: Tensor) -> Form:
    """Select `rows` along `dim`. Raises `NoFactors` unless `dim` runs over the examples alone."""

    def pick(part: Part) -> Part:
        value, digits = part.value, part.dims[dim] or ((1, 0),)
        (size, stride), *others = digits
        if type(value) is MatrixSum and digits == ((value.count, math.prod(value.shape)),):
            value = value.picked(rows)
        elif type(value) is MatrixSum or others or (stride and value.numel() != size):
            raise NoFactors
        elif stride:
            value = value.reshape(-1)[rows]
        dims = merged([(len(rows), stride)])
        return Part(value, (*part.dims[:dim], dims, *part.dims[dim + 1 :]))

    return form.mapped(pick)


# ---------------------------------------------------------------- contractions


def contracted(form: Form, dims: Collection[int], dtype: torch.dtype) -> Form | Tensor:
    """The sum over `dims`: a form if it is still a product for each example, else its values."""
    net = Network(form)
    return _with_weight_in_factor(net, dims) or _values(net, dims, dtype)


def values_of(form: Form, dims: Collection[int], dtype: torch.dtype) -> Tensor:
    """The sum over `dims`, in a new tensor. It has a dim for each label, and maybe any strides."""
    return _values(Network(form), dims, dtype)


def _values(net: Network, dims: Collection[int], dtype: torch.dtype) -> Tensor:
    kept = tuple(label for label in net.all_labels() if label[0] not in dims)
    first = net.blocks[0]
    working = torch.promote_types(dtype, first.block.dtype)
    is_square = len(net.blocks) == 2 and first == net.blocks[1]
    if is_square and not net.weights and first.entries().isdisjoint(kept):
        norms = operand(first.block.norms(), first.examples)
        return _einsum([_product([*net.scales, norms, norms])], net, kept).to(dtype)
    needs_range = (net.weights or len(net.blocks) == 2) and _is_huge(net)
    working = torch.float64 if needs_range else working
    if is_square:
        squares = first.block.squared(working if needs_range else first.block.dtype)
        net.blocks[:] = [first := first._replace(block=squares)]
    elif len(net.blocks) == 2:
        for placed in net.blocks:
            placed.block.avoid_cancelling()
    linear = net.linear()
    if linear is not None and len(kept) == len(net.all_labels()):
        matrices = first.block.dense(linear[1], working)
        return operand(matrices, sum(first[1:], ())).along(kept).to(dtype)
    if linear is not None and {*kept} == first.entries():
        # Not `new_empty`: the memory meter must not count a sum as growing with the chunk.
        total = torch.empty([x[2] for x in kept], dtype=working, device=first.block.device)
        if _add_sum(linear, Operand(total, kept), is_first=True):
            return total.to(dtype)
    sums = [
        _einsum(_operands(net, terms, kept, working), net, kept)
        for terms in itertools.product(*[placed.block.merged_terms() for placed in net.blocks])
    ]
    return functools.reduce(torch.add, sums).to(dtype)


def _is_huge(net: Network) -> bool:
    """Whether entries that matter could underflow in a product of normalized operands."""
    if net.blocks[0].block.device.type != "cpu":  # checking would force a sync
        return False
    sizes = [scale.tensor.abs().max().item() for scale in net.scales]
    return not math.prod(sizes + [placed.block.largest_scale for placed in net.blocks]) < _HUGE


def add_sum(form: Form, total: Tensor) -> bool:
    """Add the sum over dim 0 to `total`. False if it is not a plain sum over the examples."""
    net = Network(form)
    linear, kept = net.linear(), tuple(itertools.chain(*net.labels[1:]))
    if linear is None or {*kept} != linear[0].entries() or not total.is_contiguous():
        return False
    return total.dtype == linear[0].block.dtype and _add_sum(linear, operand(total, kept), False)


def _add_sum(linear: Any, total: Operand, is_first: bool) -> bool:
    placed, scale = linear
    matrix = total.along((*placed.rows, *placed.columns))
    if len(merged(zip(matrix.shape[::-1], matrix.stride()[::-1], strict=True))) > 1 and (
        len(placed.rows) > 1 or len(placed.columns) > 1
    ):
        return False
    placed.block.add_sum_to(matrix.view(placed.block.shape), scale, is_first)
    return True


def _einsum(operands: list[Operand], net: Network, kept: Labels) -> Tensor:
    """`einsum`, with an operand of ones for the labels that only come from an `expand`."""
    known = {x for each in operands for x in each.labels}.union(*map(Placed.entries, net.blocks))
    if missing := tuple(label for label in net.all_labels() if label not in known):
        ones = operands[-1].tensor.new_ones([label[2] for label in missing])
        operands = [*operands, Operand(ones, missing)]
    return einsum(operands, kept)


def _operands(
    net: Network, terms: Sequence[Term], kept: Labels, dtype: torch.dtype
) -> list[Operand]:
    """The operands of the einsum that multiplies `terms`, which has one term from each block."""
    operands, scales = [*net.weights], [*net.scales]
    lookups: dict[Label, list[Operand]] = {}
    for index, (placed, term) in enumerate(zip(net.blocks, terms, strict=True)):
        block, examples, rows, columns = placed
        scales.append(operand(term.normalized(), examples))
        inner = (*examples, (-1, index, term.right.shape[1]))
        if type(term) is SparseRows and (len(rows) != 1 or rows[0] in kept):
            unscaled = MatrixSum(block.shape, [SparseRows(term.left, term.right)])
            term = full(unscaled.dense(None, block.dtype))
        if type(term) is Outer:
            operands.append(operand(term.left, (*inner, *rows)))
        elif type(term) is SparseRows:
            lookups.setdefault(rows[0], []).append(operand(term.left, inner))
        inner = (*examples, *rows) if type(term) is Full else inner
        operands.append(operand(term.right, (*inner, *columns)))
    operands.append(_product(scales))
    for row, (ids, *others) in lookups.items():
        operands = [_looked_up(each, row, ids) if row in each.labels else each for each in operands]
        for other in others:
            both = tuple(dict.fromkeys((*ids.labels, *other.labels)))
            operands.append(Operand(ids.along(both) == other.along(both), both))
    return [Operand(tensor.to(dtype), labels) for tensor, labels in operands]


def _looked_up(table: Operand, row: Label, ids: Operand) -> Operand:
    shared = [label for label in table.labels if label in ids.labels]
    rest = [label for label in table.labels if label != row and label not in shared]
    counts = [Operand(torch.arange(x[2], device=ids.tensor.device), (x,)) for x in shared]
    index = (*[count.along(ids.labels) for count in counts], ids.tensor)
    return Operand(table.along((*shared, row, *rest))[index], (*ids.labels, *rest))


def _with_weight_in_factor(net: Network, dims: Collection[int]) -> Form | None:
    """Multiply a weight into the left or right factor, if it varies along only that side.

    The result is summed over `dims`. None if the form does not allow this.
    """
    if len(net.blocks) != 1 or len(net.weights) != 1:
        return None
    (placed,), (weight,) = net.blocks, net.weights
    block, examples, rows, columns = placed
    is_left = not {*rows}.isdisjoint(weight.labels)
    side, other = (rows, columns) if is_left else (columns, rows)
    added = [label for label in weight.labels if label not in (*examples, *side)]
    new = tuple(label for label in (*side, *added) if label[0] not in dims)
    terms, scales_rows = block.merged_terms(), new == side and {*weight.labels} <= {*side}
    if (
        not (new and examples and other)
        or (dims and size_of((*new, *other)) < SMALLEST)
        or any(label[0] in dims for label in (*examples, *other))
        or not {*other}.isdisjoint(weight.labels)
        or len(net.all_labels()) > len(examples) + len(rows) + len(columns) + len(added)
        or any(label not in examples for scale in net.scales for label in scale.labels)
        or any(type(term) is Full for term in terms)
        or (is_left and not scales_rows and any(type(term) is SparseRows for term in terms))
    ):
        return None
    weight, changed = Operand(weight.tensor.to(block.dtype), weight.labels), []
    for term in terms:
        scale = _product([*net.scales, operand(term.normalized(), examples)]).along(examples)
        if is_left and type(term) is SparseRows:
            of_rows = weight.along(side).expand([label[2] for label in side]).reshape(-1, 1)
            pair = term.left, term.right * of_rows[term.left]
        else:
            inner = (*examples, (-1, 0, term.right.shape[1]))
            factor = operand(term.left if is_left else term.right, (*inner, *side))
            moved = einsum([factor, weight], (*inner, *new)).reshape(*term.right.shape[:2], -1)
            pair = (moved, term.right.clone()) if is_left else (term.left.clone(), moved)
        changed.append(type(term)(*pair).scaled(scale.reshape(-1)))
    rows, columns = (new, columns) if is_left else (rows, new)
    placed = Placed(MatrixSum((size_of(rows), size_of(columns)), changed), examples, rows, columns)
    return placed.as_form([labels for dim, labels in enumerate(net.labels) if dim not in dims])
