"""Losses whose kernels torch maps badly or not at all."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad._batching.watcher import HANDLERS, REWRITES, MapWatcher, spelled_as
from fgrad._torch.calls import Func, registers, registers_each, requires_grad
from fgrad._torch.frames import body_of
from fgrad.errors import relays

_REDUCTIONS = ("mean", "sum", "none")


# torch defines these by operations that it can map, but loops over the examples all the same.
for _name in ("kl_div", "margin_ranking_loss", "triplet_margin_loss"):
    REWRITES[getattr(F, _name)] = spelled_as(body_of(getattr(F, _name)))
    HANDLERS[getattr(torch, _name)] = spelled_as(getattr(torch.ops.aten, _name).default.decompose)


# It branches on the variance, which the watcher must see.
REWRITES[F.gaussian_nll_loss] = spelled_as(body_of(F.gaussian_nll_loss))


def _reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    if size_average is None and reduce is None:
        return reduction
    return "none" if reduce is False else "sum" if size_average is False else "mean"


@registers_each(HANDLERS, F.cross_entropy, F.nll_loss)
@relays
def _by_class(
    func: Func,
    watcher: MapWatcher,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    **options: Any,
) -> Any:
    """The examples join the kernel's own batch axis, and each is then reduced by itself."""
    level, reduction = watcher.level, _reduction(size_average, reduce, reduction)
    if reduction not in _REDUCTIONS or not input.ndim or (input.ndim > 1 and not target.ndim):
        return NotImplemented
    target = target.long() if target.dtype == torch.uint8 else target
    if level.is_innermost and input.ndim > 1 and not watcher.is_mapped(weight):
        with level.suspended():
            scores, labels = (level.unwrap(part).flatten(0, 1) for part in (input, target))
            losses = func(scores, labels, weight, ignore_index=ignore_index, reduction="none", **options)
            if (
                reduction == "mean"
                and weight is None
                and losses.numel() == level.size
                and not labels.is_floating_point()
            ):
                return level.wrap(losses.masked_fill(labels == ignore_index, math.nan).reshape(level.size))
            losses = level.wrap(losses.unflatten(0, (level.size, len(input))))
    elif options.get("label_smoothing"):
        return NotImplemented
    else:
        losses = func(input, target, weight, ignore_index=ignore_index, reduction="none", **options)
    if reduction == "none":
        return losses
    if reduction == "sum" or target.is_floating_point():
        return losses.sum() if reduction == "sum" else losses.mean()
    counted = target != ignore_index
    shares = (
        counted if weight is None else weight.take_along_dim((target * counted).flatten()) * counted.flatten()
    )
    # With nothing counted, one example alone has a NaN loss but zero gradients.
    return torch.where(counted, losses, 0).sum() / shares.sum()


@registers_each(HANDLERS, F.mse_loss, F.huber_loss, F.smooth_l1_loss)
def _of_a_difference(
    func: Func, watcher: MapWatcher, input: Tensor, target: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Their backward kernels cannot broadcast a side that all examples share, and warn of it."""

    def spread(side: Tensor, other: Tensor) -> Tensor:
        is_shared = requires_grad(side) and not watcher.level.holds(side)
        return side + torch.zeros_like(other, dtype=side.dtype) if is_shared else side

    if watcher.level.holds(input) == watcher.level.holds(target) or input.shape != target.shape:
        return NotImplemented
    return func(spread(input, target), spread(target, input), *args, **kwargs)


@registers(HANDLERS, F.ctc_loss)
def _ctc(
    watcher: MapWatcher,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Any:
    level = watcher.level
    if not level.is_innermost or reduction not in _REDUCTIONS or log_probs.ndim not in (2, 3):
        return NotImplemented
    if watcher.is_mapped(*(part for part in (input_lengths, target_lengths) if not isinstance(part, Tensor))):
        return NotImplemented
    with level.suspended():
        steps, lengths = (level.unwrap(torch.as_tensor(part)) for part in (input_lengths, target_lengths))
        scores, labels = level.unwrap(log_probs).transpose(0, 1), level.unwrap(targets)
        # Targets that stand end to end must fill their row, or one example would read the next one's.
        if labels.ndim == 2 and (lengths.reshape(level.size, -1).sum(1) != labels.shape[1]).any():
            return NotImplemented
        losses = F.ctc_loss(
            scores.flatten(1, -2),
            labels.flatten(0, 1),
            steps.flatten(),
            lengths.flatten(),
            blank,
            "none",
            zero_infinity,
        )
        if reduction == "mean":
            losses = losses / lengths.flatten().clamp(min=1).to(losses.device)
        losses = level.wrap(losses.reshape(scores.shape[1:-1]))
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()
