"""L-BFGS. M is the size of its memory, and P the number of parameters."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgrad import tree
from fgrad._core.arguments import require_counts
from fgrad.optim.leaves import Leaves, cast
from fgrad.optim.linesearch import scale_by_zoom_linesearch
from fgrad.optim.optimizers import sgd
from fgrad.optim.scalars import Scalar, zero_count
from fgrad.optim.schedules import Schedule
from fgrad.optim.subsets import part_of
from fgrad.optim.transformations import GradientTransformation, chain, check_state, scale
from fgrad.optim.vectors import ravel, unravel
from fgrad.tree.core import Tree

_ZOOM = scale_by_zoom_linesearch(20, initial_guess_strategy="one")


class LbfgsState(NamedTuple):
    count: Tensor  # type: ignore[assignment]
    params: Tree
    updates: Tree  # the last gradients
    diff_params_memory: Tensor  # (M, P), the newest last
    diff_updates_memory: Tensor
    weights_memory: Tensor  # (M,): one over the product of each pair


def lbfgs(
    learning_rate: Scalar | Schedule | None = None,
    memory_size: int = 10,
    scale_init_precond: bool = True,
    linesearch: GradientTransformation | None = _ZOOM,
) -> GradientTransformation:
    """L-BFGS with a line search. For a smooth loss on fixed data, it needs far fewer steps than Adam.

    The search tries several step sizes, so `update` also takes the loss function as `value_fn`, with its
    `value` and `grad`. Further keywords go to that function. A step works under `jit`, `vmap` and `grad`, and
    `state[-1].info` says how the last search went.

    >>> loss = lambda w: (w * torch.tensor([1.0, 5.0]) - 1).square().sum()
    >>> optimizer, w = fgrad.optim.lbfgs(), torch.zeros(2)
    >>> state = optimizer.init(w)
    >>> for _ in range(8):
    ...     value, grad = fgrad.value_and_grad(loss)(w)
    ...     updates, state = optimizer.update(grad, state, w, value=value, grad=grad, value_fn=loss)
    ...     w = fgrad.optim.apply_updates(w, updates)
    >>> w
    tensor([1.0000, 0.2000])

    Args:
        learning_rate: The step size from which the search starts, by default 1.
        memory_size: The number of past steps from which the curvature is estimated.
        scale_init_precond: Whether to scale the directions that the memory does not cover by the latest
            curvature.
        linesearch: By default `scale_by_zoom_linesearch(20, initial_guess_strategy="one")`. With None, the
            step size is `learning_rate`, and `update` needs no keywords.

    Returns:
        A :class:`GradientTransformation`.
    """
    if isinstance(memory_size, Tensor):
        raise TypeError(
            'lbfgs: memory_size sets a shape. In inject_hyperparams, pass static_args="memory_size".'
        )
    require_counts(memory_size=memory_size)
    descent = scale(-1.0) if learning_rate is None else sgd(learning_rate)
    return chain(
        _preconditioned(memory_size, scale_init_precond), descent, *[linesearch] if linesearch else []
    )


def _preconditioned(size: int, is_scaled: bool) -> GradientTransformation:
    def init(params: Tree) -> LbfgsState:
        weights = Leaves("lbfgs", "params", params).check_trainable()
        like = ravel(Leaves("lbfgs", "params", weights.zeros()))
        moves, changes = (like.new_zeros(size, len(like)) for _ in range(2))
        count = zero_count(weights.tensors)
        return LbfgsState(count, weights.zeros(), weights.zeros(), moves, changes, like.new_zeros(size))

    def update(grads: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, LbfgsState]:
        check_state("lbfgs", LbfgsState, state)
        if params is None:
            raise TypeError("lbfgs needs the parameters: call update(grads, state, params, ...).")
        given = Leaves("lbfgs", "grads", grads).check_trainable()
        weights = given.match("params", part_of(params, grads, "lbfgs"))
        old = [given.match_state(field, getattr(state, field)) for field in ("params", "updates")]
        x, g, last_x, last_g = (
            cast(ravel(leaves), state.weights_memory.dtype) for leaves in (weights, given, *old)
        )
        if state.diff_params_memory.shape != (size, len(g)):
            raise ValueError(
                f"lbfgs: the state's memory has shape {tuple(state.diff_params_memory.shape)}, but these "
                f"options and gradients need {(size, len(g))}. Make the state with this optimizer's init."
            )
        is_first = (state.count == 0).to(g.device)
        move, change = (torch.where(is_first, 0, new) for new in (x - last_x, g - last_g))
        product = move @ change
        memory = [
            torch.cat([held[1:], new[None]])
            for held, new in zip(state[3:], (move, change, _ratio(1, product, 0)), strict=True)
        ]
        gain: Scalar = 1.0
        if is_scaled:  # The first step is no longer than 1.
            gain = torch.where(is_first, 1 / tree.norm(g).clamp(min=1), _ratio(product, change @ change, 1))
        copies = (
            held.rebuild(map(torch.clone, new.tensors))
            for held, new in zip(old, (weights, given), strict=True)
        )
        return unravel(_two_loops(g, gain, *memory), given), LbfgsState(state.count + 1, *copies, *memory)

    return GradientTransformation(init, update)


def _ratio(top: Scalar, bottom: Tensor, otherwise: float) -> Tensor:
    """At the minimum, the steps shrink until their products are too small to divide by."""
    is_zero = bottom.abs() < torch.finfo(bottom.dtype).tiny
    return torch.where(is_zero, otherwise, top / torch.where(is_zero, 1, bottom))


def _two_loops(g: Tensor, gain: Scalar, moves: Tensor, changes: Tensor, weights: Tensor) -> Tensor:
    """The product of the inverse Hessian's estimate with `g`. Pairs that are still zero change nothing."""
    pairs, shares = list(zip(moves, changes, weights, strict=True)), []
    for move, change, weight in reversed(pairs):
        shares.append(weight * (move * g).sum())
        g = g - shares[-1] * change
    g = gain * g
    for (move, change, weight), share in zip(pairs, reversed(shares), strict=True):
        g = g + (share - weight * (change * g).sum()) * move
    return g
