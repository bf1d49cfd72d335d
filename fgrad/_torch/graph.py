"""Reading autograd's graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

_DEEP = 1000  # nodes


def nodes(outputs: Iterable[Tensor]) -> dict[Any, tuple[Any, ...]]:
    """Every node that the outputs depend on, with its edges."""
    found: dict[Any, tuple[Any, ...]] = {}
    pending: list[Any] = [output.grad_fn for output in outputs]
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found[node] = edges = node.next_functions
            pending += [parent for parent, _ in edges]
    if len(found) > _DEEP:
        # Once Python has seen a node, torch frees its parents by recursion, and a long chain overflows the
        # stack. If a container holds them last, Python frees them, and it bounds its own depth.
        for node, edges in found.items():
            node.metadata["fgrad_parents"] = edges
    return found


def protect_from_overflow(output: Tensor, seen_nodes: int) -> None:
    """For a graph of which Python has seen so many nodes."""
    if seen_nodes > _DEEP:
        nodes([output])


running_node: Callable[[], Any] = torch._C._current_autograd_node  # in a backward pass
is_retained: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph  # likewise
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr


def node_number(node: Any) -> int:
    """Nodes are numbered in the order in which a thread makes them."""
    return int(node._sequence_nr())


def function_of(node: object) -> Any:
    """The `autograd.Function` that made a node of the graph, if one did."""
    return getattr(node, "_forward_cls", None)


_ONCE = torch.autograd.function.once_differentiable(len).__code__


def is_once_differentiable(function: Any) -> bool:
    backward = function.backward
    while backward is not None and getattr(backward, "__code__", None) is not _ONCE:
        backward = getattr(backward, "__wrapped__", None)
    return backward is not None
