"""Which training examples the rows of a loader's batches are."""

from __future__ import annotations

import collections
import operator
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_collate

from fgrad import tree
from fgrad._batching.batch import Axes
from fgrad._dataset.checksums import checksum
from fgrad._torch import loaders
from fgrad.errors import warn
from fgrad.influence.recording.batches import Batch, Layout, layout_of
from fgrad.influence.recording.order import Order, fresh
from fgrad.tree.core import describe

_PROGRESS = ("iteration", "end_of_dataloader", "remainder")  # what a pass changes in accelerate's loaders


class Numbered:
    """Any loader, with the indices of each batch's rows."""

    def __init__(self, loader: Iterable[Any], in_axes: Axes = 0) -> None:
        if not (hasattr(loader, "__iter__") or hasattr(loader, "__getitem__")):
            raise TypeError(f"loader is {describe(loader)}. Pass a DataLoader, or any iterable of batches.")
        self._loader: Any = loader
        self._in_axes = in_axes
        self._arrivals = _Arrivals(list(loader) if isinstance(loader, (list, tuple)) else [], in_axes)
        self._is_mapped = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
        self._has_indices = False
        self._latest: Any = None  # the plain loader of the last pass
        if self._is_mapped:
            _check(base := _base(loader))
            sampler = base.sampler
            self._has_indices = base.batch_sampler is not None or isinstance(sampler, BatchSampler)
            if isinstance(sampler, (list, tuple)) and sampler:
                self._has_indices |= _is_many(sampler[0])

    @property
    def length(self) -> int:
        """That of the dataset, or else the number of examples so far."""
        return len(self._loader.dataset) if self._has_indices else self._arrivals.count()

    def remember(self, batches: Iterable[Batch]) -> None:
        """The batches of an earlier process. They are read only if examples are known by their content."""
        self._arrivals.earlier.append(batches)

    def __iter__(self) -> Iterator[tuple[Any, Tensor]]:
        # No generator, since a DataLoader draws its seed in `iter`, and not in the first `next`.
        if not self._is_mapped:
            return self._numbered(((value, None) for value in self._loader), self._loader)
        base = _base(self._loader)
        if self._latest is None:
            _check(base)
        is_same = self._latest is not None and self._latest.collate_fn.collate is base.collate_fn
        # Accelerate sends only tensors to other ranks, but an array leaves a worker far more quickly.
        collate = _Pairing(base.collate_fn, self._in_axes, as_tensor=base is not self._loader)
        twin = _paired(self._loader, self._latest.collate_fn if is_same else collate)
        loaders.take_workers(_base(twin), self._latest)
        self._latest = _base(twin)
        return self._numbered(iter(twin), twin)

    def _numbered(self, pairs: Iterator[Any], source: Any) -> Iterator[tuple[Any, Tensor]]:
        met: collections.Counter[Hashable] = collections.Counter()
        before, rows = 0 if self._has_indices else self._arrivals.passed, 0
        for value, indices in pairs:
            self._follow(source)
            self._has_indices = indices is not None
            if indices is None:
                indices = self._arrivals.numbers(value, met)
                rows += len(indices)
                self._check_size(len(indices))
                yield value, torch.arange(indices.start, indices.stop, device="cpu")
            else:
                yield value, torch.as_tensor(indices, device="cpu")
        self._follow(source)
        if rows and before == rows and self._arrivals.count() == 2 * rows:
            warn(
                "No batch of this pass equals one of the last, so its rows count as new examples. If the "
                "loader shuffles or augments a dataset, record the DataLoader itself, with no wrapper."
            )
        self._arrivals.passed += rows

    def _follow(self, twin: Any) -> None:
        if twin is not self._loader and _base(twin) is not twin:
            vars(self._loader).update({name: vars(twin)[name] for name in _PROGRESS if name in vars(twin)})

    def _check_size(self, size: int) -> None:
        most = self._loader.batch_size if isinstance(self._loader, DataLoader) else None
        if most and size > most and _base(self._loader) is self._loader:
            raise ValueError(
                f"The loader's batch_size is {most}, but a batch has {size} rows. If the examples are on "
                "another axis, pass in_axes. If the collate_fn repeats them, do that in the dataset."
            )


