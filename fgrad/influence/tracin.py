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
    """Score training examples by TracIn, from the checkpoints of a run.

    A score is the sum over checkpoints of the learning rate times the product of the query's gradient and the
    example's. If buffers differ between checkpoints, fit each with its own loss and `method="dot"`, and join
    the fits with :func:`ensemble`.

    >>> loss, x = lambda w, x: (x @ w).square().sum() / 2, torch.eye(2)
    >>> fgrad.influence.tracin(loss, [torch.ones(2), 3 * torch.ones(2)], x, [1.0, 0.5]).scores(x[:1])
    tensor([[5.5000, 0.0000]])

    Args:
        loss: `loss(params, *batch)`, as for :func:`fit`.
        checkpoints: A list with the `params` of each checkpoint. With a loss from :func:`from_trainer`, it
            may be the Trainer's output folder, or a list of checkpoint folders.
        data: The training examples, as for `fit`.
        learning_rates: One rate, or one for each checkpoint. The default is 1, and for a folder the mean rate
            since the checkpoint before it.
        adam: Whether to divide the product by `√v + ε`, where `v` is Adam's second moment in a folder's
            `optimizer.pt`. The default does so if it is stored, and `True` requires it.
        batch_size: The number of examples in a batch, as for `fit`.
        in_axes: The axis of the examples in each argument of the loss, as for `fit`.
        within: Restricts the scores to some entries of the parameters, as for `fit`.
        group: A `torch.distributed` process group whose ranks share the work.
        progress: Whether to show progress bars.

    Returns:
        A :class:`Fitted`. One that reads folders has no `save`, since the folders are all that it needs.

    Note:
        These points concern a Trainer's checkpoint folders.

        - They may hold a whole model, its shards or a peft adapter, which the model must have loaded with
          `is_trainable=True`. No code is run from any file.
        - The mean rates follow the Trainer's schedule if that agrees with the stored and logged rates.
          Otherwise they are interpolated between those, which is exact with `logging_steps=1`. After
          `save_total_limit`, the first checkpoint's mean starts at step 0. Groups of parameters keep the
          ratio of their rates. The result's repr lists the rates.
        - `v` is corrected for its bias, and an entry that no step has moved counts for nothing. The tensors
          of `optimizer.pt` have no names, so they are matched in the order of the Trainer's optimizer.
        - Folders whose logs show different runs are refused. So are those in which transformers has split
          tensors, as it does with the experts of Mixtral.
        - Beyond 256 MiB of files, one checkpoint at a time is in memory, and each call reads the folders
          again. An index or an ensemble holds all of them.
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
