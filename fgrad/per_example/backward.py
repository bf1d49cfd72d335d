"""From what a tape recorded to the terms of each leaf, and the route that they took."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fgrad import _torch
from fgrad._core.plan import Plan
from fgrad._core.watcher import Outcome, Restart
from fgrad._factors.terms import Dense, LowRank, Term
from fgrad._torch.devices import without_autocast
from fgrad.errors import is_out_of_memory
from fgrad.per_example.tape import Shared, Tape
from fgrad.transforms.reverse import Reverse

RouteName = Literal["unused", "factored", "dense", "loop"]
_FROM_BEST: tuple[RouteName, ...] = ("unused", "factored", "dense", "loop")


class Route(NamedTuple):
    name: RouteName
    why: str = ""

    @staticmethod
    def worst(routes: Sequence[Route]) -> Route:
        return max(routes, key=lambda route: _FROM_BEST.index(route.name))


UNUSED = Route("unused", "the loss does not reach it")
_FACTORED = Route("factored")


class Backward:
    """One call of autograd, to the recorded outputs and the expanded tensors, but to no plain weight."""

    def __init__(self, scope: Reverse, tape: Tape, tracked: Sequence[Tensor]) -> None:
        self._scope, self._tape, self._tracked = scope, tape, tracked
        self.terms: list[list[Term]] = [[] for _ in tracked]
        self.routes = [UNUSED] * len(tracked)
        self._derived: dict[Shared, Tensor] = {}  # (B, *shape) for tensors computed from parameters

    def run(self, loss: Tensor) -> Outcome | None:
        tape = self._tape
        shared = [entry for entry in tape.shared if entry.expanded.requires_grad]
        edges = [*(record.edge for record in tape.records), *(entry.expanded for entry in shared)]
        grads = list(self._scope.gradients(loss.sum(), edges))
        with without_autocast(), torch.set_grad_enabled(self._scope.keeps_graph):
            for entry in reversed(shared):
                if (g := grads.pop()) is not None:
                    why = (
                        "the loss calls autograd.grad"
                        if tape.plan.no_rules
                        else f"used by {entry.used_by or 'code with no rule'}"
                    )
                    self._add(entry, Dense.of(g), Route("dense", why))
            for record in reversed(tape.records):
                if (g := grads.pop()) is not None:
                    for entry, make in record.makers:
                        self._add(entry, make(g), _FACTORED)
        return self._pull_back() if self._derived else None

    def _add(self, entry: Shared, term: Term, route: Route) -> None:
        if entry.alias is None:
            values = term.dense().to(entry.value.dtype)
            self._derived[entry] = self._derived[entry] + values if entry in self._derived else values
            return
        leaf = entry.alias.leaf
        if entry.alias.is_transposed:
            term = term.transposed()
        if term.shape != self._tracked[leaf].shape:
            term = term.within(len(self._tracked[leaf]), entry.alias.offset)
        self._keep(leaf, term, route)

    def _keep(self, leaf: int, term: Term, route: Route) -> None:
        self.terms[leaf].append(term)
        if self.routes[leaf].name != "dense":  # the worst that a vectorised pass can take
            self.routes[leaf] = route

    def _pull_back(self) -> Outcome | None:
        """From tensors computed once out of parameters, to those parameters."""
        for entry in [entry for entry in self._derived if entry.is_total]:
            weights = self._derived.pop(entry).reshape(-1, 1)
            for leaf, g in self._leaf_gradients([entry], None):
                self._keep(leaf, LowRank(tuple(g.shape), weights, g[None]), _FACTORED)
        if not self._derived:
            return None
        entries = list(self._derived)
        try:
            with _torch.VmapLevel(self._tape.level.size) as level:
                found = self._leaf_gradients(entries, [level.wrap(self._derived[entry]) for entry in entries])
        except RuntimeError as error:  # a backward that vmap cannot run
            if is_out_of_memory(error):
                raise
            return Restart(Plan(copies=frozenset(leaf for entry in entries for leaf in entry.leaves)))
        for leaf, g in found:
            self._keep(leaf, Dense.of(level.unwrap(g)), Route("dense", "reshaped or changed before use"))
        return None

    def _leaf_gradients(self, entries: Sequence[Shared], cotangents: Any) -> list[tuple[int, Tensor]]:
        leaves = sorted({leaf for entry in entries for leaf in entry.leaves})
        values, inputs = [entry.value for entry in entries], [self._tracked[leaf] for leaf in leaves]
        grads = self._scope.gradients(values, inputs, cotangents, again=True)
        return [(leaf, g) for leaf, g in zip(leaves, grads, strict=True) if g is not None]
