"""Running the forward of an `autograd.Function` as ordinary code."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fgrad import _torch
from fgrad._torch.calls import Args, Kwargs


class FunctionContext:
    """Stands in for `ctx`."""

    def __init__(self, **attributes: Any) -> None:
        self.saved_tensors: tuple[Tensor | None, ...] = ()
        self.fgrad_constants: list[int] = []
        self.fgrad_wants_zeros = True
        vars(self).update(attributes)

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.fgrad_constants = [id(tensor) for tensor in tensors]

    def mark_dirty(self, *tensors: Tensor) -> None:
        """Ordinary code needs no mark."""

    def save_for_forward(self, *tensors: Tensor) -> None:
        """Only the backward is attached."""

    def set_materialize_grads(self, value: bool) -> None:
        self.fgrad_wants_zeros = value

    @property
    def saved_variables(self) -> tuple[Tensor | None, ...]:
        return self.saved_tensors

    def run_forward(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        if not _torch.has_setup_context(function):
            return function.forward(self, *args, **kwargs)
        result = function.forward(*args, **kwargs)
        function.setup_context(self, args, result)
        return result


def as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)
