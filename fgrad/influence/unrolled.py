"""`unrolled`: the derivative of a measurement through a whole training run."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fgrad import _torch, random, transforms, tree
from fgrad.data.collated import Collated
from fgrad.data.forms import float_type
from fgrad.data.group import Group
from fgrad.data.objective.search import find_structure
from fgrad.data.objective.structure import Coupled, Mean, Structure
from fgrad.data.progress import Progress
from fgrad.data.reading import as_examples
from fgrad.data.training import Loss, Training
from fgrad.data.watch import DataWatch, LossWatch, one_call
from fgrad.errors import tolerating
from fgrad.influence.queries import Reduction, check_reduction
from fgrad.influence.ranking import TopK, check_k, of_matrix, stacked
from fgrad.influence.replay import Checkpoints, IndexedData, schedule
from fgrad.influence.step import Adjoint, Inputs, State, Step
from fgrad.optim import GradientTransformation
from fgrad.per_example.values import keeping_example_axis
from fgrad.transforms.axes import Axes
from fgrad.transforms.grad import MarkedCall, check_callable
from fgrad.transforms.linear import floating_leaves
from fgrad.transforms.reverse import autocast_settings, map_tensor_leaves, tensor_leaves
from fgrad.transforms.snapshot import Snapshot
from fgrad.transforms.vmap import vmap
from fgrad.tree.core import Tree, describe
from fgrad.tree.display import counted

# Queries go back through the run together until their adjoints and scores take this much.
GROUP_BYTES = 2**30
# Within a step they go in chunks. An adjoint of this size is copied often, and stays in the cache ...
CHUNK_BYTES = 2**23
# ... and each query of a chunk needs a few times the memory of the batch's activations.
ACTIVATION_BYTES = 2**28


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
    in_axes: Axes = 0,
    jit: bool = False,
    progress: bool = True,
) -> Unrolled:
    """Train from `params`, and prepare to score the N training examples by the derivative through that run.

    The schedule is either `epochs`, `batch_size` and a `key` to shuffle by, or `batches`, the indices of each
    step. A step descends the loss of its batch. To remove an example is to leave it out of its
    batches. With `dropout_key`, the loss gets one more
    argument: a new key for each example at each step. `jit` compiles the steps, which pays in long runs.

    >>> def loss(w, x):
    ...     return (w - x).square().mean() / 2
    >>> x, sgd = torch.tensor([0.0, 1.0, 5.0]), fgrad.optim.sgd(0.5)
    >>> run = fgrad.influence.unrolled(loss, torch.zeros(()), x, sgd, batches=[[0, 1, 2]] * 2)
    >>> run.params
    tensor(1.5000)
    >>> run.scores(torch.tensor([5.5]))
    tensor([[-2., -1.,  3.]])
    """
    check_callable(loss)
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer is {describe(optimizer)}, which has no init and update. "
            "Pass one from fgrad.optim, such as fgrad.optim.sgd(0.1)."
        )
    indexed = IndexedData(data, in_axes, float_type(params))
    steps = schedule(indexed, batches, epochs, batch_size, key)
    dropout_key = None if dropout_key is None else random.single(dropout_key).clone()
    with torch.inference_mode(False), torch.no_grad(), one_call():
        return Unrolled(loss, optimizer, in_axes, params, indexed, steps, dropout_key, jit, progress)


class Unrolled:
    """A training run, and the scores of its N examples. Made by `unrolled`.

    `params` is the result of the run, `batches` has each step's indices, and `losses` each step's loss.

    >>> loss, sgd = lambda w, x: (x @ w).mean(), fgrad.optim.sgd(0.1)
    >>> fgrad.influence.unrolled(loss, torch.ones(3), torch.eye(3), sgd, batches=[[0, 1], [2, 0]])
    Unrolled(2 steps, 3 training examples, 3 parameters in 1 tensor)
    """

    def __init__(
        self,
        loss: Loss,
        optimizer: GradientTransformation,
        in_axes: Axes,
        params: Tree,
        data: IndexedData,
        batches: Sequence[Tensor],
        dropout_key: Tensor | None,
        jit: bool,
        progress: bool,
    ) -> None:
        self.batches, self._data = batches, data
        self._dropout_key, self._progress = dropout_key, progress
        self._visits = sum(map(len, batches))
        self._can_track_data = True

        given = MarkedCall((params,), {})
        if not given.marked:
            raise ValueError("params is empty. Select at least one tensor, as with trainable=.")
        devices = {tensor.device for tensor in given.marked}
        self._device = devices.pop() if len(devices) == 1 else None
        params = given.like_marked([tensor.detach().clone() for tensor in given.marked])
        snapshot = Snapshot(loss)
        loss, (batch, keys) = snapshot.function, self._inputs(0)
        key = [] if keys is None else [keys[0]]
        self._data_watch = DataWatch(data.tensors_at_hand)
        self._watch = LossWatch(
            snapshot,
            lambda *args: snapshot.function(*args, *key),
            MarkedCall((params,), {}),
            set(map(_torch.storage_key, given.marked)),
            as_examples(batch, in_axes),
            bool(autocast_settings()) or any(tensor.itemsize < 4 for tensor in given.marked),
        )
        loss = keeping_example_axis(loss, MarkedCall((params,), {}), as_examples(batch, in_axes), *key)
        start = params, optimizer.init(params)
        self._state_bytes = sum(tensor.nbytes for tensor in tensor_leaves(start))
        structure = self._structure(loss, params, in_axes, None)
        self._train(Step(loss, optimizer, in_axes, structure), start, jit)
        # At the start, terms of the loss may all be zero, as they are with zero weights.
        if (later := self._structure(loss, self._final[0], in_axes, structure)) is not structure:
            self._train(Step(loss, optimizer, in_axes, later), start, jit)
        self.params: Tree = map_tensor_leaves(torch.clone, self._final[0])
        self.losses = torch.tensor(self._losses)
        activations = self._step.activation_bytes(params, *self._inputs(0))
        self._chunk_size = max(
            1, min(CHUNK_BYTES // self._state_bytes, ACTIVATION_BYTES // (activations + 1))
        )

    def scores(self, queries: Any, measure: Loss | None = None, *, reduction: Reduction = None) -> Tensor:
        """The first-order change of each query's measurement if a training example is removed, `(Q, N)`.

        `measure` has the signature of the loss, and defaults to it: then positive means that the example
        helped. With `reduction`, the queries count as one, at the cost of one, and the shape is `(1, N)`.

        >>> loss, sgd = lambda w, x: (x @ w).mean(), fgrad.optim.sgd(4.0)
        >>> run = fgrad.influence.unrolled(loss, torch.ones(2), torch.eye(2), sgd, batches=[[0, 1]])
        >>> run.scores(torch.tensor([[1.0, 0.0], [2.0, 0.0]]), reduction="sum")
        tensor([[ 3., -3.]])
        """
        with torch.inference_mode(False), torch.no_grad(), one_call():
            return torch.cat([self._scores(group) for group in self._groups(queries, measure, reduction)])

    def top_k(
        self,
        queries: Any,
        k: int,
        measure: Loss | None = None,
        *,
        largest: bool = True,
        reduction: Reduction = None,
    ) -> TopK:
        """Each query's `k` highest scores and their training indices: `(values, indices)`, both `(Q, k)`.

        With `largest=False`, the lowest. Equal scores go by index.

        >>> loss, sgd = lambda w, x: (x @ w).mean(), fgrad.optim.sgd(4.0)
        >>> run = fgrad.influence.unrolled(loss, torch.ones(2), torch.eye(2), sgd, batches=[[0, 1]])
        >>> run.top_k(torch.tensor([[0.0, 2.0]]), k=1)
        TopK(values=tensor([[2.]]), indices=tensor([[1]]))
        """
        check_k(k, self._data.size)
        with torch.inference_mode(False), torch.no_grad(), one_call():
            groups = self._groups(queries, measure, reduction)
            return stacked([of_matrix(self._scores(group), k, largest) for group in groups])

    def __repr__(self) -> str:
        tensors = tensor_leaves(self._final[0])
        parameters = counted(sum(tensor.numel() for tensor in tensors), "parameter")
        return (
            f"Unrolled({counted(len(self.batches), 'step')}, {counted(self._data.size, 'training example')}, "
            f"{parameters} in {counted(len(tensors), 'tensor')})"
        )

    def _structure(self, loss: Loss, params: Tree, in_axes: Axes, known: Structure | None) -> Structure:
        key = [] if self._dropout_key is None else [self._moved(self._dropout_key)]
        steps = (step for step, indices in enumerate(self.batches) if len(indices) > 1)
        batches = (as_examples(self._inputs(step)[0], in_axes) for step in steps)
        if (first := next(batches, None)) is None:
            return known or Mean()
        is_low_precision = bool(autocast_settings()) or any(t.itemsize < 4 for t in tensor_leaves(params))
        return find_structure(
            lambda *args: loss(*args, *key),
            MarkedCall((params,), {}),
            itertools.chain([first], batches),
            self._data.tensors_at_hand or first.tensors,
            is_low_precision,
            known,
        )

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

        with Progress("training", self._visits, self._progress) as progress:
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
        batch: Any = self._data.batch(indices.tolist())
        if isinstance(batch, Collated):
            batch = batch if self._device is None else batch.to(self._device)
            batch.alike(range(batch.size))  # which collates them, outside the step's derivatives
        return self._moved(batch), self._moved(keys)

    def _moved(self, values: Tree) -> Tree:
        return values if self._device is None else tree.to(values, device=self._device)

    def _groups(self, queries: Any, measure: Loss | None, reduction: Reduction) -> Iterator[list[Adjoint]]:
        """The adjoints after the last step: groups of chunks."""
        check_reduction(reduction)
        self._watch.check()
        self._data_watch.check()
        if measure is None and self._dropout_key is not None:
            raise TypeError(
                "With dropout_key the loss takes a key, so it cannot be the measure too. Pass "
                "measure=, a function of (params, *batch) that runs the model with train=False."
            )
        queries = self._data.data.completed(queries, "queries", measure is not None)
        measure = self._step.loss if (own := self._watch.as_measure(measure)) is None else own
        check_callable(measure)
        chunks = self._gradients(measure, queries, reduction is not None)
        if reduction is not None:
            count, total = next(chunks)
            for size, chunk in chunks:
                count, total = count + size, tree.add(total, chunk)
            yield [self._adjoint(tree.scale(total, 1 / count if reduction == "mean" else 1))]
            return
        group: list[Adjoint] = []
        held = 0
        for _, chunk in chunks:
            group.append(self._adjoint(chunk))
            held += len(chunk[0]) * (self._state_bytes + self._data.size * chunk[0].itemsize)
            if held >= GROUP_BYTES:
                yield group
                group, held = [], 0
        if group:
            yield group

    def _gradients(self, measure: Loss, queries: Any, summed: bool) -> Iterator[tuple[int, list[Tensor]]]:
        """For each chunk of queries, their number and their gradients."""
        structure = self._step.structure
        is_constant = isinstance(structure, Coupled) and structure.is_constant
        # Queries that are compared with each other must not be cut by what fits in memory.
        batch_size = None if isinstance(structure, Coupled) else self._chunk_size
        final = Training(
            measure, self._final[0], queries, batch_size, self._step.in_axes, False, Group(), "queries"
        )
        for batch in final.measured(measure, queries, is_constant and measure is self._step.loss):
            for part in batch.split(self._chunk_size):
                yield (
                    part.size - (batch.undrawn if part.start == batch.start else 0),
                    final.space.embed(part.sum() if summed else part.dense()),
                )

    def _adjoint(self, gradients: list[Tensor]) -> Adjoint:
        """A measurement does not depend on the optimizer's last state."""
        moments = floating_leaves(self._final[1])
        return gradients + [moment.new_zeros(len(gradients[0]), *moment.shape) for moment in moments]

    def _scores(self, group: list[Adjoint]) -> Tensor:
        first = group[0][0]
        dtype = torch.promote_types(first.dtype.to_real(), torch.float32)
        # Examples first, so that each step adds to whole rows.
        scores = first.new_zeros(self._data.size, sum(len(chunk[0]) for chunk in group), dtype=dtype)
        visits = 0
        with Progress("unrolling", self._visits, self._progress) as progress:
            for step, state in self._checkpoints.backwards(self._replay):
                # In place, because the caller holds the list too, and would keep the first adjoints alive.
                group[:], slopes, losses = self._step_back(step, state, group)
                self._check_same(step, losses)
                if not slopes.isfinite().all():
                    raise FloatingPointError(
                        f"The derivative is not finite at step {step}, on the way back from step "
                        f"{len(self.batches) - 1}. It grows without bound where training is unstable: lower "
                        "the learning rate, or raise eps or eps_root of Adam or RMSprop."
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
                found = self._backward(state, *inputs, group, True)
            self._can_track_data = found is not None
        adjoints, slopes, losses = found or self._backward(state, *inputs, group, False)
        return adjoints, self._step.by_example(state[0], *inputs, slopes), losses

    def _check_finite(self, step: int, state: State, losses: Tensor) -> None:
        # One look at all of them, since on a GPU each look is a wait.
        flags = [tensor.isfinite().all().to(losses.device) for tensor in (losses, *floating_leaves(state))]
        if torch.stack(flags).all():
            return
        if (place := _first_not_finite(losses)) is not None:
            raise FloatingPointError(
                f"At step {step}, the loss of training example {int(self.batches[step][place])} is not "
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
    return lambda state, batch, *rest: (function if isinstance(batch, Collated) else fast)(
        state, batch, *rest
    )


def _first_not_finite(values: Tensor) -> int | None:
    is_finite = values.isfinite()
    return None if is_finite.all() else int(is_finite.int().argmin())


def _listed(indices: Tensor, limit: int = 8) -> str:
    shown = ", ".join(map(str, indices[:limit].tolist()))
    return shown if len(indices) <= limit else f"{shown} and {len(indices) - limit:,} more"
