"""`top_k` of an index scores its candidates exactly, whatever the data, and leaves out what it is told to."""

import shutil

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler

import fgrad
from fgrad._dataset import sizing
from fgrad._dataset.training import Training
from fgrad.influence import ensemble, fit, fitting, index
from fgrad.influence.indexing import store
from fgrad.io import StorageError
from tests.influence.stored import LOSSES, QUERIES, W, plain
from tests.influence.test_index import FITS, FIXTURE, contents, queries, shards, stored_fit
from tests.truth import assert_close

pytestmark = pytest.mark.usefixtures("float64")


def examples(size, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(size, 4, dtype=torch.float64, generator=generator, device="cpu")
    return x.to(W.device), torch.arange(size) % 3


DATA, MORE = examples(23), examples(9, 1)


@pytest.fixture(autouse=True)
def _small_shards(monkeypatch):
    monkeypatch.setattr(store, "MAX_SHARD_ROWS", 8)


def dot(data=DATA, loss=plain, **given):
    return fit(loss, W, data, **{"method": "dot", "progress": False} | given)


def assert_best(top, scores, largest=True):
    values, indices = scores.sort(dim=1, descending=largest, stable=True)
    assert torch.equal(top.indices, indices[:, : top.indices.shape[1]])
    assert_close(top.values, values[:, : top.indices.shape[1]], 1e-9)


def assert_rescored(found, asked, scores, measure=None):
    """Few candidates, so that batches are read in part."""
    suggested = found.top_k(asked, 3, measure, rescore=False).indices
    top = found.top_k(asked, 2, measure, candidates=3, rescore=True)
    assert_best(top, torch.full_like(scores, -torch.inf).scatter(1, suggested, scores.gather(1, suggested)))


class Counting(TensorDataset):
    def __init__(self, *tensors):
        super().__init__(*tensors)
        self.read = set()

    def __getitem__(self, index):
        self.read.add(index)
        return super().__getitem__(index)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*DATA, strict=True)


# Scoring again


@pytest.mark.parametrize("name", FITS)
def test_the_top_is_the_fits_own(name, tmp_path):
    fitted = FITS[name]()
    assert_best(index(fitted, tmp_path, dim=4).top_k(queries(), 4), fitted.scores(queries()))


def test_a_projection_of_trak_that_is_longer_than_the_gradient_is_not_taken_for_whole(tmp_path):
    fitted = dot(method="trak", dim=64)
    assert_best(index(fitted, tmp_path, dim=16).top_k(QUERIES, 4), fitted.scores(QUERIES))


@pytest.mark.parametrize("dim", [4, 12])
def test_queries_step_up_if_those_of_the_fit_at_hand_do(dim, tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "choose_method", lambda *_: fitting.Ekfac)
    auto, unrefined = dot(method="auto"), dot(method="ekfac")
    assert not torch.allclose(auto.scores(QUERIES), unrefined.scores(QUERIES), rtol=0.01)
    for folder, fits in enumerate([(auto, unrefined), (unrefined, auto)]):
        for fitted in fits:
            found = index(fitted, tmp_path / str(folder), dim=dim)
            assert_best(found.top_k(QUERIES, 3), fitted.scores(QUERIES))


def test_lowest_scores_reductions_and_ensembles(tmp_path):
    fitted = ensemble([dot(method="ekfac"), dot(method="cos")], [2.0, -0.5])
    top = index(fitted, tmp_path, dim=4).top_k(QUERIES, 3, largest=False, reduction="mean")
    assert_best(top, fitted.scores(QUERIES, reduction="mean"), largest=False)


def test_equal_scores_go_by_index(tmp_path):
    x = torch.randint(-1, 2, (30, 6)).double()
    found = index(fit(lambda w, x: (x @ w).sum(), torch.ones(6), x, method="dot"), tmp_path, dim=2)
    assert_best(found.top_k(x[:5], 12), x[:5] @ x.T)


@pytest.mark.parametrize("name", ["tokens", "two_divisors", "negatives"])
def test_any_objective(name, tmp_path):
    fitted = dot(loss=LOSSES[name], batch_size=6)
    assert_rescored(index(fitted, tmp_path, dim=4), QUERIES, fitted.scores(QUERIES, plain), plain)


