"""One call of a function as a graph, with what the graph depends on. Or why there can be none."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fgrad import _torch, tree
from fgrad._core.driver import copies, until_done
from fgrad._core.output import Line, unheard
from fgrad._core.plan import Plan
from fgrad._core.trees import Layout, tensor_leaves
from fgrad._core.watcher import Outcome, Restart
from fgrad._objects.dependencies import Dependencies
from fgrad._objects.guards import Guard
from fgrad._objects.parts import reachable_tensors
from fgrad._staging.aliases import owners
from fgrad._staging.captured import Captured, Reader, constants_of, lift
from fgrad._staging.effects import Change, Effects
from fgrad._staging.floats import has_slope_at_bounds
from fgrad._staging.loops.schedule import CompiledLoop
from fgrad._staging.prints import drop_void_prints
from fgrad._staging.tracing import GiveUp, Reads, Tracer
from fgrad._torch import tracing
from fgrad._torch.dispatch import Dispatching
from fgrad.errors import WriteToClosureError, is_out_of_memory, summary, users_line
from fgrad.tree.core import Tree, describe


@dataclass
class Trace:
    """`graph` takes the arguments' tensors, what `reader` gives, and `constants`.

    It returns the output's tensors, then, if there are assumptions, whether each holds.
    """

    graph: torch.fx.GraphModule
    guard: Guard
    reader: Reader
    closed_over: list[Tensor]
    constants: list[Tensor]
    output: Layout  # with logs, the result followed by each log's new entries
    logs: list[int]  # their places in the guard
    owners: list[int | None]  # of the outputs' memory
    returned_floats: list[int]  # the outputs that stand for Python floats
    assumptions: list[str]  # the line of each
    undo: Callable[[], None]  # takes back what it added to logs
    loops: list[CompiledLoop]  # which the graph names, and does not hold


@dataclass
class Uncompiled:
    """The function must run as it is, and the trace has left no mark.

    With no reason, because plain autograd is recording it.
    """

    reason: str | None
    may_be_watched: bool = True


@dataclass
class Changing:
    """The function changed Python state, which no graph would. A later call may find that state at rest."""

    changes: list[Change]
    results: list[Tree]  # the call's result, or nothing if the trace was taken back
    undo: Callable[[], None]
    printed: Sequence[Line] = ()  # by that call


def record(
    function: Callable[[list[Tensor]], Tree],
    tensors: Sequence[Tensor],
    floats: Collection[int],
    roots: Sequence[Any],
) -> Trace | Uncompiled | Changing:
    dependencies = Dependencies(roots)
    if dependencies.iterator:
        reason = f"it uses the iterator `{dependencies.iterator}`. Take the next item outside, and pass it in"
        return Uncompiled(reason, may_be_watched=False)
    has_slope_at_bounds()  # found out where no tracer is looking
    recording = _Recording(function, tensors, floats, dependencies)
    try:
        with unheard() as lines:
            answer = until_done(recording.attempt)
        if isinstance(answer, Changing) and answer.results:  # the trace was the call itself
            answer.printed = lines
        elif isinstance(answer, Trace):
            drop_void_prints(answer.graph, lines)
        return answer
    except WriteToClosureError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        hint = ". If it needs a Python float, mark that argument static" if floats else ""
        reason = f"the code at {users_line(error)} cannot be traced ({summary(error)}){hint}"
        return Uncompiled(reason, not (recording.has_effects or tracing.is_from_compiler(error)))


class _Recording:
    def __init__(
        self,
        function: Callable[[list[Tensor]], Tree],
        tensors: Sequence[Tensor],
        floats: Collection[int],
        dependencies: Dependencies,
    ) -> None:
        self._function, self._floats, self._dependencies = function, floats, dependencies
        self._roots = dependencies.objects[0]
        self._captured = Captured(self._roots)
        # Objects of their own, so that a tensor passed twice, or also closed over, is not taken for one.
        self._inputs = [
            t.detach().requires_grad_(t.requires_grad and torch.is_grad_enabled()) for t in tensors
        ]
        self.has_effects = False

    def attempt(self, plan: Plan) -> Trace | Uncompiled | Changing | Outcome:
        """A run whose result is of no use is taken back, since the function will run again."""
        runs: list[_Run] = []

        def flat(*traced: Tensor) -> list[Tensor]:
            given = copies(traced, plan)
            effects, floats = (
                Effects(self._dependencies, self._captured.objects),
                [given[n] for n in self._floats],
            )
            tracer = Tracer([*traced, *self._captured.tensors], plan, floats, effects.observer)
            runs.append(run := _Run(tracer, effects))
            return run.outputs(lambda: self._function(given))

        answer = None
        try:
            graph = tracing.trace(flat, self._inputs)
            answer = self._judged(graph, runs[0])
        finally:
            is_kept = isinstance(answer, Trace) or (isinstance(answer, Changing) and answer.results)
            if runs and not is_kept:
                self.has_effects |= bool(runs[0].effects.changes() or runs[0].effects.logged())
                runs[0].effects.undo()
        if isinstance(answer, Uncompiled):
            answer.may_be_watched = not self.has_effects
        return answer

    def _judged(self, graph: torch.fx.GraphModule, run: _Run) -> Trace | Uncompiled | Changing | Outcome:
        if isinstance(run.result, Outcome):
            return Uncompiled(run.result.reason) if isinstance(run.result, GiveUp) else run.result
        if run.changes and run.tracer.has_blanks:
            return Restart(Plan(runs_loops=True))
        if run.changes:
            # The trace was a real call, unless stand-ins for the arguments may have been stored.
            is_real = not self._floats and not any(tensor.requires_grad for tensor in self._inputs)
            return Changing(run.changes, [run.result] * is_real, run.effects.undo)
        outputs = tensor_leaves(run.output)
        if torch.is_grad_enabled() and any(output.requires_grad for output in outputs):
            return Uncompiled(None)
        for leaf in tree.leaves(run.output):
            if not isinstance(leaf, Tensor) and reachable_tensors([leaf]):
                verb = "returns or logs" if run.logged else "returns"
                return Uncompiled(f"it {verb} {describe(leaf)}, which holds tensors but is no tree")
        for key in run.logged:
            run.effects.unlog(key)  # the graph's first run adds them
        return self._trace(graph, run, outputs)

    def _trace(self, graph: torch.fx.GraphModule, run: _Run, outputs: list[Tensor]) -> Trace | Uncompiled:
        tracer, captured = run.tracer, self._captured
        used = constants_of(graph)
        reader, closed_over = captured.reader(tracer.seen | used.keys())
        read_anew = set(map(id, closed_over))
        constants = [tensor for identity, tensor in used.items() if identity not in read_anew]
        dependencies = Dependencies(self._roots, run.observer.ran)
        if dependencies.too_large:
            return Uncompiled(
                f"`{dependencies.too_large}` is too large to compare on each call. Make it a tensor, or "
                "pass in the part that is needed"
            )
        given_memory = {_torch.storage_key(tensor) for tensor in (*self._inputs, *captured.tensors)}
        if any(
            _torch.storage_key(t) in given_memory or _torch.storage_key(t) in tracer.made for t in constants
        ):
            return Uncompiled("it wraps a tensor where the tracer cannot follow, as nn.Parameter does")
        places = {id(dependencies.objects[place]): place for place in dependencies.logs}
        lift(graph, [*closed_over, *constants])
        return Trace(
            graph,
            Guard.of_graph(dependencies, set(map(id, captured.tensors)), run.observer.environment),
            reader,
            closed_over,
            constants,
            Layout(run.output),
            [places[key] for key in run.logged],
            owners(outputs, [*self._inputs, *closed_over]),
            [n for n, output in enumerate(outputs) if output in tracer.floats],
            tracer.lines,
            run.effects.undo,
            tracer.loops,
        )


class _Run:
    def __init__(self, tracer: Tracer, effects: Effects) -> None:
        self.tracer, self.effects, self.observer = tracer, effects, effects.observer
        self.result: Tree = None
        self.changes: list[Change] = []
        self.logged: dict[int, list[Any]] = {}

    @property
    def output(self) -> Tree:
        return (self.result, *self.logged.values()) if self.logged else self.result

    def outputs(self, function: Callable[[], Tree]) -> list[Tensor]:
        with (
            Dispatching(Reads(self.tracer)),
            _torch.announced_as_compiling(),
            torch.autograd.set_multithreading_enabled(False),  # or a GPU's backward pass goes unobserved
            self.observer.observing(),
            self.effects.generators.telling_threads_apart(),
        ):
            self.result = self.tracer.run(function)
        if isinstance(self.result, Outcome):
            return []
        self.changes = self.effects.changes()
        if self.changes:
            return []
        # A log of the call's values gains them on each call. Any other only counts traces.
        self.logged = {
            key: entries
            for key, entries in self.effects.logged().items()
            if self.tracer.reads_in_python or reachable_tensors(entries)
        }
        return tensor_leaves(self.output) + ([torch.stack(self.tracer.checks)] if self.tracer.checks else [])
