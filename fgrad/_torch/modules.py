"""The private side of modules and parameters."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

BatchNorm = nn.modules.batchnorm._BatchNorm
BackwardHookFunction: Any = nn.modules._functions.BackwardHookFunction
WRAPPER_SEGMENTS = {"OptimizedModule": "_orig_mod", "DataParallel": "module"}


def eager_attributes(module: nn.Module) -> dict[str, Any]:
    """The module's attributes, changed so that it runs uncompiled and in the calling thread."""
    attributes = dict(vars(module))
    attributes.pop("_compiled_call_impl", None)
    if isinstance(module, nn.DataParallel):
        attributes["device_ids"] = module.device_ids[:1]
    if _is_compiled(module):
        attributes["forward"] = module._orig_mod
        attributes.pop("_forward", None)
    if "torch._dynamo" in sys.modules:
        innermost = torch._dynamo.eval_frame.innermost_fn
        attributes.update(
            {k: innermost(v) for k, v in attributes.items() if isinstance(v, types.FunctionType)}
        )
    return attributes


def independent_class(module: nn.Module) -> type:
    """The module's class. A parametrized module's is made anew: it holds the module, and changes with it."""
    cls = type(module)
    if not nn.utils.parametrize.is_parametrized(module):
        return cls
    names: Any = module.parametrizations
    members = {name: _parametrized(name) for name in names}
    return type(cls.__name__, cls.__bases__, {**vars(cls), **members})


def _parametrized(name: str) -> property:
    parametrize: Any = nn.utils.parametrize

    def read(module: Any) -> Any:
        compute = module.parametrizations[name]
        if not parametrize._cache_enabled:
            return compute()
        cache = parametrize._cache
        return cache[compute] if compute in cache else cache.setdefault(compute, compute())

    return property(read, lambda module, value: module.parametrizations[name].right_inverse(value))


def weak_backward_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    """Those from the older `register_backward_hook`."""
    return module._backward_hooks if getattr(module, "_is_full_backward_hook", None) is False else {}


def mark_as_parameter(tensor: Any) -> None:
    """`isinstance(tensor, nn.Parameter)` then holds."""
    tensor._is_param = True


def restore_wrapper(module: Any, device_ids: list[int] | None) -> None:
    """Undo `eager_attributes` on a copy of a module, and stop sharing a class with other copies."""
    if (cls := independent_class(module)) is not type(module):
        module.__class__ = cls
    if _is_compiled(module):
        module._initialize()
    if device_ids is not None:
        module.device_ids = device_ids


def _is_compiled(module: nn.Module) -> bool:
    return "torch._dynamo" in sys.modules and isinstance(module, torch._dynamo.OptimizedModule)


def is_compiler_state(value: object) -> bool:
    """Or an operator, as in an exported module."""
    homes = ("torch._dynamo", "torch._inductor", "torch._ops")
    return type(value).__module__.startswith(homes) and not isinstance(value, nn.Module)


RESETS = ("reset_parameters", "_reset_parameters")


def reset_of(module: nn.Module) -> Callable[[], object] | None:
    """The method that initializes the module's parameters."""
    return next((getattr(module, name) for name in RESETS if hasattr(type(module), name)), None)


def init_pretrained(model: Any, module: nn.Module) -> None:
    """Initialize one submodule as a model of transformers does. It would skip one that bears the mark."""
    vars(module).pop("_is_hf_initialized", None)
    model._init_weights(module)


EXTRA_STATE = "_extra_state"
CHECKPOINT_SEGMENT = "_checkpoint_wrapped_module"


def persistent_buffers(model: nn.Module) -> Iterator[Tensor]:
    """Those that `state_dict` holds, found without running the model's hooks."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if name not in module._non_persistent_buffers_set:
                yield buffer


def vacant_buffers(module: nn.Module) -> list[str]:
    """The names of the module's own buffers that are `None`."""
    return [name for name, buffer in module._buffers.items() if buffer is None]


ParameterMeta: Any = type(nn.Parameter)
# Attributes that libraries put on tensors, some on every parameter, and that no forward reads.
BOOKKEEPING = ("_is_param", "_is_hf_initialized", "_dynamo_", "fgrad_")
