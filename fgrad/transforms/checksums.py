"""Telling whether a tensor or an array still has its values, at the speed of reading it.

Version counters cannot tell: a write through `.data` or NumPy moves none.
"""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fgrad import _torch

# Words are summed along the rows and the columns of a table this wide, so that an exchange shows too.
# A prime, which the rows of the tensor itself do not line up with.
_WIDTH = 1021
_SMALL_BYTES = 2**16
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


class Checksum:
    """Of a tensor, a NumPy array or another buffer. It is computed on the tensor's device."""

    def __init__(self, item: Any) -> None:
        self._item = item
        self._outline, self._sums = _summary(item)
        self._version = _version(item)

    def matches(self, item: Any) -> bool:
        outline, sums = _summary(item)
        with _torch.functions_unwatched(), _torch.Suspension(1):
            return bool(outline == self._outline) and all(map(torch.equal, sums, self._sums))

    def may_differ(self, item: Any) -> bool:
        """Without reading anything large."""
        if item is not self._item or _version(item) != self._version:
            return True
        size = item.numel() * item.itemsize if isinstance(item, Tensor) else getattr(item, "nbytes", 0)
        return size <= _SMALL_BYTES


def _version(item: Any) -> int | None:
    if not isinstance(item, Tensor):
        return None
    with _torch.functions_unwatched():
        return None if _torch.raw(item).is_inference() else _torch.version(item)


def _summary(item: Any) -> tuple[Any, list[Tensor]]:
    if isinstance(item, np.ndarray):
        return (item.dtype, item.shape, _of_array(item)), []
    if not isinstance(item, Tensor):
        return zlib.crc32(item), []
    with _torch.functions_unwatched(), _torch.Suspension(1):
        tensor = _torch.raw(item)
        if not has_values(tensor):
            return (id(tensor), _version(tensor)), []
        sums = [part for dense in dense_parts(tensor.detach()) for part in word_sums(dense)]
        return (tensor.dtype, tensor.device, None if tensor.is_nested else tensor.shape), sums


def has_values(tensor: Tensor) -> bool:
    """Whether they lie in plain memory, unlike those of a meta, lazy or distributed tensor."""
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_plain and not (tensor.is_meta or tensor.is_mkldnn or torch.nn.parameter.is_lazy(tensor))


def dense_parts(tensor: Tensor) -> list[Tensor]:
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.is_quantized:
        return [tensor.dequantize()]
    if tensor.layout == torch.strided:
        return [tensor]
    sparse = tensor.to_sparse_coo().coalesce()
    return [sparse.indices(), sparse.values()]


def _of_array(array: np.ndarray[Any, Any]) -> int | None:
    if isinstance(array, np.memmap) and array.mode == "r":  # it may be far larger than what a pass reads
        return None
    if array.dtype.hasobject:
        return zlib.crc32(array.tobytes())
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def word_sums(tensor: Tensor) -> list[Tensor]:
    if not tensor.numel():
        return []
    tensor = tensor.resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    if not tensor.is_contiguous():  # an expanded axis counts once
        tensor = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())].contiguous()
    flat = tensor.as_strided((tensor.numel(),), (1,))
    start = int(flat.storage_offset()) * flat.itemsize
    size = next(size for size in _WORDS if not (start % size or flat.nbytes % size))
    words = flat.view(torch.uint8).view(_WORDS[size])
    if len(words) < 4 * _WIDTH:
        return [words.clone()]
    whole = len(words) - len(words) % _WIDTH
    table = words[:whole].view(-1, _WIDTH)
    return [torch.cat([table.sum(0, dtype=words.dtype), table.sum(1, dtype=words.dtype), words[whole:]])]
