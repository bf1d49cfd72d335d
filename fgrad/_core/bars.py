"""Progress bars, for terminals and notebooks."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from typing import Any


def open_bar(**options: Any) -> Any:
    """A bar of tqdm that leaves nothing behind."""
    # In a notebook without widgets tqdm.auto gives the text bar too, but with a warning.
    tqdm = importlib.import_module("tqdm.auto" if importlib.util.find_spec("ipywidgets") else "tqdm")
    # With None, tqdm shows nothing unless it writes to a terminal, which a notebook's stream is not.
    return tqdm.tqdm(leave=False, disable=False if _is_in_notebook() else None, **options)


def _is_in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
