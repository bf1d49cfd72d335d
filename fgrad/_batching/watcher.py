"""The watcher of a function that runs under vmap."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from fgrad import _torch
from fgrad._batching import masks
from fgrad._core.interceptor import Interceptor, watchers_inside
from fgrad._core.plan import Plan
from fgrad._core.watcher import Outcome, Watcher
from fgrad._kernels.draws import Keys
from fgrad._kernels.fused import WRONG_FOR_MAPPED_GRADIENTS
from fgrad._torch import messages
from fgrad._torch.calls import (
    SETS_REQUIRES_GRAD,
    Args,
    Func,
    Kwargs,
    map_tensors,
    name_of,
    operands,
    tensors_in,
    written,
)
from fgrad.errors import is_out_of_memory, is_own_bug, relays, summary, users_line, users_place


@dataclass(frozen=True)
class Origin:
    """What tells a new tensor from the others in every run."""

    maker: Func
    place: tuple[str, int] | None  # a tensor made elsewhere may be a constant that outlives the pass
    dtype: torch.dtype
    ndim: int


@dataclass
class Split(Outcome):
    """The examples disagree on a value. Those with equal labels can run together."""

    labels: Sequence[Hashable]
    what: str

    def parts(self, group: Sequence[int]) -> list[list[int]]:
        parts: dict[Hashable, list[int]] = {}
        for label, index in zip(self.labels, group, strict=True):
            parts.setdefault(label, []).append(index)
        return list(parts.values())


@dataclass
class Unsupported(Outcome):
    reason: str
    bug: Exception | None = None  # of fgrad's, unless the loop shows that the user's code is at fault

    @classmethod
    def because(cls, error: Exception) -> Unsupported:
        if messages.wraps_interrupt(error):
            raise KeyboardInterrupt from None
        if is_out_of_memory(error):  # the loop, with a whole gradient for each example, would need more
            raise error
        reason = f"the code at {users_line(error)} fails under vmap ({summary(error)})"
        return cls(reason, error if is_own_bug(error) else None)


T = TypeVar("T")

# Both are called, as `handler(watcher, *args, **kwargs)`, only if an operand differs between examples, and
# may give `NotImplemented`. A rewrite spells the call in other operations, which the watcher sees in turn.
REWRITES: dict[Func, Func] = {}
HANDLERS: dict[Func, Func] = {}


def spelled_as(function: Func) -> Func:
    """A rewrite or handler that only calls another function."""
    return lambda watcher, /, *args, **kwargs: function(*args, **kwargs)


class MapWatcher(Watcher):
    """Makes a function behave under vmap as it does on each example alone, or gives the pass up."""

    def __init__(
        self,
        level: _torch.VmapLevel,
        protected: Sequence[Tensor],
        plan: Plan,
        collectors: Sequence[Interceptor] = (),
    ) -> None:
        """`collectors` run further out, and keep tensors of some calls, which then need the loop."""
        super().__init__(protected, plan, Keys())
        self.level, self._collectors = level, collectors
        self._makers: dict[int, Origin] = {}
        # Storage of views that a shortcut replaced with copies, and of their bases: a write would be lost.
        self._unlinked: dict[int, Tensor] = {}
        # The same for the copies that indexing gave, with their bases. A copy that has died does no harm.
        self._gathered: dict[int, tuple[StorageWeakRef, list[Tensor]]] = {}
        # Storage whose write a shortcut skipped: a read would be stale. To what may still read it.
        self.unwritten: dict[int, Hashable] = {}
        self.hooks = 0  # on gradients
        # Python has read the examples, so a tensor that is not mapped may yet have been made from them.
        self.has_shown_examples = False

    def contexts(self) -> list[contextlib.AbstractContextManager[Any]]:
        return [*super().contexts(), _torch.requires_grad_allowed(), masks.without_shortcuts()]

    def run(self, function: Callable[[], T]) -> T | Outcome:
        """A mode of the user's must see the calls of one example, not those of the rules and handlers."""
        modes = _torch.mode_stack()
        own = [mode for mode in modes if isinstance(mode, (Watcher, _torch.DefaultDevice))]
        if len(own) == len(modes):
            return super().run(function)

        def inside() -> T:
            with _torch.Modes([*own, self, *(mode for mode in modes if mode not in own)]):
                return function()

        with _torch.Modes(own):
            return super().run(inside)

    def enter_constant(self, index: int, tensor: Tensor) -> Tensor:
        """What the function gets for a protected tensor that all examples share. The map is off here."""
        is_written = index in self.plan.copies
        return self.snapshot(tensor.expand(self.level.size, *tensor.shape)) if is_written else tensor

    def enter_parameter(self, index: int, tensor: Tensor) -> Tensor:
        return self.enter_constant(index, tensor)

    def snapshot(self, examples: Tensor) -> Tensor:
        """A mapped copy."""
        return self.level.wrap(examples.clone())

    def give_up(self, what: str) -> NoReturn:
        self.abandon(Unsupported(f"the code at {users_line()} {what}"))

    require_loop = give_up

    def leave_map(self) -> None:
        if self._collectors:
            self.abandon(Unsupported(""))  # no warning: the user's code is not at fault

    def require_agreement(self, labels: Sequence[Hashable], what: str) -> None:
        self.has_shown_examples = True
        if len(set(labels)) > 1:
            self.abandon(Split(labels, f"{what} at {users_line()}"))

    def is_mapped(self, *values: Any) -> bool:
        return any(map(self.level.holds, tensors_in(values)))

    def handle(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        for collector in self._collectors:  # first, since it would not recognise a rewritten call
            if collector.collects(func, args, kwargs):
                for watcher in watchers_inside(collector):
                    watcher.leave_map()
        try:
            if func in REWRITES and self.is_mapped(*args, *kwargs.values()):
                with self:
                    result = REWRITES[func](self, *args, **kwargs)
                if result is not NotImplemented:
                    return result
            if (
                func in WRONG_FOR_MAPPED_GRADIENTS
                and not self.is_mapped(*args, *kwargs.values())
                and any(t.requires_grad for t in operands(args, kwargs))
            ):
                with self:
                    return WRONG_FOR_MAPPED_GRADIENTS[func](*args, **kwargs)
            return super().handle(func, args, kwargs)
        except Exception as error:
            # The function may catch this, and go on in a way that no example alone would.
            if self.outcome is None and self.is_mapped(*args, *kwargs.values()):
                self.outcome = Unsupported.because(error)
            raise

    @relays
    def call(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        tensors = operands(args, kwargs)
        is_mapped = any(map(self.level.holds, tensors))
        if self.unwritten and any(_torch.storage_key(tensor) in self.unwritten for tensor in tensors):
            self.restart(Plan(exact_aliasing=True))
        targets = written(func, args, kwargs)
        for target in targets:
            self.before_write(target)
            if is_mapped and not self.level.holds(target):
                self.promote(target, "writes per-example values into a tensor that all examples share")
        if is_mapped and (kind := _torch.overriding_class(tensors)):  # no rule or handler may pass it over
            with self:
                result = kind.__torch_function__(func, (kind,), args, kwargs)
            if result is not NotImplemented:
                return result
        if is_mapped:
            return self.call_mapped(func, args, kwargs, tensors, targets)
        if func in SETS_REQUIRES_GRAD:
            with _torch.requires_grad_allowed():  # again, because a backward pass makes torch forget it
                return func(*args, **kwargs)
        result = self.note_leaf(func(*args, **kwargs), kwargs)
        if isinstance(result, tuple):
            return map_tensors(lambda part: self.note_new(func, part, tensors), result)
        return self.note_new(func, result, tensors) if isinstance(result, Tensor) else result

    @relays
    def call_mapped(
        self, func: Func, args: Args, kwargs: Kwargs, tensors: list[Tensor], targets: list[Tensor]
    ) -> Any:
        if targets and isinstance(out := kwargs.get("out"), Tensor):
            with self:
                result = func(*args, **{name: value for name, value in kwargs.items() if name != "out"})
            if result.shape != out.shape:
                self.give_up("resizes a tensor through out=")
            return out.copy_(result)
        if func in HANDLERS:
            result = HANDLERS[func](self, *args, **kwargs)
            if result is not NotImplemented:
                return result
        try:
            return func(*args, **kwargs)
        except (RuntimeError, TypeError) as error:
            if not self.level.is_innermost or is_out_of_memory(error):
                raise
        return self.one_by_one(func, args, kwargs)

    def draw_with_generator(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        self.give_up(f"calls {name_of(func)}, which draws from a torch.Generator")

    def before_write(self, target: Tensor) -> None:
        if (self._unlinked or self._gathered) and self.is_unlinked(target):
            self.restart(Plan(exact_aliasing=True))
        super().before_write(target)

    def note_unlinked(self, *tensors: Tensor) -> None:
        self._unlinked.update({_torch.storage_key(tensor): tensor for tensor in tensors})

    def is_unlinked(self, tensor: Tensor) -> bool:
        memory = _torch.storage_key(tensor)
        self._gathered = {key: entry for key, entry in self._gathered.items() if not entry[0].expired()}
        bases = (base for _, own in self._gathered.values() for base in own)
        return (
            memory in self._unlinked or memory in self._gathered or memory in map(_torch.storage_key, bases)
        )

    def note_gathered(self, base: Tensor, copy: Tensor) -> None:
        with _torch.functions_unwatched():
            memory = StorageWeakRef(_torch.raw(copy).untyped_storage())
        earlier = self._gathered.get(_torch.storage_key(base), (None, []))[1]
        self._gathered[_torch.storage_key(copy)] = memory, [*earlier, base]

    # New tensors stay shared, so that masks and other constants are made once, until one is written to.

    def note_new(self, func: Func, result: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        storage = _torch.storage_key(result)
        if any(_torch.storage_key(tensor) == storage for tensor in tensors):
            return result
        self._makers[storage] = kind = Origin(func, users_place(), result.dtype, result.ndim)
        return (
            self.spread(result) if kind in self.plan.promoted and result.layout == torch.strided else result
        )

    def promote(self, shared: Tensor, otherwise: str) -> NoReturn:
        kind = self._makers.get(_torch.storage_key(shared))
        if kind is None or kind in self.plan.promoted:
            self.give_up(otherwise)
        self.restart(Plan(promoted=frozenset([kind])))

    def spread(self, shared: Tensor) -> Tensor:
        """A copy for each example. `where` is exact for every dtype, and works inside other transforms."""
        each = torch.ones(self.level.size, dtype=torch.bool, device=shared.device)
        return torch.where(self.level.wrap(self.level.peel(each)), shared, shared)

    @relays
    def one_by_one(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        """Run one operation on each example in turn. The rest of the function stays vectorised."""
        level = self.level
        if not level.is_innermost:
            self.give_up(f"calls {name_of(func)} inside another transform")
        mapped = {id(tensor): tensor for tensor in operands(args, kwargs) if level.holds(tensor)}
        targets = {id(target) for target in written(func, args, kwargs)}
        with level.suspended():
            slices: dict[int, Sequence[Tensor]] = {}
            for identity, tensor in mapped.items():
                physical = level.unwrap(tensor)
                if identity in targets and level.size > 1 and physical.stride(0) == 0:
                    self.give_up("writes to memory that all examples share")
                # `unbind` has the cheaper backward, but its results cannot be written to.
                slices[identity] = (
                    [physical[i] for i in range(level.size)] if identity in targets else physical.unbind()
                )
            results = []
            for index in range(level.size):
                own = {identity: parts[index] for identity, parts in slices.items()}
                own_args, own_kwargs = map_tensors(lambda t, own=own: own.get(id(t), t), (args, kwargs))  # type: ignore[misc]
                results.append(func(*own_args, **own_kwargs))
            outlines = [
                repr(map_tensors(lambda t: (t.shape, t.dtype), _listed(result))) for result in results
            ]
            self.require_agreement(outlines, f"the result of {name_of(func)}")
            columns = zip(*(tensors_in([result]) for result in results), strict=True)
            originals = {id(parts[0]): mapped[identity] for identity, parts in slices.items()}
            inputs = {_torch.storage_key(tensor): tensor for tensor in operands(args, kwargs)}

            def stacked(first: Tensor) -> Tensor:
                column = next(columns)
                if id(first) in originals:
                    return originals[id(first)]
                result = level.wrap(torch.stack(column))
                if (base := inputs.get(_torch.storage_key(first))) is not None:
                    if self.plan.exact_aliasing:
                        self.give_up(f"writes through a view made by {name_of(func)}")
                    self.note_unlinked(base, result)
                return result

            return map_tensors(stacked, results[0])


def _listed(result: Any) -> Any:
    return list(result) if isinstance(result, tuple) else result
