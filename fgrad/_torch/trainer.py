"""The private side of `transformers.Trainer`."""

from __future__ import annotations

import copy
import importlib
from typing import Any

import torch
from torch import nn


def collator(trainer: Any) -> Any:
    """It drops the columns that the model does not take."""
    return trainer._get_collator_with_removed_columns(trainer.data_collator)


def on_device(trainer: Any, inputs: Any) -> Any:
    return trainer._prepare_inputs(inputs)


def on_one_rank(trainer: Any) -> Any:
    """A shallow copy that does not wait for other ranks or GPUs, or scale its loss for them."""
    twin = copy.copy(trainer)
    twin.args = copy.copy(trainer.args)
    twin.args.average_tokens_across_devices, twin.args._n_gpu = False, min(trainer.args.n_gpu, 1)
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


def without_autocast(model: nn.Module) -> None:
    """Takes from a copy of the model the mixed precision that `train()` has left on it."""
    if "_original_forward" in vars(model):
        model.forward = vars(model).pop("_original_forward")


def stored_names(model: nn.Module) -> dict[str, str]:
    """From the name under which `save_pretrained` stores a tensor to the model's own, where they differ."""
    if not isinstance(model, importlib.import_module("transformers").PreTrainedModel):
        return {}
    blanks = {name: torch.empty_like(t, device="meta") for name, t in model.state_dict().items()}
    names = {id(blank): name for name, blank in blanks.items()}
    revert = importlib.import_module("transformers.core_model_loading").revert_weight_conversion
    stored = revert(model, dict(blanks))
    return {key: names[id(blank)] for key, blank in stored.items() if names.get(id(blank), key) != key}
