"""The watcher of a loss under `per_example_grad`: it runs the rules and keeps what they record.

Each selected tensor enters the loss expanded over the examples, so any use of it at all yields per-example
gradients. Two things are then cheaper than that. An operation with a rule runs once on the plain weight,
and its factors are recorded. An operation on parameters alone runs once too, and its result is expanded.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from fgrad import _torch
from fgrad._batching.watcher import MapWatcher
from fgrad._core.plan import Plan
from fgrad._core.watcher import running
from fgrad._factors.terms import Term
from fgrad._kernels.fused import WRONG_FOR_MAPPED_GRADIENTS
from fgrad._torch.calls import (
    CHANGES_AUTOGRAD_STATE,
    Args,
    Func,
    Kwargs,
    getter,
    map_tensors,
    name_of,
    requires_grad,
    setter,
    spellings,
)
from fgrad.errors import relays
from fgrad.per_example.recomputing import Checkpoints

# Called as `rule(tape, *args, **kwargs)` outside the map. Gives the result with a leading axis B.
RULES: dict[Func, Func] = {}

_COPIES = frozenset(
    spellings("clone", "contiguous", "to", "type", "type_as", "float", "double", "half", "bfloat16")
)
_SET_DATA = setter("data")
# These ask about the graph of the expanded tensor itself, or their backward needs mapped operands.
_NOT_ON_PLAIN_VALUES = frozenset(
    [
        *map(getter, ("grad", "grad_fn", "is_leaf")),
        Tensor.backward,
        torch.autograd.backward,
        torch.autograd.grad,
        _torch.make_dual,
        _torch.custom_function_call,
        *WRONG_FOR_MAPPED_GRADIENTS,
    ]
)


class NoRule(Exception):
    """The call has a form that its rule does not cover."""


class Alias(NamedTuple):
    """Where a tensor lies in a selected one: some of its rows, perhaps transposed."""

    leaf: int
    offset: int = 0
    is_transposed: bool = False


@dataclass(eq=False, slots=True)
class Shared:
    """A tensor that depends on parameters alone."""

    value: Tensor
    expanded: Tensor  # (B, *shape), in the loss's graph
    wrapped: Tensor  # as the loss holds it
    leaves: frozenset[int]  # the selected tensors it comes from
    alias: Alias | None = None
    # A reduction to one number, such as a penalty. The loss holds a copy, to which it may add in place.
    is_total: bool = False
    used_by: str | None = None  # the first operation that used it with no rule


class Record(NamedTuple):
    edge: GradientEdge
    makers: list[tuple[Shared, Callable[[Tensor], Term]]]


class Tape(MapWatcher):
    keeps_activations = True

    def __init__(self, level: _torch.VmapLevel, protected: Sequence[Tensor], plan: Plan) -> None:
        super().__init__(level, protected, plan)
        self.shared: list[Shared] = []
        self.records: list[Record] = []
        self._by_identity: dict[int, Shared] = {}
        self._by_memory: dict[int, list[Shared]] = {}
        self._versions: list[tuple[Tensor, int]] = []
        self._snapshots: dict[int, Tensor] = {}
        self.checkpoints = Checkpoints(level)

    @property
    def takes_checkpoints(self) -> bool:
        """Not within another, nor where anything else follows the tensors."""
        if self.plan.no_checkpoints or self.plan.no_rules or self.plan.unfused or not self.level.is_only:
            return False
        is_followed = _torch.saves_through_hooks() or _torch.is_tracing() or _torch.forward_mode_is_active()
        return torch.is_grad_enabled() and not is_followed

    def checkpoint(self, again: Callable[[], object]) -> Iterator[None]:
        return self.checkpoints.region(again, running.watchers[running.watchers.index(self) :])

    def fork(self) -> Self:
        """It knows what is shared by now, and what it records goes nowhere."""
        twin = super().fork()
        vars(twin).update({name: own.copy() for name, own in vars(self).items() if type(own) in (list, dict)})
        twin.records = []
        return twin

    def share(
        self, value: Tensor, leaves: frozenset[int], alias: Alias | None, is_total: bool = False
    ) -> Tensor:
        """Call this outside the map."""
        expanded = value.expand(self.level.size, *value.shape)
        held = expanded.clone() if is_total else expanded
        shared = Shared(value, expanded, self.level.wrap(held), leaves, alias, is_total)
        self.shared.append(shared)
        self._by_identity[id(shared.wrapped)] = shared
        self._by_memory.setdefault(_torch.storage_key(held), []).append(shared)
        return shared.wrapped

    def enter_parameter(self, index: int, tensor: Tensor) -> Tensor:
        wrapped = self.share(tensor, frozenset([index]), Alias(index))
        if index not in self.plan.copies:
            return wrapped
        self.shared[-1].used_by = "an in-place write or a hook"
        return self.level.wrap(self.shared[-1].expanded.clone())

    def snapshot(self, examples: Tensor) -> Tensor:
        """No version check would do in place of the copy: NumPy and `.data` writes bump none."""
        wrapped = super().snapshot(examples)
        self._snapshots[id(wrapped)] = wrapped
        return wrapped

    def copy_of(self, tensor: Tensor) -> Tensor:
        """A snapshot is a copy already, so it is shared until either side turns out to write to it."""
        may_share = not (self.plan.exact_aliasing or self.plan.copies_inputs) and self.level.is_innermost
        if not (may_share and id(tensor) in self._snapshots):
            return tensor.clone()
        with _torch.functions_unwatched():
            if not (requires_grad(tensor) or _torch.forward_mode_is_active()):
                self.note_unlinked(tensor)
                self._versions.append((tensor, _torch.version(tensor)))  # TorchScript writes unseen
                return tensor.detach()
        return tensor.clone()

    def inputs_were_overwritten(self) -> bool:
        return any(_torch.version(tensor) != version for tensor, version in self._versions)

    def _recorded_memory(self) -> set[int]:
        return {_torch.storage_key(tensor) for tensor, _ in self._versions}

    # What rules call

    def is_shared(self, tensor: Tensor | None) -> bool:
        return id(tensor) in self._by_identity

    def plain(self, weight: Any) -> Any:
        """The one value that all examples have."""
        if shared := self._by_identity.get(id(weight)):
            return shared.value
        if isinstance(weight, Tensor) and self.level.holds(weight):
            raise NoRule
        return weight

    def examples(self, input: Tensor) -> Tensor:
        """With a leading axis B, and safe to keep."""
        physical = self.level.unwrap(input)
        if not torch.is_grad_enabled():
            return physical  # nothing will be recorded
        # What is not the examples' own may be the caller's memory.
        if self.plan.copies_inputs or self.level.size == 1 or physical.stride(0) == 0:
            return physical.clone()
        self._versions.append((physical, _torch.version(physical)))
        return physical

    def record(self, output: Tensor, *makers: tuple[Tensor | None, Callable[[Tensor], Term]]) -> None:
        """For each `(weight, make)`: `make(the gradient of output)` is a term of the weight's gradient.

        `output` must be the kernel's own result: an in-place write to a view would bypass the view's edge.
        """
        wanted = [
            (shared, make)
            for weight, make in makers
            if (shared := self._by_identity.get(id(weight))) and shared.value.requires_grad
        ]
        if wanted and (node := output.grad_fn) is not None:
            self.records.append(Record(GradientEdge(node, output.output_nr), wanted))

    # Watching

    def call_mapped(
        self, func: Func, args: Args, kwargs: Kwargs, tensors: list[Tensor], targets: list[Tensor]
    ) -> Any:
        if func is torch.autograd.grad and self.level.is_innermost and not self.plan.no_rules:
            self.restart(Plan(no_rules=True))
        if func == _SET_DATA and _torch.storage_key(args[0]) in self._recorded_memory():
            self.give_up("assigns to the .data of a tensor that a layer has read")
        known = [self._by_identity[id(tensor)] for tensor in tensors if id(tensor) in self._by_identity]
        if known:
            if func in CHANGES_AUTOGRAD_STATE:
                self.restart_with_copies(_leaves_of(known))
            may_shorten = not self.plan.no_rules and func not in _NOT_ON_PLAIN_VALUES
            if may_shorten and not targets and self.level.is_innermost:
                result = self._by_rule(func, args, kwargs) if func in RULES else NotImplemented
                if result is NotImplemented and sum(map(self.level.holds, tensors)) == len(known):
                    result = self._once(func, args, kwargs, tensors, known)
                if result is not NotImplemented:
                    return result
            for shared in known:
                shared.used_by = shared.used_by or name_of(func)
        return super().call_mapped(func, args, kwargs, tensors, targets)

    def before_write(self, target: Tensor) -> None:
        for shared in self._by_memory.get(_torch.storage_key(target), ()):
            if not shared.is_total:
                self.restart_with_copies(_leaves_of(self._by_memory[_torch.storage_key(target)]))
            self._by_identity.pop(id(shared.wrapped), None)
        super().before_write(target)

    def _by_rule(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        try:
            with self.level.suspended():
                return map_tensors(self.level.wrap, RULES[func](self, *args, **kwargs))
        except NoRule:
            return NotImplemented

    @relays
    def _once(
        self, func: Func, args: Args, kwargs: Kwargs, tensors: list[Tensor], known: list[Shared]
    ) -> Any:
        plain_args, plain_kwargs = map_tensors(self.plain, (args, kwargs))
        with self.level.suspended():
            result = func(*plain_args, **plain_kwargs)
        bases = {_torch.storage_key(shared.value): shared for shared in known}
        if any(shared.is_total for shared in known) and isinstance(result, (Tensor, tuple)):
            parts = result if isinstance(result, tuple) else (result,)
            viewed = [bases.get(_torch.storage_key(part)) for part in parts if isinstance(part, Tensor)]
            if any(base and base.is_total for base in viewed) and result is not known[0].value:
                return NotImplemented  # a view must be of the loss's own copy
        return map_tensors(functools.partial(self._adopt, func, tensors, known, bases), result)

    def _adopt(
        self, func: Func, tensors: list[Tensor], known: list[Shared], bases: dict[int, Shared], result: Tensor
    ) -> Tensor:
        for shared in known:
            if result is shared.value:
                return shared.wrapped
        base = bases.get(_torch.storage_key(result))
        if base is None and not result.requires_grad:
            return self.note_new(func, result, tensors)
        if result.layout != torch.strided:
            self.restart_with_copies(_leaves_of(known))
        with self.level.suspended():
            if not torch.is_grad_enabled():
                result = result.detach()
            alias = None
            if result.requires_grad and (source := self._by_identity.get(id(tensors[0]))) and source.alias:
                alias = _view_alias(source, result) if base is source else _copy_alias(func, source, result)
            is_total = base is None and alias is None and result.numel() == 1 and not result.is_complex()
            return self.share(result, _leaves_of(known), alias, is_total)


def _leaves_of(known: Sequence[Shared]) -> frozenset[int]:
    return frozenset().union(*(shared.leaves for shared in known))


def _copy_alias(func: Func, source: Shared, result: Tensor) -> Alias | None:
    value = source.value
    is_copy = func in _COPIES and (result.device, result.is_complex()) == (value.device, value.is_complex())
    return source.alias if is_copy else None


def _view_alias(source: Shared, view: Tensor) -> Alias | None:
    """Read from the strides, so that every spelling of a transpose or a slice of rows counts."""
    value, alias = source.value, source.alias
    assert alias is not None
    same_values = (view.dtype, view.is_conj(), view.is_neg()) == (
        value.dtype,
        value.is_conj(),
        value.is_neg(),
    )
    if not same_values or view.ndim != value.ndim or not view.numel() or 0 in value.stride() or not view.ndim:
        return None
    shift = int(_torch.raw(view).storage_offset() - _torch.raw(value).storage_offset())
    if (view.shape, view.stride(), shift) == (value.shape, value.stride(), 0):
        return alias
    if view.ndim == 2 and (view.shape[::-1], view.stride()[::-1], shift) == (value.shape, value.stride(), 0):
        return Alias(alias.leaf, alias.offset, not alias.is_transposed)
    rows, rest = divmod(shift, value.stride(0))
    is_slice = (view.shape[1:], view.stride(), rest) == (value.shape[1:], value.stride(), 0)
    if is_slice and not alias.is_transposed and 0 <= rows <= len(value) - len(view):
        return Alias(alias.leaf, alias.offset + rows)
    return None
