"""The sums and means that a loss takes, and a mode that lets a handler stand in for them."""

from __future__ import annotations

import collections
import inspect
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad.calls.operands import Args, Func, Kwargs, ModelCall, operands, spellings
from fgrad.calls.watcher import Wrapper
from fgrad.errors import relays, users_place

# The function, its line, and how often that line has called it. The same for any batch.
Site = Hashable

_NAN_MEANS = frozenset(spellings("nanmean"))
_MEANS = _NAN_MEANS | {*spellings("mean")}
_SUMS = frozenset(spellings("sum", "nansum", "count_nonzero", "dot"))
_PRODUCTS = frozenset(spellings("matmul", "__matmul__", "inner"))  # sums, if they are of two vectors
_NORMS = frozenset(
    [*spellings("norm"), torch.linalg.norm, torch.linalg.vector_norm, torch.linalg.matrix_norm]
)
_LOSSES = frozenset(
    function
    for function in vars(F).values()
    if inspect.isfunction(function) and "reduction" in inspect.signature(function).parameters
)
# To the place of the labels.
_BY_CLASS = {F.cross_entropy: 1, F.nll_loss: 1, getattr(F, "linear_cross_entropy", F.nll_loss): -1}
_WATCHED = _MEANS | _SUMS | _PRODUCTS | _NORMS | _LOSSES | {torch.einsum}
_DIVISIONS = frozenset(spellings("div", "divide", "true_divide", "__truediv__"))
_WATCHED_WITH_DIVISIONS = _WATCHED | _DIVISIONS
_BRANCHES = frozenset([Tensor.__bool__, Tensor.__int__, Tensor.item])
_SELECTS = frozenset(spellings("masked_select", "nonzero", "argwhere"))


class Reduction(NamedTuple):
    func: Func
    args: Args
    kwargs: Kwargs

    @relays
    def result(self) -> Tensor:
        found: Tensor = self.func(*self.args, **self.kwargs)
        return found

    @property
    def input(self) -> Tensor:
        return operands(self.args, self.kwargs)[0]

    @property
    def is_mean(self) -> bool:
        return self.func in _MEANS or self.kwargs.get("reduction") in ("mean", "batchmean")

    @property
    def divisor(self) -> Tensor | float | None:
        """If this is a division."""
        return self.args[1] if self.func in _DIVISIONS else None

    @property
    def power(self) -> float:
        """The power of the result that adds up."""
        if self.func not in _NORMS:
            return 1
        order = self.args[1] if len(self.args) > 1 else self.kwargs.get("p", self.kwargs.get("ord"))
        return order if isinstance(order, int | float) and order > 0 else 2

    @property
    def labels(self) -> Tensor | None:
        """Of a loss by class, if they are indices."""
        labels = self.args[_BY_CLASS[self.func]] if self.func in _BY_CLASS else None
        return None if labels is None or labels.is_floating_point() else labels

    @property
    def ignored_label(self) -> int:
        return -100 if (given := self.kwargs.get("ignore_index")) is None else int(given)

    @property
    def is_weighted(self) -> bool:
        """Whether a mean divides by a sum of weights."""
        has_weight = self.kwargs.get("weight") is not None
        return has_weight and (self.labels is not None or self.func in (F.mse_loss, F.l1_loss))

    @property
    def skips_nan(self) -> bool:
        return self.func in _NAN_MEANS

    def parts(self) -> tuple[Tensor, Tensor | int]:
        """What a mean adds up, and what it divides by."""
        if self.func in _MEANS:
            add = torch.nansum if self.skips_nan else torch.sum
            count = (~self.input.isnan()).sum() if self.skips_nan else self.input.numel()
            return add(*self.args, **self.kwargs), count
        losses = self.func(*self.args, **self.kwargs | {"reduction": "none"})
        weight = self.kwargs.get("weight")
        total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
        if (labels := self.labels) is not None:
            is_counted = labels != self.ignored_label
            return total, (
                is_counted if weight is None else weight[(labels * is_counted).long()] * is_counted
            ).sum()
        if self.is_weighted:
            return total, weight.sum()  # type: ignore[union-attr]
        return total, len(self.input) if self.kwargs["reduction"] == "batchmean" else losses.numel()


class Reductions(Wrapper):
    """Calls `handler(site, reduction)` for each, and gives the loss its result."""

    def __init__(
        self, handler: Callable[[Site, Reduction], Tensor], *, without_draws: bool, with_divisions: bool
    ) -> None:
        super().__init__(without_draws)
        self._handler, self._watched = handler, _WATCHED_WITH_DIVISIONS if with_divisions else _WATCHED
        self._visits: collections.Counter[Hashable] = collections.Counter()

    def fork(self) -> Self:
        twin = super().fork()
        twin._visits = self._visits.copy()
        return twin

    @relays
    def handle(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        if func not in self._watched or not _reduces(func, args, kwargs):
            return func(*args, **kwargs)
        place = func, users_place()
        self._visits[place] += 1
        return self._handler((place, self._visits[place]), Reduction(func, args, kwargs))


class Masking(Reductions):
    """Also notes whether values have decided how many entries some tensor has, or what the loss does."""

    has_selected = has_branched = False

    def call_model(self, call: ModelCall) -> Any:
        """Models read values all the time, as to choose a kernel."""
        before, output = self.has_branched, super().call_model(call)
        self.has_branched = before
        return output

    def handle(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        if func is Tensor.__getitem__:
            self.has_selected |= any(index.dtype == torch.bool for index in operands(args[1:], {}))
        self.has_selected |= func in _SELECTS or (func is torch.where and len(args) == 1)
        self.has_branched |= func in _BRANCHES
        return super().handle(func, args, kwargs)


def _reduces(func: Func, args: Args, kwargs: Kwargs) -> bool:
    if func in _PRODUCTS:
        return all(tensor.ndim == 1 for tensor in operands(args, kwargs))
    if func in _DIVISIONS:  # by one number
        return (
            len(args) == 2 and not kwargs and isinstance(args[0], Tensor) and not getattr(args[1], "ndim", 0)
        )
    if func is torch.einsum:
        return isinstance(args[0], str) and args[0].rstrip().endswith("->")
    is_old_style = any(kwargs.get(name) is not None for name in ("size_average", "reduce"))
    return "out" not in kwargs and kwargs.get("reduction") != "none" and not is_old_style
