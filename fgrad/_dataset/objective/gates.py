"""What a loss detaches is constant to its gradient, but it moves with the parameters all the same."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fgrad import _torch
from fgrad._core.interceptor import Interceptor
from fgrad._torch.calls import (
    CHANGES_AUTOGRAD_STATE,
    METADATA,
    TO_NUMPY,
    Args,
    Func,
    Kwargs,
    getter,
    map_tensors,
    operands,
    requires_grad,
    spellings,
    tensors_in,
    written,
)
from fgrad.errors import relays
from fgrad.transforms.attach import attach

_DETACHES = frozenset([getter("data"), *spellings("detach")])
_DETACHES_IN_PLACE = frozenset(spellings("detach_"))
_UNCHANGED = (
    METADATA
    | CHANGES_AUTOGRAD_STATE
    | {
        *map(getter, ("requires_grad", "grad", "grad_fn", "is_leaf")),
        torch.autograd.grad,
    }
)


class Gates:
    """Stand in for `detach` and `no_grad`. They stop a backward pass, unless they are open by then."""

    def __init__(self) -> None:
        self.is_open = self.is_used = False

    def around(self, loss: Any, *args: Any) -> Any:
        return _Gating(self).around(lambda: loss(*args))

    def put_after(self, tensor: Tensor) -> Tensor:
        if not requires_grad(tensor):
            return tensor
        self.is_used = True
        with torch.enable_grad():
            return attach([tensor], [tensor.detach()], [], self._pass, self._pass)[0]

    def _pass(self, saved: Sequence[Tensor], vectors: Sequence[Tensor]) -> Sequence[Tensor | None]:
        return list(vectors) if self.is_open else [None]


class _Gating(Interceptor):
    def __init__(self, gates: Gates) -> None:
        self._gates = gates
        self._behind_gates: dict[int, Tensor] = {}  # by storage
        self._detached: dict[
            int, tuple[Tensor, Tensor]
        ] = {}  # by id: itself, and what stands in from then on

    def substitute(self, args: Any) -> Any:
        if not self._detached:
            return args
        return map_tensors(lambda t: self._detached[id(t)][1] if id(t) in self._detached else t, args)

    @relays
    def call(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        given, (args, kwargs) = args, self.substitute((args, kwargs))
        if func in _DETACHES_IN_PLACE and _torch.forward_mode_is_enabled():
            self._detached[id(given[0])] = given[0], self._gates.put_after(args[0])
            return given[0]
        if func in TO_NUMPY:
            return func(args[0].detach(), *args[1:], **kwargs)
        is_cut = func in _DETACHES or not torch.is_grad_enabled()
        # In the forward of a Function forward mode is off too, and its own backward is the derivative.
        if not is_cut or func in _UNCHANGED or not _torch.forward_mode_is_enabled():
            return func(*args, **kwargs)
        if not any(map(requires_grad, operands(args, kwargs))):
            return func(*args, **kwargs)
        if func in _DETACHES:
            return self._gates.put_after(args[0])
        targets = written(func, args, kwargs)
        if any(requires_grad(t) and _torch.storage_key(t) not in self._behind_gates for t in targets):
            return func(*args, **kwargs)  # following this write would change the gradient itself
        args, kwargs = map_tensors(
            lambda t: t if any(t is target for target in targets) else self._gates.put_after(t),
            (args, kwargs),
        )
        with torch.enable_grad():
            result = func(*args, **kwargs)
        read = set(map(_torch.storage_key, operands(args, kwargs))) - set(map(_torch.storage_key, targets))
        made = {_torch.storage_key(tensor): tensor for tensor in tensors_in([result, targets])}
        self._behind_gates |= {storage: tensor for storage, tensor in made.items() if storage not in read}
        return result
