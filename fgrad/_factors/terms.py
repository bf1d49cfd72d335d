"""The forms in which the gradients of one tensor are kept. A gradient is a sum of such terms.

Letters: B examples, T positions, Q queries; a weight is O by I once all but its first axis are flattened.
In products, `self` is the conjugated side.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad import _torch
from fgrad._factors.memory import pieces, piecewise


def is_plain(tensor: Tensor) -> bool:
    """Whether no transform or graph follows the tensor, so that shortcuts such as `out=` are safe."""
    return not (
        type(tensor) is not Tensor
        or tensor.requires_grad
        or _torch.is_wrapped(tensor)
        or _torch.is_tracing()
        or _torch.forward_mode_is_active()
    )


def square(tensor: Tensor) -> Tensor:
    return tensor.real.square() + tensor.imag.square() if tensor.is_complex() else tensor * tensor


def square_sum(rows: Tensor) -> Tensor:
    """Over all but the first axis."""
    if rows.numel() == rows.shape[0]:
        return square(rows.reshape(-1))
    axes = tuple(range(1, rows.ndim))
    if rows.is_complex() or not is_plain(rows):
        return square(rows).sum(axes)
    # One pass and no temporary, but no second derivative at zero.
    return torch.square_(torch.linalg.vector_norm(rows, dim=axes))


def _products(grads: Tensor, vectors: Tensor) -> Tensor:
    """(B, ...) and (Q, ...) -> (B, Q)"""
    return F.linear(grads.reshape(grads.shape[0], -1).conj(), vectors.reshape(vectors.shape[0], -1))


def wide(tensor: Tensor) -> Tensor:
    """Half precision accumulates in float32."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


