"""Finding the model's outputs: each location is tried in turn, and the first that is valid counts."""

from __future__ import annotations

import contextlib

import torch
from torch import Tensor

from fgrad._dataset.training import Training
from fgrad.curvature.errors import CurvatureError, NoOutputError
from fgrad.curvature.outputs.detaching import Location, Site
from fgrad.curvature.outputs.head import Head, Splitter
from fgrad.curvature.outputs.validation import FAILURES, SAMPLED, Outputs, map_heads, validate
from fgrad.errors import is_out_of_memory, summary

# Up to this width, methods use every column, and so need to know the widest example.
NARROW = 100


def find_outputs(training: Training) -> Outputs:
    """The same loss and data always give the same outputs. If the loss is flat in them, the width is 0."""
    if training.origin.objective.is_one_call:  # then no example can have anything else
        with contextlib.suppress(CurvatureError, FloatingPointError):
            if (found := validate(training, Splitter(training, Location.LOSSES), True)).width > NARROW:
                return found
    first: Exception | None = None
    for location in (Location.LOSSES, Location.CONVEX, Location.LOGITS, Location.MODEL, Location.LAYERS):
        splitter = Splitter(training, location)
        try:
            return _validated(training, splitter)
        except FAILURES as error:
            if splitter.location is Location.MARKS or is_out_of_memory(error):  # the user's choice is final
                raise
            first = first or error
    if isinstance(first, CurvatureError):
        raise NoOutputError(str(first)) from None
    training.of_loss(training.first())  # a gradient that fails too is the better error
    if isinstance(first, RuntimeError):
        raise CurvatureError(
            f"The second derivatives of the loss fail ({summary(first)}). Pass "
            'curvature="empirical_fisher", which takes only first ones.'
        ) from first
    assert first is not None
    raise first


def _validated(training: Training, splitter: Splitter) -> Outputs:
    if penalties := _constant_calls(training, splitter):
        trial = Splitter(training, splitter.location)
        trial.roles = splitter.roles | {("penalty", site) for site in penalties}
        with contextlib.suppress(CurvatureError):  # a later example shows that one does see the data
            return validate(training, trial)
    return validate(training, splitter)


def _constant_calls(training: Training, splitter: Splitter) -> list[Site]:
    """The sites of calls that get the same operands for several examples, while another call does not.

    Under vmap a penalty shows by operands that are not mapped. That says nothing in the loop, or once Python
    has read the examples, as in `x[i.tolist()]`. Values tell in any case, and validation checks them all.
    """
    constant: dict[Site, list[Tensor]] | None = None
    sites: set[Site] = set()

    def compare(head: Head) -> None:
        nonlocal constant
        sites.update(each.site for each in head.detacher.detached)
        constant = {
            site: tensors
            for site, tensors in head.detacher.undecided.items()
            if constant is None or (site in constant and all(map(torch.equal, tensors, constant[site])))
        }

    map_heads(training, splitter, training.first(), compare)
    if constant:
        for batch in training.samples(SAMPLED):
            map_heads(training, splitter, batch, compare)
    return list(constant) if constant and sites - constant.keys() else []
