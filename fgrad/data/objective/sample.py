"""Checking a structure on one real batch."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgrad.calls.watcher import Wrapper
from fgrad.data.objective.removal import Removal
from fgrad.data.objective.structure import Coupled, Mean, Structure, Sum, Weighted
from fgrad.data.objective.terms import Loss, Terms
from fgrad.errors import tolerating
from fgrad.per_example.examples import Examples
from fgrad.per_example.terms import wide
from fgrad.per_example.values import batch_value, per_example_values
from fgrad.transforms.axes import Indices
from fgrad.transforms.generators import Generators, nearby
from fgrad.transforms.grad import MarkedCall
from fgrad.transforms.linear import pull_back
from fgrad.transforms.reverse import differentiate, map_tensor_leaves, split_loss


class Tolerance(NamedTuple):
    value: float
    gradient: float


LOW, SINGLE, DOUBLE = Tolerance(0.05, 0.1), Tolerance(1e-3, 0.03), Tolerance(1e-5, 1e-4)


class Sample:
    """One batch. Models that have a key run in eval mode, since their draws depend on a batch's shape."""

    def __init__(self, loss: Loss, params: MarkedCall, examples: Examples, tolerance: Tolerance) -> None:
        self._loss, self._params, (self._tolerance, self._of_gradients) = loss, params, tolerance
        self.examples = examples
        # One example is not a batch, but it can stand beside itself.
        self.rows: Indices = range(examples.size) if examples.size > 1 else [0, 0]
        generators = Generators(nearby([loss]))
        self.whole = self._of_batch(self.rows)
        self._may_draw = bool(generators.drawn_from())
        self._own: Tensor | None = None
        with tolerating():  # the loss may need several examples
            self._own = self._of_each(self._value)

    @property
    def can_tell(self) -> bool:
        return bool(self.whole.isfinite()) and not (self._is_constant and self.is_plain(Mean()))

    @property
    def _is_constant(self) -> bool:
        return self._own is None or not self._own.isfinite().any() or self.are_alike(self._own)

    def follows(self, structure: Structure) -> bool:
        if isinstance(structure, Weighted):
            return self.rests(structure.terms) is not None
        return isinstance(structure, Coupled) or self.is_plain(structure)

    def is_plain(self, kind: Mean | Sum) -> bool:
        if (own := self._own) is None:
            return False
        if isinstance(kind, Sum):
            return self._is_whole(own * len(own))
        # A loss for one example may read just the first.
        return self._is_whole(own) or self._is_whole(own[:1])

    def rests(self, terms: Terms) -> Tensor | None:
        """Each example's loss without the terms, or None if they do not add up to the whole."""
        with tolerating():
            rests, of_example = self._parts(terms)
            if self._is_whole(self._of_each(of_example)):
                return rests
        return None

    def has_gradient(self, guess: Mean | Sum | Terms) -> bool:
        """True also if that cannot be told."""
        size, marked, is_same = self.examples.size, self._params.marked, True
        with tolerating(), torch.enable_grad():
            function = self._parts(guess)[1] if isinstance(guess, Terms) else self._value
            values, _, pull = pull_back(
                lambda leaves: (per_example_values(function, self._params, leaves, self.examples), None),
                marked,
                [],
            )
            whole = differentiate(
                lambda leaves: (
                    batch_value(self._value, self._params, leaves, self.examples, self.rows),
                    None,
                ),
                marked,
                [],
            )[2]
            weights = torch.full_like(values, (len(self.rows) if isinstance(guess, Sum) else 1) / size)
            signs = 1 - 2 * (torch.arange(size, device=values.device) % 2)
            # At a minimum the examples' gradients cancel, so their spread sets the scale too.
            scale = _distance(whole, [None] * len(marked)) + _distance(
                pull([weights * signs]), [None] * len(marked)
            )
            ways = [weights, torch.eye(size).to(values)[0]] if isinstance(guess, Mean) else [weights]
            is_same = any(not _distance(pull([way]), whole) > self._of_gradients * scale for way in ways)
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
        if not self._may_draw:
            return
        generators = Generators(nearby([self._loss]))  # an import moves them too, but only once
        value = self._of_batch(self.rows[:2])
        if not (name := generators.drawn_from()):
            return
        # With equal values, it was another thread that drew.
        if not torch.allclose(value, self._of_batch(self.rows[:2]), equal_nan=True):
            raise ValueError(
                f"The loss draws from {name}, so each pass would score another loss. Turn that off, or draw "
                "with fgrad.random from a key that is part of each example."
            )

    def _is_whole(self, values: Tensor) -> bool:
        """Whether their mean is the loss of the batch."""
        return bool((values.mean() - self.whole).abs() <= self._tolerance * (values.abs().mean() + 1e-3))

    def _value(self, *args: Any) -> Tensor:
        return Wrapper(without_draws=True).around(lambda: split_loss(self._loss(*args), False)[0])

    def _of_batch(self, rows: Indices) -> Tensor:
        with torch.enable_grad():  # the loss may differentiate by itself
            value: Tensor = batch_value(self._value, self._params, self._params.marked, self.examples, rows)
        return value.detach().cpu().double()

    def _of_each(self, function: Callable[..., Any]) -> Any:
        with torch.enable_grad():
            found = per_example_values(function, self._params, self._params.marked, self.examples)
        return map_tensor_leaves(lambda values: values.detach().cpu().double()[list(self.rows)], found)


def _distance(first: Sequence[Tensor | None], second: Sequence[Tensor | None]) -> float:
    pairs = ([0 if g is None else wide(g.detach()) for g in pair] for pair in zip(first, second, strict=True))
    return math.hypot(*(float(torch.as_tensor(a - b).abs().float().norm()) for a, b in pairs))
