"""Retraining many small models at once.

N training examples, Q queries, M subsets, S seeds for each subset, C models that train together.
"""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fgrad import optim, random, tree
from fgrad._core.arguments import check_callable, check_count, require_counts
from fgrad._core.indices import chunks
from fgrad._core.results import Loss
from fgrad._core.trees import map_tensor_leaves, tensor_leaves
from fgrad._dataset.batches import Data
from fgrad._dataset.checksums import checksum
from fgrad._dataset.collated import Collated
from fgrad._dataset.group import Group
from fgrad._dataset.progress import Progress
from fgrad._dataset.training import Training
from fgrad._dataset.watch import DataWatch, FunctionWatch, one_call
from fgrad.errors import ChangedError
from fgrad.influence.evaluate.arguments import as_booleans, as_tensor, key_or_default
from fgrad.influence.evaluate.measuring import measure_models, only_tensors
from fgrad.per_example.examples import Examples
from fgrad.transforms.grad import grad
from fgrad.transforms.vmap import vmap
from fgrad.tree.core import Tree, describe
from fgrad.tree.display import counted

# Models train together until their parameters and batches take this much. More fall out of the CPU's cache.
CHUNK_BYTES = 2**22


def random_subsets(size: int, count: int, fraction: float = 0.5, *, key: Tensor | None = None) -> Tensor:
    """Draw random subsets of the training data, all of one size, for :func:`lds`.

    >>> fgrad.influence.evaluate.random_subsets(10, 3).sum(1)
    tensor([5, 5, 5])

    Args:
        size: The number of training examples.
        count: How many subsets to draw. A larger count leaves the first ones as they are.
        fraction: The share to keep. Each subset has `round(fraction * size)` examples.
        key: The random key. The default is `fgrad.random.key(0)`.

    Returns:
        `(count, size)` booleans that are true where an example is kept.
    """
    require_counts(size=size, count=count)
    if not 0 < fraction < 1 or not 0 < (kept := round(fraction * size)) < size:
        raise ValueError(
            f"fraction is {fraction}, but a subset must keep some of the {counted(size, 'example')} and "
            "leave some out. Pass the share to keep, such as 0.5."
        )
    return torch.stack(
        [random.permutation(each, size) < kept for each in random.split(key_or_default(key), count)]
    )


def leave_one_out_subsets(size: int, removed: Any = None) -> Tensor:
    """Make the subsets for :func:`leave_one_out`. The first keeps all examples, and each other lacks one.

    >>> fgrad.influence.evaluate.leave_one_out_subsets(3, [2, 0]).int()
    tensor([[1, 1, 1],
            [1, 1, 0],
            [0, 1, 1]], dtype=torch.int32)

    Args:
        size: The number of training examples.
        removed: The K indices to leave out in turn. The default is every index.

    Returns:
        `(K + 1, size)` booleans that are true where an example is kept.
    """
    require_counts(size=size)
    indices = torch.arange(size) if removed is None else as_tensor("removed", removed, "(K,)", 1)
    is_integer = not indices.is_floating_point() and indices.dtype != torch.bool
    if not is_integer or indices.min() < 0 or indices.max() >= size:
        raise ValueError(f"removed must hold indices from 0 to {size - 1:,}, but is {indices}.")
    return torch.cat([torch.ones(1, size, dtype=torch.bool), torch.arange(size) != indices[:, None]])


