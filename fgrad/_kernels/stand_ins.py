"""Calls that some kernel or device cannot serve as they are, and what to run in their place."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fgrad import _torch
from fgrad._kernels import recurrent
from fgrad._torch.calls import (
    Func,
    aten_spellings,
    registers,
    registers_each,
    requires_grad,
    spellings,
    tensors_in,
)

# Each takes the call's arguments, and gives `NotImplemented` where the call can go on as it is.
STAND_INS: dict[Func, Func] = {}

READS_ADDRESS = spellings("data_ptr", "const_data_ptr", "untyped_storage", "storage")


@registers_each(STAND_INS, *recurrent.LAYERS)
def _recurrent(kernel: Func, *args: Any) -> Any:
    """cuDNN has a backward only in train mode, and there it draws even with no layer to drop out after."""
    call = recurrent.Call.parse(args)
    if call.train:
        is_served = not call.dropout or call.num_layers > 1
    else:
        is_served = not (torch.is_grad_enabled() and any(map(requires_grad, tensors_in(args))))
    if is_served:
        return NotImplemented
    place = 5 if call.batch_sizes is None else 6
    return kernel(*args[:place], 0.0, True, *args[place + 2 :])


@registers(STAND_INS, _torch.flatten_rnn_weights)
def _flatten_weights(weights: list[Tensor], *args: Any, **kwargs: Any) -> Any:
    """It moves them into one block of memory, which no transform can follow. cuDNN copies them otherwise."""
    is_transformed = any(map(_torch.is_wrapped, weights)) or _torch.sees_every_operation()
    return None if is_transformed else NotImplemented


@registers_each(STAND_INS, *READS_ADDRESS)
def _address(read: Func, tensor: Tensor) -> Any:
    """A derivative's wrapper has no memory of its own. Under vmap no address is right, and torch refuses."""
    if not (_torch.is_wrapped(tensor) and _torch.is_readable(tensor)):
        return NotImplemented
    with _torch.Suspension(1):
        return read(_torch.raw(tensor))


@registers_each(STAND_INS, _torch.pack_padded, *spellings("tensor_split"))
def _counts_on_cpu(func: Func, *args: Any, **kwargs: Any) -> Any:
    """The second argument must lie on the CPU, but a pass moves all of a batch to the parameters' device."""
    if len(args) < 2 or not isinstance(args[1], Tensor) or args[1].device.type == "cpu":
        return NotImplemented
    return func(args[0], args[1].cpu(), *args[2:], **kwargs)


@registers(STAND_INS, *spellings("roll"), *aten_spellings("roll"))
def _roll(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Of a 0-dim tensor, vmap would roll the examples. Outside it too, the gradient may be mapped later."""
    return NotImplemented if input.ndim else input[None].roll(*args, **kwargs).squeeze(0)
