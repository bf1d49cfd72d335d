"""Products with a matrix."""

from __future__ import annotations

import math
import re
import string
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad import _torch
from fgrad._factors.terms import Dense, Outer, Term, wide
from fgrad._torch.calls import registers, spellings
from fgrad.per_example.tape import RULES, NoRule, Tape


def _project(tape: Tape, x: Tensor, weight: Tensor, bias: Tensor | None, *, is_on_right: bool) -> Tensor:
    """`x @ weight` if `is_on_right`, else `x @ weight.T`, plus the bias. `x` is (B, ..., I)."""
    matrix, shift = tape.plain(weight), tape.plain(bias)
    if matrix.ndim != 2 or matrix.layout != torch.strided or x.ndim < 2:
        raise NoRule
    width = matrix.shape[is_on_right]
    if shift is not None and shift.shape != (width,):
        raise NoRule
    size, positions = x.shape[0], math.prod(x.shape[1:-1])
    rows = x.reshape(size * positions, x.shape[-1])
    output = F.linear(rows, matrix.T if is_on_right else matrix, shift)

    def weight_term(g: Tensor) -> Term:
        inputs = rows if rows.dtype == g.dtype else rows.to(g.dtype)  # autocast has rounded them
        factors = (g.reshape(size, positions, width), inputs.conj().reshape(size, positions, rows.shape[1]))
        return Outer(tuple(matrix.shape), *(factors[::-1] if is_on_right else factors))

    def bias_term(g: Tensor) -> Term:
        return Dense.of(g if positions == 1 else wide(g).reshape(size, positions, width).sum(1))

    tape.record(output, (weight, weight_term), (bias, bias_term))
    return _torch.reshape_untracked(output, (*x.shape[:-1], width))


def _examples(tape: Tape, input: Tensor) -> Tensor:
    if input.layout != torch.strided:
        raise NoRule
    return tape.examples(input)


@registers(RULES, F.linear)
def _linear(tape: Tape, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (tape.is_shared(weight) or tape.is_shared(bias)):
        raise NoRule
    if bias is None or bias.ndim != 1 or tape.is_shared(bias) or not tape.is_mapped(bias):
        return _project(tape, _examples(tape, input), weight, bias, is_on_right=False)
    # A bias for each example need not cost the weight its factors.
    product = _project(tape, _examples(tape, input), weight, None, is_on_right=False)
    shifts = tape.level.unwrap(bias).reshape(len(product), *[1] * (input.ndim - 1), -1)
    return product + shifts.to(product.dtype)


@registers(RULES, *spellings("matmul", "__matmul__"), torch.linalg.matmul)
def _matmul(tape: Tape, input: Tensor, other: Tensor) -> Tensor:
    if tape.is_shared(input) == tape.is_shared(other) or not tape.is_mapped(
        other if tape.is_shared(input) else input
    ):
        raise NoRule  # a product of parameters and constants is computed once
    if tape.is_shared(other):
        return _project(tape, _examples(tape, input), other, None, is_on_right=True)
    x = _examples(tape, other)
    if x.ndim == 2:
        return _project(tape, x, input, None, is_on_right=False)
    return _project(tape, x.mT, input, None, is_on_right=False).mT.contiguous()


@registers(RULES, *spellings("mm"))
def _mm(tape: Tape, input: Tensor, mat2: Tensor) -> Tensor:
    if input.ndim != 2 or mat2.ndim != 2:
        raise NoRule
    product: Tensor = _matmul(tape, input, mat2)
    return product


@registers(RULES, *spellings("mv"))
def _mv(tape: Tape, input: Tensor, vec: Tensor) -> Tensor:
    if input.ndim != 2 or vec.ndim != 1:
        raise NoRule
    product: Tensor = _matmul(tape, input, vec)
    return product


@registers(RULES, torch.einsum)
def _einsum(tape: Tape, equation: Any, *operands: Any) -> Tensor:
    """A matrix with one axis summed against the input and the other kept, as in `"bti,oi->bto"`."""
    if len(operands) == 1 and isinstance(operands[0], (list, tuple)):
        operands = tuple(operands[0])
    parts = re.split(",|->", equation.replace(" ", "")) if isinstance(equation, str) else []
    if len(operands) != 2 or len(parts) != 3 or "->" not in equation:
        raise NoRule
    side = int(tape.is_shared(operands[1]))
    weight, input, of_weight, of_input, of_output = (
        operands[side],
        operands[1 - side],
        parts[side],
        parts[1 - side],
        parts[2],
    )
    summed = [axis for axis in of_weight if axis in of_input and axis not in of_output]
    kept = [axis for axis in of_weight if axis in of_output and axis not in of_input]
    is_product = len(of_weight) == 2 and len(summed) == len(kept) == 1
    if not (is_product and tape.is_shared(weight) and tape.is_mapped(input)) or tape.is_shared(input):
        raise NoRule
    examples = next(letter for letter in string.ascii_letters if letter not in equation)
    others = examples + of_output.replace(kept[0], "")
    rows = torch.einsum(f"{examples}{of_input}->{others}{summed[0]}", _examples(tape, input))
    if weight.ndim != 2 or rows.shape[-1] != weight.shape[of_weight.index(summed[0])]:
        raise NoRule  # einsum would broadcast
    output = _project(tape, rows, weight, None, is_on_right=of_weight[0] == summed[0])
    return torch.einsum(f"{others}{kept[0]}->{examples}{of_output}", output).contiguous()


@registers(RULES, *spellings("addmm"))
def _addmm(
    tape: Tape, input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: complex = 1, alpha: complex = 1
) -> Tensor:
    is_bias = input.shape == mat2.shape[1:] and (tape.is_shared(input) or not tape.is_mapped(input))
    if (
        is_bias
        and beta == alpha == 1
        and mat1.ndim == 2
        and (tape.is_shared(mat2) or not tape.is_mapped(mat2))
    ):
        return _project(tape, _examples(tape, mat1), mat2, input, is_on_right=True)
    product: Tensor = _mm(tape, mat1, mat2) * alpha
    if beta == 0:
        return product
    added = tape.level.unwrap(input)
    return product + beta * added.reshape(len(added), *[1] * (3 - added.ndim), *input.shape).to(product.dtype)
