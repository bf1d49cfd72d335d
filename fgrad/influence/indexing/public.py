"""`index`, and the questions that can be asked of an `Index`."""

from __future__ import annotations

import contextlib
import itertools
import operator
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fgrad._core.arguments import require_counts
from fgrad._core.results import Loss
from fgrad._dataset import fingerprint
from fgrad._dataset.entry import joint, numerical
from fgrad._dataset.sampling import Sampling
from fgrad._factors.memory import pieces
from fgrad.errors import warn
from fgrad.influence import saving
from fgrad.influence.fitted import Fitted
from fgrad.influence.indexing import identity
from fgrad.influence.indexing.building import build
from fgrad.influence.indexing.features import Features, check_methods
from fgrad.influence.indexing.store import MANIFEST, Store, holds_index, locked
from fgrad.influence.members import Member
from fgrad.influence.queries import Reduction, gradients_of
from fgrad.influence.questions import Columns, Scorer
from fgrad.io import StorageError
from fgrad.tree.core import describe
from fgrad.tree.display import counted


@numerical
def index(fitted: Fitted, path: str | os.PathLike[str], *, dim: int = 4096, seed: int = 0) -> Index:
    """Store a row for each training example in the folder `path`, so that queries need no pass over the data.

    A row is the preconditioned gradient, projected at random to `dim` numbers if it is longer. The same call
    builds the index, resumes an interrupted build, or opens a finished one. If the folder was built from
    other weights, settings or data, or with another loss, the error says which.

    >>> import tempfile
    >>> fitted = fgrad.influence.fit(lambda w, x: x[0] @ w, torch.ones(3), torch.eye(3), method="dot")
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fgrad.influence.index(fitted, folder).scores(torch.tensor([[5.0, 3.0, 7.0]]))
    tensor([[5., 3., 7.]])
    """
    if not isinstance(fitted, Fitted):
        raise TypeError(f"index takes a result of fgrad.influence.fit, but got {describe(fitted)}.")
    members, training = fitted.members, fitted.members[0].scored
    group = training.group
    with group.jointly(), contextlib.ExitStack() as stack:
        require_counts(dim=dim)
        now: dict[str, Any] = {"dim": int(dim), "seed": operator.index(seed)}
        now["members"] = list(map(saving.describe, members))
        check_methods(members)
        folder = Path(path).absolute()
        # A finished index is only read, so it needs no lock and may lie on a read-only disk.
        if group.rank == 0 and not (holds_index(folder) and Store.open(folder).parts):
            stack.enter_context(locked(folder))
        is_new = group.gather(group.rank == 0 and not holds_index(folder))[0]
        now["data"] = identity.describe_data(members) if is_new else None
        if is_new:
            _create(folder, members, now)
        store = Store.open(folder)
        stored = store.read_fit()
        identity.check(folder, stored, now)
        identity.check_data(folder, stored["data"], now["data"] or identity.describe_data(members))
        members = identity.with_objectives(members, stored)
        training = members[0].scored
        if not is_new:
            identity.check_losses(folder, members, stored)
        features = Features(identity.restored(folder, members, stored), dim, seed)
        if "samples" in stored:
            rows = torch.cat([features.rows(sample, False) for sample in identity.samples(training)])
            identity.check_samples(folder, members, stored["samples"], rows)
        if not store.parts:
            for member in members:  # ranks without a shard take part too
                member.scored.objective.prepare()
            part = identity.part_of(members, training, stored["data"]["digest"])
            store = build(store, features, training, part)
        return Index(store, features)


def _create(folder: Path, members: Sequence[Member], now: dict[str, Any]) -> None:
    features, training = Features(members, now["dim"], now["seed"]), members[0].scored
    for member, entry in zip(members, now["members"], strict=True):
        entry["loss"] = saving.of_loss(member.scored)
    widths = features.widths(training.first())
    if training.group.rank == 0:
        has_self_scores = any(entry["loss"]["objective"] != "plain" for entry in now["members"])
        has_self_scores |= training.data.is_weighted
        Store.create(folder, now, widths, features.dtype, has_self_scores)
    training.group.barrier()


