"""Optimizers that take only some steps. The inner update is always computed, and then kept or dropped."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgrad import tree
from fgrad._core.arguments import require_counts
from fgrad.optim.choosing import cut_unless, either, or_else
from fgrad.optim.leaves import Leaves, cast
from fgrad.optim.scalars import check, zero_count
from fgrad.optim.transformations import GradientTransformation, check_state, checked
from fgrad.tree.core import Tree, describe


class ApplyIfFiniteState(NamedTuple):
    notfinite_count: Tensor
    last_finite: Tensor
    total_notfinite: Tensor
    inner_state: Any


class MultiStepsState(NamedTuple):
    mini_step: Tensor
    gradient_step: Tensor
    inner_opt_state: Any
    acc_grads: Tree
    skip_state: Tree = ()


def apply_if_finite(inner: GradientTransformation, max_consecutive_errors: int) -> GradientTransformation:
    """Skip the steps whose gradients hold NaN or infinity.

    Such a step gives updates of zero, and leaves the inner state as it was.

    >>> optimizer, g = fgrad.optim.apply_if_finite(fgrad.optim.adam(0.1), 5), torch.tensor([1.0, torch.nan])
    >>> updates, state = optimizer.update(g, optimizer.init(g))
    >>> updates, state.total_notfinite
    (tensor([0., 0.]), tensor(1))

    Args:
        inner: The optimizer to protect.
        max_consecutive_errors: After this many such steps in a row, they are let through so that the failure
            shows.

    Returns:
        A :class:`GradientTransformation`. Its state has the counts `notfinite_count` (in a row) and
        `total_notfinite`, and the flag `last_finite`.
    """
    name = "apply_if_finite"
    inner = checked(name, "inner", inner)
    check(name, "at least 0", max_consecutive_errors=max_consecutive_errors)

    def init(params: Tree) -> ApplyIfFiniteState:
        zero = zero_count(Leaves(name, "params", params).check_trainable().tensors)
        return ApplyIfFiniteState(zero, zero == 0, zero.clone(), inner.init(params))

    def update(grads: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        check_state(name, ApplyIfFiniteState, state)
        is_finite = torch.ones_like(state.last_finite)
        for g in Leaves(name, "grads", grads).check_trainable().tensors:
            is_finite = is_finite & g.isfinite().all().to(is_finite.device)
        in_a_row = torch.where(is_finite, 0, state.notfinite_count + 1)
        is_taken = is_finite | (in_a_row > max_consecutive_errors)
        updates, new = _step_if(is_taken, name, inner, grads, state.inner_state, params, extra)
        return updates, ApplyIfFiniteState(in_a_row, is_finite, state.total_notfinite + ~is_finite, new)

    return GradientTransformation(init, update)


class MultiSteps:
    """Accumulate gradients, so that an optimizer takes one step for every k of them.

    The updates in between are zeros. The inner update is computed on every call and then kept or dropped, so
    that each member of a mapped ensemble decides for itself.

    >>> optimizer = fgrad.optim.MultiSteps(fgrad.optim.sgd(1.0), 2)
    >>> first, state = optimizer.update(torch.tensor(1.0), optimizer.init(torch.tensor(0.0)))
    >>> first, optimizer.update(torch.tensor(3.0), state)[0]
    (tensor(0.), tensor(-2.))

    Args:
        opt: The inner optimizer.
        every_k_schedule: k, or a function from the number of steps that `opt` has taken to k.
        use_grad_mean: Whether `opt` gets the mean of the gradients, or else their sum.
        should_skip_update_fn: A function of `(grads, step, params)`. It returns a boolean tensor that says to
            ignore these gradients, and a tree that is kept as `state.skip_state`.
        accumulator_dtype: The dtype of the sum. The default is that of the parameters, and at least float32.
    """

    def __init__(
        self,
        opt: GradientTransformation,
        every_k_schedule: int | Tensor | Callable[[Tensor], int | Tensor],
        use_grad_mean: bool = True,
        should_skip_update_fn: Callable[[Tree, Tensor, Tree], tuple[Tensor, Tree]] | None = None,
        accumulator_dtype: torch.dtype | None = None,
    ) -> None:
        self.inner_opt, self._inner = opt, checked("MultiSteps", "opt", opt)
        self._every_k = every_k_schedule if callable(every_k_schedule) else _whole(every_k_schedule)
        self._uses_mean, self._should_skip = use_grad_mean, should_skip_update_fn
        self._dtype = accumulator_dtype

    def init(self, params: Tree) -> MultiStepsState:
        """Make the first state.

        >>> fgrad.optim.MultiSteps(fgrad.optim.sgd(1.0), 2).init(torch.ones(2)).acc_grads
        tensor([0., 0.])

        Args:
            params: The parameters.

        Returns:
            A state with no gradients accumulated.
        """
        weights = Leaves("MultiSteps", "params", params).check_trainable()
        zero = zero_count(weights.tensors)
        skipped = self._should_skip(tree.zeros_like(params), zero, params)[1] if self._should_skip else ()
        return MultiStepsState(
            zero, zero.clone(), self._inner.init(params), weights.zeros(self._dtype), skipped
        )

    def update(
        self, grads: Tree, state: Any, params: Tree = None, **extra: Any
    ) -> tuple[Tree, MultiStepsState]:
        """Add one gradient, and take a step if it is the k-th.

        >>> optimizer, w = fgrad.optim.MultiSteps(fgrad.optim.sgd(1.0), 2), torch.ones(2)
        >>> optimizer.update(w, optimizer.init(w))[1].mini_step
        tensor(1)

        Args:
            grads: The gradient.
            state: The state from `init` or the last `update`.
            params: The parameters, if `opt` needs them.
            **extra: Further keywords for `opt`.

        Returns:
            `(updates, state)`.
        """
        check_state("MultiSteps", MultiStepsState, state)
        given = Leaves("MultiSteps", "grads", grads).check_trainable()
        held = given.match_state("acc_grads", state.acc_grads)
        k = _whole(self._every_k(state.gradient_step)) if callable(self._every_k) else self._every_k
        seen = state.mini_step + 1
        new = [cast(g, old.dtype) for g, old in zip(given.tensors, held.tensors, strict=True)]
        is_due, skip_state, is_counted = seen >= k, (), None
        if self._should_skip:
            is_skipped, skip_state = self._should_skip(grads, state.gradient_step, params)
            is_counted = ~_flag(is_skipped).to(seen.device)
            is_due, new = is_due & is_counted, or_else(is_counted, new, 0)
        totals = [
            old + (g - old) / seen.to(g.device) if self._uses_mean else old + g
            for g, old in zip(new, held.tensors, strict=True)
        ]
        if is_counted is not None:
            seen, totals = either(is_counted, (seen, totals), (state.mini_step, held.tensors), "MultiSteps")
        updates, inner_state = _step_if(
            is_due, "MultiSteps", self._inner, given.rebuild(totals), state.inner_opt_state, params, extra
        )
        seen, totals = or_else(~is_due, (seen, totals), 0)
        return updates, MultiStepsState(
            seen, state.gradient_step + is_due, inner_state, held.rebuild(totals), skip_state
        )

    def has_updated(self, state: MultiStepsState) -> Tensor:
        """Tell whether the last call of `update` completed a step of the inner optimizer.

        >>> optimizer, w = fgrad.optim.MultiSteps(fgrad.optim.sgd(1.0), 2), torch.ones(2)
        >>> optimizer.has_updated(optimizer.update(w, optimizer.init(w))[1])
        tensor(False)

        Args:
            state: The state that this call returned.

        Returns:
            A boolean tensor.
        """
        return (state.mini_step == 0) & (state.gradient_step > 0)

    def gradient_transformation(self) -> GradientTransformation:
        """Get `init` and `update` as a plain pair.

        >>> init, update = fgrad.optim.MultiSteps(fgrad.optim.sgd(1.0), 2).gradient_transformation()

        Returns:
            A :class:`GradientTransformation`.
        """
        return GradientTransformation(self.init, self.update)


def _step_if(
    is_taken: Tensor,
    owner: str,
    inner: GradientTransformation,
    grads: Tree,
    state: Any,
    params: Tree,
    extra: dict[str, Any],
) -> tuple[Tree, Any]:
    """What `inner` gives if the step is taken, and else zeros and the old state."""
    *given, extra = cut_unless(is_taken, (state, params, extra))
    # A step that is dropped runs on ones, since many optimizers divide by the size of the gradient.
    updates, new = inner.update(or_else(is_taken, grads, 1), *given, **extra)
    return or_else(is_taken, updates, 0), either(is_taken, new, state, owner)


def _whole(k: Any) -> int | Tensor:
    if not isinstance(k, Tensor):
        require_counts(**{"MultiSteps: every_k_schedule": k})
        return int(k)
    check("MultiSteps", "above 0", every_k_schedule=k)
    return k


def _flag(value: Any) -> Tensor:
    if not (isinstance(value, Tensor) and value.dtype == torch.bool and value.ndim == 0):
        raise TypeError(
            "MultiSteps: should_skip_update_fn must return a boolean tensor with no axes and a tree, but "
            f"the first is {describe(value)}."
        )
    return value
