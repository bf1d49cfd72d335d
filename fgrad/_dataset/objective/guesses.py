"""Guessing the terms of a loss, from a batch and the same batch twice over."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fgrad._core.indices import Indices
from fgrad._core.results import Loss, split_loss
from fgrad._dataset.objective.reductions import Reduction, Reductions, Site
from fgrad._dataset.objective.structure import Mean, Sum
from fgrad._dataset.objective.terms import Role, Term, Terms
from fgrad._factors.terms import wide
from fgrad._kernels.draws import Keys
from fgrad.errors import tolerating
from fgrad.per_example.examples import Examples
from fgrad.transforms.grad import MarkedCall
from fgrad.transforms.reverse import Reverse, record

# A sum of data is multiplied by this, to see which terms it divides ...
_NUDGE = 1.37
# ... and if it has a zero, this is added first.
_SOME = 100.0


Guess = Mean | Sum | Terms


@dataclass
class Guesses:
    terms: Terms
    # If a sum is divided by a count that is no sum of data, such as `mask.numel() - mask.sum()`.
    with_quotients: Terms | None = None
    quotients_may_vary: bool = False  # between examples of one shape
    has_penalty: bool = False
    has_divided_penalty: bool = False  # by the number of examples
    is_evident: bool = False  # whether the loss has terms, and it is known what divides each

    def in_order(self) -> list[Guess]:
        """Several may hold on a batch. First come those that the loss has shown signs of."""
        terms = self.terms
        ranked: list[tuple[int, Guess | None]] = [
            (0 if self.has_divided_penalty else 5, None if terms.has_sums else terms.as_divided()),
            (1 if self.quotients_may_vary else 6, self.with_quotients),
            (2 if terms.count or (terms.has_sums and self.has_penalty) else 4, terms),
            *((3, kind) for kind in ((Sum(), Mean()) if terms.has_sums else (Mean(), Sum()))),
        ]
        return [guess for _, guess in sorted(ranked, key=lambda pair: pair[0]) if guess]


class _Seen(NamedTuple):
    entries: int
    shape: torch.Size
    is_mean: bool
    may_vary: bool  # what a mean divides by, between examples of one shape
    counts_each_entry: bool  # of its result, by itself
    has_zero: bool
    effect: float | None = None  # the part of the loss that is due to it. None for a sum of data


class _Probe(NamedTuple):
    sites: dict[Site, _Seen]
    divisions: dict[Site, tuple[float, bool]]  # the divisor, and whether it may vary

    def is_scaled(self, site: Site, other: _Probe, factor: float) -> bool:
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
    earlier: Terms,
    counts_every_mean: bool,
) -> Guesses:
    """`earlier` has the terms of other batches."""
    probe = functools.partial(_probe, loss, params, examples)
    once, twice = probe(rows), probe([*rows, *rows])
    over_examples, penalties, has_pairs = {}, [], False
    for site, seen in once.sites.items():
        if (again := twice.sites.get(site)) is None or again.shape != seen.shape:
            continue
        if again.entries == 2 * seen.entries:
            over_examples[site] = seen
        elif seen.effect and again.entries == seen.entries:
            penalties.append(site)
        elif seen.effect:
            has_pairs = True
    effects = [site for site, seen in over_examples.items() if seen.effect]
    divisions = {
        site: may_vary
        for site, (divisor, may_vary) in once.divisions.items()
        if math.isclose(twice.divisions.get(site, (math.nan,))[0], 2 * divisor, rel_tol=0.02)
    }
    sites: dict[Site, Term] = {}
    for site, seen in over_examples.items():
        if seen.effect is not None:
            continue
        with tolerating():  # it may be an index
            some = _SOME * seen.has_zero
            base = probe(rows, site, lambda result: result + _SOME) if seen.has_zero else once
            nudged = probe(rows, site, lambda result: (result + some) * _NUDGE)  # noqa: B023
            if divided := [term for term in effects if base.is_scaled(term, nudged, 1 / _NUDGE)]:
                sites |= dict.fromkeys(divided, Term(Role.DIVIDED, divisor=site))
                sites[site] = Term(Role.DIVISOR, seen.shape.numel())
                divisions = {
                    s: v for s, v in divisions.items() if base.divisions.get(s) == nudged.divisions.get(s)
                }
    for site in [site for site in effects if site not in sites]:
        seen = once.sites[site]
        is_counted = (
            (seen.may_vary or counts_every_mean) if seen.is_mean else (seen.may_vary and counts_every_mean)
        )
        if once.is_scaled(site, twice, 2):
            sites[site] = Term(Role.SUM)
        elif is_counted and (seen.shape.numel() == 1 or seen.counts_each_entry):
            sites[site] = Term(Role.MEAN, seen.shape.numel())
        else:
            sites[site] = Term(Role.PLAIN_MEAN)
    others = [
        site for site in effects if sites[site].role is Role.PLAIN_MEAN and not once.sites[site].is_mean
    ]
    if any(earlier.sites.get(site) == Term(Role.SUM) for site in others):
        divisions = {}  # its divisor was not zero without the term, so it does not add up
    is_evident = bool(effects) and not (others or has_pairs)
    quotients = dict.fromkeys(others, Term(Role.DIVIDEND)) | dict.fromkeys(divisions, Term(Role.QUOTIENT, 1))
    return Guesses(
        Terms(sites).beside(earlier),
        Terms(sites | quotients).beside(earlier) if divisions and not is_evident else None,
        any(divisions.values()),
        bool(penalties),
        any(once.is_scaled(site, twice, 0.5) for site in penalties),
        is_evident,
    )


def _probe(
    loss: Loss,
    params: MarkedCall,
    examples: Examples,
    indices: Indices,
    changed: Site = None,
    change: Callable[[Tensor], Tensor] = torch.clone,
) -> _Probe:
    found: dict[Site, tuple[_Seen, Tensor]] = {}
    divisions: dict[Site, tuple[float, bool]] = {}
    count = len(params.marked)

    def run(tensors: list[Tensor]) -> tuple[Tensor, None]:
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
                    may_vary |= labels.numel() != len(indices) or reduction.ignores_some
            entries, has_zero = reduction.input.numel(), not result.all()
            seen = _Seen(entries, result.shape, reduction.is_mean, may_vary, reduction.skips_nan, has_zero)
            found[site] = seen, result
            return change(result) if site == changed else result.clone()

        found.clear()
        divisions.clear()
        mode = Reductions(handle, without_draws=True, with_divisions=True)
        args = params.like_marked(tensors[:count]), *examples.batch(tensors[count:], indices)
        value = mode.around(lambda: split_loss(loss(*args), False)[0])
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

    sites = record(run, params.marked, examples.subset(indices), finish, keys=Keys())[2]
    return _Probe(sites, divisions)


def _effect(seen: _Seen, result: Tensor, slope: Tensor, size: int) -> float:
    """Where the result is zero, or a mean of nothing, what it would be with a loss of 1 for each example."""
    effect = float((wide(result) * slope).abs().sum())
    return effect if effect > 0 else float(slope.abs().sum()) * (1 if seen.is_mean else size)
