"""SGD, Adam, AdamW and RMSprop. Each is a rule for one real tensor, which `_optimizer` applies to a tree."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgrad import tree
from fgrad._torch import devices
from fgrad.optim.leaves import Leaves, cast, wide_dtype
from fgrad.optim.scalars import Scalar, check, fitted, precise, zero_count
from fgrad.optim.schedules import Schedule
from fgrad.optim.smoothing import Floor, floor_under
from fgrad.optim.subsets import MaskLike
from fgrad.optim.transformations import GradientTransformation, WeightDecay, check_state
from fgrad.tree.core import Tree

Moments = dict[str, Tensor]


class SgdState(NamedTuple):
    count: Tensor  # type: ignore[assignment]
    trace: Tree = None


class AdamState(NamedTuple):
    count: Tensor  # type: ignore[assignment]
    mu: Tree
    nu: Tree


class RmspropState(NamedTuple):
    count: Tensor  # type: ignore[assignment]
    nu: Tree
    mu: Tree = None
    trace: Tree = None


@dataclasses.dataclass(frozen=True)
class _Rule:
    state_type: type[SgdState | AdamState | RmspropState]
    # The fields of the state that are in use.
    moments: list[str]
    # (learning rate, number of this step from 1) -> what all tensors share in this step, in float64.
    factors: Callable[[Scalar, Tensor], tuple[Scalar, ...]]
    # (gradient, moments, *factors) -> update. It puts the new moments into the dict.
    step: Callable[..., Tensor]
    # Of the second moment. With it, the dict may also hold a floor to add under the root.
    nu_decay: Scalar | None = None


def sgd(
    learning_rate: Scalar | Schedule, momentum: Scalar | None = None, nesterov: bool = False
) -> GradientTransformation:
    """Gradient descent, as in `torch.optim.SGD`.

    The update is `u = -learning_rate * g`, or with `momentum`::

        trace = momentum * trace + g
        u = -learning_rate * (momentum * trace + g if nesterov else trace)

    >>> optimizer, w = fgrad.optim.sgd(0.1, momentum=0.9), torch.ones(1)
    >>> first, state = optimizer.update(w, optimizer.init(w))
    >>> first, optimizer.update(w, state)[0]
    (tensor([-0.1000]), tensor([-0.1900]))

    Args:
        learning_rate: A number or a schedule.
        momentum: The decay of the momentum, or None for no momentum.
        nesterov: Whether to use Nesterov's momentum.

    Returns:
        A :class:`GradientTransformation`.
    """
    if momentum is not None:
        check("sgd", "at least 0", momentum=momentum)
    elif nesterov:
        raise ValueError("sgd: nesterov=True needs a momentum. Pass one, such as momentum=0.9.")

    def factors(rate: Scalar, count: Tensor) -> tuple[Scalar, ...]:
        return -rate, 0.0 if momentum is None else momentum

    def step(g: Tensor, moments: Moments, size: Scalar, momentum: Scalar) -> Tensor:
        if "trace" in moments:
            trace = moments["trace"] = moments["trace"] * momentum + g
            g = trace * momentum + g if nesterov else trace
        return g * size

    moments = [] if momentum is None else ["trace"]
    return _optimizer("sgd", learning_rate, _Rule(SgdState, moments, factors, step))


def adam(
    learning_rate: Scalar | Schedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
) -> GradientTransformation:
    """Adam, as in `torch.optim.Adam`. At step `t`, counted from 1::

        mu = b1 * mu + (1 - b1) * g
        nu = b2 * nu + (1 - b2) * g**2
        u = -learning_rate * (mu / (1 - b1**t)) / (sqrt(nu / (1 - b2**t) + eps_root) + eps)

    >>> optimizer, w = fgrad.optim.adam(0.1), torch.tensor([5.0, -0.01])
    >>> optimizer.update(w, optimizer.init(w))[0]
    tensor([-0.1000,  0.1000])

    Args:
        learning_rate: A number or a schedule.
        b1: The decay of the average of the gradients.
        b2: The decay of the average of their squares.
        eps: Added to the denominator, outside the root.
        eps_root: Added inside the root.

    Returns:
        A :class:`GradientTransformation`.

    Note:
        Where a gradient is exactly zero, the update's derivative is finite without `eps_root`, but it is
        about `learning_rate / eps`. If gradients through many steps explode, raise `eps` or `eps_root`.
    """
    return _optimizer("adam", learning_rate, _adam_rule("adam", b1, b2, eps, eps_root))


def adamw(
    learning_rate: Scalar | Schedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    *,
    weight_decay: Scalar = 1e-4,
    mask: MaskLike | None = None,
) -> GradientTransformation:
    """Adam with decoupled weight decay, as in `torch.optim.AdamW`.

    The update is `u = adam(g) - learning_rate * weight_decay * p`, so `update` needs `params`.

    >>> optimizer = fgrad.optim.adamw(0.1, weight_decay=0.5, mask="w")
    >>> params = {"w": torch.tensor(1.0), "b": torch.tensor(1.0)}
    >>> optimizer.update(params, optimizer.init(params), params)[0]
    {'w': tensor(-0.1500), 'b': tensor(-0.1000)}

    Args:
        learning_rate: A number or a schedule.
        b1: The decay of the average of the gradients.
        b2: The decay of the average of their squares.
        eps: Added to the denominator, outside the root.
        eps_root: Added inside the root.
        weight_decay: The strength of the decay. The default is Optax's, while torch's is 0.01.
        mask: The parameters that decay, as in :func:`masked`. The default is all.

    Returns:
        A :class:`GradientTransformation`.
    """
    rule = _adam_rule("adamw", b1, b2, eps, eps_root)
    return _optimizer("adamw", learning_rate, rule, WeightDecay("adamw", weight_decay, mask))


def rmsprop(
    learning_rate: Scalar | Schedule,
    decay: Scalar = 0.9,
    eps: Scalar = 1e-8,
    *,
    centered: bool = False,
    momentum: Scalar | None = None,
) -> GradientTransformation:
    """RMSprop, as in `torch.optim.RMSprop`.

    Unlike in Optax, `eps` is outside the root, and the rate comes after the momentum::

        nu = decay * nu + (1 - decay) * g**2
        mu = decay * mu + (1 - decay) * g if centered else 0
        trace = momentum * trace + g / (sqrt(nu - mu**2) + eps)
        u = -learning_rate * trace

    >>> optimizer, w = fgrad.optim.rmsprop(0.1, decay=0.75), torch.tensor([3.0])
    >>> optimizer.update(w, optimizer.init(w))[0]
    tensor([-0.2000])

    Args:
        learning_rate: A number or a schedule.
        decay: The decay of the averages. It is torch's `alpha`, whose default is 0.99.
        eps: Added to the denominator. Raise it if gradients through many steps explode.
        centered: Whether to divide by the gradient's standard deviation, instead of its root mean square.
        momentum: The decay of the momentum, or None for no momentum.

    Returns:
        A :class:`GradientTransformation`.
    """
    check("rmsprop", "at least 0 and below 1", decay=decay)
    check("rmsprop", "at least 0", eps=eps, momentum=0.0 if momentum is None else momentum)

    def factors(rate: Scalar, count: Tensor) -> tuple[Scalar, ...]:
        return -rate, 1 - precise(decay, count), eps, 0.0 if momentum is None else momentum

    def step(g: Tensor, moments: Moments, size: Scalar, share: Any, eps: Scalar, momentum: Scalar) -> Tensor:
        spread = moments["nu"] = torch.lerp(moments["nu"], g * g, share)
        if "mu" in moments:
            mean = moments["mu"] = torch.lerp(moments["mu"], g, share)
            spread = spread - mean * mean
        g = g / (_root(spread, moments) + eps)
        if "trace" in moments:
            g = moments["trace"] = moments["trace"] * momentum + g
        return g * size

    in_use = {"nu": True, "mu": centered, "trace": momentum is not None}
    moments = [name for name, is_used in in_use.items() if is_used]
    return _optimizer("rmsprop", learning_rate, _Rule(RmspropState, moments, factors, step, decay))


def _adam_rule(name: str, b1: Scalar, b2: Scalar, eps: Scalar, eps_root: Scalar) -> _Rule:
    check(name, "at least 0 and below 1", b1=b1, b2=b2)
    check(name, "at least 0", eps=eps, eps_root=eps_root)
    has_eps_root = isinstance(eps_root, Tensor) or eps_root != 0

    def factors(rate: Scalar, count: Tensor) -> tuple[Scalar, ...]:
        first, second, t = precise(b1, count), precise(b2, count), devices.widened(count)
        # The bias corrections move into these scalars, which saves two operations on each tensor.
        correction = 1 - second**t
        root = correction.sqrt()
        inside = correction * precise(eps_root, count) if has_eps_root else 0.0
        return root * rate / (first**t - 1), 1 - first, 1 - second, root * precise(eps, count), inside

    def step(
        g: Tensor, moments: Moments, size: Scalar, share1: Any, share2: Any, outside: Scalar, inside: Scalar
    ) -> Tensor:
        mu = moments["mu"] = torch.lerp(moments["mu"], g, share1)
        nu = moments["nu"] = torch.lerp(moments["nu"], g * g, share2)
        return mu / (_root(nu + inside if has_eps_root else nu, moments) + outside) * size

    return _Rule(AdamState, ["mu", "nu"], factors, step, b2)


def floors(last: Tree, share: float) -> dict[str, Floor]:
    """From a run's last state, for each second moment in it, by its path."""
    found: dict[int, Floor] = {}
    for state in tree.leaves(last, is_leaf=lambda node: isinstance(node, AdamState | RmspropState)):
        if isinstance(state, AdamState | RmspropState):
            found |= {id(nu): Floor(nu, state.count, share) for nu in tree.leaves(state.nu)}
    pairs = zip(tree.paths(last), tree.leaves(last), strict=True)
    return {path: found[id(leaf)] for path, leaf in pairs if id(leaf) in found}


