"""Noting or changing a few calls of a function, which a watcher further out guards."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, Self, TypeVar

import torch.nn.functional as F
from torch import Tensor

from fgrad._core.plan import EMPTY
from fgrad._core.watcher import ModelCall, Watcher, running
from fgrad._torch.calls import Args, Func, Kwargs
from fgrad._torch.frames import dropped_weight
from fgrad.errors import relays

T = TypeVar("T")


class Interceptor:
    """What an `Intercepting` mode is told to do. By default, each call goes on as it is.

    A checkpoint's recomputation gets a `copy.copy` of it, as it was at the start of the region.
    """

    keeps_tensors = False  # of the calls that it `collects`, beyond the run
    only_substitutes = False  # so it need not see each step of a loop, and is not among the `interceptors`
    without_draws = False  # models that have a key run in eval mode

    def __init__(self, without_draws: bool = False) -> None:
        self.without_draws = without_draws

    @relays
    def call(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        return func(*args, **kwargs)

    def call_model(self, call: ModelCall) -> Any:
        """The output, or `NotImplemented` to leave the call to the watchers further out."""
        return call.run_without_draws() if self.without_draws else NotImplemented

    def collects(self, func: Func, args: Args, kwargs: Kwargs) -> bool:
        return False

    def substitute(self, args: Args) -> Args:
        """The arguments that an `autograd.Function` really gets."""
        return args

    def around(self, function: Callable[[], T]) -> T:
        with Intercepting(self).watching():
            return function()


class Intercepting(Watcher):
    """Hands each call to an interceptor. Entered by a bare `with`, it sees torch's calls and nothing else."""

    def __init__(self, interceptor: Interceptor) -> None:
        super().__init__([], EMPTY)
        self.interceptor, self.keeps_activations = interceptor, interceptor.keeps_tensors
        self._outer = running.watchers[-1:]

    def fork(self) -> Self:
        twin = super().fork()
        twin.interceptor = copy.copy(self.interceptor)
        return twin

    def substitute(self, args: Args) -> Args:
        return self.interceptor.substitute(args)

    def copy_of(self, tensor: Tensor) -> Tensor:
        return self._outer[0].copy_of(tensor) if self._outer else tensor.clone()

    def call_model(self, call: ModelCall) -> Any:
        return self.interceptor.call_model(call)

    def __torch_function__(
        self, func: Func, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if func is F.l1_loss:
            kwargs = (kwargs or {}) | {"weight": dropped_weight()}
        return self.interceptor.call(func, args, kwargs or {})


def interceptors() -> dict[Interceptor, Watcher]:
    """Those that are running, with their modes, from the outermost inwards."""
    modes = (mode for mode in running.watchers if isinstance(mode, Intercepting))
    return {mode.interceptor: mode for mode in modes if not mode.interceptor.only_substitutes}


def innermost_watcher() -> Watcher:
    return running.watchers[-1]


def watchers_inside(interceptor: Interceptor) -> list[Watcher]:
    return running.watchers[running.watchers.index(interceptors()[interceptor]) + 1 :]
