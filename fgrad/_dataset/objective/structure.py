"""The ways in which the loss of a batch can be made of its examples."""

from __future__ import annotations

from dataclasses import dataclass

from fgrad._dataset.objective.terms import Role, Terms


@dataclass(frozen=True)
class Mean:
    """Of the examples' own losses. Also a loss that takes one example only."""


@dataclass(frozen=True)
class Sum:
    """Of the examples' own losses."""


@dataclass(frozen=True)
class Weighted:
    """With `is_simple`, there is one divisor or only sums, and the rest is a penalty."""

    terms: Terms
    is_simple: bool

    @property
    def is_one_mean(self) -> bool:
        return self.is_simple and self.terms.has(Role.MEAN) and not self.terms.grows


@dataclass(frozen=True)
class Coupled:
    """The examples interact. With `is_constant`, the loss of one alone says nothing of it."""

    reused: tuple[int, ...]  # the model calls that need not be repeated when an example is removed
    is_constant: bool


Structure = Mean | Sum | Weighted | Coupled
