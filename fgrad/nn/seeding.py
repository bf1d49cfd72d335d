"""Every draw of an initializer, from a key."""

from __future__ import annotations

import contextlib
import random as python_random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fgrad import _torch, random
from fgrad._torch.calls import Args, Kwargs
from fgrad._torch.dispatch import Dispatching, takes_generator
from fgrad.nn.generators import GlobalSeeds


class Seeding:
    """Hands torch's kernels a generator. That is many times as fast as drawing with keys, as `apply` does."""

    def __init__(self, key: Tensor) -> None:
        self._seed = int(random.bits(key, ())) % 2**62
        self._current = self._seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def start(self, step: int) -> None:
        """What follows does not depend on which other steps were taken."""
        self._current, self._generators = self._seed + step, {}
        python_random.seed(self._current)
        np.random.seed(divmod(self._current, 2**32))  # SciPy's `truncnorm` draws from it

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        states = python_random.getstate(), np.random.get_state()
        try:
            self.start(0)
            with GlobalSeeds(), _torch.draws_allowed(), Dispatching(self._run):
                yield
        finally:
            python_random.setstate(states[0])
            np.random.set_state(states[1])

    def _run(self, operator: Any, args: Args, kwargs: Kwargs) -> Any:
        is_given = any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values()))
        if is_given or not takes_generator(operator):
            return operator(*args, **kwargs)
        tensors = [value for value in args if isinstance(value, Tensor)]
        device = torch.device(kwargs.get("device") or (tensors[0].device if tensors else "cpu"))
        if device.type == "meta":
            return operator(*args, **kwargs)
        if device not in self._generators:
            offset = len(self._generators) * 2**24  # so that two devices do not draw alike
            self._generators[device] = torch.Generator(device).manual_seed(self._current + offset)
        return operator.overloadpacket(*args, **kwargs | {"generator": self._generators[device]})
