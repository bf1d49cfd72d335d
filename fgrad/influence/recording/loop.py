"""The parts of a user's training: what is trained, by which optimizers, on which loss."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fgrad._torch.training import unwrapped
from fgrad.influence.recording.batches import arguments
from fgrad.influence.recording.conditions import functions_of
from fgrad.influence.recording.optimizers import rule_of
from fgrad.influence.recording.steps import MicroBatch, Step
from fgrad.nn.converted import Converted
from fgrad.nn.inventory import Inventory
from fgrad.tree.core import describe

Loss = Callable[..., Tensor]

# Frozen parameters beyond this size, or on an accelerator, share the memory of the user's model.
COPIED_BYTES = 2**30


class Loop:
    """A loop that the user wrote. A subclass stands for a Trainer."""

    has_indices = False  # whether N is known to be fixed. Examples of a stream are numbered as they come

    def __init__(self, model: nn.Module, optimizers: Any, loss: Loss) -> None:
        self.model, self._given_optimizers, self._loss = bare(model), optimizers, loss
        self.functions: list[types.FunctionType] = functions_of(loss)
        self.owners: list[Any] = []  # of further numbers that those functions read
        self._converted: Converted | None = None

    @property
    def optimizers(self) -> list[Optimizer]:
        given = self._given_optimizers
        return [unwrapped(each) for each in (given if isinstance(given, (list, tuple)) else [given])]

    def check(self) -> None:
        if not self.optimizers:
            raise ValueError("optimizer is an empty list. Pass the optimizer whose step() the loop calls.")
        if any(p.is_complex() and p.requires_grad for p in self.named.values()):
            raise TypeError(
                "A recorded run needs real parameters. fgrad.influence.unrolled takes complex ones."
            )
        if any(map(nn.parameter.is_lazy, self.named.values())):
            raise ValueError("The model has lazy modules. Run it once on a batch before you record it.")
        for optimizer in self.optimizers:
            rule_of(optimizer)
        if not len(trained := self.trained()) == len(set(trained)):
            raise ValueError("A parameter is listed twice in the optimizers. List each once.")

    # The model, as it was when training began

    def settle(self, trained: Collection[int]) -> None:
        """From here on, changes to the user's model do not matter, as when adapters are merged into it."""
        if self._converted is not None:
            return
        self._converted = Converted(self.model, Inventory(self.model), set(), False)
        self._tensors = {
            name: t.detach() for name, t in (self.named | dict(self.model.named_buffers())).items()
        }
        frozen = {name: p for number, (name, p) in enumerate(self.named.items()) if number not in trained}
        if sum(p.nbytes for p in frozen.values()) <= COPIED_BYTES and all(p.is_cpu for p in frozen.values()):
            self._tensors |= {name: p.detach().clone() for name, p in frozen.items()}

    @functools.cached_property
    def named(self) -> dict[str, Tensor]:
        """The user's parameters. A parameter's number is its place here."""
        return dict(self.model.named_parameters())

    def trained(self) -> list[int]:
        numbers = {id(parameter): number for number, parameter in enumerate(self.named.values())}
        given = [
            p for optimizer in self.optimizers for group in optimizer.param_groups for p in group["params"]
        ]
        if others := [p for p in given if id(p) not in numbers]:
            raise ValueError(
                f"The optimizer trains {describe(others[0])}, which is no parameter of the model. Pass one "
                "module that holds all that is trained, such as nn.ModuleList([network, criterion])."
            )
        return [numbers[id(p)] for p in given]

    def copy(self, own: Sequence[int] | None = None) -> nn.Module:
        """It shares the memory of the parameters that are not among `own`, if that is given."""
        self.settle(self.trained())
        assert self._converted is not None
        names = list(self.named)
        return self._converted.module(
            self._tensors, () if own is None else set(names) - {names[n] for n in own}
        )

    # The loss

    def prepare(self, model: nn.Module) -> nn.Module:
        """A copy of the model, as the loss takes it in training."""
        return model

    def loss(self, model: nn.Module, batch: Any, context: dict[str, Any]) -> Tensor:
        return self._loss(model, *arguments(batch))

    def measure(self, model: nn.Module, query: Any, measure: Loss | None) -> Tensor:
        return (measure or self._loss)(model, *arguments(query))

    def contexts(self, step: Step, weights: Sequence[Tensor]) -> list[dict[str, Any]]:
        """Of its micro-batches, if their examples have these weights."""
        return [micro.context for micro in step.micro_batches]

    def first_tokens(self, micro: MicroBatch) -> Tensor:
        """Where each row's text starts, after any padding on the left."""
        for argument in arguments(micro.batch.value()):
            mask = argument.get("attention_mask") if hasattr(argument, "get") else None
            if isinstance(mask, Tensor) and mask.ndim == 2 and "decoder_input_ids" not in argument:
                return mask.cpu().ne(0).int().argmax(1)
        return torch.zeros_like(micro.batch.indices)


def bare(model: Any) -> nn.Module:
    """Without the wrappers of `torch.compile` and DistributedDataParallel."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but is {describe(model)}.")
    kinds = {cls.__name__ for module in model.modules() for cls in type(module).__mro__}
    kinds |= {type(parameter).__name__ for parameter in model.parameters()}
    if kinds & {"FullyShardedDataParallel", "FSDPModule", "DeepSpeedEngine", "DTensor"}:
        raise sharded()
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return bare(model.module)
    return bare(next(model.children())) if type(model).__name__ == "OptimizedModule" else model


def sharded() -> ValueError:
    return ValueError(
        "A run under FSDP, DeepSpeed or tensor parallelism cannot be recorded, since no process holds all of "
        "the parameters and the optimizer's state. Train in one process, or under DistributedDataParallel."
    )
