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
    """Answers questions about N training examples. Made by `fit`, `ensemble`, `tracin` and `load`.

    Each question takes one pass over the training data, so pass all Q queries at once. Queries that do not
    fit in memory together go in groups, with a pass for each. Results lie on the parameters' device and carry
    no autograd graph.

    >>> fgrad.influence.fit(lambda w, x: (x @ w).sum(), torch.ones(2), torch.eye(2), method="cos")
    Fitted(method="cos", 2 training examples, 2 parameters in 1 tensor)

    A printed fit lists what `fit` chose and found, and none of it is a warning. "The loss weighs its
    examples" means that they count unequally, as in a mean over tokens. Under EK-FAC, a block such as
    "Kronecker, 128 of 2304 x 8" keeps 128 eigenvectors on the side of size 2304, and all 8 on the other.

    Each question calls the loss and reads the data again. A fit answers for the moment at which it was made,
    or raises an error that names what has changed:

    - These have no effect: changing `params` or a NumPy array of the data, which were copied; training the
      model that `make_functional` copied; a loss that writes to a log, a counter or a cache.
    - If a variable that the loss uses is assigned again, as by a loop or a notebook cell, the fit keeps the
      old value. It is an error if the loss is a method or itself assigns a global, or if a `measure` uses the
      same variable.
    - It is an error to change in place a tensor of the data, or any tensor, array, container or attribute
      that the loss reads, or to switch the mode of a model that the loss calls.
    - A change in a file, a read-only memory map or a container of over two million entries is noticed only
      if it changes the loss of the two examples that each call checks.

    The same holds for curvatures and indexes, except that an index warns of changed data and gives estimates.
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
        """Find the training examples that are most like each query, such as the texts that state its fact.

        It is `likeness().top_k(...)`. An example that the model has learnt has little influence left, so
        `top_k` passes it over, but it is as much like the query as ever.

        >>> x = torch.tensor([[1.0, 0.0], [30.0, 40.0]])
        >>> fitted = fgrad.influence.fit(lambda w, x: x[0] @ w, torch.ones(2), x, method="dot")
        >>> fitted.most_like(torch.tensor([[2.0, 0.0]]), k=2)
        TopK(values=tensor([[1.0000, 0.6000]]), indices=tensor([[0, 1]]))

        Args:
            queries: The Q examples to explain, in any form that data takes.
            k: How many examples to give for each query.
            measure: What to explain at each query. It has the signature of the loss, and defaults to it.

        Returns:
            A :class:`TopK` of cosines and training indices, both `(Q, k)`.
        """
        return self.likeness().top_k(queries, k, measure)

    def likeness(self) -> Fitted:
        """Give the same fit with cosines for scores. They rank examples, and predict no change.

        The cosine is that of the inner product `a · (H + damping * I)⁻¹ b`, which discounts what all examples
        share. For `"dot"`, `"cos"`, `"cg"`, `"lissa"` and `"datainf"` it is the plain cosine. It never steps
        up to `"ekfac_cg"`. In `cross_entropy`, each label counts by the gradient of its log-odds, which does
        not vanish as the label is learnt. That does not apply to a loss in which examples interact.

        >>> fitted = fgrad.influence.fit(lambda w, x: x[0] @ w, torch.ones(2), torch.eye(2), method="dot")
        >>> fitted.likeness().scores(torch.tensor([[3.0, 4.0]]))
        tensor([[0.6000, 0.8000]])

        Returns:
            A :class:`Fitted` whose scores lie between -1 and 1. It cannot be saved or indexed, so save the
            fit that it came from.
        """
        members = self.members
        total = sum(abs(member.weight) for member in members) or 1.0
        return Fitted([for_likeness(member, member.weight / total) for member in members])

    @joint
    def self_influence(self) -> Tensor:
        """Score each training example against itself. High values often mark wrong labels.

        The measurement is the loss of the fit, with any penalty in it.

        >>> x = torch.tensor([[3.0, 4.0], [0.0, 1.0]])
        >>> fgrad.influence.fit(lambda w, x: (x @ w).sum(), torch.ones(2), x, method="dot").self_influence()
        tensor([25.,  1.])

        Returns:
            The scores, `(N,)`.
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
        """Split the scores over the parameters, to see through which layers an example acts.

        It takes one pass. Groups that cover every entry once add up to `scores`. To predict the effect if
        only some entries could change, pass fewer `params` or `within` to :func:`fit` instead.

        >>> params, x = {"w": torch.ones(2)}, torch.ones(1, 2)
        >>> fitted = fgrad.influence.fit(lambda p, x: x[0] @ p["w"], params, x, method="dot")
        >>> fitted.scores_by(torch.tensor([[3.0, 4.0]]), {"first": {"w": 0}, "all": "w"})
        {'first': tensor([[3.]]), 'all': tensor([[7.]])}

        Args:
            queries: The Q examples to explain, in any form that data takes.
            groups: A mapping from names of your choice to groups of parameters. A group is a
                :doc:`filter </docs/reference/filters>`, or a mapping from filters to indices, such as the
                rows of an attention head. Rows and columns are faster than a scattered mask. By default, each
                tensor is a group.
            measure: What to explain at each query. It has the signature of the loss, and defaults to it.
            reduction: `"sum"` or `"mean"` makes all queries count as one, at the cost of one.

        Returns:
            A dict with `(Q, N)` scores for each group.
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
        """Split the scores of a few examples over the predictions in their loss, as a tensor.

        In a language model, entry `t` belongs to the prediction of token `t + 1`. In general, entries follow
        the order in which the loss gets the predictions, and the last axis of the model's output is one
        prediction. To see the scores beside the text, use :meth:`scores_by_token`.

        >>> def loss(w, x):
        ...     return torch.nn.functional.mse_loss(w * x, torch.zeros_like(x), reduction="sum") / 2
        >>> x = torch.tensor([[1.0, 2.0]])
        >>> fgrad.influence.fit(loss, torch.ones(()), x, method="dot").token_scores(x, x)
        tensor([[[ 5., 20.]]])

        Args:
            queries: The Q examples to explain, in any form that data takes.
            examples: The n examples themselves, in any form that data takes. Usually a few of the data.
            measure: What to explain at each query. It has the signature of the loss, and defaults to it.
            reduction: `"sum"` or `"mean"` makes all queries count as one, at the cost of one.

        Returns:
            The scores, `(Q, n, T)`, for T predictions. Shorter batches are padded with zeros.

        Note:
            What an example changes through weight decay, or through the divisors of a loss with several
            terms, is left out. A loss in which examples interact is refused.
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
        """Show which tokens of each query's top training examples carry their scores.

        A notebook shows the texts shaded, and a terminal lists their strongest tokens. Each pair of a query
        and an example takes a few passes over that one text.

        >>> import types
        >>> ids = torch.tensor([[0, 1], [2, 2]])
        >>> fitted = fgrad.influence.fit(lambda w, x: w[x].sum(), torch.ones(3, 1), ids, method="dot")
        >>> letters = types.SimpleNamespace(decode=lambda ids: "".join("abc"[n] for n in ids))
        >>> found = fitted.scores_by_token(torch.tensor([[1, 2, 1]]), [0], letters)
        >>> found.tokens[0][0], found.values[0][0]
        (['a', 'b'], tensor([0., 2.]))

        Args:
            queries: The Q examples to explain, in any form that data takes.
            top: What `top_k` returns, also that of an index. Or training indices, `(Q, k)`, or `(k,)` for
                the same examples under all queries.
            tokenizer: What decodes the token ids. These are the batch's `input_ids`, or else its first tensor
                of integers, and the model must look them up in an embedding.
            measure: What to explain at each query. It has the signature of the loss, and defaults to it.
            of: Whose tokens to split each score over, those of the `"example"` or those of the `"query"`.
            by: With `"input"`, a token gets what the parameters learn while they read it. So a prompt has
                shares although it has no labels, and the last token of a causal model has none. With
                `"label"`, a token gets what comes from the loss of predicting it. The loss must then give its
                labels to `cross_entropy`, `nll_loss` or `gather`.
            reduction: `"sum"` or `"mean"` makes all queries count as one. Not with `of="query"`.

        Returns:
            A :class:`TokenScores`. Padding is left out, and a decoder's tokens follow the encoder's.

        Note:
            The tokens' values and the result's `rest` add up to the score. For GPT-2, Llama or T5, the rest
            is only rounding. It holds what belongs to no one token:

            - layers after a pooling, such as a classifier's head, and the experts of a mixture;
            - convolutions, and the attention and recurrent layers of `torch.nn`;
            - penalties, and what an example changes through the divisors of a loss with several terms;
            - with `of="query"`, the error of `"ekfac_cg"`, whose parts add up only approximately.

            With `of="query"`, the method `"cg"` takes a solve for each example.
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
        """Score other examples with the same fit: a part of the training data, or candidates to add to it.

        The curvature and the N by which scores are divided stay as they are. The effect of adding an example
        is minus its score.

        >>> fitted = fgrad.influence.fit(lambda w, x: x[0] @ w, torch.ones(2), torch.eye(2), method="dot")
        >>> fitted.on(torch.ones(1, 2)).scores(torch.tensor([[3.0, 4.0]]))
        tensor([[7.]])

        Args:
            data: The examples, in any form that data takes. If examples interact, there must be at least
                three, and at least a quarter of a batch.

        Returns:
            A :class:`Fitted` whose indices follow `data`.
        """
        first = self._first.on(data)
        check_ranks_agree(first)
        return Fitted([member._replace(scored=member.scored.beside(first)) for member in self.members])

    @joint
    def save(self, path: str | os.PathLike[str]) -> None:
        """Store the fit in a file, so that :func:`load` can skip the fitting.

        The file holds the settings and the factored curvature, but no code, weights or data. To let `load`
        check those, `save` reads the data and runs the loss over it once.

        >>> import os, tempfile
        >>> fitted = fgrad.influence.fit(lambda w, x: x[0] @ w, torch.ones(2), torch.eye(2), method="dot")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     fitted.save(f"{folder}/fit.safetensors")
        ...     os.listdir(folder)
        ['fit.safetensors']

        Args:
            path: The file to write, such as `"fit.safetensors"`. With `group=`, rank 0 writes it.

        Note:
            A fit with a curvature cannot be saved after :meth:`on`. Save it first, and call `on` again after
            loading.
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
