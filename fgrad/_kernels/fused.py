"""Kernels whose derivatives are missing or wrong beyond the first, and what to run in their place."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad._kernels import attention, cumulative, normalization, recurrent
from fgrad._torch import devices, frames
from fgrad._torch.calls import Func, aten_spellings, spellings


def _hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    output = F.relu6(input + 3) / 6
    return input.copy_(output) if inplace else output


def _glu(input: Tensor, dim: int = -1) -> Tensor:
    values, gates = input.unflatten(dim, (2, -1)).unbind(dim % input.ndim)
    return torch.mul(values, gates.sigmoid())


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "") -> Tensor:
    if devices.autocast_dtype(x1):  # it gives this kernel float32
        x1, x2 = x1.float(), x2.float()
    distances: Tensor = torch.linalg.vector_norm(x1[..., None, :] - x2[..., None, :, :], p, -1)
    return distances


def _masked_select(input: Tensor, mask: Tensor) -> Tensor:
    input, mask = torch.broadcast_tensors(input, mask)
    return input.reshape(-1)[mask.reshape(-1)]


def _linear_cross_entropy(*args: Any, options: Any = None, **kwargs: Any) -> Any:
    """In chunks, it computes its gradient during forward, and only where it sees `requires_grad`."""
    return frames.body_of(F.linear_cross_entropy)(*args, **kwargs)


# Their backward is wrong under vmap if nothing but the output's gradient is mapped.
WRONG_FOR_MAPPED_GRADIENTS: dict[Func, Func] = {
    torch.cdist: _cdist,
    torch.masked_select: _masked_select,
    Tensor.masked_select: _masked_select,
}

FUSED: dict[Func, Func] = {
    F.scaled_dot_product_attention: attention.scaled_dot_product_attention,
    F.multi_head_attention_forward: frames.body_of(F.multi_head_attention_forward),
    F.hardsigmoid: _hardsigmoid,
    F.glu: _glu,
    **dict.fromkeys([*spellings("logcumsumexp"), *aten_spellings("logcumsumexp")], cumulative.logcumsumexp),
    **recurrent.LAYERS,
    **recurrent.CELLS,
    **normalization.SPELLED_OUT,
    **WRONG_FOR_MAPPED_GRADIENTS,
}
if hasattr(F, "linear_cross_entropy"):
    FUSED[F.linear_cross_entropy] = _linear_cross_entropy

# Their tangents are wrong, or treat a factorization as a constant, which makes higher derivatives wrong.
_FACTORIZING = ("det", "slogdet", "solve", "solve_ex", "tensorsolve", "householder_product")
_OF_SYMMETRIC = ("cholesky", "cholesky_ex", "eigh", "eigvalsh")  # right only along symmetric tangents
WRONG_IN_FORWARD_MODE = frozenset(
    spellings("det", "logdet", "slogdet", "triangular_solve", "scatter_reduce", "scatter_reduce_", "orgqr")
    + spellings("cholesky_inverse", "cholesky")
    + [getattr(torch.linalg, name) for name in (*_FACTORIZING, *_OF_SYMMETRIC)]
)
