"""The one patcher: it routes to fgrad the calls that no mode can see."""

from __future__ import annotations

import contextlib
import functools
import operator
import random
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

_Func = Callable[..., Any]

_warn_of_vmap_fallback: Any = vars(torch._C._functorch)["_set_vmap_fallback_warning_enabled"]

_CHECKPOINT = "_checkpoint_without_reentrant_generator"
_CHECKPOINT += "_impl" * hasattr(torch.utils.checkpoint, f"{_CHECKPOINT}_impl")

_lock = threading.RLock()  # a finalizer may leave a patch at any moment


class Patches:
    """Replaces attributes while any thread is inside. Each row is `(owner, name, replacement of original)`.

    A replacement must act as the original does for threads that are not running fgrad.
    """

    def __init__(self, *rows: tuple[object, str, _Func]) -> None:
        self._rows, self._users = rows, 0
        self._originals: list[Any] = []
        self._replacements: list[Any] = []

    def __enter__(self) -> None:
        with _lock:
            self._users += 1
            if self._users == 1:
                self._put(is_on=True)

    def __exit__(self, *error: object) -> None:
        with _lock:
            self._users -= 1
            if not self._users:
                self._put(is_on=False)

    def _put(self, is_on: bool) -> None:
        if is_on and (found := [vars(owner)[name] for owner, name, _ in self._rows]) != self._originals:
            self._originals = found  # another library may have patched one since the last time
            self._replacements = [row[2](original) for row, original in zip(self._rows, found, strict=True)]
        for (owner, name, _), value in zip(
            self._rows, self._replacements if is_on else self._originals, strict=True
        ):
            setattr(owner, name, value)


@functools.cache  # all threads must count on the same
def patch(owner: object, name: str, replace: _Func) -> Patches:
    return Patches((owner, name, replace))


def compiler_off() -> contextlib.AbstractContextManager[None]:
    """Compiled functions run as plain Python. Before torch 2.13 the only switch is for all threads."""
    if (frames := sys.modules.get("torch._dynamo.eval_frame")) is None:
        return contextlib.nullcontext()
    return getattr(frames, "_use_eager_on_nested_compile", lambda: patch(frames, "_stance", _eager))()


def _eager(stance: Any) -> Any:
    return type(stance)("force_eager")


def seeds_over_entropy(on_seed: Callable[[], None]) -> Patches:
    """`RandomState(0)` seeds itself from the system, then overwrites that and tells `on_seed`."""
    module = sys.modules.get("numpy.random._mt19937")
    return _seeds_over_entropy(module, on_seed) if hasattr(module, "operator") else Patches()


@functools.cache  # all threads must count on the same
def _seeds_over_entropy(module: object, on_seed: Callable[[], None]) -> Patches:
    def index(seed: Any) -> int:
        on_seed()
        return operator.index(seed)

    return Patches((module, "operator", lambda real: types.SimpleNamespace(**{**vars(real), "index": index})))


def checkpointed_arguments(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Those of the function, among the others that `on_checkpoint` gets after it."""
    return (args[0], args[1]) if _CHECKPOINT.endswith("_impl") else (args[5:], kwargs)


class Interception(Patches):
    """Each handler gets the original, then its arguments. `on_entropy` is told of seeds from the system."""

    def __init__(
        self,
        *,
        on_function: _Func,
        on_checkpoint: _Func,
        on_cond: _Func,
        on_compile: _Func,
        on_script: _Func,
        on_entropy: _Func,
    ) -> None:
        def function_apply(apply: Any) -> Any:
            def routed_apply(function: type, /, *args: Any, **kwargs: Any) -> Any:
                return on_function(apply.__get__(None, function), function, *args, **kwargs)

            return classmethod(routed_apply)

        def read_entropy(original: _Func, count: int) -> Any:
            on_entropy()
            return original(count)

        def seed(original: _Func) -> _Func:
            def seeded(generator: random.Random, a: Any = None, version: int = 2) -> None:
                if a is None:
                    on_entropy()
                original(generator, a, version)

            return seeded

        def script_call(original: _Func) -> _Func:
            return lambda function, /, *args, **kwargs: on_script(original, function, *args, **kwargs)

        def through(handler: _Func) -> _Func:
            return lambda original: functools.partial(handler, original)

        super().__init__(
            (torch.autograd.Function, "apply", function_apply),
            (torch.utils.checkpoint, _CHECKPOINT, through(on_checkpoint)),
            (torch, "cond", through(on_cond)),
            (torch, "compile", through(on_compile)),
            (torch.jit.ScriptFunction, "__call__", script_call),
            (torch.ScriptMethod, "__call__", script_call),
            (random, "_urandom", through(read_entropy)),  # NumPy seeds itself through it too
            (random.Random, "seed", seed),
        )

    def _put(self, is_on: bool) -> None:
        super()._put(is_on)
        # torch's own loop over one operation is right, and no user can act on its warning.
        _warn_of_vmap_fallback(not is_on)
