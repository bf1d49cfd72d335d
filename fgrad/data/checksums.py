"""Noticing that data gives other batches than before, at a small part of the cost of reading it."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fgrad import tree
from fgrad.transforms.axes import held_arrays
from fgrad.transforms.checksums import dense_parts, has_values, word_sums

# Such a tensor is hashed in less time than the calls take that would sum it.
_SMALL_BYTES = 2**17
_IN_NUMPY = (torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool)


def checksum(batch: Any) -> int:
    total = 0
    for leaf in tree.leaves(batch):
        if isinstance(leaf, (str, bytes, int, float, np.generic)):
            total = zlib.crc32(repr(leaf).encode(), total)
            continue
        for array in [leaf] if isinstance(leaf, (Tensor, np.ndarray)) else held_arrays(leaf):
            total = _of_array(array, total)
    return total


def _of_array(array: Any, total: int) -> int:
    if isinstance(array, np.ndarray):
        return total if array.dtype.hasobject else zlib.crc32(array.tobytes(), total)
    for dense in dense_parts(array.detach()) if has_values(array) else ():
        if dense.is_cpu and dense.nbytes <= _SMALL_BYTES and dense.dtype in _IN_NUMPY:
            total = zlib.crc32(dense.numpy(force=True).tobytes(), total)
            continue
        # Where a tensor starts in its memory must not decide the size of the words.
        for sums in word_sums(dense.clone() if dense.storage_offset() else dense):
            total = zlib.crc32(sums.cpu().numpy().data, total)
    return total


def changed(role: str, indices: Sequence[int], is_beside_threads: bool = False) -> ValueError:
    where = f"example {indices[0]}" if len(indices) == 1 else f"examples {indices[0]} to {indices[-1]}"
    remedy = (
        "While another thread runs, the global generators of NumPy and `random` cannot be seeded for each "
        "example. Read in a worker, with num_workers=1, or turn off random augmentation."
        if is_beside_threads
        else "Turn off shuffling and random augmentation in a stream, and draws from a generator that the "
        "dataset or the collate_fn holds. Do not write to examples in place; after changing a dataset, "
        "fit again."
    )
    return ValueError(f"Two passes over {role} differ in the batch with {where}. {remedy}")
