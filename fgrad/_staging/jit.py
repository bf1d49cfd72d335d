"""Compiling once for each kind of call, and choosing among the compiled graphs."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fgrad._core.driver import guarded
from fgrad._core.output import Held, emit
from fgrad._objects.parts import Sealed
from fgrad._staging.compiling import laid_out
from fgrad._staging.graph import Broken, Graph
from fgrad._staging.recording import Changing, Trace, Uncompiled, record
from fgrad._staging.signature import Signature, descriptions, substituted
from fgrad._torch import tracing
from fgrad._torch.devices import autocast_settings
from fgrad.errors import warn
from fgrad.tree.core import Tree

MOST_SIGNATURES = 32  # for one function; the least recently used goes first
MOST_BRANCHES = 4  # graphs for one signature
MOST_RESTLESS = 2  # traces in a row that change Python state; the first may fill a cache
WARN_AFTER = 6  # compilations
FREE_COMPILATIONS = 8  # for one signature
CALLS_PER_COMPILATION = 1000  # which earn it another

_caches: weakref.WeakKeyDictionary[Any, Cache] = weakref.WeakKeyDictionary()
compiling_lock = threading.RLock()  # torch's tracer and compiler keep global state
_THIS_ONCE = Uncompiled(None)  # the next call may compile


def cache_of(f: Callable[..., Any]) -> Cache:
    cache = Cache()
    with contextlib.suppress(TypeError):  # unhashable, or no weak references
        cache = _caches.setdefault(f, cache)
    return cache


@dataclass
class Miss:
    """No graph fits a call."""

    changed: str | None
    branches: int  # the graphs that assume other values


@dataclass
class Entry:
    graphs: list[Graph] = field(default_factory=list)
    is_uncompiled: bool = False
    calls: int = 0
    compilations: int = 0
    has_warned: bool = False
    restless: int = 0  # traces in a row that have changed Python state
    # When it runs uncompiled. A watcher may start a run again, which would repeat its effects, and
    # torch's higher-order operators cannot run under one.
    is_watched: bool = True
    is_recorded: bool = False  # by plain autograd, so that it needs a backward graph too
    nested: Any = None  # the graphs for such calls, and for those inside transforms

    def may_compile(self, miss: Miss) -> bool:
        if miss.branches == MOST_BRANCHES:
            self.give_up(f"{miss.changed} keeps changing. Use torch.where, or tensor arithmetic")
        if self.is_uncompiled:
            return False
        if self.compilations < FREE_COMPILATIONS + self.calls // CALLS_PER_COMPILATION:
            return True
        if not self.has_warned:
            self.has_warned = True
            _warn_uncompiled(
                f"{miss.changed} keeps changing. Pass it as an argument, or move it away if unused"
            )
        return False

    def give_up(self, reason: str | None) -> None:
        is_news = not self.is_uncompiled
        self.graphs, self.is_uncompiled = [], True
        if reason and is_news:
            _warn_uncompiled(reason)


Otherwise = Callable[[Entry, Callable[..., Any], Tree, Signature], Any]


class Cache(Sealed):
    def __init__(self) -> None:
        self._entries: collections.OrderedDict[Hashable, Entry] = collections.OrderedDict()
        self._lock = threading.Lock()
        self._compilations = 0
        self._last: dict[str, str] = {}

    def find(self, arguments: Tree, *more: Hashable) -> tuple[Signature, Entry]:
        """`more` tells apart calls with like arguments."""
        try:
            signature = Signature(arguments)
            key = (
                *signature.key,
                more,
                torch.get_default_dtype(),
                torch.is_grad_enabled(),
                tracing.has_function_modes() and torch.get_default_device(),
                *autocast_settings().items(),
            )
            entry = self._entries.get(key)
        except (TypeError, RecursionError):
            descriptions(arguments)  # says which argument is at fault
            raise
        if entry is None:
            entry = self._new_entry(key)
        else:
            try:  # noqa: SIM105, since `suppress` is slow
                self._entries.move_to_end(key)
            except KeyError:  # another thread has just dropped it
                pass
        entry.calls += 1
        return signature, entry

    def call(self, f: Callable[..., Any], arguments: Tree, otherwise: Otherwise) -> Any:
        """`otherwise` makes the call where no graph can."""
        signature, entry = self.find(arguments)
        roots = (f, *signature.objects)
        while True:
            graphs = entry.graphs
            if type(result := _first_fitting(graphs, signature, roots)) is not Miss:
                entry.restless = 0
                return result
            if not entry.may_compile(result):
                break
            with compiling_lock:
                if entry.graphs is not graphs or entry.is_uncompiled:  # another thread was first
                    continue
                answer = self._compiled(entry, f, arguments, signature, result.changed)
                if answer is _THIS_ONCE:  # locked, so that no other trace takes its effects back
                    return otherwise(entry, f, arguments, signature)
            if not isinstance(answer, Uncompiled):
                return answer[0]
            result = otherwise(entry, f, arguments, signature)  # an error of the user's surfaces here
            entry.give_up(answer.reason)
            return result
        return otherwise(entry, f, arguments, signature)

    def _new_entry(self, key: Hashable) -> Entry:
        with self._lock:
            entry = self._entries.setdefault(key, Entry())
            if len(self._entries) > MOST_SIGNATURES:
                self._entries.popitem(last=False)
        return entry

    def _compiled(
        self, entry: Entry, f: Callable[..., Any], arguments: Tree, signature: Signature, changed: str | None
    ) -> list[Tree] | Uncompiled:
        """Traces the function, and gives the call's result in a list unless it must still run."""
        roots = (f, *signature.objects)
        call = functools.partial(call_with, f, arguments)

        def traced() -> Trace | Uncompiled | Changing:
            return record(call, laid_out(signature.tensors), signature.floats, roots)

        first = traced()
        if isinstance(first, Uncompiled):
            entry.is_watched &= first.may_be_watched
            entry.is_recorded = first.reason is None
            return first
        entry.compilations += 1
        if isinstance(first, Trace):
            graph = self._add(entry, first, signature, descriptions(arguments), changed)
            result = run_graph(graph, signature, first.closed_over, roots)
            # Compiled arithmetic may round otherwise, and so break an assumption at once.
            if type(result) is Broken:
                first.undo()
                return _THIS_ONCE
            return [result]
        for line in first.printed:
            emit(line)
        entry.is_watched = False
        entry.restless += 1
        if entry.restless == MOST_RESTLESS:
            entry.give_up(first.changes[0].reason)
        elif first.results and all(change.is_filling for change in first.changes):
            # Likely a cache, so a trace that finds it filled can be compiled now.
            second = traced()
            if not isinstance(second, Uncompiled):
                second.undo()
            if isinstance(second, Trace):
                self._add(entry, second, signature, descriptions(arguments), changed)
        return first.results or _THIS_ONCE

    def _add(
        self, entry: Entry, traced: Trace, signature: Signature, now: dict[str, str], changed: str | None
    ) -> Graph:
        graph = Graph(traced, signature.tensors)
        entry.graphs, entry.restless = [graph, *entry.graphs[: MOST_BRANCHES - 1]], 0
        self.count(now, changed)
        return graph

    def count(self, now: dict[str, str], state: str | None) -> None:
        self._compilations += 1
        before, self._last = self._last, now
        if self._compilations != WARN_AFTER:
            return
        cause = f"{state or 'a setting of torch'} changed. Pass what changes as a tensor or float argument"
        changed = next((name for name in {**now, **before} if now.get(name) != before.get(name)), None)
        if changed is not None and state is None:
            cause = (
                f"{changed} went from {before.get(changed, 'nothing')} to {now.get(changed, 'nothing')}. "
                "Pad batches to one shape, and pass changing integers as tensors"
            )
        warn(f"jit has compiled this function {WARN_AFTER} times, most recently because {cause}.")


