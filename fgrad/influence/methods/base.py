"""What a method is: it turns the gradients of queries into a probe for the gradients of training examples."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from fgrad import tree
from fgrad._dataset.gradients import Gradients
from fgrad._dataset.space import Picks
from fgrad._dataset.training import Training
from fgrad._torch import devices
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

    def inner_product(self) -> Method | None:
        """The method in whose products lengths are measured, or None for the plain ones."""
        return None if self.MAKES_PASSES else self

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

    def inner_product(self) -> None:
        return None

    def self_products(self, batch: Gradients) -> Tensor:
        return batch.square_norms

    def embedding(self, project: Project) -> Embed:
        return project


class Cosine(Method):
    NAME = "cos"
    DEGREE = 0

    def probe(self, queries: Gradients) -> Probe:
        return Directions(Plain(unit(queries)))

    def inner_product(self) -> None:
        return None

    def weights(self, batch: Gradients) -> Tensor:
        return inverse_lengths(batch)

    def self_products(self, batch: Gradients) -> Tensor:
        weights = self.weights(batch)
        return torch.where(weights == 0, 0, 1 / weights)

    def embedding(self, project: Project) -> Embed:
        return lambda batch: project(unit(batch))


class Directions(Probe):
    """Another probe, for gradients whose products may underflow."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe

    def products(self, batch: Gradients, picks: Picks | None = None) -> Tensor:
        if batch.lifted[1] is None:
            return self._probe.products(batch, picks)
        weights = inverse_lengths(batch)[:, None]
        return self._probe.products(unit(batch), picks) / torch.where(weights == 0, 1, weights)

    def _build(self) -> Gradients:
        return self._probe.built


def unit(batch: Gradients) -> Gradients:
    lifted = batch.lifted[0]
    return lifted.scaled(torch.where(lifted.square_norms == 0, 0, lifted.square_norms.rsqrt()))


def inverse_lengths(batch: Gradients) -> Tensor:
    """Bounded, so as not to overflow. `Directions` makes up for that."""
    lifted, powers = batch.lifted
    inverse = lifted.square_norms.rsqrt()
    if powers is not None:
        inverse = (inverse * (-powers).exp2()).clamp(max=torch.finfo(inverse.dtype).max / 256)
    return torch.where(lifted.square_norms == 0, 0, inverse)


def placed(state: State, device: torch.device) -> State:
    """A stored state on the device. A factor stays where there is float64."""

    def place(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return leaf.to(devices.float64_home(device) if leaf.dtype == torch.float64 else device)

    moved: State = tree.map(place, state)
    return moved
