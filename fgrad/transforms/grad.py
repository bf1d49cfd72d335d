"""`grad` and `value_and_grad`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar, overload

import torch
from torch import Tensor

from fgrad import tree
from fgrad._core.arguments import check_callable, transformed
from fgrad._core.results import split_loss, warn_unused
from fgrad._core.trees import Layout, has_gradient, tensor_leaves
from fgrad.transforms.reverse import differentiate
from fgrad.tree.core import Tree, describe, join, leaves_like, stored_leaves
from fgrad.tree.display import place
from fgrad.tree.filters import FilterLike

P = ParamSpec("P")
T = TypeVar("T")
X = TypeVar("X")  # the first argument
Argnums = int | Sequence[int]


# Overloads that fit one call take `f` alike. Otherwise mypy gives up on a function that has Any in its type.
@overload
def grad(
    f: Callable[Concatenate[X, P], Any], *, has_aux: Literal[False] = False
) -> Callable[Concatenate[X, P], X]: ...
@overload
def grad(
    f: Callable[Concatenate[X, P], Any], *, has_aux: Literal[True]
) -> Callable[Concatenate[X, P], tuple[X, Any]]: ...
@overload
def grad(f: Callable[Concatenate[X, P], Any], *, has_aux: bool) -> Callable[Concatenate[X, P], Any]: ...
@overload
def grad(
    f: Callable[P, Any], argnums: Argnums, has_aux: bool = False, *, wrt: FilterLike | None = None
) -> Callable[P, Any]: ...
@overload
def grad(f: Callable[P, Any], *, has_aux: bool = False, wrt: FilterLike | None) -> Callable[P, Any]: ...
def grad(
    f: Callable[P, Any], argnums: Argnums = 0, has_aux: bool = False, *, wrt: FilterLike | None = None
) -> Callable[..., Any]:
    """Make a function that computes the gradient of `f`.

    >>> params = {"w": torch.tensor(3.0), "b": torch.tensor(1.0)}
    >>> fgrad.grad(lambda p, x: p["w"] * x + p["b"], wrt="w")(params, 2.0)
    {'w': tensor(2.)}

    Args:
        f: A function that returns a scalar.
        argnums: The position of the argument to differentiate, or a tuple of positions.
        has_aux: Whether `f` returns `(loss, aux)`, where `aux` is any other result.
        wrt: A :doc:`filter </docs/reference/filters>`. Only that part of the argument is differentiated and
            returned.

    Returns:
        A function with the arguments of `f`. It returns a tree like the differentiated argument, or a tuple
        of such trees. With `has_aux` it returns `(gradient, aux)`.

    Note:
        A tensor that the loss does not use gets zeros, with a warning. An integer tensor cannot be
        differentiated, so close over it or leave it out with `wrt`.
    """
    both = value_and_grad(f, argnums, has_aux, wrt=wrt)

    @transformed(f)
    def gradient(*args: P.args, **kwargs: P.kwargs) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return gradient


@overload
def value_and_grad(
    f: Callable[Concatenate[X, P], T], *, has_aux: bool = False
) -> Callable[Concatenate[X, P], tuple[T, X]]: ...
@overload
def value_and_grad(
    f: Callable[P, T], argnums: Argnums, has_aux: bool = False, *, wrt: FilterLike | None = None
) -> Callable[P, tuple[T, Any]]: ...
@overload
def value_and_grad(
    f: Callable[P, T], *, has_aux: bool = False, wrt: FilterLike | None
) -> Callable[P, tuple[T, Any]]: ...
def value_and_grad(
    f: Callable[P, Any], argnums: Argnums = 0, has_aux: bool = False, *, wrt: FilterLike | None = None
) -> Callable[..., tuple[Any, Any]]:
    """Make a function that computes both the value and the gradient of `f`.

    >>> fgrad.value_and_grad(lambda x: x.square().sum())(torch.tensor([1.0, 2.0]))
    (tensor(5.), tensor([2., 4.]))

    Args:
        f: A function that returns a scalar.
        argnums: The position of the argument to differentiate, or a tuple of positions.
        has_aux: Whether `f` returns `(loss, aux)`, where `aux` is any other result.
        wrt: A filter. Only that part of the argument is differentiated and returned.

    Returns:
        A function with the arguments of `f`. It returns `(value, gradient)`, or with `has_aux`
        `((value, aux), gradient)`. The gradient is as in :func:`grad`.
    """
    check_callable(f)

    @transformed(f)
    def both(*args: P.args, **kwargs: P.kwargs) -> tuple[Any, Any]:
        call = MarkedCall(args, kwargs, argnums, wrt)
        loss, aux, grads = differentiate(
            lambda tensors: split_loss(call.run(f, tensors), has_aux), call.marked, call.others
        )
        if any(g is None for g in grads):
            warn_unused([path for path, g in zip(call.paths(), grads, strict=True) if g is None])
        filled = [torch.zeros_like(t) if g is None else g for t, g in zip(call.marked, grads, strict=True)]
        return (loss, aux) if has_aux else loss, call.like_marked(filled)

    return both


class MarkedCall:
    """The tensors in a call's arguments: those to differentiate, and the others."""

    def __init__(
        self, args: Sequence[Any], kwargs: dict[str, Any], argnums: Argnums = 0, wrt: FilterLike | None = None
    ) -> None:
        self._is_single = isinstance(argnums, int)
        self._positions = _positions([argnums] if isinstance(argnums, int) else argnums, len(args))
        chosen = [args[position] for position in self._positions]
        whole = chosen[0] if self._is_single else tuple(chosen)
        selected, rest = (whole, None) if wrt is None else tree.partition(whole, wrt)
        self._is_split = wrt is not None

        self._leaves, self._structure = tree.flatten(selected)
        self._slots = [i for i, leaf in enumerate(self._leaves) if isinstance(leaf, (Tensor, float))]
        # A scalar float64 tensor keeps a Python float's precision, and widens no tensor that it meets.
        self.marked: list[Tensor] = [
            torch.tensor(leaf, dtype=torch.float64) if isinstance(leaf, float) else leaf
            for leaf in (self._leaves[slot] for slot in self._slots)
        ]
        self._check(whole)

        unmarked = [None if position in self._positions else arg for position, arg in enumerate(args)]
        self._rest = (rest, unmarked, kwargs)

    @property
    def others(self) -> list[Tensor]:
        return tensor_leaves(self._rest)

    def _check(self, whole: Tree) -> None:
        if not self.marked and self._leaves:
            hint = "Pass tensors or Python floats."
            if isinstance(whole, torch.nn.Module):
                hint = "Turn it into a tree with fgrad.nn.make_functional."
            raise TypeError(f"There is nothing to differentiate in {describe(whole)}. {hint}")
        for index, tensor in enumerate(self.marked):
            if not has_gradient(tensor):
                raise TypeError(
                    f"The tensor at {place(self.paths()[index])} has dtype {tensor.dtype}, which has no "
                    "gradient. Leave it out with fgrad.partition, or cast it to a floating dtype."
                )

    def paths(self) -> list[str]:
        """Of the marked tensors."""
        selected = self._structure.unflatten(self._leaves)
        if self._is_single:
            paths = tree.paths(selected)
        else:
            pairs = zip(self._positions, selected, strict=True)
            paths = [
                join(f"argument {n}", path).rstrip(".") for n, part in pairs for path in tree.paths(part)
            ]
        return [paths[slot] for slot in self._slots]

    def stored_order(self) -> list[int]:
        """The marked tensors' numbers as the tree stores them: for a state, in the order of the layers."""
        numbers = {path: number for number, path in enumerate(self.paths())}
        found = [numbers.get(path) for path, _ in stored_leaves(self._structure.unflatten(self._leaves))]
        is_complete = set(found) >= set(range(len(self.marked)))
        return [n for n in found if n is not None] if is_complete else list(range(len(self.marked)))

    def like_marked(self, values: Sequence[Any]) -> Tree:
        """The selected part, with these values in place of the marked tensors."""
        leaves = list(self._leaves)
        for slot, value in zip(self._slots, values, strict=True):
            leaves[slot] = value
        return self._structure.unflatten(leaves)

    def marked_in(self, other: Tree, what: str) -> list[Any]:
        """What a tree like the selected part has in the places of the marked tensors."""
        leaves = leaves_like(self._structure.unflatten(self._leaves), other, what)
        return [leaves[slot] for slot in self._slots]

    def tangents(self, other: Tree, what: str) -> list[Tensor]:
        """`marked_in`, as tensors that are checked to be like the marked ones."""
        pairs = enumerate(zip(self.marked_in(other, what), self.marked, strict=True))
        return [as_tangent(*pair, what, functools.partial(self._path, index)) for index, pair in pairs]

    def _path(self, index: int) -> str:
        return self.paths()[index]

    def run(self, f: Callable[..., Any], tensors: Sequence[Tensor]) -> Any:
        """Call `f` with these tensors in place of `[*marked, *others]`."""
        whole = self.like_marked(tensors[: len(self.marked)])
        rest, args, kwargs = Layout(self._rest).filled(tensors[len(self.marked) :])
        if self._is_split:
            whole = tree.merge(whole, rest)
        for position, part in zip(self._positions, [whole] if self._is_single else whole, strict=True):
            args[position] = part
        return f(*args, **kwargs)


def as_tangent(value: Any, like: Tensor, what: str, path: Callable[[], str]) -> Tensor:
    tangent = (
        torch.tensor(value, dtype=like.dtype, device=like.device)
        if isinstance(value, (int, float))
        else value
    )
    if not isinstance(tangent, Tensor) or tangent.shape != like.shape:
        raise ValueError(
            f"{what}: expected {describe(like)} at {place(path())}, but found {describe(value)}."
        )
    if tangent.is_complex() and not like.is_complex():
        raise TypeError(f"{what}: expected a real tensor at {place(path())}, but found a complex one.")
    return tangent.to(like.device, like.dtype)


def _positions(argnums: Sequence[int], count: int) -> list[int]:
    for number in argnums:
        if not isinstance(number, int) or not -count <= number < count:
            raise TypeError(
                f"argnums names argument {number!r}, but the call has {count} positional arguments. "
                "Pass what you differentiate by position, not by keyword."
            )
    positions = [number % count for number in argnums]
    if len(set(positions)) < len(positions):
        raise ValueError(f"argnums names an argument twice: {tuple(argnums)}.")
    return positions
