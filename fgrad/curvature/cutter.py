"""Finding the model's outputs while a loss runs, and detaching them."""

from __future__ import annotations

import collections
import enum
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad import _torch
from fgrad.calls.fused import FUSED
from fgrad.calls.operands import Args, Func, Kwargs, ModelCall, operands, requires_grad, tensors_in
from fgrad.calls.watcher import Plan, dropped_weight, running
from fgrad.curvature.convex import KEEP_LENGTHS, LENGTHS, LINKS, LOG_SUM_EXPS, as_convex
from fgrad.curvature.losses import STANDARD, Output, named_arguments, new_leaf
from fgrad.errors import users_place
from fgrad.transforms.batching import MapWatcher
from fgrad.transforms.batching.backward import constant_grad
from fgrad.transforms.reverse import map_tensor_leaves
from fgrad.transforms.vmap import Collector

T = TypeVar("T")
_BACKWARD = frozenset([torch.autograd.grad, torch.autograd.backward, Tensor.backward])


def output(value: T) -> T:
    """Mark a tensor, or a tree of them, as the model's output, in place of the one that fgrad would find.

    The Gauss-Newton matrix keeps the loss's Hessian in the outputs, and treats the model as linear up to
    them. If a loss marks any output, only the marked ones count. It returns its argument.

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


class Where(enum.Enum):
    """The places in which outputs are looked for. The values are for reprs."""

    MARKS = "the marked outputs"
    LOSSES = "the inputs of standard losses"
    CONVEX = "the inputs of the last convex operations"
    LOGITS = "the inputs of logsumexp"
    MODEL = "the output of apply"
    LAYERS = "the outputs of the last layers"

    @property
    def is_searched(self) -> bool:
        """Whether most candidates lie inside the model, so that only those that were chosen count."""
        return self not in (Where.MARKS, Where.LOSSES)


class Passed(NamedTuple):
    """In a plan: this call or mark has no output. Not every way of running can tell, so it is remembered."""

    why: Literal["penalty", "transformed", "inner"]
    site: Hashable


@dataclass(frozen=True)
class Chosen:
    """In a plan: the survey has found an output here."""

    site: Hashable


@dataclass
class Call:
    kind: type[Output]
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
    """Detaches the outputs. A survey gives it `params`, the tensors that the parameters came from."""

    keeps_activations = True

    def __init__(self, where: Where, plan: Plan, params: Sequence[Tensor]) -> None:
        super().__init__([], plan)
        self.where, self.saw_name = where, False
        self._is_surveying, self._params = bool(params), set(map(_torch.storage_key, params))
        self._watcher, self._level = running.watchers[-1], _torch.current_level()
        self._visits: collections.Counter[Hashable] = collections.Counter()
        # By identity, the results of lengths and links, and the calls that made them.
        self._made: dict[int, tuple[Tensor, Func, Args, Kwargs]] = {}
        self._makers: dict[int, tuple[Tensor, Hashable]] = {}  # likewise of all results, with their sites
        self.calls: list[Call] = []
        self.marks: list[Mark] = []
        # The operands of calls that may or may not see the data. Only other examples can tell.
        self.doubts: dict[Hashable, list[Tensor]] = {}

    def fork(self) -> Self:
        twin = super().fork()
        twin._visits, twin._made, twin._makers = self._visits.copy(), self._made.copy(), {}
        twin.calls, twin.marks, twin.doubts = [], [], {}
        return twin

    def copy_of(self, tensor: Tensor) -> Tensor:
        return self._watcher.copy_of(tensor)

    @property
    def _cuts_calls(self) -> bool:
        return self.where in (Where.LOSSES, Where.CONVEX)

    def collects(self, func: Func, args: Args, kwargs: Kwargs) -> bool:
        is_loss = func in STANDARD or func is getattr(F, "linear_cross_entropy", None)
        is_loss |= self.where is Where.CONVEX and as_convex(func, args, kwargs) is not None
        return is_loss and self._cuts_calls and any(map(_is_tracked, operands(args, kwargs)))

    def name(self, tensor: Tensor) -> Tensor:
        self.saw_name = True
        return self._mark(tensor) if self.where is Where.MARKS else tensor

    def call_model(self, call: ModelCall) -> Any:
        if self.where is not Where.MODEL:
            return NotImplemented
        return map_tensor_leaves(self._mark_result, call.run())

    def _mark_result(self, tensor: Tensor) -> Tensor:
        if not tensor.ndim:  # a loss that the model has computed, whose curvature a cut here would lose
            return tensor
        if id(tensor) not in self._made:
            return self._mark(tensor)
        _, link, args, kwargs = self._made.pop(id(tensor))
        linked: Tensor = link(self._mark(args[0]), *args[1:], **kwargs)
        return linked

    def _mark(self, tensor: Tensor) -> Tensor:
        if not _is_tracked(tensor):
            return tensor
        self.leave_maps()
        return self._replace(tensor, self._site(output, [tensor]))

    def _replace(self, tensor: Tensor, site: Hashable | None) -> Tensor:
        if site is None or not tensor.requires_grad:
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
        if self._cuts_calls and func is getattr(F, "linear_cross_entropy", None):
            with self:
                return FUSED[func](*args, **kwargs)
        if self._cuts_calls and (result := self._cut_call(func, args, kwargs)) is not None:
            return result
        result = func(*args, **kwargs)
        if not (self.where.is_searched and isinstance(result, Tensor) and _is_tracked(result)):
            return result
        if self.where in (Where.LOGITS, Where.LAYERS):
            return self._after_any(func, operands(args, kwargs), result)
        if args and (func in LINKS if self.where is Where.MODEL else self._is_length(func, args, kwargs)):
            self._made[id(result)] = result, func, args, kwargs
        return result

    def _is_length(self, func: Func, args: Args, kwargs: Kwargs) -> bool:
        if func not in KEEP_LENGTHS:
            return func in LENGTHS
        return [id(t) in self._made for t in operands(args, kwargs) if _is_tracked(t)] == [True]

    def _cut_call(self, func: Func, args: Args, kwargs: Kwargs) -> Tensor | None:
        convex = as_convex(func, args, kwargs) if self.where is Where.CONVEX else None
        if func not in STANDARD and (convex is None or id(args[0]) in self._made):
            return None
        tensors = operands(args, kwargs)
        # A standard loss of complex numbers is no sum over real entries, so it needs a mark.
        if not any(map(_is_tracked, tensors)) or any(tensor.is_complex() for tensor in tensors):
            return None
        if (site := self._site(func, tensors)) is None:
            return None
        names: Sequence[str] = ["input"]
        if convex:
            kind, func, given = convex
        else:
            (kind, names), given = STANDARD[func], named_arguments(func, args, kwargs)
        outputs = {
            name: given[name].clone()
            for name in names
            if isinstance(given[name], Tensor) and given[name].requires_grad
        }
        if not outputs:
            return None
        given |= {name: tensor.detach() for name, tensor in outputs.items()}
        result: Tensor = func(**given)
        self.calls.append(Call(kind, func, given, outputs, torch.zeros_like(result).requires_grad_(), site))
        return result + self.calls[-1].probe

    def _after_any(self, func: Func, tensors: list[Tensor], result: Tensor) -> Tensor:
        """Where any call may have made the output."""
        if any(result is tensor for tensor in tensors) or (site := self._site(func, [])) is None:
            return result
        if Chosen(site) in self.plan or (self.where is Where.LAYERS and self._is_layer(tensors, result)):
            return self._replace(result, site)
        if self.where is Where.LOGITS:
            # The loss also subtracts the label's logit, so the cut has to lie where the logits are made.
            if func in LOG_SUM_EXPS and id(tensors[0]) in self._makers:
                self.restart(Chosen(self._makers[id(tensors[0])][1]))
            self._makers[id(result)] = result, site
        return result

    def _is_layer(self, tensors: list[Tensor], result: Tensor) -> bool:
        """Whether parameters meet the data in this call. A penalty meets it too, but as one number."""
        watcher = self._watcher
        return (
            isinstance(watcher, MapWatcher)
            and watcher.is_mapped(result)
            and any(
                _is_tracked(t)
                and not watcher.is_mapped(t)
                and (t.numel() > 1 or _torch.storage_key(t) in self._params)
                for t in tensors
            )
        )

    def _site(self, func: Func, tensors: list[Tensor]) -> Hashable | None:
        """What tells this call from the others in every run, or None if it has no output."""
        depth = len(running.watchers) - running.watchers.index(self)
        place = (func, users_place(), depth, *(() if self.where.is_searched else (t.shape for t in tensors)))
        self._visits[place] += 1
        site = (place, self._visits[place])
        if _torch.current_level() != self._level:
            self.plan.add(Passed("transformed", site))
        elif self._is_surveying and self.where is not Where.MARKS and tensors:
            self._look_for_data(site, tensors)
        if any(Passed(why, site) in self.plan for why in ("penalty", "transformed", "inner")):
            return None
        return site if self._is_surveying or not self.where.is_searched or Chosen(site) in self.plan else None

    def _look_for_data(self, site: Hashable, tensors: list[Tensor]) -> None:
        watcher = self._watcher
        if isinstance(watcher, MapWatcher) and watcher.is_mapped(tensors):
            return
        if isinstance(watcher, MapWatcher) and not watcher.has_shown_examples:
            self.plan.add(Passed("penalty", site))  # as in `mse_loss(weight, start)`
        elif Passed("inner", site) not in self.plan and Passed("penalty", site) not in self.plan:
            self.doubts[site] = [tensor.detach().clone() for tensor in tensors]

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
