"""The private names of torch that only `jit` needs."""

from __future__ import annotations

import linecache
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

has_function_modes: Callable[[], int] = torch._C._len_torch_function_stack  # a default device is one


def is_from_compiler(error: Exception) -> bool:
    """Operators such as `flex_attention` and `scan` call `torch.compile`, which fails under fgrad's modes."""
    return type(error).__module__.startswith("torch._dynamo") or "HigherOrderOperator" in str(error)


def trace(function: Callable[..., list[Tensor]], inputs: Sequence[Tensor]) -> torch.fx.GraphModule:
    """The operators that one real call runs. Other tensors that it uses become attributes of the graph."""
    from torch.fx.experimental.proxy_tensor import make_fx  # slow to import

    graph: torch.fx.GraphModule = make_fx(function)(*inputs)
    forget_source(graph)
    return graph


def forget_source(graph: torch.fx.GraphModule) -> None:
    """torch keeps the text of every graph for good, to show it in tracebacks."""
    name = graph.forward.__code__.co_filename
    if torch.fx.graph_module._loader.eval_cache.pop(name, None) is not None:
        linecache.cache.pop(name, None)
