"""Flattening, mapping, and matching several trees by key.

optree flattens plain dicts, lists and tuples. Every other container reaches it inside one adapter type,
registered in our namespace: optree's own rules for OrderedDict and namedtuple cannot be replaced, and
they depend on insertion order and run constructors.
"""

import builtins
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import optree
import torch

from fgrad.tree.display import place, quoted, suggest
from fgrad.tree.nodes import NAMESPACE, Handler, Node, open_node, same_value

Tree: TypeAlias = Any
IsLeaf: TypeAlias = Callable[[Any], bool] | None
Structure: TypeAlias = optree.PyTreeSpec

MAX_DEPTH = 100

# Types that optree can be given as they are. None is an empty node to it, as to us.
_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter, int, float, bool, complex, str, type(None)})
_STR = frozenset({str})


def flatten(tree: Tree, is_leaf: IsLeaf = None) -> tuple[list[Any], Structure]:
    """Take a tree apart into its leaves and its structure.

    Every mapping, even an `OrderedDict`, gives its leaves in the order of its sorted keys.

    >>> leaves, structure = fgrad.tree.flatten({"b": 1, "a": (2, None)})
    >>> leaves, structure.num_leaves
    ([2, 1], 2)

    Args:
        tree: A tree.
        is_leaf: A function that returns True for containers to treat as leaves.

    Returns:
        `(leaves, structure)`, a list and a hashable object from which :func:`unflatten` rebuilds the tree.
    """
    try:
        adapted = _adapt(tree, is_leaf, 0)
    except _TooDeep as error:
        raise ValueError(error.explain()) from None
    found, spec = optree.tree_flatten(adapted, namespace=NAMESPACE)
    if adapted is not tree:
        found = [leaf.value if type(leaf) is _Opaque else leaf for leaf in found]
    return found, spec


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Tree:
    """Build a tree from a structure and leaves.

    >>> fgrad.tree.unflatten(fgrad.tree.structure({"b": 1, "a": 2}), ["x", "y"])
    {'b': 'y', 'a': 'x'}

    Args:
        structure: A structure from :func:`flatten` or :func:`structure`.
        leaves: The leaves, in the order of :func:`flatten`.

    Returns:
        The tree. Mappings get their original order back.
    """
    if not isinstance(structure, optree.PyTreeSpec):
        raise TypeError(
            f"unflatten(structure, leaves) takes the structure first, but got a {type(structure).__name__}."
        )
    return structure.unflatten(leaves)


def leaves(tree: Tree, is_leaf: IsLeaf = None) -> list[Any]:
    """List the leaves of a tree.

    >>> fgrad.tree.leaves({"b": 1, "a": [2, 3]})
    [2, 3, 1]

    Args:
        tree: A tree.
        is_leaf: A function that returns True for containers to treat as leaves.

    Returns:
        A list, in the order of :func:`flatten`.
    """
    return flatten(tree, is_leaf)[0]


def structure(tree: Tree, is_leaf: IsLeaf = None) -> Structure:
    """Get the structure of a tree, without its leaves.

    >>> fgrad.tree.structure({"a": 1, "b": 2}) == fgrad.tree.structure({"b": 0, "a": 0})
    True

    Args:
        tree: A tree.
        is_leaf: A function that returns True for containers to treat as leaves.

    Returns:
        A hashable object for :func:`unflatten`. The order of a mapping's keys plays no part in comparisons.
    """
    return flatten(tree, is_leaf)[1]


def paths(tree: Tree, is_leaf: IsLeaf = None) -> list[str]:
    """List the dotted path of each leaf.

    >>> fgrad.tree.paths({"encoder": [{"weight": 1}], "head.bias": 2})
    ['encoder.0.weight', 'head.bias']

    Args:
        tree: A tree.
        is_leaf: A function that returns True for containers to treat as leaves.

    Returns:
        A list of strings, in the order of :func:`flatten`. A bare leaf has the path "".
    """
    return _paths_of(structure(tree, is_leaf))


