"""The Kronecker factors of one leaf, which the engine's terms give, and the basis of their eigenvectors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fgrad import random
from fgrad._dataset.gradients import Gradients
from fgrad._dataset.group import Group
from fgrad._factors.convolution import Convolution
from fgrad._factors.leaf import LeafGrads, TensorSpec, add_up
from fgrad._factors.memory import piecewise
from fgrad._factors.terms import Dense, LowRank, Outer, Rows, Term
from fgrad._torch import devices

# A longer side of a matrix, such as a vocabulary, is not rotated.
MAX_SIDE = 4096
# Matrices with fewer columns, such as LoRA's, are turned in one product, which reads the basis once for all.
_NARROW = 32
# Up to this side, a factor whose features differ widely in scale is decomposed in float64.
_MAX_UNEVEN = 512
# A matrix with a shorter side is too thin for a CPU's kernels to run at full speed.
_BAND = 128


def _sides(spec: TensorSpec) -> tuple[int, int]:
    rows = spec.shape[0] if spec.shape else 1
    return rows, spec.count // max(rows, 1)


@dataclass
class Basis:
    """Of a leaf seen as an O by I matrix. The columns of each side are orthonormal; None is the identity."""

    spec: TensorSpec
    left: Tensor | None = None
    right: Tensor | None = None
    # How many of each side's first columns span its factor's null space, where rounding picks them.
    arbitrary: tuple[int, int] = (0, 0)

    def shared(self, group: Group) -> Basis:
        """Rank 0's, since rounding on another processor could pick other eigenvectors."""
        left, right = (side if side is None else group.first(side) for side in (self.left, self.right))
        return Basis(self.spec, left, right, group.gather(self.arbitrary)[0])

    def level_(self, values: Tensor) -> None:
        """Average a diagonal over the arbitrary directions, so that their choice does not matter."""
        for axis, count in enumerate(self.arbitrary):
            part = values.view(_sides(self.spec)).narrow(axis, 0, count)
            part.copy_(part.mean(axis, keepdim=True))

    def enter(self, stack: Tensor) -> Tensor:
        """(Q, *shape) -> (Q, *shape)"""
        return self._turn(stack, self.left, self.right)

    def leave(self, stack: Tensor) -> Tensor:
        return self._turn(stack, *(side if side is None else side.T for side in (self.left, self.right)))

    def _turn(self, stack: Tensor, left: Tensor | None, right: Tensor | None) -> Tensor:
        matrices = stack.reshape(len(stack), *_sides(self.spec))
        matrices = matrices if right is None else matrices @ right
        if left is not None and matrices.shape[2] < _NARROW:
            matrices = (matrices.mT.contiguous() @ left).mT.contiguous()
        elif left is not None:
            matrices = left.T @ matrices
        return matrices.reshape(stack.shape)

    def rotated(self, leaf: LeafGrads) -> LeafGrads:
        return LeafGrads(leaf.spec, leaf.size, list(map(self._of_term, leaf.terms)))

    def _of_term(self, term: Term) -> Term:
        if self.left is None and self.right is None:
            return term
        if isinstance(term, LowRank):
            return LowRank(term.shape, term.weights, self.enter(term.directions))
        form = term.factored()
        if isinstance(form, Outer) or (isinstance(form, Rows) and self.left is None):
            pairs = zip(form.parts, (self.left, self.right), strict=True)
            return form.with_parts([part if side is None else part @ side for part, side in pairs])
        return Dense.of(
            piecewise(lambda examples: self.enter(term[examples].dense()), term.pieces(term.count))
        )

    def describe(self) -> str:
        rows, columns = _sides(self.spec)
        if self.left is None and self.right is None:
            return "diagonal"
        if min(rows, columns) == 1 and (self.left if rows > 1 else self.right) is not None:
            return "full"
        pairs = ((rows, self.left), (columns, self.right))
        return "Kronecker, " + " x ".join(f"{n}{' diagonal' if side is None else ''}" for n, side in pairs)


class Factors:
    """The second moments of one leaf's two sides, for each kind of term. A long side keeps its diagonal."""

    def __init__(self, spec: TensorSpec) -> None:
        self._spec = spec
        self._is_full = [1 < size <= MAX_SIDE for size in _sides(spec)]
        # To `[left, right, count]`. The kind's block is `left ⊗ right / count`.
        self.sums: dict[str, list[Tensor]] = {}

    def add(self, leaf: LeafGrads) -> None:
        for term in leaf.terms:
            for kind, moments in self._moments(term):
                known = self.sums.get(kind)
                self.sums[kind] = moments if known is None else list(map(Tensor.add_, known, moments))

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
            yield "outer", [self._second(left, 0), self._second(right, 1), is_used.sum().to(left.dtype)]
        elif isinstance(term, Rows):
            right = term.right.flatten(0, 1)
            is_used = _is_nonzero(right).to(right.dtype)
            counts = right.new_zeros(term.shape[0]).index_add_(0, term.left.flatten(), is_used)
            yield "rows", [counts, self._second(right, 1), is_used.sum()]
        elif not isinstance(term, LowRank):
            for examples in term.pieces(term.count):
                matrices = term[examples].dense().reshape(-1, *_sides(self._spec))
                left, right = matrices.mT.flatten(0, 1), matrices.flatten(0, 1)
                yield "dense", [self._second(left, 0), self._second(right, 1), matrices.square().sum()]

    def _second(self, rows: Tensor, side: int) -> Tensor:
        return _gram(rows) if self._is_full[side] else rows.square().sum(0)

    def _blocks(self) -> list[list[Tensor]]:
        return [sums for _, sums in sorted(self.sums.items()) if sums[2] > 0]

    def basis(self) -> Basis:
        """A table's rows stay as they are, which keeps its gradients sparse."""
        sides: list[Tensor | None] = [None, None]
        arbitrary = [0, 0]
        for side in (0, 1):
            if self._is_full[side] and self._blocks() and not (side == 0 and "rows" in self.sums):
                total = add_up(b[side] * (_trace(b[1 - side]) / b[2]) for b in self._blocks())
                rank = len(total) if "dense" in self.sums else int(add_up(b[2] for b in self._blocks()))
                sides[side], arbitrary[side] = _directions(total, rank)
        return Basis(self._spec, sides[0], sides[1], (arbitrary[0], arbitrary[1]))

    def values(self, basis: Basis) -> Tensor:
        """K-FAC's diagonal in the basis, summed over the examples."""
        total = self._spec.zeros(*_sides(self._spec))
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


def _trace(moment: Tensor) -> Tensor:
    return _diagonal(moment, None).sum()


def _diagonal(moment: Tensor, side: Tensor | None) -> Tensor:
    if moment.ndim == 1:
        return moment
    return moment.diagonal() if side is None else (moment @ side * side).sum(0)


def needed_bytes(specs: Iterable[TensorSpec]) -> int:
    """For the factors, the bases and a few copies of the diagonal."""
    return sum(
        (4 * o.count + sum(3 * n * n for n in _sides(o) if n <= MAX_SIDE)) * o.wide_dtype.itemsize
        for o in specs
    )


def second_moments(bases: Sequence[Basis], gradients: Gradients) -> Tensor:
    """(P,): the exact diagonal of `Σ u uᵀ` in the bases. One leaf at a time is rotated."""
    rotated = map(Basis.rotated, bases, gradients.leaves)
    return gradients.space.join([leaf.sum_of_squares()[None] for leaf in rotated])[0]
