"""The processes that share a job. With one process, everything here does nothing."""

from __future__ import annotations

import atexit
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fgrad._factors.memory import TooLargeError
from fgrad.errors import is_out_of_memory, summary
from fgrad.tree.core import describe

T = TypeVar("T")

# The process groups that are inside a call. Fits that are used together each wrap the same one.
_busy: set[int] = set()

EXIT_PAUSE_SECONDS = 0.2
_RAN_OUT = "a lack of memory"


class _Thread(threading.local):
    group: Group | None = None  # of the call that it is in
    is_retrying = False


_thread = _Thread()


class _AnotherRanOutError(MemoryError):
    """All ranks start again."""


def is_retried(error: Exception) -> bool:
    return (
        _thread.is_retrying and is_out_of_memory(error) and not isinstance(error, (TooLargeError, RankError))
    )


@contextlib.contextmanager
def retrying() -> Iterator[Callable[[], Group]]:
    """Inside, running out of memory is left to the caller. It gives the group, which may join in later."""
    outer, _thread.is_retrying = _thread.group, True
    try:
        yield lambda: _thread.group or Group()
    finally:
        _thread.group, _thread.is_retrying = outer, False


@functools.cache
def _pause_at_exit() -> None:
    """Gloo's threads free an exchange's tensors after it has returned, for which they take the GIL.

    One that still waits for it when Python shuts down aborts the process. Nothing joins those threads while
    the group is referenced, not even `destroy_process_group`, so the most we can do is to leave them the GIL.
    """
    atexit.register(time.sleep, EXIT_PAUSE_SECONDS)


def _place_of_sums(config: str) -> str:
    """From, say, "cpu:gloo,cuda:nccl". NCCL takes only the rank's own GPU; gloo is safest on the CPU."""
    backends = dict(pair.split(":") for pair in config.split(","))
    own = [kind for kind, backend in backends.items() if kind != "cpu" and backend != backends.get("cpu")]
    return own[0] if own else "cpu"


class RankError(RuntimeError):
    """In a call with `group=`, another rank has failed or has made other calls.

    The rank that failed raises its own error, so look in its log. The others raise this one as soon as they
    have finished their pass.

    >>> try:
    ...     fitted = fgrad.influence.fit(lambda w, x: x[0] @ w, torch.ones(2), torch.eye(2), method="dot")
    ... except fgrad.influence.RankError:
    ...     raise SystemExit(1)  # the cause is in the other rank's log
    """


class Group:
    """Each exchange starts with every rank's status, so a rank that has failed can answer any of them."""

    def __init__(self, handle: Any = None) -> None:
        if handle is not None and not (dist.is_available() and isinstance(handle, dist.ProcessGroup)):
            raise TypeError(
                f"group must be a process group that this rank is in, but is {describe(handle)}. "
                "After init_process_group, pass torch.distributed.group.WORLD."
            )
        self.handle = handle
        self.rank, self.size = (0, 1) if handle is None else (handle.rank(), handle.size())
        if self.size > 1:
            _pause_at_exit()

    @contextlib.contextmanager
    def jointly(self) -> Iterator[None]:
        """An error on one rank raises on all."""
        if self.size == 1 or id(self.handle) in _busy:
            yield
            return
        _busy.add(id(self.handle))
        _thread.group = self
        try:
            yield
            self._exchange("the end of the call", None)
        except RankError:
            raise
        except Exception as error:
            if not is_retried(error):
                with contextlib.suppress(RuntimeError):  # others may have failed too, or be gone
                    self._exchange("", None, summary(error))
            raise
        finally:
            _busy.discard(id(self.handle))
            _thread.group = self if _thread.is_retrying else None

    def ran_out(self, error: Exception, value: T) -> list[T]:
        """All call this after an error that `is_retried`. It gives the values of those that ran out."""
        is_own = not isinstance(error, _AnotherRanOutError)
        if is_own and self.size > 1:
            with contextlib.suppress(_AnotherRanOutError):
                self._exchange(_RAN_OUT, None)
        return [theirs for has_run_out, theirs in self.gather((is_own, value)) if has_run_out]

    def gather(self, value: T) -> list[T]:
        """Every rank's plain value."""
        return [value] if self.size == 1 else self._exchange("a value", value)

    def barrier(self) -> None:
        self.gather(None)

    def sum(self, tensor: Tensor) -> Tensor:
        """It may overwrite `tensor`."""
        if self.size == 1:
            return tensor
        place = _place_of_sums(dist.get_backend_config(self.handle))
        total = tensor.to(place).contiguous()
        self._exchange(f"a sum of {tuple(tensor.shape)} in {tensor.dtype}", None)
        dist.all_reduce(total, group=self.handle)
        return total.to(tensor.device)

    def first(self, tensor: Tensor) -> Tensor:
        """Rank 0's."""
        return self.sum(torch.zeros_like(tensor) if self.rank else tensor)

    def _exchange(self, step: str, value: T, failure: str | None = None) -> list[T]:
        answers: list[Any] = [None] * self.size
        dist.all_gather_object(answers, (failure, step, value), self.handle)
        for rank, (reason, _, _) in enumerate(answers):
            if reason is not None:
                raise RankError(f"Rank {rank} failed with {reason}")
        if any(theirs == _RAN_OUT for _, theirs, _ in answers):
            raise _AnotherRanOutError("Another rank has run out of memory.")
        for rank, (_, theirs, _) in enumerate(answers):
            if theirs != answers[0][1]:
                raise RankError(
                    f"Rank 0 is at {answers[0][1]}, but rank {rank} is at {theirs}. Every rank must make "
                    "the same calls, with the same queries."
                )
        return [answer[2] for answer in answers]
