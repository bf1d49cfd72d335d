"""`Fitted`: the questions that can be asked of a fit."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad.data.entry import joint
from fgrad.data.gradients import Gradients
from fgrad.data.identity import check_ranks_agree
from fgrad.data.objective.shares import Scale
from fgrad.data.sampling import Sampling
from fgrad.data.space import Picks
from fgrad.data.training import Batch, Loss, Training
from fgrad.influence.methods import Inverse, Method, Probe
from fgrad.influence.queries import Reduction, as_one, check_reduction, in_groups, slices
from fgrad.influence.ranking import TopK, best_of, check_k, merged, of_matrix, stacked
from fgrad.influence.tokens import Tokens
from fgrad.per_example.leaf import add_up
from fgrad.tree.core import describe
from fgrad.tree.display import Shown, Table, counted


class Member(NamedTuple):
    method: Method
    scored: Training  # the method's own, but perhaps on other data
    weight: float


class _Queries(NamedTuple):
    """Some queries. Both fields have an entry for each member."""

    gradients: Sequence[Gradients]
    probes: Sequence[Probe]


class Fitted(Shown):
    """Scores of N training examples. Made by `fit`, `ensemble` and `tracin`.

    Queries take the same forms as `data`. `measure` is what to explain at the queries: it has the signature
    of the loss, and defaults to it. With `reduction="sum"` or `"mean"`, all queries count as one.

    >>> fgrad.influence.fit(lambda w, x: (x @ w).sum(), torch.ones(2), torch.eye(2), method="cos")
    Fitted(method="cos", 2 training examples, 2 parameters in 1 tensor)
    """

    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members
        self._first, self._group = members[0].scored, members[0].scored.group

    @property
    def method(self) -> str:
        """The method's name, also where it was left to "auto". Of an ensemble, its first member's.

        >>> loss, y = lambda mean, y: torch.nn.functional.mse_loss(mean.expand_as(y), y), torch.arange(3.0)
        >>> fgrad.influence.fit(loss, y.mean(), y).method
        'exact'
        """
        return self._members[0].method.NAME

    @property
    def damping(self) -> float | None:
        """The damping, also where it was left to "auto". None for "dot" and "cos".

        >>> loss, y = lambda mean, y: torch.nn.functional.mse_loss(mean.expand_as(y), y), torch.arange(3.0)
        >>> fgrad.influence.fit(loss, y.mean(), y, damping=0.5).damping
        0.5
        """
        method = self._members[0].method
        return method.damping if isinstance(method, Inverse) else None

    @joint
    def scores(self, queries: Any, measure: Loss | None = None, *, reduction: Reduction = None) -> Tensor:
        """Each training example's score for each query, `(Q, N)`.

        Positive means that the measurement would rise without the example: for a loss, that it helped.

        >>> fitted = fgrad.influence.fit(lambda w, x: x[0] @ w, torch.ones(2), torch.eye(2), method="dot")
        >>> fitted.scores(torch.tensor([[3.0, 4.0]]), measure=lambda w, x: -x[0] @ w)
        tensor([[-3., -4.]])
        """
        return self._scores(queries, measure, reduction, [[None] * len(self._members)])[0]

    @joint
    def top_k(
        self,
        queries: Any,
        k: int,
        measure: Loss | None = None,
        *,
        largest: bool = True,
        reduction: Reduction = None,
    ) -> TopK:
        """Each query's `k` highest scores and their training indices: `(values, indices)`, both `(Q, k)`.

        With `largest=False`, the lowest. Equal scores go by index. The `(Q, N)` scores are never held.

        >>> fitted = fgrad.influence.fit(lambda w, x: x[0] @ w, torch.ones(3), torch.eye(3), method="dot")
        >>> fitted.top_k(torch.tensor([[5.0, 3.0, 7.0]]), k=2)
        TopK(values=tensor([[7., 5.]]), indices=tensor([[2, 0]]))
        """
        check_k(k, self._first.data.length)
        if self._sampling.order is not None:  # its passes are not in the order of the indices
            return of_matrix(self.scores(queries, measure, reduction=reduction), k, largest)
        with self._estimated() as scale:
            found = stacked(
                merged(
                    best_of(self._columns(asked), k, largest),
                    self._group,
                    k,
                    largest,
                    self._first.space.device,
                )
                for asked in self._queries(queries, measure, reduction)
            )
        found.values.mul_(scale.value)
        check_k(k, self._first.data.size)  # the size of a stream is known only now
        return found

    @joint
    def self_influence(self) -> Tensor:
        """Each training example's score for itself, `(N,)`. High values often mark wrong labels.

        >>> x = torch.tensor([[3.0, 4.0], [0.0, 1.0]])
        >>> fgrad.influence.fit(lambda w, x: (x @ w).sum(), torch.ones(2), x, method="dot").self_influence()
        tensor([25.,  1.])
        """

        def of_member(member: Member, batch: Batch) -> Tensor:
            pairs = member.scored.as_queries(batch)
            return torch.cat([_self_scores(member.method, *pair) for pair in pairs]) * member.weight

        def of_batch(batch: Batch) -> Tensor:
            return add_up(of_member(member, batch) for member in self._members)

        if any(member.method.MAKES_PASSES for member in self._members):  # then those are what is shared
            batches = self._first.batches("training data", self._first.data)
            return self._sampling.placed(torch.cat(list(map(of_batch, batches))))
        with self._estimated() as scale:
            found = self._first.in_order((b.start, of_batch(b)) for b in self._first.batches("training data"))
        for member in self._members:
            member.scored.finish_pass()
        return self._sampling.placed(found.mul_(scale.value))

    @joint
    def scores_by(
        self,
        queries: Any,
        groups: Mapping[str, Any] | None = None,
        measure: Loss | None = None,
        *,
        reduction: Reduction = None,
    ) -> dict[str, Tensor]:
        """The scores split over the parameters in one pass: `(Q, N)` for each leaf, or each of `groups`.

        A group is a filter, or a mapping from names to indices for parts of tensors. Groups that cover
        every entry once add up to `scores`.

        >>> params, x = {"w": torch.ones(2)}, torch.ones(1, 2)
        >>> fitted = fgrad.influence.fit(lambda p, x: x[0] @ p["w"], params, x, method="dot")
        >>> fitted.scores_by(torch.tensor([[3.0, 4.0]]), {"first": {"w": 0}, "all": "w"})
        {'first': tensor([[3.]]), 'all': tensor([[7.]])}
        """
        spaces = [member.scored.space for member in self._members]
        if groups is None:
            if any(space.names != spaces[0].names for space in spaces):
                raise ValueError(
                    "The members of this ensemble have different leaves. Give groups by filters."
                )
            picks = {spaces[0].names[n]: [{n: None}] * len(spaces) for n in self._first.params.stored_order()}
            return dict(
                zip(picks, self._scores(queries, measure, reduction, list(picks.values())), strict=True)
            )
        if not isinstance(groups, Mapping) or not groups:
            raise TypeError(
                f"groups maps names to filters, as in {{'head': 'fc'}}, but is {describe(groups)}."
            )
        chosen = [[space.picks(group) for space in spaces] for group in groups.values()]
        return dict(zip(groups, self._scores(queries, measure, reduction, chosen), strict=True))

    @joint
    def group_effect(
        self, queries: Any, groups: Any, measure: Loss | None = None, *, reduction: Reduction = None
    ) -> Tensor:
        """The predicted change of each measurement if a group of examples is removed, `(Q, G)`.

        `groups` has an entry for each group: training indices, or N booleans. The effect is the sum of the
        scores, which understates that of a large group of similar examples.

        >>> fitted = fgrad.influence.fit(lambda w, x: x[0] @ w, torch.ones(3), torch.eye(3), method="dot")
        >>> fitted.group_effect(torch.tensor([[5.0, 3.0, 7.0]]), [[0, 1], [2]])
        tensor([[8., 7.]])
        """
        size = self._first.data.length or self._first.size
        masks = self._sampling.taken(_group_masks(groups, size))

        def effects(asked: _Queries) -> Tensor:
            parts = (s @ masks[:, start : start + s.shape[1]].T.to(s) for start, s in self._columns(asked))
            return self._first.total(parts, asked.gradients[0].size, len(masks))

        with self._estimated() as scale:
            found = torch.cat(list(map(effects, self._queries(queries, measure, reduction))))
        return found.mul_(scale.value)

    @joint
    def token_scores(
        self, queries: Any, examples: Any, measure: Loss | None = None, *, reduction: Reduction = None
    ) -> Tensor:
        """The scores of n `examples`, split over the T predictions in their loss: `(Q, n, T)`.

        `examples` takes the same forms as `data`, and is usually a few of it. In a language model, entry `t`
        is for the prediction made at position `t`, of the next token. Shorter batches are padded with zeros.

        >>> def loss(w, x):
        ...     return torch.nn.functional.mse_loss(w * x, torch.zeros_like(x), reduction="sum") / 2
        >>> x = torch.tensor([[1.0, 2.0]])
        >>> fgrad.influence.fit(loss, torch.ones(()), x, method="dot").token_scores(x, x)
        tensor([[[ 5., 20.]]])
        """
        members = self.on(examples)._members
        tokens, rows = [Tokens(member.scored) for member in members], []
        for asked in self._queries(queries, measure, reduction):
            vectors, parts = [probe.built.dense() for probe in asked.probes], []
            for batch in members[0].scored.batches("examples", members[0].scored.data):
                shares = []
                for member, split, stack in zip(members, tokens, vectors, strict=True):
                    weights = member.method.weights(member.scored.of_loss(batch)) * member.weight
                    shares.append(
                        batch.weighed(split.products(batch, stack).movedim(1, 0)).movedim(0, 1)
                        * torch.as_tensor(weights, dtype=stack.dtype, device=stack.device).reshape(-1, 1)
                    )
                parts.append(add_up(shares))
            length = max(part.shape[2] for part in parts)
            rows.append(torch.cat([F.pad(part, (0, length - part.shape[2])) for part in parts], 1))
        return members[0].scored.data.sampling.placed(torch.cat(rows), 1)

    @joint
    def on(self, data: Any) -> Fitted:
        """The same fit, scoring other examples: a few of the training data, or candidates to add to it.

        The curvature and the N of the unit stay. Adding an example has the opposite sign of its score.

        >>> fitted = fgrad.influence.fit(lambda w, x: x[0] @ w, torch.ones(2), torch.eye(2), method="dot")
        >>> fitted.on(torch.ones(1, 2)).scores(torch.tensor([[3.0, 4.0]]))
        tensor([[7.]])
        """
        first = self._first.on(data)
        check_ranks_agree(first)
        return Fitted(
            [m._replace(scored=m.scored.beside(first) if n else first) for n, m in enumerate(self._members)]
        )

    @joint
    def save(self, path: str | os.PathLike[str]) -> None:
        """Store what fitting has found, for `fgrad.influence.load`. It reads the data for a fingerprint.

        >>> import os, tempfile
        >>> fitted = fgrad.influence.fit(lambda w, x: x[0] @ w, torch.ones(2), torch.eye(2), method="dot")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     fitted.save(f"{folder}/fit.safetensors")
        ...     os.listdir(folder)
        ['fit.safetensors']
        """
        from fgrad.influence import storing  # it builds on this class

        storing.save(self._members, path)

    def _table(self) -> Table:
        examples = self._first.describe()
        notes = "".join(f"\n{note}" for note in self._first.objective.describe())
        if len(self._members) > 1:
            rows = [(f"{m.weight:.3g}", _settings(m.method), _extent(m.method)) for m in self._members]
            return Table(
                f"Fitted({len(rows)} members, {examples}){notes}", ("weight", "settings", "through"), rows
            )
        method = self._members[0].method
        return method.details(f"Fitted({_settings(method)}, {examples}, {_extent(method)}){notes}")

    @property
    def _sampling(self) -> Sampling:
        return self._first.data.sampling

    def _batches(self) -> Iterator[tuple[Gradients, ...]]:
        return zip(*(member.scored.gradients() for member in self._members), strict=True)

    def _queries(self, queries: Any, measure: Loss | None, reduction: Reduction) -> Iterator[_Queries]:
        check_reduction(reduction)
        streams = zip(*(member.scored.of_queries(queries, measure) for member in self._members), strict=True)
        bytes_each = sum(member.method.query_bytes() for member in self._members)
        for held in [as_one(streams, reduction)] if reduction else in_groups(streams, bytes_each):
            yield _Queries(held, [m.method.probe(part) for m, part in zip(self._members, held, strict=True)])

    def _columns(self, asked: _Queries) -> Iterator[tuple[int, Tensor]]:
        everything = [None] * len(self._members)
        return ((batches[0].start, self._of_batch(asked, batches, everything)) for batches in self._batches())

    def _scores(
        self,
        queries: Any,
        measure: Loss | None,
        reduction: Reduction,
        picks: Sequence[Sequence[Picks | None]],
    ) -> list[Tensor]:
        """`picks` has an entry for each result, with one for each member."""
        rows = []
        with self._estimated() as scale:
            for asked in self._queries(queries, measure, reduction):
                columns = (
                    (batches[0].start, torch.stack([self._of_batch(asked, batches, part) for part in picks]))
                    for batches in self._batches()
                )
                rows.append(self._first.in_order(columns, len(picks), asked.gradients[0].size))
        found = rows[0] if len(rows) == 1 else torch.cat(rows, 1)
        found = self._sampling.placed(found)
        return list(found if scale.value == 1 else found.mul_(scale.value))

    @contextlib.contextmanager
    def _estimated(self) -> Iterator[Scale]:
        """The total weight of the examples is a factor of all scores, so it needs no pass of its own."""
        if len(self._members) > 1 or not self._first.objective.can_wait(self._first):
            yield Scale()
            return
        with self._first.objective.estimated(self._first) as scale:
            yield scale if self._members[0].method.DEGREE else Scale()

    def _of_batch(
        self, asked: _Queries, batches: Sequence[Gradients], picks: Sequence[Picks | None]
    ) -> Tensor:
        """(Q, B)"""
        scores = add_up(
            probe.products(batch, part).real.T * (member.method.weights(batch) * member.weight)
            for member, probe, batch, part in zip(self._members, asked.probes, batches, picks, strict=True)
        )
        if not scores.sum().isfinite():
            for queries in asked.gradients:
                queries.require_finite(queries.square_norms)
            batches[0].require_finite(scores)
        return scores


def _self_scores(method: Method, queries: Gradients, shares: Gradients) -> Tensor:
    pairs = zip(slices(queries, method.query_bytes()), slices(shares, method.query_bytes()), strict=True)
    products = [
        method.self_products(own) if queries is shares else method.probe(query).products(own).diagonal().real
        for query, own in pairs
    ]
    return shares.require_finite(torch.cat(products) * method.weights(shares))


def _settings(method: Method) -> str:
    return ", ".join([f'method="{method.NAME}"', *method.settings()])


def _extent(method: Method) -> str:
    return f"{counted(method.space.size, 'parameter')} in {counted(len(method.space.names), 'tensor')}"


def _group_masks(groups: Any, size: int) -> Tensor:
    masks = []
    for number, group in enumerate(groups):
        members = torch.as_tensor(
            sorted(group) if isinstance(group, (set, frozenset)) else group, device="cpu"
        )
        if members.dtype == torch.bool and members.shape == (size,):
            masks.append(members)
            continue
        are_indices = not (members.is_floating_point() or members.dtype == torch.bool) or not members.numel()
        if members.ndim != 1 or not are_indices or ((members < 0) | (members >= size)).any():
            raise ValueError(
                f"Group {number} must be a list of indices from 0 to {size - 1}, or {size} booleans, but is "
                f"{describe(members)}. For a single group, pass [group]."
            )
        if len(members.unique()) < len(members):
            raise ValueError(f"Group {number} repeats an index. If it is a mask, give it the dtype bool.")
        masks.append(torch.zeros(size, dtype=torch.bool, device="cpu").index_fill_(0, members.long(), True))
    if not masks:
        raise ValueError("groups is empty. Pass at least one group of training indices.")
    return torch.stack(masks)
