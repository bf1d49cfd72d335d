"""Draws from NumPy and `random`. No mode sees them, but the states of their generators show them."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import gc
import itertools
import random
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from fgrad.calls.watcher import running
from fgrad.transforms.closures import CACHE, cached, children, is_library, is_users_cache

T = TypeVar("T")

_NEAR = 2000  # objects
_ENDS = frozenset([type(None), bool, int, float, str, Tensor, torch.nn.Parameter])
_CONTAINERS = frozenset([dict, collections.OrderedDict, list, tuple, set])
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
    """The search for generators passes over it, since whatever holds it also lists those that it leads to."""


class Generators:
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
        # By their memory, since asking NumPy for a state lets other threads run.
        holders = {id(generator): _holders(generator) for generator, _ in self._states}
        suspects = {key for key, own in holders.items() if not own}
        names: set[str] = set()
        has_waited = False  # for another thread, which may have drawn for this one
        memory: dict[int, list[Any]] = {}

        def see(frame: types.FrameType, event: str, argument: Any) -> None:
            nonlocal has_waited
            suspects.update(key for key, before in memory.items() if before != _memory(holders[key]))
            memory.clear()
            if other:
                other(frame, event, argument)
            frame = (frame.f_back or frame) if event == "return" else frame
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            has_waited |= package in _DELEGATES or (package == "threading" and frame.f_code.co_name in _WAITS)
            if package == "random" or not is_library(package, also=("fgrad", "torch", "optree")):
                names.update(frame.f_code.co_names)
                memory.update((key, _memory(own)) for key, own in holders.items())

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
            if state is not before.get(id(generator)) and not _are_equal(state, before.get(id(generator))):
                return _name(generator)
        return "a generator that it seeds from the system" if running.seedings != self._seedings else None

    def covers(self, objects: Iterable[Any]) -> bool:
        return set(map(id, self._own)).issuperset(map(id, _among(objects)))

    def rewind(self) -> None:
        """Take the draws back, unless another thread may have got some of them."""
        for generator, state in () if others_may_draw() else self._states:
            if generator is random or isinstance(generator, random.Random):
                generator.setstate(state)
            elif hasattr(generator, "set_state"):
                generator.set_state(state)
            elif not hasattr(generator, "n_children_spawned"):  # which cannot be set
                getattr(generator, "bit_generator", generator).state = state

    def _current(self) -> list[tuple[Any, Any]]:
        shared = [(random, _remembered_state(random))]
        if module := sys.modules.get("numpy.random"):
            shared.append((module, _remembered_state(module)))
        seeded = (item for item in self._own if not isinstance(item, random.SystemRandom))
        return shared + [(generator, _state(generator)) for generator in seeded]


class Draws:
    """Finds out whether code that reaches only `roots` draws each time that it runs."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self._roots, self._reachable = roots, nearby(roots)
        self._may_grow = any(map(_may_make_one, self._reachable))

    def generators(self) -> Generators:
        return Generators(self._reachable)

    def may_have_drawn(self, since: Generators) -> bool:
        """Also from a generator that was made on first use, and so had no state before."""
        if self._may_grow or since.drawn_from():
            self._reachable = nearby(self._roots)
            return bool(since.drawn_from()) or not since.covers(self._reachable)
        return False

    def attempt(self, run: Callable[[], T]) -> tuple[T | None, str | None]:
        """The result, or else the name of a generator. Then the draws are taken back."""
        at_first = self.generators()
        result = run()
        if not self.may_have_drawn(at_first):
            return result, None
        # An import moves generators too, but only once. So does code that sets the seed itself.
        # Another thread can draw in the midst of the user's code, but will hardly do so twice.
        for _ in range(1 if threading.active_count() == 1 else 2):
            del result
            generators = self.generators()
            with generators.telling_threads_apart():
                result = run()
            if not (name := generators.drawn_from()):
                return result, None
        at_first.rewind()
        return None, name


