"""Losses that look unusual, but are plain means or sums with a true gradient, are scored as such."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import fgrad
from fgrad.influence import fit


def task():
    labels = torch.arange(40) // 20  # sorted, so that the first batch has one class
    return torch.randn(3, 2), (torch.randn(40, 3), labels)


def weighted(w, x, y, reduction="mean"):
    return F.cross_entropy(x @ w, y, torch.tensor([1.0, 8.0]), reduction=reduction)


def stabilised(w, x, y):
    logits = (x @ w).relu() + x @ w
    return F.cross_entropy(logits - logits.max(1, keepdim=True).values.detach(), y)


@pytest.mark.parametrize(
    "loss",
    [
        lambda w, x, y: weighted(w, x, y, "none").mean() + w.square().sum(),
        lambda w, x, y: weighted(w, x, y, "sum"),
        lambda w, x, y: F.cross_entropy(x[0] @ w, y[0]),
        stabilised,
    ],
)
def test_the_shares_are_the_examples_own_gradients(loss):
    w, data = task()
    assert fit(loss, w, data).self_influence().min() > 0
    expected = fgrad.per_example_grad(loss)(w, *data).gram()
    torch.testing.assert_close(fit(loss, w, data, method="dot").scores(data), expected, rtol=1e-3, atol=1e-4)


def lasso():
    x = torch.randn(40, 30)
    w = torch.cat([torch.ones(1), 1e-7 * torch.randn(29)])
    return lambda w, x, y: F.mse_loss(x @ w, y) + 0.3 * w.abs().sum(), w, (x, x[:, 0] + torch.randn(40) / 3)


def interpolating():
    w, x = torch.randn(5), torch.randn(40, 5)
    return lambda w, x, y: F.mse_loss(x @ w, y), w, (x, (x.double() @ w.double()).float())


def separated():
    x = torch.randn(40, 2).sign()
    return (
        lambda w, x, y: F.cross_entropy(x * w, y),
        torch.tensor(8.0),
        (x[:, :1] * torch.tensor([1, -1]), (x[:, 0] < 0).long()),
    )


def with_little_effect():
    w, data = task()
    return lambda w, x, y: F.cross_entropy(1e-5 * (x @ w).tanh(), y), w, data


@pytest.mark.parametrize("make", [lasso, interpolating, separated, with_little_effect])
def test_kinks_rounding_and_saturation_are_no_reason_to_refuse(make):
    assert "\n" not in repr(fit(*make(), curvature="hessian", method="lissa", damping=1.0))


@pytest.mark.parametrize("batch_size", [1, 2])
def test_examples_that_fit_only_into_the_loaders_own_batches(batch_size):
    def loss(w, x):
        return F.cross_entropy(x.mean(1) @ w, torch.zeros(len(x), dtype=torch.int64))

    w, data = torch.randn(3, 2), [torch.randn(length, 3) for length in (3, 3, 4, 4, 5, 5)]
    pooled = torch.stack([x.mean(0, keepdim=True) for x in data])
    found = fit(loss, w, DataLoader(data, batch_size), damping=0.1).scores(pooled)
    torch.testing.assert_close(found, fit(loss, w, pooled, damping=0.1).scores(pooled))
