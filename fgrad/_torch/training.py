"""Seeing what a training loop does to gradients, between its loss and its optimizer."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from fgrad._torch.patches import Patches

# Whether it divides, and by what.
Factor = tuple[bool, float]


class Listener(Protocol):
    def before_backward(self, outputs: Any, gradients: Any) -> Callable[[], None]:
        """Gives what to call once the backward pass is over."""

    def on_edit(self, kind: str, grads: Sequence[Tensor], number: float, order: float) -> None:
        """Before the gradients are changed by "scale", or clipped by "norm" or by "value"."""


class _Thread(threading.local):
    is_in_backward = False  # a reentrant checkpoint starts another inside
    order = 2.0  # of the last norm of gradients


_thread = _Thread()
# Each with what takes its patches away, which also runs if the listener is dropped.
_listeners: weakref.WeakKeyDictionary[Listener, Callable[[], object]] = weakref.WeakKeyDictionary()


def _backward(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def backward(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> None:
        is_nested = torch._C._current_graph_task_id() != -1 or _thread.is_in_backward
        if is_nested or torch.compiler.is_compiling():
            return original(tensors, grad_tensors, *args, **kwargs)
        endings = [listener.before_backward(tensors, grad_tensors) for listener in list(_listeners)]
        _thread.is_in_backward = True
        try:
            original(tensors, grad_tensors, *args, **kwargs)
        finally:
            _thread.is_in_backward = False
        for end in endings:
            end()

    return backward


def _tell(kind: str, grads: Sequence[Tensor], number: float) -> None:
    for listener in list(_listeners):
        listener.on_edit(kind, grads, float(number), _thread.order)


def _grouping(original: Callable[..., Any]) -> Callable[..., Any]:
    """Users import the clipping functions by name, so only what those call can be replaced."""

    def group(lists: Any, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        if caller.f_code.co_name == "_get_total_norm":
            _thread.order = float(caller.f_locals["norm_type"])
        elif caller.f_code.co_name == "_clip_grads_with_norm_":
            _tell("norm", lists[0], caller.f_locals["max_norm"])
        elif caller.f_code.co_name == "clip_grad_value_":
            _tell("value", lists[0], caller.f_locals["clip_value"])
        return original(lists, *args, **kwargs)

    return group


def _unscaling(original: Callable[..., Any]) -> Callable[..., Any]:
    def unscale(scaler: Any, optimizer: Optimizer, inv_scale: Tensor, *args: Any, **kwargs: Any) -> Any:
        grads = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        _tell("scale", grads, float(inv_scale))
        return original(scaler, optimizer, inv_scale, *args, **kwargs)

    return unscale


_PATCHES = Patches(
    (torch.autograd, "backward", _backward),
    (torch.nn.utils.clip_grad, "_group_tensors_by_device_and_dtype", _grouping),
    (torch.amp.GradScaler, "_unscale_grads_", _unscaling),
)


def listen(listener: Listener, is_on: bool) -> None:
    if is_on and listener not in _listeners:
        _PATCHES.__enter__()
        _listeners[listener] = weakref.finalize(listener, _PATCHES.__exit__)
    elif not is_on and listener in _listeners:
        _listeners.pop(listener)()


@contextlib.contextmanager
def without_hooks(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Those that change their gradients."""
    tables: list[Any] = [tensor._backward_hooks for tensor in tensors if tensor._backward_hooks]
    kept = list(map(dict, tables))
    try:
        for table in tables:
            table.clear()
        yield
    finally:
        for table, hooks in zip(tables, kept, strict=True):
            table.update(hooks)


def last_factors(loss: Tensor) -> list[Factor]:
    """The constants that the loss was last multiplied or divided by, from the last one backwards."""
    found: list[Factor] = []
    node: Any = loss.grad_fn
    while node is not None:
        name, parents = type(node).__name__, [parent for parent, _ in node.next_functions]
        if sum(parent is not None for parent in parents) != 1:
            break
        if name.startswith("MulBackward") or (name in ("DivBackward0", "DivBackward1") and parents[0]):
            number = node._saved_other if parents[0] else node._saved_self
            if isinstance(number, Tensor) and number.numel() != 1:
                break
            found.append((name.startswith("Div"), float(number)))
        elif name == "NegBackward0":
            found.append((False, -1.0))
        elif name not in ("CloneBackward0", "ToCopyBackward0"):
            break
        node = parents[0] or parents[1]
    return found


def unwrapped(optimizer: Any) -> Any:
    """accelerate and Lightning hand out wrappers that claim the class of what they hold."""
    wrappers = {"AcceleratedOptimizer": "optimizer", "LightningOptimizer": "_optimizer"}
    names = [wrappers[cls.__name__] for cls in type(optimizer).__mro__ if cls.__name__ in wrappers]
    return unwrapped(getattr(optimizer, names[0])) if names else optimizer


def own_scaling(optimizer: Optimizer) -> tuple[float | None, bool]:
    """Inside a fused `step` under a GradScaler: what it divides gradients by, and whether it is skipped."""
    scale, found_inf = vars(optimizer).get("grad_scale"), vars(optimizer).get("found_inf")
    return None if scale is None else float(scale), found_inf is not None and bool(found_inf)


def blank_like(optimizer: Optimizer, parameters: Sequence[Tensor]) -> Optimizer:
    """Of the same class and defaults, with no state, hooks or scheduler."""
    twin = object.__new__(type(optimizer))
    plain = (bool, int, float, str, type(None))
    vars(twin).update({name: value for name, value in vars(optimizer).items() if isinstance(value, plain)})
    Optimizer.__init__(twin, [{"params": list(parameters)}], dict(optimizer.defaults))
    return twin


def norms(tensors: Sequence[Tensor]) -> Tensor:
    """Of each, on the CPU."""
    dense = [t.coalesce().values() if t.is_sparse else t for t in tensors]
    found = torch._foreach_norm([t if t.itemsize >= 4 else t.float() for t in dense]) if dense else []
    return torch.stack([n.to(found[0].device) for n in found]).cpu().double() if found else torch.zeros(0)
