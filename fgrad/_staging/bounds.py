"""Indices that compiled code can use safely. On the CPU, one out of range would end the whole process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fgrad._torch.calls import Args

# Gets whether all indices of an operation are in range.
Assume = Callable[[Tensor], None]

_ALONG_AXIS = (
    "gather",
    "index_select",
    "scatter",
    "scatter_add",
    "scatter_reduce",
    "index_add",
    "index_copy",
    "index_fill",
)


def within_bounds(name: str, args: Args, assume: Assume) -> Args:
    """The arguments of an ATen operation, with zeros in place of indices that are out of range."""

    def safe(index: Tensor, low: int, high: int, ignored: int | None = None) -> Tensor:
        is_valid = (low <= index) & (index < high)
        is_valid = is_valid if ignored is None else is_valid | (index == ignored)
        assume(is_valid.all())
        return torch.where(is_valid, index, 0)

    name = name.strip("_").removesuffix("_impl")
    changed: list[Any] = list(args)
    if name == "embedding":
        changed[1] = safe(args[1], 0, args[0].shape[0])
    elif name == "embedding_dense_backward":
        changed[1] = safe(args[1], 0, args[2])
    elif name in _ALONG_AXIS and args[0].ndim:
        size = args[0].shape[args[1]]
        changed[2] = safe(args[2], -size if name == "index_fill" else 0, size)
    elif name in ("index", "index_put"):
        axis, changed[1] = 0, []
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            size = args[0].shape[axis] if axis < args[0].ndim else 0
            changed[1].append(index if index is None or is_mask else safe(index, -size, size))
            axis += index.ndim if is_mask else 1
    elif name.startswith("nll_loss") and name.endswith(("_forward", "_backward")):
        scores = int(name.endswith("_backward"))  # the output's gradient comes first
        classes = args[scores].shape[min(args[scores].ndim - 1, 1)]
        changed[scores + 1] = safe(args[scores + 1], 0, classes, args[scores + 4])
    return tuple(changed)
