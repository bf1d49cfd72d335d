"""Recurrent layers, whose kernels torch cannot map."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fgrad import _torch
from fgrad._batching.watcher import HANDLERS, REWRITES, MapWatcher
from fgrad._core.watcher import is_differentiated
from fgrad._kernels import recurrent
from fgrad._torch.calls import Func, map_tensors, registers, registers_each, tensors_in


@registers_each(REWRITES, *recurrent.LAYERS)
def _spelled_out(kernel: Func, watcher: MapWatcher, *args: Any) -> Any:
    return NotImplemented if _can_join(watcher, args) else recurrent.LAYERS[kernel](*args)


def _can_join(watcher: MapWatcher, args: tuple[Any, ...]) -> bool:
    """Whether one call of the kernel serves all examples. It is trusted only for its values."""
    call = recurrent.Call.parse(args)
    if call.batch_sizes is not None or watcher.is_mapped(call.weights) or not watcher.level.is_only:
        return False
    return not (_torch.is_tracing() or any(map(is_differentiated, tensors_in(args))))


@registers_each(HANDLERS, *recurrent.LAYERS)
def _joined(kernel: Func, watcher: MapWatcher, *args: Any) -> tuple[Tensor, ...]:
    """The examples join the kernel's own batch axis."""
    call, level = recurrent.Call.parse(args), watcher.level

    def join(tensor: Tensor) -> Tensor:
        return level.unwrap(tensor).transpose(0, 1).flatten(1, 2).contiguous()

    def part(tensor: Tensor) -> Tensor:
        """Laid out as it is for one example, whose code may view it."""
        each = tensor.unflatten(1, (level.size, tensor.shape[1] // level.size))
        return level.wrap(each.transpose(0, 1).contiguous())

    steps = call.input.transpose(0, 1) if call.batch_first else call.input
    with level.suspended():
        results = kernel(join(steps), map_tensors(join, call.hx), *args[2:-1], False)
        output, *finals = map(part, results)
    return output.transpose(0, 1) if call.batch_first else output, *finals


@registers(HANDLERS, recurrent.recurrent_layer)
def _step_by_step(watcher: MapWatcher, *args: Any) -> Any:
    with watcher:
        return recurrent.sweep(*args)


@registers(REWRITES, _torch.flatten_rnn_weights)
def _keep_weights_apart(watcher: MapWatcher, *args: Any, **kwargs: Any) -> None:
    """Only cuDNN's fused kernel wants them in one block."""
