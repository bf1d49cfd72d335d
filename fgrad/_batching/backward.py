"""What a function asks of autograd while it runs under vmap: `requires_grad`, hooks, and gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fgrad import _torch
from fgrad._batching.watcher import HANDLERS, MapWatcher
from fgrad._core.interceptor import Intercepting, Interceptor
from fgrad._core.plan import EMPTY
from fgrad._core.watcher import Outcome
from fgrad._torch.calls import (
    METADATA,
    SETS_REQUIRES_GRAD,
    Args,
    Func,
    Kwargs,
    getter,
    name_of,
    operands,
    registers,
    registers_each,
    setter,
)
from fgrad.errors import relays, tolerating


def _is_outermost_wrapper(watcher: MapWatcher, tensor: Tensor) -> bool:
    """If not, the question is for a derivative taken inside the map, which answers by itself."""
    return _torch.level_of(tensor) == watcher.level.number


@registers_each(HANDLERS, getter("requires_grad"), Tensor.detach_, *SETS_REQUIRES_GRAD)
def _ask_physical(func: Func, watcher: MapWatcher, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not _is_outermost_wrapper(watcher, tensor):
        return NotImplemented
    physical, _ = watcher.level.open(tensor)
    with watcher.level.suspended():
        result = func(physical, *args, **kwargs)
    return tensor if result is physical else result


@registers_each(
    HANDLERS,
    *map(getter, ("grad", "grad_fn", "is_leaf")),
    setter("grad"),
    Tensor.backward,
    Tensor.register_post_accumulate_grad_hook,
    torch.autograd.backward,
)
def _refuse(func: Func, watcher: MapWatcher, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(tensor, Tensor) and not _is_outermost_wrapper(watcher, tensor):
        return NotImplemented
    watcher.give_up(f"uses {name_of(func)}")


@registers(HANDLERS, Tensor.retain_grad)
def _retain_grad(watcher: MapWatcher, tensor: Tensor) -> None:
    """Nothing to do: reading `.grad` goes to the loop."""


@registers(HANDLERS, _torch.make_dual)
def _make_dual(watcher: MapWatcher, *args: Any, **kwargs: Any) -> Any:
    if watcher.level.is_innermost:
        watcher.give_up("uses torch.autograd.forward_ad")
    return NotImplemented


# ---------------------------------------------------------------- gradients inside the function


def constant_grad(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], grad_outputs: Any = None, **options: Any
) -> Any:
    """`autograd.grad` for leaves that the function made, where no parameter's gradient flows through it.

    The per-example engine may therefore keep its rules.
    """
    if torch.overrides.has_torch_function(inputs):
        call = torch.overrides.handle_torch_function
        return call(constant_grad, inputs, outputs, inputs, grad_outputs, **options)
    return torch.autograd.grad(outputs, inputs, grad_outputs, **options)


@registers(HANDLERS, torch.autograd.grad, constant_grad)
def _inner_gradients(
    watcher: MapWatcher,
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    grad_outputs: Any = None,
    **options: Any,
) -> Any:
    """Examples do not mix, so the gradient of their sum holds the gradient of each."""
    level = watcher.level
    if not level.is_innermost or not watcher.is_mapped(outputs, inputs):  # a graph made outside the map
        return NotImplemented
    if options.get("is_grads_batched") or not all(isinstance(t, Tensor) for t in (*outputs, *inputs)):
        watcher.give_up("calls autograd.grad in a form that cannot be mapped")
    for tensor in inputs:
        if not level.holds(tensor):
            watcher.promote(tensor, "differentiates with respect to a tensor that all examples share")
    given = grad_outputs if isinstance(grad_outputs, (list, tuple)) else [grad_outputs] * len(outputs)
    if any(g is None and output.numel() != 1 for g, output in zip(given, outputs, strict=True)):
        raise RuntimeError("autograd.grad needs grad_outputs for an output that is no scalar.")
    with level.suspended():
        totals = [level.unwrap(output) for output in outputs]
        cotangents = [
            torch.ones_like(t) if g is None else level.unwrap(g) for t, g in zip(totals, given, strict=True)
        ]
        physical, axes = zip(*map(level.open, inputs), strict=True)
        found = torch.autograd.grad(totals, physical, cotangents, **options)
    return tuple(g if g is None else level.wrap(g, axis) for g, axis in zip(found, axes, strict=True))


# ---------------------------------------------------------------- hooks


@registers(HANDLERS, Tensor.register_hook)
def _register_hook(watcher: MapWatcher, tensor: Tensor, hook: Callable[[Tensor], Tensor | None]) -> Any:
    if not _is_outermost_wrapper(watcher, tensor):
        return NotImplemented
    level = watcher.level
    physical, axis = level.open(tensor)
    assert axis is not None
    watcher.hooks += 1

    def for_each_example(gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None

        def changed(one: Tensor) -> Tensor:
            result = hook(one)
            return one if result is None else result

        examples = gradient.movedim(axis, 0)
        result = _resume(level, changed, examples)
        if isinstance(result, Outcome):
            # Hook by hook, each would see what the others left from the last example. The plain loop is
            # left only where backward is part of the pass.
            if watcher.hooks > 1 and watcher.keeps_activations:
                raise RuntimeError("One of several gradient hooks reads values in Python.")
            with Intercepting(_ForwardTensors(level)):
                result = torch.stack([changed(one.clone()) for one in examples])
        return result.movedim(0, axis)

    with level.suspended():
        return physical.register_hook(for_each_example)


def _resume(first: _torch.VmapLevel, hook: Callable[[Tensor], Tensor], examples: Tensor) -> Tensor | Outcome:
    """Backward runs after the map has ended. Enter it again, so that the hook can use its closure."""

    def run() -> Tensor:
        with Intercepting(_ForwardTensors(first, level)):
            return hook(level.wrap(examples))

    with _torch.VmapLevel(first.size) as level:
        result: Tensor | Outcome = Outcome()
        with tolerating():
            result = MapWatcher(level, [examples], EMPTY).run(run)
    return result if isinstance(result, Outcome) else level.unwrap(result)


class _ForwardTensors(Interceptor):
    """Refuses tensors left from the forward pass wherever their level now means something else."""

    def __init__(self, first: _torch.VmapLevel, now: _torch.VmapLevel | None = None) -> None:
        self._first, self._now = first, now

    @relays
    def call(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        for tensor in () if func in METADATA else operands(args, kwargs):
            if self._first.holds(tensor) and not (self._now and self._now.holds(tensor)):
                raise RuntimeError(
                    "A gradient hook uses a tensor from the forward pass in a way that cannot be mapped. "
                    "Write it as a torch.autograd.Function that saves the tensor."
                )
        return func(*args, **kwargs)
