"""Finding out, by trials that leave no trace, in which order a collate function puts its examples."""

from __future__ import annotations

import contextlib
import copy
import math
import random
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fgrad import tree
from fgrad._batching.batch import Axes
from fgrad._dataset.checksums import checksum
from fgrad._objects import rng_states
from fgrad._objects.generators import nearby
from fgrad._objects.parts import is_users_function, names_in
from fgrad.errors import tolerating
from fgrad.influence.recording.batches import Layout

Collate = Callable[[list[Any]], Any]

_FIRST = 2  # batches that are all tried. After them, the gaps double.
_LEAST = 8  # rows of a trial. Among fewer, a shuffle would often go unseen.
_LARGEST = 10_000  # entries of a container that is saved. A larger one is data.
_MISSING = object()


class Saved:
    """What running `roots` may change: generators, and the variables and containers within reach."""

    def __init__(self, roots: Sequence[Any]) -> None:
        near = nearby(roots)
        held = [g for g in near if rng_states.is_generator(g) and not isinstance(g, random.SystemRandom)]
        self._held = [*torch.cuda.default_generators, *held]
        self._states = [
            (g, rng_states.state_of(g)) for g in (torch.default_generator, random, np.random, *self._held)
        ]
        functions = [item for item in near if type(item) is types.FunctionType and is_users_function(item)]
        self._tables = [(f.__globals__, names_in(f.__code__)) for f in functions]
        self._values = [
            {name: table[name] for name in names if name in table} for table, names in self._tables
        ]
        self._cells = [(cell, _content(cell)) for f in functions for cell in f.__closure__ or ()]
        owners = (item for item in near if not isinstance(item, (type, types.ModuleType, types.FunctionType)))
        parts = (part for item in owners for part in (item, getattr(item, "__dict__", None)))
        containers: Iterator[Any] = (c for c in parts if type(c) in (dict, list) and c is not sys.modules)
        self._containers = [(c, c.copy()) for c in containers if len(c) <= _LARGEST]

    def _moved(self) -> list[tuple[Any, bytes]]:
        return [(g, state) for g, state in self._states if rng_states.state_of(g) != state]

    def seed(self, number: int) -> None:
        torch.default_generator.manual_seed(number)
        random.seed(number + 2**32)
        np.random.seed(~number % 2**32)
        for place, generator in enumerate(self._held):
            rng_states.seed(generator, number + (place + 2 << 32))

    def restore(self) -> bool:
        """Says whether a generator had moved."""
        for generator, state in (moved := self._moved()):
            if isinstance(generator, torch.Generator):
                generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
            else:
                rng_states.restore(generator, state)
        for (table, _), values in zip(self._tables, self._values, strict=True):
            table.update(values)
        for cell, value in self._cells:
            if value is not _MISSING:
                cell.cell_contents = value
        for container, before in self._containers:
            if type(container) is list:
                container[:] = before
            else:
                container.update(before)
                for key in container.keys() - before.keys():
                    del container[key]
        return bool(moved)


def _content(cell: types.CellType) -> Any:
    with contextlib.suppress(ValueError):
        return cell.cell_contents
    return _MISSING


@contextlib.contextmanager
def undone(*roots: Any) -> Iterator[Saved]:
    saved = Saved(roots)
    try:
        yield saved
    finally:
        saved.restore()


