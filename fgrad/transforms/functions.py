"""`autograd.Function`s inside fgrad's transforms.

torch's transforms refuse most of them. Here a Function's forward runs as ordinary code, and its backward
is attached to the results in a form that every transform accepts.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from fgrad import _torch, tree
from fgrad._batching.watcher import REWRITES, MapWatcher
from fgrad._core.trees import Layout, has_gradient, tensor_leaves, zeros_maker
from fgrad._core.watcher import (
    Watcher,
    distrust_forward_mode,
    is_differentiated,
    running,
)
from fgrad._objects.parts import reachable_tensors
from fgrad._torch import library, modules
from fgrad._torch.calls import Func, getter, registers
from fgrad.transforms.attach import Tensors, attach
from fgrad.transforms.contexts import FunctionContext, as_tuple
from fgrad.transforms.observing import Observe, is_users
from fgrad.transforms.second_order import NEAR, Call


class _Context(FunctionContext):
    def mark_dirty(self, *tensors: Tensor) -> None:
        _give_up("runs an autograd.Function that writes to its input", "Write to a clone")


def _give_up(what: str, remedy: str) -> None:
    for watcher in reversed(running.watchers):
        watcher.require_loop(what)
    raise RuntimeError(f"The code {what}, which nested transforms do not support. {remedy} instead.")


def _check_hidden(function: Any, kept: Sequence[Any], args: Sequence[Any]) -> None:
    """Tensors inside objects and closures are not passed to backward, so they outlive their transform."""
    if _torch.forward_mode_is_active() and any(map(_torch.is_wrapped, reachable_tensors(kept, NEAR))):
        distrust_forward_mode(function.__name__)
    own = [leaf for leaf in kept if not any(leaf is arg for arg in args)]
    if any(map(_torch.is_mapped, reachable_tensors(own, NEAR))):
        _give_up(
            f"runs {function.__name__}, an autograd.Function that keeps tensors in an object or a closure",
            "Use save_for_backward",
        )


def _emulate(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_smooth: bool) -> Any:
    if _torch.has_setup_context(function):
        bound = inspect.signature(function.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, bound.kwargs
    needs = tuple(isinstance(arg, Tensor) and is_differentiated(arg) for arg in args)
    ctx = _Context(needs_input_grad=needs)
    call = Call.of(function, args, kwargs, needs) if is_smooth and any(needs) else None
    with torch.no_grad(), _torch.forward_mode(False):
        result = ctx.run_forward(function, args, kwargs)
    results = list(as_tuple(result))
    slots = [
        n for n, item in enumerate(results) if has_gradient(item) and id(item) not in ctx.fgrad_constants
    ]
    if not any(needs) or not slots:
        return result

    inputs = [arg for arg, needed in zip(args, needs, strict=True) if needed]
    shapes = [tensor.shape for tensor in inputs]
    zeros = {slot: zeros_maker(item) for slot, item in enumerate(results) if isinstance(item, Tensor)}
    count = len(results)
    kept = vars(ctx), call and call.args
    layout, saved = Layout(kept), tensor_leaves(kept)
    _check_hidden(function, [leaf for leaf in tree.leaves(kept) if not isinstance(leaf, Tensor)], args)
    node, call = _HookNode(), call and dataclasses.replace(call, args=())

    def backward(tensors: Tensors, grads: Tensors) -> list[Tensor | None]:
        given = dict(zip(slots, grads, strict=True))
        attributes, own_args = layout.filled(tensors)
        restored = _Context(**attributes)
        if restored.fgrad_wants_zeros:
            given |= {slot: make() for slot, make in zeros.items() if slot not in given}
        all_grads = tuple(map(given.get, range(count)))
        found = as_tuple(function.backward(restored, *all_grads))
        if call:
            found = dataclasses.replace(call, args=own_args).differentiable(found, all_grads)
        found = node.run(found, all_grads, needs)
        wanted = [g for g, needed in zip(found[: len(needs)], needs, strict=True) if needed]
        return [g if g is None else g.sum_to_size(shape) for g, shape in zip(wanted, shapes, strict=True)]

    is_hook = function is modules.BackwardHookFunction
    with _torch.functions_unwatched():  # a watcher would take it for the user's own `detach`
        outputs = [results[slot].detach() for slot in slots]
    made = {id(results[slot]): output for slot, output in zip(slots, outputs, strict=True)}
    saved = [
        tensor if any(tensor is arg for arg in args) else made.get(id(tensor), tensor) for tensor in saved
    ]
    attached = attach(
        inputs, outputs, saved, backward, needs_one_pass=is_hook, wants_zeros=ctx.fgrad_wants_zeros
    )
    for slot, output in zip(slots, attached, strict=True):
        results[slot] = output
    if is_hook:
        for item in results:
            vars(item)["fgrad_node"] = node
    return tuple(results) if isinstance(result, tuple) else results[0]


class _HookNode:
    """Stands in for the autograd node on which torch hangs a module's backward hooks."""

    def __init__(self) -> None:
        self._hooks: list[Func] = []

    def name(self) -> str:
        return "BackwardHookFunctionBackward"

    def register_hook(self, hook: Func) -> None:
        self._hooks.append(hook)

    def run(self, grad_inputs: tuple[Any, ...], grad_outputs: tuple[Any, ...], needs: Sequence[bool]) -> Any:
        for hook in self._hooks:
            grad_inputs, grad_outputs = (
                tuple(g if needed else None for g, needed in zip(grads, needs, strict=True))
                for grads in (grad_inputs, grad_outputs)
            )
            grad_inputs = hook(grad_inputs, grad_outputs) or grad_inputs
        return grad_inputs


@registers(REWRITES, getter("grad_fn"))
def _grad_fn(watcher: MapWatcher, tensor: Tensor) -> Any:
    return vars(tensor).get("fgrad_node", NotImplemented)


def _keeps_own_jvp(function: Any) -> bool:
    """Not where the tangent is differentiated again: to that rule too, what forward saves is a constant."""
    if not _torch.forward_mode_is_active() or function.jvp is torch.autograd.Function.jvp:
        return False
    are_forward = [watcher.is_forward for watcher in running.watchers if type(watcher) is Watcher]
    has_backward = function.backward is not torch.autograd.Function.backward
    return not (is_users(function) and has_backward and any(are_forward[1:]))


def apply_function(original: Func, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not running.watchers:
        return original(*args, **kwargs)
    for watcher in reversed(running.watchers):
        args = watcher.substitute(args)
        watcher.backward_code += [function, *(arg for arg in args if not isinstance(arg, Tensor))]
    if function is CheckpointFunction:  # the reentrant kind refuses `autograd.grad`
        return checkpoint(args[0], *args[2:], use_reentrant=False, preserve_rng_state=args[1])
    if library.is_generated(function) and _torch.current_level() and _torch.forward_mode_is_active():
        distrust_forward_mode(function.__name__)  # an operator that no mode saw, as in a backward
    is_smooth = False
    for watcher in running.watchers if is_users(function) else ():
        is_smooth |= watcher.plan.unfused
        watcher.used_fused_kernel |= not watcher.plan.unfused
    has_own_rules = function.vmap is not torch.autograd.Function.vmap or _keeps_own_jvp(function)
    if _torch.current_level() is None or (has_own_rules and _torch.has_setup_context(function)):
        with contextlib.ExitStack() as stack:
            if is_smooth:
                stack.enter_context(Observe(function)())
            stack.callback(setattr, running, "function", running.function)
            running.function = function
            return original(*args, **kwargs)
    return _emulate(function, args, kwargs, is_smooth)
