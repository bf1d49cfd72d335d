"""Products with a sparse matrix that all examples share, such as the adjacency matrix of a graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fgrad._batching.watcher import HANDLERS, MapWatcher
from fgrad._torch.calls import Func, registers_each, spellings


@registers_each(HANDLERS, *spellings("mm", "spmm", "matmul", "__matmul__"), torch.sparse.mm)
def _product(func: Func, watcher: MapWatcher, *args: Any, **kwargs: Any) -> Any:
    """The examples become further columns of the dense side, or further rows if it stands on the left."""
    level = watcher.level
    if len(args) != 2 or kwargs or not level.is_innermost or not all(isinstance(x, Tensor) for x in args):
        return NotImplemented
    is_on_left = args[0].layout != torch.strided
    matrix, other = args if is_on_left else args[::-1]
    if matrix.layout == torch.strided or level.holds(matrix) or matrix.ndim != 2 or other.ndim != 2:
        return NotImplemented
    with level.suspended():
        dense = level.unwrap(other)
        if is_on_left:
            return level.wrap(
                func(matrix, dense.transpose(0, 1).flatten(1)).unflatten(1, (level.size, -1)), 1
            )
        return level.wrap(func(dense.flatten(0, 1), matrix).unflatten(0, (level.size, -1)))
