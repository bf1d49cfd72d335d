"""What a method is: it turns the gradients of queries into a probe for the gradients of training examples."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from fgrad import tree
from fgrad._torch import devices
from fgrad.curvature.kronecker import Kronecker
from fgrad.curvature.operators import Curvature, SumOfSquares
from fgrad.curvature.solvers import NotPositiveError
from fgrad.data.gradients import Gradients
from fgrad.data.space import Picks
from fgrad.data.training import Training
from fgrad.tree.display import Table

# Tensors and plain values: all that a method has learnt from the data.
State = dict[str, Any]
# A linear map that keeps products, at least on average: gradients or (B, n) vectors -> (B, width).
Project = Callable[[Gradients | Tensor], Tensor]
Embed = Callable[[Gradients], Tensor]


class Probe:
    """Q preconditioned gradients, in whatever form is cheapest to multiply with."""

    def products(self, batch: Gradients, picks: Picks | None = None) -> Tensor:
        """(B, Q), over the picked entries or all."""
        is_partial = picks is not None and (
            not picks or any(entries is not None for entries in picks.values())
        )
        if is_partial or not batch.has_factors:
            return batch.cross(self.built, picks)
        return self._products(batch, picks)

    @functools.cached_property
    def built(self) -> Gradients:
        """In the parameters' own coordinates."""
        return self._build()

    def _products(self, batch: Gradients, picks: Picks | None) -> Tensor:
        """Of whole leaves."""
        return batch.cross(self.built, picks)

    def _build(self) -> Gradients:
        raise NotImplementedError


class Plain(Probe):
    def __init__(self, vectors: Gradients) -> None:
        self._vectors = vectors

    def _build(self) -> Gradients:
        return self._vectors


class Method:
    NAME: ClassVar[str]
    OPTIONS: ClassVar[Mapping[str, Any]] = {}  # with their defaults
    # How many whole gradients one query takes while it is being scored.
    COPIES: ClassVar[int] = 0
    # Whether a probe takes passes over the data, in which all ranks must hold the same queries.
    MAKES_PASSES: ClassVar[bool] = False
    # The power of the training example's gradient that a score grows with.
    DEGREE: ClassVar[int] = 1

    def __init__(self, training: Training, options: Mapping[str, Any]) -> None:
        self.training, self.space, self.options = training, training.space, {**self.OPTIONS, **options}
        self.state: State = {}
        self.automatic: list[str] = []  # the settings that the user left to fgrad

    def needed_bytes(self) -> int:
        return self.query_bytes()

    def query_bytes(self) -> int:
        """For one query, besides its factors."""
        return self.COPIES * self.space.size * self.space.dtype.itemsize

    def prepare(self) -> State:
        return {}

    def restore(self, state: State) -> None:
        self.state = state

    def probe(self, queries: Gradients) -> Probe:
        raise NotImplementedError

    def weights(self, batch: Gradients) -> Tensor | float:
        """What each training example's products are multiplied by."""
        return 1.0

    def self_products(self, batch: Gradients) -> Tensor:
        """(B,), before the weights."""
        return self.probe(batch).products(batch).diagonal()

    def embedding(self, project: Project) -> Embed:
        """Whitens gradients and projects them. The product of two results is a score, but for the unit."""
        raise NotImplementedError

    def portable_state(self) -> State:
        """What another fit with the same settings needs, to give the same embedding."""
        return self.state

    def settings(self) -> list[str]:
        return [f"{name}={value!r}" for name, value in self.options.items() if value != self.OPTIONS[name]]

    def details(self, title: str) -> Table:
        return Table(title)


class Dot(Method):
    NAME = "dot"

    def probe(self, queries: Gradients) -> Probe:
        return Plain(queries)

    def self_products(self, batch: Gradients) -> Tensor:
        return batch.square_norms

    def embedding(self, project: Project) -> Embed:
        return project


class Cosine(Method):
    NAME = "cos"
    DEGREE = 0

    def probe(self, queries: Gradients) -> Probe:
        return _Directions(_unit(queries))

    def weights(self, batch: Gradients) -> Tensor:
        return _inverse_lengths(batch)

    def self_products(self, batch: Gradients) -> Tensor:
        weights = self.weights(batch)
        return torch.where(weights == 0, 0, 1 / weights)

    def embedding(self, project: Project) -> Embed:
        return lambda batch: project(_unit(batch))


class _Directions(Plain):
    def products(self, batch: Gradients, picks: Picks | None = None) -> Tensor:
        if batch.lifted[1] is None:
            return super().products(batch, picks)
        weights = _inverse_lengths(batch)[:, None]
        return super().products(_unit(batch), picks) / torch.where(weights == 0, 1, weights)


def _unit(batch: Gradients) -> Gradients:
    lifted = batch.lifted[0]
    return lifted.scaled(torch.where(lifted.square_norms == 0, 0, lifted.square_norms.rsqrt()))


def _inverse_lengths(batch: Gradients) -> Tensor:
    """Bounded, so as not to overflow. `_Directions` makes up for that."""
    lifted, powers = batch.lifted
    inverse = lifted.square_norms.rsqrt()
    if powers is not None:
        inverse = (inverse * (-powers).exp2()).clamp(max=torch.finfo(inverse.dtype).max / 256)
    return torch.where(lifted.square_norms == 0, 0, inverse)


