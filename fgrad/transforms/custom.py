"""Derivatives of one's own: `stop_gradient`, `custom_vjp` and `custom_jvp`."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from fgrad import _torch, tree
from fgrad._core.arguments import check_callable
from fgrad._core.driver import guarded
from fgrad._core.output import muted
from fgrad._core.results import is_pair
from fgrad._core.trees import Layout, floating_leaves, has_gradient, map_tensor_leaves, tensor_leaves
from fgrad._core.watcher import is_differentiated
from fgrad.transforms.attach import Tensors, attach
from fgrad.transforms.grad import as_tangent
from fgrad.tree.core import Tree, broadcast_prefix, describe, leaves_like

P = ParamSpec("P")
T = TypeVar("T")


def stop_gradient(x: T) -> T:
    """Treat a tree of tensors as constant in every derivative.

    >>> fgrad.grad(lambda x: x * fgrad.stop_gradient(x))(torch.tensor(3.0))
    tensor(3.)

    Args:
        x: A tree.

    Returns:
        A tree with the same values.
    """
    stopped: T = map_tensor_leaves(torch.detach, x)
    return stopped


def without_derivative(function: Callable[[Tree], T], arguments: Tree) -> T:
    """`function(arguments)`, whose result depends on nothing but what the function closes over."""
    layout = Layout(arguments)
    with _torch.functions_unwatched():  # a watcher would take it for the user's own `detach`
        tensors = [tensor.detach() for tensor in tensor_leaves(arguments)]
    return guarded(lambda given: function(layout.filled(given)), tensors)


def with_rules(arguments: Tree, output: Tree, extra: Tensors = (), **rules: Any) -> Tree:
    """`attach` for trees. The rules get the tensors of `arguments`, then `extra`, as saved tensors."""
    outputs = floating_leaves(output)
    if not outputs:
        return output
    # An output may be a saved tensor, which a later write in place must not reach.
    fresh = [tensor.clone() for tensor in outputs]
    attached = iter(attach(floating_leaves(arguments), fresh, [*tensor_leaves(arguments), *extra], **rules))
    return tree.map(lambda leaf: next(attached) if has_gradient(leaf) else leaf, output)


class _Custom(Generic[P, T]):
    _SETTER: str
    _rule: Any = None

    def __init__(self, f: Callable[P, T], nondiff_argnums: Sequence[int] = ()) -> None:
        check_callable(f)
        functools.update_wrapper(self, f, updated=())
        self._f, self._nondiff = f, sorted(nondiff_argnums)

    @_torch.entry_point
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        positional: tuple[Any, ...] = args
        if inspect.isfunction(self._f) or kwargs:
            bound = inspect.signature(self._f).bind(*args, **kwargs)
            bound.apply_defaults()
            if bound.kwargs:
                raise TypeError(
                    f"A custom derivative takes no keyword-only arguments: {', '.join(bound.kwargs)}."
                )
            positional = bound.args
        if self._rule is None:
            kind = type(self).__name__
            raise TypeError(f"This {kind} function has no rule yet. Call its {self._SETTER} first.")
        f: Callable[..., T] = self._f
        if not any(map(is_differentiated, floating_leaves(self._parts(positional)[1]))):
            return without_derivative(lambda arguments: f(*arguments), positional)
        return self._differentiable(positional)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def _parts(self, args: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The arguments that `nondiff_argnums` names, and the others."""
        others = tuple(arg for position, arg in enumerate(args) if position not in self._nondiff)
        return tuple(args[position] for position in self._nondiff), others

    def _differentiable(self, args: tuple[Any, ...]) -> T:
        raise NotImplementedError


