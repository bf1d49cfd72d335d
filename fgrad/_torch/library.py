"""Operators from `torch.library` as ordinary `autograd.Function`s.

torch applies their backward deep in its dispatcher, where it drops tangents and no transform can follow.
"""

from __future__ import annotations

import functools
import inspect
import types
from typing import Any

import torch
from torch import Tensor
from torch._library import simple_registry
from torch._library.autograd import supports_tensorlist
from torch._library.effects import EffectType
from torch.utils._pytree import tree_map_only

from fgrad import _torch

OPERATORS = (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)
_C: Any = torch._C
_OWN = ("aten::", "prim::", "prims::", "profiler::")


def is_foreign_name(name: str) -> bool:
    return "::" in name and not name.startswith(_OWN)


def is_foreign(func: Any) -> bool:
    """Whether it is an operator that a library has added to torch."""
    if isinstance(func, torch._ops.OpOverloadPacket):
        return is_foreign_name(func._qualified_op_name)
    return isinstance(func, torch._ops.OpOverload) and is_foreign_name(func.name())


def mark_as_effect(operator: Any) -> None:
    """Compilers then keep each call, in order. torch's own function for this imports the compiler."""
    simple_registry.singleton.find(operator.name()).effect.register(EffectType.ORDERED)
    torch.fx.node.has_side_effect(operator)


def is_generated(function: Any) -> bool:
    """Whether it is the Function by which torch itself applies an operator's backward."""
    return bool(function.__name__.startswith("GeneratedBackwardFor_"))


def as_function(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The results of the call, by a Function. `NotImplemented` if no backward was registered in Python."""
    if isinstance(operator, torch._ops.OpOverloadPacket):
        operator = getattr(operator, _C._jit_resolve_packet(operator._qualified_op_name, *args, **kwargs))
    name = f"GeneratedBackwardFor_{operator._namespace}_{operator._opname}_{operator._overloadname}"
    generated = [cls for cls in torch.autograd.Function.__subclasses__() if cls.__name__ == name]
    if not generated or operator._schema.is_mutable or _casts(operator):
        return NotImplemented
    if _registered(generated[-1])[1]._backward_fn is None:
        return NotImplemented
    rest = operator._schema.arguments[len(args) :]
    given = [(argument, kwargs.get(argument.name, argument.default_value)) for argument in rest]
    keywords = types.SimpleNamespace(**{a.name: value for a, value in given if a.kwarg_only})
    return _apply(operator, generated[-1])(*args, *(v for a, v in given if not a.kwarg_only), keywords)


def _casts(operator: Any) -> bool:
    """Then its backward expects other inputs than those of the call."""
    has_kernel = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return _torch.autocast_is_on() and any(map(has_kernel, ("AutocastCPU", "AutocastCUDA")))


@functools.lru_cache(maxsize=1024)
def _registered(generated: Any) -> tuple[Any, Any]:
    """Its backward, before lists of tensors are flattened, and what `register_autograd` was given."""
    backward = inspect.getclosurevars(generated.backward).nonlocals.get("orig_backward", generated.backward)
    return backward, inspect.getclosurevars(backward).nonlocals["info"]


@functools.lru_cache(maxsize=1024)
def _apply(operator: Any, generated: Any) -> Any:
    backward, registered = _registered(generated)

    def forward(ctx: Any, *args: Any) -> Any:
        inputs, keywords = args[:-1], vars(args[-1])
        with _torch.functions_unwatched():  # with grad on, a second derivative is following this run
            given = inputs if torch.is_grad_enabled() else tree_map_only(Tensor, Tensor.detach, inputs)
        output = operator(*given, **keywords)
        if registered._setup_context_fn:
            more = {"keyword_only_inputs": keywords} if keywords else {}
            registered._setup_context_fn(ctx=ctx, inputs=inputs, output=output, **more)
        return output

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward), "__module__": "library"}
    function: Any = type(operator.name(), (torch.autograd.Function,), members)
    if backward is generated.backward:
        return lambda *args: function.apply(*args)  # looked up late, to be routed
    with_lists = supports_tensorlist(function).apply
    del function.apply  # its own stays that of flat arguments
    return with_lists
