"""Draws from NumPy and `random`. No mode sees them, but the states of their generators show them."""

from __future__ import annotations

import contextlib
import gc
import itertools
import logging
import random
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fgrad._core.output import Held
from fgrad._core.watcher import running
from fgrad._objects import rng_states
from fgrad._objects.parts import (
    CACHE,
    CONTAINERS,
    cached,
    is_library,
    is_users_cache,
    is_users_module,
    parts,
    walk,
)

T = TypeVar("T")

_NEAR = 2000  # objects
_ENDS = frozenset([type(None), bool, int, float, str, Tensor, torch.nn.Parameter, types.GetSetDescriptorType])
_SKIPPED_IF_EMPTY = CONTAINERS | {set}  # as a module's many tables of hooks are
_MAKERS = frozenset(["default_rng", "RandomState", "Random", "Generator", "spawn", "check_random_state"])
_WAITS = frozenset(["start", "wait", "join"])  # of `threading`
_DELEGATES = frozenset(["concurrent", "multiprocessing", "queue"])
# The threads of these only wait, or serve a notebook, a progress bar or a loader.
_SERVICES = sys.stdlib_module_names | {
    *("IPython", "ipykernel", "jupyter_client", "anyio", "decorator", "tornado", "traitlets", "zmq"),
    *("debugpy", "execnet", "torch", "tqdm"),
}


def others_may_draw() -> bool:
    if threading.active_count() == 1:
        return False
    own = threading.get_ident()
    return any(
        str(frame.f_globals.get("__name__")).partition(".")[0] not in _SERVICES
        for thread, top in sys._current_frames().items()
        if thread != own
        for frame, _ in traceback.walk_stack(top)
    )


class Closed:
    """The search for generators does not enter it, but goes on at its `leads`."""

    def leads(self) -> Iterable[Any]:
        return ()


class GeneratorStates:
    """The global generators and those among `objects`, with the states that they have now."""

    def __init__(self, objects: Sequence[Any] = ()) -> None:
        self._objects, self._own = objects, _among(objects)
        self._states = self._current()
        self._seedings = running.seedings
        self._suspects: set[int] | None = None  # the ids of those that this thread may have moved, if known

    @contextlib.contextmanager
    def telling_threads_apart(self) -> Iterator[None]:
        """Slow. A move counts only if code was running that can draw, and that code names a way to.

        The first is not enough, since even freeing a tensor lets other threads run.
        """
        other: Any = sys.getprofile()
        if threading.active_count() == 1 or not (other is None or callable(other)):
            yield
            return
        holders = {id(generator): rng_states.holders(generator) for generator, _ in self._states}
        suspects = {key for key, own in holders.items() if not own}
        names: set[str] = set()
        has_waited = False  # for another thread, which may have drawn for this one
        memory: dict[int, list[Any]] = {}

        def see(frame: types.FrameType, event: str, argument: Any) -> None:
            nonlocal has_waited
            suspects.update(
                key for key, before in memory.items() if before != rng_states.memory(holders[key])
            )
            memory.clear()
            if other:
                other(frame, event, argument)
            frame = (frame.f_back or frame) if event == "return" else frame
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            has_waited |= package in _DELEGATES or (package == "threading" and frame.f_code.co_name in _WAITS)
            if package == "random" or not is_library(package, also=("fgrad", "torch", "optree")):
                names.update(frame.f_code.co_names)
                memory.update((key, rng_states.memory(own)) for key, own in holders.items())

        sys.setprofile(see)
        try:
            yield
        finally:
            sys.setprofile(other)
        if not has_waited:
            self._suspects = suspects if _may_name_a_draw(names, self._objects) else set()

    def drawn_from(self) -> str | None:
        """The name of one whose state has moved. Another thread, or an import, can move it too."""
        before = {id(generator): state for generator, state in self._states}
        for generator, state in self._current():
            if self._suspects is not None and id(generator) in before.keys() - self._suspects:
                continue
            if state != before.get(id(generator)):
                return _name(generator)
        return "a generator that it seeds from the system" if running.seedings != self._seedings else None

    def covers(self, objects: Iterable[Any]) -> bool:
        return set(map(id, self._own)).issuperset(map(id, _among(objects)))

    def rewind(self) -> None:
        """Take the draws back, unless another thread may have got some of them."""
        for generator, state in () if others_may_draw() else self._states:
            rng_states.restore(generator, state)

    def _current(self) -> list[tuple[Any, bytes]]:
        generators = filter(None, (random, sys.modules.get("numpy.random"), *self._own))
        return [(g, rng_states.state_of(g)) for g in generators if not isinstance(g, random.SystemRandom)]


