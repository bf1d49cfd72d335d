"""Draws from NumPy and `random`. No mode sees them, but the states of their generators show them."""

from __future__ import annotations

import random
import sys
import threading
from collections.abc import Iterable
from typing import Any

import numpy as np

from fgrad.calls.watcher import running


class Generators:
    """The global generators and those among `objects`, with the states that they have now."""

    def __init__(self, objects: Iterable[Any] = ()) -> None:
        kinds = _kinds()
        self._own = [item for item in objects if issubclass(type(item), kinds)]
        self._states = self._current()
        self._seedings = running.seedings

    def drawn_from(self) -> str | None:
        """The name of one whose state has moved. Another thread, or an import, can move it too."""
        before = {id(generator): state for generator, state in self._states}
        for generator, state in self._current():
            if not _are_equal(state, before.get(id(generator))):
                return _name(generator)
        return "a generator that it seeds from the system" if running.seedings != self._seedings else None

    def rewind(self) -> None:
        """Take the draws back, unless there is another thread, which may have got some of them."""
        for generator, state in self._states if threading.active_count() == 1 else ():
            if generator is random or isinstance(generator, random.Random):
                generator.setstate(state)
            elif hasattr(generator, "set_state"):
                generator.set_state(state)
            else:
                getattr(generator, "bit_generator", generator).state = state

    def _current(self) -> list[tuple[Any, Any]]:
        shared = [random, *filter(None, [sys.modules.get("numpy.random")])]
        seeded = (item for item in self._own if not isinstance(item, random.SystemRandom))
        return [(generator, _state(generator)) for generator in (*shared, *seeded)]


def _kinds() -> tuple[type, ...]:
    # `np.random` is slow to load, and its generators cannot exist before it has.
    if "numpy.random" not in sys.modules:
        return (random.Random,)
    return random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator


def _state(generator: Any) -> Any:
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    if hasattr(generator, "get_state"):  # it also holds a spare normal value
        return generator.get_state(legacy=False)
    return getattr(generator, "bit_generator", generator).state


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return all(_are_equal(value, second.get(name)) for name, value in first.items())
    return first.tobytes() == second.tobytes() if isinstance(first, np.ndarray) else bool(first == second)


def _name(generator: Any) -> str:
    if generator is random:
        return "Python's `random`"
    if generator is sys.modules.get("numpy.random"):
        return "NumPy's global generator"
    return f"a {'random' if isinstance(generator, random.Random) else 'NumPy'} `{type(generator).__name__}`"
