"""Telling one row from a batch, and raw rows from collated ones, by the look of the training data."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from fgrad import tree
from fgrad._batching.batch import Axes
from fgrad._dataset import forms
from fgrad._dataset.collated import Collated, as_arguments
from fgrad._dataset.randomness import private_draws
from fgrad._dataset.slicing import as_rows
from fgrad.errors import tolerating
from fgrad.per_example.examples import Examples
from fgrad.tree.display import quoted

# For each path, the number of axes, or the type of an object.
Look = dict[str, Any]


def _is_leaf(value: Any) -> bool:
    return forms.is_numbers(value) or (type(value) in (list, tuple) and all(type(v) is str for v in value))


def _rank(value: Any) -> Any:
    if isinstance(value, (Tensor, np.ndarray, np.generic)):
        return value.ndim
    if isinstance(value, (list, tuple)):
        return 1 + (_rank(value[0]) if value else 0)
    return 0 if isinstance(value, (int, float, str, bytes)) else type(value)


def _look(args: tuple[Any, ...]) -> Look:
    found = tree.leaves_with_path(args, lambda value: value is not args and _is_leaf(value))
    return {path: _rank(leaf) for path, leaf in found}


@dataclass(frozen=True)
class Collators:
    """A collate function for the loss, and one that gets each query of a measure alone."""

    of_loss: Callable[[Any], Any]
    of_measure: Callable[[Any], Any]

    def __call__(self, rows: Any) -> Any:
        return self.of_loss(rows)


@dataclass
class Template:
    """`batch` is one of the training data. Of a loader, `item` holds one that the dataset gave."""

    batch: Examples
    in_axes: Axes
    item: list[Any]
    collate: Callable[[Any], Any] | None
    batch_size: int | None
    reads_singly: bool = False

    def completed(self, source: Any, role: str, has_measure: bool) -> Any:
        """In a form that says how it is batched."""
        if isinstance(source, (DataLoader, IterableDataset)):
            return source
        if has_measure and isinstance(self.collate, Collators):
            # Among longer ones, the last position of a query would be padding.
            other = dataclasses.replace(self, collate=self.collate.of_measure, reads_singly=True)
            return other.completed(source, role, has_measure)
        if not has_measure:
            self._refuse_texts(source, role)
        is_object = bool(self.item) and type(source) is type(self.item[0])
        if (forms.is_dataset(source) and not is_object) or forms.is_list_of_rows(source):
            return self._of_rows(source, role, has_measure)
        if (rows := self._of_columns(source)) and self.batch.tensors:
            if not self._is_item(rows[0]):
                return self._of_rows(rows, role, has_measure)
            return self._loader(_Trimmed(rows, self._trimmed))
        if self._lacks_columns(source) and any(map(forms.is_numbers, source.values())):
            return self._of_rows([source], role, has_measure)
        try:
            args = forms.without_pandas(as_arguments(source), role, self.in_axes)
        except ValueError:  # in_axes may fit only what is collated
            args = as_arguments(source)
        look, whole = _look(args), self.batch.whole()
        is_batch = look == _look(whole)
        if isinstance(source, list) and source and not is_batch and all(map(self._is_item, source)):
            return self._loader(source)  # of single tensors
        if self._is_item(source if isinstance(source, Mapping) else args):
            if is_batch and isinstance(self.batch, Collated):
                raise ValueError(
                    f"{role} may be one row of the dataset or a collated batch, which look alike. Pass a "
                    f"list of rows, such as [{role}], or a DataLoader."
                )
            if not is_batch and self._is_surely_one(args, has_measure, role):
                return self._loader([self._trimmed(source)])
        elif is_batch and isinstance(self.batch, Collated):
            self._refuse_collated(args, whole, role)
        elif (
            not is_batch
            and (row := self._as_batch(args, look))
            and self._is_surely_one(args, has_measure, role)
        ):
            return row
        return source

    def _is_item(self, row: Any) -> bool:
        return bool(self.item) and _look(as_arguments(self._trimmed(row))) == _look(
            as_arguments(self.item[0])
        )

    def _trimmed(self, row: Any) -> Any:
        """A Trainer removes the columns that its model does not take."""
        item = self.item[0]
        if isinstance(row, Mapping) and isinstance(item, Mapping) and set(row) > set(item):
            return self._in_common(row)
        return row

    def _in_common(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Only the columns of an item. Any other that a batch has must not contradict the collator's."""
        kept = {name: row[name] for name in self.item[0] if name in row}
        if self.collate and (own := [name for name in row if name in self._columns and name not in kept]):
            made: Any = {}
            with private_draws("the dataset"), tolerating():  # it may need several examples
                (made,) = as_arguments(self.collate([dict(kept)]))
            if replaced := [name for name in own if _contradicts(row[name], made.get(name))]:
                raise ValueError(
                    f"A row has its own {quoted(replaced)}, which the collator of the training data would "
                    "replace. To keep yours, pass DataLoader(rows, batch_size, collate_fn=...) "
                    "with a collator that pads them, such as DataCollatorForSeq2Seq."
                )
        return kept

    @functools.cached_property
    def _columns(self) -> list[str]:
        """Of a batch, if that is one mapping."""
        whole = self.batch.whole()
        return list(whole[0]) if len(whole) == 1 and isinstance(whole[0], Mapping) else []

    def _refuse_texts(self, source: Any, role: str) -> None:
        first = source[0] if isinstance(source, list) and source else source
        if isinstance(first, str) and self._columns and self.item and isinstance(self.item[0], Mapping):
            raise TypeError(
                f"{role} holds plain text, but a row of the training data has {quoted(list(self.item[0]))}. "
                "Prepare each text as those were, as with [tokenizer(text) for text in texts]."
            )

    def _loader(self, rows: Any) -> DataLoader[Any]:
        if self.reads_singly:
            return _singly(rows, self.collate)
        return DataLoader(rows, self.batch_size or forms.DEFAULT_BATCH_SIZE, collate_fn=self.collate)

    def _of_rows(self, source: Any, role: str, has_measure: bool) -> Any:
        if not len(source):
            return source
        with private_draws(role):
            if self._is_item(source[0]):
                keeps_form = self.collate is default_collate or self._suits_default(source, has_measure)
                return source if keeps_form else self._loader(_Trimmed(source, self._trimmed))
            if self._lacks_columns(source[0]):
                if not has_measure:
                    return self._loader(_Trimmed(source, self._in_common))
                if _are_ragged(source):  # a measure gets them as they are, so one at a time
                    form = forms.plain_form(source, role, self.in_axes, None)
                    return _singly(source, cast(DataLoader[Any], form).collate_fn)
        if isinstance(source, list) and _look(as_arguments(source[0])) == _look(self.batch.whole()):
            raise TypeError(
                f"{role} is a list of what look like batches. Pass DataLoader({role}, batch_size=None), or a "
                "list of single rows."
            )
        return source

    def _lacks_columns(self, row: Any) -> bool:
        """Whether it is like an item but for columns that a collator may fill in, such as a mask."""
        item = self.item[0] if self.item and self.collate is not default_collate else None
        if not (isinstance(row, Mapping) and isinstance(item, Mapping)):
            return False
        common = [name for name in item if name in row]
        is_collated = _look((row,)).keys() == _look(self.batch.whole()).keys()
        return bool(common) and not is_collated and all(_rank(row[n]) == _rank(item[n]) for n in common)

    def _suits_default(self, source: Any, has_measure: bool) -> bool:
        """A Dataset is collated by default, if that gives what the loss takes."""
        if isinstance(source, list) or forms.has_lists_of_numbers(source) or isinstance(self.batch, Collated):
            return False
        with tolerating():
            batch = default_collate([source[index] for index in range(min(len(source), 256))])
            return has_measure or _look(as_arguments(batch)) == _look(self.batch.whole())
        return False

    def _of_columns(self, source: Any) -> list[Any]:
        """The rows in a mapping of lists, which a slice of a Hugging Face dataset is."""
        if not isinstance(source, Mapping) or not all(type(column) is list for column in source.values()):
            return []
        if len({len(column) for column in source.values()}) != 1:
            return []
        rows = [dict(zip(source, values, strict=True)) for values in zip(*source.values(), strict=True)]
        if rows and self._lacks_columns(rows[0]) and any(map(forms.is_numbers, rows[0].values())):
            return rows
        return rows if rows and self._is_item(rows[0]) else []

    def _as_batch(self, args: tuple[Any, ...], look: Look) -> tuple[Any, ...] | None:
        """With an axis for the examples, if that is all that it lacks."""
        if isinstance(self.batch, Collated):
            return None
        one = self.batch.part([0])
        like, wanted = one.whole(), _look(one.whole())
        if look.keys() != wanted.keys():
            return None
        axes = {id(t): axis for t, axis in zip(one.tensors, one.axes, strict=True)}
        models = dict(
            tree.leaves_with_path(one.batch(one.tensors, [0]), lambda v: v is not like and _is_leaf(v))
        )

        def widened(path: str, leaf: Any) -> Any:
            model = models.get(path)
            if not isinstance(model, Tensor):
                return [leaf] if _rank(leaf) == 0 and _rank(model) == 1 else leaf
            if (axis := axes[id(model)]) is None:
                return leaf
            dtype = None if isinstance(leaf, (Tensor, np.ndarray)) else model.dtype
            return torch.as_tensor(
                leaf.copy() if isinstance(leaf, np.ndarray) else leaf, dtype=dtype
            ).unsqueeze(axis)

        with contextlib.suppress(TypeError, ValueError, IndexError, RuntimeError):
            found = tree.map_with_path(widened, args, is_leaf=lambda v: v is not args and _is_leaf(v))
            return tuple(found) if _look(found) == wanted else None
        return None

    def _is_surely_one(self, args: tuple[Any, ...], has_measure: bool, role: str) -> bool:
        """A measure of its own may take a single tensor that has fewer axes than the loss's."""
        if (
            not has_measure
            or len(args) > 1
            or not isinstance(args[0], (Tensor, np.ndarray))
            or not args[0].ndim
        ):
            return True
        if tuple(args[0].shape) != self.batch.subset([0])[0].shape[1:]:
            return False
        raise ValueError(
            f"{role} has the shape of one training example, {tuple(args[0].shape)}, but the measure may also "
            f"take it as {len(args[0])} queries. For one, pass {role}[None]; for several, a TensorDataset."
        )

    def _refuse_collated(self, args: tuple[Any, ...], whole: tuple[Any, ...], role: str) -> None:
        """Its rows are no examples, unless the collate function only changed their order or their values."""
        if as_rows(whole, self.batch.size, self.in_axes) is not None or as_rows(args, 1, self.in_axes):
            return
        if not isinstance(forms.plain_form(args, role, self.in_axes, None), DataLoader):
            raise ValueError(
                f"{role} looks like a batch from the collate_fn of the data, whose rows are not its "
                "examples. Pass a list of the dataset's rows, or a DataLoader."
            )


