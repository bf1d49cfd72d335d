"""A compiled graph: whether it fits a call, and running it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fgrad._staging.aliases import wrongly_shared
from fgrad._staging.compiling import compile_graph, laid_out
from fgrad._staging.loops.compiling import compile_loops
from fgrad._staging.recording import Trace
from fgrad._staging.signature import Signature, outline
from fgrad.errors import is_out_of_memory
from fgrad.tree.core import Tree


class Graph:
    def __init__(self, traced: Trace, tensors: list[Tensor]) -> None:
        self.guard, self.reader, self.assumptions = traced.guard, traced.reader, traced.assumptions
        self.outlines = [outline(tensor) for tensor in traced.closed_over]
        self._constants = laid_out(traced.constants)
        self._output, self._returned_floats = traced.output, traced.returned_floats
        self._owners, self._logs = traced.owners, traced.logs
        self._loops = compile_loops(traced.graph)
        self._copied: list[int] | None = None  # known after the first run, and the same in each
        self._run = compile_graph(traced.graph, laid_out([*tensors, *traced.closed_over]) + self._constants)

    def closed_over(self, roots: Sequence[Any]) -> list[Tensor] | str:
        """If this graph was compiled for something else, then what has changed."""
        if (name := self.guard.change(roots)) is not None:
            return f"`{name}`"
        found = self.reader(roots)
        if found is None:
            return "a container of tensors that it closes over"
        if found and not all(
            isinstance(t, Tensor) and outline(t) == o for t, o in zip(found, self.outlines, strict=True)
        ):
            return "the shape or dtype of a tensor that it closes over"
        return found

    def __call__(
        self, signature: Signature, closed_over: list[Tensor], roots: Sequence[Any]
    ) -> Tree | Broken:
        inputs = laid_out(signature.tensors + closed_over) + self._constants
        if not self.assumptions:
            outputs = self._run(*inputs)
        else:
            try:
                *outputs, checks = self._run(*inputs)
            except (RuntimeError, IndexError) as error:  # on a branch that these values would not take
                if is_out_of_memory(error):
                    raise
                return Broken(self.assumptions[0])
            if not all(holds := checks.tolist()):
                return Broken(self.assumptions[holds.index(False)])
        if self._copied is None:
            self._copied = wrongly_shared(outputs, inputs, self._owners)
        if self._copied or self._returned_floats:
            outputs = list(outputs)
            for n in self._copied:
                outputs[n] = outputs[n].detach().clone()
            for n in self._returned_floats:
                outputs[n] = outputs[n].item()
        if not self._logs:
            return self._output.filled(outputs)
        result, *entries = self._output.filled(outputs)
        for place, new in zip(self._logs, entries, strict=True):
            self.guard.fetch(roots, place).extend(new)
        return result


@dataclass
class Broken:
    """An assumption does not hold."""

    line: str
