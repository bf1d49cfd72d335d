"""One step of training, with a weight for each example, and its derivative."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Any

import torch
from torch import Tensor

from fgrad import tree
from fgrad._batching.batch import Axes
from fgrad._core.results import Loss, split_loss
from fgrad._core.trees import floating_leaves, has_gradient, map_tensor_leaves, tensor_leaves
from fgrad._dataset.collated import Collated
from fgrad._dataset.objective.gates import Gates
from fgrad._dataset.objective.slope import check_slope
from fgrad._dataset.objective.structure import Coupled, Structure, Sum, Weighted
from fgrad._dataset.objective.terms import Terms
from fgrad._dataset.reading import as_examples
from fgrad._dataset.removal import Removal
from fgrad._torch.devices import autocast_settings
from fgrad.influence.twice import twice_differentiable
from fgrad.optim import GradientTransformation, apply_updates
from fgrad.optim.smoothing import Floor
from fgrad.per_example.examples import Examples
from fgrad.per_example.values import per_example_values
from fgrad.transforms.grad import MarkedCall, grad
from fgrad.transforms.linear import vjp
from fgrad.transforms.vmap import vmap
from fgrad.tree.core import Tree

State = tuple[Tree, Any]  # the parameters and the optimizer's state
Inputs = tuple[Any, ...] | Collated  # the loss's arguments, which jit can take, if they can be sliced
Adjoint = list[Tensor]  # for each floating tensor of a state, the derivatives of some queries by it, stacked


class Step:
    """One training step, and its derivative. Both are pure, so they can be compiled."""

    def __init__(
        self, loss: Loss, optimizer: GradientTransformation, in_axes: Axes, structure: Structure
    ) -> None:
        self.loss, self.optimizer, self.in_axes, self.structure = loss, optimizer, in_axes, structure
        self.detaches = False

    def examples(self, batch: Inputs) -> Examples:
        return as_examples(batch, self.in_axes)

    def forward(
        self,
        state: State,
        batch: Inputs,
        keys: Tensor | None,
        weights: Any = None,
        gates: Gates | None = None,
    ) -> tuple[State, Tensor]:
        """The next state, and a number for each example, whose mean is the loss.

        `weights` has one for each example. If examples interact, it is zeros to add to the gradient instead.
        """
        params, moments = state
        loss = self.loss if gates is None else functools.partial(gates.around, self.loss)

        def objective(*args: Any) -> tuple[Tensor, Tensor]:
            run = functools.partial(self._objective, loss, *args)
            # Outside the map over examples, so that a kernel still gets all of them at once.
            return run() if weights is None else twice_differentiable(run)

        grads, losses = grad(objective, has_aux=True)(params, batch, keys, weights)
        if weights is not None and isinstance(self.structure, Coupled):
            grads = tree.add(grads, MarkedCall((grads,), {}).like_marked(weights))
        updates, moments = self.optimizer.update(grads, moments, params)
        return (apply_updates(params, updates), moments), losses

    def backward(
        self,
        state: State,
        batch: Inputs,
        keys: Tensor | None,
        group: list[Adjoint],
        floors: dict[str, Floor],
        track_data: bool,
    ) -> tuple[list[Adjoint], list[Any], Tensor]:
        """The adjoints before the step, each chunk's derivatives by the weights, and the losses.

        `floors` smooth the optimizer. They go by the paths in its state.
        """
        gates = Gates() if self.detaches else None
        if track_data:
            # Only then does torch multiply the data with a stack of adjoints in one product, not in one for
            # each query, which takes three times as long. No gradient by the data is computed.
            batch = tree.map(lambda x: x.detach().requires_grad_() if has_gradient(x) else x, batch)

        def advance(floats: list[Tensor], weights: Any) -> tuple[list[Tensor], Tensor]:
            remaining = iter(floats)
            before = tree.map(lambda leaf: next(remaining) if has_gradient(leaf) else leaf, state)
            for path, leaf in zip(tree.paths(before[1]), tree.leaves(before[1]), strict=True):
                if path in floors:
                    floors[path].put_under(leaf)
            after, losses = self.forward(before, batch, keys, weights, gates)
            return floating_leaves(after), losses

        floats = floating_leaves(state)
        dtype = torch.promote_types(floats[0].dtype.to_real(), torch.float32)
        weights: Any = floats[0].new_ones(self.examples(batch).size, dtype=dtype)
        if isinstance(self.structure, Coupled):
            weights = list(map(torch.zeros_like, floating_leaves(state[0])))
        _, pullback, losses = vjp(advance, floats, weights, has_aux=True)
        if gates:  # the step's gradient has been taken, and what is detached does depend on the state
            gates.is_open = True
        adjoints, slopes = zip(*map(vmap(pullback), group), strict=True)
        return list(adjoints), list(slopes), losses

    def by_example(self, params: Tree, batch: Inputs, keys: Tensor | None, slopes: list[Any]) -> Tensor:
        """(Q, B), from what `backward` gave."""
        if not isinstance(self.structure, Coupled):
            return torch.cat(slopes)

        def loss(*args: Any) -> Tensor:  # queries are pushed forward by the derivative of a backward
            return twice_differentiable(lambda: self._of_batch(self.loss, keys, *args))

        examples = self.examples(batch)
        removal = Removal(loss, MarkedCall((params,), {}), examples, self.structure.reused)
        return removal.dot(list(map(torch.cat, zip(*slopes, strict=True))), range(examples.size)).real.T

    def check_slope(self, params: Tree, batch: Inputs, keys: Tensor | None) -> None:
        """Also finds whether the loss detaches anything."""
        call = MarkedCall((params,), {})

        def value(leaves: list[Tensor], gates: Gates) -> Tensor:
            loss = functools.partial(gates.around, self.loss)
            found = self._objective(loss, call.like_marked(leaves), batch, keys, None)[0]
            self.detaches |= gates.is_used
            return found

        is_precise = not autocast_settings() and all(tensor.itemsize >= 4 for tensor in call.marked)
        check_slope(
            value, call.marked, is_precise, True, "Keep such values in torch, and hold them by detach()."
        )

    def activation_bytes(self, params: Tree, batch: Inputs, keys: Tensor | None) -> int:
        """About what autograd keeps for a batch, besides the parameters and the data."""
        shared = {tensor.untyped_storage().data_ptr() for tensor in tensor_leaves(params)}
        sizes = []

        def count(saved: Tensor) -> Tensor:
            if saved.requires_grad and saved.untyped_storage().data_ptr() not in shared:
                sizes.append(saved.nbytes)
            return saved.detach()

        def watched(params: Tree, *example: Any) -> Tensor:
            with torch.autograd.graph.saved_tensors_hooks(count, lambda saved: saved):
                return self.loss(params, *example)

        examples = self.examples(batch)
        few = (
            examples if isinstance(self.structure, Coupled) else examples.part([0])
        )  # batch norm refuses one
        with contextlib.suppress(RuntimeError):  # transforms inside the loss refuse such hooks
            grad(watched)(params, *few.whole(), *([] if keys is None else [keys[0]]))
        return sum(sizes) * examples.size // few.size

    def _objective(
        self, loss: Loss, params: Tree, batch: Inputs, keys: Tensor | None, weights: Any
    ) -> tuple[Tensor, Tensor]:
        structure = self.structure
        if isinstance(structure, Coupled) or (
            isinstance(structure, Weighted) and weights is None and keys is None
        ):
            value = self._of_batch(
                loss, keys, params, *(batch.whole() if isinstance(batch, Collated) else batch)
            )
            # A mean over no labels is NaN, but has a gradient of zero, with which training goes on.
            shown = (
                value.detach() if isinstance(structure, Coupled) else value.detach().nan_to_num(0, math.inf)
            )
            return value, shown.expand(self.examples(batch).size)
        if isinstance(structure, Weighted):
            losses = self._weighted_losses(loss, structure.terms, params, batch, keys, weights)
        else:
            losses = self._each(lambda *args: split_loss(loss(*args), False)[0], params, batch, keys)
        if isinstance(structure, Sum):
            total = losses.sum() if weights is None else (losses * weights.to(losses.device)).sum()
            return total, losses.detach() * len(losses)
        if weights is None:
            return losses.mean(), losses.detach()
        # The others take over a removed example's share, and with it its share of any penalty in the loss.
        # A lone example has no others, so there the gradient fades to zero.
        shares = weights / weights.sum() if len(weights) > 1 else weights
        return (losses * shares.to(losses.device)).sum(), losses.detach()

    def _weighted_losses(
        self,
        loss: Loss,
        terms: Terms,
        params: Tree,
        batch: Inputs,
        keys: Tensor | None,
        weights: Any,
    ) -> Tensor:
        """Their weighted mean is the loss of a batch in which each example stands `weights` times."""
        if weights is None:
            weights = floating_leaves(params)[0].new_ones(self.examples(batch).size, dtype=torch.float32)
        total = weights.sum() if len(weights) > 1 else weights.sum().detach()
        factors, empty = weights.new_ones(terms.count), None
        if terms.count:
            held, data = map_tensor_leaves(torch.detach, (params, batch))
            counts = self._each(
                lambda *args: terms.run(self.loss, args, factors).divisors, held, data, keys
            ).detach()
            # Where one example has all of a divisor, nothing takes over, so its term fades to zero.
            divisors = torch.where((counts != 0).sum(0) > 1, weights @ counts, counts.sum(0))
            empty = divisors == 0
            factors = total / torch.where(empty, math.inf, divisors)
        losses = self._each(
            lambda *args: terms.run(loss, args, factors, total, empty=empty).loss, params, batch, keys
        )
        return losses / total if terms.is_divided else losses

    def _of_batch(self, loss: Loss, keys: Tensor | None, params: Tree, *batch: Any) -> Tensor:
        """Examples that interact run together, and so share the first one's key."""
        return split_loss(loss(params, *batch, *([] if keys is None else [keys[0]])), False)[0]

    def _each(self, function: Loss, params: Tree, batch: Inputs, keys: Tensor | None) -> Tensor:
        examples = self.examples(batch)
        # Lists with an entry for each example, such as strings, are beyond vmap.
        if isinstance(examples, Collated) or examples.columns:
            call = MarkedCall((params,), {})
            if keys is not None:
                examples, function = examples.led_by(keys), functools.partial(_with_key_last, function)
            values: Tensor = per_example_values(function, call, call.marked, examples)
            return values

        def one(params: Tree, tensors: list[Tensor], key: Tensor | None) -> Tensor:
            pairs = zip(tensors, examples.axes, strict=True)
            example = examples.batch([t if axis is None else t.unsqueeze(axis) for t, axis in pairs], [0])
            return function(params, *example, *([] if key is None else [key]))

        losses: Tensor = vmap(one, (None, examples.axes, 0))(params, examples.tensors, keys)
        return losses


def _with_key_last(function: Loss, params: Tree, keys: Tensor, *example: Any) -> Tensor:
    return function(params, *example, keys[0])
