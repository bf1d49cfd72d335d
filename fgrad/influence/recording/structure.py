"""Whether weights at the reductions of a loss do what removing examples does, as real batches show."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fgrad._dataset.objective.gates import Gates
from fgrad._dataset.objective.slope import is_not_slope, norm
from fgrad._factors.terms import wide
from fgrad._torch.training import without_hooks
from fgrad.errors import tolerating
from fgrad.influence.recording.draws import Draws
from fgrad.influence.recording.gradients import (
    Gradients,
    Whole,
    gradients_of,
    on_rows,
    weighted_loss,
)
from fgrad.influence.recording.replica import Replica
from fgrad.influence.recording.sites import Axes, Axis, Survey, find_axes
from fgrad.influence.recording.steps import MicroBatch, buffers_of
from fgrad.influence.recording.weighting import Weighting


class Structure:
    """What has been found out about the loss so far."""

    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.axes: Axes = {}
        self.ways: set[Hashable] = set()  # through the loss, that were examined
        self.is_coupled = False  # whether the loss must be run again without each example
        self.lacks_slope = False  # whether the gradient of the loss is not its real slope
        self.mixes_examples = self.has_draws = self.detaches = self.is_tiled = self._is_confirmed = False

    def examine(self, micro: MicroBatch) -> None:
        """Finds where this batch's examples meet, and whether weights there do what removal does."""
        buffers, size = buffers_of(self.replica.model), micro.batch.size
        rows = list(range(size))
        parts = [rows[::2], rows[1::2]] if size > 3 else [[r for r in rows if r != gone] for gone in rows]
        (survey := Survey()).around(functools.partial(self.replica.loss, micro, micro.context))
        # On a way that is known, only the numbers can differ, and a half of the batch shows that.
        is_new = not survey.way <= self.ways
        if is_new:
            try:
                with without_hooks(self.replica.parameters):
                    self._check_slope(micro, buffers)
            except RuntimeError:  # which comes up again on the way back. A rerun needs no gates
                self.detaches = True
        if size > 1 and not self.is_coupled:
            self.is_coupled = True
            with tolerating():  # an error of the loss comes up again where examples are removed
                if is_new:
                    self._survey(micro, survey, parts)
                self.is_coupled = not self._holds(micro, parts if is_new else parts[:1], buffers, is_new)
        self.replica.load_buffers(buffers)

    def _survey(self, micro: MicroBatch, whole: Survey, parts: list[list[int]]) -> None:
        surveys = [(micro.batch.size, whole)]
        for rows in parts:
            (survey := Survey()).around(functools.partial(self.replica.loss, micro, micro.context, rows))
            surveys.append((len(rows), survey))
        self.ways |= surveys[0][1].way
        for site, axes in find_axes(surveys).items():  # what is fixed on one batch may be so by chance
            known = self.axes.get(site, axes)
            self.axes[site] = tuple(
                old if new is Axis.FIXED else new for old, new in zip(known, axes, strict=True)
            )

    def _holds(
        self, micro: MicroBatch, parts: list[list[int]], buffers: dict[str, Tensor], is_new: bool
    ) -> bool:
        is_double = self.replica.dtype == torch.float64
        tolerance = 0.1 if self.replica.is_low_precision else 1e-5 if is_double else 2e-3
        if not is_double and self.replica.device.type != "cpu":  # convolutions may round to TF32
            tolerance = max(tolerance, 0.02)
        ones = torch.ones(micro.batch.size, dtype=self.replica.dtype, device=self.replica.device)
        masks = [
            torch.zeros_like(ones).index_fill(0, torch.tensor(rows, device=ones.device), 1) for rows in parts
        ]

        def value(weights: Tensor, gates: Gates | None = None) -> Tensor:
            self.replica.load_buffers(buffers)
            weighting = Weighting(weights, self.axes, self.is_tiled)
            loss = weighted_loss(self.replica, micro, micro.context, weights, weighting, gates)
            self.mixes_examples |= weighting.mixes_examples
            return loss

        def with_buffers(gradients: Gradients) -> tuple[Gradients, dict[Any, Tensor]]:
            """And what the run changed in them."""
            now = buffers_of(self.replica.model)
            floats = (
                name
                for name, old in buffers.items()
                if old.is_floating_point() and now[name].shape == old.shape
            )
            return gradients, {name: (now[name] - buffers[name]).nan_to_num(0, 0, 0) for name in floats}

        self.replica.load_buffers(buffers)
        truths = list(
            map(with_buffers, on_rows(self.replica, micro, micro.context, parts, draws := Draws(len(ones))))
        )
        self.has_draws |= bool(draws.kept)
        for is_tiled in (self.is_tiled, not self.is_tiled)[: 1 if self._is_confirmed else 2]:
            self.is_tiled = is_tiled
            found = (
                with_buffers(gradients_of(self.replica, functools.partial(value, mask))) for mask in masks
            )
            pairs = (
                pair
                for ours, truth in zip(found, truths, strict=True)
                for pair in zip(ours, truth, strict=True)
            )
            if all(_are_close(ours, truth, tolerance) for ours, truth in pairs):
                self._is_confirmed = True
                return (
                    not is_new or self.replica.is_low_precision or self._has_slope_by_weights(value, masks[0])
                )
        return False

    def _has_slope_by_weights(self, value: Callable[..., Tensor], mask: Tensor) -> bool:
        """A count that passes through Python is right at 0 and 1, and has no derivative."""
        gates, step = Gates(), 0.02 * mask
        gates.is_open = True
        loss = value(weights := torch.ones_like(mask).requires_grad_(), gates)
        self.detaches |= gates.is_used
        if not loss.requires_grad:
            return False
        [slope] = torch.autograd.grad(loss, weights, allow_unused=True, materialize_grads=True)
        change = float((value(1 + step) - value(1 - step)).detach()) / 2
        scale = float(slope.abs() @ step)
        return abs(change - float(slope @ step)) <= 0.05 * scale + 1e-5 * abs(float(loss.detach()))

    def _check_slope(self, micro: MicroBatch, buffers: dict[str, Tensor]) -> None:
        """Also finds whether the loss detaches anything."""
        replica, gates = self.replica, Gates()
        gates.is_open = True
        values: list[Tensor] = []

        def loss() -> Tensor:
            replica.load_buffers(buffers)
            values.append(Whole().around(lambda: gates.around(replica.loss, micro, micro.context)))
            return values[-1]

        def at(tensors: Sequence[Tensor]) -> Tensor:
            with torch.no_grad():
                for number, tensor in zip(gradients, tensors, strict=True):
                    replica.parameters[number].copy_(tensor)
            replica.load_buffers(buffers)
            return replica.loss(micro, micro.context)

        gradients = gradients_of(self.replica, loss)
        self.detaches |= gates.is_used
        if replica.is_low_precision or not gradients or self.ways:
            return
        leaves = [replica.parameters[number].detach().clone() for number in gradients]
        try:
            self.lacks_slope = is_not_slope(at, leaves, values[-1], list(gradients.values()))
        finally:
            with torch.no_grad():
                for number, leaf in zip(gradients, leaves, strict=True):
                    replica.parameters[number].copy_(leaf)


def _are_close(ours: dict[Any, Tensor], truth: dict[Any, Tensor], tolerance: float) -> bool:
    misses = [
        wide(ours[n]) - truth[n] if n in ours and n in truth else (ours | truth)[n] for n in ours | truth
    ]
    miss = norm(misses)
    return math.isfinite(miss) and miss <= tolerance * norm(truth.values())
