"""A level of forward mode, and asking a tensor for its tangent."""

from __future__ import annotations

import contextlib

import torch
from torch import Tensor
from torch._C import _functorch as functorch
from torch.autograd import forward_ad

from fgrad import _torch


class Level(contextlib.ExitStack):
    """One level of forward mode, which nests inside other transforms."""

    def __enter__(self) -> Level:
        self.enter_context(_torch.dual_level)
        self.enter_context(_torch.forward_mode(True))
        self._number = functorch._jvp_increment_nesting()
        self.callback(functorch._jvp_decrement_nesting)
        # The dual level may be one that another thread opened through torch, and closes at any time.
        with _torch.functions_unwatched(), _torch.untraced():
            self._witness = self.dual(torch.zeros((), device="cpu"), torch.zeros((), device="cpu"))
        return self

    @property
    def kept_its_tangents(self) -> bool:
        with _torch.functions_unwatched(), _torch.untraced():
            return forward_ad.unpack_dual(self._witness).tangent is not None

    def dual(self, primal: Tensor, tangent: Tensor) -> Tensor:
        dual: Tensor = forward_ad.make_dual(primal, tangent)
        return dual

    def primal(self, dual: Tensor) -> Tensor:
        return _torch.unwrap_for_grad(forward_ad.unpack_dual(dual).primal, self._number)

    def tangent(self, dual: Tensor) -> Tensor:
        primal, tangent = forward_ad.unpack_dual(dual)
        return _torch.unwrap_for_grad(torch.zeros_like(primal) if tangent is None else tangent, self._number)


def has_tangent(tensor: Tensor) -> bool:
    """At any level."""
    with _torch.functions_unwatched(), _torch.untraced(), _torch.forward_mode(True):
        for layer in _torch.layers(tensor):
            if functorch.is_batchedtensor(layer):
                continue
            level = max(_torch.level_of(layer), 0)
            if level > (_torch.current_level() or 0):  # it is switched off, so there is no asking
                return True
            with _torch.Suspension(level + 1):
                if forward_ad.unpack_dual(layer).tangent is not None:
                    return True
    return False
