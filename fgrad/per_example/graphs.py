"""The graphs of torch_geometric, which is never imported here: whoever has graphs has imported it."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgrad import _torch
from fgrad._core.indices import Indices


class Union(NamedTuple):
    """The arguments for several examples: each leaf with its example axis, and the way back from leaves."""

    leaves: list[tuple[Any, int | None]]
    rebuild: Callable[[list[Any]], Any]


def _library() -> Any:
    return sys.modules.get("torch_geometric.data")


def is_batch(value: Any) -> bool:
    return _library() is not None and isinstance(value, _library().Batch)


def is_list(value: Any) -> bool:
    if _library() is None or type(value) is not list or not value:
        return False
    return all(isinstance(item, _library().Data | _library().HeteroData) for item in value)


def collated(graphs: Sequence[Any], follow_batch: list[str] | None = None) -> Any:
    return _library().Batch.from_data_list(graphs, follow_batch)


def tensors(graph: Any) -> list[Tensor]:
    return [value for store in graph.stores for value in store.values() if isinstance(value, Tensor)]


def own(column: Any) -> Any:
    """What the loss gets of a column. Graphs are copies, since a loss often sets their attributes."""
    if isinstance(column, Graphs):
        return column.collated()
    return [graph.clone() for graph in column] if is_list(column) else column


def count_values(value: Any) -> int:
    """In a column of graphs, on average for each. Anything else has none."""
    held = [value.batch] if isinstance(value, Graphs) else value if is_list(value) else []
    count = value.batch.num_graphs if isinstance(value, Graphs) else len(held)
    return sum(tensor.numel() for graph in held for tensor in tensors(graph)) // max(count, 1)


def _slices(batch: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each store, with the offsets of the graphs in each of its attributes."""
    slices = getattr(batch, "_slice_dict", None)
    if slices is None:
        raise TypeError("This Batch does not know where its graphs end. Make it with Batch.from_data_list.")
    for store in batch.stores:
        yield store, slices if store._key is None else slices.get(store._key, {})


def layout(batch: Any) -> Iterator[tuple[Tensor, int, Tensor, bool]]:
    """Each tensor that joins those of the graphs, with the axis and each graph's size along it.

    The flag says whether the values were shifted to count through the whole batch, as `edge_index` is.
    """
    for store, slices in _slices(batch):
        for name, offsets in slices.items():
            if isinstance(value := store.get(name), Tensor) and value.layout == torch.strided:
                axis = (batch.__cat_dim__(name, value, store) or 0) % value.ndim
                if value.shape[axis] != offsets[-1]:
                    raise ValueError(
                        f'The size of "{name}" has changed since this Batch was made, so its graphs cannot '
                        "be told apart. Transform the graphs first, or do it inside the loss."
                    )
                shifts = (batch._inc_dict if store._key is None else batch._inc_dict[store._key]).get(name)
                yield value, axis, offsets.diff(), isinstance(shifts, Tensor) and bool(shifts.any())


def parts(batch: Any) -> Iterator[tuple[Tensor, int, Tensor | None, bool]]:
    """`layout`, and the vectors that collating adds. Those that are offsets have no size for each graph."""
    yield from layout(batch)
    for store, slices in _slices(batch):
        for name, value in store.items():
            if isinstance(value, Tensor) and name not in slices:
                counts = value.bincount(minlength=batch.num_graphs) if name.endswith("batch") else None
                yield value, 0, counts, True


def replace_counts(batch: Any, by: Callable[[Tensor], Any]) -> None:
    """The counts that a batch holds as plain numbers. `by` gets those of its graphs."""
    for store in batch.stores:
        if "num_nodes" in store:
            store.num_nodes = by(torch.tensor(store._num_nodes))
    batch._num_graphs = by(torch.ones(batch.num_graphs, dtype=torch.int64))


def only_plain_tensors(batch: Any, stand_in: Any) -> Any:
    """With the stand-in for each other attribute: a list, a dict, or a tensor that holds its own sizes."""
    for store, slices in _slices(batch):
        for name in slices:
            if name in store and (type(store[name]) is not Tensor or store[name].layout != torch.strided):
                store[name] = stand_in
    return batch


class Graphs(Sequence[Any]):
    """Some of the graphs of a `Batch`. They are taken out only if they are needed apart."""

    def __init__(self, batch: Any, indices: Indices | None = None) -> None:
        self.batch, self._indices = batch, range(batch.num_graphs) if indices is None else indices
        if indices is None:
            list(layout(batch))  # checks it
            if added := list(self._added()):
                raise ValueError(
                    f'"{added[0]}" was set after this Batch was made, so it cannot be split by graph. Set it '
                    "on the graphs, or pass it as an argument of its own."
                )
            # `get_example` fails on a type of node that has nothing but `num_nodes`.
            bare: dict[Any, Any] = {
                store._key: {} for store, slices in _slices(batch) if store._key and not slices
            }
            if bare:
                self.batch = copy.copy(batch)
                self.batch._slice_dict = batch._slice_dict | bare
                self.batch._inc_dict = batch._inc_dict | bare

    def _added(self) -> Iterable[str]:
        for store, slices in _slices(self.batch):
            for name, value in store.items():
                if isinstance(value, Tensor) and name not in slices and not name.endswith(("batch", "ptr")):
                    yield name

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        return self.batch.get_example(self._indices[index])

    def pick(self, indices: Indices) -> Graphs:
        return Graphs(self.batch, [self._indices[index] for index in indices])

    def collated(self) -> Any:
        """A `Batch` of its own, to which the loss may write."""
        if list(self._indices) == list(range(self.batch.num_graphs)):
            return self.batch.clone()
        followed = [
            name.removesuffix("_batch")
            for store, slices in _slices(self.batch)
            for name in store
            if name.endswith("_batch") and name not in slices
        ]
        # Its many small calls need no watching, unless a tracer must see what they read.
        with contextlib.nullcontext() if _torch.is_tracing() else _torch.functions_unwatched():
            return collated([self[index] for index in range(len(self))], followed)
