"""One step backwards: from the derivatives of measurements by the state after it, to those before it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgrad._factors.terms import wide
from fgrad.influence.recording.optimizers import Given, rule_of
from fgrad.influence.recording.replaying import Trace
from fgrad.influence.recording.replica import Replica
from fgrad.influence.recording.steps import Edit, State, Step
from fgrad.transforms.reverse import gradients

# The derivatives of one measurement. A parameter's is under its number, a moment's under (number, name), and
# that of a running statistic under its buffer's name. One that is missing is zero.
Adjoint = dict[Hashable, Tensor]


class Smoothing(NamedTuple):
    last: Mapping[int, Mapping[str, Any]]  # the moments at the end of the run
    share: float


class Updates:
    """All that follows a step's backward passes, as a graph from its state and gradients to the next."""

    def __init__(self, replica: Replica, step: Step, trace: Trace, smoothing: Smoothing) -> None:
        self._gradients = {number: _leaf(g, replica, number) for number, g in trace.gradients.items()}
        self._before: Adjoint = {}
        self.after: Adjoint = {}
        grads = dict(self._gradients)
        for event in step.events if step.updates else ():
            if isinstance(event, Edit):
                grads |= _edited(
                    event, {number: grads[number] for number in event.parameters if number in grads}
                )
                continue
            rule = rule_of(replica.optimizers[event.optimizer])
            for group in event.groups:
                options = replica.optimizers[event.optimizer].defaults | group
                for number in (number for number in group["params"] if number in grads):
                    moments = self._moments(replica, trace.state, number)
                    parameter = self._before[number] = _leaf(trace.state.parameters[number], replica, number)
                    last = {n: _like(v, parameter) for n, v in smoothing.last.get(number, {}).items()}
                    self.after[number], new = rule(
                        parameter, grads[number], Given(options, moments, last, smoothing.share)
                    )
                    self.after |= {(number, name): moment for name, moment in new.items()}

    def _moments(self, replica: Replica, state: State, number: int) -> dict[str, Any]:
        moments = dict(state.moments.get(number, {}))
        for name, value in moments.items():
            if isinstance(value, Tensor) and name not in _COUNTS:
                moments[name] = self._before[number, name] = _leaf(value, replica, number)
        return moments

    def pull(self, adjoint: Adjoint) -> Adjoint:
        """Takes the adjoint back, in place, and gives the derivatives by the gradients."""
        keys = [key for key in self.after if key in adjoint]
        if not keys:
            return {}
        inputs = [*self._before.values(), *self._gradients.values()]
        found = gradients(
            [self.after[key] for key in keys], inputs, [adjoint.pop(key) for key in keys], False, True
        )
        adjoint |= {key: d for key, d in zip(self._before, found, strict=False) if d is not None}
        return {
            n: d for n, d in zip(self._gradients, found[len(self._before) :], strict=True) if d is not None
        }


_COUNTS = ("step", "mu_product", "RMS")  # in an optimizer's state, and no moments


def _leaf(tensor: Tensor, replica: Replica, number: int) -> Tensor:
    return wide(tensor.detach().to_dense().to(replica.parameters[number].device)).requires_grad_()


def _like(value: Any, parameter: Tensor) -> Any:
    return (
        value.to(parameter.device, parameter.dtype)
        if isinstance(value, Tensor) and value.ndim >= min(parameter.ndim, 1)
        else value
    )


def _edited(edit: Edit, grads: dict[int, Tensor]) -> dict[int, Tensor]:
    if edit.kind == "value":
        return {number: g.clamp(-edit.number, edit.number) for number, g in grads.items()}
    scale: Any = edit.number
    if edit.kind == "norm":
        norms = [torch.linalg.vector_norm(g, edit.order) for g in grads.values()]
        total = torch.linalg.vector_norm(
            torch.stack([each.to(norms[0].device) for each in norms]), edit.order
        )
        if (scale := edit.number / (total + 1e-6)) >= 1:
            return {}
    return {
        number: g * (scale.to(g.device) if isinstance(scale, Tensor) else scale)
        for number, g in grads.items()
    }


def add_into(
    adjoint: Adjoint, keys: Iterable[Hashable], changes: Sequence[Tensor | None], scale: float
) -> None:
    for key, change in zip(keys, changes, strict=True):
        if change is not None:
            old = adjoint.get(key)
            adjoint[key] = wide(change) * scale if old is None else torch.add(old, change, alpha=scale)
