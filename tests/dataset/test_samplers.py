import pytest
import torch
import torch.nn.functional as F
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

import fgrad
from fgrad.influence import evaluate, fit, index, load, unrolled
from tests import truth

pytestmark = pytest.mark.usefixtures("float64")

GENERATOR = torch.Generator().manual_seed(0)
W, X = (torch.randn(shape, dtype=torch.float64, generator=GENERATOR) for shape in [(3, 3), (9, 3)])
Y = torch.arange(9) % 3
DATASET, QUERIES = TensorDataset(X, Y), (X[:2] + 1, Y[:2])
KEPT = [1, 2, 4, 7, 8]
COUNTS = torch.tensor([2, 0, 1, 3, 1, 0, 1, 4, 1])
REPEATS = torch.repeat_interleave(COUNTS)
SGD, KEY = fgrad.optim.sgd(0.3), fgrad.random.key(0)


def plain(w, x, y):
    return F.cross_entropy(x @ w, y) + 0.05 * w.square().sum()


def by_class(w, x, y):
    return F.cross_entropy(x @ w, y, weight=torch.tensor([1.0, 2.0, 5.0])) + 0.05 * w.square().sum()


def two_terms(w, x, y):
    return by_class(w, x, y) + F.mse_loss(x @ w, x)


def contrastive(w, x, y):
    return F.cross_entropy(x @ w @ x.T, torch.arange(len(x)))


def spread(scores, indices):
    return scores.new_zeros(len(scores), 9).index_add_(1, torch.as_tensor(indices), scores)


def subset_loader():
    poisoned = X.clone()
    poisoned[0] = torch.nan
    return DataLoader(TensorDataset(poisoned, Y), 3, sampler=SubsetRandomSampler(KEPT[::-1]))


@pytest.mark.parametrize(("loss", "method"), [(plain, "dot"), (by_class, "ekfac"), (contrastive, "exact")])
def test_what_is_never_drawn_counts_for_nothing(loss, method):
    fitted = fit(loss, W, subset_loader(), method=method)
    alone = fit(loss, W, (X[KEPT], Y[KEPT]), method=method, batch_size=3)
    expected = spread(alone.scores(QUERIES), KEPT)
    truth.assert_close(fitted.scores(QUERIES), expected)
    truth.assert_close(fitted.self_influence(), spread(alone.self_influence()[None], KEPT)[0])
    truth.assert_close(fitted.group_effect(QUERIES, [[0, 7]]), expected[:, 7:8])
    assert torch.equal(fitted.top_k(QUERIES, 9).indices, expected.argsort(descending=True, stable=True))


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (plain, {"method": "exact"}),
        (plain, {"method": "exact", "curvature": "empirical_fisher"}),
        (by_class, {"method": "cg", "tolerance": 1e-12}),
        (two_terms, {"method": "exact", "curvature": "hessian"}),
    ],
)
def test_a_chance_counts_as_so_many_copies(loss, options):
    copies = fit(loss, W, (X[REPEATS], Y[REPEATS]), damping=0.1, **options)
    for sampler in (WeightedRandomSampler(COUNTS * 0.3, 5), REPEATS.tolist()):
        fitted = fit(loss, W, DataLoader(DATASET, 4, sampler=sampler), damping=0.1, **options)
        truth.assert_close(fitted.scores(QUERIES), spread(copies.scores(QUERIES), REPEATS))
    truth.assert_close(fitted.self_influence(), spread(copies.self_influence()[None], REPEATS)[0])


def test_a_batch_sampler_gives_the_batches_of_the_objective():
    batches = [[8, 0, 3], [5, 1, 2]]
    order = batches[0] + batches[1]
    expected = fit(contrastive, W, (X[order], Y[order]), batch_size=3, method="dot").scores(QUERIES)
    fitted = fit(contrastive, W, DataLoader(DATASET, batch_sampler=batches), method="dot")
    truth.assert_close(fitted.scores(QUERIES), spread(expected, order))


class Shuffling(torch_data.Sampler):
    def __init__(self, count):
        self.count, self.generator = count, torch.Generator()

    def __iter__(self):
        return iter(torch.randperm(9, generator=self.generator)[: self.count].tolist())


