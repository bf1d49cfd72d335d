"""Finding the structure of a loss: the first guess that holds on a few real batches."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fgrad.data.objective.guesses import Guesses, count_reductions, guess_terms
from fgrad.data.objective.sample import DOUBLE, LOW, SINGLE, Sample
from fgrad.data.objective.structure import Mean, Structure, Sum, Weighted
from fgrad.data.objective.terms import Loss, Terms
from fgrad.errors import tolerating
from fgrad.per_example.examples import Examples
from fgrad.transforms.axes import Indices
from fgrad.transforms.grad import MarkedCall

# Batches that are tried, until two have been able to tell.
_MOST_BATCHES = 8
# Examples among which to look for a term that the loss takes only for some.
_MOST_EXAMPLES = 2048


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
    tolerance = LOW if is_low_precision else DOUBLE if is_double else SINGLE
    samples: list[Sample] = []
    batches = iter(batches)
    for examples in itertools.islice(batches, _MOST_BATCHES):
        sample = None
        with tolerating():  # a real error comes up again in the first pass
            sample = Sample(loss, params, examples, tolerance)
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

    def guess(sample: Sample, rows: Indices, counts_every_mean: bool = False) -> Guesses:
        guesses = Guesses()
        with tolerating():
            guesses = guess_terms(
                loss, params, sample.examples, rows, has_label, counts_every_mean=counts_every_mean
            )
        return guesses

    # They will run twice over, and that must take no more memory than a batch.
    few = list(first.rows[:: max(len(first.rows) // 8, 2)])
    guesses = guess(first, few)
    if not first.whole.isfinite():
        terms = guesses.terms
        return Weighted(terms, terms.count == 1 and not terms.sums) if terms.count else Mean()
    if guesses.has_branched:
        with tolerating():
            rest = itertools.chain([sample.examples for sample in samples], batches)
            if richer := _richer(
                loss, params, first.examples.part(few) if first.examples.size > 1 else first.examples, rest
            ):
                first = Sample(loss, params, richer, tolerance)
                samples, guesses = [first, *samples], guess(first, first.rows)
    elif guesses.is_evident and guesses.terms.count and 1 < len(set(few)) < first.examples.size:
        with tolerating():  # a few examples are enough to confirm such terms
            small = Sample(loss, params, first.examples.part(few), tolerance)
            structure = _Checked([small], small, True).best(guesses) if small.can_tell else None
            if isinstance(structure, Weighted):
                return structure
    largest = max(samples, key=lambda sample: len(sample.rows))
    checked = _Checked(samples, first, guesses.is_evident)
    return (
        checked.best(guesses)
        or checked.weighted(guess(largest, largest.rows, True).terms)
        or first.coupling()
    )


def _richer(loss: Loss, params: MarkedCall, seen: Examples, batches: Iterable[Examples]) -> Examples | None:
    """The batch for which the loss has the most terms, as with `if mask.any():`, if `seen` has fewer."""
    best, most, count = None, count_reductions(loss, params, seen, range(seen.size)), 0
    for examples in batches:
        if (found := count_reductions(loss, params, examples, range(examples.size))) > most:
            best, most = examples, found
        if (count := count + examples.size) >= _MOST_EXAMPLES:
            break
    return best


class _Checked:
    """The guesses that hold on all samples.

    Values cannot tell while the examples' losses are alike, as in a new model. So unless the terms are
    evident, the gradient of `first` is compared too.
    """

    def __init__(self, samples: list[Sample], first: Sample, is_evident: bool) -> None:
        self._samples, self._first, self._is_evident = samples, first, is_evident

    def best(self, guesses: Guesses) -> Structure | None:
        terms, other = guesses.terms, guesses.with_quotients
        if terms.has_divided_penalty and (structure := self._divided(terms)):
            return structure
        if other and guesses.quotients_may_vary and (structure := self.weighted(other)):
            return structure
        if terms.count or (terms.sums and terms.has_penalty):
            found = self.weighted(terms) or self._plain(terms)
        else:
            found = self._plain(terms) or self.weighted(terms)
        return found or self._divided(terms) or (self.weighted(other) if other else None)

    def weighted(self, terms: Terms) -> Weighted | None:
        rests = [sample.rests(terms) for sample in self._samples] if terms.count or terms.sums else [None]
        if any(rest is None for rest in rests) or not (self._is_evident or self._first.has_gradient(terms)):
            return None
        is_one = terms.count + bool(terms.sums) == 1 and not terms.plain_means
        return Weighted(
            terms, is_one and self._first.are_alike(torch.cat([r for r in rests if r is not None]))
        )

    def _divided(self, terms: Terms) -> Weighted | None:
        structure = None if terms.sums else self.weighted(terms.as_divided())
        return structure if structure and structure.is_simple else None

    def _plain(self, terms: Terms) -> Mean | Sum | None:
        for kind in (Sum(), Mean()) if terms.sums else (Mean(), Sum()):
            is_plain = all(sample.is_plain(kind) for sample in self._samples)
            if is_plain and (self._is_evident or self._first.has_gradient(kind)):
                return kind
        return None