def flatten_with_path(tree: Tree, is_leaf: IsLeaf = None) -> tuple[list[tuple[str, Any]], Structure]:
    """Take a tree apart as :func:`flatten` does, and give each leaf's path too.

    >>> fgrad.tree.flatten_with_path({"a": [1, 2]})[0]
    [('a.0', 1), ('a.1', 2)]

    Args:
        tree: A tree.
        is_leaf: A function that returns True for containers to treat as leaves.

    Returns:
        A list of `(path, leaf)`, and the structure.
    """
    found, spec = flatten(tree, is_leaf)
    return list(zip(_paths_of(spec), found, strict=True)), spec


def leaves_with_path(tree: Tree, is_leaf: IsLeaf = None) -> list[tuple[str, Any]]:
    """List the leaves of a tree with their paths.

    >>> fgrad.tree.leaves_with_path({"a": {"b": 1}})
    [('a.b', 1)]

    Args:
        tree: A tree.
        is_leaf: A function that returns True for containers to treat as leaves.

    Returns:
        A list of `(path, leaf)`, in the order of :func:`flatten`.
    """
    return flatten_with_path(tree, is_leaf)[0]


def map(f: Callable[..., Any], tree: Tree, *rest: Tree, is_leaf: IsLeaf = None) -> Tree:
    """Apply a function to each leaf of one or more trees.

    >>> fgrad.tree.map(lambda x, y: x + y, {"a": 1, "b": 2}, {"b": 20, "a": 10})
    {'a': 11, 'b': 22}

    Args:
        f: A function of one leaf from each tree.
        tree: The tree that gives the result its structure.
        *rest: More trees, matched by key. Where `tree` has a leaf, they may have a whole subtree.
        is_leaf: A function that returns True for containers to treat as leaves.

    Returns:
        A tree like `tree` that holds `f(leaf, *others)`.
    """
    columns, spec = _columns(tree, rest, is_leaf)
    return spec.unflatten([f(*row) for row in zip(*columns, strict=True)])


def map_with_path(f: Callable[..., Any], tree: Tree, *rest: Tree, is_leaf: IsLeaf = None) -> Tree:
    """Apply a function to each leaf and its path.

    >>> fgrad.tree.map_with_path(lambda path, x: f"{path}={x}", {"a": [1]})
    {'a': ['a.0=1']}

    Args:
        f: A function of the dotted path and one leaf from each tree.
        tree: The tree that gives the result its structure.
        *rest: More trees, as in :func:`~fgrad.tree.map`.
        is_leaf: A function that returns True for containers to treat as leaves.

    Returns:
        A tree like `tree` that holds `f(path, leaf, *others)`.
    """
    columns, spec = _columns(tree, rest, is_leaf)
    return spec.unflatten([f(*row) for row in zip(_paths_of(spec), *columns, strict=True)])


def leaves_like(reference: Tree, other: Tree, what: str) -> list[Any]:
    """The leaves of `other` in the leaf order of `reference`, matched by key. Errors begin with `what`."""
    found, spec = flatten(other)
    if spec == structure(reference):
        return found
    found = []
    for path, value in _up_to(reference, other, what, None):
        if open_node(value) is not None:
            raise ValueError(f"{what}: expected a leaf at {place(path)}, but found {describe(value)}.")
        found.append(value)
    return found


def broadcast_prefix(prefix: Tree, tree: Tree, what: str) -> list[Any]:
    """One value of `prefix` for each leaf of `tree`: a value stands for the whole subtree in its place.

    None in `prefix` is a value. A list or tuple stands for any sequence, and a dict for any mapping.
    """
    count = len(leaves(tree))  # Also refuses a cyclic tree, which bounds the walk below.

    def spread(value: Any, subtree: Tree, path: str) -> Iterator[Any]:
        given = None if value is None else open_node(value)
        if given is None:
            yield from [value] * len(leaves(subtree))
            return
        node = open_node(subtree)
        if node and isinstance(value, list | tuple) and isinstance(subtree, list | tuple):
            if len(value) != len(subtree):
                raise _mismatch(what, path, subtree, value)
            entries = dict(zip(node.entries, value, strict=True))
        elif node and alike(node, given):
            _check_keys(node, given, what, path)
            entries = given.entries
        else:
            raise _mismatch(what, path, subtree, value)
        for key in node.leaf_order():
            yield from spread(entries[key], node.entries[key], join(path, key))

    if prefix is None or open_node(prefix) is None:
        return [prefix] * count
    return list(spread(prefix, tree, ""))


