"""How a new index folds each leaf. The plans are stored, since rounding could tip their choices."""

from __future__ import annotations

import torch
from torch import Tensor

from fgrad import random
from fgrad._dataset.passes import Batch
from fgrad._factors.leaf import LeafGrads, TensorSpec
from fgrad._factors.terms import Outer
from fgrad.influence.indexing.folding import Plan, folded_sides, sides_of
from fgrad.influence.members import Member
from fgrad.influence.methods.blockwise import Ekfac

# The cells of all leaves are sketched into one row. With so many for each of its numbers, folding adds little
# to the sketch's error. Gradients that are not whitened crowd into few directions, and need more.
_WHITENED_CELLS, _PLAIN_CELLS = 4, 16
_LEAST_CELLS = 1024  # of a leaf
# Of the mean energy. Each direction gets it on top, since queries may go where no training example went.
_FLOOR = 0.05
_SWEEPS = 6


def plans(member: Member, example: Batch, dim: int, key: Tensor) -> list[Plan | None]:
    """For each leaf. None leaves it as it is."""
    space = member.scored.space
    keys = list(random.split(key, len(space.specs)))
    if isinstance(member.method, Ekfac):
        return _whitening(member.method, dim, keys)
    if space.size <= dim:
        return [None] * len(keys)
    leaves = member.scored.of_loss(example).leaves
    cells = max(_PLAIN_CELLS * dim / max(sum(map(_has_positions, leaves)), 1), _LEAST_CELLS)
    return [
        _even(leaf.spec, cells, own) if _has_positions(leaf) and cells < leaf.spec.count else None
        for leaf, own in zip(leaves, keys, strict=True)
    ]


def _has_positions(leaf: LeafGrads) -> bool:
    """The sketch takes a single outer product as it is, but would have to build a sum of many."""
    return any(isinstance(form := term.factored(), Outer) and form.positions > 1 for term in leaf.terms)


def _even(spec: TensorSpec, cells: float, key: Tensor) -> Plan:
    sides = zip(random.split(key), sides_of(spec), folded_sides(spec, cells), strict=True)
    draws = [(random.split(own), length, size) for own, length, size in sides]
    return {
        "bins": [random.permutation(own[0], length) % size for own, length, size in draws],
        "weights": [_signs(own[1], length) for own, length, _ in draws],
    }


def _signs(key: Tensor, length: int) -> Tensor:
    return (random.integers(key, length, 2) * 2 - 1).float()


def _whitening(method: Ekfac, dim: int, keys: list[Tensor]) -> list[Plan | None]:
    """A direction's *energy* is its mean square in whitened gradients. Leaves get cells by their total."""
    space = method.space
    leaves = [
        (values.reshape(sides_of(spec)), inverse.reshape(sides_of(spec)))
        for spec, values, inverse in zip(
            space.specs, space.split(method.blocks.values[None]), method.inverses, strict=True
        )
    ]
    sums = [float(values.flatten() @ inverse.flatten()) for values, inverse in leaves]
    floor = _FLOOR * sum(sums) / space.size or 1.0
    total = sum(sums) + floor * space.size
    found: list[Plan | None] = []
    for spec, (values, inverse), own, key in zip(space.specs, leaves, sums, keys, strict=True):
        cells = max(_WHITENED_CELLS * dim * (own + floor * spec.count) / total, _LEAST_CELLS)
        if not spec.count:
            found.append(None)
            continue
        sizes = sides_of(spec) if space.size <= dim else folded_sides(spec, cells)
        found.append(_whitened((values * inverse).add_(floor), inverse, sizes, key))
    return found


def _whitened(energy: Tensor, inverse: Tensor, sizes: tuple[int, int], key: Tensor) -> Plan:
    """The weights are a rank-one fit of the inverse's root, and each cell's scale makes up for the rest."""
    # Products of two such numbers could leave the range of float32.
    unit = inverse.max().sqrt() * inverse.min().sqrt()
    of_rows, of_queries = energy / inverse * unit, energy * (inverse / unit)
    # The sketch's variance is the product of the two sides' mean square norms. Each step minimizes it.
    right = torch.ones_like(inverse[0])
    for _ in range(_SWEEPS):
        left = (of_queries @ right.reciprocal()).sqrt() / (of_rows @ right).sqrt()
        right = (left.reciprocal() @ of_queries).sqrt() / (left @ of_rows).sqrt()
    bins = [_bins(energy.sum(1 - axis), size) for axis, size in enumerate(sizes)]

    def by_cell(entries: Tensor) -> Tensor:
        for axis, places in enumerate(bins):
            shape = list(entries.shape)
            shape[axis] = int(places.max()) + 1
            entries = entries.new_zeros(shape).index_add_(axis, places, entries)
        return entries

    scales = (by_cell(energy) / by_cell(of_rows.mul_(left[:, None]).mul_(right))).sqrt() * unit.sqrt()
    pairs = zip((left, right), random.split(key), strict=True)
    weights = [side.sqrt() * _signs(own, len(side)).to(side) for side, own in pairs]
    return {"bins": bins, "weights": weights, "scales": scales}


def _bins(energy: Tensor, size: int) -> Tensor:
    """Strong directions have a bin each. The others share the rest evenly, each with its neighbours."""
    device = energy.device
    if size >= len(energy):
        return torch.arange(len(energy), device=device)
    ranked, order = energy.cpu().double().sort(descending=True, stable=True)
    ranks, tails = torch.arange(len(ranked), device="cpu"), ranked.flip(0).cumsum(0).flip(0)
    alone = int((ranked * (size - ranks) > tails)[: size - 1].sum())
    ranks[alone:] = alone + ((1 - tails[alone:] / tails[alone]) * (size - alone)).long()
    bins: Tensor = ranks.clamp(max=size - 1).unique(return_inverse=True)[1]
    return bins[order.argsort()].to(device)
