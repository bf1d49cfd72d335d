"""The graphs of a jitted function that is called inside transforms, or under autograd.

Each is traced from the function itself, so it has the derivatives that the function has. Its inputs are the
arguments and those closed-over tensors that are followed from outside.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fgrad import _torch, tree
from fgrad._core.trees import map_tensor_leaves
from fgrad._objects.binding import bound_now
from fgrad._objects.parts import reachable_tensors
from fgrad._staging import closures
from fgrad._staging.captured import Reader
from fgrad._staging.compiling import laid_out
from fgrad._staging.graph import Broken, Graph
from fgrad._staging.jit import (
    MOST_BRANCHES,
    MOST_RESTLESS,
    Cache,
    Entry,
    Miss,
    call_with,
    compiling_lock,
    run_graph,
)
from fgrad._staging.recording import Changing, Trace, Uncompiled, record
from fgrad._staging.signature import Signature
from fgrad._staging.tracing import tracers
from fgrad._torch.devices import autocast_settings
from fgrad.errors import ChangedError, WriteToClosureError
from fgrad.tree.core import Tree, describe

Function = Callable[[Sequence[Tensor]], Tree]


class Step(Hashable, Protocol):
    """A transform, as a hashable value."""

    def __call__(self, function: Function, tensors: Sequence[Tensor], /) -> Tree: ...


class Declined(Exception):
    """There is no graph for the call, and nothing has happened yet."""


class Programs:
    """What is known of the nested calls with one signature."""

    def __init__(self) -> None:
        self.reader: Reader | None = None
        self.cache = Cache()  # for that reader
        self.readers = Entry()  # its budget is for new readers
        self.predictions: dict[Hashable, Any] = {}

    def widen(self, roots: Sequence[Any]) -> bool:
        """Whether more tensors have become inputs."""
        if (wider := closures.widened(roots, self.reader)) is None:
            return False
        self.readers.compilations += 1
        self.reader, self.cache = wider, Cache()
        return True


class Run(NamedTuple):
    result: Tree
    inputs: list[Tensor]  # of the graph, but for its constants
    notes: Any


class _Graph(Graph):
    notes: Any = None


@dataclass(eq=False)
class _Past:
    """What the first graph of a call read, besides its inputs."""

    graph: Graph
    closed_over: list[Tensor]
    versions: list[int]


class Call:
    """`tensors` are its inputs: the arguments' tensors, then those that it closes over."""

    def __init__(
        self, f: Callable[..., Any], arguments: Tree, signature: Signature, programs: Programs
    ) -> None:
        self._arguments, self._signature, self.programs = arguments, signature, programs
        self._roots: Sequence[Any] = (f, *signature.objects)
        self._functions = [f]
        programs.readers.calls += 1
        closed = None if programs.reader is None else closures.read(programs.reader, self._roots)
        if closed is None:
            if not programs.readers.may_compile(Miss("a container of tensors that it closes over", 0)):
                raise Declined
            programs.widen(self._roots)
        assert programs.reader is not None
        self.reader, self._cache = programs.reader, programs.cache
        self._originals = closed or self.reader(self._roots) or []
        floats = signature.floats
        given = (
            [t for n, t in enumerate(signature.tensors) if n not in floats] if floats else signature.tensors
        )
        self.tensors = given + self._originals
        if not all(type(t) in (Tensor, torch.nn.Parameter) and _is_dense(t) for t in self.tensors):
            raise Declined
        self.has_grad, self.autocast = torch.is_grad_enabled(), autocast_settings()
        self._are_linked = len(set(map(id, self.tensors))) < len(self.tensors) or not all(
            t.is_leaf and not _torch.is_wrapped(t) for t in self.tensors
        )
        self._past: _Past | None = None

    def run(
        self,
        steps: tuple[Step, ...],
        tensors: Sequence[Tensor],
        finish: Callable[[Trace], tuple[Trace, Any] | Uncompiled] | None = None,
    ) -> Run:
        """The function under these transforms, innermost first. No transform may be on.

        `finish` may change a new trace, and give notes to keep with it.
        """
        plain = [tensor.detach() for tensor in tensors]
        with torch.set_grad_enabled(self.has_grad):
            given = [*self._signature.floats.values(), *plain]
            signature, entry = self._cache.find(given, steps, self._are_linked)
            found = self._first_fitting(entry.graphs, signature)
            if type(found) is Miss:
                if not entry.may_compile(found):
                    raise Declined
                with compiling_lock:
                    graph = self._compiled(entry, steps, signature, finish)
                found = self._first_fitting([graph], signature)
        if isinstance(found, Miss):  # compiled arithmetic may round otherwise, and so break an assumption
            raise Declined
        return found

    def run_uncompiled(self, steps: tuple[Step, ...], tensors: Sequence[Tensor]) -> Tree:
        return self._transformed(steps, list(self._signature.floats.values()), [])(tensors)

    def keep_variables(self) -> None:
        """The function may have to run again for a derivative, after a loop has bound them anew."""
        if len(self._functions) == 1:
            self._functions.append(bound_now(self._functions[0]))

    def go_back(self) -> None:
        """Makes later runs those of the function as it was in the first."""
        past = self._past
        assert past is not None
        changed = "a tensor that it closes over"
        for f in self._functions:
            roots = (f, *self._roots[1:])
            with torch.set_grad_enabled(self.has_grad):
                found, originals = past.graph.closed_over(roots), closures.read(self.reader, roots)
            if isinstance(found, str):
                changed = found
            elif originals is not None and are_unchanged(found, past.closed_over, past.versions):
                self._roots, self._originals = roots, originals
                return
        raise ChangedError(
            f"The derivative of a jitted function needs {changed}, which has changed since the call. Pass "
            "it as an argument, or put jit around the derivative."
        )

    def _first_fitting(self, graphs: Sequence[Any], signature: Signature) -> Run | Miss:
        miss = Miss(None, 0)
        for graph in graphs:
            closed_over = graph.closed_over(self._roots)
            if isinstance(closed_over, str) or any(map(_torch.is_wrapped, closed_over)):
                miss.changed = miss.changed or (closed_over if isinstance(closed_over, str) else None)
            elif type(result := run_graph(graph, signature, closed_over, self._roots)) is Broken:
                miss = Miss(f"the value read at {result.line}", miss.branches + 1)
            else:
                self._past = self._past or _Past(graph, closed_over, versions(closed_over))
                return Run(result, signature.tensors + closed_over, graph.notes)
        return miss

    def _compiled(self, entry: Entry, steps: tuple[Step, ...], signature: Signature, finish: Any) -> _Graph:
        if self._past is None and self.programs.widen(self._roots):
            raise Declined
        entry.compilations += 1
        traced, notes = self._traced(steps, signature), None
        if isinstance(traced, Trace) and finish:
            finished = finish(traced)
            traced, notes = finished if isinstance(finished, tuple) else (finished, None)
        if isinstance(traced, Trace):
            graph = _Graph(traced, signature.tensors)
            graph.notes = notes
            entry.graphs, entry.restless = [graph, *entry.graphs[: MOST_BRANCHES - 1]], 0
            return graph
        if isinstance(traced, Uncompiled):
            entry.give_up(traced.reason or _OUT_OF_REACH)
        else:  # the first change may fill a cache
            entry.restless += 1
            if entry.restless == MOST_RESTLESS:
                entry.give_up(traced.changes[0].reason)
        raise Declined

    def _traced(self, steps: tuple[Step, ...], signature: Signature) -> Trace | Uncompiled | Changing:
        """It leaves no mark."""
        count = len(signature.floats)
        wrapped: list[Tensor] = []

        def function(given: list[Tensor]) -> Tree:
            result = self._transformed(steps, given[:count], wrapped)(given[count:])
            tracers()[0].seen.difference_update(map(id, self._originals))  # a loop notes them, but reads none
            return result

        try:
            traced = record(function, laid_out(signature.tensors), signature.floats, self._roots)
        except WriteToClosureError:
            return Uncompiled("it writes to a tensor that it closes over")
        if isinstance(traced, Changing) and traced.results:
            traced.undo()
        if not isinstance(traced, Trace):
            return traced
        memory = set(map(_torch.storage_key, wrapped))
        if traced.logs:
            return Uncompiled("it appends to a list inside a transform or under autograd. Return the value")
        if any(map(closures.is_followed, (*traced.closed_over, *traced.constants))) or not memory.isdisjoint(
            map(_torch.storage_key, traced.constants)
        ):
            return Uncompiled(_OUT_OF_REACH)
        return traced

    def _transformed(self, steps: tuple[Step, ...], floats: Sequence[Any], wrapped: list[Tensor]) -> Function:
        function: Function = functools.partial(self._call, floats, wrapped)
        for step in steps:
            function = functools.partial(step, function)
        return function

    def _call(self, floats: Sequence[Any], wrapped: list[Tensor], tensors: Sequence[Tensor]) -> Tree:
        count = len(tensors) - len(self._originals)
        given = list(tensors[:count])
        for place, value in zip(self._signature.floats, floats, strict=True):
            given.insert(place, value)
        substitution = closures.Substitution(self._originals, tensors[count:], self._are_linked, wrapped)
        result = substitution.around(lambda: call_with(self._roots[0], self._arguments, given))
        for leaf in tree.leaves(result):
            if any(leaf in tracer.floats for tracer in tracers()):
                closures.stop_tracing("it returns a Python float beside what is transformed. Return a tensor")
            if not isinstance(leaf, Tensor) and reachable_tensors([leaf]):
                closures.stop_tracing(f"it returns {describe(leaf)}, which holds tensors but is no tree")
        return map_tensor_leaves(substitution.stand_in, result)


_OUT_OF_REACH = (
    "it stores or closes over a tensor that is differentiated or mapped. Pass that in, or return it"
)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)


def versions(tensors: Sequence[Tensor]) -> list[int]:
    return [-1 if tensor.is_inference() else _torch.version(tensor) for tensor in tensors]


def are_unchanged(now: Sequence[Tensor], before: Sequence[Tensor], their_versions: list[int]) -> bool:
    return list(map(id, now)) == list(map(id, before)) and versions(now) == their_versions
