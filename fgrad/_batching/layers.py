"""Layers whose kernels torch maps badly or not at all."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad import _torch
from fgrad._batching.watcher import HANDLERS, REWRITES, MapWatcher, spelled_as
from fgrad._kernels import attention, recurrent
from fgrad._kernels.fused import FUSED
from fgrad._torch.calls import Func, registers, registers_each, spellings

_UNMAPPABLE: list[Any] = [
    *recurrent.CELLS,
    *spellings("masked_select"),
    F.multi_head_attention_forward,
    _torch.weight_norm,
]
_UNMAPPABLE += [F.linear_cross_entropy] if hasattr(F, "linear_cross_entropy") else []
REWRITES.update({func: spelled_as(FUSED[func]) for func in _UNMAPPABLE})


@registers(REWRITES, _torch.is_left_aligned)
def _no_nested_tensors(watcher: MapWatcher, *args: Any) -> bool:
    """`TransformerEncoder` asks only for its fast path, which it will not take under a mode."""
    return False


@registers(HANDLERS, F.batch_norm)
def _frozen_batch_norm(watcher: MapWatcher, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The examples join the kernel's own batch axis. torch would scale and shift in passes of their own."""
    level = watcher.level
    if kwargs["training"] or input.ndim < 2 or not level.is_only or watcher.is_mapped(args, *kwargs.values()):
        return NotImplemented
    with level.suspended():
        examples = level.unwrap(input)
        output = F.batch_norm(examples.flatten(0, 1), *args, **kwargs)
        return level.wrap(_torch.reshape_untracked(output, examples.shape))


@registers(HANDLERS, F.scaled_dot_product_attention)
def _attention(
    watcher: MapWatcher,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """The examples join the kernel's own batch axis."""
    level, parts = watcher.level, (query, key, value)
    if not level.is_innermost or any(part.ndim != 4 or len(part) != len(query) for part in parts):
        with watcher:
            return attention.scaled_dot_product_attention(*parts, attn_mask, *args, **kwargs)
    if attn_mask is not None:
        attn_mask = attn_mask[(None,) * (4 - attn_mask.ndim)]
    with level.suspended():
        if attn_mask is not None and (level.holds(attn_mask) or len(attn_mask) > 1):
            attn_mask = level.unwrap(attn_mask).expand(-1, len(query), -1, -1, -1).flatten(0, 1)
        folded = [level.unwrap(part).flatten(0, 1) for part in parts]
        output = F.scaled_dot_product_attention(folded[0], folded[1], folded[2], attn_mask, *args, **kwargs)
        return level.wrap(output.unflatten(0, (level.size, -1)))


@registers_each(HANDLERS, F.max_unpool1d, F.max_unpool2d, F.max_unpool3d)
def _folded(func: Func, watcher: MapWatcher, *args: Any, **kwargs: Any) -> Any:
    """For kernels that treat each entry of the first axis by itself: the examples join that axis."""
    level = watcher.level
    if not level.is_innermost or watcher.is_mapped(kwargs.get("size"), kwargs.get("output_size")):
        return NotImplemented
    with level.suspended():
        args = tuple(level.unwrap(x).flatten(0, 1) if isinstance(x, Tensor) else x for x in args)
        return level.wrap(func(*args, **kwargs).unflatten(0, (level.size, -1)))


@registers(HANDLERS, F.interpolate)
def _interpolate(watcher: MapWatcher, *args: Any, **kwargs: Any) -> Any:
    is_unmapped = kwargs.get("mode") in ("nearest-exact", "lanczos") or kwargs.get("antialias")
    return _folded(F.interpolate, watcher, *args, **kwargs) if is_unmapped else NotImplemented


@registers_each(HANDLERS, F.embedding_bag, F.multi_margin_loss, F.multilabel_margin_loss, F.soft_margin_loss)
def _in_turn(func: Func, watcher: MapWatcher, *args: Any, **kwargs: Any) -> Any:
    """torch has no batching rule for these."""
    return watcher.one_by_one(func, args, kwargs) if watcher.level.is_innermost else NotImplemented


@registers(REWRITES, F.bilinear)
def _bilinear(
    watcher: MapWatcher, input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Any:
    if input1.shape[:-1] != input2.shape[:-1] or weight.shape[1:] != input1.shape[-1:] + input2.shape[-1:]:
        return NotImplemented
    halfway = F.linear(input2, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    output = (halfway * input1[..., None, :]).sum(-1)
    return output if bias is None else output + bias


@registers(HANDLERS, Tensor.index_copy_)
def _index_copy(watcher: MapWatcher, tensor: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    if not tensor.ndim or source.ndim not in (0, tensor.ndim) or (not source.ndim and tensor.ndim > 1):
        return NotImplemented
    tensor.movedim(dim, 0).index_put_((index.reshape(-1),), source.movedim(dim, 0))
    return tensor


def _through_a_copy(name: str, watcher: MapWatcher, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Backward needs the values from before, which vmap's own loop over these does not keep."""
    return input.copy_(getattr(input.clone(), name)(*args, **kwargs))


for _name in ("clamp", "clip", "cumprod", "pow", "hypot", "ldexp", "index_reduce"):
    HANDLERS.update(dict.fromkeys(spellings(f"{_name}_"), functools.partial(_through_a_copy, _name)))


@registers(HANDLERS, *spellings("index_fill"))
def _index_fill(watcher: MapWatcher, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """With a shared input, torch writes all examples into one tensor."""
    return (input if watcher.is_mapped(input) else watcher.spread(input)).index_fill(*args, **kwargs)


@registers(REWRITES, Tensor.new)
def _new(watcher: MapWatcher, tensor: Tensor, *sizes: Any, **kwargs: Any) -> Any:
    """vmap would give one tensor to all examples, and `new` is for tensors that are then written to."""
    sizes = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], torch.Size) else sizes or (0,)
    if kwargs or not all(type(size) is int for size in sizes):
        return NotImplemented
    return tensor.new_empty(sizes)


@registers(REWRITES, F.one_hot)
def _one_hot(watcher: MapWatcher, input: Tensor, num_classes: int = -1) -> Any:
    if input.dtype != torch.int64 or not input.numel():
        return NotImplemented
    classes = int(input.max()) + 1 if num_classes == -1 else int(num_classes)
    if ((input < 0) | (input >= classes)).any():
        raise RuntimeError(f"Class values must lie in [0, {classes}).")
    return (input[..., None] == torch.arange(classes, device=input.device)).long()
