"""`Curvature` and `Kronecker`: a matrix as users see it, which acts on trees like the parameters."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from fgrad._core.arguments import check_count, require_counts
from fgrad._dataset.entry import joint, numerical
from fgrad._factors import memory
from fgrad.curvature import eigen
from fgrad.curvature.blocks import Blocks, fit_blocks
from fgrad.curvature.matrix import Matrix, check_amount
from fgrad.curvature.solvers import Solution, Solver
from fgrad.curvature.squares import SumOfSquares
from fgrad.per_example.example_grads import stacked_like
from fgrad.tree.core import Tree
from fgrad.tree.display import Shown, Table, counted


class Curvature:
    """A symmetric matrix over the P parameters. Made by `ggn`, `hessian` and `empirical_fisher`.

    `matrix(v)` is its product with a tree like the parameters, and takes one pass over the data. If each
    tensor of `v` has a further leading axis, that stack of trees is multiplied in the same pass.

    >>> matrix = fgrad.curvature.hessian(lambda w, x: (x @ w).square().sum(), torch.ones(2), torch.eye(2))
    >>> matrix
    Curvature("hessian", 2 training examples, 2 parameters)
    >>> matrix(torch.tensor([3.0, 4.0]))
    tensor([3., 4.])

    Note:
        Results carry no autograd graph. The loss runs under the autocast setting in which the matrix was
        made, and the algebra is in float32 or better. What a :class:`~fgrad.influence.Fitted` says about
        later changes to the loss or the data holds here too.
    """

    def __init__(self, matrix: Matrix) -> None:
        self._matrix, self._space, self._group = matrix, matrix.space, matrix.training.group

    @joint
    def __call__(self, v: Tree) -> Tree:
        """The product with a tree like the parameters, or with each of a stack of them."""
        vectors, like_v = self._flat(v)
        return like_v(self._matrix.multiply(vectors))

    @joint
    def dense(self) -> Tensor:
        """Build the whole matrix.

        >>> fgrad.curvature.hessian(lambda w, x: (x @ w).sum() ** 2, torch.ones(2), torch.ones(1, 2)).dense()
        tensor([[2., 2.],
                [2., 2.]])

        Returns:
            A `(P, P)` tensor, in the order of `fgrad.tree.ravel`.
        """
        space = self._space
        remedy = "Products, solve() and top_eigenpairs() need no such matrix."
        memory.require(2 * space.size**2 * space.dtype.itemsize, space.device, "dense()", remedy)
        return self._matrix.dense()

    @joint
    def top_eigenpairs(
        self, k: int, *, tolerance: float | None = None, iterations: int = 200
    ) -> eigen.Eigenpairs:
        """Find the largest eigenvalues and their eigenvectors. It warns if they do not converge.

        >>> matrix = fgrad.curvature.hessian(lambda w, x: (x @ w).sum() ** 2, torch.ones(2), torch.ones(1, 2))
        >>> matrix.top_eigenpairs(1).vectors.abs()
        tensor([[0.7071, 0.7071]])

        Args:
            k: How many to find.
            tolerance: The largest relative residual to accept. The default is 1e-3, or 1e-8 in float64.
            iterations: The most iterations to take.

        Returns:
            An :class:`Eigenpairs` of `(values, vectors, residual)`.
        """
        space = self._space
        require_counts(k=k, iterations=iterations)
        if k > space.size:
            raise ValueError(f"{k} eigenpairs were asked for, but there are {space.size} parameters.")
        needed = 4 * eigen.basis_size(k) * space.size * space.dtype.itemsize
        memory.require(needed, space.device, f"Finding {k} eigenpairs", "Ask for fewer.")
        tolerance = self._matrix.tolerance(tolerance)
        found = eigen.top_eigenpairs(self._matrix.multiply, space, k, tolerance, iterations, each=True)
        return found._replace(vectors=self._tree(found.vectors, True))

    def as_scipy(self) -> Any:
        """Wrap the matrix for SciPy's solvers. SciPy must be installed.

        >>> matrix = fgrad.curvature.hessian(lambda w, x: (x @ w).square().sum(), torch.ones(2), torch.eye(2))
        >>> matrix.as_scipy() @ [3.0, 4.0]
        array([3., 4.], dtype=float32)

        Returns:
            A `scipy.sparse.linalg.LinearOperator` of shape `(P, P)`, in the order of `fgrad.tree.ravel`.
        """
        space = self._space

        @numerical
        def times(columns: Any) -> Any:
            rows = torch.tensor(np.reshape(columns, (space.size, -1)).T.copy()).to(space.device, space.dtype)
            with self._group.jointly():
                return self._matrix.multiply(rows).T.cpu().numpy()

        operator = importlib.import_module("scipy.sparse.linalg").LinearOperator
        dtype = np.float64 if space.dtype == torch.float64 else np.float32
        return operator((space.size, space.size), times, times, times, dtype, times)

    @joint
    def solve(
        self,
        v: Tree,
        damping: float = 0.0,
        *,
        method: Literal["cg", "lissa"] = "cg",
        preconditioner: Kronecker | None = None,
        tolerance: float | None = None,
        iterations: int = 200,
    ) -> Solution:
        """Solve `(matrix + damping * I) x = v`. It warns if it does not converge.

        >>> matrix = fgrad.curvature.hessian(lambda w, x: (x @ w).square().sum(), torch.ones(2), torch.eye(2))
        >>> matrix.solve(torch.tensor([2.0, 4.0]), damping=1.0).value
        tensor([1., 2.])

        Args:
            v: A tree like the parameters, or a stack of them.
            damping: The number to add to the diagonal.
            method: `"cg"` for conjugate gradients, or `"lissa"` for LiSSA's recursion.
            preconditioner: A result of :meth:`ekfac` or :meth:`kfac`, with which `"cg"` needs fewer passes.
            tolerance: The largest relative residual to accept. The default is 1e-3, or 1e-8 in float64.
            iterations: The most iterations to take. Each of `"cg"` is a pass over the data.

        Returns:
            A :class:`Solution`, whose `value` is `x`.

        Raises:
            NotPositiveError: The damped matrix is singular or indefinite.
        """
        if method not in ("cg", "lissa") or (preconditioner is not None and method != "cg"):
            raise ValueError(f'method must be "cg", or "lissa" with no preconditioner, but is {method!r}.')
        blocks = matrix_of(preconditioner) if isinstance(preconditioner, Curvature) else preconditioner
        if not (blocks is None or (isinstance(blocks, Blocks) and blocks.space.counts == self._space.counts)):
            raise TypeError("preconditioner must come from kfac() or ekfac(), for the same parameters.")
        vectors, like_v = self._flat(v)
        if not vectors.isfinite().all():
            raise FloatingPointError("The tree to solve for holds NaN or inf.")
        damping = check_amount("damping", damping)
        precondition = blocks.preconditioner(damping) if blocks else None
        found = self._matrix.solve(vectors, damping, Solver(method, precondition, tolerance, iterations))
        return found._replace(value=like_v(found.value))

    @joint
    def diagonal(self, samples: int | None = None) -> Tree:
        """Compute the diagonal, exactly or as an estimate.

        >>> x = 2 * torch.eye(2)
        >>> fgrad.curvature.empirical_fisher(lambda w, x: (x @ w).sum(), torch.ones(2), x).diagonal()
        tensor([2., 2.])

        Args:
            samples: How many vectors of random signs to estimate it from. Results repeat, whatever the
                batches. `None` is exact, and takes a pass for each output of an example, or for the Hessian P
                products.

        Returns:
            A tree like the parameters.
        """
        check_count("samples", samples)
        return self._tree(self._matrix.diagonal(samples)[None], False)

    @joint
    def kfac(self, samples: int | None = 1) -> Kronecker:
        """Approximate the matrix by K-FAC, with a block for each tensor. The Hessian is refused.

        >>> w, x = torch.ones(2, 2), torch.eye(2)
        >>> matrix = fgrad.curvature.empirical_fisher(lambda w, x: (x @ w).sum(), w, x)
        >>> matrix.kfac()(torch.ones(2, 2))
        tensor([[1.0000, 1.0000],
                [1.0000, 1.0000]])

        Args:
            samples: As for :meth:`ekfac`.

        Returns:
            A :class:`Kronecker`.
        """
        return self._kronecker(samples, is_corrected=False)

    @joint
    def ekfac(self, samples: int | None = 1) -> Kronecker:
        """Approximate the matrix by EK-FAC, with a block for each tensor. The Hessian is refused.

        EK-FAC keeps the eigenvectors of K-FAC, and replaces its eigenvalues by the matrix's own diagonal in
        that basis. That takes twice as many passes.

        >>> matrix = fgrad.curvature.empirical_fisher(lambda w, x: (x @ w).sum(), torch.ones(2), torch.eye(2))
        >>> matrix.ekfac()(torch.tensor([2.0, 4.0]))
        tensor([1., 2.])

        Args:
            samples: How many vectors of random signs to draw for each example. They depend only on its index,
                so results repeat. `None` is exact, and takes a pass for each output. If examples interact, a
                batch counts as one example, and at least 64 vectors are drawn over all batches.

        Returns:
            A :class:`Kronecker`.
        """
        return self._kronecker(samples, is_corrected=True)

    def __repr__(self) -> str:
        examples, parameters = self._matrix.training.origin.describe(), counted(self._space.size, "parameter")
        return f"Curvature({self._matrix.title()}, {examples}, {parameters})"

    def _kronecker(self, samples: int | None, is_corrected: bool) -> Kronecker:
        if not isinstance(self._matrix, SumOfSquares):
            raise ValueError(
                f"{self._matrix.title()} has no Kronecker factors to fit. Use ggn or empirical_fisher."
            )
        return Kronecker(fit_blocks(self._matrix, samples, is_corrected))

    def _flat(self, v: Tree) -> tuple[Tensor, Callable[[Tensor], Tree]]:
        stacks, is_stack = stacked_like(self._matrix.training.params, v, "The curvature")
        return self._space.extract(stacks), lambda vectors: self._tree(vectors, is_stack)

    def _tree(self, vectors: Tensor, is_stack: bool) -> Tree:
        stacks = self._space.embed(vectors)
        return self._matrix.training.params.like_marked(
            stacks if is_stack else [stack[0] for stack in stacks]
        )


class Kronecker(Shown, Curvature):
    """A block-diagonal approximation that is cheap to invert. Made by `Curvature.kfac` and `ekfac`.

    It is a :class:`Curvature` whose products and `solve` take no pass over the data.

    >>> def loss(params, x):
    ...     return (x @ params["w"].T + params["b"]).square().sum()
    >>> params = {"w": torch.ones(3, 2), "b": torch.ones(3)}
    >>> fgrad.curvature.empirical_fisher(loss, params, torch.eye(2)).ekfac()
    EK-FAC of 9 parameters
    name  shape   block
    w     (3, 2)  Kronecker, 3 x 2
    b     (3,)    full

    Every tensor has a block of its own, and counts as a matrix of its first axis by the rest:

    - The weight of a linear layer or a convolution has a Kronecker block from its inputs and its output
      gradients, also if it is shared or used at many positions.
    - An embedding table, tied or not, is diagonal over its rows and full over its columns.
    - A bias or a norm's scale has a full block.
    - Any other tensor has a Kronecker block from the two partial traces of its gradients.

    A side longer than 4,096 is diagonal. A penalty other than weight decay adds its diagonal, which beyond
    4,096 parameters is estimated from 64 random vectors.

    If the full bases would hold more than 2²² numbers in all, EK-FAC keeps smaller ones:

    - A side that is longer than 4,096, or over 16 times as long as the other, keeps only its leading
      eigenvectors: 16 for each entry of the other side, and at most 256. The repr shows that as
      `128 of 3072`. Only a side beyond 16,384 is diagonal.
    - The bases come from a random sample of at least 64 examples, with 16 positions for each eigenvector. A
      stream is read whole. The eigenvalues always come from all of the data.
    """

    _matrix: Blocks

    def solve(self, v: Tree, damping: float = 0.0) -> Tree:  # type: ignore[override]
        """Solve `(matrix + damping * I) x = v` directly, with no iterations.

        >>> matrix = fgrad.curvature.empirical_fisher(lambda w, x: (x @ w).sum(), torch.ones(2), torch.eye(2))
        >>> matrix.ekfac().solve(torch.tensor([1.0, 2.0]), damping=0.5)
        tensor([1., 2.])

        Args:
            v: A tree like the parameters, or a stack of them.
            damping: The number to add to the diagonal.

        Returns:
            `x` itself, with the structure of `v`. There is no residual to report.
        """
        return super().solve(v, damping).value

    def _table(self) -> Table:
        return self._matrix.table(f"{self._matrix.title()} of {counted(self._space.size, 'parameter')}")


def matrix_of(curvature: Curvature) -> Matrix:
    return curvature._matrix
