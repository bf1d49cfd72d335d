"""How much to compute at once, and whether a result fits."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor


def pieces(count: int, elements_each: int, device: torch.device) -> list[slice]:
    """Slices of `range(count)` whose temporaries stay near the cache, or on a GPU keep it busy."""
    step = max((2**21 if device.type == "cpu" else 2**26) // max(elements_each, 1), 1)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def piecewise(compute: Callable[[slice], Tensor], parts: Sequence[slice], axis: int = 0) -> Tensor:
    return compute(parts[0]) if len(parts) == 1 else torch.cat([compute(part) for part in parts], axis)


def available(device: torch.device) -> int | None:
    """Free bytes, where that can be known."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type != "cpu":
        return None
    limits = []
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, ValueError, IndexError):
        limits.append(1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]))
    for container_limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(container_limit).read_text()))
    return min(limits, default=None)


def require(size: int, device: torch.device, what: str, remedy: str) -> None:
    if size > 2**26 and (free := available(device)) is not None and size > free:
        raise MemoryError(
            f"{what} needs {size / 1e9:,.1f} GB on {device}, but {free / 1e9:,.1f} GB are free. {remedy}"
        )
