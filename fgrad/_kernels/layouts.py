"""A way around a fault of torch's batch and instance norm on the CPU.

Where an axis has size 1, as in a batch of one, the backward kernel can mistake a channels-last tensor for a
contiguous one, and gives wrong numbers. Tensors of fewer than four axes have no such two layouts.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad import _torch
from fgrad._torch.calls import Args, Func, Kwargs, operands, requires_grad

_BATCH_NORMS = frozenset([F.batch_norm, torch.batch_norm, torch.native_batch_norm])
MISREAD_LAYOUTS = _BATCH_NORMS | {F.instance_norm, torch.instance_norm}


def may_be_misread(args: Args, kwargs: Kwargs) -> bool:
    input = args[0] if args else kwargs["input"]
    with _torch.functions_unwatched():
        if not (input.ndim > 3 and 1 in input.shape and input.is_cpu):
            return False
    return torch.is_grad_enabled() and any(map(requires_grad, operands(args, kwargs)))


def on_fewer_axes(func: Func, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The same values, in the same layout."""
    with _torch.functions_unwatched():
        strides = [input.stride(axis) for axis in (0, *range(2, input.ndim), 1) if input.shape[axis] > 1]
        is_channels_last = strides == sorted(strides, reverse=True) and not input.is_contiguous()
    is_moved = func in _BATCH_NORMS and is_channels_last and all(strides)
    moved = input.movedim(1, -1) if is_moved else input
    result = func(moved.flatten(0, -2) if is_moved else moved.flatten(2), *args, **kwargs)
    first, *statistics = result if isinstance(result, tuple) else [result]
    output = _torch.reshape_untracked(first, moved.shape)
    output = output.movedim(-1, 1) if is_moved else output
    return (output, *statistics) if statistics else output
