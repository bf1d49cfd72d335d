"""What a TorchScript function calls and writes to. No mode sees inside one."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fgrad._torch import library

_known: weakref.WeakKeyDictionary[Any, list[tuple[int, str]]] = weakref.WeakKeyDictionary()


def written_arguments(function: Any) -> list[tuple[int, str]]:
    """Position and name of each argument whose memory it may change."""
    if function not in _known:
        graph = function.inlined_graph
        aliases, targets = graph.alias_db(), list(_targets(graph))
        pairs = enumerate(zip(graph.inputs(), function.schema.arguments, strict=True))
        _known[function] = [
            (position, argument.name)
            for position, (value, argument) in pairs
            if any(aliases.may_contain_alias(value, target) for target in targets)
        ]
    return _known[function]


def reads_memory(function: Any) -> bool:
    """Whether a function or a method takes values out of a tensor without the dispatcher."""
    return bool(function.inlined_graph.findAllNodes("prim::tolist"))


def reads_unseen(tensor: Tensor) -> None:
    """A call that does nothing, by which modes learn of such a read."""
    if torch.overrides.has_torch_function((tensor,)):
        torch.overrides.handle_torch_function(reads_unseen, (tensor,), tensor)


def foreign_operators(function: Any) -> list[str]:
    return [node.kind() for node in _nodes(function.inlined_graph) if library.is_foreign_name(node.kind())]


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _targets(block: Any) -> Iterator[Any]:
    for node in _nodes(block):
        if "!" in node.schema():  # marks what an operator writes
            arguments = node.schema().partition("(")[2].replace("*, ", "").split(", ")
            yield from (value for value, text in zip(node.inputs(), arguments, strict=False) if "!" in text)
