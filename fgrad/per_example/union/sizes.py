"""Sizes in a union. Python gets a stand-in for each, which gives only answers that hold for every graph."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from fgrad._torch.calls import Args, Func, Kwargs, spellings
from fgrad._torch.frames import module_of
from fgrad.errors import users_line
from fgrad.per_example.union.owners import ONE_ROW, Owners, Rows

# These use sizes only for shapes, to check arguments, and to skip empty tensors.
_AUDITED = tuple(
    f"torch_geometric.{name}."
    for name in [
        "data.collate",
        "data.data",
        "nn.aggr.base",
        "nn.conv.message_passing",
        "nn.norm.graph_norm",
        "nn.norm.instance_norm",
        "nn.norm.layer_norm",
        "nn.pool.glob",
        "utils._degree",
        "utils._scatter",
        "utils._softmax",
        "utils.loop",
        "utils.num_nodes",
    ]
)
_SHAPE = Tensor.shape.__get__  # type: ignore[attr-defined]
_COUNTS = frozenset([*spellings("numel", "nelement"), Tensor.nbytes.__get__])  # type: ignore[attr-defined]
READS = _COUNTS | {_SHAPE, Tensor.size, Tensor.__len__}
_SHAPING = frozenset(
    spellings(
        *(start + kind for start in ("", "new_") for kind in ("zeros", "ones", "full", "empty")),
        *("view", "reshape", "expand", "broadcast_to", "repeat", "arange"),
    )
)


class Size(torch.SymInt):
    """A size as the union has it (`whole`), and as each graph has it alone.

    It is no `int`, whose value C code such as `range` would take unseen. Torch's functions accept a `SymInt`.
    """

    def __init__(self, owners: Owners, whole: int, source: Rows | Callable[[], list[int]]) -> None:
        self.owners, self.whole, self.source = owners, whole, source

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return int

    def __copy__(self) -> Size:
        return self

    def __deepcopy__(self, memo: object) -> Size:
        return self

    def each(self) -> list[int]:
        return self.owners.counts(self.source).tolist() if isinstance(self.source, Rows) else self.source()

    def agreed(self, answers: list[Any]) -> Any:
        if any(answer != answers[0] for answer in answers):
            self.owners.fail(f"it computes with the size of a graph at {users_line()}")
        return answers[0]

    def rows(self) -> Rows | None:
        """Those of an axis of this size, unless the union's size is not the sum of the graphs'."""
        if isinstance(self.source, Rows):
            return self.source
        each = self.each()
        return (
            self.owners.repeated(torch.tensor(each)) if min(each) >= 0 and sum(each) == self.whole else None
        )


def _method(function: Callable[..., Any], is_arithmetic: bool, is_reflected: bool = False) -> Any:
    def method(self: Size, *others: Any) -> Any:
        if any(isinstance(other, Tensor) for other in others):
            return NotImplemented
        given, owners = (*others, self) if is_reflected else (self, *others), self.owners

        def each() -> list[Any]:
            return list(map(function, *(x.each() if type(x) is Size else [x] * owners.size for x in given)))

        whole = function(*(x.whole if type(x) is Size else x for x in given))
        if owners.is_over:
            return whole
        if is_arithmetic and type(whole) is int:
            return Size(owners, whole, each)
        return whole if module_of(sys._getframe(1)).startswith(_AUDITED) else self.agreed(each())

    return method


for _name in [
    "add",
    "sub",
    "mul",
    "floordiv",
    "truediv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
]:
    setattr(Size, f"__{_name}__", _method(getattr(operator, f"__{_name}__"), True))
    setattr(Size, f"__r{_name}__", _method(getattr(operator, f"__{_name}__"), True, is_reflected=True))
for _name in ["eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "index"]:
    setattr(Size, f"__{_name}__", _method(getattr(operator, _name), False))
for _function in bool, int, float, hash, repr, str, format, round:
    setattr(Size, f"__{_function.__name__}__", _method(_function, False))


def _asker() -> str:
    """The module whose call of a torch function is being handled."""
    frame: FrameType | None = sys._getframe()
    while frame and module_of(frame).startswith(("fgrad.", "torch.")):
        frame = frame.f_back
    return module_of(frame)


def is_audited() -> bool:
    return _asker().startswith(_AUDITED)


def read(owners: Owners, func: Func, args: Args, kwargs: Kwargs) -> Any:
    """The result of one of `READS`."""
    result, tensor = func(*args, **kwargs), args[0]
    if not (label := owners.of(tensor)):
        return result
    axis, rows = label
    if axis == ONE_ROW:
        return result
    size = Size(owners, len(rows), rows)
    if func in _COUNTS:
        return size * (result // len(rows) if len(rows) else size.agreed(size.each()))
    if isinstance(result, torch.Size):
        return torch.Size([*result[:axis], size, *result[axis + 1 :]])  # type: ignore[list-item]
    dim = 0 if func is Tensor.__len__ else kwargs.get("dim", args[-1])
    if dim % tensor.ndim != axis:
        return result
    return size.agreed(size.each()) if func is Tensor.__len__ else size  # `len` must give an int


def _found(values: Any) -> bool:
    for value in values:
        if type(value) is Size or (isinstance(value, list | tuple) and _found(value)):
            return True
        if type(value) is slice and _found((value.start, value.stop, value.step)):
            return True
    return False


def are_in(args: Args, kwargs: Kwargs) -> bool:
    return _found(args) or _found(kwargs.values())


def _replaced(value: Any, by: Callable[[Size], int]) -> Any:
    if type(value) is slice:
        return slice(*_replaced((value.start, value.stop, value.step), by))
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_replaced(item, by) for item in value)
    return by(value) if type(value) is Size else value


def call(owners: Owners, call: Callable[..., Any], func: Func, args: Args, kwargs: Kwargs) -> Any:
    """A call with sizes. One may be that of the result's rows, and the graphs must agree on the others."""
    size, axis = _in_shape(func, args, kwargs) if func in _SHAPING else (None, 0)
    rows = None if size is None else size.rows()
    is_collating = func not in _SHAPING and _asker() == "torch_geometric.data.collate."

    def value(given: Size) -> int:
        return given.whole if is_collating or (rows and given is size) else given.agreed(given.each())

    result = call(func, _replaced(args, value), {key: _replaced(x, value) for key, x in kwargs.items()})
    if rows:
        axis, label = axis % result.ndim, owners.of(result)
        if result.shape[axis] != len(rows) or (label and label.axis != axis):
            owners.fail(f"it takes the size of a graph for another axis at {users_line()}")
        if label:
            owners.link(label.rows, rows)
        else:
            owners.label(result, axis, rows, is_position=func is torch.arange)
    return result


def _in_shape(func: Func, args: Args, kwargs: Kwargs) -> tuple[Size | None, int]:
    """The size in the shape that a call asks for, if it is the call's only one, and its axis from the end."""
    given = [x for x in args if not isinstance(x, Tensor)]
    if func is torch.arange:
        shape = given[-1:] if len(given) == 1 or (len(given) == 2 and given[0] == 0) else []
    else:
        shape = kwargs.get("size", given[0] if given and isinstance(given[0], list | tuple) else given)
    every: list[Size] = []
    _replaced([*args, *kwargs.values()], lambda size: every.append(size) or 0)  # type: ignore[func-returns-value]
    axes = [axis - len(shape) for axis, size in enumerate(shape) if type(size) is Size]
    return (every[0], axes[0]) if len(every) == len(axes) == 1 else (None, 0)
