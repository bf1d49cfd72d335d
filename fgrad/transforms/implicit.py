"""`custom_root` and `fixed_point`: derivatives from the equation, and not through its solver."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, overload

import numpy as np
import torch
from torch import Tensor

from fgrad import _torch, tree
from fgrad._core.arguments import check_callable, require_counts
from fgrad._core.driver import guarded
from fgrad._core.output import muted
from fgrad._core.results import is_pair
from fgrad._core.trees import Layout, has_gradient, map_tensor_leaves, tensor_leaves
from fgrad._core.watcher import is_differentiated, substituted
from fgrad._objects.binding import bound_now
from fgrad._objects.closures import Closure
from fgrad._objects.parts import Sealed
from fgrad._torch.calls import requires_grad
from fgrad._torch.devices import autocast_settings, under_autocast
from fgrad.transforms.attach import Tensors, attach
from fgrad.transforms.control import while_loop
from fgrad.transforms.control.carries import as_tensor
from fgrad.transforms.control.masking import call_pure, outlined
from fgrad.transforms.linear import pull_back, push_forward, transpose
from fgrad.transforms.linear_solve import require, solve_linear
from fgrad.tree.core import Tree, describe, leaves_like
from fgrad.tree.display import place

T = TypeVar("T")
Map = Callable[[T], T]
Solve = Callable[[Map[T], T], Any]
# (constants, x) -> what is zero at the root
Residual = Callable[[Tensors, Tensors], list[Tensor]]
# (constants, product, target, whether the product is the transposed one) -> solution
LinearSolve = Callable[[Tensors, Callable[[Tensors], list[Tensor]], Tensors, bool], list[Tensor]]

_MOST_COPIED = 2**16  # entries of a constant; for a larger one, autograd refuses a later write


@overload
def custom_root(
    f: Map[T],
    initial_guess: T,
    solve: Solve[T],
    tangent_solve: Solve[T] | None = None,
    has_aux: Literal[False] = False,
) -> T: ...
@overload
def custom_root(
    f: Map[T], initial_guess: T, solve: Solve[T], tangent_solve: Solve[T] | None = None, *, has_aux: bool
) -> Any: ...
@_torch.entry_point
def custom_root(
    f: Map[T], initial_guess: T, solve: Solve[T], tangent_solve: Solve[T] | None = None, has_aux: bool = False
) -> Any:
    """Solve `f(x) = 0` with any solver, and make the root differentiable.

    The root is a function of the tensors that `f` closes over. Its derivatives, of any order, come from the
    equation. So the solver need not be differentiable, and its steps take no memory.

    >>> from scipy.optimize import brentq
    >>> cube_root = lambda a: fgrad.custom_root(lambda x: x**3 - a, a, lambda f, _: brentq(f, 0, 10))
    >>> fgrad.value_and_grad(cube_root)(torch.tensor(8.0))
    (tensor(2.), tensor(0.0833))

    Args:
        f: A function from a tree like `initial_guess` to another such tree.
        initial_guess: The tree at which the solver starts.
        solve: A function `solve(f, initial_guess)` that returns the root. The `f` that it gets also maps
            NumPy arrays to arrays, and it may return an array.
        tangent_solve: A function `tangent_solve(g, y)` that returns the `x` with `g(x) = y`, for a linear
            `g`. The default builds the matrix for up to 1,024 unknowns and runs GMRES for more. It raises an
            error if that fails.
        has_aux: Whether `solve` returns `(root, aux)`.

    Returns:
        The root, or `(root, aux)`.

    Note:
        A solver that uses NumPy cannot be compiled, and `vmap` calls it once for each example.
    """
    for function in (f, solve, tangent_solve or solve_linear):
        check_callable(function)
    guess = _as_guess(initial_guess)
    layout, autocast = Layout(guess), autocast_settings()

    solving = Closure((f, solve))
    own_f, own_solve = solving.over(_constant(solving.tensors))
    start = layout.filled([tensor.clone() for tensor in _constant(tensor_leaves(guess))])
    found = own_solve(_also_on_arrays(own_f, guess), start)
    if has_aux and not is_pair(found):
        raise TypeError(f"With has_aux, solve must return (root, aux), but it gave {describe(found)}.")
    solution, aux = found if has_aux else (found, None)
    root = _constant(tensor_leaves(_like(guess, solution, "The result of solve", is_loose=True)))

    closure, constants = _as_it_is_now((bound_now(f), bound_now(tangent_solve or solve_linear)))

    def residual(constants: Tensors, x: Tensors) -> list[Tensor]:
        with muted(), under_autocast(autocast):
            value = call_pure(closure.over(constants)[0], [layout.filled(x)])
        return tensor_leaves(_like(layout.filled(x), value, "The result of f"))

    def solve_tangent(
        constants: Tensors, product: Callable[[Tensors], list[Tensor]], target: Tensors, is_transposed: bool
    ) -> list[Tensor]:
        calls = _Calls()

        def on_trees(x: Tree) -> Tree:
            calls.count += 1
            return layout.filled(product(tensor_leaves(x)))

        def solved(y: Tensors) -> list[Tensor]:
            x = closure.over(constants[: len(closure.tensors)])[1](
                _also_on_arrays(on_trees, layout.filled(y)), layout.filled(y)
            )
            return tensor_leaves(_like(layout.filled(y), x, "The result of tangent_solve", is_loose=True))

        solution = solved([tensor.clone() for tensor in target])
        # A solver that knows the matrix without asking has solved the system that is not transposed.
        return _transposed(solved, target) if is_transposed and not calls.count else solution

    check = functools.partial(residual, _constant(constants), root)
    if any(map(is_differentiated, guarded(lambda _: check(), [], refuse_draws=True))):
        raise ValueError(
            "f reaches a differentiated tensor through a class, a module or a cache, where custom_root "
            "cannot find it. Give that tensor a name in the function that calls custom_root."
        )
    result = layout.filled(_with_derivatives(residual, constants, root, solve_tangent, False))
    return (result, map_tensor_leaves(torch.detach, aux)) if has_aux else result


@_torch.entry_point
def fixed_point(
    f: Map[T],
    initial_guess: T,
    solve: Solve[T] | None = None,
    tangent_solve: Solve[T] | None = None,
    *,
    tolerance: float | None = None,
    max_steps: int = 10_000,
) -> T:
    """Solve `f(x) = x`, and make the solution differentiable.

    By default it repeats `x = f(x)`. The solution is a function of the tensors that `f` closes over. As in
    :func:`custom_root`, its derivatives come from the equation, so memory does not grow with the steps.

    >>> fgrad.grad(lambda a: fgrad.fixed_point(lambda x: (x + a / x) / 2, a))(torch.tensor(4.0))
    tensor(0.2500)

    Args:
        f: A function from a tree like `initial_guess` to another such tree.
        initial_guess: The tree at which the iteration starts.
        solve: A function `solve(f, initial_guess)` that finds the point, in place of the iteration.
        tangent_solve: As in :func:`custom_root`.
        tolerance: The iteration stops when no entry changes by more than this times the largest entry of `x`
            or of the guess. The default is 6e-6 in float32 and 2e-12 in float64.
        max_steps: The most iterations. It is an error if they are not enough.

    Returns:
        The fixed point, a tree like `initial_guess`.
    """
    check_callable(f)
    require_counts(max_steps=max_steps)
    find = solve or functools.partial(_iterate, tolerance, max_steps)

    def step(x: Tree) -> Tree:
        return _like(x, call_pure(f, [x]), "The result of f")

    def solved(_: object, guess: Tree) -> Tree:
        return find(_also_on_arrays(step, guess), guess)

    return custom_root(lambda x: tree.sub(step(x), x), initial_guess, solved, tangent_solve)


def _iterate(tolerance: float | None, max_steps: int, f: Map[Tree], guess: Tree) -> Tree:
    def largest(value: Tree) -> Tensor:
        return torch.cat([tensor.flatten().abs() for tensor in tensor_leaves(value)]).max()

    if tolerance is None:
        tolerance = max(torch.finfo(tensor.dtype).eps for tensor in tensor_leaves(guess)) ** 0.75

    def step(state: Tree) -> Tree:
        new = f(state[0])
        excess = largest(tree.sub(new, state[0])) - tolerance * largest((new, guess))
        return new, excess, state[2] + 1

    start = guess, torch.ones_like(largest(guess)), 0
    point, excess, _ = while_loop(lambda state: (state[1] > 0) & (state[2] < max_steps), step, start)
    require(
        excess <= 0,
        f"fixed_point has not converged in max_steps={max_steps}, or has met a NaN. Damp f, as by "
        "(x + f(x)) / 2, raise max_steps or tolerance, or pass a solve.",
    )
    return point


def _constant(tensors: Sequence[Tensor]) -> list[Tensor]:
    tensors = substituted(tensors)
    with _torch.functions_unwatched():  # a watcher would take it for the user's own `detach`
        return [t.detach() if requires_grad(t) or is_differentiated(t) else t for t in tensors]


def _as_it_is_now(functions: Any) -> tuple[Closure, list[Tensor]]:
    closure = Closure(functions)
    tensors = substituted(closure.tensors)
    return closure.hollow(), [
        t if is_differentiated(t) or t.numel() > _MOST_COPIED else t.clone() for t in tensors
    ]


class _Calls(Sealed):
    """A compiled loop may count them too."""

    count = 0


def _as_guess(value: Tree) -> Tree:
    guess = tree.map(lambda x: torch.tensor(x) if isinstance(x, np.ndarray) else as_tensor(x), value)
    for path, leaf in tree.leaves_with_path(guess) or [("", None)]:
        if not has_gradient(leaf):
            raise TypeError(
                f"initial_guess must hold floating tensors, but has {outlined(leaf)} at {place(path)}."
            )
    return guess


def _also_on_arrays(f: Map[Tree], like: Tree) -> Map[Tree]:
    def converting(x: Tree) -> Tree:
        result = f(_like(like, x, "What a solver passes to its function", is_loose=True))
        return result if tensor_leaves(x) else map_tensor_leaves(lambda t: t.detach().cpu().numpy(), result)

    return converting


def _like(like: Tree, value: Tree, what: str, is_loose: bool = False) -> Tree:
    """With `is_loose`, as SciPy has them: arrays of any dtype, and with one entry in place of a scalar."""
    leaves = iter(leaves_like(like, value, f"{what} must be like initial_guess"))

    def converted(path: str, model: Tensor) -> Tensor:
        leaf = next(leaves)
        if is_loose and isinstance(leaf, (np.ndarray, np.number, int, float, complex)):
            leaf = torch.tensor(leaf, dtype=model.dtype, device=model.device)
            leaf = leaf.reshape(model.shape) if leaf.numel() == model.numel() else leaf
        if (
            not isinstance(leaf, Tensor)
            or leaf.shape != model.shape
            or not (is_loose or leaf.dtype == model.dtype)
        ):
            raise ValueError(
                f"{what} must be like initial_guess: at {place(path)}, it is {outlined(leaf)} and not "
                f"{outlined(model)}."
            )
        return leaf.to(model.dtype)

    return tree.map_with_path(converted, like)


def _transposed(solved: Callable[[Tensors], list[Tensor]], target: Tensors) -> list[Tensor]:
    def checked(y: Tensors) -> list[Tensor]:
        x = solved(y)
        if not all(tensor.requires_grad for tensor in x):
            raise ValueError(
                "Reverse mode needs the transposed system, but tangent_solve neither calls its g nor can be "
                "differentiated. Let it take the matrix from g, or write it in torch."
            )
        return x

    return transpose(checked, target, target)


def _with_derivatives(
    residual: Residual, constants: Tensors, root: Tensors, solve: LinearSolve, is_transposed: bool
) -> list[Tensor]:
    """A tangent of the root solves a linear equation, so it gets its own derivatives in the same way."""
    count, moving = len(constants), [n for n, t in enumerate(constants) if is_differentiated(t)]
    if not moving:
        return list(root)
    unknown = range(count, count + len(root))

    def varied(point: Tensors, places: Sequence[int]) -> tuple[Any, list[Tensor], list[Tensor]]:
        """The residual as a function of some of `[*constants, *root]`."""

        def function(given: list[Tensor]) -> tuple[list[Tensor], None]:
            changes = dict(zip(places, given, strict=True))
            values = [changes.get(n, tensor) for n, tensor in enumerate(point)]
            return residual(values[:count], values[count:]), None

        return function, [point[n] for n in places], []

    def inverted(point: Tensors, target: Tensors, transposes: bool) -> list[Tensor]:
        def product(point: Tensors, x: Tensors) -> list[Tensor]:
            if transposes:
                return pull_back(*varied(point, unknown))[2](x)
            return push_forward(*varied(point, unknown), x)[2]

        def linear(given: Tensors, x: Tensors) -> list[Tensor]:
            return list(map(torch.sub, product(given[: len(point)], x), given[len(point) :]))

        fixed, flipped = _constant(point), is_transposed != transposes
        solution = _constant(solve(fixed, functools.partial(product, fixed), _constant(target), flipped))
        return _with_derivatives(linear, [*point, *target], solution, solve, flipped)

    def backward(point: Tensors, cotangents: Tensors) -> list[Tensor]:
        with _torch.functions_watched():
            return pull_back(*varied(point, moving))[2](inverted(point, [-g for g in cotangents], True))

    def forward(point: Tensors, tangents: Tensors) -> list[Tensor]:
        return inverted(point, [-t for t in push_forward(*varied(point, moving), tangents)[2]], False)

    root = [tensor.clone() for tensor in root]
    attached = attach([constants[n] for n in moving], root, [*constants, *root], backward, forward)
    return [tensor.clone() for tensor in attached]  # so that a write in place does not reach what was saved
