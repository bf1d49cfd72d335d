"""Makes the state's tensors look, to a model's code, like the parameters that they stand in for.

The tensors are the caller's, and the per-example engine knows them by identity. So they are neither marked
nor wrapped: the questions about them are answered instead.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from fgrad._core.watcher import running
from fgrad._torch import frames, modules
from fgrad._torch.calls import Func
from fgrad._torch.patches import Patches


@dataclass(frozen=True)
class ParameterInfo:
    """What a parameter was at conversion."""

    cls: type
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> ParameterInfo:
        kind = type(tensor) if issubclass(type(tensor), nn.Parameter) else nn.Parameter
        return cls(kind, tensor.requires_grad)


def attributes_of(tensor: Tensor) -> dict[str, Any]:
    """Those that the user set."""
    return {name: value for name, value in vars(tensor).items() if not name.startswith(modules.BOOKKEEPING)}


def add_attributes(tensor: Tensor, attributes: Mapping[str, Any]) -> None:
    """Its own stay: a subclass may keep its values in them."""
    for name, value in attributes.items():
        vars(tensor).setdefault(name, value)


def _asks_the_watchers(original: Func) -> Func:
    def check(cls: type, instance: object) -> bool:
        if original(cls, instance):
            return True
        if not (running.watchers and isinstance(instance, Tensor)):
            return False
        asker = frames.module_of(sys._getframe(1))
        if asker.startswith(("torch.", "fgrad.")) and not asker.startswith("torch.nn."):
            return False  # a tracer would take it for a parameter of its graph
        return any(watcher.is_parameter(instance, cls) for watcher in running.watchers)

    return check


# While any thread is inside, `isinstance(tensor, nn.Parameter)` also asks that thread's watchers.
parameter_checks = Patches((modules.ParameterMeta, "__instancecheck__", _asks_the_watchers))
