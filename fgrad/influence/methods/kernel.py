"""Inverting `D + UᵀU / N` through the M by M kernel of U's rows, which stay in factors."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fgrad._dataset.gradients import Gradients
from fgrad._dataset.group import Group
from fgrad._dataset.space import Picks
from fgrad._factors.leaf import LeafGrads
from fgrad._factors.terms import Dense
from fgrad._torch import devices
from fgrad.influence.methods.base import Embed, Probe, Project
from fgrad.influence.methods.inverse import cholesky, solved

_ROWS_AT_ONCE = 1024


def whitened(gradients: Gradients, shifts: Sequence[float]) -> Gradients:
    """Times `D^(-1/2)`, where D is a multiple of the identity on each leaf."""
    ones = torch.ones(
        gradients.size, dtype=torch.float64, device=devices.float64_home(gradients.space.device)
    )
    pairs = zip(gradients.leaves, shifts, strict=True)
    return gradients.with_leaves([leaf.scaled(ones * shift**-0.5) for leaf, shift in pairs])


class Kernel:
    """Woodbury's identity. It subtracts nearly equal numbers, so at small damping it works in float64."""

    def __init__(self, rows: Gradients, shifts: Sequence[float], size: int, group: Group) -> None:
        self.shifts, self._size = shifts, size
        self.rows = whitened(rows, shifts)
        self._is_double = float(self.rows.square_norms.sum()) / size > 2e4
        if self._is_double and not devices.has_float64(rows.space.device):
            raise ValueError(
                f"At so small a damping this method needs gradients in float64, which {rows.space.device} "
                'lacks. Raise damping, use method="ekfac" or "cg", or move the parameters to the CPU.'
            )
        if self._is_double:
            self.rows = self.enter(rows)
        self._factor = self._factored(group)

    def enter(self, gradients: Gradients) -> Gradients:
        if self._is_double:
            gradients = gradients.with_leaves([leaf.double() for leaf in gradients.leaves])
        return whitened(gradients, self.shifts)

    def _factored(self, group: Group) -> Tensor:
        count = self.rows.size
        home = devices.float64_home(self.rows.space.device)
        kernel = torch.zeros(count, count, dtype=torch.float64, device=home)
        # The lower triangle is all that is read.
        for start in range(0, count, _ROWS_AT_ONCE)[group.rank :: group.size]:
            stop = min(start + _ROWS_AT_ONCE, count)
            kernel[start:stop, :stop] = self.rows[start:stop].cross(self.rows[0:stop]).to(home)
        return cholesky(group.sum(kernel), self._size)

    def probe(self, queries: Gradients) -> Probe:
        entered = self.enter(queries)
        return _Corrected(self, entered, solved(self._factor, entered.cross(self.rows)))

    def self_products(self, batch: Gradients) -> Tensor:
        entered = self.enter(batch)
        half = self._half_solved(entered)
        products = devices.widened(entered.square_norms) - half.square().sum(0)
        return products.to(batch.space.device, batch.space.dtype)

    def _half_solved(self, entered: Gradients) -> Tensor:
        """(M, B), in float64."""
        products = devices.widened(entered.cross(self.rows).T)
        half: Tensor = torch.linalg.solve_triangular(self._factor, products, upper=False)
        return half

    def embedding(self, project: Project) -> Embed:
        """`W = I - Uᵀ (L + √N I)⁻ᵀ L⁻¹ U` has `WᵀW = I - Uᵀ (L Lᵀ)⁻¹ U`, which is Woodbury's inverse."""
        shifted = self._factor.clone()
        shifted.diagonal().add_(self._size**0.5)
        rows = torch.cat([project(part) for part in self.rows.split(_ROWS_AT_ONCE)])

        def embed(batch: Gradients) -> Tensor:
            entered = self.enter(batch)
            half = self._half_solved(entered)
            mix: Tensor = torch.linalg.solve_triangular(shifted.T, half, upper=True)
            return (project(entered) - mix.T.to(rows) @ rows).to(batch.space.dtype)

        return embed


class _Corrected(Probe):
    """`D^(-1/2) (queries - mix @ rows)`"""

    def __init__(self, kernel: Kernel, queries: Gradients, mix: Tensor) -> None:
        self._kernel, self._queries, self._mix = kernel, queries, mix

    def _products(self, batch: Gradients, picks: Picks | None) -> Tensor:
        if self._queries.size * 64 <= self._kernel.rows.size:  # few queries are cheaper built
            return super()._products(batch, picks)
        entered = self._kernel.enter(batch)
        correction = entered.cross(self._kernel.rows, picks) @ self._mix.T
        return (entered.cross(self._queries, picks) - correction).to(batch.space.dtype)

    def _build(self) -> Gradients:
        queries = self._queries
        leaves = [
            LeafGrads.of(spec, queries.size, [Dense.of(own.dense() - rows.weighted_sums(self._mix))])
            for spec, own, rows in zip(
                queries.space.specs, queries.leaves, self._kernel.rows.leaves, strict=True
            )
        ]
        return whitened(queries.with_leaves(leaves), self._kernel.shifts)
