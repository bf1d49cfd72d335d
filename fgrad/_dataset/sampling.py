"""What a loader's sampler makes of the objective: which examples count, how much, and in which batches."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data

from fgrad import random
from fgrad._dataset.randomness import private_draws

_EPOCHS_SEEN = 4  # of a sampler that is known only by what it gives
_MOST_VISITS = 1000  # of each example in an epoch, on average. Beyond that a sampler counts as endless


@dataclass(frozen=True, eq=False)
class Sampling:
    """Passes go over the examples that are drawn. A *position* is an example's place among these."""

    length: int  # of the dataset
    order: Tensor | None = None  # the index at each position, unless that is the position
    visits: Tensor | None = None  # how often an epoch draws each on average, unless that is once
    sizes: tuple[int, ...] | None = None  # of the batches, if the sampler decides on them
    is_shuffled: bool = False  # whether the batches differ from epoch to epoch

    @property
    def size(self) -> int:
        return self.length if self.order is None else len(self.order)

    @property
    def is_plain(self) -> bool:
        return self.order is None and self.visits is None

    def weights(self) -> Tensor | None:
        """For each position, with a mean of 1."""
        visits = self.visits
        return None if visits is None or (visits == visits[0]).all() else visits / visits.mean()

    def indices(self, positions: Iterable[int]) -> list[int]:
        return list(positions) if self.order is None else self.order[list(positions)].tolist()

    def placed(self, values: Tensor, axis: int = -1) -> Tensor:
        """From positions to indices along an axis, with zeros for the examples that are never drawn."""
        if self.order is None:
            return values
        shape = list(values.shape)
        shape[axis] = self.length
        return values.new_zeros(shape).index_copy_(axis, self.order.to(values.device), values)

    def taken(self, values: Tensor) -> Tensor:
        """From indices to positions, along the last axis."""
        return values if self.order is None else values[..., self.order.to(values.device)]

    @property
    def epoch_size(self) -> int:
        return self.size if self.visits is None else round(float(self.visits.sum()))

    def epoch(self, key: Tensor) -> Tensor:
        """The indices that an epoch draws, shuffled. `key` is on the CPU."""
        positions = self._positions(key)
        return positions if self.order is None else self.order[positions]

    def _positions(self, key: Tensor) -> Tensor:
        visits = self.visits
        if visits is None:
            return random.permutation(key, self.size)
        if (visits == visits.round()).all():
            return random.permutation(key, torch.repeat_interleave(visits.long()))
        ends = visits.cumsum(0)
        points = random.uniform(key, (self.epoch_size,), torch.float64, device="cpu") * ends[-1]
        return torch.searchsorted(ends, points).clamp_(max=self.size - 1)


def of_sampler(sampler: Any, gives_batches: bool, dataset: Any, role: str) -> Sampling:
    length = len(dataset)
    # Accelerate deals the batches of the user's own sampler out to its processes.
    while type(sampler).__module__.startswith("accelerate.") and hasattr(sampler, "batch_sampler"):
        sampler = sampler.batch_sampler
    batch_size = None
    if gives_batches and _is(sampler, torch_data.BatchSampler):
        sampler, batch_size, gives_batches = sampler.sampler, sampler.batch_size, False
    with torch.device("cpu"):
        if (visits := _known_visits(sampler, length, role)) is not None:
            return replace(
                _of_visits(visits, length), is_shuffled=not _is(sampler, torch_data.SequentialSampler)
            )
        epochs = list(_epochs(sampler, gives_batches, dataset, role))
        flat = [_checked([index for batch in epoch for index in batch], length, role) for epoch in epochs]
        counts = [torch.bincount(indices, minlength=length) for indices in flat]
        if any(not torch.equal(counts[0], other) for other in counts[1:]):
            raise _unknown(role, sampler, "draws other examples in each epoch")
        is_fixed = all(torch.equal(flat[0], other) for other in flat[1:])
        if not len(flat[0]) or counts[0].max() > 1 or not (gives_batches or (is_fixed and batch_size)):
            return replace(_of_visits(counts[0].double(), length), is_shuffled=True)
        order = None if torch.equal(flat[0], torch.arange(length)) else flat[0]
        sizes = tuple(len(batch) for batch in epochs[0] if batch) if gives_batches else None
        return Sampling(length, order, None, sizes)