class Trainer:
    """A recipe for training a small model, to run on all of the data or on many subsets at once.

    >>> trainer = fgrad.influence.evaluate.Trainer(
    ...     lambda w, x: (w - x).square().mean() / 2,
    ...     torch.zeros(()),
    ...     torch.tensor([1.0, 2.0, 6.0]),
    ...     optimizer=fgrad.optim.sgd(1.0),
    ...     epochs=1,
    ... )
    >>> trainer
    Trainer(3 training examples, 1 epoch in full batches)
    >>> trainer.train()
    tensor(3.)

    Args:
        loss: The training loss of a batch, `loss(params, *batch)`.
        init: The initial parameters, which are copied. Or a function from a random key to them, which gives
            each seed its own.
        data: The training data, in any form of :doc:`/docs/reference/data`, with examples on axis 0. It is
            read into memory as one batch, on the parameters' device.
        optimizer: An optimizer from :mod:`fgrad.optim`.
        epochs: The number of epochs. Each is shuffled anew.
        batch_size: The examples in a step. `None` makes each epoch one step on all examples. An epoch may end
            in a short batch, unless `data` is a loader of this batch size with `drop_last=True`.
        progress: Whether to show a bar during long trainings.

    Note:
        The loss gets no key and returns no buffers. So dropout must be off or have a fixed key, and the
        running statistics of batch norm stay as they are.

        A trainer keeps the values that the variables of `loss`, `init` and the optimizer's schedule had when
        it was made, so you can make several in a loop. If the data, or anything that those functions read, is
        changed in place, its calls raise an error.
    """

    @one_call()
    def __init__(
        self,
        loss: Loss,
        init: Tree | Callable[[Tensor], Tree],
        data: Any,
        *,
        optimizer: optim.GradientTransformation,
        epochs: int,
        batch_size: int | None = None,
        progress: bool = True,
    ) -> None:
        require_counts(epochs=epochs)
        check_count("batch_size", batch_size)
        if not isinstance(optimizer, optim.GradientTransformation | optim.MultiSteps):
            raise TypeError(
                f"optimizer is {describe(optimizer)}. Pass one from fgrad.optim, such as sgd(0.1)."
            )
        if isinstance(init, torch.nn.Module):
            raise TypeError("init is a module. Pass the params that fgrad.nn.make_functional gives for it.")
        self._optimizer, self._update = optimizer, FunctionWatch(optimizer.update, "the optimizer")
        self._watches: list[FunctionWatch | DataWatch] = [self._update]
        self._epochs, self._batch_size = epochs, batch_size
        if callable(init):
            self._watches.append(watch := FunctionWatch(init, "init"))
            self._init = watch.function
            init = tree.unstack(self._initial(random.key(0)[None]))[0]
        else:
            self._init = map_tensor_leaves(lambda tensor: tensor.detach().clone(), init)
        if not (tensors := tensor_leaves(init)):
            raise ValueError("init gives no tensors. Select at least one, as with trainable=.")
        self._training = training = Training(loss, init, data, sys.maxsize, 0, progress, Group())
        self._device, self._params_bytes = tensors[0].device, sum(tensor.nbytes for tensor in tensors)
        self._examples = _in_memory(training.data).to(self._device)
        self._sampling = sampling = training.data.sampling
        self._size = sampling.length
        self._positions = sampling.placed(torch.arange(sampling.size, device=self._device))
        self._is_drawn = sampling.placed(torch.ones(sampling.size, dtype=torch.bool))
        self._data = (
            None if isinstance(self._examples, Collated) else only_tensors(self._examples.whole(), "data")
        )
        training.start_watching(self._examples)
        self._watches.append(DataWatch(self._examples.tensors))
        self._items_checksum = self._checksum_of_items()

    @one_call()
    def train(self, subset: Any = None, *, key: Tensor | None = None) -> Tree:
        """Train one model.

        >>> loss, x = lambda w, x: (w - x).square().mean() / 2, torch.tensor([1.0, 2.0, 6.0])
        >>> trainer = fgrad.influence.evaluate.Trainer(loss, x[0], x, optimizer=fgrad.optim.sgd(1), epochs=1)
        >>> trainer.train([True, False, True])
        tensor(3.5000)

        Args:
            subset: `(N,)` booleans that are true for the examples to train on. The default is all of them.
            key: The key for `init` and the order of the examples. The default is `fgrad.random.key(0)`.

        Returns:
            The trained parameters.
        """
        self._check_unchanged()
        kept = self._one_subset(subset)
        with Progress("training", int(kept.sum()) * self._epochs, self._training.shows_progress) as progress:
            return tree.unstack(self._train(kept, key_or_default(key)[None], progress, 0))[0]

    @one_call()
    def retrain(
        self,
        subsets: Any,
        queries: Any,
        measure: Loss | None = None,
        *,
        seeds: int = 1,
        paired: bool = False,
        key: Tensor | None = None,
        chunk_size: int | None = None,
    ) -> Tensor:
        """Train a model on each subset, and measure it on each query.

        Models whose subsets have the same size train together, and only their measurements are kept. With a
        weighted sampler, or batches that cannot be sliced, they train one at a time.

        >>> from fgrad.influence import evaluate
        >>> loss, x = lambda w, x: (w - x).square().mean() / 2, torch.tensor([1.0, 2.0, 6.0])
        >>> trainer = evaluate.Trainer(loss, x[0], x, optimizer=fgrad.optim.sgd(1), epochs=1)
        >>> trainer.retrain(evaluate.leave_one_out_subsets(3), torch.zeros(1)).flatten()
        tensor([4.5000, 8.0000, 6.1250, 1.1250])

        Args:
            subsets: `(M, N)` booleans that are true where an example is kept. Examples that a loader's
                sampler never draws are in no subset.
            queries: The Q examples to measure on, in any form that data takes.
            measure: What to measure at each query. It defaults to the loss, with any weight decay in it.
            seeds: How many models S to train on each subset.
            paired: Whether all subsets share a seed's initial parameters and order of examples.
            key: The default is `fgrad.random.key(0)`. Seed `s` of subset `m` is the model that `train` gives
                for `fold_in(fold_in(key, s), m)`, or with `paired` for `fold_in(key, s)`.
            chunk_size: How many models train together, which changes results only by rounding. The default
                fits their parameters and batches into 4 MiB, which suits a CPU's cache.

        Returns:
            The measurements, `(M, S, Q)`.

        Raises:
            FloatingPointError: A measurement is not finite. The message has the subset, the seed and the
                query.
        """
        self._check_unchanged()
        kept = self._checked(as_booleans("subsets", subsets, "(M, N)", 2), "subsets")
        training = self._training
        queries = training.data.completed(queries, "queries", measure is not None)
        own = training.watch.as_measure(measure) if training.watch else measure
        measure = training.loss if own is None else own
        check_callable(measure)
        require_counts(seeds=seeds)
        check_count("chunk_size", chunk_size)
        # Batches of the training's size make measuring take no more memory than a step.
        batches = Data(queries, "queries", 0, self._batch_size or self._size, training.space.dtype.to_real())
        key = key_or_default(key)
        # A fault in the measure should show now, not after the first training.
        measure_models(measure, self._initial(key[None]), batches, self._device)
        results: dict[tuple[int, int], Tensor] = {}
        done = 0
        with Progress(
            "retraining", int(kept.sum()) * seeds * self._epochs, self._training.shows_progress
        ) as progress:
            for models in self._chunks(kept, seeds, chunk_size):
                keys = [random.fold_in(key, seed) for _, seed in models]
                if not paired:
                    keys = [random.fold_in(each, row) for each, (row, _) in zip(keys, models, strict=True)]
                rows = kept[[row for row, _ in models]]
                measured = measure_models(
                    measure, self._train(rows, torch.stack(keys), progress, done), batches, self._device
                )
                _check_measured(measured, models)
                results.update(zip(models, measured, strict=True))
                done += int(rows.sum()) * self._epochs
        return torch.stack([results[model] for model in sorted(results)]).reshape(len(kept), seeds, -1)

    @one_call()
    def replay(self, subset: Any = None, *, key: Tensor | None = None) -> tuple[Tree, list[Tensor]]:
        """Give the start and the batches of a call of `train`, so that `unrolled` can follow the same run.

        >>> loss, x = lambda w, x: (w - x).square().mean(), torch.ones(5)
        >>> sgd = fgrad.optim.sgd(0.1)
        >>> trainer = fgrad.influence.evaluate.Trainer(loss, x[0], x, optimizer=sgd, epochs=2, batch_size=3)
        >>> initial, batches = trainer.replay()
        >>> [len(indices) for indices in batches]
        [3, 2, 3, 2]

        Args:
            subset: As for :meth:`train`.
            key: As for :meth:`train`.

        Returns:
            The initial parameters, and a list with the example indices of each step.
        """
        self._check_unchanged()
        keys = key_or_default(key)[None]
        batches = [indices[0] for indices in self._batches(self._one_subset(subset), keys)]
        return tree.unstack(self._initial(keys))[0], batches

    def __repr__(self) -> str:
        batches = "full batches" if self._batch_size is None else f"batches of {self._batch_size:,}"
        examples, epochs = counted(self._size, "training example"), counted(self._epochs, "epoch")
        return f"Trainer({examples}, {epochs} in {batches})"

    def _check_unchanged(self) -> None:
        self._training.check_unchanged()
        for watch in self._watches:
            watch.check()
        if self._checksum_of_items() != self._items_checksum:
            raise ChangedError(
                "The dataset has been changed in place since it was given. Make a new Trainer."
            )

    def _checksum_of_items(self) -> int | None:
        """A batch that is collated again at each step reads the dataset's own items."""
        if self._data is not None:
            return None
        return checksum(self._examples.part(range(self._examples.size)[::-1]).tensors)

    def _one_subset(self, subset: Any) -> Tensor:
        if subset is None:
            return self._is_drawn[None]
        return self._checked(as_booleans("subset", subset, "(N,)", 1)[None], "subset")

    def _checked(self, kept: Tensor, name: str) -> Tensor:
        if kept.shape[1] != self._size:
            raise ValueError(
                f"data has {counted(self._size, 'example')}, but the last axis of {name} has "
                f"{kept.shape[1]:,}. Give one boolean for each training example."
            )
        kept = kept & self._is_drawn
        if not kept.any(1).all():
            raise ValueError(f"Subset {int(kept.any(1).int().argmin())} is empty. Keep at least one example.")
        return kept

    def _chunks(self, kept: Tensor, seeds: int, chunk_size: int | None) -> Iterator[list[tuple[int, int]]]:
        """(subset, seed) pairs that can train together: their batches have the same shapes."""
        sizes = kept.sum(1)
        if self._data is None or self._sampling.visits is not None:  # then no two are known to
            chunk_size = 1
        example_bytes = sum(tensor.nbytes for tensor in tensor_leaves(self._data)) // self._sampling.size
        for size in sizes.unique().tolist():
            models = list(itertools.product((sizes == size).nonzero()[:, 0].tolist(), range(seeds)))
            model_bytes = self._params_bytes + example_bytes * min(self._batch_size or size, size)
            for chunk in chunks(len(models), chunk_size or max(CHUNK_BYTES // model_bytes, 1)):
                yield models[chunk.start : chunk.stop]

    def _initial(self, keys: Tensor) -> Tree:
        def one(key: Tensor) -> Tree:
            return self._init(random.split(key)[0]) if callable(self._init) else self._init

        # Autograd would otherwise record every step.
        return map_tensor_leaves(Tensor.detach, vmap(one)(keys))

    def _batches(self, kept: Tensor, keys: Tensor) -> Iterator[Tensor]:
        """Each step's example indices, `(C, B)`."""

        def shuffled(key: Tensor, epoch: int) -> Tensor:
            return random.permutation(random.fold_in(random.split(key)[1], epoch), self._size)

        for epoch in range(self._epochs):
            # All N are shuffled, so that one key puts the examples that two subsets share in the same order.
            if self._sampling.visits is not None:
                order = self._sampling.epoch(random.fold_in(random.split(keys[0])[1], epoch).cpu())[None]
            elif self._batch_size is None:
                order = torch.arange(self._size).expand_as(kept)
            else:
                order = vmap(shuffled, in_axes=(0, None))(keys, epoch).cpu()
            order = order[kept.gather(1, order)].reshape(len(kept), -1)
            loader, size = self._training.data.loader, self._batch_size
            if loader and loader.drops_last and size and size == loader.own_batch_size:
                order = order[:, : max(order.shape[1] // size, 1) * size]
            if order.numel():
                yield from order.to(self._device).split(self._batch_size or order.shape[1], 1)

    def _train(self, kept: Tensor, keys: Tensor, progress: Progress, done: int) -> Tree:
        gradient = grad(self._training.loss)

        def step(params: Tree, state: Tree, batch: tuple[Any, ...]) -> tuple[Tree, Tree]:
            updates, state = self._update.function(gradient(params, *batch), state, params)
            return optim.apply_updates(params, updates), state

        mapped = vmap(step)
        with torch.no_grad():
            params = self._initial(keys)
            state = vmap(self._optimizer.init)(params)
            for indices in self._batches(kept, keys):
                positions = self._positions[indices]
                if self._data is not None:
                    params, state = mapped(
                        params, state, map_tensor_leaves(operator.itemgetter(positions), self._data)
                    )
                else:
                    batch = self._examples.part(positions[0].tolist()).whole()
                    alone = map_tensor_leaves(operator.itemgetter(0), (params, state))
                    params, state = tree.stack([step(alone[0], alone[1], batch)])
                done += indices.numel()
                progress.reach(done)
        return params


def _check_measured(measured: Tensor, models: list[tuple[int, int]]) -> None:
    if not measured.isfinite().all():
        model, query = (~measured.isfinite()).nonzero()[0].tolist()
        raise FloatingPointError(
            f"The model of subset {models[model][0]}, seed {models[model][1]} measures "
            f"{float(measured[model, query])} on query {query}. If training diverged, lower the learning "
            "rate; else look for NaN or inf in the data and that query."
        )


def _in_memory(data: Data) -> Examples:
    if data.loader is not None and data.size is not None:
        [whole] = data.loader.read([range(data.size)])
        return whole
    (_, whole), *more = data
    if more:
        raise ValueError(
            "data yields ready-made batches, which cannot be shuffled. Pass its examples instead."
        )
    return whole
