"""The calls at which the examples of a batch meet, and which of their axes run over examples."""

from __future__ import annotations

import collections
import enum
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad._core.interceptor import Interceptor
from fgrad._dataset.objective.reductions import DIVISIONS, LOSSES, Site
from fgrad._torch.calls import METADATA, Args, Func, Kwargs, spellings
from fgrad.errors import relays, users_place

SUMS, MEANS = frozenset(spellings("sum")), frozenset(spellings("mean"))
SOFTMAXES = frozenset([F.softmax, *spellings("softmax")])
LOG_SOFTMAXES = frozenset([F.log_softmax, *spellings("log_softmax")])
LOGSUMEXPS = frozenset(spellings("logsumexp"))
_OF_THE_INPUT = SUMS | MEANS | SOFTMAXES | LOG_SOFTMAXES | LOGSUMEXPS | {F.batch_norm}
_KINDS = _OF_THE_INPUT | LOSSES | DIVISIONS | {Tensor.__getitem__}


class Axis(enum.Enum):
    FIXED = enum.auto()
    EVEN = enum.auto()  # each example has as many entries
    SELECTED = enum.auto()  # by a mask over the examples


Axes = dict[Site, tuple[Axis, ...]]


def mask_in(index: Any) -> Tensor | None:
    first = index[0] if isinstance(index, tuple) and index else index
    return first if isinstance(first, Tensor) and first.dtype == torch.bool and first.ndim else None


class AtSites(Interceptor):
    """Hands each such call to `at`, with its site and the sizes that may grow with the batch."""

    keeps_tensors = True  # a checkpoint would come to its sites again

    def __init__(self) -> None:
        super().__init__()
        self.way: set[Hashable] = set()  # what tells one way through the loss from another
        self._visits: collections.Counter[Hashable] = collections.Counter()

    def at(self, site: Site, sizes: Sequence[float], func: Func, args: Args, kwargs: Kwargs) -> Any:
        raise NotImplementedError

    @relays
    def call(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        if func not in METADATA:
            self.way.add(func)
        if func not in _KINDS or (sizes := _sizes(func, args, kwargs)) is None:
            return func(*args, **kwargs)
        place = func, users_place(), len(sizes)
        self._visits[place] += 1
        site = place, self._visits[place]
        result = self.at(site, sizes, func, args, kwargs)
        self.way.add((site, all(sizes), bool(result.numel())))
        return result


def _sizes(func: Func, args: Args, kwargs: Kwargs) -> Sequence[float] | None:
    if not (args and isinstance(args[0], Tensor)) or "out" in kwargs or args[0].is_sparse:
        return None
    if func is Tensor.__getitem__:
        return None if (mask := mask_in(args[1])) is None else mask.shape
    if func in DIVISIONS:
        return [args[1]] if len(args) == 2 and not kwargs and type(args[1]) in (int, float) else None
    return args[0].shape


class Survey(AtSites):
    """Notes the sizes at each site."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[Site, Sequence[float]] = {}
        self.selected: dict[Site, set[int]] = {}  # the counts that masks had selected by then
        self._counts: set[int] = set()

    def at(self, site: Site, sizes: Sequence[float], func: Func, args: Args, kwargs: Kwargs) -> Any:
        result = func(*args, **kwargs)
        self.sizes[site], self.selected[site] = sizes, set(self._counts)
        if func is Tensor.__getitem__:
            self._counts.add(len(result))
        return result


def find_axes(surveys: Sequence[tuple[int, Survey]]) -> Axes:
    """From runs on several numbers of examples. What is not known stays fixed, which a check then refutes."""

    def axis(site: Site, place: int) -> Axis:
        seen = [(size, s.sizes[site][place], s.selected[site]) for size, s in surveys if site in s.sizes]
        if len({length for _, length, _ in seen}) == 1:
            return Axis.FIXED
        if all(length in counts for _, length, counts in seen):
            return Axis.SELECTED
        return (
            Axis.EVEN
            if all(length * seen[0][0] == seen[0][1] * size for size, length, _ in seen)
            else Axis.FIXED
        )

    return {
        site: tuple(axis(site, n) for n in range(len(sizes))) for site, sizes in surveys[0][1].sizes.items()
    }
