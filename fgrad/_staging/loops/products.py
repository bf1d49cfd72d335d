"""Products of tiny matrices in the step of a loop."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

OPERATORS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
_TINY = 2**14  # multiplications


def spelled_out(*operands: Tensor, alpha: Any = 1, beta: Any = 1) -> Tensor | None:
    """Spelled out, it joins the kernels around it. In a loop, its own call would cost more than its work."""
    *addends, a, b = operands
    is_usual = (
        a.is_cpu and a.dtype in (torch.float32, torch.float64) and a.layout == b.layout == torch.strided
    )
    if not (is_usual and alpha == beta == 1 and a.numel() * b.shape[1] <= _TINY):
        return None
    if a.dtype != b.dtype or a.shape[1] != b.shape[0]:  # an error, which is torch's to raise
        return None
    return functools.reduce(torch.add, addends, (a[:, :, None] * b).sum(1)).contiguous()
