"""The entries of the parameters that count, and their layout as one flat vector of length P."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fgrad import random
from fgrad._dataset.room import Room
from fgrad._factors.entries import Entries, mask_of
from fgrad._factors.leaf import LeafGrads, TensorSpec
from fgrad._factors.memory import pieces
from fgrad.transforms.grad import MarkedCall
from fgrad.tree.core import describe
from fgrad.tree.filters import resolve

# Some leaves by their number, each whole or in part.
Picks = Mapping[int, Entries | None]


class Space:
    """`within` maps filters to indices. Of the tensors that it names, only those entries count."""

    def __init__(self, params: MarkedCall, within: Mapping[Any, Any] | None = None) -> None:
        self.names = params.paths()
        self._tensors = dict(zip(self.names, params.marked, strict=True))
        self._wholes = [TensorSpec(tuple(t.shape), t.dtype, t.device) for t in params.marked]
        if within is not None and not isinstance(within, Mapping):
            raise TypeError(
                f"within maps names to indices, as in {{'fc': numpy.s_[:8]}}, but is {describe(within)}."
            )
        self.entries = {n: Entries(mask, self._wholes[n]) for n, mask in self._masks(within or {}).items()}
        self.specs = [
            self.entries[n].spec if n in self.entries else whole for n, whole in enumerate(self._wholes)
        ]
        self.counts = [spec.count for spec in self.specs]
        self.size = sum(self.counts)
        self.device = self.specs[0].device
        self.room = Room(self.device)
        self.dtype = functools.reduce(torch.promote_types, (o.wide_dtype for o in self.specs))

    @property
    def everything(self) -> Picks:
        return dict.fromkeys(range(len(self.names)))

    def picks(self, group: Any) -> Picks:
        """What a filter selects, or a mapping from filters to indices."""
        if not isinstance(group, Mapping):
            return dict.fromkeys(self._numbers(group))
        masks = {
            n: self.entries[n].extract(mask[None])[0] if n in self.entries else mask
            for n, mask in self._masks(group).items()
        }
        return {n: Entries(mask, self.specs[n]) for n, mask in masks.items() if mask.any()}

    def take(self, leaves: Sequence[LeafGrads]) -> list[LeafGrads]:
        return [self.entries[n].take(leaf) if n in self.entries else leaf for n, leaf in enumerate(leaves)]

    def split(self, vectors: Tensor) -> list[Tensor]:
        """(Q, P) -> (Q, *shape) for each leaf"""
        return [
            part.reshape(len(vectors), *spec.shape).to(spec.device, spec.wide_dtype)
            for part, spec in zip(vectors.split(self.counts, 1), self.specs, strict=True)
        ]

    def join(self, stacks: Sequence[Tensor]) -> Tensor:
        pairs = zip(stacks, self.counts, strict=True)
        return torch.cat([stack.reshape(len(stack), n).to(self.device, self.dtype) for stack, n in pairs], 1)

    def noise(self, count: int) -> Tensor:
        """(count, P): normal values, always the same."""
        key = random.key(0, device="cpu")
        found = torch.empty(count, self.size, dtype=self.dtype, device=self.device)
        flat = (torch.view_as_real(found) if found.is_complex() else found).view(-1)
        for part in pieces(len(flat), 16, self.device):  # a draw goes through many 8-byte temporaries
            flat[part] = random.normal_from(key, part.start, part.stop - part.start, self.device)
        return found.mul_(math.sqrt(0.5)) if found.is_complex() else found

    def spread(self, numbers: Sequence[float]) -> Tensor:
        """(P,): each leaf's number on all its entries."""
        return self.join([o.zeros(1, o.count) + n for o, n in zip(self.specs, numbers, strict=True)])[0]

    def embed(self, vectors: Tensor) -> list[Tensor]:
        """Like `split`, but with the shapes and dtypes of the parameters themselves."""
        return [
            (self.entries[n].embed(stack) if n in self.entries else stack).to(self._wholes[n].dtype)
            for n, stack in enumerate(self.split(vectors))
        ]

    def extract(self, stacks: Sequence[Tensor]) -> Tensor:
        """The reverse of `embed`."""
        return self.join(
            [self.entries[n].extract(s) if n in self.entries else s for n, s in enumerate(stacks)]
        )

    def _numbers(self, selection: Any) -> list[int]:
        chosen = set(resolve(selection, self._tensors, where="params"))
        return [n for n, name in enumerate(self.names) if name in chosen]

    def _masks(self, indices: Mapping[Any, Any]) -> dict[int, Tensor]:
        masks: dict[int, Tensor] = {}
        for selection, index in indices.items():
            for n in self._numbers(selection):
                mask = mask_of(index, self._wholes[n], self.names[n])
                masks[n] = masks[n] | mask if n in masks else mask
        return masks
