"""The operator that stands for a whole loop in a graph."""

from __future__ import annotations

import contextlib
import contextvars
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fgrad._staging.loops.running import run
from fgrad._staging.loops.schedule import CompiledLoop
from fgrad._torch import library

_LOOPS: weakref.WeakValueDictionary[str, CompiledLoop] = weakref.WeakValueDictionary()
_skips_steps = contextvars.ContextVar("skips_steps", default=False)


@contextlib.contextmanager
def steps_skipped(is_skipped: bool) -> Iterator[None]:
    """For a trace that needs no values. Loops then give zeros."""
    token = _skips_steps.set(is_skipped)
    try:
        yield
    finally:
        _skips_steps.reset(token)


def registered(loop: CompiledLoop) -> CompiledLoop:
    """Itself or an equal one, which the operator finds for as long as somebody holds it."""
    return _LOOPS.setdefault(loop.key, loop)


def loop_at(key: str) -> CompiledLoop:
    return _LOOPS[key]


def _run(key: str, tensors: Sequence[Tensor], template: str = "") -> list[Tensor]:
    return _LOOPS[key].blanks() if _skips_steps.get() else run(_LOOPS[key], tensors)


def _defined(name: str, more: str = "") -> Any:
    _library.define(f"{name}(str key, Tensor[] tensors{more}) -> Tensor[]")
    _library.impl(name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fgrad::{name}", lambda key, *_: _LOOPS[key].blanks(), lib=_library)
    return getattr(torch.ops.fgrad, name).default


_library = torch.library.Library("fgrad", "FRAGMENT")
LOOP, PRINTING_LOOP = _defined("loop"), _defined("printing_loop", ", str template")
library.mark_as_effect(PRINTING_LOOP)
