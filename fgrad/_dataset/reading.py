"""From indices to a batch, in this process or in a worker. What is drawn on the way repeats by example."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import IterableDataset, default_collate, get_worker_info

from fgrad import tree
from fgrad._batching.batch import Axes
from fgrad._dataset import slicing
from fgrad._dataset.checksums import changed, checksum
from fgrad._dataset.collated import as_arguments
from fgrad._dataset.randomness import Draws, private_draws
from fgrad.errors import is_out_of_memory, summary
from fgrad.per_example.examples import Examples

# Added to an example's index, so that the dataset, the collate function and a stream draw other numbers.
_OF_COLLATING, _OF_STREAMS = 2**31, 2**30
_READ_TWICE = 16  # examples of the first batch, which shows a generator that the dataset holds


class Task(NamedTuple):
    indices: Sequence[int]
    can_slice: bool | None  # as an earlier pass has found
    is_first: bool
    may_draw: bool = True


class Read(NamedTuple):
    batch: Any
    items: list[Any] | None  # only if the batch cannot be sliced
    first: Any = None  # item, if the task was the first
    may_draw: bool = True


@dataclass(frozen=True)
class Index:
    """The item of a dataset that gives whole batches."""

    value: int


@dataclass
class Reader:
    """With `is_ready_made`, an item is a batch. With `only_mirrors`, rows count if they keep their order."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    role: str
    in_axes: Axes
    initialize: Callable[[int], None] | None
    is_ready_made: bool = False
    takes_lists: bool = False  # as indices
    only_mirrors: bool = False
    _is_random = _gives_batches = False  # as reading has shown

    def start_worker(self, number: int) -> None:
        # The user's code expects its own dataset there.
        object.__setattr__(get_worker_info(), "dataset", self.dataset)
        if self.initialize is not None:
            self.initialize(number)

    def __getitem__(self, task: Task) -> Read:
        if not task.may_draw:  # watching the generators would cost more than a small batch
            items = self._together(task.indices)
            return Read(self.collate(items), None if task.can_slice else items)
        with private_draws(self.role) as draws:
            items = self._items(task.indices, draws)
            read = self.of_items(items, task, draws)
            may_draw = self._is_random or draws.count > 0
            if draws.may_have_escaped():  # or it is another thread that has drawn
                self._check_repeats(task.indices, draws)
            elif task.is_first:
                self._check_repeats(task.indices[:_READ_TWICE], draws)
        return read._replace(may_draw=may_draw)

    def collate(self, items: Sequence[Any]) -> Any:
        if isinstance(items[0], Index):
            return self.collate_fn(self._at_once([item.value for item in items]))
        if self.collate_fn is default_collate and not self.is_ready_made:
            return default_collate(list(items))
        # Copies of the containers, because collate functions sort lists and pop keys.
        copies = tree.map(lambda x: x, list(items))
        return self.collate_fn(copies[0] if self.is_ready_made else copies)

    def of_items(self, items: list[Any], task: Task, draws: Draws) -> Read:
        first = items[0] if task.is_first else None
        if self.is_ready_made:
            batch = self.collate(items)
            if draws.have_happened():
                draws.seed(_OF_COLLATING + task.indices[0])
                batch = self.collate(items)
            return Read(batch, None)
        if self.collate_fn is default_collate and not isinstance(items[0], Index):
            return Read(stacked(self.collate, items, self.role), None, first)
        draws.have_happened()
        batch = self.collate(items)
        if draws.have_happened():
            batch = self.collate(items)  # an import moves generators too, but only once
            if draws.have_happened():
                return Read(self._by_example(items, task.indices, draws), None, first)
        can_slice = task.can_slice
        if can_slice is None:
            check = slicing.mirrors if self.only_mirrors else slicing.can_slice
            before = checksum(batch)
            can_slice = check(self.collate, items, batch, self.in_axes)
            if not can_slice and checksum(self.collate(items)) != before:
                raise changed(self.role, task.indices, draws.may_have_escaped())
        return Read(batch, None if can_slice else items, first)

    def _at_once(self, indices: list[int]) -> Any:
        if self.takes_lists:
            return self.dataset[indices]
        if not self.is_ready_made and getattr(self.dataset, "__getitems__", None):
            return self.dataset.__getitems__(indices)
        return [self.dataset[index] for index in indices]

    def _together(self, indices: Sequence[int]) -> list[Any]:
        if not self._gives_batches:
            items = None if self.takes_lists else self._at_once(list(indices))
            if isinstance(items, list) and len(items) == len(indices):
                return items
            self._gives_batches = True
        return list(map(Index, indices))

    def _items(self, indices: Sequence[int], draws: Draws) -> list[Any]:
        if not self._is_random:
            items = self._together(indices)
            if not draws.have_happened() or self._gives_batches:
                return items
            self._is_random = True
        items = []
        for index in indices:
            draws.seed(index)
            items += self._at_once([index])
        return items

    def _check_repeats(self, indices: Sequence[int], draws: Draws) -> None:
        sums = set()
        for _ in range(2):
            draws.have_happened()
            items = self._items(indices, draws)
            draws.seed(_OF_COLLATING)
            sums.add(checksum(self.collate(items)))
        if len(sums) > 1:
            raise changed(self.role, indices, draws.may_have_escaped())

    def _by_example(self, items: list[Any], indices: Sequence[int], draws: Draws) -> Any:
        """For a collate function that draws, as one that masks tokens does."""

        def seeded(chosen: list[Any], index: int) -> Any:
            draws.seed(_OF_COLLATING + index)
            return self.collate(chosen)

        singles = [seeded([item], index) for item, index in zip(items, indices, strict=True)]
        batch = slicing.with_rows(seeded(items, indices[0]), singles, self.in_axes)
        # With the same shapes and draws, the first row must not depend on the others.
        sizes = [sum(t.numel() for t in tree.leaves(single) if isinstance(t, Tensor)) for single in singles]
        largest = sizes.index(max(sizes))
        mixed, same = [items[largest], *items], [items[largest]] * (len(items) + 1)
        if batch is None or not all(
            slicing.is_first_row_equal(seeded(mixed, index), seeded(same, index), len(same), self.in_axes)
            for index in indices[:2]
        ):
            raise ValueError(
                f"The collate_fn of {self.role} draws random numbers, and does more than change and pad each "
                "example: it may mix, shuffle or pack them. Then no draws belong to one example. Turn that "
                "off, or draw in the dataset's __getitem__."
            )
        return batch


