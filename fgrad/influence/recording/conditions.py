"""Noting, and setting again, what a loss depends on outside of tensors: generators, modes and numbers."""

from __future__ import annotations

import contextlib
import functools
import random
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fgrad._objects import rng_states
from fgrad._objects.parts import code_in, is_users_function, names_in

_NUMBERS = (bool, int, float, np.float64, np.float32, np.int64)


class Generators:
    """The global ones, those of the model's devices, and those that the model or the loss holds."""

    def __init__(self, model: nn.Module, functions: Sequence[types.FunctionType]) -> None:
        devices = sorted({p.device for p in model.parameters() if p.device.type != "cpu"}, key=str)
        held = [value for module in model.modules() for value in vars(module).values()]
        held += [place.get() for _, place in _places(functions)]
        own = [
            item for item in held if rng_states.is_generator(item) and type(item) is not random.SystemRandom
        ]
        self._all: list[Any] = [torch.default_generator, random, np.random, *devices, *own]
        self._known: dict[int, tuple[bytes, Any]] = {}

    def states(self) -> list[Any]:
        """As tensors and plain values. One that has not moved is the same object as the last time."""
        return [self._state(number, generator) for number, generator in enumerate(self._all)]

    def _state(self, number: int, generator: Any) -> Any:
        if isinstance(generator, torch.device):
            state = torch.get_device_module(generator).get_rng_state(generator)
            mark = rng_states.bytes_of(state)
        else:
            state, mark = None, rng_states.state_of(generator)
        if number not in self._known or self._known[number][0] != mark:
            self._known[number] = mark, rng_states.plain_state(generator) if state is None else state
        return self._known[number][1]

    def restore(self, states: Sequence[Any]) -> None:
        for number, (generator, state) in enumerate(zip(self._all, states, strict=False)):
            if isinstance(generator, torch.device):
                torch.get_device_module(generator).set_rng_state(state, generator)
            elif self._state(number, generator) is not state:  # other threads may be using those
                rng_states.set_plain_state(generator, state)

    def seed(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed)
        for generator in self._all:
            if isinstance(generator, torch.device):
                state = torch.Generator(generator).manual_seed(seed).get_state()
                torch.get_device_module(generator).set_rng_state(state, generator)
            elif rng_states.is_generator(generator):
                rng_states.seed(generator, seed)


class _Place:
    """Of a variable."""

    def __init__(self, owner: dict[str, Any] | types.CellType, name: str) -> None:
        self._owner, self._name = owner, name

    def get(self) -> Any:
        if isinstance(self._owner, dict):
            return self._owner.get(self._name)
        with contextlib.suppress(ValueError):  # not bound yet
            return self._owner.cell_contents

    def set(self, value: Any) -> None:
        if isinstance(self._owner, dict):
            self._owner[self._name] = value
        else:
            self._owner.cell_contents = value


class Variables:
    """The plain numbers that the loss's functions name and that modules hold, which a loop may anneal."""

    def __init__(
        self, model: nn.Module, functions: Sequence[types.FunctionType], owners: Sequence[Any]
    ) -> None:
        """Of `owners`, and of the objects and dicts that the functions name, they may name entries too."""
        places = dict(_places(functions))
        codes = [code for function in functions for code in code_in(function.__code__)]
        words = {
            word for code in codes for word in (*code.co_names, *code.co_consts) if isinstance(word, str)
        }
        held = {name: place.get() for name, place in places.items()} | {
            str(n): o for n, o in enumerate(owners)
        }
        for name, item in held.items():
            table = item if isinstance(item, dict) else getattr(item, "__dict__", None)
            if isinstance(table, dict) and not isinstance(item, (types.ModuleType, Tensor)):
                # A criterion's own code reads its numbers.
                named = table if isinstance(item, nn.Module) else sorted(words.intersection(table))
                places |= {f"{name}.{word}": _Place(table, word) for word in named if word != "training"}
        for path, module in model.named_modules():
            own = (name for name in vars(module) if name != "training" and not name.startswith("_"))
            places |= {f"{path}.{name}": _Place(vars(module), name) for name in own}
        self._places = {name: place for name, place in places.items() if type(place.get()) in _NUMBERS}

    def values(self) -> dict[str, Any]:
        return {name: value for name, place in self._places.items() if type(value := place.get()) in _NUMBERS}

    def restore(self, values: dict[str, Any]) -> None:
        for name in values.keys() & self._places.keys():
            self._places[name].set(values[name])


def functions_of(loss: Callable[..., Any]) -> list[types.FunctionType]:
    """The user's functions that the loss is or names, in the same order in every process."""
    found: dict[int, types.FunctionType] = {}
    pending: list[Any] = [loss]
    while pending:
        item = pending.pop(0)
        if isinstance(item, (functools.partial, types.MethodType)):
            pending.append(item.func if isinstance(item, functools.partial) else item.__func__)
        elif type(item) is types.FunctionType and id(item) not in found and is_users_function(item):
            found[id(item)] = item
            pending += [place.get() for _, place in _places([item])]
    return list(found.values())


def logs_of(functions: Sequence[types.FunctionType]) -> list[Any]:
    """What they name and might append to, such as a list of losses or a meter."""
    named = (place.get() for _, place in _places(functions))
    others = (types.ModuleType, types.FunctionType, type, nn.Module, Tensor, torch.optim.Optimizer)
    return [item for item in named if not isinstance(item, others)]


def _places(functions: Sequence[types.FunctionType]) -> Iterator[tuple[str, _Place]]:
    for number, function in enumerate(functions):
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            yield f"{number}:{name}", _Place(cell, name)
        for name in sorted(names_in(function.__code__) & function.__globals__.keys()):
            yield f"{number}:{name}", _Place(function.__globals__, name)
