"""Cutting parts out of a traced graph."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import fx

from fgrad._torch import dispatch, tracing


def outputs_of(module: fx.GraphModule) -> list[fx.Node]:
    outputs: Any = module.graph.output_node().args[0]
    return list(outputs)


def has_effect(node: fx.Node) -> bool:
    """Whether it writes, prints, or only checks something."""
    return node.op == "call_function" and (node.is_impure() or dispatch.gives_nothing(node.target))


def ancestors(nodes: Iterable[fx.Node], given: Iterable[fx.Node] = ()) -> set[fx.Node]:
    """With the nodes themselves, but without those that are `given` and what lies before them."""
    known, found, pending = set(given), set[fx.Node](), list(nodes)
    while pending:
        if (node := pending.pop()) not in found and node not in known:
            found.add(node)
            pending += node.all_input_nodes
    return found


def extracted(
    module: fx.GraphModule, inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]
) -> fx.GraphModule:
    """The graph from these nodes to those, with all effects."""
    graph, nodes = fx.Graph(), module.graph.nodes
    copies = {node: graph.placeholder(f"input_{n}") for n, node in enumerate(inputs)}
    needed = ancestors([*outputs, *filter(has_effect, nodes)], inputs)
    for node in nodes:
        if node in needed:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    part = fx.GraphModule(module, graph)
    tracing.forget_source(part)
    return part


def drop_dead_nodes(graph: fx.Graph, after: fx.Node | None = None) -> None:
    for node in reversed(graph.nodes):
        if node is after:
            break
        if node.op == "call_function" and not (node.users or has_effect(node)):
            graph.erase_node(node)
