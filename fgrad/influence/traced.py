"""The result of `tracin` on folders, which holds one large checkpoint at a time."""

from __future__ import annotations

import copy
import functools
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fgrad import tree
from fgrad._dataset.gradients import Gradients
from fgrad._dataset.sampling import Sampling
from fgrad._dataset.training import Training
from fgrad._factors.leaf import LeafGrads
from fgrad._factors.terms import Dense
from fgrad._torch.devices import autocast_settings, under_autocast, without_autocast
from fgrad.influence.checkpoints import Checkpoint
from fgrad.influence.fitted import Fitted
from fgrad.influence.likeness import for_likeness
from fgrad.influence.members import Member
from fgrad.influence.methods.base import Embed, Method, Plain, Probe, Project
from fgrad.influence.methods.inverse import in_pieces
from fgrad.influence.questions import Columns, Scorer
from fgrad.tree.display import Table, counted

T = TypeVar("T")

# Checkpoints stay in memory if all their files take at most this much.
KEPT_BYTES = 2**28


class Scaled(Method):
    """The product of two gradients, with a factor for each entry, or for all of a leaf."""

    COPIES = 1

    def __init__(self, training: Training, scales: Mapping[str, Tensor | float]) -> None:
        super().__init__(training, {})
        self.NAME = "adam" if any(isinstance(s, Tensor) for s in scales.values()) else "scaled"  # type: ignore[misc]
        self._scales = []
        for number, (name, spec) in enumerate(zip(self.space.names, self.space.specs, strict=True)):
            scale = torch.as_tensor(scales[name], dtype=spec.wide_dtype, device=spec.device)[None]
            entries = self.space.entries.get(number)
            self._scales.append(scale if entries is None or scale.ndim == 1 else entries.extract(scale))

    def probe(self, queries: Gradients) -> Probe:
        return Plain(_times(self._scales, queries))

    def self_products(self, batch: Gradients) -> Tensor:
        return batch.total(
            torch.cat([(rows.square() * scale.flatten()).sum(1) for _, rows in leaf.built()])
            for leaf, scale in zip(batch.leaves, self._scales, strict=True)
        )

    def embedding(self, project: Project) -> Embed:
        roots = [scale.sqrt() for scale in self._scales]
        return in_pieces(lambda batch: project(_times(roots, batch)))


def _times(scales: Sequence[Tensor], batch: Gradients) -> Gradients:
    pairs = zip(batch.leaves, scales, strict=True)
    return batch.with_leaves([LeafGrads(x.spec, x.size, [Dense.of(x.copy().mul_(s))]) for x, s in pairs])


class Traced(Fitted):
    """Each question goes to the checkpoints in turn, and their answers are added up."""

    def __init__(
        self, read: Callable[[Checkpoint], Member], checkpoints: Sequence[Checkpoint], rates: Sequence[float]
    ) -> None:
        self._read, self._checkpoints, self._rates = read, checkpoints, rates
        self._held: dict[int, Member] = {}
        self._autocast, self._is_likeness = autocast_settings(), False
        self._others: list[Any] = []  # the data that `on` was given
        self._keeps_all = sum(checkpoint.nbytes for checkpoint in checkpoints) <= KEPT_BYTES
        self._member(0)  # so that errors show at once

    def _member(self, number: int) -> Member:
        if number not in self._held:
            if self._held and not self._keeps_all:
                self._held.clear()
                gc.collect()  # a fit refers to itself
            with without_autocast(), under_autocast(self._autocast):  # as at the call of tracin
                self._held[number] = self._read(self._checkpoints[number])
        member = self._held[number]._replace(weight=self._rates[number])
        member = Fitted([member]).on(self._others[0]).members[0] if self._others else member
        if self._is_likeness:
            return for_likeness(member, member.weight / (sum(map(abs, self._rates)) or 1.0))
        return member

    @property
    def _any(self) -> Member:
        return self._member(next(iter(self._held), 0))

    @property
    def members(self) -> Sequence[Member]:  # type: ignore[override]
        """All at once, as an index or an ensemble needs them."""
        members = list(map(self._member, range(len(self._rates))))
        return [member._replace(scored=member.scored.beside(members[0].scored)) for member in members]

    @property
    def _first(self) -> Training:  # type: ignore[override]
        return self._any.scored

    @property
    def method(self) -> str:
        return self._any.method.NAME

    @property
    def damping(self) -> None:
        return None

    def _for_members(self, ask: Callable[[Member], T]) -> Iterator[T]:
        return (ask(self._member(number)) for number in range(len(self._rates)))

    def _sum(self, name: str, *args: Any, **kwargs: Any) -> Any:
        answers = self._for_members(lambda member: getattr(Fitted([member]), name)(*args, **kwargs))
        return functools.reduce(lambda a, b: tree.map(Tensor.add_, a, b), answers)

    def self_influence(self) -> Any:
        return self._sum("self_influence")

    def scores_by(self, *args: Any, **kwargs: Any) -> Any:
        return self._sum("scores_by", *args, **kwargs)

    def token_scores(self, *args: Any, **kwargs: Any) -> Any:
        return self._sum("token_scores", *args, **kwargs)

    def on(self, data: Any) -> Fitted:
        other = copy.copy(self)
        other._others = [data]
        other._length()  # so that errors show at once
        return other

    def likeness(self) -> Fitted:
        other = copy.copy(self)
        other._is_likeness = True
        return other

    def save(self, path: Any) -> None:
        raise TypeError("All that tracin needs is in the checkpoint folders. Call it again on those.")

    # A member's scores are in the order of the indices, and whole on every rank.

    @property
    def _sampling(self) -> Sampling:
        return Sampling(self._first.data.sampling.length)

    def _estimated(self) -> Any:
        return Scorer._estimated(self)

    def _columns(self, queries: Any, measure: Any, reduction: Any) -> Iterator[Columns]:
        scores = self._sum("scores", queries, measure, reduction=reduction)
        yield Columns(scores[:, :0], [(0, scores)])

    def _table(self) -> Table:
        parameters = counted(self._first.space.size, "parameter")
        title = f"TracIn({counted(len(self._rates), 'checkpoint')}, {self._first.describe()}, {parameters})"
        title += ".likeness()" * self._is_likeness
        rows = [(c.path.name, f"{rate:.3g}") for c, rate in zip(self._checkpoints, self._rates, strict=True)]
        footer = "Each product divides by the root of Adam's second moments" * (self.method == "adam")
        return Table(title, ("checkpoint", "learning rate"), rows, footer)
