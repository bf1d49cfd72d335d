"""What a recording holds: steps, and the states between some of them. Parameters go by their numbers."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fgrad._torch import devices, modules
from fgrad._torch.training import Factor
from fgrad.influence.recording.batches import Batch

_SAMPLED = 16  # entries of each parameter
_DIGESTED = 3  # parameters, whole


class Conditions(NamedTuple):
    """All that the loss of a batch depends on, besides the batch and the tensors of the model."""

    generators: list[Any]  # their states when the batch arrived
    generators_at_model: list[Any] | None  # at the first call of the model, if they had moved by then
    modes: str  # "1" for each module in train mode
    autocast: dict[str, torch.dtype]
    variables: dict[str, Any]


class MicroBatch(NamedTuple):
    """One call of `backward`."""

    batch: Batch
    context: dict[str, Any]  # what a Trainer hands to the loss beside the batch
    conditions: Conditions
    factors: list[Factor]
    value: float  # of the loss, with all those factors
    rank: int = 0

    def beside(self, variables: dict[str, Any]) -> MicroBatch:
        """With only those of its variables that differ from these."""
        own = {
            name: value for name, value in self.conditions.variables.items() if variables.get(name) != value
        }
        return self._replace(conditions=self.conditions._replace(variables=own))


class Edit(NamedTuple):
    """Some gradients are multiplied by `number`, or clipped to it."""

    kind: str  # "scale", "norm" or "value"
    parameters: list[int]
    number: float
    order: float = 2.0  # of the norm


class Update(NamedTuple):
    """One call of an optimizer's `step`."""

    optimizer: int
    groups: list[dict[str, Any]]  # their settings, with numbers under "params"
    norms: Tensor  # of the gradients that it saw, in the order of the groups, with -1 for none

    @property
    def parameters(self) -> list[int]:
        return [number for group in self.groups for number in group["params"]]


class Step(NamedTuple):
    """A step that a GradScaler skipped has no update."""

    micro_batches: list[MicroBatch]
    events: list[Edit | Update]
    requires_grad: str  # "1" for each parameter that does
    sample: Tensor  # of the parameters after it
    digest: int  # of those
    statistics: Tensor  # a sample of those that batch norm has after it
    epoch: int

    @property
    def updates(self) -> list[Update]:
        return [event for event in self.events if isinstance(event, Update)]

    @property
    def indices(self) -> Tensor:
        none = torch.zeros(0, dtype=torch.int64, device="cpu")
        return torch.cat([none, *(micro.batch.indices for micro in self.micro_batches)])

    def stored(self) -> dict[str, Any]:
        return self._asdict() | {
            "micro_batches": [
                m._asdict() | {"batch": m.batch.stored(), "conditions": m.conditions._asdict()}
                for m in self.micro_batches
            ],
            "events": [event._asdict() for event in self.events],
        }

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> Step:
        micro_batches = [
            MicroBatch(
                **m | {"batch": Batch.restored(m["batch"]), "conditions": Conditions(**m["conditions"])}
            )
            for m in stored["micro_batches"]
        ]
        events = [Edit(**event) if "kind" in event else Update(**event) for event in stored["events"]]
        return cls(**stored)._replace(micro_batches=micro_batches, events=events)


class State(NamedTuple):
    """Copies of all that steps change."""

    parameters: dict[int, Tensor]  # those that an optimizer has
    buffers: dict[str, Tensor]
    moments: dict[int, dict[str, Any]]  # the optimizers' state

    @classmethod
    def of(
        cls,
        model: nn.Module,
        parameters: Sequence[Tensor],
        optimizers: Sequence[Any],
        trained: Sequence[int],
        device: str | None = None,
    ) -> State:
        moments = {
            number: {
                name: copied(value, device) for name, value in optimizer.state[parameters[number]].items()
            }
            for optimizer in optimizers
            for number in trained
            if optimizer.state.get(parameters[number])
        }
        return cls({n: copied(parameters[n], device) for n in trained}, buffers_of(model, device), moments)


def buffers_of(model: nn.Module, device: str | None = None) -> dict[str, Tensor]:
    return {name: copied(buffer, device) for name, buffer in model.named_buffers()}


def copied(value: Any, device: str | None = None) -> Any:
    return value.detach().to(device or value.device, copy=True) if isinstance(value, Tensor) else value


def batch_norms(model: nn.Module) -> dict[str, Any]:
    """Those that keep running statistics."""
    layers = ((path, m) for path, m in model.named_modules() if isinstance(m, modules.BatchNorm))
    return {path: layer for path, layer in layers if layer.running_mean is not None}


def sample_statistics(layers: dict[str, Any]) -> Tensor:
    """(layers, 2): the first running mean and variance of each."""
    firsts = [buffer[:1] for layer in layers.values() for buffer in (layer.running_mean, layer.running_var)]
    found = torch.cat([first.to(firsts[0].device) for first in firsts]) if firsts else torch.zeros(0)
    return found.detach().cpu().double().view(-1, 2)


def flags(values: Any) -> str:
    return "".join(["1" if value else "0" for value in values])


class Sampler:
    """A few entries of each parameter, evenly spread. They tell states apart at next to no cost."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self._addresses: list[int] = []
        self._views: list[Tensor] = []

    def __call__(self) -> Tensor:
        if (addresses := [p.data_ptr() for p in self._parameters]) != self._addresses:
            self._addresses, self._views = addresses, list(map(_sampled, self._parameters))
            self._is_uniform = len({view.device for view in self._views}) == 1
        found = torch.cat(self._views if self._is_uniform else [view.cpu() for view in self._views]).cpu()
        return (found.real + found.imag if found.is_complex() else found).double()

    def owners(self) -> Tensor:
        """The parameter of each entry."""
        sizes = [min(p.numel(), _SAMPLED) for p in self._parameters]
        return torch.repeat_interleave(torch.tensor(sizes, device="cpu"))


def _sampled(tensor: Tensor) -> Tensor:
    count = min(tensor.numel(), _SAMPLED)
    # Not a divisor of the size, or all entries of a matrix would lie in one column.
    return tensor.detach().as_strided((count,), (max((tensor.numel() - 1) // max(count - 1, 1), 1),))


class Digests:
    """Of the sample, and of every entry of a few parameters. An update of a table may miss the sample."""

    def __init__(self, parameters: Sequence[Tensor], whole: Sequence[int]) -> None:
        """Of `whole`, the smallest serve."""
        self.sample = Sampler(parameters)
        self.whole = sorted(whole, key=lambda number: parameters[number].numel())[:_DIGESTED]
        self._tensors = [parameters[number] for number in self.whole if parameters[number].numel() > _SAMPLED]
        self._known: tuple[Any, int] | None = None

    def __call__(self, sample: Tensor | None = None) -> int:
        """With a sample from just now, it takes nothing for unchanged."""
        data = (self.sample() if sample is None else sample).numpy().tobytes()
        signs = data, devices.versions(self._tensors)
        if sample is not None or self._known is None or self._known[0] != signs:
            # Sums of the bits, which no rounding hides a change in.
            kinds = {2: torch.int16, 4: torch.int32, 8: torch.int64}
            sums = [
                t.detach().view(kinds[t.itemsize]).sum(dtype=kinds[max(t.itemsize, 4)]) for t in self._tensors
            ]
            listed = torch.stack([each.to(sums[0].device) for each in sums]).tolist() if sums else []
            self._known = signs, zlib.crc32(data + repr(listed).encode())
        return self._known[1]
