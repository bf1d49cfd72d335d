"""Warnings for a loss on which training does something else than descend the mean of its examples' losses."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fgrad.calls.watcher import guarded
from fgrad.errors import tolerating, warn
from fgrad.per_example.examples import Examples
from fgrad.per_example.values import per_example_values
from fgrad.transforms.reverse import differentiate, split_loss

if TYPE_CHECKING:
    from fgrad.data.training import Training

_FEW = 8


def check_objective(training: Training) -> None:
    """On one batch, spread over the data."""
    params, batch = training.params, training.spread()

    def loss(*args: Any) -> Tensor:
        return split_loss(training.loss(*args), False)[0]

    def each(examples: Examples, leaves: list[Tensor]) -> Tensor:
        losses: Tensor = per_example_values(loss, params, leaves, examples)
        return losses

    def together(tensors: list[Tensor]) -> Tensor:
        count, examples = len(params.marked), batch.examples
        return loss(params.like_marked(tensors[:count]), *examples.batch(tensors[count:], rows))

    rows, is_mean = range(batch.examples.size), True
    # A loss may take one example only, as with a key each. A real error comes up again in the first pass.
    with tolerating(), torch.enable_grad():
        whole = guarded(together, [*params.marked, *batch.examples.subset(rows)], set(), refuse_draws=True)
        is_mean = _is_made_of(whole.detach(), each(batch.examples, params.marked).detach(), training)
    if not is_mean:
        warn(
            "The loss of a batch is neither the mean nor the sum of its examples' losses, and the curvature "
            "and the scores are for that mean. Likely causes: class weights, which cancel in the mean of one "
            'example (use reduction="none", then .mean()); a penalty beside a sum; a mean over all tokens; '
            "batch norm in train mode. Write the loss as a mean over the examples."
        )
    if not training.is_low_precision:
        few = training.part(batch, range(min(_FEW, len(rows)))).examples
        check_slope(lambda leaves: each(few, leaves).mean(), params.marked)


def _is_made_of(whole: Tensor, losses: Tensor, training: Training) -> bool:
    """Whether it is their mean, their sum, or the first, as for a loss that is written for one example."""
    tolerance = 0.05 if training.is_low_precision else 1e-3
    whole, losses = whole.double(), losses.double()
    errors = torch.stack([whole - losses.mean(), (whole - losses.sum()) / len(losses), whole - losses[0]])
    return not (errors.abs() > tolerance * losses.abs().mean() + 1e-6).all()


def check_slope(objective: Callable[[list[Tensor]], Tensor], leaves: list[Tensor]) -> None:
    """Warn if the gradient is not the objective's real slope. Then autograd misses how it changes, too."""
    is_off = False
    with tolerating(), torch.enable_grad():
        is_off = _is_off(objective, leaves)
    if is_off:
        warn(
            "The gradient of the loss is not its real slope, as with a target or a weight under detach() or "
            "no_grad(), or a straight-through estimator. Second derivatives hold those parts constant, but "
            "retraining changes them, so the results may be far off. Compare them with real retraining."
        )


def _is_off(objective: Callable[[list[Tensor]], Tensor], leaves: list[Tensor]) -> bool:
    """By differences along the gradient. False also where they cannot tell."""
    loss, _, found = differentiate(lambda given: (objective(given), None), leaves, [], refuse_draws=True)
    grads = [torch.zeros_like(t) if g is None else g.detach() for t, g in zip(leaves, found, strict=True)]
    value, slope, size = float(loss.detach()), _norm(grads), _norm(leaves)
    rounding = 100 * max(torch.finfo(tensor.dtype).eps for tensor in (loss, *leaves))
    if not slope:
        return False
    long = min(0.01 * abs(value) / slope, 0.01 * max(size, 1))  # further, the loss may level off
    short = long / 5
    if short < rounding * size or short * slope < rounding * (abs(value) + 1):
        return False

    def share(distance: float) -> float:
        """Of the change that the gradient predicts."""
        shifted = [leaf + distance / slope * g for leaf, g in zip(leaves, grads, strict=True)]
        moved = guarded(objective, shifted, set(), refuse_draws=True)
        return (float(moved.detach()) - value) / (distance * slope)

    up, down = share(short), share(-short)
    miss = abs((up + down) / 2 - 1)
    if miss < 0.05 or abs(up - down) > miss / 2:  # the two sides of a kink differ
        return False
    return abs(share(long) + share(-long) - up - down) / 2 < 0.01  # else it is curvature


def _norm(tensors: list[Tensor]) -> float:
    return math.hypot(*(float(tensor.detach().norm()) for tensor in tensors))
