"""What a recorded run can be asked."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import fgrad
from fgrad.influence.recording import answering, shelf
from fgrad.influence.recording.draws import Attention
from tests.influence.recording.loops import Job, N, assert_same_model, entropy, mlp
from tests.influence.recording.test_record import contrastive


@pytest.fixture(scope="module")
def job():
    return Job(make_optimizer=lambda model: torch.optim.Adam(model.parameters(), 0.01), epochs=5)


@pytest.fixture(scope="module")
def run(job):
    return job.record()


def test_the_scores_are_those_of_unrolled(job, run):
    apply, start, _ = fgrad.nn.make_functional(job.start)
    batches = run.scores_by_step(job.queries)[0].ne(0).nonzero()[:, 1].split(6)
    optimizer = fgrad.optim.adam(lambda step: 0.01 * 0.95 ** step.double())
    unrolled = fgrad.influence.unrolled(
        lambda p, x, y: F.cross_entropy(apply(p, x), y), start, job.data, optimizer, batches=batches
    )
    torch.testing.assert_close(run.scores(job.queries), unrolled.scores(job.queries))


def test_the_questions_agree_with_each_other(job, run):
    scores = run.scores(job.queries)
    assert torch.equal(run.top_k(job.queries, 4).indices, scores.topk(4).indices)
    assert torch.equal(run.scores(TensorDataset(*job.queries)), scores)
    torch.testing.assert_close(run.scores(job.queries, reduction="mean"), scores.mean(0, True))
    torch.testing.assert_close(run.scores(job.queries, lambda *args: -entropy(*args)), -scores)
    fractions = torch.linspace(0, 1, N, dtype=torch.float64)
    effects = torch.stack([scores[:, [1, 2]].sum(1), scores @ fractions], 1)
    torch.testing.assert_close(run.group_effect(job.queries, [[1, 2], fractions]), effects)
    by_epoch = run.scores_by_epoch(job.queries, [7, 2, 7])
    torch.testing.assert_close(by_epoch.sum(1), scores[:, [7, 2, 7]])
    torch.testing.assert_close(run.scores_by_step(job.queries, [7, 2, 7]).view(3, 5, 4, 3).sum(2), by_epoch)
    torch.testing.assert_close(run.token_scores(job.queries, [4])[..., 0], scores[:, [4]])
    torch.testing.assert_close(run.measurements(job.queries), job.measured(job.model))


@pytest.mark.parametrize(
    "loss", [entropy, lambda m, x, y: entropy(m, x, y) + m(x).std()], ids=["weights", "removal"]
)
def test_parts_add_up(loss):
    job = Job(lambda: mlp(nn.BatchNorm1d(6)), loss, epochs=1)
    run = job.record()
    scores, parts = run.scores(job.queries, entropy), run.scores_by(job.queries, measure=entropy)
    torch.testing.assert_close(sum(parts.values()), scores)
    groups = {"head": "3", "top": {"0.weight": np.s_[:2]}, "rest": {"0.weight": np.s_[2:]}}
    found = run.scores_by(job.queries, groups, entropy)
    torch.testing.assert_close(found["head"], parts["3.weight"] + parts["3.bias"])
    torch.testing.assert_close(found["top"] + found["rest"], parts["0.weight"])


def test_the_tokens_of_a_lone_example():
    def loss(model, x, y):
        return F.mse_loss(model(x), x[:, :3])

    job = Job(loss=loss, batch_size=1, epochs=1)
    tokens = (run := job.record()).token_scores(job.queries, [0, 5])
    assert tokens.shape == (3, 2, 3)
    torch.testing.assert_close(tokens.sum(2), run.scores(job.queries)[:, [0, 5]])


def test_little_memory_changes_nothing(job, run, monkeypatch):
    monkeypatch.setattr(shelf, "MEMORY_BYTES", 5000)
    monkeypatch.setattr(answering, "GROUP_BYTES", 1)
    assert torch.equal(job.record().scores(job.queries), run.scores(job.queries))


def test_a_check_tells_a_calm_run_from_a_chaotic_one(job, run):
    check = run.check(job.queries, reruns=6)
    assert check.ok
    assert 0.8 < check.slope < 1.4
    torch.testing.assert_close(
        check.real[:, 2], job.measured(job.retrained(check.removed[2])) - job.measured(job.model)
    )
    chosen = run.check(job.queries, reduction="sum", without=check.removed[:3])
    torch.testing.assert_close(chosen.real, check.real[:, :3].sum(0, True))
    wild = Job(make_optimizer=lambda model: torch.optim.SGD(model.parameters(), 12.0), epochs=6)
    with pytest.warns(fgrad.FgradWarning, match="chaotic"):
        check = wild.record().check(wild.queries)
    assert not check.ok
    assert "too chaotic" in repr(check)


def test_weights_retrain(job, run):
    weights = torch.rand(N, dtype=torch.float64) * 2
    assert_same_model(run.rerun(weights=weights), job.retrained(weights=weights), 1e-9)


def test_bad_questions(job, run):
    nan = job.queries[0].clone().index_fill(0, torch.tensor(1), torch.nan), job.queries[1]
    for error, text, question in [
        (ValueError, "24 finite numbers", lambda: run.rerun(weights=[1.0])),
        (ValueError, "without must be", lambda: run.rerun(without=[24])),
        (ValueError, "training indices", lambda: run.token_scores(job.queries, [0.5])),
        (ValueError, "20 steps have been", lambda: run.until(21)),
        (ValueError, "at least 3 reruns", lambda: run.check(job.queries, reruns=2)),
        (ValueError, "smoothing must be", lambda: setattr(run, "smoothing", -1)),
        (ValueError, "reaches none", lambda: run.scores(job.queries, lambda model, x, y: x.sum())),
        (FloatingPointError, "query 1", lambda: run.scores(nan)),
    ]:
        with pytest.raises(error, match=text):
            question()
    pairs = Job(loss=contrastive).record()
    with pytest.raises(ValueError, match="Pass measure="):
        pairs.scores(job.queries)
    with pytest.raises(ValueError, match="cannot split"):
        pairs.token_scores(job.queries, [0], entropy)


@pytest.mark.parametrize("options", [{"is_causal": True}, {"attn_mask": torch.rand(7, 7) > 0.3}])
def test_the_mask_of_fused_attention_is_read_from_the_kernel(options):
    tensors = torch.randn(3, 2, 2, 7, 4, dtype=torch.float64)
    results = []
    for attend in (F.scaled_dot_product_attention, Attention().attend):
        torch.manual_seed(0)
        results.append((attend(*tensors, dropout_p=0.4, **options), torch.rand(1)))
    torch.testing.assert_close(*results)


def test_what_a_measure_detaches_counts(job, run):
    def detached(model, x, y):
        return F.mse_loss(model(x), model(x.flip(1)).detach())

    torch.testing.assert_close(
        run.scores(job.queries, detached),
        run.scores(job.queries, lambda m, x, y: F.mse_loss(m(x), m(x.flip(1)))),
    )


def test_equal_gradients_of_other_tensors_are_another_question():
    job = Job(lambda: mlp(nn.Linear(6, 6)), epochs=1)
    run = job.record()
    first, second = (run.scores(job.queries, lambda model, x, y, n=n: model[n].bias[0]) for n in (0, 1))
    assert not torch.allclose(first, second)


@pytest.mark.parametrize("batch_size", [1, 6])
def test_tokens_keep_their_places_or_are_refused(batch_size):
    mask = torch.tensor([False, True, True])

    def by_sequence(model, x, y):
        return ((F.mse_loss(model(x), x[:, :3], reduction="none") * mask).sum(1) / 2).mean()

    def selected(model, x, y):
        return F.mse_loss(model(x)[mask.expand(len(x), 3)], x[:, 1:3].flatten())

    job = Job(loss=by_sequence, batch_size=batch_size, epochs=1)
    tokens = (run := job.record()).token_scores(job.queries, [0, 5])
    assert torch.equal(tokens.ne(0), mask.expand(3, 2, 3))
    torch.testing.assert_close(tokens.sum(2), run.scores(job.queries)[:, [0, 5]])
    with pytest.raises(ValueError, match="cannot split"):
        Job(loss=selected, batch_size=batch_size, epochs=1).record().token_scores(job.queries, [0])
