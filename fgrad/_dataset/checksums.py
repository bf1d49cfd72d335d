"""Noticing that data gives other batches than before, at a small part of the cost of reading it."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fgrad import tree
from fgrad._objects.checksums import crc
from fgrad._objects.parts import held_arrays


def checksum(batch: Any) -> int:
    total = 0
    for leaf in tree.leaves(batch):
        if isinstance(leaf, (str, bytes, int, float, np.generic)):
            total = zlib.crc32(repr(leaf).encode(), total)
            continue
        for array in [leaf] if isinstance(leaf, (Tensor, np.ndarray)) else held_arrays(leaf):
            total = total if getattr(array.dtype, "hasobject", False) else crc(array, total)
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
