"""`index`: building, resuming, opening and repairing."""

from __future__ import annotations

import contextlib
import operator
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from fgrad._core.arguments import require_counts
from fgrad._dataset.entry import numerical
from fgrad._dataset.training import Training
from fgrad.influence import saving
from fgrad.influence.fitted import Fitted
from fgrad.influence.indexing import identity
from fgrad.influence.indexing.asking import Index
from fgrad.influence.indexing.building import build, rebuild
from fgrad.influence.indexing.byproducts import weighing
from fgrad.influence.indexing.features import Features, check_methods, key_of
from fgrad.influence.indexing.planning import plans
from fgrad.influence.indexing.store import Part, Store, holds_index, locked
from fgrad.influence.members import Member
from fgrad.tree.core import describe


@numerical
def index(
    fitted: Fitted,
    path: str | os.PathLike[str],
    *,
    dim: int = 4096,
    seed: int = 0,
    appended: Sequence[Any] = (),
    repair: bool = False,
) -> Index:
    """Store a row for each training example in the folder `path`, so that queries need no pass over the data.

    A row is the preconditioned gradient, projected at random to `dim` numbers if it is longer. The same call
    builds the index, resumes an interrupted build, or opens a finished one. If the folder was built from
    other weights, settings or data, or with another loss, the error says which.

    `appended` lists data that `append` has added earlier, so that `top_k` can read it. With `repair`, damaged
    and missing shards are computed again.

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
        if group.rank == 0 and (not (holds_index(folder) and Store.open(folder).parts) or repair):
            stack.enter_context(locked(folder))
        is_new = group.gather(group.rank == 0 and not holds_index(folder))[0]
        now["data"] = identity.describe_data(members) if is_new else None
        if is_new:
            _create(folder, members, now)
        store = Store.open(folder)
        if not repair:
            store.check_sizes()
        stored = store.read_fit()
        identity.check(folder, stored, now)
        identity.check_data(folder, stored["data"], now["data"] or identity.describe_data(members))
        members = identity.with_objectives(members, stored)
        training = members[0].scored
        if not is_new:
            identity.check_losses(store, members, stored)
        features = Features(identity.restored(folder, members, stored), stored)
        if "samples" in stored:
            rows = torch.cat([features.rows(sample, store) for sample in identity.samples(training)])
            identity.check_samples(folder, members, stored["samples"], rows)
        if not store.parts:
            features.prepare()
            part = identity.part_of(members, training, stored["data"]["digest"])
            store = build(store, features, training, part)
        sources = {store.parts[0]: training} | dict(_appended(store, members, appended))
        if repair:
            rebuild(store, features, sources)
        return Index(store, features, sources)


def _appended(
    store: Store, members: Sequence[Member], given: Sequence[Any]
) -> Iterator[tuple[Part, Training]]:
    if not isinstance(given, (list, tuple)):
        raise TypeError(f"appended is a list with the data of each append, but is {describe(given)}.")
    for number, data in enumerate(given):
        training = members[0].scored.on(data)
        if (part := identity.of_appended(members, training)) not in store.parts:
            raise ValueError(
                f"The index in {store.folder} has no rows of appended[{number}]. Pass a list, with the very "
                "data of one earlier append in each entry. To add new data, call append."
            )
        yield part, training


def _create(folder: Path, members: Sequence[Member], now: dict[str, Any]) -> None:
    training = members[0].scored
    first = training.first()
    has_losses = not any(member.scored.objective.depends_on_batches for member in members)
    for number, (member, entry) in enumerate(zip(members, now["members"], strict=True)):
        entry["loss"] = identity.of_loss(member.scored, has_losses)
        entry |= weighing(member.scored)
        entry["folds"] = plans(member, first, now["dim"], key_of(now["seed"], number))
    features = Features(members, now)
    widths = features.widths(first)
    if training.group.rank == 0:
        has_self_scores = any(entry["loss"]["objective"] != "plain" for entry in now["members"])
        has_self_scores |= training.data.is_weighted
        Store.create(folder, now, widths, features.dtype, has_self_scores, has_losses)
    training.group.barrier()
