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
_SMALL_BYTES = 2**17  # hashed in less time than the calls take that would sum them
_IN_NUMPY = (torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool)
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


class Checksum:
    """Of a tensor, a NumPy array or another buffer."""

    def __init__(self, item: Any) -> None:
        self._item, self._summary, self._version = item, _summary(item), _version(item)

    def matches(self, item: Any) -> bool:
        return _summary(item) == self._summary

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


def _summary(item: Any) -> tuple[Any, ...]:
    if isinstance(item, np.ndarray):
        is_on_disk = isinstance(item, np.memmap) and item.mode == "r"  # and may be far more than a pass reads
        return item.dtype, item.shape, is_on_disk or crc(item)
    if not isinstance(item, Tensor):
        return (zlib.crc32(item),)
    with _torch.functions_unwatched(), _torch.Suspension(1):
        tensor = _torch.raw(item)
        if not has_values(tensor):
            return id(tensor), _version(tensor)
        return tensor.dtype, tensor.device, None if tensor.is_nested else tensor.shape, crc(tensor)


def crc(array: Tensor | np.ndarray[Any, Any], total: int = 0) -> int:
    """Of its values, after those that gave `total`. A large tensor is first summed on its device."""
    if isinstance(array, np.ndarray):
        if array.dtype.hasobject:
            return zlib.crc32(array.tobytes(), total)
        return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, total)
    for dense in dense_parts(array.detach()) if has_values(array) else ():
        is_small = dense.is_cpu and dense.nbytes <= _SMALL_BYTES and dense.dtype in _IN_NUMPY
        if dense.numel():
            # A copy, since memory that NumPy has seen can never be resized.
            values = (dense if is_small else _word_sums(dense)).to("cpu", copy=True)
            total = zlib.crc32(values.numpy(force=True).tobytes(), total)
    return total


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


def _word_sums(tensor: Tensor) -> Tensor:
    tensor = tensor.resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    if not tensor.is_contiguous():  # an expanded axis counts once
        tensor = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())].contiguous()
    flat = tensor.as_strided((tensor.numel(),), (1,))
    size = next(size for size in _WORDS if not flat.nbytes % size)
    flat = flat.clone() if flat.storage_offset() * flat.itemsize % size else flat  # words must be aligned
    words = flat.view(torch.uint8).view(_WORDS[size])
    if len(words) < 4 * _WIDTH:
        return words
    whole = len(words) - len(words) % _WIDTH
    table = words[:whole].view(-1, _WIDTH)
    return torch.cat([table.sum(0, dtype=words.dtype), table.sum(1, dtype=words.dtype), words[whole:]])
