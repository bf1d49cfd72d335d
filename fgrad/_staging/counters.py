"""Python numbers that count the steps of a compiled loop."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from fgrad._objects.parts import Sealed
from fgrad._staging.floats import OPERATORS, Floats
from fgrad._torch.calls import Args, Func, Kwargs, name_of, operands

_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_INDEXING = ("getitem", "setitem")
_LIKE_A_TENSOR = frozenset([*OPERATORS, *_INDEXING, "where", "tensor", "as_tensor"])


@dataclass(frozen=True, eq=False)
class Table(Sealed):
    values: list[Any]  # one for each step
    refuse: Callable[[], NoReturn]


class Counter:
    """Python computes with the values of all steps at once. A call of torch gets that of the `step`."""

    def __init__(self, table: Table, step: Tensor) -> None:
        self.table, self.step = table, step

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance`
        return type(self.table.values[0])

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """Lets torch accept it. The tracer then replaces it."""
        return NotImplemented

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        self.table.refuse()

    __bool__ = __index__ = __int__ = __float__ = __hash__ = __repr__ = __format__ = __array__ = _refuse

    def as_tensor(self, dtype: torch.dtype) -> Tensor:
        values = torch.tensor(self.table.values, dtype=dtype, device="cpu")
        return values.index_select(0, self.step[None])[0]


def _stepwise(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: Counter, *others: Any) -> Any:
        if any(type(other) is not Counter and type(other) not in _DTYPES for other in others):
            return NotImplemented
        if any(type(other) is Counter and other.step is not self.step for other in others):
            self.table.refuse()
        columns = [x.table.values if type(x) is Counter else itertools.repeat(x) for x in (self, *others)]
        values = list(map(function, *(columns[::-1] if is_reflected else columns)))
        if len(set(map(type, values))) > 1 or type(values[0]) not in _DTYPES:
            self.table.refuse()
        is_constant = type(values[0]) is not float and len(set(values)) == 1
        return values[0] if is_constant else Counter(Table(values, self.table.refuse), self.step)

    return method


for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs"):
    setattr(Counter, f"__{_name}__", _stepwise(getattr(operator, _name)))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or"):
    setattr(Counter, f"__{_name}__", _stepwise(getattr(operator, f"__{_name}__")))
    setattr(Counter, f"__r{_name}__", _stepwise(getattr(operator, f"__{_name}__"), is_reflected=True))


def without_counters(floats: Floats, func: Func, args: Args, kwargs: Kwargs) -> tuple[Func, Args, Kwargs]:
    """The same call with scalar tensors in their place, where those give what the numbers would."""
    replaced = functools.partial(_replaced, floats, name_of(func).strip("_"), operands(args, kwargs))
    if func is torch.tensor and args and type(args[0]) is Counter:
        func = torch.as_tensor  # which does not warn of a tensor
    return func, replaced(args), {key: replaced(value) for key, value in kwargs.items()}


def _replaced(floats: Floats, name: str, tensors: list[Tensor], value: Any) -> Any:
    """No local function, whose recursion would keep the tensors alive until Python's collector runs."""
    if type(value) in (tuple, list):
        parts = [_replaced(floats, name, tensors, part) for part in value]
        return value if all(map(operator.is_, parts, value)) else type(value)(parts)
    if type(value) is not Counter:
        return value
    if value.__class__ is float or (tensors and all(tensor in floats for tensor in tensors)):
        floats.add([stand_in := value.as_tensor(torch.float64)])
        return stand_in
    if name not in _LIKE_A_TENSOR or (name not in _INDEXING and any(map(_is_narrow, tensors))):
        value.table.refuse()
    return value.as_tensor(_DTYPES[value.__class__])


def _is_narrow(tensor: Tensor) -> bool:
    """Whether torch treats a 64-bit tensor beside it otherwise than a Python integer."""
    return tensor.dtype != torch.bool and tensor.itemsize < (4 if tensor.is_floating_point() else 8)
