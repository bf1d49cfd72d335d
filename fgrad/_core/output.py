"""What `debug.print` writes, held back until it is known that the run counts."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import NamedTuple


class Line(NamedTuple):
    text: str | None  # None only marks that a loop which may print was reached
    template: str  # in a trace, no two prints have the same


class _Output(threading.local):
    held: list[Line] | None = None
    is_muted = False
    prints = 0  # since the trace began


output = _Output()


def emit(line: Line) -> None:
    if output.is_muted:
        return
    if output.held is not None:
        output.held.append(line)
    elif line.text is not None:
        print(line.text, flush=True)


class Held:
    """Gives the list of the lines of a run. Those still in it at the end come out, also after an error."""

    def __enter__(self) -> list[Line]:
        self._lines: list[Line] = []
        self._outer, output.held = output.held, self._lines
        return self._lines

    def __exit__(self, *error: object) -> None:
        output.held = self._outer
        for line in self._lines:
            emit(line)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """For code that repeats a run which has counted. A trace of it gets no prints either."""
    before, output.is_muted = output.is_muted, True
    try:
        yield
    finally:
        output.is_muted = before


@contextlib.contextmanager
def unheard() -> Iterator[list[Line]]:
    """For a trace: it gets every print, but the lines only go into the list."""
    before = output.held, output.is_muted, output.prints
    output.held, output.is_muted, output.prints = [], False, 0
    try:
        yield output.held
    finally:
        output.held, output.is_muted, output.prints = before
