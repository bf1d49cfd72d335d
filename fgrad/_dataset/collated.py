"""Examples whose batch cannot be sliced, so that each selection of them is collated anew."""

from __future__ import annotations

import copy
import functools
import io
import pickle
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fgrad import tree
from fgrad._batching import MapWatcher
from fgrad._core.indices import Indices
from fgrad._objects.parts import held_arrays
from fgrad.per_example import graphs
from fgrad.per_example.examples import Examples

_PLAIN = (str, bytes, int, float, np.generic)
_BY_REFERENCE = (Tensor, type, types.FunctionType, types.ModuleType, torch.nn.Module)


def as_arguments(batch: Any) -> tuple[Any, ...]:
    """A list or a plain tuple is spread over the loss's arguments. Anything else is one argument."""
    is_packed = isinstance(batch, torch.nn.utils.rnn.PackedSequence)
    return tuple(batch) if isinstance(batch, (tuple, list)) and not is_packed else (batch,)


class _Pickled:
    """An object that is no tree, such as a graph. Pickling takes its tensors out, and puts others in."""

    def __init__(self, value: Any, device: torch.device | None) -> None:
        held: list[Any] = []

        class Pickler(pickle.Pickler):
            def persistent_id(self, part: Any) -> int | None:
                if not isinstance(part, _BY_REFERENCE):
                    return None
                held.append(part)
                return len(held) - 1

        file = io.BytesIO()
        Pickler(file).dump(value)
        self._content, self._held = file.getvalue(), [Tensor if isinstance(p, Tensor) else p for p in held]
        self._places = [place for place, part in enumerate(held) if isinstance(part, Tensor)]
        self.tensors: list[Tensor] = [held[place].to(device=device) for place in self._places]
        self.label = self._content, *map(id, self._held)

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        held = dict(enumerate(self._held)) | dict(zip(self._places, tensors, strict=True))

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, place: int) -> Any:
                return held[place]

        return Unpickler(io.BytesIO(self._content)).load()


