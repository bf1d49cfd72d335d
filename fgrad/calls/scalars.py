"""Operations on 0-dim tensors whose batching rules take the example axis for an axis of the tensor.

They are replaced outside vmap too, since their gradients or tangents may be mapped later.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fgrad._torch.operators import aten_spellings
from fgrad.calls.operands import spellings
from fgrad.calls.stand_ins import STAND_INS


def _roll(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if input.ndim else input[None].roll(*args, **kwargs).squeeze(0)


STAND_INS.update(dict.fromkeys([*spellings("roll"), *aten_spellings("roll")], _roll))
