"""Hyperparameters: Python numbers, or tensors whose values are never read, since a transform may own them."""

import math
import numbers
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from fgrad._torch import devices
from fgrad.tree.core import describe

Scalar: TypeAlias = float | Tensor
Bounds: TypeAlias = Literal["a number", "finite", "at least 0", "above 0", "at least 0 and below 1"]

_WITHIN: dict[Bounds, Callable[[float], bool]] = {
    "a number": lambda value: not math.isnan(value),
    "finite": math.isfinite,
    "at least 0": lambda value: value >= 0,
    "above 0": lambda value: value > 0,
    "at least 0 and below 1": lambda value: 0 <= value < 1,
}


def check(owner: str, bounds: Bounds, **values: Any) -> None:
    for name, value in values.items():
        if isinstance(value, Tensor):
            if value.ndim:
                raise ValueError(
                    f"{owner}: {name} must be one number, but is {describe(value)}. Pass a tensor with no "
                    "axes. To try several values, build the optimizer inside fgrad.vmap."
                )
            if value.is_complex():
                raise TypeError(f"{owner}: {name} must be real, but its dtype is {value.dtype}.")
        elif isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(
                f"{owner}: {name} must be a real number or a tensor with no axes, but is {describe(value)}."
            )
        elif not _WITHIN[bounds](float(value)):
            raise ValueError(f"{owner}: {name} must be {bounds}, but is {value}.")


def precise(value: Scalar, count: Tensor) -> Scalar:
    """In float64, beside the step count. In float32, `1 - 0.999 ** count` keeps only four digits."""
    return (
        value.to(devices.float64_home(count.device)).double() if isinstance(value, Tensor) else float(value)
    )


def fitted(value: Scalar, tensor: Tensor) -> Scalar:
    """In the precision of `tensor`. A float64 factor would widen a tensor with no axes."""
    return value.to(tensor.device, tensor.dtype.to_real()) if isinstance(value, Tensor) else float(value)


def zero_count(tensors: list[Tensor]) -> Tensor:
    device = devices.float64_home(tensors[0].device) if tensors else "cpu"
    return torch.zeros((), dtype=torch.int64, device=device)
