"""The largest eigenvalues of a symmetric matrix, by a restarted block Krylov method."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgrad._dataset.space import Space
from fgrad.curvature.solvers import Multiply
from fgrad.errors import warn


class Eigenpairs(NamedTuple):
    """The result of :meth:`Curvature.top_eigenpairs`, a named tuple.

    >>> x = torch.tensor([[2.0, 0.0], [0.0, 1.0]])
    >>> matrix = fgrad.curvature.hessian(lambda w, x: (x @ w).square().sum(), torch.ones(2), x)
    >>> matrix.top_eigenpairs(1).values.round(decimals=3)
    tensor([4.])

    Attributes:
        values: The eigenvalues, `(k,)`, with the largest first.
        vectors: The unit eigenvectors, as a tree like the parameters with a leading axis of k.
        residual: `|A v - λ v| / |λ|` for each pair, `(k,)`.
    """

    values: Tensor
    vectors: Any
    residual: Tensor


def basis_size(k: int) -> int:
    """The most vectors that are held, each with its product."""
    return 4 * (k + 2) + 24


def top_eigenpairs(
    multiply: Multiply, space: Space, k: int, tolerance: float, iterations: int, *, each: bool = False
) -> Eigenpairs:
    """A block of vectors shares each pass over the data, and finds repeated eigenvalues.

    With `each`, a pair is judged by its own value. Else by the largest, which only gives the matrix's scale.
    """
    width, limits = min(k + 2, space.size), torch.finfo(space.dtype)
    fresh = space.noise(width)
    basis = moved = fresh[:0]
    for _ in range(iterations):
        fresh = _orthonormal(fresh, basis)
        basis, moved = torch.cat([basis, fresh]), torch.cat([moved, multiply(fresh)])
        small = basis @ moved.T
        values, mix = _eigh((small + small.T) / 2, each)
        vectors = mix[:width] @ basis
        errors = mix[:width] @ moved - values[:width, None] * vectors
        sizes = (values[:width].abs() if each else values.abs().max()).clamp(min=limits.tiny)
        residual = errors.norm(dim=1) / sizes
        floor = torch.zeros_like(residual)
        if each:  # only rounding in the products makes `small` asymmetric, and no iteration removes that
            floor = ((mix[:width] @ (small - small.T)).norm(dim=1) + limits.eps * values.abs().max()) / sizes
        goal = floor.clamp(min=tolerance)
        if (residual <= goal)[:k].all() or len(basis) == space.size:
            if each:
                _warn_of_rounding(values[:k], residual[:k], sizes[:k], tolerance)
            break
        fresh = errors[residual > floor.clamp(min=tolerance / 4)]
        if len(basis) + len(fresh) > basis_size(k):
            basis, moved = (mix[: basis_size(k) // 2] @ rows for rows in (basis, moved))
    else:
        warn(
            f"The eigenpairs did not converge: after {iterations} iterations the residual is up to "
            f"{float(residual[:k].max()):.2g}, above the tolerance of {tolerance:g}. Raise iterations."
        )
    return Eigenpairs(values[:k], vectors[:k], residual[:k])


def _eigh(small: Tensor, is_precise: bool) -> tuple[Tensor, Tensor]:
    """Falling values, and vectors as rows. In float32 the largest value's rounding would swamp the others."""
    values, mix = torch.linalg.eigh(small.cpu().double() if is_precise else small)
    return values.to(small).flip(0), mix.to(small).flip(1).T


def _warn_of_rounding(values: Tensor, residual: Tensor, sizes: Tensor, tolerance: float) -> None:
    if (is_unsure := residual > tolerance).any():
        warn(
            f"Rounding leaves {int(is_unsure.sum())} of the {len(values)} eigenpairs short of the tolerance "
            f"of {tolerance:g}: their values are down to {float(sizes[is_unsure].min() / sizes.max()):.2g} "
            f"of the largest, and their residual is up to {float(residual.max()):.2g}. Ask for fewer, raise "
            f"tolerance, {'' if values.dtype == torch.float64 else 'use float64, '}or bring the inputs to "
            "one scale."
        )


def _orthonormal(fresh: Tensor, basis: Tensor) -> Tensor:
    """Twice, since once leaves rounding errors. Directions that add nothing are dropped."""
    for _ in range(2):
        fresh = torch.nn.functional.normalize(fresh, dim=1, eps=torch.finfo(fresh.dtype).tiny)
        fresh = fresh - fresh @ basis.T @ basis
        values, mix = torch.linalg.eigh(fresh @ fresh.T)
        is_new = values > 100 * torch.finfo(fresh.dtype).eps
        fresh = (mix[:, is_new] / values[is_new].sqrt()).T @ fresh
    return fresh[: fresh.shape[1] - len(basis)]
