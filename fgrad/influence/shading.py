"""`TokenScores`: texts with a score for each token, and how they show themselves."""

from __future__ import annotations

import copy
import html
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgrad.influence.ranking import clipped
from fgrad.influence.splitting import Of, Split
from fgrad.influence.texts import data_frame, decoded, is_padding, pieces
from fgrad.tree.display import Table, html_block, printable

# For positive and negative scores, as in `fgrad.plot`.
_HELPS, _HARMS = "43,123,214", "232,112,42"
_WIDTH, _MOST_LINES, _MOST_TEXTS, _STRONGEST = 110, 40, 50, 4


class _Text(NamedTuple):
    example: int  # its index
    score: float
    tokens: list[str]
    values: Tensor
    starts: list[int]  # of each sequence, such as a decoder's
    source: str  # the training example's text

    @property
    def rest(self) -> float:
        return self.score - float(self.values.sum())

    def shown(self) -> Iterator[tuple[str, float | None]]:
        """Tokens that are parts of one character are joined, and None stands between sequences."""
        total = 0.0
        for place, (token, value) in enumerate(zip(self.tokens, self.values.tolist(), strict=True)):
            if place in self.starts[1:]:
                yield " → ", None
            total += value
            if token or place + 1 in (*self.starts, len(self.tokens)):
                yield token, total
                total = 0.0


