"""Outputs that share memory only because the compiler dropped `x * 1`, or computed two equal results once."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from torch import Tensor

from fgrad import _torch


def owners(outputs: Sequence[Tensor], given: Iterable[Tensor]) -> list[int | None]:
    """For each output, the first output with the same memory. None where a given tensor has it."""
    first: dict[int, int | None] = dict.fromkeys(map(_torch.storage_key, given))
    return [first.setdefault(_torch.storage_key(output), n) for n, output in enumerate(outputs)]


def wrongly_shared(
    outputs: Sequence[Tensor], inputs: Iterable[Tensor], expected: Sequence[int | None]
) -> list[int]:
    """The outputs to copy, given the `owners` of the uncompiled function's."""
    return [
        n
        for n, owner in enumerate(owners(outputs, inputs))
        if expected[n] is not None and (owner is None or expected[owner] != expected[n])
    ]
