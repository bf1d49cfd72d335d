"""Measuring the memory of a computation, on any device and whatever other threads do."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from fgrad import _torch
from fgrad._dataset.room import SMALLER_EXAMPLES, Room
from fgrad._factors.memory import TooLargeError
from fgrad._torch import dispatch
from fgrad._torch.calls import Args, Kwargs, operands, tensors_in
from fgrad.errors import relays, tolerating


class Peak:
    """Of the tensors that `run` makes: the `most` bytes at one time, and their `total`.

    It stops before they outgrow the room, since a container's limit would kill the process. If `run` fails,
    the figures are of what came before.
    """

    def __init__(self, run: Callable[[], object], room: Room) -> None:
        self.most = self.total = self._now = 0
        self._room, self._live = room, dict[int, Any]()
        with tolerating(), dispatch.Dispatching(self._dispatch):
            run()
        self._live.clear()

    @relays
    def _dispatch(self, operator: Any, args: Args, kwargs: Kwargs) -> Any:
        result = operator(*args, **kwargs)
        given = set(map(_torch.storage_key, operands(args, kwargs)))
        for tensor in filter(dispatch.is_strided, tensors_in([result])):
            if (key := _torch.storage_key(tensor)) not in given and key not in self._live:
                self._note(key, tensor.untyped_storage())
        return result

    def _note(self, key: int, storage: Any) -> None:
        size = storage.nbytes()

        def freed(_: object) -> None:
            self._now -= size
            self._live.pop(key, None)

        self._live[key] = weakref.ref(storage, freed)
        self._now, self.total = self._now + size, self.total + size
        self.most = max(self.most, self._now)
        if not self._room.has(self._now):
            raise TooLargeError(
                f"The gradient of one example needs more than the {self._room.free / 1e9:,.1f} GB that are "
                f"free on {self._room.device}. {SMALLER_EXAMPLES}"
            )
