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
    """`count` random subsets of `size` examples, as `(count, size)` booleans that are true for those kept.

    Each keeps `round(fraction * size)`. A larger `count` adds subsets and leaves the first ones as they are.

    >>> fgrad.influence.evaluate.random_subsets(10, 3).sum(1)
    tensor([5, 5, 5])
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
    """All `size` examples, then all but one for each index in `removed`, by default every index.

    >>> fgrad.influence.evaluate.leave_one_out_subsets(3, [2, 0]).int()
    tensor([[1, 1, 1],
            [1, 1, 0],
            [0, 1, 1]], dtype=torch.int32)
    """
    require_counts(size=size)
    indices = torch.arange(size) if removed is None else as_tensor("removed", removed, "(K,)", 1)
    is_integer = not indices.is_floating_point() and indices.dtype != torch.bool
    if not is_integer or indices.min() < 0 or indices.max() >= size:
        raise ValueError(f"removed must hold indices from 0 to {size - 1:,}, but is {indices}.")
    return torch.cat([torch.ones(1, size, dtype=torch.bool), torch.arange(size) != indices[:, None]])


class Trainer:
    """A recipe for training, to run on all of `data` or on many subsets at once.

    `loss(params, *batch)` is an ordinary batch loss. `init` is the initial parameters, or a function from a
    key to them. `data` is as for `fit`, and is read into memory as one batch. Each epoch is shuffled anew and
    ends in a short batch if need be; with `batch_size=None` it is one step on all the examples.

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
        """The parameters after training on all the data, or where the `(N,)` booleans `subset` are true.

        >>> loss, x = lambda w, x: (w - x).square().mean() / 2, torch.tensor([1.0, 2.0, 6.0])
        >>> trainer = fgrad.influence.evaluate.Trainer(loss, x[0], x, optimizer=fgrad.optim.sgd(1), epochs=1)
        >>> trainer.train([True, False, True])
        tensor(3.5000)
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
        """Train `seeds` models on each of the `(M, N)` subsets, and measure each on each query: `(M, S, Q)`.

        `queries` and `measure` are as for `Fitted.scores`. Seed `s` of subset `m` is the model that `train`
        gives for `fold_in(fold_in(key, s), m)`. With `paired` the key is `fold_in(key, s)`, so all subsets
        share a seed's initial parameters and order of examples. Up to `chunk_size` models whose subsets have
        the same size train together, and only their measurements are kept.

        >>> from fgrad.influence import evaluate
        >>> loss, x = lambda w, x: (w - x).square().mean() / 2, torch.tensor([1.0, 2.0, 6.0])
        >>> trainer = evaluate.Trainer(loss, x[0], x, optimizer=fgrad.optim.sgd(1), epochs=1)
        >>> trainer.retrain(evaluate.leave_one_out_subsets(3), torch.zeros(1)).flatten()
        tensor([4.5000, 8.0000, 6.1250, 1.1250])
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
        """The initial parameters and each step's example indices in `train(subset, key=key)`.

        >>> loss, x = lambda w, x: (w - x).square().mean(), torch.ones(5)
        >>> sgd = fgrad.optim.sgd(0.1)
        >>> trainer = fgrad.influence.evaluate.Trainer(loss, x[0], x, optimizer=sgd, epochs=2, batch_size=3)
        >>> initial, batches = trainer.replay()
        >>> [len(indices) for indices in batches]
        [3, 2, 3, 2]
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
