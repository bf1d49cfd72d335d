"""Training data or queries, in any of the forms people have, as numbered batches."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fgrad import _torch, tree
from fgrad.data.loaders import OrderedLoader, as_examples
from fgrad.errors import tolerating
from fgrad.per_example.examples import Examples
from fgrad.transforms.axes import Axes, chunks
from fgrad.tree.core import describe

DEFAULT_BATCH_SIZE = 256


class Data:
    """`role` is the argument's name, for errors. `size` is None until a stream has been read once."""

    def __init__(self, source: Any, role: str, in_axes: Axes, batch_size: int | None) -> None:
        self._role, self._in_axes, self._batch_size = role, in_axes, batch_size
        self._source: Iterable[Examples]
        self.size: int | None
        self._versions: list[tuple[Tensor, int]] = []
        self.has_own_batches = batch_size is not None or isinstance(source, DataLoader)
        _check_form(source, role)
        if is_dataset(source):
            if any(axis != 0 for axis in tree.leaves(in_axes, lambda axis: axis is None)):
                raise ValueError(
                    f"{role} is a Dataset, whose examples are stacked on axis 0, but in_axes is {in_axes}. "
                    "Pass a DataLoader with a collate_fn that makes such batches."
                )
            source = DataLoader(source, DEFAULT_BATCH_SIZE)
        if isinstance(source, DataLoader):
            self._source = loader = OrderedLoader(source, role, in_axes, batch_size)
            self.size = loader.size
        else:
            whole = as_examples(source, in_axes)
            self._source, self.size = [whole], whole.size
            self._batch_size = batch_size or DEFAULT_BATCH_SIZE
            self._versions = [(t, _torch.version(t)) for t in whole.tensors if not t.is_inference()]
        self._check_not_empty()

    def __iter__(self) -> Iterator[tuple[int, Examples]]:
        """Each batch, after the index of its first example."""
        count = 0
        for examples in self._source:
            for chunk in chunks(examples.size, self._batch_size):
                yield count, examples.part(chunk)
                count += len(chunk)
        if self.size not in (None, count):
            raise ValueError(
                f"{self._role} should have {self.size:,} examples, but this pass gave {count:,}. It must "
                "give the same examples each time: a dataset cannot change, or wrap a one-shot iterator."
            )
        self.size = count
        self._check_not_empty()

    def for_digest(self) -> Data:
        """The same examples at one fixed batch size, which decides how a loader pads."""
        if any(_torch.version(tensor) != version for tensor, version in self._versions):
            raise ValueError(
                f"{self._role} has been changed in place since it was given, so a stored result would not "
                "belong to it. Fit again."
            )
        other = copy.copy(self)
        other._batch_size = DEFAULT_BATCH_SIZE
        if isinstance(self._source, OrderedLoader):
            other._source = self._source.resized(DEFAULT_BATCH_SIZE)
        return other

    def spread(self, least: int = 1) -> Examples:
        """One batch of at least so many, spread evenly over the examples, which may be sorted.

        Of a stream, the first batch.
        """
        source = self._source
        if not isinstance(source, OrderedLoader):
            [examples] = source
            rows = _evenly(chunks(examples.size, self._batch_size), least)
            return examples.part(rows)
        if (every := source.chunks()) is not None:
            # Examples that the loader never puts together may not fit together, as with sorted lengths.
            with tolerating():
                [examples] = source.read([_evenly(every, least)])
                return examples
        return next(iter(self))[1]

    def batch_count(self) -> int:
        """A stream is read to find it."""
        source = self._source
        if not isinstance(source, OrderedLoader):
            return len(chunks(self.size or 0, self._batch_size))
        return sum(1 for _ in self) if (every := source.chunks()) is None else len(every)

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
            for chunk, examples in zip(own, loader.read(own), strict=True):
                yield chunk.start, examples

    def _check_not_empty(self) -> None:
        if self.size == 0:
            raise ValueError(f"{self._role} is empty. Pass at least one example.")


def _evenly(batches: list[range], least: int) -> list[int]:
    """As many indices as a batch has."""
    places = np.linspace(0, batches[-1][-1], max(len(batches[0]), least))
    return sorted({round(place) for place in places.tolist()})


def is_dataset(source: Any) -> bool:
    if isinstance(source, (Tensor, np.ndarray, tuple, list, Mapping, str)):
        return False
    # Hugging Face's datasets, among others, follow the protocol without inheriting.
    return isinstance(source, Dataset) or (hasattr(source, "__getitem__") and hasattr(source, "__len__"))


def _check_form(source: Any, role: str) -> None:
    if isinstance(source, Iterator) and not isinstance(source, Dataset):
        raise TypeError(
            f"{role} is {describe(source)}, a one-shot iterator, which reading would use up. "
            "Pass the tensors, Dataset or DataLoader that it comes from."
        )
    if isinstance(source, list) and source and all(isinstance(s, (tuple, list, Mapping)) for s in source):
        raise TypeError(
            f"{role} is a list of containers, which can mean three things. For examples, pass "
            f"DataLoader({role}, 256); for batches, DataLoader({role}, batch_size=None); "
            f"for the loss's arguments, tuple({role})."
        )
