"""Indexing by a scalar tensor, without reading its value: in a loop, each step has another."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from torch import Tensor

from fgrad import _torch
from fgrad._core.indices import first_axes, index_parts, is_scalar_index
from fgrad._torch.calls import Args, Func, Kwargs, operands, written


class Gathers:
    """torch gives a view for `x[i]`, and this gives a copy. It gives up where code could tell them apart."""

    def __init__(self, give_up: Callable[[str], NoReturn]) -> None:
        self._give_up = give_up
        self._made: list[tuple[Tensor, Any, Tensor]] = []  # base, index and copy
        # Memory that has missed a write, with the copies that got it. None where the base got it.
        self._stale: dict[int, list[Tensor | None]] = {}

    def call(self, run: Callable[[Func, Args, Kwargs], Any], func: Func, args: Args, kwargs: Kwargs) -> Any:
        """`run` makes a call as it stands."""
        is_indexing = func in (Tensor.__getitem__, Tensor.__setitem__)
        is_gathered = is_indexing and any(map(is_scalar_index, index_parts(args[1])))
        if is_gathered and func is Tensor.__setitem__:
            self._note_write_back(*args)
        self.check(operands(args, kwargs))
        for target in written(func, args, kwargs):
            self._note_write(_torch.storage_key(target))
        if not is_gathered:
            return run(func, args, kwargs)
        result = _indexed(run, args[0], index_parts(args[1]), args[2:])
        if func is Tensor.__getitem__:
            self._made.append((args[0], args[1], result))
        return result

    def check(self, tensors: Iterable[Tensor]) -> None:
        if self._stale and any(_torch.storage_key(tensor) in self._stale for tensor in tensors):
            self._give_up(
                "changes a tensor and reads a view of it that a tensor's value chose. Clone the view"
            )

    def _note_write(self, memory: int) -> None:
        for base, _, copy in self._made:
            if _torch.storage_key(copy) == memory:
                self._miss(base, copy)
            elif _torch.storage_key(base) == memory:
                self._miss(copy, None)

    def _miss(self, tensor: Tensor, source: Tensor | None) -> None:
        memory = _torch.storage_key(tensor)
        is_news = memory not in self._stale
        self._stale.setdefault(memory, []).append(source)
        if is_news:  # on to the views of a view
            for base, _, copy in self._made:
                if _torch.storage_key(copy) == memory and source is not None:
                    self._miss(base, copy)
                elif _torch.storage_key(base) == memory and copy is not source:
                    self._miss(copy, None)

    def _note_write_back(self, target: Tensor, index: Any, value: Any) -> None:
        """`x[i] += 1` writes to the copy, and then assigns that."""
        memory = _torch.storage_key(target)
        is_same = any(base is target and at is index and copy is value for base, at, copy in self._made)
        if is_same and all(source is value for source in self._stale.get(memory, ())):
            self._stale.pop(memory, None)


def _indexed(run: Callable[[Func, Args, Kwargs], Any], tensor: Tensor, parts: list[Any], value: Args) -> Any:
    """Gets the part of the tensor, or sets it to the one `value`."""
    func = Tensor.__setitem__ if value else Tensor.__getitem__
    for place, (axis, part) in enumerate(zip(first_axes(tensor, parts), parts, strict=True)):
        if is_scalar_index(part):
            index = (*[slice(None)] * axis, part.long()[None])
            slab = tensor[index]
            result = _indexed(run, slab, [*parts[:place], 0, *parts[place + 1 :]], value)
            return run(func, (tensor, index, slab), {}) if value else result
    return run(func, (tensor, tuple(parts), *value), {})