def _singly(rows: Any, collate: Any) -> DataLoader[Any]:
    """As ready-made batches, which no `batch_size` joins."""
    batches: Any = _Trimmed(rows, lambda row: [row])
    return DataLoader(batches, None, collate_fn=collate)


def _are_ragged(rows: Any) -> bool:
    lengths = (
        [len(value) for value in rows[n].values() if forms.is_numbers(value)] for n in range(len(rows))
    )
    first = next(lengths)
    return any(other != first for other in lengths)


def _contradicts(own: Any, made: Any) -> bool:
    """`made` is a batch of one, padded at either end. Its negative entries, as labels, count for nothing."""
    is_numeric = isinstance(own, (Tensor, np.ndarray)) or forms.is_numbers(own)
    if not (isinstance(made, Tensor) and made.ndim == 2 and is_numeric and _rank(own) == 1):
        return False
    own, row = torch.as_tensor(copy.copy(own), device=made.device), made[0]
    windows = row[: len(own)], row[-len(own) :]
    return all(len(window) != len(own) or ((window >= 0) & (window != own)).any() for window in windows)


class _Trimmed:
    def __init__(self, rows: Any, trim: Callable[[Any], Any]) -> None:
        self._rows, self._trim = rows, trim

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self._trim(self._rows[index])
