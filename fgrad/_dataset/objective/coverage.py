"""Which way a batch takes through a loss. A batch that takes a new one may have terms that others lack.

Values alone miss a term that is small beside rounding, or that all the examples of a batch have.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from fgrad import _torch, tree
from fgrad._core.interceptor import Interceptor
from fgrad._core.trees import map_tensor_leaves, tensor_leaves
from fgrad._core.watcher import ModelCall
from fgrad._dataset.objective.reductions import REDUCTIONS, Reduction
from fgrad._torch import dispatch
from fgrad._torch.calls import METADATA, Args, Func, Kwargs, operands
from fgrad.errors import relays, users_place
from fgrad.tree.core import Tree

# The calls, each with what was blank among its operands.
Coverage = set[Hashable]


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
        return func(*args, **kwargs)


def _blank(tensor: Tensor) -> bool | None:
    """False if it is all zero, True if it is a mask of all, and otherwise None."""
    with _torch.functions_unwatched(), _torch.Suspension(1):
        tensor = _torch.raw(tensor)
        if not dispatch.is_strided(tensor):
            return None
        if not tensor.any():
            return False
        return True if tensor.dtype == torch.bool and tensor.all() else None
