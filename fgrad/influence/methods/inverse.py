"""What the methods that invert a curvature have in common."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from fgrad._dataset.gradients import Gradients
from fgrad._dataset.training import Training
from fgrad._torch import devices
from fgrad.curvature.blocks import Blocks, fit_blocks
from fgrad.curvature.errors import not_positive
from fgrad.curvature.matrix import Matrix
from fgrad.curvature.squares import SumOfSquares
from fgrad.influence.methods.base import Embed, Method, State


class Inverse(Method):
    """Scores are `g_q · (H + λI)⁻¹ g_i / N`, or an approximation of that."""

    COPIES = 2
    TAKES_HESSIAN: ClassVar[bool] = True
    TAKES_INTERACTION: ClassVar[bool] = True
    # Whether it stays accurate in directions that are far flatter than the sharpest, with next to no damping.
    RESOLVES_FLAT: ClassVar[bool] = False

    # Whether its state is all that it needs, so that it can be stored without the curvature's data.
    STANDS_ALONE: ClassVar[bool] = False

    def __init__(self, training: Training, matrix: Matrix, options: Mapping[str, Any]) -> None:
        """`training` has the N of the unit. The matrix may be of other data."""
        super().__init__(training, options)
        if not (self.TAKES_HESSIAN or isinstance(matrix, SumOfSquares)):
            raise ValueError(
                f'method="{self.NAME}" needs a sum of squares, which the Hessian is not. Use "exact", "cg", '
                '"lissa" or "arnoldi", or curvature="ggn".'
            )
        if not self.takes(matrix):
            raise ValueError(
                f'method="{self.NAME}" needs a curvature for each example, but in this loss the examples of '
                'a batch interact. Use "exact", "ekfac" or "cg", or curvature="empirical_fisher".'
            )
        self.matrix, self.damping = matrix, 0.0
        self.given: str | None = None  # describes the user's curvature, unless `fit` would make the same

    @classmethod
    def takes(cls, matrix: Matrix) -> bool:
        return (cls.TAKES_HESSIAN or isinstance(matrix, SumOfSquares)) and (
            cls.TAKES_INTERACTION or not matrix.is_by_batch
        )

    @property
    def squares(self) -> SumOfSquares:
        assert isinstance(self.matrix, SumOfSquares)
        return self.matrix

    def largest(self) -> float:
        """About the largest eigenvalue of what is inverted."""
        return self.matrix.largest

    def usual_damping(self, largest: float) -> float:
        """Away from a minimum. The sharpest direction bounds the learning rate."""
        return 0.01 * largest

    def least_damping(self) -> float:
        """Below this share of `largest()`, rounding would pass for curvature."""
        return 30 * torch.finfo(self.space.dtype).eps ** 2

    @functools.cached_property
    def example(self) -> Gradients:
        """The gradient of one, whose terms show what the others will cost."""
        return self.matrix.training.of_loss(self.matrix.training.first())

    @functools.cached_property
    def blocks(self) -> Blocks:
        """EK-FAC of the curvature, which must be a sum of squares."""
        return fit_blocks(self.squares)

    def portable_state(self) -> State:
        if self.given and not self.STANDS_ALONE:
            raise ValueError(
                f'method="{self.NAME}" cannot be saved or indexed with a curvature of other data or another '
                'loss, since loading has only the fit\'s own. Fit with method="ekfac" or "arnoldi".'
            )
        return self.state

    def restored(self, state: State, damping: float) -> Self:
        """With the `portable_state` of another fit like this one, and nothing cached from its own."""
        other = copy.copy(self)
        other.state, other.damping = state, damping
        for name in vars(self):
            if isinstance(getattr(type(self), name, None), functools.cached_property):
                delattr(other, name)
        return other

    def weights(self, batch: Gradients) -> float:
        return 1 / self.training.size

    def settings(self) -> list[str]:
        curvature = self.matrix.title() + (f" ({self.given})" if self.given else "")
        return [f"curvature={curvature}", f"damping={self.damping:.3g}", *super().settings()]

    def shifts(self) -> list[float]:
        """For each leaf, the damping plus the curvature of weight decay."""
        multiples = self.squares.penalty.multiples
        if multiples is None:
            raise ValueError(
                f'method="{self.NAME}" can include plain weight decay, but the loss has another penalty. '
                'Use "ekfac" or "cg".'
            )
        if min(multiples) + self.damping <= 0:
            raise not_positive()
        return [multiple + self.damping for multiple in multiples]


def cholesky(matrix: Tensor, shift: float) -> Tensor:
    """Of `matrix + shift * I`, in float64. It may overwrite `matrix`."""
    eps = torch.finfo(matrix.dtype).eps
    noise = eps * float(matrix.diagonal().abs().max())
    matrix = devices.widened(matrix)
    diagonal = matrix.diagonal().clone()
    # A shift below the rounding of the large entries cannot keep a singular matrix positive. So each entry
    # of the diagonal also gets its own rounding, which leaves the small ones as they are.
    for jitter in (2, 16, 128) if 0 < shift < 16 * noise else (0,):
        matrix.diagonal().copy_(diagonal * (1 + jitter * eps) + shift)
        factor: Tensor
        factor, failure = torch.linalg.cholesky_ex(matrix)
        # A singular matrix can pass by rounding, and would then give scores that are all noise.
        if not failure and factor.diagonal().square().min() > min(64 * noise, shift / 2 or torch.inf):
            return factor
    raise not_positive()


def half_solved(factor: Tensor, rows: Tensor) -> Tensor:
    """(Q, n) -> (Q, n): times the inverse of the factor alone."""
    half: Tensor = torch.linalg.solve_triangular(factor, devices.widened(rows.T), upper=False)
    return half.T.to(rows)


def solved(factor: Tensor, rows: Tensor) -> Tensor:
    """(Q, n) -> (Q, n). `cholesky_solve` would copy the factor."""
    half = torch.linalg.solve_triangular(factor, devices.widened(rows.T), upper=False)
    found: Tensor = torch.linalg.solve_triangular(factor.T, half, upper=True)
    return found.T.to(rows)


def in_pieces(embed: Embed) -> Embed:
    """For an embedding that builds whole gradients."""
    return lambda batch: torch.cat([embed(part) for part in batch.split(2**24 // max(batch.space.size, 1))])
