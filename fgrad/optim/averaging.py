"""The exponential moving average."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgrad._torch import devices
from fgrad.optim.leaves import Leaves, cast, widened
from fgrad.optim.scalars import Scalar, check, fitted, precise, zero_count
from fgrad.optim.transformations import GradientTransformation, check_state
from fgrad.tree.core import Tree


class EmaState(NamedTuple):
    count: Tensor  # type: ignore[assignment]
    ema: Tree


def ema(
    decay: Scalar, debias: bool = True, accumulator_dtype: torch.dtype | None = None
) -> GradientTransformation:
    """Keep a moving average of the trees that `update` is given: gradients, updates or parameters.

    The average starts at zero, and `t` counts from 1::

        ema = decay * ema + (1 - decay) * g
        u = ema / (1 - decay**t) if debias else ema

    >>> average = fgrad.optim.ema(0.5)
    >>> first, state = average.update(torch.tensor(1.0), average.init(torch.tensor(0.0)))
    >>> first, average.update(torch.tensor(4.0), state)[0]
    (tensor(1.), tensor(3.))

    Args:
        decay: The share of the old average that each step keeps.
        debias: Whether to correct for the start at zero.
        accumulator_dtype: The dtype of the average. The default is that of the parameters, and at least
            float32.

    Returns:
        A :class:`GradientTransformation`.
    """
    check("ema", "at least 0 and below 1", decay=decay)

    def init(params: Tree) -> EmaState:
        weights = Leaves("ema", "params", params).check_trainable()
        return EmaState(zero_count(weights.tensors), weights.zeros(accumulator_dtype))

    def update(grads: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, EmaState]:
        check_state("ema", EmaState, state)
        given = Leaves("ema", "grads", grads).check_trainable()
        held = given.match_state("ema", state.ema)
        count = state.count + 1
        kept = precise(decay, count)
        share = 1 - kept
        new = [
            old + (cast(g, old.dtype) - old) * fitted(share, old)
            for g, old in zip(given.tensors, map(widened, held.tensors), strict=True)
        ]
        total = 1 - kept ** devices.widened(count)
        updates = [mean / fitted(total, mean) if debias else mean.clone() for mean in new]
        return given.rebuild(updates), EmaState(count, held.rebuild(new))

    return GradientTransformation(init, update)
