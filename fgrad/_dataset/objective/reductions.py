"""The sums and means that a loss takes, and an interceptor that lets a handler stand in for them."""

from __future__ import annotations

import collections
import inspect
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad._core.interceptor import Interceptor
from fgrad._torch.calls import Args, Func, Kwargs, map_tensors, operands, spellings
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
LOSSES = frozenset(
    function
    for function in vars(F).values()
    if inspect.isfunction(function) and "reduction" in inspect.signature(function).parameters
)
# To the place of the labels.
_BY_CLASS = {F.cross_entropy: 1, F.nll_loss: 1, getattr(F, "linear_cross_entropy", F.nll_loss): -1}
_WATCHED = _MEANS | _SUMS | _PRODUCTS | _NORMS | LOSSES | {torch.einsum}
DIVISIONS = frozenset(spellings("div", "divide", "true_divide", "__truediv__"))
REDUCTIONS = _WATCHED | DIVISIONS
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
        return self.args[1] if self.func in DIVISIONS else None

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
    def ignores_some(self) -> bool:
        """Of its labels."""
        return self.labels is not None and bool((self.labels == self.ignored_label).any())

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
            if not self.skips_nan:
                return torch.sum(*self.args, **self.kwargs), self.input.numel()
            args, kwargs = map_tensors(lambda tensor: ~tensor.isnan(), (self.args, self.kwargs))
            return torch.nansum(*self.args, **self.kwargs), torch.sum(*args, **kwargs)
        losses = self.func(*self.args, **self.kwargs | {"reduction": "none"})
        total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
        if self.labels is not None:
            return total, self.counted_labels()
        if self.is_weighted:
            return total, self.kwargs["weight"].sum()
        return total, len(self.input) if self.kwargs["reduction"] == "batchmean" else losses.numel()

    def counted_labels(self) -> Tensor:
        """The sum of their weights."""
        labels, weight = self.labels, self.kwargs.get("weight")
        assert labels is not None
        is_counted = labels != self.ignored_label
        found: Tensor = is_counted if weight is None else weight[(labels * is_counted).long()] * is_counted
        return found.sum()


class Reductions(Interceptor):
    """Calls `handler(site, reduction)` for each, and gives the loss its result."""

    has_selected = False  # whether values have decided how many entries some tensor has

    def __init__(
        self, handler: Callable[[Site, Reduction], Tensor], *, without_draws: bool, with_divisions: bool
    ) -> None:
        super().__init__(without_draws)
        self._handler, self._watched = handler, REDUCTIONS if with_divisions else _WATCHED
        self._visits: collections.Counter[Hashable] = collections.Counter()

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _visits=self._visits.copy())
        return twin

    @relays
    def call(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        self.has_selected |= _selects(func, args)
        if func is F.normalize and kwargs["p"] == 1:  # a division by a sum, which it would hide
            total = self.call(torch.sum, (args[0].abs(), kwargs["dim"]), {"keepdim": True})
            return torch.div(args[0], total.clamp_min(kwargs["eps"]), out=kwargs["out"])
        if func not in self._watched or not _reduces(func, args, kwargs):
            return func(*args, **kwargs)
        place = func, users_place()
        self._visits[place] += 1
        return self._handler((place, self._visits[place]), Reduction(func, args, kwargs))


def _selects(func: Func, args: Args) -> bool:
    if func is Tensor.__getitem__:
        return any(index.dtype == torch.bool for index in operands(args[1:], {}))
    return func in _SELECTS or (func is torch.where and len(args) == 1)


def _reduces(func: Func, args: Args, kwargs: Kwargs) -> bool:
    if func in _PRODUCTS:
        return all(tensor.ndim == 1 for tensor in operands(args, kwargs))
    if func in DIVISIONS:  # by one number
        return (
            len(args) == 2 and not kwargs and isinstance(args[0], Tensor) and not getattr(args[1], "ndim", 0)
        )
    if func is torch.einsum:
        return isinstance(args[0], str) and args[0].rstrip().endswith("->")
    is_old_style = any(kwargs.get(name) is not None for name in ("size_average", "reduce"))
    return "out" not in kwargs and kwargs.get("reduction") != "none" and not is_old_style
