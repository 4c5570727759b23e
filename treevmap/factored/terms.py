"""A matrix for each example, as a sum of terms that take less memory than the matrices.

A term's tensors are private, and have the examples along dim 0. Once normalized, their entries are
near 1 and the magnitude is in `scale`, a float64 number for each example. So no step overflows or
underflows unless the result does.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor

from treevmap.compat.devices import multiplies_in_full_precision, widest_float

# Matrices with fewer entries stay dense, since the bookkeeping would cost more than they do.
SMALLEST = 1024
# A squared norm from Gram matrices has lost too many digits to cancellation if it is below this
# fraction of the sum of its summands' squared norms.
_LEAST_SHARE = 2e-3
_EXPONENT_BITS = {4: (torch.int32, 0xFF << 23), 8: (torch.int64, 0x7FF << 52)}


def widened(tensor: Tensor) -> Tensor:
    """Half precision is accumulated in float32."""
    return tensor.float() if tensor.element_size() < 4 else tensor


def widest(tensor: Tensor) -> Tensor:
    return tensor.to(widest_float(tensor.device))


def magnitudes(tensor: Tensor, dims: tuple[int, ...]) -> Tensor:
    """The power of two just below the largest entry. It is 0 for zeros, and 1 if not finite."""
    largest = tensor.amax(dims, True).maximum(tensor.amin(dims, True).neg_())
    largest.add_(largest.sign(), alpha=torch.finfo(tensor.dtype).tiny)  # subnormals lack exponents
    ints, bits = _EXPONENT_BITS[tensor.element_size()]
    return largest.view(ints).bitwise_and_(bits).view(tensor.dtype).nan_to_num_(posinf=1)


def nonzero(divisor: Tensor) -> Tensor:
    return divisor.clamp(min=torch.finfo(divisor.dtype).tiny)


class Term:
    """`left` and `right` mean something else in each subclass. `scale` is None until normalized."""

    def __init__(self, left: Tensor, right: Tensor, scale: Tensor | None = None) -> None:
        self.left, self.right, self.scale = left, right, scale

    def normalized(self) -> Tensor:
        """Normalize in place, which keeps the value, and give the scale."""
        if self.scale is None:
            self.scale = self._normalize().view(-1)
        return self.scale

    def _normalize(self) -> Tensor:
        sizes = magnitudes(self.right, (1, 2))
        self.right.div_(nonzero(sizes))
        return widest(sizes)

    def scaled(self, scale: Tensor | None) -> Self:
        if scale is None:
            return self
        scale = self.normalized() * scale
        return type(self)(self.left, self.right, scale)

    def picked(self, rows: Tensor) -> Self:
        left, right = self.left.index_select(0, rows), self.right.index_select(0, rows)
        return type(self)(left, right, None if self.scale is None else self.scale[rows])

    def factors(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """`left` and `right`, with the scale applied."""
        return self.left, self._with_scale(self.right, dtype)

    def _with_scale(self, factor: Tensor, dtype: torch.dtype) -> Tensor:
        scale = self.scale
        return factor.to(dtype) if scale is None else factor * scale.to(dtype).view(-1, 1, 1)

    def entries(self) -> int:
        """How many numbers it holds for each example."""
        return self.right.shape[1] * self.right.shape[2]

    def add_to(self, matrices: Tensor, is_first: bool) -> None:
        """Add each example's matrix to `matrices`. With `is_first`, overwrite them instead."""
        raise NotImplementedError

    def add_sum_to(self, total: Tensor, is_first: bool) -> None:
        raise NotImplementedError


