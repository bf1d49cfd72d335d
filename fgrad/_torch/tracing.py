"""The private names of torch that only `jit` needs."""

from __future__ import annotations

import functools
import linecache
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fgrad import _torch
from fgrad._torch.calls import Args, Kwargs, operands
from fgrad._torch.dispatch import Dispatching, is_strided

aten = torch.ops.aten
# `matmul` reshapes its result in place. As a view, that leaves most graphs free of writes.
_VIEWS = {
    aten.squeeze_.default: aten.squeeze.default,
    aten.squeeze_.dim: aten.squeeze.dim,
    aten.squeeze_.dims: aten.squeeze.dims,
    aten.unsqueeze_.default: aten.unsqueeze.default,
    aten.t_.default: aten.t.default,
    aten.transpose_.default: aten.transpose.int,
}

has_function_modes: Callable[[], int] = torch._C._len_torch_function_stack  # a default device is one
# Forward mode makes zeros that have no memory, which a compiled kernel would read all the same.
lacks_memory: Callable[[Tensor], bool] = Tensor._is_zerotensor


def is_from_compiler(error: Exception) -> bool:
    """Operators such as `flex_attention` and `scan` call `torch.compile`, which fails under fgrad's modes."""
    return type(error).__module__.startswith("torch._dynamo") or "HigherOrderOperator" in str(error)


def trace(function: Callable[..., list[Tensor]], inputs: Sequence[Tensor]) -> torch.fx.GraphModule:
    """The operators that one real call runs. Other tensors that it uses become attributes of the graph.

    torch's `make_fx` gives the same graph, but imports the compiler and makes a fake twin of each tensor.
    """
    builder = _GraphBuilder(inputs)
    cached_casts = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)  # a cast from before the trace would pass for a constant
    try:
        with builder.mode:
            outputs = function(*inputs)
    finally:
        torch.set_autocast_cache_enabled(cached_casts)
    builder.graph.output(builder.argument(outputs))
    graph = torch.fx.GraphModule(builder.constants, builder.graph)
    forget_source(graph)
    return graph


class _GraphBuilder:
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.graph = torch.fx.Graph()
        self.constants: dict[str, Any] = {}
        self._nodes = WeakIdKeyDictionary()
        for n, tensor in enumerate(inputs):
            self._bind(tensor, self.graph.placeholder(f"input_{n}"))

    @property
    def mode(self) -> Dispatching:
        return Dispatching(self, is_tracer=True)

    def __call__(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        if func.namespace in ("profiler", "prim"):  # they compute nothing
            return func(*args, **kwargs)
        if any(_has_own_kernels(tensor) and tensor not in self._nodes for tensor in operands(args, kwargs)):
            return NotImplemented  # the subclass takes its turn, and its plain operators come back here
        if _is_composite(func):  # autograd has not taken it apart, as in inference mode
            with self.mode:
                return func.decompose(*args, **kwargs)
        if torch.Tag.data_dependent_output in func.tags:
            raise RuntimeError(f"{func} reads a value, which a graph cannot hold.")
        if func is aten.lift_fresh.default:  # from `torch.tensor`, whose result may be written to
            func = aten.lift_fresh_copy.default
        result = func(*args, **kwargs)
        func = aten.zeros.default if func is aten._efficientzerotensor.default else _VIEWS.get(func, func)
        options = {name: self.argument(value) for name, value in kwargs.items()}
        name = func.overloadpacket.__name__
        self._bind(result, self.graph.create_node("call_function", func, self.argument(args), options, name))
        return result

    def argument(self, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return (list if isinstance(value, list) else tuple)(map(self.argument, value))
        if isinstance(value, Tensor):
            if value not in self._nodes:
                self._nodes[value] = self._constant(value)
            return self._nodes[value]
        return self._constant(value) if isinstance(value, (torch.Generator, torch.ScriptObject)) else value

    def _constant(self, value: Any) -> torch.fx.Node:
        if isinstance(value, Tensor) and lacks_memory(value):
            options: dict[str, Any] = {"dtype": value.dtype, "device": value.device}
            return self.graph.create_node("call_function", aten.zeros.default, (list(value.shape),), options)
        name = f"_constant_{len(self.constants)}"
        self.constants[name] = value
        return self.graph.create_node("get_attr", name)

    def _bind(self, result: Any, node: torch.fx.Node) -> None:
        if isinstance(result, Tensor):
            self._nodes[result], node.meta["shape"] = node, _shape(result)
        elif isinstance(result, (list, tuple)):
            for n, part in enumerate(result):
                if part is not None:
                    self._bind(part, self.graph.call_function(operator.getitem, (node, n)))


def _shape(tensor: Tensor) -> torch.Size | None:
    with _torch.functions_unwatched():
        return tensor.shape if is_strided(tensor) else None


def _has_own_kernels(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


@functools.cache
def _is_composite(func: Any) -> bool:
    keys = torch._C.DispatchKey
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    return bool(has(keys.CompositeImplicitAutograd) and not (has(keys.CPU) or has(keys.CUDA)))


def forget_source(graph: torch.fx.GraphModule) -> None:
    """torch keeps the text of every graph for good, to show it in tracebacks."""
    name = graph.forward.__code__.co_filename
    if torch.fx.graph_module._loader.eval_cache.pop(name, None) is not None:
        linecache.cache.pop(name, None)