def _first_fitting(graphs: list[Graph], signature: Signature, roots: Sequence[Any]) -> Tree | Miss:
    broken, changed = [], None
    for graph in graphs:
        if isinstance(closed_over := graph.closed_over(roots), str):
            changed = changed or closed_over
        elif type(result := run_graph(graph, signature, closed_over, roots)) is Broken:
            broken.append(result)
        else:
            return result
    return Miss(f"the value read at {broken[-1].line}" if broken else changed, len(broken))


def run_graph(
    graph: Graph, signature: Signature, closed_over: list[Tensor], roots: Sequence[Any]
) -> Tree | Broken:
    if not graph.assumptions:
        return graph(signature, closed_over, roots)
    with Held() as lines:
        if type(result := graph(signature, closed_over, roots)) is Broken:
            lines.clear()
    return result


def _warn_uncompiled(reason: str) -> None:
    warn(f"jit runs this function uncompiled, which is right but slow, because {reason}.")


def call_with(f: Callable[..., Any], arguments: Tree, tensors: Sequence[Any]) -> Any:
    args, kwargs = substituted(arguments, iter(tensors))
    return f(*args, **kwargs)


def _call_on(f: Callable[..., Any], arguments: Tree, signature: Signature, tensors: list[Tensor]) -> Any:
    return call_with(f, arguments, [signature.floats.get(n, tensor) for n, tensor in enumerate(tensors)])


def call_uncompiled(entry: Entry, f: Callable[..., Any], arguments: Tree, signature: Signature) -> Any:
    if entry.is_watched:
        try:
            run = functools.partial(_call_on, f, arguments, signature)
            return guarded(run, signature.tensors, refuse_draws=True)
        except Exception as error:
            if not tracing.is_from_compiler(error):
                raise
            entry.is_watched = False
    return call_on_copies(f, arguments, signature)


def call_on_copies(f: Callable[..., Any], arguments: Tree, signature: Signature) -> Any:
    """With no watcher to notice a write, any argument may get one. Autograd itself protects its leaves."""
    tensors = [t if t.requires_grad and t.is_leaf else t.clone() for t in signature.tensors]
    return _call_on(f, arguments, signature, tensors)
