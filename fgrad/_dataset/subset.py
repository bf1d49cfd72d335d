"""A random part of the training data, for what a sample can tell."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fgrad import random
from fgrad._core.indices import Indices, chunks
from fgrad._dataset.batches import Data
from fgrad._dataset.sampling import Sampling
from fgrad._dataset.training import Training
from fgrad.errors import tolerating
from fgrad.per_example.examples import Examples


def can_sample(training: Training) -> bool:
    """Not of a stream, which may be sorted, nor where the batches are part of the objective."""
    data = training.data
    return not data.is_settled and (data.loader is None or data.loader.sampling is not None)


def sampled(training: Training, draws: range) -> Training:
    """These draws without replacement. They are the same for any batch size, and on every rank."""
    order = random.permutation(random.key(0, device="cpu"), training.size)
    other = copy.copy(training)
    other.data = _Subset(training.data, order[draws.start : draws.stop].sort().values)
    return other


class _Subset(Data):
    """The examples at some rising positions. They keep the weights that they have in the whole."""

    def __init__(self, whole: Data, positions: Tensor) -> None:
        vars(self).update(vars(whole))
        self._whole, self._chosen, self.size = whole, positions, len(positions)

    @property
    def sampling(self) -> Sampling:
        whole = self._whole.sampling
        return Sampling(whole.length, self._chosen if whole.order is None else whole.order[self._chosen])

    @property
    def is_weighted(self) -> bool:
        return self._whole.is_weighted

    def weights(self, start: int, size: int) -> Tensor | None:
        weights = self._whole.weights(0, self._whole.sampling.size)
        return None if weights is None else weights[self._chosen[start : start + size]]

    def __iter__(self) -> Iterator[tuple[int, Examples]]:
        return self._numbered(self._batches)

    def _positions(self) -> list[range]:
        return self._batches

    @functools.cached_property
    def _batches(self) -> list[range]:
        every = self._whole._positions() or []
        full = list(chunks(len(self._chosen), max(map(len, every))))
        if self.loader is None:
            return full
        with tolerating():
            if all(examples.size for examples in self._read(full)):
                return full
        # Examples that a loader never puts together may not fit together, as with sorted lengths.
        ends = torch.searchsorted(self._chosen, self._chosen.new_tensor([0, *(each.stop for each in every)]))
        return list(itertools.starmap(range, itertools.pairwise(ends.unique().tolist())))

    def _read(self, wanted: Sequence[Indices]) -> Iterator[Examples]:
        return self._whole._read([self._chosen[list(each)].tolist() for each in wanted])
