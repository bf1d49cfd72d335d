"""What earlier runs of a function have shown that it needs, and the one cache of that."""

from __future__ import annotations

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass


@dataclass(frozen=True)
class Plan:
    """How to run a function. The empty plan is the fastest, and each need gives up a shortcut.

    A need never changes a result, so a plan that asks for too much is only slower.
    """

    # The places of the protected tensors that it writes to, and must get copies of.
    copies: frozenset[int] = frozenset()
    # Fused kernels run in plain operations, since their higher derivatives are missing or wrong.
    unfused: bool = False
    # Contexts that note the arguments of its `autograd.Function`s, for their second derivatives.
    observers: frozenset[Callable[[], contextlib.AbstractContextManager[None]]] = frozenset()

    # Under vmap: the origins of new tensors that it writes examples into, so that each needs its own.
    promoted: frozenset[Hashable] = frozenset()
    # Under vmap: it would notice a copy in the place of a view, or a write that was put off.
    exact_aliasing: bool = False

    # For per-example gradients: it differentiates by itself, and so uses weights where no rule sees it.
    no_rules: bool = False
    # For per-example gradients: it overwrites an input that a rule has recorded.
    copies_inputs: bool = False
    # For per-example gradients: its activation checkpoints cannot run again in backward.
    no_checkpoints: bool = False

    # Under jit: the calls of loops and branches that must run in plain Python.
    unrolled: frozenset[Hashable] = frozenset()
    # Under jit: it needs the values behind a loop, so the trace must take the loop's steps.
    runs_loops: bool = False
    # Under jit: its highest bit says how often to double the steps that a `while_loop` has room for.
    more_steps: int = 0

    # Of a model: it draws from generators of its own, of which each call has new copies.
    seeds_generators: bool = False
    # Of a model: it differentiates, so what requires grad in the original must really do so.
    tracks_parameters: bool = False

    def __or__(self, other: Plan) -> Plan:
        if other is EMPTY or self is EMPTY:
            return self if other is EMPTY else other
        return Plan(**{name: need | getattr(other, name) for name, need in vars(self).items()})

    def covers(self, other: Plan) -> bool:
        return self | other == self


EMPTY = Plan()
UNFUSED = Plan(unfused=True)

_plans: weakref.WeakKeyDictionary[object, Plan] = weakref.WeakKeyDictionary()


def recall(function: object) -> Plan:
    """What was remembered for the function, so that only its first call has to start again."""
    try:
        return _plans.get(_owner(function), EMPTY)
    except TypeError:  # unhashable, or no weak references
        return EMPTY


def remember(function: object, needs: Plan) -> None:
    with contextlib.suppress(TypeError):
        _plans[_owner(function)] = recall(function) | needs


def _owner(function: object) -> object:
    """Wrappers, methods and partials are often made anew for each call, but what they stand on is not."""
    if isinstance(function, (functools.partial, types.MethodType)):
        return _owner(function.func if isinstance(function, functools.partial) else function.__self__)
    if isinstance(function, types.FunctionType) and hasattr(function, "__wrapped__"):
        return _owner(function.__wrapped__)
    return function
