"""Guessing the terms of a loss, from a batch and the same batch twice over."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgrad.calls.draws import Keys
from fgrad.data.objective.reductions import Masking, Reduction, Reductions, Site
from fgrad.data.objective.terms import Loss, Terms
from fgrad.errors import tolerating
from fgrad.per_example.examples import Examples
from fgrad.per_example.terms import wide
from fgrad.per_example.values import batch_value
from fgrad.transforms.axes import Indices
from fgrad.transforms.grad import MarkedCall
from fgrad.transforms.reverse import Reverse, record, split_loss

# A sum of data is multiplied by this, to see which terms it divides ...
_NUDGE = 1.37
# ... and if it is zero, it is first given this value.
_SOME = 100.0


@dataclass
class Guesses:
    terms: Terms = field(default_factory=Terms)
    # If a sum is divided by a count that is no sum of data, such as `mask.numel() - mask.sum()`.
    with_quotients: Terms | None = None
    quotients_may_vary: bool = False  # between examples of one shape
    is_evident: bool = False  # whether the loss has terms, and it is known what divides each
    has_branched: bool = False


class _Seen(NamedTuple):
    entries: int
    shape: torch.Size
    is_mean: bool
    may_vary: bool  # what a mean divides by, between examples of one shape
    effect: float | None  # the part of the loss that is due to it. None for a sum of data
    is_zero: bool


class _Survey(NamedTuple):
    sites: dict[Site, _Seen]
    divisions: dict[Site, tuple[float, bool]]  # the divisor, and whether it may vary
    has_branched: bool

    def is_scaled(self, site: Site, other: _Survey, factor: float) -> bool:
        if site not in self.sites or site not in other.sites:
            return False
        return math.isclose(
            other.sites[site].effect or 0, (self.sites[site].effect or 0) * factor, rel_tol=0.05
        )


def guess_terms(
    loss: Loss,
    params: MarkedCall,
    examples: Examples,
    rows: Indices,
    has_label: Callable[[int], bool],
    *,
    counts_every_mean: bool = False,
) -> Guesses:
    """`has_label` tells whether the data holds an integer."""

    def survey(
        indices: Indices, site: Site = None, change: Callable[[Tensor], Tensor] = torch.clone
    ) -> _Survey:
        return _survey(loss, params, examples, indices, has_label, site, change)

    once, twice = survey(rows), survey([*rows, *rows])
    terms, over_examples, has_pairs = Terms(), {}, False
    for site, seen in once.sites.items():
        if (again := twice.sites.get(site)) is None or again.shape != seen.shape:
            continue
        if again.entries == 2 * seen.entries:
            over_examples[site] = seen
        has_pairs |= bool(seen.effect) and again.entries not in (seen.entries, 2 * seen.entries)
        if again.entries == seen.entries and seen.effect:
            terms.has_penalty = True
            terms.has_divided_penalty |= once.is_scaled(site, twice, 0.5)
    effects = [site for site, seen in over_examples.items() if seen.effect]
    divisions = {
        site: may_vary
        for site, (divisor, may_vary) in once.divisions.items()
        if math.isclose(twice.divisions.get(site, (math.nan,))[0], 2 * divisor, rel_tol=0.02)
    }
    for site, seen in over_examples.items():
        if seen.effect is not None or seen.shape.numel() != 1:
            continue
        with tolerating():  # it may be an index
            base = survey(rows, site, lambda result: result + _SOME) if seen.is_zero else once
            some = _SOME * seen.is_zero
            nudged = survey(rows, site, lambda result: (result + some) * _NUDGE)  # noqa: B023
            if divided := [term for term in effects if base.is_scaled(term, nudged, 1 / _NUDGE)]:
                terms.divided |= dict.fromkeys(divided, terms.count)
                terms.divisors[site] = terms.count
                divisions = {
                    s: v for s, v in divisions.items() if base.divisions.get(s) == nudged.divisions.get(s)
                }
    for site in (site for site in effects if site not in terms.divided):
        seen = once.sites[site]
        is_counted = (
            (seen.may_vary or counts_every_mean) if seen.is_mean else (seen.may_vary and counts_every_mean)
        )
        if once.is_scaled(site, twice, 2):
            terms.sums.add(site)
        elif is_counted and seen.shape.numel() == 1:
            terms.means[site] = terms.count
        else:
            terms.plain_means.add(site)
    others = {site for site in terms.plain_means if not once.sites[site].is_mean}
    is_evident = bool(effects) and not (others or has_pairs)
    guesses = Guesses(terms, None, any(divisions.values()), is_evident, once.has_branched)
    if divisions and not guesses.is_evident:
        quotients = {site: number for number, site in enumerate(divisions, terms.count)}
        guesses.with_quotients = dataclasses.replace(
            terms, quotients=quotients, plain_means=terms.plain_means - others
        )
    return guesses


def count_reductions(loss: Loss, params: MarkedCall, examples: Examples, rows: Indices) -> int:
    """The places at which the loss takes a sum or a mean of this batch."""
    places: set[Hashable] = set()

    def handle(site: Any, reduction: Reduction) -> Tensor:
        places.add(site[0])
        return reduction.result()

    def run(*args: Any) -> Any:
        return Reductions(handle, without_draws=True, with_divisions=False).around(lambda: loss(*args))

    with torch.enable_grad():
        batch_value(run, params, params.marked, examples, rows)
    return len(places)


def _survey(
    loss: Loss,
    params: MarkedCall,
    examples: Examples,
    indices: Indices,
    has_label: Callable[[int], bool],
    changed: Site,
    change: Callable[[Tensor], Tensor],
) -> _Survey:
    found: dict[Site, tuple[_Seen, Tensor]] = {}
    divisions: dict[Site, tuple[float, bool]] = {}
    count, has_branched = len(params.marked), False

    def run(tensors: list[Tensor]) -> tuple[Tensor, None]:
        nonlocal has_branched

        def handle(site: Site, reduction: Reduction) -> Tensor:
            result, labels = reduction.result(), reduction.labels
            if (divisor := reduction.divisor) is not None:
                is_data = isinstance(divisor, Tensor)
                if result.requires_grad and not getattr(divisor, "requires_grad", False):
                    divisions[site] = abs(complex(divisor)), is_data or mode.has_selected
                return result
            may_vary = mode.has_selected or reduction.skips_nan
            if reduction.is_mean:
                may_vary |= reduction.is_weighted
                if labels is not None:
                    may_vary |= labels.numel() != len(indices) or has_label(reduction.ignored_label)
            is_zero = result.numel() == 1 and not result.any()
            seen = _Seen(reduction.input.numel(), result.shape, reduction.is_mean, may_vary, None, is_zero)
            found[site] = seen, result
            return change(result) if site == changed else result.clone()

        found.clear()
        divisions.clear()
        mode = Masking(handle, without_draws=True, with_divisions=True)
        args = params.like_marked(tensors[:count]), *examples.batch(tensors[count:], indices)
        value = mode.around(lambda: split_loss(loss(*args), False)[0])
        has_branched = mode.has_branched
        return value, None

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

    sites = record(run, params.marked, examples.subset(indices), finish, set(), Keys())[2]
    return _Survey(sites, divisions, has_branched)


def _effect(seen: _Seen, result: Tensor, slope: Tensor, size: int) -> float:
    """Where the result is zero, or a mean of nothing, what it would be with a loss of 1 for each example."""
    effect = float((wide(result) * slope).abs().sum())
    return effect if effect > 0 else float(slope.abs().sum()) * (1 if seen.is_mean else size)
