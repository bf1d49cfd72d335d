"""`Index`: the questions that can be asked of stored rows, and the ways to change them."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Set
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad import tree
from fgrad._core.arguments import require_counts
from fgrad._core.results import Loss
from fgrad._dataset import fingerprint
from fgrad._dataset.entry import joint
from fgrad._dataset.passes import Batch
from fgrad._dataset.sampling import Sampling
from fgrad._dataset.training import Training
from fgrad._factors.memory import pieces
from fgrad.errors import warn
from fgrad.influence.fitted import Fitted
from fgrad.influence.indexing import identity
from fgrad.influence.indexing.building import build
from fgrad.influence.indexing.features import Features
from fgrad.influence.indexing.rescoring import rescored
from fgrad.influence.indexing.store import MANIFEST, Part, Store, locked
from fgrad.influence.queries import Reduction
from fgrad.influence.questions import Columns, Scorer, TopK
from fgrad.io import StorageError
from fgrad.tree.core import describe
from fgrad.tree.display import counted

_LEAST_CANDIDATES = 50


class Index(Scorer):
    """Answers queries from the rows that :func:`index` has stored.

    Scores have the unit of the fit. `top_k` gives the fit's own values, while `scores`, `group_effect` and
    `self_influence` are estimates from the rows. Rows that needed no projection are exact. `len(index)` is N,
    which counts appended and removed examples too.

    >>> import tempfile
    >>> fitted = fgrad.influence.fit(lambda w, x: x[0] @ w, torch.ones(3), torch.eye(3), method="dot")
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fgrad.influence.index(fitted, folder)  # doctest: +ELLIPSIS
    Index('...', method="dot", 3 examples, rows of 3 numbers)
    """

    def __init__(self, store: Store, features: Features, sources: dict[Part, Training]) -> None:
        """`sources` has the data of the parts that are at hand."""
        self._store, self._features, self._sources = store, features, sources
        self._fitted, self._training = Fitted(features.members), features.members[0].scored
        self._group = self._training.group
        _ = self._training.data._template  # queries need it, and the data may be gone by then

    @joint
    def top_k(
        self,
        queries: Any,
        k: int,
        measure: Loss | None = None,
        *,
        largest: bool = True,
        reduction: Reduction = None,
        exclude: Any = None,
        rescore: bool | Literal["auto"] = "auto",
        candidates: int | None = None,
    ) -> TopK:
        """Find the training examples with the highest scores for each query.

        The rows suggest candidates, and only those are read from the data and scored by the fit. So the
        values are exact, but an example that its row underrates can be missed. Equal scores go by index.

        >>> import tempfile
        >>> fitted = fgrad.influence.fit(lambda w, x: x[0] @ w, torch.ones(3), torch.eye(3), method="dot")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     index = fgrad.influence.index(fitted, folder, dim=2)
        ...     index.top_k(torch.tensor([[5.0, 3.0, 7.0]]), k=2, exclude=[2])
        TopK(values=tensor([[5., 3.]]), indices=tensor([[0, 1]]))

        Args:
            queries: The Q examples to explain, in any form that data takes.
            k: How many examples to give for each query.
            measure: What to explain at each query. It has the signature of the loss, and defaults to it.
            largest: `False` gives the lowest scores. For a loss, those are the most harmful examples.
            reduction: `"sum"` or `"mean"` makes all queries count as one, at the cost of one.
            exclude: Examples to leave out of this question, as indices or N booleans.
            rescore: With `"auto"`, candidates whose data is missing, changed or unreadable keep their
                estimates, with a warning. `True` makes that a `ValueError`. `False` reads no candidate, so
                all values are estimates.
            candidates: How many examples to score exactly for each query. The default is `10 * k`, and at
                least 50. Raise it to miss fewer.

        Returns:
            A :class:`TopK` of `(values, indices)`, both `(Q, k)`.

        Note:
            A stream is read up to the last candidate. If examples interact, a candidate's whole batch is
            read.
        """
        require_counts(k=k)
        count = max(10 * k, _LEAST_CANDIDATES) if candidates is None else candidates
        require_counts(candidates=count)
        if count < k:
            raise ValueError(f"candidates is {count}, but must be at least k, which is {k}.")
        if not isinstance(rescore, bool) and rescore != "auto":
            raise ValueError(f'rescore must be True, False or "auto", but is {rescore!r}.')
        store = self._current()
        hidden = store.removed_in(range(len(self)))
        if exclude is not None:
            hidden |= _mask("exclude", exclude, len(self))
        if k > (left := len(self) - int(hidden.count_nonzero())):
            which = " that are neither removed nor excluded" * (left < len(self))
            raise ValueError(f"k is {k}, but the index has {counted(left, 'example')}{which}. Lower k.")

        def best(vectors: Tensor, count: int) -> TopK:
            worst = -torch.inf if largest else torch.inf
            parts = (
                (start, scores.masked_fill_(hidden[start : start + scores.shape[1]].to(scores.device), worst))
                for start, scores in self._products(store, vectors)
            )
            return self._best(Columns(vectors[:, :0], parts), count, largest)

        if not rescore or self._features.are_whole:
            return best(self._vectors(queries, measure, reduction), k)
        self._features.prepare()
        found, lacking = [], dict[Part, str]()
        for asked in self._fitted._queries(queries, measure, reduction):
            vectors = self._features.of_queries(asked.gradients, asked.probes)
            estimates, indices = best(vectors, min(count, left))
            indices, order = indices.sort()  # so that equal scores go by index
            values = self._rescored(asked, vectors, TopK(estimates.gather(1, order), indices), lacking)
            if lacking and rescore is True:
                raise ValueError(f"{self._why(lacking)} Or pass rescore=False.")
            values, order = values.sort(descending=largest, stable=True)
            found.append((values[:, :k], indices.gather(1, order[:, :k])))
        if lacking:
            warn(f"{self._why(lacking)} Until then, their scores are the rows' estimates.")
        return TopK(*map(torch.cat, zip(*found, strict=True)))

    @joint
    def self_influence(self) -> Tensor:
        """Estimate each example's score for itself, from its row alone.

        >>> import tempfile
        >>> x = torch.tensor([[3.0, 4.0], [0.0, 1.0]])
        >>> fitted = fgrad.influence.fit(lambda w, x: (x @ w).sum(), torch.ones(2), x, method="dot")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     fgrad.influence.index(fitted, folder).self_influence()
        tensor([25.,  1.])

        Returns:
            The scores, `(N,)`.
        """
        units = self._features.units(self._store.widths)

        def of_rows(rows: Tensor) -> Tensor:
            return rows[:, -1] if self._store.has_self_scores else rows[:, : len(units)].square() @ units

        parts = ((start, _finite(of_rows(rows)[None], start)) for start, rows in self._rows(self._current()))
        return self._matrix([Columns(units.new_empty(1, 0), parts)])[0]

    @joint
    def append(self, data: Any) -> range:
        """Add more examples after the stored ones.

        As with :meth:`Fitted.on`, the curvature and the N by which scores are divided stay as they are. Other
        processes see the new examples once they open the index again.

        >>> import tempfile
        >>> fitted = fgrad.influence.fit(lambda w, x: x[0] @ w, torch.ones(2), torch.eye(2), method="dot")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     fgrad.influence.index(fitted, folder).append(torch.ones(3, 2))
        range(2, 5)

        Args:
            data: The examples, in any form that data takes. The index keeps it for `top_k`, without a copy.

        Returns:
            The indices of the new examples, as a `range`.

        Note:
            An interrupted call is invisible to queries, and resumes when it gets the same data; until then
            its shards stay on the disk. If one earlier call has added the very same data, it warns, adds
            nothing, and returns those indices. Data that only overlaps with earlier data is added in full.
        """
        training = self._training.on(data)
        self._features.prepare()
        with self._writing() as store:
            part = identity.of_appended(self._features.members, training)
            is_known = part in store.parts
            self._store = store if is_known else build(store, self._features, training, part)
        self._sources[part], span = training, self._store.span(part)
        if is_known:
            gone = int(store.removed_in(span).count_nonzero())
            warn(
                f"The index in {store.folder} has this data already, as examples {span.start:,} to "
                f"{span.stop - 1:,}. Nothing was added."
                + f" Removed examples stay removed: {gone:,} of these."
                * bool(gone)
            )
        return span

    @joint
    def remove(self, examples: Any) -> None:
        """Erase the rows of some examples for good.

        They score 0 from then on, and `top_k` never gives them, in every process that has the index open.
        Other examples keep their indices and their scores. Keep the removed examples in the data, since
        opening the index checks that the data is unchanged.

        >>> import tempfile
        >>> fitted = fgrad.influence.fit(lambda w, x: x[0] @ w, torch.ones(3), torch.eye(3), method="dot")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     index = fgrad.influence.index(fitted, folder)
        ...     index.remove([1])
        ...     index.scores(torch.tensor([[5.0, 3.0, 7.0]]))
        tensor([[5., 0., 7.]])

        Args:
            examples: Their indices, or N booleans.

        Note:
            An interrupted call has removed all of its examples or none. `index.remove(index.removed)` erases
            any rows that it left on the disk.
        """
        chosen = _mask("examples", examples, len(self))
        if len(set(self._group.gather(fingerprint.of_tensor(chosen)))) > 1:
            raise ValueError("The ranks remove different examples. Give every rank all of them.")
        with self._writing() as store:
            if self._group.rank == 0 and chosen.any():
                store.remove(F.pad(chosen, (0, store.size - len(chosen))))

    @property
    def removed(self) -> Tensor:
        """The indices of the examples that were removed.

        >>> import tempfile
        >>> fitted = fgrad.influence.fit(lambda w, x: x[0] @ w, torch.ones(3), torch.eye(3), method="dot")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     index = fgrad.influence.index(fitted, folder)
        ...     index.remove(torch.tensor([True, False, True]))
        ...     index.removed
        tensor([0, 2])
        """
        return self._reopened().removed_in(range(len(self))).nonzero()[:, 0]

    def __len__(self) -> int:
        return self._store.size

    def __repr__(self) -> str:
        members, store = self._features.members, self._store
        fit = f'method="{members[0].method.NAME}"' if len(members) == 1 else f"{len(members)} members"
        extent = f"{counted(len(self), 'example')}, rows of {counted(sum(store.widths), 'number')}"
        notes = "".join(f"\n{note}" for note in self._training.objective.describe())
        return f"Index({str(store.folder)!r}, {fit}, {extent}){notes}"

    def _reopened(self) -> Store:
        store = Store.open(self._store.folder)
        if store.fit != self._store.fit or store.parts[: len(self._store.parts)] != self._store.parts:
            raise StorageError(
                f"{store.folder / MANIFEST} belongs to another index than when it was opened. Open it again."
            )
        return store

    def _current(self) -> Store:
        """The parts that this index knows, without what anyone has removed since."""
        return dataclasses.replace(self._store, removed=self._reopened().removed)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[Store]:
        self._reopened()  # before the lock, which would make a deleted folder anew
        with locked(self._store.folder) if self._group.rank == 0 else contextlib.nullcontext():
            self._group.barrier()
            yield self._reopened()  # others may have written
            self._group.barrier()

    @property
    def _sampling(self) -> Sampling:
        return Sampling(len(self))

    def _vectors(self, queries: Any, measure: Loss | None, reduction: Reduction) -> Tensor:
        groups = self._fitted._queries(queries, measure, reduction)
        return torch.cat([self._features.of_queries(asked.gradients, asked.probes) for asked in groups])

    def _columns(self, queries: Any, measure: Loss | None, reduction: Reduction) -> Iterator[Columns]:
        vectors = self._vectors(queries, measure, reduction)
        yield Columns(vectors[:, :0], self._products(self._current(), vectors))

    def _rows(self, store: Store) -> Iterator[tuple[int, Tensor]]:
        """This rank's shards, after the index of their first row."""
        for start, shard in itertools.islice(store.finished(), self._group.rank, None, self._group.size):
            yield start, store.read(shard).to(self._features.device)

    def _products(self, store: Store, vectors: Tensor) -> Iterator[tuple[int, Tensor]]:
        for start, rows in self._rows(store):
            for part in pieces(len(rows), len(vectors), rows.device):
                first = start + part.start
                yield first, _finite(vectors @ rows[part, : vectors.shape[1]].T, first)

    def _rescored(self, asked: Any, vectors: Tensor, candidates: TopK, lacking: dict[Part, str]) -> Tensor:
        """The candidates' scores. `lacking` gets the parts whose estimates stay, and the reason."""
        values, indices = candidates
        # Or a change in the candidates of a weak query would pass for the rounding of a strong one.
        scales = vectors.abs().amax(1, keepdim=True).clamp(min=torch.finfo(vectors.dtype).tiny)
        vectors, estimates = vectors / scales, values / scales

        def score(batch: Batch, with_estimates: bool) -> list[Tensor]:
            shares = self._fitted._shares(batch)
            exact = self._fitted._products(asked, shares, [None] * len(shares))
            return [exact, vectors @ self._features.of_shares(shares).T] if with_estimates else [exact]

        for part in self._store.parts:
            span = self._store.span(part)
            own = (indices >= span.start) & (indices < span.stop)
            if part in lacking or not own.any():
                continue
            pairs = own.nonzero()[:, 0], indices[own] - span.start, estimates[own]
            if part not in self._sources:
                lacking[part] = "is not at hand"
            elif isinstance(exact := rescored(self._sources[part], score, *pairs), str):
                lacking[part] = exact
            else:
                values[own] = exact
        return values

    def _why(self, lacking: dict[Part, str]) -> str:
        (part, reason), *others = lacking.items()
        span = self._store.span(part)
        more = f", and more data is lacking ({counted(len(others), 'part')})" * bool(others)
        return (
            f"Candidates cannot be scored exactly: the data of examples {span.start:,} to {span.stop - 1:,} "
            f"{reason}{more}. Open the index with the data that it has rows of, as in "
            "index(fitted, path, appended=[data])."
        )


def _mask(name: str, examples: Any, size: int) -> Tensor:
    """N booleans, from those or from indices in any shape."""
    listed = list(examples) if isinstance(examples, Set) else examples
    found = np.array(tree.map(lambda x: x.numpy(force=True) if isinstance(x, Tensor) else x, listed))
    if found.dtype == bool and found.shape == (size,):
        return torch.from_numpy(found)
    if found.size and (found.dtype.kind not in "iu" or found.min() < 0 or found.max() >= size):
        raise ValueError(
            f"{name} must be indices from 0 to {size - 1:,}, or {size:,} booleans, but is "
            f"{describe(examples)}."
        )
    if found.shape == (size,) and size > 2 and found.max() <= 1:
        raise ValueError(f"{name} has {size:,} zeros and ones. If it is a mask, give it the dtype bool.")
    return torch.from_numpy(np.bincount(found.astype(np.int64).ravel(), minlength=size) > 0)


def _finite(scores: Tensor, start: int) -> Tensor:
    if not scores.sum().isfinite() and not (is_finite := scores.isfinite().all(0)).all():
        raise FloatingPointError(
            f"A score of stored example {start + int(is_finite.int().argmin())} overflows. "
            "Look for huge values in that example, or in the queries."
        )
    return scores
