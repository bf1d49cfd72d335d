"""Training again, on the recorded batches and masks, with a weight for each example."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from fgrad.influence.recording.removal import Removal
from fgrad.influence.recording.steps import Edit, Step, Update


def rerun(removal: Removal, steps: range, weights: Tensor, advance: Callable[[int], None]) -> None:
    """From the checkpoint at the first step. The replica ends in the state after the last."""
    replica = removal.replica
    replica.load(replica.checkpoint(steps.start))
    for number in steps:
        _take(removal, replica.journal.step(number), weights)
        advance(number)
    if not all(replica.parameters[number].isfinite().all() for number in replica.trained):
        raise FloatingPointError("With these weights, training diverges: the parameters end up not finite.")


def _take(removal: Removal, step: Step, weights: Tensor) -> None:
    replica = removal.replica
    replica.enter(step)
    own = [weights[micro.batch.indices].to(replica.device, replica.dtype) for micro in step.micro_batches]
    # Then a gradient may overflow where the recorded one did not, and the step must be taken all the same.
    has_scaler = replica.is_low_precision and any(
        isinstance(e, Edit) and e.kind == "scale" for e in step.events
    )
    is_changed = any((each != 1).any() for each in own)
    contexts = replica.loop.contexts(step, own) if is_changed else [m.context for m in step.micro_batches]
    for micro, context, each in zip(step.micro_batches, contexts, own, strict=True):
        if (each == 1).all() and not has_scaler:
            replica.backward(micro._replace(context=context))
            continue
        with replica.as_rank_of(micro):
            found = removal.gradients(micro, context, each)
        for number, g in found.items():
            parameter = replica.parameters[number]
            # With the parameter's layout, which a fused optimizer takes for granted.
            parameter.grad = (
                torch.empty_like(parameter).copy_(g) if parameter.grad is None else g + parameter.grad
            )

    def inspect(update: Update) -> None:
        """With no example left, the optimizer steps on zeros."""
        for number, size in zip(update.parameters, update.norms.tolist(), strict=True) if is_changed else ():
            if size >= 0 and (parameter := replica.parameters[number]).grad is None:
                parameter.grad = torch.zeros_like(parameter)

    replica.finish(step, inspect)
