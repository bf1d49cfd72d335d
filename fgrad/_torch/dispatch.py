"""Seeing the operators that reach torch's kernels, below vmap and autograd."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

from fgrad import _torch
from fgrad._torch.calls import Args, Kwargs, tensors_in


class Dispatching(TorchDispatchMode):
    """Hands each operator to `handler(operator, args, kwargs)`, whose own calls no function mode sees."""

    def __init__(self, handler: Callable[[Any, Args, Kwargs], Any], is_tracer: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handler, self.is_tracer = handler, is_tracer

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """That would import the compiler, which takes seconds. Watchers switch it off anyway."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        with _torch.functions_unwatched():
            return self._handler(func, args, kwargs or {})


def is_unobserved() -> bool:
    """Whether no transform or mode is on, apart from a default device."""
    modes = torch.overrides._get_current_function_mode_stack()
    is_plain = _torch.current_level() is None and not _torch.sees_every_operation()
    return is_plain and all(isinstance(mode, DeviceContext) for mode in modes)


count_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_strided(tensor: Tensor) -> bool:
    """Whether its memory and its strides say all about it."""
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor._is_zerotensor()
    is_own_class = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_own_class and tensor.layout == torch.strided and not is_special


@functools.cache
def takes_generator(operator: Any) -> bool:
    """Whether it draws random numbers, and has an overload that takes `generator=`."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    overloads = (getattr(operator.overloadpacket, name) for name in operator.overloadpacket.overloads())
    return any(given.name == "generator" for overload in overloads for given in overload._schema.arguments)


@functools.cache
def kind_of(operator: Any) -> tuple[str, bool]:
    """Its name, without the mark of an in-place form, and whether it works entry by entry."""
    name = operator.overloadpacket.__name__.removesuffix("_")
    if operator.namespace != "aten":
        return f"{operator.namespace}.{name}", False
    plain = getattr(getattr(torch.ops.aten, name, None), operator._overloadname, operator)
    return name, torch.Tag.pointwise in (*operator.tags, *plain.tags)


def named_arguments(operator: Any, args: Args, kwargs: Kwargs) -> dict[str, Any]:
    defaults = _defaults(operator)
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


@functools.cache
def _defaults(operator: Any) -> dict[str, Any]:
    return {given.name: given.default_value for given in operator._schema.arguments}


def written_by(operator: Any, args: Args, kwargs: Kwargs) -> list[Tensor]:
    places = _written_places(operator)
    return tensors_in(args[n] if n < len(args) else kwargs.get(name) for n, name in places)


@functools.cache
def _written_places(operator: Any) -> list[tuple[int, str]]:
    arguments = enumerate(operator._schema.arguments)
    return [(n, given.name) for n, given in arguments if given.alias_info and given.alias_info.is_write]


def gives_nothing(operator: Any) -> bool:
    return isinstance(operator, torch._ops.OpOverload) and not operator._schema.returns
