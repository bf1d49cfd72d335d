"""The forms in which people hold data, brought to two: a DataLoader, or the loss's arguments in memory."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from fgrad import tree
from fgrad._batching.batch import Axes
from fgrad._dataset.collated import as_arguments
from fgrad._dataset.randomness import private_draws
from fgrad._dataset.reading import as_examples, stacked
from fgrad.per_example.examples import Examples
from fgrad.tree.core import broadcast_prefix, describe

DEFAULT_BATCH_SIZE = 256


def plain_form(
    source: Any, role: str, in_axes: Axes, dtype: torch.dtype | None
) -> DataLoader[Any] | Examples:
    """`dtype` is for Python's floats, which have none of their own."""
    if isinstance(source, DataLoader):
        return source
    if isinstance(source, Iterator) and not isinstance(source, Dataset):
        raise TypeError(
            f"{role} is {describe(source)}, a one-shot iterator, which reading would use up. "
            "Pass the tensors, Dataset or DataLoader that it comes from."
        )
    if is_dataset(source) or is_list_of_rows(source):
        _check_rows(source, role, in_axes)
        if isinstance(source, list) or has_lists_of_numbers(source):
            stack = functools.partial(_stack_numbers, dtype or torch.get_default_dtype())
            return DataLoader(
                source, DEFAULT_BATCH_SIZE, collate_fn=functools.partial(stacked, stack, role=role)
            )
        return DataLoader(source, DEFAULT_BATCH_SIZE)
    args = without_pandas(as_arguments(source), role, in_axes)
    size = _length_of_lists(args)
    if size is None or not any(map(_is_list_of_mappings, args)):
        try:
            return as_examples(args, in_axes)
        except (TypeError, ValueError):
            if size is None:
                raise
    lists = _Lists(args, size)
    return DataLoader(lists, DEFAULT_BATCH_SIZE, collate_fn=lists.collate)  # type: ignore[arg-type]


def is_dataset(source: Any) -> bool:
    if isinstance(source, (Tensor, np.ndarray, tuple, list, Mapping, str)) or _is_pandas(source):
        return False
    # Hugging Face's datasets, among others, follow the protocol without inheriting.
    return isinstance(source, Dataset) or (hasattr(source, "__getitem__") and hasattr(source, "__len__"))


def is_list_of_rows(source: Any) -> bool:
    """A list of tensors or arrays holds the loss's arguments instead."""
    if not isinstance(source, list) or not source:
        return False
    return all(isinstance(row, (tuple, list, Mapping)) or is_dataset(row) for row in source)


def has_lists_of_numbers(source: Any) -> bool:
    """Whether it is a Hugging Face dataset whose rows have lists, as those are its arrays."""
    if not type(source).__module__.startswith("datasets."):
        return False
    with private_draws("the dataset"):
        row = next(iter(source), None)
    return isinstance(row, Mapping) and any(map(is_numbers, row.values()))


def is_numbers(value: Any) -> bool:
    """Whether it is a list of numbers, or of such lists."""
    return type(value) is list and (not value or isinstance(value[0], (int, float)) or is_numbers(value[0]))


def _check_rows(source: Any, role: str, in_axes: Axes) -> None:
    if any(axis != 0 for axis in tree.leaves(in_axes, lambda axis: axis is None)):
        raise ValueError(
            f"{role} is a Dataset, whose examples are stacked on axis 0, but in_axes is {in_axes}. "
            "Pass a DataLoader with a collate_fn that makes such batches."
        )
    if isinstance(source, list) and len({_spec(row) for row in source}) > 1:
        raise TypeError(
            f"{role} is a list of containers that differ, so it is no list of examples. For the loss's "
            f"arguments, pass tuple({role}); for examples, a DataLoader with a collate_fn."
        )


def _spec(row: Any) -> Any:
    if isinstance(row, Mapping):
        return frozenset(row)
    return tuple(isinstance(part, Mapping) for part in row) if isinstance(row, (tuple, list)) else type(row)


