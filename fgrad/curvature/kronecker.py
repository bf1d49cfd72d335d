"""The Kronecker factors of one leaf, which the engine's terms give, and their eigenvectors."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from fgrad import random
from fgrad._dataset.gradients import Gradients
from fgrad._dataset.group import Group
from fgrad._dataset.space import Space
from fgrad._factors.convolution import Convolution
from fgrad._factors.leaf import LeafGrads, TensorSpec, add_up
from fgrad._factors.terms import LowRank, Outer, Rows, Term
from fgrad._torch import devices
from fgrad.curvature.basis import Basis, Ranks, Side, lean_ranks, sides_of
from fgrad.curvature.reflections import of_sketch, probes

# Up to this side, a factor whose features differ widely in scale is decomposed in float64.
_MAX_UNEVEN = 512
# A matrix with a shorter side is too thin for a CPU's kernels to run at full speed.
_BAND = 128


class Factors:
    """The second moments of one leaf's two sides, for each kind of term.

    A side of rank 0 keeps its diagonal. One of less than full rank keeps that, and beside it a sketch.
    """

    def __init__(self, spec: TensorSpec, ranks: Ranks) -> None:
        self._spec, self._ranks = spec, ranks
        self._is_sketched = [0 < rank < size for rank, size in zip(ranks, sides_of(spec), strict=True)]
        self._observed = spec.zeros()  # outer products
        # To `[left, right, count]`. The kind's block is `left ⊗ right / count`.
        self.sums: dict[str, list[Tensor]] = {}

    def add(self, leaf: LeafGrads) -> None:
        for term in leaf.terms:
            for kind, moments in self._moments(term):
                known = self.sums.get(kind)
                self.sums[kind] = moments if known is None else list(map(Tensor.add_, known, moments))

    def coverage(self, group: Group) -> float:
        """How many outer products the ranks have seen for each eigenvector that is wanted."""
        seen = float(group.sum(self._observed.clone()))
        return seen / max(self._ranks) if seen and max(self._ranks) else math.inf

    def pool(self, group: Group) -> None:
        """Add the other ranks' sums. They may have met other kinds of terms, or none."""
        met = group.gather({kind: [part.shape for part in sums] for kind, sums in self.sums.items()})
        for kind, shapes in sorted({kind: shapes for kinds in met for kind, shapes in kinds.items()}.items()):
            own = self.sums.get(kind) or [self._spec.zeros(*shape) for shape in shapes]
            self.sums[kind] = list(map(group.sum, own))

    def _moments(self, term: Term) -> Iterator[tuple[str, list[Tensor]]]:
        if isinstance(term, Convolution) and term.geometry.groups == 1:
            order = term.patch_order()
            for outer in term.as_outer_products():
                if self._is_sketched[1]:
                    yield from self._moments(Outer(outer.shape, outer.left, outer.right[:, :, order]))
                    continue
                for kind, (left, right, count) in self._moments(outer):
                    yield (
                        kind,
                        [left, right[order[:, None], order] if right.ndim > 1 else right[order], count],
                    )
        elif isinstance(term, Outer):
            left, right = term.left.flatten(0, 1), term.right.flatten(0, 1)
            # Padding has activations but no gradient, and must not count.
            is_used = _is_nonzero(left) & _is_nonzero(right)
            if left.device.type != "cpu" or not is_used.all():  # on a GPU, asking costs more than masking
                left, right = left * is_used[:, None], right * is_used[:, None]
            self._observed += is_used.sum()
            yield "outer", [self._second(left, 0), self._second(right, 1), is_used.sum().to(left.dtype)]
        elif isinstance(term, Rows):
            right = term.right.flatten(0, 1)
            is_used = _is_nonzero(right).to(right.dtype)
            counts = right.new_zeros(term.shape[0]).index_add_(0, term.left.flatten(), is_used)
            self._observed += is_used.sum()
            yield "rows", [counts, self._second(right, 1), is_used.sum()]
        elif not isinstance(term, LowRank):
            for examples in term.pieces(term.count):
                matrices = term[examples].dense().reshape(-1, *sides_of(self._spec))
                left, right = matrices.mT.flatten(0, 1), matrices.flatten(0, 1)
                self._observed += _is_nonzero(matrices.flatten(1)).sum() * min(sides_of(self._spec))
                yield "dense", [self._second(left, 0), self._second(right, 1), matrices.square().sum()]

    def _second(self, rows: Tensor, side: int) -> Tensor:
        if self._is_sketched[side]:
            sketch = rows.T @ (rows @ probes(rows.shape[1], self._ranks[side], rows.dtype, rows.device))
            return torch.cat([rows.square().sum(0)[:, None], sketch], 1)
        return _gram(rows) if self._ranks[side] else rows.square().sum(0)

    def _trace(self, moment: Tensor, side: int) -> Tensor:
        return (
            moment[:, 0] if self._is_sketched[side] and moment.ndim > 1 else _diagonal(moment, None)
        ).sum()

    def _blocks(self) -> list[list[Tensor]]:
        return [sums for _, sums in sorted(self.sums.items()) if sums[2] > 0]

    def basis(self) -> Basis:
        """A table's rows stay as they are, which keeps its gradients sparse."""
        sides: list[Side] = [None, None]
        arbitrary = [0, 0]
        for side in (0, 1):
            if not (self._ranks[side] and self._blocks()) or (side == 0 and "rows" in self.sums):
                continue
            total = add_up(b[side] * (self._trace(b[1 - side], 1 - side) / b[2]) for b in self._blocks())
            if self._is_sketched[side]:
                sides[side] = of_sketch(total[:, 1:])
            else:
                rank = len(total) if "dense" in self.sums else int(add_up(b[2] for b in self._blocks()))
                sides[side], arbitrary[side] = _directions(total, rank)
        return Basis(self._spec, sides[0], sides[1], (arbitrary[0], arbitrary[1]))

    def values(self, basis: Basis) -> Tensor:
        """K-FAC's diagonal in the basis, summed over the examples. No side may be sketched."""
        total = self._spec.zeros(*sides_of(self._spec))
        for left, right, count in self._blocks():
            total += torch.outer(_diagonal(left, basis.left) / count, _diagonal(right, basis.right))
        return total.clamp(min=0)


