"""Second derivatives through an `autograd.Function`: the right ones, or else an error.

To torch, what forward saves besides its inputs and outputs is a constant, and so is what backward computes
outside autograd. It drops those paths without a word, even that of `once_differentiable`.
"""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from fgrad import _torch, random, tree
from fgrad._core.interceptor import Interceptor, interceptors
from fgrad._core.output import muted
from fgrad._core.plan import UNFUSED
from fgrad._core.trees import has_gradient
from fgrad._core.watcher import Outcome, Watcher, is_differentiated
from fgrad._kernels.draws import Keys
from fgrad._objects.parts import reachable
from fgrad._torch import graph, library
from fgrad._torch.calls import (
    TO_NUMPY,
    Args,
    Func,
    Kwargs,
    getter,
    map_tensors,
    operands,
    setter,
    spellings,
    tensors_in,
    written,
)
from fgrad.errors import tolerating
from fgrad.transforms.contexts import FunctionContext, as_tuple

_DETACHES = frozenset([getter("data"), *spellings("detach", "detach_")])
_TO_PYTHON = TO_NUMPY | {*spellings("item", "tolist", "__float__", "__complex__", "tensor", "new_tensor")}
_TO_KERNEL = frozenset([Tensor.data_ptr, setter("data")])
_ACCUMULATES = frozenset([Tensor.backward, torch.autograd.backward])
NEAR = 1000  # objects that a ctx can reach


