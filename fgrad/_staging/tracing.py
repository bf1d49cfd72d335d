"""Tracing on real tensors. Each value that steers Python becomes an assumption, which the graph checks."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad import _torch
from fgrad._core.plan import Plan
from fgrad._core.watcher import Outcome, Watcher, running
from fgrad._kernels import recurrent
from fgrad._kernels.draws import Keys
from fgrad._staging.bounds import within_bounds
from fgrad._staging.counters import without_counters
from fgrad._staging.floats import Floats, floor_divide
from fgrad._staging.gathers import Gathers
from fgrad._staging.loops import products
from fgrad._staging.loops.schedule import CompiledLoop
from fgrad._staging.observer import Observer
from fgrad._torch import maps, script
from fgrad._torch.calls import (
    TO_NUMPY,
    Args,
    Func,
    Kwargs,
    getter,
    name_of,
    operands,
    setter,
    spellings,
    tensors_in,
)
from fgrad.errors import is_out_of_memory, summary, users_line

aten = torch.ops.aten

_READS_VALUE = frozenset(
    spellings("item", "tolist", "__int__", "__index__", "__float__", "__complex__", "__format__")
)
# These read tensors behind the tracer's back: those inside a list, or those that hold integers.
_READS_LISTS = frozenset(
    spellings("tensor", "as_tensor", "asarray", "new", "new_tensor", "__getitem__", "__setitem__")
)
_READS_INTEGERS = frozenset(
    [*spellings("tensor_split", "ctc_loss"), F.ctc_loss, _torch.pad_packed, *recurrent.LAYERS]
)
UNTRACEABLE = frozenset(
    [
        *TO_NUMPY,
        setter("data"),
        getter("grad"),
        _torch.pack_padded,
        script.reads_unseen,
        *spellings("untyped_storage", "__reduce_ex__", "apply_", "map_", "map2_"),
    ]
)


@dataclass
class GiveUp(Outcome):
    reason: str


class Tracer(Watcher):
    """With `outer` tracers, it traces one step of a loop. No value of that may be assumed."""

    def __init__(
        self,
        protected: list[Tensor],
        plan: Plan,
        floats: Sequence[Tensor],
        observer: Observer,
        outer: Sequence[Tracer] = (),
    ) -> None:
        super().__init__(protected, plan, Keys())
        self.observer, self.outer = observer, outer
        self.gathers = Gathers(self.give_up) if outer else None
        self.loops: list[CompiledLoop] = []
        self.seen: set[int] = outer[0].seen if outer else set()  # even if only its shape is used
        self.made: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()
        self.checks: list[Tensor] = []
        self.lines: list[str] = []
        self.reads_in_python = False  # a number, as by `.item()`
        self.floats = Floats(floats, self._require_float)

    def give_up(self, what: str) -> NoReturn:
        self.abandon(GiveUp(f"the code at {users_line()} {what}"))

    @property
    def has_blanks(self) -> bool:
        """Whether values mean nothing: in one step, or behind a loop that gave zeros in place of running."""
        return bool(self.outer or (self.loops and not self.plan.runs_loops))

    def require_values(self, what: str) -> None:
        if self.outer:
            self.give_up(what)
        if self.has_blanks:
            tracers()[0].restart(Plan(runs_loops=True))

    def _require_float(self, holds: Tensor) -> None:
        if self.has_blanks:
            self.check_later(holds)
        elif not holds:
            self.give_up("computes with floats where Python gives no float")

    def check_later(self, holds: Tensor) -> None:
        with maps.outside():
            self.checks.append(_torch.raw(holds).all().cpu())
        self.lines.append(users_line())

    def expect_errors(self, line: str) -> None:
        """An assumption that always holds. A graph that has one is traced again if it raises."""
        if line not in self.lines:
            with maps.outside(), _torch.untraced():
                self.checks.append(torch.ones((), dtype=torch.bool, device="cpu"))
            self.lines.append(line)

    def assume_value(self, tensor: Tensor) -> None:
        self.require_values("needs the value of a tensor in Python. Use fgrad.cond, or tensor arithmetic")
        with _torch.Suspension(1), _torch.functions_unwatched():
            tensor = _torch.raw(tensor)
            with _torch.untraced():
                expected = tensor.detach().clone()
            self.checks.append((tensor == expected).all().cpu())
        self.lines.append(users_line())

    def __torch_function__(
        self, func: Func, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        self.seen.update(map(id, operands(args, kwargs or {})))
        return super().__torch_function__(func, types, args, kwargs)

    def draw_with_generator(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        self.give_up("draws from a torch.Generator")

    def call(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        func, args, kwargs = without_counters(self.floats, func, args, kwargs)
        tensors = operands(args, kwargs)
        if self.outer and func is _torch.is_all_true:  # if it fails, the call runs uncompiled and raises
            self.check_later(args[0])
            return True
        if self.outer and func is F.one_hot:
            func = _one_hot
        if func in UNTRACEABLE:
            self.give_up(f"uses {name_of(func)}")
        if func is Tensor.__deepcopy__:
            return args[0].detach().clone().requires_grad_(args[0].requires_grad)
        if func in _READS_VALUE:
            self.reads_in_python = True
            self.assume_value(args[0])
            with _torch.untraced(), _torch.Suspension(1):
                return func(_torch.raw(args[0]), *args[1:], **kwargs)
        if func is Tensor.__bool__:  # only its truth is assumed
            return func(args[0] != 0)
        for tensor in read_unseen(func, args, kwargs):
            self.assume_value(tensor)
        if any(tensor in self.floats for tensor in tensors):
            return self.floats.call(self._run, func, args, kwargs)
        return self._run(func, args, kwargs)

    def _run(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        if self.gathers:
            return self.gathers.call(super().call, func, args, kwargs)
        return super().call(func, args, kwargs)


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """torch's reads the least and the largest class, to check them. A scatter is checked in each step."""
    if type(num_classes) is not int or num_classes < 1 or input.dtype != torch.int64:
        return F.one_hot(input, num_classes)
    return input.new_zeros(*input.shape, num_classes).scatter(-1, input[..., None], 1)


