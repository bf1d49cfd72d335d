"""`scan`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from fgrad import _torch, tree
from fgrad._core.arguments import check_callable, require_counts
from fgrad._core.driver import guarded
from fgrad._core.results import is_pair
from fgrad._core.trees import Layout, map_tensor_leaves, tensor_leaves
from fgrad._objects.closures import Closure
from fgrad._staging.bodies import Site
from fgrad._staging.counters import Counter, Table
from fgrad._staging.tracing import tracers
from fgrad.transforms.checkpoint import checkpoint as recomputed
from fgrad.transforms.control.carries import as_tensor, is_number, like_carry
from fgrad.transforms.control.rolling import rolled, site_of
from fgrad.tree.core import Tree, describe, leaves_like
from fgrad.tree.display import place

Carry = TypeVar("Carry")
Step = Callable[[Tree, Tree], tuple[Tree, Tree]]
# (step, carry, xs, steps) -> (carry, ys)
Run = Callable[[Step, Tree, Tree, int], tuple[Tree, Tree]]

FEWEST_ROLLED = 8  # steps; fewer compile about as fast when unrolled, and then run faster


@_torch.entry_point
def scan(
    f: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: Tree = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    checkpoint: bool = False,
) -> tuple[Carry, Tree]:
    """Run `carry, y = f(carry, x)` for each `x` along axis 0 of `xs`, as a loop that `jit` compiles once.

    >>> fgrad.scan(lambda total, x: (total + x, total), torch.tensor(0), torch.arange(1, 4))
    (tensor(6), tensor([0, 1, 3]))

    Args:
        f: The step. It must keep the structure, shapes and dtypes of the carry.
        init: The first carry, a tree.
        xs: A tree of tensors with the same length along axis 0, or None.
        length: The number of steps. It is needed only without `xs`.
        reverse: Whether to start at the last `x`.
        unroll: How many steps `jit` compiles as one, or True for all.
        checkpoint: Whether a gradient runs the loop once more, so that its memory grows only as the square
            root of the length.

    Returns:
        `(carry, ys)`, the last carry and each step's `y`, stacked along axis 0.

    Note:
        `f` may close over anything, call models and transforms, write to its carry, count in a Python integer
        and index with the step, as in `xs[i]`. `jit` unrolls a scan of fewer than eight steps. It also
        unrolls one whose steps could differ in a way that one trace does not show, with a warning from 50
        steps on:

        - `f` reads a tensor or a counter in Python, as in `if x > 0` or `xs[i : i + 3]`. Use :func:`cond`, or
          index with a tensor of positions.
        - `f` changes Python state or a tensor that it closes over, compares a Python float of its carry, or
          changes a Python integer by different amounts. Carry a tensor.
        - The scan is inside a model, and draws random numbers with that model's key. Scan over keys.

        Under `per_example_grad`, the weights inside a compiled loop have dense per-example gradients, and the
        loop is unrolled if those would be large.
    """
    check_callable(f)

    def step(carry: Tree, x: Tree) -> tuple[Tree, Tree]:
        result = f(carry, x)
        if not is_pair(result):
            raise TypeError(f"The function of a scan must return (carry, y), but gave {describe(result)}.")
        new = like_carry(carry, result[0], "The carry of a scan must stay like init")
        return new, tree.map(as_tensor, result[1])

    return scan_steps(f, step, init, xs, _length(xs, length), reverse, unroll, checkpoint)


def scan_steps(
    f: Callable[..., Any],
    step: Step,
    init: Tree,
    xs: Tree,
    steps: int,
    reverse: bool,
    unroll: int | bool,
    checkpoint: bool,
) -> tuple[Any, Tree]:
    """`step` calls the user's `f`, and checks its result."""
    if not isinstance(unroll, bool):
        require_counts(unroll=unroll)
    plain: Run = functools.partial(_in_python, reverse)
    site = site_of(f, steps) if steps >= FEWEST_ROLLED and unroll is not True else None

    def compiled(step: Step, carry: Tree, xs: Tree, steps: int) -> tuple[Tree, Tree]:
        assert site
        return rolled(step, carry, xs, site, steps, reverse) if steps > 1 else plain(step, carry, xs, steps)

    run = compiled if site else plain
    if site and unroll > 1:
        run = functools.partial(_in_segments, reverse, unroll, compiled, plain)
    if checkpoint and steps > 3:
        # A compiled loop keeps only its carries anyway, and runs each step again on the way back.
        outer, inner = (compiled, run) if site else (plain, functools.partial(_checkpointed, plain))
        run = functools.partial(_in_segments, reverse, math.isqrt(steps), outer, inner)
    if site and any(map(is_number, tree.leaves(init))):
        run = functools.partial(_with_floats, init, run)
        if 2 * unroll < steps:  # or no part of it is compiled as a loop
            run = functools.partial(_with_counters, init, site, reverse, run)
        return _in_turn(reverse, [(plain, 1), (run, steps - 1)], step, init, xs)
    return run(step, init, xs, steps)


def _in_python(reverse: bool, step: Step, init: Tree, xs: Tree, steps: int) -> tuple[Tree, Tree]:
    layout, inputs = Layout(xs), tensor_leaves(xs)

    def copied(carry: Tree) -> Tree:
        """So that `carry += x` changes neither `init` nor an earlier `y`."""
        return map_tensor_leaves(lambda tensor: tensor if is_number(tensor) else tensor.clone(), carry)

    def run(tensors: list[Tensor]) -> tuple[Tree, Tree]:
        if not steps:
            y = step(copied(init), layout.filled([t.new_zeros(t.shape[1:]) for t in tensors]))[1]
            return init, map_tensor_leaves(lambda tensor: tensor[None][:0], y)
        # `unbind` has the cheaper backward, but a write to its results is refused.
        columns = [
            t.unbind() if t is given else list(map(t.__getitem__, range(steps)))
            for t, given in zip(tensors, inputs, strict=True)
        ]
        carry, ys = init, []
        for index in reversed(range(steps)) if reverse else range(steps):
            carry, y = step(copied(carry), layout.filled([column[index] for column in columns]))
            ys.append(y)
        return carry, tree.stack(ys[::-1] if reverse else ys)

    return guarded(run, inputs)


