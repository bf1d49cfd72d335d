"""The mode under which fgrad runs a user's function, and how a run is given up and started again."""

from __future__ import annotations

import contextlib
import copy
import sys
import threading
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fgrad import _torch
from fgrad._torch import devices, forward, higher_order, library
from fgrad.calls import attention, layouts, normalization
from fgrad.calls.draws import DRAWS, Keys, MissingKeyError
from fgrad.calls.fused import FUSED
from fgrad.calls.operands import (
    CHANGES_AUTOGRAD_STATE,
    METADATA,
    SETS_REQUIRES_GRAD,
    TO_NUMPY,
    Args,
    Func,
    Kwargs,
    ModelCall,
    name_of,
    operands,
    requires_grad,
    written,
)
from fgrad.calls.stand_ins import STAND_INS
from fgrad.errors import relays, users_line

T = TypeVar("T")

# What earlier runs of a function have shown to be needed. Each `Restart` adds to it.
Plan = set[Hashable]
SMOOTH = "no fused kernels"  # their higher and forward-mode derivatives are missing or wrong
_NEED_STORAGE = TO_NUMPY | {Tensor.tolist}  # which the tensors of a nested derivative lack


@dataclass(frozen=True)
class Copy:
    """In a plan: the function writes to this protected tensor, so it must be given a copy."""

    index: int


class Context:
    """In a plan: the function runs inside this context."""

    def make(self) -> contextlib.AbstractContextManager[Any]:
        raise NotImplementedError


class Outcome:
    """Why a run was given up."""


@dataclass
class Restart(Outcome):
    needs: Plan


class Abandon(BaseException):
    """Unwinds a run. No `Exception`, so that ordinary handlers in the user's code let it pass."""

    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher


class WriteToClosureError(RuntimeError):
    """No copy can be put in the place of such a tensor."""


class _Running(threading.local):
    def __init__(self) -> None:
        self.watchers: list[Watcher] = []
        # While examples run alone: the layers that would otherwise use the statistics of a batch.
        self.example_notes: list[dict[str, None]] = []
        self.is_in_reverse = False
        self.function: Any = None  # an `autograd.Function` that fgrad has left to torch
        self.outermost = contextlib.ExitStack()  # lasts as long as the first watcher
        self.seedings = 0  # how often watched code has asked the system for entropy
        self.last_seeding: object = None  # the instruction that last did


running = _Running()
devices.refuse_fused_draws(lambda: bool(running.watchers))
# Filled by the modules that handle what no mode can see.
interceptions: list[contextlib.AbstractContextManager[None]] = []


def backward_in_this_thread() -> contextlib.AbstractContextManager[Any]:
    """On a GPU, autograd would call hooks and Functions from a thread of its own, which lacks `running`."""
    return torch.autograd.set_multithreading_enabled(False)


def distrust_forward_mode(culprit: str) -> NoReturn:
    """`jvp` then falls back on reverse mode twice."""
    raise NotImplementedError(f"The forward AD of {culprit} cannot be trusted.")


