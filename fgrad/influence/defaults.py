"""What "auto" means for the curvature, the method and the damping. All look at the training data alone."""

from __future__ import annotations

import torch
from torch import Tensor

from fgrad.curvature.eigen import top_eigenpairs
from fgrad.curvature.finding import leaves_the_hessian
from fgrad.curvature.gauss_newton import GaussNewton
from fgrad.curvature.losses import CurvatureError
from fgrad.curvature.operators import Curvature, Hessian, SumOfSquares
from fgrad.data.gradients import Gradients
from fgrad.data.training import Training
from fgrad.influence.methods import Inverse
from fgrad.influence.methods.blockwise import Ekfac
from fgrad.influence.methods.direct import Exact, Trak
from fgrad.influence.methods.iterative import ConjugateGradients

_LEAST_SHARE = 1e-3
_NORMS_TAKEN = 512  # only their order of magnitude matters
# What a method that factors a matrix may cost. Fixed numbers, so that every machine chooses alike.
_MAX_SIDE = 4096
_MAX_MULTIPLICATIONS = 5e11
_MAX_BYTES = 2**32


def choose_curvature(training: Training, kind: type[Inverse] | None) -> Curvature:
    """The Gauss-Newton matrix, unless it cannot be found, or the Hessian is as cheap and more faithful."""
    matrix = GaussNewton(training)
    try:
        matrix._check_loss()
    except CurvatureError as error:
        if not leaves_the_hessian(error):
            raise
        if kind is None or kind.TAKES_HESSIAN:
            return Hessian(training)
        raise CurvatureError(
            f'method="{kind.NAME}" needs a sum of squares, and this loss has only a Hessian, which "exact", '
            f'"cg", "lissa" and "arnoldi" take. {error}'
        ) from None
    is_small = training.space.size <= _MAX_SIDE // 2
    if is_small and (kind is None or kind.TAKES_HESSIAN) and matrix._misses_the_hessian():
        return Hessian(training)
    return matrix


def choose_damping(method: Inverse) -> float:
    """A share of the largest eigenvalue, and less where training has reached a minimum.

    The sharpest direction bounds the learning rate. Far flatter ones have then not converged, so retraining
    moves them less than the formula says. At a true minimum the formula holds as it is.
    """
    matrix, space = method.matrix, method.space
    unsettled = _unsettled(method.training)
    shift = 0.0
    if not isinstance(matrix, SumOfSquares) or min(matrix._penalty.multiples or [-1]) < 0:
        indefinite = matrix._penalty.multiply if isinstance(matrix, SumOfSquares) else matrix._multiply
        lowest = top_eigenpairs(lambda vectors: -indefinite(vectors), space, 1, 0.003, 200)
        shift = 1.5 * max(float(lowest.values[0]), 0.0)
    share = method.DAMPING_SHARE * min(max(4 * unsettled, _LEAST_SHARE), 1.0)
    return (shift + share * abs(method.largest())) or 1.0


def _unsettled(training: Training) -> float:
    """About 1 if the examples' gradients are independent draws around zero, and 0 if they cancel."""
    origin, space = training.origin, training.space

    def sums(batch: Gradients) -> Tensor:
        count = min(max(_NORMS_TAKEN - batch.start, 0), batch.size)
        squares = batch[0:count].square_norms.sum() if count else space.outlines[0].zeros()
        return torch.cat([batch.sum()[0], squares.reshape(1)])

    found = training.total(map(sums, training.gradients()), space.size + 1)
    total, squares = found[:-1], float(found[-1]) * max(training.size / _NORMS_TAKEN, 1)
    if training.size < origin.size:  # those were gradients of whole batches
        batch = origin.spread()
        few = origin.of_loss(origin.part(batch, range(min(batch.examples.size, 8))))
        total, squares = total * (origin.size / training.size), float(few.square_norms.mean()) * origin.size
    return float(total.norm()) / squares**0.5 if squares else float(total.any())


def choose_method(matrix: Curvature, damping: float) -> type[Inverse]:
    """The most faithful method that is quick at these sizes."""
    size = matrix._training.size
    exact = Exact(matrix, {})
    exact.damping = damping
    if not isinstance(matrix, SumOfSquares):
        return Exact if exact.side <= _MAX_SIDE // 2 else ConjugateGradients
    pair = matrix._training.of_loss(matrix._training.first()).pair_cost()
    cost = exact.kernel_size * (max(exact.kernel_size, size) * pair if exact.uses_kernel else exact.side**2)
    if exact.side <= _MAX_SIDE and cost <= _MAX_MULTIPLICATIONS and exact.needed_bytes() <= _MAX_BYTES:
        return Exact
    if not Trak.takes(matrix):
        return Ekfac
    trak, multiples = Trak(matrix, {}), matrix._penalty.multiples
    # One direction cannot stand for the many predictions of a sequence or an image.
    is_fitting = multiples is not None and min(multiples) + damping > 0 and matrix._width <= 100
    if (
        is_fitting
        and trak.uses_kernel
        and size**2 * pair <= _MAX_MULTIPLICATIONS
        and trak.needed_bytes() <= _MAX_BYTES
    ):
        return Trak
    return Ekfac
