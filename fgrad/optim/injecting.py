"""Hyperparameters that live in the state."""

from __future__ import annotations

import functools
import inspect
import numbers
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgrad.optim.leaves import Leaves
from fgrad.optim.scalars import check, zero_count
from fgrad.optim.transformations import GradientTransformation, check_state, checked
from fgrad.tree.core import Tree, describe
from fgrad.tree.display import quoted

_NAME = "inject_hyperparams"
Factory = Callable[..., GradientTransformation]


class InjectHyperparamsState(NamedTuple):
    count: Tensor  # type: ignore[assignment]
    hyperparams: dict[str, Tensor]
    inner_state: Any


def inject_hyperparams(
    inner_factory: Factory, static_args: str | Iterable[str] = (), hyperparam_dtype: torch.dtype | None = None
) -> Factory:
    """Keep an optimizer's hyperparameters in its state, where you can read or set them between steps.

    They are in the dict `state.hyperparams`. Setting one does not compile a jitted step again.

    >>> optimizer, w = fgrad.optim.inject_hyperparams(fgrad.optim.sgd)(learning_rate=0.1), torch.ones(1)
    >>> state = optimizer.init(w)
    >>> state.hyperparams["learning_rate"] *= 0.5
    >>> optimizer.update(w, state)[0]
    tensor([-0.0500])

    Args:
        inner_factory: A function that makes an optimizer, such as :func:`adam`.
        static_args: The names of arguments to pass on as they are. Booleans and `mask` always are.
        hyperparam_dtype: The dtype of the hyperparameters, by default float64. Integers stay integers.

    Returns:
        A function with the arguments of `inner_factory`. Each number may also be a schedule.
    """
    if not callable(inner_factory):
        raise TypeError(
            f"{_NAME} takes the function that makes an optimizer, but got {describe(inner_factory)}. "
            "Write inject_hyperparams(adam)(learning_rate=1e-3)."
        )
    signature = inspect.signature(inner_factory)
    static = {static_args} if isinstance(static_args, str) else set(static_args)
    keywords = next((p.name for p in signature.parameters.values() if p.kind is p.VAR_KEYWORD), None)
    if not keywords and (unknown := sorted(static - signature.parameters.keys())):
        raise ValueError(
            f"{_NAME}: static_args names {quoted(unknown)}, but the function takes "
            f"{quoted(list(signature.parameters), limit=12)}."
        )

    @functools.wraps(inner_factory, updated=())
    def factory(*args: Any, **kwargs: Any) -> GradientTransformation:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        positional = dict(zip(signature.parameters, bound.args, strict=False))
        given = {name: value for name, value in bound.arguments.items() if name != keywords} | bound.kwargs
        injected = {
            name: value
            for name, value in given.items()
            if name not in static and name != "mask" and not isinstance(value, bool | type)
            if callable(value) or isinstance(value, Tensor | numbers.Real)
        }
        rest, named = bound.args[len(positional) :], bound.kwargs

        def build(values: dict[str, Any]) -> GradientTransformation:
            first = [values.get(name, value) for name, value in positional.items()]
            made = inner_factory(*first, *rest, **{k: values.get(k, value) for k, value in named.items()})
            return checked(_NAME, "what the function returns", made)

        return _injected(build, injected, hyperparam_dtype or torch.float64)

    return factory


def _injected(
    build: Callable[[dict[str, Any]], GradientTransformation], given: dict[str, Any], dtype: torch.dtype
) -> GradientTransformation:
    schedules = {name: value for name, value in given.items() if callable(value)}

    def current(values: dict[str, Any], count: Tensor) -> dict[str, Any]:
        return values | {name: schedule(count) for name, schedule in schedules.items()}

    def stored(name: str, value: Any, count: Tensor) -> Tensor:
        is_whole = isinstance(given[name], numbers.Integral)
        if isinstance(value, Tensor):
            is_cast = value.is_floating_point() or name in schedules
            return value.to(count.device, dtype if is_cast else value.dtype, copy=True)
        check(_NAME, "a number", **{name: value})
        kind = torch.int64 if is_whole and isinstance(value, numbers.Integral) else dtype
        return torch.full((), value, dtype=kind, device=count.device)

    def init(params: Tree) -> InjectHyperparamsState:
        count = zero_count(Leaves(_NAME, "params", params).check_trainable().tensors)
        values = current(given, count)
        build(values)  # checks the ranges, while the values are Python numbers
        values = {name: stored(name, value, count) for name, value in values.items()}
        return InjectHyperparamsState(count, values, build(values).init(params))

    def update(grads: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        check_state(_NAME, InjectHyperparamsState, state)
        if state.hyperparams.keys() != given.keys():
            raise ValueError(
                f"{_NAME}: state.hyperparams has {quoted(list(state.hyperparams), limit=12)}, but this "
                f"optimizer's are {quoted(list(given), limit=12)}. Change their values, not their names."
            )
        values = current(dict(state.hyperparams), state.count)
        values = {name: stored(name, value, state.count) for name, value in values.items()}
        updates, inner_state = build(values).update(grads, state.inner_state, params, **extra)
        return updates, InjectHyperparamsState(state.count + 1, values, inner_state)

    return GradientTransformation(init, update)
