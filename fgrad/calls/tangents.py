"""The watcher of a function under forward mode, which must agree with reverse mode on what is constant."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fgrad import _torch
from fgrad._torch import forward
from fgrad.calls.fused import WRONG_IN_FORWARD_MODE
from fgrad.calls.operands import Args, Func, Kwargs, map_tensors, name_of, operands, requires_grad
from fgrad.calls.watcher import Watcher, distrust_forward_mode, running


class TangentWatcher(Watcher):
    """Start it in grad mode. torch's own tangents pass through `no_grad`; here they stop."""

    def call(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        is_graphless = func is torch.autograd.grad and not kwargs.get("create_graph")
        if torch.is_grad_enabled() and not is_graphless:
            if func in WRONG_IN_FORWARD_MODE:
                distrust_forward_mode(name_of(func))
            return super().call(func, args, kwargs)
        given = operands(args, kwargs)
        identities, memory = set(map(id, given)), set(map(_torch.storage_key, given))

        def constant(result: Tensor) -> Tensor:
            """A view would take its tangent from its base later."""
            is_view = id(result) not in identities and _torch.storage_key(result) in memory
            return result.detach() if is_view else result

        with _torch.forward_mode(False):
            return map_tensors(constant, super().call(func, args, kwargs))


def tangents_are_stopped() -> bool:
    return not torch.is_grad_enabled() and any(isinstance(w, TangentWatcher) for w in running.watchers)


def is_differentiated(tensor: Tensor) -> bool:
    """Whether a derivative, of either mode, may flow through what is now computed from the tensor."""
    if torch.is_grad_enabled() and requires_grad(tensor):
        return True
    return _torch.forward_mode_is_active() and not tangents_are_stopped() and forward.has_tangent(tensor)
