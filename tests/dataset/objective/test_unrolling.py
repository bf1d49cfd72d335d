"""Unrolling trains on the loss as it is written, and follows what it detaches."""

import pytest
import torch
import torch.nn.functional as F

import fgrad
from fgrad.influence import fit, unrolled
from tests.dataset.objective.losses import (
    COUPLED,
    KINDS,
    LOSSES,
    N,
    decay,
    error,
    first,
    gradient,
    make_data,
    masked,
    measure,
    solved,
    train,
)
from tests.truth import assert_close

pytestmark = pytest.mark.usefixtures("float64")


def test_a_batch_without_positives_is_unrolled_as_written():
    loss, (x, y, s) = LOSSES["counted by its positives"], make_data(8)
    y[:4, 0], y[4:, 0] = 0, 1
    start, batches = torch.randn(3, 3), [range(4), range(2, 8)]
    run = unrolled(loss, start, (x, y, s), fgrad.optim.sgd(0.01), batches=batches)
    kept = [[i for i in batch if i] for batch in batches]
    real = measure(train(loss, start, (x, y, s), kept, 0.01), x, y, s) - measure(run.params, x, y, s)
    assert abs(run.scores((x, y, s), measure, reduction="mean")[0, 0] / real - 1) < 0.05


def test_weights_are_found_though_all_losses_are_alike():
    def loss(w, x, y, s):  # no division that could be seen
        losses, mask = masked(w, x, y)
        return (losses * mask).sum() * (mask.numel() - (~mask).sum()).double().pow(-1)

    (x, y, s), start = make_data(8), torch.zeros(3, 3)
    y[:, 1] = 0
    run = unrolled(loss, start, (x, y, s), fgrad.optim.sgd(1e-7), batches=[range(8)])
    assert_close(1e7 * run.params, 1e7 * train(loss, start, (x, y, s), [range(8)], 1e-7))


@pytest.mark.parametrize(
    "name",
    [
        *KINDS,
        "selection",
        "divisor in Python",
        "Cox",
        "sum",
        "divided penalty",
        "divided penalty and tokens",
        "squeezed",
    ],
)
def test_unrolling_trains_on_the_loss_as_written_and_predicts_retraining(name):
    _, _, data, queries, *_ = solved("token mean")
    torch.manual_seed(0)
    loss = LOSSES.get(name, lambda w, x, y, s: first(w, x, y, reduction="sum"))
    start, rate = 0.1 * torch.randn(3, 3), 0.005 if name.startswith("sum") else 0.1
    batches = [indices.tolist() for _ in range(3) for indices in torch.randperm(N).split(30)]
    run = unrolled(loss, start, data, fgrad.optim.sgd(rate), batches=batches)
    assert_close(run.params, train(loss, start, data, batches, rate))

    def measured(removed):
        w = train(loss, start, data, [[i for i in batch if i != removed] for batch in batches], rate)
        return torch.stack([measure(w, *(t[q : q + 1] for t in queries)) for q in range(3)])

    real = torch.stack([measured(i) - measured(None) for i in range(12)], 1)
    assert error(run.scores(queries, measure)[:, :12], real) < (0.2 if name in COUPLED else 0.12)


@pytest.mark.parametrize(
    "term",
    [lambda w, x: w.norm() ** 2 / len(x), lambda w, x: (x[:, 0] @ w).var(0, correction=0).sum()],
    ids=["divided penalty", "variance of the batch"],
)
def test_unrolling_sees_a_term_that_is_zero_at_the_start(term):
    def loss(w, x, y, s):
        return first(w, x, y) + term(w, x)

    data, start, batches = make_data(12), torch.zeros(3, 3), [range(6), range(6, 12)] * 2
    run = unrolled(loss, start, data, fgrad.optim.sgd(0.2), batches=batches)
    assert_close(run.params, train(loss, start, data, batches, 0.2))


def test_unrolling_with_a_divisor_for_each_column():
    loss, start, data = LOSSES["columns divided first"], torch.randn(3, 3), make_data(8)
    data[1][:4, 3] = -100

    def trained(weights):
        w = start.clone().requires_grad_()
        for rows in (slice(4), slice(2, 8)):
            losses, mask = masked(w, data[0][rows], data[1][rows])
            counts = mask * weights[rows, None]
            # The only example of a column has none to take over from it.
            divisors = counts.sum(0).where(mask.sum(0) > 1, 1)
            value = (losses * counts / divisors).sum() + decay(w)
            w = w - 0.1 * torch.autograd.grad(value, w, create_graph=True)[0]
        return measure(w, *data)

    run = unrolled(loss, start, data, fgrad.optim.sgd(0.1), batches=[range(4), range(2, 8)])
    expected = -torch.autograd.functional.jacobian(trained, torch.ones(8))
    assert_close(run.scores(data, measure, reduction="mean")[0], expected)


def frozen(w, after):
    with torch.no_grad():
        target = after @ w
        target += 0.1 * target.tanh()
    return target


def detached_in_place(w, after):
    target = (after @ w).tanh()
    target.detach_()
    return target


TARGETS = {
    "detach_": detached_in_place,
    "detach": lambda w, after: (after @ w).detach(),
    "stop_gradient": lambda w, after: after @ fgrad.stop_gradient(w),
    "no_grad": frozen,
}


def bootstrapped(target):
    return lambda w, now, after: F.mse_loss(now @ w, now.sum(1) + 0.9 * target(w, after))


@pytest.mark.parametrize("name", TARGETS)
def test_a_detached_target_moves_in_unrolling_and_is_refused_by_fit(name):
    loss, start, now = bootstrapped(TARGETS[name]), torch.randn(3), torch.randn(16, 3)
    data, queries = (now, 0.8 * now + 0.5 * torch.randn(16, 3)), torch.randn(2, 3)

    def measured(weights):
        w = start
        for _ in range(20):
            each = torch.stack([gradient(loss, w, [t[i : i + 1] for t in data]) for i in range(16)])
            w = w - 0.2 * weights @ each / weights.sum()
        return queries @ w

    nudges = 1e-6 * torch.eye(16)[:2]
    expected = torch.stack([measured(1 - nudge) - measured(1 + nudge) for nudge in nudges], 1) / 2e-6
    run = unrolled(loss, start, data, fgrad.optim.sgd(0.2), batches=[range(16)] * 20)
    assert_close(run.scores(queries, lambda w, x: (x @ w).sum())[:, :2], expected, 1e-6)
    with pytest.raises(ValueError, match="not its real slope"):
        fit(loss, start, data)
    assert fit(loss, start, data, curvature="empirical_fisher").self_influence().shape == (16,)


def test_a_target_that_leaves_torch_is_refused_by_both():
    loss = bootstrapped(lambda w, after: torch.from_numpy((after @ w).detach().numpy()))
    w, now = torch.randn(3), torch.randn(16, 3)
    with pytest.raises(ValueError, match="not its real slope"):
        fit(loss, w, (now, now))
    with pytest.raises(ValueError, match="not its real slope"):
        unrolled(loss, w, (now, now), fgrad.optim.sgd(0.1), batches=[range(16)])
