"""Which objects are containers, and how to open and rebuild one level of each.

Containers are rebuilt without running their constructors wherever possible. A constructor may check or
convert its arguments, and a tree must be able to hold anything: gradients, shapes, axes, None.
"""

import builtins
import dataclasses
import functools
import types
from collections import OrderedDict, UserDict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

import optree
import torch

NAMESPACE = "fgrad"

Entries = dict[Any, Any]
"""A container's children by key, position or field name, in the order it stores them."""


class Handler(NamedTuple):
    kind: Literal["mapping", "sequence", "record", "custom"]
    split: Callable[[Any], tuple[Entries, Any]]
    build: Callable[[Any, Any, Entries], Any]  # (class, static, entries)


class Node(NamedTuple):
    """An opened container. `static` is all that it holds besides its children."""

    cls: type
    handler: Handler
    entries: Entries
    static: Any

    @property
    def is_mapping(self) -> bool:
        return self.handler.kind == "mapping"

    def leaf_order(self) -> list[Any]:
        return _sorted_keys(self.entries) if self.is_mapping else list(self.entries)

    def rebuild(self, entries: Entries) -> Any:
        return self.handler.build(self.cls, self.static, entries)


def open_node(value: Any) -> Node | None:
    """One level of a container, or None for a leaf."""
    cls = type(value)
    handler = _handler_for(cls)  # type: ignore[arg-type]
    return None if handler is None else Node(cls, handler, *handler.split(value))


