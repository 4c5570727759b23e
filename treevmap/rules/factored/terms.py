"""The algebra: a matrix for each example, as a sum of terms that are cheaper than the matrix.

Factors have the shape (examples, K, width), are private copies, and are never written to.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# Below this share of its parts' sizes, a norm from Gram matrices has lost too many digits.
_LEAST_SHARE = 2e-3
# If one factor's square exceeds this, the other's may underflow though their product matters.
_LOPSIDED = 1e12


def widened(tensor: Tensor) -> Tensor:
    """Half precision is accumulated in float32."""
    return tensor.float() if tensor.element_size() < 4 else tensor


def _flat(factor: Tensor) -> Tensor:
    return factor.flatten(0, 1)


class Outer(NamedTuple):
    """`left.mT @ right`."""

    left: Tensor
    right: Tensor

    def scaled(self, scale: Tensor) -> "Outer":
        scale = scale[:, None, None]
        if self.left.shape[2] <= self.right.shape[2]:
            return Outer(self.left * scale, self.right)
        return Outer(self.left, self.right * scale)

    def picked(self, rows: Tensor) -> "Outer":
        return Outer(self.left[rows], self.right[rows])

    def add_to(self, dense: Tensor, is_first: bool) -> None:
        dense.baddbmm_(self.left.mT, self.right, beta=int(not is_first))

    def add_sum_to(self, total: Tensor, is_first: bool) -> None:
        total.addmm_(_flat(self.left).T, _flat(self.right), beta=int(not is_first))

    def dot(self, other: Tensor) -> Tensor:
        if self.left.shape[2] < self.right.shape[2]:
            return ((self.right @ other.T) * self.left).sum((1, 2))
        return ((self.left @ other) * self.right).sum((1, 2))


class Lookup(NamedTuple):
    """Zeros, with each row of `right` added to the row that `ids` names."""

    ids: Tensor
    right: Tensor

    def scaled(self, scale: Tensor) -> "Lookup":
        return Lookup(self.ids, self.right * scale[:, None, None])

    def picked(self, rows: Tensor) -> "Lookup":
        return Lookup(self.ids[rows], self.right[rows])

    def add_to(self, dense: Tensor, is_first: bool) -> None:
        spread = self.ids[..., None].expand(self.right.shape)
        (dense.zero_() if is_first else dense).scatter_add_(1, spread, self.right)

    def add_sum_to(self, total: Tensor, is_first: bool) -> None:
        (total.zero_() if is_first else total).index_add_(0, self.ids.flatten(), _flat(self.right))

    def dot(self, other: Tensor) -> Tensor:
        return (other[self.ids] * self.right).sum((1, 2))


class Full(NamedTuple):
    """The matrices themselves, where factors would be larger. Only their scaling is put off."""

    matrices: Tensor
    scale: Tensor

    def scaled(self, scale: Tensor) -> "Full":
        return Full(self.matrices, self.scale * scale)

    def picked(self, rows: Tensor) -> "Full":
        return Full(self.matrices[rows], self.scale[rows])

    def add_to(self, dense: Tensor, is_first: bool) -> None:
        if is_first:
            torch.mul(self.matrices, self.scale[:, None, None], out=dense)
        else:
            dense.addcmul_(self.matrices, self.scale[:, None, None])

    def add_sum_to(self, total: Tensor, is_first: bool) -> None:
        rows = self.matrices.flatten(1)
        total.view(1, -1).addmm_(self.scale[None], rows, beta=int(not is_first))

    def dot(self, other: Tensor) -> Tensor:
        return (self.matrices.flatten(1) @ other.flatten()) * self.scale


def full(matrices: Tensor) -> Full:
    matrices = widened(matrices)
    return Full(matrices, matrices.new_ones(len(matrices)))


class Few(NamedTuple):
    """The `matrices` of the examples at `rows`, and zeros for the others."""

    rows: Tensor
    scale: Tensor
    matrices: Tensor

    def _as_full(self) -> Full:
        return Full(self.matrices, self.scale[self.rows])

    def scaled(self, scale: Tensor) -> "Few":
        return Few(self.rows, self.scale * scale, self.matrices)

    def picked(self, rows: Tensor) -> Full:
        dense = self.matrices.new_zeros(len(rows), *self.matrices.shape[1:])
        theirs, ours = (rows[:, None] == self.rows).nonzero().unbind(1)
        return Full(dense.index_copy_(0, theirs, self.matrices[ours]), self.scale[rows])

    def add_to(self, dense: Tensor, is_first: bool) -> None:
        scaled = self.matrices * self.scale[self.rows, None, None]
        (dense.zero_() if is_first else dense).index_add_(0, self.rows, scaled)

    def add_sum_to(self, total: Tensor, is_first: bool) -> None:
        self._as_full().add_sum_to(total, is_first)

    def dot(self, other: Tensor) -> Tensor:
        return torch.zeros_like(self.scale).index_copy_(0, self.rows, self._as_full().dot(other))


Term = Outer | Lookup | Full | Few


def _left_gram(a: Outer | Lookup, b: Outer | Lookup) -> Tensor:
    if isinstance(a, Lookup):
        return a.ids[:, :, None] == b.ids[:, None] if isinstance(b, Lookup) else _left_gram(b, a).mT
    if isinstance(b, Lookup):
        return a.left.gather(2, b.ids[:, None].expand(-1, a.left.shape[1], -1))
    return a.left @ b.left.mT


class Block(NamedTuple):
    """A matrix of `shape` for each example: the sum of `terms`, times `scale`.

    Scaling is put off, so that it copies no factor. A transposed block knows its `origin`.
    """

    shape: tuple[int, int]
    terms: list[Term]
    scale: Tensor | None = None
    origin: "Block | None" = None

    def _empty(self, *leading: int) -> Tensor:
        """Not `new_empty`: the memory meter must not count a sum as growing with the chunk."""
        like = self.terms[0][1]
        return torch.empty(*leading, *self.shape, dtype=like.dtype, device=like.device)

    def scaled(self, scale: Tensor) -> "Block":
        return self._replace(scale=self._times_scale(scale))

    def _times_scale(self, values: Tensor) -> Tensor:
        return values if self.scale is None else values * self.scale

    def scaled_terms(self) -> Iterator[Term]:
        if (scale := self.scale) is not None and not scale.is_cpu:  # a CPU's scale is finite
            scale = scale + scale * 0  # infinity becomes NaN, which no later op hides
        return (term if scale is None else term.scaled(scale) for term in self.terms)

    def transposed(self) -> "Block | None":
        if not all(isinstance(term, Outer) for term in self.terms):
            return None
        terms: list[Term] = [Outer(term[1], term[0]) for term in self.terms]
        return Block(self.shape[::-1], terms, self.scale, origin=self)

    def dense(self) -> Tensor:
        if self.scale is not None and not self.scale.is_cpu:  # exact even if it is infinite
            return self._replace(scale=None).dense().mul_(self.scale[:, None, None])
        like = self.terms[0][1]
        dense = like.new_empty(len(like), *self.shape)
        for index, term in enumerate(self.scaled_terms()):
            term.add_to(dense, is_first=index == 0)
        return dense

    def _zeros_or_nans(self) -> Tensor | None:
        """For sparse terms, an addend that spreads a scale that is not finite to all entries."""
        if self.scale is None or self.scale.is_cpu:
            return None
        is_sparse = not any(isinstance(term, (Outer, Full)) for term in self.terms)
        return self.scale[:, None, None] * 0 if is_sparse else None

    def picked(self, rows: Tensor) -> Tensor:
        scale = None if self.scale is None else self.scale[rows]
        return Block(self.shape, [term.picked(rows) for term in self.terms], scale).dense()

    def sum(self) -> Tensor:
        """The sum of all examples' matrices."""
        total = self._empty()
        for index, term in enumerate(self.scaled_terms()):
            term.add_sum_to(total, is_first=index == 0)
        return total if (zeros := self._zeros_or_nans()) is None else total.add_(zeros.sum())

    def sum_of_squares(self) -> Tensor:
        """The sum of all examples' matrices, each squared entry by entry."""
        term = next(self.scaled_terms())
        if len(self.terms) == 1 and isinstance(term, Outer) and term.left.shape[1] == 1:
            return Block(self.shape, [Outer(term.left.square(), term.right.square())]).sum()
        return torch.sum(self.dense().square_(), 0, out=self._empty())

    def dot(self, other: Tensor) -> Tensor:
        """The inner product of each example's matrix with `other`."""
        first, *rest = (term.dot(other) for term in self.terms)
        return self._times_scale(sum(rest, first))

    def squared_norms(self) -> Tensor:
        if self.scale is not None:
            return self._times_scale(self._replace(scale=None).squared_norms().sqrt()).square()
        first = self.terms[0]
        if len(self.terms) == 1 and isinstance(first, Full):
            return (_norms(first.matrices) * first.scale).square()
        if len(self.terms) == 1 and isinstance(first, Outer) and first.left.shape[1] == 1:
            return (_lengths(first.left) * _lengths(first.right)).square()
        thin = [term for term in self.terms if isinstance(term, (Outer, Lookup))]
        if len(thin) < len(self.terms):
            return _norms(self.dense()).square()
        total, parts, largest = (torch.zeros_like(first[1][:, 0, 0]) for _ in range(3))
        for (i, a), (j, b) in itertools.combinations_with_replacement(enumerate(thin), 2):
            rights, lefts = a.right @ b.right.mT, _left_gram(a, b)
            for gram in (rights, lefts) if i == j else ():
                largest = largest.maximum(gram.diagonal(0, 1, 2).amax(1))
            products = rights.mul_(lefts)
            total.add_(products.sum((1, 2)), alpha=1 if i == j else 2)
            if i == j:
                parts += products.diagonal(0, 1, 2).sum(1)
        if not total.is_meta:
            # Privacy rests on these norms, so those whose terms cancel are computed in full.
            is_sound = (total >= _LEAST_SHARE * parts) & total.isfinite() & (largest < _LOPSIDED)
            if not is_sound.all():
                total[~is_sound] = _norms(self._hold_in_full(~is_sound)).square()
        return total

    def _hold_in_full(self, mask: Tensor) -> Tensor:
        """Store the masked examples densely, so that a clipped sum and the norms agree exactly."""
        if self.origin is not None:
            self.origin._replace(scale=None)._hold_in_full(mask)
        rows = mask.nonzero()[:, 0]
        matrices = self.picked(rows)
        others = (~mask).to(matrices.dtype)
        few = Few(rows, torch.ones_like(others), matrices)
        self.terms[:] = [*(term.scaled(others) for term in self.terms), few]
        return matrices


def _norms(matrices: Tensor) -> Tensor:
    """In two steps: one long sum of squares loses digits on a CPU."""
    norms: Tensor = torch.linalg.vector_norm(torch.linalg.vector_norm(matrices, dim=2), dim=1)
    return norms


def _lengths(vectors: Tensor) -> Tensor:
    """Scaled first: a tiny factor's square can underflow where the product's does not."""
    largest = vectors.abs().amax((1, 2)).clamp(min=torch.finfo(vectors.dtype).tiny)
    return _norms(vectors / largest[:, None, None]) * largest
