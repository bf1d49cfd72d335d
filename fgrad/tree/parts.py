"""Splitting a tree in two, putting it back together, and overriding leaves."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, cast

import torch

from fgrad.tree.core import (
    Tree,
    alike,
    ancestors,
    describe,
    flatten,
    flatten_with_path,
    join,
    leaves_with_path,
    stored_leaves,
)
from fgrad.tree.display import place, suggest
from fgrad.tree.filters import FilterLike, Scope
from fgrad.tree.nodes import Entries, Node, open_node

T = TypeVar("T")  # a tree

_ABSENT: Any = object()

# Order is part of an OrderedDict's value, so its halves carry the order of the whole in this attribute.
_WHOLE_ORDER = "_fgrad_order"


def partition(tree: Tree, filter: FilterLike) -> tuple[Tree, Tree]:
    """Split a tree in two by a filter. :func:`merge` puts the parts back together.

    >>> fgrad.tree.partition({"body": [1, 2], "head": 3}, ["body.0", "head"])
    ({'body': [1, None], 'head': 3}, {'body': [None, 2]})

    Args:
        tree: A tree.
        filter: A :doc:`filter </docs/reference/filters>`.

    Returns:
        `(selected, rest)`. An entry of a mapping moves to one side. A position in any other container leaves
        None on the other side. Empty containers go to `rest`.
    """
    named = stored_leaves(tree)
    chosen = Scope(named).matching(filter)
    selected, rest = _split(tree, (position in chosen for position in range(len(named))), is_root=True)
    return (None if selected is _ABSENT else selected), (None if rest is _ABSENT else rest)


def merge(*trees: Tree) -> Tree:
    """Join trees into one, such as `params` and `frozen` into a model's state.

    >>> fgrad.tree.merge({"body": [1, None], "head": 3}, {"body": [None, 2]})
    {'body': [1, 2], 'head': 3}

    Args:
        *trees: The trees. None gives way to anything, and two leaves in one place are an error.

    Returns:
        A tree with the leaves of all. A plain dict lists the keys of the first tree first, and an
        `OrderedDict` that was partitioned gets its order back.
    """
    # Dicts with no key in common: this runs inside every call of a loss.
    merged: Entries = {}
    count = 0
    for tree in trees:
        if type(tree) is not dict:
            break
        merged |= tree
        count += len(tree)
    else:
        if len(merged) == count:
            return merged
    for tree in trees:
        flatten(tree)  # Refuses a cyclic tree.
    return _merge(trees, "")


def replace(tree: T, updates: Tree) -> T:
    """Replace some leaves of a tree.

    >>> fgrad.tree.replace({"head": {"weight": 1, "bias": 2}}, {"head.bias": 0})
    {'head': {'weight': 1, 'bias': 0}}

    Args:
        tree: A tree.
        updates: The new leaves, by dotted path, nested, or both. None keeps what is there, so either half of
            a `partition` serves. An unknown path, or a tensor of another shape, is an error.

    Returns:
        A new tree like `tree`.
    """
    named, structure = flatten_with_path(tree, _is_none)
    positions: dict[str, list[int]] = {}
    for position, (path, _) in enumerate(named):
        positions.setdefault(path, []).append(position)
    new = {}
    for path, value in leaves_with_path(updates, _is_none):
        if path not in positions:
            known = {"", *(ancestor for name in positions for ancestor in ancestors(name))}
            if path not in known:
                advice = suggest(path, known) or " To add leaves, use fgrad.merge."
                raise ValueError(f'Cannot replace "{path}": this tree has no such path.{advice}')
            if value is not None:
                raise ValueError(
                    f"Cannot replace {place(path)} with {describe(value)}: it is a container, not a leaf. "
                    "Give its leaves by their paths."
                )
        elif value is not None:
            position, *others = positions[path]
            if others or position in new:
                raise ValueError(f'Cannot replace "{path}": that path occurs twice. Rename or drop one.')
            _check_shape(path, named[position][1], value)
            new[position] = value
    return cast(T, structure.unflatten([new.get(position, leaf) for position, (_, leaf) in enumerate(named)]))


def _is_none(value: Any) -> bool:
    return value is None


def _check_shape(path: str, old: Any, new: Any) -> None:
    if isinstance(old, torch.Tensor) and not (isinstance(new, torch.Tensor) and new.shape == old.shape):
        raise ValueError(
            f"Cannot replace {place(path)}, {describe(old)}, with {describe(new)}. "
            "Pass a tensor of the same shape, or use fgrad.tree.map_with_path to change shapes."
        )


def _split(value: Any, chosen: Iterator[bool], is_root: bool = False) -> tuple[Any, Any]:
    """Both halves of `value`, consuming one flag per leaf. Containers without leaves go to the rest."""
    node = open_node(value)
    if node is None:
        return (value, _ABSENT) if next(chosen) else (_ABSENT, value)
    halves = {key: _split(child, chosen) for key, child in node.entries.items()}
    selected = {key: half for key, (half, _) in halves.items() if half is not _ABSENT}
    rest = {key: half for key, (_, half) in halves.items() if half is not _ABSENT}
    return (
        _half(value, node, selected) if selected or is_root else _ABSENT,
        _half(value, node, rest) if rest or is_root or not selected else _ABSENT,
    )


def _half(whole: Any, node: Node, entries: Entries) -> Any:
    if not node.is_mapping:
        return node.rebuild({key: entries.get(key) for key in node.entries})
    half = node.rebuild(entries)
    if isinstance(half, OrderedDict) and 0 < len(entries) < len(whole) and vars(half) is not half:
        # The half of a half keeps the first order, so that all the pieces merge at once.
        order = vars(whole).get(_WHOLE_ORDER, ())
        still_valid = [key for key in order if key in node.entries] == list(node.entries)
        vars(half)[_WHOLE_ORDER] = order if still_valid else tuple(node.entries)
    return half


def _merge(values: Sequence[Any], path: str) -> Any:
    values = [value for value in values if value is not None]
    if len(values) <= 1:
        return values[0] if values else None
    nodes = [node for node in map(open_node, values) if node is not None]
    if len(nodes) < len(values):
        raise ValueError(
            f"Cannot merge: more than one tree has a value at {place(path)}. "
            "To override values, use fgrad.tree.replace(tree, updates)."
        )
    for value, node in zip(values, nodes, strict=True):
        if not alike(nodes[0], node) or not (
            node.is_mapping or node.entries.keys() == nodes[0].entries.keys()
        ):
            raise ValueError(
                f"Cannot merge {describe(values[0])} with {describe(value)} at {place(path)}. "
                "The trees need the same containers, with None in the positions that they leave open."
            )
    keys = list(dict.fromkeys(key for node in nodes for key in node.entries))
    orders = [vars(value).get(_WHOLE_ORDER, ()) for value in values if isinstance(value, OrderedDict)]
    order = next((order for order in orders if set(order) >= set(keys)), ())
    if order:
        keys = sorted(keys, key={key: rank for rank, key in enumerate(order)}.__getitem__)
    # An empty half cannot show how its class stores entries, so a full one is the better template.
    template = next((node for node in nodes if node.entries and node.cls is nodes[0].cls), nodes[0])
    merged = template.rebuild(
        {key: _merge([node.entries.get(key) for node in nodes], join(path, key)) for key in keys}
    )
    if isinstance(merged, OrderedDict) and len(order) <= len(keys):
        vars(merged).pop(_WHOLE_ORDER, None)
    return merged
