"""Decorators for the public functions that make passes over data."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar

import torch

from fgrad import _torch
from fgrad._dataset.group import Group
from fgrad._dataset.room import halving
from fgrad._dataset.watch import one_call
from fgrad._torch.devices import without_autocast

P = ParamSpec("P")
T = TypeVar("T")


def numerical(function: Callable[P, T]) -> Callable[P, T]:
    """For public functions whose results are plain numbers, in full precision and with no graph.

    If memory runs out, the function is called again with smaller batches.
    """

    @functools.wraps(function)
    def plain(*args: P.args, **kwargs: P.kwargs) -> T:
        with torch.inference_mode(False), torch.no_grad(), without_autocast(), one_call():
            return halving(lambda: function(*args, **kwargs))

    return _torch.entry_point(plain)


class _Shared(Protocol):
    @property
    def _group(self) -> Group: ...


S = TypeVar("S", bound=_Shared)


def joint(method: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T]:
    """`numerical`, for a method that all ranks call together."""

    @functools.wraps(method)
    def on_all_ranks(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self._group.jointly():
            return method(self, *args, **kwargs)

    return numerical(on_all_ranks)
