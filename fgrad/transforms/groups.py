"""Covering all examples: in one vectorised pass if possible, else in groups, else one at a time."""

from __future__ import annotations

import contextlib
import functools
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, cast

from fgrad.calls.watcher import Outcome, Plan, Restart
from fgrad.transforms.axes import Batch, Indices
from fgrad.transforms.batching.watcher import Promote, Split, Unsupported
from fgrad.transforms.generators import Draws

T = TypeVar("T")

# A vectorised pass over small tensors costs about this many turns of the plain loop.
_PASS_COST = 4
# So many passes are always granted, so that a small batch is never sent to the loop for its cost.
_FREE_PASSES = 16

# Which new tensors each function writes examples into, so that only its first call restarts.
_promotions: weakref.WeakKeyDictionary[Any, Plan] = weakref.WeakKeyDictionary()


@dataclass
class Coverage(Generic[T]):
    groups: list[Indices] = field(default_factory=list)
    results: list[T] = field(default_factory=list)
    loop_reason: str | None = None


def cover(
    function: object,
    batch: Batch,
    examples: range,
    together: Callable[[Indices, Plan], T | Outcome],
    in_loop: Callable[[Indices], T],
    *,
    loop_is_cheap: bool = True,
    may_share_draws: bool = False,
) -> Coverage[T]:
    """Run `together` on groups of examples, and `in_loop` on all that it cannot serve.

    The loop is the truth, so an error is the user's only if the loop raises it too. Unless `loop_is_cheap`,
    a vectorised pass over a single example is preferred to it.
    """
    draws = None if may_share_draws else Draws([function, *batch.objects])
    function = lasting(function)
    plan = _remembered_plan(function)
    done: Coverage[T] = Coverage()
    alike = batch.alike(examples)
    least = _PASS_COST if alike and loop_is_cheap else 0
    pending = [group for group in alike or [examples] if len(group) >= least]
    looped = [index for group in alike or () if len(group) < least for index in group]
    # In turns of the loop: what passes may still cost beyond the turns that they save.
    allowance = _FREE_PASSES * _PASS_COST + len(examples) // 4
    bug: Exception | None = None

    def attempt(group: Indices) -> T | Outcome:
        if batch.is_ragged:
            return Unsupported("the examples of a nested tensor differ in shape. Pad them instead")
        try:
            return together(group, plan)
        except Exception as error:
            return Unsupported.because(error)

    while pending:
        group = pending.pop()
        outcome = _without_draws(functools.partial(attempt, group), draws) if draws else attempt(group)
        if not isinstance(outcome, Outcome):
            done.groups.append(group)
            done.results.append(outcome)
        elif isinstance(outcome, Restart) and not outcome.needs <= plan:
            plan |= outcome.needs
            pending.append(group)
        elif isinstance(outcome, Split):
            allowance -= _PASS_COST + len(group) // (32 if loop_is_cheap else 4)
            parts = outcome.parts(group)
            extra = sum(max(_PASS_COST - len(part), 0) for part in parts)
            if allowance >= extra or not loop_is_cheap:
                allowance -= extra if loop_is_cheap else 0
                pending += parts if allowance >= 0 else [[index] for index in group]
                continue
            for part in parts:
                if len(part) >= _PASS_COST and allowance >= 0:
                    pending.append(part)
                else:
                    looped += part
                    done.loop_reason = done.loop_reason or f"too few examples agree on {outcome.what}"
        else:
            looped += group
            reason = (
                outcome.reason if isinstance(outcome, Unsupported) else "it writes in place to shared memory"
            )
            done.loop_reason = done.loop_reason or reason
            bug = bug or getattr(outcome, "bug", None)

    if looped:
        done.groups.append(sorted(looped))
        done.results.append(in_loop(done.groups[-1]))
    if alike:  # the loop is the usual way for such examples, and no news
        done.loop_reason = None
    if bug:
        bug.add_note(
            "The plain loop runs, so this is a bug in fgrad and no fault of your code. Please report it."
        )
        raise bug
    if promotions := {need for need in plan if isinstance(need, Promote)}:
        with contextlib.suppress(TypeError):
            _promotions[function] = set(promotions)
    return done


def _without_draws(attempt: Callable[[], T | Outcome], draws: Draws) -> T | Outcome:
    """All examples of a pass would share what it draws from NumPy or `random`."""
    outcome, name = draws.attempt(attempt)
    if name:
        return Unsupported(f"it draws from {name}. Draw with fgrad.random, from a key for each example")
    return cast("T | Outcome", outcome)


def lasting(function: object) -> object:
    """Bound methods and partials are often made anew for each call, but what they stand on is not."""
    while isinstance(function, (functools.partial, types.MethodType)):
        function = function.func if isinstance(function, functools.partial) else function.__self__
    return function


def _remembered_plan(function: object) -> Plan:
    try:
        return set(_promotions.get(function, ()))
    except TypeError:  # unhashable, or no weak references
        return set()
