"""Products of gradients under a weight for each entry. Both sides are built, but a few rows at a time."""

from __future__ import annotations

import torch
from torch import Tensor

from fgrad._factors.leaf import LeafGrads, add_up
from fgrad._factors.memory import pieces
from fgrad._factors.terms import Dense, LowRank, Outer, Rows, Term


def weighted_cross(first: LeafGrads, second: LeafGrads, weights: Tensor) -> Tensor:
    """(B, Q): the sum over the entries of `first * weights * second`."""
    total = first.spec.zeros(first.size, second.size)
    if not (first.terms and second.terms):
        return total
    matrix = weights.reshape(first.spec.shape[0], -1)
    ours, theirs = (list(map(_sliceable, leaf.terms)) for leaf in (first, second))
    for rows in pieces(len(matrix), (first.size + second.size) * matrix.shape[1] // 4, matrix.device):
        left, right = (add_up(_band(term, rows) for term in terms).flatten(1) for terms in (ours, theirs))
        total = torch.addmm(total, left * matrix[rows].flatten(), right.T)
    return total


def _sliceable(term: Term) -> Term:
    return term if isinstance(term, (Outer, Rows, LowRank)) else term.factored() or Dense.of(term.dense())


def _band(term: Term, rows: slice) -> Tensor:
    shape = rows.stop - rows.start, *term.shape[1:]
    if isinstance(term, Outer):
        return Outer(shape, term.left[:, :, rows], term.right).dense()
    if isinstance(term, Rows):
        places = (term.left - rows.start).clamp(0, shape[0] - 1)
        return Rows(shape, places, term.right * (places + rows.start == term.left)[:, :, None]).dense()
    if isinstance(term, LowRank):
        return LowRank(shape, term.weights, term.directions[:, rows]).dense()
    return term.dense()[:, rows]
