"""Private names of single operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

RAW_STORAGE: tuple[Callable[..., Any], ...] = (Tensor.untyped_storage, Tensor.storage, Tensor._typed_storage)


def aten_spellings(*names: str) -> list[Callable[..., Any]]:
    """`torch.ops.aten.name` and its overloads, as an exported module calls them."""
    packets = [getattr(torch.ops.aten, name) for name in names]
    return [*packets, *(getattr(packet, overload) for packet in packets for overload in packet.overloads())]
