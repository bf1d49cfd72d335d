"""Copies of a call's arguments, which the model may write to."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fgrad import tree
from fgrad._core.watcher import running
from fgrad._torch.calls import Args, Kwargs
from fgrad.nn.blueprint import Blueprint
from fgrad.nn.ownership import SHARED, Ownership
from fgrad.nn.parameters import add_attributes, attributes_of

_SIMPLE = (Tensor, *SHARED)


class Arguments:
    """A tensor that is passed twice stays one tensor, as attention checks."""

    def __init__(self, args: Args, kwargs: Kwargs) -> None:
        self.clones: dict[int, Tensor] = {}  # by the id of the original
        if all(isinstance(value, _SIMPLE) for value in (*args, *kwargs.values())):
            self.args = tuple(map(self._cloned, args))
            self.kwargs = {name: self._cloned(value) for name, value in kwargs.items()}
            return
        leaves, structure = tree.flatten((args, kwargs))
        has_objects = not all(isinstance(leaf, _SIMPLE) for leaf in leaves)  # such as a cache of keys
        own: Any = structure.unflatten(self._rebuilt(leaves) if has_objects else map(self._cloned, leaves))
        self.args, self.kwargs = own

    def _cloned(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and id(leaf) not in self.clones:
            clone = running.watchers[-1].copy_of(leaf) if running.watchers else leaf.clone()
            self.clones[id(leaf)] = clone
            if vars(leaf) and (attributes := attributes_of(leaf)):
                missing = {name: value for name, value in attributes.items() if name not in vars(clone)}
                add_attributes(clone, self._rebuilt(missing))
        return self.clones.get(id(leaf), leaf)

    def _rebuilt(self, objects: Any) -> Any:
        blueprint, tensors = Blueprint.of(Ownership(objects))
        return blueprint.build(list(map(self._cloned, tensors)))[0]
