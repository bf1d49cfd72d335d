"""The blocks behind an `ExampleGrads`: one that is kept, or several that are recomputed at each use."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from fgrad import _torch
from fgrad._batching.batch import join_trees
from fgrad._core.indices import chunks
from fgrad._core.output import muted
from fgrad._core.results import warn_unused
from fgrad._objects.snapshot import Snapshot
from fgrad._torch.devices import autocast_settings, under_autocast
from fgrad.errors import ChangedError, warn
from fgrad.per_example.backward import Route
from fgrad.per_example.coupling import refuse_constant_loss
from fgrad.per_example.engine import Block, GradientPass
from fgrad.per_example.examples import Examples
from fgrad.transforms.grad import MarkedCall
from fgrad.tree.core import Tree
from fgrad.tree.display import quoted

_REMEDY = (
    "With chunk_size the gradients are recomputed, so what the loss closes over must not change in place. "
    "Call it again."
)


class Notices:
    """Gives each warning once over many blocks."""

    def __init__(self, quiet: Iterable[str] = ()) -> None:
        self.reached: set[int] = set()
        self._given = set(quiet)

    def add(self, block: Block) -> None:
        self.reached.update(index for index, route in enumerate(block.routes) if route.name != "unused")
        if block.loop_reason and self._is_new("loop"):
            warn(f"per_example_grad ran the plain loop, which is right but slow, because {block.loop_reason}")
        if block.batch_norms and self._is_new("batch norm"):
            warn(
                f"The batch norm layers {quoted(block.batch_norms)} use batch statistics, so each example is "
                "normalized by its own, as the definition of a per-example gradient has it. "
                "For the running statistics, use apply.using(train=False)."
            )

    def finish(self, params: MarkedCall) -> None:
        """After the last block: a later one may reach a leaf that an earlier one does not."""
        if len(self.reached) < len(params.marked) and self._is_new("unused"):
            warn_unused([path for index, path in enumerate(params.paths()) if index not in self.reached])

    def for_another_loss(self) -> Notices:
        other = Notices()
        other._given = self._given
        return other

    def _is_new(self, topic: str) -> bool:
        is_new = topic not in self._given
        self._given.add(topic)
        return is_new


class Blocks:
    def __init__(self, gradient_pass: GradientPass, examples: Examples, chunk_size: int | None) -> None:
        self.params, self.specs, self.size = gradient_pass.params, gradient_pass.specs, examples.size
        self.chunks = chunks(self.size, chunk_size) or [range(0)]
        self._notices = Notices()
        self._seen: list[Block] = []  # of the chunks computed so far, without their gradients
        self._kept: Block | None = None
        if len(self.chunks) == 1:
            self._kept = self._note(0, gradient_pass(examples))
            refuse_constant_loss(gradient_pass, examples, self._kept)
            return
        self.params.marked = [tensor.clone() for tensor in self.params.marked]
        self._pass, self._examples = gradient_pass, examples.snapshot()
        self._autocast, self._records = autocast_settings(), torch.is_grad_enabled()
        # A tracer has no values to compare.
        self._snapshot = None if _torch.sees_every_operation() else Snapshot(gradient_pass.loss)
        # So that errors show at once, and what the loss itself changes is known.
        refuse_constant_loss(gradient_pass, examples, self._compute(0))
        if self._snapshot:
            self._snapshot.settle()
            self._pass = dataclasses.replace(gradient_pass, loss=self._snapshot.function)

    @functools.cached_property
    def paths(self) -> list[str]:
        return self.params.paths()

    def __iter__(self) -> Iterator[tuple[slice, Block]]:
        if self._kept:
            yield slice(0, self.size), self._kept
            return
        with self._unchanged():
            for number, chunk in enumerate(self.chunks):
                yield slice(chunk.start, chunk.stop), self._compute(number)

    def summaries(self) -> list[Block]:
        if len(self._seen) < len(self.chunks):
            with self._unchanged():
                self._compute(0)  # to see that the rest will belong to the same loss
                for number in range(len(self._seen), len(self.chunks)):
                    self._compute(number)
        return self._seen

    def loss(self) -> Tensor:
        return torch.cat([block.loss for block in self.summaries()])

    def aux(self) -> Tree:
        return join_trees([block.aux for block in self.summaries()], self.chunks, "aux")

    def routes(self) -> list[Route]:
        return [
            Route.worst(column) for column in zip(*(block.routes for block in self.summaries()), strict=True)
        ]

    @contextlib.contextmanager
    def _unchanged(self) -> Iterator[None]:
        if self._snapshot and (name := self._snapshot.change()):
            raise ChangedError(f"`{name}` has changed since per_example_grad was called. {_REMEDY}")
        try:
            yield
        finally:
            if self._snapshot:
                self._snapshot.settle()

    def _compute(self, number: int) -> Block:
        # The first results are kept, so they get their graph whatever the mode is now.
        has_graph = self._records and (torch.is_grad_enabled() or number == len(self._seen))
        once = muted() if number < len(self._seen) else contextlib.nullcontext()
        with torch.set_grad_enabled(has_graph), under_autocast(self._autocast), once:
            return self._note(number, self._pass(self._examples, self.chunks[number]))

    def _note(self, number: int, block: Block) -> Block:
        if number < len(self._seen):
            _check_unchanged(self._seen[number].loss, block.loss)
            return block
        self._seen.append(Block(block.loss, block.aux, [], block.routes, block.passes))
        self._notices.add(block)
        if len(self._seen) == len(self.chunks):
            self._notices.finish(self.params)
        return block


def _check_unchanged(before: Tensor, now: Tensor) -> None:
    tolerance = torch.finfo(now.dtype).eps ** 0.75  # GPU kernels do not repeat exactly
    if _torch.is_readable(now) and not torch.allclose(before, now, tolerance, tolerance, equal_nan=True):
        raise ChangedError(
            f"The loss now gives other values than when per_example_grad was called. {_REMEDY}"
        )
