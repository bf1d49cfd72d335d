"""Square roots of a loss's Hessian in the model's output: `H = S Sᵀ`.

With `z = Sᵀ output` and S held constant, the Gauss-Newton matrix is `JᵀJ` for the Jacobian J of z. So the
gradient of any entry of z is one column of its square root, and the engine gives that in factors.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fgrad import random
from fgrad.per_example.leaf import add_up


@dataclass
class Root:
    """For R rows of C entries. `S = diag(scales)`, or with probabilities p, `(I - p 1ᵀ) diag(scales)`."""

    output: Tensor  # (R, C), the only field with a graph
    scales: Tensor
    is_active: Tensor  # (R,): padding and ignored labels are not
    probabilities: Tensor | None = None
    # Unit vectors, (R, C), and what each row of z is multiplied by along its own, (R, 1).
    stretch: tuple[Tensor, Tensor] | None = None

    @classmethod
    def diagonal(cls, output: Tensor, hessian: Tensor) -> Root:
        scales = hessian.clamp(min=0).sqrt().reshape(-1, 1)
        return cls(output.reshape(-1, 1), scales, scales[:, 0] > 0)

    @classmethod
    def softmax(cls, logits: Tensor, weights: Tensor) -> Root:
        """`weights` is (R,): how much each row's cross-entropy counts."""
        is_active = weights > 0
        probabilities = torch.where(is_active[:, None], logits.detach().softmax(1), 0)
        return cls(logits, (weights.clamp(min=0)[:, None] * probabilities).sqrt(), is_active, probabilities)

    @property
    def columns(self) -> Tensor:
        return self.is_active.sum() * self.output.shape[1]

    def whitened(self) -> Tensor:
        """z"""
        output = torch.where(self.scales > 0, self.output, 0)  # masked classes have logits of -inf
        if self.probabilities is not None:
            output = output - (self.probabilities * output).sum(1, keepdim=True)
        return self._stretched(self.scales * output, 1)

    def ranks(self) -> Tensor:
        """Numbers the active rows, so that nothing depends on how an example is padded."""
        return (self.is_active.cumsum(0) - 1).clamp(min=0)

    def residual(self, slope: Tensor) -> Tensor:
        """The w with `S w = slope`."""
        if self.probabilities is not None:
            slope = slope - self.probabilities * slope.sum(1, keepdim=True)
        return self._stretched(torch.where(self.scales > 0, slope / self.scales, 0), -1)

    def _stretched(self, rows: Tensor, power: int) -> Tensor:
        if self.stretch is None:
            return rows
        units, gains = self.stretch
        return rows + (torch.where(gains > 0, gains**power, 0) - 1) * units * (units * rows).sum(
            1, keepdim=True
        )


def quadratic(roots: Sequence[Root]) -> Tensor:
    """Zero, with a zero gradient and the Gauss-Newton matrix as its Hessian."""
    return add_up((z - z.detach()).square().sum() / 2 for z in map(Root.whitened, roots))


def column(roots: Sequence[Root], number: int) -> Tensor:
    """One entry of z, or zero if this example has fewer."""
    parts = []
    remaining: Tensor | int = number
    for root in roots:
        width = root.output.shape[1]
        places = root.ranks()[:, None] * width + torch.arange(width, device=root.output.device)
        parts.append(torch.where(places == remaining, root.whitened(), 0).sum())
        remaining = remaining - root.columns
    return add_up(parts)


def columns(roots: Sequence[Root], count: int) -> Tensor:
    """The first so many of those entries."""
    parts = []
    before: Tensor | int = 0
    for root in roots:
        z, width = root.whitened().flatten(), root.output.shape[1]
        places = before + root.ranks()[:, None] * width + torch.arange(width, device=z.device)
        parts.append(z.new_zeros(count + 1).index_add(0, places.flatten().clamp(max=count), z)[:count])
        before = before + root.columns
    return add_up(parts)


def sample(roots: Sequence[Root], key: Tensor) -> Tensor:
    """z times random signs, whose gradient u has `E[u uᵀ] = JᵀJ`."""
    parts = []
    for number, root in enumerate(roots):
        rows, width = root.output.shape
        bits = random.bits(
            random.fold_in(key, number) if number else key, max(rows, width), root.output.device
        )
        # A sign for each row times one for each class is as uncorrelated as R x C signs, and far cheaper.
        of_rows, of_classes = (bits & 1)[root.ranks()] * 2 - 1, (bits[:width] & 2) - 1
        parts.append(((root.whitened() * of_classes).sum(1) * of_rows).sum())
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
