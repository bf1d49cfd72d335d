"""Attention masks of transformers, whose shortcuts would part the padded examples from the others.

It leaves a mask out where no position is padded, unless it is told that it cannot look at the values.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable

from torch import Tensor

from fgrad import _torch
from fgrad._core.watcher import running
from fgrad._torch.patches import patch


def without_shortcuts() -> contextlib.AbstractContextManager[None]:
    module = sys.modules.get("transformers.masking_utils")
    return (
        patch(module, "is_tracing", _or_mapped) if hasattr(module, "is_tracing") else contextlib.nullcontext()
    )


def _or_mapped(original: Callable[..., bool]) -> Callable[..., bool]:
    def is_tracing(tensor: object = None) -> bool:
        return original(tensor) or (
            bool(running.watchers) and isinstance(tensor, Tensor) and _is_uneven(tensor)
        )

    return is_tracing


def _is_uneven(mask: Tensor) -> bool:
    """If all its entries are equal, every example takes the same way, which may be the faster one."""
    with _torch.functions_unwatched(), _torch.Suspension(1):
        values = _torch.raw(mask)
        return _torch.is_mapped(mask) and bool((values != values.flatten()[:1]).any())
