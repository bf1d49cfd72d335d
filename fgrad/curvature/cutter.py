"""Finding the model's outputs while a loss runs, and detaching them."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad import _torch
from fgrad.calls.fused import FUSED
from fgrad.calls.operands import Args, Func, Kwargs, operands, requires_grad, tensors_in
from fgrad.calls.watcher import Plan, dropped_weight, running
from fgrad.curvature.losses import STANDARD, named_arguments, new_leaf
from fgrad.errors import users_place
from fgrad.transforms.batching import MapWatcher
from fgrad.transforms.batching.backward import constant_grad
from fgrad.transforms.reverse import map_tensor_leaves
from fgrad.transforms.vmap import Collector

T = TypeVar("T")
_BACKWARD = frozenset([torch.autograd.grad, torch.autograd.backward, Tensor.backward])


def output(value: T) -> T:
    """Mark a tensor, or a tree of them, as the model's output in a custom loss. It returns its argument.

    The Gauss-Newton matrix keeps the loss's Hessian in the outputs, and treats the model as linear up to
    them. If a loss marks any output, only the marked ones count.

    >>> def loss(w, x):
    ...     return fgrad.curvature.output(x @ w).cosh().sum()
    >>> fgrad.curvature.ggn(loss, torch.zeros(2), torch.eye(2)).dense()
    tensor([[0.5000, 0.0000],
            [0.0000, 0.5000]])
    """
    for watcher in reversed(running.watchers):
        if isinstance(watcher, Cutter):
            result: T = map_tensor_leaves(watcher.name, value)
            return result
    return value


class Passed(NamedTuple):
    """In a plan: this call or mark has no output. Not every way of running can tell, so it is remembered."""

    why: Literal["penalty", "transformed"]
    site: Hashable


@dataclass
class Call:
    func: Func
    arguments: Kwargs
    outputs: dict[str, Tensor]
    probe: Tensor  # a zero that was added to the result
    site: Hashable


class Mark(NamedTuple):
    value: Tensor
    leaf: Tensor  # took its place
    site: Hashable


class Cutter(Collector):
    """Detaches the outputs: the marked ones if `by_name`, else what the standard losses are given."""

    keeps_activations = True

    def __init__(self, by_name: bool, plan: Plan, looks_for_penalties: bool) -> None:
        super().__init__([], plan)
        self.by_name, self.saw_name = by_name, False
        self._looks_for_penalties = looks_for_penalties
        self._watcher, self._level = running.watchers[-1], _torch.current_level()
        self._visits: collections.Counter[Hashable] = collections.Counter()
        self.calls: list[Call] = []
        self.marks: list[Mark] = []

    def fork(self) -> Self:
        twin = super().fork()
        twin._visits, twin.calls, twin.marks = self._visits.copy(), [], []
        return twin

    def copy_of(self, tensor: Tensor) -> Tensor:
        return self._watcher.copy_of(tensor)

    def collects(self, func: Func, args: Args, kwargs: Kwargs) -> bool:
        is_loss = func in STANDARD or func is getattr(F, "linear_cross_entropy", None)
        return is_loss and not self.by_name and any(map(_is_tracked, operands(args, kwargs)))

    def name(self, tensor: Tensor) -> Tensor:
        self.saw_name = True
        if not (self.by_name and _is_tracked(tensor)):
            return tensor
        self.leave_maps()
        if (site := self._site(output, [tensor])) is None or not tensor.requires_grad:
            return tensor
        if not tensor.is_complex():
            self.marks.append(Mark(tensor.clone(), new_leaf(tensor), site))
            return self.marks[-1].leaf.clone()
        parts = torch.cat(torch.atleast_1d(tensor.real, tensor.imag), -1)
        self.marks.append(Mark(parts, new_leaf(parts), site))
        return torch.complex(*self.marks[-1].leaf.tensor_split(2, -1)).reshape(tensor.shape)

    def __torch_function__(
        self, func: Func, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.l1_loss:
            kwargs = kwargs | {"weight": dropped_weight()}
        if func in _BACKWARD and _torch.current_level() == self._level:
            self._before_backward(func, args)
        if not self.by_name and func is getattr(F, "linear_cross_entropy", None):
            with self:
                return FUSED[func](*args, **kwargs)
        if self.by_name or func not in STANDARD:
            return func(*args, **kwargs)
        tensors = operands(args, kwargs)
        # A standard loss of complex numbers is no sum over real entries, so it needs a mark.
        if not any(map(_is_tracked, tensors)) or any(tensor.is_complex() for tensor in tensors):
            return func(*args, **kwargs)
        if (site := self._site(func, tensors)) is None:
            return func(*args, **kwargs)
        given = named_arguments(func, args, kwargs)
        outputs = {
            name: given[name].clone()
            for name in STANDARD[func][1]
            if isinstance(given[name], Tensor) and given[name].requires_grad
        }
        if not outputs:
            return func(*args, **kwargs)
        given |= {name: tensor.detach() for name, tensor in outputs.items()}
        result = func(**given)
        self.calls.append(Call(func, given, outputs, torch.zeros_like(result).requires_grad_(), site))
        return result + self.calls[-1].probe

    def _site(self, func: Func, tensors: list[Tensor]) -> Hashable | None:
        """What tells this call from the others in every run, or None if it has no output."""
        depth = len(running.watchers) - running.watchers.index(self)
        place = (func, users_place(), depth, *(tensor.shape for tensor in tensors))
        self._visits[place] += 1
        site = (place, self._visits[place])
        if _torch.current_level() != self._level:
            self.plan.add(Passed("transformed", site))
        elif (
            self._looks_for_penalties
            and func is not output
            and isinstance(self._watcher, MapWatcher)
            and not self._watcher.has_shown_examples
            and not self._watcher.is_mapped(tensors)  # as in `mse_loss(weight, start)`
        ):
            self.plan.add(Passed("penalty", site))
        return (
            None if Passed("penalty", site) in self.plan or Passed("transformed", site) in self.plan else site
        )

    def _before_backward(self, func: Func, args: Args) -> None:
        """What the loss itself differentiates through is part of the model, as is an inner step's loss."""
        cuts = [(call.site, call.probe, list(call.outputs.values())) for call in self.calls]
        cuts += [(mark.site, mark.leaf, [mark.value]) for mark in self.marks]
        ends = [end for end in tensors_in(args[:1]) if end.requires_grad]
        if not (cuts and ends):
            return
        leaves = [leaf for _, leaf, _ in cuts]
        crossed = [
            Passed("transformed", site)
            for (site, _, values), is_reached in zip(cuts, reached(constant_grad, ends, leaves), strict=True)
            if is_reached
            and (func is not torch.autograd.grad or any(reached(func, values, [*args[1], *leaves])))
        ]
        if crossed:
            self.restart(*crossed)


def reached(grad: Func, ends: Sequence[Tensor], starts: Sequence[Tensor]) -> list[bool]:
    """For each start, whether the graph leads from it to any end."""
    ones = tuple(map(torch.ones_like, ends))
    found = grad(tuple(ends), tuple(starts), ones, retain_graph=True, allow_unused=True)
    return [g is not None for g in found]


def _is_tracked(tensor: Tensor) -> bool:
    return torch.is_grad_enabled() and requires_grad(tensor)
