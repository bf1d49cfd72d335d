"""The operators of a graph that print."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fgrad._core.output import Line
from fgrad._staging.loops.operator import LOOP, PRINTING_LOOP
from fgrad._torch import tracing


def printing_nodes(module: torch.fx.GraphModule) -> list[torch.fx.Node]:
    """The last argument of a loop, and the first of a print, is the template of its lines."""
    nodes = module.graph.nodes
    return [
        node for node in nodes if node.target is PRINTING_LOOP or str(node.target) == "fgrad.print.default"
    ]


def drop_void_prints(module: torch.fx.GraphModule, lines: Sequence[Line]) -> None:
    """Those that gave none of the lines of the trace. They are from runs that a transform started again."""
    kept, nodes = {line.template for line in lines}, printing_nodes(module)
    for node in nodes:
        if node.target is PRINTING_LOOP:
            if node.args[-1] not in kept:
                node.target, node.args = LOOP, node.args[:-1]
        elif node.args[0] not in kept:
            module.graph.erase_node(node)
    if nodes:
        module.recompile()
        tracing.forget_source(module)
