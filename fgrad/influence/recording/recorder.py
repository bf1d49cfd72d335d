"""Watching a training loop for what its steps are made of. Nothing here changes what the loop does."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fgrad._batching.batch import Axes
from fgrad._core.trees import tensor_leaves
from fgrad._dataset.group import Group
from fgrad._torch import devices, interrupts, training
from fgrad.errors import summary, warn
from fgrad.influence.recording.batches import Batch
from fgrad.influence.recording.conditions import Generators
from fgrad.influence.recording.keeper import CHECKED_STEPS, STRICT_STEPS, Keeper
from fgrad.influence.recording.replaying import unreproduced
from fgrad.influence.recording.replica import ReplayError, gradient_norms
from fgrad.influence.recording.steps import (
    Conditions,
    Edit,
    MicroBatch,
    Update,
    copied,
    flags,
)
from fgrad.influence.recording.waiting import Drawn, Waiting

_NO_BATCH = (
    "the optimizer stepped on gradients that come from no new batch of run.loader. Draw each batch from "
    "there, and call backward() once for it, on the sum of its losses."
)
_recorders: weakref.WeakKeyDictionary[Optimizer, weakref.ref[Recorder]] = weakref.WeakKeyDictionary()


def _guarded(method: Callable[..., Any]) -> Callable[..., Any]:
    """For what the user's loop calls, unknowingly."""

    @functools.wraps(method)
    def guarded(self: Recorder, *args: Any, **kwargs: Any) -> Any:
        if not self.is_on or self._is_busy or os.getpid() != self._process:
            return None
        self._is_busy = True
        try:
            return method(self, *args, **kwargs)
        except Exception as error:
            self.stop()
            if self.keeper.has_begun:
                self.journal.break_off()
            if self.keeper.steps < STRICT_STEPS and not (
                isinstance(error, OSError) and self.keeper.has_begun
            ):
                self.failure = error
                raise
            self.break_off(_text(error))
        finally:
            self._is_busy = False

    return guarded