def stored_leaves(tree: Tree) -> list[tuple[str, Any]]:
    """`(path, leaf)` in the order the containers store them, which for a model is the order of layers."""
    flatten(tree)  # Refuses a cyclic tree.

    def walk(value: Any, path: str) -> Iterator[tuple[str, Any]]:
        node = open_node(value)
        if node is None:
            yield path, value
        else:
            for key, child in node.entries.items():
                yield from walk(child, join(path, key))

    return list(walk(tree, ""))


def join(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


def ancestors(path: str) -> list[str]:
    """'a.b.c' gives 'a', 'a.b' and 'a.b.c'."""
    segments = path.split(".")
    return [".".join(segments[: n + 1]) for n in range(len(segments))]


def alike(a: Node, b: Node) -> bool:
    """Whether two containers can be matched key by key."""
    if a.is_mapping and b.is_mapping:
        return True
    # By name, so that instances made before a notebook cell redefined their class still match.
    return (a.cls.__module__, a.cls.__qualname__) == (b.cls.__module__, b.cls.__qualname__)


def describe(value: Any) -> str:
    if value is None:
        return "None"
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    name = type(value).__name__
    length = f" of length {len(value)}" if isinstance(value, list | tuple) else ""
    return f"{'an' if name[0] in 'aeioAEIO' else 'a'} {name}{length}"


def _paths_of(spec: Structure) -> list[str]:
    return [functools.reduce(join, keys, "") for keys in spec.paths()]


# Matching


def _columns(tree: Tree, rest: tuple[Tree, ...], is_leaf: IsLeaf) -> tuple[list[list[Any]], Structure]:
    first, spec = flatten(tree, is_leaf)
    columns = [first]
    for number, other in enumerate(rest, start=2):
        found, other_spec = flatten(other) if is_leaf is None else ([], None)
        if other_spec != spec:
            what = f"Tree {number} does not match the first"
            found = [value for _, value in _up_to(tree, other, what, is_leaf)]
        columns.append(found)
    return columns, spec


def _up_to(
    reference: Tree, other: Tree, what: str, is_leaf: IsLeaf, path: str = ""
) -> Iterator[tuple[str, Any]]:
    """What `other` has at each leaf of `reference`."""
    node = None if is_leaf is not None and is_leaf(reference) else open_node(reference)
    if node is None:
        yield path, other
        return
    given = open_node(other)
    if given is None or not alike(node, given):
        raise _mismatch(what, path, reference, other)
    if node.handler.kind == "sequence" and len(node.entries) != len(given.entries):
        raise _mismatch(what, path, reference, other)
    if node.handler.kind == "custom" and not same_value(node.static, given.static):
        raise ValueError(f"{what}: the {node.cls.__name__} at {place(path)} has different static data.")
    _check_keys(node, given, what, path)
    for key in node.leaf_order():
        yield from _up_to(node.entries[key], given.entries[key], what, is_leaf, join(path, key))


def _mismatch(what: str, path: str, expected: Any, found: Any) -> ValueError:
    return ValueError(f"{what}: expected {describe(expected)} at {place(path)}, but found {describe(found)}.")


def _check_keys(expected: Node, given: Node, what: str, path: str) -> None:
    if expected.entries.keys() == given.entries.keys():
        return
    missing = [join(path, key) for key in expected.entries if key not in given.entries]
    extra = [join(path, key) for key in given.entries if key not in expected.entries]
    problems = [f"{label} {quoted(keys)}" for label, keys in [("missing", missing), ("extra", extra)] if keys]
    if set(missing) & set(extra):
        hint = " These keys print alike but differ in type."
    elif any(a.startswith(f"{b}.") or b.startswith(f"{a}.") for a in missing[:20] for b in extra):
        hint = " One tree is flat and the other nested: convert with fgrad.tree.to_flat or to_nested."
    else:
        hint = (suggest(extra[0], missing) if extra else "") or " Both trees need the same keys."
    raise ValueError(f"{what}: {'; '.join(problems)}.{hint}")


# The bridge to optree


@dataclass(slots=True, eq=False)
class _Opaque:
    """A leaf that optree must not look into."""

    value: Any


class _Layout:
    """A container without its children, as a Structure stores it."""

    __slots__ = ("cls", "handler", "keys", "static", "stored_keys")

    def __init__(self, node: Node) -> None:
        self.cls: type = node.cls
        self.handler: Handler = node.handler
        self.static = node.static
        self.keys = tuple(node.leaf_order())
        self.stored_keys = tuple(node.entries)

    def rebuild(self, children: Iterable[Any]) -> Any:
        by_key = dict(zip(self.keys, children, strict=True))
        return self.handler.build(self.cls, self.static, {key: by_key[key] for key in self.stored_keys})

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _Layout)
            and (self.cls, self.keys) == (other.cls, other.keys)
            and same_value(self.static, other.static)
        )

    def __hash__(self) -> int:
        return hash((self.cls, self.keys))

    def __repr__(self) -> str:
        return f"{self.cls.__name__}{list(self.keys)}"


