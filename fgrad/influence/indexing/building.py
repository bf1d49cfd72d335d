"""Filling in the shards that a part still lacks."""

from __future__ import annotations

import torch

from fgrad.data.training import Training
from fgrad.influence.indexing.features import Features
from fgrad.influence.indexing.store import Part, Store


def build(store: Store, features: Features, training: Training, part: Part) -> Store:
    """Shards are dealt out to the ranks in turn. Rank 0 holds the lock, and writes the manifest."""
    group = training.group
    own = (shard for shard in store.shards(part) if shard.number % group.size == group.rank)
    missing = (shard for shard in own if not store.has(shard))
    rows = torch.empty(store.shard_size, store.width, dtype=store.dtype)
    shard = next(missing, None)
    for batch in training.batches("index", training.data) if shard else ():
        stop = batch.start + batch.examples.size
        # Batches are cut only at the shards' ends, so a row's rounding does not depend on who computes it.
        while shard and shard.start < stop:
            first, last = max(shard.start, batch.start), min(shard.start + shard.size, stop)
            piece = training.part(batch, range(first - batch.start, last - batch.start))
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
