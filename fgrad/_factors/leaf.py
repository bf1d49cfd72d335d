"""The gradients of one tensor for a block of examples, and the reductions over their terms."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad import _torch
from fgrad._core.indices import Indices, in_order, pick
from fgrad._factors.memory import pieces
from fgrad._factors.pages import allocate, allocate_zeros
from fgrad._factors.terms import Dense, Factored, LowRank, Rows, Term, is_plain, square, square_sum
from fgrad._torch import devices

# A sum this much smaller than its parts has lost too many digits, and is redone from the gradient itself.
_CANCELLED = 1 / 256
_MOST_POSITIONS = 2048  # a norm takes their square


@dataclass(frozen=True)
class TensorSpec:
    """What is known of a selected tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def wide_dtype(self) -> torch.dtype:
        """Reductions accumulate in at least float32."""
        return self.dtype if self.dtype is torch.float32 else torch.promote_types(self.dtype, torch.float32)

    def zeros(self, *shape: int, real: bool = False) -> Tensor:
        return torch.zeros(
            shape, dtype=self.wide_dtype.to_real() if real else self.wide_dtype, device=self.device
        )


def add_up(tensors: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.add, tensors)


class LeafGrads:
    def __init__(self, spec: TensorSpec, size: int, terms: Sequence[Term]) -> None:
        self.spec, self.size, self.terms = spec, size, terms

    @classmethod
    def of(cls, spec: TensorSpec, size: int, terms: Sequence[Term], keeps_factors: bool = False) -> LeafGrads:
        """With the terms widened and merged."""
        dtype = spec.wide_dtype

        def widened(part: Tensor) -> Tensor:
            return part if part.dtype in (dtype, torch.int64) else part.to(dtype)

        by_kind: dict[Hashable, list[Term]] = {}
        for term in terms if spec.count else ():
            if all(map(Tensor.numel, term.parts)):
                by_kind.setdefault(term.kind, []).append(term.map(widened))
        merged = [
            term if keeps_factors else term.compact()
            for alike in by_kind.values()
            for term in (alike if len(alike) == 1 else type(alike[0]).total(alike))
        ]
        if len(merged) > 1 and not keeps_factors and any(isinstance(term, Dense) for term in merged):
            # B full gradients are held already, so the rest may as well join them.
            merged = [Dense.of(add_up(term.dense() for term in merged))]
        return cls(spec, size, merged)

    @classmethod
    def join(
        cls, leaves: Sequence[LeafGrads], groups: Sequence[Indices], keeps_factors: bool = False
    ) -> LeafGrads:
        """One block from those of several groups. Zeros fill in what a group lacks."""
        slots: dict[Hashable, dict[int, Term]] = {}
        for group, leaf in enumerate(leaves):
            for term in leaf.terms:
                for repeat in itertools.count():
                    slot = slots.setdefault(
                        (term.kind, group if isinstance(term, LowRank) else None, repeat), {}
                    )
                    if group not in slot:
                        slot[group] = term
                        break
        terms = []
        for slot in slots.values():
            first, parts = next(iter(slot.values())), []
            for number, like in enumerate(first.parts):
                given = {group: term.parts[number] for group, term in slot.items()}
                shape = [
                    max(sizes) for sizes in zip(*(part.shape[1:] for part in given.values()), strict=True)
                ]
                filled = [
                    _padded(given[group], shape) if group in given else like.new_zeros(leaf.size, *shape)
                    for group, leaf in enumerate(leaves)
                ]
                parts.append(in_order(filled, groups))
            terms.append(first.with_parts(parts))
        return cls.of(leaves[0].spec, sum(leaf.size for leaf in leaves), terms, keeps_factors)

    def __getitem__(self, examples: slice) -> LeafGrads:
        return LeafGrads(self.spec, examples.stop - examples.start, [term[examples] for term in self.terms])

    def _pick(self, examples: Indices) -> LeafGrads:
        terms = [term.with_parts([pick(part, examples) for part in term.parts]) for term in self.terms]
        return LeafGrads(self.spec, len(examples), terms)

    @property
    def is_plain(self) -> bool:
        tensors = [part for term in self.terms for part in term.parts]
        return all(
            map(is_plain, tensors + [term.directions for term in self.terms if isinstance(term, LowRank)])
        )

    def scaled(self, weights: Tensor) -> LeafGrads:
        """Each example's gradient times its entry of `weights`."""
        weights = weights.to(self.spec.device, self.spec.wide_dtype)

        def scale(term: Term) -> Term:
            *others, last = term.parts
            return term.with_parts([*others, last * weights.reshape(-1, *[1] * (last.ndim - 1))])

        return LeafGrads(self.spec, self.size, list(map(scale, self.terms)))

    def where(self, kept: Tensor) -> LeafGrads:
        """With zeros for the examples that are not kept. A weight of zero would leave their NaN."""
        kept = kept.to(self.spec.device)

        def cleared(part: Tensor) -> Tensor:
            return torch.where(kept.reshape(-1, *[1] * (part.ndim - 1)), part, 0)

        terms = [term.with_parts(list(map(cleared, term.parts))) for term in self.terms]
        return LeafGrads(self.spec, self.size, terms)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for term in self.terms for part in term.parts)

    def for_many_products(self, spare: float = math.inf) -> LeafGrads:
        """Built once, if each `cross` would build it again and it is not much larger than its factors.

        It stays in factors if that would take more than `spare` bytes.
        """
        forms = [term.factored() for term in self.terms if not isinstance(term, (LowRank, Dense))]
        built = self.size * self.spec.count * self.spec.wide_dtype.itemsize
        is_rebuilt = any(form is None or form.cross_cost(form) > form.count for form in forms)
        if not is_rebuilt or built > min(4 * self.nbytes, spare):
            return self
        return LeafGrads(self.spec, self.size, [Dense.of(self.copy())])

    def summed(self) -> LeafGrads:
        """The sum as one example. It stays in factors while those are smaller, and have few positions."""
        terms = [term.as_one() for term in self.terms if isinstance(term, Factored)]
        if len(terms) < len(self.terms) or sum(term.positions for term in terms) > _MOST_POSITIONS:
            total = self.weighted_sum(self.spec.zeros(self.size) + 1)
            return LeafGrads(self.spec, 1, [Dense.of(total[None])])
        return LeafGrads.of(self.spec, 1, terms)

    def double(self) -> LeafGrads:
        terms = [
            term.map(lambda part: part.double() if part.is_floating_point() else part) for term in self.terms
        ]
        return LeafGrads(TensorSpec(self.spec.shape, torch.float64, self.spec.device), self.size, terms)

    # Building

    def dense(self) -> Tensor:
        if not self.terms:
            return self.spec.zeros(self.size, *self.spec.shape)
        return add_up(term.dense() for term in self.terms)

    def copy(self) -> Tensor:
        """`dense()`, in memory of its own."""
        spec = TensorSpec(self.spec.shape, self.spec.wide_dtype, self.spec.device)
        return LeafGrads(spec, self.size, self.terms).put(None, slice(0, self.size), self.size)

    def put(self, whole: Tensor | None, examples: slice, size: int) -> Tensor:
        """`whole`, the gradients of `size` examples, with these in their place. Made if it is None."""
        spec = self.spec
        if not (self.is_plain and is_plain(spec.zeros() if whole is None else whole)):
            values = self.dense().to(spec.dtype)
            whole = values.new_zeros(size, *spec.shape) if whole is None else whole
            return whole.slice_scatter(values, 0, examples.start, examples.stop)
        layout = (size, *spec.shape), spec.dtype, spec.device
        # One term can be written in place, and rows of a table added to it.
        sparse = [term for term in self.terms if isinstance(term, Rows)]
        full = [term for term in self.terms if not isinstance(term, Rows)]
        is_direct = spec.dtype == spec.wide_dtype and len(full) <= 1
        if whole is None and is_direct and not full:
            whole = allocate_zeros(*layout)
        else:
            whole = allocate(*layout) if whole is None else whole
            if not is_direct:
                for part, rows in self.built():
                    whole[examples][part] = rows.reshape(len(rows), *spec.shape)
                return whole
            if full:
                full[0].write(whole[examples])
            else:
                whole[examples] = 0
        for term in sparse:
            term.add_to(whole[examples])
        return whole

    def built(self) -> Iterator[tuple[slice, Tensor]]:
        """The flattened gradients, a few examples at a time."""
        for examples in pieces(self.size, self.spec.count, self.spec.device):
            yield examples, self[examples].dense().reshape(examples.stop - examples.start, self.spec.count)

    # Linear reductions

    def weighted_sum(self, weights: Tensor) -> Tensor:
        if not self.terms:
            return self.spec.zeros(*self.spec.shape)
        weights = weights.to(self.spec.device, self.spec.wide_dtype)
        return add_up(term.weighted_sum(weights) for term in self.terms)

    def weighted_sums(self, weights: Tensor) -> Tensor:
        """(Q, B) -> (Q, *shape)"""
        if not self.terms:
            return self.spec.zeros(len(weights), *self.spec.shape)
        weights = weights.to(self.spec.device, self.spec.wide_dtype)
        return add_up(term.weighted_sums(weights) for term in self.terms)

    def dot(self, vectors: Tensor) -> Tensor:
        """(Q, *shape) -> (B, Q)"""
        if vectors.is_complex() and not self.spec.dtype.is_complex:
            return torch.complex(self.dot(vectors.real), self.dot(vectors.imag))
        if not self.terms or not len(vectors):
            return self.spec.zeros(self.size, len(vectors))
        vectors = vectors.to(self.spec.device, self.spec.wide_dtype)
        return add_up(term.dot(vectors) for term in self.terms)

    # Quadratic reductions. Products of factors can cancel, as in a siamese layer with similar inputs.

    def square_norms(self) -> Tensor:
        return square_norms([self])[0]

    def _mended(self, total: Tensor, is_lost: Tensor) -> Tensor:
        lost = is_lost.nonzero()[:, 0]
        return total.index_put((lost,), self._pick(lost.tolist())._built_square_norms())

    def _built_square_norms(self) -> Tensor:
        return torch.cat([square_sum(rows) for _, rows in self.built()])

    def _exact_square_norms(self) -> Tensor:
        """For where the values cannot be looked at, as under vmap: float64 has the digits to spare."""
        if self.spec.wide_dtype != torch.float32 or not devices.has_float64(self.spec.device):
            return self._built_square_norms()
        return self.double()._square_norms()[0].clamp(min=0).float()

    def _square_norms(self) -> tuple[Tensor, Tensor | None]:
        """And the size of what was summed, unless nothing can cancel."""
        if not self.terms:
            return self.spec.zeros(self.size, real=True), None
        if len(self.terms) == 1:
            return self.terms[0].square_norms()
        common = [term for term in self.terms if isinstance(term, LowRank)]
        own = [term for term in self.terms if term not in common]
        crosses = []
        if len(own) > 1:
            factored = [form for term in own if (form := term.factored()) is not None]
            if len(factored) < len(own):
                return self._built_square_norms(), None
            crosses += [first.paired(second) for first, second in itertools.combinations(factored, 2)]
        crosses += [(term.dot(c.directions) * c.weights).sum(1) for term in own for c in common]
        norms = [term.square_norms() for term in self.terms]
        total = add_up(norm for norm, _ in norms) + 2 * add_up(crosses).real
        return total, add_up(norm if scale is None else scale for norm, scale in norms)

    @functools.cached_property
    def _may_cancel(self) -> bool:
        if len(self.terms) == 1 and (
            isinstance(self.terms[0], Dense) or getattr(self.terms[0], "positions", 0) == 1
        ):
            return False
        total, scale = self._square_norms()
        return scale is not None and (
            not _torch.is_readable(total) or bool((total < _CANCELLED * scale).any())
        )

    def cross(self, other: LeafGrads) -> Tensor:
        """(B, Q)"""
        if not self.terms or not other.terms:
            return self.spec.zeros(self.size, other.size)
        # With one side built, the error is no worse than that of building a gradient.
        if self.spec.wide_dtype != other.spec.wide_dtype or (other._may_cancel and self._may_cancel):
            return torch.cat([self.dot(rows.reshape(-1, *other.spec.shape)) for _, rows in other.built()], 1)
        return add_up(_cross(first, second) for first in self.terms for second in other.terms)

    def sum_of_squares(self) -> Tensor:
        """Of each entry over the examples."""
        if not self.terms:
            return self.spec.zeros(*self.spec.shape, real=True)
        if len(self.terms) == 1 and (squares := self.terms[0].sum_of_squares()) is not None:
            return squares
        return add_up(square(rows).sum(0) for _, rows in self.built()).reshape(self.spec.shape)

    def moments(self) -> tuple[Tensor, Tensor]:
        """The mean, and the sum of squared distances to it, of each entry."""
        shares = self.spec.zeros(self.size, real=True) + 1 / self.size
        mean = self.weighted_sum(shares)
        if not self.terms:
            return mean, self.spec.zeros(*self.spec.shape, real=True)
        spread = self._factored_spread(shares, mean)
        if spread is None:
            spread = add_up(square(rows - mean.reshape(-1)).sum(0) for _, rows in self.built()).reshape(
                mean.shape
            )
        return mean, spread

    def _factored_spread(self, shares: Tensor, mean: Tensor) -> Tensor | None:
        common = [term for term in self.terms if isinstance(term, LowRank)]
        own = [term for term in self.terms if term not in common]
        if len(own) != 1 or (squares := own[0].sum_of_squares()) is None or not _torch.is_readable(squares):
            return None
        if common:
            if len(common[0].directions) > 1:
                return None
            direction, weights = common[0].directions[0], common[0].weights[:, 0]
            centred = weights - weights[0]  # exactly zero for the usual constant weights
            centred = centred - centred.mean()
            squares = squares + square(centred).sum() * square(direction)
            spread = squares - self.size * square(own[0].weighted_sum(shares.to(mean.dtype)))
            spread = spread + 2 * (own[0].weighted_sum(centred.conj()).conj() * direction).real
        else:
            spread = squares - self.size * square(mean)
        return spread if _torch.is_readable(spread) and not (spread < _CANCELLED * squares).any() else None


