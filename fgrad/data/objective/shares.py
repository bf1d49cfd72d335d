"""For each structure of a loss: the examples' shares of its gradient, and what its curvature is a mean over.

A share is `N (∇L(all) - ∇L(all but i))`. For a mean, weighted or not, `∇L` is added, which is zero at a
minimum and makes the share of a plain mean the example's own gradient. A sum is divided by N, so that
damping means the same for all.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fgrad.calls.watcher import guarded
from fgrad.data.gradients import Gradients, Noun
from fgrad.data.objective.removal import Removal
from fgrad.data.objective.structure import Coupled, Weighted
from fgrad.data.space import Picks, Space
from fgrad.per_example.engine import Problem
from fgrad.per_example.leaf import LeafGrads
from fgrad.per_example.terms import Common, Dense
from fgrad.per_example.values import per_example_values

if TYPE_CHECKING:
    from fgrad.data.training import Batch, Training

# The shares of a loss that couples examples are built in pieces of this size.
_DENSE_BYTES = 2**28


class Objective:
    """A mean or a sum of the examples' own losses."""

    depends_on_batches = False
    is_constant = False  # whether the loss of one example alone says nothing of it

    def describe(self) -> list[str]:
        return []

    def shares(self, training: Training, batch: Batch, keeps_factors: bool = False) -> Gradients:
        return training.alone(batch, keeps_factors)

    def fisher_columns(self, training: Training, batch: Batch, keeps_factors: bool) -> Gradients:
        return self.shares(training, batch, keeps_factors)

    def as_queries(self, training: Training, batch: Batch) -> Iterator[tuple[Gradients, Gradients]]:
        """Pieces of the batch: their gradients as queries, and their shares."""
        shares = self.shares(training, batch)
        yield shares, shares

    def curved(self, training: Training) -> Training:
        """Data and a loss whose plain mean is the objective."""
        return training

    def prepare(self) -> None:
        """Make the passes that all ranks can share."""

    def can_wait(self, training: Training) -> bool:
        """Whether all that is missing is one factor of all shares, which a whole pass of `training` finds."""
        return False

    def estimated(self, training: Training) -> contextlib.AbstractContextManager[Scale]:
        """Inside, the shares lack that factor."""
        raise NotImplementedError


class Scale:
    """What shares have to be multiplied by. It is known once its context has ended."""

    value = 1.0


# ---------------------------------------------------------------- terms with divisors of their own


