"""A training example's score, split over the predictions in its loss."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad._dataset.passes import Batch
from fgrad._dataset.training import Training
from fgrad.curvature.errors import CurvatureError
from fgrad.curvature.outputs.head import Head
from fgrad.curvature.outputs.search import find_outputs
from fgrad.curvature.products import Activations, for_each
from fgrad.transforms.linear import linearized, pull_back


class Tokens:
    """Of the examples in `training`."""

    def __init__(self, training: Training) -> None:
        if training.objective.depends_on_batches:
            raise CurvatureError(
                "token_scores cannot split this loss, since the examples of a batch interact in it."
            )
        self._training = training = training.objective.curved(training)
        try:
            self._splitter = find_outputs(training).splitter
        except CurvatureError as error:
            raise CurvatureError(
                f"token_scores cannot split this loss. {str(error).partition('. ')[0]}. Mark the "
                "model's outputs with fgrad.curvature.output(...)."
            ) from None

    def products(self, batch: Batch, vectors: Tensor) -> Tensor:
        """(Q, P) -> (Q, B, T): the derivative of each prediction's part of the loss along each vector."""
        training, leaves = self._training, self._training.params.marked
        counting = Activations(self._count, training, batch)
        length = int(pull_back(lambda given: (counting.values(given), None), leaves, [])[0].max())
        parts = Activations(functools.partial(self._parts, length), training, batch)
        push = linearized(lambda given: (parts.values(given), None), leaves, [])[2]
        return torch.cat(
            [for_each(push, training.space.embed(group))[0] for group in parts.in_groups(vectors)]
        )

    def _count(self, params: Any, *batch: Any) -> Tensor:
        return torch.tensor(len(self._splitter(params, batch, Head.parts)), device="cpu")

    def _parts(self, length: int, params: Any, *batch: Any) -> Tensor:
        parts = self._splitter(params, batch, Head.parts)
        return F.pad(parts, (0, length - len(parts)))
