"""Methods that factor a matrix once: `exact`, and `trak`, which keeps one column for each example."""

from __future__ import annotations

import functools
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from fgrad import random
from fgrad.curvature.operators import Columns, SumOfSquares
from fgrad.data.gradients import Gradients
from fgrad.data.space import Picks
from fgrad.influence.methods.base import (
    Embed,
    Inverse,
    Plain,
    Probe,
    Project,
    State,
    cholesky,
    half_solved,
    solved,
)
from fgrad.influence.methods.kernel import Kernel, whitened
from fgrad.per_example.projection import Sketch
from fgrad.transforms.axes import check_count
from fgrad.tree.display import Table

# Up to so many examples, trak needs no projection.
MAX_UNPROJECTED = 8192
_DEFAULT_DIM = 4096


class _Direct(Inverse):
    COLUMNS: ClassVar[Columns]
    RESOLVES_FLAT = True

    @property
    def kernel_size(self) -> int:
        return self.training.size * (self.squares._width if self.COLUMNS is None else 1)

    @property
    def side(self) -> int:
        """Of the matrix that is factored."""
        raise NotImplementedError

    @property
    def uses_kernel(self) -> bool:
        raise NotImplementedError

    def needed_bytes(self) -> int:
        # The rows are held, joined and scaled.
        rows = 3 * self.kernel_size * self._bytes_each if self.uses_kernel else 0
        return 20 * self.side**2 + rows + super().needed_bytes()

    def least_damping(self) -> float:
        # Woodbury's identity subtracts, and so loses as many digits as the damping is small.
        return max(super().least_damping(), 1e-11 * self.uses_kernel)

    @functools.cached_property
    def _bytes_each(self) -> int:
        return Gradients.join([self.training.of_loss(self.training.first())]).nbytes

    @functools.cached_property
    def _kernel(self) -> Kernel:
        return Kernel(self.squares._all_columns(self.COLUMNS), self.shifts(), self.training.size)

    def prepare(self) -> State:
        return {"factor": self._kernel.factor(self.training.group) if self.uses_kernel else self._factor()}

    def restore(self, state: State) -> None:
        self.state = state or self.prepare()

    def probe(self, queries: Gradients) -> Probe:
        if self.uses_kernel:
            return self._kernel.probe(self.state["factor"], queries)
        return self._probe(queries)

    def self_products(self, batch: Gradients) -> Tensor:
        if self.uses_kernel:
            return self._kernel.self_products(self.state["factor"], batch)
        return super().self_products(batch)

    def portable_state(self) -> State:
        # A kernel's factor suits only its very rows, whose rounding a small damping magnifies.
        return {} if self.uses_kernel else self.state

    def restored(self, state: State, damping: float) -> Self:
        if self.uses_kernel and damping == self.damping:
            return self
        other = super().restored(state, damping)
        if self.uses_kernel:
            other.state = other.prepare()
        return other

    def embedding(self, project: Project) -> Embed:
        if self.uses_kernel:
            return self._kernel.embedding(self.state["factor"], project)
        return lambda batch: project(self._whiten(batch))

    def _whiten(self, batch: Gradients) -> Gradients | Tensor:
        raise NotImplementedError

    def details(self, title: str) -> Table:
        return Table(f"{title}\n{self._describe()}: a matrix of side {self.side:,}")

    def _factor(self) -> Tensor:
        raise NotImplementedError

    def _probe(self, queries: Gradients) -> Probe:
        raise NotImplementedError

    def _describe(self) -> str:
        raise NotImplementedError


class Exact(_Direct):
    NAME = "exact"
    COLUMNS = None

    @property
    def uses_kernel(self) -> bool:
        if not isinstance(self.matrix, SumOfSquares) or self.kernel_size >= self.space.size:
            return False
        multiples = self.matrix._penalty.multiples
        return multiples is not None and min(multiples) + self.damping > 0

    @property
    def side(self) -> int:
        return self.kernel_size if self.uses_kernel else self.space.size

    def _factor(self) -> Tensor:
        return cholesky(self.matrix._dense(), self.damping)

    def _probe(self, queries: Gradients) -> Probe:
        return Plain(queries.like(solved(self.state["factor"], queries.dense())))

    def _whiten(self, batch: Gradients) -> Gradients:
        return batch.like(half_solved(self.state["factor"], batch.dense()))

    def _describe(self) -> str:
        return "Solved through the examples' kernel" if self.uses_kernel else "Solved in parameter space"


class Trak(_Direct):
    NAME = "trak"
    OPTIONS: ClassVar[dict[str, Any]] = {"dim": None, "seed": 0}
    COLUMNS = "residual"
    TAKES_HESSIAN = False
    TAKES_INTERACTION = False

    @property
    def uses_kernel(self) -> bool:
        return self.options["dim"] is None and self.training.size <= MAX_UNPROJECTED

    @property
    def side(self) -> int:
        check_count("dim", self.options["dim"])
        return self.kernel_size if self.uses_kernel else int(self.options["dim"] or _DEFAULT_DIM)

    @functools.cached_property
    def sketches(self) -> list[Sketch]:
        key, space = random.key(self.options["seed"], device=self.space.device), self.space
        return [Sketch(key, *pair, self.side) for pair in zip(space.names, space.outlines, strict=True)]

    def features(self, gradients: Gradients, picks: Picks | None = None) -> Tensor:
        """(B, dim)"""
        leaves = whitened(gradients, self.shifts()).leaves
        return gradients.total(
            self.sketches[n](leaves[n]) for n in (self.space.everything if picks is None else picks)
        )

    def _factor(self) -> Tensor:
        total = torch.zeros(self.side, self.side, dtype=self.space.dtype, device=self.space.device)
        for columns in self.squares._columns(self.COLUMNS):
            features = self.features(columns)
            total.addmm_(features.T, features)
        return cholesky(self.training.group.sum(total) / self.training.size, 1.0)

    def _probe(self, queries: Gradients) -> Probe:
        return _Projected(self, queries, solved(self.state["factor"], self.features(queries)))

    def _whiten(self, batch: Gradients) -> Tensor:
        return half_solved(self.state["factor"], self.features(batch))

    def _describe(self) -> str:
        return f"The curvature along each example's residual, {'not ' * self.uses_kernel}projected"


class _Projected(Probe):
    def __init__(self, method: Trak, queries: Gradients, features: Tensor) -> None:
        self._method, self._queries, self._features = method, queries, features

    def _products(self, batch: Gradients, picks: Picks | None) -> Tensor:
        return self._method.features(batch, picks) @ self._features.T

    def _build(self) -> Gradients:
        method = self._method
        vectors = method.space.join([sketch.transposed(self._features) for sketch in method.sketches])
        return whitened(self._queries.like(vectors), method.shifts())
