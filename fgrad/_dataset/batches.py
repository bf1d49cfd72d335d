"""Training data or queries, in any of the forms people have, as numbered batches."""

from __future__ import annotations

import bisect
import copy
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from fgrad._batching.batch import Axes
from fgrad._core.indices import Indices
from fgrad._dataset.chunking import Chunking, least_to_stand
from fgrad._dataset.forms import DEFAULT_BATCH_SIZE, plain_form
from fgrad._dataset.loaders import OrderedLoader
from fgrad._dataset.room import advise
from fgrad._dataset.rows import Template
from fgrad._dataset.sampling import Sampling
from fgrad.errors import tolerating
from fgrad.per_example.examples import Examples


class Data:
    """`role` is the argument's name, for errors. `size` is None until a stream has been read once.

    Examples are counted by position: those that a sampler never draws are left out, and `sampling` leads back
    to the dataset. Queries are all read, though. `dtype` is what Python's floats become.
    """

    def __init__(
        self,
        source: Any,
        role: str,
        in_axes: Axes,
        batch_size: int | None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self._role, self._in_axes, self.chunk_size = role, in_axes, batch_size
        self.loader: OrderedLoader | None = None
        self.in_memory: Examples | None = None
        self.size: int | None
        self.has_own_batches = batch_size is not None or isinstance(source, DataLoader)
        self.chunking: Chunking | None = None  # unless the batches do not matter
        self.is_drawn: Tensor | None = None  # for each query, unless all are
        form = plain_form(source, role, in_axes, dtype)
        if isinstance(form, Examples):
            self.in_memory, self.size = form, form.size
            self.chunk_size = batch_size or DEFAULT_BATCH_SIZE
        else:
            loader = OrderedLoader(form, role, in_axes, batch_size)
            if role == "queries" and (drawn := loader.sampling) is not None and drawn.size:
                loader = loader.of_whole_dataset()
                if drawn.size < drawn.length:
                    self.is_drawn = drawn.placed(torch.ones(drawn.size, dtype=torch.bool, device="cpu"))
            self.loader, self.size = loader, loader.sampling.size if loader.sampling else None
        self._check_not_empty()

    @property
    def sampling(self) -> Sampling:
        return (self.loader and self.loader.sampling) or Sampling(self.size or 0)

    @property
    def length(self) -> int | None:
        """Of the dataset."""
        return self.size and self.sampling.length

    @functools.cached_property
    def _weights(self) -> Tensor | None:
        return self.sampling.weights()

    @property
    def is_weighted(self) -> bool:
        return self._weights is not None

    def weights(self, start: int, size: int) -> Tensor | None:
        """How much a sampler makes these examples count, if not all alike. The mean over all is 1."""
        return None if self._weights is None else self._weights[start : start + size]

    def __iter__(self) -> Iterator[tuple[int, Examples]]:
        """Each batch, after the position of its first example."""
        count = 0
        for examples in self.loader or filter(None, [self.in_memory]):
            for chunk in self._chunks(examples.size):
                if self.size is None or count + len(chunk) <= self.size:
                    yield count, examples.part(chunk)
                count += len(chunk)
        if self.size not in (None, count):
            raise ValueError(
                f"{self._role} should have {self.size:,} examples, but this pass gave {count:,}. It must "
                "give the same examples each time: a dataset cannot change, or wrap a one-shot iterator."
            )
        self.size = count
        self._check_not_empty()

    def _chunks(self, size: int) -> list[range]:
        if self.chunking and self.loader and not self.loader.reader.is_ready_made:  # it has cut them
            return [range(size)]
        return (self.chunking or Chunking()).cut(size, self.chunk_size)

    def settled(self, is_of_training: bool) -> Data:
        """For examples that interact. `is_of_training` if the training had a loader's own batches."""
        other = copy.copy(self)
        other.chunking = Chunking(least_to_stand(self.chunk_size or 1))
        if self.loader:
            other.loader = self.loader.settled(is_of_training)
        return other

    @functools.cached_property
    def batch_size(self) -> int:
        """Of the training, which settled batches may exceed."""
        is_regular = self.loader and not self.sampling.sizes
        given = self.chunk_size or (self.loader.batch_size if self.loader and is_regular else None)
        return given or max(self.batch_sizes())

    @property
    def is_settled(self) -> bool:
        return self.chunking is not None

    def completed(self, source: Any, role: str, has_measure: bool = False) -> Any:
        """Other examples, which may be one row, or rows that need the collate function of these."""
        return (
            source if isinstance(source, DataLoader) else self._template.completed(source, role, has_measure)
        )

    @functools.cached_property
    def _template(self) -> Template:
        if (loader := self.loader) is None:
            return Template(next(iter(self))[1], self._in_axes, [], None, None)
        every = loader.chunks()
        batch = next(iter(self))[1] if every is None else next(loader.read(every[:1]))
        return Template(batch, self._in_axes, loader.first_item, loader.reader.collate_fn, loader.batch_size)

    def for_digest(self) -> Data:
        """The same examples at one fixed batch size, which decides how a loader pads."""
        other = copy.copy(self)
        other.chunk_size, other.chunking = DEFAULT_BATCH_SIZE, None
        other.loader = self.loader and self.loader.for_digest(DEFAULT_BATCH_SIZE)
        return other

    def _positions(self) -> list[range] | None:
        """Of each batch, if it can be read alone."""
        return self.loader.chunks() if self.loader else self._chunks(self.size or 0)

    def _read(self, wanted: Sequence[Indices]) -> Iterator[Examples]:
        if self.in_memory is not None:
            return map(self.in_memory.part, wanted)
        assert self.loader is not None
        return self.loader.read(wanted)

    def spread(self, least: int = 1) -> Examples:
        """One batch of at least so many, spread evenly over the examples, which may be sorted.

        Of a stream, the first batch.
        """
        advise(f"That was while reading a batch of {self._role}. Pass a smaller batch_size.")
        if (every := self._positions()) is not None:
            # Examples that a loader never puts together may not fit together, as with sorted lengths.
            with tolerating():
                [examples] = self._read([list(evenly(every[-1].stop, max(len(every[0]), least)))])
                return examples
        return next(iter(self))[1]

    def batch_sizes(self) -> list[int]:
        """A stream is read to find them."""
        every = self._positions()
        return [examples.size for _, examples in self] if every is None else list(map(len, every))

    def tensors_at_hand(self) -> list[Tensor]:
        """All the data's tensors, unless a loader would have to read them."""
        return self.in_memory.tensors if self.in_memory else []

    def sample(self) -> Iterator[Examples]:
        """All batches. Of a dataset, where a rank loads only its share, just the middle and the last."""
        if self.loader and (every := self._positions()) is not None:
            return self._read([every[len(every) // 2], every[-1]])
        return (examples for _, examples in self)

    def shard(self, rank: int, ranks: int) -> Iterator[tuple[int, Examples]]:
        """The batches are dealt out in turn. A rank reads the others' only if they come as a stream."""
        if ranks == 1 or (every := self._positions()) is None:
            return itertools.islice(self, rank, None, ranks)
        return self._numbered(every[rank::ranks])

    def _numbered(self, chunks: list[range]) -> Iterator[tuple[int, Examples]]:
        return zip((chunk.start for chunk in chunks), self._read(chunks) if chunks else (), strict=True)

    def holding(self, indices: range) -> Iterator[tuple[int, Examples]]:
        """Of a sampled dataset, the batches that have any of these indices."""
        order = self.sampling.order
        assert order is not None
        is_wanted = (order >= indices.start) & (order < indices.stop)
        return self._numbered([c for c in self._positions() or () if is_wanted[c.start : c.stop].any()])

    def around(self, positions: list[int]) -> Iterator[tuple[int, Examples, list[int]]]:
        """The batches of a pass that have any of these rising positions, each with those that it has.

        A stream is read up to the last of them.
        """

        def within(start: int, size: int) -> list[int]:
            return positions[
                bisect.bisect_left(positions, start) : bisect.bisect_left(positions, start + size)
            ]

        every = self._positions()
        read = iter(self) if every is None else self._numbered([c for c in every if within(c.start, len(c))])
        for start, examples in read:
            if own := within(start, examples.size):
                yield start, examples, own
            if start + examples.size > positions[-1]:
                return

    def _check_not_empty(self) -> None:
        if self.size == 0:
            raise ValueError(f"{self._role} is empty. Pass at least one example.")


def evenly(size: int, count: int) -> Indices:
    """At most `count` of `range(size)`."""
    return (
        range(size) if size <= count else [round(place) for place in np.linspace(0, size - 1, count).tolist()]
    )
