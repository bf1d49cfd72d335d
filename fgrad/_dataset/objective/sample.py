"""Checking a structure on one real batch."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgrad._core.indices import Indices
from fgrad._core.interceptor import Interceptor
from fgrad._core.results import Loss, split_loss
from fgrad._core.trees import map_tensor_leaves
from fgrad._core.watcher import ModelCall
from fgrad._dataset.objective.coverage import Covering
from fgrad._dataset.objective.guesses import Guess
from fgrad._dataset.objective.slope import norm
from fgrad._dataset.objective.structure import Coupled, Mean, Structure, Sum, Weighted
from fgrad._dataset.objective.terms import Terms
from fgrad._dataset.removal import Removal
from fgrad._objects.generators import GeneratorStates, nearby
from fgrad.errors import tolerating
from fgrad.per_example.engine import GradientPass
from fgrad.per_example.examples import Examples
from fgrad.per_example.values import batch_value, per_example_values
from fgrad.transforms.grad import MarkedCall
from fgrad.transforms.linear import pull_back
from fgrad.tree.core import Tree


class Tolerance(NamedTuple):
    value: float
    gradient: float


LOW, SINGLE, DOUBLE = Tolerance(0.05, 0.1), Tolerance(1e-3, 0.03), Tolerance(1e-5, 1e-4)


class Sample:
    """One batch. Models that have a key run in eval mode, since their draws depend on a batch's shape.

    With `runs_models_once`, an example alone gets its rows of their outputs. That gives no gradients.
    """

    def __init__(
        self,
        loss: Loss,
        params: MarkedCall,
        examples: Examples,
        tolerance: Tolerance,
        runs_models_once: bool = False,
    ) -> None:
        self._loss, self._params, (self._tolerance, self._of_gradients) = loss, params, tolerance
        self.examples, self.rows = examples, _rows(examples)
        self.whole, run = covered(loss, params, examples)
        self.coverage, self.is_finite = run.coverage, bool(self.whole.isfinite())
        self.one_call = run.one_call
        if runs_models_once and run.outputs:
            self._loss = functools.partial(_with_outputs, loss, run.outputs)
            self.examples = examples.led_by(torch.arange(examples.size, device=params.marked[0].device))

    @functools.cached_property
    def _own(self) -> Any:
        """Each example's loss alone, or None if the loss needs several."""
        with tolerating():
            return self._of_each(self._value)
        return None

    @property
    def can_tell(self) -> bool:
        return self.is_finite and not (self._is_constant and self._is_plain(Mean()))

    @property
    def _is_constant(self) -> bool:
        return self._own is None or not self._own.isfinite().any() or self.are_alike(self._own)

    def is_evidently(self, structure: Structure) -> bool:
        """Whether only a model is left that could mix the examples, whichever way the batch took in it."""
        if not ((call := self.one_call) and call.is_in_model):
            return False
        if isinstance(structure, Weighted):
            return structure.is_one_mean and call.site in structure.terms.sites
        return isinstance(structure, Mean) and call.is_by_example

    def follows(self, structure: Structure) -> bool:
        if isinstance(structure, Coupled):
            return True
        return self.rests(structure.terms if isinstance(structure, Weighted) else structure) is not None

    def _is_plain(self, kind: Mean | Sum) -> bool:
        if (own := self._own) is None:
            return False
        if isinstance(kind, Sum):
            return self._is_whole(own * len(own))
        # A loss for one example may read just the first.
        return self._is_whole(own) or self._is_whole(own[:1])

    def rests(self, guess: Guess, with_gradient: bool = False) -> Tensor | None:
        """Each example's loss without the guessed terms, or None if they do not add up to the whole."""
        with tolerating():
            if isinstance(guess, Terms):
                rests, of_example = self._parts(guess)
                holds = self._is_whole(self._of_each(of_example))
            else:
                rests, of_example, holds = torch.zeros(len(self.rows)), self._value, self._is_plain(guess)
            if holds and (not with_gradient or self._has_gradient(guess, of_example)):
                return rests
        return None

    def _has_gradient(self, guess: Guess, function: Loss) -> bool:
        """True also if that cannot be told."""
        size, marked, is_same = self.examples.size, self._params.marked, True
        with tolerating(), torch.enable_grad():
            values, _, pull = pull_back(
                lambda leaves: (per_example_values(function, self._params, leaves, self.examples), None),
                marked,
                [],
            )
            whole = GradientPass(self._value, self._params).ordinary(self.examples, self.rows)[1]
            weights = torch.full_like(values, (len(self.rows) if isinstance(guess, Sum) else 1) / size)
            signs = 1 - 2 * (torch.arange(size, device=values.device) % 2)
            # At a minimum the examples' gradients cancel, so their spread sets the scale too.
            scale = norm(whole) + norm(pull([weights * signs]))
            ways = [weights, torch.eye(size).to(values)[0]] if isinstance(guess, Mean) else [weights]
            errors = (
                [a if b is None else a - b for a, b in zip(whole, pull([way]), strict=True)] for way in ways
            )
            is_same = any(not norm(error) > self._of_gradients * scale for error in errors)
        return is_same

    def _parts(self, terms: Terms) -> tuple[Tensor, Loss]:
        """Each example's loss without the terms, and a loss of one example whose mean should be the whole."""
        size, like = len(self.rows), self._params.marked[0].real
        zeros = like.new_zeros(terms.count, dtype=torch.promote_types(like.dtype, torch.float32))
        rests, counts = self._of_each(
            lambda *args: terms.run(self._loss, args, zeros, 0, without_draws=True)[:2]
        )
        means = counts.mean(0).to(zeros)
        factors = torch.where(means == 0, 0, 1 / means)

        def of_example(*args: Any) -> Tensor:
            value = terms.run(self._loss, args, factors, size, empty=means == 0, without_draws=True).loss
            return value / size if terms.is_divided else value

        return rests, of_example

    def are_alike(self, values: Tensor) -> bool:
        return not values.max() - values.min() > 0.01 * self._tolerance * (
            values.abs().max() + self.whole.abs()
        )

    def coupling(self) -> Coupled:
        coupled = Coupled((), self._is_constant and self.examples.size > 1)
        if self.examples.size == 1:
            return coupled
        with tolerating():
            removal = Removal(self._loss, self._params, self.examples, range(2**30), without_draws=True)
            reused = removal.independent_calls(max(self._tolerance, 1e-4))
            coupled = dataclasses.replace(coupled, reused=tuple(reused))
        return coupled

    def refuse_draws(self) -> None:
        generators = GeneratorStates(nearby([self._loss]))  # after a first run, as an import moves them too
        run = functools.partial(covered, self._loss, self._params, self.examples, self.rows[:2])
        value = run()[0]
        if not (name := generators.drawn_from()):
            return
        # With equal values, it was another thread that drew.
        if not torch.allclose(value, run()[0], equal_nan=True):
            raise ValueError(
                f"The loss draws from {name}, so each pass would score another loss. Turn that off, or draw "
                "with fgrad.random from a key that is part of each example."
            )

    def _is_whole(self, values: Tensor) -> bool:
        """Whether their mean is the loss of the batch."""
        return bool((values.mean() - self.whole).abs() <= self._tolerance * (values.abs().mean() + 1e-3))

    def _value(self, *args: Any) -> Tensor:
        return Interceptor(without_draws=True).around(lambda: split_loss(self._loss(*args), False)[0])

    def _of_each(self, function: Callable[..., Any]) -> Any:
        with torch.enable_grad():
            found = per_example_values(function, self._params, self._params.marked, self.examples)
        return map_tensor_leaves(lambda values: values.detach().cpu().double()[list(self.rows)], found)


