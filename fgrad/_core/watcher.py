"""The mode under which fgrad runs a user's function."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Self, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fgrad import _torch
from fgrad._core.plan import UNFUSED, Plan
from fgrad._kernels import layouts, normalization
from fgrad._kernels.draws import DRAWS, Keys, missing_key
from fgrad._kernels.fused import FUSED, WRONG_IN_FORWARD_MODE
from fgrad._kernels.stand_ins import STAND_INS
from fgrad._torch import devices, forward, frames, higher_order, library, messages, patches
from fgrad._torch.calls import (
    CHANGES_AUTOGRAD_STATE,
    METADATA,
    SETS_REQUIRES_GRAD,
    TO_NUMPY,
    Args,
    Func,
    Kwargs,
    map_tensors,
    name_of,
    operands,
    requires_grad,
    written,
)
from fgrad.errors import relays, users_line

T = TypeVar("T")

_NEED_STORAGE = TO_NUMPY | {Tensor.tolist}  # which the tensors of a nested derivative lack


class ModelCall(NamedTuple):
    """A call of an `apply`. If it has a key, `run_without_draws` makes it in eval mode."""

    args: Args
    kwargs: Kwargs
    run: Callable[[], Any]
    run_without_draws: Callable[[], Any]


class Outcome:
    """Why a run was given up."""


@dataclass
class Restart(Outcome):
    needs: Plan


class Abandon(BaseException):
    """Unwinds a run. No `Exception`, so that ordinary handlers in the user's code let it pass."""

    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher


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

    With `keys`, random draws come from them. Without, torch draws as usual. With `is_forward`, the function
    runs under forward mode, and must be started in grad mode.
    """

    keeps_activations = False  # so only its own `checkpoint` may recompute anything in backward
    # Whether Python has seen the examples, so that a tensor that is not mapped may yet come from them.
    has_shown_examples = True

    def __init__(
        self, protected: Sequence[Tensor], plan: Plan, keys: Keys | None = None, *, is_forward: bool = False
    ) -> None:
        self.protected = protected
        self.plan = plan
        self.keys = keys
        self.is_forward = is_forward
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
                if messages.is_refused_draw(error):
                    raise missing_key(users_line(error)) from None
                raise
        finally:
            if not is_done:  # it may have ended between two calls of `set_grad_enabled`
                torch.set_grad_enabled(had_grad)
        return result if self.outcome is None else self.outcome

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        watchers = running.watchers
        with contextlib.ExitStack() as stack:
            if not watchers:
                running.outermost = stack
                for context in (*interceptions, patches.compiler_off(), backward_in_this_thread()):
                    stack.enter_context(context)
            for context in self.contexts():
                stack.enter_context(context)
            watchers.append(self)
            stack.callback(watchers.pop)
            with self:
                yield

    def contexts(self) -> list[contextlib.AbstractContextManager[Any]]:
        """In which the function runs."""
        observers = [observer() for observer in self.plan.observers]
        return observers if self.keys is None else [*observers, _torch.draws_refused()]

    def __enter__(self) -> Self:
        _torch.push_mode(self)
        return self

    def __exit__(self, *error: object) -> None:
        _torch.pop_mode()

    def fork(self) -> Self:
        """A watcher that will repeat the draws that this one is about to make."""
        twin = copy.copy(self)
        twin.keys = copy.copy(self.keys)
        return twin

    @property
    def takes_checkpoints(self) -> bool:
        """Whether it would serve an activation checkpoint that starts now."""
        return False

    def checkpoint(self, again: Callable[[], object]) -> Iterator[None]:
        """It yields once, while a region runs that `again` repeats."""
        raise NotImplementedError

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

    def restart(self, needs: Plan) -> NoReturn:
        self.abandon(Restart(needs))

    def leave_map(self) -> None:
        """Called from further out, by code that keeps tensors of this run. They could not leave a map."""

    def require_loop(self, what: str) -> None:
        """If this watches a map, the examples will run one at a time, because the code does `what`."""

    def is_parameter(self, tensor: Tensor, cls: type) -> bool:
        """Whether the tensor stands in for a parameter of that class."""
        return False

    def is_mapped(self, *values: Any) -> bool:
        """Whether a tensor among these differs between the examples of this watcher's map."""
        return False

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
        if func is F.l1_loss and (weight := frames.dropped_weight()) is not None:
            with self:
                return frames.body_of(func)(*args, **(kwargs or {}), weight=weight)
        return self.handle(func, args, kwargs or {})

    def call_foreign(self, operator: Func, args: Args, kwargs: Kwargs) -> Any:
        """Beyond the first derivative in reverse mode, a library's operator runs as a Function."""
        tensors = operands(args, kwargs) if torch.is_grad_enabled() else []
        has_tangent = _torch.forward_mode_is_active() and any(map(forward.has_tangent, tensors))
        if has_tangent or any(map(requires_grad, tensors)):
            if any(watcher.plan.unfused for watcher in running.watchers):
                with self:
                    if (result := library.as_function(operator, args, kwargs)) is not NotImplemented:
                        return result
            if has_tangent:
                distrust_forward_mode(name_of(operator))
            self.used_fused_kernel |= not self.plan.unfused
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
            if self.plan.unfused:
                with self:
                    return FUSED[func](*args, **kwargs)
            self.used_fused_kernel = True
        elif func is torch.autograd.grad and kwargs.get("create_graph"):
            if self.used_fused_kernel and not self.plan.unfused:
                self.restart(UNFUSED)
        elif func in CHANGES_AUTOGRAD_STATE:
            if func is Tensor.register_hook:
                self.backward_code += args[1:]
            self.before_autograd_change(func, args)
        return (self._call_forward if self.is_forward else self.call)(func, args, kwargs)

    def _call_forward(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        """torch's own tangents pass through `no_grad`. Here they stop, as gradients do."""
        is_graphless = func is torch.autograd.grad and not kwargs.get("create_graph")
        if torch.is_grad_enabled() and not is_graphless:
            if func in WRONG_IN_FORWARD_MODE:
                distrust_forward_mode(name_of(func))
            return self.call(func, args, kwargs)
        given = operands(args, kwargs)
        identities, memory = set(map(id, given)), set(map(_torch.storage_key, given))

        def constant(result: Tensor) -> Tensor:
            """A view would take its tangent from its base later."""
            is_view = id(result) not in identities and _torch.storage_key(result) in memory
            return result.detach() if is_view else result

        with _torch.forward_mode(False):
            return map_tensors(constant, self.call(func, args, kwargs))

    def _may_differ(self, args: Args, kwargs: Kwargs) -> bool:
        """Whether a fused kernel's faults could show. The frozen layers before a selection keep theirs."""
        if not self.plan.unfused or _torch.forward_mode_is_active():
            return True
        return any(map(requires_grad, operands(args, kwargs)))

    @relays
    def call(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        for target in written(func, args, kwargs):
            self.before_write(target)
        if func in _NEED_STORAGE and (values := _torch.outside_derivatives(args[0])) is not None:
            with _torch.Suspension(1):
                return func(values, *args[1:], **kwargs)
        return self.note_leaf(redispatch(func, args, kwargs), kwargs)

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
        if len(self.plan.copies) >= 8:
            with _torch.functions_unwatched():
                kinds = {self.protected[index].ndim for index in indices}
                indices = [index for index, tensor in enumerate(self.protected) if tensor.ndim in kinds]
        self.restart(Plan(copies=frozenset(indices)))


@relays
def redispatch(func: Func, args: Args, kwargs: Kwargs) -> Any:
    """Make a call that a mode was handed. The next watcher gets it without torch parsing it again."""
    if not isinstance(watcher := _torch.next_mode(), Watcher):
        return func(*args, **kwargs)
    try:
        _torch.pop_mode()  # in here, since an interrupt can come as soon as it returns
        return watcher.__torch_function__(func, (), args, kwargs)
    finally:
        _torch.push_mode(watcher)


def substituted(tensors: Sequence[Tensor]) -> list[Tensor]:
    """What a call on these would really get, for code that no watcher sees."""
    for watcher in reversed(running.watchers):
        tensors = watcher.substitute(tuple(tensors))
    return list(tensors)


def tangents_are_stopped() -> bool:
    return not torch.is_grad_enabled() and any(watcher.is_forward for watcher in running.watchers)


def is_differentiated(tensor: Tensor) -> bool:
    """Whether a derivative, of either mode, may flow through what is now computed from the tensor."""
    if torch.is_grad_enabled() and requires_grad(tensor):
        return True
    return _torch.forward_mode_is_active() and not tangents_are_stopped() and forward.has_tangent(tensor)
