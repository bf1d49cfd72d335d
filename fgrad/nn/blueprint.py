"""A snapshot of a model without its parameters and buffers, from which each call builds its own model."""

from __future__ import annotations

import collections
import copy
import functools
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fgrad import _torch
from fgrad._objects.parts import CACHE, slot_values
from fgrad._objects.rng_states import is_generator
from fgrad._torch import modules
from fgrad.nn.ownership import (
    MUTABLE,
    REFERENCES,
    Ownership,
    blank,
    has_attributes_too,
    is_opaque,
    named_tensors,
)

_FAST_CONTAINERS = (dict, collections.OrderedDict, collections.defaultdict, list, set, collections.deque)

# A step of a build reads and writes the list of all its objects.
_Step = Callable[[list[Any]], None]


@dataclass(eq=False, repr=False)
class Blueprint:
    """`build` takes the tensors that `Blueprint.of` found, or stand-ins for them, in the same order."""

    shells: list[Callable[[], Any]] = field(default_factory=list)  # empty containers and objects
    steps: list[_Step] = field(default_factory=list)  # immutable objects, each after its parts; then cells
    entries: list[tuple[int, Any, int]] = field(default_factory=list)  # (container, key, value): the bulk
    attributes: list[tuple[int, int]] = field(default_factory=list)  # (object, its __dict__)
    last_steps: list[_Step] = field(default_factory=list)  # other objects, which copy their filled __dict__
    hashing_steps: list[_Step] = field(default_factory=list)  # containers whose keys must be complete
    generators: list[int] = field(default_factory=list)
    root: int = 0

    @classmethod
    def of(cls, ownership: Ownership) -> tuple[Blueprint, list[Tensor]]:
        """The blueprint, and every tensor that the model owns."""
        planner = _Planner(cls(), ownership)
        planner.blueprint.root = planner.places[id(ownership.model)]
        return planner.blueprint, planner.tensors

    def build(self, tensors: Sequence[Tensor]) -> tuple[Any, list[Any]]:
        """The model, and the generators in it."""
        built: list[Any] = [*tensors, *[shell() for shell in self.shells]]
        for step in self.steps:
            step(built)
        for container, key, value in self.entries:
            built[container][key] = built[value]
        for owner, attributes in self.attributes:
            object.__setattr__(built[owner], "__dict__", built[attributes])
        for step in (*self.last_steps, *self.hashing_steps):
            step(built)
        return built[self.root], [built[place] for place in self.generators]


class _Planner:
    """Writes a blueprint. Nothing in it may keep the original model alive."""

    def __init__(self, blueprint: Blueprint, ownership: Ownership) -> None:
        self.blueprint, self._ownership = blueprint, ownership
        items = [item for item in ownership.objects if id(item) in ownership.copied]
        self.tensors = [item for item in items if issubclass(type(item), Tensor)]
        immutable = (tuple, frozenset, torch.jit.ScriptModule, *REFERENCES)
        shells = [item for item in items if not isinstance(item, (Tensor, *immutable))]
        self.places = {id(item): place for place, item in enumerate([*self.tensors, *shells])}
        for item in items:
            self._place(item)
        blueprint.generators = [self.places[id(item)] for item in shells if is_generator(item)]
        blueprint.shells = [self._shell(item) for item in shells]

    def _place(self, item: Any) -> None:
        """Give an immutable object its place, after those of its parts."""
        if id(item) in self._ownership.copied and id(item) not in self.places:
            children = self._ownership.children[id(item)]
            for child in children:
                self._place(child)
            make, parts = _constructor(item), self._reader(children)
            self.blueprint.steps.append(lambda built: built.append(make(parts(built))))
            self.places[id(item)] = len(self.places)

    def _reader(self, items: Iterable[Any]) -> Callable[[list[Any]], list[Any]]:
        """Gives each item's copy in a build, or the item itself if it has none."""
        sources = [
            (self.places[id(item)], None) if id(item) in self.places else (None, item) for item in items
        ]
        return lambda built: [item if place is None else built[place] for place, item in sources]

    def _shell(self, item: Any) -> Callable[[], Any]:
        place, children = self.places[id(item)], self._ownership.children[id(item)]
        if isinstance(item, torch.Generator):  # a deep copy goes through tensors, which a transform claims
            return item.clone_state().clone_state
        if is_opaque(item):
            return functools.partial(copy.deepcopy, copy.deepcopy(item))
        if isinstance(item, MUTABLE):
            return self._container(item, place, children)
        if isinstance(item, types.CellType):
            self._fill(self.blueprint.steps, place, children, _fill_cell)
            return types.CellType
        if isinstance(item, nn.Module):
            self.blueprint.attributes.append((place, self.places[id(children[0])]))
            return functools.partial(object.__new__, modules.independent_class(item))
        fill = functools.partial(_fill_object, list(slot_values(item)))
        self._fill(self.blueprint.last_steps, place, children, fill)
        return functools.partial(blank, type(item))

    def _container(self, item: Any, place: int, children: list[Any]) -> Callable[[], Any]:
        if type(item) in (dict, collections.OrderedDict, list, set) and not item:
            return type(item)  # most are empty tables of hooks, and this is faster than a copy
        base: Any = next(cls for cls in (collections.OrderedDict, *MUTABLE) if isinstance(item, cls))
        fill = functools.partial(_fill_container, base)
        if has_attributes_too(item):
            *entries, attributes = children
            self._fill(self.blueprint.hashing_steps, place, entries, fill)
            if id(attributes) not in self.places:  # the container is not the model's own
                self._fill(
                    self.blueprint.last_steps, place, [attributes], functools.partial(_fill_object, [])
                )
            else:
                self.blueprint.attributes.append((place, self.places[id(attributes)]))
            return functools.partial(base.__new__, type(item))
        template = item.copy() if type(item) in _FAST_CONTAINERS else copy.copy(item)
        has_fixed_keys = isinstance(item, (list, collections.deque)) or (
            isinstance(item, dict) and not any(id(key) in self.places for key in item)
        )
        if type(item) in _FAST_CONTAINERS and has_fixed_keys:
            for key, value in item.items() if isinstance(item, dict) else enumerate(item):
                if id(value) in self.places:
                    template[key] = None
                    self.blueprint.entries.append((place, key, self.places[id(value)]))
        elif any(id(child) in self.places for child in children):
            base.clear(template)
            self._fill(self.blueprint.hashing_steps, place, children, fill)
        return template.copy if type(item) in _FAST_CONTAINERS else functools.partial(copy.copy, template)

    def _fill(
        self, steps: list[_Step], place: int, children: list[Any], fill: Callable[[Any, list[Any]], None]
    ) -> None:
        parts = self._reader(children)
        steps.append(lambda built: fill(built[place], parts(built)))


