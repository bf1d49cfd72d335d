"""Looking up rows of a table. Embeddings with options arrive here already rewritten as plain lookups."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fgrad import _torch
from fgrad._factors.terms import Rows, Term
from fgrad._torch.calls import registers, spellings
from fgrad.per_example.tape import RULES, NoRule, Tape


def _look_up(tape: Tape, weight: Tensor, index: Any, *, wraps: bool = False) -> Tensor:
    table = tape.plain(weight)
    if not (isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64) and table.ndim):
        raise NoRule
    ids = tape.examples(index).to(table.device, torch.int64)
    if wraps:
        ids = torch.where(ids < 0, ids + len(table), ids)
    size, positions = ids.shape[0], math.prod(ids.shape[1:])
    is_matrix = table.ndim == 2 and not table.is_complex()
    output = torch.embedding(table, ids) if is_matrix else table.index_select(0, ids.reshape(-1))

    def term(g: Tensor) -> Term:
        rows = g.reshape(size, positions, math.prod(table.shape[1:]))
        return Rows(tuple(table.shape), ids.reshape(size, positions), rows)

    tape.record(output, (weight, term))
    return output if is_matrix else _torch.reshape_untracked(output, (*ids.shape, *table.shape[1:]))


@registers(RULES, F.embedding)
def _embedding(tape: Tape, input: Tensor, weight: Tensor, **options: Any) -> Tensor:
    if weight.ndim != 2:
        raise NoRule
    return _look_up(tape, weight, input)


@registers(RULES, Tensor.__getitem__)
def _get_item(tape: Tape, tensor: Tensor, index: Any) -> Tensor:
    if not tape.is_mapped(index):
        raise NoRule
    return _look_up(tape, tensor, index, wraps=True)


@registers(RULES, *spellings("index_select"))
def _index_select(tape: Tape, input: Tensor, dim: int, index: Tensor) -> Tensor:
    if dim not in (0, -input.ndim) or index.ndim != 1 or not tape.is_mapped(index):
        raise NoRule
    return _look_up(tape, input, index)
