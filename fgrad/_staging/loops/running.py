"""Taking the steps of a compiled loop."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fgrad import _torch
from fgrad._staging.compiling import laid_out
from fgrad._staging.loops.schedule import CompiledLoop, TooManySteps
from fgrad._torch.compiler.calls import calls_of, memory_of

_FEWEST_IN_PLACE = 8  # steps, which repay setting the memory up
_MOST_COPIED = 2**19  # bytes of a step's inputs and outputs


def run(loop: CompiledLoop, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each result has memory of its own, since the compiler may overwrite it."""
    schedule = loop.schedule
    tensors = laid_out(list(tensors))
    steps = int(tensors.pop()) if schedule.is_counted else schedule.length or 0
    constants, carry, xs = schedule.split(tensors)
    order: Sequence[int] = range(steps)[:: -1 if schedule.reverse else 1]
    if schedule.length is None:
        order = range(steps and 2**62)
    elif steps > schedule.length and (xs or len(loop.outputs) > len(carry)):
        raise TooManySteps(steps / schedule.length)
    make = torch.empty if steps == schedule.length else torch.zeros
    ys = [
        make((schedule.length or 0, *like.shape), dtype=like.dtype, device=like.device)
        for like in loop.outputs[len(carry) :]
    ]
    if len(order) >= _FEWEST_IN_PLACE and loop.step and loop.bytes <= _MOST_COPIED:
        carry = [tensor.clone() for tensor in carry]
        if _ran_in_place(loop, constants, carry, xs, ys, order):
            return carry + ys
    return [t.clone() for t in _stepped(loop, constants, carry, xs, ys, order)] + ys


def _stepped(
    loop: CompiledLoop,
    constants: list[Tensor],
    carry: Sequence[Tensor],
    xs: list[Tensor],
    ys: list[Tensor],
    order: Sequence[int],
) -> Sequence[Tensor]:
    step, count, end = loop.step or loop.graph.forward, len(carry), len(loop.outputs)
    for n in order:
        if loop.schedule.length is None and not (carry[0].any() if carry[0].ndim else carry[0]):
            break
        outputs = step(*constants, *carry, *[x[n] for x in xs])
        if loop.checks:
            _check(loop, outputs[end:])
        for y, row in zip(ys, outputs[count:end], strict=True):
            y[n] = row
        carry = outputs[:count]
    return carry


def _ran_in_place(
    loop: CompiledLoop,
    constants: list[Tensor],
    carry: list[Tensor],
    xs: list[Tensor],
    ys: list[Tensor],
    order: Sequence[int],
) -> bool:
    """A small step spends its time on making tensors. So all steps use the same, and bytes are copied."""
    rows = [x.new_empty(x.shape[1:]) for x in xs]
    if (found := calls_of(loop.step, [*constants, *carry, *rows])) is None:
        return False
    calls, outputs, _held = found
    new, results, flags = (
        outputs[: len(carry)],
        outputs[len(carry) : len(loop.outputs)],
        outputs[len(loop.outputs) :],
    )
    # A carry that only changes places must be out of the way before any is overwritten.
    given = set(map(_torch.storage_key, carry))
    spares = [torch.empty_like(t) if _torch.storage_key(t) in given else t for t in new]
    pairs = [*zip(spares, new, strict=True), *zip(carry, spares, strict=True)]
    moves = [(memory_of(to), memory_of(source)) for to, source in pairs if to is not source]
    loads, stores = (
        [(memory_of(row), memory_of(stack), row.nbytes) for row, stack in zip(*pair, strict=True)]
        for pair in ((rows, xs), (results, ys))
    )
    goes_on = memory_of(carry[0]) if loop.schedule.length is None else None
    checks = list(map(memory_of, flags))
    with np.errstate(all="ignore"):
        for n in order:
            if goes_on is not None and not any(goes_on):
                break
            for row, stack, size in loads:
                row[:] = stack[n * size : (n + 1) * size]
            for function, arguments in calls:
                function(*arguments)
            for flag in checks:
                if not flag[0]:
                    _check(loop, flags)
            for row, stack, size in stores:
                stack[n * size : (n + 1) * size] = row
            for to, source in moves:
                to[:] = source
    return True


def _check(loop: CompiledLoop, flags: Sequence[Tensor]) -> None:
    for line, holds in zip(loop.checks, flags, strict=True):
        if not holds:
            raise IndexError(f"An index or a divisor at {line} is out of range.")