class Recorder:
    """A step lasts from its first call of the model until all optimizers have stepped, or the next begins."""

    def __init__(self, keeper: Keeper) -> None:
        self.keeper, self.journal, self.is_on = keeper, keeper.journal, True
        self.failure: Exception | None = None
        self._process = os.getpid()
        self._is_busy = self._is_updating = self._had_gradients = self._is_evaluating = False
        self._accumulated: list[Any] = []  # the marks of the gradients after the last backward pass
        self._passes = self._drawn = 0  # passes over the loader that have not ended, and all their batches
        self._waiting = Waiting()
        self._micro_batches: list[MicroBatch] = []
        self._events: list[Edit | Update] = []
        self._conditions: Conditions | None = None
        self._unusable = ""  # why the gradients cannot be recorded, if an optimizer steps on them
        self._last: Batch | None = None
        self._hooks: list[Any] = []
        self._entry: Any = None  # removes the hook that waits for the model to be called

    # From the loader

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Around a pass over the data."""
        self._passes, self.keeper.epoch, before = self._passes + 1, self.keeper.epoch + 1, self._drawn
        try:
            yield
        except GeneratorExit:  # the loop broke off, unless this was `next(iter(loader))`
            self._is_evaluating |= self._drawn > before + 1
            raise
        finally:
            self._passes -= 1
            if self._is_evaluating:
                self._waiting.clear()
            self._rest()

    @_guarded
    def on_batch(self, value: Any, indices: Tensor, in_axes: Axes, context: dict[str, Any]) -> None:
        if not self._hooks:
            self.attach()
        if not self.keeper.has_begun:  # the model may have moved to a device since
            self._generators = Generators(self.keeper.loop.model, self.keeper.loop.functions)
        self._last = Batch(value, indices, in_axes, like=self._last)
        self._waiting.add(Drawn(self._last, context))
        self._drawn, self._is_evaluating = self._drawn + 1, False
        if not self.keeper.has_begun and not self._micro_batches:  # no hook sees into compiled code
            self.keeper.open_step()
        training.listen(self, True)
        self._await_model()

    def attach(self) -> None:
        loop = self.keeper.loop
        loop.check()
        self._modules, self._parameters = list(loop.model.modules()), list(loop.named.values())
        self._own = set(map(id, self._modules))
        self._numbers = {id(parameter): number for number, parameter in enumerate(self._parameters)}
        self._optimizers = loop.optimizers
        this = weakref.ref(self)  # so that a run that was dropped stops
        for number, optimizer in enumerate(self._optimizers):
            if optimizer in _recorders and (earlier := _recorders[optimizer]()) and earlier is not self:
                earlier.stop()  # as when a notebook's cell is run again
            _recorders[optimizer] = this
            self._hooks += [
                optimizer.register_step_pre_hook(functools.partial(_tell, this, "_before_update", number)),
                optimizer.register_step_post_hook(functools.partial(_tell, this, "_after_update", number)),
            ]

    def stop(self) -> None:
        self.is_on = False
        self.detach()

    def break_off(self, reason: str) -> None:
        self.stop()
        if self.keeper.has_begun:
            self.journal.break_off()
        warn(f"Training goes on, but its recording ends after {len(self.journal)} steps. {reason}")

    def detach(self) -> None:
        """Until the next batch, which may be for other optimizers. An open step is lost."""
        for hook in self._hooks:
            hook.remove()
        self._hooks, self._micro_batches, self._events, self._is_updating = [], [], [], False
        self._waiting.clear()
        self._rest(is_forced=True)

    def _rest(self, is_forced: bool = False) -> None:
        """torch is patched only while a step may be under way."""
        if is_forced or not (self._passes or self._micro_batches or self._waiting):
            self._ignore_model()
            training.listen(self, False)

    # From the model

    def _await_model(self) -> None:
        """One hook for all modules, and only for a moment: a hook on the model would be saved with it."""
        self._states, self._conditions = self._generators.states(), None
        self._inputs: list[Tensor] = []
        if self._entry is None:
            hook = functools.partial(_on_module, weakref.ref(self))
            self._entry = weakref.finalize(
                self, nn.modules.module.register_module_forward_pre_hook(hook).remove
            )

    def _ignore_model(self) -> None:
        if self._entry is not None:
            self._entry()
            self._entry = None

    def _on_module(self, module: nn.Module, args: Any) -> None:
        model = self.keeper.loop.model
        if id(module) in self._own or model in _wrapped_in(module):
            self._is_evaluating = self._conditions is None and not torch.is_grad_enabled()
            # What runs in eval mode may be an evaluation, with the loss yet to come.
            if torch.is_grad_enabled() and (self._conditions is None or model.training):
                self._on_model(module, args)

    @_guarded
    def _on_model(self, module: nn.Module, args: Any) -> None:
        self._note_conditions(module, args)

    def _note_conditions(self, module: nn.Module | None, args: Any) -> None:
        if self.keeper.loop.model.training or module is None:
            self._ignore_model()
        for wrapper in _wrapped_in(module):
            if isinstance(wrapper, nn.parallel.DistributedDataParallel):
                self.keeper.ranks = Group(wrapper.process_group)
        if any(isinstance(event, Update) for event in self._events):  # some optimizer is idle
            self._close()
            self.keeper.keep_up()
        if not self._micro_batches and (module is not None or self.keeper.has_begun):
            self.keeper.open_step()
        states = self._states if module is None else self._generators.states()
        self._inputs = tensor_leaves(args) if len(self._waiting) > 1 else []
        self._conditions = Conditions(
            self._states,
            None if all(now is then for now, then in zip(states, self._states, strict=True)) else states,
            flags([each.training for each in self._modules]),
            devices.autocast_settings(),
            self.keeper.variables.values(),
        )

    # From autograd

    def before_backward(self, outputs: Any, gradients: Any) -> Callable[[], None]:
        return self._before_backward(outputs, gradients) or (lambda: None)

    @_guarded
    def _before_backward(self, outputs: Any, gradients: Any) -> Callable[[], None]:
        roots, seeds = tensor_leaves(outputs), tensor_leaves(gradients)
        is_scalar = len(roots) == 1 and roots[0].numel() == 1
        seed = float(seeds[0]) if is_scalar and seeds else 1.0
        factors = [(False, seed)] * len(seeds) + training.last_factors(roots[0]) if is_scalar else None
        marks = self._marks()
        if not self._micro_batches and self.keeper.steps < CHECKED_STEPS:
            self._had_gradients = any(g is not None and bool(g.to_dense().any()) for g, _ in marks)
        return lambda: self._after_backward(marks, factors, roots[0].detach() * seed)

    def _marks(self) -> list[tuple[Tensor | None, int]]:
        grads = [p.grad for each in self._optimizers for group in each.param_groups for p in group["params"]]
        versions = iter(devices.versions([g for g in grads if g is not None]))
        return [(g, -1 if g is None else next(versions)) for g in grads]

    @_guarded
    def _after_backward(
        self, before: list[Any], factors: list[training.Factor] | None, value: Tensor
    ) -> None:
        after, number = self._marks(), len(self.journal)
        if _are_same(before, after):  # of some other model
            return
        if (
            not self._waiting
            and self._micro_batches
            and not self._events
            and (used := self._waiting.guess_again())
        ):
            self._micro_batches[-1] = self._micro_batches[-1]._replace(batch=used.batch, context=used.context)
        if factors is None or not self._waiting:  # no fault yet: it may be for a saliency map
            self._unusable = (
                "backward() must be called on one scalar, the loss." if factors is None else _NO_BATCH
            )
            return
        if self._conditions is None:  # the loss reads the parameters, and calls no module
            self._note_conditions(None, ())
        if self._micro_batches and (self._events or not _are_same(self._accumulated, before, weakly=True)):
            if self._events and any(g is not None for g, _ in before) and self._has_only_edits(before):
                raise unreproduced(
                    number, "gradients are clipped between two calls of backward(). Clip once."
                )
            self._close()  # the loop has skipped it
        if not self._micro_batches and self.keeper.steps < CHECKED_STEPS and self._had_gradients:
            raise unreproduced(
                number, "it starts with gradients left over. Call zero_grad() before each step."
            )
        assert self._conditions is not None
        batch, context = self._waiting.take(self._inputs)
        self._unusable = self._unusable if self._micro_batches else ""
        micro = MicroBatch(batch, context, self._conditions, factors, float(value), self.keeper.ranks.rank)
        self._micro_batches.append(micro)
        self._requires_grad = flags([parameter.requires_grad for parameter in self._parameters])
        self._accumulated = [(g if g is None else weakref.ref(g), version) for g, version in after]
        self._await_model()  # for the next batch, if the loop drew it ahead

    def _has_only_edits(self, before: list[Any]) -> bool:
        """Whether the gradients were kept after an edit. Zeroing them is one more write than editing them."""
        pairs = [
            (new, old) for (g, new), (_, old) in zip(before, self._accumulated, strict=True) if g is not None
        ]
        return all(new - old <= len(self._events) for new, old in pairs)

    @_guarded
    def on_edit(self, kind: str, grads: Sequence[Tensor], number: float, order: float) -> None:
        given = set(map(id, grads))
        edited = [n for n, p in enumerate(self._parameters) if p.grad is not None and id(p.grad) in given]
        if edited and self._micro_batches and math.isfinite(number):
            self._events.append(Edit(kind, edited, number, order))

    # From the optimizers

    def _before_update(self, number: int, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if closure is None:
            return self._on_update(number)

        def then_update() -> Any:
            result = closure()
            self._on_update(number)
            return result

        return (
            (args, kwargs | {"closure": then_update})
            if "closure" in kwargs
            else ((args[0], then_update), kwargs)
        )

    @_guarded
    def _on_update(self, number: int) -> None:
        optimizer = self._optimizers[number]
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        if not self._micro_batches:
            if all(p.grad is None for p in parameters):
                return
            if self._passes or self._waiting or not len(self.journal):
                raise unreproduced(len(self.journal), _NO_BATCH)
            return self.break_off("This step is on other data than run.loader gave in this pass.")
        if self._unusable:
            raise unreproduced(len(self.journal), self._unusable)
        if not self.keeper.trained.issuperset(self._numbers.get(id(p)) for p in parameters):
            raise unreproduced(len(self.journal), "the optimizer got new parameters in the middle of a step.")
        scale, is_skipped = training.own_scaling(optimizer)
        if is_skipped or scale is not None:
            self._events.append(Edit("scale", [self._numbers[id(p)] for p in parameters], 1 / (scale or 1)))
        if not is_skipped:
            groups = [
                {name: copied(group[name]) for name in optimizer.defaults if name in group}
                | {"params": [self._numbers[id(p)] for p in group["params"]]}
                for group in optimizer.param_groups
            ]
            norms, self._is_updating = gradient_norms(parameters), True
            self._events.append(Update(number, groups, torch.where(norms < 0, norms, norms / (scale or 1))))

    @_guarded
    def _after_update(self, *_: Any) -> None:
        self._is_updating = False
        if len({event.optimizer for event in self._events if isinstance(event, Update)}) == len(
            self._optimizers
        ):
            self._close()
            self.keeper.keep_up()
            if self._waiting:
                self._await_model()
            else:
                self._ignore_model()
            self._rest()

    def _close(self) -> None:
        if self._is_updating:
            raise unreproduced(len(self.journal), "optimizer.step() was interrupted half way.")
        with interrupts.deferred():
            self.keeper.close_step(self._micro_batches, self._events, self._requires_grad)
            self._micro_batches, self._events = [], []

    # From the run, and from a Trainer

    def settle(self) -> None:
        """Before a question: a step in which not all optimizers stepped is still open."""
        if self._events and not self._passes and self.keeper.ranks.size == 1:
            self.end_step()

    @_guarded
    def end_step(self) -> None:
        if self._micro_batches:
            self._close()
            self._rest()


def _tell(this: weakref.ref[Recorder], method: str, *args: Any) -> Any:
    return None if (recorder := this()) is None else getattr(recorder, method)(*args)


def _on_module(this: weakref.ref[Recorder], module: nn.Module, args: Any) -> None:
    if not torch.compiler.is_compiling():
        _tell(this, "_on_module", module, args)


def _wrapped_in(module: nn.Module | None) -> Iterator[nn.Module]:
    """The module, and what it holds as its only child, and so on."""
    while module is not None:
        yield module
        children = list(module.children())
        module = children[0] if len(children) == 1 else None


def _are_same(first: list[Any], second: list[Any], weakly: bool = False) -> bool:
    return len(first) == len(second) and all(
        (a() if weakly and a is not None else a) is b and old == new
        for (a, old), (b, new) in zip(first, second, strict=True)
    )


def _text(error: Exception) -> str:
    return str(error) if isinstance(error, (ReplayError, OSError)) else summary(error)
