"""What `damping="auto"` means. It looks at the training data alone."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fgrad._dataset.gradients import Gradients
from fgrad._dataset.training import Training
from fgrad._torch import devices
from fgrad.curvature.blocks import fit_blocks
from fgrad.curvature.eigen import top_eigenpairs
from fgrad.curvature.errors import CurvatureError, NotPositiveError
from fgrad.curvature.gauss_newton import GaussNewton
from fgrad.curvature.kronecker import needed_bytes, second_moments
from fgrad.curvature.matrix import Hessian
from fgrad.curvature.squares import SumOfSquares
from fgrad.influence.methods import Inverse
from fgrad.influence.methods.blockwise import Ekfac
from fgrad.influence.methods.inverse import cholesky

_LEAST_SHARE = 1e-3
_NORMS_TAKEN = 512  # only their order of magnitude matters
# Training is near a minimum if the summed gradient is this much shorter than that of independent draws.
_SETTLED = 0.25
# Of the flattest direction's curvature. Far below it, since EK-FAC misses some flat directions.
_NEGLIGIBLE = 1e-6
_MAX_DENSE = 2048
_MAX_BLOCK_BYTES = 2**30


def choose_damping(method: Inverse, is_own: bool) -> float:
    """The method's usual one, and less where training has reached a minimum.

    Flat directions have not converged, so retraining moves them less than the formula says. At a true minimum
    the formula holds as it is, but only for the curvature of all the data, which one that is not the fit's
    own may miss by far.
    """
    matrix, space = method.matrix, method.space
    # EK-FAC of a network is too rough to gain from a minimum, and it takes a pass to find out.
    is_rough = isinstance(method, Ekfac) and isinstance(matrix, GaussNewton) and not matrix.is_hessian
    unsettled, shift = _unsettled(matrix.training) if is_own and not is_rough else math.inf, 0.0
    if not isinstance(matrix, SumOfSquares) or min(matrix.penalty.multiples or [-1]) < 0:
        indefinite = matrix.penalty.multiply if isinstance(matrix, SumOfSquares) else matrix.multiply
        lowest = top_eigenpairs(lambda vectors: -indefinite(vectors), space, 1, 0.003, 200)
        shift = 1.5 * max(float(lowest.values[0]), 0.0)
    largest = abs(method.largest())
    damping = shift + method.usual_damping(largest) * min(max(unsettled / _SETTLED, _LEAST_SHARE), 1.0)
    is_convex = shift <= 16 * torch.finfo(space.dtype).eps * largest
    if damping and unsettled < _SETTLED and is_convex and method.RESOLVES_FLAT:
        return _lowered(method, damping, method.least_damping() * largest)
    return damping or 1.0


def _unsettled(training: Training) -> float:
    """About 1 if the examples' gradients are independent draws around zero, and 0 if they cancel."""
    total, squares = _moments(training, lambda batch: batch.square_norms.sum().reshape(1), 1)
    return float(total.norm()) / float(squares) ** 0.5 if squares else float(total.any())


def _moments(training: Training, squared: Callable[[Gradients], Tensor], width: int) -> tuple[Tensor, Tensor]:
    """The sum of the examples' gradients, `(P,)`, and an estimate of that of `squared`, `(width,)`."""
    origin, space = training.origin, training.space

    def sums(batch: Gradients) -> Tensor:
        count = min(max(_NORMS_TAKEN - batch.start, 0), batch.size)
        total = batch.sum()[0]
        return torch.cat([total, squared(batch[0:count]) if count else total.new_zeros(width)])

    found = training.total(map(sums, training.gradients()), space.size + width)
    total, squares = found[: space.size], found[space.size :] * max(training.size / _NORMS_TAKEN, 1)
    if training.size < origin.size:  # those were gradients of whole batches
        batch = origin.moved(*next(iter(origin.data)))  # on a made-up one, the loss may be 0/0
        few = origin.of_loss(batch.part(range(min(batch.examples.size, 8))))
        total, squares = total * (origin.size / training.size), squared(few) * (origin.size / few.size)
    return total, squares


class _Spectrum(NamedTuple):
    """Of the Hessian, or of an approximation. The functions give `(P,)`, in its basis."""

    values: Tensor
    enter: Callable[[Tensor], Tensor]
    squares: Callable[[Gradients], Tensor]  # summed over the examples


def _lowered(method: Inverse, damping: float, least: float) -> float:
    """Tenfold, for as long as the gradients also cancel in the flatter directions that this lets count.

    Their plain lengths show only the features of the largest scale.
    """
    if (spectrum := _spectrum(method)) is None:
        return damping
    values = spectrum.values
    total, squares = _moments(method.matrix.training, spectrum.squares, len(values))
    total = spectrum.enter(total[None])
    floor = max(_NEGLIGIBLE * float(torch.where(values > least, values, math.inf).min()), least)
    while damping > floor:
        lower = max(damping / 10, floor)
        if not (total.square() / (values + lower)).sum() <= _SETTLED**2 * (squares / (values + lower)).sum():
            break
        damping = lower
    return float(method.training.group.gather(damping)[0])


def _spectrum(method: Inverse) -> _Spectrum | None:
    """None unless the model is convex. Otherwise retraining leaves the region in which the formula holds."""
    matrix, space = method.matrix, method.space
    if isinstance(matrix, Hessian) and space.size <= _MAX_DENSE:
        dense = matrix.dense()
        try:
            cholesky(dense.clone(), method.least_damping() * abs(method.largest()))
        except NotPositiveError:
            return None
        values, basis = (part.to(dense) for part in torch.linalg.eigh(devices.widened(dense)))
        return _Spectrum(values.abs(), lambda v: (v @ basis)[0], lambda g: g.dot(basis.T).square().sum(0))
    squares = GaussNewton(matrix.training) if isinstance(matrix, Hessian) else matrix
    if not isinstance(squares, GaussNewton) or needed_bytes(space.specs) > _MAX_BLOCK_BYTES:
        return None
    try:
        squares.check_loss()
    except CurvatureError:
        return None
    if not squares.is_hessian:
        return None
    blocks = method.blocks if squares is matrix else fit_blocks(squares)
    return _Spectrum(
        blocks.values, lambda v: blocks.enter(v)[0], lambda g: second_moments(blocks.bases, [g], space)
    )
