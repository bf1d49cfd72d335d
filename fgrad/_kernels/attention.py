"""Attention in plain operations, which every transform understands."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad._torch import devices


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if (lowered := devices.autocast_dtype(query)) is not None:
        # Autocast lowers the kernel's inputs. It must not lower the products inside, which overflow.
        query, key, value = query.to(lowered), key.to(lowered), value.to(lowered)
        if attn_mask is not None and devices.autocast_dtype(attn_mask):
            attn_mask = attn_mask.to(lowered)
        with torch.autocast(query.device.type, enabled=False):
            return scaled_dot_product_attention(
                query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
            )
    if enable_gqa:
        key, value = (part.repeat_interleave(query.shape[-3] // part.shape[-3], -3) for part in (key, value))
    dtype = query.dtype
    if dtype in (torch.float16, torch.bfloat16):  # as torch's kernels do
        query, key, value = query.float(), key.float(), value.float()
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(future, -math.inf)
    if attn_mask is None:
        weights = scores.softmax(-1)
    else:
        is_boolean = attn_mask.dtype == torch.bool
        scores = torch.where(attn_mask, scores, -math.inf) if is_boolean else scores + attn_mask
        # A query that may see nothing gives zeros, not NaN.
        blind = (scores == -math.inf).all(-1, keepdim=True)
        weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    if dropout_p:
        weights = F.dropout(weights, dropout_p)
    output = weights @ value
    return output.to(dtype) if output.dtype == torch.float32 else output
