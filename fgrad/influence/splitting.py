"""The scores of chosen pairs of a query and a training example, split over the tokens of either."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fgrad._core.indices import chunks
from fgrad._core.results import Loss
from fgrad._dataset.gradients import Gradients
from fgrad._dataset.passes import Batch
from fgrad._dataset.training import Training
from fgrad.influence.members import Member
from fgrad.influence.methods.refined import for_queries
from fgrad.influence.positions import By, Positions
from fgrad.influence.queries import Reduction, gradients_of
from fgrad.per_example.examples import Examples
from fgrad.per_example.values import batch_value
from fgrad.tree.core import describe
from fgrad.tree.display import counted

Of = Literal["example", "query"]

# Probes are built for as many gradients at a time as take this much, and for at least one.
_BUILT_BYTES = 2**26


class Split(NamedTuple):
    """Of one pair. `texts` has the token ids of each sequence of one side, and `shares` their scores."""

    score: float
    texts: list[Tensor]
    shares: list[Tensor]
    query: tuple[Any, ...] | None  # as the loss gets it, unless all queries count as one
    example: tuple[Any, ...]


def added(first: list[list[Split]], second: list[list[Split]]) -> list[list[Split]]:
    """Of two members of an ensemble."""

    def add(a: Split, b: Split) -> Split:
        return a._replace(
            score=a.score + b.score, shares=[x + y for x, y in zip(a.shares, b.shares, strict=True)]
        )

    return [list(map(add, *rows)) for rows in zip(first, second, strict=True)]


def checked_indices(top: Any, length: int) -> Tensor:
    """`(Q, k)`, or `(k,)` for all queries."""
    advice = f"top must be what top_k returns, or training indices from 0 to {length - 1} of shape (Q, k)"
    is_result = isinstance(top, tuple) and len(top) == 2 and getattr(top[0], "ndim", 0) == 2
    try:
        indices = torch.as_tensor(top[1] if is_result else top, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{advice}, but is {describe(top)}.") from None
    is_integer = not (indices.is_floating_point() or indices.dtype == torch.bool)
    is_outside = ((indices < 0) | (indices >= length)).any()
    if indices.ndim not in (1, 2) or not (is_integer and indices.numel()) or is_outside:
        raise ValueError(f"{advice} or (k,), but is {describe(indices)}.")
    return indices.long()


class Splitting:
    """Of one member of a fit."""

    def __init__(self, member: Member, measure: Loss | None, of: Of, by: By) -> None:
        training = member.scored
        if training.objective.depends_on_batches:
            raise ValueError("scores_by_token cannot split this loss, since its examples interact.")
        self._member, self._training, self._measure, self._of, self._by = member, training, measure, of, by
        self._at_once = max(_BUILT_BYTES // (training.space.size * training.space.dtype.itemsize), 1)

    def splits(self, queries: Any, indices: Tensor, reduction: Reduction) -> list[list[Split]]:
        """For each query, and each of its examples."""
        training = self._training
        asked: Sequence[Examples | None] = [None] if reduction else list(self._each_query(queries))
        method = for_queries(self._member.method, len(asked))
        self._member = self._member._replace(method=method)
        if indices.ndim == 2 and len(indices) != len(asked):
            raise ValueError(
                f"top has {counted(len(indices), 'row')}, but the queries make {len(asked):,}. Pass the "
                "queries and the reduction that top_k had."
            )
        wanted = indices.expand(len(asked), -1).tolist()
        examples = _read(training, set(indices.flatten().tolist()))
        found: list[list[Split]] = []
        for (batch,) in gradients_of([training], queries, self._measure, reduction):
            for group in batch.split(self._at_once):
                probes = method.probe(group).built
                for own, probe in zip(group.split(1), probes.split(1), strict=True):
                    query, chosen = asked[len(found)], [examples[index] for index in wanted[len(found)]]
                    if query is not None and self._of == "query":
                        found.append(list(self._over_query(query, own, probe, chosen)))
                    else:
                        found.append([self._over_examples(query, probe, example) for example in chosen])
                del probes, probe  # before the next are built
        return found

    def _each_query(self, queries: Any) -> Iterator[Examples]:
        training = self._training
        completed = training.data.completed(queries, "queries", self._measure is not None)
        for batch in training.batches("queries", training.read(completed, "queries")):
            yield from (batch.examples.part([n]) for n in range(batch.examples.size))

    def _over_examples(self, query: Examples | None, probe: Gradients, example: Batch) -> Split:
        training = self._training
        share, loss = training.of_loss(example), training.objective.curved(training).loss
        positions = Positions(loss, training.params, example.examples, self._by)
        chance = 1.0 if example.weights is None else float(example.weights)
        factor = float(self._member.method.weights(share)) * chance
        return self._split(self._score(probe, share), positions, probe, factor, query, example)

    def _over_query(
        self, query: Examples, gradient: Gradients, probe: Gradients, examples: Sequence[Batch]
    ) -> Iterator[Split]:
        """The inverse is symmetric, so it can as well be applied to the examples."""
        training, method = self._training, self._member.method
        loss = training.loss if self._measure is None else training.adopt(self._measure)
        positions = Positions(loss, training.params, query, self._by)

        def split(example: Batch, share: Gradients, vector: Gradients) -> Split:
            score, product = self._score(probe, share), float(gradient.cross(vector).real)
            # If probes divide by their own length, as the cosine's do, it is the query's weight that lacks.
            weights = (float(method.weights(side)) for side in (gradient, share))
            factor = min(weights, key=lambda weight: abs(product * weight - score))
            return self._split(score, positions, vector, factor, query, example)

        for part in chunks(len(examples), self._at_once):
            chosen = examples[part.start : part.stop]
            shares = Gradients.join(list(map(training.of_loss, chosen)))
            yield from map(split, chosen, shares.split(1), method.probe(shares).built.split(1))

    def _score(self, probe: Gradients, share: Gradients) -> float:
        return float(share.require_finite(share.cross(probe).real * self._member.method.weights(share)))

    def _split(
        self,
        score: float,
        positions: Positions,
        vector: Gradients,
        factor: float,
        query: Examples | None,
        example: Batch,
    ) -> Split:
        weight, texts = self._member.weight, [text.cpu() for text in positions.texts]
        shares = [part * (factor * weight) for part in positions.shares(functools.partial(_leaf, vector))]
        asked = None if query is None else query.whole()
        return Split(score * weight, texts, shares, asked, example.examples.whole())


def _leaf(vector: Gradients, number: int) -> Tensor:
    """With the shape of the parameter itself."""
    values, entries = vector.leaves[number].dense(), vector.space.entries.get(number)
    return (values if entries is None else entries.embed(values))[0]


def _read(training: Training, indices: set[int]) -> dict[int, Batch]:
    """Each example with the draws and the weight that it has in a pass, and its padding if that matters."""
    data, order, listed = training.data, training.data.sampling.order, sorted(indices)
    positions = (
        listed if order is None else torch.isin(order, order.new_tensor(listed)).nonzero()[:, 0].tolist()
    )
    batches = (
        training.placed(position, examples.part([position - start]))
        for start, examples, own in data.around(positions)
        for position in own
    )
    found = dict(zip(data.sampling.indices(positions), batches, strict=True))
    if data.loader is None or data.loader.sampling is None:
        return found

    def value(batch: Batch) -> Tensor:
        with torch.enable_grad():  # the loss may differentiate by itself
            loss: Tensor = batch_value(
                training.loss, training.params, training.params.marked, batch.examples, range(1)
            )
        return loss

    never = torch.zeros(1, dtype=training.space.dtype.to_real(), device=training.space.device)
    for index, example in zip(listed, data.loader.pick([[n] for n in listed], in_workers=False), strict=True):
        alone = training.moved(0, example)._replace(weights=never)
        if index not in found:  # it is never drawn
            found[index] = alone
        elif torch.isclose(value(alone), value(found[index]), rtol=training.tolerance / 10):
            found[index] = found[index]._replace(examples=alone.examples)
    return found
