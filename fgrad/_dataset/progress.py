"""A progress bar that only long work shows."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import sys
import time
from typing import Any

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
            # In a notebook without widgets tqdm.auto gives the text bar too, but with a warning.
            tqdm = importlib.import_module("tqdm.auto" if importlib.util.find_spec("ipywidgets") else "tqdm")
            # With None, tqdm shows nothing unless it writes to a terminal, which a notebook's stream is not.
            disable = False if _is_in_notebook() else None
            self._bar = self.enter_context(
                tqdm.tqdm(
                    desc=self._title,
                    total=self._total,
                    initial=done,
                    unit=" examples",
                    leave=False,
                    disable=disable,
                )
            )


def _is_in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
