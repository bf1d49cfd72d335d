"""The orthogonal basis of one leaf, and how many eigenvectors each of its two sides keeps."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from fgrad._dataset.group import Group
from fgrad._factors.leaf import LeafGrads, TensorSpec
from fgrad._factors.memory import piecewise
from fgrad._factors.terms import Dense, LowRank, Outer, Rows, Term
from fgrad.curvature.reflections import Reflections

# A longer side of a matrix, such as a vocabulary, is not rotated.
MAX_SIDE = 4096
# If all bases together have more entries, each side keeps so many directions for each one of the other side,
_MAX_ENTRIES, _DIRECTIONS_EACH = 2**22, 16
# and unless that is all of them, at most so many, of a side up to this length.
_MAX_RANK, _MAX_SKETCHED = 256, 16384
# Matrices with fewer columns, such as LoRA's, are turned in one product, which reads the basis once for all.
_NARROW = 32

# For each side of a leaf, how many eigenvectors its basis has.
Ranks = tuple[int, ...]
Side = Tensor | Reflections | None


def sides_of(spec: TensorSpec) -> tuple[int, int]:
    rows = spec.shape[0] if spec.shape else 1
    return rows, spec.count // max(rows, 1)


def full_ranks(specs: Sequence[TensorSpec]) -> list[Ranks]:
    return [tuple(n if 1 < n <= MAX_SIDE else 0 for n in sides_of(spec)) for spec in specs]


def lean_ranks(specs: Sequence[TensorSpec]) -> list[Ranks]:
    """For bases that are not far larger than the parameters, as LoRA's full ones would be."""
    full = full_ranks(specs)
    if sum(n * n for ranks in full for n in ranks) <= _MAX_ENTRIES:
        return full

    def rank(side: int, other: int) -> int:
        wanted = _DIRECTIONS_EACH * other
        if side <= min(wanted, MAX_SIDE):
            return side * (side > 1)
        return min(wanted, _MAX_RANK) * (side <= _MAX_SKETCHED)

    return [(rank(rows, columns), rank(columns, rows)) for rows, columns in map(sides_of, specs)]


@dataclass
class Basis:
    """Of a leaf seen as an O by I matrix. The columns of each side are orthonormal; None is the identity."""

    spec: TensorSpec
    left: Side = None
    right: Side = None
    # How many of each side's first columns span its factor's null space, where rounding picks them.
    arbitrary: tuple[int, int] = (0, 0)

    def stored(self) -> list[Tensor | None]:
        return [side.vectors if isinstance(side, Reflections) else side for side in (self.left, self.right)]

    @classmethod
    def of_stored(cls, spec: TensorSpec, sides: Iterable[Tensor | None]) -> Basis:
        left, right = (s if s is None or len(s) == s.shape[1] else Reflections(s) for s in sides)
        return cls(spec, left, right)

    @property
    def cost(self) -> int:
        """The multiplications that turn the two factors of one position."""
        return sum(_cost(side) for side in (self.left, self.right))

    @property
    def dense_cost(self) -> int:
        rows, columns = sides_of(self.spec)
        return _cost(self.left) * columns + _cost(self.right) * rows

    def shared(self, group: Group) -> Basis:
        """Rank 0's, since rounding on another processor could pick other eigenvectors."""
        if group.size == 1:
            return self
        own = self.stored()
        shapes, arbitrary = group.gather(([s if s is None else s.shape for s in own], self.arbitrary))[0]
        sides: list[Tensor | None] = [
            None
            if shape is None
            else group.first(self.spec.zeros(*shape) if group.rank or side is None else side)
            for shape, side in zip(shapes, own, strict=True)
        ]
        return replace(Basis.of_stored(self.spec, sides), arbitrary=arbitrary)

    def level_(self, values: Tensor) -> None:
        """Average a diagonal over the arbitrary directions, so that their choice does not matter."""
        for axis, count in enumerate(self.arbitrary):
            part = values.view(sides_of(self.spec)).narrow(axis, 0, count)
            part.copy_(part.mean(axis, keepdim=True))

    def enter(self, stack: Tensor) -> Tensor:
        """(Q, *shape) -> (Q, *shape)"""
        return self._turn(stack, self.left, self.right)

    def leave(self, stack: Tensor) -> Tensor:
        return self._turn(stack, *(side if side is None else side.T for side in (self.left, self.right)))

    def _turn(self, stack: Tensor, left: Side, right: Side) -> Tensor:
        matrices = stack.reshape(len(stack), *sides_of(self.spec))
        matrices = matrices if right is None else matrices @ right
        if isinstance(left, Reflections) or (left is not None and matrices.shape[2] < _NARROW):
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
        rows, columns = sides_of(self.spec)
        if self.left is None and self.right is None:
            return "diagonal"
        if min(rows, columns) == 1:
            side = self.left if rows > 1 else self.right
            return _described(max(rows, columns), side) if isinstance(side, Reflections) else "full"
        return f"Kronecker, {_described(rows, self.left)} x {_described(columns, self.right)}"


def _described(size: int, side: Side) -> str:
    if isinstance(side, Reflections):
        return f"{side.vectors.shape[1]} of {size}"
    return f"{size}{' diagonal' if side is None else ''}"


def _cost(side: Side) -> int:
    return 0 if side is None else 2 * side.vectors.numel() if isinstance(side, Reflections) else side.numel()
