"""The tensors in a torch call: which it reads, and which it writes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad import _torch

Func = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_Finder = Callable[[Args, Kwargs], list[Any]]


def getter(name: str) -> Func:
    """What a mode is handed when code reads this attribute of a tensor."""
    function: Func = getattr(Tensor, name).__get__
    return function


def setter(name: str) -> Func:
    function: Func = getattr(Tensor, name).__set__
    return function


def spellings(*names: str) -> list[Func]:
    """`torch.name` and `Tensor.name`, where they exist."""
    return [getattr(owner, name) for name in names for owner in (torch, Tensor) if hasattr(owner, name)]


def aten_spellings(*names: str) -> list[Func]:
    """`torch.ops.aten.name` and its overloads, as an exported module calls them."""
    packets = [getattr(torch.ops.aten, name) for name in names]
    return [*packets, *(getattr(packet, overload) for packet in packets for overload in packet.overloads())]


def registers(table: dict[Func, Func], *funcs: Func) -> Callable[[Func], Func]:
    def register(handler: Func) -> Func:
        table.update(dict.fromkeys(funcs, handler))
        return handler

    return register


def registers_each(table: dict[Func, Func], *funcs: Func) -> Callable[[Func], Func]:
    """For a handler that takes the function it stands for as its first argument."""

    def register(handler: Func) -> Func:
        table.update({func: functools.partial(handler, func) for func in funcs})
        return handler

    return register


def name_of(func: Func) -> str:
    name = getattr(func, "__name__", repr(func))
    return getattr(func, "__self__").__name__ if name in ("__get__", "__set__") else name  # noqa: B009


METADATA = frozenset(
    [
        getter(name)
        for name in ("shape", "dtype", "device", "ndim", "layout", "is_cuda", "is_nested", "is_sparse")
    ]
    + spellings("dim", "size", "numel", "__len__", "is_floating_point", "is_complex", "__hash__")
)
TO_NUMPY = frozenset(spellings("numpy", "__array__", "__dlpack__"))
RAW_STORAGE: tuple[Func, ...] = (Tensor.untyped_storage, Tensor.storage, Tensor._typed_storage)
SETS_REQUIRES_GRAD = frozenset([Tensor.requires_grad_, setter("requires_grad")])
# These change one tensor object, and neither its memory nor its views.
CHANGES_AUTOGRAD_STATE = SETS_REQUIRES_GRAD | {
    setter("grad"),
    *spellings("register_hook", "register_post_accumulate_grad_hook", "retain_grad", "detach_"),
}


_SCALARS = frozenset([type(None), bool, int, float, str])


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        kind = type(value)
        if kind in _SCALARS:
            continue
        if kind is Tensor or isinstance(value, Tensor):
            found.append(value)
        elif kind is slice:
            if not (type(value.start) in _SCALARS and type(value.stop) in _SCALARS and value.step is None):
                found += tensors_in((value.start, value.stop, value.step))
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def operands(args: Args, kwargs: Kwargs) -> list[Tensor]:
    return tensors_in((*args, *kwargs.values()) if kwargs else args)


def requires_grad(tensor: Tensor) -> bool:
    """Whether any transform, or plain autograd, tracks the tensor."""
    with _torch.functions_unwatched():
        return any(layer.requires_grad for layer in _torch.layers(tensor))


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """Change the tensors in a call's arguments or result."""
    if isinstance(value, Tensor):
        return change(value)
    kind = type(value)
    if kind is dict:
        return {name: map_tensors(change, item) for name, item in value.items()}
    if kind is slice:
        return slice(*map_tensors(change, (value.start, value.stop, value.step)))
    if isinstance(value, (list, tuple)) and kind is not torch.Size:
        items = [map_tensors(change, item) for item in value]
        return kind(*items) if hasattr(kind, "_make") else kind(items)
    return value


def written(func: Func, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The tensors whose memory the call may change."""
    find = _finder(func)
    targets = find(args, kwargs) if find else []
    if kwargs:
        if kwargs.get("inplace"):
            targets += _first(args, kwargs)
        if "out" in kwargs:
            targets.append(kwargs["out"])
    return tensors_in(targets) if targets else targets


def _first(args: Args, kwargs: Kwargs) -> list[Any]:
    return [args[0] if args else next(iter(kwargs.values()))]


def _arguments(*places: tuple[int, str], when: tuple[int, str] | None = None) -> _Finder:
    def find(args: Args, kwargs: Kwargs) -> list[Any]:
        if when is not None:
            switch = args[when[0]] if when[0] < len(args) else kwargs.get(when[1])
            if switch is None or switch is False:
                return []
        return [args[position] if position < len(args) else kwargs.get(name) for position, name in places]

    return find


def _statistics(position: int, switch: str) -> _Finder:
    return _arguments((position, "running_mean"), (position + 1, "running_var"), when=(5, switch))


_UNMARKED_WRITERS: dict[Func, _Finder] = {
    F.batch_norm: _statistics(1, "training"),
    F.instance_norm: _statistics(1, "use_input_stats"),
    torch.batch_norm: _statistics(3, "training"),
    torch.native_batch_norm: _statistics(3, "training"),
    torch.instance_norm: _statistics(3, "use_input_stats"),
    F.embedding: _arguments((1, "weight"), when=(3, "max_norm")),
    F.embedding_bag: _arguments((1, "weight"), when=(3, "max_norm")),
    torch.fused_moving_avg_obs_fake_quant: lambda args, kwargs: list(args[3:7]),
    **{setter(name): _first for name in ("data", "real", "imag")},
    _torch.flatten_rnn_weights: _first,
    **dict.fromkeys(TO_NUMPY, _first),  # nobody sees what NumPy then does
}
_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_WRITING_DUNDERS = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS.split())}


@functools.lru_cache(maxsize=4096)
def _finder(func: Func) -> _Finder | None:
    if func in _UNMARKED_WRITERS:
        return _UNMARKED_WRITERS[func]
    if declared := _torch.mutated_arguments(func):
        return _arguments(*declared)
    name = getattr(func, "__name__", "")
    in_place = name in _WRITING_DUNDERS or (name.endswith("_") and not name.endswith("__"))
    return _first if in_place and func not in CHANGES_AUTOGRAD_STATE else None
