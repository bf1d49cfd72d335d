"""Real reruns, which are cached under out/."""

import math
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import fgrad
from benchmarks.recording.tasks import Task

RERUNS = 30
CACHE = Path("out/recording")


class Truth(NamedTuple):
    kept: Tensor  # (M, N)
    changes: Tensor  # (M, Q), of the measurements

    def lds(self, scores: Tensor) -> fgrad.influence.evaluate.Estimate:
        return fgrad.influence.evaluate.lds(scores, self.kept, self.changes)

    def slope(self, scores: Tensor) -> float:
        """Of the real changes on the predicted ones, through zero."""
        predicted = (~self.kept).to(scores) @ scores.T
        return float((predicted.cpu() * self.changes).sum() / predicted.square().sum())


def truth_of(task: Task) -> Truth:
    if (path := CACHE / f"{task.name}.safetensors").exists():
        return Truth(*fgrad.load(path))
    generator, each = torch.Generator().manual_seed(1), task.size // task.removed
    orders = (torch.randperm(task.size, generator=generator) for _ in range(math.ceil(RERUNS / each)))
    removed = [part for order in orders for part in order.split(task.removed)[:each]][:RERUNS]
    before = task.measured(task.train())
    changes = torch.stack([task.measured(task.train(part.tolist())) - before for part in removed])
    kept = torch.stack([~torch.isin(torch.arange(task.size), part) for part in removed])
    CACHE.mkdir(parents=True, exist_ok=True)
    fgrad.save(path, [kept, changes])
    return Truth(kept, changes)