class Approximating(Interceptor, abc.ABC):
    """A Function that runs under one of these gets an approximate derivative in place of the error."""

    @abc.abstractmethod
    def approximate(self, call: Call, found: Sequence[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
        """As `Call.differentiable`, where autograd cannot follow."""


@dataclass(frozen=True)
class Call:
    """Of a Function, with copies of the tensors, since they may be written to before backward."""

    function: Any
    args: Args
    kwargs: Kwargs
    needs: tuple[bool, ...]
    autocast: contextlib.AbstractContextManager[Any]
    fallback: Approximating | None

    @classmethod
    def of(cls, function: Any, args: Args, kwargs: Kwargs, needs: Sequence[bool]) -> Call:
        autocast: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        if _torch.autocast_is_on():
            device = operands(args, kwargs)[0].device.type
            autocast = torch.autocast(device, enabled=torch.is_autocast_enabled(device))
        fallback = next((each for each in interceptors() if isinstance(each, Approximating)), None)
        with torch.enable_grad(), _torch.forward_mode(True):
            return cls(function, _copies(args), kwargs, tuple(needs), autocast, fallback)

    def differentiable(self, found: Sequence[Any], cotangents: Sequence[Tensor | None]) -> tuple[Any, ...]:
        """What backward has found, now depending on all that it was computed from."""
        inputs, vectors = _differentiated(self.args), _differentiated(cotangents)
        if self.fallback and (inputs or vectors):
            with tolerating():
                exact = self._redone(found, cotangents, inputs + vectors)
                if exact is not None and not any(_is_cut_off(r, vectors) for r in exact):
                    return tuple(exact)
            return self.fallback.approximate(self, found, cotangents)
        if graph.is_once_differentiable(self.function):
            return self._refused(found, inputs + vectors)
        if not (inputs or vectors):
            return tuple(found)
        redone = None if inputs else found  # should the code fail when it runs again
        with tolerating():
            redone = self._redone(found, cotangents, inputs + vectors)
        if redone is not None:
            return tuple(self._refused([r], vectors)[0] if _is_cut_off(r, vectors) else r for r in redone)
        if not inputs:
            return self._refused(found, vectors)
        with _torch.functions_unwatched():  # the derivative by the cotangents may still be had
            fixed = replace(self, args=tuple(a.detach() if isinstance(a, Tensor) else a for a in self.args))
        return self._refused(fixed.differentiable(found, cotangents), inputs)

    def _redone(
        self, found: Sequence[Any], cotangents: Sequence[Tensor | None], links: list[Tensor]
    ) -> Sequence[Any] | None:
        """From a forward and a backward that autograd follows. None if it cannot."""
        saved = self._forward(watcher := _Transparent())
        if watcher.has_written:  # a forward is free to overwrite what autograd would save
            saved = self._forward(watcher := _Transparent(saves_copies=True))
        if saved is None:
            return None
        if not (saved.is_differentiated or watcher.has_escaped or _differentiated(cotangents)):
            return found
        redone = self._backward(watcher, saved, found, cotangents, links)
        if redone is None:
            return None
        if watcher.has_escaped:  # harmless only if other numbers there give the same gradient
            nudging = _Transparent(nudges=True)
            other = self._forward(nudging)
            nudged = other and self._backward(nudging, other, found, cotangents, links)
            if not (nudged and _agree(redone, nudged, exactly=True)):
                return None
        if not watcher.has_drawn and _agree(found, redone):
            return redone
        # With other numbers than at first, it only tells whether torch has missed anything.
        return None if saved.has_intermediates or watcher.has_detached else found

    def _forward(self, watcher: _Transparent) -> _Saved | None:
        args, ctx = _copies(self.args), FunctionContext(needs_input_grad=self.needs)
        before = reachable([args, self.kwargs, self.function.backward], NEAR)
        with self.autocast, muted():
            outputs = watcher.follow(lambda: ctx.run_forward(self.function, args, self.kwargs))
        kept, structure = tree.flatten(vars(ctx))
        by_rule = {id(output): n for n, output in enumerate(outputs) if id(output) not in ctx.fgrad_constants}
        by_rule = {
            id(leaf): by_rule[id(leaf)] for leaf in kept if isinstance(leaf, Tensor) and id(leaf) in by_rule
        }
        by_rule = {identity: n for identity, n in by_rule.items() if identity not in map(id, args)}
        # Also what it keeps in objects, closures and globals.
        held, known = reachable([*kept, self.function.backward], NEAR), {*map(id, before), *by_rule}
        between = [item for item in held if id(item) not in known]
        if watcher.has_run_kernel and any(map(_holds_reals, between)):
            return None
        if by_rule and not watcher.has_drawn:
            with self.autocast:
                results = as_tuple(self.function.apply(*_copies(self.args), **self.kwargs))
            kept = [results[by_rule[id(leaf)]] if id(leaf) in by_rule else leaf for leaf in kept]
        return _Saved(
            FunctionContext(**structure.unflatten(kept)),
            outputs,
            [n for n in by_rule.values() if len(outputs) > 1 and is_differentiated(outputs[n])],
            bool(_differentiated([*kept, *held])),
            bool(_differentiated(between)),
        )

    def _backward(
        self,
        watcher: _Transparent,
        saved: _Saved,
        found: Sequence[Any],
        cotangents: Sequence[Tensor | None],
        links: list[Tensor],
    ) -> list[Any] | None:
        vectors = [
            torch.zeros_like(output)
            if v is None and isinstance(output, Tensor) and saved.ctx.fgrad_wants_zeros
            else v
            for v, output in zip(cotangents, saved.outputs, strict=False)
        ]
        # Every part of a backward that autograd follows then gives a result with a graph.
        vectors = [v if v is None else _linked(v, links) for v in vectors]
        watcher.is_backward, watcher.has_run_kernel, watcher.has_detached = True, False, False
        # Outside grad mode `once_differentiable` does nothing, and the watcher follows all the same.
        is_once = graph.is_once_differentiable(self.function)
        with torch.no_grad() if is_once else contextlib.nullcontext(), muted():
            redone = watcher.follow(lambda: self.function.backward(saved.ctx, *vectors))
        pairs = list(zip(found, redone, strict=False))
        given = _differentiated(vectors)
        if watcher.has_run_kernel or any(
            isinstance(old, Tensor) and _is_cut_off(new, given) for old, new in pairs
        ):
            return None
        watcher.read.update(map(id, redone))
        # An intermediate that forward returns only to save it has no rule.
        if any(vectors[n] is not None and id(vectors[n]) not in watcher.read for n in saved.among_outputs):
            return None
        return [
            new.sum_to_size(old.shape).to(old.dtype) if isinstance(old, Tensor) else old for old, new in pairs
        ]

    def _refused(self, found: Sequence[Any], links: list[Tensor]) -> tuple[Any, ...]:
        """The same values, whose derivative by any of the links is an error."""
        name = self.function.__name__  # as a factor, the refusal outlasts a derivative by the cotangents
        return tuple(
            r * _Refusal.apply(name, r.new_ones(()), *links) if links and isinstance(r, Tensor) else r
            for r in found
        )


@dataclass(frozen=True)
class _Saved:
    """By a forward that autograd has followed."""

    ctx: FunctionContext
    outputs: tuple[Any, ...]
    among_outputs: list[int]  # which of several outputs are saved
    is_differentiated: bool
    has_intermediates: bool


class _Transparent(Watcher):
    """Lets autograd see through `detach` and `no_grad`, and notes where values leave it all the same.

    With `nudges`, Python and NumPy get slightly other values.
    """

    def __init__(self, nudges: bool = False, saves_copies: bool = False) -> None:
        super().__init__([], UNFUSED, Keys(random.key(0)))
        self._nudges, self._saves_copies, self.is_backward = nudges, saves_copies, False
        self.has_escaped = self.has_run_kernel = self.has_detached = self.has_written = False
        self.read: set[int] = set()  # by backward

    @property
    def has_drawn(self) -> bool:
        return bool(self.keys and self.keys.drawn)

    def follow(self, function: Callable[[], Any]) -> tuple[Any, ...]:
        result = self.run(function)
        assert not isinstance(result, Outcome)
        return as_tuple(result)

    def call_foreign(self, operator: Func, args: Args, kwargs: Kwargs) -> Any:
        with torch.enable_grad(), _torch.forward_mode(True):
            if not _differentiated(operands(args, kwargs)):
                return self.handle(operator, args, kwargs)
            with self:
                result = library.as_function(operator, args, kwargs)
            if result is NotImplemented:
                args, kwargs = map_tensors(Tensor.detach, (args, kwargs))
                result = operator(*args, **kwargs)
            reals = list(filter(_holds_reals, tensors_in([result])))
            self.has_run_kernel |= result is None or not all(map(is_differentiated, reals))
        return result

    def call(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        if func in _ACCUMULATES:
            raise RuntimeError("Its backward would run on through the caller's graph.")
        if not (tensors := operands(args, kwargs)):
            return super().call(func, args, kwargs)
        if self.is_backward:
            self.read.update(map(id, tensors))
        had_grad = torch.is_grad_enabled()
        with torch.enable_grad(), _torch.forward_mode(True):
            varies = bool(_differentiated(tensors))
            self.has_detached |= varies and (func in _DETACHES or not had_grad)
            if func in _DETACHES:
                return args[0].view_as(args[0])
            if func in _TO_PYTHON or (func is torch.as_tensor and isinstance(args[0], (list, tuple))):
                return super().call(func, map_tensors(self._escaping, args), kwargs)
            if func is torch.autograd.grad:
                kwargs = kwargs | {"create_graph": True, "retain_graph": True}
            if kwargs.get("out") is None and func not in _TO_KERNEL:
                self.has_written |= varies and bool(written(func, args, kwargs))
                with _torch.saving_copies() if self._saves_copies else contextlib.nullcontext():
                    return super().call(func, args, kwargs)
        self.has_run_kernel |= varies
        with torch.no_grad(), _torch.forward_mode(False):
            return super().call(func, args, kwargs)

    def _escaping(self, tensor: Tensor) -> Tensor:
        varies = is_differentiated(tensor) or (self.has_run_kernel and _holds_reals(tensor))
        self.has_escaped |= varies
        return _nudged(tensor.detach()) if varies and self._nudges else tensor.detach()


def _nudged(values: Tensor) -> Tensor:
    """By steps that differ and survive rounding. Signs and a bound of 1 stay, since code asserts them."""
    steps = (torch.arange(values.numel(), device=values.device).view(values.shape).sin() + 3) / 256
    outwards = torch.where(values.real < 0, -steps, steps)
    return torch.where(values.abs() < 0.5, values + outwards, values * (1 - steps)).to(values.dtype)


def _copies(args: Args) -> Args:
    return tuple(arg.clone() if isinstance(arg, Tensor) else arg for arg in args)


def _differentiated(values: Sequence[Any]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor) and is_differentiated(value)]


def _holds_reals(value: Any) -> bool:
    return has_gradient(value) or (isinstance(value, (np.ndarray, np.inexact)) and value.dtype.kind in "fc")


def _linked(vector: Tensor, links: Sequence[Tensor]) -> Tensor:
    """A copy that is differentiated, if only with a derivative of zero by the links."""
    if is_differentiated(vector):
        return vector.clone()
    never = torch.zeros((), dtype=torch.bool, device=vector.device)
    return vector + torch.where(never, links[0].sum().real, 0).to(vector)


def _is_cut_off(result: Any, vectors: Sequence[Tensor]) -> bool:
    if not (vectors and isinstance(result, Tensor)) or is_differentiated(result):
        return False
    is_readable = all(map(_torch.is_readable, (result, *vectors)))
    return not (is_readable and not result.any() and any(v.any() for v in vectors))  # a plain zero


def _agree(firsts: Sequence[Any], seconds: Sequence[Any], exactly: bool = False) -> bool:
    """Over all examples, if they are mapped. Without values, only `exactly` is in doubt."""
    for first, second in zip(firsts, seconds, strict=False):
        if not (isinstance(first, Tensor) and first.numel()):
            continue
        first, second = first.detach(), second.detach()
        tolerance = 0 if exactly else torch.finfo(first.dtype).eps ** 0.5 * first.abs().nan_to_num(0, 0).max()
        differs = _torch.raw(((first - second).abs() > tolerance) | (first.isnan() != second.isnan()))
        with _torch.functions_unwatched(), _torch.Suspension(1):
            if differs.any() if _torch.is_readable(differs) else exactly:
                return False
    return True


class _Refusal(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(name: str, one: Tensor, *links: Tensor) -> Tensor:
        return one.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.culprit = inputs[0]

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise RuntimeError(
            f"The backward of {ctx.culprit} cannot be differentiated: it is once_differentiable, or it "
            "leaves autograd, or what forward saves for it does. Second derivatives and forward mode need "
            "that. Write it in plain torch operations, from the saved inputs."
        )

    jvp = backward
