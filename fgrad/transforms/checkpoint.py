"""`checkpoint`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import torch.utils.checkpoint
from torch import Tensor

from fgrad import _torch
from fgrad._core.arguments import check_callable, transformed
from fgrad._core.driver import guarded
from fgrad._core.output import muted
from fgrad._core.trees import Layout, has_gradient, tensor_leaves
from fgrad._core.watcher import is_differentiated, running
from fgrad._objects.binding import bound_now
from fgrad._objects.closures import Closure
from fgrad._objects.generators import Draws
from fgrad._objects.parts import reachable_tensors
from fgrad.errors import warn
from fgrad.transforms.attach import Tensors
from fgrad.transforms.custom import with_rules, without_derivative
from fgrad.transforms.linear import pull_back

P = ParamSpec("P")
T = TypeVar("T")


def checkpoint(f: Callable[P, T]) -> Callable[P, T]:
    """Save memory in the backward pass by recomputing `f` there, instead of keeping its activations.

    >>> fgrad.grad(fgrad.checkpoint(lambda x: x.exp().log()))(torch.tensor(2.0))
    tensor(1.)

    Args:
        f: A function of trees.

    Returns:
        A function with the same arguments, results and derivatives.

    Note:
        Under `vmap`, memory is saved only if everything that is mapped or differentiated is an argument of
        `f`, not in its closure. None is saved, with a warning, if `f` draws from NumPy or `random`.
        `per_example_grad` still keeps the selected layers' inputs and output gradients, and the products of
        `curvature.ggn` recompute nothing.
    """
    check_callable(f)

    @transformed(f)
    def recomputed(*args: P.args, **kwargs: P.kwargs) -> T:
        layout, tensors = Layout((args, kwargs)), tensor_leaves((args, kwargs))
        first = [f]

        def call(arguments: Any) -> T:
            function: Callable[..., T] = first[0] if first else as_it_is_now
            with contextlib.nullcontext() if first else muted():
                result = function(*arguments[0], **arguments[1])
            first.clear()
            return result

        def run(*given: Tensor) -> T:
            return guarded(lambda own: call(layout.filled(own)), given)

        if not torch.is_grad_enabled() or _torch.forward_mode_is_active():
            return run(*tensors)
        as_it_is_now: Callable[..., T] = Closure(bound_now(f)).kept()
        if any(watcher.takes_checkpoints for watcher in running.watchers):
            return torch.utils.checkpoint.checkpoint(run, *tensors, use_reentrant=False)
        is_plain = _torch.current_level() is None
        if not (is_plain or (any(map(is_differentiated, tensors)) and _can_rerun_alone(f, layout))):
            return run(*tensors)

        def backward(saved: Tensors, cotangents: Tensors) -> list[Tensor]:
            def of_floats(floats: list[Tensor]) -> tuple[T, None]:
                remaining = iter(floats)
                return run(*(next(remaining) if has_gradient(t) else t for t in saved)), None

            return pull_back(of_floats, [t for t in saved if has_gradient(t)], [])[2](cotangents)

        def forgetting() -> Any:
            first[:] = [f]
            if is_plain:
                return torch.utils.checkpoint.checkpoint(run, *tensors, use_reentrant=False)
            return with_rules((args, kwargs), without_derivative(call, (args, kwargs)), backward=backward)

        result, generator = Draws([f, args, kwargs]).attempt(forgetting)
        if not generator:
            return cast(T, result)
        # Backward could not repeat the draws: other threads share generators, and some cannot be set back.
        warn(
            f"checkpoint saves no memory here, because the function draws from {generator}. Draw outside it "
            "and pass the values in, or draw with torch."
        )
        first[:] = [f]
        return run(*tensors)

    return recomputed


def _can_rerun_alone(*roots: object) -> bool:
    """By the time of backward, the transforms and the keyed draws that surround the call have ended."""
    for watcher in running.watchers:
        if watcher.keeps_activations or (watcher.keys is not None and watcher.keys.key is not None):
            return False
    return not any(map(_torch.is_wrapped, reachable_tensors(roots)))
