"""Which code a trace runs, and what it reads from outside: a clock, a file, the environment."""

from __future__ import annotations

import contextlib
import io
import os
import sys
import time
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from fgrad._objects.parts import is_library
from fgrad.errors import users_line

_CLOCKS = ("time", "perf_counter", "monotonic", "process_time")
_SOURCES: dict[Any, str] = {
    **{getattr(time, name + unit): "the clock" for name in _CLOCKS for unit in ("", "_ns")},
    **dict.fromkeys([open, os.open, os.stat, os.listdir, os.scandir], "a file"),
    os.urandom: "random bytes of the system",
}
_METHODS = {f"datetime.{name}": "the clock" for name in ("now", "utcnow", "today")}
_NAMES = {"read", "readline", "readlines", "now", "utcnow", "today", *(f.__name__ for f in _SOURCES)}
_READS_ENVIRONMENT = type(os.environ).__getitem__.__code__
# What these read does not reach the function's result.
_BYSTANDERS = ("logging", "warnings", "linecache", "fgrad", "torch", "transformers", "peft")


class Observer:
    """A profile function, which sees the calls of this thread alone."""

    def __init__(self, logs: Iterable[list[Any]]) -> None:
        self.appended: dict[int, list[int]] = {id(log): [] for log in logs}  # the indices of new entries
        self.ran: set[int] | None = None  # the ids of code objects, if they could be seen
        self.environment: dict[str, str | None] = {}
        self.source: str | None = None  # of values that no later call can compare

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        other: Any = sys.getprofile()
        if not (other is None or callable(other) or hasattr(other, "enable")):  # it could not be put back
            yield
            return
        ran = self.ran = set()

        def see(frame: FrameType, event: str, function: Any) -> None:
            if event == "call":
                ran.add(id(frame.f_code))
                if frame.f_code is _READS_ENVIRONMENT and _is_for_user(frame):
                    name = frame.f_locals["key"]
                    if isinstance(name, str):
                        self.environment[name] = os.environ.get(name)
            elif event == "c_call":
                name = function.__name__
                if name == "append" and id(function.__self__) in self.appended:
                    self.appended[id(function.__self__)].append(len(function.__self__))
                elif name in _NAMES and (source := _source(function)) and _is_for_user(frame):
                    self.source = f"the code at {users_line()} reads {source}"

        sys.setprofile(see)
        try:
            yield
        finally:
            sys.setprofile(other if callable(other) else None)
            if other is not None and not callable(other):  # cProfile
                other.enable()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For torch's tracer, whose many calls would take twice as long."""
        if self.ran is None:
            yield
            return
        see = sys.getprofile()
        sys.setprofile(None)
        try:
            yield
        finally:
            sys.setprofile(see)


def _source(function: Any) -> str | None:
    owner = function.__self__
    if isinstance(owner, io.IOBase):
        return "a file"
    return _SOURCES.get(function) or _METHODS.get(function.__qualname__)


def _is_for_user(innermost: FrameType) -> bool:
    """Whether the user's code asked for it, and not an import or a logger."""
    has_asked = False
    for frame, _ in traceback.walk_stack(innermost):
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(("importlib", "_frozen_importlib")):
            return False
        if module.startswith("fgrad._staging"):
            break
        if not has_asked and module.partition(".")[0] in _BYSTANDERS and module != "torch.serialization":
            return False
        has_asked = has_asked or not is_library(module)
    return has_asked