class _Arrivals:
    """Numbers rows in the order of their first arrival."""

    def __init__(self, listed: list[Any], in_axes: Axes) -> None:
        self._listed, self._in_axes, self._is_new = listed, in_axes, True
        self._layout: Layout | None = None
        self._numbers: dict[Hashable, list[range]] = {}  # by content or id, for each occurrence in a pass
        self._count = self.passed = 0
        self.earlier: list[Iterable[Batch]] = []

    def count(self) -> int:
        self._catch_up()
        return self._count

    def numbers(self, value: Any, met: collections.Counter[Hashable]) -> range:
        """`met` counts what this pass has brought."""
        self._catch_up()
        key = id(value) if id(value) in self._numbers else _content(value)
        found = self._numbers.setdefault(key, [])
        if met[key] == len(found):
            self._layout = layout = layout_of(value, self._in_axes, "a batch of the loader", self._layout)
            found.append(range(self._count, self._count + layout.size))
            self._count += layout.size
        met[key] += 1
        return found[met[key] - 1]

    def _catch_up(self) -> None:
        if self._is_new:
            self._is_new, met = False, collections.Counter[Hashable]()
            for value, numbers in [(value, self.numbers(value, met)) for value in self._listed]:
                self._numbers.setdefault(id(value), []).append(numbers)
        while self.earlier and not self._listed:
            for batch in self.earlier.pop(0):
                numbers = range(first := int(batch.indices[0]), first + batch.size)
                found = self._numbers.setdefault(_content(batch.value()), [])
                found += [] if numbers in found else [numbers]
                self._count = max(self._count, numbers.stop)


def _content(value: Any) -> Hashable:
    """Two checksums, since among 100,000 batches some would share one."""
    whole, sample = [], []
    for leaf in tree.leaves(value):
        is_dense = isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested
        leaf = leaf.contiguous() if is_dense else leaf
        is_array = is_dense or isinstance(leaf, np.ndarray)
        whole.append(leaf.tolist() if is_array and getattr(leaf.dtype, "hasobject", False) else leaf)
        sample += [str(tuple(leaf.shape)), leaf.reshape(-1)[:3000:3]] if is_dense else [whole[-1]]
    return checksum(whole), checksum(sample[::-1])


# ---------------------------------------------------------------- indices that travel with their batch


def with_indices(loader: DataLoader[Any], in_axes: Axes = 0) -> DataLoader[Any]:
    """A copy of the same class, whose batches are `(batch, indices)` pairs."""
    if isinstance(loader.dataset, IterableDataset):
        raise TypeError(
            "The training data is an IterableDataset, whose examples have no indices. Train on a dataset "
            "with __getitem__ and __len__, such as datasets.Dataset.from_list(list(stream))."
        )
    _check(base := _base(loader))
    twin: DataLoader[Any] = _paired(
        loader, _Pairing(base.collate_fn, in_axes, as_tensor=True, is_strict=True)
    )
    return twin


def _base(loader: Any) -> Any:
    """Accelerate's loaders only deal out the batches of a plain one."""
    return _base(loader.base_dataloader) if "base_dataloader" in vars(loader) else loader


def _check(base: Any) -> None:
    if type(base).__iter__ is not DataLoader.__iter__:
        raise TypeError(
            f"The loader is a {type(base).__name__} with an __iter__ of its own, so indices cannot "
            "be followed. Pass a plain DataLoader, with that code in its collate_fn or in the loop."
        )
    if loaders.has_workers(base):
        raise ValueError(
            "The loader's persistent workers have already started, and new ones would draw other random "
            "numbers. Record a new DataLoader, which nothing has iterated over."
        )


