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
    """Store the training gradients on disk in short form, so that queries need no pass over the data.

    The index has a row for each training example: its preconditioned gradient, projected at random to `dim`
    numbers if it is longer. The same call builds the index, resumes an interrupted build, or opens a finished
    one. See :doc:`/docs/how-to/gradient-index`.

    >>> import tempfile
    >>> fitted = fgrad.influence.fit(lambda w, x: x[0] @ w, torch.ones(3), torch.eye(3), method="dot")
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fgrad.influence.index(fitted, folder).scores(torch.tensor([[5.0, 3.0, 7.0]]))
    tensor([[5., 3., 7.]])

    Args:
        fitted: A result of `fit`, `load`, `ensemble` or `tracin`. The methods `"cg"`, `"lissa"`, `"datainf"`
            and `"ekfac_cg"` are refused, since they read the data again for each gradient.
        path: The folder. It must be new, be empty or hold this index.
        dim: The most numbers in a row, for each member of an ensemble. Each takes 4 bytes on disk, or twice
            that in float64 or for complex parameters. An estimated score is off by about
            `sqrt(s_q * s_i / dim)`, where `s_q` and `s_i` are the self-influences of query and example.
        seed: The seed of the projection.
        appended: When you open an index again, a list with the data of each earlier :meth:`Index.append`.
            Without it, `top_k` gives only estimates for those examples.
        repair: Whether to check every shard, and compute the damaged and missing ones again. Those of
            appended examples need `appended`. The two `.safetensors` files in the folder cannot be rebuilt.

    Returns:
        An :class:`Index`.

    Raises:
        ValueError: The folder was built from other weights, settings, data or another loss, or with another
            `dim` or `seed`. The checks are those of :func:`load`, and read the data once.
        fgrad.StorageError: A file is missing, damaged or of a newer version, the disk is full, the folder
            holds other files, or another process is writing to it.

    Note:
        - A new fit with the same settings opens the index, even if its automatic choices come out otherwise.
          A damping that you give must agree within 0.1%. The index then uses what it was built with.
        - A curvature of your own is compared to about 1%, or 0.01% in float64. If rounding on another device
          makes the index refuse it, `load` the saved fit there instead of fitting again.
        - Where `method="auto"` steps up for a few queries, the index does too, which reads a sample of the
          data. To avoid that, open the same index with a fit of `method="ekfac"`.
        - A crash loses at most the shard that each rank was working on.
        - If the fit has a `group`, all ranks make each call, and need one folder that all can see. Any number
          of ranks can read or resume what another number has built.
        - Writing takes a lock by `flock`, which some network mounts keep to each host. Reading takes none.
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