class Inverse(Method):
    """Scores are `g_q · (H + λI)⁻¹ g_i / N`, or an approximation of that."""

    COPIES = 2
    TAKES_HESSIAN: ClassVar[bool] = True
    TAKES_INTERACTION: ClassVar[bool] = True
    DAMPING_SHARE: ClassVar[float] = 0.01  # of `largest()`, for damping="auto"
    # Whether it stays accurate in directions that are far flatter than the sharpest, with next to no damping.
    RESOLVES_FLAT: ClassVar[bool] = False

    def __init__(self, matrix: Curvature, options: Mapping[str, Any]) -> None:
        super().__init__(matrix._training, options)
        if not (self.TAKES_HESSIAN or isinstance(matrix, SumOfSquares)):
            raise ValueError(
                f'method="{self.NAME}" needs a sum of squares, which the Hessian is not. Use "exact", "cg", '
                '"lissa" or "arnoldi", or curvature="ggn".'
            )
        if not self.takes(matrix):
            raise ValueError(
                f'method="{self.NAME}" needs a curvature for each example, but in this loss the examples of '
                'a batch interact. Use "exact", "ekfac" or "cg", or curvature="empirical_fisher".'
            )
        self.matrix, self.damping = matrix, 0.0

    @classmethod
    def takes(cls, matrix: Curvature) -> bool:
        is_by_batch = matrix._training.size < matrix._training.origin.size
        return (cls.TAKES_HESSIAN or isinstance(matrix, SumOfSquares)) and (
            cls.TAKES_INTERACTION or not is_by_batch
        )

    @property
    def squares(self) -> SumOfSquares:
        assert isinstance(self.matrix, SumOfSquares)
        return self.matrix

    def largest(self) -> float:
        """About the largest eigenvalue of what is inverted."""
        return self.matrix._largest

    def least_damping(self) -> float:
        """Below this share of `largest()`, rounding would pass for curvature."""
        return 30 * torch.finfo(self.space.dtype).eps ** 2

    @functools.cached_property
    def blocks(self) -> Kronecker:
        """EK-FAC of the curvature, which must be a sum of squares."""
        return self.matrix.ekfac()

    def restored(self, state: State, damping: float) -> Self:
        """With the `portable_state` of another fit like this one, and nothing cached from its own."""
        other = copy.copy(self)
        other.state, other.damping = state, damping
        for name in vars(self):
            if isinstance(getattr(type(self), name, None), functools.cached_property):
                delattr(other, name)
        return other

    def weights(self, batch: Gradients) -> float:
        return 1 / self.training.origin.size

    def settings(self) -> list[str]:
        return [f"curvature={self.matrix._title()}", f"damping={self.damping:.3g}", *super().settings()]

    def shifts(self) -> list[float]:
        """For each leaf, the damping plus the curvature of weight decay."""
        multiples = self.squares._penalty.multiples
        if multiples is None:
            raise ValueError(
                f'method="{self.NAME}" can include plain weight decay, but the loss has another penalty. '
                'Use "ekfac" or "cg".'
            )
        if min(multiples) + self.damping <= 0:
            raise NotPositiveError
        return [multiple + self.damping for multiple in multiples]


def cholesky(matrix: Tensor, shift: float) -> Tensor:
    """Of `matrix + shift * I`, in float64. It may overwrite `matrix`."""
    eps = torch.finfo(matrix.dtype).eps
    noise = eps * float(matrix.diagonal().abs().max())
    matrix = devices.widened(matrix)
    diagonal = matrix.diagonal().clone()
    # A shift below the rounding of the large entries cannot keep a singular matrix positive. So each entry
    # of the diagonal also gets its own rounding, which leaves the small ones as they are.
    for jitter in (2, 16, 128) if 0 < shift < 16 * noise else (0,):
        matrix.diagonal().copy_(diagonal * (1 + jitter * eps) + shift)
        factor: Tensor
        factor, failure = torch.linalg.cholesky_ex(matrix)
        # A singular matrix can pass by rounding, and would then give scores that are all noise.
        if not failure and factor.diagonal().square().min() > min(64 * noise, shift / 2 or torch.inf):
            return factor
    raise NotPositiveError


def placed(state: State, device: torch.device) -> State:
    """A stored state on the device. A factor stays where there is float64."""

    def place(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return leaf.to(devices.float64_home(device) if leaf.dtype == torch.float64 else device)

    moved: State = tree.map(place, state)
    return moved


def in_pieces(embed: Embed) -> Embed:
    """For an embedding that builds whole gradients."""
    return lambda batch: torch.cat([embed(part) for part in batch.split(2**24 // max(batch.space.size, 1))])


def half_solved(factor: Tensor, rows: Tensor) -> Tensor:
    """(Q, n) -> (Q, n): times the inverse of the factor alone."""
    half: Tensor = torch.linalg.solve_triangular(factor, devices.widened(rows.T), upper=False)
    return half.T.to(rows)


def solved(factor: Tensor, rows: Tensor) -> Tensor:
    """(Q, n) -> (Q, n). `cholesky_solve` would copy the factor."""
    half = torch.linalg.solve_triangular(factor, devices.widened(rows.T), upper=False)
    found: Tensor = torch.linalg.solve_triangular(factor.T, half, upper=True)
    return found.T.to(rows)