def _paired(loader: Any, collate: _Pairing) -> Any:
    if _base(loader) is not loader:
        return loaders.copy_of(loader, base_dataloader=_paired(loader.base_dataloader, collate))
    dataset = _Indexed(loader.dataset, loader.batch_sampler is not None)
    return loaders.copy_of(loader, dataset=dataset, collate_fn=collate)


class _Read(NamedTuple):
    items: Any
    keys: Any
    dataset: Any
    is_batched: bool  # by the loader. Otherwise the dataset has made the batch.


def _fetch(dataset: Any, keys: Any, is_batched: bool) -> Any:
    if not is_batched:
        return dataset[keys]
    at_once = getattr(dataset, "__getitems__", None)
    return at_once(keys) if at_once else [dataset[key] for key in keys]


class _Indexed:
    """Gives a dataset's items with their keys. To a `worker_init_fn`, it looks like the dataset."""

    def __init__(self, dataset: Any, is_batched: bool) -> None:
        vars(self)["_wrapped"] = dataset, is_batched

    def __getitems__(self, keys: Any) -> _Read:
        dataset, keys = self._wrapped[0], list(keys) if isinstance(keys, Iterator) else keys
        own = list(keys)  # the dataset may write to them
        return _Read(_fetch(dataset, keys, True), own, dataset, True)

    def __getitem__(self, key: Any) -> Any:
        dataset, is_batched = self._wrapped
        own = key[:] if isinstance(key, list) else key
        return dataset[key] if is_batched else _Read(dataset[key], own, dataset, False)

    def __len__(self) -> int:
        return len(self._wrapped[0])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped[0], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._wrapped[0], name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._wrapped[0])

    def __reduce_ex__(self, _: Any) -> Any:
        return _Indexed, self._wrapped


def _is_many(key: Any) -> bool:
    return isinstance(key, (list, tuple, range, slice)) or getattr(key, "ndim", 0) == 1


class _Pairing:
    """A collate function that adds the indices, or unless it `is_strict`, None for a ready-made batch."""

    def __init__(self, collate: Any, in_axes: Axes, as_tensor: bool, is_strict: bool = False) -> None:
        self.collate, self._order, self._as_tensor = collate, Order(in_axes), as_tensor
        self._is_strict = is_strict

    def __call__(self, read: _Read) -> tuple[Any, Any]:
        items, keys, dataset, is_batched = read
        if not _is_many(keys):
            if self._is_strict:
                raise TypeError(
                    "The dataset's items are ready-made batches, whose rows have no indices. Use a dataset "
                    "of single examples, and give the loader a batch_size."
                )
            return self.collate(items), None
        keys = range(len(dataset))[keys] if isinstance(keys, slice) else keys
        try:
            indices = np.array([operator.index(key) for key in keys], np.int64)
        except TypeError:
            raise TypeError(
                f"The sampler gives keys such as {keys[0]!r}, but results are listed by position. Use a "
                "dataset and a sampler with the integers from 0 as keys."
            ) from None
        if len(indices) and indices.min() < 0:
            indices %= len(dataset)
        if is_batched and isinstance(items, list) and len(items) == len(indices):
            is_due = self.collate is not default_collate and self._order.is_due(items)
            collate, tried = self.collate, fresh(items) if is_due else []
        else:  # the dataset makes the batch, and may be the one that sorts

            def collate(chosen: list[int]) -> Any:
                make: Any = {Tensor: torch.tensor, np.ndarray: np.array}.get(type(keys), list)
                return own(_fetch(dataset, make(chosen), is_batched))

            own, tried = self.collate, indices.tolist()
            is_due = not isinstance(read.keys, slice) and self._order.is_due(tried)
        batch = self.collate(items)
        if is_due:
            indices = indices[self._order.of(collate, tried, batch)]
        return batch, torch.from_numpy(indices) if self._as_tensor else indices
