"""Trees as vectors. Only tensors take part; other leaves are settings, which pass through."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fgrad.tree import core
from fgrad.tree.core import Structure, Tree, describe
from fgrad.tree.display import place
from fgrad.tree.nodes import same_value

T = TypeVar("T")  # a tree


def add(a: T, b: Tree) -> T:
    """Add two trees, tensor by tensor.

    >>> fgrad.tree.add({"w": torch.ones(2)}, {"w": torch.tensor([1.0, 2.0])})
    {'w': tensor([2., 3.])}

    Args:
        a: A tree.
        b: A tree with the same structure and shapes.

    Returns:
        The tree `a + b`.
    """
    return combine(torch.add, [a, b], "add")


def sub(a: T, b: Tree) -> T:
    """Subtract one tree from another, tensor by tensor.

    >>> fgrad.tree.sub({"w": torch.ones(2)}, {"w": torch.tensor([1.0, 2.0])})
    {'w': tensor([ 0., -1.])}

    Args:
        a: A tree.
        b: A tree with the same structure and shapes.

    Returns:
        The tree `a - b`.
    """
    return combine(torch.sub, [a, b], "sub")


def scale(tree: T, factor: complex | Tensor) -> T:
    """Multiply every tensor of a tree by a number.

    >>> fgrad.tree.scale({"w": torch.ones(2), "name": "fc"}, 0.5)
    {'w': tensor([0.5000, 0.5000]), 'name': 'fc'}

    Args:
        tree: A tree.
        factor: A number, or a tensor with no axes.

    Returns:
        A tree like `tree`.
    """
    if not (factor.ndim == 0 if isinstance(factor, Tensor) else isinstance(factor, _NUMBERS)):
        raise ValueError(
            f"scale(tree, factor) takes one number as its factor, but got {describe(factor)}. "
            "For anything else, use fgrad.tree.map."
        )
    return combine(lambda leaf: leaf * factor, [tree], "scale")


def zeros_like(tree: T) -> T:
    """Make a tree of zeros.

    >>> fgrad.tree.zeros_like([torch.ones(2), "relu"])
    [tensor([0., 0.]), 'relu']

    Args:
        tree: A tree.

    Returns:
        A tree like `tree`, with zeros in place of every tensor.
    """
    return combine(torch.zeros_like, [tree], "zeros_like")


def vdot(a: Tree, b: Tree) -> Tensor:
    """Compute the dot product of two trees.

    >>> fgrad.tree.vdot([torch.tensor([1.0, 2.0])], [torch.tensor([3.0, 4.0])])
    tensor(11.)

    Args:
        a: A tree. Complex values in it are conjugated.
        b: A tree with the same structure and shapes.

    Returns:
        The sum of `conj(a) * b` over all tensors, as a scalar tensor in at least float32.
    """
    rows = [row for row in aligned([a, b], "vdot")[0] if isinstance(row[0], Tensor)]
    return _total((_widened(x).conj() * _widened(y)).sum() for x, y in rows)


def norm(tree: Tree) -> Tensor:
    """Compute the Euclidean norm over all tensors of a tree. At zero, its derivatives are zero.

    >>> fgrad.tree.norm({"a": torch.tensor([3.0]), "b": torch.tensor(4.0)})
    tensor(5.)

    Args:
        tree: A tree.

    Returns:
        A scalar tensor, in at least float32.
    """
    tensors = [_widened(leaf) for (leaf,) in aligned([tree], "norm")[0] if isinstance(leaf, Tensor)]
    square = _total((leaf.conj() * leaf).real.sum() for leaf in tensors)
    # The inner `where` keeps sqrt's infinite slope at zero out of the backward pass.
    zero = square == 0
    return torch.where(zero, 0.0, torch.where(zero, 1.0, square).sqrt())


def size(tree: Tree) -> int:
    """Count the values in all tensors of a tree.

    >>> fgrad.tree.size({"weight": torch.ones(2, 3), "bias": torch.ones(2)})
    8

    Args:
        tree: A tree.

    Returns:
        An int.
    """
    return sum(leaf.numel() for leaf in core.leaves(tree) if isinstance(leaf, Tensor))


def allclose(a: Tree, b: Tree, *, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    """Test whether two trees are equal up to rounding.

    >>> fgrad.tree.allclose({"w": torch.ones(2)}, {"w": torch.ones(2) + 1e-7})
    True

    Args:
        a: A tree.
        b: Another tree. Different keys or shapes are errors.
        rtol: The relative tolerance, as in `torch.allclose`.
        atol: The absolute tolerance.
        equal_nan: Whether two NaNs count as equal.

    Returns:
        True if all tensors, arrays and numbers are close, and all other leaves are equal.
    """
    close = True
    for (path, x), y in zip(core.leaves_with_path(a), core.leaves_like(a, b, "allclose"), strict=True):
        if not all(isinstance(leaf, (Tensor, np.ndarray, *_NUMBERS)) for leaf in (x, y)):
            close = close and same_value(x, y)
            continue
        x, y = (leaf if isinstance(leaf, Tensor) else torch.tensor(np.asarray(leaf)) for leaf in (x, y))
        if x.shape != y.shape:
            raise ValueError(f"allclose: {_shapes_differ(x, y, path)}")
        dtype = torch.promote_types(x.dtype, y.dtype)
        close = close and torch.allclose(x.to(dtype), y.to(x.device, dtype), rtol, atol, equal_nan)
    return close


def to(tree: T, device: torch.device | str | int | None = None, dtype: torch.dtype | None = None) -> T:
    """Move the tensors of a tree to a device, or change their precision.

    >>> fgrad.tree.to({"x": torch.ones(1), "label": torch.tensor([3])}, dtype=torch.float64)
    {'x': tensor([1.], dtype=torch.float64), 'label': tensor([3])}

    Args:
        tree: A tree.
        device: The device for every tensor.
        dtype: The dtype for the floating tensors. Complex tensors stay complex.

    Returns:
        A tree like `tree`.
    """
    if isinstance(device, torch.dtype) and dtype is None:  # as Tensor.to takes it
        device, dtype = None, device
    if dtype is not None and not (dtype.is_floating_point or dtype.is_complex):
        raise ValueError(
            f"to: dtype sets the precision of floating leaves, so it cannot be {dtype}. "
            "For other casts, use fgrad.tree.map."
        )

    def move(leaf: Any) -> Any:
        if isinstance(leaf, PackedSequence):  # its batch_sizes must stay on the CPU
            return core.map(lambda x: x if x is leaf.batch_sizes else move(x), leaf)
        if not isinstance(leaf, Tensor):
            return leaf
        if dtype is not None and leaf.is_complex():
            return leaf.to(device=device, dtype=torch.promote_types(dtype, torch.complex64))
        return leaf.to(device=device, dtype=dtype if leaf.is_floating_point() else None)

    moved: T = core.map(move, tree, is_leaf=lambda value: isinstance(value, PackedSequence))
    return moved


def combine(f: Callable[..., Any], trees: Sequence[T], what: str) -> T:
    """`f` of the tensors at each path, with the other leaves as they are."""
    rows, structure = aligned(trees, what)
    return cast(T, structure.unflatten([f(*row) if isinstance(row[0], Tensor) else row[0] for row in rows]))


def aligned(trees: Sequence[Tree], what: str) -> tuple[list[Sequence[Any]], Structure]:
    """A row per path: either tensors of one shape, or other leaves that are all equal."""
    first, structure = core.flatten(trees[0])
    others = [core.leaves_like(trees[0], other, what) for other in trees[1:]]
    rows: list[Sequence[Any]] = list(zip(first, *others, strict=True))
    for position, row in enumerate(rows):
        if not all(isinstance(leaf, Tensor) and leaf.shape == row[0].shape for leaf in row):
            rows[position] = _checked(row, functools.partial(_path_at, trees[0], position), what)
    return rows, structure


_NUMBERS = (int, float, complex, np.number)


def _path_at(tree: Tree, position: int) -> str:
    return core.paths(tree)[position]


def _checked(row: Sequence[Any], path: Callable[[], str], what: str) -> Sequence[Any]:
    if any(isinstance(leaf, np.ndarray) for leaf in row):
        raise TypeError(f"{what}: {place(path())} is a NumPy array. Convert it with torch.as_tensor.")
    tensor = next((leaf for leaf in row if isinstance(leaf, Tensor)), None)
    if tensor is None:
        for leaf in row:
            if not same_value(row[0], leaf):
                raise ValueError(
                    f"{what}: {place(path())} is {row[0]!r} in one tree and {leaf!r} in another. Leaves that "
                    "are not tensors pass through, so they must be equal. To compute with it, use a tensor."
                )
        return row
    # A Python number may meet a scalar tensor, such as the gradient taken with respect to it.
    row = [_scalar_like(leaf, tensor) if isinstance(leaf, _NUMBERS) else leaf for leaf in row]
    for leaf in row:
        if not (isinstance(leaf, Tensor) and leaf.shape == tensor.shape):
            raise ValueError(f"{what}: {_shapes_differ(tensor, leaf, path())}")
    return row


def _scalar_like(number: Any, tensor: Tensor) -> Tensor:
    return torch.tensor(number, dtype=torch.result_type(tensor, number), device=tensor.device)


def _shapes_differ(x: Any, y: Any, path: str) -> str:
    return (
        f"{place(path)} is {describe(x)} in one tree and {describe(y)} in another. "
        "To broadcast, use fgrad.tree.map."
    )


def _widened(leaf: Tensor) -> Tensor:
    return leaf.to(torch.promote_types(leaf.dtype, torch.float32))


def _total(terms: Iterable[Tensor]) -> Tensor:
    first, *others = list(terms) or [torch.zeros(())]
    return sum((term.to(first.device) for term in others), first)
