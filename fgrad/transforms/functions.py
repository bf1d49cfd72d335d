"""`autograd.Function`s and activation checkpoints inside fgrad's transforms.

torch's transforms refuse most of them. Here a Function's forward runs as ordinary code, and its backward
is attached to the results in a form that every transform accepts.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from fgrad import _torch, tree
from fgrad._torch import higher_order, library, script
from fgrad._torch.patches import Interception, seeds_over_entropy
from fgrad.calls.operands import Func, getter, operands, tensors_in
from fgrad.calls.tangents import TangentWatcher, is_differentiated
from fgrad.calls.watcher import SMOOTH, Watcher, distrust_forward_mode, interceptions, running
from fgrad.transforms.attach import Tensors, attach
from fgrad.transforms.batching.watcher import REWRITES, MapWatcher, registers
from fgrad.transforms.closures import Closures
from fgrad.transforms.contexts import FunctionContext, as_tuple
from fgrad.transforms.flex import flex_attention
from fgrad.transforms.observing import Observe, is_users
from fgrad.transforms.second_order import NEAR, Call

# ---------------------------------------------------------------- the user's Functions


class _Context(FunctionContext):
    def mark_dirty(self, *tensors: Tensor) -> None:
        _give_up("runs an autograd.Function that writes to its input", "Write to a clone")


def _give_up(what: str, remedy: str) -> None:
    for watcher in reversed(running.watchers):
        if isinstance(watcher, MapWatcher):
            watcher.give_up(what)
    raise RuntimeError(f"The code {what}, which nested transforms do not support. {remedy} instead.")


def _check_hidden(function: Any, kept: Sequence[Any], args: Sequence[Any]) -> None:
    """Tensors inside objects and closures are not passed to backward, so they outlive their transform."""
    if _torch.forward_mode_is_active() and any(map(_torch.is_wrapped, Closures(kept, NEAR).tensors)):
        distrust_forward_mode(function.__name__)
    own = [leaf for leaf in kept if not any(leaf is arg for arg in args)]
    if any(map(_torch.is_mapped, Closures(own, NEAR).tensors)):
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
        slot
        for slot, item in enumerate(results)
        if isinstance(item, Tensor) and (item.is_floating_point() or item.is_complex())
        if id(item) not in ctx.fgrad_constants
    ]
    if not any(needs) or not slots:
        return result

    inputs = [arg for arg, needed in zip(args, needs, strict=True) if needed]
    shapes = [tensor.shape for tensor in inputs]
    outlines = [
        (item.shape, item.dtype, item.device) if isinstance(item, Tensor) else None for item in results
    ]
    layout: Any
    kept, layout = tree.flatten((vars(ctx), call and call.args))
    saved = [leaf for leaf in kept if isinstance(leaf, Tensor)]
    statics = [(isinstance(leaf, Tensor), None if isinstance(leaf, Tensor) else leaf) for leaf in kept]
    _check_hidden(function, [leaf for _, leaf in statics], args)
    node, call = _HookNode(), call and dataclasses.replace(call, args=())

    def backward(tensors: Tensors, grads: Tensors) -> list[Tensor | None]:
        remaining, given = iter(tensors), dict(zip(slots, grads, strict=True))
        attributes, own_args = layout.unflatten(
            [next(remaining) if is_tensor else leaf for is_tensor, leaf in statics]
        )
        restored = _Context(**attributes)
        all_grads = tuple(
            given[slot]
            if slot in given
            else torch.zeros(outline[0], dtype=outline[1], device=outline[2])
            if outline and restored.fgrad_wants_zeros
            else None
            for slot, outline in enumerate(outlines)
        )
        found = as_tuple(function.backward(restored, *all_grads))
        if call:
            found = dataclasses.replace(call, args=own_args).differentiable(found, all_grads)
        found = node.run(found, all_grads, needs)
        wanted = [g for g, needed in zip(found[: len(needs)], needs, strict=True) if needed]
        return [g if g is None else g.sum_to_size(shape) for g, shape in zip(wanted, shapes, strict=True)]

    is_hook = function is _torch.BackwardHookFunction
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
    levels = [type(watcher) for watcher in running.watchers if type(watcher) in (Watcher, TangentWatcher)]
    has_backward = function.backward is not torch.autograd.Function.backward
    return not (is_users(function) and has_backward and TangentWatcher in levels[1:])


def _on_function(original: Func, function: Any, /, *args: Any, **kwargs: Any) -> Any:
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
        is_smooth |= SMOOTH in watcher.plan
        watcher.used_fused_kernel |= SMOOTH not in watcher.plan
    has_own_rules = function.vmap is not torch.autograd.Function.vmap or _keeps_own_jvp(function)
    if _torch.current_level() is None or (has_own_rules and _torch.has_setup_context(function)):
        with contextlib.ExitStack() as stack:
            if is_smooth:
                stack.enter_context(Observe(function).make())
            stack.callback(setattr, running, "function", running.function)
            running.function = function
            return original(*args, **kwargs)
    return _emulate(function, args, kwargs, is_smooth)


# ---------------------------------------------------------------- checkpoints


def _on_checkpoint(original: Func, function: Func, /, *args: Any, **kwargs: Any) -> Any:
    if not running.watchers:
        return original(function, *args, **kwargs)
    if _torch.current_level() is not None:
        return _no_checkpoint()
    # The recomputation runs in backward, after the watchers have ended, and must draw the same numbers.
    watchers = [watcher.fork() for watcher in running.watchers]
    is_in_reverse = running.is_in_reverse

    def replay(*args: Any, **kwargs: Any) -> Any:
        with _torch.Suspension(1), contextlib.ExitStack() as stack:
            stack.callback(setattr, running, "is_in_reverse", running.is_in_reverse)
            running.is_in_reverse = is_in_reverse  # what a `grad` inside saves depends on it
            for watcher in watchers:
                stack.enter_context(watcher.fork().watching())
            return function(*args, **kwargs)

    return original(replay, *args, **kwargs)


def _no_checkpoint() -> Iterator[None]:
    """Nothing is recomputed under vmap: the numbers are the same, and the factors are the activations."""
    yield


# ---------------------------------------------------------------- torch's compiler


def _on_cond(
    original: Func, /, pred: Any, true_fn: Func, false_fn: Func, operands: Sequence[Any] = ()
) -> Any:
    """This spares it the import of the compiler, and its checks of the operands."""
    if not running.watchers:
        return original(pred, true_fn, false_fn, operands)
    return (true_fn if pred else false_fn)(*operands)


def _on_compile(original: Func, /, model: Any = None, *args: Any, **kwargs: Any) -> Any:
    """The compiler would trace the watchers too, and goes wrong on them."""
    if running.watchers and higher_order.is_own_wrapper(model):
        return model
    compiled = original(model, *args, **kwargs)
    if running.watchers:  # it may only now have been imported
        running.outermost.enter_context(_torch.compiler_off())
    return compiled


def _on_script(original: Func, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if running.watchers and _torch.forward_mode_is_active():
        for name in script.foreign_operators(function):
            if any(map(is_differentiated, operands(args, kwargs))):
                distrust_forward_mode(name)
    with _torch.functions_unwatched():
        for position, name in script.written_arguments(function) if running.watchers else ():
            for target in tensors_in([args[position] if position < len(args) else kwargs.get(name)]):
                for watcher in reversed(running.watchers):
                    watcher.before_write(target)
    return original(function, *args, **kwargs)


def _on_entropy() -> None:
    running.seedings += 1
    if running.watchers:
        running.last_seeding = _calling_instruction()
        running.outermost.enter_context(seeds_over_entropy(_on_seed))


def _on_seed() -> None:
    if running.last_seeding == _calling_instruction():  # one call did both, so the entropy is gone
        running.seedings, running.last_seeding = running.seedings - 1, None


def _calling_instruction() -> object:
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in ("fgrad", "random"):
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


higher_order.BY_NAME["flex_attention"] = flex_attention
interceptions.append(
    Interception(
        on_function=_on_function,
        on_checkpoint=_on_checkpoint,
        on_cond=_on_cond,
        on_compile=_on_compile,
        on_script=_on_script,
        on_entropy=_on_entropy,
    )
)
