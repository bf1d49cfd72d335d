"""`scan`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from fgrad import _torch, tree
from fgrad._core.arguments import check_callable
from fgrad._core.driver import guarded
from fgrad._core.results import is_pair
from fgrad._core.trees import Layout, map_tensor_leaves, tensor_leaves
from fgrad.tree.core import Tree, describe, leaves_like
from fgrad.tree.display import place

Carry = TypeVar("Carry")


@_torch.entry_point
def scan(
    f: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: Tree = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Carry, Tree]:
    """Run `carry, y = f(carry, x)` along axis 0 of `xs`. Gives the last carry and the stacked `y`.

    The carry must keep its structure, shapes and dtypes. Without `xs`, give `length`.

    >>> fgrad.scan(lambda total, x: (total + x, total), torch.tensor(0), torch.arange(1, 4))
    (tensor(6), tensor([0, 1, 3]))
    """
    check_callable(f)
    steps, layout = _length(xs, length), Layout(xs)

    def step(carry: Carry, x: Tree) -> tuple[Carry, Tree]:
        # A copy, so that `carry += x` changes neither `init` nor an earlier `y`.
        result = f(map_tensor_leaves(Tensor.clone, carry), x)
        if not is_pair(result):
            raise TypeError(f"The function of a scan must return (carry, y), but gave {describe(result)}.")
        _check_carry(carry, result[0])
        return result[0], result[1]

    def run(tensors: list[Tensor]) -> tuple[Carry, Tree]:
        if not steps:
            y = step(init, layout.filled([tensor.new_zeros(tensor.shape[1:]) for tensor in tensors]))[1]
            return init, map_tensor_leaves(lambda tensor: tensor[None][:0], y)
        # `unbind` has the cheaper backward, but a write to its results is refused.
        columns = [
            t.unbind() if t is given else list(map(t.__getitem__, range(steps)))
            for t, given in zip(tensors, inputs, strict=True)
        ]
        carry, ys = init, []
        for index in reversed(range(steps)) if reverse else range(steps):
            carry, y = step(carry, layout.filled([column[index] for column in columns]))
            ys.append(tree.map(_as_tensor, y))
        return carry, tree.stack(ys[::-1] if reverse else ys)

    inputs = tensor_leaves(xs)
    return guarded(run, inputs)


def _as_tensor(leaf: Any) -> Any:
    return torch.tensor(leaf) if isinstance(leaf, (int, float)) else leaf


def _length(xs: Tree, length: int | None) -> int:
    sizes = {} if length is None else {length: f"length is {length}"}
    for path, leaf in tree.leaves_with_path(xs):
        if not isinstance(leaf, Tensor) or not leaf.ndim:
            raise ValueError(
                f"scan runs along axis 0 of the tensors in xs, but found {describe(leaf)} at {place(path)}."
            )
        sizes.setdefault(len(leaf), f"xs has {describe(leaf)} at {place(path)}")
    if len(sizes) != 1 or min(sizes) < 0:
        found = " and ".join(sizes.values()) or "there is neither xs nor length"
        raise ValueError(f"scan needs one number of steps, but {found}.")
    return next(iter(sizes))


def _check_carry(old: Tree, new: Tree) -> None:
    what = "The carry of a scan must stay like init"
    for index, (before, after) in enumerate(zip(tree.leaves(old), leaves_like(old, new, what), strict=True)):
        if isinstance(before, Tensor):
            is_alike = isinstance(after, Tensor) and (after.shape, after.dtype) == (
                before.shape,
                before.dtype,
            )
        else:  # a Python number may become a tensor
            is_alike = not isinstance(after, Tensor) or not after.ndim
        if not is_alike:
            was, became = (
                f"{describe(x)}{f' and {x.dtype}' if isinstance(x, Tensor) else ''}" for x in (before, after)
            )
            raise ValueError(f"{what}: at {place(tree.paths(old)[index])}, {was} became {became}.")
