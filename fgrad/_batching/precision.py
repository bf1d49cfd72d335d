"""Autocast. vmap takes some operations apart before autocast sees them, and their parts have other dtypes."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad import _torch
from fgrad._batching import (
    layers,  # noqa: F401  (their handlers are wrapped here)
    losses,  # noqa: F401  (their handlers are wrapped here)
)
from fgrad._batching.watcher import HANDLERS, MapWatcher
from fgrad._torch import devices
from fgrad._torch.calls import Func, map_tensors, operands, spellings

_LOWERED: list[Func] = [
    F.linear,
    *spellings("addmm", "addbmm", "baddbmm"),
    *(getattr(torch, f"conv{kind}{axes}d") for kind in ("", "_transpose") for axes in (1, 2, 3)),
]
_IN_FLOAT32: list[Func] = [
    F.binary_cross_entropy_with_logits,
    F.cosine_embedding_loss,
    F.hinge_embedding_loss,
    F.huber_loss,
    F.l1_loss,
    F.mse_loss,
    F.nll_loss,
    F.poisson_nll_loss,
    F.smooth_l1_loss,
    torch.kl_div,
    torch.margin_ranking_loss,
    torch.triplet_margin_loss,
]


def _cast_first(
    func: Func, handler: Func | None, is_lowered: bool, watcher: MapWatcher, *args: Any, **kwargs: Any
) -> Any:
    def cast(tensor: Tensor) -> Tensor:
        lowered = devices.autocast_dtype(tensor)
        return tensor if lowered is None else tensor.to(lowered if is_lowered else torch.float32)

    if _torch.autocast_is_on():
        before = [tensor.dtype for tensor in operands(args, kwargs)]
        args, kwargs = map_tensors(cast, (args, kwargs))
        if before != [tensor.dtype for tensor in operands(args, kwargs)]:
            with watcher:
                return func(*args, **kwargs)
    return handler(watcher, *args, **kwargs) if handler else NotImplemented


for _func in (*_LOWERED, *_IN_FLOAT32):
    HANDLERS[_func] = functools.partial(_cast_first, _func, HANDLERS.get(_func), _func in _LOWERED)


def _normalize(
    func: Func, handler: Func | None, watcher: MapWatcher, input: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """A half-precision input with float32 scales or statistics, which vmap would widen or refuse."""
    # On accelerators, autocast runs layer and group norms in float32 anyway.
    keeps_dtype = input.device.type == "cpu" or func in (F.batch_norm, F.instance_norm)
    is_half = input.dtype in (torch.float16, torch.bfloat16)
    if keeps_dtype and is_half and {tensor.dtype for tensor in operands(args, kwargs)} == {torch.float32}:
        with watcher:
            return func(input.float(), *args, **kwargs).to(input.dtype)
    return handler(watcher, input, *args, **kwargs) if handler else NotImplemented


for _func in (F.layer_norm, F.group_norm, F.batch_norm, F.instance_norm):
    HANDLERS[_func] = functools.partial(_normalize, _func, HANDLERS.get(_func))
