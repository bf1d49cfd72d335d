"""Finding the model's outputs: each place is tried in turn, and the first that passes the survey counts."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from fgrad.calls.watcher import SMOOTH
from fgrad.curvature.cutter import Passed, Where
from fgrad.curvature.losses import CurvatureError
from fgrad.curvature.outputs import Cutting
from fgrad.curvature.survey import FAILURES, Outputs, survey
from fgrad.data.training import Batch, Training
from fgrad.errors import is_out_of_memory, summary
from fgrad.per_example.values import per_example_values
from fgrad.transforms.reverse import record
from fgrad.tree.core import Tree

_COMPARED = 8  # examples, to tell a penalty


class NoOutputError(CurvatureError):
    """No place has passed, but the loss may well have a Hessian."""


def find_outputs(training: Training) -> Outputs:
    """The same loss and data always give the same outputs. If the loss is flat in them, the width is 0."""
    first: Exception | None = None
    for where in (Where.LOSSES, Where.CONVEX, Where.LOGITS, Where.MODEL, Where.LAYERS):
        cutting = Cutting(training.loss, where)
        try:
            return _surveyed(training, cutting)
        except FAILURES as error:
            if cutting.where is Where.MARKS or is_out_of_memory(error):  # the user's choice is final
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


def _surveyed(training: Training, cutting: Cutting) -> Outputs:
    if penalties := _constant_calls(training, cutting):
        trial = Cutting(training.loss, cutting.where)
        trial.learn((cutting.where, cutting.lessons[1] | {Passed("penalty", site) for site in penalties}))
        with contextlib.suppress(CurvatureError):  # a later example shows that one does see the data
            return survey(training, trial)
    return survey(training, cutting)


def _constant_calls(training: Training, cutting: Cutting) -> list[Hashable]:
    """The sites of calls that get the same operands for several examples, while another call does not.

    Under vmap a penalty shows by operands that are not mapped. That says nothing in the loop, or once Python
    has read the examples, as in `x[i.tolist()]`. Values tell in any case, and the survey checks them all.
    """
    constant: dict[Hashable, list[Tensor]] | None = None
    sites: set[Hashable] = set()

    def compare(leaves: list[Tensor], params: Tree, *batch: Any) -> Tensor:
        nonlocal constant
        cutter, rest = cutting.run(params, batch, leaves)
        sites.update([call.site for call in cutter.calls], [mark.site for mark in cutter.marks])
        constant = {
            site: tensors
            for site, tensors in cutter.doubts.items()
            if constant is None or (site in constant and all(map(torch.equal, tensors, constant[site])))
        }
        return rest

    def run(batch: Batch) -> None:
        def values(leaves: list[Tensor]) -> tuple[Tensor, None]:
            def of_example(*args: Any) -> Tensor:
                return compare(leaves, *args)

            return per_example_values(of_example, training.params, leaves, batch.examples), None

        record(values, training.params.marked, [], lambda *_: None, {SMOOTH})

    run(training.first())
    if constant:
        for batch in training.samples(_COMPARED):
            run(batch)
    return list(constant) if constant and sites - constant.keys() else []
