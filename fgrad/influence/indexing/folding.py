"""Shortening a leaf's gradients from both sides, so that its factors never become a whole gradient.

A leaf is an O by I matrix. Each side is weighed and then folded: its directions are added up in a few bins,
with random signs. That leaves a small matrix of *cells*. Queries get the inverse weights, so that products
are kept on average.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fgrad._factors.leaf import LeafGrads, TensorSpec, add_up
from fgrad._factors.memory import piecewise
from fgrad._factors.terms import Dense, LowRank, Outer, Rows, Term
from fgrad.curvature.basis import Basis

# For each side the `bins` and `weights` of its directions, and maybe the `scales` of the cells.
Plan = Mapping[str, Any]


def sides_of(spec: TensorSpec) -> tuple[int, int]:
    rows = spec.shape[0] if spec.shape else 1
    return rows, spec.count // max(rows, 1)


class _Side:
    """With a `basis`, the directions are its columns."""

    def __init__(self, bins: Tensor, weights: Tensor, basis: Any) -> None:
        self.size, self._bins, self._weights = int(bins.max()) + 1, bins, weights
        self._matrix: Tensor | None = None
        if basis is not None:
            spread = weights.new_zeros(self.size, len(bins)).scatter_(0, bins[None], weights[None])
            self._matrix = (spread @ basis.T).T.contiguous()

    def __call__(self, values: Tensor) -> Tensor:
        """Along the last axis."""
        if self._matrix is not None:
            return values @ self._matrix.to(values.dtype)
        folded = values.new_zeros(*values.shape[:-1], self.size)
        return folded.scatter_add_(-1, self._bins.expand(values.shape), values * self._weights)

    def of_rows(self, ids: Tensor, rows: Tensor) -> Tensor:
        """(B, T) and (B, T, n) -> (B, size, n), for the rows of a table."""
        if self._matrix is not None:
            return self._matrix[ids].mT.to(rows.dtype) @ rows
        weighed = rows * self._weights[ids][..., None]
        return Rows((self.size, rows.shape[2]), self._bins[ids], weighed).dense()


class Fold:
    """`power` is 1 for training examples, and -1 for queries."""

    def __init__(self, basis: Basis, plan: Plan, power: int) -> None:
        spec = basis.spec
        self._sides = sides_of(spec)

        def placed(weights: Tensor) -> Tensor:
            return weights.to(spec.device, spec.wide_dtype.to_real()) ** power

        self._left, self._right = (
            _Side(bins.to(spec.device), placed(weights), side)
            for bins, weights, side in zip(
                plan["bins"], plan["weights"], (basis.left, basis.right), strict=True
            )
        )
        self._scales = placed(plan["scales"]) if "scales" in plan else None
        self.spec = TensorSpec((self._left.size, self._right.size), spec.dtype, spec.device)

    def __call__(self, leaf: LeafGrads) -> LeafGrads:
        if not leaf.terms:
            return LeafGrads(self.spec, leaf.size, [])
        cells = add_up(map(self._of_term, leaf.terms))
        return LeafGrads(
            self.spec, leaf.size, [Dense.of(cells if self._scales is None else cells * self._scales)]
        )

    def _of_term(self, term: Term) -> Tensor:
        if isinstance(term, LowRank):
            directions = self._of_term(Dense.of(term.directions))
            return LowRank(self.spec.shape, term.weights, directions).dense()
        each = sum(part[0].numel() for part in term.parts)
        held = each if isinstance(term, (Outer, Rows)) else max(each, term.count)
        return piecewise(functools.partial(self._of_piece, term), term.pieces(held))

    def _of_piece(self, term: Term, examples: slice) -> Tensor:
        form = term[examples].factored()
        if isinstance(form, Rows):
            return self._left.of_rows(form.left, self._right(form.right))
        if isinstance(form, Outer):
            return self._left(form.left).mT @ self._right(form.right)
        matrices = term[examples].dense().reshape(-1, *self._sides)
        return self._left(self._right(matrices).mT.contiguous()).mT


def folded_sides(spec: TensorSpec, cells: float) -> tuple[int, int]:
    """About so many cells, in a matrix that is as square as the leaf allows."""
    rows, columns = sides_of(spec)
    short = min(rows, columns, math.ceil(math.sqrt(cells)))
    long = min(max(rows, columns), math.ceil(cells / short))
    return (short, long) if rows < columns else (long, short)
