"""`tracin`: plain products of gradients, summed over the checkpoints of a run."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from fgrad._batching.batch import Axes
from fgrad._core.results import Loss
from fgrad.influence.fitted import Fitted
from fgrad.influence.fitting import ensemble, fit
from fgrad.tree.core import Tree, describe


def tracin(
    loss: Loss,
    checkpoints: Iterable[Tree],
    data: Any,
    learning_rates: float | Sequence[float] | Tensor = 1.0,
    *,
    batch_size: int | None = None,
    in_axes: Axes = 0,
    within: Mapping[Any, Any] | None = None,
    group: Any = None,
    progress: bool = True,
) -> Fitted:
    """TracIn: the sum over checkpoints of the learning rate times the product of the two gradients.

    `checkpoints` holds one `params` for each. The other arguments are those of `fit`. If buffers differ
    between checkpoints, fit each with its own loss and `method="dot"`, and join them with `ensemble`.

    >>> loss, x = lambda w, x: (x @ w).square().sum() / 2, torch.eye(2)
    >>> fgrad.influence.tracin(loss, [torch.ones(2), 3 * torch.ones(2)], x, [1.0, 0.5]).scores(x[:1])
    tensor([[5.5000, 0.0000]])
    """
    if isinstance(checkpoints, (Mapping, Tensor, str)):
        raise TypeError(
            f"checkpoints is a list with params for each checkpoint, but got {describe(checkpoints)}."
        )
    dot = functools.partial(fit, method="dot", batch_size=batch_size, in_axes=in_axes, within=within)
    fits = [dot(loss, params, data, group=group, progress=progress) for params in checkpoints]
    if not fits:
        raise ValueError("checkpoints is empty. Pass at least one.")
    is_one = isinstance(learning_rates, numbers.Real) or getattr(learning_rates, "ndim", 1) == 0
    rates: Any = [learning_rates] * len(fits) if is_one else learning_rates
    return ensemble(fits, rates)
