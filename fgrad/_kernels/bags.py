"""`F.embedding_bag` in plain operations. Its kernel has no second derivative."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    """For a call that torch has accepted. The gradient is dense."""
    if scale_grad_by_freq and weight.requires_grad:
        raise ValueError(
            "With scale_grad_by_freq=True, the gradient of an EmbeddingBag is not the slope of the loss, so "
            "it cannot be followed through training. Train without that option."
        )
    ids = input.flatten()
    positions = torch.arange(len(ids), device=ids.device)
    if offsets is None:
        count, bags = len(input), positions // max(input.shape[1], 1)
    else:
        count = len(offsets) - include_last_offset
        bags = torch.searchsorted(offsets.long().contiguous(), positions, right=True) - 1
    if padding_idx is not None:  # to one more bag, which is dropped
        bags = torch.where(ids == padding_idx % len(weight), count, bags)
    rows = F.embedding(ids, weight, max_norm=max_norm, norm_type=norm_type)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.reshape(-1, 1)
    if mode == "max":
        return F.pad(rows, (0, 0, 0, 1)).gather(0, _largest(rows, bags, count))
    wide = rows.to(torch.promote_types(rows.dtype, torch.float32))
    totals = wide.new_zeros(count + 1, rows.shape[1]).index_add(0, bags, wide)
    if mode == "mean":
        sizes = bags.new_zeros(count + 1).index_add(0, bags, torch.ones_like(bags))
        totals = totals / sizes.clamp(min=1)[:, None]
    return totals[:count].to(rows.dtype)


def _largest(rows: Tensor, bags: Tensor, count: int) -> Tensor:
    """(bags, width): the first position of each maximum, or `len(rows)` in an empty bag."""
    shape, index = (count + 1, rows.shape[1]), bags[:, None].expand_as(rows)
    peaks = rows.new_full(shape, -math.inf).scatter_reduce(0, index, rows, "amax")
    positions = torch.arange(len(rows), device=rows.device)[:, None]
    candidates = torch.where(rows < peaks[bags], len(rows), positions)
    return index.new_full(shape, len(rows)).scatter_reduce(0, index, candidates, "amin")[:count]