class WeightedObjective(Objective):
    def __init__(self, origin: Training, structure: Weighted) -> None:
        self._origin, self._terms, self._is_simple = origin, structure.terms, structure.is_simple
        self._means: Tensor | None = None  # of each divisor over the examples
        self._tally: dict[int, Tensor] | None = None  # the divisors of each batch, while `_means` is a guess

    def describe(self) -> list[str]:
        return [
            "The loss weighs its examples" if self._terms.count else "The loss is a sum, plus other terms"
        ]

    def prepare(self) -> None:
        if self._means is None:
            self._means = self._count(self._origin.batches("weighing the examples"), self._origin.total)
        _ = self._directions

    def shares(self, training: Training, batch: Batch, keeps_factors: bool = False) -> Gradients:
        return self._weighed(training, batch, keeps_factors)[0]

    def fisher_columns(self, training: Training, batch: Batch, keeps_factors: bool) -> Gradients:
        shares, weights = self._weighed(training, batch, keeps_factors)
        return shares if weights is None else shares.scaled(_inverse(weights.sqrt()))

    def as_queries(self, training: Training, batch: Batch) -> Iterator[tuple[Gradients, Gradients]]:
        shares, weights = self._weighed(training, batch, False)
        yield training.alone(batch) if weights is None else shares.scaled(_inverse(weights)), shares

    def curved(self, training: Training) -> Training:
        self.prepare()
        return training.with_plain_loss(lambda *args: self._of_example(*args)[0])

    def can_wait(self, training: Training) -> bool:
        return self._means is None and self._has_one_weight and training.reads(self._origin.source)

    @contextlib.contextmanager
    def estimated(self, training: Training) -> Iterator[Scale]:
        scale = Scale()
        self._means, self._tally = self._ones, {}
        try:
            yield scale
            mean = training.total(self._tally.values(), 1) / training.size
        finally:
            self._means = self._tally = None
        self._means, scale.value = mean, float(_inverse(mean))

    @property
    def _has_one_weight(self) -> bool:
        return self._is_simple and self._terms.count == 1

    @property
    def _ones(self) -> Tensor:
        space = self._origin.space
        return torch.ones(self._terms.count, dtype=space.dtype.to_real(), device=space.device)

    @property
    def _factors(self) -> Tensor:
        if self._means is None:  # not every rank may be here
            batches = self._origin.batches("weighing the examples", self._origin.data)
            self._means = self._count(batches, lambda parts, count: sum(parts, self._ones * 0))
        return _inverse(self._means)

    def _count(self, batches: Iterator[Batch], total: Callable[..., Tensor]) -> Tensor:
        """The divisors add up over the examples, so a whole batch gives its examples' total."""
        origin, ones, count = self._origin, self._ones, len(self._origin.params.marked)

        def divisors(batch: Batch) -> Tensor:
            rows = range(batch.examples.size)
            if batch.weights is not None:
                with torch.enable_grad():
                    each = per_example_values(
                        lambda *args: self._terms.run(origin.loss, args, ones)[1],
                        origin.params,
                        origin.params.marked,
                        batch.examples,
                    )
                return batch.weighed(each.detach()).sum(0)

            def run(tensors: list[Tensor]) -> Tensor:
                args = (
                    origin.params.like_marked(tensors[:count]),
                    *batch.examples.batch(tensors[count:], rows),
                )
                return self._terms.run(origin.loss, args, ones)[1].detach()

            with torch.enable_grad():
                return guarded(
                    run, [*origin.params.marked, *batch.examples.subset(rows)], set(), refuse_draws=True
                )

        return total(map(divisors, batches), len(ones)) / origin.size if len(ones) else ones

    def _of_example(self, *args: Any) -> tuple[Tensor, Tensor]:
        return self._run(args, self._factors, 1)

    def _run(self, args: Any, factors: Tensor, of_sums: float) -> tuple[Tensor, Tensor]:
        if not self._terms.sums:
            return self._terms.run(self._origin.loss, args, factors)
        size = self._origin.size
        value, counts = self._terms.run(self._origin.loss, args, factors, of_sums * size)
        return value / size, counts

    def _weighed(
        self, training: Training, batch: Batch, keeps_factors: bool
    ) -> tuple[Gradients, Tensor | None]:
        """The shares, and each example's weight if it has just one."""
        factors, directions = self._factors, self._directions  # no pass may start inside the loss
        gradients, counts = training.with_aux(self._of_example, batch, keeps_factors)
        if self._tally is not None:
            self._tally[batch.start] = batch.weighed(counts).sum(0)
        weights = counts * factors
        if directions is not None:
            ones = weights.new_ones(len(weights), int(bool(self._terms.sums)))
            gradients = _less(gradients, torch.cat([weights - 1, ones], 1), directions)
            if self._has_one_weight:  # or rounding would be left of the penalty
                gradients = gradients.scaled(weights[:, 0] != 0)
        return gradients, weights[:, 0] if self._has_one_weight else None

    @functools.cached_property
    def _directions(self) -> Tensor | None:
        """The gradient of each divisor's terms, and if there are sums, of all the rest. None if all are zero.

        Removing an example also takes it out of the divisors, which moves the objective along these.
        """
        origin, count = self._origin, self._terms.count
        if self._is_simple:
            rest = self._gradient(origin.first(), 0 * self._ones, 0)
            # At a minimum, the gradient of the one term is minus that of the penalty.
            return None if not rest.any() else -rest if count else rest
        factors = self._factors
        settings = [(factors * (torch.arange(count, device=factors.device) != j), 1) for j in range(count)]
        settings += [(factors, 0)] * bool(self._terms.sums)
        total: Any = 0
        for batch in origin.batches("weighing the terms", origin.data):
            size = batch.examples.size
            whole, *others = (self._gradient(batch, f / size, s / size) for f, s in [(factors, 1), *settings])
            found = torch.cat([*(whole - other for other in others[:count]), *others[count:]])
            total = total + found * (size / origin.size)
        return total  # type: ignore[no-any-return]

    def _gradient(self, batch: Batch, factors: Tensor, of_sums: float) -> Tensor:
        """(1, P)"""
        origin = self._origin
        if batch.weights is not None:
            size = batch.examples.size
            each, _ = origin.with_aux(
                lambda *args: self._run(args, factors * size, of_sums * size), batch, False
            )
            return each.weighted_sums(batch.weights[None] / size)
        problem = Problem(
            lambda *args: self._run(args, factors, of_sums)[0], False, origin.params, batch.examples
        )
        pairs = zip(origin.params.marked, problem.ordinary(range(batch.examples.size))[2], strict=True)
        return origin.space.extract([(torch.zeros_like(t) if g is None else g)[None] for t, g in pairs])


def _inverse(values: Tensor) -> Tensor:
    return torch.where(values == 0, 0, 1 / values)


