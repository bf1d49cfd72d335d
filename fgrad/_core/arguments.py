"""What every public function does with its arguments first."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from fgrad import _torch
from fgrad.tree.core import describe

P = ParamSpec("P")
T = TypeVar("T")


def transformed(f: Callable[..., Any]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Decorates what a transform of `f` returns: it takes the name, docstring and signature of `f`."""
    return lambda result: _torch.entry_point(functools.wraps(f, updated=())(result))


def check_callable(f: object) -> None:
    if not callable(f):
        raise TypeError(f"Expected a function to transform, but got {describe(f)}.")


def require_counts(**counts: Any) -> None:
    for name, value in counts.items():
        if not isinstance(value, (int, np.integer)) or isinstance(value, bool) or value < 1:
            raise ValueError(f"{name} must be a positive integer, but is {value!r}.")


def check_count(name: str, value: int | None) -> None:
    """Of an optional argument."""
    if value is not None:
        require_counts(**{name: value})
