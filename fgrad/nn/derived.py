"""Tensors that come from a model's parameters, and that its code reaches without owning them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from fgrad import _torch
from fgrad.nn.constants import View
from fgrad.nn.inventory import Inventory


class DerivedTensors:
    """Known by identity, so that a watcher can swap them. A copy of the model would not reach a global."""

    def __init__(
        self,
        objects: Iterable[Any],
        inventory: Inventory,
        find_view: Callable[[Tensor], View | None],
    ) -> None:
        reached = [item for item in objects if issubclass(type(item), Tensor)]
        self._found: dict[int, tuple[weakref.ref[Tensor], View | None]] = {}
        elsewhere: set[Any] = set()
        for tensor in {id(tensor): tensor for tensor in reached}.values():
            if not (inventory.name_of(tensor) or _torch.is_wrapped(tensor) or nn.parameter.is_lazy(tensor)):
                view = find_view(tensor)
                if view or _comes_from(inventory, tensor, elsewhere):
                    self._found[id(tensor)] = weakref.ref(tensor), view
        self.identities = frozenset(self._found)

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._found and self._found[id(tensor)][0]() is tensor

    def view(self, tensor: Tensor) -> View | None:
        """None for a tensor that was computed from parameters."""
        return self._found[id(tensor)][1]


def _comes_from(inventory: Inventory, tensor: Tensor, elsewhere: set[Any]) -> bool:
    """`elsewhere` gathers the autograd nodes that lead to no parameter."""
    pending: list[Any] = [tensor.grad_fn]
    seen = {None}
    while pending:
        node = pending.pop()
        if node not in seen and node not in elsewhere:
            seen.add(node)
            if edges := node.next_functions:
                pending += [parent for parent, _ in edges]
            elif hasattr(node, "variable") and inventory.name_of(node.variable):
                return True
    elsewhere |= seen
    return False
