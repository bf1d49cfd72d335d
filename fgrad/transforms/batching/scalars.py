"""Operations whose batching rules take the example axis for an axis of a 0-dim example."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fgrad._torch.operators import aten_spellings
from fgrad.calls.operands import spellings
from fgrad.transforms.batching.watcher import HANDLERS, MapWatcher, registers


@registers(HANDLERS, *spellings("roll"), *aten_spellings("roll"))
def _roll(watcher: MapWatcher, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if input.ndim else input[None].roll(*args, **kwargs).squeeze(0)
