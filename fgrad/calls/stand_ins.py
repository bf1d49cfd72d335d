"""Calls that some device cannot serve as they are, and what to run in their place."""

from __future__ import annotations

from fgrad.calls.operands import Func

# Each takes the call's arguments, and gives `NotImplemented` where the call can go on as it is.
STAND_INS: dict[Func, Func] = {}
