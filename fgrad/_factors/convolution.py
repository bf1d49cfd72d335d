"""The gradient of a convolution's weight, kept as its input and its output's gradient."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad._factors.memory import piecewise
from fgrad._factors.terms import Factored, Outer, Term


@dataclass(frozen=True)
class Geometry:
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def output_size(self, size: Sequence[int], kernel: Sequence[int]) -> list[int]:
        axes = zip(size, kernel, self.stride, self.padding, self.dilation, strict=True)
        return [(n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in axes]


@dataclass(eq=False)
class Convolution(Term):
    """Each example has n images of its own."""

    images: Tensor  # (B, n, channels, *size)
    grads: Tensor  # (B, n, O, *output size)
    geometry: Geometry

    @property
    def parts(self) -> list[Tensor]:
        return [self.images, self.grads]

    def with_parts(self, parts: Sequence[Tensor]) -> Convolution:
        return Convolution(self.shape, parts[0], parts[1], self.geometry)

    @property
    def kind(self) -> Hashable:
        return self.geometry

    @property
    def _positions(self) -> int:
        return self.grads.shape[1] * math.prod(self.grads.shape[3:])

    @property
    def _patch_values(self) -> int:
        return self._positions * self.count // self.shape[0]

    @classmethod
    def total(cls, terms: Sequence[Convolution]) -> list[Convolution]:
        by_size: dict[torch.Size, list[Convolution]] = {}
        for term in terms:
            by_size.setdefault(term.images.shape[2:], []).append(term)
        return [
            alike[0] if len(alike) == 1 else super(Convolution, cls).total(alike)[0]
            for alike in by_size.values()
        ]

    def _outer(self, channels_last: bool = False) -> Outer:
        """With the patches as right factors. For one group only.

        Patches with their channels last are several times as fast to gather, but are those of a weight with
        its channels last.
        """
        geometry, kernel = self.geometry, self.shape[2:]
        padding = [side for pad in reversed(geometry.padding) for side in (pad, pad)]
        if channels_last:
            patches = F.pad(self.images.movedim(2, -1), [0, 0, *padding]).contiguous()
        else:
            patches = F.pad(self.images, padding).movedim(2, -1)
        for axis, (size, step, gap) in enumerate(
            zip(kernel, geometry.stride, geometry.dilation, strict=True), 2
        ):
            patches = patches.unfold(axis, gap * (size - 1) + 1, step)[..., ::gap]
        if channels_last:
            patches = patches.movedim(2 + len(kernel), -1)
        shape = (self.shape[0], *patches.shape[2 + len(kernel) :])
        left, right = (
            part.reshape(self.size, self._positions, -1) for part in (self.grads.movedim(2, -1), patches)
        )
        return Outer(shape, left, right)

    def as_outer_products(self) -> Iterator[Outer]:
        """A few examples at a time, with the channels last in each patch. For one group only."""
        return (self[examples]._outer(channels_last=True) for examples in self.pieces(self._patch_values))

    def patch_order(self) -> Tensor:
        """For each entry of one filter of the weight, its place in a patch with the channels last."""
        places = torch.arange(self.count // self.shape[0], device=self.grads.device)
        return places.view(*self.shape[2:], self.shape[1]).movedim(-1, 0).flatten()

    def _has_few_positions(self) -> bool:
        return self.geometry.groups == 1 and self._patch_values + self._positions * self.shape[0] < self.count

    def factored(self) -> Factored | None:
        return self._outer() if self._has_few_positions() else None

    def _weight_gradient(self, images: Tensor, grads: Tensor, copies: int) -> Tensor:
        geometry = self.geometry
        weight = grads.new_empty(1).expand(copies * self.shape[0], *self.shape[1:])
        found: Tensor = torch.ops.aten.convolution_backward(
            grads,
            images,
            weight,
            None,
            geometry.stride,
            geometry.padding,
            geometry.dilation,
            False,
            [0] * len(geometry.stride),
            copies * geometry.groups,
            (False, True, False),
        )[1]
        return found

    def dense(self) -> Tensor:
        if self._has_few_positions():
            return self._outer().dense()
        # Each example becomes a group of channels.
        images, grads = (part.transpose(0, 1).flatten(1, 2) for part in self.parts)
        return self._weight_gradient(images, grads, self.size).reshape(-1, *self.shape)

    def write(self, out: Tensor) -> None:
        if not self._has_few_positions():
            return super().write(out)
        for examples in self.pieces(self._patch_values):
            self[examples]._outer().write(out[examples])

    def weighted_sum(self, weights: Tensor) -> Tensor:
        # The native kernel is slow where all positions together are few beside the weight.
        if self._has_few_positions() and self.size * self._patch_values <= 2 * self.count:
            return self._outer(channels_last=True).weighted_sum(weights).movedim(-1, 1).contiguous()
        images, grads, weights = self.images, self.grads, weights.reshape(-1, *[1] * (self.grads.ndim - 1))
        images, grads = (
            (images * weights, grads) if images.numel() < grads.numel() else (images, grads * weights)
        )
        return self._weight_gradient(images.flatten(0, 1), grads.flatten(0, 1), 1)

    def dot(self, vectors: Tensor) -> Tensor:
        if len(vectors) > 1:
            return super().dot(vectors)
        geometry, convolve = self.geometry, (F.conv1d, F.conv2d, F.conv3d)[len(self.shape) - 3]
        moved = convolve(
            self.images.flatten(0, 1),
            vectors[0],
            None,
            geometry.stride,
            geometry.padding,
            geometry.dilation,
            geometry.groups,
        )
        return (moved.reshape(self.grads.shape) * self.grads).flatten(1).sum(1, keepdim=True)

    def square_norms(self) -> tuple[Tensor, Tensor | None]:
        if not self._has_few_positions():
            return super().square_norms()

        def sums(examples: slice) -> Tensor:
            total, diagonal = self[examples]._outer(channels_last=True).square_norms()
            return torch.stack([total, total if diagonal is None else diagonal], 1)

        total, diagonal = piecewise(sums, self.pieces(self._patch_values)).unbind(1)
        return total, diagonal
