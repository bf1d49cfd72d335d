"""Giving a dataset's code random numbers that repeat, without taking any from the user's generators."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from fgrad import _torch
from fgrad.calls.draws import DRAWS
from fgrad.calls.operands import Args, Func, Kwargs
from fgrad.transforms.generators import others_may_draw

State = tuple[Any, ...]


def _state() -> State:
    """Of the global generators of torch, Python and NumPy."""
    return torch.get_rng_state(), random.getstate(), np.random.get_state(legacy=False)


def _restore(state: State) -> None:
    torch.set_rng_state(state[0])
    random.setstate(state[1])
    np.random.set_state(state[2])


def _plain(value: Any) -> Any:
    """In a form that `==` compares."""
    if isinstance(value, dict):
        return list(map(_plain, value.values()))
    return np.asarray(value).tobytes() if isinstance(value, (torch.Tensor, np.ndarray)) else value


def _are_equal(first: State, second: State) -> bool:
    return list(map(_plain, first)) == list(map(_plain, second))


class Draws:
    """Control over what this thread draws, inside `private_draws`. This kind seeds the global generators."""

    def __init__(self) -> None:
        self._first = self._marked = _state()
        self.count = 0  # of the times that `have_happened` has said yes

    def seed(self, seed: int) -> None:
        # torch and NumPy would make the same bits from the same seed.
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(~seed % 2**32)

    def have_happened(self) -> bool:
        """Since the last such question."""
        before, self._marked = self._marked, _state()
        self.count += (found := not _are_equal(before, self._marked))
        return found

    def may_have_escaped(self) -> bool:
        """Whether a generator has moved that could not be seeded."""
        return False


class _BesideThreads(Draws, TorchFunctionMode):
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
        return not _are_equal(self._first[1:], _state()[1:])

    def _is_seeded_anew(self) -> bool:
        """Code that seeds the global generator must get the numbers that it asks for."""
        state, seed = torch.get_rng_state(), torch.initial_seed()
        is_fresh = torch.equal(state, torch.Generator().manual_seed(seed).get_state())
        return seed != self._seed or (is_fresh and not torch.equal(state, self._first[0]))

    def __torch_function__(
        self, func: Func, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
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
            _restore(draws._first)
        return
    try:
        with _torch.draws_refused(), _BesideThreads() as beside:
            yield beside
    except RuntimeError as error:
        if not _torch.is_refused_draw(error):
            raise
        raise ValueError(
            f"Reading {role} draws from torch's global generator in a way that takes no other, and that one "
            "cannot be seeded while another thread runs. Read in a worker, with num_workers=1."
        ) from error
