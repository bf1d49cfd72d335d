"""`per_example_grad`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar, overload

from fgrad._batching.batch import Axes
from fgrad._core.arguments import check_callable, check_count, transformed
from fgrad.per_example.blocks import Blocks
from fgrad.per_example.engine import GradientPass
from fgrad.per_example.example_grads import ExampleGrads
from fgrad.per_example.examples import Examples
from fgrad.transforms.grad import MarkedCall
from fgrad.tree.core import Tree

P = ParamSpec("P")
X = TypeVar("X")  # the parameters
A = TypeVar("A")  # aux


@overload
def per_example_grad(
    loss: Callable[Concatenate[X, P], Any],
    *,
    in_axes: Axes = 0,
    chunk_size: int | None = None,
    has_aux: Literal[False] = False,
) -> Callable[Concatenate[X, P], ExampleGrads]: ...
@overload
def per_example_grad(
    loss: Callable[Concatenate[X, P], tuple[Any, A]],
    *,
    in_axes: Axes = 0,
    chunk_size: int | None = None,
    has_aux: Literal[True],
) -> Callable[Concatenate[X, P], tuple[ExampleGrads, A]]: ...
def per_example_grad(
    loss: Callable[..., Any], *, in_axes: Axes = 0, chunk_size: int | None = None, has_aux: bool = False
) -> Callable[..., Any]:
    """The function of `(params, *batch)` that gives one gradient for each example, as `ExampleGrads`.

    Example `i`'s gradient is that of `loss(params, *batch[i:i+1])`, so an ordinary batch loss serves.
    `in_axes` gives each batch argument's example axis, or None for what all examples share. With
    `chunk_size`, each reduction recomputes the gradients, that many at a time. With `has_aux`, `loss` returns
    `(loss, aux)`, and the result is `(gradients, aux)` with a new leading axis on each tensor of `aux`.

    >>> def loss(params, x):
    ...     return (x @ params["w"]).square().mean()
    >>> each = fgrad.per_example_grad(loss)({"w": torch.ones(2)}, torch.eye(2))
    >>> each.dense()
    {'w': tensor([[2., 0.],
            [0., 2.]])}
    """
    check_callable(loss)
    check_count("chunk_size", chunk_size)

    @transformed(loss)
    def gradients(params: Tree, *batch: Any, **keywords: Any) -> Any:
        if keywords:
            raise TypeError(
                f"Pass the batch by position, so that in_axes can cover it, not as {', '.join(keywords)}=. "
                "Fix settings of the loss with functools.partial."
            )
        gradient_pass = GradientPass(loss, MarkedCall((params,), {}), has_aux)
        blocks = Blocks(
            gradient_pass, Examples(batch, in_axes, may_be_empty=True, splits_graphs=True), chunk_size
        )
        return (ExampleGrads(blocks), blocks.aux()) if has_aux else ExampleGrads(blocks)

    return gradients