FORMS = {
    "stream": lambda: DataLoader(Stream(), 5),
    "ready-made": lambda: DataLoader(list(zip(*(part.split(5) for part in DATA), strict=True)), None),
    "weighted": lambda: DataLoader(
        TensorDataset(*DATA), 4, sampler=WeightedRandomSampler((torch.arange(23) % 4).tolist(), 23)
    ),
    "batch sampler": lambda: DataLoader(TensorDataset(*DATA), batch_sampler=[[20, 0, 3], [5, 1], [9, 17, 4]]),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_data(form, tmp_path):
    fitted = dot(FORMS[form]())
    found, scores = index(fitted, tmp_path, dim=4), fitted.scores(QUERIES)
    assert_rescored(found, QUERIES, scores)
    assert_best(found.top_k(QUERIES, 23), scores)


def test_the_batches_of_a_sampler_are_cut_to_fit_in_memory(tmp_path, monkeypatch):
    fitted, sizes, of_loss = dot(FORMS["batch sampler"]()), set(), Training.of_loss
    expected = fitted.scores(QUERIES)
    monkeypatch.setattr(sizing.Sizing, "cut", lambda *_: sizing.Cut(1))
    monkeypatch.setattr(
        Training, "of_loss", lambda self, batch: sizes.add(batch.examples.size) or of_loss(self, batch)
    )
    assert_close(index(fitted, tmp_path).scores(QUERIES), expected)
    assert sizes == {1}


@pytest.mark.parametrize("collate", [torch.stack, lambda rows: pad_sequence(rows, batch_first=True)])
def test_examples_that_do_not_fit_together_or_depend_on_their_padding(collate, tmp_path):
    rows = [torch.randn(1 + number // 4, 4) for number in range(16)]
    loader = DataLoader(rows, batch_sampler=np.arange(16).reshape(4, 4).tolist(), collate_fn=collate)
    fitted = dot(loader, lambda w, x: (x @ w).square().mean())
    asked = torch.randn(3, 2, 4)
    assert_rescored(index(fitted, tmp_path, dim=4), asked, fitted.scores(asked))


@pytest.mark.parametrize("name", ["plain", "tokens", "two_divisors"])
def test_only_the_candidates_are_read(name, tmp_path):
    dataset = Counting(*DATA)
    for _ in "building", "opening":
        fitted = dot(dataset, LOSSES[name], batch_size=5)
        found = index(fitted, tmp_path / "short", dim=4)
    suggested = found.top_k(QUERIES, 2, rescore=False).indices
    dataset.read.clear()
    found.top_k(QUERIES, 1, candidates=2)
    assert dataset.read == set(suggested.flatten().tolist())
    whole = index(fitted, tmp_path / "whole")
    dataset.read.clear()
    assert_best(whole.top_k(QUERIES, 2), dot(loss=LOSSES[name]).scores(QUERIES))
    assert not dataset.read


def test_appended_data_is_read_if_it_is_at_hand(tmp_path):
    fitted = dot()
    first, scores = (
        index(fitted, tmp_path, dim=4),
        torch.cat([dot(d).scores(QUERIES) for d in (DATA, MORE)], 1),
    )
    first.append(MORE)
    for found in first, index(fitted, tmp_path, dim=4, appended=[MORE]):
        assert_best(found.top_k(QUERIES, 5), scores)
    found = index(fitted, tmp_path, dim=4)
    with pytest.warns(fgrad.FgradWarning, match="examples 23 to 31 is not at hand"):
        top = found.top_k(QUERIES, 5)
    assert_best(top, torch.cat([scores[:, :23], found.scores(QUERIES)[:, 23:]], 1))
    with pytest.raises(ValueError, match=r"appended=\[data\]"):
        found.top_k(QUERIES, 5, rescore=True)
    assert_best(found.top_k(QUERIES, 5, exclude=range(23, 32)), scores[:, :23])
    with pytest.raises(ValueError, match=r"no rows of appended\[1\]"):
        index(fitted, tmp_path, dim=4, appended=[MORE, QUERIES])


@pytest.mark.parametrize("wrap", [tuple, lambda tensors: Counting(*tensors)])
def test_data_that_has_changed_is_not_scored_in_the_place_of_the_rows(wrap, tmp_path):
    x = DATA[0].clone()
    found = index(dot(wrap([x, DATA[1]]), batch_size=5), tmp_path, dim=4)
    x[7] = x[8]
    with pytest.raises(ValueError, match="has changed"):
        found.top_k(QUERIES, 23, rescore=True)


@pytest.mark.parametrize("name", ["plain", "two_divisors", "negatives"])
@pytest.mark.parametrize("count", [23, 0])
def test_a_dataset_that_has_changed_or_is_gone_leaves_the_estimates(name, count, tmp_path):
    dataset = Counting(*DATA)
    for _ in "building", "opening":
        found = index(dot(dataset, LOSSES[name], batch_size=6), tmp_path, dim=4)
    dataset.tensors = tuple(part.flip(0)[:count] for part in DATA)
    with pytest.warns(fgrad.FgradWarning, match="examples 0 to 22 has changed"):
        assert_best(found.top_k(QUERIES, 5, plain), found.scores(QUERIES, plain))


def test_a_change_is_noticed_in_the_candidates_of_a_weak_query(tmp_path):
    x = torch.eye(16)[:2].clone()
    fitted = fit(lambda w, x: (x @ w).mean(), torch.ones(16), Counting(x), method="dot", batch_size=1)
    found, asked = index(fitted, tmp_path, dim=15), x * torch.tensor([[1.0], [1e-9]])
    assert found.top_k(asked, 1, rescore=False).indices.tolist() == [[0], [1]]
    x[1] *= -1
    with pytest.raises(ValueError, match="has changed"):
        found.top_k(asked, 1, candidates=1, rescore=True)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"candidates": 1}, "at least k"),
        ({"rescore": 100}, "rescore must be"),
        ({"exclude": [23]}, "from 0 to 22"),
        ({"exclude": [-1]}, "from 0 to 22"),
        ({"exclude": [0.5]}, "from 0 to 22"),
        ({"exclude": "abc"}, "from 0 to 22"),
        ({"exclude": [True, False]}, "23 booleans"),
        ({"exclude": torch.arange(23) % 2}, "dtype bool"),
        ({"exclude": range(22)}, "1 example that"),
    ],
)
def test_bad_arguments(given, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        index(dot(), tmp_path).top_k(QUERIES, 2, **given)


# Leaving out, removing and repairing


@pytest.mark.parametrize("dim", [4, 12])
def test_excluded_examples_are_left_out_of_one_question(dim, tmp_path):
    found, scores = index(dot(), tmp_path, dim=dim), dot().scores(QUERIES)
    shown = found.top_k(QUERIES, 2).indices
    mask = torch.isin(torch.arange(23), shown)
    for exclude in shown, mask, mask.tolist(), set(shown.flatten().tolist()), shown.cpu().numpy():
        assert_best(found.top_k(QUERIES, 4, exclude=exclude), scores.masked_fill(mask, -torch.inf))
    top = found.top_k(QUERIES, 4, exclude=mask, largest=False)
    assert_best(top, scores.masked_fill(mask, torch.inf), largest=False)
    assert_best(found.top_k(QUERIES, 4, exclude=[]), scores)


def test_removed_examples_are_gone_for_every_reader_and_from_the_disk(tmp_path):
    fitted = dot()
    found = index(fitted, tmp_path, dim=4)
    stale = index(fitted, tmp_path, dim=4)
    found.append(MORE)
    before, own = found.scores(QUERIES), found.self_influence()
    row = shards(tmp_path)[0].read_bytes()[:32]
    stale.remove(0)
    found.remove([9, 23])
    assert found.append(QUERIES) == range(32, 36)
    assert not any(row in content for content in contents(tmp_path).values())
    mask = torch.isin(torch.arange(32), torch.tensor([0, 9, 23]))
    exact = torch.cat([dot(d).scores(QUERIES) for d in (DATA, MORE)], 1).masked_fill(mask, -torch.inf)
    for opened in found, index(fitted, tmp_path, dim=4, appended=[MORE]):
        assert opened.removed.tolist() == [0, 9, 23]
        assert torch.equal(opened.scores(QUERIES)[:, :32], before * ~mask)
        assert torch.equal(opened.self_influence()[:32], own * ~mask)
        assert_best(opened.top_k(QUERIES, 29, exclude=range(32, 36)), exact)
    assert_best(stale.top_k(QUERIES, 21), exact[:, :23])
    with pytest.raises(ValueError, match="21 examples that are neither removed"):
        stale.top_k(QUERIES, 22)


def test_appending_removed_examples_again_says_that_they_stay_removed(tmp_path):
    found = index(dot(), tmp_path)
    found.remove(found.append(MORE)[:2])
    with pytest.warns(fgrad.FgradWarning, match="stay removed: 2 of these"):
        found.append(MORE)


def test_nothing_is_removed_from_a_folder_that_was_built_anew_with_other_parts(tmp_path):
    stale = index(dot(), tmp_path / "rows")
    stale.append(MORE)
    shutil.rmtree(tmp_path / "rows")
    found = index(dot(), tmp_path / "rows")
    found.append(QUERIES)
    with pytest.raises(StorageError, match="another index"):
        stale.remove([24])
    assert not len(found.removed)


@pytest.mark.parametrize("writes", [0, 1])
def test_an_interrupted_removal_holds_and_can_be_finished(writes, tmp_path, monkeypatch):
    whole, found = (index(dot(), tmp_path / name) for name in "ab")
    whole.remove([1, 20])
    allowed = [store.Store.write] * writes
    with monkeypatch.context() as patch:
        patch.setattr(store.Store, "write", lambda *arguments: allowed.pop()(*arguments))
        with pytest.raises(IndexError):
            found.remove([1, 20])
    assert torch.equal(index(dot(), tmp_path / "b").scores(QUERIES), whole.scores(QUERIES))
    found.remove(found.removed)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_damaged_shards_alone_are_rebuilt(tmp_path, monkeypatch):
    fitted = dot(method="ekfac", batch_size=6)
    found = index(fitted, tmp_path, dim=4)
    first = shards(tmp_path)
    found.append(MORE)
    found.remove([10])
    before, later = contents(tmp_path), min(set(shards(tmp_path)) - set(first))
    first[1].write_bytes(bytes(len(before[first[1].name])))
    with pytest.raises(StorageError, match=f"{first[1].name} fails.*repair=True"):
        found.top_k(QUERIES, 1)
    later.unlink()
    with pytest.raises(StorageError, match=f"{later.name} is missing.*repair=True"):
        index(fitted, tmp_path, dim=4)
    written, write = [], store.Store.write
    monkeypatch.setattr(store.Store, "write", lambda *given: written.append(given[1].name) or write(*given))
    with pytest.raises(StorageError, match=f"{later.name}.*examples 23 to 31.*appended="):
        index(fitted, tmp_path, dim=4, repair=True)
    index(fitted, tmp_path, dim=4, repair=True, appended=[MORE])
    assert written == [first[1].name, later.name]
    assert contents(tmp_path) == before


def test_the_rows_that_are_left_tell_a_rewritten_loss_from_another(tmp_path):
    data = examples(70)
    data[0][41, 0] = 9

    def rewritten(factor):
        return dot(data, lambda w, x, y: plain(w, torch.where(x == 9, x * factor, x), y))

    index(dot(data), tmp_path).remove([3])
    shards(tmp_path)[2].unlink()
    with pytest.raises(ValueError, match="another value for example 41"):
        index(rewritten(2), tmp_path, repair=True)
    assert_close(
        index(rewritten(1), tmp_path, repair=True).scores(QUERIES)[:, 4:], dot(data).scores(QUERIES)[:, 4:]
    )


def test_an_index_of_format_1_does_all_this_too(tmp_path):
    folder, fitted = shutil.copytree(FIXTURE, tmp_path / "copy"), stored_fit()
    expected = index(fitted, folder, dim=8, seed=5).scores(queries())
    shards(folder)[0].unlink()
    found = index(fitted, folder, dim=8, seed=5, repair=True)
    assert_close(found.scores(queries()), expected, 1e-8)
    found.remove(range(10, 13))
    assert_best(found.top_k(queries(), 3), fitted.scores(queries()))
    assert fgrad.load(folder / store.MANIFEST)["version"] == 1
