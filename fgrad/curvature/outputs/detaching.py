"""Finding the model's outputs while a loss runs, and detaching them."""

from __future__ import annotations

import collections
import enum
import itertools
from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple, Self, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad import _torch
from fgrad._batching.backward import constant_grad
from fgrad._core.interceptor import (
    Intercepting,
    Interceptor,
    innermost_watcher,
    interceptors,
    watchers_inside,
)
from fgrad._core.trees import map_tensor_leaves
from fgrad._core.watcher import ModelCall, Outcome
from fgrad._kernels.fused import FUSED
from fgrad._torch.calls import Args, Func, Kwargs, operands, requires_grad, tensors_in
from fgrad.curvature.outputs.convex import KEEP_LENGTHS, LENGTHS, LINKS, LOG_SUM_EXPS, as_convex
from fgrad.curvature.outputs.losses import STANDARD, Call, named_arguments, new_leaf
from fgrad.errors import relays, users_place

T = TypeVar("T")
_BACKWARD = frozenset([torch.autograd.grad, torch.autograd.backward, Tensor.backward])


def output(value: T) -> T:
    """Mark the model's output inside a loss, in place of the one that :func:`ggn` would find.

    The Gauss-Newton matrix treats the model as linear up to the output. The loss must be convex in what you
    mark. If it marks anything, only the marked outputs count.

    >>> def loss(w, x):
    ...     return fgrad.curvature.output(x @ w).cosh().sum()
    >>> fgrad.curvature.ggn(loss, torch.zeros(2), torch.eye(2)).dense()
    tensor([[0.5000, 0.0000],
            [0.0000, 0.5000]])

    Args:
        value: A tensor, or a tree of them. A complex one counts as its real and imaginary parts.

    Returns:
        `value` itself.
    """
    for interceptor in reversed(interceptors()):
        if isinstance(interceptor, Detacher):
            result: T = map_tensor_leaves(interceptor.mark, value)
            return result
    return value


class Location(enum.Enum):
    """Where outputs are looked for. The values are for reprs."""

    MARKS = "the marked outputs"
    LOSSES = "the inputs of standard losses"
    CONVEX = "the inputs of the last convex operations"
    LOGITS = "the inputs of logsumexp"
    MODEL = "the output of apply"
    LAYERS = "the outputs of the last layers"

    @property
    def is_searched(self) -> bool:
        """Whether most candidates lie inside the model, so that only those that were chosen count."""
        return self not in (Location.MARKS, Location.LOSSES)


# What tells a call or a mark from the others in every run of the loss.
Site = Hashable
# What a site has turned out to be. Not every way of running can tell, so it is remembered. Only a site with
# no other role than "output" counts: it may be part of a penalty, under a transform, or inside the model.
Roles = set[tuple[Literal["output", "penalty", "transformed", "inner"], Site]]


class Detached(NamedTuple):
    """Outputs that were taken out of the graph. The loss depends on `leaf` instead.

    For a tensor, that is its stand-in. For the arguments of a `call`, it is a zero added to the result.
    """

    site: Site
    leaf: Tensor
    outputs: dict[str, Tensor]
    call: Call | None = None