@dataclass(eq=False)
class Term:
    shape: tuple[int, ...]  # of one example's gradient

    @property
    def parts(self) -> list[Tensor]:
        """The tensors with a leading axis B."""
        raise NotImplementedError

    @property
    def size(self) -> int:
        return self.parts[0].shape[0]

    @property
    def count(self) -> int:
        """Of the values in one example's gradient."""
        return math.prod(self.shape)

    @property
    def kind(self) -> Hashable:
        """Terms of one kind can be zero-padded to one size."""
        return type(self).__name__

    def with_parts(self, parts: Sequence[Tensor]) -> Self:
        return type(self)(self.shape, *parts)

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Change every tensor."""
        return self.with_parts(list(map(change, self.parts)))

    def __getitem__(self, examples: slice) -> Self:
        if examples.stop - examples.start == self.size:
            return self
        return self.with_parts([part[examples] for part in self.parts])

    def pieces(self, elements_each: int) -> list[slice]:
        return pieces(self.size, elements_each, self.parts[0].device)

    @classmethod
    def total(cls, terms: Sequence[Self]) -> list[Self]:
        """The sum of terms of one kind, in as few terms as will do."""
        columns = zip(*(term.parts for term in terms), strict=True)
        return [terms[0].with_parts([torch.cat(column, 1) for column in columns])]

    def compact(self) -> Term:
        """The gradients themselves, if they are smaller than their factors."""
        is_smaller = self.count * self.size < sum(part.numel() for part in self.parts)
        return Dense(self.shape, self.dense()) if is_smaller else self

    def dense(self) -> Tensor:
        """(B, *shape)"""
        raise NotImplementedError

    def write(self, out: Tensor) -> None:
        """Put `dense()` into `out`."""
        for examples in self.pieces(self.count):
            out[examples] = self[examples].dense()

    def weighted_sum(self, weights: Tensor) -> Tensor:
        """(B,) -> shape"""
        raise NotImplementedError

    def weighted_sums(self, weights: Tensor) -> Tensor:
        """(Q, B) -> (Q, *shape), for plain tensors."""
        if len(weights) == 1:
            return self.weighted_sum(weights[0])[None]
        total = weights.new_zeros(len(weights), self.count)
        for examples in self.pieces(self.count // 16):  # large, since each costs a pass over the result
            total.addmm_(weights[:, examples], self[examples].dense().reshape(-1, self.count))
        return total.reshape(-1, *self.shape)

    def dot(self, vectors: Tensor) -> Tensor:
        """(Q, *shape) -> (B, Q)"""
        return piecewise(lambda examples: _products(self[examples].dense(), vectors), self.pieces(self.count))

    def square_norms(self) -> tuple[Tensor, Tensor | None]:
        """(B,), and if the form can lose digits by cancellation, the size of what was summed."""
        return piecewise(lambda examples: square_sum(self[examples].dense()), self.pieces(self.count)), None

    def sum_of_squares(self) -> Tensor | None:
        """Of each entry over the examples, if that needs no gradient to be built."""
        return None

    def factored(self) -> Factored | None:
        """The same term as outer products, if products of factors are the cheaper way."""
        return None

    def transposed(self) -> Term:
        return Dense(self.shape[::-1], self.dense().mT)

    def within(self, rows: int, offset: int) -> Term:
        """As the gradient of a tensor of `rows` rows, of which those from `offset` on were used."""
        padding = [0, 0] * (len(self.shape) - 1) + [offset, rows - offset - self.shape[0]]
        return Dense((rows, *self.shape[1:]), F.pad(self.dense(), padding))


@dataclass(eq=False)
class Dense(Term):
    values: Tensor  # (B, *shape)

    @property
    def parts(self) -> list[Tensor]:
        return [self.values]

    @classmethod
    def of(cls, values: Tensor) -> Dense:
        return cls(tuple(values.shape[1:]), values)

    @classmethod
    def total(cls, terms: Sequence[Dense]) -> list[Dense]:
        return [cls(terms[0].shape, sum((term.values for term in terms[1:]), terms[0].values))]

    def compact(self) -> Term:
        return self

    def dense(self) -> Tensor:
        return self.values

    def dot(self, vectors: Tensor) -> Tensor:
        return _products(self.values, vectors)

    def square_norms(self) -> tuple[Tensor, Tensor | None]:
        return square_sum(self.values), None

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return (weights @ self.values.reshape(self.size, self.count)).reshape(self.shape)


@dataclass(eq=False)
class LowRank(Term):
    """K directions that all examples share, each with a weight per example: weight decay, for one."""

    weights: Tensor  # (B, K)
    directions: Tensor  # (K, *shape)

    @property
    def parts(self) -> list[Tensor]:
        return [self.weights]

    def with_parts(self, parts: Sequence[Tensor]) -> LowRank:
        return LowRank(self.shape, parts[0], self.directions)

    @property
    def _rows(self) -> Tensor:
        return self.directions.reshape(-1, self.count)

    def map(self, change: Callable[[Tensor], Tensor]) -> LowRank:
        return LowRank(self.shape, change(self.weights), change(self.directions))

    @classmethod
    def total(cls, terms: Sequence[LowRank]) -> list[LowRank]:
        weights, directions = (
            torch.cat([t.weights for t in terms], 1),
            torch.cat([t.directions for t in terms]),
        )
        return [cls(terms[0].shape, weights, directions)]

    def compact(self) -> Term:
        return Dense(self.shape, self.dense()) if len(self.directions) > self.size else self

    def dense(self) -> Tensor:
        return (self.weights @ self._rows).reshape(-1, *self.shape)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return (weights @ self.weights @ self._rows).reshape(self.shape)

    def weighted_sums(self, weights: Tensor) -> Tensor:
        return (weights @ self.weights @ self._rows).reshape(-1, *self.shape)

    def dot(self, vectors: Tensor) -> Tensor:
        return self.weights.conj() @ (self._rows.conj() @ vectors.reshape(-1, self.count).T)

    def square_norms(self) -> tuple[Tensor, Tensor | None]:
        if len(self.directions) == 1:
            return square(self.weights[:, 0]) * square_sum(self.directions), None
        products = self._rows.conj() @ self._rows.T
        diagonal = square(self.weights) @ products.diagonal().real
        return (self.weights.conj() @ products * self.weights).sum(1).real, diagonal


@dataclass(eq=False)
class Factored(Term):
    """The sum over T of the outer products of a left factor with `right`."""

    left: Tensor  # (B, T, ...)
    right: Tensor  # (B, T, I)

    @property
    def parts(self) -> list[Tensor]:
        return [self.left, self.right]

    @property
    def positions(self) -> int:
        return self.right.shape[1]

    def compact(self) -> Term:
        return self if self.positions == 1 else super().compact()

    def factored(self) -> Factored:
        return self

    def as_one(self) -> Self:
        """The sum over the examples."""
        return self.map(_as_one_example)

    def paired(self, other: Factored) -> Tensor:
        """(B,): each example's product with the same example of `other`."""

        def products(examples: slice) -> Tensor:
            return _position_products(self[examples], other[examples]).sum((1, 2))

        return piecewise(products, self.pieces(self.positions * other.positions))

    def square_norms(self) -> tuple[Tensor, Tensor | None]:
        if self.positions == 1:
            rights = square_sum(self.right)
            return (rights * square_sum(self.left) if isinstance(self, Outer) else rights), None

        def sums(examples: slice) -> Tensor:
            products = _position_products(self[examples], self[examples]).real
            return torch.stack([products.sum((1, 2)), products.diagonal(0, 1, 2).sum(1)], 1)

        total, diagonal = piecewise(sums, self.pieces(self.positions**2)).unbind(1)
        return total, diagonal

    def cross(self, other: Factored) -> Tensor:
        """(B, Q): each example's product with every example of `other`."""
        if self.positions == other.positions == 1 and type(self) is type(other):  # plain products are quicker
            rights = _products(self.right, other.right)
            if isinstance(self, Rows):
                return torch.where(self.left == other.left.T, rights, 0)
            return rights * _products(self.left, other.left)
        queries = other.as_one()

        def products(examples: slice) -> Tensor:
            pairs = _position_products(self[examples].as_one(), queries)
            return pairs.reshape(
                examples.stop - examples.start, self.positions, other.size, other.positions
            ).sum((1, 3))

        return piecewise(products, self.pieces(self.positions * other.size * other.positions // 4))

    def cross_cost(self, other: Factored) -> int:
        """Multiplications for one pair of examples."""
        left = self.shape[0] if isinstance(self, Outer) and isinstance(other, Outer) else 8
        return self.positions * other.positions * (left + self.right.shape[2])


def _as_one_example(factor: Tensor) -> Tensor:
    return factor.flatten(0, 1)[None]


def _position_products(first: Factored, second: Factored) -> Tensor:
    """(B, T, T'): the product of each outer product of `first` with each of `second`."""
    rights = first.right.conj() @ second.right.mT
    if isinstance(first, Rows) and isinstance(second, Rows):
        return torch.where(first.left[:, :, None] == second.left[:, None], rights, 0)
    if isinstance(first, Rows):
        return rights * second.left.gather(2, first.left[:, None].expand(-1, second.positions, -1)).mT
    if isinstance(second, Rows):
        return rights * first.left.gather(2, second.left[:, None].expand(-1, first.positions, -1)).conj()
    return rights * (first.left.conj() @ second.left.mT)


@dataclass(eq=False)
class Outer(Factored):
    """`left` is (B, T, O)."""

    def dense(self) -> Tensor:
        product = self.left.mT * self.right if self.positions == 1 else self.left.mT @ self.right
        return product.reshape(-1, *self.shape)

    def write(self, out: Tensor) -> None:
        multiply = torch.mul if self.positions == 1 else torch.bmm
        multiply(self.left.mT, self.right, out=out.view(self.size, self.shape[0], -1))

    def weighted_sum(self, weights: Tensor) -> Tensor:
        left, right, weights = self.left, self.right, weights.view(-1, 1, 1)
        left, right = (left * weights, right) if left.shape[2] < right.shape[2] else (left, right * weights)
        return (left.flatten(0, 1).T @ right.flatten(0, 1)).reshape(self.shape)

    def weighted_sums(self, weights: Tensor) -> Tensor:
        if self.positions > 1:
            return super().weighted_sums(weights)
        left, right = self.left[:, 0].T, self.right[:, 0]
        parts = pieces(len(weights), left.numel(), left.device)
        return piecewise(lambda rows: weights[rows, None] * left @ right, parts).reshape(-1, *self.shape)

    def dot(self, vectors: Tensor) -> Tensor:
        is_narrow = min(self.shape[0], self.right.shape[2]) <= 32 <= len(vectors)
        if is_narrow or self.positions * len(vectors) > self.positions + len(vectors):
            return super().dot(vectors)
        matrices = vectors.reshape(len(vectors), self.shape[0], -1)
        small, large = self.left.conj(), self.right.conj()
        if small.shape[2] > large.shape[2]:
            small, large, matrices = large, small, matrices.mT

        def products(queries: slice) -> Tensor:
            moved = (large @ matrices[queries].flatten(0, 1).T).unflatten(2, (-1, small.shape[2]))
            return torch.sum(moved * small[:, :, None], (1, 3))

        return piecewise(products, pieces(len(vectors), 2 * small.numel(), small.device), 1)

    def sum_of_squares(self) -> Tensor | None:
        if self.positions > 1:
            return None
        return (square(self.left[:, 0]).T @ square(self.right[:, 0])).reshape(self.shape)

    def transposed(self) -> Term:
        return Outer(self.shape[::-1], self.right, self.left)

    def within(self, rows: int, offset: int) -> Term:
        return Outer(
            (rows, *self.shape[1:]), F.pad(self.left, (offset, rows - offset - self.shape[0])), self.right
        )


@dataclass(eq=False)
class Rows(Factored):
    """Rows of a table. `left` is (B, T): which ones."""

    def dense(self) -> Tensor:
        tables = self.right.new_zeros(self.size * self.shape[0], self.right.shape[2])
        return tables.index_add(0, self._places(), self.right.flatten(0, 1)).reshape(-1, *self.shape)

    def add_to(self, out: Tensor) -> None:
        out.view(-1, self.right.shape[2]).index_add_(0, self._places(), self.right.flatten(0, 1))

    def _places(self) -> Tensor:
        starts = torch.arange(self.size, device=self.left.device) * self.shape[0]
        return (self.left + starts[:, None]).flatten()

    def _scatter(self, rows: Tensor) -> Tensor:
        width = () if rows.shape[2] == 1 else rows.shape[2:]  # the kernel for single numbers is faster
        table = rows.new_zeros(self.shape[0], *width)
        add = table.index_add_ if is_plain(rows) else table.index_add
        return add(0, self.left.reshape(-1), rows.reshape(-1, *width)).view(self.shape)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return self._scatter(self.right * weights.view(-1, 1, 1))

    def weighted_sums(self, weights: Tensor) -> Tensor:
        return torch.stack([self.weighted_sum(row) for row in weights])

    def dot(self, vectors: Tensor) -> Tensor:
        if vectors.shape[0] == 1:  # a plain lookup is several times as fast
            rows = torch.embedding(vectors.reshape(self.shape[0], -1), self.left)
            return (rows * self.right.conj()).sum((1, 2))[:, None]
        tables = vectors.reshape(len(vectors), self.shape[0], -1)

        def products(queries: slice) -> Tensor:
            rows = tables[queries].index_select(1, self.left.flatten()).unflatten(1, self.left.shape)
            return torch.sum(rows * self.right.conj(), (2, 3)).T

        return piecewise(products, pieces(len(vectors), self.right.numel(), tables.device), 1)

    def sum_of_squares(self) -> Tensor | None:
        def merged(examples: slice) -> Tensor:
            """The first position that looks a row up gets the gradients of all that do."""
            ids, rows = self.left[examples], self.right[examples]
            same = ids[:, :, None] == ids[:, None]
            return (same & ~same.tril(-1).any(2, keepdim=True)).to(rows.dtype) @ rows

        rows = self.right if self.positions == 1 else piecewise(merged, self.pieces(self.positions**2))
        return self._scatter(square(rows))

    def within(self, rows: int, offset: int) -> Term:
        return Rows((rows, *self.shape[1:]), self.left + offset, self.right)
