"""A batch loss as terms that each add up over the examples, and divide by another such sum, or by nothing.

Called on one example, a mean over tokens divides by that example's own tokens. With all the data as one batch
it divides by everyone's. So the terms are found, and each is given the factor that it has in the whole.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgrad.data.objective.reductions import Reduction, Reductions, Site
from fgrad.transforms.reverse import split_loss

Loss = Callable[..., Tensor]

# Stands in for a divisor. No `clamp(min=1)` or added epsilon changes it, and it fits in half precision.
_DIVISOR = 2.0**14


class Evaluated(NamedTuple):
    loss: Tensor
    divisors: Tensor  # (J,)
    totals: list[Tensor]  # what those divide, unless it is zero wherever they are


@dataclass
class Terms:
    """The dicts lead to the number of a divisor."""

    means: dict[Site, int] = field(default_factory=dict)  # that count for themselves, as cross-entropy does
    divisors: dict[Site, int] = field(default_factory=dict)  # sums of data, as `mask.sum()`
    divided: dict[Site, int] = field(default_factory=dict)  # by one of those
    quotients: dict[Site, int] = field(default_factory=dict)  # divisions by any other count
    sums: set[Site] = field(default_factory=set)  # that nothing divides
    plain_means: set[Site] = field(default_factory=set)
    has_penalty: bool = False
    has_divided_penalty: bool = False  # by the number of examples
    is_divided: bool = False  # whether the sums and the rest are all divided by that number

    @property
    def count(self) -> int:
        """J"""
        return len(self.means) + len(self.divisors) + len(self.quotients)

    @property
    def grows(self) -> bool:
        """Whether some terms grow with the number of examples, beside the rest."""
        return bool(self.sums) or self.is_divided

    def as_divided(self) -> Terms:
        """A mean plus a divided penalty is a sum plus that penalty, all divided by the number of examples."""
        return dataclasses.replace(self, sums=self.plain_means, plain_means=set(), is_divided=True)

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
        counts: list[Any] = [0] * self.count
        totals: list[Tensor] = []
        factors = factors * of_sums if self.is_divided else factors

        def term(total: Tensor, factor: Tensor) -> Tensor:
            totals.append(total)
            return _wide(total) * factor.to(total.device)

        def unless_empty(number: int, value: Tensor, otherwise: Tensor | float) -> Tensor:
            return value if empty is None else torch.where(empty[number], otherwise, value)

        def handle(site: Site, reduction: Reduction) -> Tensor:
            if site in self.sums:
                return _wide(reduction.result()) * of_sums ** (1 / reduction.power)
            if (number := self.quotients.get(site)) is not None:
                counts[number] = reduction.divisor
                return term(reduction.input, factors[number])
            if not (site in self.means or site in self.divided or site in self.divisors):
                return reduction.result()
            total, count = reduction.parts() if reduction.is_mean else (reduction.result(), 0)
            if (number := self.divisors.get(site)) is not None:
                counts[number] = total
                return unless_empty(number, factors.new_full(total.shape, _DIVISOR), 0.0).to(total.device)
            if (number := self.divided.get(site)) is not None:
                return term(total, unless_empty(number, factors[number] * _DIVISOR, of_sums))
            if not reduction.is_mean:  # the loss divides it by the number of its entries
                count = reduction.input.numel()
                total = _wide(total) * count
            counts[self.means[site]] = count
            return _wide(total) * factors[self.means[site]].to(total.device)

        mode = Reductions(handle, without_draws=without_draws, with_divisions=bool(self.quotients))
        value = mode.around(lambda: split_loss(loss(*args), False)[0])
        found = [
            n.reshape(()).to(factors) if isinstance(n, Tensor) else factors.new_full((), n) for n in counts
        ]
        return Evaluated(value, torch.stack(found) if found else factors[:0], totals)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
