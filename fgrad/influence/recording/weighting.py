"""Running a loss with a weight for each example, wherever examples meet.

The batch keeps its shape, and so its dropout masks. A weight of 0 gives the loss of the others. A pair
of two examples has the product of their weights, and an example's pair with itself has its one weight.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad import _torch
from fgrad._dataset.objective.reductions import DIVISIONS, LOSSES, Reduction, Site
from fgrad._factors.terms import wide
from fgrad._torch.calls import Args, Func, Kwargs
from fgrad.influence.recording.sites import (
    LOG_SOFTMAXES,
    LOGSUMEXPS,
    MEANS,
    SUMS,
    AtSites,
    Axes,
    Axis,
    mask_in,
)

# For each axis of a tensor that runs over examples, the example of each entry.
Owners = dict[int, Tensor]


class Weighting(AtSites):
    """With `is_tiled`, an axis with several entries for each example has blocks of all, as after `cat`.

    `statistics` has differentiable stand-ins for the running statistics of batch norm, by the id of each
    buffer, and gets their new values. With `splits_tokens`, each prediction has a weight of its own too.
    """

    def __init__(
        self,
        weights: Tensor,
        axes: Axes,
        is_tiled: bool = False,
        statistics: dict[int, Tensor] | None = None,
        splits_tokens: bool = False,
    ) -> None:
        super().__init__()
        self._weights = weights if len(weights) > 1 else torch.ones_like(weights)  # else the caller weighs
        self._axes, self._is_tiled = axes, is_tiled
        self.statistics, self._splits_tokens = statistics or {}, splits_tokens
        self._splits_sums = True
        self.is_sure = True  # whether it was always clear whose an entry is
        self.mixes_examples = False  # other than by adding them up
        self.tokens: list[Tensor] = []  # (B, T) each
        self._selections: dict[int, list[Tensor]] = {}  # the owners of what masks took, by its length

    def at(self, site: Site, sizes: Sequence[float], func: Func, args: Args, kwargs: Kwargs) -> Any:
        axes = self._axes.get(site, ())
        if func in DIVISIONS:
            return self._divide(args[0], args[1]) if Axis.EVEN in axes else func(*args)
        owners = {
            n: self._owners(kind, int(sizes[n]), args[0])
            for n, kind in enumerate(axes)
            if kind is not Axis.FIXED
        }
        is_alone = self._splits_tokens and len(self._weights) == 1  # which has no known sites
        if is_alone and (func is Tensor.__getitem__ or _adds_all_up(func, args, kwargs)):
            owners = {0: self._owners(Axis.EVEN, int(sizes[0]), args[0])}
        if func is F.batch_norm:
            return self._batch_norm(owners, *args, **kwargs)
        if not owners:
            return func(*args, **kwargs)
        if func is Tensor.__getitem__:
            self._select(mask_in(args[1]), owners)
            return func(*args)
        if func in LOSSES:
            return self._loss(Reduction(func, args, kwargs), owners)
        x, dims, keepdim = args[0], *_dims(args, kwargs, func in SUMS | MEANS | LOGSUMEXPS)
        if owners.keys().isdisjoint(dims):
            return func(*args, **kwargs)
        if func in SUMS or func in MEANS:
            total = self._sum(x, owners, dims)
            if func in MEANS:
                total = total / self._count(x, owners, dims)
            total = total.to(kwargs.get("dtype") or x.dtype) if x.is_floating_point() else total
        else:
            total = self._logsumexp(x, owners, dims)
            if func not in LOGSUMEXPS:
                logs = (x - total).to(kwargs.get("dtype") or x.dtype)
                return logs if func in LOG_SOFTMAXES else logs.exp()
        return total if keepdim else total.squeeze(dims)

    def _owners(self, kind: Axis, length: int, like: Tensor) -> Tensor:
        size, places = len(self._weights), torch.arange(length, device=like.device)
        if kind is Axis.EVEN:
            self.is_sure &= length % size == 0
            return places % size if self._is_tiled else places * size // max(length, 1)
        first, *others = self._selections.get(length) or [places % size]
        self.is_sure &= length in self._selections and all(torch.equal(first, other) for other in others)
        return first.to(like.device)

    def _select(self, mask: Any, owners: Owners) -> None:
        self.is_sure &= len(owners) == 1
        axis, whose = next(iter(owners.items()))
        selected = whose[mask.nonzero()[:, axis].to(whose.device)]
        self._selections.setdefault(len(selected), []).append(selected)

    def _along(self, x: Tensor, owners: Owners, dims: Sequence[int]) -> Tensor:
        """The weights of the entries along `dims`. They broadcast with `x`."""
        shaped = {n: whose.view(-1, *[1] * (x.ndim - 1 - n)) for n, whose in owners.items()}
        counted = [whose for n, whose in shaped.items() if n not in dims]
        weights = self._weights.to(x.device, torch.promote_types(x.dtype, self._weights.dtype).to_real())
        found = weights.new_ones([1] * x.ndim)
        self.mixes_examples |= len(owners) > 1
        for whose in (whose for n, whose in shaped.items() if n in dims):
            own = weights[whose]
            for other in counted:
                own = torch.where(whose == other, 1, own)
            found, counted = found * own, [*counted, whose]
        return found

    def _sum(self, x: Tensor, owners: Owners, dims: tuple[int, ...], is_data: bool | None = None) -> Tensor:
        """It keeps the axes."""
        splits = self._splits_tokens and (self._splits_sums or is_data is False)
        is_data = not x.requires_grad if is_data is None else is_data
        if splits and not is_data and len(dims) == x.ndim:
            x = self._by_token(x, owners)
        others = [n for n in dims if n not in owners]
        parts = x.sum(others, True, dtype=torch.promote_types(x.dtype, self._weights.dtype)) if others else x
        total = (parts * self._along(parts, owners, dims)).sum(dims, True)
        if not is_data or len(owners) != 1:
            return total
        # A sum of data is a divisor. If one example has all of it, no other takes over, and its term fades.
        [(axis, whose)] = owners.items()
        shape = [len(self._weights) if n == axis else size for n, size in enumerate(parts.shape)]
        holders = (total.new_zeros(shape).index_add(axis, whose, parts.ne(0).to(total)) != 0).sum(axis, True)
        return torch.where((holders > 1) & (total != 0), total, parts.sum(dims, True).to(total))

    def _count(self, x: Tensor, owners: Owners, dims: tuple[int, ...]) -> Tensor:
        ones = x.new_ones([size if n in owners else 1 for n, size in enumerate(x.shape)], dtype=torch.bool)
        count = self._sum(ones, owners, dims) * math.prod(x.shape[n] for n in dims if n not in owners)
        return torch.where(count == 0, 1, count)

    def _by_token(self, x: Tensor, owners: Owners) -> Tensor:
        size = len(self._weights)
        if list(owners) != [0] or self._is_tiled or self._selections.get(len(x)) or len(x) % size:
            return x
        length = len(x) // size if len(x) > size or x.ndim == 1 else x.shape[1]
        self.tokens.append(own := self._weights.new_ones(size, length).requires_grad_())
        return (x.reshape(size, length, -1) * own[..., None].to(x.device)).reshape(x.shape)

    def _logsumexp(self, x: Tensor, owners: Owners, dims: tuple[int, ...]) -> Tensor:
        weights = self._along(x, owners, dims)
        self.mixes_examples = True
        logs = torch.where(weights > 0, weights.clamp_min(1e-30).log(), -math.inf)
        return (wide(x) + logs).logsumexp(dims, True)

    def _divide(self, x: Tensor, count: float) -> Tensor:
        return x / (count * self._weights.mean().to(x.device))

    def _loss(self, reduction: Reduction, owners: Owners) -> Tensor:
        func, args, kwargs = reduction
        x, labels = args[0], reduction.labels
        if (
            func is F.cross_entropy
            and 1 in owners
            and labels is not None
            and not kwargs.get("label_smoothing")
        ):
            options = {name: value for name, value in kwargs.items() if name != "label_smoothing"}
            logs = x - self._logsumexp(x, owners, (1,))  # the classes are examples, as with InfoNCE
            return self._loss(Reduction(F.nll_loss, (logs, *args[1:]), options), owners)
        is_old_style = any(kwargs.get(name) is not None for name in ("size_average", "reduce"))
        if kwargs.get("reduction") == "none" and self._splits_tokens and x.requires_grad:
            before = len(self.tokens)
            losses = self._by_token(reduction.result(), owners)
            self._splits_sums &= len(self.tokens) == before  # or they would count twice
            return losses
        if kwargs.get("reduction") == "none" or is_old_style:
            return reduction.result()
        losses = func(*args, **kwargs | {"reduction": "none"})
        if func is F.ctc_loss:
            owners = {0: owners[1]} if 1 in owners else {}
            lengths = torch.as_tensor(args[3], device=losses.device).clamp_min(1)
            losses = losses / lengths if reduction.is_mean else losses
        elif losses.ndim < x.ndim:  # an axis of classes or features has gone
            owners = {max(n - 1, 0): whose for n, whose in owners.items() if n != 1}
        dims = tuple(range(losses.ndim))
        if not owners.keys() <= set(dims) or not owners:
            return reduction.result()
        total = self._sum(losses, owners, dims, is_data=False).squeeze()
        if not reduction.is_mean:
            return total
        counts, weight = torch.ones_like(losses, dtype=torch.bool), kwargs.get("weight")
        if labels is not None:
            counts = labels != reduction.ignored_label
            counts = counts if weight is None else weight[(labels * counts).long()] * counts
        elif reduction.is_weighted and weight is not None:
            counts = weight.expand_as(losses)
        count = self._sum(counts, owners, dims).squeeze()
        count = count * (len(x) / losses.numel()) if kwargs["reduction"] == "batchmean" else count
        return total / torch.where(count == 0, 1, count)

    def _batch_norm(self, owners: Owners, x: Tensor, *running: Tensor | None, **options: Any) -> Tensor:
        tracked = [self.statistics.get(id(buffer)) for buffer in running]
        is_training, shape = options["training"], (-1, *[1] * (x.ndim - 2))
        if not ((is_training and owners) or any(each is not None for each in tracked)):
            return F.batch_norm(x, *running, **options)  # type: ignore[arg-type]
        if is_training:
            self.mixes_examples = True
            dims = tuple(n for n in range(x.ndim) if n != 1)
            count = self._count(x, owners, dims)
            mean = self._sum(x, owners, dims, is_data=False) / count
            centred = x - mean
            variance = self._sum(centred * centred, owners, dims, is_data=False) / count
            batch = mean.flatten(), (variance * count / (count - 1).clamp_min(1e-3)).flatten()
            for buffer, old, now in zip(running, tracked, batch, strict=True):
                if buffer is not None:
                    new = torch.lerp((buffer if old is None else old).to(now), now, options["momentum"])
                    with _torch.functions_unwatched():  # no gate is to follow this
                        buffer.copy_(new.detach())
                    self.statistics |= {} if old is None else {id(buffer): new}
        else:
            stored: list[Any] = [b if t is None else t for b, t in zip(running, tracked, strict=True)]
            mean, variance = (each.view(shape) for each in stored)
            centred = x - mean
        scale = (variance + options["eps"]).rsqrt()
        scale = scale if options["weight"] is None else scale * options["weight"].view(shape)
        output: Tensor = centred * scale
        output = output if options["bias"] is None else output + options["bias"].view(shape)
        return output.to(x.dtype)


def _adds_all_up(func: Func, args: Args, kwargs: Kwargs) -> bool:
    is_total = func in SUMS | MEANS and args[0].ndim and len(_dims(args, kwargs, False)[0]) == args[0].ndim
    return bool((is_total or func in LOSSES) and args[0].requires_grad and args[0].ndim)


def _dims(args: Args, kwargs: Kwargs, takes_keepdim: bool) -> tuple[tuple[int, ...], bool]:
    dim = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
    dims = dim if isinstance(dim, (tuple, list)) else [] if dim is None else [dim]
    keepdim = args[2] if len(args) > 2 else kwargs.get("keepdim", kwargs.get("keepdims"))
    return tuple(n % args[0].ndim for n in dims or range(args[0].ndim)), takes_keepdim and bool(keepdim)
