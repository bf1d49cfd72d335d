import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fgrad
from fgrad._factors.terms import Outer
from tests.awkward_models import CASES
from tests.truth import functional


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
@pytest.mark.parametrize("name", CASES)
def test_ordinary_models_match_in_float64(name):
    case = CASES[name]()
    loss, params = functional(case.model, case.loss)
    assert fgrad.check(loss, params, *case.batch).error < 1e-12


def test_a_float32_model_with_frozen_parts_is_checked_in_float64():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.norm, self.head = (
                nn.LSTM(3, 4, batch_first=True),
                nn.BatchNorm1d(4),
                nn.Linear(4, 2),
            )

        def forward(self, x):
            total = torch.zeros(len(x), 2, dtype=torch.float32)
            total += self.head(self.norm(self.rnn(x)[0][:, -1]).float())
            return total

    loss, params = functional(Net().eval(), lambda net, x: net(x).square().mean(), "head")
    report = fgrad.check(loss, params, torch.randn(4, 5, 3))
    assert report.ok
    assert report.error < 1e-13
    assert repr(report).startswith("ok: the gradients of 4 examples match")


def test_the_kinds_of_zeros_are_told_apart():
    def loss(p, x, index):
        return (x @ (p["fine"] + p["tiny"] * 1e-8 + p["zero"] * 0) + p["sparse"][index]).sum()

    params = {name: torch.ones(3, 1) for name in ("fine", "tiny", "zero", "unused")}
    report = fgrad.check(loss, {**params, "sparse": torch.ones(1000, 1)}, torch.ones(4, 3), torch.arange(4))
    assert report.status == {name: name for name in (*params, "sparse")}
    assert report.ok
    assert 'never reaches "unused"' in repr(report)


def test_a_loss_that_ignores_its_parameters_is_not_ok():
    model = nn.Linear(3, 1)
    params = fgrad.nn.make_functional(model)[1]
    assert not fgrad.check(lambda params, x: model(x).sum(), params, torch.ones(2, 3)).ok


def test_non_finite_examples_are_named():
    report = fgrad.check(
        lambda w, x: (x @ w).sqrt().sum(), torch.ones(1, 1), torch.tensor([[1.0], [0.0], [2.0]])
    )
    assert (report.ok, report.status) == (False, {"": "non-finite"})
    assert "in 1 example: 1." in repr(report)


@pytest.mark.parametrize(
    ("reduce", "coupled"),
    [
        (lambda scores, y, w: F.cross_entropy(scores.mT, y), False),  # a mean over a varying number of tokens
        (lambda scores, y, w: F.cross_entropy(scores.mT, y, reduction="sum") + w.norm(), False),
        (lambda scores, y, w: F.cross_entropy(scores.mT, y) + w.norm(), False),
        (lambda scores, y, w: F.cross_entropy(scores.cumsum(0).mT, y), True),
        (lambda scores, y, w: F.cross_entropy((scores - scores.detach().mean(0)).mT, y), True),
    ],
)
def test_coupling(reduce, coupled):
    labels = torch.tensor([[0, 1, 2], [1, -100, -100], [2, 2, -100]])
    report = fgrad.check(lambda w, x, y: reduce(x @ w, y, w), torch.randn(4, 3), torch.randn(3, 3, 4), labels)
    assert (report.coupled, report.ok, "examples are coupled" in repr(report)) == (
        coupled,
        not coupled,
        coupled,
    )


def test_a_wrong_rule_is_caught(monkeypatch):
    dense = Outer.dense
    monkeypatch.setattr(Outer, "dense", lambda self: dense(self) * 1.001)
    report = fgrad.check(lambda w, x: (x @ w).sum(), torch.ones(3, 3), torch.ones(2, 3))
    assert not report.ok
    assert "DO NOT match" in repr(report)