def _is(sampler: Any, kind: type[Any]) -> bool:
    return isinstance(sampler, kind) and type(sampler).__iter__ is kind.__iter__


def _known_visits(sampler: Any, length: int, role: str) -> Tensor | None:
    """Of torch's samplers, whose chances need no watching."""
    if _is(sampler, torch_data.SequentialSampler):
        return torch.ones(len(sampler), dtype=torch.float64)
    if _is(sampler, torch_data.DistributedSampler):  # the ranks' shares together
        return torch.ones(len(sampler.dataset), dtype=torch.float64)
    if _is(sampler, torch_data.RandomSampler):
        count = len(sampler.data_source)
        return torch.full((count,), len(sampler) / max(count, 1), dtype=torch.float64)
    if _is(sampler, torch_data.SubsetRandomSampler):
        return torch.bincount(_checked(sampler.indices, length, role)).double()
    if not _is(sampler, torch_data.WeightedRandomSampler):
        return None
    weights: Tensor = sampler.weights.detach().cpu().double()
    if not sampler.replacement:
        drawn = weights[weights > 0]
        if len(sampler) < len(drawn) and (drawn != drawn[0]).any():
            raise _unknown(role, sampler, "draws a part of the examples without replacement")
        weights = (weights > 0).double()
    return weights * len(sampler) / weights.sum()


def _of_visits(visits: Tensor, length: int) -> Sampling:
    order = visits.nonzero()[:, 0]
    if len(order) and order[-1] >= length:
        raise IndexError(f"The sampler draws the index {int(order[-1])}, but the dataset has {length:,}.")
    drawn = visits[order]
    return Sampling(length, None if len(order) == length else order, None if (drawn == 1).all() else drawn)


def _epochs(sampler: Any, gives_batches: bool, dataset: Any, role: str) -> Iterator[list[list[Any]]]:
    """Of a copy, since a sampler may hold a generator or count its epochs."""
    if isinstance(sampler, Iterator):
        raise _unknown(role, sampler, "is a one-shot iterator")
    own = copy.deepcopy(sampler, {id(dataset): dataset})
    if vars(own).get("drop_last") if hasattr(own, "__dict__") else False:
        own.drop_last = False
    most = _MOST_VISITS * len(dataset)
    for epoch in range(_EPOCHS_SEEN):
        found, count = [], 0
        with private_draws(role) as draws:
            draws.seed(epoch)
            if hasattr(own, "set_epoch"):
                own.set_epoch(epoch)
            for batch in own if gives_batches else [itertools.islice(own, most + 1)]:
                found.append(list(batch))
                if (count := count + len(found[-1])) > most:
                    raise _unknown(role, sampler, "does not end")
        yield found


def _checked(given: Any, length: int, role: str) -> Tensor:
    indices = given.cpu().numpy() if isinstance(given, Tensor) else np.array(given)
    if indices.ndim != 1 or (len(indices) and indices.dtype.kind not in "iu"):
        raise TypeError(f"The sampler of {role} gives keys that are no integers, so results have no order.")
    if len(outside := indices[(indices >= length) | (indices < -length)]):
        raise IndexError(
            f"The sampler of {role} draws the index {outside[0]}, but the dataset has {length:,}."
        )
    return torch.from_numpy(indices.astype(np.int64)) % max(length, 1)


def _unknown(role: str, sampler: Any, why: str) -> ValueError:
    return ValueError(
        f"The sampler of {role}, a {type(sampler).__name__}, {why}, so the chance of each example is not "
        "known. Pass a loader with a WeightedRandomSampler that has those chances, or with no sampler."
    )
