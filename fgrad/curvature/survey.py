"""The first pass, which shows that a loss is nothing but losses on outputs plus a penalty."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgrad.calls.watcher import SMOOTH
from fgrad.curvature.cutter import Where
from fgrad.curvature.losses import CurvatureError, no_output
from fgrad.curvature.outputs import Cut, Cutting
from fgrad.curvature.remainder import uses_data
from fgrad.data.training import Batch, Training
from fgrad.errors import is_out_of_memory
from fgrad.per_example.leaf import add_up
from fgrad.per_example.values import per_example_values
from fgrad.transforms.reverse import Reverse, gradients, record
from fgrad.tree.core import Tree
from fgrad.tree.display import quoted

# Outputs this close count as alike. Erring towards it costs one run of one example.
_ALIKE = 0.02


# How a way of cutting can fail. What is left uncut may lack second derivatives, or finite ones.
FAILURES = (CurvatureError, RuntimeError, FloatingPointError)


class Outputs(NamedTuple):
    cutting: Cutting
    width: int  # the most columns that an example has
    is_bent: bool  # whether negative curvature in the outputs is left out


def survey(training: Training, cutting: Cutting) -> Outputs:
    """Raises unless the cuts leave nothing but a penalty.

    With the outputs held constant, all examples must have the same derivatives along a random direction.
    That shows nothing if their outputs are all alike, as with a single example, so then the data is traced.
    """
    probe = _Probe(training, cutting)
    expected, _, first_total, _, slope_size = probe(training.first())
    if not expected.isfinite().all():
        training.of_loss(training.first())  # a gradient that is not finite is the better error
        raise not_smooth(training)
    scale = expected.abs() + torch.stack([slope_size, 0 * slope_size])[:, None]
    tolerance = 64 * torch.finfo(training.space.dtype).eps * scale
    lessons, width, stray, are_alike = cutting.lessons, -1, None, True
    is_bent, failure = False, None
    for batch in training.batches("checking the loss"):
        try:
            found, widths, totals, are_bent, _ = probe(batch)
            is_stray = ~((found - expected).abs() <= tolerance).all(0)
            if cutting.lessons == lessons and is_stray.any():
                training.of_loss(batch)
                stray = batch.start + int(is_stray.int().argmax())
        except FAILURES as error:  # all ranks have to give this way up together
            if is_out_of_memory(error):
                raise
            failure = error
            break
        are_alike = are_alike and torch.allclose(totals, first_total, rtol=_ALIKE, atol=0)
        width, is_bent = max(width, int(widths.max())), is_bent or bool(are_bent.any())
        if stray is not None or cutting.lessons != lessons:
            break
    own = cutting.lessons, width, stray, are_alike, is_bent, failure and str(failure)
    taught, all_widths, all_strays, alike, bent, failures = zip(*training.group.gather(own), strict=True)
    for theirs in taught:
        cutting.learn(theirs)
    if any(failures):
        raise failure or CurvatureError(next(filter(None, failures)))
    if cutting.lessons != lessons:
        return survey(training, cutting)
    by_name = cutting.where is Where.MARKS
    if (width := max(all_widths)) < 0:
        raise _refusal(
            cutting,
            "The loss marks no output that depends on the parameters"
            if by_name
            else "The loss calls no standard loss of torch, and fgrad finds no other output of the model",
        )
    strays = [stray for stray in all_strays if stray is not None]
    if strays or (all(alike) and uses_data(training, cutting)):
        first, other = training.data.sampling.indices([0, min(strays, default=0)])
        raise _refusal(
            cutting,
            "Part of the loss depends on both the data and the parameters, but not through "
            f"{'the marked outputs' if by_name else 'a standard loss'}"
            + (f" (it differs between examples {first} and {other})" if strays else ""),
        )
    return Outputs(cutting, width, any(bent))


def _refusal(cutting: Cutting, reason: str) -> CurvatureError:
    if cutting.passed_a_transform:
        reason += (
            ". A standard loss or mark does not count where the loss differentiates by itself through it, or "
            "inside torch.vmap: take such derivatives before marking, and map with fgrad.vmap"
        )
    return no_output(reason)


def not_smooth(training: Training) -> FloatingPointError:
    zero = [name for name, t in zip(training.space.names, training.params.marked, strict=True) if not t.any()]
    return FloatingPointError(
        "A penalty in the loss has no finite second derivative, as with a norm at zero"
        f"{f' ({quoted(zero)} is all zero)' if zero else ''}. Write weight decay as .square().sum()."
    )


class _Probe:
    def __init__(self, training: Training, cutting: Cutting) -> None:
        self._params, self._space, self._cutting = training.params, training.space, cutting
        self._direction = [stack[0] for stack in self._space.embed(self._space.noise(1))]

    def __call__(self, batch: Batch) -> tuple[Tensor, ...]:
        """Two derivatives, (2, B); the widths, or -1; the outputs' sizes; `is_bent`; the gradient's norm."""

        def of_batch(leaves: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            of_example = functools.partial(self._of_example, leaves)
            rests, *others = per_example_values(of_example, self._params, leaves, batch.examples)
            return rests, others

        def finish(scope: Reverse, leaves: list[Tensor], rests: Tensor) -> tuple[Tensor, Tensor]:
            slopes, size = self._along(rests, leaves)
            return torch.stack([slopes, self._along(slopes, leaves)[0]]).detach().to(size), size

        _, others, (found, size) = record(of_batch, self._params.marked, [], finish, {SMOOTH})
        return found, *others, size

    def _of_example(self, leaves: list[Tensor], params: Tree, *batch: Any) -> tuple[Tensor, ...]:
        def findings(cut: Cut) -> tuple[Tensor, ...]:
            zero = torch.zeros((), dtype=self._space.dtype.to_real(), device=self._space.device)
            if cut.is_empty:
                return cut.rest, zero.long() - 1, zero, cut.is_bent
            total = add_up(value.detach().nan_to_num(0, 0, 0).abs().sum().to(zero) for value in cut.values)
            return cut.rest, add_up(root.columns for root in cut.roots()), total, cut.is_bent

        return self._cutting(params, batch, findings, checked=leaves)

    def _along(self, values: Tensor, leaves: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The derivative of each value, as that of the gradient of their weighted sum by the weights."""
        weights = torch.ones_like(values, requires_grad=True)
        found = gradients(values, leaves, weights, True, True) if values.requires_grad else []
        pairs = [
            (g, v) for g, v in zip(found, self._direction, strict=False) if g is not None and g.requires_grad
        ]
        size = torch.zeros((), dtype=self._space.dtype, device=self._space.device)
        size = size + sum(g.detach().norm().to(size) for g, _ in pairs)
        slopes = (
            gradients([g for g, _ in pairs], [weights], [v for _, v in pairs], True, True)[0]
            if pairs
            else None
        )
        return torch.zeros_like(values) if slopes is None else slopes, size
