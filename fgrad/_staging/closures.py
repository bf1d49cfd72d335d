"""Closed-over tensors that a transform or autograd follows, as further arguments of a compiled function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fgrad import _torch
from fgrad._core.interceptor import Interceptor
from fgrad._objects.dependencies import Dependencies
from fgrad._staging.captured import Captured, Reader
from fgrad._staging.tracing import GiveUp, tracers
from fgrad._torch import frames
from fgrad._torch.calls import CHANGES_AUTOGRAD_STATE, Args, Func, Kwargs, map_tensors, operands, written
from fgrad.errors import relays, users_line


def is_followed(tensor: Tensor) -> bool:
    return _torch.is_wrapped(tensor) or (tensor.requires_grad and torch.is_grad_enabled())


def widened(roots: Sequence[Any], reader: Reader | None) -> Reader | None:
    """A reader of what `reader` gives and of the followed tensors that the code names. None if it does."""
    known = None if reader is None else read(reader, roots)
    named = {
        id(item) for item in Dependencies(roots).objects if isinstance(item, Tensor) and is_followed(item)
    }
    wider, tensors = Captured(roots).reader(named.union(map(id, known or ())))
    return wider if known is None or len(tensors) > len(known) else None


def read(reader: Reader, roots: Sequence[Any]) -> list[Tensor] | None:
    """None unless it still finds as many different tensors."""
    found = reader(roots)
    if found and len({id(item) for item in found if isinstance(item, Tensor)}) < len(found):
        return None
    return found


def stop_tracing(reason: str) -> None:
    """Does nothing where the function runs uncompiled."""
    for tracer in tracers()[:1]:
        tracer.abandon(GiveUp(reason))


class Substitution(Interceptor):
    """Puts stand-ins in the place of the originals, and ends the trace where the function could tell.

    `are_linked`: one input may have been computed from another, which stand-ins do not show.
    """

    only_substitutes = True

    def __init__(
        self,
        originals: Sequence[Tensor],
        stand_ins: Sequence[Tensor],
        are_linked: bool,
        wrapped: list[Tensor],
    ) -> None:
        self._stand_ins = dict(zip(map(id, originals), stand_ins, strict=True))
        self._memory = set(map(_torch.storage_key, stand_ins))
        self._are_linked = are_linked
        self._wrapped = wrapped  # gains what the function uses of any transform

    def stand_in(self, tensor: Tensor) -> Tensor:
        return self._stand_ins.get(id(tensor), tensor)

    def substitute(self, args: Args) -> Args:
        substituted: Args = map_tensors(self.stand_in, args)
        return substituted

    @relays
    def call(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        if func in CHANGES_AUTOGRAD_STATE and id(args[0]) in self._stand_ins:
            stop_tracing(f"the code at {users_line()} changes a tensor that it closes over")
        if self._stand_ins:
            args, kwargs = map_tensors(self.stand_in, (args, kwargs))
        if not self._memory.isdisjoint(map(_torch.storage_key, written(func, args, kwargs))):
            stop_tracing(f"the code at {users_line()} writes to a tensor that it closes over")
        is_own_gradient = func is torch.autograd.grad and not frames.is_asked_by_library(func)
        if func in (Tensor.backward, torch.autograd.backward) or (is_own_gradient and self._are_linked):
            stop_tracing(f"the code at {users_line()} calls torch's autograd. Use fgrad.grad there")
        self._wrapped += filter(_torch.is_wrapped, operands(args, kwargs))
        return func(*args, **kwargs)
