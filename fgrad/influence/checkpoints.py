"""What a `transformers.Trainer` stores in its checkpoint folders: weights, learning rates and moments."""

from __future__ import annotations

import itertools
import json
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from fgrad._factors.terms import wide
from fgrad._torch import trainer as private
from fgrad.errors import ChangedError, summary, tolerating
from fgrad.influence.from_trainer import TrainerLoss
from fgrad.influence.trainers import optimizer_of, stand_in
from fgrad.io.errors import StorageError, naming
from fgrad.io.foreign import read_checkpoint
from fgrad.nn.functional import loader_of
from fgrad.nn.inventory import State
from fgrad.tree.core import describe
from fgrad.tree.display import quoted

_STATE, _OPTIMIZER, _SCHEDULER = "trainer_state.json", "optimizer.pt", "scheduler.pt"


def find_checkpoints(paths: Sequence[Any]) -> list[Checkpoint]:
    """An output folder stands for all of its checkpoints, in the order of their steps."""
    found = []
    for given in paths:
        if not isinstance(given, (str, os.PathLike)):
            raise TypeError(f"checkpoints has folders, but also {describe(given)}. Pass only one kind.")
        with naming(path := Path(given).absolute(), "read"):
            names = [name for name in os.listdir(path) if re.fullmatch(r"checkpoint-[0-9]+", name)]
        if not names and not (path / _STATE).exists():
            raise StorageError(
                f"{path} is no checkpoint of a Trainer, and holds none: it has neither {_STATE} nor a folder "
                'such as "checkpoint-500". Train with a save_strategy of "epoch" or "steps".'
            )
        own = [Checkpoint(path / name) for name in names] or [Checkpoint(path)]
        own.sort(key=lambda checkpoint: checkpoint.step)
        for before, after in itertools.pairwise(own):
            if any(after.losses.get(step) != loss for step, loss in before.losses.items()):
                raise ValueError(
                    f"{before.path.name} and {after.path.name} in {path} have logged other losses for the "
                    "same steps, so they are of different runs. Pass a list of the folders that you mean."
                )
        found += own
    return found


def mean_rates(checkpoints: Sequence[Checkpoint], trainer: Any) -> list[float]:
    """Of the steps since the checkpoint before. A stored rate is the next step's, and 0 at the end."""

    def mean(own: Checkpoint) -> float:
        earlier = [c for c in checkpoints if c.path.parent == own.path.parent and c.step < own.step]
        known = {step: rate for checkpoint in (*earlier, own) for step, rate in checkpoint.rates.items()}
        if not known:
            raise ValueError(
                f"{own.path} has no learning rate, in {_SCHEDULER} or in its log. Pass learning_rates."
            )
        start = max((checkpoint.step for checkpoint in earlier), default=0)
        since = range(start, max(own.step, 1))
        if schedule := _schedule(trainer, own, known):
            return math.fsum(map(schedule, since)) / len(since)
        steps = sorted(known)
        rates = [known[step] for step in steps]
        if steps[0] and own.base_rates:  # the first step had the full rate, unless there was a warm-up
            steps, rates = [0, *steps], [0.0 if rates[0] < max(rates) else own.base_rates[0], *rates]
        return float(np.interp(since, steps, rates).mean())

    return list(map(mean, checkpoints))


def _schedule(
    trainer: Any, checkpoint: Checkpoint, known: Mapping[int, float]
) -> Callable[[int], float] | None:
    """The Trainer's rate for each step, if it agrees with all that the folders have. They lack a warm-up."""
    base = (checkpoint.base_rates or [trainer.args.learning_rate])[0]
    twin = stand_in(trainer, trainer.model)
    twin.optimizer = torch.optim.SGD([torch.zeros((), device="cpu")], base)
    with tolerating():  # a subclass may need its own optimizer
        if twin.lr_scheduler is None:
            twin.create_scheduler(checkpoint.max_steps, twin.optimizer)
        if isinstance(twin.lr_scheduler, LambdaLR):
            factor = twin.lr_scheduler.lr_lambdas[0]
            if all(math.isclose(base * factor(n), rate, abs_tol=1e-9 * base) for n, rate in known.items()):
                return lambda step: base * factor(step)
    return None


