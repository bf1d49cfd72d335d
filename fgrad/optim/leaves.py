"""The tensors of gradients, parameters and moments, side by side."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fgrad.tree import core
from fgrad.tree.core import Tree, describe
from fgrad.tree.display import place


class Leaves:
    """The tensors of a tree, and the way back to it. `owner` and `name` are for errors."""

    def __init__(self, owner: str, name: str, tree: Tree) -> None:
        self.owner, self.name, self.tree = owner, name, tree
        self.all, self.structure = core.flatten(tree)
        self.positions = [position for position, leaf in enumerate(self.all) if isinstance(leaf, Tensor)]
        self.tensors: list[Tensor] = [self.all[position] for position in self.positions]

    def check_trainable(self) -> Leaves:
        if self.all and not any(isinstance(leaf, Tensor | float) for leaf in self.all):
            is_module = isinstance(self.tree, torch.nn.Module)
            raise TypeError(
                f"{self.owner}: {self.name} is {describe(self.tree)} and holds no tensors. "
                + (
                    "Turn it into a tree with fgrad.nn.make_functional."
                    if is_module
                    else "Pass a dict or list."
                )
            )
        for position, tensor in zip(self.positions, self.tensors, strict=True):
            if not (tensor.dtype.is_floating_point or tensor.dtype.is_complex):
                raise TypeError(
                    f"{self.owner}: {self.name} has dtype {tensor.dtype} at {self._place(position)}, which "
                    "cannot be trained. Leave buffers out, for example with fgrad.partition."
                )
        return self

    def match(self, name: str, tree: Tree) -> Leaves:
        """What another tree has in the places of these tensors."""
        other = Leaves(self.owner, name, tree)
        if other.structure != self.structure:
            core.leaves_like(self.tree, tree, f"{self.owner}: {name} does not match {self.name}")
        if other.positions != self.positions:
            other.positions = self.positions
            other.tensors = [as_parameter(other.all[position]) for position in self.positions]
        for position, mine, theirs in zip(self.positions, self.tensors, other.tensors, strict=True):
            if not isinstance(theirs, Tensor) or theirs.shape != mine.shape:
                raise self.mismatch(
                    other, position, "Nothing is broadcast: for a stack of models, use fgrad.vmap."
                )
            if theirs.dtype.is_complex != mine.dtype.is_complex:
                raise TypeError(
                    f"{self.owner}: at {self._place(position)}, {self.name} has dtype {mine.dtype} and "
                    f"{name} has {theirs.dtype}. Both must be real, or both complex."
                )
        return other

    def match_state(self, field: str, tree: Tree) -> Leaves:
        """`match`, for a field of the state."""
        try:
            return self.match(f"state.{field}", tree)
        except ValueError as error:
            if set(core.paths(self.tree)) < set(core.paths(tree)):
                raise ValueError(
                    f"{error} To train a part, call init on that part: fgrad.partition(params, filter)[0]."
                ) from None
            raise

    def mismatch(self, other: Leaves, position: int, advice: str) -> ValueError:
        return ValueError(
            f"{self.owner}: at {self._place(position)}, {self.name} has {describe(self.all[position])} and "
            f"{other.name} has {describe(other.all[position])}. {advice}"
        )

    def rebuild(self, tensors: Iterable[Tensor]) -> Tree:
        """The tree with these tensors, each in the dtype of the one that it replaces."""
        leaves = list(self.all)
        for position, old, new in zip(self.positions, self.tensors, tensors, strict=True):
            leaves[position] = cast(new, old.dtype)
        return self.structure.unflatten(leaves)

    def zeros(self, dtype: torch.dtype | None = None) -> Tree:
        """A moment's first value. It holds only tensors: an empty one where nothing can be trained."""
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"{self.owner}: accumulator_dtype must be a floating dtype, but is {dtype!r}.")

        def zeros(leaf: Any) -> Tensor:
            if not isinstance(leaf, Tensor):
                return torch.zeros(0)
            if dtype is not None and leaf.is_complex():
                return torch.zeros_like(leaf, dtype=torch.promote_types(dtype, torch.complex64))
            return torch.zeros_like(leaf, dtype=dtype or wide_dtype(leaf))

        return self.structure.unflatten([zeros(as_parameter(leaf)) for leaf in self.all])

    def _place(self, position: int) -> str:
        return place(core.paths(self.tree)[position])


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    # Even a `to` that does nothing costs about as much as an operation on a small tensor.
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def wide_dtype(tensor: Tensor) -> torch.dtype:
    """At least float32: 0.999 rounds to 1 in bfloat16, and 1e-8 to 0 in float16."""
    dtype = tensor.dtype
    if dtype.is_complex:
        return dtype if dtype is torch.complex128 else torch.complex64
    return dtype if dtype is torch.float64 else torch.float32


def widened(tensor: Tensor) -> Tensor:
    return cast(tensor, wide_dtype(tensor))


def as_parameter(leaf: Any) -> Any:
    """`fgrad.grad` differentiates Python floats, so they can be trained."""
    return torch.tensor(leaf, dtype=torch.float64) if isinstance(leaf, float) else leaf
