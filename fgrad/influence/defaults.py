"""What `curvature="auto"` and `method="auto"` mean. Both look at the training data alone."""

from __future__ import annotations

import torch
from torch.utils.flop_counter import FlopCounterMode

from fgrad._dataset.subset import can_sample, sampled
from fgrad._dataset.training import Training
from fgrad.curvature.errors import CurvatureError, NoOutputError
from fgrad.curvature.gauss_newton import GaussNewton
from fgrad.curvature.matrix import Hessian, Matrix
from fgrad.curvature.outputs.search import NARROW
from fgrad.curvature.squares import SumOfSquares
from fgrad.errors import tolerating
from fgrad.influence.methods import Inverse
from fgrad.influence.methods.blockwise import Ekfac
from fgrad.influence.methods.direct import Exact, Trak
from fgrad.influence.methods.iterative import ConjugateGradients
from fgrad.influence.methods.refined import Refined
from fgrad.per_example.values import batch_value

# What a method that factors a matrix may cost. Fixed numbers, so that every machine chooses alike.
_MAX_SIDE = 4096
_MAX_MULTIPLICATIONS = 5e11
_MAX_BYTES = 2**32
# What refining a call's queries may cost: so many operations, or two passes over the data.
_MAX_QUERIES, _MAX_OPERATIONS, _MAX_REFINED_SIZE = 8, 5e12, 2**24
# In forward passes.
_PRODUCT_COST, _GRADIENT_COST = 8, 3


def choose_curvature(training: Training, kind: type[Inverse] | None) -> Matrix:
    """The Gauss-Newton matrix, unless it cannot be found, or the Hessian is as cheap and more faithful."""
    try:
        matrix = GaussNewton.checked(training)
    except NoOutputError as error:
        if kind is None or kind.TAKES_HESSIAN:
            return Hessian(training)
        raise CurvatureError(
            f'method="{kind.NAME}" needs a sum of squares, and this loss has only a Hessian, which "exact", '
            f'"cg", "lissa" and "arnoldi" take. {error}'
        ) from None
    is_small = training.space.size <= _MAX_SIDE // 2
    if is_small and (kind is None or kind.TAKES_HESSIAN) and matrix.misses_the_hessian():
        return Hessian(training)
    return matrix


def choose_method(training: Training, matrix: Matrix, damping: float) -> type[Inverse]:
    """The most faithful method that is quick at these sizes."""
    exact = Exact(training, matrix, {})
    exact.damping = damping
    if not isinstance(matrix, SumOfSquares):
        return Exact if exact.side <= _MAX_SIDE // 2 else ConjugateGradients

    if matrix.least_width > NARROW and min(matrix.size * matrix.least_width, matrix.space.size) > _MAX_SIDE:
        return Ekfac

    def is_quick(method: Exact | Trak) -> bool:
        pairs = max(method.kernel_size, training.size) * exact.example.pair_cost()
        cost = method.kernel_size * (pairs if method.uses_kernel else method.side**2)
        return cost <= _MAX_MULTIPLICATIONS and method.needed_bytes() <= _MAX_BYTES

    if exact.side <= _MAX_SIDE and is_quick(exact):
        return Exact
    multiples = matrix.penalty.multiples
    # One direction cannot stand for the many predictions of a sequence or an image.
    if not Trak.takes(matrix) or multiples is None or min(multiples) + damping <= 0 or matrix.width > NARROW:
        return Ekfac
    trak = Trak(training, matrix, {})
    return Trak if trak.uses_kernel and is_quick(trak) else Ekfac


def choose_most_refined(method: Ekfac) -> int:
    """Up to how many queries a call takes the step up from EK-FAC."""
    matrix, forward = method.matrix, 0
    training = matrix.training
    if not (
        isinstance(matrix, GaussNewton) and can_sample(training) and matrix.space.size <= _MAX_REFINED_SIZE
    ):
        return 0
    with tolerating(), torch.enable_grad():
        example = sampled(training, range(1)).first().examples  # alone, since a batch would pad it
        with FlopCounterMode(display=False) as counter:
            batch_value(training.loss, training.params, training.params.marked, example, range(1))
        forward = counter.get_total_flops()
    forward = max(*training.group.gather(forward), 2 * matrix.space.size)  # it misses some kernels
    size, steps = min(Refined.OPTIONS["sample_size"], matrix.size), Refined.OPTIONS["iterations"]
    budget = max(_MAX_OPERATIONS, 2 * _GRADIENT_COST * forward * matrix.size)
    most = min(int(budget // (steps * size * _PRODUCT_COST * forward)), _MAX_QUERIES)
    return most if most and not method.is_early and matrix.has_quick_products() else 0