class Draws:
    """Finds out whether code that reaches only `roots` draws each time that it runs."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self._roots, self._reachable = roots, nearby(roots)
        self._may_grow = any(map(_may_make_one, self._reachable))

    def generators(self) -> GeneratorStates:
        return GeneratorStates(self._reachable)

    def may_have_drawn(self, since: GeneratorStates) -> bool:
        """Also from a generator that was made on first use, and so had no state before."""
        if self._may_grow or since.drawn_from():
            self._reachable = nearby(self._roots)
            return bool(since.drawn_from()) or not since.covers(self._reachable)
        return False

    def attempt(self, run: Callable[[], T]) -> tuple[T | None, str | None]:
        """The result, or else the name of a generator. Then the draws are taken back."""
        with Held() as lines:
            at_first = self.generators()
            result = run()
            if not self.may_have_drawn(at_first):
                return result, None
            # An import moves generators too, but only once. So does code that sets the seed itself.
            # Another thread can draw in the midst of the user's code, but will hardly do so twice.
            for _ in range(1 if threading.active_count() == 1 else 2):
                del result
                lines.clear()
                generators = self.generators()
                with generators.telling_threads_apart():
                    result = run()
                if not (name := generators.drawn_from()):
                    return result, None
            at_first.rewind()
            lines.clear()
            return None, name


def nearby(roots: Iterable[Any]) -> list[Any]:
    """The nearest objects that these reach, and that may lead to a generator."""
    return walk(roots, _leads, _NEAR)


def _leads(item: Any) -> list[Any]:
    """It runs before each pass, so the most common kinds come first, and ends are dropped early."""
    kind = type(item)
    found: Iterable[Any]
    if kind in CONTAINERS or kind is types.FunctionType:
        found = parts(item, _NEAR)
    elif issubclass(kind, torch.nn.Module):
        found = kind, *vars(item).values()
    elif (
        (kind is type and is_library(item.__module__))
        or (kind is types.ModuleType and not is_users_module(item))
        or issubclass(kind, logging.Logger)
    ):
        return []
    elif issubclass(kind, Closed):
        found = item.leads()
    elif kind is CACHE:
        found = (*cached(item).values(), item.__wrapped__) if is_users_cache(item) else ()
    elif kind is set:
        found = itertools.islice(item, _NEAR)
    elif hasattr(kind, "__next__"):  # only the collector sees a Python generator's variables
        found = kind, *gc.get_referents(item)[:_NEAR]
    else:
        found = parts(item, _NEAR)
    return [part for part in found if (part if type(part) in _SKIPPED_IF_EMPTY else type(part) not in _ENDS)]


def _may_make_one(item: Any) -> bool:
    if type(item) is types.FunctionType:
        return not _MAKERS.isdisjoint(item.__code__.co_names)
    return type(item) in (CACHE, types.GeneratorType)


def _may_name_a_draw(names: set[str], objects: Iterable[Any]) -> bool:
    kinds = rng_states.python_kinds()
    methods = {name for kind in kinds for name in dir(kind) if not name.startswith("_")}
    bound = (item for item in objects if type(item) in (types.MethodType, types.BuiltinMethodType))
    return bool(names & {"getattr", *methods}) or any(isinstance(item.__self__, kinds) for item in bound)


def _among(objects: Iterable[Any]) -> list[Any]:
    """With their seed sequences, since `spawn` moves nothing else."""
    kinds = rng_states.python_kinds()
    found = [item for item in objects if issubclass(type(item), kinds)]
    seeds = (getattr(getattr(item, "bit_generator", item), "seed_seq", None) for item in found)
    return found + [seed for seed in seeds if isinstance(seed, kinds)]


def _name(generator: Any) -> str:
    if generator is random:
        return "Python's `random`"
    if generator is sys.modules.get("numpy.random"):
        return "NumPy's global generator"
    return f"a {'random' if isinstance(generator, random.Random) else 'NumPy'} `{type(generator).__name__}`"
