"""The gradient of a micro-batch with its examples weighted or removed.

Removing an example is calling the loss without it. Weights at the loss's reductions give the same for one
gradient, and have a derivative, so they are used wherever a check against that definition passes.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from fgrad._dataset.objective.gates import Gates
from fgrad.influence.recording.gradients import (
    Context,
    Gradients,
    gradients_of,
    on_rows,
    weighted_loss,
)
from fgrad.influence.recording.replica import Replica
from fgrad.influence.recording.steps import MicroBatch, buffers_of
from fgrad.influence.recording.structure import Structure
from fgrad.influence.recording.weighting import Weighting


class Weighted(NamedTuple):
    gradients: Gradients
    weighting: Weighting
    has_weights: bool  # else examples interact in some other way, and none was weighted


class Removal:
    def __init__(self, replica: Replica) -> None:
        self.replica, self.structure = replica, Structure(replica)

    def weighted(
        self,
        micro: MicroBatch,
        context: Context,
        weights: Tensor,
        statistics: dict[int, Tensor] | None = None,
        splits_tokens: bool = False,
    ) -> Weighted:
        """If the weights require grad, the gradients have a graph, in which nothing is detached."""
        buffers = buffers_of(self.replica.model)
        structure, is_alone = self.structure, len(weights) == 1

        def attempt(has_weights: bool) -> Weighted:
            gates = Gates() if structure.detaches and weights.requires_grad else None
            axes, made = structure.axes if has_weights and not is_alone else {}, []

            def loss() -> Tensor:
                self.replica.load_buffers(buffers)
                made.append(
                    Weighting(weights, axes, structure.is_tiled, dict(statistics or {}), splits_tokens)
                )
                return weighted_loss(self.replica, micro, context, weights, made[-1], gates)

            gradients = gradients_of(self.replica, loss, weights.requires_grad)
            if gates:  # the step's gradient has been taken, and what is detached does depend on the state
                gates.is_open = True
            return Weighted(gradients, made[-1], has_weights)

        found = attempt(is_alone or not structure.is_coupled)
        if found.has_weights and not (is_alone or found.weighting.way <= structure.ways):
            del found
            self.replica.load_buffers(buffers)
            structure.examine(micro)
            found = attempt(not structure.is_coupled)
        if not found.weighting.is_sure:  # in this one batch, whose an entry is
            del found
            found = attempt(False)
        structure.mixes_examples |= found.weighting.mixes_examples
        return found

    def gradients(self, micro: MicroBatch, context: Context, weights: Tensor) -> Gradients:
        """With any weights. If examples interact, a fraction takes that fraction of a removal's change."""
        if not weights.any():
            return {}
        buffers = buffers_of(self.replica.model)
        if (weights == 1).all():
            return gradients_of(self.replica, lambda: self._from(buffers, micro, context))
        # Without draws, removal itself is as cheap, and rests on no check.
        is_plain = (
            not self.structure.has_draws
            and len(weights) > 1
            and bool(((weights == 0) | (weights == 1)).all())
        )
        if (
            not (self.structure.is_coupled or is_plain)
            and (found := self.weighted(micro, context, weights)).has_weights
        ):
            return found.gradients
        self.replica.load_buffers(buffers)
        rows = weights.nonzero()[:, 0].tolist()
        partial = [row for row in rows if weights[row] != 1]
        shares = [1 - float(weights[row]) for row in partial]
        subsets = [[other for other in rows if other != row] for row in partial if len(rows) > 1]
        shares = [*shares[: len(subsets)], 1 - sum(shares)]
        total: dict[Any, Tensor] = {}
        for share, own in zip(shares, on_rows(self.replica, micro, context, [*subsets, rows]), strict=True):
            for key, part in (own | buffers_of(self.replica.model)).items():
                if part.is_floating_point():
                    total[key] = total[key] + share * part if key in total else share * part
        if subsets:
            self.replica.load_buffers({name: total[name] for name in buffers if name in total})
        return {key: part for key, part in total.items() if key not in buffers}

    def _from(self, buffers: dict[str, Tensor], micro: MicroBatch, context: Context) -> Tensor:
        self.replica.load_buffers(buffers)
        return self.replica.loss(micro, context)
