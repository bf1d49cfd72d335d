"""The watcher of a model's forward."""

from __future__ import annotations

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from fgrad import _torch
from fgrad._core.plan import Plan
from fgrad._core.watcher import ModelCall, Watcher
from fgrad._kernels.draws import Keys
from fgrad._kernels.stand_ins import READS_ADDRESS
from fgrad._torch.calls import (
    SETS_REQUIRES_GRAD,
    Args,
    Func,
    Kwargs,
    getter,
    map_tensors,
    operands,
    requires_grad,
    tensors_in,
)
from fgrad._torch.frames import is_asked_by_machinery, is_inside_function
from fgrad.errors import users_line, warn
from fgrad.nn.constants import Constant
from fgrad.nn.derived import DerivedTensors
from fgrad.nn.inventory import Inventory, State
from fgrad.nn.parameters import ParameterInfo, parameter_checks

# The model's tensors answer as leaves that have no gradient yet, whatever stands in for them.
_AS_LEAF = {getter("grad"): None, getter("grad_fn"): None, getter("is_leaf"): True}
_BACKWARD = frozenset([Tensor.backward, torch.autograd.backward])
_REQUIRES_GRAD = getter("requires_grad")
_AWAITS_GRADIENT = frozenset(
    [Tensor.register_hook, Tensor.register_post_accumulate_grad_hook, Tensor.retain_grad]
)
_TOUCHES_AUTOGRAD = (
    SETS_REQUIRES_GRAD | _BACKWARD | _AWAITS_GRADIENT | {*_AS_LEAF, _REQUIRES_GRAD, torch.autograd.grad}
)
_NEEDS_ATTENTION = _TOUCHES_AUTOGRAD | set(READS_ADDRESS)


@dataclass(frozen=True)
class Originals:
    """What is known of the original model's tensors."""

    inventory: Inventory
    derived: DerivedTensors
    identities: frozenset[int]  # of both
    infos: Sequence[ParameterInfo | None]  # of each entry, then of each constant


