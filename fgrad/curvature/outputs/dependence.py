"""Whether what is left of one example's loss, with its outputs held constant, is more than a penalty."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fgrad import _torch
from fgrad._core.interceptor import Intercepting, Interceptor
from fgrad._core.plan import UNFUSED
from fgrad._dataset.training import Training
from fgrad._torch.calls import (
    METADATA,
    Args,
    Func,
    Kwargs,
    map_tensors,
    operands,
    requires_grad,
    spellings,
    tensors_in,
    written,
)
from fgrad.curvature.outputs.head import Splitter
from fgrad.errors import relays
from fgrad.transforms.reverse import Reverse, gradients, record

_READS_NO_VALUES = METADATA | {
    *spellings("new_zeros", "new_ones", "new_full", "new_empty", "new_tensor"),
    *spellings("zeros_like", "ones_like", "full_like", "empty_like"),
}
_JOINS = frozenset(spellings("cat", "concat", "concatenate", "stack"))
_READS_THE_FIRST = frozenset(spellings("to", "type_as", "view_as", "reshape_as", "expand_as"))


def uses_data(training: Training, splitter: Splitter) -> bool:
    """Of the first example. A penalty meets the data only as one number, in which the loss is linear."""
    examples, count = training.first().examples, len(training.params.marked)
    flow = _DataFlow([], [])

    def remainder(given: list[Tensor]) -> tuple[Tensor, None]:
        nonlocal flow
        # Copies, since a penalty may read the memory of the whole data set.
        tensors = [
            t if axis is None else t.clone() for t, axis in zip(given[count:], examples.axes, strict=True)
        ]
        data = [t for t, axis in zip(tensors, examples.axes, strict=True) if axis is not None]
        params, batch = training.params.like_marked(given[:count]), examples.batch(tensors, [0])
        with Intercepting(flow := _DataFlow(given[:count], data)):
            return splitter(params, batch, lambda head: head.remainder), None

    def finish(scope: Reverse, leaves: list[Tensor], value: Tensor) -> bool:
        slopes = gradients(value, flow.meetings, None, True, True) if value.requires_grad else []
        for place, g in enumerate(slopes):
            # Penalties may also be listed beside the loss, and then summed.
            if g is not None and g.numel() > 1 and (g != g.flatten()[0] * (place in flow.joined)).any():
                return True
        curved = [g for g in slopes if g is not None and g.requires_grad]
        weights = [torch.arange(1, g.numel() + 1).sin().reshape(g.shape).to(g) for g in curved]
        bends = gradients(curved, leaves, weights, False, True) if curved else []
        return any(g is not None and bool(g.any()) for g in bends)

    return record(remainder, training.params.marked, examples.subset([0]), finish, UNFUSED)[2]


class _DataFlow(Interceptor):
    """`meetings` has a view for each use of a function of the parameters alone together with the data."""

    def __init__(self, params: list[Tensor], data: list[Tensor]) -> None:
        # By storage, so that views and writes count. Holding the tensors keeps the keys from being reused.
        self._of_params, self._of_data = _by_storage(params), _by_storage(data)
        self.meetings: list[Tensor] = []
        self.joined: set[int] = set()  # the places of those by `cat` or `stack`

    @relays
    def call(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        if func in _READS_NO_VALUES:
            return func(*args, **kwargs)
        read = operands(args, kwargs)[: 1 if func in _READS_THE_FIRST else None]
        targets, sources = written(func, args, kwargs), _by_storage(read)
        has_data = not sources.keys().isdisjoint(self._of_data)
        alone = {id(tensor) for tensor in read if self._is_of_params_alone(tensor)}
        if has_data and alone and torch.is_grad_enabled() and func is not torch.autograd.grad:
            met, before = alone - set(map(id, targets)), len(self.meetings)
            args, kwargs = map_tensors(lambda t: self._meet(t) if id(t) in met else t, (args, kwargs))
            if func in _JOINS:
                self.joined.update(range(before, len(self.meetings)))
        result = func(*args, **kwargs)
        made = {key: t for key, t in _by_storage(tensors_in([result])).items() if key not in sources}
        if has_data or alone:
            (self._of_data if has_data else self._of_params).update(made | _by_storage(targets))
        return result

    def _is_of_params_alone(self, tensor: Tensor) -> bool:
        key = _torch.storage_key(tensor)
        return key in self._of_params and key not in self._of_data and requires_grad(tensor)

    def _meet(self, tensor: Tensor) -> Tensor:
        if tensor.layout != torch.strided:
            return tensor
        view = tensor.view_as(tensor)
        if (raw := _torch.raw(view)).requires_grad:
            self.meetings.append(raw)
        return view


def _by_storage(tensors: list[Tensor]) -> dict[int, Tensor]:
    return {_torch.storage_key(tensor): tensor for tensor in tensors}
