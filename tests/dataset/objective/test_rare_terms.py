"""Terms that none of the first batches has."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import fgrad
from fgrad.influence import fit, unrolled
from tests.dataset.objective.losses import N, first, hessian, make_data, train
from tests.truth import assert_close

pytestmark = pytest.mark.usefixtures("float64")


def rare_pairs(losses, mask):
    return ((losses[:, None] - losses).square() * (mask[:, None] & mask)).sum(1).mean()


RARE = {
    "clamped": lambda losses, mask: (losses * mask).sum() / mask.sum().clamp(min=1),
    "behind an if": lambda losses, mask: losses[mask].mean() if mask.any() else 0,
    "counted in Python": lambda losses, mask: losses[mask].sum() / max(len(losses[mask]), 1),
    "chosen in Python": lambda losses, mask: (
        losses[rows].sum() / mask.sum() if (rows := [n for n, on in enumerate(mask.tolist()) if on]) else 0
    ),
}


def with_rare(term, rows, size=N):
    def loss(w, x, y, mask):
        return first(w, x, y) + term((x[:, 1] @ w).square().sum(1), mask)

    (x, y, _), mask = make_data(size), torch.zeros(size, dtype=torch.bool)
    mask[rows] = True
    return loss, torch.randn(3, 3), (x, y.clamp(min=0), mask)


@pytest.mark.parametrize("rows", [[41, 43, 52], [44, 45, 46, 47]], ids=["scattered", "a whole batch"])
@pytest.mark.parametrize("name", RARE)
def test_a_term_that_few_batches_have(name, rows):
    loss, w, data = with_rare(RARE[name], rows)
    found = fgrad.curvature.hessian(loss, w, DataLoader(TensorDataset(*data), 4)).dense()
    assert_close(found, hessian(loss, w, data))


@pytest.mark.parametrize(("size", "batch_size"), [(3000, 256), (20, 1)])
def test_a_term_of_one_late_example(size, batch_size):
    loss, w, data = with_rare(RARE["behind an if"], [size - 2], size)
    assert_close(
        fgrad.curvature.hessian(loss, w, data, batch_size=batch_size).dense(), hessian(loss, w, data)
    )


def test_rare_terms_that_no_batch_has_together():
    _, w, (x, y, _) = with_rare(None, [])
    task = torch.zeros(N, dtype=torch.int64)
    task[[21, 22]], task[[41, 43, 52]] = 1, 2

    def loss(w, x, y, task):
        total = first(w, x, y) + RARE["behind an if"]((x[:, 1] @ w).square().sum(1), task == 1)
        return total + RARE["counted in Python"]((x[:, 2] @ w).exp().sum(1), task == 2)

    found = fgrad.curvature.hessian(loss, w, (x, y, task), batch_size=4).dense()
    assert_close(found, hessian(loss, w, (x, y, task)))


def test_a_rare_term_inside_a_model_that_returns_its_loss():
    loss, w, data = with_rare(RARE["behind an if"], [41, 43])

    class Model(torch.nn.Module):
        def forward(self, *batch):
            return {"loss": loss(self.w, *batch)}

    model = Model()
    model.w = torch.nn.Parameter(w)
    apply, params, _ = fgrad.nn.make_functional(model)
    found = fgrad.curvature.hessian(lambda *args: apply(*args)["loss"], params, data, batch_size=4).dense()
    assert_close(found, hessian(loss, w, data))


@pytest.mark.parametrize("batch_size", [1, 4, None])
def test_a_label_that_is_seldom_ignored(batch_size):
    _, w, (x, y, _) = with_rare(None, [])
    y[[41, 43], 0] = -100
    data = DataLoader(TensorDataset(x, y), batch_size) if batch_size else (x, y)
    found = fgrad.curvature.hessian(first, w, data, batch_size=batch_size or 4).dense()
    assert_close(found, hessian(first, w, (x, y)))


def test_few_examples_that_interact():
    loss, w, data = with_rare(rare_pairs, [41, 43])
    assert "interact" in repr(fit(loss, w, data, method="dot", batch_size=4))


def test_a_rare_term_is_unrolled_as_written():
    (loss, start, data), batches = with_rare(RARE["behind an if"], [41, 43]), torch.arange(N).split(4)
    run = unrolled(loss, start, data, fgrad.optim.sgd(0.01), batches=batches)
    assert_close(run.params, train(loss, start, data, batches, 0.01))


IGNORING = {
    "shifted": (lambda y: torch.where(y < 0, 0, y + 1), lambda z: z - 1, -1),
    "floats": (torch.Tensor.double, torch.Tensor.long, -100),
    "looked up": (lambda y: torch.where(y < 0, 3, y), lambda z: torch.tensor([0, 1, 2, -100])[z], -100),
}


def through_a_model():
    """Enough batches of 4 for the check to be replayed before it comes to the last ones."""
    apply, params, _ = fgrad.nn.make_functional(torch.nn.Linear(3, 3, bias=False))
    return lambda w, x: apply({"weight": w}, x), params["weight"], torch.randn(80, 3), torch.randint(3, (80,))


@pytest.mark.parametrize("rows", [[69], [68, 69, 70, 71]], ids=["one", "a whole batch"])
@pytest.mark.parametrize("name", IGNORING)
def test_an_ignored_label_that_the_loss_computes(name, rows):
    (model, w, x, y), (encode, decode, ignored) = through_a_model(), IGNORING[name]
    y[rows] = -100

    def loss(w, x, z):
        return F.cross_entropy(model(w, x), decode(z), ignore_index=ignored)

    data = x, encode(y)
    assert_close(fgrad.curvature.hessian(loss, w, data, batch_size=4).dense(), hessian(loss, w, data))


BY_THE_BATCH = {
    "largest": lambda losses, s: (losses * s / s.max()).mean(),
    "softmax": lambda losses, s: (losses * s.softmax(0)).sum(),
    "clamped": lambda losses, s: ((losses + 10) * s).clamp(max=3 * (losses + 10).mean()).mean(),
}


@pytest.mark.parametrize("name", BY_THE_BATCH)
def test_a_statistic_of_the_batch_that_seldom_matters(name):
    (model, w, x, y), s = through_a_model(), torch.ones(80)
    s[69] = 5

    def loss(w, x, y, s):
        return BY_THE_BATCH[name](F.cross_entropy(model(w, x), y, reduction="none"), s)

    each = [hessian(loss, w, batch) for batch in zip(x.split(4), y.split(4), s.split(4), strict=True)]
    assert_close(fgrad.curvature.hessian(loss, w, (x, y, s), batch_size=4).dense(), sum(each) / len(each))


def test_weights_that_are_normalized_and_differ_only_between_batches():
    (model, w, x, y), s = through_a_model(), torch.ones(80)
    s[68:72] = 5

    def loss(w, x, y, s):
        return (F.cross_entropy(model(w, x), y, reduction="none") * F.normalize(s, p=1, dim=0)).sum()

    found = fgrad.curvature.hessian(loss, w, (x, y, s), batch_size=4).dense()
    assert_close(found, hessian(loss, w, (x, y, s)))


def test_the_check_runs_a_model_once_for_each_batch():
    (_, _, x, y), model, counts = through_a_model(), torch.nn.Linear(3, 3), []
    apply, params, _ = fgrad.nn.make_functional(model)
    for size in (20, 40):
        with mock.patch.object(F, "linear", wraps=F.linear) as linear:
            data = DataLoader(TensorDataset(x[:size], y[:size]), 4)
            fit(lambda p, x, y: F.cross_entropy(apply(p, x), y), params, data, method="dot")
        counts.append(linear.call_count)
    assert counts[1] - counts[0] == 5
