"""Reading and setting the state of a generator of torch, NumPy or `random`.

The modules `random` and `numpy.random` stand for their global generators.
"""

from __future__ import annotations

import ctypes
import gc
import pickle
import random
import sys
import types
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fgrad import _torch
from fgrad._objects.parts import is_library

_last: dict[Any, tuple[list[Any], bytes]] = {}


def python_kinds() -> tuple[type, ...]:
    """The classes of NumPy and `random` that hold a state."""
    # `np.random` is slow to load, and its generators cannot exist before it has.
    if "numpy.random" not in sys.modules:
        return (random.Random,)
    numpy = np.random
    return random.Random, numpy.Generator, numpy.RandomState, numpy.BitGenerator, numpy.SeedSequence


def is_generator(item: object) -> bool:
    """Of those that can be drawn from."""
    if isinstance(item, (torch.Generator, random.Random)):
        return True
    return "numpy.random" in sys.modules and isinstance(item, (np.random.Generator, np.random.RandomState))


def state_of(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return bytes_of(generator.get_state())
    if not isinstance(generator, types.ModuleType):
        return pickle.dumps(_state(generator))
    # Asking for a state takes as long as a small pass, so it is asked again only if its memory differs.
    now = memory(holders(generator))
    if (last := _last.get(generator)) is None or last[0] != now:
        last = _last[generator] = now, pickle.dumps(_state(generator))
    return last[1]


def _state(generator: Any) -> Any:
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    if hasattr(generator, "n_children_spawned"):
        return generator.n_children_spawned
    if hasattr(generator, "get_state"):  # it also holds a spare normal value
        return generator.get_state(legacy=False)
    return getattr(generator, "bit_generator", generator).state


def restore(generator: Any, state: bytes) -> None:
    """One of NumPy or `random`."""
    if generator is random or isinstance(generator, random.Random):
        generator.setstate(pickle.loads(state))
    elif hasattr(generator, "set_state"):
        generator.set_state(pickle.loads(state))
    elif not hasattr(generator, "n_children_spawned"):  # which cannot be set
        getattr(generator, "bit_generator", generator).state = pickle.loads(state)


def plain_state(generator: Any) -> Any:
    """As tensors, arrays and plain values, which can be stored without pickle."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if generator is random or isinstance(generator, random.Random):
        version, words, spare = generator.getstate()
        return version, np.array(words, np.uint32), spare
    return _state(generator)


def set_plain_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(state)
    elif generator is random or isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1].tolist()), state[2]))
    else:
        restore(generator, pickle.dumps(state))


def seed(generator: Any, number: int) -> None:
    """With 64 bits."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(number)
    elif isinstance(generator, random.Random):
        generator.seed(number)
    elif isinstance(generator, np.random.RandomState):
        generator.seed(list(divmod(number, 2**32)))
    else:
        generator.bit_generator.state = type(generator.bit_generator)(number).state


def bytes_of(state: Tensor) -> bytes:
    """By its address, since a transform would claim any operation."""
    with _torch.functions_unwatched():
        return ctypes.string_at(state.data_ptr(), state.nbytes)


def holders(generator: Any) -> list[Any]:
    """The objects whose own memory holds all of its state, if those are known."""
    if generator is random:
        return [vars(random)["getstate"].__self__]
    if isinstance(generator, types.ModuleType):
        return [generator.get_state.__self__, generator.get_bit_generator()]
    found = [generator, *(part for part in gc.get_referents(generator) if isinstance(part, python_kinds()))]
    return found if all(is_library(type(part).__module__) for part in found) else []


def memory(holders: list[Any]) -> list[Any]:
    """Reading it lets no other thread run, unlike asking NumPy for a state."""
    header = object.__basicsize__
    found = [ctypes.string_at(id(item) + header, type(item).__basicsize__ - header) for item in holders]
    return [*found, getattr(holders[0], "gauss_next", None)] if holders else []
