"""`debug_nans`.

A dispatch mode sees which kernel makes a NaN, and follows it. torch and fgrad make many that they mask at
once, so the error comes only when one reaches the user: as a call's result or operand, or as a gradient.
"""

from __future__ import annotations

import bisect
import cmath
import contextlib
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from fgrad import _torch
from fgrad._core.interceptor import Intercepting, Interceptor
from fgrad._core.trees import has_gradient
from fgrad._core.watcher import backward_in_this_thread
from fgrad._torch import dispatch, frames, graph
from fgrad._torch.calls import METADATA, Args, Func, Kwargs, name_of, operands, tensors_in, written
from fgrad.errors import relays, users_line

_UNINITIALISED = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
_MOST_LINES = 100_000  # of the nodes of autograd's graph


class _Current(threading.local):
    check: NanCheck | None = None


current = _Current()


@contextlib.contextmanager
def debug_nans(enable: bool = True) -> Iterator[None]:
    """Find where a NaN comes from. Inside this context, making one raises a `FloatingPointError`.

    The error names the operation and your line. The check covers this thread's forward and backward passes. A
    compiled function runs as usual, and again uncompiled only if its result has a NaN. Other code is checked
    at each operation, which is slow.

    >>> try:
    ...     with fgrad.debug_nans():
    ...         fgrad.grad(lambda x: 0 * x.sqrt())(torch.tensor(0.0))
    ... except FloatingPointError as error:
    ...     print(str(error).partition(" at ")[0])
    A NaN was made by div in SqrtBackward0, the derivative of the code

    Args:
        enable: Pass False to switch the check off inside another such block.

    Note:
        NaNs that you pass in or write out yourself raise nothing. Nor do those that torch makes and masks
        inside one operation.
    """
    outer, check = current.check, NanCheck()
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, current, "check", outer)
        current.check = None
        if enable:
            stack.enter_context(check.resumed())
        yield
    check.report_leftovers()


def has_nan(tensor: Tensor) -> bool:
    with _torch.functions_unwatched(), _torch.untraced(), _torch.Suspension(1):
        tensor = _torch.raw(tensor)
        return has_gradient(tensor) and dispatch.is_strided(tensor) and bool(tensor.isnan().any())


class NanCheck(Interceptor):
    def __init__(self) -> None:
        # For memory that got a NaN: what made it, and where.
        self._origins: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[str, str]] = (
            weakref.WeakKeyDictionary()
        )
        self._leftovers: list[weakref.ref[Tensor]] = []  # results with a NaN, of calls that a library made
        # Each line of the user's, after the number of the first node that it may have made.
        self._lines: list[tuple[int, str]] = []
        self._next_node = graph.next_node_number()
        self._func: Func | None = None

    @property
    def is_alone(self) -> bool:
        """Whether its two modes are the innermost, and nothing else needs to see each operation."""
        mode = _torch.next_mode()
        is_innermost = isinstance(mode, Intercepting) and mode.interceptor is self
        return is_innermost and dispatch.count_modes() == 1 and not _torch.forward_mode_is_active()

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        before, current.check = current.check, self
        try:
            with backward_in_this_thread(), Intercepting(self), dispatch.Dispatching(self._dispatch):
                yield
        finally:
            current.check = before

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Only where it `is_alone`."""
        with debug_nans(False), _torch.Modes(_torch.mode_stack()[:-1]), _torch.untraced():
            yield

    @relays
    def call(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        if current.check is not self or func in METADATA:
            return func(*args, **kwargs)
        if self._origins and not frames.is_asked_by_library(func):
            self._report(operands(args, kwargs))
        self._func = func
        result = func(*args, **kwargs)
        if self._origins:
            results = tensors_in([result, *written(func, args, kwargs)])
            if func is torch.autograd.grad or not frames.is_asked_by_library(func):
                self._report(results)
            else:  # one that requires grad may be masked, and yet be kept for backward
                with _torch.functions_unwatched():
                    kept = [_torch.raw(t) for t in results if self._origin(t) and not t.requires_grad]
                self._leftovers = [ref for ref in self._leftovers if ref() is not None]
                self._leftovers += map(weakref.ref, kept)
        return result

    def report_leftovers(self) -> None:
        self._report(tensor for ref in self._leftovers if (tensor := ref()) is not None)

    def _dispatch(self, operator: Any, args: Args, kwargs: Kwargs) -> Any:
        if current.check is not self:
            return operator(*args, **kwargs)
        node, given = graph.running_node(), operands(args, kwargs)
        if (number := graph.next_node_number()) > self._next_node:
            self._lines.append((self._next_node, self._line_of(node)))
            self._next_node = number
            if len(self._lines) > _MOST_LINES:
                del self._lines[: _MOST_LINES // 2]
        if node is not None and node.name().endswith("AccumulateGrad"):
            self._report(given)
        targets = dispatch.written_by(operator, args, kwargs)
        spoiled = list(filter(has_nan, given)) if targets else None  # before they are overwritten
        result = operator(*args, **kwargs)
        name = operator.overloadpacket.__name__
        if name in _UNINITIALISED:  # or what is computed from it would depend on chance
            return result.zero_() if has_gradient(result) and dispatch.is_strided(result) else result
        if operator.is_view or name.startswith(("resize", "set_")):
            return result
        if found := list(filter(has_nan, tensors_in([result, *targets]))):
            spoiled = list(filter(has_nan, given)) if spoiled is None else spoiled
            numbers = [v for v in (*args, *kwargs.values()) if isinstance(v, (float, complex))]
            origin = next(filter(None, map(self._origin, spoiled)), None)
            if not (spoiled or any(map(cmath.isnan, numbers))):
                origin = self._describe(name, node)
            if origin:
                self._origins.update((tensor.untyped_storage(), origin) for tensor in found)
        return result

    def _describe(self, name: str, node: Any) -> tuple[str, str]:
        if node is not None:
            return f"{name} in {node.name()}, the derivative of the code", self._line_of(node)
        called = name_of(self._func).strip("_") if self._func else name
        return (called if called == name.strip("_") else f"{name} in {called}"), users_line()

    def _line_of(self, node: Any) -> str:
        """That which made the node, if it was seen, or else that which is running."""
        if node is None:
            return users_line()
        place = bisect.bisect(self._lines, graph.node_number(node), key=lambda entry: entry[0])
        return self._lines[place - 1][1] if place else f"an earlier line, called for at {users_line()}"

    def _origin(self, tensor: Tensor) -> tuple[str, str] | None:
        with _torch.functions_unwatched():
            tensor = _torch.raw(tensor)
            return self._origins.get(tensor.untyped_storage()) if dispatch.is_strided(tensor) else None

    def _report(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if (origin := self._origin(tensor)) and has_nan(tensor):
                self._origins.clear()  # so that code which handles the error can look at the values
                raise FloatingPointError("A NaN was made by {} at {}.".format(*origin))
