"""`jacfwd`, `jacrev`, `hessian` and `hvp`."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import torch
from torch import Tensor

from fgrad import tree
from fgrad._batching.batch import Batch
from fgrad._batching.driver import map_over
from fgrad._core.arguments import check_callable, check_count, transformed
from fgrad._core.output import muted
from fgrad._core.trees import floating_leaves, has_gradient, map_tensor_leaves
from fgrad._objects.generators import Draws
from fgrad.transforms.grad import Argnums, MarkedCall, grad
from fgrad.transforms.linear import flat_function, jvp, linearized, pull_back, push_forward
from fgrad.transforms.vmap import warn_of_loop
from fgrad.tree.core import Tree, describe
from fgrad.tree.display import place
from fgrad.tree.filters import FilterLike

P = ParamSpec("P")


def jacrev(
    f: Callable[P, Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    wrt: FilterLike | None = None,
    chunk_size: int | None = None,
) -> Callable[P, Any]:
    """Make a function that computes the Jacobian of `f` in reverse mode. It is best for few outputs.

    >>> fgrad.jacrev(torch.square)(torch.tensor([1.0, 2.0]))
    tensor([[2., 0.],
            [0., 4.]])

    Args:
        f: A function that returns a tree of tensors.
        argnums: The position of the argument to differentiate, or a tuple of positions.
        has_aux: Whether `f` returns `(output, aux)`.
        wrt: A filter. Only that part of the argument is differentiated.
        chunk_size: The most rows to compute at once, to save memory.

    Returns:
        A function with the arguments of `f`. It returns a tree like the output, with a tree like the argument
        in place of each tensor. A block has the shape `(*output shape, *input shape)`. With `has_aux` it
        returns `(jacobian, aux)`.

    Note:
        All entries belong to one run of `f`, with one set of draws from NumPy or `random`.
    """
    check_callable(f)
    check_count("chunk_size", chunk_size)

    @transformed(f)
    def jacobian(*args: P.args, **kwargs: P.kwargs) -> Any:
        call = MarkedCall(args, kwargs, argnums, wrt)
        output, aux, pull = pull_back(flat_function(f, call, has_aux), call.marked, call.others)
        outputs = floating_leaves(output)
        _require_real(outputs, "jacrev needs a real output", "jacfwd")
        rows = _over_basis(pull, outputs, chunk_size)
        by_output = zip(*(stack.split([tensor.numel() for tensor in outputs]) for stack in rows), strict=True)
        result = _assembled(output, call, list(by_output) or [[] for _ in outputs])
        return (result, aux) if has_aux else result

    return jacobian


def jacfwd(
    f: Callable[P, Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    wrt: FilterLike | None = None,
    chunk_size: int | None = None,
) -> Callable[P, Any]:
    """Make a function that computes the Jacobian of `f` in forward mode. It is best for few inputs.

    >>> fgrad.jacfwd(lambda x: x * torch.arange(3.0))(torch.tensor(5.0))
    tensor([0., 1., 2.])

    Args:
        f: A function that returns a tree of tensors.
        argnums: The position of the argument to differentiate, or a tuple of positions.
        has_aux: Whether `f` returns `(output, aux)`.
        wrt: A filter. Only that part of the argument is differentiated.
        chunk_size: The most columns to compute at once, to save memory.

    Returns:
        A function with the same results as that of :func:`jacrev`.
    """
    check_callable(f)
    check_count("chunk_size", chunk_size)

    @transformed(f)
    def jacobian(*args: P.args, **kwargs: P.kwargs) -> Any:
        call = MarkedCall(args, kwargs, argnums, wrt)
        _require_real(call.marked, "jacfwd needs real arguments", "jacrev")
        function = flat_function(f, call, has_aux)
        passes = 0

        def push(unit: Sequence[Tensor]) -> Any:
            nonlocal passes
            with muted() if passes else contextlib.nullcontext():
                found = push_forward(function, call.marked, call.others, unit)
            passes += 1
            return found

        draws = Draws([f, args, kwargs])
        at_first = draws.generators()
        stacks = _over_basis(push, call.marked, chunk_size, may_share_draws=True)
        output, aux = map_tensor_leaves(lambda stack: stack[0], stacks[:2])
        columns = stacks[2]
        with muted():
            if passes > 1 and draws.may_have_drawn(at_first) and draws.attempt(lambda: push(call.marked))[1]:
                # Each chunk, or each turn of the loop, had draws of its own. This way `f` runs once.
                at_first.rewind()
                output, aux, linear = linearized(function, call.marked, call.others)
                columns = _over_basis(linear, call.marked, chunk_size, may_share_draws=True)
        sizes = [tensor.numel() for tensor in call.marked]
        result = _assembled(output, call, [stack.movedim(0, -1).split(sizes, -1) for stack in columns])
        return (result, aux) if has_aux else result

    return jacobian


def hessian(
    f: Callable[P, Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    wrt: FilterLike | None = None,
    chunk_size: int | None = None,
) -> Callable[P, Any]:
    """Make a function that computes all second derivatives of `f`.

    >>> fgrad.hessian(lambda p: p["a"] ** 2 * p["b"])({"a": torch.tensor(3.0), "b": torch.tensor(1.0)})
    {'a': {'a': tensor(2.), 'b': tensor(6.)}, 'b': {'a': tensor(6.), 'b': tensor(0.)}}

    Args:
        f: The function, which usually returns a scalar.
        argnums: The position of the argument to differentiate, or a tuple of positions.
        has_aux: Whether `f` returns `(output, aux)`.
        wrt: A filter. Only that part of the argument is differentiated.
        chunk_size: The most rows to compute at once, to save memory.

    Returns:
        A function with the arguments of `f`. It returns a tree of trees, in which the block `["a"]["b"]` has
        the shape `(*a.shape, *b.shape)` for a scalar `f`. With `has_aux` it returns `(hessian, aux)`.

    Notes:
        The following holds for every derivative of higher order or in forward mode.

        - Attention, recurrent layers, and layer, instance, batch and weight norm run as plain operations,
          because torch's fused kernels lack these derivatives or give wrong ones.
        - `EmbeddingBag`, CTC and the multi-margin losses have only first derivatives in reverse mode, as in
          torch.
        - An operator from `torch.library` gets them from its registered backward. If that has no derivative,
          as for torchvision's `roi_align` and `deform_conv2d`, they are an error.
        - For an `autograd.Function`, torch treats the intermediate values that forward saves as constants,
          which gives wrong second derivatives. fgrad runs forward and backward again under autograd and gives
          the true ones, even through `detach`, `.data` and `no_grad`.
        - That fails, with an error that names the Function, under `once_differentiable`. It also fails if the
          slope comes from NumPy, `.item()`, another kernel, an output whose gradient backward ignores, or
          both the input and a random draw. To find this out, a Function that hands values to Python or NumPy
          runs a third time, with values that are off by about 1%, or by 0.01 near zero.
    """
    # Reverse mode twice: more of torch's operations have that than have forward mode.
    return jacrev(jacrev(f, argnums, has_aux, wrt=wrt), argnums, has_aux, wrt=wrt, chunk_size=chunk_size)


def hvp(f: Callable[..., Any], primals: Sequence[Tree], tangents: Sequence[Tree]) -> Tree:
    """Multiply the Hessian of `f` by a vector, without building the Hessian.

    >>> fgrad.hvp(lambda x: (x**3).sum(), (torch.tensor([1.0, 2.0]),), (torch.ones(2),))
    tensor([ 6., 12.])

    Args:
        f: A function that returns a scalar.
        primals: A tuple of the arguments of `f`.
        tangents: The vector, as a tuple like `primals`.

    Returns:
        A tree like the one primal, or a tuple of such trees if there are several.
    """
    is_single = not isinstance(primals, (tuple, list)) or len(primals) == 1
    return jvp(grad(f, 0 if is_single else range(len(primals))), primals, tangents)[1]


def _over_basis(
    linear: Callable[[list[Tensor]], Any],
    like: Sequence[Tensor],
    chunk_size: int | None,
    *,
    may_share_draws: bool = False,
) -> Any:
    """`linear` of each unit vector, stacked. The vectors are made inside the map, so a chunk at a time."""
    ends = [0, *itertools.accumulate(tensor.numel() for tensor in like)]
    if not ends[-1]:
        raise ValueError("The Jacobian is empty: the function needs a floating-point input and output.")

    def of_unit(index: Tensor) -> Any:
        unit = [
            (torch.arange(start, end, device=t.device) == index.to(t.device)).to(t.dtype).reshape(t.shape)
            for t, start, end in zip(like, ends, ends[1:], strict=False)
        ]
        return linear(unit)

    indices = Batch((torch.arange(ends[-1], device=like[0].device),), 0)
    stacks, loop_reason = map_over(of_unit, indices, chunk_size, may_share_draws=may_share_draws)
    warn_of_loop(loop_reason)
    return stacks


def _assembled(output: Tree, call: MarkedCall, blocks: Sequence[Sequence[Tensor]]) -> Tree:
    """`blocks[o][i]` is for floating output o and marked tensor i."""
    remaining = iter(blocks)

    def of_leaf(path: str, leaf: Any) -> Tree:
        if has_gradient(leaf):
            pairs = zip(next(remaining), call.marked, strict=True)
            return call.like_marked([block.reshape((*leaf.shape, *tensor.shape)) for block, tensor in pairs])
        if isinstance(leaf, (Tensor, float)):
            raise TypeError(
                f"The output at {place(path)}, {describe(leaf)}, has no derivative: it is not a "
                "floating-point tensor. Return it as aux, with has_aux=True."
            )
        return leaf

    return tree.map_with_path(of_leaf, output)


def _require_real(tensors: Sequence[Tensor], what: str, other: str) -> None:
    if any(tensor.is_complex() for tensor in tensors):
        raise TypeError(f"{what}. Use torch.view_as_real, or {other} if the other side is real.")