class _Recalling(Interceptor):
    """Gives each call of a model these rows of what it gave for the whole batch."""

    def __init__(self, outputs: list[Tree], rows: Tensor) -> None:
        self._outputs, self._rows = iter(outputs), rows

    def call_model(self, call: ModelCall) -> Any:
        return map_tensor_leaves(lambda tensor: tensor[self._rows], next(self._outputs))


def _with_outputs(loss: Loss, outputs: list[Tree], params: Tree, rows: Tensor, *batch: Any) -> Tensor:
    return _Recalling(outputs, rows).around(lambda: loss(params, *batch))


def covered(
    loss: Loss, params: MarkedCall, examples: Examples, rows: Indices | None = None
) -> tuple[Tensor, Covering]:
    """The loss of a batch, and the way that it takes."""
    runs, rows = list[Covering](), rows or _rows(examples)

    def run(*args: Any) -> Tensor:
        runs.append(Covering(args[1:], len(rows)))
        return runs[-1].finish(runs[-1].around(lambda: split_loss(loss(*args), False)[0]))

    with torch.enable_grad():  # the loss may differentiate by itself
        value = batch_value(run, params, params.marked, examples, rows)
    return value.detach().cpu().double(), runs[-1]


def _rows(examples: Examples) -> Indices:
    """One example is not a batch, but it can stand beside itself."""
    return range(examples.size) if examples.size > 1 else [0, 0]
