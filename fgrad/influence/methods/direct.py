"""Methods that factor a matrix once: `exact`, and `trak`, which keeps one column for each example."""

from __future__ import annotations

import functools
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from fgrad import random
from fgrad._core.arguments import check_count
from fgrad._dataset.gradients import Gradients
from fgrad._dataset.space import Picks
from fgrad._factors.projection import Sketch
from fgrad.curvature.squares import Columns, SumOfSquares
from fgrad.influence.methods.base import Embed, Plain, Probe, Project, State
from fgrad.influence.methods.inverse import Inverse, cholesky, half_solved, solved
from fgrad.influence.methods.kernel import Kernel, whitened
from fgrad.tree.display import Table

# Up to so many examples, trak needs no projection.
MAX_UNPROJECTED = 8192
_DEFAULT_DIM = 4096


class _Direct(Inverse):
    """The matrix is the examples' kernel, which is never stored, or lies in a space of `features`."""

    COLUMNS: ClassVar[Columns]
    RESOLVES_FLAT = True

    @property
    def kernel_size(self) -> int:
        return self.matrix.size * (self.squares.width if self.COLUMNS is None else 1)

    @property
    def uses_kernel(self) -> bool:
        raise NotImplementedError

    @property
    def side(self) -> int:
        """Of the matrix that is factored."""
        return self.kernel_size if self.uses_kernel else self.space.size

    def needed_bytes(self) -> int:
        # The rows are held, joined and scaled.
        rows = 3 * self.kernel_size * Gradients.join([self.example]).nbytes if self.uses_kernel else 0
        return 20 * self.side**2 + rows + super().needed_bytes()

    def least_damping(self) -> float:
        # Woodbury's identity subtracts, and so loses as many digits as the damping is small.
        return max(super().least_damping(), 1e-11 * self.uses_kernel)

    @functools.cached_property
    def _kernel(self) -> Kernel:
        """A stored factor would suit only its very rows, whose rounding a small damping magnifies."""
        return Kernel(
            self.squares.all_columns(self.COLUMNS), self.shifts(), self.matrix.size, self.training.group
        )

    def prepare(self) -> State:
        if self.uses_kernel:
            _ = self._kernel
        return {} if self.uses_kernel else {"factor": self._factor()}

    def restore(self, state: State) -> None:
        self.state = self.prepare() if self.uses_kernel else state

    def restored(self, state: State, damping: float) -> Self:
        return self if self.uses_kernel and damping == self.damping else super().restored(state, damping)

    def probe(self, queries: Gradients) -> Probe:
        if self.uses_kernel:
            return self._kernel.probe(queries)
        return self._probe(queries, solved(self.state["factor"], self.features(queries)))

    def self_products(self, batch: Gradients) -> Tensor:
        return self._kernel.self_products(batch) if self.uses_kernel else super().self_products(batch)

    def features(self, gradients: Gradients) -> Tensor:
        """(B, side)"""
        return gradients.dense()

    def _factor(self) -> Tensor:
        return cholesky(self.matrix.dense(), self.damping)

    def _probe(self, queries: Gradients, solutions: Tensor) -> Probe:
        return Plain(queries.like(solutions))


class Exact(_Direct):
    NAME = "exact"
    COLUMNS = None

    @property
    def uses_kernel(self) -> bool:
        if not isinstance(self.matrix, SumOfSquares) or self.kernel_size >= self.space.size:
            return False
        multiples = self.matrix.penalty.multiples
        return multiples is not None and min(multiples) + self.damping > 0

    def embedding(self, project: Project) -> Embed:
        if self.uses_kernel:
            return self._kernel.embedding(project)
        return lambda batch: project(batch.like(half_solved(self.state["factor"], batch.dense())))

    def details(self, title: str) -> Table:
        where = "through the examples' kernel" if self.uses_kernel else "in parameter space"
        return Table(f"{title}\nSolved {where}: a matrix of side {self.side:,}")


class Trak(_Direct):
    NAME = "trak"
    OPTIONS: ClassVar[dict[str, Any]] = {"dim": None, "seed": 0}
    COLUMNS = "residual"
    TAKES_HESSIAN = False
    TAKES_INTERACTION = False

    @property
    def uses_kernel(self) -> bool:
        return self.options["dim"] is None and self.matrix.size <= MAX_UNPROJECTED

    @property
    def side(self) -> int:
        check_count("dim", self.options["dim"])
        return self.kernel_size if self.uses_kernel else int(self.options["dim"] or _DEFAULT_DIM)

    @functools.cached_property
    def sketches(self) -> list[Sketch]:
        key, space = random.key(self.options["seed"], device=self.space.device), self.space
        return [Sketch(key, *pair, self.side) for pair in zip(space.names, space.specs, strict=True)]

    def features(self, gradients: Gradients, picks: Picks | None = None) -> Tensor:
        leaves = whitened(gradients, self.shifts()).leaves
        return gradients.total(
            self.sketches[n](leaves[n]) for n in (self.space.everything if picks is None else picks)
        )

    def embedding(self, project: Project) -> Embed:
        if self.uses_kernel:
            return self._kernel.embedding(project)
        return lambda batch: project(half_solved(self.state["factor"], self.features(batch)))

    def details(self, title: str) -> Table:
        what = f"The curvature along each example's residual, {'not ' * self.uses_kernel}projected"
        return Table(f"{title}\n{what}: a matrix of side {self.side:,}")

    def _factor(self) -> Tensor:
        total = torch.zeros(self.side, self.side, dtype=self.space.dtype, device=self.space.device)
        for features in map(self.features, self.squares.columns(self.COLUMNS)):
            total.addmm_(features.T, features)
        return cholesky(self.training.group.sum(total) / self.matrix.size, 1.0)

    def _probe(self, queries: Gradients, solutions: Tensor) -> Probe:
        return _Projected(self, queries, solutions)


class _Projected(Probe):
    def __init__(self, method: Trak, queries: Gradients, features: Tensor) -> None:
        self._method, self._queries, self._features = method, queries, features

    def _products(self, batch: Gradients, picks: Picks | None) -> Tensor:
        return self._method.features(batch, picks) @ self._features.T

    def _build(self) -> Gradients:
        method = self._method
        vectors = method.space.join([sketch.transposed(self._features) for sketch in method.sketches])
        return whitened(self._queries.like(vectors), method.shifts())
