"""Finding how the loss of a batch is made of its examples, and checking that on real batches."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fgrad.calls.watcher import Wrapper
from fgrad.data.objective.removal import Removal
from fgrad.data.objective.terms import Loss, Terms, find_terms
from fgrad.errors import tolerating
from fgrad.per_example.examples import Examples
from fgrad.per_example.values import batch_value, per_example_values
from fgrad.transforms.axes import Indices
from fgrad.transforms.generators import Generators, nearby
from fgrad.transforms.grad import MarkedCall
from fgrad.transforms.reverse import map_tensor_leaves, split_loss

# Batches that are tried, until two have been able to tell.
_MOST_BATCHES = 8


@dataclass(frozen=True)
class Mean:
    """Of the examples' own losses. Also a loss that takes one example only."""


@dataclass(frozen=True)
class Sum:
    """Of the examples' own losses."""


@dataclass(frozen=True)
class Weighted:
    """With `is_simple`, there is one divisor or only sums, and the rest is a penalty."""

    terms: Terms
    is_simple: bool


@dataclass(frozen=True)
class Coupled:
    """The examples interact. With `is_constant`, the loss of one alone says nothing of it."""

    reused: tuple[int, ...]  # the model calls that need not be repeated when an example is removed
    is_constant: bool


Structure = Mean | Sum | Weighted | Coupled


