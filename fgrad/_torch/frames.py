"""What only the Python stack, or the code of torch's own functions, tells."""

from __future__ import annotations

import functools
import sys
import traceback
import types
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch.nn.functional as F

_PASSING_ON = (
    "torch.overrides.",
    "torch.autograd.",
    "torch._tensor.",
    "torch.functional.",
    "torch.nn.functional.",
    "torch._jit_",
)
_LAYERS = "torch.nn.modules."


@functools.cache
def body_of(function: Any) -> Callable[..., Any]:
    """One of torch's Python functions without its hand-over to modes, so that a mode sees its parts."""
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    names = {**function.__globals__, **dict.fromkeys(checks, lambda *tensors: False)}
    body = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__)
    body.__kwdefaults__ = function.__kwdefaults__
    return body


def dropped_weight() -> Any:
    """`F.l1_loss` forgets to hand its `weight` to a mode."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((f.f_locals.get("weight") for f in frames if f.f_code is F.l1_loss.__code__), None)


def module_of(frame: FrameType | None) -> str:
    return f"{frame.f_globals.get('__name__')}." if frame else ""


def is_asked_by_machinery(func: object) -> bool:
    """Whether torch or fgrad itself made the call that a mode is handling. They need the truth."""
    return module_of(_asking_frame(func)).startswith(("torch.", "fgrad."))


def is_asked_by_library(func: object) -> bool:
    """The same, but not where torch's functions or layers only pass on what the user asked for."""
    asker = _asking_frame(func)
    while asker and module_of(asker).startswith(_PASSING_ON):
        asker = asker.f_back
    return module_of(asker).startswith(("torch.", "fgrad.")) and not module_of(asker).startswith(_LAYERS)


def _asking_frame(func: object) -> FrameType | None:
    asker = None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "__torch_function__":  # inner modes pass the call on
            if frame.f_locals.get("func") != func:
                break
            asker = frame.f_back
    return asker


def is_inside_function() -> bool:
    """Whether an `autograd.Function` runs, which may ask in order to skip a gradient."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "routed_apply":
            return bool(frame.f_locals["function"].__name__ != "CheckpointFunction")
    return False


def is_importing() -> bool:
    """Whether the watched code has set off an import, as torch does for SymPy in its first backward pass."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if (module := module_of(frame)).startswith(("importlib", "fgrad._core.")):
            return module.startswith("importlib")
    return False


def calling_instruction() -> object:
    """The one outside fgrad and `random` that is running."""
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in ("fgrad", "random"):
        frame = frame.f_back
    return frame.f_code, frame.f_lasti
