"""Choosing between two computed values, so that a transform may own the condition."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fgrad._torch.calls import requires_grad
from fgrad.optim.leaves import cast
from fgrad.optim.smoothing import floor_under
from fgrad.tree import core
from fgrad.tree.core import Tree, describe
from fgrad.tree.display import place


def either(condition: Tensor, new: Tree, old: Tree, owner: str) -> Tree:
    """The state `new` if the condition holds, and else `old`."""

    def choose(path: str, before: Any, after: Any) -> Any:
        if after is before:
            return before
        if isinstance(before, Tensor) and isinstance(after, Tensor):
            return torch.where(condition.to(before.device), cast(after, before.dtype), before)
        if isinstance(before, int | float) and isinstance(after, Tensor):  # set by hand, as a rate may be
            return torch.where(condition.to(after.device), after, before)
        if isinstance(before, Tensor) or isinstance(after, Tensor) or before != after:
            raise TypeError(
                f"{owner}: the inner state has {describe(before)} at {place(path)}, which changes in "
                "update. Keep all that changes as tensors."
            )
        return before

    return core.map_with_path(choose, old, new)


def or_else(condition: Tensor, tree: Tree, fill: int) -> Tree:
    """The tensors if the condition holds, and else `fill` everywhere, also in the place of NaN."""
    return core.map(
        lambda x: torch.where(condition.to(x.device), x, fill) if isinstance(x, Tensor) else x, tree
    )


def cut_unless(condition: Tensor, tree: Tree) -> Tree:
    """The same values, as inputs of a result that is used only if the condition holds.

    Else no derivative comes back to them: it would be zero times whatever the unused result gave, NaN too.
    """

    def cut(leaf: Any) -> Any:
        if not is_tracked(leaf):
            return leaf
        same = torch.where(condition.to(leaf.device), leaf, leaf.detach())
        if floor := floor_under(leaf):
            floor.put_under(same)
        return same

    return core.map(cut, tree)


def is_tracked(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and torch.is_grad_enabled() and requires_grad(leaf)
