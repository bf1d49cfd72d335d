"""Scalar tensors that stand for Python floats, and give what those floats would."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from fgrad._torch.calls import Args, Func, Kwargs, map_tensors, name_of, operands

# Gets a condition without which Python would give no float.
Require = Callable[[Tensor], None]

# Python's operators, by the names under which torch hands them to a mode, less their underscores.
_DIVISIONS = {
    "div": "/",
    "truediv": "/",
    "floordiv": "//",
    "floor_divide": "//",
    "mod": "%",
    "remainder": "%",
}
_BINARY = {"add": "+", "sub": "-", "mul": "*", "pow": "**", **_DIVISIONS}
_REFLECTED = {f"r{name}": symbol for name, symbol in _BINARY.items()}
_ARITHMETIC = frozenset([*_BINARY, *_REFLECTED, "neg", "abs"])
_COMPARISONS = frozenset(["lt", "le", "gt", "ge", "eq", "ne"])
OPERATORS = _ARITHMETIC | _COMPARISONS
_AUGMENTED = {f"{name}_": getattr(Tensor, name) for name in _BINARY if hasattr(Tensor, name)}
_CLAMPS = {"clamp": ("min", "max"), "clip": ("min", "max"), "clamp_min": ("min",), "clamp_max": ("max",)}


class Floats:
    """Such a tensor widens nothing, and `+=` on it makes a new one."""

    def __init__(self, tensors: Iterable[Tensor], require: Require) -> None:
        self._tensors = {id(tensor): tensor for tensor in tensors}
        self._require = require

    def __contains__(self, value: object) -> bool:
        return id(value) in self._tensors

    def add(self, tensors: Iterable[Tensor]) -> None:
        self._tensors.update({id(tensor): tensor for tensor in tensors})

    def call(self, run: Callable[[Func, Args, Kwargs], Any], func: Func, args: Args, kwargs: Kwargs) -> Any:
        """A call that has a float among its operands. `run` makes a call as it stands."""
        if args and args[0] in self:
            func = _AUGMENTED.get(name_of(func), func)
        name = name_of(func).strip("_")
        others = [tensor for tensor in operands(args, kwargs) if tensor not in self]
        if func is torch.broadcast_tensors:
            return run(func, self._as_parameters(args, others), kwargs)
        if not others:
            if func in (torch.tensor, torch.as_tensor, torch.asarray) or (
                name in _ARITHMETIC and func is getattr(torch, name, None)
            ):
                return func(*args, **kwargs).to(kwargs.get("dtype") or torch.get_default_dtype(), copy=True)
            if name in _COMPARISONS:
                answer = func(*args, **kwargs)
                return answer if answer is NotImplemented else bool(answer)
            if name not in _ARITHMETIC:
                return run(func, args, kwargs)
            result = self._arithmetic(name, args) if len(args) == 2 and not kwargs else None
            result = run(func, args, kwargs) if result is None else result
            self._tensors[id(result)] = result
            return result
        if name in _CLAMPS and len(others) == 1 and (clamped := self._clamp(name, args, kwargs)) is not None:
            return run(Tensor.copy_, (others[0], clamped), {}) if name != name_of(func) else clamped
        inexact = [tensor for tensor in others if tensor.is_floating_point() or tensor.is_complex()]
        if any(tensor.ndim for tensor in inexact):  # torch's promotion leaves their dtype as it is
            return run(func, args, kwargs)
        dtype = inexact[0].dtype if inexact else torch.get_default_dtype()
        # With a Python float, torch multiplies and divides half precision in single.
        is_widened = dtype.itemsize < 4 and _BINARY.get(name) in ("*", "/")
        working = torch.float32 if is_widened else dtype
        result = run(func, *map_tensors(lambda t: t.to(working) if t in self else t, (args, kwargs)))
        return result.to(dtype) if is_widened else result

    def _as_parameters(self, args: Args, others: list[Tensor]) -> Args:
        """A distribution gives its floats the dtype of its first tensor, and then broadcasts them."""
        dtype = others[0].dtype if others else torch.get_default_dtype()
        if dtype == torch.float64 != torch.get_default_dtype() and not others[0].ndim:
            raise TypeError("a distribution takes its dtype from a traced float")
        return tuple(t.to(dtype, copy=True) if t in self else t for t in args)

    def _arithmetic(self, name: str, args: Args) -> Tensor | None:
        """Where torch or Inductor would round otherwise than Python, or go on where Python raises."""
        if any(isinstance(value, complex) for value in args):
            raise TypeError("a traced float cannot become complex")
        symbol = _BINARY.get(name) or _REFLECTED[name]
        if symbol in ("+", "-", "*"):
            return None
        args = args[::-1] if name in _REFLECTED else args
        # As inputs of the graph, constants are safe from rewrites such as `a * (1 / b)` and `a * a * a`.
        a, b = (v if v in self else torch.tensor(v, dtype=torch.float64, device="cpu") for v in args)
        if symbol == "**":
            power = a.pow(b)
            self._require(power.isfinite() | ~a.isfinite() | ~b.isfinite())
            return power
        if args[1] in self or args[1] == 0:
            self._require(b != 0)
        return a / b if symbol == "/" else _divmod(a, b)[symbol == "%"]

    def _clamp(self, name: str, args: Args, kwargs: Kwargs) -> Tensor | None:
        """With tensors as bounds, torch has other derivatives at the bounds and at NaN."""
        given = {**dict(zip(("input", *_CLAMPS[name]), args, strict=False)), **kwargs}
        x = given.pop("input")
        if x in self or not x.is_floating_point() or given.pop("out", None) is not None:
            return None
        bounds = {
            side: (bound if bound in self else torch.tensor(bound, dtype=torch.float64)).to(x.device, x.dtype)
            for side, bound in given.items()
            if bound is not None
        }
        below = torch.le if has_slope_at_bounds() else torch.lt
        sides = [below(bound, x) if side == "min" else below(x, bound) for side, bound in bounds.items()]
        return torch.where(functools.reduce(torch.logical_and, sides), x, x.detach().clamp(**bounds))


def floor_divide(a: Tensor, b: Tensor | float) -> Tensor:
    """As eager torch does it. Inductor takes the floor of the rounded quotient, so its `1 // 0.1` is 10."""
    dtype = torch.result_type(a, b)
    working = torch.promote_types(dtype, torch.float32)
    a = a.to(working)
    b = b.to(working) if isinstance(b, Tensor) else a.new_full((), b)
    return torch.where(b == 0, a / b, _divmod(a, b)[0]).to(dtype)


def _divmod(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """CPython's algorithm."""
    rest = a.fmod(b)
    wraps = (rest != 0) & ((b < 0) != (rest < 0))
    quotient = (a - rest) / b - wraps.to(a.dtype)
    whole = quotient.floor()
    whole = torch.where(quotient - whole > 0.5, whole + 1, whole)
    return whole.copysign(a / b), torch.where(wraps, rest + b, rest).copysign(b)


@functools.cache
def has_slope_at_bounds() -> bool:
    """Whether `clamp` with Python floats does, which depends on the release of torch."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros((), device="cpu", requires_grad=True)
        return bool(torch.autograd.grad(x.clamp(min=0.0), x)[0])