def test_other_samplers_are_watched_on_a_copy():
    sampler = Shuffling(9)
    state = sampler.generator.get_state()
    for each in (sampler, torch_data.DistributedSampler(DATASET, 2, 1)):
        found = fit(plain, W, DataLoader(DATASET, 4, sampler=each), method="dot").scores(QUERIES)
        truth.assert_close(found, fit(plain, W, DATASET, method="dot").scores(QUERIES))
    assert torch.equal(sampler.generator.get_state(), state)


@pytest.mark.parametrize(
    ("loss", "sampler", "message"),
    [
        (plain, Shuffling(4), "other examples in each epoch"),
        (plain, WeightedRandomSampler(COUNTS, 3, replacement=False), "without replacement"),
        (plain, iter(range(9)), "one-shot"),
        (contrastive, WeightedRandomSampler(COUNTS, 9), "interact"),
    ],
)
def test_refused_samplers(loss, sampler, message):
    with pytest.raises(ValueError, match=message):
        fit(loss, W, DataLoader(DATASET, 4, sampler=sampler), method="dot")


def test_an_error_names_the_index_in_the_dataset():
    loader = subset_loader()
    loader.dataset.tensors[0][7] = torch.nan
    with pytest.raises(FloatingPointError, match="training example 7"):
        fit(plain, W, loader, method="dot").self_influence()


def test_queries_that_are_never_drawn():
    fitted, queries = fit(plain, W, DATASET, method="dot"), DataLoader(DATASET, 4, sampler=KEPT)
    expected = fitted.scores((X[KEPT], Y[KEPT]))
    truth.assert_close(fitted.scores(queries), spread(expected.T, KEPT).T)
    truth.assert_close(fitted.scores(queries, reduction="mean"), expected.mean(0, keepdim=True))


@pytest.mark.parametrize(
    "sampling", [{"sampler": WeightedRandomSampler(COUNTS, 9)}, {"batch_sampler": [[8, 0, 3], [5, 1]]}]
)
def test_storing(sampling, tmp_path, monkeypatch):
    monkeypatch.setattr("fgrad.influence.indexing.store.MAX_SHARD_ROWS", 4)
    loader = DataLoader(DATASET, **sampling)
    fitted = fit(plain, W, loader, method="dot")
    stored = index(fitted, tmp_path / "index")
    truth.assert_close(stored.scores(QUERIES), fitted.scores(QUERIES))
    truth.assert_close(stored.self_influence(), fitted.self_influence())
    fitted.save(tmp_path / "fit")
    truth.assert_close(load(tmp_path / "fit", plain, W, loader).scores(QUERIES), fitted.scores(QUERIES))
    with pytest.raises(fgrad.io.StorageError, match="examples"):
        load(tmp_path / "fit", plain, W, DataLoader(DATASET, sampler=WeightedRandomSampler(COUNTS**2, 9)))


def test_training_draws_as_the_sampler_does():
    run = unrolled(plain, W, subset_loader(), SGD, epochs=1, key=KEY)
    assert sorted(torch.cat(list(run.batches)).tolist()) == KEPT
    assert run.scores(DATASET[0]).nonzero()[:, 1].tolist() == KEPT
    trainer = evaluate.Trainer(plain, W, subset_loader(), optimizer=SGD, epochs=2)
    alone = evaluate.Trainer(plain, W, (X[KEPT], Y[KEPT]), optimizer=SGD, epochs=2)
    truth.assert_close(trainer.train(torch.arange(9) != 2), alone.train(torch.arange(5) != 1))
    weighted = DataLoader(DATASET, sampler=WeightedRandomSampler(COUNTS, 4001))
    [drawn] = evaluate.Trainer(plain, W, weighted, optimizer=SGD, epochs=1).replay()[1]
    assert (drawn.bincount() / 4001 - COUNTS / COUNTS.sum()).abs().max() < 0.03


def test_buckets_of_equal_length_need_no_padding():
    rows = [(X[n : n + 1 + n % 2], Y[n]) for n in range(6)]
    buckets, singles = DataLoader(rows, batch_sampler=[[1, 3, 5], [0, 2, 4]]), DataLoader(rows, 1)
    found = [
        fit(lambda w, x, y: plain(w, x.sum(1), y), W, d, method="dot").scores(d) for d in (buckets, singles)
    ]
    truth.assert_close(*found)
