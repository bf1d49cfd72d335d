"""Tables in text and HTML, and phrases for error messages."""

import difflib
import html
import itertools
import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

_LONGEST_CELL = 300
# No colours but a half-transparent rule, so that it suits light and dark themes.
_CELL = "text-align:left;padding:2px 14px 2px 0;white-space:pre-wrap"
_RULE = "border-bottom:1px solid rgba(128,128,128,.6)"


@dataclass(frozen=True, repr=False)
class Table:
    """Lines of text around aligned columns.

    Past `limit` rows, a table of names or paths folds its repeated blocks. If it is still too long, one line
    stands for the rows in the middle.
    """

    title: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    footer: str = ""
    limit: int = 20

    def __repr__(self) -> str:
        lines = []
        if self.rows:
            head, gap, tail = self._shown()
            shown = [self.header, *head, *tail]
            widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
            lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in shown]
            lines.insert(1 + len(head), gap)
        return "\n".join(filter(None, [self.title, *lines, self.footer]))

    def _repr_html_(self) -> str:
        body = ""
        if self.rows:
            head, gap, tail = self._shown()
            between = f'<tr><td colspan="{len(self.header)}" style="{_CELL};opacity:.7">{gap}</td></tr>'
            body = (
                '<table style="border-collapse:collapse;margin:4px 0;font:inherit;color:inherit">'
                f"<thead>{_html_row(self.header, 'th', f'{_CELL};{_RULE}')}</thead><tbody>"
                f"{''.join(map(_html_row, head))}{between if gap else ''}{''.join(map(_html_row, tail))}"
                "</tbody></table>"
            )
        title, footer = (
            "".join(f"<div>{html.escape(line)}</div>" for line in text.splitlines())
            for text in (self.title, self.footer)
        )
        return html_block(f"{title}{body}{footer}")

    def _shown(self) -> tuple[list[list[str]], str, list[list[str]]]:
        folds = len(self.rows) > self.limit and self.header[0] in ("name", "path")
        rows = _folded(self.rows) if folds else self.rows
        hidden, first = max(len(rows) - self.limit, 0), (self.limit + 1) // 2
        head, tail = (
            [list(map(_cell, row)) for row in part] for part in (rows[:first], rows[first + hidden :])
        )
        return head, f"... {hidden:,} more" if hidden else "", tail


class Shown:
    """Prints as its table, in a terminal and in a notebook."""

    def _table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return repr(self._table())

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()


def html_block(content: str) -> str:
    """The classes stop Jupyter from typesetting what stands between dollar signs."""
    return f'<div class="tex2jax_ignore mathjax_ignore" style="font-family:monospace">{content}</div>'


def _folded(rows: Sequence[Sequence[str]]) -> list[Sequence[str]]:
    """Rows that differ only in a number of their dotted names become one, as in `h.{0..5}.bias`."""
    split = [(row[0].split("."), tuple(row[1:])) for row in rows]
    for place in reversed(range(max(len(name) for name, _ in split))):
        groups: dict[Hashable, list[int]] = {}
        for n, (name, cells) in enumerate(split):
            is_number = place < len(name) and re.fullmatch(r"0|[1-9][0-9]{0,8}", name[place])
            groups.setdefault((*name[:place], *name[place + 1 :], cells) if is_number else n, []).append(n)
        for first, *others in groups.values():
            if others:
                split[first][0][place] = _braced(sorted({int(split[n][0][place]) for n in (first, *others)}))
        split = [split[first] for first, *_ in groups.values()]
    return [(".".join(name), *cells) for name, cells in split]


def _braced(numbers: list[int]) -> str:
    """In the notation of a shell: `{0..5}`, `{0..8..2}`, `{0,3,4}`."""
    steps = {b - a for a, b in itertools.pairwise(numbers)}
    if len(numbers) > 2 and len(steps) == 1:
        return f"{{{numbers[0]}..{numbers[-1]}{'' if steps == {1} else f'..{min(steps)}'}}}"
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda x: x[1] - x[0])]
    parts = (f"{run[0]}..{run[-1]}" if len(run) > 2 else ",".join(map(str, run)) for run in runs)
    return f"{{{','.join(parts)}}}"


def printable(text: str) -> str:
    """With line breaks and control characters spelled out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _cell(text: str) -> str:
    text, half = printable(text), _LONGEST_CELL // 2
    return text if len(text) <= _LONGEST_CELL else f"{text[: half - 3]}...{text[-half:]}"


def _html_row(cells: Sequence[str], tag: str = "td", style: str = _CELL) -> str:
    return "<tr>" + "".join(f'<{tag} style="{style}">{html.escape(cell)}</{tag}>' for cell in cells) + "</tr>"


def suggest(name: str, candidates: Iterable[str]) -> str:
    """' Did you mean "x"?' for the candidate closest to `name`, or '' if none is close."""
    closest = difflib.get_close_matches(name, list(candidates), n=1)
    return f' Did you mean "{closest[0]}"?' if closest else ""


def counted(count: int, noun: str) -> str:
    """'1 tensor', '1,200 tensors'."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def quoted(names: Sequence[str], limit: int = 5) -> str:
    """'"a", "b" and 3 more'."""
    shown = ", ".join(f'"{printable(name)}"' for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def place(path: str) -> str:
    """A path as it reads after the word 'at'."""
    return f'"{path}"' if path else "the root"
