"""Running a function again with a better plan, until it goes through."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor

from fgrad._core.output import Held
from fgrad._core.plan import EMPTY, Plan
from fgrad._core.watcher import Outcome, Restart, Watcher
from fgrad._kernels.draws import Keys
from fgrad.errors import WriteToClosureError

A = TypeVar("A")
T = TypeVar("T")


def counted(attempt: Callable[[A], T], argument: A) -> T:
    """`attempt(argument)`, which prints nothing if it gives an outcome."""
    with Held() as lines:
        if isinstance(result := attempt(argument), Outcome):
            lines.clear()
    return result


def until_done(attempt: Callable[[Plan], T | Outcome], plan: Plan = EMPTY) -> T:
    """Repeat an attempt that can only ask for restarts. Plans only grow, so this ends."""
    while isinstance(result := counted(attempt, plan), Outcome):
        assert isinstance(result, Restart)
        if plan.covers(result.needs):
            raise WriteToClosureError(
                "The function writes to a tensor that it reaches through a closure or a global. fgrad "
                "changes nothing in place: write to a clone, and call a model through make_functional."
            )
        plan |= result.needs
    return result


def copies(protected: Sequence[Tensor], plan: Plan, start: int = 0) -> list[Tensor]:
    """Those from `start` on, with copies where the plan asks for them. One tensor gets one copy."""
    if not plan.copies:
        return list(protected[start:])
    made = {
        id(tensor): tensor for index, tensor in enumerate(protected[start:], start) if index in plan.copies
    }
    made = {identity: tensor.clone() for identity, tensor in made.items()}
    return [made.get(id(tensor), tensor) for tensor in protected[start:]]


def guarded(
    function: Callable[[list[Tensor]], T],
    tensors: Sequence[Tensor],
    plan: Plan = EMPTY,
    *,
    refuse_draws: bool = False,
    is_forward: bool = False,
) -> T:
    """`function(tensors)`, with copies in place of those that it writes to."""

    def attempt(plan: Plan) -> T | Outcome:
        given = copies(tensors, plan)
        watcher = Watcher(tensors, plan, Keys() if refuse_draws else None, is_forward=is_forward)
        return watcher.run(lambda: function(given))

    return until_done(attempt, plan)
