"""Cutting parts out of a traced graph."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import fx

from fgrad._objects.parts import walk
from fgrad._torch import dispatch, tracing


def outputs_of(module: fx.GraphModule) -> list[fx.Node]:
    outputs: Any = module.graph.output_node().args[0]
    return list(outputs)


def has_effect(node: fx.Node) -> bool:
    """Whether it writes, prints, or only checks something."""
    return node.op == "call_function" and (node.is_impure() or dispatch.gives_nothing(node.target))


def subgraph(
    module: fx.GraphModule, inputs: Sequence[fx.Node], body: Iterable[fx.Node], outputs: Sequence[fx.Node]
) -> fx.GraphModule:
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"input_{n}") for n, node in enumerate(inputs)}
    for node in body:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    part = fx.GraphModule(module, graph)
    tracing.forget_source(part)
    return part


def extracted(
    module: fx.GraphModule, placeholders: Sequence[fx.Node], outputs: Sequence[fx.Node]
) -> fx.GraphModule:
    """All that the outputs need, and all effects."""
    nodes = list(module.graph.nodes)
    ends = [*outputs, *filter(has_effect, nodes)]
    needed = set(walk(ends, lambda node: node.all_input_nodes, len(nodes), len(nodes))).difference(
        placeholders
    )
    return subgraph(module, placeholders, (node for node in nodes if node in needed), outputs)


def drop_dead_nodes(graph: fx.Graph, after: fx.Node | None = None) -> None:
    for node in reversed(graph.nodes):
        if node is after:
            break
        if node.op == "call_function" and not (node.users or has_effect(node)):
            graph.erase_node(node)
