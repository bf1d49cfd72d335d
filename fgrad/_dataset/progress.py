"""A progress bar that only long work shows."""

from __future__ import annotations

import contextlib
import time
from typing import Any

from fgrad._core.bars import open_bar

QUIET_SECONDS = 2.0


class Progress(contextlib.ExitStack):
    def __init__(self, title: str, total: int | None, is_wanted: bool) -> None:
        super().__init__()
        self._title, self._total, self._is_wanted = title, total, is_wanted
        self._start = time.monotonic()
        self._bar: Any = None

    def reach(self, done: int) -> None:
        if self._bar is not None:
            self._bar.update(done - self._bar.n)
        elif self._is_wanted and done != self._total and time.monotonic() - self._start >= QUIET_SECONDS:
            bar = open_bar(desc=self._title, total=self._total, initial=done, unit=" examples")
            self._bar = self.enter_context(bar)
