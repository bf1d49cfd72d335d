"""Calling a batch loss without each of its examples in turn.

A model that treats its rows independently runs once, and only the rest of the loss is repeated.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgrad._batching.batch import Batch
from fgrad._batching.driver import map_over
from fgrad._core.indices import Indices
from fgrad._core.interceptor import Interceptor
from fgrad._core.results import Loss, split_loss
from fgrad._core.trees import Layout, has_gradient, tensor_leaves
from fgrad._core.watcher import ModelCall
from fgrad._dataset.gradients import Gradients, Noun
from fgrad._dataset.space import Picks, Space
from fgrad._factors.leaf import LeafGrads, add_up
from fgrad._factors.terms import Dense, wide
from fgrad.per_example.coupling import is_total
from fgrad.per_example.examples import Examples
from fgrad.transforms.grad import MarkedCall
from fgrad.transforms.linear import Pull, pull_back, transposed
from fgrad.transforms.reverse import differentiate

_DENSE_BYTES = 2**28  # of the pieces in which shares are built
_SMALL = 2**17  # entries of the models' outputs, for all the vectors that go through them together
_MOST_ENTRIES = 2**25  # of the changes that are held at once


class _Models(Interceptor):
    """Gives the loss `handler(n, call)` for its n-th call of a model."""

    def __init__(self, handler: Callable[[int, ModelCall], Any], without_draws: bool) -> None:
        super().__init__(without_draws)
        self._handler, self._count = handler, 0

    def call_model(self, call: ModelCall) -> Any:
        self._count += 1
        return self._handler(
            self._count - 1, call._replace(run=call.run_without_draws) if self.without_draws else call
        )


class _Kept(NamedTuple):
    """One call of a model on the whole batch."""

    inputs: Layout
    output: Layout


class Removal:
    """Of one batch. `reused` has the numbers of the model calls whose rows are independent."""

    def __init__(
        self,
        loss: Loss,
        params: MarkedCall,
        examples: Examples,
        reused: Sequence[int],
        without_draws: bool = False,
    ) -> None:
        self._loss, self._params, self._examples = loss, params, examples
        self._reused, self._without_draws, self.size = reused, without_draws, examples.size
        self._kept: dict[int, _Kept] = {}
        self._inputs: dict[int, list[Tensor]] = {}
        self._outputs: dict[int, list[Tensor]] = {}

    def dot(self, stacks: Sequence[Tensor], rows: range) -> Tensor:
        """(Q, *shape) for each leaf -> (B, Q): the products with `∇L(batch) - ∇L(batch without i)`."""
        count = len(stacks[0])
        found: list[Tensor] = []
        along = [wide(stack).reshape(count, -1) for stack in (*stacks, *self._tangents(stacks))]
        for changes in self._changes(rows):
            pairs = [(v, g.reshape(len(g), -1)) for v, g in zip(along, changes, strict=True) if g is not None]
            zeros = along[0].new_zeros(min(self._at_once, len(rows) - len(found) * self._at_once), count)
            found.append(add_up([zeros, *((g.conj().to(v) @ v.T).to(zeros) for v, g in pairs)]))
        return torch.cat(found)

    def dense(self, rows: range) -> list[Tensor]:
        """(B, *shape) for each leaf: those differences themselves."""
        marked, pull = self._params.marked, self._pull
        stacks = [wide(tensor.new_zeros(())).new_zeros(len(rows), *tensor.shape) for tensor in marked]
        for start, changes in zip(itertools.count(0, self._at_once), self._changes(rows)):
            direct, at_outputs = changes[: len(marked)], changes[len(marked) :]
            size = min(self._at_once, len(rows) - start)
            parts: list[Sequence[Tensor | None]] = [direct]
            if any(change is not None for change in at_outputs):
                pairs = zip(at_outputs, self._floats, strict=True)
                parts.append(
                    self._each(
                        pull, [z.new_zeros(size, *z.shape) if g is None else g.to(z) for g, z in pairs]
                    )
                )
            for part in parts:
                for stack, g in zip(stacks, part, strict=True):
                    stack[start : start + size] += 0 if g is None else g
        return stacks

    def gradient(self, indices: Indices) -> list[Tensor]:
        """Of the loss on these examples, as it is written."""
        found = self._gradients(indices, lambda number, call, floats: call.run(), [])
        pairs = zip(self._params.marked, found, strict=True)
        return [wide(torch.zeros_like(tensor) if g is None else g) for tensor, g in pairs]

    def independent_calls(self, tolerance: float) -> list[int]:
        """Those of `reused` that give the other examples the same rows when the first is left out."""
        _ = self._pull
        found = []

        def compare(number: int, call: ModelCall, floats: list[Tensor]) -> Any:
            output, kept = call.run(), self._recalled(number, call, floats, range(1, self.size))
            if kept is not NotImplemented:
                pairs = list(zip(tensor_leaves(output), tensor_leaves(kept), strict=True))
                found.extend([number] * all(_are_close(ours, theirs, tolerance) for ours, theirs in pairs))
            return output

        self._gradients(range(1, self.size), compare, self._floats)
        return found

    # The model, once

    @property
    def _floats(self) -> list[Tensor]:
        return [tensor for tensors in self._outputs.values() for tensor in tensors if has_gradient(tensor)]

    def _run_models(self, tensors: list[Tensor]) -> tuple[Any, Any]:
        """The outputs of the calls that can be reused, and their inputs."""
        outputs, inputs = {}, {}

        def keep(number: int, call: ModelCall) -> Any:
            output = call.run()
            found = tensor_leaves(output)
            sizes = {len(tensor) if tensor.ndim else -1 for tensor in found}
            if number in self._reused and len(sizes) == 1 and not sizes.pop() % self.size:
                # Copies, since the rest of the loss may write to them.
                outputs[number] = [tensor.clone() for tensor in found]
                inputs[number] = [
                    tensor.detach().clone() for tensor in tensor_leaves((call.args, call.kwargs))
                ]
                self._kept[number] = _Kept(Layout((call.args, call.kwargs)), Layout(output))
            return output

        self._evaluate(tensors, range(self.size), keep)
        return outputs, inputs

    @functools.cached_property
    def _pull(self) -> Pull:
        if not self._reused:
            return lambda cotangents: []
        data = self._examples.subset(range(self.size))
        outputs, self._inputs, pull = pull_back(self._run_models, self._params.marked, data)
        self._outputs = {number: [t.detach() for t in outputs[number]] for number in sorted(outputs)}
        return pull

    def _tangents(self, stacks: Sequence[Tensor]) -> list[Tensor]:
        """Of `_floats`, with a leading axis Q."""
        pull = self._pull
        if not self._floats:
            return []
        given = [stack.to(tensor) for stack, tensor in zip(stacks, self._params.marked, strict=True)]
        return self._each(transposed(pull, self._floats), given)

    def _each(self, linear: Pull, stacks: list[Tensor]) -> list[Tensor]:
        """Several vectors go through a small model together. In a large one, that would leave the cache."""
        together = _SMALL // sum(tensor.numel() for tensor in self._floats)
        if together < 2 or len(stacks[0]) == 1:
            return list(map(torch.stack, zip(*map(linear, zip(*stacks, strict=True)), strict=True)))
        return list(map_over(lambda *vectors: linear(vectors), Batch(tuple(stacks), 0), together)[0])

    # The rest of the loss, for each example

    @property
    def _at_once(self) -> int:
        return max(
            _MOST_ENTRIES // sum(tensor.numel() for tensor in (*self._params.marked, *self._floats)), 1
        )

    def _changes(self, rows: range) -> Iterator[list[Tensor | None]]:
        """What each removal takes from the gradients by the leaves, and then by `_floats`, in stacks."""

        def gradients(indices: Indices) -> list[Tensor | None]:
            def answer(number: int, call: ModelCall, floats: list[Tensor]) -> Any:
                kept = self._recalled(number, call, floats, indices)
                return call.run() if kept is NotImplemented else kept

            return self._gradients(indices, answer, self._floats)

        whole = gradients(range(self.size))
        stacks: list[Tensor | None] = [None] * len(whole)  # used again for each few
        for start in range(0, len(rows), self._at_once):
            few = rows[start : start + self._at_once]
            for place, row in enumerate(few):
                others = [index for index in range(self.size) if index != row]
                for n, rest in enumerate(gradients(others) if others else [None] * len(whole)):
                    given = [wide(g) for g in (whole[n], rest) if g is not None]
                    if stacks[n] is None and given:
                        stacks[n] = given[0].new_zeros(min(self._at_once, len(rows)), *given[0].shape)
                    if (stack := stacks[n]) is not None:
                        first, second = (stack.new_zeros(()) if g is None else g for g in (whole[n], rest))
                        torch.sub(first.expand_as(stack[place]), second, out=stack[place])
            yield [stack if stack is None else stack[: len(few)] for stack in stacks]

    def _gradients(
        self, indices: Indices, answer: Callable[[int, ModelCall, list[Tensor]], Any], floats: list[Tensor]
    ) -> list[Tensor | None]:
        count = len(self._params.marked)

        def evaluate(tensors: list[Tensor]) -> tuple[Tensor, None]:
            given, rest = tensors[count : count + len(floats)], tensors[count + len(floats) :]
            return self._evaluate(
                [*tensors[:count], *rest], indices, lambda n, call: answer(n, call, given)
            ), None

        marked = [*self._params.marked, *floats]
        value, _, found = differentiate(evaluate, marked, self._examples.subset(indices), refuse_draws=True)
        # 0/0, as when a batch's only event is gone. NaN in the data shows in the whole batch's gradient.
        if (
            len(indices) < self.size
            and value.isnan()
            and not all(g is None or g.isfinite().all() for g in found)
        ):
            return [None] * len(found)
        return found

    def _evaluate(
        self, tensors: list[Tensor], indices: Indices, handler: Callable[[int, ModelCall], Any]
    ) -> Tensor:
        count = len(self._params.marked)
        args = self._params.like_marked(tensors[:count]), *self._examples.batch(tensors[count:], indices)
        return _Models(handler, self._without_draws).around(lambda: split_loss(self._loss(*args), False)[0])

    def _recalled(self, number: int, call: ModelCall, floats: list[Tensor], indices: Indices) -> Any:
        """The kept output's rows for these examples, if the call's inputs are the kept ones' rows too."""
        given = tensor_leaves((call.args, call.kwargs))
        if number not in self._outputs or len(given) != len(self._inputs[number]):
            return NotImplemented
        stand_ins = dict(zip(map(id, self._floats), floats, strict=True))
        outputs = [stand_ins.get(id(tensor), tensor) for tensor in self._outputs[number]]
        size = len(outputs[0])
        # A call may have several rows for each example, such as two views, in blocks or side by side.
        places, chosen = torch.arange(size, device="cpu"), list(indices)
        for rows in (
            places.view(-1, self.size)[:, chosen].flatten(),
            places.view(self.size, -1)[chosen].flatten(),
        ):
            matches = [
                _has_rows(new, old, rows, size) for new, old in zip(given, self._inputs[number], strict=True)
            ]
            if all(match is not False for match in matches) and any(matches):
                return self._kept[number].output.filled(
                    [tensor.index_select(0, rows.to(tensor.device)) for tensor in outputs]
                )
        return NotImplemented


