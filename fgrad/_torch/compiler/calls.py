"""What a compiled function does on given memory, as a list of calls that can be made again and again."""

from __future__ import annotations

import ctypes
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

Call = tuple[Callable[..., Any], tuple[Any, ...]]

_ARRAYS = {torch.float32: np.float32, torch.float64: np.float64}
_SMALL = 2**18  # multiplications; up to here a product's cost is in its call, and NumPy's is the cheaper
_LAYOUT = ("empty_strided_cpu", "reinterpret_tensor", "assert_size_stride", "assert_size_stride_grouped")
_PRODUCTS = ("mm", "addmm", "bmm")
_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}


def calls_of(
    compiled: Any, inputs: Sequence[Tensor]
) -> tuple[list[Call], Sequence[Tensor], list[Any]] | None:
    """Calls that fill the outputs from the inputs, the outputs, and memory to hold as long.

    None unless it is a function of `wrapper.load` that only runs its own kernels and products of matrices.
    """
    if not isinstance(compiled, types.FunctionType) or compiled.__code__.co_freevars:
        return None
    names, used = compiled.__globals__, set(compiled.__code__.co_names)
    kernels = {name for name in used if getattr(names.get(name), "__module__", None) == "kernels"}
    constants = {name for name in used if isinstance(names.get(name), Tensor)}
    if not used <= {*kernels, *constants, *_LAYOUT, *_PRODUCTS, *_DTYPES, "torch", "detach"}:
        return None
    calls: list[Call] = []
    held: list[Any] = []

    def kernel(function: Callable[..., Any], *args: Any) -> None:
        calls.append((function, args))

    def product(name: str, *args: Tensor, **kwargs: Any) -> None:
        held.append((args, kwargs))
        calls.extend(_product(name, args, kwargs))

    products = {name: functools.partial(product, name) for name in _PRODUCTS}
    noting = {name: functools.partial(kernel, names[name]) for name in kernels}
    noting["torch"] = types.SimpleNamespace(**_DTYPES, **products)  # type: ignore[assignment]
    return calls, types.FunctionType(compiled.__code__, names | noting)(*inputs), held


def _product(name: str, args: Sequence[Tensor], kwargs: dict[str, Any]) -> list[Call]:
    *addends, a, b = args
    out = kwargs["out"]
    is_plain = name != "bmm" and kwargs.get("alpha", 1) == kwargs.get("beta", 1) == 1 and out.is_contiguous()
    is_apart = all(t.untyped_storage().data_ptr() != out.untyped_storage().data_ptr() for t in args)
    if not (is_plain and is_apart and out.dtype in _ARRAYS and 0 < a.numel() * b.shape[1] <= _SMALL):
        return [(functools.partial(getattr(torch, name), **kwargs), tuple(args))]
    result = _array(out)
    return [(_array(a).dot, (_array(b), result)), *((np.add, (result, _array(t), result)) for t in addends)]


def memory_of(tensor: Tensor) -> memoryview:
    """Its bytes from the first to the last. Unlike `numpy()`, this leaves the storage resizable."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    size = (last + 1) * tensor.itemsize if tensor.numel() else 0
    return memoryview((ctypes.c_char * size).from_address(tensor.data_ptr())).cast("B")


def _array(tensor: Tensor) -> Any:
    strides = [stride * tensor.itemsize for stride in tensor.stride()]
    return np.ndarray(tensor.shape, _ARRAYS[tensor.dtype], memory_of(tensor), 0, strides)
