"""Square roots of a loss's Hessian in the model's output: `H = S Sᵀ`.

With `z = Sᵀ output` and S held constant, the Gauss-Newton matrix is `JᵀJ` for the Jacobian J of z. So the
gradient of any entry of z is one column of its square root, and the engine gives that in factors.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fgrad import random
from fgrad._factors.leaf import add_up


@dataclass
class Root:
    """For R rows of C entries. `S = diag(scales)`, or for a softmax p, `(I - p 1ᵀ) diag(scales)`."""

    output: Tensor  # (R, C), the only field with a graph
    weights: Tensor  # (R,): how much each row's cross-entropy counts, or with C = 1, its second derivative
    is_softmax: bool = False
    # Unit vectors, (R, C), and what each row of z is multiplied by along its own, (R, 1).
    stretch: tuple[Tensor, Tensor] | None = None

    @functools.cached_property
    def is_active(self) -> Tensor:
        """(R,): padding and ignored labels are not."""
        return self.weights > 0

    @functools.cached_property
    def probabilities(self) -> Tensor:
        return torch.where(self.is_active[:, None], self.output.detach().softmax(1), 0)

    @functools.cached_property
    def scales(self) -> Tensor:
        weights = self.weights.clamp(min=0)[:, None]
        return (weights * self.probabilities if self.is_softmax else weights).sqrt()

    @property
    def columns(self) -> Tensor:
        return self.is_active.sum() * self.output.shape[1]

    def whitened(self) -> Tensor:
        """z"""
        output = torch.where(self.scales > 0, self.output, 0)  # masked classes have logits of -inf
        if self.is_softmax:
            output = output - (self.probabilities * output).sum(1, keepdim=True)
        return self._stretched(self.scales * output, 1)

    def along(self, vectors: Tensor) -> Tensor:
        """(R,): each row of z times that of `vectors`. Its backward is far cheaper than that of z."""
        moved = self.scales * self._stretched(vectors, 1)
        if self.is_softmax:
            moved = torch.addcmul(moved, self.probabilities, moved.sum(1, keepdim=True), value=-1)
        return (torch.where(self.scales > 0, self.output, 0) * moved).sum(1)

    def ranks(self) -> Tensor:
        """Numbers the active rows, so that nothing depends on how an example is padded."""
        return (self.is_active.cumsum(0) - 1).clamp(min=0)

    def residual(self, slope: Tensor) -> Tensor:
        """The w with `S w = slope`."""
        if self.is_softmax:
            slope = slope - self.probabilities * slope.sum(1, keepdim=True)
        return self._stretched(torch.where(self.scales > 0, slope / self.scales, 0), -1)

    def _stretched(self, rows: Tensor, power: int) -> Tensor:
        if self.stretch is None:
            return rows
        units, gains = self.stretch
        along = units * (units * rows).sum(1, keepdim=True)
        return rows + (torch.where(gains > 0, gains**power, 0) - 1) * along


def quadratic(roots: Sequence[Root]) -> Tensor:
    """Zero, with a zero gradient and the Gauss-Newton matrix as its Hessian."""
    return add_up((z - z.detach()).square().sum() / 2 for z in map(Root.whitened, roots))


def _numbered(roots: Sequence[Root]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each root's entries of z, flat, after their numbers among those of all roots."""
    before: Tensor | int = 0
    for root in roots:
        width = root.output.shape[1]
        places = before + root.ranks()[:, None] * width + torch.arange(width, device=root.output.device)
        yield places.flatten(), root.whitened().flatten()
        before = before + root.columns


def column(roots: Sequence[Root], number: int) -> Tensor:
    """One entry of z, or zero if this example has fewer."""
    return add_up(torch.where(places == number, z, 0).sum() for places, z in _numbered(roots))


def columns(roots: Sequence[Root], count: int) -> Tensor:
    """The first so many of those entries."""
    parts = (
        z.new_zeros(count + 1).index_add(0, places.clamp(max=count), z) for places, z in _numbered(roots)
    )
    return add_up(parts)[:count]


def sample(roots: Sequence[Root], key: Tensor) -> Tensor:
    """z times random signs, whose gradient u has `E[u uᵀ] = JᵀJ`."""
    parts = []
    for number, root in enumerate(roots):
        rows, width = root.output.shape
        own, ranks = random.fold_in(key, number) if number else key, root.ranks()
        bits = random.bits(own, rows + width, root.output.device)
        # A sign for each row times one for each class is as uncorrelated as R x C signs, and far cheaper.
        # Each row shifts those of the classes, or rows that are alike would all point the same way.
        of_classes = ((bits & 2) - 1).to(root.scales.dtype).unfold(0, width, 1)[ranks]
        parts.append((root.along(of_classes) * ((bits & 1)[ranks] * 2 - 1)).sum())
    return add_up(parts)


def along_residual(roots: Sequence[Root], residuals: Sequence[Tensor]) -> Tensor:
    """z along the unit residual. Its gradient is the loss's own, scaled to the curvature along it."""
    joined = torch.cat([residual.flatten() for residual in residuals])
    tiny = torch.finfo(joined.dtype).tiny
    largest = torch.cat([joined.abs(), joined.new_full((1,), tiny)]).max()
    length = (joined / largest).norm()
    along = add_up((root.whitened() * (w / largest)).sum() for root, w in zip(roots, residuals, strict=True))
    # With no residual, any direction is as good. For a single output they are all the same.
    return torch.where(length > 0, along / length.clamp(min=1), column(roots, 0))
