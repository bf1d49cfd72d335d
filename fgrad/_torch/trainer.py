"""The private side of `transformers.Trainer`."""

from __future__ import annotations

import copy
import importlib
from typing import Any

from torch import nn


def collator(trainer: Any) -> Any:
    """It drops the columns that the model does not take."""
    return trainer._get_collator_with_removed_columns(trainer.data_collator)


def on_device(trainer: Any, inputs: Any) -> Any:
    return trainer._prepare_inputs(inputs)


def on_one_rank(trainer: Any) -> Any:
    """A shallow copy that does not wait for the other ranks, or scale its loss for them."""
    twin = copy.copy(trainer)
    twin.args = copy.copy(trainer.args)
    twin.args.average_tokens_across_devices = False
    return twin


def count_items(trainer: Any, inputs: Any) -> Any:
    """The `num_items_in_batch` of these inputs alone, for a trainer that is `on_one_rank`."""
    return trainer._get_num_items_in_batch([inputs], trainer.args.device)


def prepare(trainer: Any, model: nn.Module) -> None:
    """Gives a copy of the model what `train()` gives the model itself, unless it was copied with that."""
    accelerator = trainer.accelerator
    if accelerator.native_amp and not hasattr(model, "_original_forward"):
        utils = importlib.import_module("accelerate.utils")
        autocast = utils.get_mixed_precision_context_manager(True, accelerator.autocast_handler)
        model.forward = utils.convert_outputs_to_fp32(autocast(model.forward))
    if (alpha := trainer.neftune_noise_alpha) is not None and not any(
        hasattr(module, "neftune_noise_alpha") for module in model.modules()
    ):
        importlib.import_module("transformers.integrations.neftune").activate_neftune(model, alpha)
