"""A part of a tree, as `fgrad.partition` and `grad(wrt=)` give it, and the masks that choose one."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor, nn

from fgrad.optim.leaves import as_parameter
from fgrad.tree import core
from fgrad.tree.core import Tree, describe
from fgrad.tree.display import place, quoted, suggest
from fgrad.tree.filters import Scope, select
from fgrad.tree.nodes import open_node

# A filter, a tree of booleans, or a function from the parameters to such a tree.
MaskLike: TypeAlias = Any
# From a tree to the number of each leaf's group. A leaf that is no tensor may have None.
Assign: TypeAlias = Callable[[Tree], list[int | None]]


def part_of(whole: Tree, like: Tree, owner: str, names: tuple[str, str] = ("params", "grads")) -> Tree:
    """`whole` without the entries that `like` lacks, and with None where `like` has None.

    Other differences stay, for the caller to report when it matches the two.
    """

    def walk(value: Tree, given: Tree, path: str) -> Tree:
        if given is None and path:
            return None
        full, node = open_node(value), open_node(given)
        if full is None or node is None or not core.alike(full, node):
            return value
        if not full.is_mapping and full.entries.keys() != node.entries.keys():
            return value
        for key in node.entries:
            if key not in full.entries:
                lacking = core.join(path, key)
                raise ValueError(
                    f'{owner}: {names[1]} has "{lacking}", but {names[0]} has no such path.'
                    + (_flat_or_nested(lacking, whole, like) or suggest(lacking, core.paths(whole)))
                    + f" {names[1].capitalize()} may leave paths out, but not add any."
                )
        shared = [key for key in full.entries if key in node.entries]
        return full.rebuild({k: walk(full.entries[k], node.entries[k], core.join(path, k)) for k in shared})

    return whole if core.structure(whole) == core.structure(like) else walk(whole, like, "")


def _flat_or_nested(path: str, whole: Tree, like: Tree) -> str:
    below = {name for name in core.paths(like) if path in core.ancestors(name)}
    is_there = below and below <= set(core.paths(whole))
    return " One tree is flat and the other nested: see fgrad.tree.to_flat." if is_there else ""


def overlaid(whole: Tree, part: Tree) -> Tree:
    """`whole` with the leaves that `part`, a result of `part_of`, has."""
    if part is None:
        return whole
    full, node = open_node(whole), open_node(part)
    if full is None or node is None:
        return part
    return full.rebuild({key: overlaid(child, node.entries.get(key)) for key, child in full.entries.items()})


def only(tree: Tree, flags: Sequence[bool]) -> Tree:
    """With None for each leaf whose flag is false, so that the others keep their paths."""
    leaves, structure = core.flatten(tree)
    return structure.unflatten([leaf if flag else None for leaf, flag in zip(leaves, flags, strict=True)])


def spread(labels: Tree, tree: Tree, owner: str, name: str) -> list[Any]:
    """A label for each leaf, from a prefix of the tree or of a larger one, or a function that gives that."""
    if callable(labels):
        labels = labels(tree)
        if open_node(labels) is None and len(core.leaves(tree)) > 1:
            raise TypeError(
                f"{owner}: a function of one argument gets all the parameters, and must return a tree like "
                f"them, but {name} returned {describe(labels)}. A filter's predicate takes (name, leaf)."
            )
    labels = part_of(labels, tree, owner, (name, "params"))
    return core.broadcast_prefix(labels, tree, f"{owner}: {name} does not match the parameters")


class Mask:
    """Says for each leaf of a tree whether it is meant."""

    def __init__(self, owner: str, mask: MaskLike) -> None:
        self._owner, self._mask = owner, mask
        leaves = core.leaves(mask)
        is_tree = bool(leaves) and all(isinstance(leaf, bool | np.bool_) for leaf in leaves)
        self._filter = None if is_tree or _takes_one_argument(mask) else select(mask)

    def __call__(self, tree: Tree) -> list[bool]:
        if self._filter is None:
            flags = spread(self._mask, tree, self._owner, "mask")
            for path, flag in zip(core.paths(tree), flags, strict=True):
                if not isinstance(flag, bool | np.bool_):
                    raise TypeError(
                        f"{self._owner}: mask has {describe(flag)} at {place(path)}. Give True or False "
                        "for each tensor as a whole."
                    )
            return list(map(bool, flags))
        named = [(path, as_parameter(leaf)) for path, leaf in core.leaves_with_path(tree)]
        # Predicates see tensors alone, so they may ask for `ndim`.
        places = [at for at, (_, leaf) in enumerate(named) if isinstance(leaf, Tensor)]
        found = Scope([named[at] for at in places], where="the parameters").matching(self._filter)
        chosen = {places[index] for index in found}
        return [at in chosen for at in range(len(named))]


def by_filters(owner: str, filters: list[Any], value: str) -> Assign:
    """The first filter that selects a tensor gets it, and `...` the rest. `value` is what each key needs."""
    if any(spec is ... for spec in filters[:-1]):
        raise ValueError(f"{owner}: `...` takes all that is left, so it must be the last key.")
    masks = [Mask(owner, spec) for spec in filters if spec is not ...]

    def assign(tree: Tree) -> list[int | None]:
        named = core.leaves_with_path(tree)
        numbers: list[int | None] = [None] * len(named)
        for number, mask in enumerate(masks):
            flags = mask(tree)
            numbers = [number if n is None and flag else n for n, flag in zip(numbers, flags, strict=True)]
            if any(flags) and number not in numbers:
                raise ValueError(
                    f"{owner}: earlier filters take all that {filters[number]!r} selects. "
                    "A tensor goes to the first filter that selects it, so put the narrower one first."
                )
        if len(masks) < len(filters):
            return [len(masks) if number is None else number for number in numbers]
        pairs = zip(named, numbers, strict=True)
        if left := [path for (path, leaf), n in pairs if n is None and isinstance(leaf, Tensor)]:
            raise ValueError(f"{owner}: no filter selects {quoted(left)}. Add the key `...` with {value}.")
        return numbers

    return assign


def _takes_one_argument(function: Any) -> bool:
    if not callable(function) or isinstance(function, type | nn.Module):
        return False
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # written in C
        return False
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) == 1
