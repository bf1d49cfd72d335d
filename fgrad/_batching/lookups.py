"""Embeddings with options, as plain lookups. torch gets `padding_idx` wrong for a table per example."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad import _torch
from fgrad._batching.watcher import REWRITES, MapWatcher
from fgrad._core.plan import Plan
from fgrad._torch.calls import registers


@registers(REWRITES, F.embedding)
def _embedding(
    watcher: MapWatcher,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    if padding_idx is None and max_norm is None and not scale_grad_by_freq and not sparse:
        return NotImplemented
    if max_norm is None:
        rows = F.embedding(input, weight)
    else:
        rows = _rows_within(watcher, input, weight, max_norm, norm_type)
    if scale_grad_by_freq:
        ids = input.reshape(-1)
        counts = (ids[:, None] == ids).sum(1).reshape(*input.shape, 1)
        rows = _with_value(rows / counts, rows)
    if padding_idx is not None:
        rows = torch.where(_is_padding(input, weight, padding_idx)[..., None], rows.detach(), rows)
    return rows


@registers(REWRITES, torch.embedding)
def _bare_embedding(
    watcher: MapWatcher,
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    return F.embedding(
        indices, weight, padding_idx if padding_idx >= 0 else None, scale_grad_by_freq=scale_grad_by_freq
    )


@dataclass(frozen=True)
class _Limit:
    max_norm: float
    norm_type: float
    table: Tensor = field(compare=False)  # kept alive, so that no new tensor is mistaken for it

    def shrunk(self, rows: Tensor) -> Tensor:
        norms = torch.linalg.vector_norm(rows.detach(), self.norm_type, -1, keepdim=True)
        return rows.detach() * torch.where(norms > self.max_norm, self.max_norm / (norms + 1e-7), 1)


def _rows_within(
    watcher: MapWatcher, ids: Tensor, table: Tensor, max_norm: float, norm_type: float
) -> Tensor:
    """torch shrinks the rows in the table. Unless something else reads it, shrinking copies will do."""
    storage, limit = _torch.storage_key(table), _Limit(max_norm, norm_type, table)
    if watcher.plan.exact_aliasing:
        values = table.detach()
        values.index_put_((ids,), limit.shrunk(F.embedding(ids, values)))
        return F.embedding(ids, table)
    if watcher.unwritten.pop(storage, limit) != limit:
        watcher.restart(Plan(exact_aliasing=True))
    rows = F.embedding(ids, table)
    watcher.unwritten[storage] = limit
    return _with_value(rows, limit.shrunk(rows))


def _with_value(tensor: Tensor, value: Tensor) -> Tensor:
    """The gradient goes to `tensor`."""
    return value.detach() + (tensor - tensor.detach())


def _is_padding(ids: Tensor, table: Tensor, padding_idx: int) -> Tensor:
    if not -len(table) <= padding_idx < len(table):
        raise IndexError(f"padding_idx {padding_idx} is outside a table of {len(table)} rows.")
    return ids == padding_idx % len(table)


@registers(REWRITES, F.embedding_bag)
def _embedding_bag(
    watcher: MapWatcher,
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    is_valid = input.ndim == (2 if offsets is None else 1) and (per_sample_weights is None or mode == "sum")
    # torch's own frequency scaling of bags follows no simple rule, so it is left to do that itself.
    if not is_valid or scale_grad_by_freq or mode not in ("sum", "mean", "max") or not input.numel():
        return NotImplemented
    if include_last_offset and offsets is not None and offsets[-1] != len(input):
        return NotImplemented  # what torch does with the rest depends on the kernel
    rows = F.embedding(input, weight, max_norm=max_norm, norm_type=norm_type)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[..., None]

    # (bags, positions): which lookups count towards each bag
    if offsets is None:
        members = torch.ones_like(input, dtype=torch.bool)
    else:
        if not include_last_offset:
            offsets = F.pad(offsets, (0, 1), value=len(input))
        positions = torch.arange(len(input), device=input.device)
        members = (offsets[:-1, None] <= positions) & (positions < offsets[1:, None])
    if padding_idx is not None:
        members = members & ~_is_padding(input, weight, padding_idx)
    counts = members.sum(1, keepdim=True)

    if mode == "max":
        return torch.where(counts > 0, torch.where(members[..., None], rows, -math.inf).max(1).values, 0)
    if offsets is None:
        totals = torch.where(members[..., None], rows, 0).sum(1)
    else:  # by scattering, so that the rows are not copied for every bag
        bags = members.byte().argmax(0)[:, None].expand_as(rows)
        rows = torch.where(members.any(0)[:, None], rows, 0)
        totals = rows.new_zeros(len(members), rows.shape[1]).scatter_add(0, bags, rows)
    return totals if mode == "sum" else totals / counts.clamp(min=1)
