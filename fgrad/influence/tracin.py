"""`tracin`: plain products of gradients, summed over the checkpoints of a run."""

from __future__ import annotations

import functools
import itertools
import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from fgrad._batching.batch import Axes
from fgrad._core.results import Loss
from fgrad.influence.checkpoints import Checkpoint, find_checkpoints, mean_rates
from fgrad.influence.fitted import Fitted
from fgrad.influence.fitting import checked_weights, ensemble, fit
from fgrad.influence.from_trainer import TrainerLoss
from fgrad.influence.members import Member
from fgrad.influence.traced import Scaled, Traced
from fgrad.io.errors import PathLike
from fgrad.tree.core import Tree, describe
from fgrad.tree.display import quoted


def tracin(
    loss: Loss,
    checkpoints: Iterable[Tree] | PathLike,
    data: Any,
    learning_rates: float | Sequence[float] | Tensor | None = None,
    *,
    adam: bool | None = None,
    batch_size: int | None = None,
    in_axes: Axes = 0,
    within: Mapping[Any, Any] | None = None,
    group: Any = None,
    progress: bool = True,
) -> Fitted:
    """TracIn: the sum over checkpoints of the learning rate times the product of the two gradients.

    `checkpoints` holds one `params` for each, and `learning_rates` then default to 1. If buffers differ
    between checkpoints, fit each with its own loss and `method="dot"`, and join them with `ensemble`.

    With a loss from `from_trainer`, `checkpoints` may be the Trainer's output folder, or some of the
    checkpoint folders in it. Each rate then defaults to the mean since the checkpoint before. Where Adam's
    second moments are stored, the product divides by their root, as Adam's step does. `adam=False` leaves
    them out, and `adam=True` requires them. The other arguments are those of `fit`.

    >>> loss, x = lambda w, x: (x @ w).square().sum() / 2, torch.eye(2)
    >>> fgrad.influence.tracin(loss, [torch.ones(2), 3 * torch.ones(2)], x, [1.0, 0.5]).scores(x[:1])
    tensor([[5.5000, 0.0000]])
    """
    if isinstance(checkpoints, (Mapping, Tensor)):
        raise TypeError(
            f"checkpoints is a list with params for each checkpoint, but got {describe(checkpoints)}."
        )
    dot = functools.partial(
        fit,
        method="dot",
        batch_size=batch_size,
        in_axes=in_axes,
        within=within,
        group=group,
        progress=progress,
    )
    given = iter([checkpoints] if isinstance(checkpoints, (str, os.PathLike)) else checkpoints)
    if (first := next(given, None)) is None:
        raise ValueError("checkpoints is empty. Pass at least one.")
    if not isinstance(first, (str, os.PathLike)):
        if adam:
            raise ValueError("adam=True takes the moments from a Trainer's checkpoint folders. Pass those.")
        fits = [dot(loss, params, data) for params in itertools.chain([first], given)]
        return ensemble(fits, _rates(1.0 if learning_rates is None else learning_rates, len(fits)))
    if not isinstance(loss, TrainerLoss):
        raise TypeError(
            "checkpoints names folders, which tracin reads for a loss from from_trainer. For another loss, "
            "pass a list with params for each checkpoint, such as apply.from_state_dict(folder)[0]."
        )
    folders = find_checkpoints([first, *given])
    if learning_rates is None:
        learning_rates = mean_rates(folders, loss.compute.trainer)
    rates = _rates(learning_rates, len(folders))
    return Traced(
        functools.partial(_member, dot, loss, data, _uses_moments(folders, adam), adam), folders, rates
    )


def _rates(given: Any, count: int) -> list[float]:
    is_one = isinstance(given, numbers.Real) or getattr(given, "ndim", 1) == 0
    return checked_weights([given] * count if is_one else given, count, "checkpoint")


def _uses_moments(folders: Sequence[Checkpoint], adam: bool | None) -> bool:
    lacking = [folder.path.name for folder in folders if not folder.has_optimizer]
    if adam is not False and lacking and (adam or len(lacking) < len(folders)):
        raise ValueError(
            f"There is no optimizer.pt in {quoted(lacking)}, and scores with and without Adam's moments "
            "cannot be added up. Pass adam=False, or leave those out."
        )
    return adam is not False and not lacking


def _member(
    dot: Callable[..., Fitted],
    loss: TrainerLoss,
    data: Any,
    moments: bool,
    adam: bool | None,
    folder: Checkpoint,
) -> Member:
    (member,) = dot(*folder.loss_and_params(loss), data).members
    scales = folder.scales(loss, moments)
    if adam and not any(isinstance(scale, Tensor) for scale in scales.values()):
        raise ValueError(f"{folder.path} was not trained by Adam or AdamW of torch. Leave out adam=True.")
    return member._replace(method=Scaled(member.scored, scales)) if scales else member