class TokenScores:
    """Scores split over tokens, for Q queries with k examples each, made by :meth:`Fitted.scores_by_token`.

    A notebook shows the texts shaded, blue for positive and orange for negative. A terminal lists their
    strongest tokens. Index the result to see one query or several. All its tensors are on the CPU.

    >>> import types
    >>> ids = torch.tensor([[0, 1], [2, 2]])
    >>> fitted = fgrad.influence.fit(lambda w, x: w[x].sum(), torch.ones(3, 1), ids, method="dot")
    >>> letters = types.SimpleNamespace(decode=lambda ids: "".join("abc"[n] for n in ids))
    >>> fitted.scores_by_token(torch.tensor([[1, 2, 1]]), [0], letters)
    query 0: bcb
    index  score  rest  strongest tokens
    0      +2     +0    'b' +2

    Attributes:
        tokens: `tokens[q][j]` is the list of strings of example `j` of query `q`. Padding is left out, and a
            decoder's tokens follow the encoder's.
        values: `values[q][j]` is a tensor with a score for each of those tokens.
        indices: The training indices of the examples, `(Q, k)`.
        scores: Their whole scores, `(Q, k)`.
        rest: The part of each score that belongs to no token, `(Q, k)`. `scores_by_token` lists its causes.
    """

    def __init__(
        self, splits: list[list[Split]], indices: Tensor, tokenizer: Any, of: Of, dtype: torch.dtype
    ) -> None:
        self._of, self._dtype = of, dtype
        self._queries = [decoded(row[0].query, tokenizer) for row in splits]
        rows = zip(splits, indices.expand(len(splits), -1).tolist(), strict=True)
        self._hold(
            {
                query: [_text(split, index, tokenizer, of) for split, index in zip(*row, strict=True)]
                for query, row in enumerate(rows)
            }
        )

    def _hold(self, texts: dict[int, list[_Text]]) -> None:
        def matrix(name: str, dtype: torch.dtype) -> Tensor:
            entries = [[getattr(text, name) for text in row] for row in texts.values()]
            return torch.tensor(entries, dtype=dtype, device="cpu")

        self._texts = texts
        self.tokens = [[text.tokens for text in row] for row in texts.values()]
        self.values = [[text.values.to(self._dtype) for text in row] for row in texts.values()]
        self.indices = matrix("example", torch.int64)
        self.scores, self.rest = matrix("score", self._dtype), matrix("rest", self._dtype)

    def to_pandas(self) -> Any:
        """Convert the scores to pandas.

        >>> import types
        >>> ids = torch.tensor([[0, 1], [2, 2]])
        >>> fitted = fgrad.influence.fit(lambda w, x: w[x].sum(), torch.ones(3, 1), ids, method="dot")
        >>> letters = types.SimpleNamespace(decode=lambda ids: "".join("abc"[n] for n in ids))
        >>> fitted.scores_by_token(torch.tensor([[1, 2, 1]]), [0], letters).to_pandas()
           query  rank  index  position token  score
        0      0     1      0         0     a    0.0
        1      0     1      0         1     b    2.0

        Returns:
            A `DataFrame` with a row for each token of each pair of a query and a training example.
        """
        rows = [
            (query, rank, text.example, position, *pair)
            for query, row in self._texts.items()
            for rank, text in enumerate(row, 1)
            for position, pair in enumerate(zip(text.tokens, text.values.tolist(), strict=True))
        ]
        names = "query", "rank", "index", "position", "token", "score"
        return data_frame({name: [row[n] for row in rows] for n, name in enumerate(names)})

    def __getitem__(self, queries: int | slice) -> TokenScores:
        chosen, other = list(self._texts)[queries], copy.copy(self)
        other._hold({n: self._texts[n] for n in (chosen if isinstance(chosen, list) else [chosen])})
        return other

    def __repr__(self) -> str:
        shown, note = self._shown(_MOST_LINES // (self.scores.shape[-1] + 3))
        header = ["index", "score", "rest", f"strongest tokens{' of the query' * (self._of == 'query')}"]
        tables = [
            Table(self._title(query, _WIDTH), header, list(map(_row, row)), limit=_MOST_LINES - 3)
            for query, row in shown
        ]
        return "\n\n".join([*map(repr, tables), *note])

    def _repr_html_(self) -> str:
        shown, note = self._shown(_MOST_TEXTS // max(self.scores.shape[-1], 1))
        parts = []
        for query, row in shown:
            largest = max([abs(value or 0) for text in row for _, value in text.shown()], default=0.0)
            title = html.escape(self._title(query, 300))
            parts.append(f'<div style="margin-top:10px"><b>{title}</b></div>')
            for text in row:
                source = f": {clipped(text.source, 300)}" * (self._of == "query")
                caption = f"#{text.example}, score {text.score:+.3g}, rest {text.rest:+.2g}{source}"
                spans = "".join(_span(token, value, largest) for token, value in text.shown())
                parts.append(
                    f'<div style="margin-top:4px;opacity:.7">{html.escape(caption)}</div>'
                    f'<div style="white-space:pre-wrap;line-height:1.6">{spans}</div>'
                )
        return html_block("".join(parts) + "".join(f"<div>{line}</div>" for line in note))

    def _shown(self, count: int) -> tuple[list[tuple[int, list[_Text]]], list[str]]:
        shown = list(self._texts.items())[: max(count, 1)]
        hidden = len(self._texts) - len(shown)
        return shown, [f"... and {hidden:,} more. Index this by query, or use .to_pandas()."] * bool(hidden)

    def _title(self, query: int, width: int) -> str:
        text = self._queries[query]
        return clipped(f"query {query}: {text}" if text else f"query {query}", width)


def _text(split: Split, index: int, tokenizer: Any, of: Of) -> _Text:
    """Padding is left out, unless it has a share."""
    tokens: list[str] = []
    values, starts = [], []
    for number, (ids, shares) in enumerate(zip(split.texts, split.shares, strict=True)):
        row = None if number else split.query if of == "query" else split.example
        is_kept = (shares != 0) | ~is_padding(ids, row, tokenizer)
        starts.append(len(tokens))
        tokens += pieces(ids[is_kept].tolist(), tokenizer)
        values.append(shares[is_kept])
    return _Text(index, split.score, tokens, torch.cat(values), starts, decoded(split.example, tokenizer))


def _row(text: _Text) -> list[str]:
    scored = sorted(((token, value) for token, value in text.shown() if value), key=lambda x: -abs(x[1]))
    strongest = "  ".join(f"'{clipped(token, 20)}' {value:+.3g}" for token, value in scored[:_STRONGEST])
    return [str(text.example), f"{text.score:+.3g}", f"{text.rest:+.2g}", strongest]


def _span(token: str, value: float | None, largest: float) -> str:
    text = html.escape("↵\n".join(map(printable, token.split("\n"))))
    if not value:
        return text
    color = f"rgba({_HELPS if value > 0 else _HARMS},{0.75 * abs(value) / largest:.2f})"
    return f'<span title="{value:+.3g}" style="background:{color}">{text}</span>'
