"""Iterative solvers for `A x = b`, on Q right-hand sides at once. Each product is a pass over the data."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgrad.curvature.errors import not_positive
from fgrad.errors import warn

Multiply = Callable[[Tensor], Tensor]  # (Q, P) -> (Q, P), by a symmetric matrix


class Solution(NamedTuple):
    """The result of :meth:`Curvature.solve`, a named tuple.

    >>> matrix = fgrad.curvature.hessian(lambda w, x: (x @ w).square().sum(), torch.ones(2), torch.eye(2))
    >>> solution = matrix.solve(torch.tensor([2.0, 4.0]), damping=1.0)
    >>> solution.value, solution.converged
    (tensor([1., 2.]), True)

    Attributes:
        value: The solution `x`, with the structure of the right-hand side `v`.
        residual: `|v - A x| / |v|` for each right-hand side, measured on `value`.
        iterations: How many iterations were taken.
        converged: Whether every residual is within the tolerance.
    """

    value: Any
    residual: Tensor
    iterations: int
    converged: bool


class Solver(NamedTuple):
    method: str
    precondition: Multiply | None
    tolerance: float | None
    iterations: int


def directly(multiply: Multiply, b: Tensor, invert: Multiply, tolerance: float) -> Solution:
    lengths, unit = _normalized(b)
    x = invert(unit)
    return _report("solve", x * lengths, (unit - multiply(x)).norm(dim=1), 0, tolerance)


def conjugate_gradients(
    multiply: Multiply, b: Tensor, precondition: Multiply | None, tolerance: float, iterations: int
) -> Solution:
    lengths, unit = _normalized(b)
    x, rows, done = torch.zeros_like(b), torch.arange(len(b), device=b.device), 0
    residual, direction, energy = unit, torch.zeros_like(b), b.new_ones(len(b), 1)
    first: Tensor | None = None
    while done < iterations:
        guess = precondition(residual) if precondition else residual
        energy, previous = _dots(residual, guess), energy
        first = energy if first is None else first
        # The residual that is carried along drifts from the true one, so aim lower. Its length hides what
        # is left along features of a small scale, which the preconditioner brings out.
        is_open = (residual.norm(dim=1) > tolerance / 2) | (energy > (4 * tolerance) ** 2 * first)[:, 0]
        if not is_open.any():
            break
        if not is_open.all():
            held = rows, residual, guess, direction, energy, previous, first
            rows, residual, guess, direction, energy, previous, first = (t[is_open] for t in held)
        direction = torch.addcmul(guess, direction, energy / previous)
        moved = multiply(direction)
        step = energy / _positive(_dots(direction, moved))
        x.index_add_(0, rows, step * direction)
        residual = torch.addcmul(residual, step, moved, value=-1)
        done += 1
    return _report("cg", x * lengths, (unit - multiply(x)).norm(dim=1), done, tolerance)


def conjugate_steps(multiply: Multiply, b: Tensor, precondition: Multiply, count: int) -> Tensor:
    """So many steps of conjugate gradients, where they need not converge."""
    lengths, residual = _normalized(b)
    x, direction, energy = torch.zeros_like(b), torch.zeros_like(b), b.new_ones(len(b), 1)
    floor: Tensor | None = None
    for _ in range(count):
        guess = precondition(residual)
        energy, previous = _dots(residual, guess), energy
        floor = energy * torch.finfo(b.dtype).eps ** 2 if floor is None else floor
        if not (is_open := energy > floor).any():
            break
        direction = guess.addcmul_(direction, torch.where(is_open, energy / previous, 0))
        moved = multiply(direction)
        step = is_open * energy / _positive(torch.where(is_open, _dots(direction, moved), 1))
        x.addcmul_(step, direction)
        residual.addcmul_(step, moved, value=-1)
    return x.mul_(lengths)


def lissa(
    multiply: Multiply,
    batches: Callable[[], Iterable[tuple[int, Multiply]]],
    pooled: Callable[[Tensor], Tensor],
    b: Tensor,
    scale: float,
    tolerance: float,
    iterations: int,
) -> Solution:
    """LiSSA's recursion `x += b - A_batch x` over one pass, repeated on the residual that remains.

    Restarting on the residual removes the noise of the batches, so the result does not depend on them.
    `batches` gives each batch's size and mean matrix, and `scale` is about the largest eigenvalue.
    `pooled` adds up what each process has found on its own batches.
    """
    lengths, residual = _normalized(b)
    unit, x, done = residual, torch.zeros_like(b), 0
    while residual.norm(dim=1).max() > tolerance / 2 and done < iterations:
        update, mean, largest = torch.zeros_like(b), torch.zeros_like(b), 0
        for size, of_batch in batches():
            largest = max(largest, size)
            update += (residual - of_batch(update)) * (size / largest / scale)
            mean += update
        done += 1
        update, mean = pooled(update), _normalized(pooled(mean))[1]
        update /= pooled(torch.full((), float(largest > 0), device=b.device))
        # One batch can be far more curved than their mean, and then the recursion grows without bound.
        if not (update.norm(dim=1) < torch.inf).all() or (_dots(mean, residual) < 0).any():
            scale *= 2
            continue
        moved = multiply(mean)
        is_solved = (mean == 0).all(1, keepdim=True)
        step = _dots(mean, residual) / _positive(_dots(mean, moved) + is_solved)
        if ((step < update.norm(dim=1, keepdim=True) / 4) & ~is_solved).any():
            scale *= 2
        x, residual = x + step * mean, residual - step * moved
    return _report("lissa", x * lengths, (unit - multiply(x)).norm(dim=1), done, tolerance)


def _dots(first: Tensor, second: Tensor) -> Tensor:
    dots: Tensor = torch.linalg.vecdot(first, second)
    return dots[:, None]


def _normalized(b: Tensor) -> tuple[Tensor, Tensor]:
    """In two steps, since the squares of a tiny gradient underflow."""
    largest = b.abs().amax(1, keepdim=True)
    scaled = b / torch.where(largest > 0, largest, 1)
    lengths = scaled.norm(dim=1, keepdim=True).clamp(min=1)
    return largest * lengths, scaled / lengths


def _positive(curvatures: Tensor) -> Tensor:
    if not (curvatures > 0).all():
        raise not_positive()
    return curvatures


def _report(name: str, x: Tensor, residual: Tensor, done: int, tolerance: float) -> Solution:
    converged = bool((residual <= tolerance).all())
    if not converged:
        warn(
            f"{name} did not converge: after {done} iterations the relative residual is up to "
            f"{float(residual.max()):.2g}, above the tolerance of {tolerance:g}. Raise "
            f"{'iterations or ' * bool(done)}the damping, or use float64."
        )
    return Solution(x, residual, done, converged)
