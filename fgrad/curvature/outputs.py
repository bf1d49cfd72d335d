"""Cutting a loss in two at the model's outputs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fgrad import _torch
from fgrad.calls.watcher import Outcome, Plan, until_done
from fgrad.curvature.cutter import Chosen, Cutter, Passed, Where, reached
from fgrad.curvature.losses import CurvatureError, Output, derivatives, no_output
from fgrad.curvature.marked import Factored, factored
from fgrad.curvature.roots import Root
from fgrad.per_example.terms import wide
from fgrad.transforms.batching.backward import constant_grad
from fgrad.transforms.reverse import split_loss, without_autocast

T = TypeVar("T")


class Cut:
    """One example's loss. `rest` is its value with the outputs held constant.

    With `checked`, the tensors that the parameters came from, it refuses what has no Gauss-Newton matrix.
    """

    def __init__(self, cutter: Cutter, rest: Tensor, checked: Sequence[Tensor]) -> None:
        self.rest, self._is_checked = rest, bool(checked)
        self._named = [(mark.value, mark.leaf) for mark in cutter.marks]
        self._are_marked = cutter.where is Where.MARKS
        if self._named and not self._are_marked:  # a model also returns what the loss does not use
            leaves = [leaf for _, leaf in self._named]
            are_used = reached(constant_grad, [rest], leaves) if rest.requires_grad else []
            self._named = list(itertools.compress(self._named, are_used))
        self._outputs: list[Output] = []
        if cutter.calls and rest.requires_grad:
            probes = tuple(call.probe for call in cutter.calls)
            weights = constant_grad(
                (rest,), probes, retain_graph=True, create_graph=self._is_checked, allow_unused=True
            )
            self._outputs = [
                call.kind(call.func, call.arguments, name, value, weight)
                for call, weight in zip(cutter.calls, weights, strict=True)
                if weight is not None  # as for a loss that is only logged
                for name, value in call.outputs.items()
            ]
        if checked:
            self._check([call.probe for call in cutter.calls] + [leaf for _, leaf in self._named], checked)

    @property
    def is_empty(self) -> bool:
        return not (self._outputs or self._named)

    @property
    def values(self) -> list[Tensor]:
        return [output.value for output in self._outputs] + [value for value, _ in self._named]

    @property
    def is_bent(self) -> Tensor:
        """Whether the loss has negative curvature in the outputs, which the roots leave out."""
        return self._factored.is_bent if self._named else self.rest.new_zeros((), dtype=torch.bool)

    def roots(self) -> list[Root]:
        return [self._factored.root] if self._named else [output.root() for output in self._outputs]

    def roots_and_residuals(self) -> tuple[list[Root], list[Tensor]]:
        roots = self.roots()
        slopes = [self._factored.slope] if self._named else [output.slope() for output in self._outputs]
        return roots, list(map(Root.residual, roots, slopes))

    def parts(self) -> Tensor:
        """A number for each row of the outputs, such as a token, with that row's share of the gradient."""
        if self.is_empty:
            return wide(self.rest.detach()).reshape(1)[:0]
        if self._named:
            pairs = [
                (wide(value).reshape(-1, *(value.shape[-1:] or [1])), slope)
                for (value, _), slope in zip(self._named, self._named_slopes(), strict=True)
            ]
        else:
            pairs = [(output.rows(output.value), output.slope()) for output in self._outputs]
        slopes = [slope.reshape(rows.shape) for rows, slope in pairs]
        return torch.cat(
            [(torch.where(s == 0, 0, rows) * s).sum(1) for (rows, _), s in zip(pairs, slopes, strict=True)]
        )

    def _check(self, leaves: Sequence[Tensor], params: Sequence[Tensor]) -> None:
        for output in self._outputs:
            if output.weight.requires_grad and _may_depend(output.weight, [*leaves, *params]):
                raise no_output(
                    f"The loss does more with the result of {output.func.__name__} than scale and add it"
                )
            output.check()
        for value in self.values:
            if any(reached(constant_grad, [value], leaves)):
                raise CurvatureError(
                    "One output of the model is computed from another, or from a loss on it. Mark only the "
                    'last ones with fgrad.curvature.output(...), or pass curvature="hessian".'
                )

    def _named_slopes(self) -> list[Tensor]:
        return derivatives([self.rest], [leaf for _, leaf in self._named], [torch.ones_like(self.rest)])

    @functools.cached_property
    def _factored(self) -> Factored:
        values, leaves = zip(*self._named, strict=True)
        found = factored(self.rest, values, leaves, self._are_marked)
        if self._is_checked and self._are_marked and found.is_bent:
            raise CurvatureError(
                "The loss is not convex in the marked output, so its Gauss-Newton matrix is not positive. "
                'Mark another output, or pass curvature="hessian" or curvature="empirical_fisher".'
            )
        return found


