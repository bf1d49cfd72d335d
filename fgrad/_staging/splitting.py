"""One trace of a forward and a backward pass as two graphs. The first saves what the second needs."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from fgrad._core.trees import Layout
from fgrad._objects.parts import walk
from fgrad._staging.aliases import wrongly_shared
from fgrad._staging.compiling import compile_graph, laid_out
from fgrad._staging.jit import compiling_lock
from fgrad._staging.loops.compiling import compile_loops
from fgrad._staging.recording import Trace, Uncompiled
from fgrad._staging.subgraphs import subgraph
from fgrad._torch.devices import without_autocast

# In a trace, it stands for the gradient of an output. The first one marks the start of the backward pass.
_library = torch.library.Library("fgrad", "FRAGMENT")
_library.define("cotangent(Tensor output) -> Tensor")
_library.impl("cotangent", lambda output: output.new_ones(output.shape), "CompositeExplicitAutograd")
torch.library.register_fake("fgrad::cotangent", lambda output: output.new_empty(output.shape), lib=_library)
cotangent = torch.ops.fgrad.cotangent.default


class Backward:
    """It is compiled at its first call. It reads the forward graph's inputs at the places `needs`."""

    def __init__(self, graph: GraphModule, needs: list[int], joint: Trace) -> None:
        self._graph, self._needs, self._constants, self._loops = graph, needs, joint.constants, joint.loops
        self._run: Callable[..., Any] | None = None
        self._copied: list[int] | None = None

    def needed(self, inputs: list[Tensor]) -> list[Tensor]:
        inputs = inputs + self._constants
        return [inputs[place] for place in self._needs]

    def __call__(self, saved: Sequence[Tensor], cotangents: list[Tensor]) -> list[Tensor]:
        """`saved` has what is `needed`, and then the residuals. Each gradient has memory of its own."""
        count = len(self._needs)
        inputs = [*laid_out(list(saved[:count])), *saved[count:], *laid_out(cotangents)]
        if self._run is None:
            with compiling_lock:
                if self._run is None:
                    self._loops = compile_loops(self._graph)
                    self._run = compile_graph(self._graph, inputs)
        with without_autocast():
            grads = list(self._run(*inputs))
        if self._copied is None:
            self._copied = wrongly_shared(grads, inputs, range(len(grads)))
        for n in self._copied:
            grads[n] = grads[n].clone()
        return grads


def split(joint: Trace, count: int) -> tuple[Trace, Backward] | Uncompiled:
    """The first `count` outputs of `joint` are the function's, and the others are gradients.

    The forward graph gives a list of the residuals, then a list of the outputs, each with its own memory.
    """
    nodes = list(joint.graph.graph.nodes)
    results = list(nodes.pop().args[0])
    checks = [results.pop()] if joint.assumptions else []
    cotangents = [node for node in nodes if node.target is cotangent]
    start = nodes.index(cotangents[0]) if cotangents else len(nodes)
    inputs = [node for node in nodes if node.op == "placeholder"]
    early, late = nodes[len(inputs) : start], [node for node in nodes[start:] if node.target is not cotangent]

    # What backward assumes, as that indices are in range, is checked with the rest.
    ahead = set(walk([*results[:count], *checks], lambda node: node.all_input_nodes, len(nodes), len(nodes)))
    if not ahead.isdisjoint(cotangents):
        return Uncompiled("its backward pass reads the values of gradients in Python")
    free = set(inputs)  # views of inputs cost nothing, and autograd must notice a write to the inputs
    for node in early:
        is_view = getattr(node.target, "is_view", False) or node.target is operator.getitem
        if node.op == "get_attr" or (is_view and free.issuperset(node.all_input_nodes)):
            free.add(node)
    again, grads = free.union(late), results[count:]
    used = set(
        walk([*late, *grads], lambda n: n.all_input_nodes if n in again else (), len(nodes), len(nodes))
    )
    residuals = [node for node in early if node in used and node not in free]
    needs = [place for place, node in enumerate(inputs) if node in used]

    forward = subgraph(
        joint.graph,
        inputs,
        [*early, *(node for node in late if node in ahead)],
        [*residuals, *results[:count], *checks],
    )
    backward = subgraph(
        joint.graph,
        [*(inputs[place] for place in needs), *residuals, *cotangents],
        [node for node in (*early, *late) if node in used and node in again],
        grads,
    )
    some = torch.empty(0)
    return dataclasses.replace(
        joint,
        graph=forward,
        output=Layout(([some] * len(residuals), [some] * count)),
        owners=[*[-1] * len(residuals), *range(count)],
    ), Backward(backward, needs, joint)
