"""What `curvature="auto"` and `method="auto"` mean. Both look at the training data alone."""

from __future__ import annotations

from fgrad.curvature.finding import NoOutputError
from fgrad.curvature.gauss_newton import GaussNewton
from fgrad.curvature.losses import CurvatureError
from fgrad.curvature.operators import Curvature, Hessian, SumOfSquares
from fgrad.data.training import Training
from fgrad.influence.methods import Inverse
from fgrad.influence.methods.blockwise import Ekfac
from fgrad.influence.methods.direct import Exact, Trak
from fgrad.influence.methods.iterative import ConjugateGradients

# What a method that factors a matrix may cost. Fixed numbers, so that every machine chooses alike.
_MAX_SIDE = 4096
_MAX_MULTIPLICATIONS = 5e11
_MAX_BYTES = 2**32


def choose_curvature(training: Training, kind: type[Inverse] | None) -> Curvature:
    """The Gauss-Newton matrix, unless it cannot be found, or the Hessian is as cheap and more faithful."""
    matrix = GaussNewton(training)
    try:
        matrix._check_loss()
    except NoOutputError as error:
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
