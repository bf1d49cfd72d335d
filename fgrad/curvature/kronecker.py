"""K-FAC and EK-FAC: for each leaf, a diagonal in a Kronecker basis that the engine's factors give."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fgrad import random
from fgrad._torch import devices
from fgrad.curvature.matrix import Matrix, check_amount
from fgrad.curvature.solvers import NotPositiveError
from fgrad.data.entry import numerical
from fgrad.data.gradients import Gradients
from fgrad.data.group import Group
from fgrad.data.training import Training
from fgrad.per_example.convolution import Convolution
from fgrad.per_example.leaf import LeafGrads, Outline, add_up
from fgrad.per_example.memory import piecewise
from fgrad.per_example.terms import Common, Dense, Outer, Rows, Term
from fgrad.tree.core import Tree
from fgrad.tree.display import Shown, Table, counted

# A longer side of a matrix, such as a vocabulary, is not rotated.
MAX_SIDE = 4096
# Matrices with fewer columns, such as LoRA's, are turned in one product, which reads the basis once for all.
_NARROW = 32
# Up to this side, a factor whose features differ widely in scale is decomposed in float64.
_MAX_UNEVEN = 512


def _sides(outline: Outline) -> tuple[int, int]:
    rows = outline.shape[0] if outline.shape else 1
    return rows, outline.count // max(rows, 1)


@dataclass
class Basis:
    """Of a leaf seen as an O by I matrix. The columns of each side are orthonormal; None is the identity."""

    outline: Outline
    left: Tensor | None = None
    right: Tensor | None = None
    # How many of each side's first columns span its factor's null space, where rounding picks them.
    arbitrary: tuple[int, int] = (0, 0)

    def shared(self, group: Group) -> Basis:
        """Rank 0's, since rounding on another processor could pick other eigenvectors."""
        left, right = (side if side is None else group.first(side) for side in (self.left, self.right))
        return Basis(self.outline, left, right, group.gather(self.arbitrary)[0])

    def level_(self, values: Tensor) -> None:
        """Average a diagonal over the arbitrary directions, so that their choice does not matter."""
        for axis, count in enumerate(self.arbitrary):
            part = values.view(_sides(self.outline)).narrow(axis, 0, count)
            part.copy_(part.mean(axis, keepdim=True))

    def enter(self, stack: Tensor) -> Tensor:
        """(Q, *shape) -> (Q, *shape)"""
        return self._turn(stack, self.left, self.right)

    def leave(self, stack: Tensor) -> Tensor:
        return self._turn(stack, *(side if side is None else side.T for side in (self.left, self.right)))

    def _turn(self, stack: Tensor, left: Tensor | None, right: Tensor | None) -> Tensor:
        matrices = stack.reshape(len(stack), *_sides(self.outline))
        matrices = matrices if right is None else matrices @ right
        if left is not None and matrices.shape[2] < _NARROW:
            matrices = (matrices.mT.contiguous() @ left).mT.contiguous()
        elif left is not None:
            matrices = left.T @ matrices
        return matrices.reshape(stack.shape)

    def rotated(self, leaf: LeafGrads) -> LeafGrads:
        return LeafGrads(leaf.outline, leaf.size, list(map(self._of_term, leaf.terms)))

    def _of_term(self, term: Term) -> Term:
        if self.left is None and self.right is None:
            return term
        if isinstance(term, Common):
            return Common(term.shape, term.weights, self.enter(term.directions))
        form = term.factored()
        if isinstance(form, Outer) or (isinstance(form, Rows) and self.left is None):
            pairs = zip(form.parts, (self.left, self.right), strict=True)
            return form.with_parts([part if side is None else part @ side for part, side in pairs])
        return Dense.of(
            piecewise(lambda examples: self.enter(term[examples].dense()), term.pieces(term.count))
        )

    def describe(self) -> str:
        rows, columns = _sides(self.outline)
        if self.left is None and self.right is None:
            return "diagonal"
        if min(rows, columns) == 1 and (self.left if rows > 1 else self.right) is not None:
            return "full"
        pairs = ((rows, self.left), (columns, self.right))
        return "Kronecker, " + " x ".join(f"{n}{' diagonal' if side is None else ''}" for n, side in pairs)


class Factors:
    """The second moments of one leaf's two sides, for each kind of term. A long side keeps its diagonal."""

    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._is_full = [1 < size <= MAX_SIDE for size in _sides(outline)]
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
            own = self.sums.get(kind) or [self._outline.zeros(*shape) for shape in shapes]
            self.sums[kind] = list(map(group.sum, own))

    def _moments(self, term: Term) -> Iterator[tuple[str, list[Tensor]]]:
        if isinstance(term, Convolution) and term.geometry.groups == 1:
            for outer in term.as_outer_products():
                yield from self._moments(outer)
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
        elif not isinstance(term, Common):
            for examples in term.pieces(term.count):
                matrices = term[examples].dense().reshape(-1, *_sides(self._outline))
                left, right = matrices.mT.flatten(0, 1), matrices.flatten(0, 1)
                yield "dense", [self._second(left, 0), self._second(right, 1), matrices.square().sum()]

    def _second(self, rows: Tensor, side: int) -> Tensor:
        return rows.T @ rows if self._is_full[side] else rows.square().sum(0)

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
        return Basis(self._outline, sides[0], sides[1], (arbitrary[0], arbitrary[1]))

    def values(self, basis: Basis) -> Tensor:
        """K-FAC's diagonal in the basis, summed over the examples."""
        total = self._outline.zeros(*_sides(self._outline))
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
    return (rows.amax(1) > 0) | (rows.amin(1) < 0)


