"""Retraining against torch.optim, and the measures against SciPy and scikit-learn."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fgrad
from fgrad import optim, random
from fgrad.influence import evaluate

pytestmark = pytest.mark.usefixtures("float64")

N = 11


class Problem:
    def __init__(self):
        model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
        self.apply, self.params, _ = fgrad.nn.make_functional(model)
        self.data = torch.randn(N, 3), torch.randint(2, (N,))
        self.queries = torch.randn(5, 3), torch.randint(2, (5,))
        self.subsets = evaluate.random_subsets(N, 2, 0.6)

    def loss(self, params, x, y):
        return F.cross_entropy(self.apply(params, x), y)

    def init(self, key):
        pairs = zip(self.params.items(), random.split(key, len(self.params)), strict=True)
        return {name: random.normal(each, p.shape) for (name, p), each in pairs}

    def trainer(self, **changes):
        given = {
            "init": self.init,
            "data": self.data,
            "optimizer": optim.sgd(0.1),
            "epochs": 2,
            "batch_size": 4,
        }
        return evaluate.Trainer(self.loss, **given | changes)

    def by_torch(self, initial, batches, make_optimizer):
        model = self.apply.to_module(initial)
        optimizer = make_optimizer(model.parameters())
        for indices in batches:
            optimizer.zero_grad()
            F.cross_entropy(model(self.data[0][indices]), self.data[1][indices]).backward()
            optimizer.step()
        return model


@pytest.fixture
def problem(float64):
    return Problem()


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (optim.sgd(0.1, momentum=0.9), lambda p: torch.optim.SGD(p, 0.1, momentum=0.9)),
        (optim.adamw(0.05, weight_decay=0.1), lambda p: torch.optim.AdamW(p, 0.05, weight_decay=0.1)),
    ],
    ids=["sgd", "adamw"],
)
def test_retraining_matches_torch(problem, ours, theirs, paired):
    trainer, key = problem.trainer(optimizer=ours), random.key(5)
    subsets = torch.stack([problem.subsets[0], torch.ones(N, dtype=torch.bool), problem.subsets[1]])
    measured = trainer.retrain(subsets, problem.queries, seeds=2, paired=paired, key=key, chunk_size=3)
    assert measured.shape == (3, 2, 5)
    for row, seed in np.ndindex(3, 2):
        own = random.fold_in(key, seed) if paired else random.fold_in(random.fold_in(key, seed), row)
        model = problem.by_torch(*trainer.replay(subsets[row], key=own), theirs)
        expected = F.cross_entropy(model(problem.queries[0]), problem.queries[1], reduction="none")
        torch.testing.assert_close(measured[row, seed], expected.detach(), rtol=0, atol=1e-10)


def test_training_on_everything_in_full_batches_matches_torch(problem):
    trained = problem.trainer(init=problem.params, batch_size=None, epochs=3).train()
    model = problem.by_torch(problem.params, [torch.arange(N)] * 3, lambda p: torch.optim.SGD(p, 0.1))
    torch.testing.assert_close(trained, dict(model.state_dict()), rtol=0, atol=1e-12)


def test_each_epoch_is_a_new_shuffle_of_the_subset(problem):
    _, batches = problem.trainer().replay(problem.subsets[0])
    assert [len(indices) for indices in batches] == [4, 3, 4, 3]
    first, second = torch.cat(batches).reshape(2, -1).tolist()
    assert sorted(first) == sorted(second) == problem.subsets[0].nonzero()[:, 0].tolist()
    assert first != second


def test_one_key_orders_shared_examples_alike(problem):
    whole, part = (torch.cat(problem.trainer().replay(s)[1]) for s in (None, problem.subsets[0]))
    assert torch.equal(whole[problem.subsets[0][whole]], part)


def test_seeds_differ_and_chunks_do_not_matter(problem):
    together = problem.trainer().retrain(problem.subsets, problem.queries, seeds=2)
    alone = problem.trainer().retrain(problem.subsets, problem.queries, seeds=2, chunk_size=1)
    torch.testing.assert_close(together, alone, rtol=0, atol=1e-12)
    assert not torch.allclose(together[:, 0], together[:, 1])


@pytest.mark.parametrize(
    "form",
    [
        lambda data: tuple(part.numpy() for part in data),
        lambda data: TensorDataset(*data),
        lambda data: DataLoader(TensorDataset(*data), 2, shuffle=True, drop_last=True),
    ],
    ids=["numpy", "dataset", "loader"],
)
def test_forms_of_data(problem, form):
    expected = problem.trainer().retrain(problem.subsets, problem.queries)
    found = problem.trainer(data=form(problem.data)).retrain(problem.subsets.numpy(), form(problem.queries))
    torch.testing.assert_close(found, expected)


def test_mappings_and_a_measure_of_its_own():
    def loss(w, batch):
        return (batch["x"] * w - batch["y"]).square().mean() / 2

    data = {"x": torch.ones(3), "y": torch.tensor([1.0, 2.0, 6.0])}
    trainer = evaluate.Trainer(loss, torch.zeros(()), data, optimizer=optim.sgd(1.0), epochs=1)
    measured = trainer.retrain([[1, 1, 0], [0, 1, 1]], torch.tensor([1.0, 10.0]), lambda w, x: w * x)
    assert measured.tolist() == [[[1.5, 15.0]], [[4.0, 40.0]]]


def test_nothing_is_changed_or_recorded(problem):
    init = fgrad.tree.map(lambda p: p.clone().requires_grad_(), problem.params)
    generator = torch.get_rng_state()
    subsets = evaluate.random_subsets(N, 3)
    measured = problem.trainer(init=init).retrain(subsets, problem.queries)
    evaluate.lds(torch.ones(5, N).cumsum(1), subsets, measured, resamples=5)
    assert torch.equal(torch.get_rng_state(), generator)
    assert not measured.requires_grad
    assert all(torch.equal(p, problem.params[name]) and p.grad is None for name, p in init.items())


def test_long_retraining_shows_progress(problem, monkeypatch, capsys):
    monkeypatch.setattr("fgrad._dataset.progress.QUIET_SECONDS", 0.0)
    problem.trainer().retrain(problem.subsets, problem.queries)  # into a pipe
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    problem.trainer(progress=False).retrain(problem.subsets, problem.queries)
    assert capsys.readouterr().err == ""
    problem.trainer().retrain(problem.subsets, problem.queries)
    assert "retraining" in capsys.readouterr().err


def test_random_subsets():
    subsets = evaluate.random_subsets(50, 200, 0.3)
    assert subsets.sum(1).tolist() == [15] * 200
    assert len(subsets.unique(dim=0)) == 200
    assert (subsets.double().mean(0) - 0.3).abs().max() < 0.12
    assert torch.equal(evaluate.random_subsets(50, 7, 0.3), subsets[:7])
    assert not torch.equal(evaluate.random_subsets(50, 7, 0.3, key=random.key(1)), subsets[:7])


def test_lds_matches_scipy_with_ties():
    scores, subsets = torch.randint(-1, 2, (6, 20)), evaluate.random_subsets(20, 15)
    measured = torch.randint(3, (15, 2, 6))
    predicted, actual = scores.numpy() @ (~subsets).numpy().T, measured.numpy().mean(1).T
    expected = np.mean([stats.spearmanr(*pair).statistic for pair in zip(predicted, actual, strict=True)])
    assert evaluate.lds(scores, subsets, measured, resamples=0).value == pytest.approx(expected, abs=1e-12)


def test_lds_counts_a_query_without_a_ranking_as_zero():
    scores, subsets = torch.randn(4, 20), evaluate.random_subsets(20, 15)
    measured = (~subsets).double() @ scores.T
    scores[0], measured[:, 1] = 0.0, 0.1
    assert evaluate.lds(scores, subsets, measured, resamples=0).value == pytest.approx(0.5)


def test_lds_interval_has_the_width_of_the_spread_between_experiments():
    def experiment(resamples):
        scores, subsets = torch.randn(30, 40), torch.rand(40, 40) < 0.5
        measured = (~subsets).double() @ scores.T + 3 * torch.randn(40, 30)
        return evaluate.lds(scores, subsets, measured, resamples=resamples)

    spread = np.std([experiment(0).value for _ in range(100)])
    found = experiment(300)
    assert found.low < found.value < found.high
    assert 0.7 < (found.high - found.low) / (2 * 1.96 * spread) < 1.3


def test_leave_one_out_matches_scipy():
    removed = [3, 0, 7, 5]
    scores, measured = torch.randn(6, 9), torch.randn(5, 2, 6)
    changes = measured[1:].mean(1) - measured[0].mean(0)
    expected = stats.linregress(scores[:, removed].flatten(), changes.T.flatten())
    found = evaluate.leave_one_out(
        scores, evaluate.leave_one_out_subsets(9, removed), measured, resamples=100
    )
    assert (found.correlation.value, found.slope.value) == pytest.approx((expected.rvalue, expected.slope))
    assert all(estimate.low < estimate.value < estimate.high for estimate in found)


def test_the_closed_form_of_least_squares_predicts_its_retraining():
    x, queries = torch.randn(80, 2), (torch.randn(6, 2), torch.randn(6))
    y = x.sum(1) + torch.randn(80)

    def loss(w, x, y):
        return (x @ w - y).square().mean() / 2

    trainer = evaluate.Trainer(loss, torch.zeros(2), (x, y), optimizer=optim.sgd(0.8), epochs=15)
    w = trainer.train()
    query_grads, grads = (a * (a @ w - b)[:, None] for a, b in (queries, (x, y)))
    scores = query_grads @ torch.linalg.solve(x.T @ x, grads.T)
    subsets = evaluate.leave_one_out_subsets(80)
    measured = trainer.retrain(subsets, queries)
    correlation, slope = evaluate.leave_one_out(scores, subsets, measured, resamples=0)
    assert correlation.value > 0.99
    assert 0.95 < slope.value < 1.15
    assert evaluate.lds(scores, subsets, measured, resamples=0).value > 0.95


def test_auc_and_its_interval_match_sklearn_and_scipy():
    is_wrong = torch.arange(200) % 4 == 0
    suspicion = (torch.randn(200) + is_wrong).round()
    found = evaluate.mislabel_auc(suspicion, is_wrong, confidence=0.8)
    assert found.value == pytest.approx(roc_auc_score(is_wrong, suspicion), abs=1e-12)

    def auc(wrong, clean, axis):
        return (np.sign(wrong[..., :, None] - clean[..., None, :]).mean((-1, -2)) + 1) / 2

    samples = suspicion[is_wrong].numpy(), suspicion[~is_wrong].numpy()
    expected = stats.bootstrap(
        samples, auc, n_resamples=1000, confidence_level=0.8, method="percentile", rng=0
    )
    assert (found.low, found.high) == pytest.approx(tuple(expected.confidence_interval), abs=0.01)


def test_intervals_depend_only_on_the_key():
    given = torch.randn(30), torch.arange(30) < 10
    first, again, other = (evaluate.mislabel_auc(*given, resamples=20, key=random.key(s)) for s in (1, 1, 2))
    assert first == again != other
    assert math.isnan(evaluate.mislabel_auc(*given, resamples=0).low)


SUBSETS = torch.tensor([[1, 1, 0], [0, 1, 1], [1, 0, 1], [1, 0, 0]])
SCORES, MEASURED = torch.ones(2, 3), torch.ones(4, 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: evaluate.random_subsets(10, 3, 50), ValueError, "share to keep"),
        (lambda: evaluate.random_subsets(10, 3, 0.01), ValueError, "keep some of the 10"),
        (lambda: evaluate.random_subsets(10, 0), ValueError, "count must be"),
        (lambda: evaluate.random_subsets(10, 3, key=0), TypeError, "Expected a key"),
        (lambda: evaluate.leave_one_out_subsets(3, [3]), ValueError, "from 0 to 2"),
        (lambda: evaluate.lds(SCORES.T, SUBSETS, MEASURED), ValueError, "Transpose scores"),
        (lambda: evaluate.lds(SCORES, SUBSETS, MEASURED.T), ValueError, r"measured \(2, 4\)"),
        (lambda: evaluate.lds(SCORES[0], SUBSETS, MEASURED), ValueError, r"scores must have shape \(Q, N\)"),
        (lambda: evaluate.lds(None, SUBSETS, MEASURED), TypeError, "scores must be a tensor"),
        (lambda: evaluate.lds(SCORES / 0, SUBSETS, MEASURED), FloatingPointError, r"scores\[0, 0\] is inf"),
        (lambda: evaluate.lds(SCORES, SUBSETS * 2, MEASURED), ValueError, "not indices"),
        (lambda: evaluate.lds(SCORES, SUBSETS[:1], MEASURED[:1]), ValueError, "only one subset"),
        (lambda: evaluate.lds(SCORES, SUBSETS, MEASURED, confidence=95), ValueError, "such as 0.95"),
        (lambda: evaluate.lds(SCORES, SUBSETS, MEASURED, resamples=-1), ValueError, "resamples must"),
        (lambda: evaluate.leave_one_out(SCORES, SUBSETS, MEASURED), ValueError, "keeps every example"),
        (lambda: evaluate.mislabel_auc([1, 2], [0, 0]), ValueError, "all False"),
        (lambda: evaluate.mislabel_auc([1, 2], [0, 1, 0]), ValueError, "is_mislabelled has 3"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: p.trainer(optimizer=optim.sgd), TypeError, "one from fgrad.optim"),
        (lambda p: p.trainer(init=nn.Linear(1, 1)), TypeError, "make_functional"),
        (lambda p: p.trainer(init={}), ValueError, "no tensors"),
        (lambda p: p.trainer(init=lambda key: torch.randn(2)), RuntimeError, "key"),
        (lambda p: p.trainer(epochs=None), ValueError, "epochs must be"),
        (lambda p: p.trainer(data=DataLoader([p.data] * 2, batch_size=None)), ValueError, "ready-made"),
        (lambda p: p.trainer(data={"x": p.data[0], "name": ["a"] * N}), TypeError, "name"),
        (lambda p: p.trainer().train([True]), ValueError, "data has 11 examples"),
        (lambda p: p.trainer().retrain([[1] * N, [0] * N], p.queries), ValueError, "Subset 1 is empty"),
        (lambda p: p.trainer().retrain(p.subsets, p.queries[0], p.apply), ValueError, r"shape \(1, 2\)"),
        (
            lambda p: p.trainer().retrain(p.subsets, torch.tensor([1.0, 0.0]), lambda params, x: 1 / x),
            FloatingPointError,
            "subset 0, seed 0 measures inf on query 1",
        ),
    ],
)
def test_bad_training(problem, call, error, message):
    with pytest.raises(error, match=message):
        call(problem)
