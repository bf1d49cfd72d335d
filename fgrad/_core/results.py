"""Checks of what a user's function returns, and of what it reaches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fgrad.errors import warn
from fgrad.tree.core import Tree, describe
from fgrad.tree.display import quoted

Loss = Callable[..., Tensor]


def split_aux(result: Any, has_aux: bool) -> tuple[Any, Tree]:
    if has_aux and not is_pair(result):
        raise TypeError(
            f"With has_aux=True the function must return (loss, aux), but it gave {describe(result)}."
        )
    return (result[0], result[1]) if has_aux else (result, None)


def is_pair(value: Any) -> bool:
    return isinstance(value, (tuple, list)) and len(value) == 2


def split_loss(result: Any, has_aux: bool) -> tuple[Tensor, Tree]:
    """What the user's function returned, as a checked `(loss, aux)`."""
    loss, aux = split_aux(result, has_aux)
    if not isinstance(loss, Tensor):
        hint = (
            "Pass has_aux=True to return (loss, aux)."
            if is_pair(loss)
            else "Keep it a tensor: no .item() or float()."
        )
        raise TypeError(f"The loss must be a scalar tensor, but it is {describe(loss)}. {hint}")
    if loss.ndim:
        raise ValueError(
            f"The loss must be a scalar, but it is {describe(loss)}. Reduce it with .mean() or .sum()."
        )
    if not loss.is_floating_point():
        raise TypeError(f"The loss must be a real floating-point scalar, but its dtype is {loss.dtype}.")
    return loss, aux


def warn_unused(paths: Sequence[str]) -> None:
    if paths:
        names = quoted(paths) if any(paths) else "its argument"
        warn(
            f"The loss never reaches {names}, so the gradient there "
            "is zero. Likely causes: the loss calls the original model, or closes over other parameters, "
            "instead of using its argument; forward does not use the tensor, at least for these inputs; "
            "or detach() or no_grad() cuts it off."
        )
