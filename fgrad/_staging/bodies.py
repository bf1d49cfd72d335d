"""Tracing one step of a loop, apart from the trace and the transforms that surround it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from fgrad import _torch
from fgrad._core.driver import until_done
from fgrad._core.output import Held
from fgrad._core.plan import Plan
from fgrad._core.trees import has_gradient
from fgrad._core.watcher import Outcome, Restart, running
from fgrad._staging.captured import constants_of, lift
from fgrad._staging.compiling import laid_out
from fgrad._staging.loops.schedule import CompiledLoop
from fgrad._staging.prints import drop_void_prints
from fgrad._staging.tracing import GiveUp, Reads, Tracer, tracers
from fgrad._torch import graph as autograd_graph
from fgrad._torch import maps, tracing
from fgrad._torch.devices import without_autocast
from fgrad._torch.dispatch import Dispatching
from fgrad.errors import is_out_of_memory, summary, users_line, warn

Step = Callable[[list[Tensor]], list[Tensor]]

_LONG = 50  # steps, from which unrolling is slow enough for a warning


@dataclass(frozen=True)
class Site:
    """A call of a loop or a branch in the traced function."""

    key: Hashable  # the same in each trace
    line: str
    steps: int | None  # None if values decide

    def refuse(self, reason: str) -> NoReturn:
        """Traces the function again with this call in plain Python, unless that leaves nothing to compile."""
        root = tracers()[0]
        if self.steps is None:
            root.abandon(GiveUp(f"the loop at {self.line} cannot be compiled: {reason}"))
        if self.steps >= _LONG:
            warn(
                f"jit unrolls the {self.steps} steps at {self.line}, which compiles slowly, because {reason}."
            )
        root.restart(Plan(unrolled=frozenset([self.key])))


@dataclass
class Body:
    """`graph` takes the step's inputs and `constants`. It gives its outputs, and whether each check holds."""

    graph: torch.fx.GraphModule
    inputs: list[Tensor]
    constants: list[Tensor]
    outputs: list[Tensor]
    checks: list[str]  # their lines
    reads: list[set[int]]  # for each output, the tracked inputs in which it has a derivative
    has_backward_code: bool  # which may use an input that the graph does not
    loops: list[CompiledLoop]


def first_example(tensor: Tensor, leading: int = 0) -> Tensor:
    """Plain values that stand for a tensor of any transform, without so many of its leading axes."""
    with maps.outside(), _torch.untraced():
        values, levels = maps.opened(tensor)
        shape = values.shape[len(levels) + leading :]
        return values[(0,) * (len(levels) + leading)] if values.numel() else values.new_zeros(shape)


def trace_step(step: Step, examples: Sequence[Tensor], tracked: Sequence[bool], site: Site) -> Body:
    """The examples' values do not matter, since the step may read none."""
    outer = tracers()
    try:
        with _apart():
            found = until_done(lambda plan: _attempt(step, examples, tracked, plan, outer))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        site.refuse(f"the code at {users_line(error)} fails on its own ({summary(error)})")
    return site.refuse(found) if isinstance(found, str) else found


@contextlib.contextmanager
def _apart() -> Iterator[None]:
    before = vars(running).copy()
    devices = [mode for mode in _torch.mode_stack() if isinstance(mode, _torch.DefaultDevice)]
    with (
        _torch.Suspension(1),
        _torch.untraced(),
        _torch.Modes(devices),
        _torch.functions_watched(),
        _torch.outside_checkpoints(),
        _torch.forward_mode(True),
        without_autocast(),
        torch.enable_grad(),
    ):
        running.watchers, running.is_in_reverse, running.function = [], False, None
        try:
            yield
        finally:
            vars(running).update({name: before[name] for name in _KEPT_APART})


_KEPT_APART = ("watchers", "is_in_reverse", "function", "outermost")


def _attempt(
    step: Step, examples: Sequence[Tensor], tracked: Sequence[bool], plan: Plan, outer: Sequence[Tracer]
) -> Body | str | Outcome:
    inputs = [
        example.detach().requires_grad_(is_tracked)
        for example, is_tracked in zip(laid_out(list(examples)), tracked, strict=True)
    ]
    tracer = Tracer([*inputs, *outer[0].protected], plan, [], outer[0].observer, outer)
    results: list[Any] = []

    def checked(given: list[Tensor]) -> list[Tensor]:
        outputs = [output.resolve_conj().resolve_neg().contiguous() for output in step(given)]
        assert tracer.gathers
        tracer.gathers.check([*outputs, *tracer.protected])
        return outputs

    def flat(*given: Tensor) -> list[Tensor]:
        with Dispatching(Reads(tracer)):
            results.append(outputs := tracer.run(lambda: checked(list(given))))
        return [] if isinstance(outputs, Outcome) else [*outputs, *tracer.checks]

    with Held() as lines:
        try:
            graph = tracing.trace(flat, inputs)
            drop_void_prints(graph, lines)
        finally:
            lines.clear()
    [outputs] = results
    if isinstance(outputs, Restart) and outputs.needs.copies:
        return "it writes to a tensor that it closes over"
    if isinstance(outputs, Outcome):
        return outputs.reason if isinstance(outputs, GiveUp) else outputs
    constants = list(constants_of(graph).values())
    own = {*map(_torch.storage_key, inputs), *tracer.made}
    if any(_torch.storage_key(t) in own or (t.requires_grad and any(tracked)) for t in constants):
        return "it reaches a tensor in a way that the tracer cannot follow"
    lift(graph, constants)
    places = {id(tensor): place for place, tensor in enumerate(inputs)}
    reads = [{places[leaf] for leaf in _leaves(output) if leaf in places} for output in outputs]
    has_code = any(not getattr(code, "closes_over_nothing", False) for code in tracer.backward_code)
    inputs, outputs = ([tensor.detach() for tensor in part] for part in (inputs, outputs))
    return Body(graph, inputs, constants, outputs, tracer.lines, reads, has_code, tracer.loops)


def _leaves(output: Tensor) -> set[int]:
    """Their ids."""
    if not (has_gradient(output) and output.requires_grad):
        return set()
    return {id(output), *(id(getattr(node, "variable", None)) for node in autograd_graph.nodes([output]))}
