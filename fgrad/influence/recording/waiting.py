"""The batches that a loop has drawn and not yet used. It may skip some, or draw several ahead."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgrad.influence.recording.batches import Batch

_MOST = 1024


class Drawn(NamedTuple):
    batch: Batch
    context: dict[str, Any]


class Waiting:
    def __init__(self) -> None:
        self._drawn: list[Drawn] = []
        self._passed: list[Drawn] = []  # the last one taken and those before it, if that was a guess
        self._is_ahead = False  # whether the loop is known to draw ahead

    def __len__(self) -> int:
        return len(self._drawn)

    def add(self, drawn: Drawn) -> None:
        self._drawn, self._passed = [*self._drawn[-_MOST:], drawn], []

    def clear(self) -> None:
        self._drawn, self._passed = [], []

    def take(self, inputs: list[Tensor]) -> Drawn:
        """The one that holds the model's inputs, or else a guess, which replays check."""
        place, self._passed = 0 if self._is_ahead else len(self) - 1, []
        if len(self) > 1:
            own = [tensor.detach().cpu() for tensor in inputs]
            matches = [sum(_holds(drawn.batch, tensor) for tensor in own) for drawn in self._drawn]
            place = matches.index(max(matches)) if any(matches) else place
            self._passed = self._drawn if place and not any(matches) else []
        taken, self._drawn = self._drawn[place], self._drawn[place + 1 :]
        return taken

    def guess_again(self) -> Drawn | None:
        """The loop wants another without drawing one. So it drew ahead, and this is what it used last."""
        if not self._passed:
            return None
        first, *self._drawn = self._passed
        self._passed, self._is_ahead = [], True
        return first


def _holds(batch: Batch, tensor: Tensor) -> bool:
    alike = (own for own in batch.tensors() if own.numel() == tensor.numel())
    return any(torch.equal(own.to(tensor.dtype).flatten(), tensor.flatten()) for own in alike)
