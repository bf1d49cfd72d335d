"""`Run`: the questions that can be asked of a recorded training run."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fgrad._batching.batch import Axes
from fgrad._core.arguments import check_callable, require_counts
from fgrad._dataset.entry import numerical
from fgrad._dataset.group import Group
from fgrad._dataset.sampling import Sampling
from fgrad._dataset.space import Space
from fgrad.errors import warn
from fgrad.influence.evaluate.arguments import key_or_default
from fgrad.influence.queries import Reduction, check_reduction
from fgrad.influence.questions import Columns, Scorer, removed_fraction, removed_fractions
from fgrad.influence.recording.adjoint import Adjoint
from fgrad.influence.recording.answering import Answer, Answering, Question
from fgrad.influence.recording.checking import Check, random_groups
from fgrad.influence.recording.history import History
from fgrad.influence.recording.loop import Loss
from fgrad.influence.recording.queries import each_query
from fgrad.influence.recording.recorder import Recorder
from fgrad.influence.recording.replica import ReplayError
from fgrad.influence.recording.unrolling import Split
from fgrad.transforms.grad import MarkedCall
from fgrad.tree.core import describe
from fgrad.tree.display import Shown, Table, counted

# Beyond this, the derivative by the parameters has grown too much on the way back.
CHAOTIC_GROWTH = 10


class Run(Scorer, Shown):
    """A recorded training run that scores its N examples, made by :func:`record` or :func:`record_trainer`.

    A score is the first-order change of a query's measurement if the example is removed from the run. With a
    loss as the measurement, positive means that the example helped. A `measure` is called like the loss, on
    one query at a time, with the model in eval mode. You can ask in the middle of training, and then train
    on.

    `scores`, `top_k`, `group_effect`, `scores_by_step` and `scores_by_epoch` share one pass back through the
    run, so a second of them costs next to nothing for the same queries. That pass holds the states between
    two checkpoints, at most 1 GiB of them in memory. Queries go in groups of about 2 GiB, with a replay for
    each group. It warns if the derivative grows more than tenfold, which is a sign of a chaotic run.

    The examples of the methods use this run, which fits a mean to three numbers.

    >>> model, x = torch.nn.Linear(1, 1, bias=False), torch.tensor([[0.0], [1.0], [5.0]])
    >>> optimizer, _ = torch.optim.SGD(model.parameters(), 0.5), torch.nn.init.zeros_(model.weight)
    >>> def loss(model, x):
    ...     return (model.weight - x).square().mean() / 2
    >>> run = fgrad.influence.record(model, optimizer, [x], loss)
    >>> for epoch in range(2):
    ...     for batch in run.loader:
    ...         optimizer.zero_grad()
    ...         loss(model, batch).backward()
    ...         optimizer.step()
    >>> run
    Run(2 steps, 3 training examples)
    >>> run.scores(torch.tensor([[5.5]]))
    tensor([[-2., -1.,  3.]])

    Attributes:
        loader: The batches for your loop to train on. Only a run from `record` has it.
    """

    loader: Any

    def __init__(
        self,
        recorder: Recorder,
        collate: Callable[[], Any],
        in_axes: Axes,
        smoothing: float,
        group: Any,
        progress: bool,
    ) -> None:
        self._recorder, self._collate, self._in_axes, self.smoothing = recorder, collate, in_axes, smoothing
        self._ranks, self._shows_progress = Group(group), progress
        self._end: int | None = None
        self._known: tuple[tuple[int, int], History, Answering] | None = None

    @property
    def smoothing(self) -> float:
        """How much Adam and its kin are smoothed in the derivative. You can set it; 0 makes it exact.

        >>> run.smoothing
        1.0
        """
        return self._smoothing

    @smoothing.setter
    def smoothing(self, value: float) -> None:
        if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 <= value < math.inf:
            raise ValueError(f"smoothing must be a number of at least 0, such as 1.0, but is {value!r}.")
        self._smoothing = float(value)

    @property
    def steps(self) -> int:
        """The number of steps that the run explains, with any that a `GradScaler` skipped.

        >>> run.steps
        2
        """
        self._recorder.settle()
        journal = self._recorder.journal
        return min(self._end or journal.header.get("end") or len(journal), len(journal))

    def until(self, steps: int) -> Run:
        """Cut the run short, for example to explain the model that early stopping kept.

        >>> run.until(1)
        Run(1 step, 3 training examples)

        Args:
            steps: How many of the first steps to keep.

        Returns:
            A new `Run`. This one stays as it is.
        """
        require_counts(steps=steps)
        self._recorder.settle()
        if steps > (recorded := len(self._recorder.journal)):
            raise ValueError(f"steps is {steps}, but {counted(recorded, 'step')} have been recorded.")
        other = copy.copy(self)
        other._end, other._known = int(steps), None
        return other

    def stop(self) -> None:
        """Stop recording, and remove fgrad's hooks. You need not call this before scoring.

        While a step or a pass over `run.loader` is unfinished, fgrad wraps `torch.autograd.backward` and
        torch's clipping functions in order to see them. This undoes that at once.

        >>> run.stop()
        >>> run.steps
        2
        """
        self._recorder.settle()
        self._recorder.stop()

    # Scores

    @numerical
    def scores_by(
        self,
        queries: Any,
        groups: Mapping[str, Any] | None = None,
        measure: Loss | None = None,
        *,
        reduction: Reduction = None,
    ) -> dict[str, Tensor]:
        """Split the scores by the tensors that each example's gradient moved.

        This takes another pass back through the run, and each group adds to its cost, so give a few groups
        for a large model. The running statistics of batch norm count as such tensors.

        >>> run.scores_by(torch.tensor([[5.5]]))
        {'weight': tensor([[-2., -1.,  3.]])}

        Args:
            queries: The examples to explain, as a batch, a list of examples, a `Dataset` or a `DataLoader`.
            groups: A mapping from your names to groups. A group is a filter, or a mapping from tensor names
                to indices. By default each tensor is a group.
            measure: What to explain, called like the loss on each query. The default is the loss.
            reduction: `"sum"` or `"mean"` makes all queries count as one, at the cost of one.

        Returns:
            A dict with `(Q, N)` scores for each group. Groups that cover every entry once add up to `scores`.
        """
        history = self._history()
        replica = history.replica
        keys: dict[str, Any] = {replica.names[number]: number for number in replica.trained}
        tensors = {name: replica.parameters[number].detach() for name, number in keys.items()}
        tensors |= {name: leaf.detach() for name, (_, leaf) in history.unrolling.statistics().items()}
        space = Space(MarkedCall((tensors,), {}))
        if groups is None:
            picks = {name: {space.names.index(name): None} for name in tensors}
        elif isinstance(groups, Mapping) and groups:
            picks = {name: dict(space.picks(group)) for name, group in groups.items()}  # type: ignore[arg-type]
        else:
            raise TypeError(
                f"groups maps names to filters, as in {{'head': 'fc'}}, but is {describe(groups)}."
            )

        def part(own: Mapping[int, Any], adjoint: Adjoint) -> Adjoint:
            named = {keys.get(space.names[n], space.names[n]): entries for n, entries in own.items()}
            return {
                key: adjoint[key]
                if entries is None
                else entries.embed(entries.extract(adjoint[key][None]))[0]
                for key, entries in named.items()
                if key in adjoint
            }

        parts = [functools.partial(part, own) for own in picks.values()]
        noise = space.split(space.noise(1))
        probe = {keys.get(name, name): stack[0] for name, stack in zip(space.names, noise, strict=True)}
        label = [[(key, float(t.sum())) for key, t in each(probe).items()] for each in parts]
        scores = self._by_example(self._answer(queries, measure, reduction, Split(parts), label).scores)
        return dict(zip(picks, scores.unbind(1), strict=True))

    @numerical
    def token_scores(
        self, queries: Any, examples: Any, measure: Loss | None = None, *, reduction: Reduction = None
    ) -> Tensor:
        """Split the scores of some training examples over the predictions in their loss.

        >>> run.token_scores(torch.tensor([[5.5]]), [2])
        tensor([[[3.]]])

        Args:
            queries: The examples to explain, as a batch, a list of examples, a `Dataset` or a `DataLoader`.
            examples: The training indices of n examples.
            measure: What to explain, called like the loss on each query. The default is the loss.
            reduction: `"sum"` or `"mean"` makes all queries count as one, at the cost of one.

        Returns:
            A tensor `(Q, n, T)`. In a language model, entry `t` is for the prediction made at position `t`,
            of the next token. Padding on the left is left out, and shorter examples are padded with zeros.
        """
        unique, places = self._indices(examples).unique(return_inverse=True)
        found = self._answer(queries, measure, reduction, Split(examples=unique), unique.tolist()).tokens
        return found[:, places.to(found.device)]

    @numerical
    def scores_by_step(
        self, queries: Any, examples: Any = None, measure: Loss | None = None, *, reduction: Reduction = None
    ) -> Tensor:
        """Split the scores over the training steps, to see when each example acted.

        >>> run.scores_by_step(torch.tensor([[5.5]]), [2])[0, :, 0]
        tensor([1., 2.])

        Args:
            queries: The examples to explain, as a batch, a list of examples, a `Dataset` or a `DataLoader`.
            examples: The training indices of n examples. The default is all of them.
            measure: What to explain, called like the loss on each query. The default is the loss.
            reduction: `"sum"` or `"mean"` makes all queries count as one, at the cost of one.

        Returns:
            A tensor `(Q, steps, n)`. :func:`fgrad.plot.by_step` draws one query's part.
        """
        return self._by_time(self._history().visits.steps, queries, examples, measure, reduction)

    @numerical
    def scores_by_epoch(
        self, queries: Any, examples: Any = None, measure: Loss | None = None, *, reduction: Reduction = None
    ) -> Tensor:
        """Split the scores over the epochs, which are the passes over the loader.

        >>> run.scores_by_epoch(torch.tensor([[5.5]])).shape
        torch.Size([1, 2, 3])

        Args:
            queries: The examples to explain, as a batch, a list of examples, a `Dataset` or a `DataLoader`.
            examples: The training indices of n examples. The default is all of them.
            measure: What to explain, called like the loss on each query. The default is the loss.
            reduction: `"sum"` or `"mean"` makes all queries count as one, at the cost of one.

        Returns:
            A tensor `(Q, epochs, n)`. :func:`fgrad.plot.by_step` draws one query's part.
        """
        return self._by_time(self._history().visits.epochs, queries, examples, measure, reduction)

    # Acting and trusting

    @numerical
    def rerun(self, without: Any = None, *, weights: Any = None) -> nn.Module:
        """Train again without some examples, with the same batches, dropout masks and rates.

        What the loop decided from values stays as it was recorded, such as a lower rate on a plateau, a
        skipped step or an early stop. With no arguments, the result is the recorded model.

        >>> run.rerun(without=[2]).weight
        Parameter containing:
        tensor([[0.3750]], requires_grad=True)

        Args:
            without: The indices of the examples to remove, or N booleans.
            weights: A weight of at least 0 for each of the N examples, where 1 leaves it as it was.

        Returns:
            A new model in eval mode.
        """
        history, length = self._history(), self._length()
        given = (
            torch.ones(length, dtype=torch.float64, device="cpu")
            if weights is None
            else torch.as_tensor(weights, dtype=torch.float64, device="cpu")
        )
        if given.shape != (length,) or not (given.isfinite() & (given >= 0)).all():
            raise ValueError(
                f"weights must be {length} finite numbers of at least 0, but is {describe(given)}."
            )
        if without is not None:
            listed = [without] if isinstance(without, int) or getattr(without, "ndim", None) == 0 else without
            given = given * (1 - removed_fraction("without", listed, length).double())
        return history.module(history.rerun(given))

    @numerical
    def measurements(
        self, queries: Any, measure: Loss | None = None, *, model: nn.Module | None = None
    ) -> Tensor:
        """Compute the value that the scores explain, for the recorded model or for a rerun.

        >>> query = torch.tensor([[5.5]])
        >>> run.measurements(query, model=run.rerun(without=[2])) - run.measurements(query)
        tensor([5.1328])

        Args:
            queries: The examples to explain, as a batch, a list of examples, a `Dataset` or a `DataLoader`.
            measure: What to explain, called like the loss on each query. The default is the loss.
            model: A model that `rerun` gave. The default is the recorded one.

        Returns:
            A measurement for each query, `(Q,)`.
        """
        history = self._history()
        return history.measurements(
            history.final if model is None else model, self._queries(queries), measure
        )

    @numerical
    def check(
        self,
        queries: Any,
        measure: Loss | None = None,
        *,
        reduction: Reduction = None,
        reruns: int = 8,
        size: int | None = None,
        key: Tensor | None = None,
        without: Any = None,
    ) -> Check:
        """Test the scores by training again without some examples, and comparing the changes.

        Each rerun costs one training.

        >>> run.check(torch.tensor([[5.5]]), reruns=3).correlation
        1.0

        Args:
            queries: The examples to explain, as a batch, a list of examples, a `Dataset` or a `DataLoader`.
            measure: What to explain, called like the loss on each query. The default is the loss.
            reduction: `"sum"` or `"mean"` makes all queries count as one, at the cost of one.
            reruns: How many reruns to do, at least 3.
            size: How many random examples each rerun leaves out. The default is 1% of them, rounded up.
            key: The random key that picks them. The default is a fixed one.
            without: Your own groups in place of random ones, with the indices to remove for each rerun.

        Returns:
            A :class:`Check`, whose `ok` says whether the scores predict retraining.
        """
        history = self._history()
        if without is None:
            without = random_groups(history.visits.examples.unique(), reruns, size, key_or_default(key))
        removed = removed_fractions(without, self._length())
        if len(removed) < 3:
            raise ValueError(f"A correlation needs at least 3 reruns, but there are {len(removed)}.")
        predicted, each = (
            self.group_effect(queries, removed, measure, reduction=reduction),
            self._queries(queries),
        )
        with self._ranks.jointly():
            before, real = history.measurements(history.final, each, measure), torch.zeros_like(predicted)
            for number in range(self._ranks.rank, len(removed), self._ranks.size):
                change = (
                    history.measurements(history.rerun(1 - removed[number].double()), each, measure) - before
                )
                real[:, number] = getattr(change, reduction)() if reduction else change
            return Check(
                predicted, self._ranks.sum(real), [part.nonzero()[:, 0].tolist() for part in removed]
            )

    # The rest is private

    def _table(self) -> Table:
        notes, recorder = [], self._recorder
        if recorder.journal.is_broken:
            notes.append("The recording broke off there, while training went on")
        if self._known and self._known[1].unrolling.removal.structure.is_coupled:
            notes.append("The examples of a batch interact, so the loss is run again without each")
        title = f"Run({counted(self.steps, 'step')}, {counted(self._length(), 'training example')})"
        return Table("\n".join([title, *notes]))

    @property
    def _sampling(self) -> Sampling:
        return Sampling(self._recorder.keeper.length())

    def _history(self) -> History:
        recorder, steps = self._recorder, self.steps
        if recorder.failure is not None and self._end is None:
            raise ReplayError(f"The recording failed. {recorder.failure}")
        if not steps:
            raise ValueError(
                "No step has been recorded yet. Train on the batches of run.loader, or call trainer.train()."
            )
        if recorder.journal.is_broken and self._end is None:
            raise ReplayError(
                f"The recording broke off after {steps} steps, while training went on, so it cannot explain "
                f"the final model. run.until({steps}) explains the model at that step."
            )
        if self._known is None and self._end is None and recorder.keeper.has_begun:
            now = recorder.keeper.step_of_model()
            if now not in (None, steps):
                warn(
                    f"Your model is as it was after {now} steps, but the run has {steps}. "
                    f"To explain it, ask run.until({now})."
                )
        if self._known is None or self._known[0] != (recorder.keeper.revision, steps):
            history = History(
                recorder.keeper.loop, recorder.journal, steps, self._ranks, self._shows_progress
            )
            self._known = (recorder.keeper.revision, steps), history, Answering(history)
        return self._known[1]

    def _queries(self, queries: Any) -> list[Any]:
        return each_query(queries, self._collate(), self._in_axes)

    def _answer(
        self, queries: Any, measure: Loss | None, reduction: Reduction, split: Split, label: Any = None
    ) -> Answer:
        with self._ranks.jointly():
            check_reduction(reduction)
            if measure is not None:
                check_callable(measure)
            self._history()
            assert self._known is not None
            answer = self._known[2].answer(
                Question(self._queries(queries), measure, reduction, self.smoothing, split, label)
            )
        if len(wild := (answer.growth > CHAOTIC_GROWTH).nonzero()):
            warn(
                f"The run may be too chaotic to predict: for queries {wild[:8, 0].tolist()}, an early change "
                f"grows up to {float(answer.growth.max()):.3g} times by its end. Their scores are then "
                "mostly noise. run.check(queries) tells."
            )
        return answer

    def _columns(self, queries: Any, measure: Loss | None, reduction: Reduction) -> Iterator[Columns]:
        scores = self._by_example(self._answer(queries, measure, reduction, Split()).scores[:, 0])
        yield Columns(scores[:, :0], [(0, scores)])

    def _by_example(self, visits: Tensor) -> Tensor:
        examples = self._history().visits.examples.to(visits.device)
        return visits.new_zeros(*visits.shape[:-1], self._length()).index_add_(-1, examples, visits)

    def _by_time(
        self, times: Tensor, queries: Any, examples: Any, measure: Loss | None, reduction: Reduction
    ) -> Tensor:
        chosen = torch.arange(self._length(), device="cpu") if examples is None else self._indices(examples)
        unique, places = chosen.unique(return_inverse=True)
        visited = self._history().visits.examples
        is_wanted, count = torch.isin(visited, unique), int(times[-1]) + 1
        cells = (times * len(unique) + torch.searchsorted(unique, visited))[is_wanted]
        scores = self._answer(queries, measure, reduction, Split()).scores[:, 0]
        found = scores.new_zeros(len(scores), count * len(unique))
        found.index_add_(1, cells.to(scores.device), scores[:, is_wanted.to(scores.device)])
        return found.view(len(scores), count, -1)[..., places.to(scores.device)]

    def _indices(self, examples: Any) -> Tensor:
        advice = f"examples must be a list of training indices from 0 to {self._length() - 1}"
        try:
            indices = torch.as_tensor(examples, device="cpu")
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"{advice}, but is {describe(examples)}.") from None
        is_integer = not (indices.is_floating_point() or indices.dtype == torch.bool)
        if indices.ndim != 1 or not is_integer or ((indices < 0) | (indices >= self._length())).any():
            raise ValueError(f"{advice}, but is {describe(indices)}.")
        return indices.long()
