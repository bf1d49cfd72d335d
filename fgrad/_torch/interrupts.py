"""Keeps Ctrl-C out of the moments in which torch's state is half changed.

An interrupt between popping a transform's level and pushing it back would break torch until the process ends.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in conversions that slow a jitted step
import _thread
import contextlib
import signal
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from fgrad.errors import is_users

_CHANGING_STATE = frozenset(["__enter__", "__exit__", "enter_context"])
_RETRY_SECONDS = 0.002
_MOST_RETRIES = 500


class Shield:
    """While it is entered, an interrupt that falls into a context's entry or exit is raised just after it."""

    def __init__(self) -> None:
        self._previous: Any = None
        self._retry: threading.Timer | None = None
        self._retries = 0

    def __enter__(self) -> None:
        handler = _signal.getsignal(signal.SIGINT)
        is_main = threading.get_ident() == threading.main_thread().ident
        if is_main and callable(handler) and not isinstance(handler, Shield):
            self._previous = handler
            _signal.signal(signal.SIGINT, self)

    def __exit__(self, *error: object) -> None:
        if self._previous is None:
            return
        if self._retry is not None:
            self._retry.cancel()
            self._retry.join()
        current: object = _signal.getsignal(signal.SIGINT)
        if current is self:  # else the user's function has set its own
            _signal.signal(signal.SIGINT, self._previous)
        if self._retry is not None:
            self._retry.cancel()
            self._previous(signal.SIGINT, None)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._retry is not None:
            self._retry.cancel()
        if frame is not None and self._retries < _MOST_RETRIES and _is_changing_state(frame):
            self._retries += 1
            self._retry = threading.Timer(_RETRY_SECONDS, _thread.interrupt_main)
            self._retry.start()
            return
        self._retry, self._retries = None, 0
        self._previous(number, frame)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """An interrupt is raised only at the end."""
    handler, caught = _signal.getsignal(signal.SIGINT), []
    if threading.get_ident() != threading.main_thread().ident or not callable(handler):
        yield
        return
    _signal.signal(signal.SIGINT, lambda *given: caught.append(given))
    try:
        yield
    finally:
        _signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])


def _is_changing_state(innermost: FrameType) -> bool:
    return innermost.f_code.co_name == "redispatch" or any(
        (frame.f_code.co_name in _CHANGING_STATE and not is_users(frame))
        or frame.f_code.co_filename.endswith("grad_mode.py")  # some of these act when they are made
        for frame, _ in traceback.walk_stack(innermost)
    )
