"""How well scores agree with retraining, or find wrong labels, with bootstrap intervals."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgrad import random
from fgrad.influence.evaluate.arguments import as_booleans, as_finite, key_or_default
from fgrad.tree.display import counted


@dataclass(frozen=True)
class Estimate:
    """A figure with its bootstrap interval.

    >>> estimate = fgrad.influence.evaluate.Estimate(0.5, 0.4321, 0.6)
    >>> estimate, float(estimate), f"{estimate:.1f}"
    (0.500 [0.432, 0.600], 0.5, '0.5 [0.4, 0.6]')

    Args:
        value: The figure.
        low: The lower bound of the interval, or NaN with `resamples=0`.
        high: The upper bound, or NaN with `resamples=0`.
    """

    value: float
    low: float
    high: float

    def __float__(self) -> float:
        return self.value

    def __format__(self, spec: str) -> str:
        value, low, high = (format(number, spec or ".3f") for number in (self.value, self.low, self.high))
        return value if math.isnan(self.low) else f"{value} [{low}, {high}]"

    def __repr__(self) -> str:
        return format(self)


class LeaveOneOut(NamedTuple):
    """The result of :func:`leave_one_out`, a named tuple of two :class:`Estimate` values.

    >>> fgrad.influence.evaluate.LeaveOneOut._fields
    ('correlation', 'slope')

    Attributes:
        correlation: Pearson's correlation of the actual with the predicted changes.
        slope: The least-squares slope of actual on predicted change. 1 means that the scores have the right
            size, and 0.5 that they are twice too large.
    """

    correlation: Estimate
    slope: Estimate


def lds(
    scores: Any,
    subsets: Any,
    measured: Any,
    *,
    resamples: int = 1000,
    confidence: float = 0.95,
    key: Tensor | None = None,
) -> Estimate:
    """Measure how well scores predict retraining on subsets, by the linear datamodeling score.

    The prediction for a subset is the sum of the scores of the examples that it lacks. The result is the
    Spearman correlation of these predictions with the measurements, averaged over the queries. Ties share
    their rank, and a query with nothing but ties counts as 0.

    >>> subsets = torch.tensor([[0, 1, 1], [1, 0, 1], [1, 1, 0]])
    >>> fgrad.influence.evaluate.lds([[3.0, 2.0, 1.0]], subsets, [[0.9], [0.4], [0.5]], resamples=0)
    0.500

    Args:
        scores: The scores of N training examples for Q queries, `(Q, N)`.
        subsets: M subsets, as `(M, N)` booleans that are true where an example is kept.
        measured: The measurements after retraining, `(M, Q)`, or `(M, S, Q)` to average over S seeds.
        resamples: How many bootstrap resamples give the interval. 0 skips it.
        confidence: The share of the resamples that the interval holds.
        key: The random key of the bootstrap. The default is `fgrad.random.key(0)`.

    Returns:
        An :class:`Estimate` between -1 and 1. Its interval resamples the subsets, with the bootstrap's bias
        corrected. It holds for these queries and for the model that gave the scores.
    """
    predicted, actual, _ = _predicted_and_actual(scores, subsets, measured)
    predicted_ranks, actual_ranks = _Ranks(predicted), _Ranks(actual)

    def statistic(counts: Tensor) -> Tensor:
        # The mean rank is exact, so a row of ties centres to exact zeros.
        x, y = (ranks(counts) - len(counts) / 2 for ranks in (predicted_ranks, actual_ranks))
        xx, xy, yy = (product @ counts for product in (x * x, x * y, y * y))
        return _ratio(xy, (xx * yy).sqrt()).mean()

    value, replicates = _bootstrap(statistic, predicted.shape[1:], resamples, confidence, key)
    # Resampling shrinks every query's correlation alike. Over many queries that bias rivals the spread.
    return _estimate(value, (replicates - replicates.mean() + value).clamp(-1, 1), confidence)


def leave_one_out(
    scores: Any,
    subsets: Any,
    measured: Any,
    *,
    resamples: int = 1000,
    confidence: float = 0.95,
    key: Tensor | None = None,
) -> LeaveOneOut:
    """Measure how well scores predict the change that removing one example causes.

    Changes are taken from the subset that keeps everything. All pairs of a query and another subset are
    pooled, and the intervals resample the subsets.

    >>> from fgrad.influence import evaluate
    >>> subsets, measured = evaluate.leave_one_out_subsets(3), [[5.0], [6.0], [4.0], [7.0]]
    >>> evaluate.leave_one_out([[2.0, -2.0, 4.0]], subsets, measured, resamples=0)
    LeaveOneOut(correlation=1.000, slope=0.500)

    Args:
        scores: The scores of N training examples for Q queries, `(Q, N)`.
        subsets: `(M, N)` booleans, as from :func:`leave_one_out_subsets`. One row must keep every example.
        measured: The measurements after retraining, `(M, Q)`, or `(M, S, Q)` to average over S seeds.
        resamples: How many bootstrap resamples give the interval. 0 skips it.
        confidence: The share of the resamples that the interval holds.
        key: The random key of the bootstrap. The default is `fgrad.random.key(0)`.

    Returns:
        A :class:`LeaveOneOut` of `(correlation, slope)`.
    """
    predicted, actual, kept = _predicted_and_actual(scores, subsets, measured)
    is_whole = kept.all(1)
    if not is_whole.any() or is_whole.all():
        raise ValueError(
            "subsets needs a row that keeps every example, to take changes from, and rows that leave some "
            "out. Make them with leave_one_out_subsets."
        )
    actual = actual[:, ~is_whole] - actual[:, is_whole].mean(1, keepdim=True)
    predicted = predicted[:, ~is_whole]

    def statistic(counts: Tensor) -> Tensor:
        weights = counts / predicted.numel()
        x, y = (values - (weights * values).sum() for values in (predicted, actual))
        xx, xy, yy = ((weights * product).sum() for product in (x * x, x * y, y * y))
        return torch.stack([_ratio(xy, (xx * yy).sqrt()), _ratio(xy, xx)])

    values, replicates = _bootstrap(statistic, predicted.shape[1:], resamples, confidence, key)
    return LeaveOneOut(*(_estimate(values[i], replicates[:, i], confidence) for i in range(2)))


def mislabel_auc(
    suspicion: Any,
    is_mislabelled: Any,
    *,
    resamples: int = 1000,
    confidence: float = 0.95,
    key: Tensor | None = None,
) -> Estimate:
    """Measure how well a ranking finds labels that are known to be wrong.

    The result is the chance that a mislabelled example is more suspect than a clean one. Ties count half.

    >>> fgrad.influence.evaluate.mislabel_auc([9.0, 1.0, 2.0, 3.0], [True, False, True, False], resamples=0)
    0.750

    Args:
        suspicion: A number for each example, `(N,)`. Usually it is `self_influence()`.
        is_mislabelled: `(N,)` booleans that are true where the label is wrong.
        resamples: How many bootstrap resamples give the interval. 0 skips it.
        confidence: The share of the resamples that the interval holds.
        key: The random key of the bootstrap. The default is `fgrad.random.key(0)`.

    Returns:
        An :class:`Estimate`, where 1 is perfect and 0.5 is chance. Its interval resamples the mislabelled and
        the clean examples separately.
    """
    values = as_finite("suspicion", suspicion, "(N,)", 1)
    is_wrong = as_booleans("is_mislabelled", is_mislabelled, "(N,)", 1)
    if len(values) != len(is_wrong):
        raise ValueError(
            f"suspicion has {counted(len(values), 'example')}, but is_mislabelled has {len(is_wrong):,}. "
            "Give one of each for every training example."
        )
    wrong, clean = int(is_wrong.sum()), int((~is_wrong).sum())
    if not wrong or not clean:
        raise ValueError(
            f"is_mislabelled is all {bool(wrong)}. It needs both mislabelled and clean examples."
        )
    ranks = _Ranks(torch.cat([values[is_wrong], values[~is_wrong]])[None])

    def statistic(wrong_counts: Tensor, clean_counts: Tensor) -> Tensor:
        clean_below = ranks(torch.cat([torch.zeros_like(wrong_counts), clean_counts]))[0, :wrong]
        return clean_below @ wrong_counts / (wrong * clean)

    return _estimate(*_bootstrap(statistic, (wrong, clean), resamples, confidence, key), confidence)


class _Ranks:
    """Ranks within each row, for any number of copies of each column, without sorting again."""

    def __init__(self, values: Tensor) -> None:
        values = values.contiguous()
        ordered, self._order = values.sort(1)
        self._below = torch.searchsorted(ordered, values)
        self._up_to = torch.searchsorted(ordered, values, right=True)

    def __call__(self, counts: Tensor) -> Tensor:
        """How many are smaller than each entry, plus half of those that equal it."""
        totals = torch.nn.functional.pad(counts.take(self._order).cumsum(1), (1, 0))
        return (totals.gather(1, self._below) + totals.gather(1, self._up_to)) / 2


def _bootstrap(
    statistic: Callable[..., Tensor],
    sizes: tuple[int, ...],
    resamples: int,
    confidence: float,
    key: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The statistic of the sample and of each resample. It gets each unit's count, size by size."""
    if type(resamples) is not int or resamples < 0:
        raise ValueError(f"resamples must be a positive integer, or 0 for no interval, but is {resamples!r}.")
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must lie between 0 and 1, such as 0.95, but is {confidence!r}.")
    value = statistic(*(torch.ones(size, dtype=torch.float64) for size in sizes))
    bounds = torch.tensor(sizes).repeat_interleave(torch.tensor(sizes))
    replicates = value.new_empty(resamples, *value.shape)
    for index, each in enumerate(random.split(key_or_default(key).cpu(), resamples)):
        draws = random.integers(each, len(bounds), bounds).split(sizes)
        replicates[index] = statistic(*(drawn.bincount(minlength=len(drawn)).double() for drawn in draws))
    return value, replicates


