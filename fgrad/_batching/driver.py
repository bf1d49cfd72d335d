"""Running a function on all examples: in one vectorised pass, or else in groups, or else one at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, cast

from torch import Tensor

from fgrad import _torch
from fgrad._batching.batch import Batch, join_trees
from fgrad._batching.watcher import MapWatcher, Split, Unsupported
from fgrad._core.driver import copies, counted, guarded
from fgrad._core.indices import Indices, chunks
from fgrad._core.interceptor import interceptors
from fgrad._core.output import muted
from fgrad._core.plan import Plan, recall, remember
from fgrad._core.trees import map_tensor_leaves
from fgrad._core.watcher import Outcome, Restart
from fgrad._objects.generators import Draws
from fgrad._torch.calls import Args, Kwargs
from fgrad.tree.core import Tree

T = TypeVar("T")
W = TypeVar("W", bound=MapWatcher)
# (the shared tensors, args, kwargs) -> a tree
Mapped = Callable[[list[Tensor], Args, Kwargs], Tree]

_RESULT = "The result of the mapped function"
# A vectorised pass over small tensors costs about this many turns of the plain loop.
_PASS_COST = 4
# So many passes are always granted, so that a small batch is never sent to the loop for its cost.
_FREE_PASSES = 16


@dataclass
class Groups(Generic[T]):
    groups: list[Indices] = field(default_factory=list)
    results: list[T] = field(default_factory=list)
    loop_reason: str | None = None


def vectorized(
    function: Mapped,
    batch: Batch,
    group: Indices,
    plan: Plan,
    shared: Sequence[Tensor],
    watcher_of: Callable[[_torch.VmapLevel, list[Tensor], Plan], W],
) -> tuple[Tree | Outcome, W]:
    """One pass under vmap. Each tensor of the result has a leading axis over the group."""
    stacks, axes = batch.stacks(group)
    with _torch.VmapLevel(len(group)) as level:
        watcher = watcher_of(level, [*shared, *stacks], plan)
        with level.suspended():
            own = [watcher.enter_parameter(index, tensor) for index, tensor in enumerate(shared)]
            stacks = copies(watcher.protected, plan, len(shared))
            given = [
                watcher.enter_constant(index, tensor) if axis is None else batch.enter(watcher, tensor, axis)
                for index, (tensor, axis) in enumerate(zip(stacks, axes, strict=True), len(shared))
            ]
        result = watcher.run(lambda: batch.call(functools.partial(function, own), given, group, watcher))
    return result if isinstance(result, Outcome) else map_tensor_leaves(level.unwrap, result), watcher


def alone(function: Mapped, batch: Batch, index: int, shared: Sequence[Tensor] = ()) -> Tree:
    """On one example, without vmap. Each tensor of the result has a leading axis of size 1."""
    count = len(shared)

    def run(given: list[Tensor]) -> Tree:
        return function(given[:count], *batch.arguments_of(index, given[count:]))

    result = guarded(run, [*shared, *batch.tensors_of(index)], refuse_draws=True)
    return map_tensor_leaves(lambda tensor: tensor.unsqueeze(0), result)


def map_over(
    f: Callable[..., Any],
    batch: Batch,
    chunk_size: int | None = None,
    *,
    shared: Sequence[Tensor] | None = None,
    may_share_draws: bool = False,
) -> tuple[Tree, str | None]:
    """The results stacked on axis 0, and why the loop had to run, if it did.

    If `shared` is given, stand-ins for those tensors are the first argument of `f`.
    """

    def function(own: list[Tensor], args: Args, kwargs: Kwargs) -> Tree:
        return f(*args, **kwargs) if shared is None else f(own, *args, **kwargs)

    def at_once(group: Indices, plan: Plan) -> Tree | Outcome:
        watcher_of = functools.partial(MapWatcher, collectors=collectors)
        return vectorized(function, batch, group, plan, shared or (), watcher_of)[0]

    def in_loop(indices: Indices) -> Tree:
        results = [alone(function, batch, index, shared or ()) for index in indices]
        return join_trees(results, [range(len(indices))], _RESULT)

    if not batch.size:
        with muted():
            return map_tensor_leaves(lambda tensor: tensor[:0], alone(function, batch.made_up(), 0)), None
    collectors = [interceptor for interceptor in interceptors() if interceptor.keeps_tensors]
    if collectors and batch.size == 1:
        return in_loop([0]), None
    done = [
        in_groups(f, batch, chunk, at_once, in_loop, may_share_draws=may_share_draws)
        for chunk in chunks(batch.size, chunk_size)
    ]
    results, groups = [r for part in done for r in part.results], [g for part in done for g in part.groups]
    loop_reason = next((part.loop_reason for part in done if part.loop_reason), None)
    return join_trees(results, groups, _RESULT), loop_reason


def in_groups(
    function: object,
    batch: Batch,
    examples: range,
    at_once: Callable[[Indices, Plan], T | Outcome],
    in_loop: Callable[[Indices], T],
    *,
    loop_is_cheap: bool = True,
    may_share_draws: bool = False,
) -> Groups[T]:
    """Run `at_once` on groups of examples, and `in_loop` on all that it cannot serve.

    The loop is the truth, so an error is the user's only if the loop raises it too. Unless `loop_is_cheap`,
    a vectorised pass over a single example is preferred to it.
    """
    draws = None if may_share_draws or batch.is_ragged else Draws([function, *batch.objects])
    plan = recall(function)
    done: Groups[T] = Groups()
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
            return at_once(group, plan)
        except Exception as error:
            return Unsupported.because(error)

    def without_draws(group: Indices) -> T | Outcome:
        outcome, drawn = draws.attempt(functools.partial(attempt, group)) if draws else (attempt(group), None)
        if drawn:  # all examples of a pass would share the numbers
            return Unsupported(f"it draws from {drawn}. Draw with fgrad.random, from a key for each example")
        return cast("T | Outcome", outcome)

    while pending:
        group = pending.pop()
        outcome = counted(without_draws, group)
        if not isinstance(outcome, Outcome):
            done.groups.append(group)
            done.results.append(outcome)
        elif isinstance(outcome, Restart) and not plan.covers(outcome.needs):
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
    if plan.promoted:  # other needs depend on the arguments, or on the transforms further out
        remember(function, Plan(promoted=plan.promoted))
    return done
