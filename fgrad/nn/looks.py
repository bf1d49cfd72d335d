"""Makes the state's tensors look, to a model's code, like the parameters that they stand in for.

The tensors are the caller's, and the per-example engine knows them by identity. So they are neither marked
nor wrapped: the questions about them are answered instead.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor, nn

from fgrad import _torch
from fgrad._torch.patches import Patches
from fgrad.calls.operands import Func
from fgrad.calls.watcher import running


@dataclass(frozen=True)
class Look:
    """What a parameter was at conversion."""

    cls: type
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> Look:
        kind = type(tensor) if issubclass(type(tensor), nn.Parameter) else nn.Parameter
        return cls(kind, tensor.requires_grad)


def attributes_of(tensor: Tensor) -> dict[str, Any]:
    """Those that the user set."""
    return {name: value for name, value in vars(tensor).items() if not name.startswith(_torch.BOOKKEEPING)}


def add_attributes(tensor: Tensor, attributes: Mapping[str, Any]) -> None:
    """Its own stay: a subclass may keep its values in them."""
    for name, value in attributes.items():
        vars(tensor).setdefault(name, value)


def _module_of(frame: FrameType | None) -> str:
    return f"{frame.f_globals.get('__name__')}." if frame else ""


def is_asked_by_machinery(func: Func) -> bool:
    """Whether torch or fgrad itself made the call that a mode is handling. They need the truth."""
    asker = None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "__torch_function__":  # inner modes pass the call on
            if frame.f_locals.get("func") != func:
                break
            asker = frame.f_back
    return _module_of(asker).startswith(("torch.", "fgrad."))


def is_inside_function() -> bool:
    """Whether an `autograd.Function` runs, which may ask in order to skip a gradient."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "routed_apply":
            return bool(frame.f_locals["function"].__name__ != "CheckpointFunction")
    return False


def _asks_the_watchers(original: Func) -> Func:
    def check(cls: type, instance: object) -> bool:
        if original(cls, instance):
            return True
        if not (running.watchers and isinstance(instance, Tensor)):
            return False
        asker = _module_of(sys._getframe(1))
        if asker.startswith(("torch.", "fgrad.")) and not asker.startswith("torch.nn."):
            return False  # a tracer would take it for a parameter of its graph
        looks = (getattr(watcher, "looks", {}).get(id(instance)) for watcher in running.watchers)
        return any(look and issubclass(look.cls, cls) for look in looks)

    return check


# While any thread is inside, `isinstance(tensor, nn.Parameter)` also asks that thread's watchers.
parameter_checks = Patches((_torch.ParameterMeta, "__instancecheck__", _asks_the_watchers))
