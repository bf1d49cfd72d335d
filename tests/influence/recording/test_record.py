"""Recorded loops against the same loops written out, in float64."""

import functools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.checkpoint import checkpoint

from tests.influence.recording.loops import Job, N, assert_same_model, classes, entropy, mlp

DIRECTION = torch.randn(N, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def of(kind, **options):
    return lambda model: kind(model.parameters(), **options)


def muon(model):
    matrices, rest = ([p for p in model.parameters() if (p.ndim == 2) == flag] for flag in (True, False))
    return [torch.optim.Muon(matrices, 0.02), torch.optim.AdamW(rest, 0.01)]


def adafactor_of_transformers(model):
    from transformers.optimization import Adafactor

    return Adafactor(model.parameters(), 0.05, beta1=0.5, weight_decay=0.1, relative_step=False)


def in_groups(model):
    model[0].bias.requires_grad_(False)
    groups = [
        {"params": [model[0].weight], "lr": 0.05},
        {"params": model[-1].parameters(), "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, 0.01)


optim = torch.optim
OPTIMIZERS = {
    "sgd": of(optim.SGD, lr=0.1),
    "nesterov": of(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1, foreach=True),
    "dampened": of(optim.SGD, lr=0.1, momentum=0.9, dampening=0.3, maximize=True),
    "adam": of(optim.Adam, lr=0.02, weight_decay=0.1),
    "amsgrad": of(optim.Adam, lr=0.02, amsgrad=True, betas=(0.5, 0.6)),
    "adamw": lambda model: optim.AdamW(model.parameters(), torch.tensor(0.02, dtype=torch.float64)),
    "fused": of(optim.AdamW, lr=0.02, fused=True),
    "nadam": of(optim.NAdam, lr=0.02),
    "radam": of(optim.RAdam, lr=0.05, weight_decay=0.1, decoupled_weight_decay=True),
    "rmsprop": of(optim.RMSprop, lr=0.005),
    "centered": of(optim.RMSprop, lr=0.005, centered=True, momentum=0.5, weight_decay=0.1),
    "adagrad": of(optim.Adagrad, lr=0.05, lr_decay=0.1, initial_accumulator_value=0.01),
    "adadelta": of(optim.Adadelta),
    "adafactor": of(optim.Adafactor, lr=0.05, weight_decay=0.1),
    "adafactor of transformers": adafactor_of_transformers,
    "groups": in_groups,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_unsmoothed_scores_are_the_derivative_of_retraining(name):
    job = Job(make_optimizer=OPTIMIZERS[name])
    run = job.record(smoothing=0)
    assert_same_model(run.rerun(), job.model)
    truth = job.slope(job.retrained, DIRECTION)
    torch.testing.assert_close(run.scores(job.queries) @ DIRECTION, truth, rtol=1e-4, atol=1e-7)


@pytest.mark.skipif(not hasattr(optim, "Muon"), reason="this torch has no Muon")
def test_muon_beside_adamw_predicts_removal():
    job = Job(make_optimizer=muon, batch_size=12, epochs=3)
    run = job.record()
    assert_same_model(run.rerun(), job.model)
    assert_same_model(run.rerun(without=[3]), job.retrained([3]), 1e-3)
    assert run.check(job.queries, reruns=12).correlation > 0.7


@pytest.mark.parametrize(
    "options",
    [
        {"clip": functools.partial(clip_grad_norm_, max_norm=0.5)},
        {"clip": functools.partial(clip_grad_norm_, max_norm=0.2, norm_type=float("inf"))},
        {"clip": functools.partial(clip_grad_value_, clip_value=0.1)},
        {"accumulate": 3, "clip": functools.partial(clip_grad_norm_, max_norm=0.3)},
        {"batch_size": 5, "epochs": 9},
    ],
    ids=["norm", "largest", "value", "accumulation", "several segments"],
)
def test_what_the_loop_does_to_gradients_is_followed(options):
    job = Job(**options)
    run = job.record()
    assert_same_model(job.model, job.retrained())
    assert_same_model(run.rerun(without=[3, 17]), job.retrained([3, 17]), 1e-10)
    torch.testing.assert_close(run.scores(job.queries) @ DIRECTION, job.slope(job.retrained, DIRECTION))


def each(model, x, y):
    return F.cross_entropy(model(x), y, reduction="none")


def contrastive(model, x, y):
    logits = F.normalize(model(x)) @ F.normalize(model(x.roll(1, 1))).T * 3
    return (F.cross_entropy(logits, labels := torch.arange(len(x))) + F.cross_entropy(logits.T, labels)) / 2


def two_views(model, x, y):
    z = F.normalize(model(torch.cat([x, x.flip(1)])))
    logits = (z @ z.T).masked_fill(torch.eye(len(z), dtype=torch.bool), -1e9)
    return -logits.log_softmax(1)[torch.arange(len(z)), torch.arange(len(z)).roll(len(x))].mean()


def td_target(model, x, y):
    with torch.no_grad():
        target = 1 + 0.9 * model(x.flip(1)).amax(1)
    return F.mse_loss(model(x)[:, 0], target)


WEIGHTS = torch.tensor([1.0, 2.0, 5.0], dtype=torch.float64)
# Each loss, and whether weights serve for it.
LOSSES = {
    "sum": (lambda model, x, y: F.cross_entropy(model(x), y, reduction="sum") / 6, True),
    "class weights": (lambda model, x, y: F.cross_entropy(model(x), y, WEIGHTS), True),
    "ignored": (lambda model, x, y: F.cross_entropy(model(x), y, ignore_index=0, label_smoothing=0.1), True),
    "mask": (
        lambda model, x, y: (model(x).square() * (m := x[:, :3] > -1)).sum() / m.sum().clamp(min=1),
        True,
    ),
    "selected": (lambda model, x, y: model(x)[x[:, :3] > -1].square().mean(), True),
    "by length": (lambda model, x, y: each(model, x, y).sum() / len(x), True),
    "penalty": (lambda model, x, y: entropy(model, x, y) + model[0].weight.square().sum() / 10, True),
    "batchmean": (
        lambda m, x, y: F.kl_div(m(x).log_softmax(1), x[:, :3].softmax(1), reduction="batchmean"),
        True,
    ),
    "time first": (lambda model, x, y: model(x).T.reshape(-1).square().mean(), True),
    "root": (lambda model, x, y: each(model, x, y).mean().sqrt(), True),
    "checkpoint": (lambda model, x, y: checkpoint(entropy, model, x, y, use_reentrant=False), True),
    "reentrant": (lambda m, x, y: F.cross_entropy(checkpoint(m[1:], m[0](x), use_reentrant=True), y), True),
    "td target": (td_target, True),
    "contrastive": (contrastive, True),
    "two views": (two_views, True),
    "pairs": (lambda model, x, y: F.softplus((s := model(x)[:, 0])[:, None] - s[None] * y).mean(), True),
    "count in python": (
        lambda model, x, y: (each(model, x, y) * (y + 1)).sum() / (y + 1).sum().item(),
        False,
    ),
    "spread": (lambda model, x, y: entropy(model, x, y) + each(model, x, y).var(), False),
    "python loop": (lambda model, x, y: sum(each(model, x, y).unbind()) / len(x), False),
}


@pytest.mark.parametrize("name", LOSSES)
def test_removal_is_calling_the_loss_without_the_example(name):
    loss, has_weights = LOSSES[name]
    job = Job(loss=loss, measure=entropy)
    run = job.record()
    assert_same_model(run.rerun(without=[3, 17]), job.retrained([3, 17]), 1e-9)
    scores = run.scores(job.queries, entropy)
    assert ("interact" not in repr(run)) == has_weights
    torch.testing.assert_close(scores[:, 5], job.slope(run.rerun, torch.eye(N, dtype=torch.float64)[5]))
    real = (
        torch.stack([job.measured(job.retrained([n])) for n in range(0, N, 3)], 1)
        - job.measured(job.model)[:, None]
    )
    assert torch.corrcoef(torch.stack([scores[:, ::3].flatten(), real.flatten()]))[0, 1] > 0.9


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}], ids=["plain", "accumulation"])
@pytest.mark.parametrize("loss", [entropy, LOSSES["spread"][0]], ids=["weights", "removal"])
@pytest.mark.parametrize("momentum", [0.3, None])
def test_batch_norm_and_its_running_statistics(momentum, loss, options):
    job = Job(lambda: mlp(nn.BatchNorm1d(6, momentum=momentum)), loss, measure=entropy, **options)
    run = job.record()
    assert_same_model(run.rerun(without=[3, 17]), job.retrained([3, 17]), 1e-9)
    direction = torch.eye(N, dtype=torch.float64)[5]
    torch.testing.assert_close(run.scores(job.queries, entropy)[:, 5], job.slope(run.rerun, direction))


def noisy(model, x, y):
    return entropy(model, x + 0.1 * torch.randn_like(x) * np.random.rand() * random.random(), y)


@pytest.mark.parametrize("loss", [entropy, noisy])
def test_the_run_does_not_change_by_a_bit_and_keeps_its_draws(loss):
    def ending(train):
        np.random.seed(0), random.seed(0)
        model = train()
        return model, (torch.rand(1).item(), np.random.rand(), random.random())

    job, runs = Job(lambda: mlp(nn.Dropout(0.3)), loss, measure=entropy), []
    plain, draws = ending(job.retrained)
    assert ending(lambda: runs.append(job.record()))[1] == draws
    assert_same_model(job.model, plain)
    states = torch.get_rng_state(), random.getstate()
    scores = runs[0].scores(job.queries, entropy)
    torch.testing.assert_close(scores @ DIRECTION, job.slope(runs[0].rerun, DIRECTION))
    assert torch.equal(states[0], torch.get_rng_state())
    assert states[1] == random.getstate()
    assert_same_model(job.model, plain)


def test_without_weights_the_other_examples_keep_their_masks():
    def in_a_loop(model, x, y):
        return sum(each(model, x, y).unbind()) / len(x)

    runs = [Job(lambda: mlp(nn.Dropout(0.3)), loss).record() for loss in (entropy, in_a_loop)]
    assert_same_model(*(run.rerun(without=[3, 17]) for run in runs), 1e-10)


def test_two_views_in_one_call_keep_their_masks():
    def stacked(model, x, y, spell=lambda losses: losses.mean()):
        return spell(each(model, torch.cat([x, x.flip(1)]), y.repeat(2)))

    losses = stacked, functools.partial(stacked, spell=lambda losses: sum(losses.unbind()) / len(losses))
    runs = [Job(lambda: mlp(nn.Dropout(0.3)), loss).record() for loss in losses]
    assert_same_model(*(run.rerun(without=[3, 17]) for run in runs), 1e-10)
    assert ["interact" in repr(run) for run in runs] == [False, True]


def test_a_lone_example_fades():
    job = Job(batch_size=1, epochs=1)
    run = job.record()
    torch.testing.assert_close(run.scores(job.queries) @ DIRECTION, job.slope(run.rerun, DIRECTION))
    assert run.scores(job.queries).abs().min() > 0
    assert not torch.equal(run.rerun(without=[0])[0].weight, job.model[0].weight)


class Sequential(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.head = layer, nn.Linear(2, 3)

    def forward(self, x):
        output = self.layer(x.view(-1, 2, 2))
        return self.head((output[0] if isinstance(output, tuple) else output).mean(1))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.TransformerEncoderLayer(2, 1, 4, dropout=0.2, batch_first=True, activation="gelu"),
        lambda: nn.LSTM(2, 2, 2, dropout=0.2, batch_first=True),
        lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 2, 1)),
    ],
    ids=["transformer", "lstm", "weight norm"],
)
def test_fused_layers_with_dropout(make):
    job = Job(lambda: Sequential(make()).double(), make_data=classes, epochs=1)
    run = job.record()
    torch.testing.assert_close(
        run.scores(job.queries) @ DIRECTION, job.slope(run.rerun, DIRECTION, 1e-6), rtol=1e-4, atol=1e-7
    )
    assert "interact" not in repr(run)
