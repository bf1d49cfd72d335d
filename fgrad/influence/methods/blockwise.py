"""Methods that invert each leaf's block by itself: `ekfac` and `datainf`."""

from __future__ import annotations

import bisect
import functools
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from fgrad._dataset.gradients import Gradients
from fgrad._dataset.space import Picks
from fgrad._factors.bands import weighted_cross
from fgrad._factors.leaf import LeafGrads
from fgrad._factors.terms import Dense, LowRank, Outer, Rows, Term
from fgrad._torch import devices
from fgrad.curvature.basis import Basis
from fgrad.curvature.blocks import Blocks, fit_blocks
from fgrad.curvature.kronecker import needed_bytes
from fgrad.curvature.matrix import check_amount
from fgrad.influence.early import is_early
from fgrad.influence.methods.base import Embed, Plain, Probe, Project, State
from fgrad.influence.methods.inverse import Inverse, in_pieces
from fgrad.tree.display import Table

# Beyond these, looking for a low rank costs more than it is likely to save.
_MAX_COMPRESSED = 2**22
_MAX_RANK = 64
_TIMES_THE_MEAN, _MOST_OF_LARGEST = 4, 0.003  # eigenvalue, for damping="auto"
# With more parameters, queries stay in factors, unless they have no more than `_MAX_BUILT` entries in all.
_LARGE, _MAX_BUILT = 2**22, 2**27


