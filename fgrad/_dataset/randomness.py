"""Giving a dataset's code random numbers that repeat, without taking any from the user's generators."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from fgrad import _torch
from fgrad._core.interceptor import Intercepting, Interceptor
from fgrad._kernels.draws import DRAWS
from fgrad._objects import rng_states
from fgrad._objects.generators import others_may_draw
from fgrad._torch import messages
from fgrad._torch.calls import Args, Func, Kwargs
from fgrad.errors import relays


def _states() -> list[bytes]:
    """Of the global generators of torch, Python and NumPy."""
    return list(map(rng_states.state_of, (torch.default_generator, random, np.random)))


class Draws:
    """Control over what this thread draws, inside `private_draws`. This kind seeds the global generators."""

    def __init__(self) -> None:
        self._first = self._marked = _states()
        self._torch_state = torch.get_rng_state()
        self.count = 0  # of the times that `have_happened` has said yes

    def seed(self, seed: int) -> None:
        # torch and NumPy would make the same bits from the same seed.
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(~seed % 2**32)

    def take_back(self) -> None:
        torch.set_rng_state(self._torch_state)
        rng_states.restore(random, self._first[1])
        rng_states.restore(np.random, self._first[2])

    def have_happened(self) -> bool:
        """Since the last such question."""
        before, self._marked = self._marked, _states()
        self.count += (found := before != self._marked)
        return found

    def may_have_escaped(self) -> bool:
        """Whether a generator has moved that could not be seeded."""
        return False


class _BesideThreads(Draws, Interceptor):
    """Leaves the global generators alone. torch draws the same numbers from a generator of this thread."""

    def __init__(self) -> None:
        super().__init__()
        self._generator, self._has_drawn = torch.Generator(), False
        self._seed, self._seeds_itself = torch.initial_seed(), False

    def seed(self, seed: int) -> None:
        self._generator.manual_seed(seed)

    def have_happened(self) -> bool:
        found, self._has_drawn = self._has_drawn, False
        self.count += found
        return found

    def may_have_escaped(self) -> bool:
        return self._first[1:] != _states()[1:]

    def _is_seeded_anew(self) -> bool:
        """Code that seeds the global generator must get the numbers that it asks for."""
        state, seed = torch.get_rng_state(), torch.initial_seed()
        is_fresh = torch.equal(state, torch.Generator().manual_seed(seed).get_state())
        return seed != self._seed or (is_fresh and not torch.equal(state, self._torch_state))

    @relays
    def call(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        if func not in DRAWS:
            return func(*args, **kwargs)
        self._seeds_itself = self._seeds_itself or self._is_seeded_anew()
        if not (self._seeds_itself or any(isinstance(v, torch.Generator) for v in (*args, *kwargs.values()))):
            with _torch.draws_allowed(), contextlib.suppress(TypeError):  # dropout takes no generator
                result = func(*args, **kwargs | {"generator": self._generator})
                self._has_drawn = True
                return result
            return func(*args, **kwargs)
        with _torch.draws_allowed():
            return func(*args, **kwargs)


@contextlib.contextmanager
def private_draws(role: str) -> Iterator[Draws]:
    if not others_may_draw():
        draws = Draws()
        try:
            yield draws
        finally:
            draws.take_back()
        return
    try:
        with _torch.draws_refused(), Intercepting(beside := _BesideThreads()):
            yield beside
    except RuntimeError as error:
        if not messages.is_refused_draw(error):
            raise
        raise ValueError(
            f"Reading {role} draws from torch's global generator in a way that takes no other, and that one "
            "cannot be seeded while another thread runs. Read in a worker, with num_workers=1."
        ) from error
