"""`flex_attention` in plain operations. torch's own give a wrong gradient to what `score_mod` closes over."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from fgrad._torch.calls import Func
from fgrad._torch.devices import without_autocast
from fgrad.transforms.vmap import vmap


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Func,
    block_mask: tuple[Any, ...],
    scale: float,
    kernel_options: Any,
    score_operands: tuple[Any, ...] = (),
    mask_operands: tuple[Any, ...] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each query's log-sum-exp and largest score, both to base 2."""

    def modified(score: Tensor, *place: Tensor) -> Tensor:
        is_seen = block_mask[-1](*place, *mask_operands)
        return torch.where(is_seen, score_mod(score, *place, *score_operands), -math.inf)

    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    dtype = torch.promote_types(query.dtype, torch.float32)
    with without_autocast():
        scores = query.to(dtype) @ key.to(dtype).mT * scale
    places = torch.meshgrid(
        [torch.arange(size, device=scores.device) for size in scores.shape], indexing="ij"
    )
    scores = vmap(modified)(*(part.flatten() for part in (scores, *places))).reshape(scores.shape)
    # A query that may see nothing gives zeros, not NaN.
    blind = (scores == -math.inf).all(-1, keepdim=True)
    seen = scores.masked_fill(blind, 0)
    output = seen.softmax(-1).masked_fill(blind, 0).to(query.dtype) @ value
    totals = seen.logsumexp(-1).masked_fill(blind[..., 0], -math.inf)
    return output, totals / math.log(2), scores.amax(-1) / math.log(2)
