"""The results of `top_k` as tables."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fgrad._dataset.forms import is_numbers
from fgrad.influence.texts import Column, check_tokenizer, data_frame, ids_in
from fgrad.tree.display import Table, counted, printable

_OWN = ("query", "query_text", "rank", "index", "score", "text")
# Lines and characters: in a terminal, and in a notebook, which scrolls and wraps.
_SCREEN, _PAGE = (40, 110), (200, 300)
_MOST_RANKS = 6  # in an overview


def overview(values: Tensor, indices: Tensor) -> Table:
    """A row for each query."""
    (count, k), shown = values.shape, min(values.shape[1], _MOST_RANKS)
    more = ["..."] * (k > shown)
    pairs = zip(values[:, :shown].tolist(), indices[:, :shown].tolist(), strict=True)
    rows = [
        [str(query), *(f"#{index} {value:+.3g}" for value, index in zip(*pair, strict=True)), *more]
        for query, pair in enumerate(pairs)
    ]
    header = ["query", *(f"rank {n + 1}" for n in range(shown)), *more]
    return Table(f"TopK(values, indices), both of shape ({count}, {k})", header, rows, limit=10)


def clipped(text: str, width: int) -> str:
    """A prompt often starts as all others do, so both ends stay."""
    text, half = printable(text), (width - 5) // 2
    return text if len(text) <= width else f"{text[:half]} ... {text[-half:]}"


class Ranking:
    """A table of each query's top training examples with their texts, made by :meth:`TopK.table`.

    It prints as many queries as fit on a screen, and shortens long texts. `ranking[q]` shows one query, and a
    slice shows several.

    >>> top = fgrad.influence.TopK(torch.tensor([[7.0], [-0.5]]), torch.tensor([[1], [0]]))
    >>> top.table(["red", "blue"])[1]
    query 1
    rank  index  score  text
    1     0      -0.5   red
    """

    def __init__(
        self,
        values: Tensor,
        indices: Tensor,
        texts: Any,
        queries: Any,
        tokenizer: Any,
        columns: Mapping[str, Any],
    ) -> None:
        if tokenizer is not None:
            check_tokenizer(tokenizer)
            if texts is None and queries is None and not columns:
                raise TypeError("The tokenizer has nothing to decode. Pass the training data as texts.")
        if taken := [name for name in columns if name in _OWN]:
            raise TypeError(f'The table has a column "{taken[0]}" of its own. Choose another name.')
        self._asked = _asked(queries, len(values), tokenizer)
        given = {name: Column(name, source, tokenizer) for name, source in columns.items()}
        given |= {} if texts is None else {"text": Column("texts", texts, tokenizer)}
        self._header = ["rank", "index", "score", *given]
        self._rows = {
            query: list(
                zip(range(1, len(own) + 1), own, scores, *(c.read(own) for c in given.values()), strict=True)
            )
            for query, (own, scores) in enumerate(zip(indices.tolist(), values.tolist(), strict=True))
        }

    def to_pandas(self) -> Any:
        """Convert the table to pandas, with all queries and whole texts.

        >>> top = fgrad.influence.TopK(torch.tensor([[7.0, 5.0]]), torch.tensor([[1, 0]]))
        >>> top.table(["red", "blue"]).to_pandas()
           query  rank  index  score  text
        0      0     1      1    7.0  blue
        1      0     2      0    5.0   red

        Returns:
            A `DataFrame` with a row for each query and rank. Its columns are `query`, `query_text` if the
            queries were given, `rank`, `index`, `score`, any of your own, and `text`.
        """
        queries = [query for query, rows in self._rows.items() for _ in rows]
        rows = [row for own in self._rows.values() for row in own]
        asked = {"query_text": [self._asked[query] for query in queries]} if self._asked else {}
        columns = {name: [row[n] for row in rows] for n, name in enumerate(self._header)}
        return data_frame({"query": queries, **asked, **columns})

    def __getitem__(self, queries: int | slice) -> Ranking:
        chosen, other = list(self._rows)[queries], copy.copy(self)
        other._rows = {n: self._rows[n] for n in (chosen if isinstance(chosen, list) else [chosen])}
        return other

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self._tables(*_SCREEN)))

    def _repr_html_(self) -> str:
        return "<br>".join(table._repr_html_() for table in self._tables(*_PAGE))

    def _tables(self, lines: int, width: int) -> list[Table]:
        k = max(map(len, self._rows.values()), default=0)
        shown = list(self._rows)[: max(lines // (k + 3), 1)]
        tables = []
        for query in shown:
            title = f"query {query}" + (f": {self._asked[query]}" if self._asked else "")
            rows = [
                [str(rank), str(index), f"{score:+.3g}", *_fitted(list(map(str, rest)), width - 26)]
                for rank, index, score, *rest in self._rows[query]
            ]
            tables.append(Table(clipped(title, width), self._header, rows, limit=lines - 3))
        if hidden := len(self._rows) - len(shown):
            tables.append(Table(f"... and {hidden:,} more. Index the table by query, or use .to_pandas()."))
        return tables


def _fitted(cells: list[str], width: int) -> list[str]:
    """The last cell, which is the text, gets the room that the others leave."""
    others = [clipped(cell, max(width // len(cells), 12)) for cell in cells[:-1]]
    left = width - sum(len(cell) + 2 for cell in others)
    return others + [clipped(cell, max(left, 20)) for cell in cells[-1:]]


def _asked(queries: Any, count: int, tokenizer: Any) -> list[Any]:
    if queries is None:
        return []
    is_one = isinstance(queries, str) or (count == 1 and _is_one_row(queries))
    column = Column("queries", [queries] if is_one else queries, tokenizer)
    if column.size != count:
        raise ValueError(
            f"The results have {counted(count, 'row')}, but queries has {column.size:,} entries. Give one "
            "for each row."
        )
    return column.read(range(count))


def _is_one_row(queries: Any) -> bool:
    """As `dataset[0]` is, while a batch has a further axis."""
    if isinstance(queries, list) and not is_numbers(queries):
        return False
    ids = ids_in(queries)
    return ids is not None and ids.ndim == 1
