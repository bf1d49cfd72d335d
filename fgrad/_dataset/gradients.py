"""The gradients of some examples, as a matrix with B rows and P columns that is never built."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fgrad._core.indices import chunks
from fgrad._dataset.space import Picks, Space
from fgrad._factors.leaf import LeafGrads, add_up, square_norms
from fgrad._factors.terms import Dense, LowRank, Term


class Noun(NamedTuple):
    """What errors call an example. `order` has its index in the dataset, unless that is its position."""

    word: str
    order: Tensor | None = None
    advice: str = "Look for NaN or inf in that example, or run fgrad.check on it."

    def of(self, position: int) -> str:
        return f"{self.word} {position if self.order is None else int(self.order[position])}"


def are_finite(values: Tensor) -> bool:
    """Quicker than `isfinite`. It is also False if their sum overflows."""
    total = values.sum()
    return not (total - total).item()


class Gradients:
    """Of the examples from position `start` on."""

    undrawn = 0  # queries that a sampler leaves out, which are zero
    has_factors = True  # else `cross` and `dot` are far cheaper than `leaves`

    def __init__(self, space: Space, leaves: Sequence[LeafGrads], start: int, noun: Noun) -> None:
        self.space, self.leaves, self.start, self.noun = space, leaves, start, noun
        self.size = leaves[0].size
        self.stop = start + self.size

    @classmethod
    def of_vectors(cls, space: Space, vectors: Tensor, start: int, noun: Noun) -> Gradients:
        pairs = zip(space.specs, space.split(vectors), strict=True)
        return Gradients(space, [LeafGrads.of(o, len(vectors), [Dense.of(s)]) for o, s in pairs], start, noun)

    @classmethod
    def join(cls, batches: Sequence[Gradients], spare: float = math.inf) -> Gradients:
        """To be kept, and multiplied with many others. Building leaves for that may take `spare` bytes."""
        stops = list(itertools.accumulate(batch.size for batch in batches))
        groups, leaves = list(map(range, [0, *stops], stops)), []
        for column in zip(*(batch.leaves for batch in batches), strict=True):
            parts = [leaf.for_many_products(spare * leaf.size / stops[-1]) for leaf in column]
            spare -= sum(new.nbytes for new, old in zip(parts, column, strict=True) if new is not old)
            leaves.append(parts[0] if len(parts) == 1 else LeafGrads.join(parts, groups))
        return batches[0].with_leaves(leaves)

    def with_leaves(self, leaves: Sequence[LeafGrads]) -> Gradients:
        return Gradients(self.space, leaves, self.start, self.noun)

    def like(self, vectors: Tensor) -> Gradients:
        """(B, P) -> the same numbers as gradients."""
        return Gradients.of_vectors(self.space, vectors, self.start, self.noun)

    def __getitem__(self, examples: slice) -> Gradients:
        return Gradients(
            self.space, [leaf[examples] for leaf in self.leaves], self.start + examples.start, self.noun
        )

    def split(self, size: int) -> list[Gradients]:
        return [self[part.start : part.stop] for part in chunks(self.size, max(size, 1))]

    @property
    def _factors(self) -> list[Tensor]:
        return [part for leaf in self.leaves for term in leaf.terms for part in term.parts]

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in self.leaves)

    @functools.cached_property
    def square_norms(self) -> Tensor:
        return self.require_finite(self.total(square_norms(self.leaves)))

    @functools.cached_property
    def lifted(self) -> tuple[Gradients, Tensor | None]:
        """If the squares of any underflow: each divided by a power of 2, and the exponents, `(B,)`."""
        limits = torch.finfo(self.square_norms.dtype)
        if not (self.square_norms < limits.tiny / limits.eps**2).any():
            return self, None
        balanced = [list(map(_balanced, leaf.terms)) for leaf in self.leaves]
        powers = [power.to(self.square_norms) for terms in balanced for _, power in terms]
        if not powers:
            return self, None
        largest = torch.stack(powers).amax(0).nan_to_num(neginf=0)

        def lift(leaf: LeafGrads, term: Term, power: Tensor) -> Term:
            return (
                LeafGrads(leaf.spec, leaf.size, [term]).scaled((power.to(largest) - largest).exp2()).terms[0]
            )

        leaves = [
            LeafGrads(leaf.spec, leaf.size, [lift(leaf, *pair) for pair in terms])
            for leaf, terms in zip(self.leaves, balanced, strict=True)
        ]
        return self.with_leaves(leaves), largest

    def pair_cost(self) -> int:
        """About how many multiplications the product of two examples takes."""
        terms = [term for leaf in self.leaves for term in leaf.terms if not isinstance(term, LowRank)]
        forms = ((term.count, term.factored()) for term in terms)
        return sum(count if form is None else min(count, form.cross_cost(form)) for count, form in forms)

    def checked(self) -> Gradients:
        # Far cheaper than the norms, which are needed only to find the culprit.
        sums = [factor.sum() for factor in self._factors if factor.dtype != torch.int64]
        if sums and not are_finite(torch.stack([part.to(self.space.device) for part in sums])):
            self.require_finite(self.square_norms)
        return self

    def require_finite(self, values: Tensor) -> Tensor:
        """`values` has the examples on its last axis."""
        is_finite = values.isfinite().reshape(-1, self.size).all(0)
        if not is_finite.all():
            index = self.start + int(is_finite.int().argmin())
            raise FloatingPointError(
                f"The gradient of {self.noun.of(index)} is not finite, or so large that its products "
                f"overflow. {self.noun.advice}"
            )
        return values

    def total(self, parts: Iterable[Tensor]) -> Tensor:
        """The sum over leaves, which may lie on several devices."""
        return add_up(part.to(self.space.device) for part in parts)

    def scaled(self, weights: Tensor) -> Gradients:
        return self.with_leaves([leaf.scaled(weights) for leaf in self.leaves])

    def dense(self) -> Tensor:
        """(B, P)"""
        return self.space.join([leaf.dense() for leaf in self.leaves])

    def dot(self, vectors: Tensor) -> Tensor:
        """(Q, P) -> (B, Q)"""
        return self.total(map(LeafGrads.dot, self.leaves, self.space.split(vectors)))

    def cross(self, other: Gradients, picks: Picks | None = None) -> Tensor:
        """(B, Q)"""
        if picks is not None and not picks:
            return self.space.specs[0].zeros(self.size, other.size)
        pairs = (
            (self.leaves[n], other.leaves[n])
            if entries is None
            else (entries.take(self.leaves[n]), entries.take(other.leaves[n]))
            for n, entries in (self.space.everything if picks is None else picks).items()
        )
        return self.total(itertools.starmap(LeafGrads.cross, pairs))

    def weighted_sums(self, weights: Tensor) -> Tensor:
        """(Q, B) -> (Q, P)"""
        return self.space.join([leaf.weighted_sums(weights) for leaf in self.leaves])

    def summed(self) -> Gradients:
        """Their sum as one example, in factors where those are smaller."""
        return (
            self.with_leaves([leaf.summed() for leaf in self.leaves])
            if self.has_factors
            else self.like(self.sum())
        )

    def plus(self, other: Gradients) -> Gradients:
        """For two sums."""
        pairs = zip(self.leaves, other.leaves, strict=True)
        return self.with_leaves([LeafGrads(a.spec, 1, [*a.terms, *b.terms]).summed() for a, b in pairs])

    def sum(self) -> Tensor:
        """(1, P)"""
        return self.weighted_sums(torch.ones(1, self.size, device=self.space.device))


def _balanced(term: Term) -> tuple[Term, Tensor]:
    """With factors of about 1, and the power of 2 that each example has lost by that: -inf if it is zero."""

    def divided(rows: Tensor) -> tuple[Tensor, Tensor]:
        power = rows.abs().reshape(len(rows), -1).amax(1).log2().floor()
        return rows / power.nan_to_num(neginf=0).exp2().reshape(-1, *[1] * (rows.ndim - 1)), power

    if isinstance(term, LowRank):
        directions, shared = divided(term.directions[None])
        weights, power = divided(term.weights)
        return LowRank(term.shape, weights, directions[0]), power + shared
    pairs = [(part, None) if part.dtype == torch.int64 else divided(part) for part in term.parts]
    return term.with_parts([part for part, _ in pairs]), add_up(p for _, p in pairs if p is not None)
