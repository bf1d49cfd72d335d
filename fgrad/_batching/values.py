"""Values that steer Python, and shapes that depend on values. The examples that agree run together."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fgrad import _torch
from fgrad._batching.watcher import HANDLERS, REWRITES, MapWatcher
from fgrad._core.indices import first_axes, index_parts, is_mask, is_scalar_index
from fgrad._torch.calls import TO_NUMPY, Func, map_tensors, name_of, registers, registers_each, spellings
from fgrad.errors import relays

_NUMBERS = ("__bool__", "is_nonzero", "item", "tolist", "__int__", "__index__", "__float__", "__complex__")


@registers_each(HANDLERS, *spellings(*_NUMBERS))
@relays
def _common_value(func: Func, watcher: MapWatcher, tensor: Tensor) -> Any:
    level = watcher.level
    with level.suspended():
        values = level.unwrap(level.peel(tensor)).detach()
        labels = (values != 0 if name_of(func) in ("__bool__", "is_nonzero") else values).tolist()
        watcher.has_shown_examples = True
        if labels.count(labels[0]) < len(labels):
            watcher.require_agreement([repr(label) for label in labels], "a value")  # as text, NaN equals NaN
        return func(values[0])


@registers(REWRITES, *spellings("equal"))
def _equal(watcher: MapWatcher, input: Tensor, other: Tensor) -> bool:
    return input.shape == other.shape and bool((input == other).all())


@registers(REWRITES, *spellings("allclose"))
def _allclose(watcher: MapWatcher, *args: Any, **kwargs: Any) -> bool:
    return bool(torch.isclose(*args, **kwargs).all())


@registers_each(HANDLERS, *TO_NUMPY)
@relays
def _to_numpy(func: Func, watcher: MapWatcher, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    # NumPy may write to the array, so even equal examples cannot share one.
    level = watcher.level
    watcher.require_agreement(range(level.size), "a NumPy array")
    with level.suspended():
        return func(level.unwrap(level.peel(tensor))[0], *args, **kwargs)


# ---------------------------------------------------------------- shapes that depend on values


@registers(HANDLERS, *spellings("nonzero", "argwhere"))
def _nonzero(watcher: MapWatcher, input: Tensor, *, as_tuple: bool = False) -> Any:
    if input.ndim == 0:
        return NotImplemented
    level = watcher.level
    with level.suspended():
        chosen = level.unwrap(level.peel(input)) != 0
        counts = chosen.flatten(1).sum(1).tolist()
        watcher.require_agreement(counts, "how many entries a mask selects")
        places = chosen.nonzero()[:, 1:].unflatten(0, (level.size, counts[0]))
    return level.wrap(places).unbind(-1) if as_tuple else level.wrap(places)


@registers(REWRITES, torch.where)
def _where(watcher: MapWatcher, *args: Tensor, **kwargs: Any) -> Any:
    return args[0].nonzero(as_tuple=True) if len(args) == 1 and not kwargs else NotImplemented


# ---------------------------------------------------------------- indexing


@registers(REWRITES, Tensor.__getitem__)
def _get_item(watcher: MapWatcher, tensor: Tensor, index: Any) -> Any:
    if not _steers(watcher, index):
        return NotImplemented
    parts = index_parts(index)
    base = tensor
    if not watcher.plan.exact_aliasing:
        # Gathering keeps all examples together, but gives a copy where a plain int gives a view.
        for position, (axis, part) in enumerate(zip(first_axes(tensor, parts), parts, strict=True)):
            if watcher.is_mapped(part) and is_scalar_index(part):
                part = torch.where(part < 0, part + tensor.shape[axis], part)
                tensor, parts[position] = tensor.index_select(axis, part.long()[None]), 0
    result = tensor[_settled(watcher, tensor, parts)]
    if tensor is not base:
        watcher.note_gathered(base, tensor)
    return result


@registers(REWRITES, Tensor.__setitem__)
def _set_item(watcher: MapWatcher, tensor: Tensor, index: Any, value: Any) -> Any:
    if not _steers(watcher, index):
        return NotImplemented
    parts = index_parts(index)
    for position, (axis, part) in enumerate(zip(first_axes(tensor, parts), parts, strict=True)):
        if watcher.is_mapped(part) and is_scalar_index(part):  # by way of a copy, all examples stay together
            slab = tensor[gathering := (*[slice(None)] * axis, part.long()[None])]
            slab[(*parts[:position], 0, *parts[position + 1 :])] = value
            tensor[gathering] = slab
            return None
    is_number = isinstance(value, (int, float, complex))
    if is_number and is_mask(index) and index.shape == tensor.shape[: index.ndim]:
        tensor.masked_fill_(index.reshape((*index.shape, *[1] * (tensor.ndim - index.ndim))).bool(), value)
    else:
        tensor[_settled(watcher, tensor, parts)] = value
    return None


def _steers(watcher: MapWatcher, index: Any) -> bool:
    return watcher.is_mapped(index) and any(
        watcher.is_mapped(part) and (isinstance(part, slice) or is_mask(part) or is_scalar_index(part))
        for part in index_parts(index)
    )


def _settled(watcher: MapWatcher, tensor: Tensor, parts: Sequence[Any]) -> tuple[Any, ...]:
    """The same index, with a shape that no longer depends on the example."""
    settled: list[Any] = []
    for axis, part in zip(first_axes(tensor, parts), parts, strict=True):
        if not _steers(watcher, part):
            settled.append(part)
        elif not is_mask(part):
            settled.append(map_tensors(int, part))
        elif part.ndim == 0:
            settled.append(bool(part))
        elif part.shape != tensor.shape[axis : axis + part.ndim]:
            raise IndexError(f"A mask of shape {tuple(part.shape)} does not fit {tuple(tensor.shape)}.")
        else:
            settled += part.nonzero(as_tuple=True)
    return tuple(settled)


# ---------------------------------------------------------------- packed sequences


@registers(REWRITES, _torch.pack_padded)
def _pack(watcher: MapWatcher, padded: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    padded = padded.transpose(0, 1) if batch_first else padded
    # torch itself packs a table of positions, and so checks the lengths.
    common = lengths.tolist()
    with watcher.level.suspended():
        places = torch.arange(math.prod(padded.shape[:2]), device="cpu").view(padded.shape[:2])
        places, batch_sizes = _torch.pack_padded(places, torch.tensor(common, device="cpu"), False)
    return padded.flatten(0, 1)[places.to(padded.device)], batch_sizes


@registers(REWRITES, _torch.pad_packed)
def _pad(
    watcher: MapWatcher, data: Tensor, batch_sizes: Tensor, batch_first: bool, value: float, length: int
) -> Any:
    with watcher.level.suspended():
        places, sizes = torch.arange(len(data), device="cpu"), watcher.level.peel(batch_sizes)
        places, lengths = _torch.pad_packed(places, sizes, batch_first, len(data), length)
    return torch.cat([data, torch.full_like(data[:1], value)])[places.to(data.device)], lengths
