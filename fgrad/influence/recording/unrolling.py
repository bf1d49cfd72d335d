"""The way back through a recorded run, which gives a score to each *visit* of an example."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgrad._core.trees import tensor_leaves
from fgrad._dataset.objective.slope import norm
from fgrad._factors.terms import wide
from fgrad._torch.training import without_hooks
from fgrad.influence.recording.adjoint import Adjoint, Smoothing, Updates, add_into
from fgrad.influence.recording.gradients import LOWER_SCALES, on_rows
from fgrad.influence.recording.removal import Removal, Weighted
from fgrad.influence.recording.replaying import Trace, replay, unreproduced
from fgrad.influence.recording.replica import Replica
from fgrad.influence.recording.shelf import Shelf
from fgrad.influence.recording.steps import MicroBatch, Step
from fgrad.transforms.reverse import gradients

# Keeps a part of an adjoint.
Part = Callable[[Adjoint], Adjoint]


class Split(NamedTuple):
    """What scores are split by, if by anything: the parameters that an example moved, or its tokens."""

    parts: Sequence[Part] = ()
    examples: Tensor | None = None  # whose tokens count

    def wanted(self, micro: MicroBatch) -> Tensor:
        """Whether each row's tokens do."""
        indices = micro.batch.indices
        return torch.isin(indices, indices[:0] if self.examples is None else self.examples)


class StepScores(NamedTuple):
    scores: Tensor  # (Q, parts or 1, the step's visits)
    tokens: list[tuple[int, Tensor]]  # an example's index, and (Q, T)


class Unrolling:
    def __init__(self, replica: Replica) -> None:
        self.replica, self.removal = replica, Removal(replica)
        layers = replica.batch_norms
        self._statistics = {
            f"{path}.{name}".lstrip("."): (layer, name) for path, layer in layers.items() for name in _RUNNING
        }
        self._traces, self._traced = Shelf(), range(0)

    def statistics(self) -> dict[str, tuple[int, Tensor]]:
        """For each running statistic of a batch norm, the id of its buffer and a leaf with its values."""
        buffers = {name: getattr(*place) for name, place in self._statistics.items()}
        return {name: (id(buffer), wide(buffer).clone().requires_grad_()) for name, buffer in buffers.items()}

    def trace(self, segment: range) -> None:
        """Replays it, which leaves the replica at its end."""
        self._traces, self._traced = Shelf(), range(0)
        replay(
            self.replica, segment, lambda trace: self._traces.put(trace.number, trace, tensor_leaves(trace))
        )
        self._traced = segment

    def back(
        self, segment: range, adjoints: list[Adjoint], smoothing: Smoothing, split: Split
    ) -> Iterator[StepScores]:
        """From its last step to its first. The adjoints change in place."""
        if self._traced != segment:
            self.trace(segment)
        self._traced = range(0)
        for number in reversed(segment):
            trace = self._traces[number]
            self._traces.drop(number)
            found = self._step_back(self.replica.journal.step(number), trace, adjoints, smoothing, split)
            if not found.scores.isfinite().all():
                raise FloatingPointError(
                    f"The derivative is not finite at step {number}, on the way back. It grows without bound "
                    "where training is unstable: lower the learning rate, or raise run.smoothing."
                )
            yield found

    def _step_back(
        self, step: Step, trace: Trace, adjoints: list[Adjoint], smoothing: Smoothing, split: Split
    ) -> StepScores:
        replica, removal = self.replica, self.removal
        updates = Updates(replica, step, trace, smoothing)
        directions = [updates.pull(adjoint) for adjoint in adjoints]
        del updates
        replica.load(trace.state, with_moments=False)
        replica.enter(step)
        for number in replica.trained:  # one that is frozen in this step still shapes the others' gradients
            replica.parameters[number].requires_grad_()
        sizes = [micro.batch.size for micro in step.micro_batches]
        weights = torch.ones(sum(sizes), dtype=replica.dtype, device=replica.device, requires_grad=True)
        contexts = replica.loop.contexts(step, own_weights := weights.split(sizes))
        scores = weights.new_zeros(len(adjoints), max(len(split.parts), 1), len(weights))
        tokens: dict[int, Sequence[Tensor | None]] = {}
        total: Adjoint = {}
        for place in reversed(range(len(sizes))) if step.updates or self._statistics else ():
            micro = step.micro_batches[place]
            replica.load_buffers(buffers := trace.buffers[place - 1] if place else trace.state.buffers)
            statistics = {} if micro.rank else self.statistics()
            has_tokens = bool(split.wanted(micro).any())
            found = removal.weighted(
                micro, contexts[place], own_weights[place], dict(statistics.values()), has_tokens
            )
            add_into(total, found.gradients, [g.detach() for g in found.gradients.values()], 1.0)
            graph = _Graph(replica, found, statistics, weights)
            cotangents = [graph.of_statistics(a) | d for a, d in zip(adjoints, directions, strict=True)]
            if not found.has_weights:
                replica.load_buffers(buffers)
                parts = [[part(each) for part in split.parts] or [each] for each in cotangents]
                scores.split(sizes, 2)[place].add_(self._by_removal(micro, graph, parts))
            for query, number in itertools.product(range(len(adjoints)), range(len(split.parts))):
                scores[query, number] -= graph.by_weights(split.parts[number](cotangents[query]))
            by_weights, by_tokens = zip(*map(graph.pull, cotangents, adjoints), strict=True)
            if not split.parts:
                scores[:, 0] -= torch.stack(by_weights)
            if has_tokens:
                tokens[place] = by_tokens
            del graph, found
        if step.updates:
            self._compare(trace, total)
        own_scores = scores[:, 0].split(sizes, 1)
        each = (self._by_token(step.micro_batches[n], own_scores[n], tokens[n], split) for n in tokens)
        return StepScores(scores, list(itertools.chain.from_iterable(each)))

    def _by_removal(self, micro: MicroBatch, graph: _Graph, cotangents: list[list[Adjoint]]) -> Tensor:
        """(Q, parts, B): the change that each removal makes to the graph's outputs, along each cotangent."""
        rows = range(micro.batch.size)
        before = {key: wide(tensor.detach()) for key, tensor in graph.outputs.items()}
        scores = torch.zeros(len(cotangents), len(cotangents[0]), len(rows), dtype=self.replica.dtype)
        subsets = [[row for row in rows if row != gone] for gone in rows]
        for gone, found in enumerate(on_rows(self.replica, micro, micro.context, subsets)):
            after: dict[Any, Tensor] = {name: getattr(*place) for name, place in self._statistics.items()}
            after |= found
            change = {key: after[key] - old if key in after else -old for key, old in before.items()}
            for query, parts in enumerate(cotangents):
                for number, part in enumerate(parts):
                    products = [(change[key] * part[key]).sum().cpu() for key in part if key in change]
                    scores[query, number, gone] = sum(products)
        return scores.to(self.replica.device)

    def _by_token(
        self, micro: MicroBatch, scores: Tensor, by_query: Sequence[Tensor | None], split: Split
    ) -> Iterator[tuple[int, Tensor]]:
        """What an example adds to divisors is spread over its tokens that count."""
        if not scores.any():
            return
        found = [each for each in by_query if each is not None]
        if self.removal.structure.mixes_examples or self.removal.structure.is_coupled or not found:
            raise ValueError(
                "token_scores cannot split this loss. It must add up one term for each position, with the "
                "examples along the first axis, and the examples of a batch must not interact."
            )
        tokens = -torch.stack(found)
        counts = tokens.ne(0).any(0)
        tokens += (scores - tokens.sum(2))[..., None] * counts / counts.sum(1, True).clamp_min(1)
        firsts = self.replica.loop.first_tokens(micro)
        for row in split.wanted(micro).nonzero()[:, 0].tolist():
            yield int(micro.batch.indices[row]), tokens[:, row, int(firsts[row]) :].clone()

    def _compare(self, trace: Trace, total: Adjoint) -> None:
        """Other kernels serve where a second derivative is due, and might draw otherwise."""
        miss = norm(total[n] - g if n in total else g for n, g in trace.gradients.items())
        if not miss <= (0.3 if self.replica.is_low_precision else 0.02) * norm(trace.gradients.values()):
            raise unreproduced(
                trace.number,
                "its gradient comes out otherwise with kernels that have a second derivative. A fused kernel "
                "that draws for itself does that, as cuDNN's recurrent layers with dropout do. Train without "
                "it, or with torch.backends.cudnn.enabled = False.",
            )


