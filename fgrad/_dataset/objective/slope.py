"""Refusing a loss whose gradient is not its slope. Second derivatives then miss how the gradient changes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from fgrad._core.driver import guarded
from fgrad._dataset.objective.gates import Gates
from fgrad._factors.terms import wide
from fgrad.errors import tolerating
from fgrad.transforms.reverse import differentiate

# From the parameters to a loss, with its user's code inside the gates.
Objective = Callable[[list[Tensor], Gates], Tensor]


def check_slope(
    objective: Objective, leaves: list[Tensor], is_precise: bool, follows_gates: bool, remedy: str
) -> None:
    """With `follows_gates`, what is detached is no fault. Without `is_precise`, differences cannot tell."""
    is_off = False
    with tolerating(), torch.enable_grad():
        gates = Gates()
        value, grads = _value_and_gradient(objective, leaves, gates)
        if gates.is_used:
            gates.is_open = True
            closed, grads = grads, _value_and_gradient(objective, leaves, gates)[1]
            change = norm([a - b for a, b in zip(closed, grads, strict=True)])
            is_off = not follows_gates and change > (0.01 if is_precise else 0.1) * norm(grads)
        if is_precise and not is_off:
            moved = functools.partial(guarded, lambda given: objective(given, gates), refuse_draws=True)
            is_off = is_not_slope(moved, leaves, value, grads)
    if is_off:
        causes = "" if follows_gates else "a target or a weight under detach() or no_grad(), "
        raise ValueError(
            f"The gradient of the loss is not its real slope, as with {causes}a value that passes through "
            ".item() or NumPy, or a backward that is not the derivative. Second derivatives would hold "
            f"constant what retraining changes. {remedy}"
        )


def _value_and_gradient(
    objective: Objective, leaves: list[Tensor], gates: Gates
) -> tuple[Tensor, list[Tensor]]:
    loss, _, found = differentiate(
        lambda given: (objective(given, gates), None), leaves, [], refuse_draws=True
    )
    return loss, [
        torch.zeros_like(t) if g is None else g.detach() for t, g in zip(leaves, found, strict=True)
    ]


def is_not_slope(
    objective: Callable[[list[Tensor]], Tensor], leaves: list[Tensor], loss: Tensor, grads: list[Tensor]
) -> bool:
    """By differences along the gradient. False also where they cannot tell."""
    value, slope, size = float(loss.detach()), norm(grads), norm(leaves)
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
        return (float(objective(shifted).detach()) - value) / (distance * slope)

    up, down = share(short), share(-short)
    miss = abs((up + down) / 2 - 1)
    if miss < 0.05 or abs(up - down) > miss / 2:  # the two sides of a kink differ
        return False
    return abs(share(long) + share(-long) - up - down) / 2 < 0.01  # else it is curvature


def norm(tensors: Iterable[Tensor | None]) -> float:
    return math.hypot(*(float(wide(tensor.detach()).norm()) for tensor in tensors if tensor is not None))
