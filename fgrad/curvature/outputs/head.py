"""The head of a loss: what follows the model's outputs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fgrad import _torch
from fgrad._batching.backward import constant_grad
from fgrad._core.interceptor import Intercepting
from fgrad._core.results import split_loss
from fgrad._core.watcher import Outcome
from fgrad._dataset.training import Training
from fgrad._factors.terms import wide
from fgrad._torch.devices import without_autocast
from fgrad.curvature.errors import CurvatureError, no_output
from fgrad.curvature.outputs.detaching import Detached, Detacher, Location, Roles, reached
from fgrad.curvature.outputs.factoring import Factored, factored
from fgrad.curvature.outputs.losses import derivatives
from fgrad.curvature.outputs.roots import Root

T = TypeVar("T")


class Head:
    """Of one example. `remainder` is the loss with the outputs held constant.

    Validation gives it `params`, the tensors that the parameters came from, and adds up its `divisors`.
    """

    def __init__(
        self, detacher: Detacher, loss: Any, divisors: Tensor | None, params: Sequence[Tensor]
    ) -> None:
        self.detacher, self.divisors, self._params = detacher, divisors, params
        self.remainder = remainder = split_loss(loss, False)[0]
        self._are_marked = detacher.location is Location.MARKS
        # A model also returns what the loss does not use, and a loss may be only logged.
        self._used, self._weights = detacher.detached, []
        if not self._are_marked:
            found: Sequence[Tensor | None] = []
            if self._used and remainder.requires_grad:
                options = {"retain_graph": True, "create_graph": bool(params and self._used[0].call)}
                found = constant_grad((remainder,), _leaves(self._used), allow_unused=True, **options)
            self._used = list(itertools.compress(self._used, (weight is not None for weight in found)))
            self._weights = [weight for weight in found if weight is not None]
        self._outputs = [
            call.kind(call.func, call.arguments, name, value, weight)
            for each, weight in zip(self._used, self._weights, strict=False)
            if (call := each.call)
            for name, value in each.outputs.items()
        ]
        self.values = _values(self._used)

    @property
    def is_indefinite(self) -> Tensor:
        """Whether the loss has negative curvature in the outputs, which the roots leave out."""
        if self._outputs or not self.values:
            return self.remainder.new_zeros((), dtype=torch.bool)
        return self._factored.is_indefinite

    def roots(self) -> list[Root]:
        return [output.root() for output in self._outputs] or [self._factored.root]

    def roots_and_residuals(self) -> tuple[list[Root], list[Tensor]]:
        roots, slopes = self.roots(), [output.slope() for output in self._outputs] or [self._factored.slope]
        return roots, list(map(Root.residual, roots, slopes))

    def parts(self) -> Tensor:
        """A number for each row of the outputs, such as a token, with that row's share of the gradient."""
        if not self.values:
            return wide(self.remainder.detach()).reshape(1)[:0]
        if self._outputs:
            pairs = [(output.rows(output.value), output.slope()) for output in self._outputs]
        else:
            slopes = derivatives([self.remainder], _leaves(self._used), [torch.ones_like(self.remainder)])
            each = [wide(value).reshape(-1, *(value.shape[-1:] or [1])) for value in self.values]
            pairs = [(rows, slope.reshape(rows.shape)) for rows, slope in zip(each, slopes, strict=True)]
        return torch.cat([(torch.where(slope == 0, 0, rows) * slope).sum(1) for rows, slope in pairs])

    def inner(self) -> list[Detached]:
        """What turns out to lie inside the model."""
        return _feeding(self.detacher.detached, self.detacher.detached) or self._nonlinear()

    def check(self) -> None:
        """Refuse what has no Gauss-Newton matrix."""
        for call in (each.call for each in self._nonlinear() if each.call):
            raise no_output(
                f"The loss does more with the result of {call.func.__name__} than scale and add it"
            )
        for output in self._outputs:
            output.check()
        if _feeding(self.detacher.detached, self._used):
            raise CurvatureError(
                "One output of the model is computed from another, or from a loss on it. Mark only the "
                'last ones with fgrad.curvature.output(...), or pass curvature="hessian".'
            )
        if self._are_marked and self.is_indefinite:
            raise CurvatureError(
                "The loss is not convex in the marked output, so its Gauss-Newton matrix is not positive. "
                'Mark another output, or pass curvature="hessian" or curvature="empirical_fisher".'
            )

    def _nonlinear(self) -> list[Detached]:
        """The calls in whose result the loss is not linear."""
        sources = [*_leaves(self.detacher.detached), *self._params]
        pairs = zip(self._used, self._weights, strict=False)
        return [each for each, weight in pairs if weight.requires_grad and _may_depend(weight, sources)]

    @functools.cached_property
    def _factored(self) -> Factored:
        return factored(self.remainder, self.values, _leaves(self._used), self._are_marked)


def _leaves(detached: Sequence[Detached]) -> tuple[Tensor, ...]:
    return tuple(each.leaf for each in detached)


def _values(detached: Sequence[Detached]) -> list[Tensor]:
    return [value for each in detached for value in each.outputs.values()]


def _feeding(sources: Sequence[Detached], targets: Sequence[Detached]) -> list[Detached]:
    """The sources from which an output of the targets is computed."""
    return list(itertools.compress(sources, reached(constant_grad, _values(targets), _leaves(sources))))


def _may_depend(tensor: Tensor, sources: Sequence[Tensor]) -> bool:
    """Asks plain autograd, since vmap refuses a derivative in what all examples share."""
    with _torch.Suspension(1), _torch.functions_unwatched():
        end, *starts = map(_torch.raw, (tensor, *sources))
        is_plain = all(t.requires_grad for t in (end, *starts))
        return not is_plain or any(reached(torch.autograd.grad, [end], starts))


class Splitter:
    """Splits one loss, example after example. Once the loss has marked an output, only marks count."""

    def __init__(self, training: Training, location: Location) -> None:
        self._loss = functools.partial(training.origin.objective.with_divisors, training.loss)
        self.location = location
        self.roles: Roles = set()

    def on(self, then: Callable[[Head], T]) -> Callable[..., T]:
        """`then(head)`, as a function with the loss's arguments."""
        return lambda params, *batch: self(params, batch, then)

    def __call__(
        self, params: Any, batch: Sequence[Any], then: Callable[[Head], T], checked: Sequence[Tensor] = ()
    ) -> T:
        """`then(head)`. With `checked`, the tensors that the parameters came from, it finds the roles."""
        detacher = Detacher(self.location, self.roles, checked)
        result = Intercepting(detacher).run(lambda: self._loss(params, *batch))
        if isinstance(result, Outcome):
            return self(params, batch, then, checked)
        if detacher.saw_mark and self.location is not Location.MARKS:
            self.location = Location.MARKS
            return self(params, batch, then, checked)
        is_searching = checked and self.location.is_searched
        with without_autocast():
            head = Head(detacher, *result, checked)
            if not (is_searching and (inner := head.inner())):
                self.roles.update(("output", each.site) for each in detacher.detached if is_searching)
                return then(head)
        self.roles.update(("inner", each.site) for each in inner)
        return self(params, batch, then, checked)