class custom_vjp(_Custom[P, T]):
    """Give a function a derivative of your own, written as a backward pass.

    Wrap the function, and then set the rule with :meth:`defvjp`.

    >>> clip_gradient = fgrad.custom_vjp(lambda x: x)
    >>> clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (g.clamp(-1, 1),))
    >>> fgrad.grad(lambda x: 5 * clip_gradient(x))(torch.tensor(2.0))
    tensor(1.)

    Args:
        f: The function.
        nondiff_argnums: The positions of the arguments that are not differentiated.
    """

    _SETTER = "defvjp(fwd, bwd)"

    def defvjp(self, fwd: Callable[..., tuple[T, Any]], bwd: Callable[..., tuple[Any, ...]]) -> None:
        """Set the forward and the backward pass.

        >>> rounded = fgrad.custom_vjp(lambda x: x.round())
        >>> rounded.defvjp(lambda x: (x.round(), None), lambda _, g: (g,))  # straight through
        >>> fgrad.value_and_grad(rounded)(torch.tensor(2.4))
        (tensor(2.), tensor(1.))

        Args:
            fwd: A function `fwd(*args)` that returns `(output, residuals)`.
            bwd: A function `bwd(*nondiff_args, residuals, cotangent)`. It returns a tuple with a cotangent,
                or None for zero, for each argument that `nondiff_argnums` does not name.
        """
        self._rule = fwd, bwd

    def _differentiable(self, args: tuple[Any, ...]) -> T:
        fwd, bwd = self._rule
        output, residuals = _pair(
            without_derivative(lambda given: fwd(*given), args), "fwd", "(output, residuals)"
        )
        arguments, kept, result = Layout(args), Layout(residuals), Layout(output)

        def backward(saved: Tensors, cotangents: Tensors) -> list[Tensor | None]:
            own = arguments.filled(saved[: len(arguments)])
            nondiff, primals = self._parts(own)
            # The kept residuals are constants. For a second derivative they must depend on the arguments.
            is_second = any(map(is_differentiated, floating_leaves(primals)))
            with muted():
                residuals = fwd(*own)[1] if is_second else kept.filled(saved[len(arguments) :])
            found = _vectors(bwd(*nondiff, residuals, result.of_vectors(cotangents)), primals)
            return self._spread(own, found)

        differentiable: T = with_rules(args, output, tensor_leaves(residuals), backward=backward)
        return differentiable

    def _spread(self, args: Sequence[Any], vectors: Sequence[Tensor | None]) -> list[Tensor | None]:
        """With None for the floating tensors of the arguments that are not differentiated."""
        remaining = iter(vectors)
        return [
            None if n in self._nondiff else next(remaining)
            for n, arg in enumerate(args)
            for _ in floating_leaves(arg)
        ]


class custom_jvp(_Custom[P, T]):
    """Give a function a derivative of your own, written in forward mode.

    Wrap the function, and then set the rule with :meth:`defjvp`. The rule serves reverse mode too.

    >>> softplus = fgrad.custom_jvp(lambda x: torch.log(1 + x.exp()))
    >>> @softplus.defjvp
    ... def rule(primals, tangents):
    ...     return softplus(*primals), primals[0].sigmoid() * tangents[0]
    >>> fgrad.grad(softplus)(torch.tensor(100.0))
    tensor(1.)

    Args:
        f: The function.
        nondiff_argnums: The positions of the arguments that are not differentiated.
    """

    _SETTER = "defjvp(rule)"

    def defjvp(self, rule: Callable[..., tuple[T, Any]]) -> Callable[..., tuple[T, Any]]:
        """Set the rule for the derivative.

        >>> rounded = fgrad.custom_jvp(lambda x: x.round())
        >>> _ = rounded.defjvp(lambda primals, tangents: (rounded(*primals), tangents[0]))
        >>> fgrad.value_and_grad(rounded)(torch.tensor(2.4))
        (tensor(2.), tensor(1.))

        Args:
            rule: A function `rule(*nondiff_args, primals, tangents)` that returns `(output, tangent)`. It
                must be linear in `tangents`.

        Returns:
            `rule`, so that this method works as a decorator.
        """
        self._rule = rule
        return rule

    def _differentiable(self, args: tuple[Any, ...]) -> T:
        rule = self._rule
        f: Callable[..., T] = self._f
        arguments = Layout(args)

        def forward(saved: Tensors, vectors: Tensors) -> list[Tensor | None]:
            nondiff, primals = self._parts(arguments.filled(saved))
            tangents = self._parts(arguments.of_vectors(vectors))[1]
            output, tangent = _pair(rule(*nondiff, primals, tangents), "The rule", "(output, tangent)")
            what = "The rule's tangent must be like its output"
            leaves_like(output, tangent, what)
            return _matched(tangent, output, what)

        differentiable: T = with_rules(
            args, without_derivative(lambda given: f(*given), args), forward=forward
        )
        return differentiable


def _pair(result: Any, who: str, expected: str) -> tuple[Any, Any]:
    if not is_pair(result):
        raise TypeError(f"{who} must return {expected}, but gave {describe(result)}.")
    return result[0], result[1]


def _vectors(cotangents: Any, primals: tuple[Any, ...]) -> list[Tensor | None]:
    if not isinstance(cotangents, tuple) or len(cotangents) != len(primals):
        raise TypeError(
            f"bwd must return a tuple of {len(primals)}, an entry for each differentiated argument, "
            f"but gave {describe(cotangents)}."
        )
    return _matched(cotangents, primals, "The result of bwd must be like the arguments")


def _matched(vectors: Tree, like: Tree, what: str) -> list[Tensor | None]:
    """For each floating tensor of `like`. None stands for a whole subtree of zeros."""
    pairs = zip(broadcast_prefix(vectors, like, what), tree.leaves_with_path(like), strict=True)
    return [
        None if vector is None else as_tangent(vector, leaf, what, functools.partial(str, path))
        for vector, (path, leaf) in pairs
        if has_gradient(leaf)
    ]
