"""Reading and tidying graphs of torch's operators."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from fgrad._torch.tracing import forget_source

aten = torch.ops.aten

_RESHAPES = (
    aten.view.default,
    aten._unsafe_view.default,
    aten.unsqueeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
)
_NUMBERS = (bool, int, float, complex)
_LITERALS = (*_NUMBERS, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
# A large result may be computed twice on purpose, by a checkpoint that saves memory.
_MOST_MERGED = 2**16  # elements


def operators(graph: Graph) -> Iterator[Any]:
    calls = (node.target for node in graph.nodes if node.op == "call_function")
    return (target for target in calls if target is not operator.getitem)


def content(graph: Graph) -> str | None:
    """All that the graph computes, as text. None if it holds an object that text cannot stand for."""
    numbers = {node: n for n, node in enumerate(graph.nodes)}

    def text(value: Any) -> str:
        if isinstance(value, Node):
            return f"%{numbers[value]}"
        if isinstance(value, (list, tuple)):
            return f"[{','.join(map(text, value))}]"
        if type(value) in _LITERALS:
            return repr(value)
        if isinstance(value, torch._ops.OpOverload) or value is operator.getitem:
            return str(value)
        raise TypeError

    if any(node.op not in ("placeholder", "call_function", "output") for node in numbers):
        return None
    try:
        return "\n".join(
            text([node.target if node.op == "call_function" else node.op, node.args, [*node.kwargs.items()]])
            for node in numbers
        )
    except TypeError:
        return None


def with_constants_as_inputs(module: GraphModule) -> tuple[Graph, list[Tensor]]:
    """A graph that takes its tensors after the other inputs, so that no value of theirs gets into code."""
    attributes = {node: getattr(module, node.target) for node in module.graph.find_nodes(op="get_attr")}
    if not attributes or not all(isinstance(value, Tensor) for value in attributes.values()):
        return module.graph, []
    graph = Graph()
    inputs = [*module.graph.find_nodes(op="placeholder"), *attributes]
    copies = {node: graph.placeholder(f"input_{n}") for n, node in enumerate(inputs)}
    graph.output(graph.graph_copy(module.graph, copies))
    for node in graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default):
        node.target = aten.clone.default
    return graph, list(attributes.values())


def copied(graph: Graph) -> GraphModule:
    """Of a graph without attributes. The compiler's passes change the one that they get."""
    copy = Graph()
    copy.output(copy.graph_copy(graph, {}))
    module = GraphModule({}, copy)
    forget_source(module)
    return module


def is_pure(graph: Graph) -> bool:
    """Whether no operator writes, draws, prints or checks. The schemas of batch norms hide their writes."""
    calls = (node for node in graph.nodes if node.op == "call_function")
    return not any(node.is_impure() for node in calls) and not any(
        "batch_norm" in op.name() or not op._schema.returns for op in operators(graph)
    )


def offsets(graph: Graph, inputs: Sequence[Tensor]) -> list[int]:
    """Where the inputs start in their memory, if an operator may count from the start of that memory."""
    is_absolute = any("as_strided" in str(op) for op in operators(graph))
    return [int(tensor.storage_offset()) for tensor in inputs] if is_absolute else []


def simplify(graph: Graph) -> None:
    """Of a pure graph: computes equal results once, and unused ones not at all. Derivatives have many."""
    first: dict[tuple[Any, str], Node] = {}
    for node in list(graph.nodes):
        if node.op != "call_function":
            continue
        _join_reshapes(node)
        twin = _unchanged_source(node)
        if twin is None and _may_merge(node):
            # As text, since 1, 1.0 and True are equal, and so are 0.0 and -0.0.
            twin = first.setdefault((node.target, repr((node.args, node.kwargs))), node)
        if twin is not None and twin is not node:
            node.replace_all_uses_with(twin)
    graph.eliminate_dead_code()


def _shape(node: Node) -> torch.Size | None:
    value = node.meta.get("val")  # torch's tracer leaves this, and fgrad's the shape
    return value.shape if isinstance(value, Tensor) else node.meta.get("shape")


def _join_reshapes(node: Node) -> None:
    source: Any = node.args[0] if node.target in _RESHAPES else None
    if source is not None and source.target in _RESHAPES and (shape := _shape(node)) and shape.numel():
        node.target, node.args, node.kwargs = aten.view.default, (source.args[0], list(shape)), {}


def _unchanged_source(node: Node) -> Node | None:
    """The earlier node that this one only shows again."""
    source: Any = node.args[0] if node.args else None
    if node.target is aten.t.default and source.target is aten.t.default:
        return cast(Node, source.args[0])
    if node.target in (*_RESHAPES, aten.expand.default):
        return source if _shape(node) is not None and _shape(node) == _shape(source) else None
    return source if node.target in (aten.detach.default, aten.alias.default) else None


def _may_merge(node: Node) -> bool:
    if getattr(node.target, "namespace", None) not in ("aten", "prims"):
        return False
    shape = _shape(node)
    return getattr(node.target, "is_view", False) or (shape is not None and shape.numel() <= _MOST_MERGED)
