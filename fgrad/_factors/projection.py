"""Random projection by TensorSketch, which works on factors and on built gradients alike.

Entry (o, i) of a gradient goes to place `(row[o] + column[i]) % dim`, with the sign
`row_sign[o] * column_sign[i]`. For an outer product that is the circular convolution of two sketches.
"""

from __future__ import annotations

import hashlib
import math

import torch
from torch import Tensor

from fgrad import random
from fgrad._factors.leaf import LeafGrads, TensorSpec, add_up
from fgrad._factors.memory import piecewise
from fgrad._factors.terms import Dense, Factored, LowRank, Rows, Term


class Sketch:
    def __init__(self, key: Tensor, name: str, spec: TensorSpec, dim: int) -> None:
        self._spec, self._dim = spec, dim
        digest = int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "little")
        rows = spec.shape[0] if spec.shape else 1
        sizes = (rows, spec.count // max(rows, 1))
        keys = random.split(random.fold_in(key, digest))
        draws = [random.integers(keys[n], size, 2 * dim, spec.device) for n, size in enumerate(sizes)]
        self._places = [draw // 2 for draw in draws]
        self._signs = [(draw % 2 * 2 - 1).to(spec.wide_dtype) for draw in draws]

    def __call__(self, leaf: LeafGrads) -> Tensor:
        """(B, dim)"""
        return add_up(map(self._term, leaf.terms)) if leaf.terms else self._spec.zeros(leaf.size, self._dim)

    def transposed(self, sketches: Tensor) -> Tensor:
        """(Q, dim) -> (Q, *shape)"""
        places, signs = self._entries()
        return (sketches.to(signs)[:, places] * signs).reshape(-1, *self._spec.shape)

    def _entries(self) -> tuple[Tensor, Tensor]:
        """The place and the sign of each."""
        places = (self._places[0][:, None] + self._places[1]) % self._dim
        return places.flatten(), (self._signs[0][:, None] * self._signs[1]).flatten()

    def _term(self, term: Term) -> Tensor:
        if isinstance(term, LowRank):
            return term.weights @ self._term(Dense.of(term.directions))
        if isinstance(term, Rows):
            return self._rows(term)
        outer = term.factored()
        if outer is not None and outer.positions * self._dim * math.log2(self._dim + 1) < 4 * term.count:
            return piecewise(
                lambda examples: self._outer(outer[examples]), term.pieces(outer.positions * self._dim)
            )
        places, signs = self._entries()

        def built(examples: slice) -> Tensor:
            return self._scatter(term[examples].dense().reshape(-1, term.count) * signs, places)

        return piecewise(built, term.pieces(term.count))

    def _scatter(self, values: Tensor, places: Tensor) -> Tensor:
        """Along the last axis."""
        return values.new_zeros(*values.shape[:-1], self._dim).scatter_add(
            -1, places.expand(values.shape), values
        )

    def _rows(self, term: Rows) -> Tensor:
        places = (self._places[0][term.left][..., None] + self._places[1]) % self._dim
        values = term.right * self._signs[0][term.left][..., None] * self._signs[1]
        return self._scatter(values.flatten(1), places.flatten(1))

    def _outer(self, term: Factored) -> Tensor:
        is_complex = self._spec.dtype.is_complex
        forward, inverse = (
            (torch.fft.fft, torch.fft.ifft) if is_complex else (torch.fft.rfft, torch.fft.irfft)
        )
        left, right = (
            forward(self._scatter(factor * signs, places))
            for factor, signs, places in zip(term.parts, self._signs, self._places, strict=True)
        )
        sketch: Tensor = inverse((left * right).sum(1), self._dim)
        return sketch
