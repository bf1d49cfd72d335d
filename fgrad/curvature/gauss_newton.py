"""The Gauss-Newton matrix."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fgrad import random
from fgrad.calls.watcher import running
from fgrad.curvature import roots
from fgrad.curvature.finding import find_outputs
from fgrad.curvature.losses import CurvatureError
from fgrad.curvature.operators import Columns, Hessian, SumOfSquares
from fgrad.curvature.outputs import Cut, Cutting
from fgrad.curvature.penalty import Penalty
from fgrad.curvature.products import first_that_works, hessian_of, jacobian_of
from fgrad.curvature.solvers import Multiply
from fgrad.curvature.survey import Outputs, not_smooth
from fgrad.data.gradients import Gradients
from fgrad.data.training import Batch, Training
from fgrad.errors import summary, tolerating, warn
from fgrad.per_example.leaf import add_up
from fgrad.transforms.batching import MapWatcher
from fgrad.tree.core import Tree
from fgrad.tree.display import counted

# A batch of examples that interact gives its columns in one go, if they have at most so many entries.
_MOST_DENSE = 2**24


class GaussNewton(SumOfSquares):
    _name = "ggn"

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._needs_check = self._is_verified = self._needs_columns = False

    @functools.cached_property
    def _outputs(self) -> Outputs:
        return find_outputs(self._training)

    @property
    def _cutting(self) -> Cutting:
        return self._outputs.cutting

    @property
    def _width(self) -> int:
        if not self._outputs.width:
            raise CurvatureError(
                "The loss has no curvature in the model's output, as with an L1 or hinge loss, so its "
                'Gauss-Newton matrix is zero. Pass curvature="empirical_fisher".'
            )
        return self._outputs.width

    def _title(self) -> str:
        # A repr must not start a pass, in which the other ranks would have to join.
        if "_outputs" not in vars(self) or not self._cutting.where.is_searched:
            return super()._title()
        part = ", positive part" if self._outputs.is_bent else ""
        return f"{super()._title()} (at {self._cutting.where.value}{part})"

    def _is_hessian(self) -> bool:
        """Whether the two agree, as for a generalised linear model."""
        vector, batch = self._space.noise(1), self._training.spread()
        agree = False
        with tolerating():
            want = Hessian(self._training)._of_batch(batch)(vector)
            error = (self._of_batch(batch)(vector) - want).norm()
            agree = bool(error <= torch.finfo(want.dtype).eps ** 0.6 * want.norm())
        return all(self._group.gather(agree))

    def _misses_the_hessian(self) -> bool:
        """Whether the model is linear, so that the negative part that is left out is all that differs."""

        def total(params: Tree, *batch: Any) -> Tensor:
            return self._cutting(params, batch, _uneven_sum)

        if not self._outputs.is_bent:
            return False
        is_linear = False
        with tolerating():
            product = hessian_of(total, self._training, self._training.spread())
            is_linear = not product(self._space.noise(1)).any()
        return all(self._group.gather(is_linear))

    @functools.cached_property
    def _penalty(self) -> Penalty:
        self._check_loss()
        try:
            return Penalty(self._space, hessian_of(self._rest, self._training, self._training.first()))
        except FloatingPointError:
            raise not_smooth(self._training) from None

    def _check_loss(self) -> None:
        _ = self._width

    def _of_batch(self, batch: Batch) -> Multiply:
        self._check_loss()
        if self._needs_columns:
            return self._by_columns(batch)

        def instead(error: Exception) -> Multiply:
            self._training.of_loss(batch)  # a gradient that fails too is the better error
            if not self._needs_columns:
                warn(
                    f"Gauss-Newton products take {counted(self._width, 'gradient')} of each example, which "
                    f"is right but slow, because second derivatives fail ({summary(error)})"
                )
            self._needs_columns = True
            return self._by_columns(batch)

        return first_that_works(lambda: self._by_second_derivatives(batch), instead)

    def _by_second_derivatives(self, batch: Batch) -> Multiply:
        product = hessian_of(self._quadratic, self._training, batch)

        def multiply(vectors: Tensor) -> Tensor:
            products = product(vectors)
            if self._needs_check and not self._is_verified:
                self._verify(batch)
            return products

        return multiply

    def _by_columns(self, batch: Batch) -> Multiply:
        """From first derivatives alone."""

        def multiply(vectors: Tensor) -> Tensor:
            columns = self._columns_of(batch, None, 0, False)
            total = add_up(u.weighted_sums(u.dot(vectors).T) for u in columns)
            return total + batch.examples.size * self._penalty.multiply(vectors)

        return multiply

    def _verify(self, batch: Batch) -> None:
        """A product differentiates each backward at a zero cotangent, where a custom one may have a kink."""
        training, vector = self._training, self._space.noise(1)
        key = random.key(0, device=self._space.device)

        def of_cut(cut: Cut, index: Tensor | None = None) -> Tensor:
            return roots.sample(cut.roots(), key)

        def quadratic(params: Tree, *args: Any) -> Tensor:
            entry = self._surrogate(of_cut, params, key, *args)
            return (entry - entry.detach()).square() / 2

        column = training.of_surrogate(functools.partial(self._surrogate, of_cut), batch)
        want = column.weighted_sums(column.dot(vector).T)
        tolerance = 0.25 if training.is_low_precision else torch.finfo(want.dtype).eps ** (1 / 3)
        if not (hessian_of(quadratic, training, batch)(vector) - want).norm() <= tolerance * want.norm():
            raise RuntimeError("a custom backward or a hook is not linear in the gradient near zero")
        self._is_verified = True

    def _columns_of(
        self, batch: Batch, columns: Columns, seed: int, keeps_factors: bool
    ) -> Iterator[Gradients]:
        width = self._width
        functions: list[Callable[[Cut, Tensor], Tensor]]
        if columns is None or (width <= columns if isinstance(columns, int) else width == 1):
            if not keeps_factors and (found := self._columns_at_once(batch)):
                yield from found
                return
            functions = [functools.partial(_column, number) for number in range(width)]
        elif isinstance(columns, int):
            keys = random.split(random.key(seed, device=self._space.device), columns)
            functions = [functools.partial(_sample, key, columns**-0.5) for key in keys]
        else:
            functions = [_along_residual]
        for function in functions:
            surrogate = functools.partial(self._surrogate, function)
            yield self._training.of_surrogate(surrogate, batch, keeps_factors)

    def _columns_at_once(self, batch: Batch) -> list[Gradients]:
        """Where a whole batch is one example, a pass for each column would factor its Hessian each time."""
        training, width, space = self._training, self._width, self._space
        if not training.origin.objective.depends_on_batches or width * max(space.size, width) > _MOST_DENSE:
            return []

        def entries(params: Tree, *args: Any) -> Tensor:
            return self._cutting(params, args, lambda cut: roots.columns(cut.roots(), width))

        with tolerating():  # the passes then give the columns, or the better error
            rows = jacobian_of(entries, training, batch)
            if rows.isfinite().all():
                return [Gradients.of_vectors(space, row[None], batch.start, training.noun) for row in rows]
        return []

    # Functions of one example

    def _surrogate(
        self, of_cut: Callable[[Cut, Tensor], Tensor], params: Tree, index: Tensor, *batch: Any
    ) -> Tensor:
        return self._cutting(
            params, batch, lambda cut: cut.rest.detach() if cut.is_empty else of_cut(cut, index)
        )

    def _rest(self, params: Tree, *batch: Any) -> Tensor:
        return self._cutting(params, batch, lambda cut: cut.rest)

    def _quadratic(self, params: Tree, *batch: Any) -> Tensor:
        value = self._cutting(
            params, batch, lambda cut: cut.rest if cut.is_empty else cut.rest + roots.quadratic(cut.roots())
        )
        # Outside vmap, nothing sees a Function whose `apply` was bound beforehand.
        watcher = running.watchers[-1]
        self._needs_check |= bool(watcher.backward_code) or not isinstance(watcher, MapWatcher)
        return value


def _uneven_sum(cut: Cut) -> Tensor:
    parts = [v.flatten() * torch.arange(1, v.numel() + 1, device=v.device).sin() for v in cut.values]
    return add_up([cut.rest.detach(), *(part.sum() for part in parts)])


def _column(number: int, cut: Cut, index: Tensor) -> Tensor:
    return roots.column(cut.roots(), number)


def _sample(key: Tensor, scale: float, cut: Cut, index: Tensor) -> Tensor:
    return scale * roots.sample(cut.roots(), random.fold_in(key, index))


def _along_residual(cut: Cut, index: Tensor) -> Tensor:
    return roots.along_residual(*cut.roots_and_residuals())
