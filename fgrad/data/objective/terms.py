"""A batch loss as terms that each add up over the examples, and divide by another such sum, or by nothing.

Called on one example, a mean over tokens divides by that example's own tokens. With all the data as one batch
it divides by everyone's. So the terms are found, and each is given the factor that it has in the whole.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgrad.calls.draws import Keys
from fgrad.data.objective.reductions import Masking, Reduction, Reductions, Site
from fgrad.errors import tolerating
from fgrad.per_example.examples import Examples
from fgrad.transforms.axes import Indices
from fgrad.transforms.grad import MarkedCall
from fgrad.transforms.reverse import Reverse, record, split_loss

Loss = Callable[..., Tensor]

# Stands in for a divisor. No `clamp(min=1)` or added epsilon changes it, and it fits in half precision.
_DIVISOR = 2.0**14
# A sum of data is multiplied by this, to see which terms it divides.
_NUDGE = 1.37


@dataclass
class Terms:
    """The dicts lead to the number of a divisor."""

    means: dict[Site, int] = field(default_factory=dict)  # that count for themselves, as cross-entropy does
    divisors: dict[Site, int] = field(default_factory=dict)  # sums of data, as `mask.sum()`
    divided: dict[Site, int] = field(default_factory=dict)  # by one of those
    sums: set[Site] = field(default_factory=set)  # that nothing divides
    plain_means: set[Site] = field(default_factory=set)
    has_penalty: bool = False
    has_divided_penalty: bool = False  # by the number of examples
    is_divided: bool = False  # whether the sums and the rest are all divided by that number

    @property
    def count(self) -> int:
        """J"""
        return len(self.means) + len(self.divisors)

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
        without_draws: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """The loss with `factors[j]` in place of dividing by divisor j, and the divisors, `(J,)`."""
        counts: list[Any] = [0] * self.count
        factors = factors * of_sums if self.is_divided else factors

        def handle(site: Site, reduction: Reduction) -> Tensor:
            if site in self.sums:
                return _wide(reduction.result()) * of_sums ** (1 / reduction.power)
            if not (site in self.means or site in self.divided or site in self.divisors):
                return reduction.result()
            total, count = reduction.parts() if reduction.is_mean else (reduction.result(), 0)
            if site in self.divisors:
                counts[self.divisors[site]] = total
                return torch.full(total.shape, _DIVISOR, dtype=factors.dtype, device=total.device)
            if site in self.divided:
                return _wide(total) * (factors[self.divided[site]].to(total.device) * _DIVISOR)
            if not reduction.is_mean:  # the loss divides it by the number of its entries
                count = reduction.input.numel()
                total = _wide(total) * count
            counts[self.means[site]] = count
            return _wide(total) * factors[self.means[site]].to(total.device)

        value = Reductions(handle, without_draws=without_draws).around(
            lambda: split_loss(loss(*args), False)[0]
        )
        found = [
            n.reshape(()).to(factors) if isinstance(n, Tensor) else factors.new_full((), n) for n in counts
        ]
        return value, torch.stack(found) if found else factors[:0]


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class _Seen(NamedTuple):
    entries: int
    shape: torch.Size
    is_mean: bool
    may_vary: bool  # what a mean divides by, between examples of one shape
    effect: float | None  # the part of the loss that is due to it. None for a sum of data


def find_terms(
    loss: Loss,
    params: MarkedCall,
    examples: Examples,
    rows: Indices,
    has_label: Callable[[int], bool],
    *,
    counts_every_mean: bool = False,
) -> Terms:
    """From a batch and the same batch twice over. `has_label` tells whether the data holds an integer."""

    def survey(indices: Indices, nudged: Site = None) -> dict[Site, _Seen]:
        return _survey(loss, params, examples, indices, has_label, nudged)

    once, twice = survey(rows), survey([*rows, *rows])
    over_examples = {
        site: seen
        for site, seen in once.items()
        if site in twice and (twice[site].entries, twice[site].shape) == (2 * seen.entries, seen.shape)
    }
    effects = {site: seen.effect for site, seen in over_examples.items() if seen.effect}

    def is_scaled(site: Site, other: dict[Site, _Seen], factor: float) -> bool:
        return site in other and math.isclose(other[site].effect or 0, effects[site] * factor, rel_tol=0.05)

    terms = Terms()
    for site, seen in once.items():
        if seen.effect and site in twice and (again := twice[site]) and again[:2] == seen[:2]:
            terms.has_penalty |= again.effect == seen.effect
            terms.has_divided_penalty |= math.isclose(2 * (again.effect or 0), seen.effect, rel_tol=0.01)
    for site, seen in over_examples.items():
        if seen.effect is None and seen.shape.numel() == 1:
            with tolerating():  # it may be an index
                nudged = survey(rows, site)
                divided = [term for term in effects if is_scaled(term, nudged, 1 / _NUDGE)]
                if divided:
                    terms.divided |= dict.fromkeys(divided, terms.count)
                    terms.divisors[site] = terms.count
    for site in effects.keys() - terms.divided.keys():
        seen = once[site]
        if is_scaled(site, twice, 2):
            terms.sums.add(site)
        elif seen.shape.numel() == 1 and (
            (seen.may_vary or counts_every_mean) if seen.is_mean else (seen.may_vary and counts_every_mean)
        ):
            terms.means[site] = -1
        else:
            terms.plain_means.add(site)
    in_order = [site for site in once if site in terms.means]  # the same on every rank
    terms.means = {site: number for number, site in enumerate(in_order, len(terms.divisors))}
    return terms


def _survey(
    loss: Loss,
    params: MarkedCall,
    examples: Examples,
    indices: Indices,
    has_label: Callable[[int], bool],
    nudged: Site,
) -> dict[Site, _Seen]:
    found: dict[Site, tuple[_Seen, Tensor]] = {}
    count = len(params.marked)

    def run(tensors: list[Tensor]) -> tuple[Tensor, None]:
        def handle(site: Site, reduction: Reduction) -> Tensor:
            result, labels = reduction.result(), reduction.labels
            may_vary = (
                mode.has_selected or (reduction.is_mean and reduction.is_weighted) or reduction.skips_nan
            )
            if labels is not None and reduction.is_mean:
                may_vary |= labels.numel() != len(indices) or has_label(reduction.ignored_label)
            seen = _Seen(reduction.input.numel(), result.shape, reduction.is_mean, may_vary, None)
            found[site] = seen, result
            return result * _NUDGE if site == nudged else result.clone()

        found.clear()
        mode = Masking(handle, without_draws=True)
        args = params.like_marked(tensors[:count]), *examples.batch(tensors[count:], indices)
        return mode.around(lambda: split_loss(loss(*args), False)[0]), None

    def finish(scope: Reverse, leaves: list[Tensor], value: Tensor) -> dict[Site, _Seen]:
        tracked = {site: result for site, (_, result) in found.items() if result.requires_grad}
        slopes = (
            scope.gradients(value, list(tracked.values())) if value.requires_grad else [None] * len(tracked)
        )
        effects = {
            site: 0.0
            if slope is None
            else _effect(found[site][0], result.detach(), slope.detach(), len(indices))
            for (site, result), slope in zip(tracked.items(), slopes, strict=True)
        }
        return {site: seen._replace(effect=effects.get(site)) for site, (seen, _) in found.items()}

    return record(run, params.marked, examples.subset(indices), finish, set(), Keys())[2]


def _effect(seen: _Seen, result: Tensor, slope: Tensor, size: int) -> float:
    """Where the result is zero, or a mean of nothing, what it would be with a loss of 1 for each example."""
    effect = float((_wide(result) * slope).abs().sum())
    return effect if effect > 0 else float(slope.abs().sum()) * (1 if seen.is_mean else size)
