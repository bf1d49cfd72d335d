"""Solving a linear system that is given by its products, under any transform."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from fgrad._core.trees import Layout, tensor_leaves
from fgrad._torch import maps
from fgrad._torch.devices import assert_later
from fgrad.transforms.control import fori_loop, while_loop
from fgrad.transforms.control.masking import across_examples
from fgrad.transforms.vmap import vmap
from fgrad.tree.core import Tree

Product = Callable[[Tensor], Tensor]

MOST_DENSE = 1024  # unknowns
_KRYLOV = 32  # vectors between restarts
_MOST_RESTARTS = 200


def solve_linear(product: Callable[[Tree], Tree], target: Tree) -> Tree:
    """The tree that `product` takes to `target`. The matrix is built if it is small, and else GMRES runs."""
    layout, like = Layout(target), tensor_leaves(target)

    def as_tree(vector: Tensor) -> Tree:
        parts = vector.split([t.numel() * (1 + t.is_complex()) for t in like])
        joined = (
            torch.complex(*p.chunk(2)) if t.is_complex() else p for p, t in zip(parts, like, strict=True)
        )
        return layout.filled([p.reshape(t.shape).to(t.dtype) for p, t in zip(joined, like, strict=True)])

    def flat(vector: Tensor) -> Tensor:
        return _flattened(product(as_tree(vector)))

    b = _flattened(target)
    eps = max(torch.finfo(t.dtype).eps for t in like)
    if len(b) <= MOST_DENSE:
        matrix = vmap(flat, out_axes=1, chunk_size=128)(torch.eye(len(b), dtype=b.dtype, device=b.device))
        with torch.no_grad():  # or `jvp` would distrust it, and start again
            x, failed = torch.linalg.solve_ex(matrix, b)
        is_solved = failed == 0
    else:
        x, residual = _gmres(flat, b, eps**0.8)
        is_solved = ~(residual > eps**0.5 * b.norm())  # a NaN goes on as a NaN
    require(
        is_solved,
        "The root has no derivative that fgrad can find: the Jacobian of f is singular there, or too "
        "ill-conditioned for GMRES. Make the root unique, or pass a tangent_solve.",
    )
    return as_tree(x)


def require(holds: Tensor, message: str) -> None:
    """For every example. It reads no value in Python, so it can be compiled."""
    failed = across_examples(torch.any, ~holds)
    with maps.outside():
        assert_later(~failed, message)


def _flattened(value: Tree) -> Tensor:
    """As real numbers, since the product need not be linear over the complex ones."""
    parts = [part for t in tensor_leaves(value) for part in ((t.real, t.imag) if t.is_complex() else (t,))]
    return torch.cat([part.flatten().to(torch.promote_types(part.dtype, torch.float32)) for part in parts])


def _gmres(product: Product, b: Tensor, tolerance: float) -> tuple[Tensor, Tensor]:
    """The solution, and the norm of its residual."""
    State = tuple[Tensor, Tensor, Tensor, Tensor]  # x, its residual, the norm of the one before, restarts

    def goes_on(state: State) -> Tensor:
        _, residual, before, restarts = state
        size = residual.norm()
        is_needed: Tensor = (size > tolerance * b.norm()) & (0.999 * before > size)
        return is_needed & (restarts < _MOST_RESTARTS)

    def restart(state: State) -> State:
        x, residual, _, restarts = state
        x = x + _best_in_krylov_space(product, residual)
        return x, b - product(x), residual.norm(), restarts + 1

    start = b * 0, b, b.new_full((), torch.inf), b.new_zeros(())
    x, residual, _, _ = while_loop(goes_on, restart, start)
    return x, residual.norm()


def _best_in_krylov_space(product: Product, residual: Tensor) -> Tensor:
    def arnoldi(step: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        basis, columns = state
        vector, column = product(basis[step]), columns[step]
        scale = vector.norm()
        for _ in range(2):  # once leaves too much of the rounding error
            overlaps = basis @ vector
            vector, column = vector - overlaps @ basis, column + overlaps
        size = vector.norm()
        is_new = size > torch.finfo(size.dtype).eps * scale
        basis[step + 1] = torch.where(is_new, vector / size, 0)
        column[step + 1] = size * is_new
        columns[step] = column
        return basis, columns

    size = residual.norm()
    basis = torch.cat([(residual / size)[None], residual.new_zeros(_KRYLOV, len(residual))])
    basis, columns = fori_loop(0, _KRYLOV, arnoldi, (basis, residual.new_zeros(_KRYLOV, _KRYLOV + 1)))
    best: Tensor = size * torch.linalg.pinv(columns.nan_to_num())[0] @ basis[:-1]
    return best
