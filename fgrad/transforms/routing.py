"""What becomes of the calls that no mode sees, which are routed here while a watcher runs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fgrad import _torch
from fgrad._core.watcher import (
    distrust_forward_mode,
    interceptions,
    is_differentiated,
    running,
)
from fgrad._objects.binding import bound_now
from fgrad._torch import frames, higher_order, patches, script
from fgrad._torch.calls import Func, operands, tensors_in
from fgrad._torch.patches import Interception, seeds_over_entropy
from fgrad.transforms.flex import flex_attention
from fgrad.transforms.functions import apply_function


def _on_checkpoint(original: Func, function: Func, /, *args: Any, **kwargs: Any) -> Any:
    if not running.watchers:
        return original(function, *args, **kwargs)
    for watcher in running.watchers:
        if watcher.takes_checkpoints:
            own_args, own_kwargs = patches.checkpointed_arguments(args, kwargs)
            return watcher.checkpoint(functools.partial(bound_now(function), *own_args, **own_kwargs))
    if _torch.current_level() is not None or any(watcher.keeps_activations for watcher in running.watchers):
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
    """The numbers are the same."""
    yield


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
        running.outermost.enter_context(patches.compiler_off())
    return compiled


def _on_script(original: Func, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if running.watchers and script.reads_memory(function):
        for tensor in operands(args, kwargs):
            script.reads_unseen(tensor)
    if not (running.watchers and isinstance(function, torch.jit.ScriptFunction)):
        return original(function, *args, **kwargs)
    if _torch.forward_mode_is_active():
        for name in script.foreign_operators(function):
            if any(map(is_differentiated, operands(args, kwargs))):
                distrust_forward_mode(name)
    with _torch.functions_unwatched():
        for position, name in script.written_arguments(function):
            for target in tensors_in([args[position] if position < len(args) else kwargs.get(name)]):
                for watcher in reversed(running.watchers):
                    watcher.before_write(target)
    return original(function, *args, **kwargs)


def _on_entropy() -> None:
    if frames.is_importing():
        return
    running.seedings += 1
    if running.watchers:
        running.last_seeding = frames.calling_instruction()
        running.outermost.enter_context(seeds_over_entropy(_on_seed))


def _on_seed() -> None:
    if running.last_seeding == frames.calling_instruction():  # one call did both, so the entropy is gone
        running.seedings, running.last_seeding = running.seedings - 1, None


higher_order.BY_NAME["flex_attention"] = flex_attention
interceptions.append(
    Interception(
        on_function=apply_function,
        on_checkpoint=_on_checkpoint,
        on_cond=_on_cond,
        on_compile=_on_compile,
        on_script=_on_script,
        on_entropy=_on_entropy,
    )
)
