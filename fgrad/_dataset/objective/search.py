"""Finding the structure of a loss: the first guess that holds on a few real batches.

It is then checked on all batches. One that disagrees, or takes another way through the loss, joins those few.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from fgrad._core.indices import Indices
from fgrad._core.results import Loss
from fgrad._core.trees import map_tensor_leaves
from fgrad._dataset.objective.coverage import Coverage
from fgrad._dataset.objective.guesses import Guess, Guesses, guess_terms
from fgrad._dataset.objective.sample import DOUBLE, LOW, SINGLE, Sample, covered
from fgrad._dataset.objective.structure import Coupled, Mean, Structure, Weighted
from fgrad._dataset.objective.terms import Terms
from fgrad._dataset.passes import Batch
from fgrad._dataset.replay import replayed
from fgrad._staging.replay import Replayer
from fgrad.errors import tolerating
from fgrad.per_example.examples import Examples
from fgrad.transforms.grad import MarkedCall

# Batches that are tried, until two have been able to tell.
_MOST_BATCHES = 8
# Entries of all the gradients that divisors need. Each has one of its own.
_MOST_DIRECTIONS = 2**28


def find_structure(
    loss: Loss,
    params: MarkedCall,
    batches: Iterable[Examples],
    count: int,
    is_low_precision: bool,
    known: Structure | None,
) -> Structure:
    """Of `count` batches. `known` was found at other parameters, and is kept if it holds at these too."""
    first, every = itertools.tee(batches)
    search, replayer = Search(loss, params, first, is_low_precision, known), Replayer()
    del first  # or it would keep all that `every` reads

    def loop() -> Iterator[Batch]:
        for done, examples in enumerate(every):
            replayer.done, replayer.left = done, count - done - 1
            yield Batch(0, examples, replayer=replayer)

    search.extend(loop())
    return search.structure


class Search:
    """`structure` holds for the first few of `batches`. An error of the loss comes up again in a pass."""

    def __init__(
        self,
        loss: Loss,
        params: MarkedCall,
        batches: Iterable[Examples],
        is_low_precision: bool,
        known: Structure | None = None,
    ) -> None:
        self._loss, self._params, self._known = loss, params, known
        is_double = all(tensor.dtype.to_real() == torch.float64 for tensor in params.marked)
        self._tolerance = LOW if is_low_precision else DOUBLE if is_double else SINGLE
        self.structure, self._coverage = known or Mean(), Coverage()
        self._samples: list[Sample] = []
        self._terms = Terms()  # that the samples have shown
        # The examples that `news` has seen, and their divisor, which is NaN unless all give a `OneCall`.
        self.seen = 0, 0.0
        self._runs_models_once = True  # until that raises a false alarm
        for examples in itertools.islice(batches, _MOST_BATCHES):
            self._samples += filter(None, [self._sample(examples)])
            if not self._samples or sum(sample.can_tell for sample in self._samples) == 2:
                break
        if self._samples:
            self._samples[0].refuse_draws()
            first = max(self._samples, key=lambda sample: (sample.is_finite, sample.can_tell))
            self._coverage |= first.coverage
            self._revise(first, is_first=True)

    @property
    def is_inside_a_model(self) -> bool:
        """Whether the loss is one cross-entropy that a model returns."""
        return all(sample.one_call and sample.one_call.is_in_model for sample in self._samples)

    def news(self, batches: Iterable[Batch]) -> Iterator[Sample]:
        """Those that the structure does not explain."""
        self.seen = 0, 0.0
        for batch in batches if self._samples and not isinstance(self.structure, Coupled) else ():
            key = self.glance, len(self._samples), len(self._coverage), self._runs_models_once
            is_explained, divisor = replayed(key, self.glance, batch, map_tensor_leaves, [self._loss])
            size = batch.examples.size
            self.seen = self.seen[0] + size, self.seen[1] + float(divisor) / (1 if size > 1 else 2)
            if is_explained:
                continue
            if (sample := self._sample(batch.examples)) and not self._explains(sample):
                yield sample
            elif sample:
                self._runs_models_once = False

    def glance(self, batch: Batch) -> list[Tensor]:
        """Whether the batch is explained, and its divisor. A replay ends where a deciding value differs."""
        sample = self._sample(batch.examples, self._runs_models_once)
        is_explained = sample is not None and (sample.is_evidently(self.structure) or self._explains(sample))
        call = sample and sample.one_call
        return [
            torch.tensor(is_explained, device="cpu"),
            call.divisor if call else torch.tensor(math.nan, device="cpu"),
        ]

    def _explains(self, sample: Sample) -> bool:
        return sample.coverage <= self._coverage and (not sample.is_finite or sample.follows(self.structure))

    def extend(self, batches: Iterable[Batch]) -> None:
        """Make the structure hold for all of these."""
        for sample in self.news(batches):
            self._coverage |= sample.coverage
            before = self.structure
            self._samples.append(sample)
            self._revise(sample, is_first=False)
            if isinstance(self.structure, Coupled):
                return
            if self.structure == before:
                self._samples.pop()

    def _sample(self, examples: Examples, runs_models_once: bool = False) -> Sample | None:
        with tolerating():
            return Sample(self._loss, self._params, examples, self._tolerance, runs_models_once)
        return None

    def _revise(self, shown: Sample, is_first: bool) -> None:
        # NaN passes no check. It is the first pass that names the example.
        samples = sorted((s for s in self._samples if s.is_finite), key=lambda sample: sample is shown)
        if self.structure is self._known and all(sample.follows(self.structure) for sample in samples):
            return
        rows = self._few_rows(shown)
        guesses = self._guesses(shown, rows)
        terms = guesses.terms
        found: Structure | None = None
        if not samples:
            found = Weighted(terms, terms.count == 1 and not terms.has_sums) if terms.count else Mean()
        elif is_first and guesses.is_evident and terms.count and 1 < len(set(rows)) < len(shown.rows):
            few = self._sample(shown.examples.part(rows))  # enough to confirm such terms
            if few and few.can_tell:
                found = self._holding(guesses.in_order()[0], [few], True)
        for guess in guesses.in_order():
            found = found or self._holding(guess, samples, guesses.is_evident)
        if found is None:
            largest = max(samples, key=lambda sample: len(sample.rows)) if is_first else shown
            counted = self._guesses(largest, largest.rows, counts_every_mean=True).terms
            found = self._holding(counted, samples, guesses.is_evident) or samples[-1].coupling()
        self.structure = found
        self._terms = found.terms if isinstance(found, Weighted) and not found.terms.is_divided else terms

    def _few_rows(self, sample: Sample) -> Indices:
        """They will run twice over, and that should take no more memory than a batch."""
        few = list(sample.rows[:: max(len(sample.rows) // 8, 2)])
        with tolerating():
            if sample.coverage <= covered(self._loss, self._params, sample.examples, few)[1].coverage:
                return few
        return sample.rows

    def _guesses(self, sample: Sample, rows: Indices, counts_every_mean: bool = False) -> Guesses:
        with tolerating():
            return guess_terms(
                self._loss, self._params, sample.examples, rows, self._terms, counts_every_mean
            )
        return Guesses(self._terms)

    def _holding(self, guess: Guess, samples: list[Sample], is_evident: bool) -> Structure | None:
        """The structure, if the guess holds on all samples.

        Values cannot tell while the examples' losses are alike, as in a new model. So unless the terms are
        evident, the gradient of the last sample is compared too.
        """
        if isinstance(guess, Terms):
            size = sum(tensor.numel() for tensor in self._params.marked)
            if not (guess.count or guess.has_sums) or (
                guess.has_columns and guess.count * size > _MOST_DIRECTIONS
            ):
                return None
        rests = []
        for sample in samples:
            if (rest := sample.rests(guess, sample is samples[-1] and not is_evident)) is None:
                return None
            rests.append(rest)
        if not isinstance(guess, Terms):
            return guess
        is_simple = guess.is_one and samples[-1].are_alike(torch.cat(rests))
        return Weighted(guess, is_simple) if is_simple or not guess.is_divided else None
