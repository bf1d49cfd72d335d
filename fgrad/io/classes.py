"""Containers other than dict, list and tuple: what is stored of them, and how they are rebuilt."""

import collections
from typing import Any

from fgrad.optim.averaging import EmaState
from fgrad.optim.conditional import ApplyIfFiniteState, MultiStepsState
from fgrad.optim.groups import MaskedState, PartitionState
from fgrad.optim.injecting import InjectHyperparamsState
from fgrad.optim.linesearch import LinesearchInfo, LinesearchState
from fgrad.optim.optimizers import AdamState, RmspropState, SgdState
from fgrad.optim.quasi_newton import LbfgsState
from fgrad.optim.transformations import EmptyState
from fgrad.tree.nodes import MappingState, Node

# The only classes that a file can ask for. The names are part of the format, wherever a class moves to.
BUILT_IN: dict[str, Any] = {
    "collections.OrderedDict": collections.OrderedDict(),
    "collections.deque": collections.deque(),
    **{
        f"fgrad.optim.{cls.__name__}": tuple.__new__(cls, [None] * len(cls._fields))
        for cls in (
            AdamState,
            ApplyIfFiniteState,
            EmaState,
            EmptyState,
            InjectHyperparamsState,
            LbfgsState,
            LinesearchInfo,
            LinesearchState,
            MaskedState,
            MultiStepsState,
            PartitionState,
            RmspropState,
            SgdState,
        )
    },
}
_NAMES = {type(example): name for name, example in BUILT_IN.items()}


def name_of(cls: type) -> str:
    return _NAMES.get(cls) or f"{cls.__module__}.{cls.__qualname__}"


def is_positional(node: Node) -> bool:
    return node.handler.kind == "sequence" or (node.handler.kind == "custom" and not node.static[0])


def static_of(node: Node) -> dict[str, Any]:
    """All that a container holds besides its children, by name."""
    if node.handler.kind == "custom":
        return {"static": node.static[1]}
    if node.cls is collections.deque:
        return {"maxlen": node.static}
    return dict(node.static.attributes if isinstance(node.static, MappingState) else node.static or {})


def rebuilt(example: Node, entries: dict[Any, Any], stored: dict[str, Any]) -> Any:
    """The example's class around stored children. The example fills in what could not be stored."""
    own = static_of(example)
    # A file may not hide a method behind an attribute.
    values = own | {k: v for k, v in stored.items() if k in own or not hasattr(example.cls, k)}
    static: Any = values
    if example.handler.kind == "custom":
        static = example.static[0], values["static"]
    elif example.cls is collections.deque:
        static = values["maxlen"]
    elif isinstance(example.static, MappingState):
        static = example.static._replace(attributes=values)
    if not (example.is_mapping or is_positional(example)):
        entries = {key: entries[key] for key in example.entries}  # fields may have been reordered
    return example._replace(static=static).rebuild(entries)