def find_structure(
    loss: Loss,
    params: MarkedCall,
    batches: Iterable[Examples],
    at_hand: Sequence[Tensor],
    is_low_precision: bool,
    known: Structure | None = None,
) -> Structure:
    """`at_hand` holds as many of the data's tensors as can be had without a pass.

    `known` was found at other parameters, and is kept if it holds at these too.
    """

    @functools.cache
    def has_label(label: int) -> bool:
        return any(t.dtype == torch.int64 and not t.is_nested and (t == label).any() for t in at_hand)

    is_double = all(tensor.dtype.to_real() == torch.float64 for tensor in params.marked)
    tolerance = 0.05 if is_low_precision else 1e-5 if is_double else 1e-3
    samples: list[_Sample] = []
    for examples in itertools.islice(batches, _MOST_BATCHES):
        sample = None
        with tolerating():  # a real error comes up again in the first pass
            sample = _Sample(loss, params, examples, tolerance)
        if sample is None and not samples:
            return known or Mean()
        samples += [sample] if sample else []
        if sum(sample.can_tell for sample in samples) == 2:
            break
    samples[0].refuse_draws()
    # NaN passes no check. It is the first pass that names the example.
    samples = [sample for sample in samples if sample.whole.isfinite()] or samples[:1]
    first = max(samples, key=lambda sample: sample.can_tell)
    if known and (not first.whole.isfinite() or all(sample.follows(known) for sample in samples)):
        return known

    def weighted(terms: Terms) -> Weighted | None:
        rests = [sample.rests(terms) for sample in samples] if terms.count or terms.sums else [None]
        if any(rest is None for rest in rests):
            return None
        is_one = terms.count + bool(terms.sums) == 1 and not terms.plain_means
        return Weighted(terms, is_one and first.are_alike(torch.cat([r for r in rests if r is not None])))

    def divided(terms: Terms) -> Weighted | None:
        structure = None if terms.sums else weighted(terms.as_divided())
        return structure if structure and structure.is_simple else None

    def found(sample: _Sample, rows: Indices, counts_every_mean: bool) -> Terms:
        terms = Terms()
        with tolerating():
            terms = find_terms(
                loss, params, sample.examples, rows, has_label, counts_every_mean=counts_every_mean
            )
        return terms

    # They will run twice over, and that must take no more memory than a batch.
    terms = found(first, list(first.rows[:: max(len(first.rows) // 8, 2)]), False)
    largest = max(samples, key=lambda sample: len(sample.rows))
    plain = next((kind for kind in (Mean(), Sum()) if all(sample.is_plain(kind) for sample in samples)), None)
    if not first.whole.isfinite():
        return Weighted(terms, terms.count == 1 and not terms.sums) if terms.count else Mean()
    if terms.has_divided_penalty and (structure := divided(terms)):
        return structure
    if plain and not (terms.count or (terms.sums and terms.has_penalty)):
        return Sum() if terms.sums and all(sample.is_plain(Sum()) for sample in samples) else plain
    return (
        weighted(terms)
        or plain
        or divided(terms)
        or weighted(found(largest, largest.rows, True))
        or first.coupling()
    )


class _Sample:
    """One batch. Models that have a key run in eval mode, since their draws depend on a batch's shape."""

    def __init__(self, loss: Loss, params: MarkedCall, examples: Examples, tolerance: float) -> None:
        self._loss, self._params, self._tolerance = loss, params, tolerance
        self.examples = examples
        # One example is not a batch, but it can stand beside itself.
        self.rows: Indices = range(examples.size) if examples.size > 1 else [0, 0]
        generators = Generators(nearby([loss]))
        self.whole = self._of_batch(self.rows)
        self._may_draw = bool(generators.drawn_from())
        self._own: Tensor | None = None
        with tolerating():  # the loss may need several examples
            self._own = self._of_each(self._value)

    @property
    def can_tell(self) -> bool:
        return bool(self.whole.isfinite()) and not (self._is_constant and self.is_plain(Mean()))

    @property
    def _is_constant(self) -> bool:
        return self._own is None or not self._own.isfinite().any() or self.are_alike(self._own)

    def follows(self, structure: Structure) -> bool:
        if isinstance(structure, Weighted):
            return self.rests(structure.terms) is not None
        return isinstance(structure, Coupled) or self.is_plain(structure)

    def is_plain(self, kind: Mean | Sum) -> bool:
        if (own := self._own) is None:
            return False
        if isinstance(kind, Sum):
            return self._is_whole(own * len(own))
        # A loss for one example may read just the first.
        return self._is_whole(own) or self._is_whole(own[:1])

    def rests(self, terms: Terms) -> Tensor | None:
        """Each example's loss without the terms, or None if they do not add up to the whole."""
        size, like = len(self.rows), self._params.marked[0].real
        ones = like.new_ones(terms.count, dtype=torch.promote_types(like.dtype, torch.float32))

        def run(factors: Tensor, of_sums: float) -> Any:
            return self._of_each(
                lambda *args: terms.run(self._loss, args, factors, of_sums, without_draws=True)
            )

        with tolerating():
            rests, counts = run(0 * ones, 0)
            means = counts.mean(0).to(ones)
            losses = run(torch.where(means == 0, 0, 1 / means), size)[0]
            if self._is_whole(losses / size if terms.is_divided else losses):
                return rests  # type: ignore[no-any-return]
        return None

    def are_alike(self, values: Tensor) -> bool:
        return not values.max() - values.min() > 0.01 * self._tolerance * (
            values.abs().max() + self.whole.abs()
        )

    def coupling(self) -> Coupled:
        coupled = Coupled((), self._is_constant and self.examples.size > 1)
        if self.examples.size == 1:
            return coupled
        with tolerating():
            removal = Removal(self._loss, self._params, self.examples, range(2**30), without_draws=True)
            reused = removal.independent_calls(max(self._tolerance, 1e-4))
            coupled = dataclasses.replace(coupled, reused=tuple(reused))
        return coupled

    def refuse_draws(self) -> None:
        if not self._may_draw:
            return
        generators = Generators(nearby([self._loss]))  # an import moves them too, but only once
        value = self._of_batch(self.rows[:2])
        if not (name := generators.drawn_from()):
            return
        # With equal values, it was another thread that drew.
        if not torch.allclose(value, self._of_batch(self.rows[:2]), equal_nan=True):
            raise ValueError(
                f"The loss draws from {name}, so each pass would score another loss. Turn that off, or draw "
                "with fgrad.random from a key that is part of each example."
            )

    def _is_whole(self, values: Tensor) -> bool:
        """Whether their mean is the loss of the batch."""
        return bool((values.mean() - self.whole).abs() <= self._tolerance * (values.abs().mean() + 1e-3))

    def _value(self, *args: Any) -> Tensor:
        return Wrapper(without_draws=True).around(lambda: split_loss(self._loss(*args), False)[0])

    def _of_batch(self, rows: Indices) -> Tensor:
        with torch.enable_grad():  # the loss may differentiate by itself
            value: Tensor = batch_value(self._value, self._params, self._params.marked, self.examples, rows)
        return value.detach().cpu().double()

    def _of_each(self, function: Callable[..., Any]) -> Any:
        with torch.enable_grad():
            found = per_example_values(function, self._params, self._params.marked, self.examples)
        return map_tensor_leaves(lambda values: values.detach().cpu().double()[list(self.rows)], found)
