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
    """Make a function that computes one gradient for each example of a batch.

    Example `i`'s gradient is that of the loss on a batch that holds only this example, such as
    `loss(params, x[i:i+1], y[i:i+1])`. So the loss that you train with serves. See
    :doc:`/docs/how-to/per-example-gradients`.

    >>> def loss(params, x):
    ...     return (x @ params["w"]).square().mean()
    >>> each = fgrad.per_example_grad(loss)({"w": torch.ones(2)}, torch.eye(2))
    >>> each.dense()
    {'w': tensor([[2., 0.],
            [0., 2.]])}

    Args:
        loss: A function `loss(params, *batch)` that returns a scalar.
        in_axes: The example axis of the batch arguments, as one int or one for each. None marks what all
            examples share. It does not cover `params`.
        chunk_size: If given, only the inputs are kept, and each method of the result recomputes the
            gradients, this many at a time. That raises :class:`ChangedError` if a tensor that `loss` closes
            over has been changed in place.
        has_aux: Whether `loss` returns `(loss, aux)`.

    Returns:
        A function of `(params, *batch)` that returns an :class:`ExampleGrads`. With `has_aux` it returns
        `(gradients, aux)`, with a new leading axis B on each tensor of `aux`.

    Notes:
        **Batch arguments** are trees, in which NumPy arrays become tensors. A list without tensors, a tuple
        of strings and a nested tensor have one entry for each example. Any other value goes whole to every
        example. If it seems to hold all examples, as a pandas column does, that is an error. Convert it, or
        give it None in `in_axes`.

        **An empty batch** has sums of zero, and no mean or variance. To find the shapes of `aux`, the loss
        then runs on one example of zeros.

        **Squeezing.** A `squeeze()` that makes the loss fail by dropping the example axis keeps that axis
        instead.

        **Graphs.** A torch_geometric `Batch`, or a list of `Data`, has one example for each graph. Eight or
        more graphs of up to about 16,000 numbers each run as one batch, and the result is compared with the
        loop on a sample of them. A size such as `x.size(0)` may go into shapes, and into Python code whose
        answer is the same for every graph. The loop runs instead, with a warning, if:

        - an operation may mix graphs, as batch norm in train mode and `to_dense_batch` do;
        - Python reads a graph's values, or computes with a size that differs between graphs;
        - a parameter is used outside linear layers, embeddings, norms and arithmetic.

        Graphs also take the loop for random draws, in half precision and inside other transforms.

        **Routes.** Besides elementwise use, a parameter is "dense" if it is reshaped, reparametrized, written
        in place or hooked. So is every parameter if the loss calls `autograd.grad`, and that of a norm with
        batch or layer statistics if the result is differentiated again. A transpose, a copy, a slice of rows
        and a penalty on the parameters alone leave it "factored". The notes of :func:`vmap` say what other
        code costs.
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