class _Collation:
    """One result of the collate function, with its tensors apart from the rest."""

    def __init__(self, args: tuple[Any, ...], device: torch.device | None) -> None:
        args = tree.map(_as_tensor, args)
        leaves, self._structure = tree.flatten(args if device is None else tree.to(args, device))
        self._leaves = [_opened(leaf, device) for leaf in leaves]
        self.tensors = [tensor for leaf in self._leaves for tensor in _tensors_of(leaf)]

    @functools.cached_property
    def label(self) -> Hashable:
        """Equal for collations that differ only in the values of their tensors."""
        return (
            self._structure,
            *(
                (t.shape, t.dtype) if t.layout == torch.strided and not t.is_nested else id(t)
                for t in self.tensors
            ),
            *(_label(leaf) for leaf in self._leaves if not isinstance(leaf, Tensor)),
        )

    @property
    def plain(self) -> list[Any]:
        return [leaf for leaf in self._leaves if isinstance(leaf, _PLAIN)]

    def filled(self, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        remaining = iter(tensors)

        def fill(leaf: Any) -> Any:
            if isinstance(leaf, _Pickled):
                return leaf.filled([next(remaining) for _ in leaf.tensors])
            return next(remaining) if isinstance(leaf, Tensor) else leaf

        args: tuple[Any, ...] = tree.unflatten(self._structure, list(map(fill, self._leaves)))
        return args


def _as_tensor(leaf: Any) -> Any:
    is_numeric = isinstance(leaf, np.ndarray) and leaf.ndim and leaf.dtype.kind in "biufc"
    return torch.from_numpy(leaf.copy()) if is_numeric else leaf


def _opened(leaf: Any, device: torch.device | None) -> Any:
    if isinstance(leaf, (*_PLAIN, *_BY_REFERENCE)) or not any(
        isinstance(a, Tensor) for a in held_arrays(leaf)
    ):
        return leaf
    try:
        return _Pickled(leaf, device)
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(
            f"The collate_fn gives a {type(leaf).__name__} that holds tensors, but cannot be pickled "
            f"({error}). Return the tensors in dicts, tuples or dataclasses."
        ) from None


def _tensors_of(leaf: Any) -> list[Tensor]:
    return leaf.tensors if isinstance(leaf, _Pickled) else [leaf] if isinstance(leaf, Tensor) else []


def _label(leaf: Any) -> Hashable:
    return leaf.label if isinstance(leaf, _Pickled) else repr(leaf) if isinstance(leaf, _PLAIN) else id(leaf)


class Collated(Examples):
    """`collate(indices)` gives the batch of those among `size` examples. `tensors` are the whole batch's."""

    def __init__(self, collate: Callable[[Indices], Any], size: int) -> None:
        self._collate, self.size = collate, size
        self.device: torch.device | None = None
        self.leading: tuple[Tensor, ...] = ()
        # Each example alone and all together, which are asked for again and again, and the latest other.
        self._kept: dict[tuple[int, ...], _Collation] = {}
        self._latest: dict[tuple[int, ...], _Collation] = {}

    @property
    def tensors(self) -> list[Tensor]:  # type: ignore[override]
        return self.subset(range(self.size))

    @property
    def axes(self) -> list[int | None]:  # type: ignore[override]
        return [0] * len(self.tensors)

    @property
    def is_ragged(self) -> bool:  # type: ignore[override]
        return any(t.is_nested or t.layout != torch.strided for t in self.subset([0]))

    @property
    def objects(self) -> list[Any]:
        return []

    @property
    def columns(self) -> list[Sequence[Any]]:
        return []

    @property
    def has_graphs(self) -> bool:
        return any(map(graphs.is_batch, tree.leaves(self.batch(self.subset([0]), [0]))))

    def for_union(self, indices: Indices) -> graphs.Union:
        leaves, structure = tree.flatten(self.batch(self.subset(indices), indices))
        others = [leaf for leaf in leaves if not graphs.is_batch(leaf)]
        if not all(isinstance(leaf, Tensor) and leaf.shape[:1] == (len(indices),) for leaf in others):
            raise TypeError("Beside the graphs, only tensors with a row for each can be told apart.")
        return graphs.Union([(leaf, 0) for leaf in leaves], structure.unflatten)

    def contents(self, index: int) -> tuple[list[Tensor], list[Any]]:
        """The tensors and the plain values of one example alone."""
        collation = self._of([index])
        return collation.tensors, collation.plain

    def snapshot(self) -> Examples:
        return self

    def whole(self) -> tuple[Any, ...]:
        return self.batch([tensor.clone() for tensor in self.tensors], range(self.size))

    def part(self, indices: Indices) -> Examples:
        if indices == range(self.size):
            return self
        part = Collated(lambda chosen: self._collate([indices[index] for index in chosen]), len(indices))
        part.device, part.leading = self.device, tuple(values[list(indices)] for values in self.leading)
        return part

    def to(self, device: torch.device) -> Examples:
        twin = Collated(self._collate, self.size)
        twin.device, twin.leading = device, tuple(values.to(device) for values in self.leading)
        return twin

    def led_by(self, values: Tensor) -> Examples:
        twin = copy.copy(self)
        twin.leading = (values, *self.leading)
        return twin

    def subset(self, indices: Indices) -> list[Tensor]:
        return [*(values[list(indices)] for values in self.leading), *self._of(indices).tensors]

    def batch(self, tensors: Sequence[Tensor], indices: Indices) -> tuple[Any, ...]:
        count = len(self.leading)
        return *tensors[:count], *self._of(indices).filled(tensors[count:])

    def alike(self, examples: range) -> list[Indices]:
        groups: dict[Hashable, list[int]] = {}
        for index in examples:
            groups.setdefault(self._of([index]).label, []).append(index)
        return list(groups.values())

    def stacks(self, group: Indices) -> tuple[list[Tensor], Sequence[int | None]]:
        stacks = list(map(torch.stack, zip(*(self.subset([index]) for index in group), strict=True)))
        return stacks, [0] * len(stacks)

    def mapped(self, tensors: Sequence[Tensor], group: Indices, watcher: MapWatcher) -> tuple[Any, ...]:
        watcher.has_shown_examples |= bool(self._of(group[:1]).plain)
        return self.batch([tensor[0] for tensor in tensors], group[:1])

    def _of(self, indices: Indices) -> _Collation:
        key = tuple(indices)
        held = self._kept if len(key) == 1 or key == tuple(range(self.size)) else self._latest
        if key not in held:
            if held is self._latest:
                held.clear()
            held[key] = _Collation(as_arguments(self._collate(indices)), self.device)
        return held[key]
