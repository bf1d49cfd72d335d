"""The one loop that `jit` keeps as a loop. Its derivatives and its mapped form are such loops too."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fgrad import _torch
from fgrad._batching.batch import Batch
from fgrad._batching.driver import map_over
from fgrad._core.output import Line, emit, muted, output
from fgrad._core.plan import Plan
from fgrad._core.trees import has_gradient
from fgrad._core.watcher import is_differentiated
from fgrad._objects.parts import Sealed
from fgrad._staging.bodies import Body, Site, Step, first_example, trace_step
from fgrad._staging.loops.operator import LOOP, PRINTING_LOOP, registered, steps_skipped
from fgrad._staging.loops.schedule import CompiledLoop, Outline, Schedule, TooManySteps
from fgrad._staging.prints import printing_nodes
from fgrad._staging.tracing import tracers
from fgrad._torch import maps
from fgrad._torch.calls import requires_grad
from fgrad.transforms.linear import Flat, pull_back, push_forward

_MOST_EXPANDED = 2**22  # entries of a weight's per-example gradients, which a loop cannot keep in factors


@dataclass(frozen=True)
class Loop(Sealed):
    """`step` closes over no tensor of a transform, so it can run again under any other."""

    step: Step
    schedule: Schedule
    site: Site
    keeps_carries: bool = False  # as its last ys, for the way back


@dataclass(frozen=True)
class _Traced(Sealed):
    loop: Loop
    body: Body
    closes_over_nothing = True

    def varying(self, inputs: Iterable[int]) -> tuple[set[int], list[int]]:
        """The inputs and the outputs of a step that have a derivative in these inputs of the loop."""
        schedule, varying = self.loop.schedule, set(inputs)
        while True:
            outputs = [n for n, reads in enumerate(self.body.reads) if reads & varying]
            carried = {schedule.constants + n for n in outputs if n < schedule.carries}
            if carried <= varying:
                carries = (n for n in range(schedule.carries) if schedule.constants + n in varying)
                return varying, sorted({*carries, *outputs})
            varying |= carried

    def needed(self, outputs: Iterable[int]) -> tuple[set[int], set[int]]:
        """The inputs and the outputs of a step through which these outputs of the loop have a derivative."""
        schedule, needed = self.loop.schedule, set(outputs)
        while True:
            inputs = set().union(*(self.body.reads[n] for n in needed))
            carried = {n for n in range(schedule.carries) if schedule.constants + n in inputs}
            if carried <= needed:
                return inputs, needed
            needed |= carried


def bind(loop: Loop, tensors: Sequence[Tensor], count: Tensor | None = None) -> list[Tensor]:
    """The last carry and the ys, from `[*constants, *carry, *xs]`. No map may hold `count`."""
    tracked = [has_gradient(t) and loop.schedule.length is not None and is_differentiated(t) for t in tensors]
    with _torch.functions_unwatched():
        tensors = [t if is_tracked else t.detach() for t, is_tracked in zip(tensors, tracked, strict=True)]
        must_keep = not loop.keeps_carries and torch.is_grad_enabled() and any(map(requires_grad, tensors))
        traced, places = _traced(_keeping(loop) if must_keep else loop, tensors, tracked)
        outputs = _Loop.apply(traced, count, *(tensors[place] for place in places))
        varying = traced.varying(n for n, place in enumerate(places) if tracked[place])[1]
        outputs = [t if n in varying else t.detach() for n, t in enumerate(outputs)]
    return outputs[: len(outputs) - must_keep * loop.schedule.carries]


def _keeping(loop: Loop) -> Loop:
    def step(inputs: list[Tensor]) -> list[Tensor]:
        return [*loop.step(inputs), *loop.schedule.split(inputs)[1]]

    return replace(loop, step=step, keeps_carries=True)


def _traced(loop: Loop, tensors: Sequence[Tensor], tracked: Sequence[bool]) -> tuple[_Traced, list[int]]:
    """Without the constants that it does not use, and with the places of its other inputs."""
    schedule, end = loop.schedule, loop.schedule.constants + loop.schedule.carries
    examples = [first_example(tensor, leading=n >= end) for n, tensor in enumerate(tensors)]
    # A carry may come to have a derivative at any step.
    may_vary = [
        any(tracked) and has_gradient(example) if schedule.constants <= n < end else tracked[n]
        for n, example in enumerate(examples)
    ]
    body = trace_step(loop.step, examples, may_vary, loop.site)
    nodes = body.graph.graph.find_nodes(op="placeholder")
    is_used = [
        # A flag that says which examples are active is used only once the step is mapped.
        n >= schedule.constants or body.has_backward_code or nodes[n].users or example.dtype == torch.bool
        for n, example in enumerate(examples)
    ]
    places = list(itertools.compress(range(len(tensors)), is_used))
    for node in itertools.compress(nodes, (not used for used in is_used)):
        body.graph.graph.erase_node(node)
    body.reads = [{places.index(n) for n in reads} for reads in body.reads]
    body.inputs = [body.inputs[n] for n in places]

    def step(inputs: list[Tensor]) -> list[Tensor]:
        return loop.step(_replaced(examples, places, inputs))

    pruned = replace(schedule, constants=schedule.constants - (len(tensors) - len(places)))
    return _Traced(replace(loop, step=step, schedule=pruned), body), places


def _replaced(values: Sequence[Any], places: Sequence[int], new: Sequence[Any]) -> list[Any]:
    changes = dict(zip(places, new, strict=True))
    return [changes.get(n, value) for n, value in enumerate(values)]


def _partial(loop: Loop, inputs: list[Tensor], marked: Sequence[int], outputs: Collection[int]) -> Flat:
    """Some outputs of a step as a function of some inputs. All of its outputs are aux."""

    def function(given: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        with muted():
            found = loop.step(_replaced(inputs, marked, given))
        return [found[n] for n in outputs], found

    return function


def _emitted(traced: _Traced, count: Tensor | None, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Outside all transforms, the loop becomes an operator of the graph that is being traced."""
    body, site, (root, *_), tracer = traced.body, traced.loop.site, tracers(), tracers()[-1]
    tensors = [*body.constants, *tensors]
    if any(tensor.layout != torch.strided for tensor in tensors):
        site.refuse("it uses a sparse tensor")
    graph = body.graph.graph
    for node in reversed(graph.find_nodes(op="placeholder")[len(body.inputs) :]):
        next(iter(graph.nodes)).prepend(node)
    body.graph.recompile()
    schedule = traced.loop.schedule
    compiled = registered(
        CompiledLoop(
            body.graph,
            replace(
                schedule, constants=schedule.constants + len(body.constants), is_counted=count is not None
            ),
            list(map(Outline.of, [*body.constants, *body.inputs])),
            list(map(Outline.of, body.outputs)),
            body.checks,
            body.loops,
        )
    )
    if site.steps is None and schedule.length is not None and not root.plan.runs_loops:
        root.restart(Plan(runs_loops=True))  # to find out how much room it needs
    tracer.loops.append(compiled)
    if body.checks or site.steps is None:
        root.expect_errors(site.line)
    operator, arguments = LOOP, [compiled.key, tensors if count is None else [*tensors, count]]
    if printing_nodes(body.graph):
        output.prints += 1
        emit(marker := Line(None, str(output.prints)))
        operator, arguments = PRINTING_LOOP, [*arguments, marker.template]
    try:
        with steps_skipped(tracer.has_blanks):
            outputs: list[Tensor] = operator(*arguments)
    except TooManySteps as error:
        doublings = root.plan.more_steps.bit_length() + math.ceil(math.log2(error.factor)) + 2
        root.restart(Plan(more_steps=1 << doublings - 1))
    return outputs


