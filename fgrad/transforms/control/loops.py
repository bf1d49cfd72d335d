"""`while_loop` and `fori_loop`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from fgrad import _torch, tree
from fgrad._core.arguments import check_callable
from fgrad._core.output import muted
from fgrad._core.trees import floating_leaves, tensor_leaves
from fgrad._core.watcher import is_differentiated, substituted
from fgrad._objects.parts import reachable_tensors
from fgrad._staging.bodies import Site
from fgrad._staging.tracing import tracers
from fgrad._torch import maps
from fgrad.transforms.control.carries import as_flag, as_integer, as_tensor, is_number, like_carry
from fgrad.transforms.control.masking import across_examples, call_pure, call_where, holds_for_any, select
from fgrad.transforms.control.rolling import rolled, site_of
from fgrad.transforms.control.scan import scan_steps
from fgrad.tree.core import Tree, leaves_like

T = TypeVar("T")
Settle = Callable[[Tree, Tree], Tree]  # (old value, what the body made of it) -> new value

_LIKE_INIT = "The value of a loop must stay like init_val"
# What a compiled `while_loop` first sets aside for the way back. It compiles again if it needs more.
_FEWEST_STEPS, _MOST_STEPS, _BYTES = 32, 1024, 2**22


@_torch.entry_point
def while_loop(cond_fun: Callable[[T], Tensor | bool], body_fun: Callable[[T], T], init_val: T) -> T:
    """Repeat `val = body_fun(val)` while `cond_fun(val)` holds, as a loop that `jit` compiles once.

    Under `vmap`, each example stops at its own step. Derivatives, in forward and reverse mode, are those of
    the steps that were taken.

    >>> halved = lambda x: fgrad.while_loop(lambda y: y > 1, lambda y: y / 2, x)
    >>> fgrad.vmap(fgrad.value_and_grad(halved))(torch.tensor([3.0, 10.0]))
    (tensor([0.7500, 0.6250]), tensor([0.2500, 0.0625]))

    Args:
        cond_fun: A function from the value to a scalar boolean.
        body_fun: A function from the value to the next. It must keep the shapes and dtypes.
        init_val: The first value, a tree. Numbers in it become tensors.

    Returns:
        The last value.

    Note:
        A body for which :func:`scan` would be unrolled makes the jitted function run uncompiled, with a
        warning. A compiled gradient sets aside room for 32 to 1,024 steps, and compiles again if it needs
        more.
    """
    check_callable(cond_fun)
    check_callable(body_fun)
    return cast(T, _while(body_fun, cond_fun, body_fun, init_val))


@_torch.entry_point
def fori_loop(
    lower: Tensor | int,
    upper: Tensor | int,
    body_fun: Callable[[Tensor, T], T],
    init_val: T,
    *,
    unroll: int | bool = 1,
    checkpoint: bool = False,
) -> T:
    """Repeat `val = body_fun(i, val)` for `lower <= i < upper`, as a loop that `jit` compiles once.

    With Python integers as bounds, this is a :func:`scan`. With tensors it is a :func:`while_loop`, so the
    bounds may differ between examples, and between the calls of one compilation.

    >>> fgrad.fori_loop(1, 5, lambda i, product: product * i, 1)
    tensor(24)

    Args:
        lower: The first `i`.
        upper: One more than the last `i`.
        body_fun: A function of `i`, a scalar tensor, and the value. It must keep the value's shapes and
            dtypes.
        init_val: The first value, a tree. Numbers in it become tensors.
        unroll: As in :func:`scan`, for integer bounds.
        checkpoint: As in :func:`scan`, for integer bounds.

    Returns:
        The last value.
    """
    check_callable(body_fun)
    start, stop = as_integer(lower, "lower"), as_integer(upper, "upper")
    if isinstance(start, Tensor) or isinstance(stop, Tensor):
        if checkpoint or unroll is True or unroll > 1:
            raise ValueError(
                "unroll and checkpoint need the number of steps. Give Python integers as bounds."
            )

        def counted(state: tuple[Tensor, T]) -> tuple[Tensor, T]:
            return state[0] + 1, body_fun(state[0].clone(), state[1])

        _, last = _while(body_fun, lambda state: state[0] < stop, counted, (as_tensor(start), init_val))
        return cast(T, last)

    def run(init: Tree, settle: Settle) -> Tree:
        def step(value: Tree, index: Tensor) -> tuple[Tree, None]:
            return settle(value, body_fun(index, value)), None

        if stop <= start:
            return init
        indices = torch.arange(start, stop)
        return scan_steps(body_fun, step, init, indices, len(indices), False, unroll, checkpoint)[0]

    return cast(T, _with_tensors(init_val, run))


class _Promoted(BaseException):
    """The body gave a number of the initial value another dtype. The user's handlers must let this pass."""

    def __init__(self, owner: object, dtypes: dict[int, torch.dtype]) -> None:
        self.owner, self.dtypes = owner, dtypes


