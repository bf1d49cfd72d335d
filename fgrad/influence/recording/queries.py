"""Queries in any form, brought to the form of the training batches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from fgrad._batching.batch import Axes
from fgrad._dataset.forms import is_dataset
from fgrad._dataset.loaders import OrderedLoader, plain_loader
from fgrad.errors import is_out_of_memory, summary
from fgrad.influence.recording.batches import Batch, arguments, layout_of
from fgrad.influence.recording.order import Collate, fresh, undone
from fgrad.tree.core import describe
from fgrad.tree.nodes import open_node

_ARRAYS = (Tensor, np.ndarray)
_FORMS = "Pass a batch, a list of examples, a Dataset or a DataLoader."


def each_query(queries: Any, collate: Collate | None, in_axes: Axes = 0) -> list[Any]:
    """One batch of size 1 for each query."""
    if isinstance(queries, DataLoader):
        found = _of_loader(plain_loader(queries, "queries"), in_axes)
    elif isinstance(queries, Iterator) and not isinstance(queries, IterableDataset):
        raise TypeError(f"queries is {describe(queries)}, which reading would use up. {_FORMS}")
    elif is_dataset(queries) or _is_rows(queries, may_pad=collate not in (None, default_collate)):
        found = _collated(queries, None, collate or default_collate, _refuse_lost_labels)
    elif _is_columns(queries):
        if len({len(column) for column in queries.values()}) > 1:
            lengths = {name: len(column) for name, column in queries.items()}
            raise ValueError(f"The columns of queries differ in length: {lengths}. {_FORMS}")
        rows = [dict(zip(queries, row, strict=True)) for row in zip(*queries.values(), strict=True)]
        found = _collated(rows, None, collate or default_collate, _refuse_lost_labels)
    elif isinstance(queries, _ARRAYS) or (queries is not None and open_node(queries)):
        found = _split(queries, in_axes)
    else:
        raise TypeError(f"queries is {describe(queries)}. {_FORMS}")
    if not found:
        raise ValueError("queries is empty. Pass at least one example.")
    return found


def _is_rows(queries: Any, may_pad: bool) -> bool:
    """A list with a tensor holds the loss's arguments, unless all are sequences of different lengths."""
    if not isinstance(queries, list):
        return False
    arrays = [entry for entry in queries if isinstance(entry, _ARRAYS)]
    is_ragged = len({a.shape[:1] for a in arrays}) > 1 and len({(a.shape[1:], a.dtype) for a in arrays}) == 1
    return not arrays or (may_pad and is_ragged and len(arrays) == len(queries))


def _is_columns(queries: Any) -> bool:
    """As a slice of a Hugging Face dataset is. In the torch format, only its ragged columns are lists."""
    if not isinstance(queries, Mapping) or not all(isinstance(c, (list, *_ARRAYS)) for c in queries.values()):
        return False
    lists = [column for column in queries.values() if isinstance(column, list)]
    return len(lists) == len(queries) or any(column and isinstance(column[0], _ARRAYS) for column in lists)


def _split(value: Any, in_axes: Axes) -> list[Any]:
    layout = layout_of(value, in_axes, "queries")
    has_scalar = any(isinstance(a, int) or getattr(a, "ndim", 1) == 0 for a in arguments(value))
    if has_scalar and len(layout.rows) == 1 and isinstance(in_axes, int):
        raise ValueError(
            "queries looks like one example, since it has a scalar in place of a row for each query. Put it "
            "in a list, or give the scalar None in in_axes."
        )
    batch = Batch(value, torch.arange(layout.size), in_axes)
    return [batch.value([row]) for row in range(layout.size)]


def _of_loader(loader: DataLoader[Any], in_axes: Axes) -> list[Any]:
    dataset, collate, keys = loader.dataset, loader.collate_fn, None
    if not isinstance(dataset, IterableDataset):
        ordered = OrderedLoader(loader, "queries", in_axes, None)
        if (sampling := ordered.sampling) is not None:
            keys = sampling.indices(range(sampling.size))
            if ordered.reader.takes_lists:
                return _seeded(lambda: (collate(dataset[[key]]) for key in keys), dataset, collate)
    if loader.batch_sampler is not None:
        return _collated(dataset, keys, collate)
    batches = _seeded(lambda: map(collate, _items(dataset, None)), dataset, collate)
    return [query for batch in batches for query in _split(batch, in_axes)]


def _items(dataset: Any, keys: Iterable[int] | None) -> Iterator[Any]:
    if isinstance(dataset, IterableDataset):
        return map(fresh, dataset)
    return (fresh(dataset[key]) for key in (range(len(dataset)) if keys is None else keys))


def _refuse_lost_labels(number: int, item: Any, batch: Any) -> None:
    """A collator for language models takes the tokens as labels, whatever labels a row has."""
    if (
        not all(isinstance(part, Mapping) and "labels" in part for part in (item, batch))
        or "input_ids" not in item
    ):
        return
    own, tokens, made = (
        torch.as_tensor(x).flatten() for x in (item["labels"], item["input_ids"], batch["labels"])
    )
    if (
        len(own) == len(tokens)
        and _contains(tokens, counted := made[made != -100])
        and not _contains(own, counted)
    ):
        raise ValueError(
            f"Query {number} has labels of its own, which the collator would replace by its tokens. To keep "
            "yours, pass DataLoader(queries, collate_fn=DataCollatorForSeq2Seq(tokenizer))."
        )


def _contains(whole: Tensor, part: Tensor) -> bool:
    """In order, but perhaps with gaps."""
    remaining = iter(whole.tolist())
    return all(value in remaining for value in part.tolist())


def _collated(
    dataset: Any, keys: Iterable[int] | None, collate: Collate, check: Callable[..., None] | None = None
) -> list[Any]:
    def alone(number: int, item: Any) -> Any:
        try:
            batch = collate([fresh(item)])
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise ValueError(
                f"The collate function fails on query {number}, {describe(item)} ({summary(error)}). "
                "Each query must be like an example of the training dataset."
            ) from error
        if check:
            check(number, item, batch)
        return batch

    return _seeded(lambda: itertools.starmap(alone, enumerate(_items(dataset, keys))), dataset, collate)


def _seeded(read: Callable[[], Iterator[Any]], dataset: Any, collate: Any) -> list[Any]:
    """All that `read` gives, with the same draws in any process, and none from the user's generators."""
    roots = [collate] if isinstance(dataset, list) else [collate, dataset]
    with undone(*roots):
        next(read(), None)  # it may make its generator on first use
        with undone(*roots) as saved:
            saved.seed(0)
            return list(map(fresh, read()))
