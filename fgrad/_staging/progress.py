"""The stage of a long compilation, and the time so far."""

from __future__ import annotations

import threading
import time

from fgrad._core.bars import open_bar

QUIET_SECONDS = 2.0
_TICK = 0.2  # seconds


class Stages:
    """A thread draws the line, since the compiler reports nothing within a stage."""

    def __init__(self, operations: int) -> None:
        self.now = "starting"
        self._title = f"jit is compiling {operations:,} operations"
        self._start, self._ended = time.monotonic(), threading.Event()
        self._thread = threading.Thread(target=self._show, daemon=True)

    def __enter__(self) -> Stages:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._ended.set()
        self._thread.join()

    def _show(self) -> None:
        if self._ended.wait(QUIET_SECONDS):
            return
        with open_bar(desc=self._text(), bar_format="{desc}") as bar:
            while not self._ended.wait(_TICK):
                bar.set_description_str(self._text())

    def _text(self) -> str:
        return f"{self._title}: {self.now} [{time.monotonic() - self._start:.0f} s]"
