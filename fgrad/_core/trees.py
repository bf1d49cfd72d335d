"""The tensors in a tree."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fgrad import tree
from fgrad.tree.core import Tree


def has_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def tensor_leaves(value: Tree) -> list[Tensor]:
    return [] if value is None else [leaf for leaf in tree.leaves(value) if isinstance(leaf, Tensor)]


def map_tensor_leaves(change: Callable[[Tensor], Any], value: Tree) -> Tree:
    if value is None:  # as aux is in most passes
        return None
    return tree.map(lambda leaf: change(leaf) if isinstance(leaf, Tensor) else leaf, value)


def floating_leaves(value: Tree) -> list[Tensor]:
    return [leaf for leaf in tree.leaves(value) if has_gradient(leaf)]


def zeros_maker(like: Tensor) -> Callable[[], Tensor]:
    """It does not keep the tensor alive."""
    return functools.partial(torch.zeros, like.shape, dtype=like.dtype, device=like.device)


class Layout:
    """A tree without its tensors, so that rules which run later hold none but those that autograd saved."""

    def __init__(self, value: Tree) -> None:
        leaves, self._structure = tree.flatten(value)
        self._leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self._zeros = [zeros_maker(t) for t in leaves if isinstance(t, Tensor)]
        self.is_floating = [has_gradient(t) for t in leaves if isinstance(t, Tensor)]

    def __len__(self) -> int:
        return len(self._zeros)

    def filled(self, tensors: Sequence[Tensor]) -> Tree:
        remaining = iter(tensors)
        return tree.unflatten(
            self._structure, [next(remaining) if leaf is Tensor else leaf for leaf in self._leaves]
        )

    def of_vectors(self, vectors: Sequence[Tensor]) -> Tree:
        """From a vector for each floating tensor. Other tensors and Python floats get zeros."""
        remaining = iter(vectors)
        pairs = zip(self.is_floating, self._zeros, strict=True)
        tensors = [next(remaining) if is_floating else make() for is_floating, make in pairs]
        return tree.map(lambda leaf: 0.0 if isinstance(leaf, float) else leaf, self.filled(tensors))
