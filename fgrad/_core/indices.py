"""Picking examples from a tensor, joining groups of them again, and the parts of an index."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Indices = Sequence[int]


def pick(tensor: Tensor, indices: Indices) -> Tensor:
    if isinstance(indices, range):
        return tensor if len(indices) == len(tensor) else tensor[indices.start : indices.stop]
    if len(indices) == 1:
        return tensor[indices[0] : indices[0] + 1]
    return tensor[torch.tensor(indices, device=tensor.device)]


def chunks(size: int, chunk_size: int | None) -> list[range]:
    step = chunk_size or size or 1
    return [range(start, min(start + step, size)) for start in range(0, size, step)]


def in_order(parts: Sequence[Tensor], groups: Sequence[Indices]) -> Tensor:
    """Join the results of several groups along axis 0, ordered by example."""
    if len(parts) == 1:
        return parts[0]
    joined, order = torch.cat(list(parts)), [index for group in groups for index in group]
    return (
        joined if order == sorted(order) else pick(joined, sorted(range(len(order)), key=order.__getitem__))
    )


def index_parts(index: Any) -> list[Any]:
    return list(index) if isinstance(index, tuple) else [index]


def is_mask(part: Any) -> bool:
    return isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8)


def is_scalar_index(part: Any) -> bool:
    return isinstance(part, Tensor) and part.ndim == 0 and not is_mask(part) and not part.is_floating_point()


def first_axes(tensor: Tensor, parts: Sequence[Any]) -> list[int]:
    """The axis of `tensor` at which each part of an index starts."""
    widths = [
        part.ndim if is_mask(part) else int(not (part is None or part is ... or isinstance(part, bool)))
        for part in parts
    ]
    widths = [
        tensor.ndim - sum(widths) if part is ... else width for part, width in zip(parts, widths, strict=True)
    ]
    return [sum(widths[:position]) for position in range(len(parts))]
