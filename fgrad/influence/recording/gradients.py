"""The gradient of a micro-batch on the replica: with weights, or on some of its rows."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fgrad._core.interceptor import Interceptor
from fgrad._core.plan import EMPTY, UNFUSED
from fgrad._dataset.objective.gates import Gates
from fgrad.influence.recording.draws import Attention, Draws
from fgrad.influence.recording.replica import Replica
from fgrad.influence.recording.steps import MicroBatch, buffers_of
from fgrad.influence.recording.weighting import Weighting
from fgrad.influence.twice import twice_differentiable
from fgrad.transforms.reverse import record

LOWER_SCALES = 1, 2**-5, 2**-12

Gradients = dict[int, Tensor]  # by parameter
Context = dict[str, Any]


class Whole(Interceptor):
    """Switches activation checkpoints off."""

    keeps_tensors = True


def weighted_loss(
    replica: Replica,
    micro: MicroBatch,
    context: Context,
    weights: Tensor,
    weighting: Weighting,
    gates: Gates | None,
) -> Tensor:
    run = functools.partial(weighting.around, lambda: replica.loss(micro, context))
    run = functools.partial(Attention().around, run) if replica.device.type != "cpu" else run
    value: Tensor = gates.around(run) if gates else run()
    return value * weights[0] if len(weights) == 1 else value  # a lone example has no others to take over


def gradients_of(replica: Replica, loss: Callable[[], Tensor], has_graph: bool = False) -> Gradients:
    tracked = {n: p for n, p in enumerate(replica.parameters) if p.requires_grad}

    def finish(scope: Any, _: Any, value: Tensor) -> Gradients:
        found = scope.gradients(value, list(tracked.values())) if value.requires_grad else []
        return {number: g for number, g in zip(tracked, found, strict=False) if g is not None}

    def at(scale: float) -> Gradients:
        run = functools.partial(twice_differentiable, loss) if has_graph else loss
        with torch.set_grad_enabled(has_graph):
            found = record(lambda _: (run() * scale, None), [], [], finish, UNFUSED if has_graph else EMPTY)[
                2
            ]
            return found if scale == 1 else {number: g / scale for number, g in found.items()}

    # A GradScaler keeps the recorded gradient just below overflow, which leaves no room for other weights.
    for scale in LOWER_SCALES if replica.is_low_precision else ():
        if are_finite(found := at(scale)):
            return found
    return at(1)


def are_finite(gradients: dict[Any, Tensor]) -> bool:
    return all(g.isfinite().all() for g in gradients.values())


def on_rows(
    replica: Replica,
    micro: MicroBatch,
    context: Context,
    subsets: Sequence[list[int]],
    draws: Draws | None = None,
) -> Iterator[Gradients]:
    """The gradients on each subset in turn, with the draws that its rows have in the batch."""
    buffers, pinned = buffers_of(replica.model), draws or Draws(micro.batch.size)

    def loss(rows: list[int] | None) -> Tensor:
        replica.load_buffers(buffers)
        return Whole().around(lambda: pinned.around(lambda: replica.loss(micro, context, rows), rows))

    loss(None)
    for rows in subsets:
        found = gradients_of(replica, functools.partial(loss, rows))
        # 0/0, as when the only event of a batch is gone
        yield found if are_finite(found) else {}
