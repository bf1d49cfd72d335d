"""Writes to a state's tensors that no mode sees. They show afterwards, in versions and attributes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fgrad._torch import devices
from fgrad.nn.parameters import attributes_of


def may_write_unseen(reached: Iterable[Any]) -> bool:
    """Whether a model's first call had better run on copies: `weight.real = ...` is not reported either."""
    return any(
        type(item) is torch.jit.ScriptFunction or (issubclass(type(item), Tensor) and item.is_complex())
        for item in reached
    )


class Versions:
    """What some tensors were like before a call."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._versions = devices.versions(tensors)
        self._attributes = list(map(attributes_of, tensors)) if any(map(vars, tensors)) else None

    def written(self) -> list[int]:
        now = devices.versions(self._tensors)
        if now == self._versions:
            return []
        return [index for index, version in enumerate(now) if version != self._versions[index]]

    def undo_attributes(self) -> list[int]:
        """Put the attributes back, and say where they had changed."""
        if self._attributes is None and not any(map(vars, self._tensors)):
            return []
        changed = []
        for index, tensor in enumerate(self._tensors):
            before, now = self._attributes[index] if self._attributes else {}, attributes_of(tensor)
            if before.keys() != now.keys() or any(now[name] is not before[name] for name in now):
                changed.append(index)
                for name in now:
                    del vars(tensor)[name]
                vars(tensor).update(before)
        return changed