class _Loop(torch.autograd.Function):
    closes_over_nothing = True

    @staticmethod
    def forward(traced: _Traced, count: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        with maps.outside():
            return tuple(_emitted(traced, count, tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], outputs: Sequence[Tensor]) -> None:
        ctx.traced, count, *tensors = inputs
        loop = ctx.traced.loop
        constants, _, xs = loop.schedule.split(tensors)
        kept = outputs[len(outputs) - loop.schedule.carries :] if loop.keeps_carries else ()
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(count, *constants, *kept, *xs)
        ctx.save_for_forward(count, *tensors)
        ctx.zeros = [has_gradient(t) and Outline.of(t) for t in outputs]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        count, *saved = ctx.saved_tensors
        with _torch.functions_unwatched():
            return None, None, *_backward(ctx.traced, count, saved, grads, ctx.needs_input_grad[2:])

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        # torch switches forward mode off here, which would make derivatives of higher order zero.
        with _torch.forward_mode(True), _torch.functions_unwatched():
            count, *saved = (t if t is None else forward_ad.unpack_dual(t).primal for t in ctx.saved_tensors)
            found = _forward(ctx.traced, count, cast(list[Tensor], saved), tangents)
            return tuple(
                found[n] if n in found else like.zeros() if like else None for n, like in enumerate(ctx.zeros)
            )

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], traced: _Traced, count: Any, *tensors: Tensor) -> Any:
        assert in_dims[1] is None
        outputs = _mapped(traced.loop, count, tensors, in_dims[2:], info.batch_size)
        return tuple(outputs), tuple(int(n >= traced.loop.schedule.carries) for n in range(len(outputs)))


def _cutter(*parts: Sequence[Any]) -> Callable[[Sequence[Tensor]], list[list[Tensor]]]:
    """Cuts a list into parts of these lengths."""
    ends = [0, *itertools.accumulate(map(len, parts))]
    return lambda values: [list(values[start:end]) for start, end in itertools.pairwise(ends)]


