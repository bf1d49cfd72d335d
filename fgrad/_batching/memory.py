"""`.data`, memory formats and scattered writes, which vmap refuses or runs slowly."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad import _torch
from fgrad._batching.watcher import HANDLERS, REWRITES, MapWatcher
from fgrad._torch.calls import Func, getter, registers, registers_each, setter, spellings

_CHANNELS_LAST = {torch.channels_last: 4, torch.channels_last_3d: 5}


@registers(HANDLERS, getter("data"))
def _data(watcher: MapWatcher, tensor: Tensor) -> Tensor:
    level = watcher.level
    physical, axis = level.open(tensor)
    if axis is None or _torch.is_wrapped(physical):
        return tensor.detach()
    with level.suspended():
        return level.wrap(physical.data, axis)


@registers(HANDLERS, setter("data"))
def _set_data(watcher: MapWatcher, tensor: Tensor, new: Tensor) -> None:
    level = watcher.level
    physical, axis = level.open(tensor)
    if axis is None or _torch.is_wrapped(physical) or (new.shape, new.dtype) != (tensor.shape, tensor.dtype):
        watcher.give_up("assigns to .data")
    with level.suspended():
        values = level.unwrap(new).movedim(0, axis).detach()
        if values.stride() != physical.stride():  # the batched tensor has cached its strides
            values = torch.empty_strided(
                physical.shape, physical.stride(), dtype=physical.dtype, device=physical.device
            ).copy_(values)
            watcher.note_unlinked(new)
        physical.data = values


@registers_each(
    REWRITES, *spellings("contiguous", "to", "clone", "empty_like", "zeros_like", "ones_like", "full_like")
)
def _with_format(func: Func, watcher: MapWatcher, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    wanted = kwargs.pop("memory_format", None)
    if _CHANNELS_LAST.get(wanted) != tensor.ndim:
        return NotImplemented
    result = func(tensor, *args, **kwargs) if func is not Tensor.contiguous else tensor
    return result.movedim(1, -1).contiguous().movedim(-1, 1)


@registers(HANDLERS, Tensor.is_contiguous)
def _is_contiguous(watcher: MapWatcher, tensor: Tensor, memory_format: Any = None) -> Any:
    if memory_format not in _CHANNELS_LAST:
        return NotImplemented
    return _CHANNELS_LAST[memory_format] == tensor.ndim and tensor.movedim(1, -1).is_contiguous()


@registers(HANDLERS, Tensor.scatter_)
def _scatter(watcher: MapWatcher, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return tensor.copy_(tensor.scatter(*args, **kwargs))


def _global_pool(axes: int, watcher: MapWatcher, input: Tensor, output_size: Any) -> Any:
    """torch takes this mean too, but then restrides it in a way that vmap has no rule for."""
    sizes = output_size if isinstance(output_size, (list, tuple)) else [output_size] * axes
    if list(sizes) != [1] * axes or input.ndim - axes not in (1, 2):
        return NotImplemented
    return input.mean(tuple(range(-axes, 0)), keepdim=True)


HANDLERS[F.adaptive_avg_pool2d] = functools.partial(_global_pool, 2)
HANDLERS[F.adaptive_avg_pool3d] = functools.partial(_global_pool, 3)


@registers(REWRITES, *spellings("select_scatter"))
def _select_scatter(watcher: MapWatcher, input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    """torch's batching rule gives `src` a wrong gradient."""
    result = input.clone()
    result.select(dim, index).copy_(src)
    return result
