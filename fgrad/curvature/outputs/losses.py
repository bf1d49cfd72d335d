"""The standard losses: which of their arguments the model computes, and their Hessian in those."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad._batching.backward import constant_grad
from fgrad._factors.terms import wide
from fgrad._torch.calls import Args, Func, Kwargs
from fgrad.curvature.errors import CurvatureError, no_output
from fgrad.curvature.outputs.roots import Root


def new_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_()


def derivatives(
    outputs: Sequence[Tensor], leaves: Sequence[Tensor], cotangents: Sequence[Tensor], **options: bool
) -> list[Tensor]:
    pairs = [(output, g) for output, g in zip(outputs, cotangents, strict=True) if output.requires_grad]
    found: Sequence[Tensor | None] = [None] * len(leaves)
    if pairs:
        linked, given = zip(*pairs, strict=True)
        found = constant_grad(linked, tuple(leaves), given, retain_graph=True, allow_unused=True, **options)
    return [torch.zeros_like(leaf) if g is None else g for leaf, g in zip(leaves, found, strict=True)]


@dataclass
class Output:
    """One argument of one call of a standard loss. `weight` is the final loss's derivative in its result."""

    func: Func
    arguments: Kwargs  # all outputs among them are detached
    name: str
    value: Tensor
    weight: Tensor

    def rows(self, tensor: Tensor) -> Tensor:
        """A tensor like the output, as (R, C)."""
        return wide(tensor).reshape(-1, 1)

    def slope(self) -> Tensor:
        return self.rows(self._slope(self.arguments)[1])

    def root(self) -> Root:
        expected = _EXPECTED_TARGETS.get(self.func)
        arguments = self.arguments | {"target": expected(**self.arguments)} if expected else self.arguments
        leaf, slope = self._slope(arguments, create_graph=True)
        # Each entry has a loss of its own, so the Hessian is diagonal.
        [hessian] = derivatives([slope], [leaf], [torch.ones_like(slope)])
        return Root(self.rows(self.value), wide(hessian).flatten())

    @property
    def _is_subtracted(self) -> Tensor:
        return self.weight < 0

    def check(self) -> None:
        if self._is_subtracted.any():
            raise CurvatureError(
                f"The loss subtracts {self.func.__name__}, so its Gauss-Newton matrix is not positive. "
                'Pass curvature="hessian" or curvature="empirical_fisher".'
            )

    def _slope(self, arguments: Kwargs, **options: bool) -> tuple[Tensor, Tensor]:
        leaf = new_leaf(self.value)
        result = self.func(**arguments | {self.name: leaf})
        return leaf, derivatives([result], [leaf], [self.weight], **options)[0]


class Call(NamedTuple):
    """`func(**arguments)` repeats a call of a loss, whose outputs are of this kind."""

    kind: type[Output]
    func: Func
    arguments: Kwargs


class Logits(Output):
    @property
    def _axis(self) -> int:
        return min(1, self.value.ndim - 1)

    def rows(self, tensor: Tensor) -> Tensor:
        return wide(tensor).movedim(self._axis, -1).reshape(-1, tensor.shape[self._axis])

    def root(self) -> Root:
        given, logits = self.arguments, self.rows(self.value)
        target, smoothing, classes = given["target"], given["label_smoothing"], given["weight"]
        spread = smoothing * (1 if classes is None else classes.mean())
        if target.is_floating_point():
            own = (self.rows(target.detach()) * (1 if classes is None else classes)).sum(1)
            counts, total = (1 - smoothing) * own + spread, torch.full_like(own, len(own))
        else:
            is_counted = (target != given["ignore_index"]).flatten().to(logits.dtype)
            labels = (target.flatten() * is_counted.long()).long()
            own = is_counted if classes is None else is_counted * classes.take_along_dim(labels)
            counts, total = (1 - smoothing) * own + spread * is_counted, own.sum()
        if _reduction(given) == "mean":
            counts = torch.where(total > 0, counts / total, 0)
        return Root(logits, counts * self.weight.flatten(), is_softmax=True)


class LogProbabilities(Logits):
    """A log-softmax of these changes nothing, so they can stand for the logits that they came from."""

    @functools.cached_property
    def _axis(self) -> int:
        axes = [min(1, self.value.ndim - 1)] if self.func is F.nll_loss else range(self.value.ndim)[::-1]
        tolerance = max(8 * torch.finfo(self.value.dtype).eps, 1e-2)
        for axis in axes:
            if (wide(self.value.detach()).logsumexp(axis).abs() < tolerance).all():
                return axis
        raise no_output(
            f"The loss gives {self.func.__name__} values that are no log-probabilities, as of log_softmax"
        )

    def root(self) -> Root:
        return Root(self.rows(self.value), -self.slope().sum(1), is_softmax=True)


def _reduction(given: Kwargs) -> str:
    if given["size_average"] is None and given["reduce"] is None:
        return str(given["reduction"])
    return "none" if given["reduce"] is False else "sum" if given["size_average"] is False else "mean"


def _one_deviation_away(input: Tensor, var: Any, eps: float, **_: Any) -> Tensor:
    variance = torch.as_tensor(var, dtype=input.dtype, device=input.device).clamp(min=eps)
    return input + (variance[..., None] if variance.ndim == input.ndim - 1 else variance).sqrt()


# The true Fisher is the Hessian averaged over the targets that the model predicts. These targets give it.
_EXPECTED_TARGETS: dict[Func, Callable[..., Tensor]] = {
    F.binary_cross_entropy: lambda input, **_: input,
    F.poisson_nll_loss: lambda input, target, log_input, **_: target if log_input else input,
    F.gaussian_nll_loss: _one_deviation_away,
}
_OF_A_DIFFERENCE = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)
_ELEMENTWISE: tuple[Func, ...] = (
    *_OF_A_DIFFERENCE,
    *_EXPECTED_TARGETS,
    F.binary_cross_entropy_with_logits,
    F.soft_margin_loss,
    F.multilabel_soft_margin_loss,
    F.hinge_embedding_loss,
)
# To the kind of output, and the arguments that are outputs.
STANDARD: dict[Func, tuple[type[Output], tuple[str, ...]]] = {
    **dict.fromkeys(_ELEMENTWISE, (Output, ("input",))),
    F.gaussian_nll_loss: (Output, ("input", "var")),
    F.margin_ranking_loss: (Output, ("input1", "input2")),
    F.cross_entropy: (Logits, ("input",)),
    F.nll_loss: (LogProbabilities, ("input",)),
    F.kl_div: (LogProbabilities, ("input",)),
}


@functools.cache
def _signature(func: Func) -> inspect.Signature:
    return inspect.signature(func)


def named_arguments(func: Func, args: Args, kwargs: Kwargs) -> Kwargs:
    bound = _signature(func).bind(*args, **kwargs)
    bound.apply_defaults()
    given = dict(bound.arguments)
    if func in _OF_A_DIFFERENCE and given["target"].requires_grad:  # as in a siamese network
        difference = given["input"] - given["target"]
        given |= {"input": difference, "target": torch.zeros_like(difference)}
    return given