def _fill_cell(cell: types.CellType, parts: list[Any]) -> None:
    cell.cell_contents = parts[0]


def _fill_container(base: Any, container: Any, parts: list[Any]) -> None:
    if isinstance(container, dict):
        for key, value in zip(parts, parts[len(parts) // 2 :], strict=False):
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, parts)


def _fill_object(members: list[Any], item: Any, parts: list[Any]) -> None:
    if parts[0]:
        vars(item).update(parts[0])
    for slot, value in zip(members, parts[1:], strict=True):
        slot.__set__(item, value)


def _constructor(item: Any) -> Callable[[list[Any]], Any]:
    """Makes an object like `item` from its children."""
    cls = type(item)
    if cls in weakref.ProxyTypes:
        return lambda parts: weakref.proxy(parts[0])
    if isinstance(item, torch.jit.ScriptModule):
        names = [name for name, _ in named_tensors(item)]
        hollow = _script_module(item, names, [torch.empty(0) for _ in names])  # so each copy of it is cheap
        return functools.partial(_script_module, hollow, names)
    if isinstance(item, types.FunctionType):
        return functools.partial(_function, item.__code__, item.__globals__, item.__name__)
    if isinstance(item, CACHE):
        memoize = functools.lru_cache(**item.cache_parameters())
        return lambda parts: memoize(parts[0])
    if isinstance(item, types.BuiltinMethodType):
        name = item.__name__
        return lambda parts: getattr(parts[0], name)
    if isinstance(item, functools.partial):
        return lambda parts: _partial(cls, *parts)
    if isinstance(item, (types.MethodType, weakref.ref)):
        return lambda parts: cls(*parts)
    return getattr(cls, "_make", cls)


def _function(code: types.CodeType, names: dict[str, Any], name: str, parts: list[Any]) -> Any:
    function = types.FunctionType(code, names, name, parts[1], parts[0])
    function.__kwdefaults__, function.__dict__ = parts[2:]
    return function


def _partial(cls: Any, *parts: Any) -> Any:
    """Keeps the very dicts of keywords and attributes, which are filled later."""
    partial: Any = functools.partial.__new__(cls, len)
    partial.__setstate__(parts)
    return partial


def _script_module(template: nn.Module, names: list[str], tensors: list[Tensor]) -> nn.Module:
    """Its tensors live in C++, where only a deep copy reaches them."""
    with _torch.functions_unwatched(), _torch.Suspension(1):
        module = copy.deepcopy(template)
    for name, tensor in zip(names, tensors, strict=True):
        *path, last = name.split(".")
        setattr(functools.reduce(getattr, path, module), last, tensor)
    return module
