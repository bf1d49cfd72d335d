"""Normalizations in plain operations.

torch's kernels treat their saved statistics as constants, so beyond the plainest second derivative their
results are silently wrong.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad import _torch
from fgrad._torch import devices
from fgrad._torch.calls import Func, Kwargs


def _standardized(input: Tensor, axes: Sequence[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """And the mean and variance."""
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    mean = values.mean(tuple(axes), keepdim=True)
    centred = values - mean
    variance = (centred * centred).mean(tuple(axes), keepdim=True)
    return centred * (variance + eps).rsqrt(), mean, variance


def _affine(values: Tensor, weight: Tensor | None, bias: Tensor | None, trailing_axes: int = 0) -> Tensor:
    index = (..., *[None] * trailing_axes)
    values = values if weight is None else values * weight[index]
    return values if bias is None else values + bias[index]


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    if input.shape[-len(normalized_shape) :] != tuple(normalized_shape):
        raise RuntimeError(f"Cannot normalize shape {tuple(input.shape)} over {tuple(normalized_shape)}.")
    if input.device.type != "cpu" and devices.autocast_dtype(input):  # there it gives this kernel float32
        input = input.float()
    values = _standardized(input, range(-len(normalized_shape), 0), eps)[0]
    return _affine(values, weight, bias).to(input.dtype)


def _by_channel(
    over_batch: bool,
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    momentum: float,
    eps: float,
    **switch: bool,
) -> Tensor:
    axes = [0] * over_batch + list(range(2, input.ndim))
    count = math.prod(input.shape[axis] for axis in axes)
    if count == 1:
        raise ValueError(
            f"Expected more than 1 value per channel when training, got shape {tuple(input.shape)}"
        )
    values, mean, variance = _standardized(input, axes, eps)
    for running, statistic in ((running_mean, mean), (running_var, variance * count / (count - 1))):
        if running is not None:
            running.copy_(running * (1 - momentum) + statistic.detach().mean(0).flatten() * momentum)
    return _affine(values, weight, bias, input.ndim - 2).to(input.dtype)


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    axes = [axis for axis in range(v.ndim) if dim == -1 or axis != dim % v.ndim]
    wide = v.to(torch.promote_types(v.dtype, torch.float32))  # squares overflow in half precision
    squares = (wide * wide.conj()).real
    scaled = wide * g * (squares.sum(axes, keepdim=True) if axes else squares).rsqrt()
    return scaled.to(torch.promote_types(v.dtype, g.dtype))


SPELLED_OUT: dict[Func, Func] = {
    F.layer_norm: _layer_norm,
    torch.layer_norm: _layer_norm,
    F.batch_norm: lambda *args, **kwargs: _by_channel(True, *args, **kwargs),
    F.instance_norm: lambda *args, **kwargs: _by_channel(False, *args, **kwargs),
    torch.batch_norm: lambda x, w, b, mean, var, *options: F.batch_norm(x, mean, var, w, b, *options[:3]),
    torch.instance_norm: lambda x, w, b, mean, var, *options: F.instance_norm(
        x, mean, var, w, b, *options[:3]
    ),
    _torch.weight_norm: weight_norm,
}


def with_scale(kwargs: Kwargs) -> Kwargs:
    """With a shift alone, the second derivatives of batch and instance norm are wrong in eval mode too."""
    bias = kwargs.get("bias")
    if bias is None or kwargs.get("weight", bias) is not None:
        return kwargs
    return kwargs | {"weight": torch.ones(bias.shape, dtype=bias.dtype, device=bias.device)}


def uses_running_statistics(kwargs: Kwargs) -> bool:
    """Then the layer is linear, and its kernel is right."""
    return not (kwargs.get("training", True) and kwargs.get("use_input_stats", True))
