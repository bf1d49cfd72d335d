"""Training data or queries, in any of the forms people have, as numbered batches."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from fgrad import _torch
from fgrad.data.cutting import Cutting, least_to_stand
from fgrad.data.forms import DEFAULT_BATCH_SIZE, plain_form
from fgrad.data.loaders import OrderedLoader
from fgrad.data.rows import Template
from fgrad.data.sampling import Sampling
from fgrad.errors import tolerating
from fgrad.per_example.examples import Examples
from fgrad.transforms.axes import Axes, chunks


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
        self._role, self._in_axes, self._batch_size = role, in_axes, batch_size
        self._source: Iterable[Examples]
        self.size: int | None
        self._versions: list[tuple[Tensor, int]] = []
        self.has_own_batches = batch_size is not None or isinstance(source, DataLoader)
        self._cutting: Cutting | None = None  # unless the batches do not matter
        self._sampling: Sampling | None = None
        self.is_drawn: Tensor | None = None  # for each query, unless all are
        form = plain_form(source, role, in_axes, dtype)
        if isinstance(form, Examples):
            self._source, self.size = [form], form.size
            self._batch_size = batch_size or DEFAULT_BATCH_SIZE
            self._versions = [(t, _torch.version(t)) for t in form.tensors if not t.is_inference()]
        else:
            loader = OrderedLoader(form, role, in_axes, batch_size)
            if role == "queries" and (drawn := loader.sampling) is not None and drawn.size:
                loader = loader.of_whole_dataset()
                if drawn.size < drawn.length:
                    self.is_drawn = drawn.placed(torch.ones(drawn.size, dtype=torch.bool, device="cpu"))
            self._source, self.size, self._sampling = loader, loader.size, loader.sampling
        self._check_not_empty()

    @property
    def sampling(self) -> Sampling:
        return self._sampling or Sampling(self.size or 0)

    @property
    def length(self) -> int | None:
        """Of the dataset."""
        return self.size and self.sampling.length

    @property
    def loader(self) -> OrderedLoader | None:
        return self._source if isinstance(self._source, OrderedLoader) else None

    @property
    def in_memory(self) -> Examples | None:
        return None if self.loader else next(iter(self._source))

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
        for examples in self._source:
            for chunk in self._chunks(examples.size):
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
        if self._cutting and self.loader and not self.loader.reader.is_ready_made:  # it has cut them
            return [range(size)]
        return (self._cutting or Cutting()).cut(size, self._batch_size)

    def settled(self, is_of_training: bool) -> Data:
        """For examples that interact. `is_of_training` if the training had a loader's own batches."""
        other = copy.copy(self)
        other._cutting = Cutting(least_to_stand(self._batch_size or 1))
        if self.loader:
            other._source = self.loader.settled(is_of_training)
        return other

    @functools.cached_property
    def batch_size(self) -> int:
        """Of the training, which settled batches may exceed."""
        is_regular = self.loader and not self.sampling.sizes
        given = self._batch_size or (self.loader.batch_size if self.loader and is_regular else None)
        return given or max(self.batch_sizes())

    @property
    def is_settled(self) -> bool:
        return self._cutting is not None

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
        if any(_torch.version(tensor) != version for tensor, version in self._versions):
            raise ValueError(
                f"{self._role} has been changed in place since it was given, so a stored result would not "
                "belong to it. Fit again."
            )
        other = copy.copy(self)
        other._batch_size, other._cutting = DEFAULT_BATCH_SIZE, None
        if isinstance(self._source, OrderedLoader):
            other._source = self._source.for_digest(DEFAULT_BATCH_SIZE)
        return other

    def spread(self, least: int = 1) -> Examples:
        """One batch of at least so many, spread evenly over the examples, which may be sorted.

        Of a stream, the first batch.
        """
        source = self._source
        if not isinstance(source, OrderedLoader):
            [examples] = source
            return examples.part(_evenly(chunks(examples.size, self._batch_size), least))
        if (every := source.chunks()) is not None:
            # Examples that the loader never puts together may not fit together, as with sorted lengths.
            with tolerating():
                [examples] = source.read([_evenly(every, least)])
                return examples
        return next(iter(self))[1]

    def batch_sizes(self) -> list[int]:
        """A stream is read to find them."""
        source = self._source
        if not isinstance(source, OrderedLoader):
            return list(map(len, self._chunks(self.size or 0)))
        every = source.chunks()
        return [examples.size for _, examples in self] if every is None else list(map(len, every))

    def tensors_at_hand(self) -> list[Tensor]:
        """All the data's tensors, unless a loader would have to read them."""
        return (
            []
            if isinstance(self._source, OrderedLoader)
            else [t for part in self._source for t in part.tensors]
        )

    def sample(self) -> Iterator[Examples]:
        """All batches. Of a dataset, where a rank loads only its share, just the middle and the last."""
        source = self._source
        if isinstance(source, OrderedLoader) and (every := source.chunks()) is not None:
            return source.read([every[len(every) // 2], every[-1]])
        return (examples for _, examples in self)

    def shard(self, rank: int, ranks: int) -> Iterator[tuple[int, Examples]]:
        """The batches are dealt out in turn. A rank reads the others' only if they come as a stream."""
        loader = self._source
        if ranks == 1 or not isinstance(loader, OrderedLoader) or (every := loader.chunks()) is None:
            yield from itertools.islice(self, rank, None, ranks)
        elif own := every[rank::ranks]:
            yield from zip((chunk.start for chunk in own), loader.read(own), strict=True)

    def holding(self, indices: range) -> Iterator[tuple[int, Examples]]:
        """Of a sampled dataset, the batches that have any of these indices."""
        order = self.sampling.order
        assert order is not None
        assert self.loader is not None
        is_wanted = (order >= indices.start) & (order < indices.stop)
        own = [chunk for chunk in self.loader.chunks() or () if is_wanted[chunk.start : chunk.stop].any()]
        return zip((chunk.start for chunk in own), self.loader.read(own), strict=True)

    def _check_not_empty(self) -> None:
        if self.size == 0:
            raise ValueError(f"{self._role} is empty. Pass at least one example.")


def _evenly(batches: list[range], least: int) -> list[int]:
    """As many indices as a batch has."""
    places = np.linspace(0, batches[-1][-1], max(len(batches[0]), least))
    return sorted({round(place) for place in places.tolist()})