def tracers() -> list[Tracer]:
    """That of `jit`, then those of the loops that the running code is in. Empty outside `jit`."""
    tracer = next((watcher for watcher in running.watchers if isinstance(watcher, Tracer)), None)
    return [] if tracer is None else [*tracer.outer, tracer]


def read_unseen(func: Func, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The tensors whose values the call reads with no operator that a dispatch mode would see."""
    if func in _READS_INTEGERS:
        return [tensor for tensor in operands(args, kwargs) if not tensor.is_floating_point()]
    return _in_lists(func, (*args, *kwargs.values())) if func in _READS_LISTS else []


def _in_lists(func: Func, args: Args) -> list[Tensor]:
    if name_of(func) not in ("__getitem__", "__setitem__"):
        return tensors_in(arg for arg in args if isinstance(arg, (list, tuple)))
    parts = args[1] if isinstance(args[1], tuple) else (args[1],)
    return tensors_in(part for part in parts if isinstance(part, (list, tuple)))


def _floors_floats(func: Any, args: Args, kwargs: Kwargs) -> bool:
    floors = func.overloadpacket in (aten.floor_divide, aten.floor_divide_) or (
        func.overloadpacket in (aten.div, aten.div_) and kwargs.get("rounding_mode") == "floor"
    )
    is_usual = floors and "out" not in kwargs and isinstance(args[0], Tensor)
    return is_usual and torch.result_type(*args).is_floating_point


class Reads:
    """Catches the values that torch's own code reads, and the shapes that depend on values."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def __call__(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        with self._tracer.observer.paused():
            try:
                result = self._run(func, args, kwargs)
            except Exception as error:  # the function may catch it, and go a way that real values would not
                if not is_out_of_memory(error):
                    self._tracer.require_values(f"fails on trial values ({summary(error)})")
                raise
            given = set(map(_torch.storage_key, operands(args, kwargs)))
            for tensor in tensors_in([result]):
                if tensor.layout == torch.strided and _torch.storage_key(tensor) not in given:
                    self._tracer.made[_torch.storage_key(tensor)] = tensor.untyped_storage()
        return result

    def _run(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        if func is _torch.read_scalar:
            return self._value(args[0])
        if func is aten.equal.default:
            return args[0].shape == args[1].shape and self._value((args[0] == args[1]).all())
        if func is aten.allclose.default:
            return self._value(torch.isclose(*args, **kwargs).all())
        if func is aten.nonzero.default:
            return self._nonzero(args[0])
        if func is aten.masked_select.default:
            values, mask = torch.broadcast_tensors(*args)
            return values.reshape(-1)[self._nonzero(mask.reshape(-1))[:, 0]]
        if (
            self._tracer.outer
            and func in products.OPERATORS
            and (product := products.spelled_out(*args, **kwargs)) is not None
        ):
            return product
        if _floors_floats(func, args, kwargs):
            quotient = floor_divide(*args)
            return args[0].copy_(quotient) if func.overloadpacket.__name__.endswith("_") else quotient
        if func.namespace == "aten":
            args = within_bounds(func.overloadpacket.__name__, args, self._assume_in_bounds)
        if func is aten.index.Tensor:
            indices: list[Tensor | None] = []
            for index in args[1]:
                is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
                indices += self._nonzero(index).unbind(1) if is_mask else [index]
            return func(args[0], indices)
        if {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(func.tags):
            self._tracer.give_up(f"calls {func}, whose result depends on values")
        return func(*args, **kwargs)

    def _assume_in_bounds(self, is_valid: Tensor) -> None:
        if self._tracer.has_blanks:
            self._tracer.check_later(is_valid)
        elif not self._value(is_valid):
            self._tracer.give_up("uses an index that is out of range")

    def _value(self, tensor: Tensor) -> Any:
        self._tracer.assume_value(tensor)
        with _torch.untraced():
            return tensor.item()

    def _nonzero(self, tensor: Tensor) -> Tensor:
        return torch.nonzero_static(tensor, size=self._value(torch.count_nonzero(tensor)), fill_value=0)