class Watcher(TorchFunctionMode):
    """Sees each torch call of a function, and stops it before it writes to a protected tensor.

    With `keys`, random draws come from them. Without, torch draws as usual.
    """

    keeps_activations = False

    def __init__(self, protected: Sequence[Tensor], plan: Plan, keys: Keys | None = None) -> None:
        self.protected = protected
        self.plan = plan
        self.keys = keys
        self.outcome: Outcome | None = None
        self.used_fused_kernel = False
        self.backward_code: list[Any] = []  # hooks and Functions, which may read tensors that no graph shows
        self.new_leaves: list[Tensor] = []  # that the function itself made require grad
        self._by_storage: dict[int, list[int]] | None = None

    def run(self, function: Callable[[], T]) -> T | Outcome:
        """The function's result, or why there is none.

        A recorded outcome wins over a result: a bare `except:` may have swallowed the `Abandon`.
        """
        had_grad, is_done = torch.is_grad_enabled(), False
        try:
            with self.watching():
                result = function()
            is_done = self.outcome is None
        except Abandon as signal:
            if signal.watcher is not self:
                raise
        except Exception as error:
            if self.outcome is None:
                if _torch.is_refused_draw(error):
                    raise MissingKeyError(users_line(error)) from None
                raise
        finally:
            if not is_done:  # it may have ended between two calls of `set_grad_enabled`
                torch.set_grad_enabled(had_grad)
        return result if self.outcome is None else self.outcome

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if not running.watchers:
                running.outermost = stack
                for context in (*interceptions, _torch.compiler_off(), backward_in_this_thread()):
                    stack.enter_context(context)
            for need in self.plan:
                if isinstance(need, Context):
                    stack.enter_context(need.make())
            if self.keys is not None:
                stack.enter_context(_torch.draws_refused())
            running.watchers.append(self)
            stack.callback(running.watchers.pop)
            with self:
                yield

    def fork(self) -> Self:
        """A watcher that will repeat the draws that this one is about to make."""
        twin = copy.copy(self)
        twin.keys = copy.copy(self.keys)
        return twin

    def substitute(self, args: Args) -> Args:
        """The arguments that a call really gets."""
        return args

    def copy_of(self, tensor: Tensor) -> Tensor:
        """A tensor with the same values, a write to which does not reach the original."""
        return tensor.clone()

    def call_model(self, call: ModelCall) -> Any:
        """The output, or `NotImplemented` to leave the call to the watchers further out."""
        return NotImplemented

    def abandon(self, outcome: Outcome) -> NoReturn:
        self.outcome = self.outcome or outcome
        raise Abandon(self)

    def restart(self, *needs: Hashable) -> NoReturn:
        self.abandon(Restart(set(needs)))

    def __torch_function__(
        self, func: Func, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if func in METADATA:
            return func(*args, **kwargs) if kwargs else func(*args)
        if isinstance(func, library.OPERATORS):
            if func is _torch.custom_function_call and running.function is None:
                with self:  # its `apply` was bound before fgrad could route it
                    return args[0].apply(*args[1:])
            if isinstance(func, higher_order.Operator) and (plain := higher_order.spelled_out(func)):
                with self:
                    return plain(*args, **(kwargs or {}))
            if library.is_foreign(func):
                return self.call_foreign(func, args, kwargs or {})
        if func is F.l1_loss and (weight := dropped_weight()) is not None:
            with self:
                return attention.body_of(func)(*args, **(kwargs or {}), weight=weight)
        return self.handle(func, args, kwargs or {})

    def call_foreign(self, operator: Func, args: Args, kwargs: Kwargs) -> Any:
        """Beyond the first derivative in reverse mode, a library's operator runs as a Function."""
        tensors = operands(args, kwargs) if torch.is_grad_enabled() else []
        has_tangent = _torch.forward_mode_is_active() and any(map(forward.has_tangent, tensors))
        if has_tangent or any(map(requires_grad, tensors)):
            if any(SMOOTH in watcher.plan for watcher in running.watchers):
                with self:
                    if (result := library.as_function(operator, args, kwargs)) is not NotImplemented:
                        return result
            if has_tangent:
                distrust_forward_mode(name_of(operator))
            self.used_fused_kernel |= SMOOTH not in self.plan
        return self.handle(operator, args, kwargs)

    def handle(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        if func in STAND_INS:
            with self:
                result = STAND_INS[func](*args, **kwargs)
            if result is not NotImplemented:
                return result
        if self.keys is not None and func in DRAWS:
            result = self.draw(func, args, kwargs)
            if result is not NotImplemented:
                return result
        if func in layouts.MISREAD_LAYOUTS:
            kwargs = normalization.with_scale(kwargs)
            if layouts.may_be_misread(args, kwargs):
                with self:
                    return layouts.on_fewer_axes(func, *args, **kwargs)
        if (
            func in FUSED
            and not normalization.uses_running_statistics(kwargs)
            and self._may_differ(args, kwargs)
        ):
            if SMOOTH in self.plan:
                with self:
                    return FUSED[func](*args, **kwargs)
            self.used_fused_kernel = True
        elif func is torch.autograd.grad and kwargs.get("create_graph"):
            if self.used_fused_kernel and SMOOTH not in self.plan:
                self.restart(SMOOTH)
        elif func in CHANGES_AUTOGRAD_STATE:
            if func is Tensor.register_hook:
                self.backward_code += args[1:]
            self.before_autograd_change(func, args)
        return self.call(func, args, kwargs)

    def _may_differ(self, args: Args, kwargs: Kwargs) -> bool:
        """Whether a fused kernel's faults could show. The frozen layers before a selection keep theirs."""
        if SMOOTH not in self.plan or _torch.forward_mode_is_active():
            return True
        return any(map(requires_grad, operands(args, kwargs)))

    @relays
    def call(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        for target in written(func, args, kwargs):
            self.before_write(target)
        if func in _NEED_STORAGE and (values := _torch.outside_derivatives(args[0])) is not None:
            with _torch.Suspension(1):
                return func(values, *args[1:], **kwargs)
        return self.note_leaf(func(*args, **kwargs), kwargs)

    def note_leaf(self, result: T, kwargs: Kwargs) -> T:
        if kwargs.get("requires_grad") and isinstance(result, Tensor):
            self.new_leaves.append(_torch.raw(result))
        return result

    def draw(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        if any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
            return self.draw_with_generator(func, args, kwargs)
        with self:
            return DRAWS[func](self.keys, *args, **kwargs)

    def draw_with_generator(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        with _torch.draws_allowed():
            return self.call(func, args, kwargs)

    def before_write(self, target: Tensor) -> None:
        if self._by_storage is None:
            self._by_storage = {}
            for index, tensor in enumerate(self.protected):
                self._by_storage.setdefault(_torch.storage_key(tensor), []).append(index)
        if indices := self._by_storage.get(_torch.storage_key(target)):
            self.restart_with_copies(indices)

    def before_autograd_change(self, func: Func, args: Args) -> None:
        tensor = args[0]
        if func in SETS_REQUIRES_GRAD and args[1:] == (tensor.requires_grad,):
            return
        if indices := [index for index, protected in enumerate(self.protected) if protected is tensor]:
            self.restart_with_copies(indices)
        if func in SETS_REQUIRES_GRAD and not tensor.requires_grad:
            self.new_leaves.append(_torch.raw(tensor))

    def restart_with_copies(self, indices: Sequence[int] | frozenset[int]) -> NoReturn:
        # A model that writes to every layer must not restart once for each. Likely it is all biases, say.
        if sum(isinstance(need, Copy) for need in self.plan) >= 8:
            with _torch.functions_unwatched():
                kinds = {self.protected[index].ndim for index in indices}
                indices = [index for index, tensor in enumerate(self.protected) if tensor.ndim in kinds]
        self.restart(*map(Copy, indices))


class Wrapper(Watcher):
    """Changes a few calls of a function that another watcher guards, and passes all others on."""

    def __init__(self, without_draws: bool = False) -> None:
        super().__init__([], set())
        self._outer, self._without_draws = running.watchers[-1:], without_draws

    def around(self, function: Callable[[], T]) -> T:
        with self.watching():
            return function()

    def copy_of(self, tensor: Tensor) -> Tensor:
        return self._outer[0].copy_of(tensor) if self._outer else tensor.clone()

    def call_model(self, call: ModelCall) -> Any:
        return call.run_without_draws() if self._without_draws else NotImplemented

    def __torch_function__(
        self, func: Func, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if func is F.l1_loss:
            kwargs = (kwargs or {}) | {"weight": dropped_weight()}
        return self.handle(func, args, kwargs or {})

    @relays
    def handle(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        return func(*args, **kwargs)


def dropped_weight() -> Any:
    """`F.l1_loss` forgets to hand its `weight` to a mode."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((f.f_locals.get("weight") for f in frames if f.f_code is F.l1_loss.__code__), None)


def copies(protected: Sequence[Tensor], plan: Plan) -> list[Tensor]:
    """The protected tensors, with copies where the plan asks for them. One tensor gets one copy."""
    if not plan:
        return list(protected)
    made = {id(tensor): tensor for index, tensor in enumerate(protected) if Copy(index) in plan}
    made = {identity: tensor.clone() for identity, tensor in made.items()}
    return [made.get(id(tensor), tensor) for tensor in protected]


def until_done(plan: Plan, attempt: Callable[[], T | Outcome]) -> T:
    """Repeat an attempt that can only ask for restarts."""
    while isinstance(result := attempt(), Outcome):
        assert isinstance(result, Restart)
        if result.needs <= plan:
            raise WriteToClosureError(
                "The function writes to a tensor that it reaches through a closure or a global. fgrad "
                "changes nothing in place: write to a clone, and call a model through make_functional."
            )
        plan |= result.needs
    return result


def guarded(
    function: Callable[[list[Tensor]], T],
    tensors: Sequence[Tensor],
    plan: Plan,
    *,
    refuse_draws: bool = False,
    kind: type[Watcher] = Watcher,
) -> T:
    """`function(tensors)`, with copies in place of those that it writes to."""

    def attempt() -> T | Outcome:
        given = copies(tensors, plan)
        return kind(tensors, plan, Keys() if refuse_draws else None).run(lambda: function(given))

    return until_done(plan, attempt)