class _Graph:
    """From parameters, running statistics and weights, to a micro-batch's gradients and new statistics."""

    def __init__(
        self, replica: Replica, found: Weighted, statistics: dict[str, tuple[int, Tensor]], weights: Tensor
    ) -> None:
        new = {name: found.weighting.statistics[key] for name, (key, _) in statistics.items()}
        self.outputs: Adjoint = {**found.gradients, **new}  # type: ignore[dict-item]
        self._inputs: Adjoint = {
            n: replica.parameters[n] for n in replica.trained if replica.parameters[n].requires_grad
        }
        self._inputs |= {name: leaf for name, (_, leaf) in statistics.items()}
        self._names, self._weights, self._tokens = list(statistics), weights, found.weighting.tokens
        self._is_low_precision = replica.is_low_precision

    def of_statistics(self, adjoint: Adjoint) -> Adjoint:
        return {name: adjoint[name] for name in self._names if name in adjoint}

    def pull(self, cotangent: Adjoint, adjoint: Adjoint) -> tuple[Tensor, Tensor | None]:
        """Adds to the adjoint, and gives the derivatives by the weights of examples and of tokens."""
        found, scale = self._derivatives(cotangent, [self._weights, *self._tokens, *self._inputs.values()])
        for name in self._names:
            adjoint.pop(name, None)
        add_into(adjoint, list(self._inputs), found[1 + len(self._tokens) :], scale)
        by_weights, *tokens = (
            torch.zeros_like(t) if d is None else d * scale
            for t, d in zip([self._weights, *self._tokens], found, strict=False)
        )
        longest = [each for each in tokens if each.shape[1] == max(t.shape[1] for t in tokens)]
        return by_weights, sum(longest[1:], longest[0]) if longest else None

    def by_weights(self, cotangent: Adjoint) -> Tensor:
        [found], scale = self._derivatives(cotangent, [self._weights])
        return torch.zeros_like(self._weights) if found is None else found * scale

    def _derivatives(self, cotangent: Adjoint, inputs: list[Tensor]) -> tuple[Sequence[Tensor | None], float]:
        keys: list[Hashable] = [k for k in cotangent if k in self.outputs and self.outputs[k].requires_grad]
        if not keys:
            return [None] * len(inputs), 1.0
        # Half precision has a short range.
        size = (norm(cotangent[key] for key in keys) or 1.0) if self._is_low_precision else 1.0
        outputs = [self.outputs[key] for key in keys]
        for scale in (size / lower for lower in LOWER_SCALES):
            vectors = [
                (cotangent[k] if scale == 1 else cotangent[k] / scale).to(self.outputs[k].dtype) for k in keys
            ]
            with without_hooks(inputs):  # they are part of the graph already
                found = gradients(outputs, inputs, vectors, False, True)
            if not self._is_low_precision or all(d is None or d.isfinite().all() for d in found):
                break
        return found, scale


_RUNNING = ("running_mean", "running_var")
