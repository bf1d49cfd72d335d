"""Refusing a loss that only compares examples with each other, and so has nothing to say of one alone."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fgrad import _torch
from fgrad._core.indices import Indices
from fgrad._core.output import muted
from fgrad._factors.leaf import add_up
from fgrad._factors.terms import wide
from fgrad.errors import tolerating
from fgrad.per_example.engine import Block, GradientPass
from fgrad.per_example.examples import Examples

_FEW = 6  # examples from the start of a batch in chunks, and about as many from all over it
# Losses that have told examples apart on a device. They are not looked at again, since each look is a wait.
_varying: weakref.WeakSet[Any] = weakref.WeakSet()


def refuse_constant_loss(gradient_pass: GradientPass, examples: Examples, first: Block) -> None:
    if only_compares_examples(gradient_pass, examples, first):
        raise ValueError(
            "The loss of one example alone does not depend on that example, but the loss of the batch does, "
            "as with in-batch negatives or a ranking loss. So the per-example gradients would be zero, or "
            "all the same. Pass the negatives as a further argument, with None in in_axes if all share them."
        )


def only_compares_examples(gradient_pass: GradientPass, examples: Examples, first: Block) -> bool:
    """`first` holds the first examples. Unless their losses are all alike, this costs one comparison."""
    if examples.size < 2 or (not first.loss.is_cpu and any(gradient_pass.loss is f for f in _varying)):
        return False
    with _torch.untraced() if _torch.is_tracing() else contextlib.nullcontext():
        if not _torch.is_readable(first.loss):
            return False
        if not are_alike(first.loss):
            if not first.loss.is_cpu:
                with contextlib.suppress(TypeError):  # no weak references
                    _varying.add(gradient_pass.loss)
            return False
        is_constant = False
        with tolerating(), torch.no_grad(), muted():  # the loss may take single examples only
            block, size = first, examples.size
            if len(first.loss) < size:  # neighbours may be too much alike to be compared
                rows = sorted({*range(min(_FEW, size)), *range(size - 1, 0, -max(size // _FEW, 1))})
                examples = examples.part(rows)
                block = gradient_pass(examples)
            is_constant = are_alike(block.loss) and _misses_the_batch_gradient(gradient_pass, examples, block)
    return is_constant


def is_total(loss_gradient: Callable[[Indices], Sequence[Tensor]], size: int) -> bool:
    """Whether a loss adds up over its examples, and takes no mean: then the batch twice over doubles it."""
    once, twice = (
        math.hypot(*(float(g.norm()) for g in loss_gradient([*range(size)] * repeats))) for repeats in (1, 2)
    )
    return twice > 1.5 * once


def are_alike(losses: Tensor) -> bool:
    """NaN, as from a mean over no pairs, tells nothing apart."""
    with _torch.functions_unwatched(), _torch.Suspension(1):
        for count in 2, None:  # nearly always, the first two tell
            first, *others = _torch.raw(losses)[:count].tolist()
            if any(abs(other - first) > 1e-5 * (1 + abs(first)) for other in others):
                return False
    return True


def _misses_the_batch_gradient(gradient_pass: GradientPass, examples: Examples, block: Block) -> bool:
    """Without coupling, putting the first example in the others' places changes no more than they differ."""
    size = len(block.loss)
    whole, repeated = (
        list(map(wide, gradient_pass.ordinary(examples, indices)[1])) for indices in (range(size), [0] * size)
    )
    change = [a - b.nan_to_num(0, 0, 0) for a, b in zip(whole, repeated, strict=True)]
    moved, scale = (sum(float(g.norm()) ** 2 for g in grads) for grads in (change, whole))
    along = add_up(leaf.dot(g[None]).real.cpu() for leaf, g in zip(block.leaves, change, strict=True))
    rounding = max(torch.finfo(tensor.dtype).eps for tensor in (block.loss, *gradient_pass.params.marked))
    return moved > rounding * scale and moved > 100 * float((along - along[0]).abs().sum())
