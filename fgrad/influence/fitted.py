"""`Fitted`: the questions that can be asked of a fit."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad._core.results import Loss
from fgrad._dataset.entry import joint
from fgrad._dataset.gradients import Gradients, are_finite
from fgrad._dataset.identity import check_ranks_agree
from fgrad._dataset.passes import Batch
from fgrad._dataset.sampling import Sampling
from fgrad._dataset.space import Picks
from fgrad._dataset.training import Scale
from fgrad._factors.leaf import add_up
from fgrad.influence import saving
from fgrad.influence.likeness import for_likeness
from fgrad.influence.members import Member
from fgrad.influence.methods import Inverse, Method, Probe
from fgrad.influence.methods.refined import for_queries, most_refined
from fgrad.influence.positions import By
from fgrad.influence.queries import Reduction, count_up_to, gradients_of, in_groups, slices
from fgrad.influence.questions import Columns, Scorer, TopK
from fgrad.influence.shading import TokenScores
from fgrad.influence.splitting import Of, Split, Splitting, added, checked_indices
from fgrad.influence.texts import check_tokenizer
from fgrad.influence.tokens import Tokens
from fgrad.tree.core import describe
from fgrad.tree.display import Shown, Table, counted

T = TypeVar("T")


class _Queries(NamedTuple):
    """Some queries. Both fields have an entry for each member."""

    gradients: Sequence[Gradients]
    probes: Sequence[Probe]


class Fitted(Scorer, Shown):
    """Scores of N training examples. Made by `fit`, `ensemble` and `tracin`.

    Queries take the same forms as `data`.

    >>> fgrad.influence.fit(lambda w, x: (x @ w).sum(), torch.ones(2), torch.eye(2), method="cos")
    Fitted(method="cos", 2 training examples, 2 parameters in 1 tensor)
    """

    def __init__(self, members: Sequence[Member]) -> None:
        self.members = members
        self._first, self._group = members[0].scored, members[0].scored.group

    @property
    def method(self) -> str:
        """The method's name, also where it was left to "auto". Of an ensemble, its first member's.

        >>> loss, y = lambda mean, y: torch.nn.functional.mse_loss(mean.expand_as(y), y), torch.arange(3.0)
        >>> fgrad.influence.fit(loss, y.mean(), y).method
        'exact'
        """
        return self.members[0].method.NAME

    @property
    def damping(self) -> float | None:
        """The damping, also where it was left to "auto". None for "dot" and "cos".

        >>> loss, y = lambda mean, y: torch.nn.functional.mse_loss(mean.expand_as(y), y), torch.arange(3.0)
        >>> fgrad.influence.fit(loss, y.mean(), y, damping=0.5).damping
        0.5
        """
        method = self.members[0].method
        return method.damping if isinstance(method, Inverse) else None

    def most_like(self, queries: Any, k: int, measure: Loss | None = None) -> TopK:
        """The `k` training examples that are most like each query, such as the texts that state its fact.

        It is `likeness().top_k(...)`. An example that the model has learnt has little influence left, but it
        is as much like a query as ever.

        >>> x = torch.tensor([[1.0, 0.0], [30.0, 40.0]])
        >>> fitted = fgrad.influence.fit(lambda w, x: x[0] @ w, torch.ones(2), x, method="dot")
        >>> fitted.most_like(torch.tensor([[2.0, 0.0]]), k=2)
        TopK(values=tensor([[1.0000, 0.6000]]), indices=tensor([[0, 1]]))
        """
        return self.likeness().top_k(queries, k, measure)

    def likeness(self) -> Fitted:
        """The same fit, whose scores are cosines between -1 and 1, in the inner product of its curvature.

        Each prediction in a cross-entropy counts alike, however sure the model is of it.

        >>> fitted = fgrad.influence.fit(lambda w, x: x[0] @ w, torch.ones(2), torch.eye(2), method="dot")
        >>> fitted.likeness().scores(torch.tensor([[3.0, 4.0]]))
        tensor([[0.6000, 0.8000]])
        """
        members = self.members
        total = sum(abs(member.weight) for member in members) or 1.0
        return Fitted([for_likeness(member, member.weight / total) for member in members])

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
            return add_up(of_member(member, batch) for member in self.members)[None]

        if any(member.method.MAKES_PASSES for member in self.members):  # then those are what is shared
            batches = self._first.batches("training data", self._first.data)
            return self._sampling.placed(torch.cat(list(map(of_batch, batches)), 1))[0]
        return self._matrix([self._pass(of_batch, 1)])[0]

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
        spaces = [member.scored.space for member in self.members]
        if groups is None:
            if any(space.names != spaces[0].names for space in spaces):
                raise ValueError(
                    "The members of this ensemble have different leaves. Give groups by filters."
                )
            order = self._first.params.stored_order()
            picks: dict[str, list[Picks]] = {spaces[0].names[n]: [{n: None}] * len(spaces) for n in order}
        elif isinstance(groups, Mapping) and groups:
            picks = {name: [space.picks(group) for space in spaces] for name, group in groups.items()}
        else:
            raise TypeError(
                f"groups maps names to filters, as in {{'head': 'fc'}}, but is {describe(groups)}."
            )

        def of_batch(asked: _Queries, batch: Batch) -> Tensor:
            shares = self._shares(batch)
            return torch.stack([self._products(asked, shares, part) for part in picks.values()])

        columns = (
            self._pass(functools.partial(of_batch, asked), len(picks), asked.gradients[0].size)
            for asked in self._queries(queries, measure, reduction)
        )
        return dict(zip(picks, self._matrix(columns), strict=True))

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
        if isinstance(examples, TopK):
            raise TypeError("examples is a result of top_k. Give that to scores_by_token, with a tokenizer.")
        members = self.on(examples).members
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
    def scores_by_token(
        self,
        queries: Any,
        top: Any,
        tokenizer: Any,
        measure: Loss | None = None,
        *,
        of: Of = "example",
        by: By = "input",
        reduction: Reduction = None,
    ) -> TokenScores:
        """The scores of each query's own training examples, split over their tokens, or `of="query"` its own.

        `top` is what `top_k` returns, or indices: `(Q, k)`, or `(k,)` for all queries. With `by="input"`, a
        token gets the part of the gradient that enters the layers at its position, so a prompt has shares
        too. With `by="label"`, it gets the part that comes from the loss of predicting it.

        >>> import types
        >>> ids = torch.tensor([[0, 1], [2, 2]])
        >>> fitted = fgrad.influence.fit(lambda w, x: w[x].sum(), torch.ones(3, 1), ids, method="dot")
        >>> letters = types.SimpleNamespace(decode=lambda ids: "".join("abc"[n] for n in ids))
        >>> found = fitted.scores_by_token(torch.tensor([[1, 2, 1]]), [0], letters)
        >>> found.tokens[0][0], found.values[0][0]
        (['a', 'b'], tensor([0., 2.]))
        """
        check_tokenizer(tokenizer)
        if of not in get_args(Of) or by not in get_args(By):
            raise ValueError(
                f'of must be "example" or "query", and by "input" or "label", but they are {of!r} and {by!r}.'
            )
        if of == "query" and reduction:
            raise ValueError('With a reduction, all queries count as one, so of="query" has no one text.')
        indices = checked_indices(top, self._length())

        def splits(member: Member) -> list[list[Split]]:
            return Splitting(member, measure, of, by).splits(queries, indices, reduction)

        found = functools.reduce(added, self._for_members(splits))
        return TokenScores(found, indices, tokenizer, of, self._first.space.dtype.to_real())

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
        return Fitted([member._replace(scored=member.scored.beside(first)) for member in self.members])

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
        saving.save(self.members, path)

    def _table(self) -> Table:
        examples = self._first.describe()
        notes = "".join(f"\n{note}" for note in self._first.objective.describe())
        if len(self.members) > 1:
            rows = [(f"{m.weight:.3g}", _settings(m.method), _extent(m.method)) for m in self.members]
            return Table(
                f"Fitted({len(rows)} members, {examples}){notes}", ("weight", "settings", "through"), rows
            )
        method = self.members[0].method
        if most := most_refined(method):
            notes += f'\nA call steps up to "ekfac_cg" if its queries number at most {most}'
        return method.details(f"Fitted({_settings(method)}, {examples}, {_extent(method)}){notes}")

    @property
    def _sampling(self) -> Sampling:
        return self._first.data.sampling

    def _length(self) -> int:
        return self._sampling.length or self._first.size

    def _for_members(self, ask: Callable[[Member], T]) -> Iterator[T]:
        return map(ask, self.members)

    def _queries(self, queries: Any, measure: Loss | None, reduction: Reduction) -> Iterator[_Queries]:
        batches = gradients_of([member.scored for member in self.members], queries, measure, reduction)
        count, batches = count_up_to(batches, max(most_refined(member.method) for member in self.members))
        methods = [for_queries(member.method, count) for member in self.members]
        for held in in_groups(batches, sum(method.query_bytes() for method in methods)):
            yield _Queries(held, [method.probe(part) for method, part in zip(methods, held, strict=True)])

    def _columns(self, queries: Any, measure: Loss | None, reduction: Reduction) -> Iterator[Columns]:
        def of_batch(asked: _Queries, batch: Batch) -> Tensor:
            return self._products(asked, self._shares(batch), [None] * len(self.members))

        for asked in self._queries(queries, measure, reduction):
            yield self._pass(functools.partial(of_batch, asked), asked.gradients[0].size)

    def _pass(self, of_batch: Callable[[Batch], Tensor], *shape: int) -> Columns:
        """Over this rank's share of the data. `of_batch` gives `(*shape, B)`."""
        trainings = [member.scored for member in self.members]

        def parts() -> Iterator[tuple[int, Tensor]]:
            for batch in self._first.batches("training data"):
                yield batch.start, self._first.replayed(of_batch, batch, trainings[1:])
            for training in trainings:
                training.finish_pass()

        dtype = functools.reduce(torch.promote_types, (t.space.dtype.to_real() for t in trainings))
        return Columns(torch.empty(*shape, 0, dtype=dtype, device=self._first.space.device), parts())

    def _shares(self, batch: Batch) -> list[Gradients]:
        return [member.scored.of_loss(batch) for member in self.members]

    @contextlib.contextmanager
    def _estimated(self) -> Iterator[Scale]:
        """The total weight of the examples is a factor of all scores, so it needs no pass of its own."""
        if len(self.members) > 1 or not self._first.objective.can_wait(self._first):
            yield Scale()
            return
        with self._first.objective.estimated(self._first) as scale:
            yield scale if self.members[0].method.DEGREE else Scale()

    def _products(
        self, asked: _Queries, batches: Sequence[Gradients], picks: Sequence[Picks | None]
    ) -> Tensor:
        """(Q, B)"""
        scores = add_up(
            probe.products(batch, part).real.T * (member.method.weights(batch) * member.weight)
            for member, probe, batch, part in zip(self.members, asked.probes, batches, picks, strict=True)
        )
        if not are_finite(scores):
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
