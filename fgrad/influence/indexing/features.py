"""From gradients to rows, whose products are scores. Stored indexes rely on every draw made here."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fgrad import random
from fgrad._dataset.gradients import Gradients, are_finite
from fgrad._dataset.passes import Batch
from fgrad._dataset.space import Space
from fgrad._factors.leaf import LeafGrads, TensorSpec, add_up
from fgrad._factors.projection import Sketch
from fgrad._factors.terms import Dense
from fgrad.influence.members import Member
from fgrad.influence.methods import Inverse, Method
from fgrad.influence.methods.base import Embed


def check_methods(members: Sequence[Member]) -> None:
    for method in (member.method for member in members):
        if type(method).embedding is Method.embedding:
            raise ValueError(
                f'method="{method.NAME}" gives no fixed row for each gradient, so it cannot fill an index. '
                'Fit with method="ekfac", or under the Hessian with "arnoldi".'
            )


class Projection:
    """Shortens gradients, or `(B, n)` vectors, to `dim` numbers. Those that are no longer stay whole."""

    def __init__(self, key: Tensor, space: Space, dim: int) -> None:
        self._key, self._space, self._dim = key, space, dim

    def __call__(self, vectors: Gradients | Tensor) -> Tensor:
        if isinstance(vectors, Tensor):
            if vectors.shape[1] <= self._dim:
                return vectors
            spec = TensorSpec((vectors.shape[1],), vectors.dtype, vectors.device)
            leaf = LeafGrads(spec, len(vectors), [Dense.of(vectors)])
            return Sketch(self._key, "", spec, self._dim)(leaf)
        if self._space.size <= self._dim:
            # `vectors.dense()` would round gradients that were widened on purpose.
            flat = (leaf.dense().reshape(leaf.size, leaf.spec.count) for leaf in vectors.leaves)
            return torch.cat([part.to(self._space.device) for part in flat], 1)
        return vectors.total(map(Sketch.__call__, self._sketches, vectors.leaves))

    @functools.cached_property
    def _sketches(self) -> list[Sketch]:
        pairs = zip(self._space.names, self._space.specs, strict=True)
        return [Sketch(self._key, name, spec, self._dim) for name, spec in pairs]


class Features:
    """A row holds the whitened, projected gradient of each member, side by side."""

    def __init__(self, members: Sequence[Member], dim: int, seed: int) -> None:
        self.members = members
        spaces = [member.scored.space for member in members]
        self.device = spaces[0].device
        self.dtype = functools.reduce(torch.promote_types, (space.dtype.to_real() for space in spaces))
        self._embeddings = [
            member.method.embedding(Projection(random.fold_in(random.key(seed), number), space, dim))
            for number, (member, space) in enumerate(zip(members, spaces, strict=True))
        ]
        self._units = [
            member.weight / (member.method.training.origin.size if isinstance(member.method, Inverse) else 1)
            for member in members
        ]

    def widths(self, batch: Batch) -> list[int]:
        """Of each member's part of a row."""
        return [part.shape[1] for part in self._parts([m.scored.of_loss(batch) for m in self.members])]

    def rows(self, batch: Batch, with_self_scores: bool) -> Tensor:
        """Of training examples. Only for a plain mean does a row tell its own self-influence."""
        if not with_self_scores:
            return torch.cat(self._parts([member.scored.of_loss(batch) for member in self.members]), 1)
        parts, scores = [], []
        for member, embed, unit in zip(self.members, self._embeddings, self._units, strict=True):
            member.scored.check_unchanged()
            rows, products = [], []
            for queries, shares in member.scored.as_queries(batch):
                rows.append(row := self._part(embed, shares))
                products.append((row * (row if queries is shares else self._part(embed, queries))).sum(1))
            parts.append(torch.cat(rows))
            scores.append(torch.cat(products) * unit)
        return torch.cat([*parts, add_up(scores)[:, None]], 1)

    def of_queries(self, gradients: Sequence[Gradients]) -> Tensor:
        """(Q, width), with the members' weights and units."""
        return torch.cat(list(map(torch.mul, self._parts(gradients), self._units)), 1)

    def units(self, widths: Sequence[int]) -> Tensor:
        """(width,): what `of_queries` multiplies each column by."""
        units = torch.tensor(self._units, dtype=self.dtype).repeat_interleave(torch.tensor(widths))
        return units.to(self.device)

    def _parts(self, gradients: Sequence[Gradients]) -> list[Tensor]:
        return [self._part(embed, batch) for embed, batch in zip(self._embeddings, gradients, strict=True)]

    def _part(self, embed: Embed, batch: Gradients) -> Tensor:
        part = embed(batch)
        if part.is_complex():
            part = torch.view_as_real(part.resolve_conj()).flatten(1)
        part = part.to(self.device, self.dtype)
        if not are_finite(part):
            batch.require_finite(part.T)
        return part
