"""Activation checkpoints under `per_example_grad`.

A region saves nothing for backward, but runs again there, in the same map. What it gives then is compared
with the first run, so a region that cannot repeat itself costs a restart and never a wrong number.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fgrad import _torch
from fgrad._core.interceptor import Intercepting
from fgrad._core.watcher import Abandon, Watcher
from fgrad._torch import dispatch
from fgrad._torch.devices import autocast_settings, under_autocast


class Checkpoints:
    """Those of one pass."""

    def __init__(self, level: _torch.VmapLevel) -> None:
        self.level = level
        self.are_used = self.is_in_backward = False
        self.sums: list[tuple[Tensor, Tensor]] = []  # of each saved tensor, and of what came in its place
        self._regions: weakref.WeakSet[_Region] = weakref.WeakSet()

    def region(self, again: Callable[[], object], watchers: Sequence[Watcher]) -> Iterator[None]:
        """It yields once, while the region runs. `watchers` are those from the map inwards."""
        self.are_used = True
        self._regions.add(region := _Region(self, again, watchers))
        with _torch.checkpoint_hooks(region.pack, region.unpack):
            yield

    def have_repeated(self) -> bool:
        """With one look at the values for each device and dtype."""
        kinds: dict[object, list[Tensor]] = {}
        for pair in self.sums:
            kinds.setdefault((pair[0].device, pair[0].dtype), []).extend(pair)
        pairs = (torch.stack(sums).view(-1, 2).unbind(1) for sums in kinds.values())
        return all(torch.allclose(first, second, 0, 0, equal_nan=True) for first, second in pairs)

    def close(self) -> None:
        """A region may lead to its own graph, and Python cannot collect a cycle through that."""
        for region in list(self._regions):
            vars(region).clear()


@dataclass(eq=False)
class _Forgotten:
    outline: object
    sum: Tensor
    value: Tensor | None = None


class _Region:
    def __init__(self, owner: Checkpoints, again: Callable[[], object], watchers: Sequence[Watcher]) -> None:
        self._owner, self._again, self._autocast = owner, again, autocast_settings()
        # One that keeps tensors would keep those of the second run too.
        self._watchers = [
            w.fork() for w in watchers if not (isinstance(w, Intercepting) and w.keeps_activations)
        ]
        self._saved: list[weakref.ref[_Forgotten]] = []

    def pack(self, tensor: Tensor) -> _Forgotten | Tensor:
        with _torch.functions_unwatched():
            if not _can_forget(tensor):
                return tensor.detach()
            forgotten = _Forgotten(_outline(tensor), _sum(tensor))
        self._saved.append(weakref.ref(forgotten))
        return forgotten

    def unpack(self, saved: _Forgotten | Tensor) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        if saved.value is None:
            self._recompute()
        value, saved.value = saved.value, None
        assert value is not None
        self._owner.sums.append((saved.sum, _sum(value)))
        return value

    def _recompute(self) -> None:
        if not self._owner.is_in_backward:
            raise RuntimeError("The loss itself differentiates through a checkpoint.")
        found: list[Tensor] = []

        def note(tensor: Tensor) -> None:
            with _torch.functions_unwatched():
                found.extend([tensor.detach()] if _can_forget(tensor) else [])

        with _torch.Suspension(1), self._owner.level, contextlib.ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            stack.enter_context(under_autocast(self._autocast))
            stack.enter_context(_torch.checkpoint_hooks(note, _never))
            stack.enter_context(contextlib.suppress(Abandon))
            for watcher in self._watchers:
                stack.enter_context(watcher.fork().watching())
            self._again()
        values, saved = found.copy(), [reference() for reference in self._saved]
        found.clear()  # the graph of this run holds it
        if len(values) != len(saved) or any(
            old and old.outline != _outline(new) for old, new in zip(saved, values, strict=True)
        ):
            raise RuntimeError("A checkpoint has run in another way the second time.")
        for old, new in zip(saved, values, strict=True):
            if old is not None:
                old.value = new


def _can_forget(tensor: Tensor) -> bool:
    return not _torch.is_wrapped(tensor) and dispatch.is_strided(tensor)


def _outline(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device


def _sum(tensor: Tensor) -> Tensor:
    with _torch.functions_unwatched():
        is_half = tensor.dtype in (torch.float16, torch.bfloat16)
        return tensor.detach().sum(dtype=torch.float32 if is_half else None)


def _never(saved: None) -> Tensor:
    raise RuntimeError("The loss itself differentiates inside a checkpoint.")
