"""A tree as one real vector, so that the operations of L-BFGS do not multiply with its tensors."""

from __future__ import annotations

import torch
from torch import Tensor

from fgrad.optim.leaves import Leaves, widened
from fgrad.tree.core import Tree


def ravel(leaves: Leaves) -> Tensor:
    """In at least float32. A complex tensor gives its real parts, and then its imaginary ones."""
    parts = [
        part.reshape(-1).to(leaves.tensors[0].device)
        for tensor in map(widened, leaves.tensors)
        for part in ((tensor.real, tensor.imag) if tensor.is_complex() else (tensor,))
    ]
    return torch.cat(parts) if parts else torch.zeros(0)


def unravel(vector: Tensor, like: Leaves) -> Tree:
    sizes = [tensor.numel() * (1 + tensor.is_complex()) for tensor in like.tensors]
    parts = vector.split(sizes) if sizes else []
    return like.rebuild(
        (torch.complex(*part.chunk(2)) if tensor.is_complex() else part)
        .reshape(tensor.shape)
        .to(tensor.device)
        for part, tensor in zip(parts, like.tensors, strict=True)
    )
