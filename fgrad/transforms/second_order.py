"""Second derivatives through an `autograd.Function`: the right ones, or else an error.

To torch, what forward saves besides its inputs and outputs is a constant, and so is what backward computes
outside autograd. It drops those paths without a word, even that of `once_differentiable`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from fgrad import _torch, random, tree
from fgrad._torch import graph
from fgrad.calls.draws import Keys
from fgrad.calls.operands import TO_NUMPY, Args, Func, Kwargs, getter, operands, spellings
from fgrad.calls.tangents import is_differentiated
from fgrad.calls.watcher import SMOOTH, Outcome, Watcher
from fgrad.errors import tolerating
from fgrad.transforms.contexts import FunctionContext, as_tuple

_DETACHES = frozenset([getter("data"), *spellings("detach")])
_TO_PYTHON = TO_NUMPY | {*spellings("item", "tolist", "__float__", "__complex__", "data_ptr")}


@dataclass(frozen=True)
class Call:
    """Of a Function, with copies of the tensors, since they may be written to before backward."""

    function: Any
    args: Args
    kwargs: Kwargs
    needs: tuple[bool, ...]
    autocast: contextlib.AbstractContextManager[Any]

    @classmethod
    def of(cls, function: Any, args: Args, kwargs: Kwargs, needs: Sequence[bool]) -> Call:
        autocast: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        if _torch.autocast_is_on():
            device = operands(args, kwargs)[0].device.type
            autocast = torch.autocast(device, enabled=torch.is_autocast_enabled(device))
        with torch.enable_grad(), _torch.forward_mode(True):
            return cls(function, _copies(args), kwargs, tuple(needs), autocast)

    def differentiable(self, found: Sequence[Any], cotangents: Sequence[Tensor | None]) -> tuple[Any, ...]:
        """What backward has found, now depending on all that it was computed from."""
        inputs, vectors = _differentiated(self.args), _differentiated(cotangents)
        if graph.is_once_differentiable(self.function):
            return self._refused(found, inputs + vectors)
        if inputs:
            redone = None
            with tolerating():
                redone = self._redone(found, cotangents, inputs)
            found = self._refused(found, inputs) if redone is None else redone
        return tuple(self._refused([r], vectors)[0] if _is_cut_off(r, vectors) else r for r in found)

    def _redone(
        self, found: Sequence[Any], cotangents: Sequence[Tensor | None], inputs: list[Tensor]
    ) -> Sequence[Any] | None:
        """From a forward that autograd follows. None if it cannot."""
        watcher, args, ctx = _Transparent(_TO_PYTHON), _copies(self.args), self._context()
        with self.autocast:
            outputs = watcher.run(lambda: as_tuple(ctx.run_forward(self.function, args, self.kwargs)))
        assert not isinstance(outputs, Outcome)
        kept, structure = tree.flatten(vars(ctx))
        known = {*map(id, tree.leaves((args, self.kwargs))), *map(id, outputs)}
        between = [leaf for leaf in kept if id(leaf) not in known]
        if watcher.has_escaped and any(map(_holds_reals, between)):
            return None
        by_rule = {id(output): n for n, output in enumerate(outputs) if id(output) not in ctx.fgrad_constants}
        by_rule = {identity: n for identity, n in by_rule.items() if identity not in map(id, args)}
        is_missed = bool(
            _differentiated([leaf for leaf in kept if id(leaf) not in {*map(id, args), *by_rule}])
        )
        if watcher.has_drawn:  # other numbers than at first
            return None if is_missed else found
        if any(isinstance(leaf, Tensor) and id(leaf) in by_rule for leaf in kept):
            with self.autocast:
                results = as_tuple(self.function.apply(*_copies(self.args), **self.kwargs))
            kept = [results[by_rule[id(leaf)]] if id(leaf) in by_rule else leaf for leaf in kept]
        if not _differentiated(kept):
            return found

        # Every part of a backward that autograd follows then gives a result with a graph.
        vectors = [v if v is None or is_differentiated(v) else _linked(v, inputs) for v in cotangents]
        watcher, ctx = _Transparent(TO_NUMPY, is_backward=True), FunctionContext(**structure.unflatten(kept))
        redone = watcher.run(lambda: as_tuple(self.function.backward(ctx, *vectors)))
        assert not isinstance(redone, Outcome)
        pairs = [(old, new) for old, new in zip(found, redone, strict=False) if isinstance(old, Tensor)]
        if watcher.has_escaped or any(_is_cut_off(new, _differentiated(vectors)) for _, new in pairs):
            return None
        if not is_missed:
            return found
        if not all(_agree(old, new.sum_to_size(old.shape).to(old.dtype)) for old, new in pairs):
            return None
        return [
            new.sum_to_size(old.shape).to(old.dtype) if isinstance(old, Tensor) else old
            for old, new in zip(found, redone, strict=False)
        ]

    def _context(self) -> FunctionContext:
        return FunctionContext(needs_input_grad=self.needs)

    def _refused(self, found: Sequence[Any], links: list[Tensor]) -> tuple[Any, ...]:
        """The same values, whose derivative by any of the links is an error."""
        name = self.function.__name__
        return tuple(
            r + _Refusal.apply(name, torch.zeros_like(r), *links) if links and isinstance(r, Tensor) else r
            for r in found
        )


class _Transparent(Watcher):
    """Notes where values leave autograd. It ignores a forward's `detach` and `no_grad`, as torch does."""

    def __init__(self, exits: frozenset[Func], is_backward: bool = False) -> None:
        super().__init__([], {SMOOTH}, Keys(random.key(0)))
        self._exits, self._is_backward, self.has_escaped = exits, is_backward, False

    @property
    def has_drawn(self) -> bool:
        return bool(self.keys and self.keys.drawn)

    def call(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        if func in self._exits and _holds_reals(args[0]):
            with torch.enable_grad():
                self.has_escaped |= self._is_backward or is_differentiated(args[0])
            return func(args[0].detach(), *args[1:], **kwargs)
        if self._is_backward or not (tensors := operands(args, kwargs)):
            return super().call(func, args, kwargs)
        if func in _DETACHES:
            return args[0]
        with torch.set_grad_enabled("out" not in kwargs), _torch.forward_mode("out" not in kwargs):
            result = super().call(func, args, kwargs)
        self.has_escaped |= "out" in kwargs and bool(_differentiated(tensors))
        return result


def _copies(args: Args) -> Args:
    return tuple(arg.clone() if isinstance(arg, Tensor) else arg for arg in args)


def _differentiated(values: Sequence[Any]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor) and is_differentiated(value)]


def _holds_reals(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point() or value.is_complex()
    return (
        isinstance(value, (float, complex, np.ndarray, np.inexact)) and np.asarray(value).dtype.kind in "fc"
    )


def _linked(vector: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """The same values, with a derivative of zero by the inputs."""
    never = torch.zeros((), dtype=torch.bool, device=vector.device)
    return vector + torch.where(never, inputs[0].sum().real, 0).to(vector)


def _is_cut_off(result: Any, vectors: Sequence[Tensor]) -> bool:
    if not (vectors and isinstance(result, Tensor)) or is_differentiated(result):
        return False
    is_readable = all(map(_torch.is_readable, (result, *vectors)))
    return not (is_readable and not result.any() and any(v.any() for v in vectors))  # a plain zero


def _agree(first: Tensor, second: Tensor) -> bool:
    if not (_torch.is_readable(first) and _torch.is_readable(second) and first.numel()):
        return True
    tolerance = torch.finfo(first.dtype).eps ** 0.5 * first.detach().nan_to_num(0, 0, 0).abs().max()
    return not ((first - second).abs() > tolerance).any()


class _Refusal(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(name: str, zeros: Tensor, *links: Tensor) -> Tensor:
        return zeros.clone()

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
