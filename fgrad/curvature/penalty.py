"""The Hessian of the terms of a loss that depend on the parameters alone, such as weight decay."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fgrad._dataset.space import Space
from fgrad.curvature.products import probed_diagonal, unit_vectors
from fgrad.curvature.solvers import Multiply

# Up to this many parameters a diagonal is exact. Beyond, it is estimated from `_PROBES` random vectors.
_EXACT_SIZE = 4096
_PROBES = 64


class Penalty:
    """`multiples` has a number for each leaf if the Hessian is that multiple of the identity there."""

    def __init__(self, space: Space, multiply: Multiply | None) -> None:
        self._space, self._multiply = space, multiply
        self.multiples: list[float] | None = [0.0] * len(space.counts)
        if multiply is not None:
            probe = space.noise(1)
            self.multiples = self._multiples(probe, [None] * len(space.counts))
            # With one vector, any leaf of a single entry would pass.
            self.multiples = self.multiples and self._multiples(probe.roll(1, 1), self.multiples)

    def _multiples(self, probe: Tensor, known: Sequence[float | None]) -> list[float] | None:
        assert self._multiply is not None
        space, found = self._space, []
        parts = zip(space.split(probe), space.split(self._multiply(probe)), space.specs, known, strict=True)
        for v, moved, spec, multiple in parts:
            if multiple is None:
                multiple = float((v * moved).sum() / v.square().sum()) if v.numel() else 0.0
            if not (moved - multiple * v).norm() <= 16 * torch.finfo(spec.dtype).eps * moved.norm():
                return None
            found.append(multiple)
        return found

    def multiply(self, vectors: Tensor) -> Tensor:
        if self.multiples is not None:
            return vectors * self._space.spread(self.multiples)
        assert self._multiply is not None
        return self._multiply(vectors)

    def add_to(self, matrix: Tensor) -> None:
        if self.multiples is not None:
            matrix.diagonal().add_(self._space.spread(self.multiples))
            return
        for rows, units in unit_vectors(self._space):
            matrix[rows] += self.multiply(units)

    def add_to_diagonal(
        self, diagonal: Tensor, enter: Multiply, leave: Multiply, least: float = -math.inf
    ) -> Tensor:
        """In place, to `(P,)` in an orthogonal basis within each leaf. `enter` and `leave` rotate vectors."""
        if self.multiples is not None:
            for part, multiple in zip(diagonal.split(self._space.counts), self.multiples, strict=True):
                part += max(multiple, least)
            return diagonal
        samples = None if self._space.size <= _EXACT_SIZE else _PROBES
        own = probed_diagonal(lambda v: enter(self.multiply(leave(v))), self._space, samples)
        return diagonal.add_(own.clamp(min=least))
