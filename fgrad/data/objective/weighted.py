"""Terms with divisors of their own, and sums beside a penalty. J divisors."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fgrad.data.gradients import Gradients
from fgrad.data.objective.shares import Objective, Scale
from fgrad.data.objective.structure import Weighted
from fgrad.data.objective.terms import Evaluated
from fgrad.per_example.engine import Problem
from fgrad.per_example.leaf import LeafGrads
from fgrad.per_example.terms import Common
from fgrad.per_example.values import batch_value, per_example_values

if TYPE_CHECKING:
    from fgrad.data.training import Batch, Training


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
        shares, weights = self._weighed(training, batch, False, are_exact=True)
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
        return self._is_simple and not self._terms.grows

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
        origin, ones = self._origin, self._ones

        def count(*args: Any) -> Tensor:
            return self._terms.run(origin.loss, args, ones).divisors.detach()

        def divisors(batch: Batch) -> Tensor:
            rows = range(batch.examples.size)
            if batch.weights is not None:
                with torch.enable_grad():
                    each = per_example_values(
                        count,
                        origin.params,
                        origin.params.marked,
                        batch.examples,
                    )
                return batch.weighed(each.detach()).sum(0)

            with torch.enable_grad():
                counts: Tensor = batch_value(count, origin.params, origin.params.marked, batch.examples, rows)
            return counts

        return total(map(divisors, batches), len(ones)) / origin.size if len(ones) else ones

    def _of_example(self, *args: Any) -> Evaluated:
        return self._run(args, self._factors, 1)

    def _run(self, args: Any, factors: Tensor, of_sums: float) -> Evaluated:
        if not self._terms.grows:
            return self._terms.run(self._origin.loss, args, factors)
        size = self._origin.size
        found = self._terms.run(self._origin.loss, args, factors, of_sums * size)
        return found._replace(loss=found.loss / size)

    def _weighed(
        self, training: Training, batch: Batch, keeps_factors: bool, are_exact: bool = False
    ) -> tuple[Gradients, Tensor | None]:
        """The shares, and each example's weight if it has just one. With `are_exact`, none is made up."""
        factors, directions = self._factors, self._directions  # no pass may start inside the loss

        def loss(*args: Any) -> tuple[Tensor, tuple[Tensor, list[Tensor]]]:
            value, counts, totals = self._of_example(*args)
            if not (self._terms.divisors or self._terms.quotients):
                return value, (counts, [])
            return value, (
                counts,
                [sum((t.detach().any().to(counts.device) for t in totals), counts.new_zeros(()))],
            )

        gradients, (counts, has_term) = training.with_aux(loss, batch, keeps_factors)
        if self._tally is not None:
            self._tally[batch.start] = batch.weighed(counts).sum(0)
        weights = counts * factors
        if directions is not None:
            ones = weights.new_ones(len(weights), int(self._terms.grows))
            gradients = _less(gradients, torch.cat([weights - 1, ones], 1), directions)
        if not self._has_one_weight:
            return gradients, None
        weights, is_exact = weights[:, 0], True
        if (
            has_term
        ):  # a negative adds to a sum that is divided by the number of positives, as if that were one
            is_uncounted = (counts[:, 0] == 0) & (has_term[0] != 0)
            weights, is_exact = (
                torch.where(is_uncounted, factors, weights),
                not (are_exact and is_uncounted.any()),
            )
        if directions is not None:  # or rounding would be left of the penalty
            gradients = gradients.scaled(weights != 0)
        return gradients, weights if is_exact else None

    @functools.cached_property
    def _directions(self) -> Tensor | None:
        """The gradient of each divisor's terms, and if there are sums, of all the rest. None if all are zero.

        Removing an example also takes it out of the divisors, which moves the objective along these.
        """
        origin, count = self._origin, self._terms.count
        if self._is_simple:
            rest = self._gradient(origin.first(), 0 * self._ones, 0)
            # At a minimum, the gradient of the one term is minus that of the penalty.
            return torch.cat([-rest] * count + [rest] * self._terms.grows) if rest.any() else None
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
                lambda *args: self._run(args, factors * size, of_sums * size)[:2], batch, False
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
