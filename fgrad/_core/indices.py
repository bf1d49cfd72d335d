"""Picking examples from a tensor, and joining groups of them again."""

from __future__ import annotations

from collections.abc import Sequence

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
