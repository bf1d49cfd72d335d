"""Losses of each structure, and their exact solutions."""

import functools

import torch
import torch.nn.functional as F

N, CLASS_WEIGHTS = 60, torch.tensor([1.0, 5.0, 0.3], dtype=torch.float64)


def make_data(size):
    """Sequences of 4 tokens, of which some have a label and one example has none, and a weight for each."""
    x = torch.randn(size, 4, 3)
    y = torch.multinomial(x.flatten(0, 1).softmax(1), 1).view(size, 4)
    y[torch.arange(4) > torch.randint(4, (size, 1))] = -100
    y[7:8, 1:] = -100
    return x, y, torch.rand(size) + 0.1


def decay(w):
    return 0.02 * w.square().sum()


def first(w, x, y, **options):
    return F.cross_entropy(x[:, 0] @ w, y[:, 0], **options)


def tokens(w, x, y, **options):
    return F.cross_entropy((x @ w)[:, 1:].flatten(0, 1), y[:, 1:].flatten(), **options)


def masked(w, x, y):
    return F.cross_entropy((x @ w).mT, y.clamp(min=0), reduction="none")[:, 1:], (y >= 0)[:, 1:]


def info_nce(a, b):
    return F.cross_entropy(a @ b.T, torch.arange(len(a)))


def cox(w, x, y, s):
    risks = (x[:, 0] @ w)[:, 0]
    at_risk = torch.where(s[None] >= s[:, None], risks[None], -torch.inf)
    return -((risks - at_risk.logsumexp(1)) * (y[:, 0] > 0)).mean() + decay(w)


def by_hand(spelling):
    return lambda w, x, y, s: spelling(*masked(w, x, y)) + decay(w)


UNCOUPLED = {
    "class weights": lambda w, x, y, s: first(w, x, y, weight=CLASS_WEIGHTS) + decay(w),
    "token mean": lambda w, x, y, s: tokens(w, x, y) + decay(w),
    "weighted, smoothed tokens": lambda w, x, y, s: tokens(
        w, x, y, weight=CLASS_WEIGHTS, label_smoothing=0.1
    ),
    "masked mean": by_hand(lambda losses, mask: (losses * mask).sum() / mask.sum()),
    "clamped divisor": by_hand(lambda losses, mask: (losses * mask).sum() / mask.sum().clamp(min=1)),
    "divisor in Python": by_hand(lambda losses, mask: (losses * mask).sum() / max(mask.sum().item(), 1)),
    "mean of means": by_hand(lambda losses, mask: (losses * mask).mean() / mask.double().mean()),
    "selection": by_hand(lambda losses, mask: losses[mask].mean()),
    "normalised weights": lambda w, x, y, s: first(w, x, y, reduction="none") @ (s / s.sum()) + decay(w),
    "two divisors": lambda w, x, y, s: (
        tokens(w, x, y) + 0.5 * first(w, x, y, weight=CLASS_WEIGHTS) + decay(w)
    ),
    "tokens and a mean": lambda w, x, y, s: tokens(w, x, y) + first(w, x, y, reduction="sum") / len(x),
    "sum and penalty": lambda w, x, y, s: first(w, x, y, reduction="sum") + 50 * decay(w),
    "sum of squares as a norm": lambda w, x, y, s: (x[:, 0] @ w - x[:, 1]).norm() ** 2 + 50 * decay(w),
    "counted selection": by_hand(lambda losses, mask: losses[mask].sum() / max(len(losses[mask]), 1)),
    "counted by its padding": by_hand(
        lambda losses, mask: (losses * mask).sum() / (mask.numel() - (~mask).sum())
    ),
    "counted by its positives": lambda w, x, y, s: (
        first(w, x, y, reduction="sum") / (y[:, 0] > 0).sum().clamp(min=1) + decay(w)
    ),
    "divided penalty": lambda w, x, y, s: F.mse_loss(x[:, 0] @ w, x[:, 1]) + 50 * decay(w) / len(x),
    "divided penalty and tokens": lambda w, x, y, s: tokens(w, x, y) + 50 * decay(w) / len(x),
    "a divisor for each column": by_hand(lambda losses, mask: ((losses * mask).sum(0) / mask.sum(0)).mean()),
    "columns divided first": by_hand(lambda losses, mask: (losses * mask / mask.sum(0).clamp(min=1)).sum()),
    "a mean of each column": by_hand(lambda losses, mask: losses.where(mask, torch.nan).nanmean(0).sum()),
    "squeezed": lambda w, x, y, s: (
        F.binary_cross_entropy_with_logits((x[:, 0] @ w[:, :1]).squeeze(), s / 2, s, reduction="sum")
        / s.sum()
        + decay(w)
    ),
    "sum and tokens": lambda w, x, y, s: first(w, x, y, reduction="sum") + 20 * tokens(w, x, y) + decay(w),
}


COUPLED = {
    "in-batch negatives": lambda w, x, y, s: info_nce(x[:, 0] @ w, x[:, 0] + x[:, 1]) + decay(w),
    "Cox": cox,
    "ranking": lambda w, x, y, s: (
        F.softplus(-(s[:, None] - s).sign() * ((x[:, None, 0] - x[:, 0]) @ w[:, 0])).mean() + decay(w)
    ),
    "labels and negatives": lambda w, x, y, s: (
        first(w, x, y) + 0.3 * info_nce(x[:, 0] @ w, x[:, 0]) + decay(w)
    ),
}


LOSSES = UNCOUPLED | COUPLED


def measure(w, x, y, s):
    return first(w, x, y) + (x[:, 1] @ w)[:, 0].mean()


def without(data, *indices):
    kept = [index for index in range(len(data[0])) if index not in indices]
    return [tensor[kept] for tensor in data]


def gradient(loss, w, data):
    w = w.detach().requires_grad_()
    return torch.autograd.grad(loss(w, *data), w)[0].flatten()


def hessian(loss, w, data):
    return torch.autograd.functional.hessian(lambda w: loss(w, *data), w).reshape(9, 9)


def newton(loss, w, data, steps):
    for _ in range(steps):
        w = w - (torch.linalg.pinv(hessian(loss, w, data), 1e-10) @ gradient(loss, w, data)).view(3, 3)
    return w


@functools.cache
def solved(name):
    """At the minimum: the loss, its weights, data and queries, the queries' gradients, and the shares."""
    torch.manual_seed(1)
    loss, data, queries = LOSSES[name], make_data(N), make_data(3)
    w = newton(loss, torch.zeros(3, 3), data, 9)
    asked = torch.stack([gradient(measure, w, [t[q : q + 1] for t in queries]) for q in range(3)])
    shares = torch.stack([gradient(loss, w, data) - gradient(loss, w, without(data, i)) for i in range(N)])
    return loss, w, data, queries, asked, shares


def unit(name):
    """A sum is divided by N."""
    return N if name.startswith("sum") else 1


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


KINDS = ["class weights", "masked mean", "two divisors", "sum and penalty", "in-batch negatives"]


def train(loss, w, data, batches, rate):
    for indices in batches:
        w = w - rate * gradient(loss, w, [tensor[indices] for tensor in data]).view(w.shape)
    return w
