"""Losses for stored results, on numbers that are the same on every machine. Fixtures were made of them."""

import torch
import torch.nn.functional as F


def numbers(*shape, start=0):
    count = torch.Size(shape).numel()
    return ((torch.arange(start, start + count) ** 2 * 37 % 101 - 50).double() / 64).reshape(shape)


def examples(size, start=0):
    return numbers(size, 4, start=start), torch.arange(size) % 3


def plain(w, x, y):
    return F.cross_entropy(x @ w, y)


def weighted(w, x, y):
    return F.cross_entropy(x @ w, y, weight=w.new_tensor([1.0, 2.0, 5.0]))


def tokens(w, x, y):
    labels = torch.stack([y, torch.where(y == 0, -100, 0), torch.where(y == 2, 1, -100)], 1)
    return F.cross_entropy(torch.stack([x @ w, x.flip(1) @ w, x.sin() @ w], 2), labels)


def two_divisors(w, x, y):
    mask = (y > 0).to(x)
    return weighted(w, x, y) + (
        F.mse_loss(x @ w, x[:, :3], reduction="none").sum(1) * mask
    ).sum() / mask.sum().clamp(min=1)


def negatives(w, x, y):
    return F.cross_entropy(x @ w @ x[:, :3].cos().T, torch.arange(len(x)))


LOSSES = {loss.__name__: loss for loss in (plain, weighted, tokens, two_divisors, negatives)}
W, DATA, QUERIES = numbers(4, 3, start=7), examples(11), examples(4, start=500)
