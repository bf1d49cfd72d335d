"""The members of a fit: one, or several in an ensemble."""

from __future__ import annotations

from typing import NamedTuple

from fgrad._dataset.training import Training
from fgrad.influence.methods import Method


class Member(NamedTuple):
    method: Method
    scored: Training  # the method's own, but perhaps on other data
    weight: float
