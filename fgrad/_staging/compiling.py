"""From a traced graph to a function that runs it fast."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from fgrad import _torch
from fgrad._staging.signature import outline
from fgrad._torch.devices import autocast_settings, without_autocast
from fgrad.errors import summary, warn

_MOST_SHARED = 128

_warned_of_compiler = threading.Event()
# Inductor never frees what it has made, so equal graphs share it. This holds no tensor of the user's.
_shared: collections.OrderedDict[Hashable, Callable[..., Any]] = collections.OrderedDict()


def _compiled_once(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Callable[..., Any]:
    key = (
        graph.code,
        *(node.target for node in graph.graph.nodes),
        *((outline(t), t.stride() if t.layout is torch.strided else None) for t in inputs),
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
    )
    compiled = _shared.pop(key, None) or _torch.inductor(graph, inputs)
    if compiled is not graph and not graph.graph.find_nodes(op="get_attr"):  # else its code is not all of it
        _shared[key] = compiled
        if len(_shared) > _MOST_SHARED:
            _shared.popitem(last=False)
    return compiled


def compile_graph(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Callable[..., Any]:
    try:
        with without_autocast(), torch.no_grad():
            compiled = _compiled_once(graph, [tensor.detach() for tensor in inputs])
    except Exception as error:
        compiled = graph
        if not _torch.lacks_compiler(error):
            warn(f"jit runs the traced graph uncompiled, because Inductor failed ({summary(error)}).")
        elif not _warned_of_compiler.is_set():
            _warned_of_compiler.set()
            warn(
                "jit found no C++ compiler, so it runs traced graphs uncompiled. "
                "Install g++ or clang, or set CXX."
            )
    is_plain = compiled is not graph and not autocast_settings() and not any(t.requires_grad for t in inputs)
    if is_plain:
        return compiled

    def run(*tensors: Tensor) -> Any:
        with without_autocast(), torch.no_grad():  # the graph holds its own casts and derivatives
            return compiled(*tensors)

    return run
