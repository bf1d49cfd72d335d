"""Visiting a training run again: its batches in any order, and its states from last to first."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar, overload

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from fgrad import random
from fgrad._core.arguments import check_count
from fgrad._dataset.batches import Data
from fgrad._dataset.sampling import Sampling
from fgrad._dataset.training import Training
from fgrad.per_example.examples import Examples
from fgrad.tree.core import describe
from fgrad.tree.display import counted

S = TypeVar("S")

# If the checkpoints of two levels would take more than this, there are more levels, at a replay each.
CHECKPOINT_BYTES = 2**30


def pick(data: Data, indices: list[int]) -> Examples:
    if data.in_memory is not None:
        return data.in_memory.part(indices)
    assert data.loader is not None
    [examples] = data.loader.pick([indices], in_workers=False)
    return examples


class Epochs(Sequence[Tensor]):
    """The indices of each step, shuffled anew for each epoch. Only one epoch's order is held."""

    def __init__(
        self, sampling: Sampling, epochs: int, batch_size: int, key: Tensor, drops_last: bool
    ) -> None:
        self._sampling, self._epochs, self._batch_size = sampling, epochs, batch_size
        self._key = random.single(key).to("cpu", copy=True)
        self._per_epoch = max((math.floor if drops_last else math.ceil)(sampling.epoch_size / batch_size), 1)
        self._epoch, self._order = -1, torch.empty(0)

    def __len__(self) -> int:
        return self._epochs * self._per_epoch

    @overload
    def __getitem__(self, step: int) -> Tensor: ...
    @overload
    def __getitem__(self, step: slice) -> list[Tensor]: ...
    def __getitem__(self, step: int | slice) -> Tensor | list[Tensor]:
        if isinstance(step, slice):
            return [self[each] for each in range(len(self))[step]]
        epoch, number = divmod(range(len(self))[step], self._per_epoch)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, self._sampling.epoch(random.fold_in(self._key, epoch))
        return self._order[number * self._batch_size : (number + 1) * self._batch_size].clone()

    def __repr__(self) -> str:
        return f"Epochs({counted(self._epochs, 'epoch')} of {counted(self._per_epoch, 'step')})"


def schedule(
    training: Training,
    batches: Iterable[Any] | None,
    epochs: int | None,
    batch_size: int | None,
    key: Tensor | None,
) -> Sequence[Tensor]:
    """The indices of each step, from either way to give them."""
    data, loader = training.data, training.data.loader
    if data.size is None:
        raise TypeError(
            "data is a stream, or a DataLoader of ready-made batches, but unrolling picks examples by "
            "index. Pass tensors, or a Dataset with __getitem__ and __len__, or a DataLoader of one."
        )
    own = loader.own_batch_size if loader and isinstance(training.source, DataLoader) else None
    settings = {"epochs": epochs, "batch_size": batch_size, "key": key}
    if batches is not None:
        if extra := [name for name, value in settings.items() if value is not None]:
            raise TypeError(f"batches fixes the whole schedule, so leave out {' and '.join(extra)}.")
        return _checked_batches(batches, data.sampling.length)
    check_count("epochs", epochs)
    check_count("batch_size", batch_size)
    batch_size = settings["batch_size"] = batch_size or own
    if epochs is None or batch_size is None or key is None:
        missing = " and ".join(name for name, value in settings.items() if value is None)
        raise TypeError(
            f"The schedule lacks {missing}. Pass epochs=, batch_size= and a key= from fgrad.random.key(seed) "
            "to shuffle by; or pass batches=, with the indices of each step."
        )
    return Epochs(
        data.sampling, epochs, batch_size, key, bool(loader and loader.drops_last and batch_size == own)
    )


def _checked_batches(batches: Iterable[Any], size: int) -> tuple[Tensor, ...]:
    advice = "Give each step a list or tensor of indices into data, as torch.randperm(N).split(32) does."
    if not isinstance(batches, Iterable):
        raise TypeError(f"batches is {describe(batches)}. {advice}")
    checked = []
    for step, given in enumerate(batches):
        try:
            indices = torch.as_tensor(given.copy() if isinstance(given, np.ndarray) else given, device="cpu")
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"batches[{step}] is {describe(given)}. {advice}") from None
        if not indices.numel():
            raise ValueError(f"batches[{step}] is empty. Leave that step out.")
        is_integer = not (indices.is_floating_point() or indices.is_complex() or indices.dtype is torch.bool)
        if indices.ndim != 1 or not is_integer:
            raise TypeError(f"batches[{step}] is {describe(given)}, not a row of integers. {advice}")
        indices = indices.to(torch.int64, copy=True)
        if len(outside := indices[(indices < 0) | (indices >= size)]):
            raise IndexError(
                f"batches[{step}] has the index {int(outside[0])}, but data has {counted(size, 'example')}. "
                f"Use indices from 0 to {size - 1}."
            )
        checked.append(indices)
    if not checked:
        raise ValueError(f"batches is empty. {advice}")
    return tuple(checked)


class Checkpoints(Generic[S]):
    """Some states of a run, from which `advance(step, state)` recomputes the others.

    With L levels and T steps, about `L * T ** (1 / L)` states are held, and a way back takes L - 1 replays.
    """

    def __init__(self, steps: int, state_bytes: int) -> None:
        self._steps = steps
        for levels in itertools.count(2):
            self._pieces = max(2, math.ceil(steps ** (1 / levels)))
            # Below four pieces, a further level saves no memory.
            if levels * self._pieces * state_bytes <= CHECKPOINT_BYTES or self._pieces < 4:
                break
        self._kept: list[tuple[range, S]] = []

    def run(self, state: S, advance: Callable[[int, S], S]) -> S:
        """The state after all steps."""
        for piece in self._split(range(self._steps)):
            self._kept.append((piece, state))
            for step in piece:
                state = advance(step, state)
        return state

    def backwards(self, advance: Callable[[int, S], S]) -> Iterator[tuple[int, S]]:
        """Each step with the state before it, from the last step to the first."""
        pending = list(self._kept)
        while pending:
            steps, state = pending.pop()
            if len(steps) == 1:
                yield steps[0], state
                continue
            *earlier, last = self._split(steps)
            for piece in earlier:
                pending.append((piece, state))
                for step in piece:
                    state = advance(step, state)
            pending.append((last, state))

    def _split(self, steps: range) -> list[range]:
        length = math.ceil(len(steps) / self._pieces)
        return [steps[start : start + length] for start in range(0, len(steps), length)]
