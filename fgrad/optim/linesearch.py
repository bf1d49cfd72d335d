"""A step size that meets the strong Wolfe conditions (Nocedal and Wright, algorithms 3.5 and 3.6).

A *point* on the line is a tensor of three numbers: the step size, the loss there, and its slope.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fgrad import tree
from fgrad.optim.choosing import cut_unless, is_tracked
from fgrad.optim.leaves import Leaves, cast
from fgrad.optim.scalars import Scalar, check, fitted
from fgrad.optim.subsets import overlaid, part_of
from fgrad.optim.transformations import GradientTransformation, apply_updates, check_state
from fgrad.optim.vectors import ravel, unravel
from fgrad.transforms import cond, value_and_grad, while_loop
from fgrad.tree.core import Tree, describe

_NAME = "scale_by_zoom_linesearch"


class LinesearchInfo(NamedTuple):
    num_linesearch_steps: Tensor
    decrease_error: Tensor
    curvature_error: Tensor


class LinesearchState(NamedTuple):
    learning_rate: Tensor
    value: Tensor
    grad: Tree
    info: LinesearchInfo
    params: Tree  # at which `value` and `grad` hold


class _Search(NamedTuple):
    info: LinesearchInfo
    is_bracketed: Tensor  # `low` and `high` enclose a good step
    has_succeeded: Tensor
    has_failed: Tensor
    last: Tensor
    last_grad: Tensor
    low: Tensor  # the better end
    high: Tensor
    third: Tensor  # an earlier end, for a cubic
    safe: Tensor  # the best point at which the loss falls enough
    safe_grad: Tensor


def scale_by_zoom_linesearch(
    max_linesearch_steps: int,
    max_learning_rate: Scalar | None = None,
    tol: Scalar = 0.0,
    increase_factor: Scalar = 2.0,
    slope_rtol: Scalar = 1e-4,
    curv_rtol: Scalar = 0.9,
    approx_dec_rtol: Scalar | None = 1e-6,
    stepsize_precision: Scalar = 1e-5,
    initial_guess_strategy: Literal["keep", "one"] = "keep",
) -> GradientTransformation:
    """Search for a step size `t` that meets the strong Wolfe conditions. Chain it after an optimizer.

    The update is `u = t * g`. With `f(t)` as the loss after that step, the conditions are::

        f(t) <= f(0) + slope_rtol * t * f'(0) + tol    and    |f'(t)| <= curv_rtol * |f'(0)| + tol

    The search grows the step until it has an interval, and then narrows that. If it ends without success, it
    takes the best step that met the first condition. `update` takes the loss function as `value_fn`, and its
    `value` and `grad` at `params`. Further keywords go to `value_fn`.

    >>> optimizer = fgrad.optim.chain(fgrad.optim.sgd(5.0), fgrad.optim.scale_by_zoom_linesearch(10))
    >>> w = torch.tensor(3.0)
    >>> optimizer.update(2 * w, optimizer.init(w), w, value=w**2, grad=2 * w, value_fn=torch.square)[0]
    tensor(-3.)

    Args:
        max_linesearch_steps: The most trials in one search.
        max_learning_rate: The largest step size.
        tol: The slack in both conditions.
        increase_factor: The factor by which the step grows.
        slope_rtol: How much the loss must fall, in the first condition.
        curv_rtol: How much the slope must flatten, in the second condition.
        approx_dec_rtol: Where the loss has risen by less than this fraction of itself, the slope decides in
            place of the first condition.
        stepsize_precision: The search ends in an interval shorter than this.
        initial_guess_strategy: "keep" starts from the last step size, and "one" from 1.

    Returns:
        A :class:`GradientTransformation`. Its state has the step size as `learning_rate`, and the errors of
        both conditions in `info`.
    """
    if initial_guess_strategy not in ("keep", "one"):
        raise ValueError(
            f'{_NAME}: initial_guess_strategy is "keep" or "one", not {initial_guess_strategy!r}.'
        )
    longest = math.inf if max_learning_rate is None else max_learning_rate
    check(_NAME, "above 0", max_linesearch_steps=max_linesearch_steps, max_learning_rate=longest)
    check(_NAME, "above 0", increase_factor=increase_factor)
    check(_NAME, "at least 0", tol=tol, slope_rtol=slope_rtol, curv_rtol=curv_rtol)
    check(_NAME, "at least 0", stepsize_precision=stepsize_precision)
    if approx_dec_rtol is not None:
        check(_NAME, "at least 0", approx_dec_rtol=approx_dec_rtol)
    zoom = _Zoom(
        max_linesearch_steps,
        longest,
        tol,
        increase_factor,
        slope_rtol,
        curv_rtol,
        approx_dec_rtol,
        stepsize_precision,
    )

    def init(params: Tree) -> LinesearchState:
        weights = Leaves(_NAME, "params", params).check_trainable()
        one = ravel(Leaves(_NAME, "params", weights.zeros())).new_ones(())
        return LinesearchState(one, one * math.inf, weights.zeros(), _no_info(one), weights.zeros())

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, LinesearchState]:
        check_state(_NAME, LinesearchState, state)
        if params is None or not extra.keys() >= {"value", "grad", "value_fn"}:
            raise TypeError(
                "A line search needs the loss. Call update(grads, state, params, value=loss(params), "
                "grad=grads, value_fn=loss)."
            )
        value, grad, value_fn = (extra.pop(name) for name in ("value", "grad", "value_fn"))
        if not isinstance(value, float):
            check(_NAME, "a number", value=value)
        given = Leaves(_NAME, "updates", updates).check_trainable()
        part = given.match("params", part_of(params, updates, _NAME)).tree
        held = given.match_state("grad", state.grad)
        dtype = state.value.dtype
        direction = cast(ravel(given), dtype)

        def evaluate(size: Tensor) -> tuple[Tensor, Tensor]:
            moved = apply_updates(part, unravel(size * direction, given))
            loss, grads = value_and_grad(lambda own: value_fn(overlaid(params, own), **extra))(moved)
            return point(size, loss, grads)

        def point(size: Tensor, loss: Scalar, grads: Tree) -> tuple[Tensor, Tensor]:
            g = cast(ravel(given.match("grad", grads)), dtype)
            loss = torch.as_tensor(loss, dtype=dtype, device=g.device)
            return torch.stack([size, loss, (g * direction).sum()]), g

        start = point(
            torch.zeros_like(state.value), value, part_of(grad, updates, _NAME, ("grad", "updates"))
        )
        guess = state.learning_rate if initial_guess_strategy == "keep" else torch.ones_like(state.value)
        if any(map(is_tracked, [*start, *tree.leaves((params, extra))])):
            found, found_grad, info = zoom.search(functools.partial(_within_domain, evaluate), *start, guess)
        else:
            found, found_grad, info = zoom.search(evaluate, *start, guess)
        scaled = unravel(found[0] * direction, given)
        reached = held.rebuild(given.match("params", apply_updates(part, scaled)).tensors)
        return scaled, LinesearchState(found[0], found[1], unravel(found_grad, held), info, reached)

    return GradientTransformation(init, update)


def value_and_grad_from_state(value_fn: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tree]]:
    """Save one evaluation in each step, by reusing the last one of a line search.

    If the search ended at these very parameters, its value and gradient are used again. So use this only
    while the other arguments of `value_fn`, such as the data, stay the same.

    >>> w, evaluate = torch.tensor(3.0), fgrad.optim.value_and_grad_from_state(torch.square)
    >>> evaluate(w, state=fgrad.optim.lbfgs().init(w))
    (tensor(9.), tensor(6.))

    Args:
        value_fn: The loss function, with the parameters first.

    Returns:
        A function like `value_and_grad(value_fn)`, with the further keyword `state` for the optimizer's
        state.
    """
    anew = value_and_grad(value_fn)

    def both(params: Tree, *args: Any, state: Any, **kwargs: Any) -> tuple[Tensor, Tree]:
        leaves = tree.leaves(state, is_leaf=lambda node: isinstance(node, LinesearchState))
        searches = [leaf for leaf in leaves if isinstance(leaf, LinesearchState)]
        if len(searches) != 1:
            raise ValueError(
                f"value_and_grad_from_state needs the state of one line search, but {describe(state)} holds "
                f"{len(searches)}. Use fgrad.value_and_grad."
            )
        (search,), weights = searches, Leaves("value_and_grad_from_state", "params", params)
        if weights.structure != tree.structure(search.params) or len(weights.tensors) < len(weights.all):
            return anew(params, *args, **kwargs)  # the search has seen only a part

        def computed() -> tuple[Tensor, Tree]:
            value, grads = anew(params, *args, **kwargs)
            return value.to(search.value), grads

        def stored() -> tuple[Tensor, Tree]:
            return search.value, weights.rebuild(weights.match("state.grad", search.grad).tensors)

        is_same = (ravel(weights) == ravel(weights.match("state.params", search.params))).all()
        found: tuple[Tensor, Tree] = cond(is_same & search.value.isfinite(), stored, computed)
        return found

    return both


Evaluate = Callable[[Tensor], tuple[Tensor, Tensor]]  # from a step size to the point and the gradient


def _within_domain(evaluate: Evaluate, size: Tensor) -> tuple[Tensor, Tensor]:
    """For a search that is differentiated. A trial at which the loss is not finite must not be."""
    with torch.no_grad():
        trial = evaluate(size)
    is_finite = trial[0].isfinite().all()
    point, grad = evaluate(torch.where(is_finite, size, 0))
    return torch.where(is_finite, point, torch.cat([size[None], trial[0][1:]])), torch.where(
        is_finite, grad, trial[1]
    )


def _no_info(like: Tensor) -> LinesearchInfo:
    steps = torch.zeros_like(like, dtype=torch.int64)
    return LinesearchInfo(steps, torch.full_like(like, math.inf), torch.full_like(like, math.inf))


@dataclasses.dataclass(frozen=True)
class _Zoom:
    most_trials: int
    longest: Scalar
    tol: Scalar
    growth: Scalar
    slope_rtol: Scalar
    curv_rtol: Scalar
    approx_rtol: Scalar | None
    precision: Scalar

    def search(
        self, evaluate: Evaluate, start: Tensor, grad: Tensor, guess: Tensor
    ) -> tuple[Tensor, Tensor, LinesearchInfo]:
        """The point to step to, the gradient there, and how it went."""
        no = torch.zeros_like(guess, dtype=torch.bool)
        end = while_loop(
            lambda search: ~(search.has_succeeded | search.has_failed),
            lambda search: self._try(search, evaluate, start, guess),
            _Search(_no_info(guess), no, no, no, start, grad, start, start, start, start, grad),
        )
        retreats = end.has_failed & ((end.safe[0] > 0) | end.info.decrease_error.isinf())
        point = torch.where(retreats, end.safe, end.last)
        return point, torch.where(retreats, end.safe_grad, end.last_grad), end.info

    def _try(self, old: _Search, evaluate: Evaluate, start: Tensor, guess: Tensor) -> _Search:
        """One trial: a longer step until there is an interval, and from then on a step inside it."""
        trials, zooms = old.info.num_linesearch_steps, old.is_bracketed
        longer = torch.where(trials == 0, guess, fitted(self.growth, guess) * old.last[0])
        longest = fitted(self.longest, guess)
        is_longest = longer >= longest
        size = torch.where(zooms, _inside(old.low, old.high, old.third), longer.clamp(max=longest))
        new, grad = evaluate(size)
        decrease_error, curvature_error = self._errors(start.detach(), new.detach())
        falls = decrease_error <= self.tol
        is_good = falls & (curvature_error <= self.tol)

        # Until there is an interval, the last point stands for its better end.
        low = torch.where(zooms, old.low, old.last)
        is_worse = (decrease_error > 0) | ((new[1] >= low[1]) & (trials > 0))
        has_passed = ~is_worse & (new[2] * torch.where(zooms, old.high[0] - low[0], 1) >= 0)
        is_bracketed = zooms | is_worse | has_passed
        better = torch.where(is_worse, low, new)
        high = torch.where(is_worse, new, torch.where(has_passed, low, old.high))
        third = torch.where(zooms, torch.where(is_worse | has_passed, old.high, low), better)

        is_safer = falls & (~zooms | (new[1] < old.safe[1]))
        safe = torch.where(is_safer, new, old.safe)
        has_succeeded = is_good | (is_longest & ~is_bracketed)
        is_narrow = zooms & ((old.high[0] - low[0]).abs() <= self.precision) & (safe[0] > 0)
        has_failed = ~has_succeeded & (is_narrow | (trials + 1 >= self.most_trials))
        info = LinesearchInfo(trials + 1, decrease_error, curvature_error)
        safe_grad = torch.where(is_safer, grad, old.safe_grad)
        return _Search(
            info, is_bracketed, has_succeeded, has_failed, new, grad, better, high, third, safe, safe_grad
        )

    def _errors(self, start: Tensor, point: Tensor) -> tuple[Tensor, Tensor]:
        """By how much the point misses each condition."""
        (_, first_value, first_slope), (size, value, slope) = start, point
        share = fitted(self.slope_rtol, value)
        rise = value - first_value
        decrease = rise - share * size * first_slope
        if self.approx_rtol is not None:  # Hager and Zhang's, for where rounding hides the fall
            by_slope = slope - (2 * share - 1) * first_slope
            by_value = rise - fitted(self.approx_rtol, value) * first_value.abs()
            decrease = torch.minimum(decrease, torch.maximum(by_slope, by_value))
        curvature = slope.abs() - fitted(self.curv_rtol, value) * first_slope.abs()
        errors = torch.stack([decrease, curvature]).clamp(min=0).nan_to_num(math.inf, math.inf)
        return errors[0], errors[1]


def _inside(low: Tensor, high: Tensor, third: Tensor) -> Tensor:
    """The minimum of a cubic through the points, or else of a parabola, or else the middle."""
    middle, width = (low[0] + high[0]) / 2, (high[0] - low[0]).abs()
    size = middle
    for minimum, margin in (_of_parabola, 0.1), (_of_cubic, 0.2):
        found = minimum(low, high, third)
        is_inside = (found - middle).abs() < (0.5 - margin) * width
        if is_tracked(found):
            found = minimum(*cut_unless(is_inside, (low, high, third)))
        size = torch.where(is_inside, found, size)
    return size


def _bend(low: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """How far `other` is from `low`, and its height above the tangent there over the square of that."""
    distance = other[0] - low[0]
    return distance, (other[1] - low[1] - low[2] * distance) / distance**2


def _of_parabola(low: Tensor, high: Tensor, _: Tensor) -> Tensor:
    return low[0] - low[2] / (2 * _bend(low, high)[1])


def _of_cubic(low: Tensor, high: Tensor, third: Tensor) -> Tensor:
    """Of `slope * t + square * t**2 + cube * t**3`, where t counts from `low`."""
    (near, bend), (far, other_bend) = _bend(low, high), _bend(low, third)
    cube = (bend - other_bend) / (near - far)
    square = bend - cube * near
    root = (square**2 - 3 * cube * low[2]).sqrt()
    # Two forms of one root of the derivative. Each cancels where the other does not.
    is_convex = square > 0
    return low[0] + torch.where(is_convex, -low[2], root - square) / torch.where(
        is_convex, root + square, 3 * cube
    )