def _has_rows(new: Tensor, old: Tensor, rows: Tensor, size: int) -> bool | None:
    """None for an input that all examples share."""
    if old.layout != torch.strided:
        return False
    if old.ndim and len(old) == size and _are_close(new, old[rows.to(old.device)], 0):
        return True
    return None if _are_close(new, old, 0) else False


def _are_close(first: Tensor, second: Tensor, tolerance: float) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype) or not has_gradient(first):
        return first.shape == second.shape and torch.equal(first, second)
    first, second = first.detach(), second.detach()
    # What an earlier call gave may have been rounded otherwise on fewer rows.
    tolerance = max(tolerance, 16 * torch.finfo(first.dtype).eps)
    scale = float(second.nan_to_num(0, 0, 0).abs().max()) if second.numel() else 0.0
    return torch.allclose(first, second, 0, tolerance * scale, equal_nan=True)


class Removals(Gradients):
    """`scale (∇L(batch) - ∇L(batch without i))` for some rows of a batch, built only if need be."""

    has_factors = False

    def __init__(
        self, space: Space, removal: Removal, rows: range, start: int, scale: float, noun: Noun
    ) -> None:
        self.space, self.start, self.noun = space, start, noun
        self.size, self.stop = len(rows), start + len(rows)
        self._removal, self._rows, self._scale = removal, rows, scale

    @functools.cached_property
    def leaves(self) -> list[LeafGrads]:  # type: ignore[override]
        stacks = self.space.split(self.space.extract(self._removal.dense(self._rows)).mul_(self._scale))
        return [LeafGrads(o, self.size, [Dense.of(s)]) for o, s in zip(self.space.specs, stacks, strict=True)]

    def __getitem__(self, examples: slice) -> Gradients:
        if self._is_built:
            return super().__getitem__(examples)
        return Removals(
            self.space,
            self._removal,
            self._rows[examples],
            self.start + examples.start,
            self._scale,
            self.noun,
        )

    def pieces(self) -> list[Removals]:
        return self.split(_DENSE_BYTES // (self.space.size * self.space.dtype.itemsize))  # type: ignore[return-value]

    @functools.cached_property
    def square_norms(self) -> Tensor:
        parts = [self] if self._is_built else self.pieces()
        return torch.cat([part.with_leaves(part.leaves).square_norms for part in parts])

    def dot(self, vectors: Tensor) -> Tensor:
        if self._is_built:
            return super().dot(vectors)
        if len(vectors) >= self.size:  # a pass through the model for each example is then the cheaper
            return torch.cat([part.with_leaves(part.leaves).dot(vectors) for part in self.pieces()])
        return self._removal.dot(self.space.embed(vectors), self._rows).to(vectors) * self._scale

    def cross(self, other: Gradients, picks: Picks | None = None) -> Tensor:
        if self._is_built:
            return super().cross(other, picks)
        stacks = [leaf.dense() for leaf in other.leaves]
        for n, stack in enumerate(stacks) if picks is not None else ():
            entries = picks.get(n)  # type: ignore[union-attr]
            stacks[n] = entries.embed(entries.extract(stack)) if entries else stack * (n in picks)  # type: ignore[operator]
        return self.dot(self.space.join(stacks))

    def added_to_the_others(self) -> Gradients:
        """The gradient of what each example adds to the batch's total. For a plain mean, its own."""
        size = self._removal.size
        if is_total(self._removal.gradient, size):
            return self.like(self.dense() / self._scale)
        whole = self.space.extract([g[None] for g in self._removal.gradient(range(size))])
        return self.like(whole + self.dense() * ((size - 1) / self._scale))

    @property
    def _is_built(self) -> bool:
        return "leaves" in vars(self)
