"""A `Curvature` that the user gives to `fit`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from fgrad._dataset import fingerprint, identity
from fgrad._dataset.training import Training
from fgrad.curvature.blocks import Blocks
from fgrad.curvature.matrix import Matrix
from fgrad.curvature.operators import Curvature, matrix_of
from fgrad.tree.display import counted

_PARTS = 4  # of the product, each of which gives a number of the digest


class Given:
    """`blocks` is there for a `Kronecker`, and `matrix` is then what that approximates.

    It `is_own` if it is of the very loss and data that are fitted.
    """

    def __init__(
        self, curvature: Curvature, training: Training, method: str, options: Mapping[str, Any]
    ) -> None:
        matrix = matrix_of(curvature)
        self.blocks = matrix if isinstance(matrix, Blocks) else None
        self.matrix = self.blocks.source if self.blocks else matrix
        if self.blocks and (method not in ("auto", "ekfac") or "samples" in options):
            raise ValueError(
                f'The curvature is {matrix.title()}, which is fitted already. Only method="ekfac" inverts '
                "it. Leave out method and samples, or pass the curvature that it was made from."
            )
        theirs = matrix.training.origin
        if difference := _difference(theirs, training):
            raise ValueError(
                f"The curvature belongs to other parameters than the fit: {difference}. Make it from the "
                'same params, or name it, as in curvature="ggn".'
            )
        if theirs.group.handle is not training.group.handle:
            raise ValueError(
                "The curvature has another process group than the fit. Give both the same group."
            )
        self.is_own = theirs.reads(training.source) and _recipe(theirs) == _recipe(training) is not None

    def describe(self) -> str | None:
        """For reprs, and for an index to know it by. None if `fit` would make the same by its name."""
        theirs = self.matrix.training.origin
        if self.is_own and not self.blocks:
            return None
        what = f"given as {self.blocks.title()}" if self.blocks else "given"
        size = counted(theirs.size, "example")
        return f"{what}, of {size} with digest {_digest(self.blocks or self.matrix)}"


def _digest(matrix: Matrix) -> str:
    """Of what it does to a random vector, which shows its loss, its data and how it was approximated.

    It is counted in coarse steps, so that rounding seldom changes it.
    """
    step = 1e-4 if matrix.space.dtype == torch.float64 else 1e-2
    vector, other = matrix.space.noise(2)
    product = matrix.multiply(vector[None])[0].cpu().double()
    size = product.norm().clamp(min=1e-300)
    parts = (product * other.cpu() / size).tensor_split(_PARTS)
    steps = (torch.stack([size.log(), *map(torch.sum, parts)]) / step).round() + 0.0  # no -0.0
    return fingerprint.of_tensor(steps)[:8]


def _difference(theirs: Training, ours: Training) -> str | None:
    if ours.space.entries:
        return "it is of whole tensors, and within narrows them"
    shapes, weights = (
        map(digest, (theirs, ours)) for digest in (fingerprint.of_selection, fingerprint.of_params)
    )
    return (
        fingerprint.differences("the selected tensors", *shapes)
        or fingerprint.differences("the weights", *weights)
        or (None if theirs.space.specs == ours.space.specs else "the devices differ")
    )


def _recipe(training: Training) -> Any:
    """All that makes the objective but for the examples, or None if not all of it can be compared."""
    found = identity.of_loss(training)
    code = found["reads"]["all"]
    return code and (code, training.in_axes, found["objective"], found["batches"], found["tolerance"])
