"""Second derivatives for the operations that lack them, as the way back through a training step needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad._core.trees import has_gradient
from fgrad._core.watcher import is_differentiated, redispatch
from fgrad._kernels.bags import embedding_bag
from fgrad._torch.calls import Args, Func, Kwargs, map_tensors, name_of, operands, tensors_in
from fgrad._torch.devices import autocast_settings, under_autocast
from fgrad.errors import relays
from fgrad.transforms.attach import Tensors, attach
from fgrad.transforms.contexts import FunctionContext, as_tuple
from fgrad.transforms.differences import Operation, detached
from fgrad.transforms.second_order import Approximating, Call

T = TypeVar("T")

_BY_DIFFERENCES = {F.ctc_loss, F.multi_margin_loss, F.multilabel_margin_loss, torch.segment_reduce}
if torch.__version__ < "2.13":
    _BY_DIFFERENCES.add(F.grid_sample)
if torch.__version__ < "2.14":
    _BY_DIFFERENCES.add(F.pdist)
_CHANGED = frozenset([*_BY_DIFFERENCES, F.embedding, F.embedding_bag])


def twice_differentiable(function: Callable[[], T]) -> T:
    """Run the function so that its gradient can be differentiated once more, in reverse mode.

    It must run under a watcher whose plan is unfused, which sees to attention and the like.
    """
    return _Twice().around(function)


class _Twice(Approximating):
    @relays
    def call(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        if func not in _CHANGED or not any(map(is_differentiated, operands(args, kwargs))):
            return redispatch(func, args, kwargs)
        if func is F.embedding:
            return func(*args, **kwargs | {"sparse": False})
        if func is F.embedding_bag:
            return embedding_bag(*args, **kwargs)
        return _kernel(func, args, kwargs)

    def approximate(self, call: Call, found: Sequence[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
        slots = [n for n, g in enumerate(found[: len(call.args)]) if has_gradient(g) and call.needs[n]]
        used = [n for n, g in enumerate(cotangents) if has_gradient(g)]
        if not (slots and used):
            return tuple(found)

        def run(tensors: Tensors, vectors: Tensors) -> tuple[Tensors, Tensors]:
            args, ctx = _filled(call.args, tensors), FunctionContext(needs_input_grad=call.needs)
            with call.autocast:
                outputs = as_tuple(ctx.run_forward(call.function, args, call.kwargs))
            given = {n: torch.zeros_like(o) for n, o in enumerate(outputs) if isinstance(o, Tensor)}
            given = (given if ctx.fgrad_wants_zeros else {}) | dict(zip(used, vectors, strict=True))
            values = [outputs[n].clone() for n in used]  # backward may use their memory
            grads = as_tuple(call.function.backward(ctx, *map(given.get, range(len(outputs)))))
            return values, [grads[n].sum_to_size(args[n].shape) for n in slots]

        varying = [len(tensors_in(call.args[:n])) for n in slots]
        linked = Operation(call.function.__name__, run, varying).differentiable(
            [found[n].sum_to_size(call.args[n].shape) for n in slots],
            tensors_in(call.args),
            [cotangents[n] for n in used],
        )
        changed = dict(zip(slots, linked, strict=True))
        return tuple(changed.get(n, g) for n, g in enumerate(found))


def _kernel(func: Func, args: Args, kwargs: Kwargs) -> Tensor:
    """One of torch's, with one output."""
    tensors, autocast = operands(args, kwargs), autocast_settings()
    varying = [place for place, tensor in enumerate(tensors) if is_differentiated(tensor)]

    def forward(given: Tensors) -> Tensor:
        own_args, own_kwargs = _filled((args, kwargs), given)
        output: Tensor = func(*own_args, **own_kwargs)
        return output

    def run(given: Tensors, cotangents: Tensors) -> tuple[Tensors, Tensors]:
        given = detached(given)
        inputs = [given[place].requires_grad_() for place in varying]
        with torch.enable_grad(), under_autocast(autocast):
            output = forward(given)
        return [output.detach()], torch.autograd.grad(output, inputs, cotangents)

    backward = Operation(name_of(func), run, varying, takes_float64=True).backward
    return attach([tensors[place] for place in varying], [forward(detached(tensors))], tensors, backward)[0]


def _filled(arguments: Any, tensors: Tensors) -> Any:
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), arguments)
