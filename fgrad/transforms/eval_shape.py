"""`eval_shape`."""

from __future__ import annotations

from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from fgrad import _torch
from fgrad._core.arguments import check_callable
from fgrad._core.trees import map_tensor_leaves, tensor_leaves
from fgrad.errors import users_line

P = ParamSpec("P")
T = TypeVar("T")


@_torch.entry_point
def eval_shape(f: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Find the shapes and dtypes of a function's result, without computing it.

    >>> fgrad.eval_shape(torch.matmul, torch.empty(10**6, 3, device="meta"), torch.ones(3, 10**6)).shape
    torch.Size([1000000, 1000000])

    Args:
        f: The function.
        *args: Its arguments. They may be tensors on the meta device.
        **kwargs: Its keyword arguments.

    Returns:
        The result of `f`, with tensors on the meta device.
    """
    check_callable(f)
    devices = [tensor.device for tensor in tensor_leaves((args, kwargs)) if not tensor.is_meta]
    home = devices[0] if devices else torch.get_default_device()

    def stand_in(tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=home if tensor.is_meta else tensor.device)

    try:
        with _torch.without_values():
            args, kwargs = map_tensor_leaves(stand_in, (args, kwargs))
            result = f(*args, **kwargs)
    except Exception as error:
        if not _torch.needs_values(error):
            raise
        raise ValueError(
            f"eval_shape has no values, but the code at {users_line(error)} needs them. "
            "Call the function itself."
        ) from error
    with _torch.Suspension(1):
        return cast(
            T, map_tensor_leaves(lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"), result)
        )
