"""`ExampleGrads`."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from fgrad import _torch
from fgrad._core.arguments import check_count
from fgrad._factors import memory
from fgrad._factors.leaf import add_up, square_norms
from fgrad._factors.projection import Sketch
from fgrad._factors.terms import is_plain, square
from fgrad._torch import devices
from fgrad._torch.devices import without_autocast
from fgrad.per_example import clipping
from fgrad.per_example.blocks import Blocks
from fgrad.per_example.engine import Block
from fgrad.transforms.grad import MarkedCall
from fgrad.tree.core import Tree, describe
from fgrad.tree.display import Shown, Table, counted, place, quoted

P = ParamSpec("P")
T = TypeVar("T")


def _reduction(method: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(method)
    def in_full_precision(*args: P.args, **kwargs: P.kwargs) -> T:
        with without_autocast():
            return method(*args, **kwargs)

    return _torch.entry_point(in_full_precision)


class ExampleGrads(Shown):
    """The gradients of B examples, as :func:`per_example_grad` returns them.

    The methods compute norms, products and sums, where possible without building each gradient. All their
    results can be differentiated, by `fgrad.grad` or `backward()`, and the derivatives are finite at a zero
    gradient. Print the object to see how each parameter was handled.

    >>> def loss(params, x):
    ...     return (x @ params["w"]).sum()
    >>> each = fgrad.per_example_grad(loss)({"w": torch.ones(2, 1)}, torch.tensor([[3.0, 4.0], [0.0, 2.0]]))
    >>> each.loss, each.norm(), each.routes
    (tensor([7., 2.]), tensor([5., 2.]), {'w': 'factored'})
    >>> each.dot({"w": torch.ones(2, 1)})
    tensor([7., 2.])
    >>> each.gram()
    tensor([[25.,  8.],
            [ 8.,  4.]])
    >>> each.clipped_sum(1.0)["w"].T
    tensor([[0.6000, 1.8000]])

    Note:
        Half precision accumulates in float32. Trees have the dtypes of `params`, and numbers per example are
        at least float32. Later changes to the batch or the parameters do not affect the object.
    """

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks

    def __len__(self) -> int:
        return self._blocks.size

    def _count(self, what: str) -> int:
        if not len(self):
            raise ValueError(
                f"There is no {what} of no examples. Use sum(), and divide by the expected size."
            )
        return len(self)

    @property
    def loss(self) -> Tensor:
        """Each example's loss, of shape `(B,)`.

        >>> x = torch.tensor([[3.0, 4.0], [0.0, 2.0]])
        >>> fgrad.per_example_grad(lambda w, x: x[0] @ w)(torch.ones(2), x).loss
        tensor([7., 2.])
        """
        with without_autocast():
            return self._blocks.loss()

    @property
    def routes(self) -> dict[str, str]:
        """A dict of each leaf's route, which is "factored", "dense", "loop" or "unused".

        Print the `ExampleGrads` to see why. :doc:`/docs/explanation/per-example-gradients` explains the
        routes.

        >>> def loss(params, x):
        ...     return (x @ params["w"] * params["gain"]).sum()
        >>> params = {"w": torch.ones(2, 1), "gain": torch.ones(1)}
        >>> fgrad.per_example_grad(loss)(params, torch.eye(2)).routes
        {'gain': 'dense', 'w': 'factored'}
        """
        return {
            path: route.name for path, route in zip(self._blocks.paths, self._blocks.routes(), strict=True)
        }

    @_reduction
    def dense(self) -> Tree:
        """Build the gradients themselves. They take B times the memory of `params`.

        >>> x = torch.tensor([[3.0, 4.0], [0.0, 2.0]])
        >>> fgrad.per_example_grad(lambda w, x: x[0] @ w)(torch.ones(2), x).dense()
        tensor([[3., 4.],
                [0., 2.]])

        Returns:
            A tree like `params`, with a leading axis B on each tensor.

        Raises:
            MemoryError: If the result cannot fit in memory. Nothing has been allocated then.
        """
        specs = self._blocks.specs
        needed: collections.Counter[torch.device] = collections.Counter()
        for spec in specs:
            needed[spec.device] += len(self) * spec.count * spec.dtype.itemsize
        for device, size in needed.items():
            remedy = (
                "norm(), dot(), gram(), sum(), var(), clipped_sum() and project() need no dense gradients."
            )
            memory.require(size, device, f"dense() for {counted(len(self), 'example')}", remedy)

        results: list[Any] = [None] * len(specs)
        for examples, block in self._blocks:
            for index, leaf in enumerate(block.leaves):
                results[index] = leaf.put(results[index], examples, len(self))
        return self._blocks.params.like_marked(results)

    @_reduction
    def norm(self, *, per_leaf: bool = False) -> Any:
        """Compute the Euclidean norm of each example's gradient.

        >>> x = torch.tensor([[3.0, 4.0], [0.0, 2.0]])
        >>> fgrad.per_example_grad(lambda w, x: x[0] @ w)(torch.ones(2), x).norm()
        tensor([5., 2.])

        Args:
            per_leaf: Whether to take a norm for each leaf, instead of one over all leaves.

        Returns:
            A tensor `(B,)`, or with `per_leaf` a tree of such tensors.
        """
        if not per_leaf:
            return torch.cat([_root(_square_norms(block)) for _, block in self._blocks])
        squares = [square_norms(block.leaves) for _, block in self._blocks]
        return self._blocks.params.like_marked(
            [_root(torch.cat(column)) for column in zip(*squares, strict=True)]
        )

    @_reduction
    def dot(self, v: Tree | ExampleGrads) -> Tensor:
        """Compute the dot product of each example's gradient with one or more vectors.

        >>> x = torch.tensor([[3.0, 4.0], [0.0, 2.0]])
        >>> fgrad.per_example_grad(lambda w, x: x[0] @ w)(torch.ones(2), x).dot(torch.tensor([1.0, -1.0]))
        tensor([-1., -2.])

        Args:
            v: A tree like `params`, a stack of Q such trees, or the `ExampleGrads` of Q examples.

        Returns:
            A tensor `(B,)` for one tree, and `(B, Q)` otherwise. Complex gradients are conjugated, and `v` is
            not.
        """
        if isinstance(v, ExampleGrads):
            order = self._match(v)
            return torch.cat(
                [
                    torch.cat([_cross(block, queries, order) for _, queries in v._blocks], 1)
                    for _, block in self._blocks
                ]
            )
        vectors, is_stack = stacked_like(self._blocks.params, v, "dot")
        products = torch.cat(
            [
                _total(
                    [leaf.dot(vector) for leaf, vector in zip(block.leaves, vectors, strict=True)], block, 1
                )
                for _, block in self._blocks
            ]
        )
        return products if is_stack else products[:, 0]

    def gram(self) -> Tensor:
        """Compute the dot products of all pairs of gradients.

        >>> x = torch.tensor([[3.0, 4.0], [0.0, 2.0]])
        >>> fgrad.per_example_grad(lambda w, x: x[0] @ w)(torch.ones(2), x).gram()
        tensor([[25.,  8.],
                [ 8.,  4.]])

        Returns:
            A tensor `(B, B)`.
        """
        return self.dot(self)

    @_reduction
    def sum(self, weights: Tensor | Sequence[float] | None = None) -> Tree:
        """Add up the gradients.

        >>> x = torch.tensor([[3.0, 4.0], [0.0, 2.0]])
        >>> fgrad.per_example_grad(lambda w, x: x[0] @ w)(torch.ones(2), x).sum([1.0, 10.0])
        tensor([ 3., 24.])

        Args:
            weights: B numbers by which to multiply the gradients first.

        Returns:
            A tree like `params`. It is zero for an empty batch.
        """
        if not isinstance(weights, Tensor):
            weights = _as_vector([1] * len(self) if weights is None else weights)
        if weights.shape != (len(self),):
            raise ValueError(
                f"weights needs one entry per example, shape ({len(self)},), but it is {describe(weights)}."
            )
        if weights.is_complex() and not all(spec.dtype.is_complex for spec in self._blocks.specs):
            raise TypeError(
                "weights is complex, but some parameters are real. Sum with its two parts in turn."
            )

        def sums(examples: slice, block: Block) -> list[Tensor]:
            # Moved once, since a copy to a GPU waits.
            own = devices.delivered(weights[examples], block.loss.device)
            return [leaf.weighted_sum(own) for leaf in block.leaves]

        return self._added_up(sums)

    def mean(self) -> Tree:
        """Average the gradients. The batch must not be empty.

        >>> x = torch.tensor([[3.0, 4.0], [0.0, 2.0]])
        >>> fgrad.per_example_grad(lambda w, x: x[0] @ w)(torch.ones(2), x).mean()
        tensor([1.5000, 3.0000])

        Returns:
            A tree like `params`.
        """
        return self.sum(torch.full((len(self),), 1 / self._count("mean"), dtype=torch.float64, device="cpu"))

    @_reduction
    def var(self) -> Tree:
        """Compute the variance of each entry over the examples. It divides by B, not by B - 1.

        >>> x = torch.tensor([[3.0, 4.0], [0.0, 2.0]])
        >>> fgrad.per_example_grad(lambda w, x: x[0] @ w)(torch.ones(2), x).var()
        tensor([2.2500, 1.0000])

        Returns:
            A tree like `params`.
        """
        count = self._count("variance")
        moments: list[tuple[Tensor, Tensor]] = []
        for examples, block in self._blocks:
            new = [leaf.moments() for leaf in block.leaves]
            moments = (
                [_pooled(*pair, examples) for pair in zip(moments, new, strict=True)] if moments else new
            )
        specs = self._blocks.specs
        variances = [
            (spread / count).to(o.dtype.to_real()) for (_, spread), o in zip(moments, specs, strict=True)
        ]
        return self._blocks.params.like_marked(variances)

    @_reduction
    def clipped_sum(
        self,
        max_norm: float | Tensor | Tree,
        *,
        per_leaf: bool = False,
        mask: Tensor | Sequence[bool] | None = None,
    ) -> Tree:
        """Scale each gradient down to a norm of at most `max_norm`, and add them up, as in DP-SGD.

        >>> x = torch.tensor([[3.0, 4.0], [0.0, 2.0]])
        >>> fgrad.per_example_grad(lambda w, x: x[0] @ w)(torch.ones(2), x).clipped_sum(2.5)
        tensor([1.5000, 4.0000])
        >>> params = {"a": torch.ones(()), "b": torch.ones(())}
        >>> each = fgrad.per_example_grad(lambda p, x: x[0, 0] * p["a"] + x[0, 1] * p["b"])(params, x)
        >>> each.clipped_sum({"a": 1.0, ...: 3.0}, mask=[True, False])
        {'a': tensor(1.), 'b': tensor(3.)}

        Args:
            max_norm: One bound for the whole gradient, a tree like `params` with a bound for each leaf, or a
                dict of filter to bound. The leaves of one filter are clipped together. A leaf belongs to the
                first filter that selects it, and the key `...` takes the rest.
            per_leaf: Whether to clip each leaf to its bound separately.
            mask: B booleans. An example marked false adds nothing, even if its gradient is NaN or infinite.
                To differentiate the sum, the loss must still be finite on such examples.

        Returns:
            A tree like `params`. One example changes it by at most the root of the sum of the squared bounds.
        """
        groups = clipping.groups(self._blocks.params, max_norm, per_leaf)
        kept = None if mask is None else clipping.checked_mask(mask, len(self))

        def sums(examples: slice, block: Block) -> list[Tensor]:
            leaves = block.leaves if kept is None else [leaf.where(kept[examples]) for leaf in block.leaves]
            squares = square_norms(leaves)
            found: dict[int, Tensor] = {}
            for bound, members in groups:
                scales = clipping.scales(_root(_total([squares[n] for n in members], block)), bound)
                scales = devices.delivered(scales, block.loss.device)
                found |= {n: leaves[n].weighted_sum(scales) for n in members}
            return [found[n] for n in range(len(leaves))]

        return self._added_up(sums)

    @_reduction
    def project(self, dim: int, key: Tensor) -> Tensor:
        """Project each gradient to `dim` random features that keep dot products in expectation.

        The projection is a TensorSketch. It depends only on `key`, `dim`, and the names and shapes of the
        leaves, so the results of different batches can be compared.

        >>> each = fgrad.per_example_grad(lambda w, x: x[0] @ w)(torch.ones(100), torch.ones(2, 100))
        >>> each.project(16, fgrad.random.key(0)).shape
        torch.Size([2, 16])

        Args:
            dim: The number of features.
            key: A random key.

        Returns:
            A tensor `(B, dim)`.
        """
        check_count("dim", dim)
        blocks = self._blocks
        sketches = [
            Sketch(key, path, spec, dim) for path, spec in zip(blocks.paths, blocks.specs, strict=True)
        ]
        return torch.cat(
            [
                _total(
                    [sketch(leaf) for sketch, leaf in zip(sketches, block.leaves, strict=True)], block, dim
                )
                for _, block in blocks
            ]
        )

    def _table(self) -> Table:
        blocks = self._blocks
        passes = sum(block.passes for block in blocks.summaries())
        title = f"ExampleGrads of {counted(len(self), 'example')}" + (
            f", in {passes} passes" if passes > 1 else ""
        )
        rows = [
            (path or "(root)", str(spec.shape), *route)
            for path, spec, route in zip(blocks.paths, blocks.specs, blocks.routes(), strict=True)
        ]
        rows = [rows[n] for n in blocks.params.stored_order()]
        counts = collections.Counter(route for _, _, route, _ in rows)
        footer = ", ".join(f"{count:,} {route}" for route, count in counts.items()) if len(rows) > 20 else ""
        return Table(title, ("name", "shape", "route", "why"), rows, footer)

    def _added_up(self, of_block: Callable[[slice, Block], list[Tensor]]) -> Tree:
        totals: list[Tensor] = []
        for examples, block in self._blocks:
            sums = of_block(examples, block)
            totals = [total + new for total, new in zip(totals, sums, strict=True)] if totals else sums
        specs = self._blocks.specs
        return self._blocks.params.like_marked([t.to(o.dtype) for t, o in zip(totals, specs, strict=True)])

    def _match(self, other: ExampleGrads) -> list[int]:
        """For each of our leaves, its place in `other`."""
        ours, theirs = (dict(zip(g._blocks.paths, g._blocks.specs, strict=True)) for g in (self, other))
        differing = [
            p
            for p in {**ours, **theirs}
            if p not in ours or p not in theirs or ours[p].shape != theirs[p].shape
        ]
        if differing:
            raise ValueError(
                f"The two ExampleGrads differ in the names or shapes of {quoted(differing)}. "
                "Compute both for the same parameters."
            )
        places = {path: index for index, path in enumerate(other._blocks.paths)}
        is_same_order = self._blocks.paths == other._blocks.paths
        return (
            list(range(len(self._blocks.paths)))
            if is_same_order
            else [places[path] for path in self._blocks.paths]
        )


def stacked_like(params: MarkedCall, v: Tree, user: str) -> tuple[list[Tensor], bool]:
    """Each leaf of `v` with a leading axis Q, and whether it came with one."""
    vectors = params.marked_in(v, f"{user} needs a tree like the parameters")
    leading: tuple[int, ...] | None = None
    for index, (vector, like) in enumerate(zip(vectors, params.marked, strict=True)):
        if leading is None and isinstance(vector, Tensor):
            leading = tuple(vector.shape[:1]) if vector.ndim == like.ndim + 1 else ()
        if not isinstance(vector, Tensor) or vector.shape != (*(leading or ()), *like.shape):
            raise ValueError(
                f"{user} got {describe(vector)} at {place(params.paths()[index])}, where the parameter has "
                f"shape {tuple(like.shape)}. Pass a tree like the parameters, or a stack of them from "
                "fgrad.tree.stack."
            )
    return (vectors, True) if leading else ([vector[None] for vector in vectors], False)


def _total(parts: Sequence[Tensor], block: Block, *shape: int) -> Tensor:
    """The sum over the leaves, which may lie on several devices, or be none."""
    if not parts:
        return block.loss.new_zeros(len(block.loss), *shape)
    device = parts[0].device
    parts = [part if part.device == device else part.to(device) for part in parts]
    # For small parts, one call is faster than many.
    return torch.stack(parts).sum(0) if parts[0].numel() <= 2**12 else add_up(parts)


def _square_norms(block: Block) -> Tensor:
    return _total(square_norms(block.leaves), block)


def _cross(block: Block, queries: Block, order: Sequence[int]) -> Tensor:
    pairs = zip(block.leaves, order, strict=True)
    return _total([leaf.cross(queries.leaves[index]) for leaf, index in pairs], block, len(queries.loss))


def _root(squares: Tensor) -> Tensor:
    """The square root, with a derivative of zero at zero."""
    if is_plain(squares):
        return squares.sqrt()
    is_zero = squares == 0
    return torch.where(is_zero, 0, torch.where(is_zero, 1, squares).sqrt())


def _pooled(old: tuple[Tensor, Tensor], new: tuple[Tensor, Tensor], examples: slice) -> tuple[Tensor, Tensor]:
    """The mean and spread of the examples before `examples`, joined with theirs, without cancellation."""
    share = (examples.stop - examples.start) / examples.stop
    shift = new[0] - old[0]
    return old[0] + shift * share, old[1] + new[1] + square(shift) * (examples.start * share)


def _as_vector(numbers: Sequence[Any]) -> Tensor:
    entries = numbers if isinstance(numbers, (list, tuple)) else ()
    first = next((number for number in entries if isinstance(number, Tensor)), None)
    if first is None:
        return torch.tensor(numbers, dtype=torch.float64, device="cpu")
    # `torch.tensor` would cut their derivatives off.
    dtype = torch.float64 if devices.has_float64(first.device) else torch.float32
    constant = functools.partial(torch.tensor, dtype=dtype, device=first.device)
    return torch.stack([number if isinstance(number, Tensor) else constant(number) for number in numbers])
