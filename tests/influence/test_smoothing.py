"""Smoothing on the way back, against its formula and against real reruns."""

import pytest
import torch
import torch.nn.functional as F

import fgrad
from fgrad import optim
from fgrad.influence import unrolled

BATCHES = [[0, 1, 2], [3, 4], [2, 4, 1, 0], [1, 3, 4]]
RATE, DECAY = 0.1, 0.8


def loss(w, x):
    return (x @ w).sin().mean()


def by_formula(start, data, is_adam, smoothing):
    """Each step has the value of the plain update, and the derivative of the smoothed one."""

    def train(weights, floor):
        w, mu, nu = start.clone().requires_grad_(), 0, 0
        for t, batch in enumerate(BATCHES, 1):
            value = (data[batch] @ w).sin() @ weights[batch] / weights[batch].sum()
            (g,) = torch.autograd.grad(value, w, create_graph=True)
            mu, nu, bias = 0.9 * mu + 0.1 * g, DECAY * nu + (1 - DECAY) * g * g, 1 - DECAY**t
            top, scale = (mu / (1 - 0.9**t), 1) if is_adam else (g, bias)
            plain, smooth = (top / ((scale * (nu / bias + f)).sqrt() + 1e-8) for f in (0, floor))
            w = w - RATE * (smooth + (plain - smooth).detach())
        return w, (nu / bias).detach()

    weights = torch.ones(len(data), requires_grad=True)
    w, _ = train(weights, smoothing * train(weights, 0)[1] / 3)
    return -torch.stack([torch.autograd.grad(loss(w, x), weights, retain_graph=True)[0] for x in data[:2]])


def skipping_nan(inner):
    """It reads the state, and needs the old one and the new one to be alike."""

    def update(grads, state, params=None):
        updates, new = inner.update(grads, state["inner"]._replace(count=state["inner"].count + 0), params)
        is_fine = grads.isfinite().all()
        return updates, {"inner": fgrad.tree.map(lambda a, b: a.where(is_fine, b), new, state["inner"])}

    return optim.GradientTransformation(lambda params: {"inner": inner.init(params)}, update)


ADAM = optim.adam(RATE, b2=DECAY)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    ("optimizer", "is_adam", "options"),
    [
        (ADAM, True, {}),
        (optim.chain(optim.scale(1.0), optim.adamw(RATE, b2=DECAY, weight_decay=0)), True, {"smoothing": 4}),
        (skipping_nan(ADAM), True, {}),
        (optim.rmsprop(RATE, DECAY), False, {}),
        pytest.param(ADAM, True, {"jit": True}, marks=pytest.mark.slow),
    ],
    ids=["adam", "chain", "wrapper", "rmsprop", "jit"],
)
def test_matches_the_formula(optimizer, is_adam, options):
    start, data = torch.randn(3), torch.randn(5, 3)
    run = unrolled(loss, start, data, optimizer, batches=BATCHES, **options)
    expected = by_formula(start, data, is_adam, options.get("smoothing", 1))
    for _ in range(2):  # the first leaves no floor behind in the checkpoints
        torch.testing.assert_close(run.scores(data[:2]), expected, rtol=1e-8, atol=1e-11)
    exact = unrolled(loss, start, data, optimizer, batches=BATCHES, **options | {"smoothing": 0})
    assert torch.equal(run.params, exact.params)


@pytest.mark.usefixtures("float64")
def test_a_complex_parameter_is_two_real_ones():
    def by_parts(w, x):
        return loss(torch.stack([w.real, w.imag], 1).flatten(), x)

    start, data = torch.randn(4), torch.randn(5, 4)
    real = unrolled(loss, start, data, ADAM, batches=BATCHES)
    paired = unrolled(by_parts, torch.view_as_complex(start.view(2, 2)), data, ADAM, batches=BATCHES)
    torch.testing.assert_close(paired.scores(data), real.scores(data))


def test_the_default_predicts_reruns_better_than_the_exact_derivative():
    def losses(params, x, y):
        return F.cross_entropy((x @ params[0]).tanh() @ params[1], y, reduction="none")

    torch.manual_seed(0)
    x = torch.randn(264, 16)
    y = (x[:, :4] + torch.randn(264, 4)).argmax(1)
    data, queries = (x[:256], y[:256]), (x[256:], y[256:])
    start, batches = [torch.randn(16, 256) / 4, torch.randn(256, 4) / 16], torch.arange(256).view(4, 64)

    def rerun(dropped):
        params = [p.clone().requires_grad_() for p in start]
        optimizer = torch.optim.Adam(params, 0.01)
        for batch in batches:
            kept = batch[~torch.isin(batch, dropped)]
            optimizer.zero_grad()
            losses(params, x[kept], y[kept]).mean().backward()
            optimizer.step()
        return losses(params, *queries).detach()

    groups = [torch.randperm(256)[:5] for _ in range(30)]
    real = torch.stack([rerun(group) for group in groups], 1)

    def lds(**options):
        run = unrolled(
            lambda *a: losses(*a).mean(), start, data, optim.adam(0.01), batches=batches, **options
        )
        ranks = [values.argsort(1).argsort(1) - 14.5 for values in (run.group_effect(queries, groups), real)]
        return F.cosine_similarity(*ranks).mean()

    assert lds() > max(0.95, lds(smoothing=0) + 0.1)