class ModelWatcher(Watcher):
    """Also swaps in the state wherever code reaches the original model's tensors, as through a global."""

    def __init__(
        self,
        protected: list[Tensor],
        plan: Plan,
        keys: Keys,
        originals: Originals,
        own: State,
        constants: Mapping[Constant, Tensor],
        arguments: Iterable[Tensor],
    ) -> None:
        super().__init__(protected, plan, keys)
        self._originals, self._inventory = originals, originals.inventory
        self._own, self._constants = own, constants
        self._given = [*own.values(), *arguments]
        self._in_use = set(map(id, self._given))
        self._cut_off = {id(tensor): tensor for constant, tensor in constants.items() if constant.is_cut_off}
        self._warnings: set[str] = set()
        self._frozen: dict[int, Tensor] = {}  # tensors on which forward switched `requires_grad` off
        self._flags: dict[int, bool] = {}  # `requires_grad` of parameters, where forward has set it

    @functools.cached_property
    def infos(self) -> dict[int, ParameterInfo]:
        """Of the tensors that stand in for parameters, by id."""
        tensors = (*self._own.values(), *self._constants.values())
        return {id(t): info for t, info in zip(tensors, self._originals.infos, strict=True) if info}

    def contexts(self) -> list[contextlib.AbstractContextManager[Any]]:
        return [parameter_checks, *super().contexts()]

    def is_parameter(self, tensor: Tensor, cls: type) -> bool:
        return id(tensor) in self.infos and issubclass(self.infos[id(tensor)].cls, cls)

    def call_model(self, call: ModelCall) -> Any:
        """One that this model makes is part of it."""
        return call.run()

    def substitute(self, args: Args) -> Args:
        return map_tensors(self._stand_in, args) if self._needs_stand_ins(tensors_in(args)) else args

    def __torch_function__(
        self, func: Func, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if func in _NEEDS_ATTENTION:
            if func not in _TOUCHES_AUTOGRAD:  # nobody sees what is then done with the memory
                self.before_write(self._stand_in(args[0]))
            elif (result := self._touch_autograd(func, args, kwargs or {})) is not NotImplemented:
                return result
        if self._needs_stand_ins(operands(args, kwargs) if kwargs else tensors_in(args)):
            args, kwargs = map_tensors(self._stand_in, (args, kwargs))
        return super().__torch_function__(func, types, args, kwargs)

    def _needs_stand_ins(self, tensors: list[Tensor]) -> bool:
        if self._frozen:
            return True
        if self._cut_off and not self._cut_off.keys().isdisjoint(map(id, tensors)):
            return True
        return not self._originals.identities.isdisjoint(map(id, tensors))

    def _of_state(self, tensor: Tensor) -> Tensor:
        name = None if id(tensor) in self._in_use else self._inventory.name_of(tensor)
        return tensor if name is None else self._own[name]

    def _stand_in(self, tensor: Tensor) -> Tensor:
        tensor = self._of_state(tensor)
        if id(tensor) in self._cut_off:
            self._cut_off = {}
            self._warn_cut_off()
        elif tensor in self._originals.derived and id(tensor) not in self._in_use:
            if view := self._originals.derived.view(tensor):
                return view.of(self._own)
            self._warn_cut_off()
            return tensor.detach()
        return self._frozen.get(id(tensor), tensor)

    def _warn_cut_off(self) -> None:
        self._warn_once(
            f"The model reads a plain tensor at {users_line()} that was computed from parameters before "
            "make_functional. It is a constant here: compute it in forward if gradients should flow."
        )

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            warn(message)

    def _touch_autograd(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        """Keeps the flags and the `.grad` of the caller's tensors out of the model's reach."""
        if func in _BACKWARD:
            self._check_backward(kwargs.get("inputs"))
            return NotImplemented
        if func is torch.autograd.grad:
            self._prepare_gradients(tensors_in(args[:2]))
            return NotImplemented
        tensor = self._of_state(args[0])
        if func == _REQUIRES_GRAD:
            return self._flag(tensor) if id(tensor) in self.infos else NotImplemented
        if func in _AS_LEAF:
            is_given = id(tensor) in self.infos or id(tensor) in map(id, self.protected)
            return _AS_LEAF[func] if is_given and not self._is_new_leaf(tensor) else NotImplemented
        if func in _AWAITS_GRADIENT:
            if not self._would_track() or requires_grad(self._stand_in(tensor)):
                return NotImplemented
            # In the model it may well require grad. Here no gradient will come.
            return None if func is Tensor.retain_grad else RemovableHandle(OrderedDict())
        if not self._set_flag(tensor, all((*args[1:], *kwargs.values()))):
            return NotImplemented
        return args[0] if func is Tensor.requires_grad_ else None

    def _flag(self, parameter: Tensor) -> Any:
        """`requires_grad` as the model has it, whatever is being differentiated."""
        if is_asked_by_machinery(_REQUIRES_GRAD):
            return NotImplemented
        flag = self._flags.get(id(parameter), self.infos[id(parameter)].requires_grad)
        if not flag and id(parameter) not in self._frozen and requires_grad(parameter):
            if is_inside_function():
                return NotImplemented
            self._warn_once(
                f"At {users_line()} the model is told that a parameter does not require grad, as it was "
                "frozen at conversion, but it is differentiated now. Select it with trainable=."
            )
        return flag

    def _set_flag(self, tensor: Tensor, flag: bool) -> bool:
        """Whether that is all there is to do."""
        if info := self.infos.get(id(tensor)):
            self._flags[id(tensor)] = flag
        if id(tensor) not in self._in_use:
            return False
        if flag:
            was_off = self._frozen.pop(id(tensor), None) is not None
            return requires_grad(tensor) or (was_off and (info is None or info.requires_grad))
        self._frozen[id(tensor)] = tensor.detach()
        return True

    def _would_track(self) -> bool:
        return any(info.requires_grad for info in self.infos.values())

    def _prepare_gradients(self, tensors: list[Tensor]) -> None:
        """Forward differentiates some of these with respect to the others."""
        if self.plan.tracks_parameters or not self._would_track():
            return
        is_nested = _torch.current_level() is not None  # a parameter may be tracked by another level only
        for tensor in map(self._stand_in, tensors):
            if (is_nested and id(tensor) in self.infos) or not requires_grad(tensor):
                self.restart(Plan(tracks_parameters=True))

    def _is_new_leaf(self, tensor: Tensor) -> bool:
        return id(_torch.raw(tensor)) in map(id, self.new_leaves)

    def _check_backward(self, inputs: Any) -> None:
        outside = {id(t) for t in self._given if requires_grad(t) and not self._is_new_leaf(t)}
        if outside and (
            inputs is None or any(id(self._of_state(t)) in outside for t in tensors_in([inputs]))
        ):
            raise RuntimeError(
                f"The model calls backward() at {users_line()}, which would write to the .grad of the state "
                "or of an argument. Use torch.autograd.grad there, which returns the gradients instead."
            )
