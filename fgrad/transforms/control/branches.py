"""`cond` and `switch`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from fgrad import _torch, tree
from fgrad._core.arguments import check_callable
from fgrad._core.trees import map_tensor_leaves
from fgrad._staging.bodies import Site
from fgrad._torch import maps
from fgrad.transforms.control.carries import as_flag, as_integer, as_tensor
from fgrad.transforms.control.masking import across_examples, call_pure, call_where, holds_for_any, select
from fgrad.transforms.control.rolling import is_traced_float, rolled, site_of
from fgrad.tree.core import Tree

T = TypeVar("T")
_ALIKE = "The branches must give trees with the same shapes and dtypes"


@_torch.entry_point
def cond(pred: Tensor | bool, true_fun: Callable[..., T], false_fun: Callable[..., T], *operands: Any) -> T:
    """Call one of two functions, depending on the value of a tensor.

    Under `jit`, one compilation serves both cases. Under `vmap`, each example takes its own branch, and the
    other branch puts no NaN into its value or its derivatives.

    >>> root = lambda x: fgrad.cond(x > 0, torch.sqrt, torch.neg, x)
    >>> fgrad.vmap(fgrad.grad(root))(torch.tensor([4.0, -4.0]))
    tensor([ 0.2500, -1.0000])

    Args:
        pred: A scalar condition.
        true_fun: The function to call if `pred` holds.
        false_fun: The function to call otherwise. Its result must have the same structure, shapes and dtypes.
        *operands: The arguments of either function.

    Returns:
        The result of the chosen function, with numbers turned into tensors.
    """
    flag = as_flag(pred, "The pred of cond")
    return cast(
        T, _branch(flag.long() if isinstance(flag, Tensor) else flag, [false_fun, true_fun], operands)
    )


@_torch.entry_point
def switch(index: Tensor | int, branches: Sequence[Callable[..., T]], *operands: Any) -> T:
    """Call one of several functions, chosen by an integer tensor. It is :func:`cond` with more branches.

    >>> fgrad.switch(torch.tensor(7), [torch.sin, torch.cos, torch.neg], torch.tensor(2.0))
    tensor(-2.)

    Args:
        index: A scalar integer. A value beyond either end takes the branch at that end.
        branches: The functions. Their results must have the same structure, shapes and dtypes.
        *operands: The arguments of the chosen function.

    Returns:
        `branches[index](*operands)`.
    """
    if not (branches := list(branches)):
        raise ValueError("switch needs at least one branch.")
    index, last = as_integer(index, "The index of switch"), len(branches) - 1
    index = index.clamp(0, last) if isinstance(index, Tensor) else min(max(index, 0), last)
    return cast(T, _branch(index, branches, operands))


def _branch(index: Tensor | int, branches: Sequence[Callable[..., Tree]], operands: Tree) -> Tree:
    for branch in branches:
        check_callable(branch)
    if not isinstance(index, Tensor) or not maps.has_values(index):
        result = call_pure(branches[0 if isinstance(index, Tensor) else index], operands)
    elif site := site_of(branches[0], 1):
        flags = [index == n for n in range(len(branches))]
        results = [_compiled(*pair, operands, site) for pair in zip(flags, branches, strict=True)]
        try:
            result = _chosen(flags, results)
        except ValueError as error:
            site.refuse(str(error))
    else:
        taken = [(flag, branch) for n, branch in enumerate(branches) if holds_for_any(flag := index == n)]
        results = [
            call_where(flag, branch, operands) if len(taken) > 1 else call_pure(branch, operands)
            for flag, branch in taken
        ]
        result = _chosen([flag for flag, _ in taken], results)
    return tree.map(as_tensor, result)


def _chosen(flags: Sequence[Tensor], results: Sequence[Tree]) -> Tree:
    pairs = zip(flags[1:], results[1:], strict=True)
    return functools.reduce(lambda found, pair: select(pair[0], pair[1], found, _ALIKE), pairs, results[0])


def _compiled(is_taken: Tensor, branch: Callable[..., Tree], operands: Tree, site: Site) -> Tree:
    """A loop of one step or none, which then gives zeros."""

    def step(_: None, __: None) -> tuple[None, Tree]:
        result = call_where(is_taken, branch, operands)
        return None, tree.map(lambda leaf: as_tensor(leaf) if is_traced_float(leaf) else leaf, result)

    stacked = rolled(step, None, None, site, 1, count=across_examples(torch.any, is_taken))[1]
    return map_tensor_leaves(operator.itemgetter(0), stacked)
