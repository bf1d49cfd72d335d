"""Compiling the steps of a graph's loops, without the work whose results nothing uses."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any, cast

from torch import fx

from fgrad._staging.compiling import compile_graph
from fgrad._staging.loops.operator import LOOP, PRINTING_LOOP, loop_at, registered
from fgrad._staging.loops.schedule import CompiledLoop
from fgrad._staging.subgraphs import drop_dead_nodes, extracted, has_effect, outputs_of
from fgrad._torch import tracing
from fgrad._torch.devices import without_autocast


def compile_loops(module: fx.GraphModule) -> list[CompiledLoop]:
    """Changes the graph to call the compiled loops, which must be held for as long as it runs."""
    loops = _prune_loops(module)
    for loop in loops:
        _compile(loop)
    return loops


def _compile(loop: CompiledLoop) -> None:
    if loop.step is None:
        for inner in loop.inner:
            _compile(inner)
        with without_autocast():  # it is always called from a graph
            loop.step = compile_graph(loop.graph, [like.zeros() for like in loop.inputs])


def _prune_loops(module: fx.GraphModule) -> list[CompiledLoop]:
    """From the last to the first, since a backward loop decides which carries the forward one must keep."""
    nodes, loops = [node for node in module.graph.nodes if node.target in (LOOP, PRINTING_LOOP)], []
    for node in reversed(nodes):
        drop_dead_nodes(module.graph, after=node)
        if node.users or has_effect(node):
            loops.append(_pruned_call(node))
    if nodes:
        drop_dead_nodes(module.graph)
        module.recompile()
        tracing.forget_source(module)
    return loops


def _pruned_call(node: fx.Node) -> CompiledLoop:
    key, tensors, *rest = cast(Any, node.args)
    picks = {user: int(user.args[1]) for user in node.users}  # type: ignore[arg-type]
    loop, inputs, outputs = _pruned(loop_at(key), picks.values())
    count = tensors[len(tensors) - loop.schedule.is_counted :]
    node.args = loop.key, [*(tensors[n] for n in inputs), *count], *rest
    for user, place in picks.items():
        user.args = node, outputs.index(place)
    return loop


def _pruned(loop: CompiledLoop, used: Collection[int]) -> tuple[CompiledLoop, list[int], list[int]]:
    """With the places of the inputs and of the outputs that it keeps."""
    schedule, outputs = loop.schedule, {*used, *[0] * (loop.schedule.length is None)}
    given, results = loop.graph.graph.find_nodes(op="placeholder"), outputs_of(loop.graph)
    checks, carries = results[len(loop.outputs) :], schedule.split(given)[1]
    while True:
        # Its inner loops are pruned first, or every result of one would seem to need all of its inputs.
        body = extracted(loop.graph, given, [*(results[n] for n in sorted(outputs)), *checks])
        inner = _prune_loops(body)
        nodes = body.graph.find_nodes(op="placeholder")
        carried = {n for n in range(len(carries)) if nodes[schedule.constants + n].users}
        if carried <= outputs:
            break
        outputs |= carried
    inputs = [
        n
        for n, node in enumerate(nodes)
        if node.users or (0 <= n - schedule.constants < len(carries) and n - schedule.constants in outputs)
    ]
    kept = sorted(outputs)
    smaller = replace(
        schedule,
        constants=sum(n < schedule.constants for n in inputs),
        carries=sum(n < schedule.carries for n in kept),
    )
    graph = extracted(body, [nodes[n] for n in inputs], outputs_of(body))
    shapes = [loop.inputs[n] for n in inputs], [loop.outputs[n] for n in kept]
    return registered(CompiledLoop(graph, smaller, *shapes, loop.checks, inner)), inputs, kept
