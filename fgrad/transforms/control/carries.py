"""The values that steer a loop, and those that it carries."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fgrad import tree
from fgrad._staging.counters import Counter
from fgrad.transforms.control.masking import outlined
from fgrad.transforms.control.rolling import is_traced_float
from fgrad.tree.core import Tree, leaves_like
from fgrad.tree.display import place


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float, complex)) or is_traced_float(value)


def as_tensor(leaf: Any, dtype: torch.dtype | None = None) -> Any:
    """Of a number. Anything else stays as it is."""
    if isinstance(leaf, Tensor) and is_traced_float(leaf):
        return leaf.to(dtype or torch.get_default_dtype(), copy=True)
    return torch.tensor(leaf, dtype=dtype) if is_number(leaf) else leaf


def as_flag(value: Any, what: str) -> Tensor | bool:
    value = as_tensor(value, torch.bool) if type(value) is Counter else value
    if isinstance(value, (int, float, np.bool_, np.number)):
        return bool(value)
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise TypeError(
            f"{what} must be one truth value, but is {outlined(value)}. Reduce it with .any() or .all(), or "
            "choose entry by entry with vmap or torch.where."
        )
    return value.reshape(()).bool()


def as_integer(value: Any, what: str) -> Tensor | int:
    value = as_tensor(value) if type(value) is Counter else value
    if isinstance(value, (int, np.integer)):
        return operator.index(value)
    if not isinstance(value, Tensor) or value.numel() != 1 or value.is_floating_point() or value.is_complex():
        raise TypeError(f"{what} must be one integer, but is {outlined(value)}.")
    return value.reshape(()).long()


def like_carry(old: Tree, new: Tree, what: str) -> Tree:
    """`new`, if it has the structure, shapes and dtypes of `old`. A Python number may become a scalar."""
    for index, (before, after) in enumerate(zip(tree.leaves(old), leaves_like(old, new, what), strict=True)):
        if isinstance(before, Tensor) and not is_number(before):
            is_alike = isinstance(after, Tensor) and (after.shape, after.dtype) == (
                before.shape,
                before.dtype,
            )
        else:
            is_alike = not isinstance(after, Tensor) or not after.ndim
        if not is_alike:
            path = place(tree.paths(old)[index])
            raise ValueError(f"{what}: at {path}, {outlined(before)} became {outlined(after)}.")
    return new
