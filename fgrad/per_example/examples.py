"""The batch of a per-example gradient: each example keeps its axis, with size 1."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from fgrad import tree
from fgrad._batching import MapWatcher
from fgrad._batching.batch import Axes, Batch
from fgrad._core.indices import Indices
from fgrad.per_example import graphs
from fgrad.tree.core import Tree

_PLAIN = (str, bytes, int, float, np.generic, type(None))


class _Column:
    """A list with an entry for each example and no tensors, as a DataLoader gives for strings."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = values


def _holds_only(kinds: Any, values: Sequence[Any]) -> bool:
    return bool(values) and all(isinstance(item, kinds) for item in values)


def _is_column(value: Any) -> bool:
    """Whether it has an entry for each example, if it is mapped."""
    if type(value) is tuple:
        return _holds_only((str, bytes), value)
    if type(value) is not list or not value or isinstance(value[0], Tensor):
        return False
    if all(type(item) is tuple and _is_column(item) for item in value):
        return False  # a DataLoader's columns, for examples with several strings
    return _holds_only(_PLAIN, value) or not any(
        isinstance(leaf, (Tensor, np.ndarray)) for leaf in tree.leaves(value)
    )


def _is_numbers(value: Any) -> bool:
    return type(value) is tuple and _holds_only((int, float, np.number), value)


def _is_listing(value: Any) -> bool:
    return _is_column(value) or _is_numbers(value)


def _label(values: Sequence[Any], index: int) -> Hashable:
    """Equal only for equal values. The repr of an object need not show all of it."""
    value = values[index]
    return repr(value) if isinstance(value, _PLAIN) else id(value)


class _Varying(Sequence[Any]):
    """Stands in for a column on which the examples of a pass differ. Reading it splits them."""

    def __init__(self, watcher: MapWatcher, labels: Sequence[Hashable], kind: type) -> None:
        self._watcher, self._labels, self._kind = watcher, labels, kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return self._kind

    def _read(self, *_: Any) -> NoReturn:
        self._watcher.require_agreement(self._labels, "an entry of a list")
        raise AssertionError("the labels differ")

    __getitem__ = __eq__ = __repr__ = _read

    def __iter__(self) -> Iterator[Any]:
        self._read()

    def __len__(self) -> int:
        return 1


