"""Generators that a model holds, and the global ones that it may seed."""

from __future__ import annotations

import functools
import hashlib
import random
import types
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fgrad._objects.parts import is_library
from fgrad._objects.rng_states import bytes_of, is_generator, seed, state_of


class OwnGenerators:
    """Over the attempts of one call. Only a generator's state shows that forward has drawn from it."""

    def __init__(self, key: Tensor | None) -> None:
        self._key = key
        self._ends: list[bytes] | None = None  # of the attempt that found the draws

    def start(self, generators: Sequence[Any], is_seeded: bool) -> None:
        self._generators, self._is_seeded = generators, is_seeded
        if is_seeded:
            words = [] if self._key is None else self._key.tolist()
            for generator in generators:  # those that were alike stay alike
                digest = hashlib.sha256(repr(words).encode() + state_of(generator)).digest()
                seed(generator, int.from_bytes(digest[:8]))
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
            now = bytes_of(generator.get_state())
            if now == _seeded_state(generator.device, generator.initial_seed()) and now != bytes_of(before):
                generator.set_state(before)
                self.were_set = True


@functools.lru_cache(maxsize=16)
def _seeded_state(device: torch.device, number: int) -> bytes:
    return state_of(torch.Generator(device).manual_seed(number))