def _directions(moment: Tensor, rank: int) -> tuple[Tensor, int]:
    """All eigenvectors, and how many of the first have no value but rounding."""
    eps, sizes = torch.finfo(moment.dtype).eps, moment.diagonal()
    is_uneven = len(moment) <= _MAX_UNEVEN and ((sizes > 0) & (sizes < 1e3 * eps * sizes.sum())).any()
    if not is_uneven:
        values, vectors = _eigh(moment, rank)
        return vectors, int((values < 8 * eps * values.sum()).sum())
    # Unscaled features. Each entry has digits of its own, so a small value need not be rounding.
    wide = devices.widened(moment)
    values, vectors = torch.linalg.eigh(wide)
    noise = (
        eps * (wide.diagonal().sqrt() @ vectors.abs()).square() + torch.finfo(wide.dtype).eps * values.sum()
    )
    is_real = values >= 2 * noise
    return vectors[:, is_real.argsort(stable=True)].to(moment), int((~is_real).sum())


def _eigh(moment: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Rising eigenvalues and all eigenvectors of a positive matrix of at most that rank."""
    size, thin = len(moment), rank + 8
    if 2 * thin < size:  # a wide layer that has seen few positions: decompose its range alone
        wide = devices.widened(moment)
        probes = random.normal(random.key(0, device=wide.device), (size, thin), torch.float64)
        whole = torch.linalg.qr(wide @ probes, "complete")[0].to(moment)
        span, rest = whole[:, :thin], whole[:, thin:]
        values, mix = _eigh(span.T @ moment @ span, thin)
        return torch.cat([values.new_zeros(size - thin), values]), torch.cat([rest, span @ mix], 1)
    # Float32 is quicker, but fails to converge on some matrices with many zero eigenvalues.
    with contextlib.suppress(torch.linalg.LinAlgError):  # type: ignore[attr-defined]
        values, vectors = torch.linalg.eigh(moment)
        if vectors.isfinite().all():
            return values, vectors
    values, vectors = torch.linalg.eigh(devices.widened(moment))
    return values.to(moment), vectors.to(moment)


def _is_nonzero(rows: Tensor) -> Tensor:
    if rows.shape[1] < _BAND:  # extremes are slow along a short axis
        return rows.abs().sum(1) > 0
    return (rows.amax(1) > 0) | (rows.amin(1) < 0)


def _gram(rows: Tensor) -> Tensor:
    """`rows.T @ rows`. On a CPU, only the bands of its upper triangle are computed."""
    side = rows.shape[1]
    if side < 2 * _BAND or len(rows) < side or not rows.is_cpu:
        return rows.T @ rows
    gram = rows.new_empty(side, side)
    for start in range(0, side, _BAND):
        band = rows[:, start : start + _BAND].T @ rows[:, start:]
        gram[start:, start : start + _BAND], gram[start : start + _BAND, start:] = band.T, band
    return gram


def _diagonal(moment: Tensor, side: Side) -> Tensor:
    if moment.ndim == 1:
        return moment
    return moment.diagonal() if side is None else (moment @ side * side).sum(0)  # type: ignore[operator]


def needed_bytes(specs: Sequence[TensorSpec], ranks: Sequence[Ranks] | None = None) -> int:
    """For the factors, which the bases then replace one by one, the diagonal and its inverse."""
    sides = [
        (n * min(n, 3 * rank) * spec.wide_dtype.itemsize)
        for spec, own in zip(specs, ranks or lean_ranks(specs), strict=True)
        for n, rank in zip(sides_of(spec), own, strict=True)
    ]
    return sum(3 * spec.count * spec.wide_dtype.itemsize for spec in specs) + sum(sides) + 6 * max(sides)


def second_moments(bases: Sequence[Basis], columns: Iterable[Gradients], space: Space) -> Tensor:
    """(P,): the exact diagonal of `Σ u uᵀ` in the bases. One leaf at a time is rotated."""
    total = torch.zeros(space.size, dtype=space.dtype, device=space.device)
    for gradients in columns:
        for part, basis, leaf in zip(total.split(space.counts), bases, gradients.leaves, strict=True):
            part += basis.rotated(leaf).sum_of_squares().flatten().to(part)
    return total