def _stack_numbers(dtype: torch.dtype, rows: Sequence[Any]) -> Any:
    """As `default_collate`, which would turn a list of numbers into a list of columns."""
    first = rows[0]
    if type(first) is float or (is_numbers(first) and first):
        values = torch.from_numpy(np.array(rows))
        return values.to(dtype) if values.is_floating_point() else values
    if isinstance(first, Mapping):
        return {name: _stack_numbers(dtype, [row[name] for row in rows]) for name in first}
    if type(first) in (tuple, list):
        return [_stack_numbers(dtype, column) for column in zip(*rows, strict=True)]
    return default_collate(list(rows))


# ---------------------------------------------------------------- lists with an entry for each example


def _is_list_of_mappings(value: Any) -> bool:
    return type(value) in (list, tuple) and all(
        isinstance(entry, Mapping) and _has_arrays(entry) for entry in value
    )


def _has_arrays(value: Any) -> bool:
    return any(isinstance(leaf, (Tensor, np.ndarray)) for leaf in tree.leaves(value))


def _is_list(value: Any) -> bool:
    return type(value) in (list, tuple)


def _columns(args: tuple[Any, ...]) -> list[Any]:
    return tree.leaves(args, lambda value: value is not args and _is_list(value))


def _length_of_lists(args: tuple[Any, ...]) -> int | None:
    """If they can be lists such as of images and of their targets, perhaps beside tensors."""
    columns = _columns(args)
    lengths = {len(c) if _is_list(c) or getattr(c, "ndim", 0) > 0 else None for c in columns}
    return (
        lengths.pop() if len(lengths) == 1 and any(_is_list(c) and _has_arrays(c) for c in columns) else None
    )


class _Lists:
    """Such arguments as a dataset."""

    def __init__(self, args: tuple[Any, ...], size: int) -> None:
        self._args, self._size = args, size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Any:
        return self._map(operator.itemgetter(index))

    def collate(self, rows: list[Any]) -> Any:
        def join(column: Any, *entries: Any) -> Any:
            return type(column)(entries) if _is_list(column) else default_collate(list(entries))

        return self._map(join, *map(as_arguments, rows))

    def _map(self, function: Callable[..., Any], *rows: Any) -> Any:
        args = self._args
        return tree.map(function, args, *rows, is_leaf=lambda value: value is not args and _is_list(value))


# ---------------------------------------------------------------- pandas


def _is_pandas(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, (pandas.DataFrame, pandas.Series))


def without_pandas(args: tuple[Any, ...], role: str, in_axes: Axes) -> tuple[Any, ...]:
    """By position, whatever their index. What all examples share stays as it is."""
    if "pandas" not in sys.modules or not any(map(_is_pandas, _columns(args))):
        return args
    leaves, structure = tree.flatten(args)
    axes = broadcast_prefix(in_axes, args, "in_axes does not fit the arguments")
    found: tuple[Any, ...] = tree.unflatten(
        structure,
        [
            _values(leaf, role) if axis is not None and _is_pandas(leaf) else leaf
            for leaf, axis in zip(leaves, axes, strict=True)
        ],
    )
    return found


def _values(table: Any, role: str) -> Any:
    if table.ndim == 1:
        values = np.asarray(table.infer_objects())
        if values.dtype.hasobject and all(isinstance(entry, (Tensor, np.ndarray, list)) for entry in values):
            return stacked(np.stack, list(values), role)
        return values.tolist() if values.dtype.hasobject else values
    columns = {name: np.asarray(column.infer_objects()) for name, column in table.items()}
    for name, column in columns.items():
        if column.dtype.kind not in "biufc":
            raise TypeError(
                f"The column {name!r} of a DataFrame in {role} holds no numbers. Encode it or leave it out, "
                "or pass dict(frame), which gives the loss the columns by name."
            )
    return np.stack([np.asarray(column.infer_objects()) for _, column in table.items()], 1)