def square_norms(leaves: Sequence[LeafGrads]) -> list[Tensor]:
    """(B,) for each leaf. One look at the values serves all, since on a GPU each look is a wait."""
    totals, doubts = [], {}
    for number, leaf in enumerate(leaves):
        total, scale = leaf._square_norms()
        if scale is not None and not _torch.is_readable(total):
            total = leaf._exact_square_norms()
        elif scale is not None:
            doubts[number] = total < _CANCELLED * scale
        totals.append(total)
    if doubts:
        device = totals[0].device
        flags = torch.stack([is_lost.to(device) for is_lost in doubts.values()]).any(1).tolist()
        for number in itertools.compress(doubts, flags):
            totals[number] = leaves[number]._mended(totals[number], doubts[number])
    return totals


class Stack:
    """Collects whole gradients, example by example. Plain ones go straight to their place."""

    def __init__(self, spec: TensorSpec, size: int) -> None:
        self._spec, self._size = spec, size
        self._plain: Tensor | None = None
        self._others: dict[int, Tensor | None] = {}
        self.is_reached = False

    def put(self, row: int, gradient: Tensor | None) -> None:
        self.is_reached |= gradient is not None
        if gradient is None or not is_plain(gradient):
            self._others[row] = gradient
            return
        if self._plain is None:
            spec = self._spec
            self._plain = allocate((self._size, *spec.shape), spec.dtype, spec.device)
        self._plain[row] = gradient

    def grads(self) -> LeafGrads:
        if not self.is_reached:
            return LeafGrads(self._spec, self._size, [])
        values = self._plain
        if values is None or self._others:
            zeros = self._spec.zeros(*self._spec.shape).to(self._spec.dtype)
            rows = {row: zeros if g is None else g for row, g in self._others.items()}
            values = torch.stack(
                [rows[row] if row in rows or values is None else values[row] for row in range(self._size)]
            )
        return LeafGrads.of(self._spec, self._size, [Dense.of(values)])


def _padded(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    padding = [
        side for have, want in zip(tensor.shape[:0:-1], shape[::-1], strict=True) for side in (0, want - have)
    ]
    return F.pad(tensor, padding) if any(padding) else tensor


def _cross(first: Term, second: Term) -> Tensor:
    if isinstance(second, LowRank):
        return first.dot(second.directions) @ second.weights.T
    if isinstance(second, Dense):
        return first.dot(second.values)
    if isinstance(first, (LowRank, Dense)):
        return _cross(second, first).T.conj().resolve_conj()
    left, right = first.factored(), second.factored()
    if left is not None and right is not None:
        building = first.count * (1 + left.positions / second.size + right.positions / first.size)
        if left.cross_cost(right) < building:
            return left.cross(right)
    # Few queries at a time would have `first` built over and over.
    parts = pieces(second.size, second.count // 16, second.parts[0].device)
    return torch.cat([first.dot(second[queries].dense()) for queries in parts], 1)