class Detacher(Interceptor):
    """Detaches the outputs. Validation gives it `params`, the tensors that the parameters came from."""

    keeps_tensors = True

    def __init__(self, location: Location, roles: Roles, params: Sequence[Tensor]) -> None:
        self.location, self.roles, self.saw_mark = location, roles, False
        self._params = set(map(_torch.storage_key, params))
        self._watcher, self._level = innermost_watcher(), _torch.current_level()
        self._visits: collections.Counter[Hashable] = collections.Counter()
        # By identity, the results of lengths and links, and the calls that made them.
        self._made: dict[int, tuple[Tensor, Func, Args, Kwargs]] = {}
        self._makers: dict[int, tuple[Tensor, Site]] = {}  # likewise of all results, with their sites
        self.detached: list[Detached] = []
        # The operands of calls that may or may not see the data. Only other examples can tell.
        self.undecided: dict[Site, list[Tensor]] = {}

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._visits, twin._made, twin._makers = self._visits.copy(), self._made.copy(), {}
        twin.detached, twin.undecided = [], {}
        return twin

    def _restart(self, roles: Roles) -> None:
        self.roles |= roles
        interceptors()[self].abandon(Outcome())

    @property
    def _detaches_calls(self) -> bool:
        return self.location in (Location.LOSSES, Location.CONVEX)

    def collects(self, func: Func, args: Args, kwargs: Kwargs) -> bool:
        is_loss = func in STANDARD or func is getattr(F, "linear_cross_entropy", None)
        is_loss |= self.location is Location.CONVEX and as_convex(func, args, kwargs) is not None
        return is_loss and self._detaches_calls and any(map(_is_tracked, operands(args, kwargs)))

    def mark(self, tensor: Tensor) -> Tensor:
        self.saw_mark = True
        return self._detach(tensor) if self.location is Location.MARKS else tensor

    def call_model(self, call: ModelCall) -> Any:
        if self.location is not Location.MODEL:
            return NotImplemented
        return map_tensor_leaves(self._detach_result, call.run())

    def _detach_result(self, tensor: Tensor) -> Tensor:
        if not tensor.ndim:  # a loss that the model has computed, whose curvature would be lost
            return tensor
        if id(tensor) not in self._made:
            return self._detach(tensor)
        _, link, args, kwargs = self._made.pop(id(tensor))
        linked: Tensor = link(self._detach(args[0]), *args[1:], **kwargs)
        return linked

    def _detach(self, tensor: Tensor) -> Tensor:
        if not _is_tracked(tensor):
            return tensor
        for watcher in watchers_inside(self):
            watcher.leave_map()
        return self._replace(tensor, self._site(output, [tensor]))

    def _replace(self, tensor: Tensor, site: Site | None) -> Tensor:
        if site is None or not tensor.requires_grad:
            return tensor
        is_complex = tensor.is_complex()
        value = torch.cat(torch.atleast_1d(tensor.real, tensor.imag), -1) if is_complex else tensor.clone()
        self.detached.append(Detached(site, leaf := new_leaf(value), {"value": value}))
        return torch.complex(*leaf.tensor_split(2, -1)).reshape(tensor.shape) if is_complex else leaf.clone()

    @relays
    def call(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        if func in _BACKWARD and _torch.current_level() == self._level:
            self._before_backward(func, args)
        if self._detaches_calls and func is getattr(F, "linear_cross_entropy", None):
            with Intercepting(self):
                return FUSED[func](*args, **kwargs)
        if self._detaches_calls and (result := self._detach_call(func, args, kwargs)) is not None:
            return result
        result = func(*args, **kwargs)
        if not (self.location.is_searched and isinstance(result, Tensor) and _is_tracked(result)):
            return result
        if self.location in (Location.LOGITS, Location.LAYERS):
            return self._after_any(func, operands(args, kwargs), result)
        if args and (
            func in LINKS if self.location is Location.MODEL else self._is_length(func, args, kwargs)
        ):
            self._made[id(result)] = result, func, args, kwargs
        return result

    def _is_length(self, func: Func, args: Args, kwargs: Kwargs) -> bool:
        if func not in KEEP_LENGTHS:
            return func in LENGTHS
        return [id(t) in self._made for t in operands(args, kwargs) if _is_tracked(t)] == [True]

    def _detach_call(self, func: Func, args: Args, kwargs: Kwargs) -> Tensor | None:
        convex = as_convex(func, args, kwargs) if self.location is Location.CONVEX else None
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
        zero = torch.zeros_like(result).requires_grad_()
        self.detached.append(Detached(site, zero, outputs, Call(kind, func, given)))
        return result + zero

    def _after_any(self, func: Func, tensors: list[Tensor], result: Tensor) -> Tensor:
        """Where any call may have made the output."""
        if any(result is tensor for tensor in tensors) or (site := self._site(func, [])) is None:
            return result
        if ("output", site) in self.roles or (
            self.location is Location.LAYERS and self._is_layer(tensors, result)
        ):
            return self._replace(result, site)
        if self.location is Location.LOGITS:
            # The loss also subtracts the label's logit, so they are detached where they are made.
            if func in LOG_SUM_EXPS and id(tensors[0]) in self._makers:
                self._restart({("output", self._makers[id(tensors[0])][1])})
            self._makers[id(result)] = result, site
        return result

    def _is_layer(self, tensors: list[Tensor], result: Tensor) -> bool:
        """Whether parameters meet the data in this call. A penalty meets it too, but as one number."""
        return self._watcher.is_mapped(result) and any(
            _is_tracked(t)
            and not self._watcher.is_mapped(t)
            and (t.numel() > 1 or _torch.storage_key(t) in self._params)
            for t in tensors
        )

    def _site(self, func: Func, tensors: list[Tensor]) -> Site | None:
        """None if the call has no output."""
        shapes = () if self.location.is_searched else (t.shape for t in tensors)
        place = (func, users_place(), len(watchers_inside(self)), *shapes)
        self._visits[place] += 1
        site = (place, self._visits[place])
        if _torch.current_level() != self._level:
            self.roles.add(("transformed", site))
        if any((role, site) in self.roles for role in ("penalty", "transformed", "inner")):
            return None
        if not self._params:
            return site if not self.location.is_searched or ("output", site) in self.roles else None
        if self.location is not Location.MARKS and tensors and not self._watcher.is_mapped(tensors):
            if not self._watcher.has_shown_examples:
                self.roles.add(("penalty", site))  # as in `mse_loss(weight, start)`
                return None
            self.undecided[site] = [tensor.detach().clone() for tensor in tensors]
        return site

    def _before_backward(self, func: Func, args: Args) -> None:
        """What the loss itself differentiates through is part of the model, as is an inner step's loss."""
        ends = [end for end in tensors_in(args[:1]) if end.requires_grad]
        leaves = [each.leaf for each in self.detached]
        crossed: Roles = {
            ("transformed", each.site)
            for each in itertools.compress(self.detached, reached(constant_grad, ends, leaves))
            if func is not torch.autograd.grad
            or any(reached(func, list(each.outputs.values()), [*args[1], *leaves]))
        }
        if crossed:
            self._restart(crossed)


def reached(grad: Func, ends: Sequence[Tensor], starts: Sequence[Tensor]) -> list[bool]:
    """For each start, whether the graph leads from it to any end."""
    if not (ends and starts):
        return [False] * len(starts)
    ones = tuple(map(torch.ones_like, ends))
    found = grad(tuple(ends), tuple(starts), ones, retain_graph=True, allow_unused=True)
    return [g is not None for g in found]


def _is_tracked(tensor: Tensor) -> bool:
    return torch.is_grad_enabled() and requires_grad(tensor)
