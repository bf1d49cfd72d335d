"""`jit` and `disable_jit`."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

from fgrad import _torch
from fgrad._core.arguments import check_callable, transformed
from fgrad._core.output import muted
from fgrad._core.trees import tensor_leaves
from fgrad._core.watcher import running
from fgrad._objects.dependencies import Dependencies
from fgrad._objects.parts import reachable
from fgrad._staging.effects import Effects
from fgrad._staging.jit import Cache, Entry, cache_of, call_on_copies, call_uncompiled
from fgrad._staging.nested import Declined
from fgrad._staging.signature import Signature, static_names, with_statics
from fgrad.debug import nans
from fgrad.errors import users_line
from fgrad.transforms.jit_rules import call_nested, may_compile
from fgrad.tree.core import Tree

P = ParamSpec("P")
T = TypeVar("T")


class _Setting(threading.local):
    is_disabled = False


_setting = _Setting()


def jit(
    f: Callable[P, T], *, static_argnums: int | Sequence[int] = (), static_argnames: str | Sequence[str] = ()
) -> Callable[P, T]:
    """The same function, compiled once for each tree structure, shapes, dtypes, devices and static values.

    Tensors and Python floats among the arguments are traced. All other leaves are static, as are the
    arguments that `static_argnums` and `static_argnames` name. Tensors in the closures and globals that `f`
    names are read anew on each call; a change to another value there compiles again. A function that keeps
    changing such state itself runs uncompiled, with a warning. It is also compiled under plain autograd and
    inside `grad`, `vmap` and `jvp`, but is fastest as the outermost transform.

    >>> step = fgrad.jit(lambda w, rate: w - rate * fgrad.grad(lambda w: w.square().sum())(w))
    >>> step(torch.ones(2), 0.25)
    tensor([0.5000, 0.5000])
    """
    check_callable(f)
    statics = static_names(f, static_argnums, static_argnames)
    cache = cache_of(f)

    def otherwise(entry: Entry, f: Callable[..., Any], arguments: Tree, signature: Signature) -> Any:
        if entry.is_recorded and may_compile():
            with contextlib.suppress(Declined):
                return call_nested(cache, f, arguments, (signature, entry))
        return call_uncompiled(entry, f, arguments, signature)

    @transformed(f)
    def compiled(*args: P.args, **kwargs: P.kwargs) -> Any:
        is_nested = running.watchers or _torch.current_level() is not None
        if is_nested and (_setting.is_disabled or not may_compile()):
            return f(*args, **kwargs)
        check = nans.current.check
        if not is_nested and (not check.is_alone if check else _torch.sees_every_operation()):
            return f(*args, **kwargs)
        arguments = with_statics(args, kwargs, statics) if statics else (args, kwargs)
        if is_nested:
            with contextlib.suppress(Declined):
                return call_nested(cache, f, arguments)
            return f(*args, **kwargs)
        if _setting.is_disabled:
            return call_on_copies(f, arguments, Signature(arguments))
        return _checked_for_nans(check, cache, f, arguments) if check else cache.call(f, arguments, otherwise)

    return compiled


@contextlib.contextmanager
def disable_jit(disable: bool = True) -> Iterator[None]:
    """A context in which the functions of `jit` run as plain Python, so that `print` and a debugger work.

    It holds for this thread. `disable=False` compiles again inside another such block.

    >>> with fgrad.disable_jit():
    ...     fgrad.jit(lambda x: print(x) or x + 1)(torch.ones(2))
    tensor([1., 1.])
    tensor([2., 2.])
    """
    before, _setting.is_disabled = _setting.is_disabled, disable
    try:
        yield
    finally:
        _setting.is_disabled = before


def _checked_for_nans(check: nans.NanCheck, cache: Cache, f: Callable[..., Any], arguments: Tree) -> Tree:
    """The graph runs unwatched. Only if it gives a NaN does the function run again, to show the cause."""
    was_checked = False

    def checked(entry: Entry, f: Callable[..., Any], arguments: Tree, signature: Signature) -> Tree:
        nonlocal was_checked
        was_checked = True
        with check.resumed():
            return call_uncompiled(entry, f, arguments, signature)

    with check.paused():
        result = cache.call(f, arguments, checked)
        if was_checked or not any(map(nans.has_nan, tensor_leaves(result))):
            return result
        signature = Signature(arguments)
        roots = (f, *signature.objects)
        effects = Effects(Dependencies(roots), reachable(roots))
        try:
            with muted(), nans.debug_nans():
                again = call_on_copies(f, arguments, signature)
        finally:
            effects.undo()
        if any(map(nans.has_nan, tensor_leaves(again))):  # it was given that NaN
            return result
    raise FloatingPointError(
        f"The compiled function called at {users_line()} made a NaN, but makes none uncompiled. "
        "Compiled code rounds differently, so look for a value near overflow, or at the edge of a domain."
    )
