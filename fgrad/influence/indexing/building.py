"""Filling in the shards that a part still lacks."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from fgrad._dataset.training import Training
from fgrad.influence.indexing.features import Features
from fgrad.influence.indexing.store import Part, Shard, Store


def build(store: Store, features: Features, training: Training, part: Part) -> Store:
    """Shards are dealt out to the ranks in turn. Rank 0 holds the lock, and writes the manifest."""
    if training.data.is_weighted and not store.has_self_scores:
        raise ValueError(
            "The sampler weighs the examples of this data, but the index was built without weights. Pass the "
            "dataset itself, or build a new index."
        )
    group = training.group
    own = (shard for shard in store.shards(part) if shard.number % group.size == group.rank)
    missing = (shard for shard in own if not store.has(shard))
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
            rows[first - shard.start : last - shard.start] = features.rows(piece, store.has_self_scores)
            if last < shard.start + shard.size:
                break
            store.write(shard, rows[: shard.size])
            shard = next(missing, None)
        if not shard:
            break
    group.barrier()
    if group.rank == 0:
        store.finish(part)
    group.barrier()
    return Store.open(store.folder)


def _sampled(store: Store, features: Features, training: Training, shard: Shard, rows: Tensor) -> Tensor:
    """Fills in the rows of the examples that a sampler draws, in whatever order it does."""
    own = range(shard.start, shard.start + shard.size)
    for start, examples in training.data.holding(own):
        batch = training.placed(start, examples)
        indices = training.data.sampling.indices(range(start, start + examples.size))
        for is_own, run in itertools.groupby(range(examples.size), [i in own for i in indices].__getitem__):
            if is_own and (places := list(run)):
                found = features.rows(batch.part(range(places[0], places[-1] + 1)), store.has_self_scores)
                rows[[indices[place] - shard.start for place in places]] = found.to(rows)
    return rows
