"""The pass which shows that a loss is nothing but losses on outputs plus a penalty."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgrad._core.plan import UNFUSED
from fgrad._dataset.passes import Batch
from fgrad._dataset.training import Training
from fgrad._factors.leaf import add_up
from fgrad.curvature.errors import CurvatureError, no_output
from fgrad.curvature.outputs.dependence import uses_data
from fgrad.curvature.outputs.detaching import Location
from fgrad.curvature.outputs.head import Head, Splitter
from fgrad.errors import is_out_of_memory
from fgrad.per_example.values import per_example_values
from fgrad.transforms.reverse import Reverse, gradients, record
from fgrad.tree.core import Tree
from fgrad.tree.display import quoted

# Outputs this close count as alike. Erring towards it costs one run of one example.
_ALIKE = 0.02
SAMPLED = 8  # examples, where a few will do


# How a location can fail. What is left in the graph may lack second derivatives, or finite ones.
FAILURES = (CurvatureError, RuntimeError, FloatingPointError)


class Outputs(NamedTuple):
    splitter: Splitter
    width: int  # the most columns that an example has
    is_indefinite: bool  # whether negative curvature in the outputs is left out
    has_penalty: bool
    is_partial: bool  # whether the width is only that of a sample


def validate(training: Training, splitter: Splitter, is_partial: bool = False) -> Outputs:
    """Raises unless the remainder is nothing but a penalty.

    With the outputs held constant, all examples must have the same derivatives along a random direction.
    That shows nothing if their outputs are all alike, as with a single example, so then the data is traced.
    With `is_partial`, it takes only a few examples.
    """
    direction = [stack[0] for stack in training.space.embed(training.space.noise(1))]
    measure = functools.partial(_measure, training, splitter, direction)
    expected, slope_size, has_penalty, _, first_total, _, _ = measure(training.first())
    if not expected.isfinite().all():
        training.of_loss(training.first())  # a gradient that is not finite is the better error
        raise not_smooth(training)
    scale = expected.abs() + torch.stack([slope_size, 0 * slope_size])[:, None]
    tolerance = 64 * torch.finfo(training.space.dtype).eps * scale
    # If an example changes these, the earlier ones were split in another way, and the pass starts again.
    known = splitter.location, set(splitter.roles)
    width, outlier, are_alike, is_indefinite, failure = -1, None, True, False, None
    for batch in training.samples(SAMPLED) if is_partial else training.batches("checking the loss"):
        try:
            found, _, _, widths, totals, are_indefinite, divisors = measure(batch)
            if (splitter.location, splitter.roles) != known:
                break
            if (differs := ~((found - expected).abs() <= tolerance).all(0)).any():
                training.of_loss(batch)
                outlier = batch.start + int(differs.int().argmax())
        except FAILURES as error:  # all ranks have to give this location up together
            if is_out_of_memory(error):
                raise
            failure = error
            break
        are_alike = are_alike and torch.allclose(totals, first_total, rtol=_ALIKE, atol=0)
        width, is_indefinite = max(width, int(widths.max())), is_indefinite or bool(are_indefinite.any())
        if (tally := training.origin.objective.tally) is not None:
            tally[batch.start] = batch.weighed(divisors).sum(0)
        if outlier is not None:
            break
    own = (
        splitter.location,
        splitter.roles,
        width,
        outlier,
        are_alike,
        is_indefinite,
        failure and str(failure),
    )
    locations, roles, all_widths, outliers, alike, indefinite, failures = zip(
        *training.group.gather(own), strict=True
    )
    splitter.location = Location.MARKS if Location.MARKS in locations else splitter.location
    splitter.roles.update(*roles)
    if any(failures):
        raise failure or CurvatureError(next(filter(None, failures)))
    if (splitter.location, splitter.roles) != known:
        return validate(training, splitter, is_partial)
    are_marked = splitter.location is Location.MARKS
    if (width := max(all_widths)) < 0:
        raise _refusal(
            splitter,
            "The loss marks no output that depends on the parameters"
            if are_marked
            else "The loss calls no standard loss of torch, and fgrad finds no other output of the model",
        )
    outlier = min((position for position in outliers if position is not None), default=None)
    if outlier is not None or (all(alike) and uses_data(training, splitter)):
        first, other = training.data.sampling.indices([0, outlier or 0])
        raise _refusal(
            splitter,
            "Part of the loss depends on both the data and the parameters, but not through "
            f"{'the marked outputs' if are_marked else 'a standard loss'}"
            + ("" if outlier is None else f" (it differs between examples {first} and {other})"),
        )
    return Outputs(splitter, width, any(indefinite), has_penalty, is_partial)


def widest(training: Training, splitter: Splitter) -> int:
    """The most columns that an example has. Each rank reads all of them, so no other need be here."""

    def columns(head: Head) -> Tensor:
        return add_up(
            [
                torch.zeros((), dtype=torch.int64, device=training.space.device),
                *(root.columns for root in head.roots()),
            ]
        )

    batches = training.batches("counting the outputs", training.data)
    return max(int(map_heads(training, splitter, batch, columns)[1].max()) for batch in batches)


def _refusal(splitter: Splitter, reason: str) -> CurvatureError:
    if any(role == "transformed" for role, _ in splitter.roles):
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


def map_heads(
    training: Training,
    splitter: Splitter,
    batch: Batch,
    of_head: Callable[[Head], Tree],
    finish: Callable[[Reverse, list[Tensor], Tensor], Any] = lambda *_: None,
) -> tuple[Any, Tree]:
    """`finish(scope, leaves, remainders)` while their graph lasts, and each example's `of_head`, stacked."""

    def of_batch(leaves: list[Tensor]) -> Any:
        def of_example(params: Tree, *example: Any) -> tuple[Tensor, Tree]:
            return splitter(params, example, lambda head: (head.remainder, of_head(head)), leaves)

        return per_example_values(of_example, training.params, leaves, batch.examples)

    _, found, finished = record(of_batch, training.params.marked, [], finish, UNFUSED)
    return finished, found


