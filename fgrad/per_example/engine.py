"""From a loss and some examples to a block of gradient terms."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fgrad._batching.batch import join_trees
from fgrad._batching.driver import Groups, in_groups, vectorized
from fgrad._batching.watcher import Unsupported
from fgrad._core.indices import Indices, in_order
from fgrad._core.plan import UNFUSED, Plan
from fgrad._core.results import split_loss
from fgrad._core.trees import map_tensor_leaves, tensor_leaves
from fgrad._core.watcher import Outcome, Restart, running
from fgrad._factors.leaf import LeafGrads, Stack, TensorSpec
from fgrad._torch import graph, messages
from fgrad._torch.devices import without_autocast
from fgrad.errors import is_out_of_memory
from fgrad.per_example import rules  # noqa: F401  (registers them)
from fgrad.per_example.backward import UNUSED, Backward, Route
from fgrad.per_example.examples import Examples
from fgrad.per_example.squeezes import Squeezes
from fgrad.per_example.tape import Tape
from fgrad.per_example.union.running import FEWEST, Separated, separated
from fgrad.transforms.grad import MarkedCall
from fgrad.transforms.reverse import Reverse, differentiate
from fgrad.tree.core import Tree
from fgrad.tree.display import quoted

_WITHOUT_CHECKPOINTS = Restart(Plan(no_checkpoints=True))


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


@dataclass(frozen=True, eq=False)
class GradientPass:
    """A loss at some parameters. Called on any examples, it gives the block of their gradients.

    With `keeps_factors`, terms stay as the rules made them, also where the gradients would be smaller.
    """

    loss: Callable[..., Any]
    params: MarkedCall
    has_aux: bool = False
    keeps_factors: bool = False

    @functools.cached_property
    def specs(self) -> list[TensorSpec]:
        return [TensorSpec(tuple(t.shape), t.dtype, t.device) for t in self.params.marked]

    def __call__(self, examples: Examples, rows: range | None = None) -> Block:
        rows = range(examples.size) if rows is None else rows
        if not rows:
            return self._empty(examples)
        has_graphs = examples.has_graphs
        union = self._as_union(examples, rows) if has_graphs else None
        if isinstance(union, Block):
            return union
        # The loop keeps a full gradient for each example, which large tensors cannot afford.
        is_small = sum(spec.count for spec in self.specs) < 2**15 * len(self.specs)

        def run() -> Groups[Block]:
            at_once = functools.partial(self._vectorized, examples)
            in_loop = functools.partial(self._in_loop, examples)
            is_cheap = is_small and not self.keeps_factors
            return in_groups(self.loss, examples, rows, at_once, in_loop, loop_is_cheap=is_cheap)

        with _batch_norm_notes() as notes:
            done = Squeezes().run(run, lambda: self.gradient(examples, [rows[0]] * 2))
        if has_graphs and done.loop_reason:  # for few or large graphs the loop is the usual way, and no news
            done.loop_reason = union
        block = done.results[0] if len(done.results) == 1 else self._joined(done.results, done.groups)
        block.routes = [
            Route("loop", done.loop_reason or "") if r.name == "loop" else r for r in block.routes
        ]
        block.loop_reason, block.batch_norms = done.loop_reason, list(notes)
        return block

    def ordinary(self, examples: Examples, indices: Indices) -> tuple[Tensor, list[Tensor]]:
        """The loss and the gradients of an ordinary batch, by plain autograd."""
        loss, _, grads = Squeezes().run(
            lambda: self.gradient(examples, indices),
            lambda: self.gradient(examples, [indices[0]] * 2),
        )
        pairs = zip(self.params.marked, grads, strict=True)
        return loss, [torch.zeros_like(tensor) if g is None else g for tensor, g in pairs]

    def gradient(self, examples: Examples, indices: Indices) -> tuple[Tensor, Tree, list[Tensor | None]]:
        """The same with aux, with None where the loss does not reach, and `squeeze` left to the caller."""
        count = len(self.specs)
        return differentiate(
            lambda tensors: self._evaluate(tensors[:count], examples.batch(tensors[count:], indices)),
            self.params.marked,
            examples.subset(indices),
            refuse_draws=True,
        )

    def _evaluate(
        self, leaves: Sequence[Tensor], batch: Sequence[Any], _: object = None
    ) -> tuple[Tensor, Tree]:
        return split_loss(self.loss(self.params.like_marked(leaves), *batch), self.has_aux)

    def _as_union(self, examples: Examples, rows: range) -> Block | str | None:
        """From one pass over all the graphs, or why not."""
        if len(rows) < FEWEST or self.keeps_factors:
            return None

        def evaluate(leaves: Sequence[Tensor], batch: Sequence[Any]) -> tuple[Any, Tree]:
            result = self.loss(self.params.like_marked(leaves), *batch)
            return (result[0], result[1]) if self.has_aux else (result, None)

        squeezes = Squeezes()

        def alone(index: int) -> tuple[Tensor, Tree, list[Tensor | None]]:
            return squeezes.run(
                lambda: self.gradient(examples, [index]), lambda: self.gradient(examples, [index] * 2)
            )

        found = separated(evaluate, alone, self.params.marked, examples, rows)
        return Block(*found) if isinstance(found, Separated) else found

    def _vectorized(self, examples: Examples, group: Indices, plan: Plan) -> Block | Outcome:
        """Whatever goes wrong in a pass with checkpoints is first laid to those."""
        tapes: list[Tape] = []

        def tape_of(*arguments: Any) -> Tape:
            tapes.append(Tape(*arguments))
            return tapes[0]

        try:
            found = self._taped(examples, group, plan, tape_of)
            if not (isinstance(found, Unsupported) and tapes[0].checkpoints.are_used):
                return found
        except Exception as error:
            if is_out_of_memory(error) or not (tapes and tapes[0].checkpoints.are_used):
                raise
        finally:
            for tape in tapes:
                tape.checkpoints.close()
        return _WITHOUT_CHECKPOINTS

    def _taped(
        self, examples: Examples, group: Indices, plan: Plan, tape_of: Callable[..., Tape]
    ) -> Block | Outcome:
        with Reverse() as scope:
            tracked = [scope.track(tensor) for tensor in self.params.marked]
            if scope.keeps_graph:
                plan |= UNFUSED
            result, tape = vectorized(self._evaluate, examples, group, plan, tracked, tape_of)
            if isinstance(result, Outcome):
                return result
            loss, aux = result
            graph.protect_from_overflow(loss, len(tape.records))
            if tape.inputs_were_overwritten():
                return Restart(Plan(copies_inputs=True))
            if restart := scope.inspect([loss, *tensor_leaves(aux)], tape):
                return restart

            checkpoints = tape.checkpoints
            if checkpoints.are_used and scope.keeps_graph:
                return _WITHOUT_CHECKPOINTS
            # An activation in aux may be a factor too, and the caller may write to it.
            aux = map_tensor_leaves(lambda t: scope.release(t.clone()), aux)

            backward, checkpoints.is_in_backward = Backward(scope, tape, tracked), True
            if loss.requires_grad and (failure := backward.run(loss)):
                return failure
            if checkpoints.are_used and (tape.inputs_were_overwritten() or not checkpoints.have_repeated()):
                return _WITHOUT_CHECKPOINTS
            terms = [[term.map(scope.release) for term in found] for found in backward.terms]
            loss = scope.release(loss)
        with without_autocast():
            grads = [
                LeafGrads.of(spec, len(group), found, self.keeps_factors)
                for spec, found in zip(self.specs, terms, strict=True)
            ]
        return Block(loss.contiguous(), aux, grads, backward.routes)

    def _in_loop(self, examples: Examples, indices: Indices) -> Block:
        """The definition."""
        size, losses, auxes = len(indices), [], []
        stacks = [Stack(spec, size) for spec in self.specs]
        for row, index in enumerate(indices):
            loss, aux, grads = self.gradient(examples, [index])
            losses.append(loss)
            auxes.append(None if aux is None else map_tensor_leaves(lambda tensor: tensor[None], aux))
            for stack, g in zip(stacks, grads, strict=True):
                stack.put(row, g)
        leaves = [stack.grads() for stack in stacks]
        routes = [Route("loop") if stack.is_reached else UNUSED for stack in stacks]
        return Block(torch.stack(losses), join_trees(auxes, [range(size)], "aux"), leaves, routes)

    def _joined(self, blocks: Sequence[Block], groups: Sequence[Indices]) -> Block:
        with without_autocast():
            columns = zip(*(block.leaves for block in blocks), strict=True)
            leaves = [LeafGrads.join(column, groups, self.keeps_factors) for column in columns]
        return Block(
            in_order([block.loss for block in blocks], groups),
            join_trees([block.aux for block in blocks], groups, "aux"),
            leaves,
            [Route.worst(column) for column in zip(*(block.routes for block in blocks), strict=True)],
            len(blocks),
        )

    def _empty(self, examples: Examples) -> Block:
        aux = map_tensor_leaves(lambda t: t[:0], self(examples.made_up()).aux) if self.has_aux else None
        leaves = [LeafGrads.of(spec, 0, []) for spec in self.specs]
        loss = self.params.marked[0].real.new_zeros(0) if leaves else torch.zeros(0)
        return Block(loss, aux, leaves, [Route("factored")] * len(leaves))


@contextlib.contextmanager
def _batch_norm_notes() -> Iterator[dict[str, None]]:
    notes: dict[str, None] = {}
    running.example_notes.append(notes)
    try:
        yield notes
    except ValueError as error:
        if not messages.lacks_batch_statistics(error):
            raise
        layers = f" (the model has {quoted(list(notes))})" if notes else ""
        raise ValueError(
            f"A normalization layer in train mode{layers} needs more than 1 value per channel, and one "
            "example alone gives it just one. Use apply.using(train=False) for the running statistics."
        ) from error
    finally:
        running.example_notes.pop()
