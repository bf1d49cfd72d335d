"""`unrolled`: the derivative of a measurement through a whole training run."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fgrad import random, transforms
from fgrad._batching.batch import Axes
from fgrad._core.results import Loss
from fgrad._core.trees import floating_leaves, map_tensor_leaves, tensor_leaves
from fgrad._dataset.collated import Collated
from fgrad._dataset.gradients import Gradients
from fgrad._dataset.group import Group
from fgrad._dataset.objective.search import find_structure
from fgrad._dataset.objective.structure import Coupled, Mean, Structure
from fgrad._dataset.progress import Progress
from fgrad._dataset.reading import as_examples
from fgrad._dataset.sampling import Sampling
from fgrad._dataset.training import Training
from fgrad._dataset.watch import one_call
from fgrad._torch.devices import autocast_settings, under_autocast
from fgrad.errors import tolerating
from fgrad.influence.queries import Reduction, as_one, check_reduction, measured
from fgrad.influence.questions import Columns, Scorer
from fgrad.influence.replay import Checkpoints, pick, schedule
from fgrad.influence.step import Adjoint, Inputs, State, Step
from fgrad.optim import GradientTransformation
from fgrad.optim.optimizers import floors
from fgrad.per_example.values import keeping_example_axis
from fgrad.transforms.grad import MarkedCall
from fgrad.transforms.vmap import vmap
from fgrad.tree.core import Tree, describe
from fgrad.tree.display import counted

# Queries go back through the run together until their adjoints and scores take this much.
GROUP_BYTES = 2**30
# Within a step they go in chunks. An adjoint of this size is copied often, and stays in the cache ...
CHUNK_BYTES = 2**23
# ... and each query of a chunk needs a few times the memory of the batch's activations.
ACTIVATION_BYTES = 2**28

_SMOOTHING = "The default is 1, and 0 gives the exact derivative."


def unrolled(
    loss: Loss,
    params: Tree,
    data: Any,
    optimizer: GradientTransformation,
    *,
    epochs: int | None = None,
    batch_size: int | None = None,
    key: Tensor | None = None,
    batches: Iterable[Any] | None = None,
    dropout_key: Tensor | None = None,
    smoothing: float = 1.0,
    in_axes: Axes = 0,
    jit: bool = False,
    progress: bool = True,
) -> Unrolled:
    """Train a functional model, and score its examples by the derivative through the whole run.

    Unlike :func:`fit`, it needs no damping and no converged model, and it accounts for the optimizer, the
    schedule and the order of the batches. Give either `epochs`, `batch_size` and `key`, or `batches`. For a
    loop with `torch.optim`, use :func:`record`. :doc:`/docs/explanation/recorded-runs` says what the scores
    mean.

    >>> def loss(w, x):
    ...     return (w - x).square().mean() / 2
    >>> x, sgd = torch.tensor([0.0, 1.0, 5.0]), fgrad.optim.sgd(0.5)
    >>> run = fgrad.influence.unrolled(loss, torch.zeros(()), x, sgd, batches=[[0, 1, 2]] * 2)
    >>> run.params
    tensor(1.5000)
    >>> run.scores(torch.tensor([5.5]))
    tensor([[-2., -1.,  3.]])

    Args:
        loss: `loss(params, *batch)`, which each step descends as it is written. If it includes weight decay,
            score with a `measure` that does not.
        params: Where training starts. They are copied.
        data: The training examples, as for `fit`, but not a stream. Of a `DataLoader`, the dataset,
            `collate_fn`, batch size and the sampler's chances are used, in the main process.
        optimizer: One from `fgrad.optim`, or your own with `init` and `update`.
        epochs: The number of passes over the data.
        batch_size: The number of examples in a step. An epoch keeps its last short batch, unless a loader of
            this batch size has `drop_last=True`.
        key: The random key that shuffles each epoch.
        batches: The indices of each step's examples. They may repeat, and one that never occurs scores 0.
        dropout_key: If given, the loss gets a key as its last argument, and scoring needs a `measure`, which
            gets none. Example `i` at step `t` gets `fold_in(fold_in(dropout_key, t), i)`. Examples that
            interact share the key of the first in their batch. For masks that stay the same in all epochs,
            put `fgrad.random.split(key, N)` into `data` instead.
        smoothing: How much `adam`, `adamw` and `rmsprop` are smoothed in the derivative; 0 makes it exact.
            Training does not change. It adds `smoothing * v / B` under the root, where `v` is the run's last
            second moment and B the mean batch size. For RMSprop, that is scaled by
            `(1 - decay**t) / (1 - decay**T)` at step t of T. It also works inside `chain`, or an optimizer of
            yours that passes their state on as it is. Other optimizers get their exact derivative.
        in_axes: The axis of the examples in each argument of the loss, as for `fit`.
        jit: Whether to compile the steps, once for each shape of batch. It pays in runs of a minute or more.
        progress: Whether to show progress bars.

    Returns:
        An :class:`Unrolled`, with the trained parameters and the scores.

    Raises:
        FloatingPointError: A step gives NaN or inf. The message names the step, and the example if known.

    Note:
        - T steps hold about `2 * sqrt(T)` copies of the parameters and the optimizer's state, and scoring
          replays each step once. Beyond 1 GiB, the checkpoints nest: L levels hold about `L * T ** (1 / L)`
          copies and take L - 1 replays. Queries are scored in groups of about 1 GiB, with a pass for each.
          The time of a step grows with queries times parameters.
        - Scoring needs second derivatives. fgrad supplies exact ones for `EmbeddingBag`, sparse embeddings
          and `once_differentiable` Functions that are written in torch.
        - It takes central differences of CTC, the multi-margin losses, `segment_reduce` and Functions that
          leave torch, which runs them three or four more times for each query. Such a Function must not draw
          random numbers, and its backward must be the slope of its forward. An operator with a backward in
          C++ needs a second derivative of its own.
        - A target under `detach()` or `no_grad()` is followed. One that goes through `.item()` or NumPy is an
          error, and so is a change in place to `data` or to what the loss reads.
        - Buffers are not updated, and a batch with a list of strings or numbers runs one example at a time.
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer is {describe(optimizer)}, which has no init and update. "
            "Pass one from fgrad.optim, such as fgrad.optim.sgd(0.1)."
        )
    if isinstance(smoothing, bool) or not isinstance(smoothing, numbers.Real):
        raise TypeError(f"smoothing must be a number, but is {describe(smoothing)}. {_SMOOTHING}")
    if not 0 <= smoothing < math.inf:
        raise ValueError(f"smoothing must be finite and at least 0, but is {smoothing}. {_SMOOTHING}")
    dropout_key = None if dropout_key is None else random.single(dropout_key).clone()
    with torch.inference_mode(False), torch.no_grad(), one_call():
        training = Training(loss, params, data, None, in_axes, progress, Group())
        steps = schedule(training, batches, epochs, batch_size, key)
        return Unrolled(training, optimizer, steps, dropout_key, float(smoothing), jit)