def _backward(
    traced: _Traced,
    count: Tensor | None,
    saved: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    is_wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Each step runs again from its kept carry. What has no gradient stays out, since 0 * inf is NaN."""
    loop, schedule, body = traced.loop, traced.loop.schedule, traced.body
    varying, reached = traced.varying(itertools.compress(itertools.count(), is_wanted))
    inputs, needed = traced.needed(n for n, g in enumerate(grads) if g is not None)
    outputs = [n for n in reached if n in needed]
    carried = [n for n in outputs if n < schedule.carries]
    summed = [n for n in sorted(varying & inputs) if n < schedule.constants]
    stacked = [n for n in sorted(varying & inputs) if n >= schedule.constants + schedule.carries]
    marked = [*(schedule.constants + n for n in carried), *summed, *stacked]
    if not marked:
        return [None] * len(saved)

    constants, kept, xs = schedule.split(saved)
    initial = [Outline.of(body.outputs[n]).zeros() if grads[n] is None else grads[n] for n in carried]
    totals = [Outline.of(body.inputs[n]).zeros() for n in summed]
    parts: list[list[Any]] = [
        constants,
        initial,
        totals,
        kept + xs,
        [grads[n] for n in outputs[len(carried) :]],
    ]
    cut, cut_result = _cutter(*parts), _cutter(carried, summed, stacked)

    def step(given: list[Tensor]) -> list[Tensor]:
        constants, later, totals, rest, of_ys = cut(given)
        inputs = constants + rest
        pull = pull_back(_partial(loop, inputs, marked, outputs), [inputs[n] for n in marked], [])[2]
        earlier, terms, of_xs = cut_result(pull(later + of_ys))
        return [*earlier, *map(torch.add, totals, terms), *of_xs]

    back = replace(schedule, carries=len(carried) + len(summed), reverse=not schedule.reverse)
    found = bind(Loop(step, back, loop.site), list(itertools.chain(*parts)), count)
    by_place = dict(zip(marked, found, strict=True))
    return [by_place.get(n) if is_wanted[n] else None for n in range(len(saved))]


def _forward(
    traced: _Traced, count: Tensor | None, saved: Sequence[Tensor], tangents: Sequence[Tensor | None]
) -> dict[int, Tensor]:
    """The tangents of those outputs that have one."""
    loop, schedule = traced.loop, traced.loop.schedule
    varying, outputs = traced.varying(n for n, tangent in enumerate(tangents) if tangent is not None)
    if not outputs:
        return {}
    marked = sorted(varying)
    vectors = [
        torch.zeros_like(t) if v is None and n in varying else v
        for n, (t, v) in enumerate(zip(saved, tangents, strict=True))
    ]
    moving = [[v for v in part if v is not None] for part in schedule.split(vectors)]
    parts = [part for pair in zip(schedule.split(saved), moving, strict=True) for part in pair]
    cut = _cutter(*parts)

    def step(given: list[Tensor]) -> list[Tensor]:
        inputs, directions = (list(itertools.chain(*cut(given)[start::2])) for start in (0, 1))
        function = _partial(loop, inputs, marked, outputs)
        _, primals, pushed = push_forward(function, [inputs[n] for n in marked], [], directions)
        return [*primals[: schedule.carries], *pushed]

    both = replace(
        schedule, constants=schedule.constants + len(moving[0]), carries=schedule.carries + len(moving[1])
    )
    found = bind(Loop(step, both, loop.site), list(itertools.chain(*parts)), count)
    return dict(zip(outputs, found[schedule.carries :], strict=True))


def _mapped(
    loop: Loop, count: Tensor | None, tensors: Sequence[Tensor], axes: Sequence[int | None], size: int
) -> list[Tensor]:
    """The examples are on axis 0 of each carry, and on axis 1 of each y."""
    constants, carry, xs = loop.schedule.split(list(zip(tensors, axes, strict=True)))
    if any(axis is not None and not t.stride(axis) and t.numel() > _MOST_EXPANDED for t, axis in constants):
        loop.site.refuse("the per-example gradients of a weight that it uses would not stay in factors")
    moved = [
        *(t if axis is None else t.movedim(axis, 0) for t, axis in constants),
        *(t.expand(size, *t.shape) if axis is None else t.movedim(axis, 0) for t, axis in carry),
        *(t if axis is None else t.movedim(axis, 1) for t, axis in xs),
    ]
    in_axes = [None if axis is None else 0 for _, axis in (*constants, *[(None, 0)] * len(carry), *xs)]

    def step(given: list[Tensor]) -> list[Tensor]:
        outputs, loop_reason = map_over(loop.step, Batch((given,), (in_axes,), may_be_empty=True))
        if loop_reason:
            loop.site.refuse(loop_reason)
        return list(outputs)

    return bind(replace(loop, step=step), moved, count)
