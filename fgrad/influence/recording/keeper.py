"""Keeping a journal true to a training run: where it resumes, its checkpoints, and its checks."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fgrad._dataset.group import Group
from fgrad.errors import is_out_of_memory, warn
from fgrad.influence.recording.conditions import Variables
from fgrad.influence.recording.journal import Journal
from fgrad.influence.recording.loop import Loop
from fgrad.influence.recording.replaying import (
    ONLY_THE_OPTIMIZER,
    compare_states,
    replay,
    unreproduced,
)
from fgrad.influence.recording.replica import ReplayError, Replica
from fgrad.influence.recording.steps import (
    Digests,
    Edit,
    MicroBatch,
    State,
    Step,
    Update,
    batch_norms,
    sample_statistics,
)

# So many steps are replayed at once. The second is the first that depends on an earlier one.
CHECKED_STEPS = 2
# Up to here, what cannot be recorded is an error. Later it must not cost the user the run.
STRICT_STEPS = 8
# A segment has at least this many steps, and else three times the root of the steps before it.
SHORTEST_SEGMENT = 16
# Later ones come each time that the run has doubled.
FIRST_SPOT_CHECK = 200


class Keeper:
    def __init__(self, loop: Loop, journal: Journal, length: Callable[[], int], ranks: Group) -> None:
        """`length()` is N. `ranks` train together."""
        self.journal, self.length, self.ranks = journal, length, ranks
        self.steps = 0  # that this process has seen
        self.revision = 0  # changes with the journal
        self.epoch = -1
        self._last_epoch: tuple[int, int] | None = None  # of the last step, and as a Trainer counted it
        self.trained: set[int] = set()  # the parameters that an optimizer has had
        self._is_checked, self._next_spot_check = False, FIRST_SPOT_CHECK
        self.restart(loop)

    def restart(self, loop: Loop) -> None:
        """Training starts, perhaps again, and perhaps from an earlier step."""
        self.loop, self.has_begun, self.revision = loop, False, self.revision + 1
        self._opening: tuple[int, State] | None = None  # where the open step starts, if the journal lacks it
        if not self.journal.header:
            return
        stored, now = self.journal.header["parameters"], _shapes(loop)
        if list(stored.items()) != list(now.items()):
            name = next((name for name in stored | now if stored.get(name) != now.get(name)), "their order")
            there, here = stored.get(name, "missing"), now.get(name, "missing")
            raise ValueError(
                f'path holds the recording of another model: "{name}" is {there} there, and {here} here. '
                "Pass the model that was trained, or another path."
            )
        count = self.journal.header["examples"]
        if count > self.length() or (count < self.length() and loop.has_indices):
            raise ValueError(
                f"path holds a recording on {count} examples, but there are {self.length()} now. Pass the "
                "data that it was trained on, or another path."
            )

    def open_step(self) -> None:
        """Before the model runs. Nothing is written yet, since no step may follow."""
        loop = self.loop
        if not self.has_begun:
            self._digests = Digests(
                [*loop.named.values()], self.journal.header.get("digested") or loop.trained()
            )
            self._norms = batch_norms(loop.model)
            self.variables = Variables(loop.model, loop.functions, loop.owners)
        mark, trained = self._digests(), set(loop.trained())
        is_known = self.has_begun and mark == self._mark and self.trained >= trained
        self._opening = None if is_known else (mark, self._state())
        self.trained |= trained

    @property
    def _mark(self) -> int:
        return int((self.journal.digests or [self.journal.header["digest"]])[-1])

    def _begin(self, mark: int, state: State, variables: dict[str, Any]) -> None:
        """The user may have loaded another state since the last step, or added parameters."""
        journal, state = self.journal, state._replace(buffers=self._of_first_rank(state.buffers))
        if not self.has_begun:
            self.loop.settle(state.parameters.keys())
            journal.is_writer &= not self.ranks.rank
            self.ranks.barrier()  # all have read the folder before one writes to it
            if journal.is_broken and len(journal) <= CHECKED_STEPS and mark not in journal.digests:
                warn(
                    f"The recording of {len(journal)} steps at path had failed, and is replaced by this one."
                )
                journal.rewind(0)
                journal.header = {}
        if not journal.header:
            header = {"parameters": _shapes(self.loop), "examples": self.length(), "digest": mark}
            journal.start(header | {"digested": self._digests.whole, "variables": variables})
        elif not self.has_begun or mark != self._mark:
            self._resume(mark, state)
        journal.checkpoint(state)
        self.has_begun, self._opening = True, None

    def _resume(self, mark: int, state: State) -> None:
        journal, failure = self.journal, None
        marks = [journal.header["digest"], *journal.digests]
        for length in (length for length in reversed(range(len(marks))) if marks[length] == mark):
            try:
                self._check_state(length, state)
            except ReplayError as error:  # a step at a rate of zero changes only the optimizer's state
                failure = failure or error
                continue
            last = journal.step(length - 1) if length else None
            self.epoch, self._last_epoch = last.epoch + 1 if last else 0, _epochs(last) if last else None
            self.ranks.barrier()
            journal.rewind(length)
            if journal.header.pop("end", None):
                journal.start(journal.header)
            return
        if self.has_begun and failure is None:
            raise unreproduced(len(journal), f"the parameters were changed before it. {ONLY_THE_OPTIMIZER}")
        raise failure or ValueError(
            f"The recording has {len(journal)} steps, and the model is at none of them. To resume that run, "
            "load a checkpoint of it first. For another run, record with another path, or delete that folder."
        )

    def _check_state(self, length: int, state: State) -> None:
        if length:
            steps, replica = self.journal.segments(length)[-1], Replica(self.loop, self.journal)
            with replica.in_private():
                replay(replica, steps)
                compare_states(replica, steps, replica.checkpoint(steps.start), state)

    def close_step(self, micro_batches: list[MicroBatch], events: list[Edit | Update], flags: str) -> None:
        journal, sample = self.journal, self._digests.sample()
        mark = self._digests(sample)
        if not any(isinstance(event, Update) for event in events):
            if mark != (self._opening[0] if self._opening else self._mark):
                reason = "the parameters have changed, but the optimizer that record was given did not step."
                raise unreproduced(len(journal), f"{reason} {ONLY_THE_OPTIMIZER}")
            if self._opening and not events:  # no training, such as a look at a gradient
                return
        if self._opening:
            self._begin(*self._opening, micro_batches[0].conditions.variables)
        micro_batches = [micro.beside(journal.header["variables"]) for micro in micro_batches]
        statistics = sample_statistics(self._norms)
        if self.ranks.size > 1:
            shared = self.ranks.gather((micro_batches, statistics))
            micro_batches, statistics = [micro for own, _ in shared for micro in own], shared[0][1]
            events = [Edit("scale", list(range(len(flags))), 1 / self.ranks.size), *events]
        step = Step(
            micro_batches, events, flags, sample, mark, statistics, self._epoch_of(micro_batches[0].context)
        )
        journal.append(step)
        self._last_epoch = _epochs(step)
        self.steps, self.revision = self.steps + 1, self.revision + 1

    def _epoch_of(self, context: dict[str, Any]) -> int:
        """A Trainer counts its own, anew in each call of `train`."""
        if "epoch" not in context:
            return self.epoch
        if self._last_epoch is None:
            return int(context["epoch"])
        ours, theirs = self._last_epoch
        return int(ours + context["epoch"] - theirs if context["state"]["global_step"] else ours + 1)

    def keep_up(self) -> None:
        """Checks and checkpoints, which need the model as a step has left it."""
        journal, start = self.journal, self.journal.starts[-1]
        if self.steps >= CHECKED_STEPS and not self._is_checked:
            self._is_checked = True
            self._check([range(start, len(journal))])
        if len(journal) - start >= max(SHORTEST_SEGMENT, 3 * math.isqrt(start)):
            if self.steps >= self._next_spot_check:  # the first step shows if what the loss uses has changed
                self._next_spot_check *= 2
                self._check([range(1), range(start, start + 1)])
            state = self._state()
            journal.checkpoint(state._replace(buffers=self._of_first_rank(state.buffers)))

    def step_of_model(self) -> int | None:
        """After how many steps the user's model was as it is now, if it ever was."""
        mark, digests = self._digests(self._digests.sample()), self.journal.digests
        return len(digests) - digests[::-1].index(mark) if mark in digests else None

    def end_at_model(self) -> None:
        """The model has been set back to a step, which is then the one to explain."""
        if end := self.step_of_model():
            self.journal.start(self.journal.header | {"end": end})
        else:
            self.journal.break_off()

    def _check(self, segments: list[range]) -> None:
        try:
            replica = Replica(self.loop, self.journal)
            with replica.in_private():
                for steps in segments:
                    replay(replica, steps, checks_rules=True)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            warn(
                "There is no memory for a second model, so the steps are checked only at the first question."
            )

    def _state(self) -> State:
        loop, trained = self.loop, sorted({*self.loop.trained(), *self.journal.trained})
        return State.of(loop.model, [*loop.named.values()], loop.optimizers, trained, "cpu")

    def _of_first_rank(self, buffers: dict[str, Tensor]) -> dict[str, Tensor]:
        """Those of the others are overwritten at each step."""
        return self.ranks.gather({} if self.ranks.rank else buffers)[0]


def _epochs(step: Step) -> tuple[int, int]:
    return step.epoch, step.micro_batches[0].context.get("epoch", 0)


def _shapes(loop: Loop) -> dict[str, str]:
    return {name: f"{p.dtype} {tuple(p.shape)}" for name, p in loop.named.items()}
