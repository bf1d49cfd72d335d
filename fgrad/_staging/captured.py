"""The tensors that a function reaches without being passed them, and how to read them again."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgrad._objects.parts import Step, edges, walk
from fgrad._torch import tracing

aten = torch.ops.aten


class Captured:
    """All that some roots reach now, with the ways there."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self._edges: list[tuple[Any, Step, Any]] = []

        def noted(item: Any) -> Iterator[Any]:
            for step, part in edges(item).items():
                self._edges.append((item, step, part))
                yield part

        self.objects = walk([roots], noted)
        self.tensors: list[Tensor] = [item for item in self.objects if issubclass(type(item), Tensor)]

    def reader(self, identities: Collection[int]) -> tuple[Reader, list[Tensor]]:
        """A reader of the tensors with these ids, and what it gives now."""
        wanted = [tensor for tensor in self.tensors if id(tensor) in identities]
        parents = collections.defaultdict(list)
        for parent, _, child in self._edges:
            parents[id(child)].append(parent)
        needed = set(map(id, walk([self.objects[0], *wanted], lambda item: parents[id(item)])))
        kept = [item for item in self.objects if id(item) in needed]
        places = {id(item): place for place, item in enumerate(kept)}
        links = [(places[id(a)], step, places[id(b)]) for a, step, b in self._edges if id(b) in places]
        sized = (dict, list, tuple, collections.deque)
        sizes = [(place, len(item)) for place, item in enumerate(kept) if isinstance(item, sized)]
        return Reader(links, sizes, [places[id(tensor)] for tensor in wanted]), wanted


class Reader(NamedTuple):
    """Walks the same ways again. It holds none of the objects."""

    links: list[tuple[int, Step, int]]  # (parent, step, child); a child's first link finds it
    sizes: list[tuple[int, int]]
    wanted: list[int]

    def __call__(self, roots: Sequence[Any]) -> list[Any] | None:
        """None if a way is gone, a container has another size, or two ways to one object have parted."""
        if not self.wanted:
            return []
        found = [roots]
        try:
            for parent, step, child in self.links:
                value = step(found[parent])
                if child == len(found):
                    found.append(value)
                elif found[child] is not value:
                    return None
            if any(len(found[place]) != size for place, size in self.sizes):
                return None
        except (AttributeError, LookupError, TypeError, ValueError):
            return None
        return [found[place] for place in self.wanted]


def constants_of(graph: torch.fx.GraphModule) -> dict[int, Tensor]:
    values = (getattr(graph, str(node.target)) for node in graph.graph.find_nodes(op="get_attr"))
    return {id(value): value for value in values if isinstance(value, Tensor)}


def lift(module: torch.fx.GraphModule, tensors: Sequence[Tensor]) -> None:
    """Make these constants further inputs, so that the compiler cannot fold their values in."""
    graph = module.graph
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        inputs = {id(tensor): graph.placeholder(f"constant_{n}") for n, tensor in enumerate(tensors)}
    names = set()
    for node in graph.find_nodes(op="get_attr"):
        if (lifted := inputs.get(id(getattr(module, node.target)))) is not None:
            names.add(node.target)
            node.replace_all_uses_with(lifted)
            graph.erase_node(node)
    for node in graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default):
        node.target = aten.clone.default
    for name in names:
        delattr(module, name)
    graph.set_codegen(torch.fx.graph.CodeGen())
    module.recompile()
    tracing.forget_source(module)
