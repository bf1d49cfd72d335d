"""The first steps of a journal, up to some end, and the models that they lead to."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fgrad._dataset.group import Group
from fgrad._dataset.progress import Progress
from fgrad.influence.recording.journal import Journal
from fgrad.influence.recording.loop import Loop, Loss
from fgrad.influence.recording.measuring import measurement
from fgrad.influence.recording.replaying import replay
from fgrad.influence.recording.replica import Replica, load_buffers
from fgrad.influence.recording.rerun import rerun
from fgrad.influence.recording.steps import MicroBatch, State, Step
from fgrad.influence.recording.unrolling import Unrolling

_EXAMINED = 5  # batches, on which weights are compared with removal


class Visits(NamedTuple):
    """Each time that an example was in a batch, in order: (V,) each."""

    examples: Tensor
    steps: Tensor
    epochs: Tensor


class History:
    def __init__(self, loop: Loop, journal: Journal, end: int, ranks: Group, shows_progress: bool) -> None:
        self.journal, self.end, self.ranks, self._shows_progress = journal, end, ranks, shows_progress
        self.segments = journal.segments(end)
        self.replica = Replica(loop, journal)
        self.unrolling = Unrolling(self.replica)
        self.replayed: set[range] = set()
        self._is_examined = False

    @functools.cached_property
    def visits(self) -> Visits:
        steps = ((step.indices, step.epoch) for step in map(self.journal.step, range(self.end)))
        indices, epochs = zip(*steps, strict=True)
        counts = torch.tensor(list(map(len, indices)), device="cpu")
        numbered = torch.tensor(epochs, device="cpu").unique_consecutive(return_inverse=True)[1]
        return Visits(torch.cat(indices), torch.repeat_interleave(counts), numbered.repeat_interleave(counts))

    @functools.cached_property
    def final(self) -> State:
        """A replay gives it, since a recording has no last moment at which to be saved."""
        with self.replica.in_private():
            if self.replica.first_scale is None:
                self._replay_first_step()
            self.unrolling.trace(self.segments[-1])
            self.replayed.add(self.segments[-1])
            return self.replica.state()

    def _replay_first_step(self) -> None:
        """It also shows the replica how the loop treats the loss."""
        replay(self.replica, range(1), checks_rules=True)

    def prepare(self) -> None:
        """Before each question: what the loss uses may have changed since the last."""
        self._replay_first_step()
        if not self._is_examined:
            self._examine()
            self._is_examined = True

    def _examine(self) -> None:
        """With the last parameters, where no term is still zero, on batches from all over the run.

        A term may be switched off by a number, so each set of numbers that are zero gets one too.
        """
        final = self.final
        chosen: dict[Any, tuple[Step, MicroBatch]] = {}
        for number in reversed(range(self.end)):
            step = self.journal.step(number)
            for micro in step.micro_batches if step.updates else ():
                numbers = self.journal.header["variables"] | micro.conditions.variables
                zeros = frozenset(name for name, value in numbers.items() if not value)
                for key in (zeros, (_EXAMINED - 1) * number // max(self.end - 1, 1)):
                    if key not in chosen or micro.batch.size > chosen[key][1].batch.size:
                        chosen[key] = step, micro
                    elif isinstance(key, int) and micro.batch.size == chosen[key][1].batch.size:
                        chosen[key] = step, micro  # the earliest of its part
        distinct = {id(micro): (step, micro) for step, micro in chosen.values()}.values()
        for step, micro in sorted(distinct, key=lambda pair: -pair[1].batch.size):
            self.replica.load(final, with_moments=False)
            self.replica.enter(step)
            self.unrolling.removal.structure.examine(micro)

    def module(self, state: State) -> nn.Module:
        """A new model, in eval mode."""
        model = self.replica.loop.copy()
        parameters = list(model.parameters())
        with torch.no_grad():
            for number, value in state.parameters.items():
                parameters[number].copy_(value)
        load_buffers(model, state.buffers, self.replica.device)
        return model.eval()

    def measurements(self, model: nn.Module | State, queries: list[Any], measure: Loss | None) -> Tensor:
        with self.replica.in_private():
            if isinstance(model, State):
                self.replica.load(model, with_moments=False)
            module = self.replica.model if isinstance(model, State) else model
            modes = {each: each.training for each in module.modules()}
            try:
                values = [measurement(self.replica, module, q, measure, self.end).detach() for q in queries]
            finally:
                for each, mode in modes.items():
                    each.training = mode
        return torch.stack(values)

    def rerun(self, weights: Tensor) -> State:
        changed = self.visits.steps[weights[self.visits.examples] != 1]
        with self.replica.in_private(), self.progress("training") as progress:
            self.prepare()
            later = [s for s in self.segments if len(changed) and s.stop > changed[0]]
            if not later:
                return self.final
            for segment in (segment for segment in later if segment not in self.replayed):
                replay(self.replica, segment)  # a changed run can be compared with nothing
                self.replayed.add(segment)
            steps = range(later[0].start, self.end)
            rerun(
                self.unrolling.removal,
                steps,
                weights,
                lambda step: progress.reach(self.visits_before(step + 1)),
            )
            return self.replica.state()

    def visits_before(self, step: int) -> int:
        return int(torch.searchsorted(self.visits.steps, step))

    def progress(self, title: str) -> Progress:
        if self.unrolling.removal.structure.is_coupled:
            title += ", once without each example"
        return Progress(title, len(self.visits.steps), self._shows_progress and not self.ranks.rank)
