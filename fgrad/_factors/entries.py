"""A part of one tensor, such as some rows or an attention head."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fgrad._factors.convolution import Convolution
from fgrad._factors.leaf import LeafGrads, TensorSpec
from fgrad._factors.memory import piecewise
from fgrad._factors.terms import Dense, LowRank, Outer, Rows, Term


def mask_of(index: Any, spec: TensorSpec, name: str) -> Tensor:
    """The entries that `tensor[index]` reads."""
    mask = torch.zeros(spec.shape, dtype=torch.bool, device=spec.device)
    try:
        mask[index] = True
    except (IndexError, TypeError, ValueError, RuntimeError) as error:
        raise IndexError(
            f'The index for "{name}", which has shape {spec.shape}, does not fit: {error} '
            "Give what you would index the tensor with, such as numpy.s_[:, 0:64] or a boolean mask."
        ) from None
    if not mask.any():
        raise IndexError(f'The index for "{name}", which has shape {spec.shape}, selects nothing.')
    return mask


class Entries:
    """Rows by columns, with all but the first axis flattened, keep their factors. Others become a vector."""

    def __init__(self, mask: Tensor, whole: TensorSpec) -> None:
        self.mask, self._whole = mask, whole
        matrix = mask.reshape(len(mask) if mask.ndim else 1, -1)
        self._rows, self._columns = (matrix.any(axis).nonzero()[:, 0] for axis in (1, 0))
        count = int(mask.sum())
        self._is_grid = count == len(self._rows) * len(self._columns)
        self._has_whole_rows = self._is_grid and len(self._columns) == matrix.shape[1]
        shape: tuple[int, ...] = (count,)
        if self._is_grid:
            shape = (len(self._rows), *(whole.shape[1:] if self._has_whole_rows else [len(self._columns)]))
        self.spec = TensorSpec(shape, whole.dtype, whole.device)

    def extract(self, stack: Tensor) -> Tensor:
        """(Q, *whole shape) -> (Q, *shape)"""
        return stack.reshape(len(stack), -1)[:, self.mask.flatten()].reshape(-1, *self.spec.shape)

    def embed(self, stack: Tensor) -> Tensor:
        """The reverse of `extract`, with zeros elsewhere."""
        whole = stack.new_zeros(len(stack), self._whole.count)
        whole[:, self.mask.flatten()] = stack.reshape(len(stack), -1)
        return whole.reshape(-1, *self._whole.shape)

    def take(self, leaf: LeafGrads) -> LeafGrads:
        return LeafGrads(self.spec, leaf.size, list(map(self._of_term, leaf.terms)))

    def _of_term(self, term: Term) -> Term:
        shape = self.spec.shape
        if isinstance(term, LowRank):
            return LowRank(shape, term.weights, self.extract(term.directions))
        if self._is_grid and isinstance(term, Outer):
            return Outer(shape, term.left[:, :, self._rows], term.right[:, :, self._columns])
        if self._is_grid and isinstance(term, Rows):
            places = torch.searchsorted(self._rows, term.left.contiguous()).clamp(max=len(self._rows) - 1)
            is_inside = self._rows[places] == term.left
            return Rows(shape, places, term.right[:, :, self._columns] * is_inside[:, :, None])
        if self._has_whole_rows and isinstance(term, Convolution) and term.geometry.groups == 1:
            return Convolution(shape, term.images, term.grads[:, :, self._rows], term.geometry)
        return Dense.of(
            piecewise(lambda examples: self.extract(term[examples].dense()), term.pieces(term.count))
        )
