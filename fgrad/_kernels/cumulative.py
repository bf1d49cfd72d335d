"""`logcumsumexp` in plain operations.

torch's backward takes the logarithm of the cotangent, so its own derivative is 0 or NaN wherever that is 0.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from fgrad import _torch


def logcumsumexp(input: Tensor, dim: int, *, out: Tensor | None = None) -> Any:
    """With the values c held constant, the result is `c + log(s)`, for sums `s_i = Σ exp(x_j - c_i)` of 1."""
    if out is not None:
        return out.copy_(logcumsumexp(input, dim))
    x = torch.atleast_1d(input).movedim(dim, 0).to(torch.promote_types(input.dtype, torch.float32))
    with _torch.functions_unwatched():
        values = x.detach().logcumsumexp(0)
    is_finite = values.isfinite()
    shifts = torch.where(is_finite, values, 0)
    sums = torch.where(is_finite, x - shifts, -math.inf).exp()
    # Each round doubles the terms in a sum. No factor exceeds 1, so nothing overflows.
    for distance in (2**n for n in range(max(len(x) - 1, 0).bit_length())):
        counts = is_finite[:-distance] & is_finite[distance:]
        factors = torch.where(counts, (shifts[:-distance] - shifts[distance:]).exp(), 0)
        sums = torch.cat([sums[:distance], sums[distance:] + factors * sums[:-distance]])
    logs = torch.where(is_finite, sums, 1).log()
    result = values + (logs - logs.detach())
    return result.movedim(0, dim).reshape(input.shape).to(input.dtype).contiguous()
