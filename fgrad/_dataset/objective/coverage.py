"""Which way a batch takes through a loss. A batch that takes a new one may have terms that others lack.

Values alone miss a term that is small beside rounding, or that all the examples of a batch have.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad import _torch, tree
from fgrad._core.interceptor import Interceptor
from fgrad._core.trees import map_tensor_leaves, tensor_leaves
from fgrad._core.watcher import ModelCall
from fgrad._dataset.objective.reductions import LOSSES, REDUCTIONS, Reduction, Site
from fgrad._torch import dispatch
from fgrad._torch.calls import METADATA, Args, Func, Kwargs, operands
from fgrad.errors import relays, users_place
from fgrad.tree.core import Tree

# The calls, each with what was blank among its operands.
Coverage = set[Hashable]


class OneCall(NamedTuple):
    """A loss that is the very result of one mean cross-entropy, as Hugging Face's models return it."""

    site: Site
    divisor: Tensor
    is_in_model: bool  # which took the batch's own tensors
    is_by_example: bool  # whether it has one label for each


class Covering(Interceptor):
    """Notes the coverage of one run, on a batch of `size` examples.

    `outputs` has those of the models, if each took tensors of the batch and gave a row for each example.
    """

    without_draws = True

    def __init__(self, batch: tuple[Any, ...], size: int) -> None:
        self.coverage = Coverage()
        self.outputs: list[Tree] | None = []
        self._visits: collections.Counter[Hashable] = collections.Counter()
        self._given, self._size, self._is_in_model = set(map(id, tensor_leaves(batch))), size, False
        self._losses: list[tuple[Tensor, int, OneCall | None]] = []  # with the result's version
        self._models_take_batch = True
        self.one_call: OneCall | None = None

    def finish(self, value: Tensor) -> Tensor:
        if len(self._losses) == 1:
            result, version, call = self._losses[0]
            if call and result is value and _torch.version(value) == version:
                self.one_call = call._replace(is_in_model=call.is_in_model and self._models_take_batch)
        self._losses.clear()
        return value

    def call_model(self, call: ModelCall) -> Any:
        """The way through a model counts only if it returns a loss."""
        outer = self.coverage, self._is_in_model
        inner = Coverage()
        self.coverage, self._is_in_model = inner, True
        try:
            output = super().call_model(call)
        finally:
            self.coverage, self._is_in_model = outer
        takes_batch = self._given.issuperset(map(id, tensor_leaves((call.args, call.kwargs))))
        self._models_take_batch &= takes_batch
        if any(isinstance(x, (int, float)) or getattr(x, "ndim", None) == 0 for x in tree.leaves(output)):
            self.coverage |= inner
            self.outputs = None
        elif not takes_batch or any(tensor.size(0) != self._size for tensor in tensor_leaves(output)):
            self.outputs = None
        elif self.outputs is not None and not self._is_in_model:
            with _torch.functions_unwatched():  # copies, since the rest of the loss may write to them
                self.outputs.append(map_tensor_leaves(lambda tensor: tensor.detach().clone(), output))
        return output

    @relays
    def call(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        if func in REDUCTIONS or not (self._is_in_model or func in METADATA):
            place = func, users_place()
            self._visits[place] += 1
            blanks = tuple(map(_blank, operands(args, kwargs)))
            self.coverage.add(
                (place, self._visits[place], blanks, Reduction(func, args, kwargs).ignores_some)
            )
        result = func(*args, **kwargs)
        if func in LOSSES:
            self._losses.append((result, _torch.version(result), self._as_one(Reduction(func, args, kwargs))))
        return result

    def _as_one(self, call: Reduction) -> OneCall | None:
        is_old_style = call.kwargs.get("size_average") is not None or call.kwargs.get("reduce") is not None
        if call.func is not F.cross_entropy or call.labels is None or not call.is_mean or is_old_style:
            return None
        if call.is_weighted:  # the weights might be negative, or learnt
            return None
        is_by_example = call.labels.numel() == self._size and not call.ignores_some
        return OneCall(
            ((call.func, users_place()), 1), call.counted_labels(), self._is_in_model, is_by_example
        )


def _blank(tensor: Tensor) -> bool | None:
    """False if it is all zero, True if it is a mask of all, and otherwise None."""
    with _torch.functions_unwatched(), _torch.Suspension(1):
        tensor = _torch.raw(tensor)
        if not dispatch.is_strided(tensor):
            return None
        if not tensor.any():
            return False
        return True if tensor.dtype == torch.bool and tensor.all() else None