class Outer(Term):
    """`left.mT @ right`. Both have the shape (examples, K, width)."""

    def _normalize(self) -> Tensor:
        lefts, rights = magnitudes(self.left, (2,)), magnitudes(self.right, (2,))
        sizes = widest(lefts) * rights
        largest = sizes.amax(1, True)
        self.left.mul_(sizes.div_(nonzero(largest)).to(lefts.dtype).div_(nonzero(lefts)))
        self.right.div_(nonzero(rights))
        return largest

    def factors(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        if self.left.shape[2] < self.right.shape[2]:
            return self._with_scale(self.left, dtype), self.right.to(dtype)
        return self.left.to(dtype), self._with_scale(self.right, dtype)

    def entries(self) -> int:
        return self.left.shape[1] * (self.left.shape[2] + self.right.shape[2])

    def add_to(self, matrices: Tensor, is_first: bool) -> None:
        left, right = self.factors(matrices.dtype)
        matrices.baddbmm_(left.mT, right, beta=int(not is_first))

    def add_sum_to(self, total: Tensor, is_first: bool) -> None:
        left, right = self.factors(total.dtype)
        total.addmm_(left.flatten(0, 1).T, right.flatten(0, 1), beta=int(not is_first))

    def orthogonalize(self, rows: Tensor) -> None:
        """Make the left vectors of these examples orthonormal, so that nothing can cancel."""
        basis, mix = torch.linalg.qr(widest(self.left[rows]).mT)
        self.right[rows] = (mix @ widest(self.right[rows])).to(self.right.dtype)
        self.left[rows] = basis.mT.to(self.left.dtype)


class SparseRows(Term):
    """Zeros, with each row of `right` added to the row whose index is in `left`.

    Normalizing sums the rows that have the same index into the first of them, and zeroes the rest.
    """

    def _normalize(self) -> Tensor:
        ids, (count, length, width) = self.left.contiguous(), self.right.shape
        self.left = ids.sort().values
        starts = torch.arange(0, count * length, length, device=ids.device)
        places = torch.searchsorted(self.left, ids).add_(starts[:, None]).view(-1)
        rows, self.right = self.right.reshape(-1, width), self.right.new_zeros(self.right.shape)
        self.right.view(-1, width).index_add_(0, places, rows)
        return super()._normalize()

    def add_to(self, matrices: Tensor, is_first: bool) -> None:
        ids, rows = self.factors(matrices.dtype)
        target = matrices.zero_() if is_first else matrices
        target.scatter_add_(1, ids[..., None].expand(rows.shape), rows)

    def add_sum_to(self, total: Tensor, is_first: bool) -> None:
        ids, rows = self.factors(total.dtype)
        (total.zero_() if is_first else total).index_add_(0, ids.flatten(), rows.flatten(0, 1))


class Full(Term):
    """`right` holds the matrices themselves, where factors would cost more. `left` is empty."""

    def add_to(self, matrices: Tensor, is_first: bool) -> None:
        scale = self.right.new_ones(1) if self.scale is None else self.scale
        scale = scale.to(matrices.dtype).view(-1, 1, 1)
        if is_first:
            torch.mul(self.right, scale, out=matrices)
        else:
            matrices.addcmul_(self.right, scale)

    def add_sum_to(self, total: Tensor, is_first: bool) -> None:
        scale = self.right.new_ones(len(self.right)) if self.scale is None else self.scale
        summed = scale.to(total.dtype) @ self.right.flatten(1).to(total.dtype)
        (total.copy_ if is_first else total.add_)(summed.view(total.shape))


def full(matrices: Tensor, scale: Tensor | None = None) -> Full:
    return Full(matrices.new_empty(len(matrices), 0), widened(matrices), scale)


def are_cheaper(entries: int, shape: Sequence[int]) -> bool:
    """Whether factors with this many `entries` cost less than their matrix of `shape`.

    They count twice, since a norm and a sum each multiply them once.
    """
    return 2 * entries <= shape[0] * shape[1]


class MatrixSum:
    """A block: a matrix of `shape` for each example, held as the sum of `terms`.

    Many tensors may share a block. Its terms can be replaced, but its value never changes.
    """

    def __init__(self, shape: tuple[int, int], terms: Sequence[Term]) -> None:
        self.shape, self.terms, like = shape, [*terms], terms[0].right
        self.count, self.dtype, self.device = like.shape[0], like.dtype, like.device
        self.known_norms: Tensor | None = None
        if not are_cheaper(sum(t.entries() for t in terms if type(t) is not Full), shape):
            self._hold_in_full()

    def _hold_in_full(self) -> None:
        if len(self.terms) > 1 or type(self.terms[0]) is not Full:
            self.terms = [self._in_full()]

    def _in_full(self) -> Term:
        return _rebuilt(self.terms, lambda terms: full(self._dense(terms, self.dtype)))

    def merged_terms(self) -> list[Term]:
        """One `Full`, or at most one `Outer` and one `SparseRows`, in that order."""
        if len(self.terms) > 1 and any(type(term) is Full for term in self.terms):
            self._hold_in_full()
        elif len(self.terms) > 1:
            kinds = [[t for t in self.terms if type(t) is kind] for kind in (Outer, SparseRows)]
            self.terms = [
                _rebuilt(terms, self._joined) if len(terms) > 1 else terms[0]
                for terms in filter(None, kinds)
            ]
        return self.terms

    def _joined(self, terms: Sequence[Term]) -> Term:
        lefts, rights = zip(*[term.factors(self.dtype) for term in terms], strict=True)
        return type(terms[0])(torch.cat(lefts, 1), torch.cat(rights, 1))

    def _dense(self, terms: Sequence[Term], dtype: torch.dtype) -> Tensor:
        matrices = terms[0].right.new_empty(self.count, *self.shape, dtype=dtype)
        for index, term in enumerate(terms):
            term.add_to(matrices, is_first=index == 0)
        return matrices

    def dense(self, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
        return self._dense([term.scaled(scale) for term in self.merged_terms()], dtype)

    def add_sum_to(self, total: Tensor, scale: Tensor | None, is_first: bool) -> None:
        """Add up the matrices of all examples."""
        for index, term in enumerate(self.merged_terms()):
            term.scaled(scale).add_sum_to(total, is_first and index == 0)

    def picked(self, rows: Tensor) -> "MatrixSum":
        return MatrixSum(self.shape, [term.picked(rows) for term in self.merged_terms()])

    @functools.cached_property
    def largest_scale(self) -> float:
        return max(term.normalized().abs().max().item() for term in self.merged_terms())

    def can_cancel(self) -> bool:
        term, *others = self.merged_terms()
        return bool(others) or (type(term) is Outer and term.left.shape[1] > 1)

    def avoid_cancelling(self) -> None:
        """Rewrite terms that cancel. A product of two blocks would double the digits they lose."""
        if self.can_cancel():
            self.norms()  # as a side effect, this rewrites the examples whose terms cancel

    def squared(self, dtype: torch.dtype) -> "MatrixSum":
        """The entrywise square, without products of different terms, which could cancel."""
        term = self._in_full() if self.can_cancel() else self.terms[0]
        scale = term.normalized().square()
        left = term.left.to(dtype).square() if type(term) is Outer else term.left
        return MatrixSum(self.shape, [type(term)(left, term.right.to(dtype).square(), scale)])

    def peak(self) -> Tensor:
        """An upper bound on the entries of all examples."""
        return torch.stack([_peak(term) for term in self.merged_terms()]).sum()

    def norms(self) -> Tensor:
        """Each example's norm, of exactly the values that a sum will add.

        Clipping for differential privacy relies on that.
        """
        if self.known_norms is None:
            if self.can_cancel():
                self.known_norms = self._norms_by_grams()
            else:
                scale = (term := self.terms[0]).normalized().abs()
                scale = scale * _lengths(term.left) if type(term) is Outer else scale
                self.known_norms = scale * _lengths(term.right)
        return self.known_norms

    def _norms_by_grams(self) -> Tensor:
        term, *others = self.terms
        largest, (total, parts) = term.normalized().abs(), _squares(term)
        if others:  # the one `SparseRows`
            largest, (share, other) = _shares(self.terms)
            own = other.square() * _lengths(others[0].right).square()
            mixed = 2 * share * other * _products(term, others[0]).sum(2).sum(1)
            total, parts = share.square() * total + mixed + own, share.square() * parts + own
        norms = total.sqrt() * largest
        is_sound = total.sub(parts, alpha=_LEAST_SHARE) >= 0  # infinities give NaN, and so False
        if total.is_meta or is_sound.all():
            return norms
        if others or not total.isfinite().all():
            self._hold_in_full()
            return self.norms()
        assert type(term) is Outer
        term.orthogonalize(rows := (~is_sound).nonzero()[:, 0])
        return norms.index_copy_(0, rows, largest[rows] * _lengths(widest(term.right[rows])))


def _shares(terms: Sequence[Term]) -> tuple[Tensor, Tensor]:
    """The largest of the terms' scales, and each scale as a share of it."""
    scales = torch.stack([term.normalized() for term in terms])
    largest = nonzero(scales.abs().amax(0))
    return largest, scales / largest


def _rebuilt(terms: Sequence[Term], build: Callable[[Sequence[Term]], Term]) -> Term:
    """`build(terms)`. If any term has a scale, factor out the largest, to keep values near 1."""
    if all(term.scale is None for term in terms):
        return build(terms)
    largest, shares = _shares(terms)
    near_one = [type(t)(t.left, t.right, share) for t, share in zip(terms, shares, strict=True)]
    return build(near_one).scaled(largest)


def _peak(term: Term) -> Tensor:
    scale, peaks = term.normalized().abs(), term.right.abs().amax(2)
    if type(term) is Outer:
        return (scale * (peaks * term.left.abs().amax(2)).sum(1)).amax()
    return (scale * peaks.amax(1)).amax()


def _gram(a: Tensor, b: Tensor) -> Tensor:
    return a @ b.mT if multiplies_in_full_precision(a.device) else widest(a) @ widest(b).mT


def _products(a: Term, b: Term) -> Tensor:
    """The inner products of the K summands of `a` with those of `b`, without their scales."""
    if type(b) is SparseRows:
        lefts = a.left.gather(2, b.left[:, None].expand(-1, a.left.shape[1], -1))
    else:
        lefts = _gram(a.left, b.left)
    return _gram(a.right, b.right).mul_(lefts)


def _squares(term: Term) -> tuple[Tensor, Tensor]:
    """The squared norm of the sum of an `Outer`'s summands, and the sum of their squared norms."""
    products = _products(term, term)
    return products.sum(2).sum(1), products.diagonal(0, 1, 2).sum(1)


def _lengths(matrices: Tensor) -> Tensor:
    """Norms, in two steps, since one long sum of squares loses digits on a CPU."""
    norms: Tensor = torch.linalg.vector_norm(matrices, dim=2)
    return norms[:, 0] if norms.shape[1] == 1 else torch.linalg.vector_norm(norms, dim=1)
