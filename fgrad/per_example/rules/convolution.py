"""Convolutions of one to three dimensions, plain and transposed."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad import _torch
from fgrad._factors.convolution import Convolution, Geometry
from fgrad._factors.terms import Dense, Term, wide
from fgrad.per_example.tape import RULES, NoRule, Tape

Sizes = int | Sequence[int]


def _per_axis(sizes: Sizes, axes: int) -> tuple[int, ...]:
    sizes = tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)
    return tuple(map(int, sizes * axes if len(sizes) == 1 else sizes))


def _convolve(
    axes: int,
    tape: Tape,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    output_padding: Sizes | None = None,  # given only for a transposed convolution
) -> Tensor:
    kernel, shift = tape.plain(weight), tape.plain(bias)
    is_ordinary = kernel.ndim == axes + 2 and input.ndim - axes in (1, 2) and not kernel.is_complex()
    if not (is_ordinary and input.numel() and (tape.is_shared(weight) or tape.is_shared(bias))):
        raise NoRule
    x = tape.examples(input)
    size, leading = len(x), x.shape[: -axes - 1]
    images = x.reshape(-1, *x.shape[-axes - 1 :])
    stride, dilation = _per_axis(stride, axes), _per_axis(dilation, axes)
    if isinstance(padding, str):
        images, padding = _named_padding(padding, images, kernel, stride, dilation)
    geometry = Geometry(stride, _per_axis(padding, axes), dilation, groups)
    if output_padding is None:
        output = getattr(F, f"conv{axes}d")(images, kernel, shift, stride, geometry.padding, dilation, groups)
    else:
        transposed = getattr(F, f"conv_transpose{axes}d")
        output = transposed(images, kernel, shift, stride, geometry.padding, output_padding, groups, dilation)

    def weight_term(g: Tensor) -> Term:
        inputs, grads = images.to(g.dtype), g
        if output_padding is not None:  # the gradient of a transposed convolution has the two swapped
            fitting = geometry.output_size(g.shape[2:], kernel.shape[2:])
            extra = [
                side
                for want, have in zip(fitting[::-1], images.shape[:1:-1], strict=True)
                for side in (0, want - have)
            ]
            inputs, grads = g, F.pad(inputs, extra) if any(extra) else inputs
        return Convolution(
            tuple(kernel.shape), inputs.unflatten(0, (size, -1)), grads.unflatten(0, (size, -1)), geometry
        )

    def bias_term(g: Tensor) -> Term:
        return Dense.of(wide(g).reshape(size, -1, g.shape[1], math.prod(g.shape[2:])).sum((1, 3)))

    tape.record(output, (weight, weight_term), (bias, bias_term))
    return _torch.reshape_untracked(output, (*leading, *output.shape[1:]))


def _named_padding(
    name: str, images: Tensor, kernel: Tensor, stride: Sequence[int], dilation: Sequence[int]
) -> tuple[Tensor, Sizes]:
    if name == "valid":
        return images, 0
    if name != "same" or set(stride) != {1}:
        raise NoRule
    totals = [gap * (size - 1) for gap, size in zip(dilation, kernel.shape[2:], strict=True)]
    uneven = [side for total in reversed(totals) for side in (0, total % 2)]
    return F.pad(images, uneven) if any(uneven) else images, [total // 2 for total in totals]


def _convolve_transposed(
    axes: int,
    tape: Tape,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    return _convolve(axes, tape, input, weight, bias, stride, padding, dilation, groups, output_padding)


for _axes in (1, 2, 3):
    RULES[getattr(torch, f"conv{_axes}d")] = functools.partial(_convolve, _axes)
    RULES[getattr(torch, f"conv_transpose{_axes}d")] = functools.partial(_convolve_transposed, _axes)
