"""What differs between devices: which have float64, and which kernels draw where torch does not refuse it."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fgrad import _torch

_C: Any = torch._C

# ---------------------------------------------------------------- float64


def has_float64(device: torch.device) -> bool:
    """Apple's GPUs do not. torch says so only by refusing such a tensor."""
    if device.type in ("cpu", "cuda"):
        return True
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def float64_home(device: torch.device) -> torch.device:
    """Where the device's work in float64 is done."""
    return device if has_float64(device) else torch.device("cpu")


def widened(tensor: Tensor) -> Tensor:
    """In float64, and for that on the CPU if need be."""
    return tensor.to(float64_home(tensor.device)).double()


def delivered(tensor: Tensor, device: torch.device) -> Tensor:
    """On the device, and for that in float32 if need be."""
    return (tensor.float() if tensor.dtype == torch.float64 and not has_float64(device) else tensor).to(
        device
    )


# ---------------------------------------------------------------- autocast


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """What autocast would lower the tensor to, if it is on and would touch it."""
    kind = tensor.device.type
    if not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return None
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    if not _torch.autocast_is_on():
        return contextlib.nullcontext()
    stack = contextlib.ExitStack()
    for device in autocast_settings():
        stack.enter_context(torch.autocast(device, enabled=False))
    return stack


@contextlib.contextmanager
def under_autocast(settings: dict[str, torch.dtype]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device, dtype in settings.items():
            stack.enter_context(torch.autocast(device, dtype))
        yield


def autocast_settings() -> dict[str, torch.dtype]:
    if not _torch.autocast_is_on():
        return {}
    devices = ("cpu", "cuda", "mps", "xpu")
    return {d: torch.get_autocast_dtype(d) for d in devices if torch.is_autocast_enabled(d)}


# ---------------------------------------------------------------- checks

_VERSION = operator.attrgetter("_version")
# Raises when the device gets to it, and stays in a traced graph.
assert_later: Callable[[Tensor, str], None] = torch._assert_async


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """How often each has been written to. A tensor that was made in inference mode does not count."""
    with _torch.functions_unwatched():
        tensors = tensors if _torch.current_level() is None else list(map(_torch.raw, tensors))
        try:
            return list(map(_VERSION, tensors))
        except RuntimeError:
            return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


# ---------------------------------------------------------------- kernels that draw by themselves

# These read a generator directly, so `draws_refused` does not stop them. Each draws if those of its arguments
# that are named here are all true. On a GPU, dropout, attention and recurrent layers all end in one.
FUSED_DRAWS: dict[str, tuple[str, ...]] = {
    "native_dropout": ("p", "train"),
    "_fused_dropout": (),
    "rrelu_with_noise": ("training",),
    "rrelu_with_noise_": ("training",),
    "binomial": (),
    "_standard_gamma": (),
    "_sample_dirichlet": (),
    "_cudnn_rnn": ("dropout", "train"),
    "miopen_rnn": ("dropout", "train"),
    "_lstm_mps": ("dropout", "train"),
    "_scaled_dot_product_flash_attention": ("dropout_p",),
    "_scaled_dot_product_efficient_attention": ("dropout_p",),
    "_scaled_dot_product_cudnn_attention": ("dropout_p",),
    "_scaled_dot_product_fused_attention_overrideable": ("dropout_p",),
}
_NO_DRAWS = _C._parse_dispatch_key("VmapMode")
_KERNELS = torch.library.Library("aten", "IMPL", "VmapMode")


def refuse_fused_draws(is_watched: Callable[[], bool]) -> None:
    """Make `draws_refused` cover them too. torch itself uses that key, and is left alone."""

    def kernel(name: str, keys: Any, *args: Any, **kwargs: Any) -> Any:
        overload = getattr(torch.ops.aten, name).default
        schema = overload._schema.arguments
        given = {a.name: a.default_value for a in schema}
        given |= dict(zip(given, args, strict=False)) | kwargs
        if is_watched() and all(given[switch] is None or given[switch] for switch in FUSED_DRAWS[name]):
            raise RuntimeError(f"{name} is one of the random operations inside of vmap.")
        with _torch.functions_unwatched():  # the modes have seen this call, or cannot
            return overload.redispatch(keys.remove(_NO_DRAWS), *args, **kwargs)

    for name in FUSED_DRAWS:
        _KERNELS.impl(name, functools.partial(kernel, name), with_keyset=True)