def register_node(
    cls: type, flatten: Callable[[Any], tuple[Any, Any]], unflatten: Callable[[Any, Any], Any]
) -> None:
    """Make instances of a class containers instead of leaves.

    Registering again replaces the functions. Registrations with optree or torch do not count.

    >>> class Scaled:
    ...     def __init__(self, value, unit):
    ...         self.value, self.unit = value, unit
    >>> fgrad.tree.register_node(
    ...     Scaled, lambda x: ({"value": x.value}, x.unit), lambda unit, kids: Scaled(kids["value"], unit)
    ... )
    >>> fgrad.tree.paths({"height": Scaled(torch.ones(2), "cm")})
    ['height.value']

    Args:
        cls: The class.
        flatten: A function from an instance to `(children, static)`. `children` is a sequence, or a dict if
            the paths should have names.
        unflatten: A function from `(static, children)` to an instance. It must accept children of any type.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register_node takes a class, but got {cls!r}. Pass type(x), not x.")
    if cls is type(None) or cls is getattr(builtins, cls.__name__, None) or issubclass(cls, _ALWAYS_LEAVES):
        raise TypeError(
            f"{cls.__name__} cannot be registered: built-in types, tensors and modules have a fixed meaning "
            "in a tree. Wrap it in a class of your own, or for a module use fgrad.nn.make_functional."
        )

    def split(value: Any) -> tuple[Entries, Any]:
        parts = flatten(value)
        if not (isinstance(parts, tuple) and len(parts) == 2 and isinstance(parts[0], list | tuple | dict)):
            raise TypeError(
                f"The flatten function registered for {cls.__name__} must return (children, static), with "
                "the children in a list, tuple or dict. Use None if nothing is static."
            )
        children, static = parts
        named = isinstance(children, dict)
        return dict(children if named else enumerate(children)), (named, static)

    def build(_: type, static: Any, entries: Entries) -> Any:
        named, own_static = static
        return unflatten(own_static, entries if named else tuple(entries.values()))

    _registered[cls] = Handler("custom", split, build)
    _handler_for.cache_clear()


def same_value(a: Any, b: Any) -> bool:
    """`a == b`, where values that cannot say (arrays, or lists of them) count as different."""
    try:
        return a is b or bool(a == b)
    except (RuntimeError, TypeError, ValueError):
        return False


def _sorted_keys(keys: Iterable[Any]) -> list[Any]:
    try:
        return sorted(keys)
    except TypeError:
        return sorted(keys, key=lambda key: (type(key).__qualname__, repr(key)))


# Instance attributes


@functools.lru_cache(maxsize=1024)
def _slots(cls: type) -> frozenset[str]:
    # This finds defaultdict's default_factory too.
    return frozenset(
        name
        for base in cls.__mro__
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType) and not name.startswith("__")
    )


def _instance_dict(value: Any) -> dict[str, Any]:
    try:
        found: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found


def _attributes(value: Any) -> dict[str, Any]:
    """What the instance itself stores, less cached properties: new children would make those stale."""
    cls: type = type(value)
    found = {
        name: attribute
        for name, attribute in _instance_dict(value).items()
        if not isinstance(getattr(cls, str(name), None), functools.cached_property)
    }
    return found | {name: getattr(value, name) for name in _slots(cls) if hasattr(value, name)}


def _with_attributes(new: Any, attributes: Mapping[str, Any]) -> Any:
    cls: type = type(new)
    for name, attribute in attributes.items():
        if name in _slots(cls):
            object.__setattr__(new, name, attribute)
        else:
            _instance_dict(new)[name] = attribute
    return new


# Mappings


class MappingState(NamedTuple):
    attributes: dict[str, Any]
    mirrored: bool = False  # every entry is an attribute too, as in Hugging Face's ModelOutput
    own_namespace: bool = False  # the `self.__dict__ = self` idiom
    store: tuple[str, Node] | None = None  # the attribute that holds the entries, as in UserDict


def _holds(candidate: Mapping[Any, Any], entries: Entries) -> bool:
    return all(key in candidate and candidate[key] is child for key, child in entries.items())


def _split_mapping(value: Any) -> tuple[Entries, MappingState]:
    entries = dict(value.items())
    if _instance_dict(value) is value:
        return entries, MappingState({}, own_namespace=True)
    attributes = _attributes(value)
    if entries and _holds(attributes, entries):
        others = {name: attribute for name, attribute in attributes.items() if name not in entries}
        return entries, MappingState(others, mirrored=True)
    if isinstance(value, dict):
        return entries, MappingState(attributes)
    stores = [
        name
        for name, attribute in attributes.items()
        if isinstance(attribute, dict) and len(attribute) == len(entries) and _holds(attribute, entries)
    ]
    if isinstance(value, UserDict):
        stores = [name for name in stores if name == "data"]
    if len(stores) == 1 and (store := open_node(attributes.pop(stores[0]))):
        return entries, MappingState(attributes, store=(stores[0], store._replace(entries={})))
    return entries, MappingState({})


def _build_mapping(cls: Any, state: MappingState, entries: Entries) -> Any:
    attributes = state.attributes | entries if state.mirrored else state.attributes
    if issubclass(cls, dict):
        base: Any = OrderedDict if issubclass(cls, OrderedDict) else dict
        new = base.__new__(cls)
        for key, child in entries.items():
            base.__setitem__(new, key, child)
        if state.own_namespace:
            object.__setattr__(new, "__dict__", new)
        return _with_attributes(new, attributes)
    if state.store is not None:
        name, store = state.store
        return _with_attributes(object.__new__(cls), attributes | {name: store.rebuild(entries)})
    if state.mirrored:
        return _with_attributes(object.__new__(cls), attributes)
    problem = f"Cannot rebuild a {cls.__name__} from a dict. Describe it with fgrad.tree.register_node."
    try:
        new = cls(entries)
    except Exception as error:
        raise TypeError(problem) from error
    if set(new) != set(entries):
        raise TypeError(problem)
    return new


# Sequences and records


def _split_sequence(value: Any) -> tuple[Entries, Any]:
    return dict(enumerate(value)), _attributes(value)


def _split_namedtuple(value: Any) -> tuple[Entries, Any]:
    return dict(zip(value._fields, value, strict=True)), _attributes(value)


def _build_tuple(cls: Any, attributes: Any, entries: Entries) -> Any:
    return _with_attributes(tuple.__new__(cls, entries.values()), attributes)


def _build_list(cls: Any, attributes: Any, entries: Entries) -> Any:
    new = list.__new__(cls)
    list.extend(new, entries.values())
    return _with_attributes(new, attributes)


def _split_dataclass(value: Any) -> tuple[Entries, Any]:
    # A field with init=False may not have been set yet.
    entries = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if hasattr(value, f.name)}
    return entries, {name: attribute for name, attribute in _attributes(value).items() if name not in entries}


def _build_dataclass(cls: Any, attributes: Any, entries: Entries) -> Any:
    return _with_attributes(object.__new__(cls), attributes | entries)


_MAPPING = Handler("mapping", _split_mapping, _build_mapping)
_LIST = Handler("sequence", _split_sequence, _build_list)
_TUPLE = Handler("sequence", _split_sequence, _build_tuple)
_NAMEDTUPLE = Handler("record", _split_namedtuple, _build_tuple)
_DATACLASS = Handler("record", _split_dataclass, _build_dataclass)
_RETURN_TYPE = Handler(
    "record",
    lambda value: (dict(zip(optree.structseq_fields(value), value, strict=True)), None),
    lambda cls, _, entries: cls(tuple(entries.values())),
)
_ALWAYS_LEAVES = (torch.Tensor, torch.nn.Module, torch.Size)

_registered: dict[type, Handler] = {
    type(None): Handler("record", lambda _: ({}, None), lambda *_: None),
    dict: Handler("mapping", lambda value: (value, None), lambda _, __, entries: entries),
    deque: Handler(
        "sequence",
        lambda value: (dict(enumerate(value)), value.maxlen),
        lambda _, maxlen, entries: deque(entries.values(), maxlen),
    ),
}


# Keyed by the class itself, so a class redefined under the same name is a new one.
@functools.lru_cache(maxsize=1024)
def _handler_for(cls: type) -> Handler | None:
    if cls in _registered:
        return _registered[cls]
    if issubclass(cls, _ALWAYS_LEAVES):
        return None
    if optree.is_namedtuple_class(cls):
        return _NAMEDTUPLE
    if optree.is_structseq_class(cls):
        return _RETURN_TYPE if cls.__module__.startswith("torch") else None
    if issubclass(cls, Mapping):
        return _MAPPING
    if issubclass(cls, list):
        return _LIST
    if issubclass(cls, tuple):
        return _TUPLE
    return _DATACLASS if dataclasses.is_dataclass(cls) else None
