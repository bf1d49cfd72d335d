"""What every curvature can do, given its product with flat vectors."""

from __future__ import annotations

import importlib
import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fgrad.curvature import eigen
from fgrad.curvature.solvers import default_tolerance
from fgrad.data.entry import joint, numerical
from fgrad.data.training import Training
from fgrad.per_example import memory
from fgrad.per_example.example_grads import stacked_like
from fgrad.transforms.axes import require_counts
from fgrad.tree.core import Tree
from fgrad.tree.display import quoted


def check_amount(name: str, value: Any) -> float:
    value = value.item() if isinstance(value, Tensor) and value.ndim == 0 else value
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a number, zero or more, but is {value!r}.")
    return float(value)


class Matrix:
    """A symmetric P by P matrix that acts on trees like the parameters."""

    def __init__(self, training: Training) -> None:
        self._training, self._space, self._group = training, training.space, training.group
        pairs = zip(self._space.names, self._space.outlines, strict=True)
        if names := [name for name, outline in pairs if outline.dtype.is_complex]:
            raise TypeError(
                f"Curvature needs real parameters, but {quoted(names)} is complex. Pass "
                "torch.view_as_real of it, and call torch.view_as_complex in the loss."
            )

    def _multiply(self, vectors: Tensor) -> Tensor:
        """(Q, P) -> (Q, P)"""
        raise NotImplementedError

    @joint
    def __call__(self, v: Tree) -> Tree:
        """The product with a tree like the parameters, or with each of a stack of them."""
        vectors, like_v = self._flat(v)
        return like_v(self._multiply(vectors))

    @joint
    def dense(self) -> Tensor:
        """The matrix itself, `(P, P)`, in the order of `fgrad.tree.ravel`.

        >>> fgrad.curvature.hessian(lambda w, x: (x @ w).sum() ** 2, torch.ones(2), torch.ones(1, 2)).dense()
        tensor([[2., 2.],
                [2., 2.]])
        """
        space = self._space
        remedy = "Products, solve() and top_eigenpairs() need no such matrix."
        memory.require(2 * space.size**2 * space.dtype.itemsize, space.device, "dense()", remedy)
        return self._dense()

    @joint
    def top_eigenpairs(
        self, k: int, *, tolerance: float | None = None, iterations: int = 200
    ) -> eigen.Eigenpairs:
        """The `k` largest eigenvalues and their eigenvectors. It warns if they do not converge.

        >>> matrix = fgrad.curvature.hessian(lambda w, x: (x @ w).sum() ** 2, torch.ones(2), torch.ones(1, 2))
        >>> matrix.top_eigenpairs(1).vectors.abs()
        tensor([[0.7071, 0.7071]])
        """
        space = self._space
        require_counts(k=k)
        require_counts(iterations=iterations)
        if k > space.size:
            raise ValueError(f"{k} eigenpairs were asked for, but there are {space.size} parameters.")
        needed = 4 * eigen.basis_size(k) * space.size * space.dtype.itemsize
        memory.require(needed, space.device, f"Finding {k} eigenpairs", "Ask for fewer.")
        found = eigen.top_eigenpairs(
            self._multiply, space, k, self._tolerance(tolerance), iterations, each=True
        )
        return found._replace(vectors=self._tree(found.vectors, True))

    def as_scipy(self) -> Any:
        """A `scipy.sparse.linalg.LinearOperator`, in the order of `fgrad.tree.ravel`. It needs SciPy.

        >>> matrix = fgrad.curvature.hessian(lambda w, x: (x @ w).square().sum(), torch.ones(2), torch.eye(2))
        >>> matrix.as_scipy() @ [3.0, 4.0]
        array([3., 4.], dtype=float32)
        """
        space = self._space

        @numerical
        def times(columns: Any) -> Any:
            rows = torch.tensor(np.reshape(columns, (space.size, -1)).T.copy()).to(space.device, space.dtype)
            with self._group.jointly():
                return self._multiply(rows).T.cpu().numpy()

        operator = importlib.import_module("scipy.sparse.linalg").LinearOperator
        dtype = np.float64 if space.dtype == torch.float64 else np.float32
        return operator((space.size, space.size), times, times, times, dtype, times)

    def _dense(self) -> Tensor:
        space = self._space
        return self._multiply(torch.eye(space.size, dtype=space.dtype, device=space.device))

    def _tolerance(self, given: float | None) -> float:
        return default_tolerance(self._space.dtype) if given is None else check_amount("tolerance", given)

    def _flat(self, v: Tree) -> tuple[Tensor, Callable[[Tensor], Tree]]:
        stacks, is_stack = stacked_like(self._training.params, v, "The curvature")
        return self._space.extract(stacks), lambda vectors: self._tree(vectors, is_stack)

    def _tree(self, vectors: Tensor, is_stack: bool) -> Tree:
        stacks = self._space.embed(vectors)
        return self._training.params.like_marked(stacks if is_stack else [stack[0] for stack in stacks])