def stacked(collate: slicing.Collate, items: list[Any], role: str) -> Any:
    """By a collate function that cannot pad."""
    try:
        return collate(items)
    except (RuntimeError, TypeError, ValueError, KeyError) as error:
        if is_out_of_memory(error):
            raise
        raise ValueError(
            f"The examples of {role} cannot be stacked ({summary(error)}). If they are ragged, or objects "
            f"such as graphs, pass DataLoader({role}, batch_size, collate_fn=...) with the collate_fn of the "
            "training. If they are batches already, pass a DataLoader with batch_size=None."
        ) from None


class Stream(IterableDataset[tuple[int, Read]]):
    """Each pass draws other numbers, so that a stream that depends on them is found out."""

    def __init__(self, reader: Reader, batch_size: int, least: int) -> None:
        """A leftover of fewer than `least` joins the last batch."""
        self._reader, self._batch_size = reader, batch_size
        self._ahead = least if least > 1 else 0
        self.passes = 0
        self.can_slice: dict[int, bool] = {}  # by the batch's number

    def __iter__(self) -> Iterator[tuple[int, Read]]:
        return self.reads()

    def reads(self) -> Generator[tuple[int, Read], None, None]:
        """Each after the number of its items."""
        self.passes += 1
        source, start, offset = None, 0, _OF_STREAMS + 1_000_003 * self.passes
        held: list[Any] = []
        wanted = self._batch_size + self._ahead
        for number in itertools.count():
            with private_draws(self._reader.role) as draws:
                draws.seed(offset + number)
                source = iter(self._reader.dataset) if source is None else source
                held += itertools.islice(source, wanted - len(held))
                if not held:
                    return
                count = self._batch_size if len(held) == wanted else len(held)
                items, held = held[:count], held[count:]
                task = Task(range(start, start + len(items)), self.can_slice.get(number), not number)
                read = self._reader.of_items(items, task, draws)
            yield len(items), read
            start += len(items)


def as_examples(batch: Any, in_axes: Axes) -> Examples:
    return batch if isinstance(batch, Examples) else Examples(as_arguments(batch), in_axes)
