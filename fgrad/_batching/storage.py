"""Calls that address a tensor's storage. Under vmap it holds all examples, who could read each other."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fgrad import _torch
from fgrad._batching.watcher import HANDLERS, MapWatcher
from fgrad._torch.calls import (
    RAW_STORAGE,
    Func,
    aten_spellings,
    name_of,
    registers,
    registers_each,
    spellings,
)


def _named(*names: str) -> list[Func]:
    return [*spellings(*names), *aten_spellings(*names)]


def _is_dense(tensor: Tensor) -> bool:
    """Whether its entries fill one stretch of memory, in any order of the axes."""
    step = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != step:
            return False
        step *= size
    return True


def _is_whole(watcher: MapWatcher, tensor: Tensor) -> bool:
    """Whether each example alone would be all of its storage."""
    with _torch.functions_unwatched():
        raw = _torch.raw(tensor)
        fills_storage = _is_dense(raw) and raw.untyped_storage().nbytes() == raw.numel() * raw.element_size()
        return fills_storage and _is_dense(tensor) and not watcher.is_unlinked(tensor)


@registers_each(HANDLERS, *_named("as_strided_", "set_", "is_set_to"), *RAW_STORAGE)
def _refuse(func: Func, watcher: MapWatcher, *args: Any, **kwargs: Any) -> Any:
    watcher.give_up(f"uses {name_of(func)}, which would reach the memory of other examples")


@registers(HANDLERS, *_named("storage_offset"))
def _storage_offset(watcher: MapWatcher, input: Tensor) -> Any:
    return 0 if _is_whole(watcher, input) else _refuse(Tensor.storage_offset, watcher)


@registers(HANDLERS, *_named("as_strided"))
def _as_strided(
    watcher: MapWatcher,
    input: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    storage_offset: int | None = None,
) -> Any:
    """Only a window that lies within the example's own entries is the same as it is alone."""
    last = sum((int(length) - 1) * int(step) for length, step in zip(size, stride, strict=True))
    start = int(storage_offset or 0)
    is_own = _is_dense(input) if storage_offset is None else _is_whole(watcher, input)
    if not (is_own and start >= 0 and (start + last < input.numel() or 0 in size)):
        _refuse(torch.as_strided, watcher)
    # In the order of memory. Counted from the example's own start, the window needs no offset.
    order = sorted(range(input.ndim), key=input.stride, reverse=True)
    return _own_window(watcher, input.permute(order).view(-1)[start:], size, stride)


def _own_window(watcher: MapWatcher, flat: Tensor, size: Sequence[int], stride: Sequence[int]) -> Any:
    try:
        return flat.as_strided(size, stride)
    except RuntimeError:  # torch's rule takes no parameter that is expanded over the examples
        return watcher.one_by_one(torch.as_strided, (flat, size, stride), {})


@registers(HANDLERS, *_named("as_strided_copy"))
def _as_strided_copy(watcher: MapWatcher, *args: Any, **kwargs: Any) -> Any:
    return _as_strided(watcher, *args, **kwargs).clone(memory_format=torch.contiguous_format)


@registers(HANDLERS, *_named("as_strided_scatter"))
def _as_strided_scatter(watcher: MapWatcher, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    is_mapped = watcher.is_mapped(input)
    if is_mapped and not (_is_whole(watcher, input) and input.is_contiguous()):
        _refuse(torch.as_strided_scatter, watcher)

    def as_strided_scatter(own: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = torch.as_strided_scatter(own.clone() if is_mapped else own, *args, **kwargs)
        return result * 1 if result.requires_grad else result  # its gradient needs storage of its own too

    return watcher.one_by_one(as_strided_scatter, (input, *args), kwargs)


@registers(HANDLERS, Tensor.resize_)
def _resize(watcher: MapWatcher, tensor: Tensor, *size: Any, **kwargs: Any) -> Any:
    """vmap resizes the whole batch, so with another count of entries they would move between examples."""
    shape = kwargs.get("size", size[0] if size and isinstance(size[0], Sequence) else size)
    if tensor.numel() and not (tensor.numel() == math.prod(shape) and tensor.is_contiguous()):
        _refuse(Tensor.resize_, watcher)
    return NotImplemented


@registers(HANDLERS, Tensor.resize_as_, torch.resize_as_)
def _resize_as(watcher: MapWatcher, input: Tensor, the_template: Tensor, **kwargs: Any) -> Tensor:
    with watcher:
        return input.resize_(the_template.shape, **kwargs)
