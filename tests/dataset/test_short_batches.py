"""Where examples interact, no batch is much shorter than the training's."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import fgrad
from fgrad._dataset.chunking import Chunking
from fgrad.influence import ensemble, evaluate, fit, index, load, unrolled
from tests.influence.stored import W, examples, negatives, plain
from tests.truth import assert_close

DATA, QUERIES = examples(18), examples(2, start=500)


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return zip(*self.data, strict=True)


def loader(size=18, **settings):
    return DataLoader(TensorDataset(*examples(size)), 8, **settings)


def gradient(loss, batch):
    w = W.clone().requires_grad_()
    return torch.autograd.grad(loss(w, *batch), w)[0].flatten()


def by_definition(loss, data, sizes, unit=None):
    shares = [
        gradient(loss, batch) - gradient(loss, [t[torch.arange(len(t)) != i] for t in batch])
        for batch in zip(*(t.split(sizes) for t in data), strict=True)
        for i in range(len(batch[0]))
    ]
    asked = torch.stack([gradient(plain, [t[q : q + 1] for t in QUERIES]) for q in range(2)])
    return asked @ torch.stack(shares).T * (unit or sum(sizes) / len(sizes))


def scores(result):
    return result.scores(QUERIES, plain)


@pytest.mark.parametrize(
    ("data", "batch_size", "sizes"),
    [
        (loader(shuffle=True, drop_last=True), None, [9, 9]),
        (loader(17, shuffle=True), None, [9, 8]),
        (loader(23, shuffle=True), None, [8, 8, 7]),
        (loader(16, shuffle=True, drop_last=True), None, [8, 8]),
        (loader(20, drop_last=True), None, [8, 12]),
        (loader(), None, [8, 8, 2]),
        (loader(), 4, [4, 4, 4, 6]),
        (DATA, 8, [8, 10]),
        (examples(19), 8, [8, 8, 3]),
        (TensorDataset(*DATA), 8, [8, 10]),
        (Stream(DATA), 8, [8, 10]),
        (DataLoader(Stream(examples(20)), 8, drop_last=True), None, [8, 12]),
        (DataLoader(Stream(DATA), 8), None, [8, 8, 2]),
        (DataLoader(TensorDataset(*DATA), batch_sampler=[range(2), range(2, 18)]), None, [2, 16]),
    ],
)
def test_the_batches_of_a_fit_and_of_its_stored_copy(data, batch_size, sizes, tmp_path):
    fitted = fit(negatives, W, data, method="dot", batch_size=batch_size)
    want = by_definition(negatives, examples(sum(sizes)), sizes)
    assert_close(scores(fitted), want)
    fitted.save(tmp_path / "fit")
    assert_close(scores(load(tmp_path / "fit", negatives, W, data)), want)


def test_even_batches_stay_near_the_size_of_the_training():
    for batch_size in (1, 2, 3, 4, 7, 32):
        for size in range(batch_size, 6 * batch_size):
            parts = Chunking(is_even=True).cut(size, batch_size)
            sizes = list(map(len, parts))
            assert [n for part in parts for n in part] == list(range(size))
            assert max(sizes) - min(sizes) <= 1
            assert min(sizes) >= max(3 * batch_size // 4, min(batch_size, 3))
            assert size % batch_size or set(sizes) == {batch_size}


@pytest.mark.parametrize("size", [17, 18])
def test_batch_norm_never_meets_a_lone_example(size):
    def loss(w, x, y):
        return F.cross_entropy(F.batch_norm(x @ w, None, None, training=True), y)

    fitted = fit(loss, W, loader(size, shuffle=True, drop_last=True), method="dot")
    assert_close(scores(fitted), by_definition(loss, examples(size), [9, size - 9]))


def test_an_ensemble_reads_the_batches_of_the_member_to_which_they_matter():
    fits = [fit(loss, W, DATA, method="dot", batch_size=8) for loss in (plain, negatives)]
    assert_close(scores(ensemble(fits)), (scores(fits[0]) + scores(fits[1])) / 2)


def test_other_examples_are_cut_by_the_size_of_the_fit(tmp_path):
    fitted, more = fit(negatives, W, loader(16), method="dot"), examples(17, start=900)
    want = by_definition(negatives, more, [8, 9], unit=8)
    for data in (more, DataLoader(TensorDataset(*more), 16)):
        assert_close(scores(fitted.on(data)), want)
    stored = index(fitted, tmp_path)
    stored.append(more)
    assert (scores(stored)[:, 16:] - want).norm() < 0.01 * want.norm()


@pytest.mark.parametrize("loss", [negatives, lambda *args: plain(*args).sqrt()])
def test_too_few_other_examples_are_refused(loss, tmp_path):
    fitted = fit(loss, W, DATA, method="dot", batch_size=6)
    stored = index(fitted, tmp_path)
    for call in (fitted.on, stored.append):
        for few in (TensorDataset(*DATA)[0], examples(2)):
            with pytest.raises(ValueError, match="Pass at least 3 examples together"):
                call(few)
    assert len(stored) == 18


@pytest.mark.parametrize(("drop_last", "sizes"), [(True, [8, 8]), (False, [8, 8, 2])])
def test_epochs_drop_what_the_loader_drops(drop_last, sizes):
    data, sgd = loader(shuffle=True, drop_last=drop_last), fgrad.optim.sgd(0.1)
    run = unrolled(plain, W, data, sgd, epochs=2, key=fgrad.random.key(0))
    trainer = evaluate.Trainer(plain, W, data, optimizer=sgd, epochs=2, batch_size=8)
    assert list(map(len, run.batches)) == list(map(len, trainer.replay()[1])) == sizes * 2


def cox(w, x, events):
    risks = x @ w[:, 0]
    return -((risks - risks.logcumsumexp(0)) * events).sum() / events.sum()


@pytest.mark.parametrize("place", [0, 3])
def test_a_batch_that_loses_its_only_event_has_no_gradient(place):
    def clamped(w, x, events):
        return cox(w, x, events) if events.any() else 0 * w.sum()

    x, events = examples(12)[0], torch.zeros(12)
    events[[place, 8, 10]] = 1
    fitted = fit(cox, W, (x, events), method="dot", batch_size=6)
    assert_close(scores(fitted), by_definition(clamped, (x, events), [6, 6]))
    assert scores(fit(cox, W, (x, events), batch_size=6)).isfinite().all()
    x[1] = torch.nan
    with pytest.raises(FloatingPointError, match="all of its batch"):
        scores(fit(cox, W, (x, events), method="dot", batch_size=6))


def test_a_value_of_nan_with_a_gradient_keeps_it():
    def loss(w, x, y):
        return negatives(w, x, y) + (x @ w)[y == 0].mean()

    data = examples(3)
    assert_close(scores(fit(loss, W, data, method="dot")), by_definition(loss, data, [3]))


def test_the_columns_of_a_batch_come_from_one_pass():
    apply, params, _ = fgrad.nn.make_functional(torch.nn.Linear(4, 3, bias=False).double())
    data, calls = (DATA[0][:7], (DATA[1][:7] > 0).double()), []

    def loss(params, x, events):
        calls.append(len(x))
        return cox(W[1:], apply(params, x), events)

    def objective(weight):
        return sum(loss({"weight": weight}, *(t[rows] for t in data)) for rows in (range(4), range(4, 7))) / 2

    matrix = fgrad.curvature.ggn(loss, params, data, batch_size=4)
    # The model is linear and the loss convex, so the two matrices agree.
    hessian = torch.autograd.functional.hessian(objective, params["weight"]).reshape(12, 12)
    assert_close(matrix.diagonal()["weight"].flatten(), hessian.diagonal())
    calls.clear()
    matrix.diagonal()
    assert len(calls) < 8
