"""From gradients to rows, whose products are scores. Stored indexes rely on every draw made here."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgrad import random
from fgrad._dataset.gradients import Gradients, are_finite
from fgrad._dataset.passes import Batch
from fgrad._dataset.space import Space
from fgrad._factors.leaf import LeafGrads, TensorSpec, add_up
from fgrad._factors.projection import Sketch
from fgrad._factors.terms import Dense
from fgrad.curvature.basis import Basis
from fgrad.influence.indexing.byproducts import beside_queries, noting_values
from fgrad.influence.indexing.folding import Fold, Plan
from fgrad.influence.indexing.store import Store
from fgrad.influence.members import Member
from fgrad.influence.methods import Inverse, Method, Probe
from fgrad.influence.methods.base import Embed, Plain
from fgrad.influence.methods.blockwise import Ekfac
from fgrad.influence.methods.direct import Trak
from fgrad.influence.queries import slices

_AT_ONCE = 2**24  # numbers


def check_methods(members: Sequence[Member]) -> None:
    for method in (member.method for member in members):
        if type(method).embedding is Method.embedding:
            raise ValueError(
                f'method="{method.NAME}" gives no fixed row for each gradient, so it cannot fill an index. '
                'Fit with method="ekfac", or under the Hessian with "arnoldi".'
            )


class Projection:
    """Shortens gradients, or `(B, n)` vectors, to `dim` numbers. Those that are no longer stay whole."""

    def __init__(self, key: Tensor, space: Space, dim: int, folds: Sequence[Fold | None]) -> None:
        self._key, self._space, self._dim, self._folds = key, space, dim, folds
        self._specs = [fold.spec if fold else spec for fold, spec in zip(folds, space.specs, strict=True)]

    def __call__(self, vectors: Gradients | Tensor) -> Tensor:
        if isinstance(vectors, Tensor):
            if vectors.shape[1] <= self._dim:
                return vectors
            spec = TensorSpec((vectors.shape[1],), vectors.dtype, vectors.device)
            leaf = LeafGrads(spec, len(vectors), [Dense.of(vectors)])
            return Sketch(self._key, "", spec, self._dim)(leaf)
        cells = max((fold.spec.count for fold in self._folds if fold), default=1)
        each = cells if vectors.has_factors else self._space.size
        return torch.cat(list(map(self._of_gradients, vectors.split(_AT_ONCE // each))))

    def _of_gradients(self, batch: Gradients) -> Tensor:
        leaves = (fold(leaf) if fold else leaf for fold, leaf in zip(self._folds, batch.leaves, strict=True))
        if self._space.size <= self._dim:
            # `batch.dense()` would round gradients that were widened on purpose.
            flat = (leaf.dense().reshape(leaf.size, leaf.spec.count) for leaf in leaves)
            return torch.cat([part.to(self._space.device) for part in flat], 1)
        return batch.total(map(Sketch.__call__, self._sketches, leaves))

    @functools.cached_property
    def _sketches(self) -> list[Sketch]:
        pairs = zip(self._space.names, self._specs, strict=True)
        return [Sketch(self._key, name, spec, self._dim) for name, spec in pairs]


class _Embedding(NamedTuple):
    of_examples: Embed
    of_probes: Embed | None = None  # unless queries are embedded as examples are


def _built(method: Method, queries: Gradients, probe: Probe) -> Iterator[Gradients]:
    """The preconditioned queries, a few at a time. Many may have fitted in memory only as factors."""
    if isinstance(probe, Plain):
        return iter([probe.built])
    parts = slices(queries, method.COPIES * method.space.size * method.space.dtype.itemsize)
    return iter([probe.built]) if len(parts) == 1 else (method.probe(part).built for part in parts)


def _embedding(member: Member, dim: int, key: Tensor, plans: Sequence[Plan | None] | None) -> _Embedding:
    """An index of format 1 has no plans."""
    method, space = member.method, member.scored.space

    def projection(bases: Iterable[Basis], power: int) -> Projection:
        pairs = zip(bases, plans or [None] * len(space.specs), strict=True)
        return Projection(
            key, space, dim, [Fold(basis, plan, power) if plan else None for basis, plan in pairs]
        )

    if plans is not None and isinstance(method, Ekfac):
        return _Embedding(projection(method.blocks.bases, 1), projection(method.blocks.bases, -1))
    return _Embedding(method.embedding(projection(map(Basis, space.specs), 1)))


def _length(method: Method) -> int:
    """Of what is projected. TRAK's own projection may be longer than the gradient."""
    return method.side if isinstance(method, Trak) and not method.uses_kernel else method.space.size