class Unrolled(Scorer):
    """A finished training run that scores its N examples, made by :func:`unrolled`.

    A score is the first-order change of a query's measurement if the example is removed from the run. With a
    loss as the measurement, positive means that the example helped.

    >>> loss, sgd = lambda w, x: (x @ w).mean(), fgrad.optim.sgd(0.1)
    >>> fgrad.influence.unrolled(loss, torch.ones(3), torch.eye(3), sgd, batches=[[0, 1], [2, 0]])
    Unrolled(2 steps, 3 training examples, 3 parameters in 1 tensor)

    Attributes:
        params: The trained parameters.
        losses: The loss of each step, `(steps,)`.
        batches: The training indices of each step.
    """

    def __init__(
        self,
        training: Training,
        optimizer: GradientTransformation,
        batches: Sequence[Tensor],
        dropout_key: Tensor | None,
        smoothing: float,
        jit: bool,
    ) -> None:
        self.batches, self._training, self._dropout_key = batches, training, dropout_key
        self._visits, self._can_track_data = sum(map(len, batches)), True
        self._autocast, in_axes = autocast_settings(), training.in_axes
        params, loss = training.params.like_marked(training.params.marked), training.loss
        batch, keys = self._inputs(0)
        first, key = as_examples(batch, in_axes), [] if keys is None else [keys[0]]
        training.loss = lambda *args: loss(*args, *key)
        training.start_watching(first)
        kept = keeping_example_axis(loss, training.params, first, *key)
        start = params, optimizer.init(params)
        self._state_bytes = sum(tensor.nbytes for tensor in tensor_leaves(start))
        structure = self._structure(kept, params, None)
        self._train(Step(kept, optimizer, in_axes, structure), start, jit)
        # At the start, terms of the loss may all be zero, as they are with zero weights.
        if (later := self._structure(kept, self._final[0], structure)) is not structure:
            self._train(Step(kept, optimizer, in_axes, later), start, jit)
        # One of a step's B examples has about 1/B of the square of its gradient.
        self._floors = floors(self._final[1], smoothing * len(batches) / self._visits) if smoothing else {}
        self.params: Tree = map_tensor_leaves(torch.clone, self._final[0])
        self.losses = torch.tensor(self._losses)
        activations = self._step.activation_bytes(params, *self._inputs(0))
        self._chunk_size = max(
            1, min(CHUNK_BYTES // self._state_bytes, ACTIVATION_BYTES // (activations + 1))
        )

    @property
    def _sampling(self) -> Sampling:
        return Sampling(self._training.data.sampling.length)

    def _columns(self, queries: Any, measure: Loss | None, reduction: Reduction) -> Iterator[Columns]:
        groups = self._groups(queries, measure, reduction)
        while True:
            with under_autocast(self._autocast):  # as in training
                if (group := next(groups, None)) is None:
                    return
                scores = self._scores(group)
            yield Columns(scores[:, :0], [(0, scores)])

    def __repr__(self) -> str:
        space, examples = self._training.space, counted(self._sampling.length, "training example")
        extent = f"{counted(space.size, 'parameter')} in {counted(len(space.names), 'tensor')}"
        return f"Unrolled({counted(len(self.batches), 'step')}, {examples}, {extent})"

    def _structure(self, loss: Loss, params: Tree, known: Structure | None) -> Structure:
        training, key = self._training, [] if self._dropout_key is None else [self._moved(self._dropout_key)]
        # One step for each batch that differs from the others.
        steps = {b.numpy().tobytes(): step for step, b in enumerate(self.batches) if len(b) > 1}.values()
        if not steps:
            return known or Mean()
        batches = (as_examples(self._inputs(step)[0], training.in_axes) for step in steps)
        given = MarkedCall((params,), {}), batches, len(steps), training.is_low_precision
        return find_structure(lambda *args: loss(*args, *key), *given, known)

    def _train(self, step: Step, start: State, jit: bool) -> None:
        step.check_slope(start[0], *self._inputs(0))
        self._step = step
        self._forward = _compiled(step.forward) if jit else step.forward
        self._backward = _compiled(step.backward) if jit else step.backward
        self._checkpoints: Checkpoints[State] = Checkpoints(len(self.batches), self._state_bytes)
        self._losses: list[float] = []
        visits = 0

        def advance(step: int, state: State) -> State:
            nonlocal visits
            state, losses = self._forward(state, *self._inputs(step))
            self._check_finite(step, state, losses)
            self._losses.append(float(losses.mean()))
            visits += len(losses)
            progress.reach(visits)
            return state

        with Progress("training", self._visits, self._training.shows_progress) as progress:
            self._final = self._checkpoints.run(start, advance)

    def _replay(self, step: int, state: State) -> State:
        state, _ = self._forward(state, *self._inputs(step))
        return state

    def _inputs(self, step: int) -> tuple[Inputs, Tensor | None]:
        """A step's batch, and a key for each of its examples."""
        indices, keys = self.batches[step], None
        if self._dropout_key is not None:
            # By index, not by place in the batch, so that removing an example leaves the others' draws alone.
            keys = vmap(random.fold_in, (None, 0))(random.fold_in(self._dropout_key, step), indices)
        examples = self._training.moved(0, pick(self._training.data, indices.tolist())).examples
        if not isinstance(examples, Collated):
            return examples.whole(), self._moved(keys)
        examples.alike(range(examples.size))  # which collates them, outside the step's derivatives
        return examples, self._moved(keys)

    def _moved(self, keys: Any) -> Any:
        return None if keys is None else keys.to(self._training.space.device)

    def _groups(self, queries: Any, measure: Loss | None, reduction: Reduction) -> Iterator[list[Adjoint]]:
        """The adjoints after the last step: groups of chunks."""
        group: list[Adjoint] = []
        held, moments = 0, floating_leaves(self._final[1])
        for batch in self._gradients(queries, measure, reduction):
            for chunk in batch.split(self._chunk_size):
                # A measurement does not depend on the optimizer's last state.
                zeros = [moment.new_zeros(chunk.size, *moment.shape) for moment in moments]
                group.append(chunk.space.embed(chunk.dense()) + zeros)
                held += chunk.size * (self._state_bytes + self._sampling.length * chunk.space.dtype.itemsize)
                if held >= GROUP_BYTES:
                    yield group
                    group, held = [], 0
        if group:
            yield group

    def _gradients(self, queries: Any, measure: Loss | None, reduction: Reduction) -> Iterable[Gradients]:
        training, structure = self._training, self._step.structure
        check_reduction(reduction)
        training.check_unchanged()
        training.data_watch.check()
        if measure is None and self._dropout_key is not None:
            raise TypeError(
                "With dropout_key the loss takes a key, so it cannot be the measure too. Pass "
                "measure=, a function of (params, *batch) that runs the model with train=False."
            )
        queries = training.data.completed(queries, "queries", measure is not None)
        own = training.watch.as_measure(measure) if training.watch else measure
        measure = self._step.loss if own is None else own
        is_constant = own is None and isinstance(structure, Coupled) and structure.is_constant
        # Queries that are compared with each other must not be cut by what fits in memory.
        size = None if isinstance(structure, Coupled) else self._chunk_size
        final = Training(measure, self._final[0], queries, size, training.in_axes, False, Group(), "queries")
        batches = measured(final, measure, queries, is_constant)
        return as_one(zip(batches), reduction) if reduction else batches

    def _scores(self, group: list[Adjoint]) -> Tensor:
        first = group[0][0]
        dtype = torch.promote_types(first.dtype.to_real(), torch.float32)
        # Examples first, so that each step adds to whole rows.
        scores = first.new_zeros(self._sampling.length, sum(len(chunk[0]) for chunk in group), dtype=dtype)
        visits = 0
        with Progress("unrolling", self._visits, self._training.shows_progress) as progress:
            for step, state in self._checkpoints.backwards(self._replay):
                # In place, because the caller holds the list too, and would keep the first adjoints alive.
                group[:], slopes, losses = self._step_back(step, state, group)
                self._check_same(step, losses)
                if not slopes.isfinite().all():
                    raise FloatingPointError(
                        f"The derivative is not finite at step {step}, on the way back from step "
                        f"{len(self.batches) - 1}. It grows without bound where training is unstable: lower "
                        "the learning rate, or with Adam or RMSprop, raise smoothing."
                    )
                scores.index_add_(0, self.batches[step].to(scores.device), slopes.T.to(scores), alpha=-1)
                visits += len(losses)
                progress.reach(visits)
        return scores.T.contiguous()

    def _step_back(
        self, step: int, state: State, group: list[Adjoint]
    ) -> tuple[list[Adjoint], Tensor, Tensor]:
        inputs, found = self._inputs(step), None
        if self._can_track_data and len(group[0][0]) > 1:
            with tolerating():  # as from `x.numpy()` in the loss; any other cause comes up again below
                found = self._backward(state, *inputs, group, self._floors, True)
            self._can_track_data = found is not None
        adjoints, slopes, losses = found or self._backward(state, *inputs, group, self._floors, False)
        return adjoints, self._step.by_example(state[0], *inputs, slopes), losses

    def _check_finite(self, step: int, state: State, losses: Tensor) -> None:
        # One look at all of them, since on a GPU each look is a wait.
        flags = [tensor.isfinite().all().to(losses.device) for tensor in (losses, *floating_leaves(state))]
        if torch.stack(flags).all():
            return
        for index in self.batches[step][~losses.isfinite().cpu()].tolist():
            raise FloatingPointError(
                f"At step {step}, the loss of training example {index} is not "
                "finite. Look for NaN or inf in that example, or lower the learning rate."
            )
        raise FloatingPointError(
            f"Step {step} made the parameters or the optimizer's state not finite. Lower the learning "
            f"rate, or run fgrad.check on that step's examples: {_listed(self.batches[step])}."
        )

    def _check_same(self, step: int, losses: Tensor) -> None:
        now, before = float(losses.mean()), self._losses[step]
        # Loose, because other kernels serve where a second derivative is due.
        tolerance = torch.finfo(losses.dtype).eps ** (1 / 3)
        if not abs(now - before) <= tolerance * max(float(losses.abs().max()), abs(self._losses[0])):
            raise RuntimeError(
                f"The loss of step {step} was {before:.6g} in training, but is {now:.6g} in the replay. The "
                "data, and what the loss closes over, must stay as they were, and draw only from keys. On a "
                "GPU, call torch.use_deterministic_algorithms(True)."
            )


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """A batch that is collated again for each example has other shapes at each step."""
    fast = transforms.jit(function)
    return lambda *args: (function if isinstance(args[1], Collated) else fast)(*args)


def _listed(indices: Tensor, limit: int = 8) -> str:
    shown = ", ".join(map(str, indices[:limit].tolist()))
    return shown if len(indices) <= limit else f"{shown} and {len(indices) - limit:,} more"
