"""The `init` and `update` pair, and the parts that need no state."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgrad import tree
from fgrad.optim.leaves import Leaves, widened
from fgrad.optim.scalars import Scalar, check, fitted
from fgrad.optim.subsets import Mask, MaskLike, overlaid, part_of
from fgrad.tree.core import Tree, describe


class GradientTransformation(NamedTuple):
    """An optimizer, or a part of one, as a pair of pure functions. Construct one to write your own.

    Keep everything that changes in the state, as tensors. :func:`chain` and the wrappers pass further keyword
    arguments of `update`, such as `value=loss`, to each part that takes them.

    >>> signs = fgrad.optim.GradientTransformation(
    ...     init=lambda params: (),
    ...     update=lambda grads, state, params=None: (fgrad.tree.map(torch.sign, grads), state),
    ... )
    >>> signs.update({"w": torch.tensor([-3.0, 2.0])}, ())
    ({'w': tensor([-1.,  1.])}, ())

    Args:
        init: A function `init(params)` that returns the first state.
        update: A function `update(grads, state, params=None)` that returns `(updates, state)`.
    """

    init: Callable[[Tree], Any]
    update: Callable[..., tuple[Tree, Any]]


class EmptyState(NamedTuple):
    """The state of a transformation that remembers nothing."""


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """Add an optimizer's updates to the parameters.

    >>> fgrad.optim.apply_updates({"w": torch.ones(2), "name": "fc"}, {"w": -torch.ones(2), "name": "fc"})
    {'w': tensor([0., 0.]), 'name': 'fc'}

    Args:
        params: The parameters.
        updates: A tree like `params`, or like a part of it, as `grad(wrt=)` gives. The other parameters stay
            as they are.

    Returns:
        The new parameters, in the dtypes of `params`.
    """
    steps = Leaves("apply_updates", "updates", updates)
    part = part_of(params, updates, "apply_updates", ("params", "updates"))
    weights = steps.match("params", part).check_trainable()
    if len(steps.tensors) < len(steps.all):
        for position, (weight, step) in enumerate(zip(weights.all, steps.all, strict=True)):
            if isinstance(weight, Tensor) and not isinstance(step, Tensor):
                raise steps.mismatch(weights, position, "To keep a tensor as it is, give it zeros.")
    new = weights.rebuild(map(torch.add, weights.tensors, steps.tensors))
    return new if part is params else overlaid(params, new)


def chain(*parts: GradientTransformation) -> GradientTransformation:
    """Combine several transformations into one optimizer.

    >>> optimizer = fgrad.optim.chain(fgrad.optim.clip_by_global_norm(1.0), fgrad.optim.sgd(0.1))
    >>> w = torch.tensor([3.0, 4.0])
    >>> optimizer.update(w, optimizer.init(w))[0]
    tensor([-0.0600, -0.0800])

    Args:
        *parts: The transformations. The first gets the gradients, and each later one the updates of the one
            before.

    Returns:
        A :class:`GradientTransformation`, whose state is a tuple of the parts' states.
    """
    parts = tuple(checked("chain", f"argument {number}", part) for number, part in enumerate(parts, 1))

    def init(params: Tree) -> tuple[Any, ...]:
        return tuple(part.init(params) for part in parts)

    def update(grads: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, tuple[Any, ...]]:
        if type(state) is not tuple or len(state) != len(parts):
            raise foreign_state("chain", f"a tuple of length {len(parts)}", state)
        states = []
        for part, own in zip(parts, state, strict=True):
            grads, own = part.update(grads, own, params, **extra)
            states.append(own)
        return grads, tuple(states)

    return GradientTransformation(init, update)


def scale(step_size: Scalar) -> GradientTransformation:
    """Multiply the gradient by a number: `u = step_size * g`.

    >>> descend, w = fgrad.optim.scale(-0.5), torch.ones(2)
    >>> descend.update(w, descend.init(w))[0]
    tensor([-0.5000, -0.5000])

    Args:
        step_size: The factor. Updates are added to the parameters, so descent needs a negative one.

    Returns:
        A :class:`GradientTransformation`.
    """
    check("scale", "finite", step_size=step_size)
    return _stateless("scale", lambda grads, params: _scaled(grads, step_size))


def set_to_zero() -> GradientTransformation:
    """Make every update zero. In :func:`partition` or :func:`masked`, this freezes a part of the parameters.

    >>> freeze, w = fgrad.optim.set_to_zero(), torch.ones(2)
    >>> freeze.update(w, freeze.init(w))[0]
    tensor([0., 0.])

    Returns:
        A :class:`GradientTransformation`.
    """
    return _stateless("set_to_zero", lambda grads, params: list(map(torch.zeros_like, grads.tensors)))


def clip_by_global_norm(max_norm: Scalar) -> GradientTransformation:
    """Scale the gradient down to a largest norm: `u = g * min(1, max_norm / norm(g))`.

    Unlike torch's `clip_grad_norm_`, it does not add 1e-6 to the norm.

    >>> clip, w = fgrad.optim.clip_by_global_norm(1.0), [torch.tensor(3.0), torch.tensor(4.0)]
    >>> clip.update(w, clip.init(w))[0]
    [tensor(0.6000), tensor(0.8000)]

    Args:
        max_norm: The bound on the Euclidean norm over all tensors.

    Returns:
        A :class:`GradientTransformation`.
    """
    check("clip_by_global_norm", "at least 0", max_norm=max_norm)

    def clipped(grads: Leaves, params: Tree) -> list[Tensor]:
        norm = tree.norm(grads.tensors)
        limit = fitted(max_norm, norm)
        within = norm <= limit
        # The inner `where` keeps a division by zero out of the backward pass.
        return _scaled(grads, torch.where(within, 1.0, limit / torch.where(within, 1.0, norm)))

    return _stateless("clip_by_global_norm", clipped)


def add_decayed_weights(weight_decay: Scalar = 0.0, mask: MaskLike | None = None) -> GradientTransformation:
    """Add weight decay to the gradient: `u = g + weight_decay * p`.

    Chained before an optimizer, this is the `weight_decay` of torch's SGD, Adam and RMSprop.

    >>> decay = fgrad.optim.add_decayed_weights(0.5, mask="w")
    >>> params = {"w": torch.tensor(2.0), "b": torch.tensor(2.0)}
    >>> decay.update(fgrad.tree.zeros_like(params), decay.init(params), params)[0]
    {'w': tensor(1.), 'b': tensor(0.)}

    Args:
        weight_decay: The strength of the decay.
        mask: The parameters that decay, as in :func:`masked`. The default is all.

    Returns:
        A :class:`GradientTransformation`, whose `update` needs `params`.
    """
    decay = WeightDecay("add_decayed_weights", weight_decay, mask)
    return _stateless(
        "add_decayed_weights",
        lambda grads, params: decay.added(grads.tensors, decay.rate, grads, params),
        decay.selected,
    )


class WeightDecay:
    def __init__(self, owner: str, rate: Scalar, mask: MaskLike | None) -> None:
        check(owner, "at least 0", weight_decay=rate)
        self.rate = rate
        self._mask = None if mask is None else Mask(owner, mask)

    def selected(self, params: Leaves) -> list[bool]:
        """For each tensor."""
        if self._mask is None:
            return [True] * len(params.tensors)
        flags = self._mask(params.tree)
        return [flags[position] for position in params.positions]

    def added(self, updates: list[Tensor], factor: Scalar, grads: Leaves, params: Tree) -> list[Tensor]:
        """`updates + factor * params`, where the mask selects."""
        if params is None:
            raise TypeError(
                f"{grads.owner} decays the weights, so it needs them: call update(grads, state, params)."
            )
        weights = grads.match("params", part_of(params, grads.tree, grads.owner))
        rows = zip(updates, map(widened, weights.tensors), self.selected(weights), strict=True)
        return [u + p * fitted(factor, p) if is_selected else u for u, p, is_selected in rows]


def checked(owner: str, name: str, part: Any) -> GradientTransformation:
    """The part, with an `update` that drops the keyword arguments that it does not take."""
    if not (callable(getattr(part, "init", None)) and callable(getattr(part, "update", None))):
        raise TypeError(
            f"{owner}: {name} is {describe(part)}, not a GradientTransformation. "
            "Pass an optimizer, such as adam(1e-3)."
        )
    parameters = inspect.signature(part.update).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return GradientTransformation(part.init, part.update)
    taken = tuple(parameters)[3:]

    def update(grads: Tree, state: Any, params: Tree = None, **extra: Any) -> Any:
        return part.update(grads, state, params, **{key: extra[key] for key in taken if key in extra})

    return GradientTransformation(part.init, update)


def check_state(owner: str, cls: type[tuple[Any, ...]], state: Any) -> None:
    """For a state whose first field is a single number."""
    if not isinstance(state, cls):
        raise foreign_state(owner, cls.__name__, state)
    if state[0].ndim:
        raise ValueError(
            f"{owner}: the state is a stack, of shape {tuple(state[0].shape)}. "
            "Call update inside fgrad.vmap, or pick one state with fgrad.tree.unstack."
        )


def foreign_state(owner: str, expected: str, state: Any) -> TypeError:
    found = type(state).__name__ if hasattr(state, "_fields") else describe(state)
    return TypeError(
        f"{owner}: the state should be {expected}, but is {found}. "
        "Call update(grads, state, params) with the state that this optimizer's init or update gave."
    )


def _scaled(grads: Leaves, factor: Scalar) -> list[Tensor]:
    return [g * fitted(factor, g) for g in map(widened, grads.tensors)]


def _stateless(
    name: str,
    transform: Callable[[Leaves, Tree], list[Tensor]],
    check_params: Callable[[Leaves], object] = lambda params: None,
) -> GradientTransformation:
    def init(params: Tree) -> EmptyState:
        check_params(Leaves(name, "params", params).check_trainable())
        return EmptyState()

    def update(grads: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, EmptyState]:
        if not isinstance(state, EmptyState):
            raise foreign_state(name, "EmptyState", state)
        given = Leaves(name, "grads", grads).check_trainable()
        return given.rebuild(transform(given, params)), state

    return GradientTransformation(init, update)