def _less(gradients: Gradients, weights: Tensor, directions: Tensor) -> Gradients:
    """`gradients - weights @ directions`, for (B, K) and (K, P)."""
    leaves = []
    for leaf, stack in zip(gradients.leaves, gradients.space.split(directions), strict=True):
        common = Common(leaf.outline.shape, -weights.to(stack), stack)
        leaves.append(LeafGrads.of(leaf.outline, leaf.size, [*leaf.terms, common], keeps_factors=True))
    return gradients.with_leaves(leaves)


# ---------------------------------------------------------------- examples that interact


class CoupledObjective(Objective):
    """The mean over the M batches of their losses."""

    depends_on_batches = True

    def __init__(self, origin: Training, structure: Coupled) -> None:
        self._origin, self.structure, self.is_constant = origin, structure, structure.is_constant

    def describe(self) -> list[str]:
        what = "what follows the model" if self.structure.reused else "the loss"
        return [f"The examples of a batch interact, so {what} is run again without each"]

    @functools.cached_property
    def batch_count(self) -> int:
        return self._origin.data.batch_count()

    def shares(self, training: Training, batch: Batch, keeps_factors: bool = False) -> Gradients:
        whole = batch.whole or batch
        removal = Removal(training.loss, training.params, whole.examples, self.structure.reused)
        first = batch.start - whole.start
        rows, scale = range(first, first + batch.examples.size), self._origin.size / self.batch_count
        return Removals(training.space, removal, rows, batch.start, scale, training.noun)

    def as_queries(self, training: Training, batch: Batch) -> Iterator[tuple[Gradients, Gradients]]:
        shares = self.shares(training, batch)
        assert isinstance(shares, Removals)
        for part in shares.pieces():
            if self.is_constant:
                yield part.added_to_the_others(), part
            else:
                first = part.start - batch.start
                yield training.alone(training.part(batch, range(first, first + part.size))), part

    def curved(self, training: Training) -> Training:
        return training.of_whole_batches(self.batch_count)


class Removals(Gradients):
    """`scale (∇L(batch) - ∇L(batch without i))` for some rows of a batch, built only if need be."""

    has_factors = False

    def __init__(
        self, space: Space, removal: Removal, rows: range, start: int, scale: float, noun: Noun
    ) -> None:
        self.space, self.start, self.noun = space, start, noun
        self.size, self.stop = len(rows), start + len(rows)
        self._removal, self._rows, self._scale = removal, rows, scale

    @functools.cached_property
    def leaves(self) -> list[LeafGrads]:  # type: ignore[override]
        stacks = self.space.split(self.space.extract(self._removal.dense(self._rows)).mul_(self._scale))
        return [
            LeafGrads(o, self.size, [Dense.of(s)]) for o, s in zip(self.space.outlines, stacks, strict=True)
        ]

    def __getitem__(self, examples: slice) -> Gradients:
        if self._is_built:
            return super().__getitem__(examples)
        return Removals(
            self.space,
            self._removal,
            self._rows[examples],
            self.start + examples.start,
            self._scale,
            self.noun,
        )

    def pieces(self) -> list[Removals]:
        return self.split(_DENSE_BYTES // (self.space.size * self.space.dtype.itemsize))  # type: ignore[return-value]

    @functools.cached_property
    def square_norms(self) -> Tensor:
        parts = [self] if self._is_built else self.pieces()
        return torch.cat([part.with_leaves(part.leaves).square_norms for part in parts])

    def dot(self, vectors: Tensor) -> Tensor:
        if self._is_built:
            return super().dot(vectors)
        if len(vectors) >= self.size:  # a pass through the model for each example is then the cheaper
            return torch.cat([part.with_leaves(part.leaves).dot(vectors) for part in self.pieces()])
        return self._removal.dot(self.space.embed(vectors), self._rows).to(vectors) * self._scale

    def cross(self, other: Gradients, picks: Picks | None = None) -> Tensor:
        if self._is_built:
            return super().cross(other, picks)
        stacks = [leaf.dense() for leaf in other.leaves]
        for n, stack in enumerate(stacks) if picks is not None else ():
            entries = picks.get(n)  # type: ignore[union-attr]
            stacks[n] = entries.embed(entries.extract(stack)) if entries else stack * (n in picks)  # type: ignore[operator]
        return self.dot(self.space.join(stacks))

    def added_to_the_others(self) -> Gradients:
        """The gradient of what each example adds to the batch's total. For a plain mean, its own."""
        size = self._removal.size
        whole, doubled = (
            self.space.extract([g[None] for g in self._removal.gradient([*range(size)] * repeats)])
            for repeats in (1, 2)
        )
        if doubled.norm() > 1.5 * whole.norm():  # the loss is a total already
            return self.like(self.dense() / self._scale)
        return self.like(whole + self.dense() * ((size - 1) / self._scale))

    @property
    def _is_built(self) -> bool:
        return "leaves" in vars(self)