def _trace(moment: Tensor) -> Tensor:
    return _diagonal(moment, None).sum()


def _diagonal(moment: Tensor, side: Tensor | None) -> Tensor:
    if moment.ndim == 1:
        return moment
    return moment.diagonal() if side is None else (moment @ side * side).sum(0)


def needed_bytes(outlines: Iterable[Outline]) -> int:
    """For the factors, the bases and a few copies of the diagonal."""
    return sum(
        (4 * o.count + sum(3 * n * n for n in _sides(o) if n <= MAX_SIDE)) * o.wide_dtype.itemsize
        for o in outlines
    )


def second_moments(training: Training, bases: Sequence[Basis], columns: Iterable[Gradients]) -> Tensor:
    """(P,): the exact diagonal of `Σ u uᵀ` in the bases."""
    totals = [basis.outline.zeros(*basis.outline.shape) for basis in bases]
    for gradients in columns:
        for total, basis, leaf in zip(totals, bases, gradients.leaves, strict=True):
            total += basis.rotated(leaf).sum_of_squares()
    return training.group.sum(training.space.join([total[None] for total in totals])[0])


class Kronecker(Shown, Matrix):
    """A block-diagonal approximation that is cheap to invert. Made by `Curvature.kfac` and `ekfac`.

    It has `dense`, `top_eigenpairs` and `as_scipy`, and is called on trees, like a `Curvature`.

    >>> def loss(params, x):
    ...     return (x @ params["w"].T + params["b"]).square().sum()
    >>> params = {"w": torch.ones(3, 2), "b": torch.ones(3)}
    >>> fgrad.curvature.empirical_fisher(loss, params, torch.eye(2)).ekfac()
    EK-FAC of 9 parameters
    name  shape   block
    w     (3, 2)  Kronecker, 3 x 2
    b     (3,)    full
    """

    def __init__(self, training: Training, title: str, bases: Sequence[Basis], values: Tensor) -> None:
        super().__init__(training)
        self._title, self._bases, self._values = title, bases, values

    @numerical
    def solve(self, v: Tree, damping: float = 0.0) -> Tree:
        """The product of `(self + damping * I)⁻¹` with a tree like the parameters, or a stack of them.

        >>> matrix = fgrad.curvature.empirical_fisher(lambda w, x: (x @ w).sum(), torch.ones(2), torch.eye(2))
        >>> matrix.ekfac().solve(torch.tensor([1.0, 2.0]), damping=0.5)
        tensor([1., 2.])
        """
        vectors, like_v = self._flat(v)
        return like_v(self._scaled(vectors, self._inverse(check_amount("damping", damping))))

    def _state(self) -> dict[str, Any]:
        return {"values": self._values, "bases": [[basis.left, basis.right] for basis in self._bases]}

    @classmethod
    def _of_state(cls, training: Training, state: Mapping[str, Any]) -> Kronecker:
        pairs = zip(training.space.outlines, state["bases"], strict=True)
        return cls(training, "EK-FAC", [Basis(outline, *sides) for outline, sides in pairs], state["values"])

    def _table(self) -> Table:
        pairs = zip(self._space.names, self._bases, strict=True)
        rows = [(name or "(root)", str(basis.outline.shape), basis.describe()) for name, basis in pairs]
        rows = [rows[n] for n in self._training.params.stored_order()]
        return Table(
            f"{self._title} of {counted(self._space.size, 'parameter')}", ("name", "shape", "block"), rows
        )

    def _inverse(self, damping: float) -> Tensor:
        damped = self._values + damping
        if not damped.min() > 10 * torch.finfo(damped.dtype).eps * self._values.max() * (damping == 0):
            raise NotPositiveError
        return 1 / damped

    def _enter(self, vectors: Tensor) -> Tensor:
        return self._space.join(list(map(Basis.enter, self._bases, self._space.split(vectors))))

    def _leave(self, vectors: Tensor) -> Tensor:
        return self._space.join(list(map(Basis.leave, self._bases, self._space.split(vectors))))

    def _scaled(self, vectors: Tensor, diagonal: Tensor) -> Tensor:
        return self._leave(self._enter(vectors) * diagonal)

    def _multiply(self, vectors: Tensor) -> Tensor:
        return self._scaled(vectors, self._values)
