"""The same leaves in another arrangement: stacked, in one vector, flat or nested."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from fgrad.tree import core
from fgrad.tree.arithmetic import aligned, combine
from fgrad.tree.core import Tree, describe
from fgrad.tree.display import place

T = TypeVar("T")  # a tree


def stack(trees: Iterable[T], axis: int = 0) -> T:
    """Stack several trees into one, as for an ensemble under `vmap`.

    >>> fgrad.tree.stack([{"w": torch.zeros(2)}, {"w": torch.ones(2)}])["w"].tolist()
    [[0.0, 0.0], [1.0, 1.0]]

    Args:
        trees: Trees with the same structure and shapes.
        axis: The position of the new axis.

    Returns:
        One tree, whose tensors have a new axis that runs over `trees`.
    """
    if isinstance(trees, Mapping | Tensor):
        raise TypeError(f"stack takes a list of trees, but got {describe(trees)}.")
    trees = list(trees)
    if not trees:
        raise ValueError("stack needs at least one tree, but got none.")
    for path, leaf in _tensors(trees[0]):
        if not -leaf.ndim - 1 <= axis <= leaf.ndim:
            raise ValueError(f"stack: {place(path)} is {describe(leaf)}, too few axes to add axis {axis}.")
    return combine(lambda *tensors: torch.stack(tensors, axis), trees, "stack")


def unstack(tree: T, axis: int = 0) -> list[T]:
    """Split a stacked tree into its members. It undoes :func:`stack`.

    >>> fgrad.tree.unstack({"w": torch.tensor([1, 2])})
    [{'w': tensor(1)}, {'w': tensor(2)}]

    Args:
        tree: A tree whose tensors have the same length along `axis`.
        axis: The axis to remove.

    Returns:
        A list of trees, whose tensors are views.
    """
    tensors = _tensors(tree)
    if not tensors:
        raise ValueError("unstack: this tree holds no tensor, so there is no axis to take apart.")
    first_path, first = tensors[0]
    for path, leaf in tensors:
        if not -leaf.ndim <= axis < leaf.ndim:
            raise ValueError(f"unstack: {place(path)} is {describe(leaf)}, which has no axis {axis}.")
        if leaf.shape[axis] != first.shape[axis]:
            raise ValueError(
                f"unstack: axis {axis} has length {first.shape[axis]} at {place(first_path)} and "
                f"{leaf.shape[axis]} at {place(path)}. It needs one length in all tensors."
            )
    count = first.shape[axis]
    rows, structure = aligned([tree], "unstack")
    columns = [leaf.unbind(axis) if isinstance(leaf, Tensor) else [leaf] * count for (leaf,) in rows]
    trees: list[Tree] = [structure.unflatten(leaves) for leaves in zip(*columns, strict=True)]
    return trees


def ravel(tree: T, batch_axes: int = 0) -> tuple[Tensor, Callable[[Tensor], T]]:
    """Put all tensors of a tree into one vector.

    >>> flat, unravel = fgrad.tree.ravel({"b": torch.zeros(1), "a": torch.ones(1, 2)})
    >>> flat
    tensor([1., 1., 0.])
    >>> unravel(torch.eye(3))["a"].shape
    torch.Size([3, 1, 2])

    Args:
        tree: A tree.
        batch_axes: How many leading axes of every tensor to keep.

    Returns:
        `(flat, unravel)`. `flat` has the shape `(*batch, size)` and the tensors' promoted dtype, so integers
        beside floats are rounded to their precision. `unravel(flat)` restores the shapes, the dtypes and the
        other leaves, and keeps any leading axes that it is given.
    """
    rows, structure = aligned([tree], "ravel")
    tensors = [leaf for (leaf,) in rows if isinstance(leaf, Tensor)]
    batch = _batch_shape(tree, tensors, batch_axes)
    # `unravel` keeps only these, and so does not keep the tensors alive.
    others = {position: leaf for position, (leaf,) in enumerate(rows) if not isinstance(leaf, Tensor)}
    layouts = [(leaf.shape[batch_axes:], leaf.dtype) for leaf in tensors]
    sizes = [math.prod(shape) for shape, _ in layouts]

    def unravel(flat: Tensor) -> Tree:
        if not isinstance(flat, Tensor) or flat.shape[-1:] != (sum(sizes),):
            raise ValueError(
                f"unravel takes a tensor whose last axis has length {sum(sizes)}, but got {describe(flat)}."
            )
        pieces = (
            (piece if dtype.is_complex else piece.real).reshape(flat.shape[:-1] + shape).to(dtype)
            for piece, (shape, dtype) in zip(flat.split(sizes, -1), layouts, strict=True)
        )
        return structure.unflatten(
            [others[i] if i in others else next(pieces) for i in range(structure.num_leaves)]
        )

    if not tensors:
        return torch.zeros(0), lambda flat: cast(T, structure.unflatten(others.values()))
    common = functools.reduce(torch.promote_types, (dtype for _, dtype in layouts))
    pieces = [leaf.reshape(*batch, size).to(common) for leaf, size in zip(tensors, sizes, strict=True)]
    return torch.cat(pieces, -1), unravel


def to_flat(tree: Tree) -> dict[str, Any]:
    """Turn a tree into one flat dict.

    >>> fgrad.tree.to_flat({"layers": [{"weight": 1}], "bias": 2})
    {'layers.0.weight': 1, 'bias': 2}

    Args:
        tree: A tree. Two leaves with the same path are an error.

    Returns:
        A dict of dotted path to leaf, in the order in which the tree stores them.
    """
    flat = {}
    for path, leaf in core.stored_leaves(tree):
        if path in flat:
            raise ValueError(f'Two leaves have the path "{path}". Rename one of the keys.')
        flat[path] = leaf
    return flat


def to_nested(tree: Tree) -> dict[str, Any]:
    """Turn a tree into nested dicts, with one level for each segment of a path.

    >>> fgrad.tree.to_nested({"layers.0.weight": 1, "bias": 2})
    {'layers': {'0': {'weight': 1}}, 'bias': 2}

    Args:
        tree: A tree, such as a flat state. Colliding paths are an error.

    Returns:
        Nested dicts. Every key is a string, including "0".
    """
    flat = to_flat(tree)
    nested: dict[str, Any] = {}
    for path, leaf in flat.items():
        for above in core.ancestors(path)[:-1]:
            if above in flat:
                raise ValueError(f'"{above}" is a leaf, so it cannot also hold "{path}". Rename one of them.')
        *parents, last = path.split(".")
        level = nested
        for segment in parents:
            level = level.setdefault(segment, {})
        level[last] = leaf
    return nested


def _tensors(tree: Tree) -> list[tuple[str, Tensor]]:
    return [(path, leaf) for path, leaf in core.leaves_with_path(tree) if isinstance(leaf, Tensor)]


def _batch_shape(tree: Tree, tensors: list[Tensor], batch_axes: int) -> tuple[int, ...]:
    if batch_axes < 0:
        raise ValueError(f"ravel: batch_axes counts leading axes, so it cannot be {batch_axes}.")
    batch = tuple(tensors[0].shape[:batch_axes]) if tensors else ()
    for position, leaf in enumerate(tensors):
        if leaf.ndim < batch_axes or leaf.shape[:batch_axes] != batch:
            raise ValueError(
                f"ravel: with batch_axes={batch_axes}, all tensors must share that many leading axes, but "
                f"{place(_tensors(tree)[position][0])} is {describe(leaf)}"
                + (f" where the first begins with {batch}." if position else ".")
            )
    return batch
