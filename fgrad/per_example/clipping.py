"""The arguments of `clipped_sum`: which leaves share a bound, and which examples count."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fgrad import tree
from fgrad.optim.subsets import by_filters
from fgrad.transforms.grad import MarkedCall
from fgrad.tree.core import Tree, describe
from fgrad.tree.display import place
from fgrad.tree.nodes import open_node

Bound = float | Tensor


def groups(params: MarkedCall, max_norm: Tree, per_leaf: bool) -> list[tuple[Bound, list[int]]]:
    """Each bound, with the numbers of the leaves that are clipped to it together."""
    every = range(len(params.marked))
    if max_norm is None or open_node(max_norm) is None:
        found = [(_checked(max_norm, ""), list(every))]
    elif _has_filters(max_norm, like := params.like_marked(params.marked)):
        assigned = by_filters("clipped_sum", list(max_norm), "a bound for the rest")(like)
        owners = params.marked_in(tree.unflatten(tree.structure(like), [n or 0 for n in assigned]), "")
        found = [
            (_checked(bound, f" for {spec!r}"), [n for n in every if owners[n] == number])
            for number, (spec, bound) in enumerate(max_norm.items())
        ]
    else:
        bounds = params.marked_in(
            max_norm, "max_norm is neither a tree like the parameters nor a dict of filters"
        )
        found = [(_checked(bounds[n], f" at {place(path)}"), [n]) for n, path in enumerate(params.paths())]
    if per_leaf:
        return [(bound, [n]) for bound, members in found for n in members]
    return [(bound, members) for bound, members in found if members]


def _has_filters(max_norm: Tree, params: Tree) -> bool:
    is_flat = isinstance(max_norm, Mapping) and not any(map(open_node, max_norm.values()))
    return is_flat and tree.structure(max_norm) != tree.structure(params)


def _checked(bound: Any, where: str) -> Bound:
    if not (
        bound.ndim == 0
        if isinstance(bound, Tensor)
        else isinstance(bound, numbers.Real) and float(bound) >= 0
    ):
        raise ValueError(f"max_norm{where} must be one number, zero or more, but it is {bound!r}.")
    return bound if isinstance(bound, Tensor) else float(bound)


def checked_mask(mask: Tensor | Sequence[bool], size: int) -> Tensor:
    flags = torch.as_tensor(mask, dtype=None if size else torch.bool)
    if flags.dtype != torch.bool or flags.shape != (size,):
        raise ValueError(
            f"mask needs one boolean per example, shape ({size},), but it is {describe(flags)} and dtype "
            f"{flags.dtype}. For weights of 0 and 1, pass mask.bool()."
        )
    return flags


def scales(norms: Tensor, bound: Bound) -> Tensor:
    """`min(1, bound / norms)`, with no inf in a derivative."""
    is_short = norms <= bound
    limit = bound if isinstance(bound, Tensor) else min(bound, torch.finfo(torch.float32).max)
    return torch.where(is_short, 1, limit / torch.where(is_short, 1, norms))