def _measure(training: Training, splitter: Splitter, direction: list[Tensor], batch: Batch) -> Any:
    """The remainders' two derivatives, (2, B), their gradient's norm, and whether they have one. Then, for
    each example: its width or -1, the size of its outputs, `is_indefinite`, and its divisors."""
    zero = torch.zeros((), dtype=training.space.dtype, device=training.space.device)

    def of_head(head: Head) -> tuple[Tensor | None, ...]:
        head.check()
        if not head.values:
            return zero.long() - 1, zero, head.is_indefinite, head.divisors
        total = add_up(value.detach().nan_to_num(0, 0, 0).abs().sum().to(zero) for value in head.values)
        return add_up(root.columns for root in head.roots()), total, head.is_indefinite, head.divisors

    def along(values: Tensor, leaves: Sequence[Tensor]) -> tuple[Tensor, Tensor, bool]:
        """The derivative of each value, as that of the gradient of their weighted sum by the weights."""
        weights = torch.ones_like(values, requires_grad=True)
        found = gradients(values, leaves, weights, True, True) if values.requires_grad else []
        pairs = [(g, v) for g, v in zip(found, direction, strict=False) if g is not None and g.requires_grad]
        if not pairs:
            return torch.zeros_like(values), zero, False
        [slopes] = gradients([g for g, _ in pairs], [weights], [v for _, v in pairs], True, True)
        size = add_up(g.detach().norm().to(zero) for g, _ in pairs)
        return torch.zeros_like(values) if slopes is None else slopes, size, True

    def finish(scope: Reverse, leaves: list[Tensor], remainders: Tensor) -> tuple[Tensor, Tensor, bool]:
        slopes, size, is_reached = along(remainders, leaves)
        return torch.stack([slopes, along(slopes, leaves)[0]]).detach().to(size), size, is_reached

    return itertools.chain(*map_heads(training, splitter, batch, of_head, finish))
