"""The processes that share a job. With one process, everything here does nothing."""

from __future__ import annotations

import atexit
import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fgrad.errors import summary
from fgrad.tree.core import describe

T = TypeVar("T")

# The process groups that are inside a call. Fits that are used together each wrap the same one.
_busy: set[int] = set()

EXIT_PAUSE_SECONDS = 0.2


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
    """With `group=`, another rank has failed or made other calls. The one that failed raises its own error.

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
        try:
            yield
            self._exchange("the end of the call", None)
        except RankError:
            raise
        except Exception as error:
            with contextlib.suppress(RuntimeError):  # others may have failed too, or be gone
                self._exchange("", None, summary(error))
            raise
        finally:
            _busy.discard(id(self.handle))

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
        self._exchange(f"a sum of {tuple(tensor.shape)} in {tensor.dtype}", None)
        total = tensor.to(place).contiguous()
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
        for rank, (_, theirs, _) in enumerate(answers):
            if theirs != answers[0][1]:
                raise RankError(
                    f"Rank 0 is at {answers[0][1]}, but rank {rank} is at {theirs}. Every rank must make "
                    "the same calls, with the same queries."
                )
        return [answer[2] for answer in answers]