class Checkpoint:
    """`rates` has what is known of the first group's learning rate, by the number of steps before."""

    def __init__(self, path: Path) -> None:
        self.path, self._stamps = path, _stamps(path)
        self.nbytes = sum(size for size, _ in self._stamps.values())
        self.has_optimizer = (path / _OPTIMIZER).exists()
        with naming(path / _STATE, "read"):
            text = (path / _STATE).read_bytes()
        schedule = read_checkpoint(path / _SCHEDULER) if (path / _SCHEDULER).exists() else {}
        try:
            state = json.loads(text)
            self.step, self.max_steps = int(state["global_step"]), int(state["max_steps"])
            self.losses = {log["step"]: repr(log["loss"]) for log in state["log_history"] if "loss" in log}
            logs = (log for log in state["log_history"] if log.get("learning_rate") is not None)
            self.rates = {int(log["step"]) - 1: float(log["learning_rate"]) for log in logs}
            if schedule.get("_last_lr"):
                self.rates[self.step] = float(schedule["_last_lr"][0])
            self.base_rates = list(map(float, schedule.get("base_lrs") or schedule.get("_last_lr", [])))
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise StorageError(f"{path} has a damaged {_STATE} or {_SCHEDULER}. {summary(error)}") from error

    def loss_and_params(self, loss: TrainerLoss) -> tuple[TrainerLoss, State]:
        """What the checkpoint has as the model does, such as the base of an adapter, is not held twice."""
        if _stamps(self.path) != self._stamps:
            raise ChangedError(f"{self.path} has changed since tracin was called. Call it again.")
        if not any(name.endswith((".safetensors", "model.bin", "index.json")) for name in self._stamps):
            raise StorageError(f"{self.path} has no weights. Pass a list of the other checkpoint folders.")
        model, source = loss.compute.trainer.model, self.path
        fixed = {name: p.detach() for name, p in model.named_parameters() if not p.requires_grad}
        fixed |= dict(model.named_buffers())
        stored: Any = source
        if names := private.stored_names(model):
            stored = {names.get(key, key): tensor for key, tensor in read_checkpoint(source).items()}
        params, frozen = loader_of(loss.apply).load(stored, "", fixed, None, copy=False)

        def kept(name: str, tensor: Tensor) -> Tensor:
            own = loss.frozen.get(name)
            return own if own is not None and torch.equal(own, tensor) else tensor.clone()

        return TrainerLoss(loss.apply, {n: kept(n, t) for n, t in frozen.items()}, loss.compute), params

    def scales(self, loss: TrainerLoss, with_moments: bool) -> Mapping[str, Tensor | float]:
        """What a step multiplies each gradient by, besides the first group's rate. Empty if that is 1."""
        if not with_moments and len(set(self.base_rates)) < 2:
            return {}
        groups, selected = _groups(loss.compute.trainer), loader_of(loss.apply).trainable
        if absent := sorted(selected.difference(*groups)):
            raise ValueError(
                f"The optimizer does not train {quoted(absent)}, so they have no moments and no rate. Let "
                "the same parameters require grad as in the training (for peft, load with is_trainable=True) "
                "and select only those, or pass adam=False."
            )
        if len(self.base_rates) not in (0, len(groups)):
            raise self._mismatch(f"it has {len(self.base_rates)} groups, and the Trainer {len(groups)}")
        rates = self.base_rates or [1.0] * len(groups)
        if not rates[0]:
            raise ValueError(f"The first group of parameters in {self.path} has the learning rate 0.")
        scales: dict[str, Any] = {
            name: rate / rates[0] for rate, group in zip(rates, groups, strict=True) for name in group
        }
        for name, inverse in self._inverse_roots(groups, selected).items() if with_moments else ():
            scales[name] *= inverse
        is_plain = all(isinstance(scale, float) and scale == 1 for scale in scales.values())
        return {} if is_plain else {name: scales[name] for name in selected}

    def _inverse_roots(self, groups: list[dict[str, torch.Size]], selected: set[str]) -> dict[str, Any]:
        """The file numbers its tensors in the order of the optimizer's groups."""
        stored = read_checkpoint(self.path / _OPTIMIZER)
        if not isinstance(stored, Mapping) or not {"state", "param_groups"} <= stored.keys():
            raise self._mismatch("it is no optimizer's state")
        states, settings = stored["state"], stored["param_groups"]
        is_adam = all({"betas", "eps"} <= group.keys() for group in settings)
        if not (is_adam and any("exp_avg_sq" in state for state in states.values())):
            return {}
        if (sizes := [len(group["params"]) for group in settings]) != list(map(len, groups)):
            raise self._mismatch(
                f"its groups have {sizes} tensors, and the Trainer's {list(map(len, groups))}"
            )
        found: dict[str, Any] = {}
        for group, shapes in zip(settings, groups, strict=True):
            for number, (name, shape) in zip(group["params"], shapes.items(), strict=True):
                state = states.pop(number, None)
                squares = state.get("max_exp_avg_sq", state.get("exp_avg_sq")) if state else None
                if state and not (isinstance(squares, Tensor) and squares.shape == shape):
                    raise self._mismatch(f'it has {describe(squares)} for "{name}" of shape {tuple(shape)}')
                if squares is None:  # it has never had a gradient
                    found[name] = 0.0
                elif name in selected:
                    roots = (wide(squares) / (1 - group["betas"][1] ** float(state["step"]))).sqrt()
                    # An entry that no step has moved would get 1 / eps, and outweigh all others.
                    found[name] = torch.where(squares == 0, 0, 1 / (roots + group["eps"]))
        return found

    def _mismatch(self, reason: str) -> ValueError:
        return ValueError(
            f"The optimizer in {self.path} does not fit this Trainer's: {reason}. Make the Trainer as it was "
            "for the training, or pass adam=False."
        )


def _groups(trainer: Any) -> list[dict[str, torch.Size]]:
    names = {id(parameter): name for name, parameter in trainer.model.named_parameters()}
    return [
        {names.get(id(p), f"tensor {n} of no model"): p.shape for n, p in enumerate(group["params"])}
        for group in optimizer_of(trainer).param_groups
    ]


def _stamps(folder: Path) -> dict[str, tuple[int, int]]:
    with naming(folder, "read"):
        files = {path.name: path.stat() for path in folder.iterdir() if path.is_file()}
    return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in files.items()}
