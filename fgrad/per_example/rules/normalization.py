"""The scales and shifts of normalization layers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad import _torch
from fgrad._factors.terms import Dense, Term, wide
from fgrad._torch.calls import registers
from fgrad.per_example.tape import RULES, NoRule, Tape

# (input, scale, shift) -> output
Normalize = Callable[[Tensor, Tensor | None, Tensor | None], Tensor]


def _affine(
    tape: Tape,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalize: Normalize,
    item_axes: int,
    channel_axes: int,
) -> Tensor:
    """The last `item_axes` axes are one item of a batch. The scale spans the first `channel_axes` of them."""
    scale, shift = tape.plain(weight), tape.plain(bias)
    if not (tape.is_shared(weight) or tape.is_shared(bias)) or input.is_complex() or not input.numel():
        raise NoRule
    x = tape.examples(input)
    items = x.reshape(-1, *x.shape[x.ndim - item_axes :])
    output = normalize(items, scale, shift)
    size, channels = len(x), items.shape[1 : 1 + channel_axes]
    layout = (size, len(items) // size, math.prod(channels), -1)

    def per_channel(values: Tensor) -> Term:
        return Dense.of(values.reshape(layout).sum((1, 3)).reshape(size, *channels))

    tape.record(
        output,
        (weight, lambda g: per_channel(g * normalize(wide(items), None, None))),
        (bias, lambda g: per_channel(wide(g))),
    )
    return _torch.reshape_untracked(output, x.shape)


@registers(RULES, F.layer_norm, torch.layer_norm)
def _layer_norm(
    tape: Tape,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    def normalize(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
        return F.layer_norm(x, normalized_shape, scale, shift, eps)

    return _affine(tape, input, weight, bias, normalize, len(normalized_shape), len(normalized_shape))


@registers(RULES, F.rms_norm, torch.rms_norm)
def _rms_norm(
    tape: Tape,
    input: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    def normalize(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
        return F.rms_norm(x, normalized_shape, scale, eps)

    return _affine(tape, input, weight, None, normalize, len(normalized_shape), len(normalized_shape))


@registers(RULES, F.group_norm)
def _group_norm(
    tape: Tape,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    def normalize(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
        return torch.group_norm(x, num_groups, scale, shift, eps)

    return _affine(tape, input, weight, bias, normalize, input.ndim - 1, 1)


@registers(RULES, F.instance_norm)
def _instance_norm(
    tape: Tape,
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not use_input_stats:
        output: Tensor = _batch_norm(
            tape, input, running_mean, running_var, weight, bias, False, momentum, eps
        )
    elif running_mean is None and running_var is None and math.prod(input.shape[2:]) > 1:
        output = _group_norm(tape, input, input.shape[1], weight, bias, eps)
    else:
        raise NoRule
    return output


@registers(RULES, F.batch_norm)
def _batch_norm(
    tape: Tape,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if training or running_mean is None or running_var is None or tape.is_mapped(running_mean, running_var):
        raise NoRule
    # Copies, because a later call in train mode would change them unseen.
    mean, variance = running_mean.clone(), running_var.clone()

    def normalize(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
        statistics = (
            (mean, variance)
            if scale is not None or shift is not None
            else (mean.to(x.dtype), variance.to(x.dtype))
        )
        return F.batch_norm(x, *statistics, scale, shift, False, momentum, eps)

    return _affine(tape, input, weight, bias, normalize, input.ndim - 1, 1)