def nearby(roots: Iterable[Any]) -> list[Any]:
    """The nearest objects that these reach. It runs before each pass, and so keeps no paths."""
    found: list[Any] = []
    seen: set[int] = set()
    level = list(roots)
    while level and len(found) < _NEAR:
        items, level = level, []
        for item in items:
            kind = type(item)
            if kind in _ENDS or (kind in _CONTAINERS and not item) or id(item) in seen:
                continue
            seen.add(id(item))
            found.append(item)
            if kind in _CONTAINERS:
                level += itertools.islice(item.values() if isinstance(item, dict) else item, _NEAR)
            elif kind is type:
                level += () if is_library(item.__module__) else (*item.__bases__, *vars(item).values())
            elif isinstance(item, torch.nn.Module):  # the most common by far
                level += kind, vars(item)
            elif kind is CACHE:
                level += (*cached(item).values(), item.__wrapped__) if is_users_cache(item) else ()
            elif hasattr(kind, "__next__"):  # such as a Python generator, whose variables have no other way
                level += kind, *itertools.islice(gc.get_referents(item), _NEAR)
            elif not isinstance(item, Closed):
                level += (child for _, child in itertools.islice(children(item), _NEAR))
            if len(level) > 10 * _NEAR:
                break
    return found


_last: dict[Any, tuple[Any, Any]] = {}


def _remembered_state(module: Any) -> Any:
    """Asking for a state takes as long as a small pass, so it is asked again only if its memory differs."""
    memory = _memory(_holders(module))
    if (last := _last.get(module)) is None or last[0] != memory:
        last = _last[module] = memory, _state(module)
    return last[1]


def _may_make_one(item: Any) -> bool:
    if type(item) is types.FunctionType:
        return not _MAKERS.isdisjoint(item.__code__.co_names)
    return type(item) in (CACHE, types.GeneratorType)


def _may_name_a_draw(names: set[str], objects: Iterable[Any]) -> bool:
    kinds = _kinds()
    methods = {name for kind in kinds for name in dir(kind) if not name.startswith("_")}
    bound = (item for item in objects if type(item) in (types.MethodType, types.BuiltinMethodType))
    return bool(names & {"getattr", *methods}) or any(isinstance(item.__self__, kinds) for item in bound)


def _holders(generator: Any) -> list[Any]:
    """The objects whose own memory holds all of its state, if those are known."""
    if generator is random:
        return [vars(random)["getstate"].__self__]
    if isinstance(generator, types.ModuleType):
        return [generator.get_state.__self__, generator.get_bit_generator()]
    parts = [generator, *(part for part in gc.get_referents(generator) if isinstance(part, _kinds()))]
    return parts if all(is_library(type(part).__module__) for part in parts) else []


def _memory(holders: list[Any]) -> list[Any]:
    header = object.__basicsize__
    memory = [ctypes.string_at(id(item) + header, type(item).__basicsize__ - header) for item in holders]
    return [*memory, getattr(holders[0], "gauss_next", None)] if holders else []


def _kinds() -> tuple[type, ...]:
    # `np.random` is slow to load, and its generators cannot exist before it has.
    if "numpy.random" not in sys.modules:
        return (random.Random,)
    return (
        random.Random,
        np.random.Generator,
        np.random.RandomState,
        np.random.BitGenerator,
        np.random.SeedSequence,
    )


def _among(objects: Iterable[Any]) -> list[Any]:
    """With their seed sequences, since `spawn` moves nothing else."""
    kinds = _kinds()
    found = [item for item in objects if issubclass(type(item), kinds)]
    seeds = (getattr(getattr(item, "bit_generator", item), "seed_seq", None) for item in found)
    return found + [seed for seed in seeds if isinstance(seed, kinds)]


def _state(generator: Any) -> Any:
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    if hasattr(generator, "n_children_spawned"):
        return generator.n_children_spawned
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
