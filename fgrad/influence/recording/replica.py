"""A private model and optimizers that take the recorded steps again."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fgrad._core.results import split_loss
from fgrad._core.trees import map_tensor_leaves
from fgrad._factors.terms import wide
from fgrad._torch import graph, training
from fgrad._torch.devices import autocast_settings, under_autocast, without_autocast
from fgrad.influence.recording.conditions import Generators, Variables, logs_of
from fgrad.influence.recording.journal import Journal
from fgrad.influence.recording.loop import Loop
from fgrad.influence.recording.order import undone
from fgrad.influence.recording.steps import (
    Edit,
    MicroBatch,
    Sampler,
    State,
    Step,
    Update,
    batch_norms,
    buffers_of,
    copied,
)

_STEP = operator.methodcaller("step")


class ReplayError(RuntimeError):
    """A recorded step does not come out the same when fgrad takes it again.

    The message names the step and the cause. fgrad replays the first two steps as soon as they are done, and
    two more each time that a run has doubled from 200 steps. Every later replay is compared with the
    recording too. After the first 8 steps, a fault ends the recording with a warning and leaves your training
    alone. With other kernels or threads than in training, a replay may drift by a tenth of the update between
    two checkpoints before that is an error.

    A recorded loop cannot do these things:

    - Change gradients by hand, or change parameters outside the optimizer, as a clamp or an averaged teacher
      does. Scale the loss, clip with torch's functions, or put the constraint into the model.
    - Call `backward()` several times for one batch. Add the losses up.
    - Divide the loss in the loop by a count that varies, such as that of tokens. Divide inside the loss.
    - Change tensors that the loss reads. Keep them in the batch, or make them plain numbers.
    - Call a model with batch norm in train mode with no `backward()` after it. Call `model.eval()` first, or
      skip the batch before the model runs.
    - Use a batch again, as `itertools.cycle` does. Start another pass over `run.loader`.
    - Use a collator that packs, drops or mixes examples, or gives graph batches. Pad the examples, and mix
      them in the loss.
    - Use `SyncBatchNorm`, or dropout inside compiled code or cuDNN's recurrent layers.

    If training changes other buffers than batch norm's and the loss reads them, as with spectral norm,
    `rerun` works but scores are refused.

    >>> model = torch.nn.Linear(1, 1)
    >>> optimizer, loss = torch.optim.SGD(model.parameters(), 0.1), lambda model, x: model(x).square().mean()
    >>> run = fgrad.influence.record(model, optimizer, [torch.ones(2, 1)] * 3, loss)
    >>> try:
    ...     for x in run.loader:
    ...         optimizer.zero_grad()
    ...         model(x).exp().mean().backward()
    ...         optimizer.step()
    ... except fgrad.influence.ReplayError as error:
    ...     print(str(error)[:47])
    Step 0 cannot be reproduced: the loop descended
    """


class Replica:
    def __init__(self, loop: Loop, journal: Journal) -> None:
        self.loop, self.journal, self.trained = loop, journal, journal.trained
        self.model, self.names = loop.prepare(loop.copy(self.trained)), list(loop.named)
        self.parameters: list[Tensor] = list(self.model.parameters())
        self.optimizers = [training.blank_like(each, self.parameters) for each in loop.optimizers]
        self.device, self.sample = self.parameters[self.trained[0]].device, Sampler(self.parameters)
        self.generators = Generators(self.model, loop.functions)
        self._variables, self._modules = (
            Variables(self.model, loop.functions, loop.owners),
            list(self.model.modules()),
        )
        self._logs = logs_of(loop.functions)
        self.dtype = torch.promote_types(self.parameters[self.trained[0]].dtype, torch.float32)  # of scores
        self.batch_norms = batch_norms(self.model)
        # What the loop does around the loss. The first batch shows it.
        self._outer_factors: int | None = None
        self._has_own_autocast = self.moves_batches = False
        self.first_scale: tuple[float, int] | None = None  # of a step's losses, and their number
        self.is_low_precision = any(self.parameters[number].itemsize < 4 for number in self.trained)

    @contextlib.contextmanager
    def in_private(self) -> Iterator[None]:
        """Puts the user's generators and variables back at the end, and what the loss logged."""
        states, values = self.generators.states(), self._variables.values()
        try:
            with torch.inference_mode(False), torch.enable_grad(), without_autocast(), undone(*self._logs):
                yield
        finally:
            self.generators.restore(states)
            self._variables.restore(values)

    # States

    def state(self) -> State:
        return State.of(self.model, self.parameters, self.optimizers, self.trained)

    def checkpoint(self, start: int) -> State:
        """A parameter that joined the optimizer later had the value then that it has in its first one."""
        state, later = self.journal.state(start), iter(s for s in self.journal.starts if s > start)
        while not state.parameters.keys() >= set(self.trained):
            state = state._replace(parameters=self.journal.state(next(later)).parameters | state.parameters)
        return state

    def load(self, state: State, with_moments: bool = True) -> None:
        with torch.no_grad():
            for number in self.trained:
                self.parameters[number].copy_(state.parameters[number])
        self.load_buffers(state.buffers)
        moments = {
            self.parameters[number]: {name: _beside(self.parameters[number], v) for name, v in own.items()}
            for number, own in (state.moments.items() if with_moments else ())
        }
        for optimizer in self.optimizers:  # each looks up only its own parameters
            optimizer.state.clear()
            optimizer.state.update(moments)

    def load_buffers(self, buffers: Mapping[str, Tensor]) -> None:
        load_buffers(self.model, buffers, self.device)

    # The loss

    def enter(self, step: Step) -> None:
        for parameter, flag in zip(self.parameters, step.requires_grad, strict=True):
            parameter.grad = None
            if parameter.requires_grad != (flag == "1"):
                parameter.requires_grad_(flag == "1")

    def set_variables(self, micro: MicroBatch) -> None:
        self._variables.restore(self.journal.header["variables"] | micro.conditions.variables)

    def loss(self, micro: MicroBatch, context: dict[str, Any], rows: Sequence[int] | None = None) -> Tensor:
        """What the loop called `backward` on, with the same random numbers."""
        conditions, batch = micro.conditions, self.moved(micro.batch.value(rows, self.device))
        torch.clear_autocast_cache()  # it would outlast an update inside the user's own autocast
        for module, mode in zip(self._modules, conditions.modes, strict=True):
            if module.training != (mode == "1"):
                module.training = mode == "1"
        self.set_variables(micro)
        self.is_low_precision |= bool(conditions.autocast)
        if self._outer_factors is None and conditions.autocast:
            self._has_own_autocast = self._autocast_at_model(micro) == conditions.autocast
        self.generators.restore(conditions.generators)
        with contextlib.ExitStack() as stack:
            if (states := conditions.generators_at_model) is not None:
                stack.enter_context(self._at_first_call(lambda: self.generators.restore(states)))
            stack.enter_context(under_autocast({} if self._has_own_autocast else conditions.autocast))
            value = self.loop.loss(self.model, batch, context)
        if self._outer_factors is None and isinstance(value, Tensor) and value.numel() == 1:
            self._outer_factors = self._learn(value, micro)
        return _scaled(wide(scalar(value)), micro.factors[: self._outer_factors])

    def moved(self, batch: Any) -> Any:
        return (
            map_tensor_leaves(lambda tensor: tensor.to(self.device), batch) if self.moves_batches else batch
        )

    def scale(self, micro: MicroBatch) -> float:
        """What the loop multiplied its loss by."""
        return float(
            _scaled(torch.ones((), dtype=torch.float64, device="cpu"), micro.factors[: self._outer_factors])
        )

    def _learn(self, value: Tensor, micro: MicroBatch) -> int:
        """How many of the last factors in the loop's loss are the loop's own."""
        originals = set(map(id, self.loop.named.values()))
        if any(id(getattr(node, "variable", None)) in originals for node in graph.nodes([value])):
            raise ReplayError(
                "The loss reaches the original model, so a replay would not show in it. It must run the "
                "model that it gets as its first argument."
            )
        guess = max(len(micro.factors) - len(training.last_factors(value)), 0)
        tolerance = 0.02 if self.is_low_precision else 1e-4
        for count in (guess, *range(len(micro.factors) + 1)):  # the two may write one loss in different ways
            if math.isclose(
                float(_scaled(value.detach().double(), micro.factors[:count])), micro.value, rel_tol=tolerance
            ):
                return count
        return guess

    def _autocast_at_model(self, micro: MicroBatch) -> dict[str, torch.dtype] | None:
        def look() -> None:
            raise _Seen(autocast_settings())

        try:
            with self._at_first_call(look):
                self.loop.loss(self.model, self.moved(micro.batch.value(None, self.device)), micro.context)
        except _Seen as seen:
            settings: dict[str, torch.dtype] = seen.args[0]
            return settings
        return None

    @contextlib.contextmanager
    def _at_first_call(self, action: Callable[[], None]) -> Iterator[None]:
        own = set(map(id, self._modules))

        def hook(module: nn.Module, args: Any) -> None:
            if id(module) in own and torch.is_grad_enabled():
                handle.remove()
                action()

        with nn.modules.module.register_module_forward_pre_hook(hook) as handle:
            yield

    # A step

    @contextlib.contextmanager
    def as_rank_of(self, micro: MicroBatch) -> Iterator[None]:
        """Of the buffers, DistributedDataParallel keeps those of rank 0."""
        buffers = buffers_of(self.model) if micro.rank else {}
        yield
        self.load_buffers(buffers)

    def backward(self, micro: MicroBatch) -> float:
        with self.as_rank_of(micro):
            value = self.loss(micro, micro.context)
            if value.requires_grad:
                value.backward()
        return float(value.detach())

    def finish(
        self, step: Step, inspect: Callable[[Update], None], take: Callable[[Any], object] = _STEP
    ) -> None:
        """All that follows the backward passes. `inspect` sees each update, and `take` its optimizer."""
        for event in step.events:
            if isinstance(event, Edit):
                _edit(event, [p for n in event.parameters if (p := self.parameters[n]).grad is not None])
            else:
                inspect(event)
                optimizer = self.optimizers[event.optimizer]
                optimizer.param_groups = [self._group(optimizer, group) for group in event.groups]
                take(optimizer)

    def _group(self, optimizer: torch.optim.Optimizer, stored: dict[str, Any]) -> dict[str, Any]:
        parameters = [self.parameters[number] for number in stored["params"]]
        if stored.get("fused") or stored.get("capturable"):  # these count their steps on the device
            for parameter in parameters:
                if "step" in (moments := optimizer.state.get(parameter, {})):
                    moments["step"] = moments["step"].to(parameter.device)
        return (
            optimizer.defaults
            | {name: copied(value) for name, value in stored.items()}
            | {"params": parameters}
        )

    def norms(self, update: Update) -> Tensor:
        return gradient_norms([self.parameters[number] for number in update.parameters])