class Index(Scorer):
    """Scores of the N examples whose rows are stored in a folder. Made by `index`.

    Scores have the unit of the fit.

    >>> import tempfile
    >>> fitted = fgrad.influence.fit(lambda w, x: x[0] @ w, torch.ones(3), torch.eye(3), method="dot")
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fgrad.influence.index(fitted, folder)  # doctest: +ELLIPSIS
    Index('...', method="dot", 3 examples, rows of 3 numbers)
    """

    def __init__(self, store: Store, features: Features) -> None:
        self._store, self._features = store, features
        self._training = features.members[0].scored
        self._group = self._training.group

    @joint
    def self_influence(self) -> Tensor:
        """Each stored example's score for itself, `(N,)`, from its row alone.

        >>> import tempfile
        >>> x = torch.tensor([[3.0, 4.0], [0.0, 1.0]])
        >>> fitted = fgrad.influence.fit(lambda w, x: (x @ w).sum(), torch.ones(2), x, method="dot")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     fgrad.influence.index(fitted, folder).self_influence()
        tensor([25.,  1.])
        """
        units = self._features.units(self._store.widths)

        def of_rows(rows: Tensor) -> Tensor:
            return rows[:, -1] if self._store.has_self_scores else rows.square() @ units

        parts = ((start, _finite(of_rows(rows)[None], start)) for start, rows in self._rows())
        return self._matrix([Columns(units.new_empty(1, 0), parts)])[0]

    @joint
    def append(self, data: Any) -> range:
        """Add the examples of `data` after the stored ones, and return their indices.

        As with `Fitted.on`, the curvature and the N of the unit stay. An interrupted call resumes. If the
        very same data is there already, it warns, adds nothing, and returns the indices that it has.

        >>> import tempfile
        >>> fitted = fgrad.influence.fit(lambda w, x: x[0] @ w, torch.ones(2), torch.eye(2), method="dot")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     fgrad.influence.index(fitted, folder).append(torch.ones(3, 2))
        range(2, 5)
        """
        training, folder = self._training.on(data), self._store.folder
        members = self._features.members
        for member in members:
            member.scored.check_unchanged()
            member.scored.objective.prepare()
        with contextlib.ExitStack() as stack:
            self._reopened()  # before the lock, which would make a deleted folder anew
            if self._group.rank == 0:
                stack.enter_context(locked(folder))
            self._group.barrier()
            store = self._reopened()  # others may have appended
            part = identity.part_of(members, training, fingerprint.of_data(training))
            if any(theirs != part for theirs in self._group.gather(part)):
                raise ValueError("The ranks append different data. Give every rank all of it.")
            is_known = part in store.parts
            self._store = store = store if is_known else build(store, self._features, training, part)
        start = sum(earlier.size for earlier in store.parts[: store.parts.index(part)])
        if is_known:
            warn(
                f"The index in {folder} has this data already, as examples {start:,} to "
                f"{start + part.size - 1:,}. Nothing was added."
            )
        return range(start, start + part.size)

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
        if store.fit != self._store.fit or not store.parts:
            raise StorageError(
                f"{store.folder / MANIFEST} belongs to another index than when it was opened. Open it again."
            )
        return store

    @property
    def _sampling(self) -> Sampling:
        return Sampling(len(self))

    def _columns(self, queries: Any, measure: Loss | None, reduction: Reduction) -> Iterator[Columns]:
        batches = gradients_of(
            [member.scored for member in self._features.members], queries, measure, reduction
        )
        vectors = torch.cat(list(map(self._features.of_queries, batches)))
        yield Columns(vectors[:, :0], self._products(vectors))

    def _rows(self) -> Iterator[tuple[int, Tensor]]:
        """This rank's shards, after the index of their first row."""
        for start, shard in itertools.islice(
            self._store.finished(), self._group.rank, None, self._group.size
        ):
            yield start, self._store.read(shard).to(self._features.device)

    def _products(self, vectors: Tensor) -> Iterator[tuple[int, Tensor]]:
        for start, rows in self._rows():
            for part in pieces(len(rows), len(vectors), rows.device):
                first = start + part.start
                yield first, _finite(vectors @ rows[part, : vectors.shape[1]].T, first)


def _finite(scores: Tensor, start: int) -> Tensor:
    if not scores.sum().isfinite() and not (is_finite := scores.isfinite().all(0)).all():
        raise FloatingPointError(
            f"A score of stored example {start + int(is_finite.int().argmin())} overflows. "
            "Look for huge values in that example, or in the queries."
        )
    return scores