def _with_tensors(init_val: Tree, run: Callable[[Tree, Settle], Tree]) -> Tree:
    """Each number becomes a tensor of the dtype that the body makes of it, as JAX's weak types do."""
    leaves, structure = tree.flatten(init_val)
    typed = [leaf.dtype for leaf in floating_leaves(init_val) if not (is_number(leaf) or leaf.is_complex())]
    widest = max(typed, key=lambda dtype: dtype.itemsize, default=torch.get_default_dtype())
    weak = {n for n, leaf in enumerate(leaves) if is_number(leaf)}
    dtypes = {n: widest for n in weak if isinstance(leaves[n], (float, Tensor))}
    guesses = frozenset(weak)

    def settle(old: Tree, new: Tree) -> Tree:
        pairs = list(zip(tree.leaves(old), leaves_like(old, new, _LIKE_INIT), strict=True))
        found = [_as_tensor_like(before, after) for before, after in pairs]
        others = {n: found[n].dtype for n in guesses if isinstance(found[n], Tensor)}
        if changed := {n: dtype for n, dtype in others.items() if dtype != pairs[n][0].dtype}:
            raise _Promoted(owner, changed)
        return like_carry(old, structure.unflatten(found), _LIKE_INIT)

    owner = object()
    while True:
        init = structure.unflatten([as_tensor(leaf, dtypes.get(n)) for n, leaf in enumerate(leaves)])
        try:
            return run(init, settle)
        except _Promoted as promoted:
            if promoted.owner is not owner:
                raise
            dtypes |= promoted.dtypes
            guesses -= promoted.dtypes.keys()


def _as_tensor_like(before: Any, after: Any) -> Any:
    """A number takes the dtype of the value before it, unless that would cut off a fraction."""
    if not (isinstance(before, Tensor) and is_number(after)):
        return after
    return as_tensor(after, torch.result_type(before, 0.0 if isinstance(after, Tensor) else after))


def _while(
    f: Callable[..., Any], cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Tree
) -> Tree:
    def goes_on(value: Tree) -> Tensor:
        flag: Tensor = as_tensor(as_flag(call_pure(cond_fun, [value]), "The result of cond_fun"))
        return flag

    def run(value: Tree, settle: Settle) -> Tree:
        def step(value: Tree) -> Tree:
            return settle(value, body_fun(value))

        if site := site_of(f, None):
            return _compiled(goes_on, step, value, site)
        while maps.has_values(is_active := goes_on(value)) and holds_for_any(is_active):
            is_mixed = _torch.is_mapped(is_active) and holds_for_any(~is_active)
            value = _step_where(is_active if is_mixed else None, step, value)
        return value

    return _with_tensors(init_val, run)


def _step_where(is_active: Tensor | None, step: Callable[[Tree], Tree], value: Tree) -> Tree:
    """None stands for all examples."""
    if is_active is None:
        return call_pure(step, [value])
    return select(is_active, call_where(is_active, step, [value]), value, _LIKE_INIT)


def _compiled(
    goes_on: Callable[[Tree], Tensor], step: Callable[[Tree], Tree], init: Tree, site: Site
) -> Tree:
    """One loop finds the number of steps. If there are derivatives, a second takes that many."""

    def searching(state: Tree, _: None) -> tuple[Tree, None]:
        is_active, steps, value = state
        value = _step_where(is_active if _torch.is_mapped(is_active) else None, step, value)
        return (goes_on(value).to(is_active.device), steps + is_active, value), None

    is_active, checks = goes_on(init), tracers()[-1].checks
    with maps.outside():  # on a branch that these values would not take, the loop might never end
        may_start = torch.stack([check.cpu() for check in checks]).all() if checks else torch.tensor(True)
    state = is_active, torch.zeros((), dtype=torch.int64, device=is_active.device), init
    (_, steps, last), _ = rolled(searching, state, None, site, None, count=may_start)
    if not any(map(is_differentiated, substituted([*tensor_leaves(init), *reachable_tensors([step])]))):
        return last
    is_mapped = _torch.is_mapped(steps)

    def counted(state: Tree, _: None) -> tuple[Tree, None]:
        taken, value = state
        return (taken + 1, _step_where(taken < steps if is_mapped else None, step, value)), None

    with maps.outside():
        size = sum(_torch.raw(tensor).nbytes for tensor in tensor_leaves(last))
    room = min(max(_BYTES // (size or 1), _FEWEST_STEPS), _MOST_STEPS)
    room <<= tracers()[0].plan.more_steps.bit_length()
    most = across_examples(torch.max, steps)
    with muted():
        (_, last), _ = rolled(counted, (state[1], init), None, site, room, count=most)
    return last
