"""Tensors that a model holds as plain attributes, and so are in no state."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fgrad import _torch
from fgrad.nn.parameters import ParameterInfo


class Constant:
    """Keeps the value that it had at conversion."""

    def __init__(self, tensor: Tensor, copy: bool) -> None:
        self.value = tensor.detach().clone() if copy else tensor.detach()
        # Computed from parameters before the conversion, so a gradient cannot be led back to them.
        self.is_cut_off = tensor.grad_fn is not None
        self.info = ParameterInfo.of(tensor) if isinstance(tensor, nn.Parameter) else None
        self._requires_grad = tensor.requires_grad and not self.is_cut_off
        if self._requires_grad and not self.info:  # forward may differentiate with respect to it
            self.value.requires_grad_()

    def fresh(self) -> Tensor:
        value = self.value.detach().clone()
        if self.info:
            return nn.Parameter(value, self._requires_grad)
        return value.requires_grad_(self._requires_grad)


@dataclass(frozen=True)
class Part:
    """Overlaps another tensor attribute, so that a write to one must reach the other."""

    whole: Constant  # flat, and shared by all that overlap
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int

    def of(self, constants: Mapping[Constant, Tensor]) -> Tensor:
        return constants[self.whole][self.offset :].as_strided(self.shape, self.stride)


def constants_of(tensors: Sequence[Tensor], copy: bool) -> dict[int, Constant | Part]:
    """By each tensor's id."""
    neighbours = collections.defaultdict(list)
    for t in tensors:
        is_plain = type(t) is Tensor and t.layout == torch.strided and not (t.is_nested or t.is_quantized)
        if is_plain and t.numel() and not (t.requires_grad or t.is_conj() or t.is_neg()):
            neighbours[_torch.storage_key(t), t.dtype].append(t)
    parts: dict[int, Part] = {}
    for group in neighbours.values():
        for run in _overlapping(group):
            start, end = _start(run[0]), max(map(_end, run))
            whole = Constant(run[0].as_strided((end - start,), (1,), start), copy)
            parts |= {id(t): Part(whole, t.shape, t.stride(), _start(t) - start) for t in run}
    return {id(t): parts.get(id(t)) or Constant(t, copy) for t in tensors}


def _overlapping(tensors: list[Tensor]) -> list[list[Tensor]]:
    runs: list[list[Tensor]] = []
    end = 0
    for tensor in sorted(tensors, key=_start):
        if _start(tensor) >= end:
            runs.append([])
        runs[-1].append(tensor)
        end = max(end, _end(tensor))
    return [run for run in runs if len(run) > 1]


def _start(tensor: Tensor) -> int:
    return int(tensor.storage_offset())


def _end(tensor: Tensor) -> int:
    return (
        _start(tensor)
        + 1
        + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    )


class View:
    """Lies in the memory of a parameter or buffer, and follows it."""

    def __init__(self, tensor: Tensor, name: str, base: Tensor) -> None:
        self._name = name
        self._tracks = tensor.grad_fn is not None or _torch.view_base(tensor) is base
        self._shape, self._stride = tensor.shape, tensor.stride()
        self._offset = int(tensor.storage_offset() - base.storage_offset())
        self._base_stride = base.stride()
        self._is_conj = tensor.is_conj() != base.is_conj()
        self._order = None if self._offset else _order(tensor, base)
        self._places = _places(tensor, base) if self._order is None else None

    @classmethod
    def find(cls, tensor: Tensor, candidates: Iterable[tuple[str, Tensor]]) -> View | None:
        """`candidates` share the tensor's storage, but each may cover another part of it."""
        for name, base in sorted(candidates, key=lambda named: named[1] is not _torch.view_base(tensor)):
            if tensor.dtype == base.dtype and tensor.layout == torch.strided and tensor.numel():
                view = cls(tensor, name, base)
                if view._places is None or bool((view._places >= 0).all()):
                    return view
        return None

    def of(self, own: Mapping[str, Tensor]) -> Tensor:
        base = own[self._name] if self._tracks else own[self._name].detach()
        base = base.conj() if self._is_conj else base
        if self._places is None:  # unlike the ways below, this keeps per-example gradients in factors
            assert self._order is not None
            return base.permute(self._order) if self._order else base[...]
        if _torch.is_readable(base) and base.stride() == self._base_stride:  # a true view passes writes on
            return base.as_strided(self._shape, self._stride, base.storage_offset() + self._offset)
        return base.reshape(-1)[self._places.to(base.device)]


def _order(view: Tensor, base: Tensor) -> list[int] | None:
    """The axes of `base` that `view` has, if it only permutes them."""
    wanted, axes = (list(zip(t.shape, t.stride(), strict=True)) for t in (view, base))
    if sorted(wanted) != sorted(axes):
        return None
    left = list(range(base.ndim))
    return [left.pop([axes[axis] for axis in left].index(pair)) for pair in wanted]


def _places(view: Tensor, base: Tensor) -> Tensor:
    """Where each entry of `view` lies in the flat `base`, or -1 if outside it."""
    table = torch.full((base.untyped_storage().nbytes() // base.element_size(),), -1)
    table.as_strided(base.shape, base.stride(), base.storage_offset()).copy_(
        torch.arange(base.numel()).view(base.shape)
    )
    return table.as_strided(view.shape, view.stride(), view.storage_offset()).clone()
