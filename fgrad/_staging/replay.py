"""Within one loop over batches: recording a function on one batch, and replaying it on the next ones.

Replaying saves the time that Python takes, and changes nothing else. So whatever a program could not repeat
ends the attempt, and the function runs as it is: it stays the truth, for errors too.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from fgrad import _torch
from fgrad._core.interceptor import Intercepting, Interceptor
from fgrad._objects.dependencies import Dependencies
from fgrad._objects.guards import Guard
from fgrad._objects.parts import code_in, is_library, is_users_module, reachable
from fgrad._staging.effects import Effects
from fgrad._staging.program import Program
from fgrad._staging.recorder import Recorder
from fgrad._staging.tracing import UNTRACEABLE, read_unseen
from fgrad._torch import dispatch
from fgrad._torch.calls import Args, Func, Kwargs, name_of
from fgrad._torch.devices import without_autocast
from fgrad.errors import relays

T = TypeVar("T")
# Gives a copy of a result with each tensor changed, in a fixed order. None if it is not fit for a replay.
MapResult = Callable[[Callable[[Tensor], Any], T], T | None]

LEAST_REPLAYS = 12  # to be expected, or recording and checking would not pay
_BYTES_PER_STEP = 2**15  # that a kernel makes in the time that replaying saves on it
_MOST_BYTES = 2**27  # of a result, since the check holds two
_MOST_KINDS = 1024

_RAW_READS = frozenset(["numpy", "data_ptr", "const_data_ptr", "untyped_storage", "_to_dlpack"])
_EFFECTS = frozenset(["print", "warn", "warn_explicit", "manual_seed", "set_state"])
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_OWN = ("fgrad", "torch", "optree")


@dataclass
class _Kind(Generic[T]):
    """What is known of the calls with one key."""

    calls: int = 0
    is_hopeless: bool = False
    program: Program | None = None
    template: T | None = None  # a result without its tensors
    guard: Guard | None = None
    roots: Sequence[Any] = ()
    replays: int = 0  # of this program, the first of which is checked


class Replayer:
    """For one loop, which sets `done` and `left` to its numbers of batches as it goes."""

    def __init__(self) -> None:
        self.done = self.left = 0
        # Whether the user's code runs only inside `call`, so that nothing changes between two replays.
        self.is_alone = False
        self._replayed_last: _Kind[Any] | None = None
        self._kinds: dict[Hashable, _Kind[Any]] = {}

    @property
    def is_idle(self) -> bool:
        """Whether the loop is too short for any recording."""
        return self.done + self.left <= LEAST_REPLAYS

    def call(
        self,
        key: Hashable,
        function: Callable[[Sequence[Tensor]], T],
        inputs: Sequence[Tensor],
        map_result: MapResult[T],
        roots: Sequence[Any] = (),
    ) -> T:
        """`function(inputs)`, with no graph. It must not write to them.

        Calls with equal keys must do the same but for their inputs, and but for the user's code that they
        run. That code is watched, and `roots` must lead to it.
        """
        replayed_last, self._replayed_last = self._replayed_last, None
        if not (dispatch.is_unobserved() and all(map(_is_plain, inputs))):
            return function(inputs)
        if len(self._kinds) > _MOST_KINDS:
            self._kinds = {key: kind for key, kind in self._kinds.items() if kind.calls > 1}
        kind: _Kind[T] = self._kinds.setdefault(
            (key, *((t.shape, t.stride(), t.dtype, t.device) for t in inputs)), _Kind()
        )
        kind.calls += 1
        if kind.program is not None:
            return self._replay(kind, function, inputs, map_result, self.is_alone and replayed_last is kind)
        # The first call may fill caches. Batches may come in several shapes.
        expected = self.left * min(kind.calls / (self.done + 1), 1)
        if kind.is_hopeless or kind.calls == 1 or expected < LEAST_REPLAYS:
            return function(inputs)
        kind.is_hopeless, kind.replays, kind.roots = True, 0, roots
        dependencies = Dependencies(roots)
        if dependencies.iterator or dependencies.too_large:
            return function(inputs)
        own = [tensor.clone() for tensor in inputs]
        recorder = Recorder(own)
        with _Witness(recorder, dependencies).watching() as witness:
            result = function(own)
        outputs: list[Tensor] = []
        kind.template = map_result(outputs.append, result) and map_result(lambda t: t.new_empty(0), result)
        program = recorder.program(outputs) if kind.template is not None else None
        if program is not None and sum(tensor.nbytes for tensor in outputs) <= _MOST_BYTES:
            is_quick = recorder.made_bytes <= expected * program.length * _BYTES_PER_STEP
            if is_quick or not all(tensor.is_cpu for tensor in outputs):
                kind.program, kind.guard = program, witness.guard
        return result

    def _replay(
        self,
        kind: _Kind[T],
        function: Callable[[Sequence[Tensor]], T],
        inputs: Sequence[Tensor],
        map_result: MapResult[T],
        is_unchanged: bool,
    ) -> T:
        assert kind.program is not None
        assert kind.guard is not None
        outputs = None
        if is_unchanged or kind.guard.change(kind.roots) is None:
            with (
                contextlib.suppress(Exception),
                torch.no_grad(),
                without_autocast(),
                _torch.functions_unwatched(),
            ):
                outputs = kind.program(inputs)
        if outputs is not None and kind.replays:
            kind.replays, self._replayed_last = kind.replays + 1, kind
            remaining = iter(outputs)
            return map_result(lambda _: next(remaining), kind.template)  # type: ignore[return-value, arg-type]
        program, kind.program = kind.program, None
        kind.is_hopeless = kind.replays < LEAST_REPLAYS
        result = function(inputs)
        truth: list[Tensor] = []
        if outputs is not None and map_result(truth.append, result) is not None and _agree(outputs, truth):
            kind.program, kind.replays = program, 1
        return result


def _is_plain(tensor: Tensor) -> bool:
    is_bare = type(tensor) is Tensor and not (tensor.requires_grad or vars(tensor))
    return is_bare and dispatch.is_strided(tensor) and not (tensor.is_conj() or tensor.is_neg())


def _agree(replayed: Sequence[Tensor], truth: Sequence[Tensor]) -> bool:
    """But for rounding: under a dispatch mode, torch spells a few functions in other kernels."""

    def is_close(first: Tensor, second: Tensor) -> bool:
        if (first.shape, first.dtype) != (second.shape, second.dtype):
            return False
        if torch.equal(first, second) or not (first.is_floating_point() or first.is_complex()):
            return torch.equal(first, second)
        return bool((first - second).abs().max() <= 32 * torch.finfo(first.dtype).eps * second.abs().max())

    return len(replayed) == len(truth) and all(map(is_close, replayed, truth))


class _Witness(Interceptor):
    """Tells a recorder of what no dispatch mode sees: reads of raw memory, and what Python itself does."""

    guard: Guard  # of the state that the user's code has read, once it has run

    def __init__(self, recorder: Recorder, dependencies: Dependencies) -> None:
        self._recorder, self._dependencies = recorder, dependencies
        self._effects = Effects(dependencies, reachable(dependencies.objects[0]))
        self._ran: dict[CodeType, str] = {}  # with the module

    @contextlib.contextmanager
    def watching(self) -> Iterator[_Witness]:
        effects, dependencies = self._effects, self._dependencies
        with effects.observer.observing(), contextlib.ExitStack() as modes:
            if observer := effects.observer.ran is not None and sys.getprofile():
                modes.enter_context(Intercepting(self))
                modes.enter_context(dispatch.Dispatching(self._dispatch))
                sys.setprofile(functools.partial(self._see, observer))
            yield self
        known = {
            c for item in dependencies.objects if type(item) is FunctionType for c in code_in(item.__code__)
        }
        unknown = {module for code, module in self._ran.items() if code not in known} & sys.modules.keys()
        if not observer or effects.changes() or effects.logged():
            self._recorder.is_faithful = False
        if any(is_users_module(sys.modules[module]) for module in unknown):  # as a global hook is
            self._recorder.is_faithful = False
        self.guard = Guard.of_graph(dependencies, (), effects.observer.environment)

    @relays
    def call(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        if func in UNTRACEABLE or name_of(func) in _RAW_READS:
            self._recorder.is_faithful = False
        for tensor in args[:1] if func is Tensor.tolist else read_unseen(func, args, kwargs):
            self._recorder.pin(tensor)
        return func(*args, **kwargs)

    def _dispatch(self, operator: Any, args: Args, kwargs: Kwargs) -> Any:
        see = sys.getprofile()
        sys.setprofile(None)  # without `paused`, whose own calls would take as long as the kernel
        try:
            return self._recorder.run(operator, args, kwargs)
        finally:
            sys.setprofile(see)

    def _see(self, observer: Callable[..., Any], frame: FrameType, event: str, function: Any) -> None:
        """A profile function. Unlike a mode, it also sees into torch's Python functions and into backward."""
        if event not in ("call", "c_call") or frame.f_code.co_filename.startswith(_PACKAGE):
            return
        observer(frame, event, function)
        if event == "call" and not _is_own(module := frame.f_globals.get("__name__")):
            self._ran[frame.f_code] = str(module)
            self._recorder.is_faithful &= not dispatch.is_in_backward()
        elif event == "c_call":
            name, owner, module = function.__name__, function.__self__, function.__module__
            if name == "tolist" and isinstance(owner, Tensor):
                self._recorder.pin(owner)
            elif (
                name in _RAW_READS
                or name in _EFFECTS
                or isinstance(owner, io.IOBase)
                or (module is not None and not (_is_own(module) or is_library(module)))
            ):
                self._recorder.is_faithful = False


@functools.cache
def _is_own(module: str | None) -> bool:
    return is_library(module, also=_OWN)