class Examples(Batch):
    def __init__(
        self, args: tuple[Any, ...], in_axes: Axes, *, may_be_empty: bool = False, splits_graphs: bool = False
    ) -> None:
        self._in_axes = in_axes

        def mark(leaf: Any) -> Any:
            return _Column(leaf) if _is_listing(leaf) or (splits_graphs and graphs.is_batch(leaf)) else leaf

        marked = tuple(a if isinstance(a, Tensor) else tree.map(mark, a, is_leaf=_is_listing) for a in args)
        super().__init__(marked, in_axes, first_argument=1, may_be_empty=may_be_empty)
        self._columns: dict[int, Sequence[Any]] = {}
        self._shared_lists: dict[int, Sequence[Any]] = {}
        for slot, leaf in enumerate(self._leaves):
            if not isinstance(leaf, _Column):
                continue
            is_shared = self._leaf_axes[slot] is None
            if graphs.is_batch(leaf.values) and not is_shared:
                leaf.values, self.is_ragged = graphs.Graphs(leaf.values), True
            if _is_numbers(leaf.values) and not is_shared:
                if len(leaf.values) == self.size > 1:
                    raise TypeError(
                        f"{self._name(slot)} is a tuple of {self.size} numbers, which may or may not be one "
                        "for each example. If so, make it a list or a tensor; else give it None in in_axes."
                    )
                is_shared = True
            (self._shared_lists if is_shared else self._columns)[slot] = copy.copy(leaf.values)
            if not is_shared and len(leaf.values) != self.size:
                raise ValueError(
                    f"The batch has {self.size} examples, but {self._name(slot)} lists {len(leaf.values)} "
                    "values. If all examples share it, give it None in in_axes."
                )

    def _size_without_tensors(self) -> int:
        for leaf, axis in zip(self._leaves, self._leaf_axes, strict=True):
            if isinstance(leaf, _Column) and axis is not None and not _is_numbers(leaf.values):
                return len(leaf.values)
        return super()._size_without_tensors()

    @property
    def columns(self) -> list[Sequence[Any]]:
        """The lists with a plain value for each example."""
        return list(self._columns.values())

    @property
    def has_graphs(self) -> bool:
        return any(isinstance(column, graphs.Graphs) or graphs.is_list(column) for column in self.columns)

    def for_union(self, indices: Indices) -> graphs.Union:
        values = dict(zip(self._slots, self.subset(indices), strict=True)) | self._listed(indices)
        axes = dict(zip(self._slots, self.axes, strict=True)) | dict.fromkeys(self._columns, 0)
        leaves = [(values.get(slot, leaf), axes.get(slot)) for slot, leaf in enumerate(self._leaves)]
        return graphs.Union(leaves, lambda found: tree.unflatten(self._structure, found)[0])

    @property
    def constants(self) -> list[Any]:
        """What is neither a tensor nor a column."""
        others = (leaf for slot, leaf in enumerate(self._leaves) if slot not in self._slots)
        return [*self._shared_lists.values(), *(leaf for leaf in others if not isinstance(leaf, _Column))]

    def snapshot(self) -> Examples:
        twin = copy.copy(self)
        twin.tensors = [tensor.clone() for tensor in self.tensors]
        return twin

    def whole(self) -> tuple[Any, ...]:
        """The loss's arguments for all the examples."""
        return self.batch(self.subset(range(self.size)), range(self.size))

    def part(self, indices: Indices) -> Examples:
        if indices == range(self.size):
            return self
        twin = copy.copy(self)
        vars(twin).update(tensors=self.subset(indices), size=len(indices), _columns=self._picked(indices))
        return twin

    def to(self, device: torch.device) -> Examples:
        twin = copy.copy(self)
        twin.tensors = [tensor.to(device) for tensor in self.tensors]
        return twin

    def led_by(self, values: Tensor) -> Examples:
        """With a further argument in front, which has a row for each example."""
        args = self.whole()
        each = self._in_axes if isinstance(self._in_axes, (tuple, list)) else [self._in_axes] * len(args)
        return Examples((values, *args), (0, *each))

    def subset(self, indices: Indices) -> list[Tensor]:
        """The tensors of an ordinary batch of these examples."""
        picked = zip(self.pick(indices), self.axes, strict=True)
        return [tensor.movedim(0, axis) if axis else tensor for tensor, axis in picked]

    def batch(self, tensors: Sequence[Tensor], indices: Indices) -> tuple[Any, ...]:
        """The loss's arguments for an ordinary batch."""
        return self.arguments(tensors, self._listed(indices))[0]

    def _listed(self, indices: Indices) -> dict[int, Any]:
        return self._shared_lists | {slot: graphs.own(v) for slot, v in self._picked(indices).items()}

    def _picked(self, indices: Indices) -> dict[int, Sequence[Any]]:
        return {
            slot: values.pick(indices)
            if isinstance(values, graphs.Graphs)
            else type(values)(values[i] for i in indices)  # type: ignore[call-arg]
            for slot, values in self._columns.items()
        }

    def tensors_of(self, index: int) -> list[Tensor]:
        return self.subset([index])

    def arguments_of(self, index: int, tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self.batch(tensors, [index]), {}

    def enter(self, watcher: MapWatcher, stack: Tensor, axis: int) -> Tensor:
        return watcher.snapshot(stack.unsqueeze(axis + 1))

    def call(
        self, function: Callable[..., Tree], tensors: Sequence[Tensor], group: Indices, watcher: MapWatcher
    ) -> Tree:
        result = function(self.mapped(tensors, group, watcher), {})
        for leaf in tree.leaves(result):
            if type(leaf) is _Varying:  # returning it counts as reading it
                leaf[0]
        return result

    def mapped(self, tensors: Sequence[Tensor], group: Indices, watcher: MapWatcher) -> tuple[Any, ...]:
        """The loss's arguments for a vectorised pass."""
        columns: dict[int, Any] = {}
        for slot, values in self._columns.items():
            labels = [_label(values, index) for index in group]
            watcher.has_shown_examples |= len(set(labels)) == 1
            columns[slot] = (
                values[group[0] : group[0] + 1]
                if len(set(labels)) == 1
                else _Varying(watcher, labels, type(values))
            )
        return self.arguments(tensors, self._shared_lists | columns)[0]
