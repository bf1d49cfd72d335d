"""The memory that batches and queries may take, and starting a call again when it runs out."""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
import math
import socket
import threading
import traceback
import uuid
import weakref
from collections.abc import Callable
from typing import Literal, TypeVar

import torch

from fgrad._dataset import group as groups
from fgrad._dataset.group import Group
from fgrad._factors import memory, pages
from fgrad.errors import summary

T = TypeVar("T")
Use = Literal["batch", "queries"]

SMALLER_EXAMPLES = (
    "Select fewer parameters, or only those of the last layers. Or shorten the examples, or turn on the "
    "model's activation checkpoints."
)
SMALLER_BATCHES = "The examples of a batch interact in this loss, so fgrad cannot cut it."

_UNKNOWN_BYTES = 2**36  # for a device that does not tell what is free, where only halving helps
_NEGLIGIBLE_BYTES = 2**24  # which are granted without a look


class _Attempt(threading.local):
    held: dict[tuple[str, Use], int] | None = None  # by the room's name: the bytes of half of what is in use
    advice: str | None = None  # for when nothing is left to halve


class _Caps(dict[Use, float]):
    """The most bytes for each use, as running out has shown."""


_attempt = _Attempt()
_caps = weakref.WeakValueDictionary[str, _Caps]()  # by the name that all ranks have for a room


class Room:
    """What one fit knows of a device's memory. Ranks that have agreed give the same answers."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.is_agreed = device, False
        self._name, self._caps = uuid.uuid4().hex, _Caps(batch=math.inf, queries=math.inf)

    @functools.cached_property
    def free(self) -> int:
        return _UNKNOWN_BYTES if (free := memory.available(self.device)) is None else free

    def look_again(self) -> None:
        if not self.is_agreed:
            vars(self).pop("free", None)

    def as_it_is(self) -> Room:
        """A view that keeps to the free memory of its first look, while passes look again."""
        return copy.copy(self)

    def agree(self, group: Group) -> None:
        """All ranks call this together. Those on one device share its memory."""
        self.is_agreed = False
        self.look_again()
        if group.size > 1:
            own = self._name, (socket.gethostname(), str(self.device)), self.free
            names, places, frees = zip(*group.gather(own), strict=True)
            self.free = min(free // places.count(place) for place, free in zip(places, frees, strict=True))
            self.is_agreed, self._name, _caps[names[0]] = True, names[0], self._caps

    def has(self, size: float) -> bool:
        return size <= _NEGLIGIBLE_BYTES or size <= self.free

    def granted(self, use: Use, wanted: float, share: float) -> float:
        """Of the bytes that are wanted, at most this share of what is free."""
        wanted = min(wanted, self._caps[use])
        return wanted if wanted <= _NEGLIGIBLE_BYTES else min(wanted, share * self.free)

    def hold(self, use: Use, count: int, bytes_each: int, least: int = 1) -> None:
        """Note that so many examples are in use. No fewer than `least` will do."""
        if _attempt.held is not None:
            _caps[self._name] = self._caps
            _attempt.held[self._name, use] = max(count // 2, least) * bytes_each * (count > least)


def advise(advice: str) -> None:
    """What to tell the user if the present call cannot be made to fit."""
    _attempt.advice = advice


def halving(call: Callable[[], T]) -> T:
    """`call()`. Whenever memory runs out, the largest thing that it holds is halved, and it starts again."""
    if _attempt.held is not None:
        return call()
    with groups.retrying() as group, contextlib.ExitStack() as stack:
        stack.callback(vars(_attempt).clear)
        undoing = stack.enter_context(contextlib.ExitStack())  # a call that fails anyway teaches nothing
        while True:
            _attempt.held, _attempt.advice = {}, None
            try:
                result = call()
                group().barrier()  # another rank may yet run out
                undoing.pop_all()
                return result
            except Exception as error:
                if not groups.is_retried(error):
                    raise
                traceback.clear_frames(error.__traceback__)
                gc.collect()
                pages.release()
                _halve(group(), error, undoing)


def _halve(group: Group, error: Exception, undoing: contextlib.ExitStack) -> None:
    largest = max(((half, key) for key, half in (_attempt.held or {}).items()), default=(0, None))
    for (half, key), reason in group.ran_out(error, (largest, summary(error))):
        if half and key and (caps := _caps.get(key[0])):
            undoing.callback(caps.update, dict(caps))
            caps[key[1]] = min(caps[key[1]], half)
        elif not half and _attempt.advice is None:
            raise error
        elif not half:
            raise memory.TooLargeError(f"Memory ran out. {_attempt.advice} ({reason})") from error
