"""Filling in the shards that a part still lacks, or has lost."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from fgrad._dataset.group import Group
from fgrad._dataset.training import Training
from fgrad.influence.indexing.features import Features
from fgrad.influence.indexing.store import Part, Shard, Store
from fgrad.io import StorageError
from fgrad.tree.display import quoted


def build(store: Store, features: Features, training: Training, part: Part) -> Store:
    """Shards are dealt out to the ranks in turn. Rank 0 holds the lock, and writes the manifest."""
    if training.data.is_weighted and not store.has_self_scores:
        raise ValueError(
            "The sampler weighs the examples of this data, but the index was built without weights. Pass the "
            "dataset itself, or build a new index."
        )
    group = training.group
    _fill(store, features, training, _missing(store, part, group))
    group.barrier()
    if group.rank == 0:
        store.finish(part)
    group.barrier()
    return Store.open(store.folder)


def rebuild(store: Store, features: Features, sources: Mapping[Part, Training]) -> None:
    """The damaged and missing shards of finished parts, as far as their data is at hand."""
    group, lost = features.members[0].scored.group, []
    for part in store.parts:
        missing = list(_missing(store, part, group))
        if not (names := list(itertools.chain(*group.gather([shard.name for shard in missing])))):
            continue
        if part in sources:
            features.prepare()
            _fill(store, features, sources[part], missing)
        else:
            span = store.span(part)
            lost.append(f"{quoted(sorted(names))}, of examples {span.start:,} to {span.stop - 1:,}")
    group.barrier()
    if lost:
        raise StorageError(
            f"The index in {store.folder} has damaged or missing shards of appended data: {'; '.join(lost)}. "
            "Pass that data too, as appended=[data]."
        )


def _missing(store: Store, part: Part, group: Group) -> Iterator[Shard]:
    own = (shard for shard in store.shards(part) if shard.number % group.size == group.rank)
    return (shard for shard in own if not store.has(shard))


def _fill(store: Store, features: Features, training: Training, shards: Iterable[Shard]) -> None:
    missing = iter(shards)
    rows = torch.empty(store.shard_size, store.width, dtype=store.dtype)
    if training.data.sampling.order is not None:
        for each in missing:
            store.write(each, _sampled(store, features, training, each, rows[: each.size].zero_()))
    shard = next(missing, None)
    for batch in training.batches("index", training.data) if shard else ():
        stop = batch.start + batch.examples.size
        # Batches are cut only at the shards' ends, so a row's rounding does not depend on who computes it.
        while shard and shard.start < stop:
            first, last = max(shard.start, batch.start), min(shard.start + shard.size, stop)
            piece = batch.part(range(first - batch.start, last - batch.start))
            rows[first - shard.start : last - shard.start] = features.rows(piece, store)
            if last < shard.start + shard.size:
                break
            store.write(shard, rows[: shard.size])
            shard = next(missing, None)
        if not shard:
            break


def _sampled(store: Store, features: Features, training: Training, shard: Shard, rows: Tensor) -> Tensor:
    """Fills in the rows of the examples that a sampler draws, in whatever order it does."""
    own = range(shard.start, shard.start + shard.size)
    data = training.data
    pieces = (training.pieces(*read, data, training.cut(read[1], data)) for read in data.holding(own))
    for batch in itertools.chain.from_iterable(pieces):
        indices = data.sampling.indices(range(batch.start, batch.start + batch.examples.size))
        for is_own, run in itertools.groupby(range(len(indices)), [i in own for i in indices].__getitem__):
            if is_own and (places := list(run)):
                found = features.rows(batch.part(range(places[0], places[-1] + 1)), store)
                rows[[indices[place] - shard.start for place in places]] = found.to(rows)
    return rows
