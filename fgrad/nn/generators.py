"""Generators that a model holds, and the global ones that it may seed."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import pickle
import random
import sys
import types
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fgrad import _torch
from fgrad.transforms.closures import is_library

# In a plan: forward draws from the model's generators. Each call has new copies, so it must seed them.
SEEDED = "seed the model's generators"


def is_generator(item: object) -> bool:
    if isinstance(item, (torch.Generator, random.Random)):
        return True
    # `np.random` is slow to load, and its generators cannot exist before it has.
    return "numpy.random" in sys.modules and isinstance(item, (np.random.Generator, np.random.RandomState))


def _bytes_of(state: Tensor) -> bytes:
    """By its address, since a transform would claim any operation."""
    with _torch.functions_unwatched():
        return ctypes.string_at(state.data_ptr(), state.nbytes)


def state_of(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return _bytes_of(generator.get_state())
    if isinstance(generator, random.Random):
        return pickle.dumps(generator.getstate())
    is_legacy = isinstance(generator, np.random.RandomState)
    return pickle.dumps(generator.get_state() if is_legacy else generator.bit_generator.state)


def _seed(generator: Any, words: list[int]) -> None:
    """Generators that were alike stay alike."""
    seed = int.from_bytes(hashlib.sha256(repr(words).encode() + state_of(generator)).digest()[:8])
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.RandomState):
        generator.seed(list(divmod(seed, 2**32)))
    else:
        generator.bit_generator.state = type(generator.bit_generator)(seed).state


class OwnGenerators:
    """Over the attempts of one call. Only a generator's state shows that forward has drawn from it."""

    def __init__(self, key: Tensor | None) -> None:
        self._key = key
        self._ends: list[bytes] | None = None  # of the attempt that found the draws

    def start(self, generators: Sequence[Any], is_seeded: bool) -> None:
        self._generators, self._is_seeded = generators, is_seeded
        if is_seeded:
            words = [] if self._key is None else self._key.tolist()
            for generator in generators:
                _seed(generator, words)
        self._starts = list(map(state_of, generators))

    def need_seeds(self) -> bool:
        """After an attempt. Without a key, forward may draw only from what it has seeded itself."""
        ends = list(map(state_of, self._generators))
        if not self._is_seeded:
            self._ends = ends
            return ends != self._starts
        if self._key is None and self._ends is not None:
            for generator, start, end, before in zip(
                self._generators, self._starts, ends, self._ends, strict=True
            ):
                if end not in (start, before):
                    raise RuntimeError(
                        f"The model draws from a {type(generator).__name__} of its own without a key, so "
                        "every call would draw the same numbers. Pass a key, which seeds it, with "
                        "apply.using(key=fgrad.random.key(0)), or turn the draws off."
                    )
        return False


def sources_of_draws(reached: Sequence[Any], copied: Collection[int]) -> list[Any]:
    """The generators that a model shares with others, and the modules' classes, whose code may name more."""
    classes = {type(item) for item in reached if issubclass(type(item), torch.nn.Module)}
    shared = [item for item in reached if id(item) not in copied and is_generator(item)]
    shared = [item for item in shared if not isinstance(item, random.SystemRandom)]  # it has no state
    return [*shared, *(cls for cls in classes if not is_library(cls.__module__))]


def may_seed(reached: Iterable[Any]) -> bool:
    """Whether a model's code names anything like `manual_seed` or `set_seed`."""
    functions = (item for item in reached if type(item) is types.FunctionType)
    return any("seed" in name for function in functions for name in function.__code__.co_names)


class GlobalSeeds:
    """Takes back `torch.manual_seed`, which no mode sees. Other threads' draws stay as they are."""

    were_set = False

    def __enter__(self) -> None:
        self._states = [(g, g.get_state()) for g in (torch.default_generator, *torch.cuda.default_generators)]

    def __exit__(self, *error: object) -> None:
        for generator, before in self._states:
            now = _bytes_of(generator.get_state())
            if now == _seeded_state(generator.device, generator.initial_seed()) and now != _bytes_of(before):
                generator.set_state(before)
                self.were_set = True


@functools.lru_cache(maxsize=16)
def _seeded_state(device: torch.device, seed: int) -> bytes:
    return state_of(torch.Generator(device).manual_seed(seed))
