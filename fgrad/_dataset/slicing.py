"""Whether the rows of a collated batch are its examples, each as it would be alone but for padding."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fgrad import tree
from fgrad._batching.batch import Axes
from fgrad._dataset.checksums import checksum
from fgrad._dataset.collated import as_arguments
from fgrad.errors import tolerating
from fgrad.per_example.examples import Examples

Collate = Callable[[Sequence[Any]], Any]


def as_rows(batch: Any, size: int, in_axes: Axes) -> Examples | None:
    """If its tensors and lists all have that many rows."""
    try:
        examples = Examples(as_arguments(batch), in_axes)
    except (TypeError, ValueError):
        return None
    return examples if examples.size == size else None


def mirrors(collate: Collate, items: Sequence[Any], batch: Any, in_axes: Axes) -> bool:
    """Whether the items in reverse give the rows in reverse."""
    forward, backward = as_rows(batch, len(items), in_axes), None
    if forward is None:
        return False
    with tolerating():  # it may insist on an order
        backward = as_rows(collate(items[::-1]), len(items), in_axes)
    if backward is None or backward.axes != forward.axes:
        return False
    ours, theirs = forward.pick(range(len(items))), backward.pick(list(range(len(items)))[::-1])
    return all(
        axis is None or _are_close(a, b) for a, b, axis in zip(ours, theirs, forward.axes, strict=True)
    )


def can_slice(collate: Collate, items: Sequence[Any], batch: Any, in_axes: Axes) -> bool:
    if as_rows(batch, len(items), in_axes) is None:
        return False
    if len(items) == 1:  # which shows nothing
        items, batch = [items[0]] * 2, collate([items[0]] * 2)
    if not mirrors(collate, items, batch, in_axes):
        return False
    whole = Examples(as_arguments(batch), in_axes)
    for index in 0, len(items) - 1:
        alone = None
        with tolerating():  # it may need several examples
            alone = collate(items[index : index + 1])
        if alone is not None and not _is_row(as_rows(alone, 1, in_axes), whole, index):
            return False
    return True


def _is_row(alone: Examples | None, whole: Examples, index: int) -> bool:
    if alone is None or alone.axes != whole.axes or _plain(alone, 0) != _plain(whole, index):
        return False
    if checksum(alone.constants) != checksum(whole.constants):  # such as a graph beside a tensor of labels
        return False
    pairs = zip(alone.pick([0]), whole.pick([index]), strict=True)
    return all(
        small.is_nested
        or small.layout != torch.strided
        or any(_are_close(small, w) for w in _windows(row, small))
        for small, row in pairs
    )


def _plain(examples: Examples, index: int) -> list[str]:
    leaves = tree.leaves([examples.constants, [column[index] for column in examples.columns]])
    return [repr(leaf) for leaf in leaves if isinstance(leaf, (str, bytes, int, float))]


def _windows(row: Tensor, small: Tensor) -> Iterator[Tensor]:
    """The places where padding may have left an example."""
    if not _fits(small, row):
        return
    yield from (row[_corner(row, small, is_left)] for is_left in (False, True))
    padded = [axis for axis in range(row.ndim) if row.shape[axis] > small.shape[axis]]
    for axis in padded if len(padded) == 1 else ():
        yield from (
            row.narrow(axis, n, small.shape[axis]) for n in range(1, row.shape[axis] - small.shape[axis])
        )


def _fits(small: Tensor, row: Tensor) -> bool:
    return small.ndim == row.ndim and all(a <= b for a, b in zip(small.shape, row.shape, strict=True))


def _corner(row: Tensor, small: Tensor, is_padded_left: bool) -> tuple[slice, ...]:
    pairs = zip(small.shape, row.shape, strict=True)
    return tuple(slice(b - a, b) if is_padded_left else slice(a) for a, b in pairs)


def _are_close(first: Tensor, second: Tensor) -> bool:
    if first.is_nested or second.is_nested:
        return first.is_nested == second.is_nested and all(map(_are_close, first.unbind(), second.unbind()))
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return torch.equal(first, second) or (
        first.dtype.is_floating_point | first.dtype.is_complex
        and torch.allclose(first, second, equal_nan=True)
    )


def with_rows(batch: Any, singles: Sequence[Any], in_axes: Axes) -> tuple[Any, ...] | None:
    """The batch with its padding, but with each example as in its own batch. None if they do not fit."""
    whole = as_rows(batch, len(singles), in_axes)
    alone = [rows for single in singles if (rows := as_rows(single, 1, in_axes))]
    if whole is None or whole.is_ragged or len(alone) < len(singles):
        return None
    if any(rows.axes != whole.axes or _plain(rows, 0) != _plain(whole, n) for n, rows in enumerate(alone)):
        return None
    columns = list(zip(*(rows.tensors for rows in alone), strict=True))
    for is_padded_left in False, True:
        found = [
            _overwritten(tensor, axis, column, is_padded_left)
            for tensor, axis, column in zip(whole.tensors, whole.axes, columns, strict=True)
        ]
        if len(tensors := [tensor for tensor in found if tensor is not None]) == len(found):
            return whole.batch(tensors, range(whole.size))
    return None


def _overwritten(tensor: Tensor, axis: int | None, singles: Sequence[Tensor], is_left: bool) -> Tensor | None:
    if axis is None:
        return tensor if all(_are_close(tensor, single) for single in singles) else None
    result, is_padding = tensor.clone(), torch.ones_like(tensor, dtype=torch.bool)
    for row, flags, single in zip(result.split(1, axis), is_padding.split(1, axis), singles, strict=True):
        if not _fits(single, row):
            return None
        corner = _corner(row, single, is_left)
        row[corner], flags[corner] = single, False
    padding = tensor[is_padding]
    return result if (padding == padding[:1]).all() else None


def is_first_row_equal(first: Any, second: Any, size: int, in_axes: Axes) -> bool:
    ours, theirs = as_rows(first, size, in_axes), as_rows(second, size, in_axes)
    if ours is None or theirs is None or ours.axes != theirs.axes:
        return False
    return all(map(_are_close, ours.pick([0]), theirs.pick([0])))