def fresh(item: Any) -> Any:
    """For a collate function, which may write to it. `deepcopy` would copy all the storage under a view."""

    def copied(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.clone()
        return leaf[:] if type(leaf) is list else copy.deepcopy(leaf)

    if isinstance(item, Tensor):
        return item.clone()
    return tree.map(
        copied, item, is_leaf=lambda x: type(x) is list and bool(x) and type(x[0]) in (int, float)
    )


class Order:
    """Decides which batches to try, and remembers what the trials showed."""

    def __init__(self, in_axes: Axes) -> None:
        self._in_axes, self._known = in_axes, dict[str, bool]()
        self._count = 0
        self._reorders = self._was_ragged = self._has_trusted = self._has_matched = False

    def is_due(self, items: Sequence[Any]) -> bool:
        if len(items) < 2:
            return False
        self._count += 1
        # Sorting by length shows only once lengths differ.
        is_newly_ragged = not self._was_ragged and len(set(map(_lengths, items))) > 1
        self._was_ragged |= is_newly_ragged
        self._has_trusted &= not is_newly_ragged
        if self._reorders or is_newly_ragged or self._count <= _FIRST or self._count.bit_count() == 1:
            return True
        self._has_trusted = True
        return False

    def of(self, collate: Collate, items: list[Any], batch: Any) -> list[int]:
        """The place among `items` of each row of `batch`."""
        layout = Layout(batch, len(items), self._in_axes, self._known)
        self._known, same = layout.known, list(range(len(items)))
        with undone(collate) as saved:
            trials = _Trials(collate, items, self._in_axes, layout.known, saved)
            is_kept = not self._reorders and trials.keep_order()
            order = same if is_kept else trials.matched(layout, self._has_matched)
        if is_kept or (order is not None and trials.is_random and not self._reorders):
            self._has_matched |= not is_kept
            return same
        if order is None or trials.is_random:
            raise ValueError(
                "Cannot tell which example each row of a batch is: the collate_fn mixes examples, gives rows "
                "that depend on their place, or both reorders and draws at random. Move that step into the "
                "loss, the dataset or the sampler. Give None in in_axes to a tensor that all examples share."
            )
        if self._has_trusted and not self._reorders:
            raise ValueError(
                "The collate_fn reorders examples, which its first batches did not show, so some rows may "
                "have been given to the wrong examples. Sort in the batch_sampler or in the loss instead."
            )
        self._reorders = True
        return order


def _lengths(item: Any) -> Any:
    if isinstance(item, (Tensor, np.ndarray)):
        return item.shape
    if isinstance(item, (tuple, list)) and item and not isinstance(item[0], (int, float, str)):
        return tuple(map(_lengths, item))
    if isinstance(item, Mapping):
        return tuple(map(_lengths, item.values()))
    return isinstance(item, Sized) and len(item)


class _Trials:
    """Collations of one batch's items in other arrangements, each from the same random state."""

    def __init__(
        self, collate: Collate, items: list[Any], in_axes: Axes, known: dict[str, bool], saved: Saved
    ) -> None:
        self._collate, self._items, self._saved = collate, items, saved
        self._in_axes, self._known = in_axes, known
        self.is_random = False

    def _run(self, places: Sequence[int], seed: int | None = None) -> Layout | None:
        """None if it fails, as it may insist on an order or a size."""
        if seed is not None:
            self._saved.seed(seed)
        batch = _MISSING
        with tolerating():
            batch = self._collate([fresh(self._items[place]) for place in places])
        self.is_random |= self._saved.restore() and seed is None
        if batch is _MISSING:
            return None
        # A collate function may use one buffer for all its batches.
        return Layout(fresh(batch), len(places), self._in_axes, self._known)

    def keep_order(self) -> bool:
        """Whether moving some items changes just their rows. Shapes, and so the draws, stay as they were."""
        places = list(range(len(self._items))) * math.ceil(_LEAST / len(self._items))
        size = len(places)
        if (first := self._run(places)) is None:
            return False
        for start, stop in (0, size // 2), (size // 4, size - size // 4), (size // 2, size), (0, size):
            moved = [*range(start), *range(start + 1, stop), start, *range(stop, size)]
            if (other := self._run([places[n] for n in moved])) is None:
                return False
            self._check_shared(first, other)
            if not self.is_random:
                if not _same_rows(other, first, moved).all():
                    return False
                continue
            for n, is_same in enumerate(_same_rows(other, first, list(range(size)))):
                if moved[n] == n and not is_same:
                    return False
                if moved[n] != n and is_same and not self._is_unseen(first, places, n, places[moved[n]]):
                    return False
        return True

    def _is_unseen(self, first: Layout, places: list[int], row: int, place: int) -> bool:
        """Whether no row changes if this item takes that row, as it is equal or the difference is masked."""
        if checksum(self._items[place]) == checksum(self._items[places[row]]):
            return True
        other = self._run([*places[:row], place, *places[row + 1 :]])
        return other is not None and bool(_same_rows(other, first, list(range(len(places)))).all())

    def _check_shared(self, first: Layout, other: Layout) -> None:
        if path := _differing(first, other):
            raise ValueError(
                f"{path} depends on the examples, but has no row for each of the {len(self._items)}. Give "
                "its example axis in in_axes. If the collate_fn joins examples end to end, pad them instead."
            )

    def matched(self, batch: Layout, is_trusted: bool) -> list[int] | None:
        """By comparing the rows with each item alone.

        Entries that are drawn at random are left out. The others can then only confirm the given order, and
        unless it `is_trusted`, they must differ between the items.
        """
        size = len(self._items)
        # Each twice, since one alone may get squeezed.
        alone = [layout for place in range(size) if (layout := self._run([place] * 2))]
        if len(alone) < size or any(layout.rows.keys() != batch.rows.keys() for layout in alone):
            return None
        paths = list(batch.rows)
        for place in range(size) if self.is_random else [0]:
            if (again := self._run([place] * 2, seed=place)) is None:
                return None
            paths = [p for p in paths if _agree(_values(again.rows[p]), _values(alone[place].rows[p])[0])[0]]
        self.is_random |= len(paths) < len(batch.rows)
        fits = _fits(alone, batch, paths)
        if self.is_random:
            places = [*range(1, size), 0] * math.ceil(_LEAST / size)
            if not fits.diagonal().all() or (turned := self._run(places)) is None:
                return None
            is_kept = _fits(alone, turned, paths)[places].diagonal().all()
            return list(range(size)) if is_kept and (is_trusted or not fits.all()) else None
        if any(_differing(batch, layout) for layout in alone):
            return None
        # A short item also fits the rows of those that start with it, so they choose first.
        order = [-1] * size
        for place in np.argsort(fits.sum(1), kind="stable"):
            if not fits[place].any():
                return None
            row = fits[place].argmax()
            order[row], fits[:, row] = int(place), False
        return order


def _fits(alone: list[Layout], batch: Layout, paths: list[str]) -> Any:
    """(items, rows): whether that row may be that item."""
    fits = np.ones((len(alone), batch.size), bool)
    for path in paths:
        rows, singles = _values(batch.rows[path]), [_values(layout.rows[path])[0] for layout in alone]
        found = np.stack([_agree(rows, single, sides=[False]) for single in singles])
        if not found.any(1).all():
            found = np.stack([_agree(rows, single, sides=[True]) for single in singles])
        fits &= found
    return fits


def _differing(first: Layout, second: Layout) -> str | None:
    """The path of an entry without rows that is not the same in both, but for padding."""
    for path, array in first.misfits.items():
        if path not in second.misfits or not _agree(_values(array)[None], _values(second.misfits[path]))[0]:
            return path
    return None


def _values(entry: Any) -> np.ndarray[Any, Any]:
    """An entry of a layout as an array. A row that is no array is stood in for by its checksum."""
    if isinstance(entry, Tensor) and entry.layout == torch.strided and not entry.is_nested:
        is_narrow = entry.is_floating_point() and entry.itemsize < 4
        return (entry.float() if is_narrow else entry).numpy(force=True)
    if isinstance(entry, np.ndarray) and entry.dtype.kind in "biufc":
        return entry
    if isinstance(entry, Tensor):
        entry = entry.unbind() if entry.is_nested else entry.to_dense()
    return np.array([checksum(row) for row in (entry.tolist() if isinstance(entry, np.ndarray) else entry)])


def _agree(rows: Any, one: Any, sides: Sequence[bool] = (False, True)) -> Any:
    """For each of the rows, whether it is `one` but for padding. `sides` says if that may be on the left."""
    found = np.zeros(len(rows), bool)
    if rows.ndim == np.ndim(one) + 1:
        common = list(map(min, rows.shape[1:], np.shape(one)))
        for is_left in sides if rows.shape[1:] != np.shape(one) else [False]:
            corner = tuple(slice(-n, None) if is_left and n else slice(n) for n in common)
            a, b = rows[(slice(None), *corner)], np.asarray(one[corner])
            equal = a == b
            if rows.dtype.kind in "fc" and not equal.all():
                equal = np.isclose(
                    a, b, 1e-5, 1e-6 * np.abs(b[np.isfinite(b)]).max(initial=0), equal_nan=True
                )
            found |= equal.all(tuple(range(1, equal.ndim)))
    return found


def _same_rows(first: Layout, second: Layout, places: list[int]) -> Any:
    """For each row of `first`, whether it is the row at that place in `second`."""
    found = np.full(len(places), first.rows.keys() == second.rows.keys())
    for path in first.rows if found.all() else ():
        ours, theirs = _values(first.rows[path]), _values(second.rows[path])[places]
        if not np.array_equal(ours, theirs):
            found &= [_agree(ours[n : n + 1], row)[0] for n, row in enumerate(theirs)]
    return found
