"""What all readers of a `transformers.Trainer` share."""

from __future__ import annotations

import collections
import copy
from collections.abc import Container
from typing import Any

from torch import nn

from fgrad.tree.core import describe


def require_trainer(trainer: Any, advice: str) -> None:
    if not any(
        cls.__name__ == "Trainer" and cls.__module__.startswith("transformers.")
        for cls in type(trainer).__mro__
    ):
        raise TypeError(f"trainer must be a transformers.Trainer, but is {describe(trainer)}. {advice}")


def is_sharded(trainer: Any) -> bool:
    return bool(
        trainer.is_deepspeed_enabled
        or trainer.is_fsdp_enabled
        or getattr(trainer, "is_fsdp_xla_enabled", False)
    )


def optimizer_of(trainer: Any) -> Any:
    """The one that it has, or would make."""
    return copy.copy(trainer).create_optimizer() if trainer.optimizer is None else trainer.optimizer


def stand_in(trainer: Any, model: nn.Module, without: Container[str] = ()) -> Any:
    """A subclass's `compute_loss` may read the model or the step from the Trainer, and log to it."""
    twin = copy.copy(trainer)
    twin.__dict__ = {name: _unshared(value) for name, value in vars(twin).items() if name not in without}
    twin.model = twin.model_wrapped = model
    twin.state, twin.log = copy.copy(twin.state), lambda *args, **kwargs: None
    return twin


def _unshared(value: Any) -> Any:
    """With lists and dicts of its own."""
    if type(value) not in (list, dict, collections.defaultdict):
        return value
    twin = copy.copy(value)
    if isinstance(twin, dict):
        twin.update({key: _unshared(item) for key, item in value.items()})
    return twin
