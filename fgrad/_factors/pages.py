"""Memory for large results. Filling one is bound by page faults, so these avoid them."""

from __future__ import annotations

import contextlib
import math
import mmap
import sys
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

LARGE = 2**22  # bytes
_HUGE_PAGE = 2**21
# Linux's numbers. A Python built on old headers, as conda's is, lacks the name `mmap.MADV_FREE`.
_MADV_FREE, _MADV_HUGEPAGE = 8, 14

# Blocks whose tensors are gone, by size. No lock: a finalizer may run in the middle of any line.
_idle: dict[int, list[mmap.mmap]] = {}


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Uninitialised. A loop over batches gets the memory of its last result again."""
    size = math.prod(shape) * dtype.itemsize
    if sys.platform != "linux" or device.type != "cpu" or size < LARGE:
        return torch.empty(shape, dtype=dtype, device=device)
    block = _block(size + -size % _HUGE_PAGE)
    owner = np.frombuffer(block, np.uint8, size)  # lives as long as any tensor on this memory
    weakref.finalize(owner, _retire, block).atexit = False
    return torch.from_numpy(owner).view(dtype).view(shape).detach()


def allocate_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """For a tensor that will stay mostly zero: fresh pages are zero, and cost nothing until touched."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < LARGE:
        return torch.zeros(shape, dtype=dtype, device=device)
    return torch.frombuffer(_fresh(size), dtype=dtype).view(shape).detach()


def release() -> None:
    """Idle blocks count against a process's own limits."""
    _idle.clear()


def _fresh(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)


def _block(size: int) -> mmap.mmap:
    with contextlib.suppress(KeyError, IndexError):
        return _idle[size].pop()
    _idle.clear()  # so that idle and used blocks together never exceed what was once in use
    block = _fresh(size)
    _advise(block, _MADV_HUGEPAGE)
    return block


def _retire(block: mmap.mmap) -> None:
    """Keep it only if the kernel agrees to take its pages whenever it needs them."""
    if _advise(block, _MADV_FREE):
        _idle.setdefault(len(block), []).append(block)


def _advise(block: mmap.mmap, advice: int) -> bool:
    try:
        block.madvise(advice)
    except (AttributeError, OSError):
        return False
    return True
