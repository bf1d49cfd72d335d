"""From queries to the scores of visits: in groups, shared out over ranks, and resumed after a kill."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad._core.trees import tensor_leaves
from fgrad._dataset.fingerprint import of_tensor
from fgrad._dataset.objective.slope import norm
from fgrad.influence.recording.adjoint import Adjoint, Smoothing
from fgrad.influence.recording.history import History
from fgrad.influence.recording.loop import Loss
from fgrad.influence.recording.measuring import adjoint_of
from fgrad.influence.recording.unrolling import Split
from fgrad.tree.display import quoted

# Queries go back through the run together until their adjoints and scores take this much.
GROUP_BYTES = 2**31
_KEPT_RESULTS = 4


class Question(NamedTuple):
    queries: list[Any]
    measure: Loss | None
    reduction: str | None
    smoothing: float
    split: Split = Split()
    label: Any = None  # tells one split from another


class Answer(NamedTuple):
    scores: Tensor  # (Q, parts or 1, V)
    tokens: Tensor  # (Q, examples of the split, T)
    growth: Tensor  # (Q,): the largest derivative by the parameters on the way back, over the first


class Answering:
    def __init__(self, history: History) -> None:
        self._history, self._replica = history, history.replica
        self._results: dict[str, Answer] = {}

    def answer(self, question: Question) -> Answer:
        """The ranks take the queries in turns."""
        history = self._history
        numbered = list(enumerate(question.queries))
        rows = [numbered] if question.reduction else [[query] for query in numbered]
        own = range(history.ranks.rank, len(rows), history.ranks.size)
        with self._replica.in_private():
            history.prepare()
            self._check_buffers(question)
            if history.unrolling.removal.structure.lacks_slope:
                raise ValueError(
                    "The gradient of the loss is not its real slope, as with a value that passes through "
                    ".item() or NumPy, or a backward that is not the derivative. Scores would miss what "
                    "retraining changes. Keep such values in torch, under detach(). run.rerun works."
                )
            each = 4 * sum(t.nbytes for t in history.final.parameters.values())
            each += (
                len(history.visits.steps) * max(len(question.split.parts), 1) * self._replica.dtype.itemsize
            )
            size = max(GROUP_BYTES // each, 1)
            found = [
                self._of_group([rows[n] for n in own[at : at + size]], question)
                for at in range(0, len(own), size)
            ]
        if history.ranks.size > 1:
            marks = [of_tensor(tensor) for query in question.queries for tensor in tensor_leaves(query)]
            shared = history.ranks.gather((marks, [Answer(*(part.cpu() for part in each)) for each in found]))
            if any(theirs != marks for theirs, _ in shared):
                raise ValueError("The ranks have different queries. Give every rank all of them.")
            found = [answer for _, answers in shared for answer in answers]
        order = torch.tensor(
            [n for r in range(history.ranks.size) for n in range(r, len(rows), history.ranks.size)]
        ).argsort()
        scale = 1 / len(numbered) if question.reduction == "mean" else 1
        length = max(answer.tokens.shape[2] for answer in found)
        tokens = [F.pad(answer.tokens, (0, length - answer.tokens.shape[2])) for answer in found]
        parts = (
            torch.cat([answer.scores for answer in found]),
            torch.cat(tokens),
            torch.cat([answer.growth for answer in found]),
        )
        scores, by_token, growth = (part[order.to(part.device)].to(self._replica.device) for part in parts)
        return Answer(scores * scale, by_token * scale, growth)

    def _of_group(self, rows: Sequence[Sequence[tuple[int, Any]]], question: Question) -> Answer:
        history = self._history
        self._replica.load(history.final, with_moments=False)
        adjoints = [adjoint_of(history.unrolling, row, question.measure, history.end) for row in rows]
        known = [
            history.journal.digests[: history.end],
            question.smoothing,
            question.label,
            of_tensor(history.visits.examples),
        ]
        known += [[(key, of_tensor(d)) for key, d in adjoint.items()] for adjoint in adjoints]
        key = hashlib.blake2b(repr(known).encode(), digest_size=8).hexdigest()
        if key not in self._results:
            self._results = dict(list(self._results.items())[1 - _KEPT_RESULTS :])
            self._results[key] = self._go_back(key, adjoints, question)
        return self._results[key]

    def _go_back(self, key: str, adjoints: list[Adjoint], question: Question) -> Answer:
        """The journal is told of each segment that is done."""
        history = self._history
        split, device, dtype = question.split, self._replica.device, self._replica.dtype
        examples = [] if split.examples is None else split.examples.tolist()
        scores = torch.zeros(
            len(adjoints), max(len(split.parts), 1), len(history.visits.steps), dtype=dtype, device=device
        )
        tokens, reached = scores.new_zeros(len(adjoints), len(examples), 0), history.end
        first, growth = _sizes(adjoints), torch.zeros(len(adjoints), device="cpu")
        if (stored := history.journal.recall(key)) is not None:
            reached, scores, tokens = (
                stored["reached"],
                stored["scores"].to(device),
                stored["tokens"].to(device),
            )
            growth = stored["growth"]
            adjoints[:] = [
                {k: t.to(self._device_of(k)) for k, t in own.items()} for own in stored["adjoints"]
            ]
        smoothing = Smoothing(
            history.final.moments, question.smoothing * history.end / len(history.visits.steps)
        )
        with history.progress("unrolling") as progress:
            for segment in (segment for segment in reversed(history.segments) if segment.start < reached):
                stop = history.visits_before(segment.stop)
                for found in history.unrolling.back(segment, adjoints, smoothing, split):
                    scores[..., stop - found.scores.shape[2] : stop] = found.scores
                    stop -= found.scores.shape[2]
                    for index, own in found.tokens:
                        tokens = F.pad(tokens, (0, max(own.shape[1] - tokens.shape[2], 0)))
                        tokens[:, examples.index(index), : own.shape[1]] += own
                    progress.reach(scores.shape[2] - stop)
                history.replayed.add(segment)
                growth = growth.fmax(_sizes(adjoints) / first)
                left = adjoints if segment.start else []
                history.journal.remember(
                    key,
                    {
                        "reached": segment.start,
                        "adjoints": left,
                        "scores": scores,
                        "tokens": tokens,
                        "growth": growth,
                    },
                )
        return Answer(scores, tokens, growth)

    def _device_of(self, key: Any) -> torch.device:
        if isinstance(key, str):
            return self._replica.model.get_buffer(key).device
        return self._replica.parameters[key[0] if isinstance(key, tuple) else key].device

    def _check_buffers(self, question: Question) -> None:
        """The way back follows the statistics of batch norm, and no other buffer that training changes."""
        history = self._history
        first, last, followed = (
            history.journal.state(0).buffers,
            history.final.buffers,
            history.unrolling.statistics(),
        )
        changed = {
            name: first[name]
            for name, value in last.items()
            if value.is_floating_point()
            and name in first
            and name not in followed
            and first[name].shape == value.shape
            if not torch.equal(first[name].to(value), value)
        }
        if not changed:
            return
        values, micro = [], history.journal.step(history.end - 1).micro_batches[0]
        for state in (history.final, history.final._replace(buffers=last | changed)):
            values.append(history.measurements(state, question.queries[:1], question.measure)[0])
            values.append(self._replica.loss(micro, micro.context).detach())
        if not torch.allclose(torch.stack(values[:2]), torch.stack(values[2:]), 1e-5, 0, equal_nan=True):
            raise ValueError(
                f"Training changes the buffers {quoted(list(changed))}, and the loss depends on them. "
                "The way back follows only those of batch norm, so scores would miss that. run.rerun works."
            )


def _sizes(adjoints: list[Adjoint]) -> Tensor:
    """Of the derivatives by the parameters."""
    norms = [norm(d for key, d in adjoint.items() if isinstance(key, int)) for adjoint in adjoints]
    return torch.tensor(norms, device="cpu")
