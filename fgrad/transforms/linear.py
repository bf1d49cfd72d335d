"""`vjp`, `jvp` and `linearize`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, TypeVarTuple, overload

import torch
from torch import Tensor

from fgrad import _torch, tree
from fgrad._core.arguments import check_callable
from fgrad._core.driver import guarded
from fgrad._core.output import Held
from fgrad._core.plan import UNFUSED
from fgrad._core.results import split_aux
from fgrad._core.trees import Layout, floating_leaves, has_gradient, map_tensor_leaves
from fgrad._core.watcher import is_differentiated
from fgrad._torch import forward, messages
from fgrad.transforms.grad import MarkedCall, as_tangent
from fgrad.transforms.reverse import Reverse, gradients, record, separate
from fgrad.tree.core import Tree, describe, leaves_like

T = TypeVar("T")
A = TypeVar("A")  # aux
Xs = TypeVarTuple("Xs")  # the primals
# Stand-ins for the marked tensors and the others -> (output, aux)
Flat = Callable[[list[Tensor]], tuple[Tree, Tree]]
# A vector for each floating tensor of the output -> one for each marked tensor
Pull = Callable[[Sequence[Tensor]], list[Tensor]]


@overload
def vjp(f: Callable[[*Xs], T], *primals: *Xs) -> tuple[T, Callable[[T], tuple[*Xs]]]: ...
@overload
def vjp(
    f: Callable[[*Xs], tuple[T, A]], *primals: *Xs, has_aux: Literal[True]
) -> tuple[T, Callable[[T], tuple[*Xs]], A]: ...
@overload
def vjp(f: Callable[..., Any], *primals: Tree, has_aux: bool = False) -> tuple[Any, ...]: ...
@_torch.entry_point  # type: ignore[misc]  # mypy cannot match `*Xs` with `Tree`
def vjp(f: Callable[..., Any], *primals: Tree, has_aux: bool = False) -> tuple[Any, ...]:
    """Evaluate `f`, and get a function for its backward pass.

    >>> output, pullback = fgrad.vjp(torch.mul, torch.tensor([1.0, 2.0]), torch.tensor(3.0))
    >>> pullback(torch.ones(2))
    (tensor([3., 3.]), tensor(3.))

    Args:
        f: The function.
        *primals: The arguments of `f`.
        has_aux: Whether `f` returns `(output, aux)`.

    Returns:
        `(output, pullback)`. `pullback(cotangent)` takes a tree like the output and returns a tuple with a
        tree for each primal. It can be called many times. With `has_aux`, `aux` comes third.
    """
    call = _all_marked(f, primals)
    output, aux, pull = pull_back(flat_function(f, call, has_aux), call.marked, call.others)

    @_torch.entry_point
    def pullback(cotangent: Tree) -> tuple[Tree, ...]:
        what = "The cotangent must be like the output"
        pairs = enumerate(zip(leaves_like(output, cotangent, what), tree.leaves(output), strict=True))
        vectors = [
            as_tangent(v, like, what, functools.partial(_path, output, n))
            for n, (v, like) in pairs
            if has_gradient(like)
        ]
        result: tuple[Tree, ...] = call.like_marked(pull(vectors))
        return result

    return (output, pullback, aux) if has_aux else (output, pullback)


@overload
def jvp(
    f: Callable[..., T], primals: Sequence[Tree], tangents: Sequence[Tree], has_aux: Literal[False] = False
) -> tuple[T, T]: ...
@overload
def jvp(
    f: Callable[..., tuple[T, A]], primals: Sequence[Tree], tangents: Sequence[Tree], has_aux: Literal[True]
) -> tuple[T, T, A]: ...
@overload
def jvp(
    f: Callable[..., Any], primals: Sequence[Tree], tangents: Sequence[Tree], has_aux: bool
) -> tuple[Any, ...]: ...
@_torch.entry_point
def jvp(
    f: Callable[..., Any], primals: Sequence[Tree], tangents: Sequence[Tree], has_aux: bool = False
) -> tuple[Any, ...]:
    """Evaluate `f` and its derivative in one direction, in forward mode.

    >>> fgrad.jvp(lambda x: x**3, (torch.tensor(2.0),), (torch.tensor(1.0),))
    (tensor(8.), tensor(12.))

    Args:
        f: The function.
        primals: A tuple of the arguments of `f`.
        tangents: The direction, as a tuple like `primals`.
        has_aux: Whether `f` returns `(output, aux)`.

    Returns:
        `(output, tangent)`, where `tangent` is a tree like `output`. With `has_aux`, `aux` comes third.

    Note:
        Where torch's forward mode is missing or wrong, as for `logdet` and `solve`, `jvp` uses reverse mode
        twice. The limits in the notes of :func:`hessian` hold here too. If a tangent of an
        `autograd.Function` is differentiated again, it comes from the Function's `backward`, even if it has a
        `jvp`.
    """
    for name, given in (("primals", primals), ("tangents", tangents)):
        if not isinstance(given, (tuple, list)):
            raise TypeError(
                f"{name} must be a tuple with an entry for each argument, but is {describe(given)}. "
                "Write (x,) for one."
            )
    call = _all_marked(f, primals)
    vectors = call.tangents(tuple(tangents), "The tangents must be like the primals")
    output, aux, pushed = push_forward(flat_function(f, call, has_aux), call.marked, call.others, vectors)
    return (
        (output, Layout(output).of_vectors(pushed), aux)
        if has_aux
        else (output, Layout(output).of_vectors(pushed))
    )


@overload
def linearize(f: Callable[[*Xs], T], *primals: *Xs) -> tuple[T, Callable[[*Xs], T]]: ...
@overload
def linearize(
    f: Callable[[*Xs], tuple[T, A]], *primals: *Xs, has_aux: Literal[True]
) -> tuple[T, Callable[[*Xs], T], A]: ...
@overload
def linearize(f: Callable[..., Any], *primals: Tree, has_aux: bool = False) -> tuple[Any, ...]: ...
@_torch.entry_point  # type: ignore[misc]  # mypy cannot match `*Xs` with `Tree`
def linearize(f: Callable[..., Any], *primals: Tree, has_aux: bool = False) -> tuple[Any, ...]:
    """Evaluate `f` once, and get a function for its derivative in any direction.

    >>> output, push = fgrad.linearize(torch.square, torch.tensor(3.0))
    >>> push(torch.tensor(2.0))
    tensor(12.)

    Args:
        f: The function.
        *primals: The arguments of `f`.
        has_aux: Whether `f` returns `(output, aux)`.

    Returns:
        `(output, push)`. `push(*tangents)` returns the tangent that :func:`jvp` would, without running `f`
        again. With `has_aux`, `aux` comes third.
    """
    call = _all_marked(f, primals)
    output, aux, push = linearized(flat_function(f, call, has_aux), call.marked, call.others)

    @_torch.entry_point
    def derivative(*tangents: Tree) -> Tree:
        return Layout(output).of_vectors(
            push(call.tangents(tangents, "The tangents must be like the primals"))
        )

    return (output, derivative, aux) if has_aux else (output, derivative)


def _all_marked(f: object, primals: Sequence[Tree]) -> MarkedCall:
    check_callable(f)
    return MarkedCall(primals, {}, range(len(primals)))


def _path(value: Tree, index: int) -> str:
    return tree.paths(value)[index]


def flat_function(f: Callable[..., Any], call: MarkedCall, has_aux: bool) -> Flat:
    return lambda tensors: split_aux(call.run(f, tensors), has_aux)


def pull_back(function: Flat, marked: Sequence[Tensor], others: Sequence[Tensor]) -> tuple[Tree, Tree, Pull]:
    def finish(scope: Reverse, tracked: list[Tensor], output: Tree) -> Pull:
        outputs = {
            index: tensor for index, tensor in enumerate(floating_leaves(output)) if tensor.requires_grad
        }

        def pull(cotangents: Sequence[Tensor]) -> list[Tensor]:
            keep_graph = (scope.keeps_graph and torch.is_grad_enabled()) or any(
                map(is_differentiated, cotangents)
            )
            found: Sequence[Tensor | None] = [None] * len(tracked)
            if outputs:
                found = gradients(
                    list(outputs.values()), tracked, [cotangents[i] for i in outputs], keep_graph, True
                )
            return [
                torch.zeros_like(t) if g is None else g
                for t, g in zip(marked, separate(found, cotangents), strict=True)
            ]

        return pull

    # Whether the pullback will be mapped or differentiated is not known yet.
    return record(function, marked, others, finish, UNFUSED)


def transpose(
    linear: Callable[[Sequence[Tensor]], Sequence[Tensor | None]],
    zeros: Sequence[Tensor],
    vectors: Sequence[Tensor],
) -> list[Tensor]:
    """Apply the transpose of a linear function of tensors like `zeros`. None stands for zero."""
    output, _, pull = pull_back(lambda given: (list(linear(given)), None), _off_zero(zeros), [])
    return pull([vector for vector, result in zip(vectors, output, strict=True) if result is not None])


def linearized(function: Flat, marked: Sequence[Tensor], others: Sequence[Tensor]) -> tuple[Tree, Tree, Pull]:
    output, aux, pull = pull_back(function, marked, others)
    return output, aux, transposed(pull, floating_leaves(output))


def transposed(pull: Pull, outputs: Sequence[Tensor]) -> Pull:
    """A pullback is linear, so its own pullback pushes tangents forward."""
    return pull_back(lambda cotangents: (pull(cotangents), None), _off_zero(outputs), [])[2]


def _off_zero(like: Sequence[Tensor]) -> list[Tensor]:
    """Where to differentiate a linear function. At zero, one that takes a sign, a logarithm or a norm fails.

    The entries all differ, so that none cancel, and are small, so that a clip of gradients leaves them alone.
    """
    point, start = [], 1
    for tensor in like:
        places = torch.arange(start, start + tensor.numel(), dtype=torch.float32, device=tensor.device)
        point.append(((places.sin() + 2) / 4096).to(tensor.dtype).view(tensor.shape))
        start += tensor.numel()
    return point


def push_forward(
    function: Flat, marked: Sequence[Tensor], others: Sequence[Tensor], tangents: Sequence[Tensor]
) -> tuple[Tree, Tree, list[Tensor]]:
    """The output, aux, and a tangent for each floating tensor of the output."""
    if not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        # Only in grad mode can the function's own `no_grad` be told from the caller's. Copies cut the graph.
        with torch.inference_mode(False), torch.no_grad():
            marked, others, tangents = (
                [t.clone() if t.is_inference() or t.requires_grad else t for t in part]
                for part in (marked, others, tangents)
            )
            with torch.enable_grad():
                found = push_forward(function, marked, others, tangents)
            result: tuple[Tree, Tree, list[Tensor]] = map_tensor_leaves(torch.clone, found)
            return result
    with Held() as lines:
        try:
            with forward.Level() as level:
                # A tangent takes its primal's strides, which must not overlap.
                primals = (tensor.contiguous() if 0 in tensor.stride() else tensor for tensor in marked)
                duals = list(map(level.dual, primals, tangents))
                traced = guarded(function, [*duals, *others], UNFUSED, is_forward=True)
                output, aux = map_tensor_leaves(level.primal, traced)
                pushed = list(map(level.tangent, floating_leaves(traced[0])))
                if level.kept_its_tangents:
                    return output, aux, pushed
        except RuntimeError as error:
            if not messages.lacks_forward_rule(error):
                raise
        lines.clear()
    output, aux, push = linearized(function, marked, others)  # torch lacks a forward rule for some operation
    return output, aux, push(tangents)
