"""Batches of query gradients, gathered into groups that each take a pass over the data."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, Literal

from fgrad.data.gradients import Gradients

Reduction = Literal["sum", "mean"] | None

# Queries are held until they take this much.
QUERY_BYTES = 2**30


def check_reduction(reduction: Any) -> None:
    if reduction not in (None, "sum", "mean"):
        raise ValueError(f'reduction must be None, "sum" or "mean", but is {reduction!r}.')


def slices(batch: Gradients, bytes_each: int) -> list[Gradients]:
    return batch.split(QUERY_BYTES // max(bytes_each, 1))


def in_groups(streams: Iterator[tuple[Gradients, ...]], bytes_each: int) -> Iterator[list[Gradients]]:
    held: list[tuple[Gradients, ...]] = []
    size = 0
    for batches in streams:
        each = bytes_each + sum(batch.nbytes // batch.size for batch in batches)
        for parts in zip(*(slices(batch, each) for batch in batches), strict=True):
            if held and size + each * parts[0].size > QUERY_BYTES:
                yield list(map(Gradients.join, zip(*held, strict=True)))
                held, size = [], 0
            held.append(parts)
            size += each * parts[0].size
    yield list(map(Gradients.join, zip(*held, strict=True)))


def as_one(streams: Iterator[tuple[Gradients, ...]], reduction: str) -> list[Gradients]:
    totals: Any = itertools.repeat(0)
    drawn = 0
    for batches in streams:
        drawn += batches[0].size - batches[0].undrawn
        totals = [total + batch.sum() for total, batch in zip(totals, batches, strict=False)]
    count = drawn if reduction == "mean" else 1
    return [batch.like(total / count) for batch, total in zip(batches, totals, strict=True)]
