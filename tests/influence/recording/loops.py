"""Small training loops, and the truth about them: the same loop, written out, on fewer examples."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fgrad

N = 24


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 3)).double()


def entropy(model, x, y):
    return F.cross_entropy(model(x), y)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)


def classes(count=N):
    return torch.randn(count, 4, dtype=torch.float64), torch.randint(3, (count,))


@dataclass
class Job:
    make_model: Any = mlp
    loss: Any = entropy
    make_optimizer: Any = sgd
    make_data: Any = classes
    batch_size: int = 6
    epochs: int = 2
    accumulate: int = 1
    clip: Any = None
    measure: Any = None
    options: dict = field(default_factory=dict)

    def __post_init__(self):
        torch.manual_seed(0)
        self.start, self.data, self.queries = self.make_model(), self.make_data(), self.make_data(3)

    def parts(self):
        model = copy.deepcopy(self.start)
        order = torch.Generator().manual_seed(1)
        loader = DataLoader(TensorDataset(*self.data), self.batch_size, shuffle=True, generator=order)
        return model, self.make_optimizer(model), loader

    def train(self, model, optimizer, loader, loss=None):
        optimizers = optimizer if isinstance(optimizer, list) else [optimizer]
        schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.95) for each in optimizers]
        torch.manual_seed(2)
        for _ in range(self.epochs):
            for number, batch in enumerate(loader, 1):
                ((loss or self.loss)(model, *batch) / self.accumulate).backward()
                if number % self.accumulate and number < len(loader):
                    continue
                if self.clip:
                    self.clip(model.parameters())
                for each, scheduler in zip(optimizers, schedulers, strict=True):
                    each.step()
                    scheduler.step()
                model.zero_grad()
        return model

    def record(self, path=None, **options):
        self.model, optimizer, loader = self.parts()
        run = fgrad.influence.record(self.model, optimizer, loader, self.loss, path, **self.options | options)
        self.train(self.model, optimizer, run.loader)
        return run

    def retrained(self, without=(), weights=None):
        """With `weights`, the loss must be a plain mean."""
        model, optimizer, loader = self.parts()
        numbered = TensorDataset(torch.arange(len(self.data[0])), *self.data)

        def loss(model, indices, *batch):
            if weights is not None:
                each = torch.stack(
                    [self.loss(model, *(t[n, None] for t in batch)) for n in range(len(indices))]
                )
                return each @ weights[indices] / weights[indices].sum()
            kept = ~torch.isin(indices, torch.tensor(without, dtype=torch.int64))
            return self.loss(model, *(tensor[kept] for tensor in batch))

        loader = DataLoader(numbered, self.batch_size, shuffle=True, generator=loader.generator)
        return self.train(model, optimizer, loader, loss)

    def measured(self, model):
        measure = self.measure or self.loss
        return torch.stack(
            [measure(model.eval(), *(t[n, None] for t in self.queries)) for n in range(3)]
        ).detach()

    def slope(self, retrain, direction, step=1e-5):
        """Of the measurements, as the weights fall along a direction."""
        up, down = (self.measured(retrain(weights=1 + sign * step * direction)) for sign in (1, -1))
        return (down - up) / (2 * step)


def assert_same_model(first, second, tolerance=0.0):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=tolerance, atol=tolerance)