def _inner_sites(cutter: Cutter, rest: Tensor, params: Sequence[Tensor]) -> list[Hashable]:
    """Of the cuts from which another is computed, and of the calls in whose result the loss is not linear."""
    probes = [call.probe for call in cutter.calls]
    leaves = probes + [mark.leaf for mark in cutter.marks]
    sites = [call.site for call in cutter.calls] + [mark.site for mark in cutter.marks]
    values = [value for call in cutter.calls for value in call.outputs.values()]
    values += [mark.value for mark in cutter.marks]
    inner = list(itertools.compress(sites, reached(constant_grad, values, leaves))) if values else []
    if inner or not (probes and rest.requires_grad):
        return inner
    weights = constant_grad((rest,), tuple(probes), retain_graph=True, create_graph=True, allow_unused=True)
    return [
        site
        for site, weight in zip(sites, weights, strict=True)
        if weight is not None and weight.requires_grad and _may_depend(weight, [*leaves, *params])
    ]


def _may_depend(tensor: Tensor, sources: Sequence[Tensor]) -> bool:
    """Asks plain autograd, since vmap refuses a derivative in what all examples share."""
    with _torch.Suspension(1), _torch.functions_unwatched():
        end, *starts = map(_torch.raw, (tensor, *sources))
        is_plain = all(t.requires_grad for t in (end, *starts))
        return not is_plain or any(reached(torch.autograd.grad, [end], starts))


Lessons = tuple[Where, frozenset[Hashable]]


class Cutting:
    """Cuts one loss, example after example. Once the loss has marked an output, only marks count."""

    def __init__(self, loss: Callable[..., Any], where: Where) -> None:
        self._loss, self.where = loss, where
        self._plan: Plan = set()

    @property
    def passed_a_transform(self) -> bool:
        return any(isinstance(need, Passed) and need.why == "transformed" for need in self._plan)

    @property
    def lessons(self) -> Lessons:
        """Changes when an example has shown something that changes how earlier ones are cut."""
        return self.where, frozenset(self._plan)

    def learn(self, lessons: Lessons) -> None:
        self.where = Where.MARKS if lessons[0] is Where.MARKS else self.where
        self._plan |= lessons[1]

    def __call__(
        self, params: Any, batch: Sequence[Any], then: Callable[[Cut], T], checked: Sequence[Tensor] = ()
    ) -> T:
        cutter, rest = self.run(params, batch, checked)
        with without_autocast():
            return then(Cut(cutter, rest, checked))

    def run(self, params: Any, batch: Sequence[Any], checked: Sequence[Tensor]) -> tuple[Cutter, Tensor]:
        cutter, rest = until_done(self._plan, functools.partial(self._attempt, params, batch, checked))
        if cutter.saw_name and self.where is not Where.MARKS:
            self.where = Where.MARKS
            return self.run(params, batch, checked)
        if checked and self.where.is_searched:
            if inner := _inner_sites(cutter, rest, checked):
                self._plan.update(Passed("inner", site) for site in inner)
                return self.run(params, batch, checked)
            self._plan.update(Chosen(call.site) for call in cutter.calls)
            self._plan.update(Chosen(mark.site) for mark in cutter.marks)
        return cutter, rest

    def _attempt(
        self, params: Any, batch: Sequence[Any], checked: Sequence[Tensor]
    ) -> tuple[Cutter, Tensor] | Outcome:
        cutter = Cutter(self.where, self._plan, checked)
        rest = cutter.run(lambda: split_loss(self._loss(params, *batch), False)[0])
        return rest if isinstance(rest, Outcome) else (cutter, rest)
