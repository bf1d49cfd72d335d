"""The Hessian of the terms of a loss that depend on the parameters alone, such as weight decay."""

from __future__ import annotations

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
            probe = space.noise(3)  # with one, any leaf of a single entry would pass
            pairs = zip(space.split(probe), space.split(multiply(probe)), space.specs, strict=True)
            found = [_multiple(v, moved, torch.finfo(o.dtype).eps) for v, moved, o in pairs]
            self.multiples = None if None in found else [float(number or 0) for number in found]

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

    def diagonal(self, enter: Multiply, leave: Multiply) -> Tensor:
        """(P,), in an orthogonal basis within each leaf. `enter` and `leave` rotate vectors."""
        if self.multiples is not None:
            return self._space.spread(self.multiples)
        samples = None if self._space.size <= _EXACT_SIZE else _PROBES
        return probed_diagonal(lambda v: enter(self.multiply(leave(v))), self._space, samples)


def _multiple(v: Tensor, moved: Tensor, eps: float) -> float | None:
    if not v.numel():
        return 0.0
    multiple = (v * moved).sum() / v.square().sum()
    return float(multiple) if (moved - multiple * v).norm() <= 16 * eps * moved.norm() else None
