"""The derivative of a backward that has none, by central differences.

A backward gives `B(x, g) = Jᵀ g`. For a cotangent v of that, the derivative by g is `J v`, a difference of
the forward along v. That by x is the Hessian of `g · f(x)` times v, a difference of the backward along v.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from fgrad import _torch
from fgrad._torch import devices, messages
from fgrad.transforms.attach import Tensors, attach


@dataclass(frozen=True)
class Operation:
    name: str
    # (all its tensors, a cotangent for each output) -> the outputs, and the gradients of those that vary
    run: Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]
    varying: Sequence[int]  # places among its tensors
    takes_float64: bool = False

    def backward(self, tensors: Tensors, cotangents: Tensors) -> Tensors:
        """Its gradients, which can be differentiated once more."""
        count = len(tensors)
        found = _plainly(lambda given: self.run(given[:count], given[count:])[1], [*tensors, *cotangents])
        return self.differentiable(found, tensors, cotangents)

    def differentiable(self, found: Tensors, tensors: Tensors, cotangents: Tensors) -> Tensors:
        """The gradients that were found, now depending on what they were computed from."""
        derivative = functools.partial(self._derivative, len(tensors), len(cotangents))

        def backward(saved: Tensors, vectors: Tensors) -> Tensors:
            if torch.is_grad_enabled():
                raise RuntimeError(
                    f"{self.name} has no third derivative. Write it in plain torch operations."
                )
            return _plainly(derivative, [*saved, *vectors])

        inputs = [*(tensors[place] for place in self.varying), *cotangents]
        return attach(inputs, detached(found), [*tensors, *cotangents], backward)

    def _derivative(self, count: int, outputs: int, given: Tensors) -> Tensors:
        """From the tensors, the cotangents and v. By the tensors that vary, and then by the cotangents."""
        like = [*(given[place] for place in self.varying), *given[count : count + outputs]]
        if self.takes_float64:
            given = [_in_float64(tensor) for tensor in given]
        tensors, cotangents, vectors = given[:count], given[count : count + outputs], given[count + outputs :]
        step = _step([tensors[place] for place in self.varying], vectors)

        def moved(sign: int) -> tuple[Tensors, Tensors]:
            shifted = [tensor.clone() for tensor in tensors]  # it may write to them
            for place, vector in zip(self.varying, vectors, strict=True):
                shifted[place] += (sign * step * _wide(vector)).to(shifted[place].dtype)
            values, grads = self._run_again(shifted, [g.clone() for g in cotangents])
            return list(map(_wide, values)), list(map(_wide, grads))

        (low, before), (values, grads), (high, after) = moved(-1), moved(0), moved(1)
        pushed = [(b - a) / (2 * step) for a, b in zip(low, high, strict=True)]
        bent = [_change(*three) / step for three in zip(before, grads, after, strict=True)]
        if not self.takes_float64:  # the user's own code
            rounding = max(torch.finfo(tensor.dtype).eps for tensor in like) / step
            slack = 4 * rounding * _products(cotangents, values).norm()
            slack = (
                slack + _products(vectors, [b - a for a, b in zip(before, after, strict=True)]).abs().sum()
            )
            self._check(_products(cotangents, pushed), _products(vectors, grads), slack)
        return [new.to(old.dtype) for new, old in zip([*bent, *pushed], like, strict=True)]

    def _run_again(self, tensors: Tensors, cotangents: Tensors) -> tuple[Tensors, Tensors]:
        try:
            with _torch.draws_refused():
                return self.run(tensors, cotangents)
        except RuntimeError as error:
            if not messages.is_refused_draw(error):
                raise
        self._refuse("it draws random numbers. Draw them outside it, and pass them in")

    def _check(self, by_forward: Tensor, by_backward: Tensor, slack: Tensor) -> None:
        """Both have the terms of `g · J v`."""
        miss = (by_forward.sum() - by_backward.sum()).abs()
        if (
            not miss <= slack + 0.1 * (by_forward.norm() + by_backward.norm())
            and by_backward.isfinite().all()
        ):
            self._refuse("that backward is not the slope of its forward. Write it in plain torch operations")

    def _refuse(self, why: str) -> NoReturn:
        raise RuntimeError(
            f"The backward of {self.name} has no derivative, and differences cannot stand in for one: {why}."
        )


def detached(tensors: Tensors) -> list[Tensor]:
    with _torch.functions_unwatched():  # a watcher would take it for the user's own `detach`
        return [tensor.detach() for tensor in tensors]


def _step(points: Tensors, vectors: Tensors) -> Tensor:
    """So that no entry moves by more than the cube root of the precision, relative to a typical one."""
    rates = [
        _wide(v).abs().max()
        / (_wide(x).abs().nanmedian().clamp(0.1, 10) * torch.finfo(x.dtype).eps ** (1 / 3))
        for x, v in zip(points, vectors, strict=True)
        if x.numel()
    ]
    rate = functools.reduce(torch.maximum, rates, torch.zeros(()))
    return 1 / rate.clamp(min=torch.finfo(rate.dtype).tiny ** 0.75)


def _change(before: Tensor, at: Tensor, after: Tensor) -> Tensor:
    """For one step. Across a kink, where autograd sees no curvature, the other side alone counts."""
    left, right = at - before, after - at
    smaller = torch.where((left.abs() < right.abs()) | right.isnan(), left, right)
    return torch.where((left - right).abs() <= 8 * smaller.abs(), (left + right) / 2, smaller)


def _products(firsts: Tensors, seconds: Tensors) -> Tensor:
    return torch.cat([(a.conj() * b).real.flatten() for a, b in zip(firsts, seconds, strict=True)])


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _in_float64(tensor: Tensor) -> Tensor:
    is_possible = tensor.is_floating_point() and devices.float64_home(tensor.device) == tensor.device
    return tensor.double() if is_possible else tensor


def _plainly(function: Callable[[Tensors], Tensors], tensors: Tensors) -> Tensors:
    """`function(tensors)` as a constant, below all transforms, where any kernel can run."""
    with _torch.functions_unwatched():
        results: Tensors = _Plain.apply(function, *detached(tensors))
    return results


class _Plain(torch.autograd.Function):
    @staticmethod
    def forward(function: Callable[[Tensors], Tensors], *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(function(tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        """There is no backward."""

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], function: Any, *tensors: Tensor) -> tuple[Any, Any]:
        pairs = list(zip(tensors, in_dims[1:], strict=True))
        rows = [
            _Plain.apply(function, *(t if axis is None else t.select(axis, index) for t, axis in pairs))
            for index in range(info.batch_size)
        ]
        return tuple(map(torch.stack, zip(*rows, strict=True))), (0,) * len(rows[0])
