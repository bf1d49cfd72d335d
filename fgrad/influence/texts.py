"""The texts of examples: the user's own, or decoded from token ids."""

from __future__ import annotations

import copy
import importlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from fgrad._dataset.forms import is_numbers
from fgrad._dataset.randomness import private_draws
from fgrad.tree.core import describe


def ids_in(row: Any) -> Tensor | None:
    """Its `input_ids`, or else the first of its sequences of integers."""
    if is_numbers(row) or (isinstance(row, np.ndarray) and row.dtype.kind in "iu"):
        row = torch.tensor(row, device="cpu")
    if isinstance(row, Tensor):
        return row if row.ndim and not (row.is_floating_point() or row.dtype == torch.bool) else None
    if isinstance(row, Mapping):
        row = [row["input_ids"]] if "input_ids" in row else list(row.values())
    found = map(ids_in, row if isinstance(row, (tuple, list)) else ())
    return next((ids for ids in found if ids is not None), None)


def is_padding(ids: Tensor, row: Any, tokenizer: Any) -> Tensor:
    """By the row's `attention_mask`, or else by the tokenizer's `pad_token_id`."""
    for part in row if isinstance(row, (tuple, list)) else [row]:
        if isinstance(part, Mapping) and "attention_mask" in part:
            mask = torch.as_tensor(copy.copy(part["attention_mask"]), device=ids.device).flatten()
            if len(mask) == len(ids):
                return mask == 0
    pad = getattr(tokenizer, "pad_token_id", None)
    return torch.zeros_like(ids, dtype=torch.bool) if pad is None else ids == pad


def check_tokenizer(tokenizer: Any) -> None:
    if isinstance(tokenizer, bytes) or not callable(getattr(tokenizer, "decode", None)):
        raise TypeError(f"tokenizer needs a method decode(ids), but is {describe(tokenizer)}.")


def decoded(row: Any, tokenizer: Any) -> str:
    """Without its padding, and without the labels that a loss ignores."""
    if (ids := ids_in(row)) is None:
        return ""
    ids = ids.flatten()
    return str(tokenizer.decode(ids[(ids >= 0) & ~is_padding(ids, row, tokenizer)].tolist()))


def pieces(ids: list[int], tokenizer: Any) -> list[str]:
    """What each token adds to the text. A character of several tokens goes to the last of them."""
    found, start, done = [], 0, 0
    for end in range(1, len(ids) + 1):
        # Alone, a token may lose its leading space.
        before, text = tokenizer.decode(ids[start:done]), tokenizer.decode(ids[start:end])
        if text.endswith("\ufffd") and end < len(ids) and end - done < 4:
            found.append("")
            continue
        found.append(text[len(before) :] if text.startswith(before) else tokenizer.decode(ids[done:end]))
        start, done = done, end
    return found


class Column:
    """An entry for each example, by position. `name` is the argument's."""

    def __init__(self, name: str, source: Any, tokenizer: Any) -> None:
        source = source.dataset if isinstance(source, DataLoader) else source
        is_arguments = isinstance(source, tuple) and any(getattr(part, "ndim", 0) > 1 for part in source)
        is_by_index = isinstance(source, Mapping) and set(source) == set(range(len(source)))
        if (isinstance(source, Mapping) and not is_by_index) or is_arguments:
            source = _Rows(source)
        if not (hasattr(source, "__getitem__") and hasattr(source, "__len__")):
            raise TypeError(
                f"{name} must have an entry for each example, as a list or a dataset has, but is "
                f"{describe(source)}."
            )
        self._name, self._tokenizer, self.size = name, tokenizer, len(source)
        self._entries = getattr(source, "iloc", source)

    def read(self, indices: Sequence[int]) -> list[Any]:
        if indices and not 0 <= min(indices) <= max(indices) < self.size:
            raise ValueError(
                f"{self._name} has {self.size:,} entries, but the indices go from {min(indices):,} to "
                f"{max(indices):,}. Give one for each training example, in the order of the data."
            )
        with private_draws(self._name):
            return [self._value(self._entries[index]) for index in indices]

    def _value(self, entry: Any) -> Any:
        entry = entry.to_dict() if hasattr(entry, "iloc") else entry  # a row of a DataFrame
        if (ids := ids_in(entry)) is not None and self._tokenizer is not None:
            return decoded(entry, self._tokenizer)
        if isinstance(entry, Mapping) and isinstance(entry.get("text"), str):
            return entry["text"]
        if ids is not None and self._name in ("texts", "queries"):
            raise TypeError(f"{self._name} holds token ids. Pass tokenizer=, or a column with the texts.")
        return entry.tolist() if isinstance(entry, (Tensor, np.ndarray, np.generic)) else entry


class _Rows:
    """Of a mapping or a tuple of columns."""

    def __init__(self, columns: Mapping[str, Any] | tuple[Any, ...]) -> None:
        self._columns = dict(columns if isinstance(columns, Mapping) else enumerate(columns))

    def __len__(self) -> int:
        return min(map(len, self._columns.values()), default=0)

    def __getitem__(self, index: int) -> dict[Any, Any]:
        return {name: column[index] for name, column in self._columns.items()}


def data_frame(columns: Mapping[str, Sequence[Any]]) -> Any:
    return importlib.import_module("pandas").DataFrame(columns)
