"""torch's higher-order operators, such as `while_loop` and `flex_attention`, in plain operations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

Operator = torch._ops.HigherOrderOperator
# Those for which torch's own spelling will not do.
BY_NAME: dict[str, Callable[..., Any]] = {
    "cond": lambda pred, if_true, if_false, operands: (if_true if pred else if_false)(*operands)
}


def is_own_wrapper(function: Any) -> bool:
    """Each operator compiles a local function around itself, which would hide it from a mode."""
    return "<locals>" in getattr(function, "__qualname__", "") and function.__module__.startswith("torch.")


def spelled_out(operator: Any) -> Callable[..., Any] | None:
    if operator.name() in BY_NAME:
        return BY_NAME[operator.name()]
    kernel: Callable[..., Any] | None = operator.py_kernels.get(
        torch._C.DispatchKey.CompositeExplicitAutograd
    )
    return kernel
