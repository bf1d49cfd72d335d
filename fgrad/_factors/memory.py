"""How much to compute at once, and whether a result fits."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import psutil
import torch
from torch import Tensor

from fgrad._factors import cgroups


def pieces(count: int, elements_each: int, device: torch.device) -> list[slice]:
    """Slices of `range(count)` whose temporaries stay near the cache, or on a GPU keep it busy."""
    step = max((2**21 if device.type == "cpu" else 2**26) // max(elements_each, 1), 1)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def piecewise(compute: Callable[[slice], Tensor], parts: Sequence[slice], axis: int = 0) -> Tensor:
    return compute(parts[0]) if len(parts) == 1 else torch.cat([compute(part) for part in parts], axis)


class TooLargeError(MemoryError):
    """A refusal that smaller batches would not mend."""


def available(device: torch.device) -> int | None:
    """The bytes that this process can still get, where that can be known."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
        return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)
    if device.type == "mps":
        return max(torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory(), 0)
    if device.type != "cpu":
        return None
    return max(min([psutil.virtual_memory().available, *cgroups.free_bytes(), *_under_own_limits()]), 0)


def _under_own_limits() -> list[int]:
    """What `ulimit` and `prlimit` leave. They count memory that is mapped, even if it was never touched."""
    if not psutil.LINUX:
        return []
    process = psutil.Process()
    used = process.memory_info()
    pairs = (
        (process.rlimit(psutil.RLIMIT_DATA)[0], used.data),
        (process.rlimit(psutil.RLIMIT_AS)[0], used.vms),
    )
    return [limit - use for limit, use in pairs if limit != psutil.RLIM_INFINITY]


def require(size: int, device: torch.device, what: str, remedy: str) -> None:
    if size > 2**26 and (free := available(device)) is not None and size > free:
        raise TooLargeError(
            f"{what} needs {size / 1e9:,.1f} GB on {device}, but {free / 1e9:,.1f} GB are free. {remedy}"
        )
