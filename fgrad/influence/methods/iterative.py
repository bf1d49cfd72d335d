"""Methods that need only products with the curvature: `cg`, `lissa` and `arnoldi`."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor

from fgrad._core.arguments import require_counts
from fgrad._dataset.gradients import Gradients
from fgrad.curvature.blocks import Blocks, fit_blocks
from fgrad.curvature.eigen import basis_size, top_eigenpairs
from fgrad.curvature.errors import CurvatureError, not_positive
from fgrad.curvature.gauss_newton import GaussNewton
from fgrad.curvature.kronecker import needed_bytes
from fgrad.curvature.solvers import Solver
from fgrad.curvature.squares import EmpiricalFisher, SumOfSquares
from fgrad.influence.methods.base import Embed, Plain, Probe, Project, State
from fgrad.influence.methods.inverse import Inverse, in_pieces
from fgrad.tree.display import Table


class _Solving(Inverse):
    """Solves for each group of queries. The state is the preconditioner, if there is one."""

    OPTIONS: ClassVar[dict[str, Any]] = {"tolerance": None, "iterations": 200}
    COPIES = 10
    MAKES_PASSES = True

    _last = ""

    def prepare(self) -> State:
        require_counts(iterations=self.options["iterations"])
        self.matrix.tolerance(self.options["tolerance"])
        return {}

    def probe(self, queries: Gradients) -> Probe:
        blocks = Blocks.of_state(self.matrix, self.state) if self.state else None
        precondition = blocks.preconditioner(self.damping) if blocks else None
        found = self.matrix.solve(
            queries.dense(), self.damping, Solver(self.NAME, precondition, **self.options)
        )
        residual = float(found.residual.max())
        self._last = f"\nThe last solve took {found.iterations} iterations, to a residual of {residual:.2g}"
        return Plain(queries.like(found.value))

    def details(self, title: str) -> Table:
        return Table(title + self._last)


class Lissa(_Solving):
    NAME = "lissa"


class ConjugateGradients(_Solving):
    NAME = "cg"
    RESOLVES_FLAT = True

    def needed_bytes(self) -> int:
        return needed_bytes(self.space.specs) + super().needed_bytes()

    def least_damping(self) -> float:
        return 30 * super().least_damping()  # every product adds its rounding to the residual

    def prepare(self) -> State:
        super().prepare()
        if isinstance(self.matrix, SumOfSquares):
            return self.blocks.state()
        try:
            return fit_blocks(GaussNewton(self.matrix.training)).state()
        except CurvatureError:  # a preconditioner changes only how soon the solver ends
            return fit_blocks(EmpiricalFisher(self.matrix.training)).state()


class Arnoldi(Inverse):
    """The top eigenpairs are inverted. In all other directions the curvature is weight decay alone."""

    NAME = "arnoldi"
    OPTIONS: ClassVar[dict[str, Any]] = {"rank": 100, "tolerance": None, "iterations": 200}
    STANDS_ALONE = True

    @property
    def _rank(self) -> int:
        require_counts(rank=self.options["rank"])
        return min(int(self.options["rank"]), self.space.size)

    def needed_bytes(self) -> int:
        return 2 * basis_size(self._rank) * self.query_bytes()

    def prepare(self) -> State:
        space, matrix = self.space, self.matrix
        shifts = space.spread([multiple + self.damping for multiple in self._decay()])
        if self._rank == space.size:
            shifts = torch.ones_like(shifts)  # no direction is left over
        if not shifts.min() > 0:
            raise not_positive()
        # Scaled so that damping and decay are the identity, which is then what the other directions get.
        scales = shifts.rsqrt()

        def scaled(vectors: Tensor) -> Tensor:
            return (matrix.multiply(vectors * scales) + self.damping * vectors * scales) * scales

        require_counts(iterations=self.options["iterations"])
        tolerance = matrix.tolerance(self.options["tolerance"])
        found = top_eigenpairs(scaled, space, self._rank, tolerance, self.options["iterations"], each=True)
        if not found.values.min() > torch.finfo(space.dtype).eps * found.values.max():
            raise not_positive()
        return {"vectors": found.vectors * scales, "corrections": 1 / found.values - 1, "rest": 1 / shifts}

    def _decay(self) -> list[float]:
        """For each leaf, or zeros where it cannot be told from the rest of the loss."""
        matrix = self.matrix
        try:
            squares = matrix if isinstance(matrix, SumOfSquares) else GaussNewton(matrix.training)
            multiples = squares.penalty.multiples
        except CurvatureError:
            multiples = None
        return multiples or [0.0] * len(self.space.counts)

    def probe(self, queries: Gradients) -> Probe:
        vectors, corrections, rest = (self.state[name] for name in ("vectors", "corrections", "rest"))
        return Plain(queries.like(rest * queries.dense() + (queries.dot(vectors) * corrections) @ vectors))

    def embedding(self, project: Project) -> Embed:
        vectors, scales = self.state["vectors"], self.state["rest"].sqrt()
        roots = (self.state["corrections"] + 1).sqrt() - 1

        def whiten(batch: Gradients) -> Gradients:
            return batch.like(scales * batch.dense() + (batch.dot(vectors) * roots) @ vectors / scales)

        return in_pieces(lambda batch: project(whiten(batch)))
