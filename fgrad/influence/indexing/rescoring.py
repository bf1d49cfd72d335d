"""The fit's own scores for the candidates that the rows suggest. Only those examples are read."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from fgrad._core.indices import chunks
from fgrad._dataset.passes import Batch
from fgrad._dataset.rounding import are_close
from fgrad._dataset.training import Training
from fgrad.errors import ChangedError, is_out_of_memory, summary, tolerating
from fgrad.per_example.examples import Examples

T = TypeVar("T")
# For a batch, `(Q, B)` each: the exact scores, and if asked for, the estimates that its rows give now.
Score = Callable[[Batch, bool], Sequence[Tensor]]
# Batches, each after the rising positions of its examples.
_Batches = Iterator[tuple[Sequence[int], Batch]]

# Estimates that move by more are of other examples.
_MOST_ROUNDING = 0.05
_CHANGED = "has changed since it was given"


class _UnreadableError(Exception):
    """As from a dataset that has been changed, or whose files are gone."""


def rescored(
    training: Training, score: Score, queries: Tensor, indices: Tensor, estimates: Tensor
) -> Tensor | str:
    """For pairs of a query and an index into the data. Or how that is no longer what the rows are of."""
    group, sampling = training.group, training.data.sampling
    positions = indices
    if sampling.order is not None:  # examples that are never drawn get -1, and score 0
        positions = sampling.placed(torch.arange(1, sampling.size + 1, device=indices.device))[indices] - 1
    wanted = positions[positions >= 0].unique().tensor_split(group.size)[group.rank]
    own = torch.isin(positions, wanted)
    found, reason = None, _CHANGED
    try:
        found = _checked(training, score, queries[own], positions[own], estimates[own])
    except ChangedError:
        pass
    except _UnreadableError as error:
        reason = f"{_CHANGED}, or cannot be read ({error})"
    if any(reasons := group.gather(reason * (found is None))) or found is None:
        return max(reasons)
    return group.sum(torch.zeros_like(estimates).index_put_((own,), found))


def _checked(
    training: Training, score: Score, queries: Tensor, positions: Tensor, estimates: Tensor
) -> Tensor | None:
    data, wanted = training.data, positions.unique().tolist()
    if not wanted:
        return estimates
    training.data_watch.check()
    ranked, order = positions.sort()
    ranks = ranked.tolist()

    def scores(batches: _Batches, tolerance: float | None) -> Tensor | None:
        found = estimates.new_full((2, len(estimates)), torch.nan)
        for own, batch in batches:
            pairs = order[bisect.bisect_left(ranks, own[0]) : bisect.bisect_right(ranks, own[-1])]
            columns = torch.searchsorted(positions.new_tensor(own), positions[pairs])
            for row, matrix in zip(found, score(batch, tolerance is not None), strict=False):
                row[pairs] = matrix[queries[pairs], columns].to(row)
        return found[0] if tolerance is None or are_close(estimates, found[1], tolerance) else None

    if not data.is_settled and data.in_memory is not None:
        return scores(_together(training, wanted), None)
    if not data.is_settled and data._positions() is not None:
        # Examples that a loader never puts together may not fit together, or be padded otherwise.
        with tolerating():
            if (found := scores(_together(training, wanted), training.tolerance)) is not None:
                return found
    return scores(_in_own_batches(training, wanted), max(2 * training.tolerance, _MOST_ROUNDING))


def _together(training: Training, wanted: list[int]) -> _Batches:
    data = training.data
    groups = [wanted[part.start : part.stop] for part in chunks(len(wanted), max(data.batch_sizes()))]
    for positions, examples in zip(groups, _reading(data._read(groups)), strict=True):
        yield from _placed(training, positions, examples)


def _in_own_batches(training: Training, wanted: list[int]) -> _Batches:
    for start, examples, positions in _reading(training.data.around(wanted)):
        if training.data.is_settled:  # an example's share depends on its whole batch
            whole = training.placed(start, examples)
            for _, run in itertools.groupby(enumerate(positions), lambda pair: pair[1] - pair[0]):
                own = [position for _, position in run]
                yield own, whole.part(range(own[0] - start, own[-1] - start + 1))
        else:
            rows = [position - start for position in positions]
            yield from _placed(training, positions, examples.part(rows))


def _reading(batches: Iterator[T]) -> Iterator[T]:
    try:
        yield from batches
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise _UnreadableError(summary(error)) from error


def _placed(training: Training, positions: list[int], examples: Examples) -> _Batches:
    """In pieces that fit in memory, and with their weights."""
    data = training.data
    weights = data.weights(0, training.size)
    for batch in training.pieces(0, examples, data, training.cut(examples, data)):
        own = positions[batch.start : batch.start + batch.examples.size]
        if weights is not None and batch.weights is not None:
            batch = batch._replace(weights=weights[own].to(batch.weights))
        yield own, batch._replace(start=own[0], whole=None)