class Ekfac(Inverse):
    NAME = "ekfac"
    OPTIONS: ClassVar[dict[str, Any]] = {"samples": 1, "tolerance": None}
    RESOLVES_FLAT = True
    TAKES_HESSIAN = False
    STANDS_ALONE = True

    def needed_bytes(self) -> int:
        return needed_bytes(self.space.specs) + super().needed_bytes()

    def query_bytes(self) -> int:
        return self._factor_bytes if self.space.size > _LARGE else super().query_bytes()

    @functools.cached_property
    def _factor_bytes(self) -> int:
        return self.example.nbytes

    def largest(self) -> float:
        return float(self.blocks.values.max())

    @functools.cached_property
    def is_early(self) -> bool:
        return is_early(self.training)

    def usual_damping(self, largest: float) -> float:
        """Blocks cut up the directions that span layers, so their largest value says little of the rest."""
        if self.is_early:
            return _MOST_OF_LARGEST * largest
        blocks, total, count = self.blocks, 0.0, 0
        decays = self.squares.penalty.multiples or [0.0] * len(blocks.bases)
        for basis, values, decay in zip(
            blocks.bases, self.space.split(blocks.values[None]), decays, strict=True
        ):
            if values.numel():
                rows = (values - max(decay, 0)).reshape(len(values[0]) if values.ndim > 1 else 1, -1).sum(1)
                # Rows of a table that no example looks up, and unused tensors, do not count.
                used = len(rows) if basis.left is not None else int(rows.count_nonzero())
                total, count = total + float(rows.sum()), count + used * values.numel() // len(rows)
        return min(_TIMES_THE_MEAN * max(total, 0) / max(count, 1), _MOST_OF_LARGEST * largest)

    def prepare(self) -> State:
        given, default = self.options["tolerance"], 0.01 * (self.space.dtype != torch.float64)
        tolerance = check_amount("tolerance", default if given is None else given)
        inverses = self.space.split(self.blocks.inverse_values(self.damping)[None])
        low_rank = [
            _low_rank(inverse.reshape(len(inverse[0]), -1), tolerance) if _positions(leaf) == 1 else None
            for leaf, inverse in zip(self.example.leaves, inverses, strict=True)
        ]
        return self.blocks.state() | {"low_rank": low_rank}

    @functools.cached_property
    def blocks(self) -> Blocks:
        if self.state:
            return Blocks.of_state(self.matrix, self.state)
        return fit_blocks(self.squares, self.options["samples"])

    @functools.cached_property
    def inverses(self) -> list[Tensor]:
        """(1, *shape) for each leaf, in its basis."""
        exact = self.space.split(self.blocks.inverse_values(self.damping)[None])
        return [
            inverse if sides is None else (sides[0].T @ sides[1]).reshape(inverse.shape)
            for inverse, sides in zip(exact, self.state["low_rank"], strict=True)
        ]

    def probe(self, queries: Gradients) -> Probe:
        is_many = self.space.size > max(_LARGE, _MAX_BUILT // queries.size)
        parts = zip(queries.leaves, self.blocks.bases, self.inverses, self.state["low_rank"], strict=True)
        return _Rotated(queries, [self._preconditioned(*part, is_many) for part in parts])

    def _preconditioned(
        self, leaf: LeafGrads, basis: Basis, inverse: Tensor, sides: list[Tensor] | None, is_many: bool
    ) -> _Leaf:
        rotated = basis.rotated(leaf)
        if sides is not None and _positions(leaf) == 1:
            terms = [_times(term, inverse, *sides) for term in rotated.terms]
        elif len(rotated.terms) == 1 and isinstance(rows := rotated.terms[0], Rows):
            terms = [Rows(rows.shape, rows.left, rows.right * inverse.reshape(rows.shape[0], -1)[rows.left])]
        elif is_many and leaf.spec.shape and not any(isinstance(term, Dense) for term in rotated.terms):
            return _Leaf(rotated, basis, inverse)
        else:
            scaled = rotated.copy().mul_(inverse)
            if not self._is_cheaper_rotated(leaf, basis):
                scaled, basis = basis.leave(scaled), Basis(leaf.spec)
            terms = [Dense.of(scaled)]
        return _Leaf(LeafGrads(leaf.spec, leaf.size, terms), basis, None)

    def _is_cheaper_rotated(self, leaf: LeafGrads, basis: Basis) -> bool:
        """Whether to turn the factors of all training examples, rather than the queries back."""
        return 0 < self.training.size * _positions(leaf) * basis.cost < leaf.size * basis.dense_cost

    def self_products(self, batch: Gradients) -> Tensor:
        parts = zip(batch.leaves, self.blocks.bases, self.inverses, strict=True)
        return batch.total(
            _weighted_square_norms(basis.rotated(leaf), inverse) for leaf, basis, inverse in parts
        )

    def embedding(self, project: Project) -> Embed:
        bases, roots = self.blocks.bases, [inverse.sqrt() for inverse in self.inverses]

        def whiten(leaf: LeafGrads, basis: Basis, root: Tensor) -> LeafGrads:
            return LeafGrads.of(leaf.spec, leaf.size, [Dense.of(basis.rotated(leaf).dense() * root)])

        return in_pieces(
            lambda batch: project(batch.with_leaves(list(map(whiten, batch.leaves, bases, roots))))
        )

    def details(self, title: str) -> Table:
        return self.blocks.table(title)


def _positions(leaf: LeafGrads) -> int:
    """Of the outer products in each gradient, or 0 if it has another form."""
    own = [term for term in leaf.terms if not isinstance(term, LowRank)]
    return own[0].positions if len(own) == 1 and isinstance(own[0], Outer) else 0


def _low_rank(inverse: Tensor, tolerance: float) -> list[Tensor] | None:
    """`(R, O)` and `(R, I)` whose product has every entry within `tolerance` of itself, if R is small.

    An outer product times such a matrix is R outer products, so a score takes `R (O + I)` multiplications
    instead of `O I`.
    """
    most = inverse.numel() // (2 * sum(inverse.shape))
    if not (tolerance and most) or inverse.numel() > _MAX_COMPRESSED:
        return None
    left, values, right = torch.linalg.svd(devices.widened(inverse), full_matrices=False)
    sides = [side[: min(most, _MAX_RANK)].to(inverse).contiguous() for side in ((left * values).T, right)]

    def suffices(rank: int) -> bool:
        return bool((sides[0][:rank].T @ sides[1][:rank]).div_(inverse).sub_(1).abs_().max() <= tolerance)

    ranks = range(1, len(sides[0]) + 1)
    if not suffices(ranks[-1]):
        return None
    rank = ranks[bisect.bisect_left(ranks, True, key=suffices)]
    return [side[:rank].clone() for side in sides]


def _times(term: Term, inverse: Tensor, left: Tensor, right: Tensor) -> Term:
    if isinstance(term, LowRank):
        return LowRank(term.shape, term.weights, term.directions * inverse)
    assert isinstance(term, Outer)
    return Outer(term.shape, term.left * left, term.right * right)


def _weighted_square_norms(leaf: LeafGrads, weights: Tensor) -> Tensor:
    term = leaf.terms[0] if len(leaf.terms) == 1 else None
    if isinstance(term, (Outer, Rows)) and term.positions == 1:
        left = term.left.square() if isinstance(term, Outer) else term.left
        return term.with_parts([left, term.right.square()]).dot(weights)[:, 0]
    return torch.cat([rows.square() @ weights.flatten() for _, rows in leaf.built()])


class _Leaf(NamedTuple):
    """Of the queries, in a basis. They are yet to be multiplied by `inverse`, if that is there."""

    vectors: LeafGrads
    basis: Basis
    inverse: Tensor | None

    def products(self, leaf: LeafGrads) -> Tensor:
        rotated = self.basis.rotated(leaf)
        if self.inverse is None:
            return rotated.cross(self.vectors)
        return weighted_cross(rotated, self.vectors, self.inverse)

    def built(self) -> LeafGrads:
        dense = self.vectors.dense() if self.inverse is None else self.vectors.dense() * self.inverse
        return LeafGrads.of(self.vectors.spec, self.vectors.size, [Dense.of(self.basis.leave(dense))])


class _Rotated(Probe):
    def __init__(self, queries: Gradients, leaves: list[_Leaf]) -> None:
        self._queries, self._leaves = queries, leaves

    def _products(self, batch: Gradients, picks: Picks | None) -> Tensor:
        numbers = batch.space.everything if picks is None else picks
        return batch.total(self._leaves[n].products(batch.leaves[n]) for n in numbers)

    def _build(self) -> Gradients:
        return self._queries.with_leaves([leaf.built() for leaf in self._leaves])


class DataInf(Inverse):
    """For each leaf, the mean of the examples' inverses stands for the inverse of their mean."""

    NAME = "datainf"
    COPIES = 3
    MAKES_PASSES = True
    TAKES_INTERACTION = False
    TAKES_HESSIAN = False

    def prepare(self) -> State:
        return {"shifts": self.shifts()}

    def probe(self, queries: Gradients) -> Probe:
        shifts = self.state["shifts"]
        group = self.training.group
        vectors = [leaf.copy().mul_(group.rank == 0) for leaf in queries.leaves]
        for columns in self.squares.columns("residual"):
            for vector, query, leaf, shift in zip(
                vectors, queries.leaves, columns.leaves, shifts, strict=True
            ):
                shares = query.cross(leaf) / (shift + leaf.square_norms()) / self.matrix.size
                vector -= leaf.weighted_sums(shares)
        return Plain(queries.like(group.sum(self.space.join(list(map(torch.div, vectors, shifts))))))

    def details(self, title: str) -> Table:
        return Table(f"{title}\nThe curvature along each example's residual, leaf by leaf")
