"""Running a function in float64, whatever dtypes its closures and its code ask for."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from fgrad._core.interceptor import Interceptor
from fgrad._torch import devices
from fgrad._torch.calls import METADATA, Args, Func, Kwargs, getter, map_tensors, spellings, written
from fgrad.errors import relays

_WIDER = {
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64),
    torch.complex64: torch.complex128,
}
_NARROWING = frozenset(spellings("float", "half", "bfloat16"))


def as_float64(tensor: Tensor) -> Tensor:
    """On the CPU if its device has no float64, as the integers beside it then are."""
    tensor = tensor if devices.has_float64(tensor.device) else tensor.cpu()
    return tensor.to(_WIDER[tensor.dtype]) if tensor.dtype in _WIDER else tensor


def _wider(value: Any) -> Any:
    if isinstance(value, torch.device):
        return devices.float64_home(value)
    return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value


class _Float64(Interceptor):
    def substitute(self, args: Args) -> Args:
        wide: Args = map_tensors(as_float64, args)
        return wide

    @relays
    def call(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        if func in METADATA:
            return _wider(func(*args, **kwargs)) if func == getter("dtype") else func(*args, **kwargs)
        targets = {id(target) for target in written(func, args, kwargs)}
        args, kwargs = map_tensors(
            lambda tensor: tensor if id(tensor) in targets else as_float64(tensor), (args, kwargs)
        )
        func = Tensor.double if func in _NARROWING else func
        result = func(*map(_wider, args), **{name: _wider(value) for name, value in kwargs.items()})
        return map_tensors(lambda tensor: tensor if id(tensor) in targets else as_float64(tensor), result)


def in_float64(function: Func) -> Func:
    @functools.wraps(function, updated=())
    def wide(*args: Any) -> Any:
        return _Float64().around(lambda: function(*args))

    return wide