def key_of(seed: int, member: int) -> Tensor:
    return random.fold_in(random.key(seed), member)


class Features:
    """A row holds the whitened, projected gradient of each member, side by side. `fit` is as stored."""

    def __init__(self, members: Sequence[Member], fit: Mapping[str, Any]) -> None:
        self.members, self._dim = members, fit["dim"]
        spaces = [member.scored.space for member in members]
        self.device = spaces[0].device
        self.dtype = functools.reduce(torch.promote_types, (space.dtype.to_real() for space in spaces))
        self._embeddings = [
            _embedding(member, fit["dim"], key_of(fit["seed"], number), entry.get("folds"))
            for number, (member, entry) in enumerate(zip(members, fit["members"], strict=True))
        ]
        self._units = [
            member.weight / (member.method.training.origin.size if isinstance(member.method, Inverse) else 1)
            for member in members
        ]

    def prepare(self) -> None:
        """All ranks call this before rows are computed, also those that get none."""
        for member in self.members:
            member.scored.check_unchanged()
            member.scored.objective.prepare()

    @property
    def are_whole(self) -> bool:
        """Whether the rows give the fit's own scores."""
        return all(_length(member.method) <= self._dim for member in self.members)

    def widths(self, batch: Batch) -> list[int]:
        """Of each member's part of a row."""
        return [part.shape[1] for part in self._parts([m.scored.of_loss(batch) for m in self.members])]

    def of_shares(self, shares: Sequence[Gradients]) -> Tensor:
        """(B, width), from each member's gradients of training examples."""
        return torch.cat(self._parts(shares), 1)

    def rows(self, batch: Batch, store: Store) -> Tensor:
        """As they are stored. Only for a plain mean does a row tell its own self-influence."""
        parts, losses, scores = [], [], []
        for member, (embed, _), unit in zip(self.members, self._embeddings, self._units, strict=True):
            training = noting_values(member.scored, values := list[Tensor]())
            if store.has_self_scores:
                pieces = (
                    self._with_products(member, embed, *pair) for pair in beside_queries(training, batch)
                )
                rows, products = map(torch.cat, zip(*pieces, strict=True))
                scores.append(products * unit)
            else:
                rows = self._part(embed, training.of_loss(batch))
            parts.append(rows)
            losses += [values[0].to(rows)[:, None]] if store.has_losses else []
        return torch.cat([*parts, *losses, *([add_up(scores)[:, None]] if scores else [])], 1)

    def _with_products(
        self, member: Member, embed: Embed, queries: Gradients | Tensor, shares: Gradients
    ) -> tuple[Tensor, Tensor]:
        rows = self._part(embed, shares)
        if not isinstance(queries, Tensor):
            return rows, (rows * self._part(embed, queries)).sum(1)
        factors = queries.to(rows)
        return rows, (rows * (rows * (factors if member.method.DEGREE else factors.sign())[:, None])).sum(1)

    def of_queries(self, gradients: Sequence[Gradients], probes: Sequence[Probe]) -> Tensor:
        """(Q, width), with the members' weights and units."""
        parts = []
        for member, (embed, of_probes), batch, probe in zip(
            self.members, self._embeddings, gradients, probes, strict=True
        ):
            pieces = _built(member.method, batch, probe) if of_probes else [batch]
            parts.append(torch.cat(list(map(functools.partial(self._part, of_probes or embed), pieces))))
        return torch.cat(list(map(torch.mul, parts, self._units)), 1)

    def units(self, widths: Sequence[int]) -> Tensor:
        """(width,): what `of_queries` multiplies each column by."""
        units = torch.tensor(self._units, dtype=self.dtype).repeat_interleave(torch.tensor(widths))
        return units.to(self.device)

    def _parts(self, gradients: Sequence[Gradients]) -> list[Tensor]:
        pairs = zip(self._embeddings, gradients, strict=True)
        return [self._part(embedding.of_examples, batch) for embedding, batch in pairs]

    def _part(self, embed: Embed, batch: Gradients) -> Tensor:
        part = embed(batch)
        if part.is_complex():
            part = torch.view_as_real(part.resolve_conj()).flatten(1)
        part = part.to(self.device, self.dtype)
        if not are_finite(part):
            batch.require_finite(part.T)
        return part
