"""The reruns of `check`, and what it returns."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fgrad import random
from fgrad._core.arguments import check_count, require_counts
from fgrad.influence.evaluate.agreement import lds
from fgrad.tree.display import Shown, Table, counted

LEAST_CORRELATION, SLOPES = 0.7, (0.5, 2.0)


def random_groups(examples: Tensor, count: int, size: int | None, key: Tensor) -> list[Tensor]:
    """Parts of one shuffle, as far as it lasts, so that they differ."""
    require_counts(reruns=count)
    check_count("size", size)
    size = size or math.ceil(len(examples) / 100)
    if size >= len(examples):
        raise ValueError(
            f"size is {size}, but the run has seen {counted(len(examples), 'example')}. Lower it."
        )
    keys = random.split(key.cpu(), math.ceil(count / (len(examples) // size)))
    parts = (part for each in keys for part in random.permutation(each, examples).split(size))
    return [part for part in parts if len(part) == size][:count]


@dataclass(frozen=True, repr=False)
class Check(Shown):
    """The result of :meth:`Run.check`, which compares the scores with R real reruns for Q queries.

    >>> changes = torch.tensor([[1.0, -2.0, 0.5]])
    >>> fgrad.influence.Check(changes, 1.1 * changes, [[0], [1], [2]])
    Check(correlation 1.00, slope 1.10, 3 reruns, 1 query)
    The scores predict retraining.

    Args:
        predicted: The changes of the measurements that the scores predict, `(Q, R)`.
        real: The changes that the reruns gave, `(Q, R)`.
        removed: For each rerun, the indices of the examples that it left out.
    """

    predicted: Tensor
    real: Tensor
    removed: list[list[int]]

    @property
    def correlation(self) -> float:
        """The rank correlation of predicted and real changes, averaged over the queries.

        It is Spearman's correlation over the reruns, also called the linear datamodeling score.

        >>> changes = torch.tensor([[1.0, 2.0]])
        >>> fgrad.influence.Check(changes, -changes, [[0], [1]]).correlation
        -1.0
        """
        others = ~torch.eye(self.real.shape[1], dtype=torch.bool, device="cpu")
        return lds(self.predicted, others, self.real.T, resamples=0).value

    @property
    def slope(self) -> float:
        """The slope of real on predicted changes, through zero. Above 1, the scores understate them.

        >>> fgrad.influence.Check(torch.tensor([[1.0, 2.0]]), torch.tensor([[2.0, 4.0]]), [[0], [1]]).slope
        2.0
        """
        return float(((self.real * self.predicted).sum() / self.predicted.square().sum()).nan_to_num())

    @property
    def ok(self) -> bool:
        """Whether the correlation is at least 0.7, and the slope between 0.5 and 2.

        >>> fgrad.influence.Check(torch.tensor([[1.0, 2.0]]), torch.tensor([[4.0, 3.0]]), [[0], [1]]).ok
        False
        """
        return self.correlation >= LEAST_CORRELATION and SLOPES[0] <= self.slope <= SLOPES[1]

    def _table(self) -> Table:
        queries, reruns = self.real.shape
        figures = f"correlation {self.correlation:.2f}, slope {self.slope:.2f}"
        asked = "1 query" if queries == 1 else f"{queries:,} queries"
        title = f"Check({figures}, {counted(reruns, 'rerun')}, {asked})"
        if self.ok:
            return Table(title, footer="The scores predict retraining.")
        if self.correlation >= LEAST_CORRELATION:
            return Table(title, footer="The scores rank the changes, but are no guide to their size.")
        return Table(
            title,
            footer="The run is too chaotic to predict: do not trust its scores. Raise run.smoothing, or "
            "train with a lower rate, larger batches or a warm-up.",
        )
