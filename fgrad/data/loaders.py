"""Reading a Dataset or a DataLoader in dataset order, with no effect on it or on the global generator."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset

from fgrad import tree
from fgrad.per_example.examples import Examples
from fgrad.transforms.axes import Axes, chunks
from fgrad.transforms.generators import Generators


def as_examples(batch: Any, in_axes: Axes) -> Examples:
    """A tuple or list is spread over the loss's arguments. Anything else is one argument."""
    return Examples(tuple(batch) if isinstance(batch, (tuple, list)) else (batch,), in_axes)


class OrderedLoader:
    """Batches like those of the user's loader, but of the whole dataset and in its order."""

    def __init__(self, loader: DataLoader[Any], role: str, in_axes: Axes, batch_size: int | None) -> None:
        self._loader, self._role, self._in_axes = loader, role, in_axes
        if type(loader).__iter__ is not DataLoader.__iter__:
            raise TypeError(
                f"{role} is a {type(loader).__name__} with an __iter__ of its own, which reading its "
                "dataset in order would skip. Pass a plain DataLoader, with that code in its collate_fn."
            )
        batches: Any = loader.batch_sampler
        is_stream = isinstance(loader.dataset, IterableDataset)
        if is_stream and loader.num_workers > 1:
            raise ValueError(
                f"{role} reads an IterableDataset with {loader.num_workers} workers, which mix up the order "
                "of its examples. Use num_workers=0 or 1."
            )
        if not is_stream:
            self._check_sampling(batches.sampler if type(batches) is torch_data.BatchSampler else batches)
        # Without a batch sampler, each item of the dataset is a batch already.
        self._batch_size = None if batches is None else batch_size or batches.batch_size
        self._is_indexed = not is_stream and batches is not None
        self._idle: list[DataLoader[Any]] = []  # with persistent workers, between passes

    @property
    def size(self) -> int | None:
        dataset = self._loader.dataset
        return len(dataset) if self._is_indexed and isinstance(dataset, Sized) else None

    def __iter__(self) -> Iterator[Examples]:
        return self.read(None)

    def resized(self, batch_size: int) -> OrderedLoader:
        return OrderedLoader(self._loader, self._role, self._in_axes, batch_size)

    def chunks(self) -> list[range] | None:
        """The examples of each batch, if they can be read alone."""
        return None if self.size is None else chunks(self.size, self._batch_size)

    def read(self, wanted: Sequence[Sequence[int]] | None) -> Iterator[Examples]:
        # A pass takes the idle workers for itself, since another may start before it ends.
        ordered = self._idle.pop() if self._idle else self._ordered()
        if isinstance(ordered.batch_sampler, _Batches):
            ordered.batch_sampler.chunks = (self.chunks() or []) if wanted is None else wanted
        # torch draws the loader's seed on the default device, from a generator on the CPU.
        with self._without_draws(), torch.device("cpu"):
            batches = iter(ordered)
        can_stay = ordered.persistent_workers
        while True:
            with self._without_draws():
                batch = next(batches, None)
            if batch is None:
                break
            if ordered.persistent_workers:
                batch, has_drawn = batch
                can_stay &= not has_drawn
            yield as_examples(batch, self._in_axes)
        if can_stay:
            self._idle[:] = [ordered]

    def _ordered(self) -> DataLoader[Any]:
        given = self._loader
        collate, start = given.collate_fn, given.worker_init_fn
        if self._batch_size is not None and collate is not torch_data.default_collate:
            collate = _CheckedCollate(collate, self._role, self._in_axes)
        if given.persistent_workers:
            collate = _LastingWorker(collate, start)
            start = collate.start
        return DataLoader(
            given.dataset,
            self._batch_size if self.size is None else 1,
            batch_sampler=None if self.size is None else _Batches(),
            collate_fn=collate,
            num_workers=given.num_workers,
            pin_memory=given.pin_memory,
            timeout=given.timeout,
            worker_init_fn=start,
            multiprocessing_context=given.multiprocessing_context,
            prefetch_factor=given.prefetch_factor,
            persistent_workers=given.persistent_workers,
            generator=torch.Generator(),  # each iteration draws a seed, even with nothing to shuffle
        )

    def _check_sampling(self, sampler: Any) -> None:
        sampler = self._loader.sampler if sampler is None else sampler
        if type(sampler) is torch_data.SequentialSampler or (
            type(sampler) is torch_data.RandomSampler and not sampler.replacement
        ):
            dataset: Any = self._loader.dataset
            if len(sampler) == len(sampler.data_source) == len(dataset):
                return
        raise ValueError(
            f"{self._role} is a DataLoader whose sampler, a {type(sampler).__name__}, may skip or repeat "
            "examples, so results would not line up with the dataset. Leave the sampler out; to choose "
            "examples, use torch.utils.data.Subset."
        )

    @contextlib.contextmanager
    def _without_draws(self) -> Iterator[None]:
        before = torch.get_rng_state()
        try:
            yield
        finally:
            if has_drawn := not torch.equal(before, torch.get_rng_state()):
                torch.set_rng_state(before)
        if has_drawn:
            raise ValueError(
                f"Reading {self._role} drew from torch's global generator, so its examples differ from one "
                "pass to the next. Turn off random augmentation and shuffling in the dataset and collate_fn."
            )


class _Batches:
    """A batch sampler that can be set anew for each pass."""

    chunks: Sequence[Sequence[int]] = ()

    def __iter__(self) -> Iterator[list[int]]:
        return map(list, self.chunks)


@dataclass
class _LastingWorker:
    """Says with each batch whether the worker has drawn. Then only a new one would give that pass again."""

    collate: Callable[[Any], Any]
    initialize: Callable[[int], None] | None

    def start(self, number: int) -> None:
        if self.initialize is not None:
            self.initialize(number)
        self._state, self._generators = torch.get_rng_state(), Generators()

    def __call__(self, items: Any) -> tuple[Any, bool]:
        batch = self.collate(items)
        is_same = torch.equal(self._state, torch.get_rng_state()) and not self._generators.drawn_from()
        return batch, not is_same


@dataclass
class _CheckedCollate:
    """Refuses a collate function that drops examples or sorts them, as is usual for packed sequences."""

    collate: Callable[[Any], Any]
    role: str
    in_axes: Axes

    def __call__(self, items: Any) -> Any:
        if not isinstance(items, list):  # a dataset's __getitems__ may give a whole batch
            return self.collate(items)
        # Copies of the containers, because collate functions sort lists and pop keys.
        batch, mirrored = (self.collate(tree.map(lambda x: x, order)) for order in (items, items[::-1]))
        forward, backward = as_examples(batch, self.in_axes), as_examples(mirrored, self.in_axes)
        if forward.size != len(items):
            raise ValueError(
                f"The collate_fn of {self.role} made {forward.size} examples out of {len(items)}. If it "
                "drops some, filter with torch.utils.data.Subset instead; if it is time-major, set in_axes."
            )
        for first, second, axis in zip(forward.tensors, backward.tensors, forward.axes, strict=True):
            if axis is not None and not (
                first.shape == second.shape and torch.allclose(first, second.flip(axis), equal_nan=True)
            ):
                raise ValueError(
                    f"The collate_fn of {self.role} reorders or randomly changes the examples of a batch, so "
                    "results would not line up with the dataset. Keep their order: pack_padded_sequence "
                    "takes enforce_sorted=False."
                )
        return batch
