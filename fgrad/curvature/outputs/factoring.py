"""The square root of any loss's Hessian in some outputs, from products with it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fgrad import random
from fgrad._batching import batch
from fgrad._batching.driver import map_over
from fgrad._factors.leaf import add_up
from fgrad._factors.terms import wide
from fgrad.curvature.errors import CurvatureError
from fgrad.curvature.outputs.losses import derivatives
from fgrad.curvature.outputs.roots import Root

# A full Hessian costs a backward pass through the head for each entry.
MAX_COUPLED_OUTPUTS = 1024
# From here on, outputs that fgrad has found are first tried as logits.
_MANY_OUTPUTS = 64


class Factored(NamedTuple):
    root: Root  # of the positive part
    slope: Tensor  # like the root's output
    is_indefinite: Tensor  # whether there is a negative part


def factored(
    remainder: Tensor, values: Sequence[Tensor], leaves: Sequence[Tensor], are_marked: bool
) -> Factored:
    """`remainder` is the loss, in which the `leaves` took the place of the `values`."""
    slopes = derivatives([remainder], leaves, [torch.ones_like(remainder)], create_graph=True)
    joined, slope = _joined(values), _joined(slopes).detach()

    def times_hessian(vector: Tensor) -> Tensor:
        parts = vector.flatten().split([leaf.numel() for leaf in leaves])
        cotangents = [part.reshape(s.shape).to(s.dtype) for part, s in zip(parts, slopes, strict=True)]
        return _joined(derivatives(slopes, leaves, cotangents)).reshape(vector.shape)

    ones = torch.ones(len(slope), dtype=slope.dtype, device=slope.device)
    hessian = times_hessian(ones)
    # A diagonal matrix scales these exactly, in any precision.
    turns = (
        torch.arange(len(slope), device=slope.device),
        random.integers(random.key(0, device=slope.device), len(slope), 14, slope.device),
    )
    probes = [(2.0 ** (turn % 7 - 3) * (turn % 2 * 2 - 1)).to(slope.dtype) for turn in turns]
    error = add_up((times_hessian(probe) - hessian * probe).norm() for probe in probes)
    if not error <= 256 * torch.finfo(slope.dtype).eps * hessian.norm():
        widths = {value.shape[-1] if value.ndim else 1 for value in values}
        if len(widths) == 1 and len(slope) > (MAX_COUPLED_OUTPUTS if are_marked else _MANY_OUTPUTS):
            width, eps = widths.pop(), max(torch.finfo(value.dtype).eps for value in values)
            logits, rows, probe = (tensor.reshape(-1, width) for tensor in (joined, slope, probes[1]))
            if found := _of_logits(logits, rows, times_hessian, probe, eps):
                return found
        if len(slope) > MAX_COUPLED_OUTPUTS:
            raise CurvatureError(
                f"The loss couples {len(slope):,} outputs of one example, and the limit is "
                f'{MAX_COUPLED_OUTPUTS:,}. Use a standard loss, or pass curvature="empirical_fisher".'
            )
        hessian, basis = torch.linalg.eigh(_dense(times_hessian, ones.diag()))
        joined, slope = joined @ basis, slope @ basis
        # Rounding leaves tiny eigenvalues, by which `Root.residual` would divide.
        noise = len(slope) * torch.finfo(slope.dtype).eps * hessian.abs().max()
        hessian = torch.where(hessian.abs() > noise, hessian, 0)
    is_indefinite = hessian.min() < -1e-3 * hessian.max() - 1e-5 * slope.abs().max() - 1e-6
    return Factored(Root(joined[:, None], hessian), slope[:, None], is_indefinite)


def _dense(times_hessian: Callable[[Tensor], Tensor], units: Tensor) -> Tensor:
    if len(units) <= _MANY_OUTPUTS:
        return torch.stack(list(map(times_hessian, units)))
    found: Tensor = map_over(times_hessian, batch.Batch((units,), 0), _MANY_OUTPUTS)[0]
    return found


def _of_logits(
    logits: Tensor, slope: Tensor, times_hessian: Callable[[Tensor], Tensor], probe: Tensor, eps: float
) -> Factored | None:
    """If the loss is a sum over the rows of functions f of their cross-entropy, as focal loss is.

    A row's Hessian is then `f' (diag(p) - p pᵀ) + f'' u uᵀ`, where `u = p - label` and the slope is `f' u`.
    """
    p = logits.detach().softmax(1)
    label = (torch.arange(p.shape[1], device=p.device) == slope.argmin(1, keepdim=True)).to(p.dtype)
    miss = (p * (1 - label)).sum(1, keepdim=True)  # `1 - p` would cancel
    is_sure = miss < eps  # then rounding is all that is left of the slope, and the row hardly counts
    u, miss = p * (1 - label) - miss * label, miss.clamp(min=eps)
    first = torch.where(is_sure, 0, (slope * (1 - label)).sum(1, keepdim=True) / miss)

    def of_softmax(vector: Tensor) -> Tensor:
        return first * p * (vector - (p * vector).sum(1, keepdim=True))

    beyond = ((times_hessian(label) - of_softmax(label)) * (1 - label)).sum(1, keepdim=True)
    second = torch.where(is_sure, 0, -beyond / miss.square())
    want = times_hessian(probe)
    error = want - of_softmax(probe) - second * u * (u * probe).sum(1, keepdim=True)
    rounding = 16 * eps * first.max() * len(p) ** 0.5
    if not error.norm() <= min(eps**0.4, 0.1) * want.norm() + rounding:
        return None
    root = Root(logits, first[:, 0], is_softmax=True)
    along = torch.where(root.scales > 0, u / p.sqrt(), 0)  # the softmax's own root takes this to u
    lengths = along.norm(dim=1, keepdim=True)
    gains = torch.where(first > 0, 1 + second / first * lengths.square(), 1)
    stretch = torch.where(lengths > 0, along / lengths, 0), gains.clamp(min=0).sqrt()
    return Factored(dataclasses.replace(root, stretch=stretch), slope, (gains < -1e-3).any())


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([wide(tensor).flatten() for tensor in tensors])
