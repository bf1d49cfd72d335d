"""The private side of a DataLoader."""

from __future__ import annotations

from typing import Any


def copy_of(loader: Any, **changes: Any) -> Any:
    """Of the same class. A loader refuses a new dataset, and accelerate's give a false `__class__`."""
    twin = object.__new__(type(loader))
    vars(twin).update(vars(loader), **changes)
    return twin


def has_workers(loader: Any) -> bool:
    """Whether its persistent workers have started."""
    return vars(loader).get("_iterator") is not None


def take_workers(loader: Any, source: Any | None) -> None:
    """Use the persistent workers of `source`, or start new ones."""
    loader._iterator = None if source is None else source._iterator
