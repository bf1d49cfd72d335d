"""A basis that holds only a factor's leading eigenvectors, for sides that are long beside their leaf."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from fgrad import random
from fgrad._torch import devices


class Reflections:
    """An orthogonal n by n matrix, as k Householder reflections: `I - V T Vᵀ` for `vectors` V, `(n, k)`.

    Its first k columns are chosen. The others stay close to the coordinate axes, so a diagonal in this basis
    keeps the scale of each feature.
    """

    def __init__(self, vectors: Tensor, mix: Tensor | None = None) -> None:
        if mix is None:
            gram = devices.widened(vectors).T @ devices.widened(vectors)
            mix = torch.linalg.inv(gram.triu(1) + gram.diagonal().diag() / 2).to(vectors)
        self.vectors, self._mix = vectors, mix

    @classmethod
    def leading_with(cls, columns: Tensor, like: Tensor) -> Reflections:
        """The columns are orthogonal."""
        vectors = torch.geqrf(columns)[0].tril(-1).fill_diagonal_(1)
        return cls(vectors.to(like).contiguous())

    def __len__(self) -> int:
        return len(self.vectors)

    @property
    def T(self) -> Reflections:
        return Reflections(self.vectors, self._mix.T)

    def __rmatmul__(self, rows: Tensor) -> Tensor:
        return rows - rows @ self.vectors @ self._mix @ self.vectors.T


@functools.lru_cache(16)
def probes(size: int, rank: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`(size, 2 rank)`. A moment times these is its sketch."""
    return random.normal(random.key(size, device="cpu"), (size, 2 * rank), dtype, device=device)


def of_sketch(sketch: Tensor) -> Reflections | None:
    """By the Nyström approximation of the moment. Directions that are only rounding are left out."""
    size, rank = len(sketch), sketch.shape[1] // 2
    wide = devices.widened(sketch)
    core = devices.widened(probes(size, rank, sketch.dtype, sketch.device)).T @ wide
    values, vectors = torch.linalg.eigh((core + core.T) / 2)
    is_real = values > torch.finfo(sketch.dtype).eps * values.sum()
    if not is_real.any():
        return None
    root = wide @ (vectors[:, is_real] * values[is_real].rsqrt())
    leading = torch.linalg.eigh(root.T @ root)[1].flip(1)[:, :rank]
    return Reflections.leading_with(root @ leading, sketch)