@dataclass(slots=True, eq=False)
class _Container:
    layout: _Layout
    children: list[Any]


optree.register_pytree_node(
    _Container,  # type: ignore[arg-type]
    lambda container: (container.children, container.layout, container.layout.keys),  # type: ignore[attr-defined]
    lambda layout, children: layout.rebuild(children),  # type: ignore[union-attr]
    namespace=NAMESPACE,
)


class _TooDeep(Exception):
    """Collects the way down as it unwinds, so that flattening a sound tree tracks no paths."""

    def __init__(self) -> None:
        self.steps: list[tuple[Any, Any]] = []  # (container, key)

    def explain(self) -> str:
        seen: dict[int, str] = {}
        path = ""
        for container, key in reversed(self.steps):
            if id(container) in seen:
                return (
                    f"This tree is cyclic: {place(path)} is the same {type(container).__name__} as "
                    f"{place(seen[id(container)])}. Remove the reference back to it."
                )
            seen[id(container)] = path
            path = join(path, key)
        return (
            f'This tree is more than {MAX_DEPTH} containers deep, at "{path[:40]}...". '
            "Keep a long chain in one list instead."
        )


def _adapt(value: Any, is_leaf: IsLeaf, depth: int) -> Any:
    """`value` in the types that optree treats as we do: the same object if it already is."""
    cls = type(value)
    if is_leaf is not None and is_leaf(value):
        return _Opaque(value)
    if cls in _PLAIN:
        return value
    plain = cls is tuple or cls is list or (cls is dict and _STR.issuperset(builtins.map(type, value)))
    if plain:
        children = value.values() if cls is dict else value
        if is_leaf is None and depth < MAX_DEPTH and _PLAIN.issuperset(builtins.map(type, children)):
            return value
        keys = value if cls is dict else range(len(value))
        entries = value
    else:
        node = open_node(value)
        if node is None:
            return _Opaque(value)
        layout = _Layout(node)
        keys, entries = layout.keys, node.entries
    if depth >= MAX_DEPTH:
        raise _TooDeep
    adapted = []
    try:
        for key in keys:
            adapted.append(_adapt(entries[key], is_leaf, depth + 1))
    except _TooDeep as error:
        error.steps.append((value, key))
        raise
    if not plain:
        return _Container(layout, adapted)
    return dict(zip(keys, adapted, strict=True)) if cls is dict else cls(adapted)
