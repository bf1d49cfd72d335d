"""From a loss and some examples to a block of gradient terms."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fgrad import _torch
from fgrad._torch import graph
from fgrad.calls.watcher import SMOOTH, Copy, Outcome, Plan, Restart, running
from fgrad.per_example import rules  # noqa: F401  (registers them)
from fgrad.per_example.backward import UNUSED, Backward, Route
from fgrad.per_example.examples import Examples, settled
from fgrad.per_example.leaf import LeafGrads, Outline, Stack
from fgrad.per_example.squeezes import Squeezes
from fgrad.per_example.tape import COPY_INPUTS, Alias, Tape
from fgrad.transforms.axes import Indices, in_order, join_trees
from fgrad.transforms.grad import MarkedCall
from fgrad.transforms.groups import cover
from fgrad.transforms.reverse import (
    Reverse,
    differentiate,
    map_tensor_leaves,
    split_loss,
    tensor_leaves,
    without_autocast,
)
from fgrad.tree.core import Tree
from fgrad.tree.display import quoted


@dataclass
class Block:
    """The gradients of some examples. `leaves` and `routes` have an entry for each selected tensor."""

    loss: Tensor
    aux: Tree
    leaves: list[LeafGrads]
    routes: list[Route]
    passes: int = 1
    loop_reason: str | None = None
    batch_norms: list[str] = field(default_factory=list)


class Problem:
    """One call of a function made by `per_example_grad`.

    With `keeps_factors`, terms stay as the rules made them, also where the gradients would be smaller.
    """

    def __init__(
        self,
        loss: Callable[..., Any],
        has_aux: bool,
        params: MarkedCall,
        examples: Examples,
        keeps_factors: bool = False,
    ) -> None:
        self._keeps_factors, self._squeezes = keeps_factors, Squeezes()
        self.loss, self.has_aux, self.params, self.examples = loss, has_aux, params, examples
        self.outlines = [Outline(tuple(t.shape), t.dtype, t.device) for t in params.marked]

    def evaluate(self, leaves: Sequence[Tensor], batch: Sequence[Any]) -> tuple[Tensor, Tree]:
        return split_loss(self.loss(self.params.like_marked(leaves), *batch), self.has_aux)

    def block(self, examples: range) -> Block:
        if not examples:
            return self._empty()
        # The loop keeps a full gradient for each example, which large tensors cannot afford.
        loop_is_cheap = sum(outline.count for outline in self.outlines) < 2**15 * len(self.outlines)
        loop_is_cheap &= not self._keeps_factors
        with _batch_norm_notes() as notes:
            done = self._squeezes.run(
                self.loss,
                lambda: cover(
                    self.loss,
                    self.examples,
                    examples,
                    self._together,
                    self.in_loop,
                    loop_is_cheap=loop_is_cheap,
                ),
                lambda: self.ordinary([examples[0]] * 2),
            )
        blocks, groups = done.results, done.groups
        block = blocks[0]
        if len(blocks) > 1:
            with without_autocast():
                leaves = [
                    LeafGrads.join(column, groups, self._keeps_factors)
                    for column in zip(*(b.leaves for b in blocks), strict=True)
                ]
            block = Block(
                in_order([b.loss for b in blocks], groups),
                join_trees([b.aux for b in blocks], groups, "aux"),
                leaves,
                [Route.worst(column) for column in zip(*(b.routes for b in blocks), strict=True)],
                len(blocks),
            )
        block.routes = [
            Route("loop", done.loop_reason or "") if r.name == "loop" else r for r in block.routes
        ]
        block.loop_reason, block.batch_norms = done.loop_reason, list(notes)
        return block

    def ordinary(self, indices: Indices) -> tuple[Tensor, Tree, list[Tensor | None]]:
        """The loss, aux and gradients of an ordinary batch, by plain autograd."""
        with self._squeezes.applied():
            return self.gradient(indices)

    def gradient(self, indices: Indices) -> tuple[Tensor, Tree, list[Tensor | None]]:
        """The same, with `squeeze` left to the caller."""
        count = len(self.outlines)
        return differentiate(
            lambda tensors: self.evaluate(tensors[:count], self.examples.batch(tensors[count:], indices)),
            self.params.marked,
            self.examples.subset(indices),
            refuse_draws=True,
        )

    def _empty(self) -> Block:
        aux = None
        if self.has_aux:
            made_up = Problem(self.loss, True, self.params, self.examples.made_up())
            aux = map_tensor_leaves(lambda tensor: tensor[:0], made_up.block(range(1)).aux)
        leaves = [LeafGrads.of(outline, 0, []) for outline in self.outlines]
        loss = self.params.marked[0].real.new_zeros(0) if leaves else torch.zeros(0)
        return Block(loss, aux, leaves, [Route("factored")] * len(leaves))

    def in_loop(self, indices: Indices) -> Block:
        """The definition."""
        size, losses, auxes = len(indices), [], []
        stacks = [Stack(outline, size) for outline in self.outlines]
        for row, index in enumerate(indices):
            loss, aux, grads = self.ordinary([index])
            losses.append(loss)
            auxes.append(None if aux is None else map_tensor_leaves(lambda tensor: tensor[None], aux))
            for stack, g in zip(stacks, grads, strict=True):
                stack.put(row, g)
        leaves = [stack.grads() for stack in stacks]
        routes = [Route("loop") if stack.is_reached else UNUSED for stack in stacks]
        return Block(torch.stack(losses), join_trees(auxes, [range(size)], "aux"), leaves, routes)

    def _together(self, group: Indices, plan: Plan) -> Block | Outcome:
        with Reverse() as scope:
            tracked = [scope.track(tensor) for tensor in self.params.marked]
            if scope.keeps_graph:
                plan.add(SMOOTH)
            tensors, axes = self.examples.stacks(group)
            with _torch.VmapLevel(len(group)) as level:
                tape = Tape(level, [*tracked, *tensors], plan)
                with level.suspended():
                    leaves = [_enter_leaf(tape, index, tensor) for index, tensor in enumerate(tracked)]
                given = [
                    _enter_batch(tape, index, tensor, axis)
                    for index, (tensor, axis) in enumerate(zip(tensors, axes, strict=True), len(tracked))
                ]
                result = tape.run(
                    lambda: settled(self.evaluate(leaves, self.examples.mapped(given, group, tape)))
                )
            if isinstance(result, Outcome):
                return result
            loss, aux = level.unwrap(result[0]), map_tensor_leaves(level.unwrap, result[1])
            graph.protect_from_overflow(loss, len(tape.records))
            if tape.inputs_were_overwritten():
                return Restart({COPY_INPUTS})
            if restart := scope.inspect([loss, *tensor_leaves(aux)], tape):
                return restart

            backward = Backward(scope, tape, tracked)
            if loss.requires_grad and (failure := backward.run(loss)):
                return failure
            terms = [[term.map(scope.release) for term in found] for found in backward.terms]
            # An activation in aux may be a factor too, and the caller may write to it.
            loss, aux = scope.release(loss), map_tensor_leaves(lambda t: scope.release(t.clone()), aux)
        with without_autocast():
            grads = [
                LeafGrads.of(outline, len(group), found, self._keeps_factors)
                for outline, found in zip(self.outlines, terms, strict=True)
            ]
        return Block(loss.contiguous(), aux, grads, backward.routes)


def _enter_leaf(tape: Tape, index: int, tensor: Tensor) -> Tensor:
    wrapped = tape.share(tensor, frozenset([index]), Alias(index))
    if Copy(index) not in tape.plan:
        return wrapped
    tape.shared[-1].used_by = "an in-place write or a hook"
    return tape.level.wrap(tape.shared[-1].expanded.clone())


def _enter_batch(tape: Tape, index: int, tensor: Tensor, axis: int | None) -> Tensor:
    if axis is None:
        return tape.spread(tensor) if Copy(index) in tape.plan else tensor
    with tape.level.suspended():
        return tape.snapshot(tensor.unsqueeze(axis + 1))


@contextlib.contextmanager
def _batch_norm_notes() -> Iterator[dict[str, None]]:
    notes: dict[str, None] = {}
    running.example_notes.append(notes)
    try:
        yield notes
    except ValueError as error:
        if "more than 1 value per channel" not in str(error):
            raise
        layers = f" (the model has {quoted(list(notes))})" if notes else ""
        raise ValueError(
            f"A normalization layer in train mode{layers} needs more than 1 value per channel, and one "
            "example alone gives it just one. Use apply.using(train=False) for the running statistics."
        ) from error
    finally:
        running.example_notes.pop()
