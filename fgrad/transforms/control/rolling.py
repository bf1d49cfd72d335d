"""From a user's function, with its trees and its closure, to a loop that `jit` keeps as a loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fgrad import _torch, tree
from fgrad._core.interceptor import interceptors
from fgrad._core.trees import Layout, tensor_leaves
from fgrad._core.watcher import substituted
from fgrad._objects.binding import bound_now
from fgrad._objects.closures import Closure
from fgrad._objects.dependencies import Dependencies
from fgrad._objects.guards import Guard
from fgrad._objects.parts import reachable, reachable_tensors
from fgrad._staging.bodies import Site
from fgrad._staging.effects import Effects
from fgrad._staging.loops.schedule import Schedule
from fgrad._staging.tracing import tracers
from fgrad._torch.devices import autocast_settings, under_autocast
from fgrad.errors import users_line, users_place
from fgrad.transforms.control.primitive import Loop, bind
from fgrad.tree.core import Tree, leaves_like
from fgrad.tree.display import place


def site_of(function: Callable[..., Any], steps: int | None) -> Site | None:
    """None where the call runs in plain Python: outside `jit`, or where each of its steps must be seen."""
    if not (running_tracers := tracers()) or interceptors():
        return None
    key: Any = users_place(), getattr(function, "__code__", type(function)), steps
    return None if key in running_tracers[0].plan.unrolled else Site(key, users_line(), steps)


def is_traced_float(value: Any) -> bool:
    """Whether it is a tensor that stands for a Python float under `jit`."""
    return any(value in tracer.floats for tracer in tracers())


def rolled(
    f: Callable[[Tree, Tree], tuple[Tree, Tree]],
    init: Tree,
    xs: Tree,
    site: Site,
    length: int | None,
    reverse: bool = False,
    count: Tensor | None = None,
) -> tuple[Tree, Tree]:
    """`scan`, as the loop that `Schedule` describes. Leaves that are no tensors are the same in each step."""
    step = _Step(f, init, xs, site)
    tensors = substituted([*step.closure.tensors, *tensor_leaves(init), *tensor_leaves(xs)])
    schedule = Schedule(len(step.closure.tensors), len(step.carry), length, reverse)
    outputs = bind(Loop(step, schedule, site), tensors, count)
    tracers()[-1].floats.add(outputs[n - schedule.constants] for n in step.floats if n >= schedule.constants)
    return step.carry.filled(outputs[: schedule.carries]), step.y.filled(outputs[schedule.carries :])


class _Step:
    """`f` on flat tensors. It runs again for each derivative, and must then do what it would do now."""

    y: Layout

    def __init__(self, f: Callable[..., tuple[Tree, Tree]], init: Tree, xs: Tree, site: Site) -> None:
        self._roots, self._site = [bound_now(f)], site
        self.closure, self.carry, self._x = Closure(self._roots[0]), Layout(init), Layout(xs)
        self.floats = [
            n for n, t in enumerate(self.closure.tensors + tensor_leaves(init)) if is_traced_float(t)
        ]
        self._autocast, self._dtype = autocast_settings(), torch.get_default_dtype()
        dependencies = Dependencies(self._roots)
        if name := dependencies.too_large or dependencies.iterator:
            site.refuse(f"it could change `{name}` unseen")
        self._guard = Guard.of_graph(dependencies, (), {})

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        if name := self._guard.change(self._roots) or (self._dtype != torch.get_default_dtype() and "dtype"):
            self._site.refuse(f"`{name}` changes after the loop, which its derivative runs again")
        tracer, count = tracers()[-1], len(self.closure.tensors)
        constants = inputs[:count]
        own = [tensor.clone() for tensor in inputs[count:]]  # it may write to these
        tracer.floats.add([*constants, *own][n] for n in self.floats)
        carry = self.carry.filled(own[: len(self.carry)])
        with under_autocast(self._autocast):
            new, y = self._run(constants, carry, self._x.filled(own[len(self.carry) :]))
        seen = zip(self.closure.tensors, constants, strict=True)
        tracer.seen.update([id(original) for original, given in seen if id(given) in tracer.seen])
        self.y = Layout(y)
        return [*self._carried(carry, new), *tensor_leaves(y)]

    def _run(self, constants: Sequence[Tensor], carry: Tree, x: Tree) -> tuple[Tree, Tree]:
        function = self.closure.over(constants)
        reached, given = reachable([function]), set(map(id, constants))
        if any(isinstance(t, Tensor) and _torch.is_wrapped(t) and id(t) not in given for t in reached):
            self._site.refuse("it reaches a tensor of a transform through a class or a module")
        effects = Effects(Dependencies([function]), reached)
        result: tuple[Tree, Tree] = function(carry, x)
        for change in effects.changes():
            effects.undo()
            self._site.refuse(change.reason)
        if any(map(reachable_tensors, effects.logged().values())):
            self._site.refuse("it appends tensors to a list. Return them as the y of a scan")
        if any(not isinstance(leaf, Tensor) and reachable_tensors([leaf]) for leaf in tree.leaves(result)):
            self._site.refuse("it returns an object that holds tensors but is no tree")
        return result

    def _carried(self, old: Tree, new: Tree) -> list[Tensor]:
        found = []
        for (path, before), after in zip(tree.leaves_with_path(old), leaves_like(old, new, ""), strict=True):
            if isinstance(before, Tensor) and is_traced_float(before) == is_traced_float(after):
                found.append(after)
            elif isinstance(before, Tensor) or type(before) is not type(after) or before != after:
                self._site.refuse(
                    f"its carry has a Python value that changes, at {place(path)}. Use a tensor"
                )
        return found