def scalar(value: Any) -> Tensor:
    return split_loss(
        value.reshape(()) if isinstance(value, Tensor) and value.numel() == 1 else value, False
    )[0]


class _Seen(BaseException):
    """Ends a loss at its first call of the model."""


def gradient_norms(parameters: Sequence[Tensor]) -> Tensor:
    """With -1 for none."""
    grads = [parameter.grad for parameter in parameters]
    found = training.norms([g for g in grads if g is not None])
    if len(found) == len(grads):
        return found
    given = torch.tensor([g is not None for g in grads], device="cpu")
    return torch.full(given.shape, -1.0, dtype=torch.float64, device="cpu").masked_scatter(
        given, found.double()
    )


def load_buffers(model: nn.Module, buffers: Mapping[str, Tensor], device: torch.device) -> None:
    for name, value in buffers.items():
        path, _, last = name.rpartition(".")
        old = getattr(owner := model.get_submodule(path), last, None)
        if old is not None and (old.shape, old.dtype) == (value.shape, value.dtype) and not old.requires_grad:
            old.copy_(value)
        else:
            setattr(owner, last, value.to(device if old is None else old.device, copy=True))


def _beside(parameter: Tensor, value: Any) -> Any:
    """A moment, with the layout that a fused kernel takes for granted."""
    if not isinstance(value, Tensor) or not (value.ndim or not parameter.ndim):
        return copied(value)
    if value.shape == parameter.shape and value.ndim:
        return torch.empty_like(parameter, dtype=value.dtype, requires_grad=False).copy_(value)
    return value.to(parameter.device, copy=True)


def _scaled(value: Tensor, factors: Sequence[training.Factor]) -> Tensor:
    return functools.reduce(lambda x, f: x / f[1] if f[0] else x * f[1], reversed(factors), value)


def _edit(edit: Edit, parameters: list[Tensor]) -> None:
    if edit.kind == "norm":
        nn.utils.clip_grad_norm_(parameters, edit.number, edit.order)
    elif edit.kind == "value":
        nn.utils.clip_grad_value_(parameters, edit.number)
    else:
        for parameter in parameters:
            assert parameter.grad is not None
            parameter.grad.mul_(edit.number)
