"""Digests of what a loss reads, which another process can compare. They hold only plain values."""

from __future__ import annotations

import math
import re
import types
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fgrad._dataset import fingerprint
from fgrad._dataset.watch import LossWatch
from fgrad._objects import comparisons
from fgrad._objects.checksums import dense_parts, has_values
from fgrad._objects.snapshot import constants

_DEVICE = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?")
_MOST_ENTRIES = 10**7


def of_watch(watch: LossWatch) -> dict[str, Any]:
    """`all` covers the loss's code and all that it names, under these names. None if that cannot be had."""
    snapshot, digests = watch.snapshot, dict[int, str | None]()

    def digest(value: Any) -> str | None:
        if id(value) not in digests:
            digests[id(value)] = _of_values(value)
        return digests[id(value)]

    named = [(name, value) for name, value, counts in snapshot.values() if counts]
    arrays: list[tuple[str, Any]] = [
        (f"`{name}`", value) for name, value in named if isinstance(value, np.ndarray)
    ]
    read = {(name, str(tuple(v.shape)), digest(v)) for name, v in [*arrays, *watch.tensors] if digest(v)}
    texts = {
        (name, digest(value) if isinstance(value, (Tensor, np.ndarray)) else _text(value))
        for name, value in (*named, *watch.tensors)
    }
    is_whole = snapshot.is_complete and all(text is not None for _, text in texts)
    variables = {name: float(v) for name, v in named if isinstance(v, float) and math.isfinite(v)}
    spelled = (value for function in snapshot.functions() for value in constants(function.__code__))
    return {
        "all": _hashed(repr(sorted(texts))) if is_whole else None,
        "tensors": sorted(map(list, read)),
        "held": sorted(filter(None, digests.values())),
        "numbers": _sizes(watch.numbers),
        "variables": dict(sorted(variables.items())),
        "constants": _sizes(value for value in spelled if isinstance(value, float)),
    }


def replaced(stored: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """What is read in place of something else. Names play no part in tensors, and nor does their order."""
    gone = {shape for _, shape, digest in stored["tensors"] if digest not in now["held"]}
    for name, shape, digest in now["tensors"]:
        if shape in gone and digest not in stored["held"]:
            return f"the loss reads other values in {name}"
    old, new = (set(a["numbers"]) - set(b["numbers"]) for a, b in ((stored, now), (now, stored)))
    # A number that the loss works out from its batch differs with the batch, and by rounding.
    for name, value in now["variables"].items() if old or new else ():
        if not math.isclose(value, before := stored["variables"].get(name, value), rel_tol=1e-6):
            return f"the loss reads `{name}`, which is {value!r}, but was {before!r}"
    spelled = [{*side["constants"], *_sizes(side["variables"].values())} for side in (stored, now)]
    if old & (spelled[0] - spelled[1]) and new & (spelled[1] - spelled[0]):
        return "the loss computes with another constant"
    return None


def _sizes(numbers: Iterable[float]) -> list[str]:
    """The same for multiplying with a number and for dividing by its inverse."""
    found = (abs(number) for number in numbers if math.isfinite(number) and number)
    return sorted({f"{min(number, 1 / number):.5e}" for number in found if number != 1})


def _hashed(text: str) -> str:
    return fingerprint.hasher(text.encode(errors="backslashreplace")).hexdigest()


def _of_values(value: Tensor | np.ndarray[Any, Any]) -> str | None:
    if isinstance(value, np.ndarray):
        if isinstance(value, np.memmap) or value.dtype.hasobject:
            return None
        digest = fingerprint.hasher(f"{value.dtype}{value.shape}".encode())
        digest.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        return digest.hexdigest()
    if not has_values(value):
        return None
    return _hashed("".join(map(fingerprint.of_tensor, dense_parts(value.detach()))))


def _text(value: Any) -> str:
    """Of what the value is besides its parts, which have names of their own."""
    if isinstance(value, torch.device) or (isinstance(value, str) and _DEVICE.fullmatch(value)):
        return "a device"
    if isinstance(value, types.FunctionType):
        return _hashed(repr(list(constants(value.__code__))))
    if isinstance(value, (set, frozenset)):
        return _hashed(repr(sorted(map(repr, value))))
    if isinstance(value, (type, types.ModuleType, types.BuiltinFunctionType)):
        return value.__name__
    is_plain = isinstance(value, (list, tuple, dict)) and comparisons.in_bulk(value, _MOST_ENTRIES)
    return _hashed(repr(value)) if is_plain or comparisons.as_a_whole(value) else type(value).__name__