def _in_turn(
    reverse: bool, runs: list[tuple[Run, int]], step: Step, carry: Tree, xs: Tree
) -> tuple[Tree, Tree]:
    """Each run takes so many of the steps."""
    done, total, parts = 0, sum(steps for _, steps in runs), []
    for run, steps in runs:
        start = total - done - steps if reverse else done
        carry, ys = run(step, carry, map_tensor_leaves(lambda t: t.narrow(0, start, steps), xs), steps)  # noqa: B023
        parts.append(tensor_leaves(ys))
        done += steps
    columns = zip(*(parts[::-1] if reverse else parts), strict=True)
    return carry, Layout(ys).filled(list(map(torch.cat, columns)))


def _in_segments(
    reverse: bool, size: int, outer: Run, inner: Run, step: Step, init: Tree, xs: Tree, steps: int
) -> tuple[Tree, Tree]:
    """A loop over segments of `size` steps, and then the steps that are left."""
    if steps <= size:
        return inner(step, init, xs, steps)
    if rest := steps % size:
        whole = functools.partial(_in_segments, reverse, size, outer, inner)
        return _in_turn(reverse, [(whole, steps - rest), (inner, rest)], step, init, xs)
    segments = map_tensor_leaves(lambda tensor: tensor.unflatten(0, (steps // size, size)), xs)
    carry, ys = outer(lambda carry, x: inner(step, carry, x, size), init, segments, steps // size)
    return carry, map_tensor_leaves(lambda tensor: tensor.flatten(0, 1), ys)


def _checkpointed(run: Run, step: Step, carry: Tree, xs: Tree, steps: int) -> tuple[Tree, Tree]:
    if _torch.current_level() is None:
        return recomputed(functools.partial(run, step))(carry, xs, steps)
    closure = Closure(step)  # under a transform, `checkpoint` needs those tensors as arguments
    hollow = closure.hollow()
    return recomputed(lambda given, *rest: run(hollow.over(given), *rest))(closure.tensors, carry, xs, steps)


def _with_floats(init: Tree, run: Run, step: Step, carry: Tree, xs: Tree, steps: int) -> tuple[Tree, Tree]:
    """The first step has shown which numbers become tensors, and which floats go on changing as floats."""

    def traced(before: Any, after: Any) -> Any:
        if not isinstance(after, float) or (isinstance(before, float) and before == after):
            return after
        tracers()[-1].floats.add([stand_in := torch.tensor(after, dtype=torch.float64, device="cpu")])
        return stand_in

    return run(step, tree.map(traced, init, carry), xs, steps)


def _with_counters(
    init: Tree, site: Site, reverse: bool, run: Run, step: Step, carry: Tree, xs: Tree, steps: int
) -> tuple[Tree, Tree]:
    """Each step must change a Python integer by as much as the first did."""
    structure, start = tree.flatten(init)[1], leaves_like(init, carry, "")

    def counted(path: str, first: int, stride: int) -> Table:
        reason = f"it needs the Python integer in its carry, at {place(path)}, in each step. Carry a tensor"
        values = list(range(first, first + steps * stride, stride))
        return Table(values[::-1] if reverse else values, functools.partial(site.refuse, reason))

    tables, strides = {}, {}
    for n, ((path, before), after) in enumerate(zip(tree.leaves_with_path(init), start, strict=True)):
        if type(before) is type(after) is int and before != after:
            tables[n], strides[n] = counted(path, after, after - before), after - before
    if not tables:
        return run(step, carry, xs, steps)

    def replaced(leaves: list[Any], changes: dict[int, Any]) -> Tree:
        return structure.unflatten([changes.get(n, leaf) for n, leaf in enumerate(leaves)])

    def counting(carry: Tree, x: Tree) -> tuple[Tree, Tree]:
        counters: dict[int, Any] = {n: Counter(table, x[0]) for n, table in tables.items()}
        new, y = step(replaced(tree.leaves(carry), counters), x[1])
        leaves = leaves_like(carry, new, "")
        for n, counter in counters.items():
            if leaves[n].__class__ is not int or (leaves[n] == counter + strides[n]) is not True:
                tables[n].refuse()
        return replaced(leaves, dict.fromkeys(tables, 0)), y

    numbered = torch.arange(steps, device="cpu"), xs
    last, ys = run(counting, replaced(start, dict.fromkeys(tables, 0)), numbered, steps)
    return replaced(tree.leaves(last), {n: start[n] + steps * strides[n] for n in tables}), ys


def _length(xs: Tree, length: int | None) -> int:
    sizes = {} if length is None else {length: f"length is {length}"}
    for path, leaf in tree.leaves_with_path(xs):
        if not isinstance(leaf, Tensor) or not leaf.ndim:
            raise ValueError(
                f"scan runs along axis 0 of the tensors in xs, but found {describe(leaf)} at {place(path)}."
            )
        sizes.setdefault(len(leaf), f"xs has {describe(leaf)} at {place(path)}")
    if len(sizes) != 1 or min(sizes) < 0:
        found = " and ".join(sizes.values()) or "there is neither xs nor length"
        raise ValueError(f"scan needs one number of steps, but {found}.")
    return next(iter(sizes))