def _root(square: Tensor, moments: Moments) -> Tensor:
    """The clamp keeps sqrt's infinite slope at zero out of derivatives. Its root is far below any `eps`."""
    if "floor" in moments:
        square = square + moments["floor"]
    return square.clamp_min(torch.finfo(square.dtype).tiny).sqrt()


def _optimizer(
    name: str, learning_rate: Scalar | Schedule, rule: _Rule, decay: WeightDecay | None = None
) -> GradientTransformation:
    if not callable(learning_rate):
        check(name, "at least 0", learning_rate=learning_rate)

    def rate_at(count: Tensor) -> Scalar:
        if not callable(learning_rate):
            return precise(learning_rate, count)
        rate = learning_rate(count)
        check(name, "at least 0", **{"the schedule's result": rate})
        return precise(rate, count)

    def init(params: Tree) -> Any:
        weights = Leaves(name, "params", params).check_trainable()
        if decay is not None:
            decay.selected(weights)  # A mask that matches nothing fails here, not at the first step.
        moments = {moment: weights.zeros() for moment in rule.moments}
        return rule.state_type(zero_count(weights.tensors), **moments)

    def update(grads: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        _check_state(name, rule, state)
        given = Leaves(name, "grads", grads).check_trainable()
        old = [given.match_state(moment, getattr(state, moment)) for moment in rule.moments]
        rate, count = rate_at(state.count), state.count + 1
        updates, new = _steps(rule, rule.factors(rate, count), count, given, old)
        if decay is not None:
            updates = decay.added(updates, -rate * precise(decay.rate, count), given, params)
        moments = {
            moment: leaves.rebuild(row[moment] for row in new)
            for moment, leaves in zip(rule.moments, old, strict=True)
        }
        return given.rebuild(updates), rule.state_type(count, **moments)

    return GradientTransformation(init, update)


def _steps(
    rule: _Rule, factors: Sequence[Scalar], count: Tensor, grads: Leaves, old: list[Leaves]
) -> tuple[list[Tensor], list[Moments]]:
    """The update and the new moments of each tensor."""
    fitted_factors: dict[tuple[torch.dtype, torch.device], list[Scalar]] = {}
    updates, new = [], []
    for g, *previous in zip(grads.tensors, *(leaves.tensors for leaves in old), strict=True):
        dtype = wide_dtype(previous[0] if previous else g)
        g = cast(g, dtype)
        moments = {name: cast(tensor, dtype) for name, tensor in zip(rule.moments, previous, strict=True)}
        if rule.nu_decay is not None and (floor := floor_under(previous[rule.moments.index("nu")])):
            moments["floor"] = cast(floor.at(count, rule.nu_decay), dtype)
        kind = dtype, g.device
        if kind not in fitted_factors:
            fitted_factors[kind] = [fitted(factor, g) for factor in factors]
        if dtype.is_complex:  # As in torch, the real and imaginary parts are two parameters.
            pairs = {name: _as_pairs(tensor) for name, tensor in moments.items()}
            updates.append(_as_complex(rule.step(_as_pairs(g), pairs, *fitted_factors[kind])))
            moments = {name: _as_complex(tensor) for name, tensor in pairs.items()}
        else:
            updates.append(rule.step(g, moments, *fitted_factors[kind]))
        new.append(moments)
    return updates, new


def _as_pairs(tensor: Tensor) -> Tensor:
    # Unlike view_as_real, this takes the lazy conjugates that autograd returns, under vmap too.
    return torch.stack([tensor.real, tensor.imag])


def _as_complex(pairs: Tensor) -> Tensor:
    return torch.complex(*pairs.unbind())


def _check_state(name: str, rule: _Rule, state: Any) -> None:
    check_state(name, rule.state_type, state)
    held = [field for field, value in zip(state._fields[1:], state[1:], strict=True) if value is not None]
    if held != rule.moments:
        raise ValueError(
            f"{name}: the state holds the moments {held}, but these options need {rule.moments}. "
            "Make the state with this optimizer's init."
        )
