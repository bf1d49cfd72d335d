"""A batch loss as terms that each add up over the examples, and divide by another such sum, or by nothing.

Called on one example, a mean over tokens divides by that example's own tokens. With all the data as one batch
it divides by everyone's. So the terms are found, and each is given the factor that it has in the whole.
"""

from __future__ import annotations

import enum
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgrad._core.results import Loss, split_loss
from fgrad._dataset.objective.reductions import Reduction, Reductions, Site
from fgrad._factors.terms import wide

# Stands in for a divisor. No `clamp(min=1)` or added epsilon changes it, and it fits in half precision.
_DIVISOR = 2.0**14


class Evaluated(NamedTuple):
    loss: Tensor
    divisors: Tensor  # (J,)
    totals: list[Tensor]  # what those divide, unless it is zero wherever they are

    def has_dividend(self) -> Tensor:
        none = self.divisors.new_zeros((), dtype=torch.bool)
        return sum((total.detach().any().to(none.device) for total in self.totals), none)


class Role(enum.Enum):
    MEAN = enum.auto()  # that counts for itself, as cross-entropy does
    DIVISOR = enum.auto()  # a sum of data, as `mask.sum()` or `mask.sum(0)`
    DIVIDED = enum.auto()  # by one of those
    QUOTIENT = enum.auto()  # a division by any other count
    DIVIDEND = enum.auto()  # of such a division
    SUM = enum.auto()  # that nothing divides
    PLAIN_MEAN = enum.auto()


_UNDIVIDED = {Role.SUM, Role.PLAIN_MEAN}  # by anything but the number of examples


class Term(NamedTuple):
    role: Role
    size: int = 0  # how many divisors it gives
    divisor: Site = None  # if it is divided


@dataclass(frozen=True)
class Terms:
    sites: dict[Site, Term] = field(default_factory=dict)
    is_divided: bool = False  # whether the sums and the rest are all divided by the number of examples

    @functools.cached_property
    def _places(self) -> dict[Site, slice]:
        """Among the J divisors."""
        ends = itertools.accumulate(term.size for term in self.sites.values())
        pairs = zip(self.sites.items(), ends, strict=True)
        return {site: slice(end - term.size, end) for (site, term), end in pairs if term.size}

    def has(self, role: Role) -> bool:
        return any(term.role is role for term in self.sites.values())

    @property
    def count(self) -> int:
        """J"""
        return sum(term.size for term in self.sites.values())

    @property
    def has_sums(self) -> bool:
        return self.has(Role.SUM)

    @property
    def has_columns(self) -> bool:
        return self.count > len(self._places)

    @property
    def is_one(self) -> bool:
        """Whether there is one divisor, or there are only sums."""
        return self.count + self.has_sums == 1 and not self.has(Role.PLAIN_MEAN)

    @property
    def grows(self) -> bool:
        """Whether some terms grow with the number of examples, beside the rest."""
        return self.has_sums or self.is_divided

    def as_divided(self) -> Terms:
        """A mean plus a divided penalty is a sum plus that penalty, all divided by the number of examples."""
        sums = {site: Term(Role.SUM) for site, term in self.sites.items() if term.role is Role.PLAIN_MEAN}
        return Terms(self.sites | sums, is_divided=True)

    def beside(self, earlier: Terms) -> Terms:
        """With the terms of other batches. One that lacks a term can hide a divisor, but not feign one."""
        sites = earlier.sites | self.sites
        for site, term in earlier.sites.items():
            if term.role not in _UNDIVIDED:
                sites[site] = term
            elif {term.role, sites[site].role} == _UNDIVIDED:  # as with `/ max(len(selected), 1)`
                sites[site] = Term(Role.MEAN, 1)
        return Terms(sites)

    def run(
        self,
        loss: Loss,
        args: Sequence[Any],
        factors: Tensor,
        of_sums: Tensor | float = 1.0,
        *,
        empty: Tensor | None = None,
        without_draws: bool = False,
    ) -> Evaluated:
        """The loss with `factors[j]` in place of dividing by divisor j, and `of_sums` times its sums.

        Where `empty[j]`, the divisor of the whole batch is zero, and the loss deals with that itself.
        """
        counts: dict[Site, Any] = {}
        totals: list[Tensor] = []
        factors = factors * of_sums if self.is_divided else factors

        def factor(site: Site) -> Tensor:
            """Of several, the largest. The others are made up for in the divisor."""
            own = factors[self._places[site]]
            return own[0] if len(own) == 1 else own.gather(0, own.abs().argmax()[None])[0]

        def stand_in(site: Site) -> Tensor:
            own = factors[self._places[site]]
            found = torch.full_like(own, _DIVISOR)
            if len(own) > 1:
                found = torch.where(own == 0, math.inf, found * factor(site) / torch.where(own == 0, 1, own))
            return found if empty is None else torch.where(empty[self._places[site]], 0.0, found)

        def dividend(total: Tensor, by: Tensor) -> Tensor:
            totals.append(total)
            return wide(total) * by.to(total.device)

        def handle(site: Site, reduction: Reduction) -> Tensor:
            role, _, divisor = self.sites.get(site, Term(Role.PLAIN_MEAN))
            if role in (Role.PLAIN_MEAN, Role.DIVIDEND):
                return reduction.result()
            if role is Role.SUM:
                return wide(reduction.result()) * of_sums ** (1 / reduction.power)
            if role is Role.QUOTIENT:
                counts[site] = reduction.divisor
                return dividend(reduction.input, factor(site))
            total, count = reduction.parts() if reduction.is_mean else (reduction.result(), 0)
            if role is Role.DIVISOR:
                counts[site] = total
                return stand_in(site).view(total.shape).to(total.device)
            if role is Role.DIVIDED:
                by = factor(divisor) * _DIVISOR
                is_empty = None if empty is None else empty[self._places[divisor]].all()
                return dividend(total, by if is_empty is None else torch.where(is_empty, of_sums, by))
            if not reduction.is_mean:  # the loss divides it by the number of its entries
                count = reduction.input.numel()
                total = wide(total) * count
            counts[site] = count
            return wide(total) * factors[self._places[site]].view(total.shape).to(total.device)

        def divisors(site: Site) -> Tensor:
            found, size = counts.get(site, 0), self.sites[site].size
            return (
                found.reshape(size).to(factors)
                if isinstance(found, Tensor)
                else factors.new_full((size,), found)
            )

        mode = Reductions(handle, without_draws=without_draws, with_divisions=self.has(Role.QUOTIENT))
        value = mode.around(lambda: split_loss(loss(*args), False)[0])
        return Evaluated(value, torch.cat([factors.new_zeros(0), *map(divisors, self._places)]), totals)
