"""Terms with divisors of their own, and sums beside a penalty. J divisors."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgrad._core.results import Loss
from fgrad._dataset.gradients import Gradients
from fgrad._dataset.objective.structure import Weighted
from fgrad._dataset.objective.terms import Evaluated
from fgrad._dataset.passes import Batch
from fgrad._dataset.training import Objective, Scale, Training
from fgrad._factors.leaf import LeafGrads
from fgrad._factors.terms import LowRank
from fgrad.per_example.engine import GradientPass
from fgrad.per_example.values import batch_value, per_example_values


class _Weighed(NamedTuple):
    shares: Gradients
    weights: Tensor | None  # of each example, if it has just one
    # Such as a negative in a sum that is divided by the number of positives. It weighs as much as one.
    is_uncounted: Tensor


class WeightedObjective(Objective):
    kind = "weighted"

    def __init__(self, origin: Training, structure: Weighted) -> None:
        self._origin, self._terms, self._is_simple = origin, structure.terms, structure.is_simple
        self._means: Tensor | None = None  # of each divisor over the examples

    def know_divisor(self, mean: float) -> None:
        """That of the only term, which saves a pass."""
        self._means = self._ones * mean

    def describe(self) -> list[str]:
        return [
            "The loss weighs its examples" if self._terms.count else "The loss is a sum, plus other terms"
        ]

    def prepare(self) -> None:
        if self._means is None:
            self._means = self._count(self._origin.batches("weighing the examples"), self._origin.total)
        _ = self._directions

    def shares(self, training: Training, batch: Batch, keeps_factors: bool = False) -> Gradients:
        return self._weighed(training, batch, keeps_factors).shares

    def fisher_columns(self, training: Training, batch: Batch, keeps_factors: bool) -> Gradients:
        shares, weights, _ = self._weighed(training, batch, keeps_factors)
        return shares if weights is None else shares.scaled(_inverse(weights.sqrt()))

    def as_queries(self, training: Training, batch: Batch) -> Iterator[tuple[Gradients, Gradients]]:
        shares, weights, is_uncounted = self._weighed(training, batch, False)
        if weights is None or is_uncounted.any():
            yield training.alone(batch), shares
        else:
            yield shares.scaled(_inverse(weights)), shares

    def curved(self, training: Training) -> Training:
        self.prepare()
        return training.with_plain_loss(lambda *args: self._of_example(*args)[0])

    def with_divisors(self, curved_loss: Loss, *args: Any) -> tuple[Tensor, Tensor]:
        return self._of_example(*args)[:2]

    def can_wait(self, training: Training) -> bool:
        return self._means is None and self._has_one_weight and training.reads(self._origin.source)

    @contextlib.contextmanager
    def estimated(self, training: Training) -> Iterator[Scale]:
        scale = Scale()
        self._means, self.tally = self._ones, {}
        try:
            yield scale
            mean = training.total(self.tally.values(), 1) / training.size
        finally:
            self._means = self.tally = None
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
                    each = per_example_values(count, origin.params, origin.params.marked, batch.examples)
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

    def _with_counts(self, *args: Any) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        found = self._of_example(*args)
        return found.loss, (found.divisors, found.has_dividend())

    def _weighed(self, training: Training, batch: Batch, keeps_factors: bool) -> _Weighed:
        factors, directions = self._factors, self._directions  # no pass may start inside the loss
        gradients, (counts, has_dividend) = training.with_aux(self._with_counts, batch, keeps_factors)
        if self.tally is not None:
            self.tally[batch.start] = batch.weighed(counts).sum(0)
        weights = counts * factors
        if directions is not None:
            ones = weights.new_ones(len(weights), int(self._terms.grows))
            gradients = _less(gradients, torch.cat([weights - 1, ones], 1), directions)
        is_uncounted = has_dividend & (counts == 0).all(1)
        if not self._has_one_weight:
            return _Weighed(gradients, None, is_uncounted)
        weights = torch.where(is_uncounted, factors, weights[:, 0])
        if directions is not None:  # or rounding would be left of the penalty
            gradients = gradients.scaled(weights != 0)
        return _Weighed(gradients, weights, is_uncounted)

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
        settings += [(factors, 0)] * self._terms.has_sums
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
        gradient_pass = GradientPass(lambda *args: self._run(args, factors, of_sums)[0], origin.params)
        _, grads = gradient_pass.ordinary(batch.examples, range(batch.examples.size))
        return origin.space.extract([g[None] for g in grads])


def _inverse(values: Tensor) -> Tensor:
    return torch.where(values == 0, 0, 1 / values)


def _less(gradients: Gradients, weights: Tensor, directions: Tensor) -> Gradients:
    """`gradients - weights @ directions`, for (B, K) and (K, P)."""
    leaves = []
    for leaf, stack in zip(gradients.leaves, gradients.space.split(directions), strict=True):
        common = LowRank(leaf.spec.shape, -weights.to(stack), stack)
        leaves.append(LeafGrads.of(leaf.spec, leaf.size, [*leaf.terms, common], keeps_factors=True))
    return gradients.with_leaves(leaves)
