"""Reading what a DataLoader trains on in a fixed order, with no effect on it or on the global generators."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import itertools
import traceback
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from fgrad import tree
from fgrad._batching.batch import Axes
from fgrad._core.indices import Indices
from fgrad._dataset.checksums import changed, checksum
from fgrad._dataset.chunking import Chunking, least_to_stand
from fgrad._dataset.collated import Collated
from fgrad._dataset.forms import DEFAULT_BATCH_SIZE
from fgrad._dataset.reading import Index, Read, Reader, Stream, Task, as_examples
from fgrad._dataset.sampling import Sampling, of_sampler
from fgrad.errors import is_out_of_memory, summary, tolerating
from fgrad.per_example.examples import Examples


class _Seen(NamedTuple):
    """What the first reading of a batch has shown."""

    checksum: int
    can_slice: bool
    may_draw: bool


def plain_loader(loader: Any, role: str) -> DataLoader[Any]:
    # Accelerate's loaders, which a transformers Trainer has too, only deal out batches and move them.
    while type(loader).__iter__.__module__.startswith("accelerate.") and hasattr(loader, "base_dataloader"):
        loader = loader.base_dataloader
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise TypeError(
            f"{role} is a {type(loader).__name__} with an __iter__ of its own, which reading its "
            "dataset in order would skip. Pass a plain DataLoader, with that code in its collate_fn."
        )
    plain: DataLoader[Any] = loader
    return plain


class OrderedLoader:
    """Batches like those of the user's loader, with each example that it draws once.

    `sampling` is None for a stream or ready-made batches, whose examples cannot be picked.
    """

    def __init__(self, loader: Any, role: str, in_axes: Axes, batch_size: int | None) -> None:
        self._loader = loader = plain_loader(loader, role)
        dataset, batches = loader.dataset, loader.batch_sampler
        if type(dataset).__module__.startswith("accelerate."):  # one process's share of a stream
            dataset = dataset.dataset
        self.reader = Reader(dataset, loader.collate_fn, role, in_axes, loader.worker_init_fn)
        if batches is None and isinstance(loader.sampler, BatchSampler):
            batches, self.reader.takes_lists = loader.sampler, True
        self.reader.is_ready_made = batches is None
        self.own_batch_size: int | None = _setting(batches, "batch_size")
        self.drops_last = bool(_setting(batches, "drop_last"))
        self.chunking = Chunking()
        self.batch_size, self.is_resized = batch_size or self.own_batch_size, batch_size is not None
        self.sampling: Sampling | None = None
        self.is_stream = isinstance(dataset, IterableDataset)
        if self.is_stream and loader.num_workers > 1:
            raise ValueError(
                f"{role} reads an IterableDataset with {loader.num_workers} workers, which mix up the order "
                "of its examples. Use num_workers=0 or 1."
            )
        if not self.is_stream and batches is not None:
            self.sampling = of_sampler(batches, True, dataset, role)
        elif not self.is_stream and not of_sampler(loader.sampler, False, dataset, role).is_plain:
            raise ValueError(
                f"{role} holds ready-made batches, and its sampler skips or repeats some, so results would "
                "not line up with the dataset. Choose them with torch.utils.data.Subset."
            )
        self.first_item: list[Any] = []  # once it has been read
        self.forget()

    def forget(self) -> None:
        self._idle: list[DataLoader[Any]] = []  # with persistent workers, between passes
        self._seen: dict[int, _Seen] = {}
        self._passes = 0

    def __iter__(self) -> Iterator[Examples]:
        if (every := self.chunks()) is not None:
            return self.read(every)
        if self.is_stream:
            return self._streamed()
        return self.pick([[number] for number in range(len(self.reader.dataset))])

    def for_digest(self, batch_size: int) -> OrderedLoader:
        other = copy.copy(self)
        other.reader = dataclasses.replace(self.reader, only_mirrors=True)
        other.batch_size, other.is_resized, other.chunking = batch_size, False, Chunking()
        other.forget()
        return other

    def settled(self, is_of_training: bool) -> OrderedLoader:
        """With no batch much shorter than the training's, unless that had the very same batches."""
        size, sampling, other = self.batch_size or DEFAULT_BATCH_SIZE, self.sampling, copy.copy(self)
        if sampling is not None and sampling.is_shuffled:
            other.chunking = Chunking(is_even=True)
        elif self.drops_last:
            other.chunking = Chunking(size)
        elif not is_of_training or self.batch_size != self.own_batch_size:
            other.chunking = Chunking(least_to_stand(size))
        if self.is_stream:
            other.forget()
        return other

    def of_whole_dataset(self) -> OrderedLoader:
        other = copy.copy(self)
        if self.sampling is not None and not self.sampling.is_plain:
            other.sampling = Sampling(self.sampling.length)
            other.batch_size = self.batch_size or max(self.sampling.sizes or [256])
            if self.sampling.sizes and not self._fit_together():
                other.batch_size = 1
        return other

    def _fit_together(self) -> bool:
        """Examples of different batches may not, as when a sampler buckets them by length."""
        with tolerating():
            return bool(list(self.read([[chunk.start for chunk in self.chunks() or ()][:8]])))
        return False

    def chunks(self) -> list[range] | None:
        """The positions of each batch, if they can be read alone."""
        if self.sampling is None:
            return None
        if (sizes := self.sampling.sizes) is None:
            return self.chunking.cut(self.sampling.size, self.batch_size or DEFAULT_BATCH_SIZE)
        ends = list(itertools.accumulate(sizes))
        limit = self.batch_size if self.is_resized else None
        own = map(range, [0, *ends], ends)
        return [
            batch[part.start : part.stop] for batch in own for part in self.chunking.cut(len(batch), limit)
        ]

    def read(self, wanted: Sequence[Indices]) -> Iterator[Examples]:
        """By positions."""
        assert self.sampling is not None
        return self.pick(wanted if self.sampling.order is None else list(map(self.sampling.indices, wanted)))

    def pick(self, wanted: Sequence[Indices], *, in_workers: bool = True) -> Iterator[Examples]:
        """By indices."""
        keys = [hash(tuple(indices)) for indices in wanted]
        tasks = [
            Task(indices, seen.can_slice, False, seen.may_draw)
            if (seen := self._seen.get(key))
            else Task(indices, None, not (number or self._seen))
            for number, (indices, key) in enumerate(zip(wanted, keys, strict=True))
        ]
        in_workers &= bool(self._loader.num_workers)
        with contextlib.closing(
            self._in_workers(tasks) if in_workers else (self.reader[t] for t in tasks)
        ) as reads:
            for read, task, key in zip(reads, tasks, keys, strict=True):
                yield self._examples(read, task.indices, key)

    def _streamed(self, most: int | None = None) -> Iterator[Examples]:
        sizes = (1, 1) if self.reader.is_ready_made else (self.batch_size or 1, self.chunking.least)
        stream = Stream(self.reader, *sizes)
        self._passes += 1
        stream.passes, is_first = self._passes, not self._seen
        stream.can_slice = {number: seen.can_slice for number, seen in self._seen.items()}
        start = 0
        with contextlib.closing(
            self._in_workers(stream) if self._loader.num_workers else stream.reads()
        ) as reads:
            for number, (count, read) in enumerate(itertools.islice(reads, most)):
                yield self._examples(read, range(start, start + count), number)
                start += count
        if is_first and most is None:  # there may be no second pass to show that it shuffles
            next(self._streamed(1), None)

    def _in_workers(self, work: list[Task] | Stream) -> Generator[Any, None, None]:
        given = self._loader
        tasks = None if isinstance(work, Stream) else _Tasks()
        # A pass takes the idle workers for itself, since another may start before it ends.
        loader: Any = self._idle.pop() if self._idle else None
        loader = (
            loader
            if loader is not None
            else DataLoader(
                self.reader if tasks else work,  # type: ignore[arg-type]
                None,
                sampler=tasks,
                collate_fn=_as_it_is,
                num_workers=given.num_workers,
                pin_memory=given.pin_memory,
                timeout=given.timeout,
                worker_init_fn=self.reader.start_worker,
                multiprocessing_context=given.multiprocessing_context,
                prefetch_factor=given.prefetch_factor,
                persistent_workers=given.persistent_workers,
                generator=torch.Generator(),  # each iteration draws a seed, even with nothing to shuffle
            )
        )
        if tasks:
            loader.sampler.tasks = work
        # torch draws the loader's seed on the default device, from a generator on the CPU.
        with torch.device("cpu"):
            reads = iter(loader)
        try:
            yield from reads
        except Exception as error:
            # Left to the garbage collector, the workers would take seconds to stop.
            traceback.clear_frames(error.__traceback__)
            raise
        finally:
            del reads
        if given.persistent_workers:
            self._idle[:] = [loader]

    def _examples(self, read: Read, indices: Indices, key: int) -> Examples:
        found = _Seen(checksum(read.batch), read.items is None, read.may_draw)
        if self._seen.setdefault(key, found).checksum != found.checksum:
            raise changed(self.reader.role, indices)
        if read.first is not None and not isinstance(read.first, Index):
            self.first_item[:] = [read.first]
        if read.items is None:
            return as_examples(read.batch, self.reader.in_axes)
        return Collated(functools.partial(self._collated, read, indices), len(indices))

    def _collated(self, read: Read, indices: Indices, chosen: Indices) -> Any:
        assert read.items is not None
        if list(chosen) == list(range(len(indices))) and len(indices) > 1:
            return read.batch
        if len(chosen) > 1:
            return self.reader.collate([read.items[place] for place in chosen])
        try:
            batch = self.reader.collate([read.items[chosen[0]]])
            if all(isinstance(leaf, torch.Tensor) and not leaf.numel() for leaf in tree.leaves(batch)):
                raise ValueError("it gives nothing")
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise ValueError(
                f"The batches of {self.reader.role} cannot be sliced, and its collate_fn fails on example "
                f"{indices[chosen[0]]} alone ({summary(error)}). If it drops examples, filter with "
                "torch.utils.data.Subset instead."
            ) from error
        return batch


def _setting(batches: Any, name: str) -> int | None:
    while batches is not None and getattr(batches, name, None) is None:
        batches = getattr(batches, "batch_sampler", None)
    return None if batches is None else int(getattr(batches, name))


def _as_it_is(read: Any) -> Any:
    return read


class _Tasks:
    """A sampler that can be set anew for each pass."""

    tasks: Sequence[Task] = ()

    def __iter__(self) -> Iterator[Task]:
        return iter(self.tasks)
