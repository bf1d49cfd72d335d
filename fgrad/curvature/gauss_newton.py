"""The Gauss-Newton matrix."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor

from fgrad import random
from fgrad._core.interceptor import innermost_watcher
from fgrad._dataset.gradients import Gradients
from fgrad._dataset.passes import Batch
from fgrad._dataset.training import Training
from fgrad._factors.leaf import add_up
from fgrad.curvature.errors import CurvatureError
from fgrad.curvature.matrix import Hessian
from fgrad.curvature.outputs import roots
from fgrad.curvature.outputs.head import Head, Splitter
from fgrad.curvature.outputs.search import NARROW, find_outputs
from fgrad.curvature.outputs.validation import Outputs, not_smooth, widest
from fgrad.curvature.penalty import Penalty
from fgrad.curvature.products import first_that_works, hessian_of, jacobian_of
from fgrad.curvature.solvers import Multiply
from fgrad.curvature.squares import Columns, SumOfSquares
from fgrad.errors import summary, tolerating, unless_out_of_memory, warn
from fgrad.tree.core import Tree
from fgrad.tree.display import counted

# A batch of examples that interact gives its columns in one go, if they have at most so many entries.
_MOST_DENSE = 2**24


class GaussNewton(SumOfSquares):
    NAME = "ggn"
    _needs_check = _is_verified = _needs_columns = False

    @classmethod
    def checked(cls, training: Training) -> Self:
        # The check does not depend on the loss's scale, so its pass can also weigh the examples.
        objective = training.objective
        can_weigh = objective.can_wait(training) and not objective.is_one_call  # which spares that pass
        with objective.estimated(training) if can_weigh else contextlib.nullcontext():
            matrix = cls(training)
            matrix.check_loss()
        return matrix

    @functools.cached_property
    def _outputs(self) -> Outputs:
        return find_outputs(self.training)

    @property
    def _splitter(self) -> Splitter:
        return self._outputs.splitter

    @functools.cached_property
    def width(self) -> int:
        return widest(self.training, self._splitter) if self._outputs.is_partial else self.least_width

    @property
    def least_width(self) -> int:
        if not self._outputs.width:
            raise CurvatureError(
                "The loss has no curvature in the model's output, as with an L1 or hinge loss, so its "
                'Gauss-Newton matrix is zero. Pass curvature="empirical_fisher".'
            )
        return self._outputs.width

    def title(self) -> str:
        # A repr must not start a pass, in which the other ranks would have to join.
        if "_outputs" not in vars(self) or not self._splitter.location.is_searched:
            return super().title()
        part = ", positive part" if self._outputs.is_indefinite else ""
        return f"{super().title()} (at {self._splitter.location.value}{part})"

    @functools.cached_property
    def is_hessian(self) -> bool:
        """Whether the two agree on a few examples, as for a generalised linear model."""
        spread, vector, agree = self.training.spread(), self.space.noise(1), False

        def agrees(batch: Batch) -> bool:
            want = Hessian(self.training).of_batch(batch)(vector)
            error = self._by_second_derivatives(batch)(vector).sub_(want).norm()
            return bool(error <= torch.finfo(want.dtype).eps ** 0.6 * want.norm())

        with tolerating():  # one example shows a network for what it is
            agree = (self.least_width <= NARROW or agrees(spread.part(range(1)))) and agrees(spread)
        return all(self.training.group.gather(agree))

    def has_quick_products(self) -> bool:
        """Whether they can take second derivatives, and need no gradient for each column."""
        works = False
        with unless_out_of_memory(), tolerating():
            self._by_second_derivatives(self.training.first())(self.space.noise(1))
            works = True
        return all(self.training.group.gather(works))

    def misses_the_hessian(self) -> bool:
        """Whether the model is linear, so that the negative part that is left out is all that differs."""
        if not self._outputs.is_indefinite:
            return False
        is_linear, total = False, self._splitter.on(_uneven_sum)
        with tolerating():
            product = hessian_of(total, self.training, self.training.spread())
            is_linear = not product(self.space.noise(1)).any()
        return all(self.training.group.gather(is_linear))

    @functools.cached_property
    def penalty(self) -> Penalty:
        self.check_loss()
        if not self._outputs.has_penalty:
            return Penalty(self.space, None)
        remainder = self._splitter.on(lambda head: head.remainder)
        try:
            return Penalty(self.space, hessian_of(remainder, self.training, self.training.first()))
        except FloatingPointError:
            raise not_smooth(self.training) from None

    def check_loss(self) -> None:
        _ = self.least_width

    def _by_second_derivatives(self, batch: Batch) -> Multiply:
        product = hessian_of(self._quadratic, self.training, batch)

        def multiply(vectors: Tensor) -> Tensor:
            products = product(vectors)
            if self._needs_check and not self._is_verified:
                self._verify(batch)
            return products

        return multiply

    def of_batch(self, batch: Batch) -> Multiply:
        self.check_loss()

        def by_columns(vectors: Tensor) -> Tensor:
            total = add_up(self._through(self.columns_of(batch, None), vectors))
            return total + batch.examples.size * self.penalty.multiply(vectors)

        def instead(error: Exception) -> Multiply:
            self.training.of_loss(batch)  # a gradient that fails too is the better error
            if not self._needs_columns:
                warn(
                    f"Gauss-Newton products take {counted(self.width, 'gradient')} of each example, which "
                    f"is right but slow, because second derivatives fail ({summary(error)})"
                )
            self._needs_columns = True
            return by_columns

        if self._needs_columns:
            return by_columns
        return first_that_works(functools.partial(self._by_second_derivatives, batch), instead)

    def _verify(self, batch: Batch) -> None:
        """A product differentiates each backward at a zero cotangent, where a custom one may have a kink."""
        training, vector = self.training, self.space.noise(1)
        sampled = self._surrogate(_sample, _keys(0, 1, self.space.device)[0], 1.0)

        def quadratic(params: Tree, *args: Any) -> Tensor:
            entry = sampled(params, index, *args)
            return (entry - entry.detach()).square() / 2

        index = torch.zeros(1, dtype=torch.int64, device=self.space.device)
        column = training.of_surrogate(lambda params, _, *args: sampled(params, index, *args), batch)
        [want] = self._through([column], vector)
        tolerance = 0.25 if training.is_low_precision else torch.finfo(want.dtype).eps ** (1 / 3)
        if not (hessian_of(quadratic, training, batch)(vector) - want).norm() <= tolerance * want.norm():
            raise RuntimeError("a custom backward or a hook is not linear in the gradient near zero")
        self._is_verified = True

    def columns_of(
        self, batch: Batch, columns: Columns, seed: int = 0, keeps_factors: bool = False
    ) -> Iterator[Gradients]:
        most = math.inf if columns is None else columns if isinstance(columns, int) else 1
        if self.least_width <= most and self.width <= most:
            if not keeps_factors and (found := self._columns_at_once(batch)):
                yield from found
                return
            surrogates = [self._surrogate(_column, number) for number in range(self.width)]
        elif isinstance(columns, int):
            keys = _keys(seed, columns, self.space.device)
            surrogates = [self._surrogate(_sample, key, columns**-0.5) for key in keys]
        else:
            surrogates = [self._surrogate(_along_residual)]
        for surrogate in surrogates:
            yield self.training.of_surrogate(surrogate, batch, keeps_factors)

    def _columns_at_once(self, batch: Batch) -> list[Gradients]:
        """Where a whole batch is one example, a pass for each column would factor its Hessian each time."""
        training, width, space = self.training, self.width, self.space
        if not training.origin.objective.depends_on_batches or width * max(space.size, width) > _MOST_DENSE:
            return []
        entries = self._splitter.on(lambda head: roots.columns(head.roots(), width))
        with tolerating():  # the passes then give the columns, or the better error
            rows = jacobian_of(entries, training, batch)
            if rows.isfinite().all():
                return [Gradients.of_vectors(space, row[None], batch.start, training.noun) for row in rows]
        return []

    def _surrogate(self, entry: Callable[..., Tensor], *settings: Any) -> Callable[..., Tensor]:
        """Its gradient is a column. It is equal for equal settings, so that other batches can replay it."""
        return functools.partial(_surrogate, self._splitter, functools.partial(entry, *settings))

    def _quadratic(self, params: Tree, *batch: Any) -> Tensor:
        def of_head(head: Head) -> Tensor:
            return head.remainder + roots.quadratic(head.roots()) if head.values else head.remainder

        value, watcher = self._splitter(params, batch, of_head), innermost_watcher()
        # Outside vmap, nothing sees a Function whose `apply` was bound beforehand.
        self._needs_check |= bool(watcher.backward_code) or not watcher.is_mapped(value)
        return value


# Functions of one example


def _surrogate(
    splitter: Splitter, entry: Callable[[Head, Tensor], Tensor], params: Tree, index: Tensor, *batch: Any
) -> Tensor:
    return splitter(
        params, batch, lambda head: entry(head, index) if head.values else head.remainder.detach()
    )


def _uneven_sum(head: Head) -> Tensor:
    parts = [v.flatten() * torch.arange(1, v.numel() + 1, device=v.device).sin() for v in head.values]
    return add_up([head.remainder.detach(), *(part.sum() for part in parts)])


def _column(number: int, head: Head, index: Tensor) -> Tensor:
    return roots.column(head.roots(), number)


@functools.lru_cache(8)
def _keys(seed: int, count: int, device: torch.device) -> list[Tensor]:
    return list(random.split(random.key(seed, device=device), count))


def _sample(key: Tensor, scale: float, head: Head, index: Tensor) -> Tensor:
    return scale * roots.sample(head.roots(), random.fold_in(key, index))


def _along_residual(head: Head, index: Tensor) -> Tensor:
    return roots.along_residual(*head.roots_and_residuals())