def _estimate(value: Tensor, replicates: Tensor, confidence: float) -> Estimate:
    if not len(replicates):
        return Estimate(float(value), math.nan, math.nan)
    tail = (1 - confidence) / 2
    return Estimate(float(value), float(replicates.quantile(tail)), float(replicates.quantile(1 - tail)))


def _ratio(top: Tensor, bottom: Tensor) -> Tensor:
    return torch.where(bottom > 0, top / bottom, 0.0)


def _predicted_and_actual(scores: Any, subsets: Any, measured: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Both `(Q, M)`, and the subsets as booleans."""
    values = as_finite("scores", scores, "(Q, N)", 2)
    kept = as_booleans("subsets", subsets, "(M, N)", 2)
    actual = as_finite("measured", measured, "(M, Q) or (M, S, Q)", 2, 3)
    (queries, size), count = values.shape, len(kept)
    if kept.shape[1] != size or (len(actual), actual.shape[-1]) != (count, queries):
        hint = " Transpose scores." if (kept.shape[1], actual.shape[-1]) == (queries, size) else ""
        raise ValueError(
            f"scores is {tuple(values.shape)}, subsets {tuple(kept.shape)} and measured "
            f"{tuple(actual.shape)}, but for Q queries, N training examples and M subsets they must be "
            f"(Q, N), (M, N) and (M, S, Q) or (M, Q).{hint}"
        )
    if count < 2:
        raise ValueError("There is only one subset, and nothing to compare it with. Retrain on several.")
    return values @ (~kept).double().T, actual.reshape(count, -1, queries).mean(1).T, kept
