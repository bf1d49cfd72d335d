"""A tensor's values for all examples of every vmap that maps it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from torch import Tensor
from torch._C import _functorch as functorch
from torch._subclasses.fake_tensor import FakeTensor

from fgrad import _torch


@contextlib.contextmanager
def outside() -> Iterator[None]:
    """No transform or watcher sees the calls. A tracer does."""
    with _torch.functions_unwatched(), _torch.Suspension(1):
        yield


def opened(tensor: Tensor) -> tuple[Tensor, list[int]]:
    """Constant values with a leading axis for each map, and the levels of those. Call it `outside`."""
    values, *wrappers = reversed(list(_torch.layers(tensor)))
    maps = list(filter(functorch.is_batchedtensor, wrappers))
    axes = list(range(values.ndim))
    leading = [axes.pop(functorch.maybe_get_bdim(layer)) for layer in maps]
    values = values.detach()
    return values.permute(*leading, *axes) if maps else values, list(map(_torch.level_of, maps))


def mapped(values: Tensor, levels: Sequence[int]) -> Tensor:
    """The inverse of `opened`."""
    for level in levels:
        values = functorch._add_batch_dim(values, 0, level)
    return values


def has_values(tensor: Tensor) -> bool:
    values = _torch.raw(tensor)
    return not (isinstance(values, FakeTensor) or values.is_meta)
