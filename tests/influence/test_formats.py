"""Stored fits and indexes: what they know of their loss, and the formats that stay readable."""

import contextlib
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fgrad
from fgrad.influence import ensemble, fit, index, load
from fgrad.influence.indexing import store
from tests.influence.stored import DATA, LOSSES, QUERIES, W, examples, negatives, plain, weighted
from tests.truth import assert_close

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(params=["load", "index"])
def reopened(request, tmp_path):
    """Stores a fit, and gives what opens it beside another loss."""

    def stored(loss, w, data, **settings):
        def fitted(loss, **others):
            return fit(loss, w, data, method="dot", **settings | others)

        if request.param == "index":
            index(fitted(loss), tmp_path / "it")
            return lambda other, **others: index(fitted(other, **others), tmp_path / "it")
        fitted(loss).save(tmp_path / "it")
        return lambda other, **others: load(tmp_path / "it", other, w, data, **others)

    return stored


def refused(message):
    return pytest.raises((ValueError, fgrad.StorageError), match=message)


def test_what_only_a_late_example_reads_is_compared(reopened):
    x, y = torch.randn(70, 4), torch.arange(70) % 2
    y[41] = 2

    def loss_of(weights, table, listed, decay):
        def loss(w, x, y):
            scales = torch.tensor([listed[c] * float(table[c]) for c in y.tolist()])
            return F.cross_entropy(x * scales[:, None] @ w, y, weight=weights) + decay / 2 * w.square().sum()

        return loss

    def renamed(w, x, y):
        return 0.5e-6 * (w * w).sum() + F.cross_entropy(x @ w, y, weight=torch.tensor([1.0, 2.0, 3.0]))

    same = {"weights": torch.tensor([1.0, 2.0, 3.0]), "table": np.ones(3), "listed": [1.0] * 3, "decay": 1e-6}
    opened = reopened(loss_of(**same), W.float(), (x, y))
    opened(renamed, batch_size=9)
    for message, change in {
        "other values in `weights`": {"weights": torch.tensor([1.0, 2.0, 3.0001])},
        "other values in `table`": {"table": np.array([1, 1, 1.0001])},
        "another value for example 41": {"listed": [1.0, 1.0, 2.0]},
        "`decay`, which is 2e-06, but was 1e-06": {"decay": 2e-6},
    }.items():
        with refused(message):
            opened(loss_of(**same | change))


def test_another_way_to_combine_the_examples_is_another_loss(reopened):
    opened = reopened(plain, W, DATA)
    for other in (weighted, lambda w, x, y: F.cross_entropy(x @ w, y, reduction="sum")):
        with refused("on a batch"):
            opened(other)
    with refused("combines the examples"):
        opened(lambda w, x, y: F.cross_entropy(x @ w, y, reduction="none").exp().mean().log())


def test_the_batches_belong_to_a_loss_whose_examples_interact(reopened):
    opened = reopened(negatives, W, DATA, batch_size=4)
    assert_close(
        opened(negatives).scores(QUERIES), fit(negatives, W, DATA, method="dot", batch_size=4).scores(QUERIES)
    )
    with refused("the first has 5 examples, and had 4"):
        opened(negatives, batch_size=5)


@contextlib.contextmanager
def rounded_products():
    """As a GPU rounds them to TF32."""
    kernel = torch.library.get_kernel("aten::mm", "CPU")

    def rounded(keys, *operands):
        return kernel.call_boxed(keys, *(operand.bfloat16().to(operand) for operand in operands))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mm", rounded, "CPU", with_keyset=True)
        yield


def test_coarser_kernels_are_the_same_loss_and_hide_no_change(reopened):
    table = torch.randn(3, 4)
    opened = reopened(lambda w, x, y: plain(w, x + table[y], y), W.float() / 3, (DATA[0].float(), DATA[1]))
    with rounded_products():
        opened(lambda w, x, y: plain(w, table[y] + x, y))
        table[2, 0] += 1e-3
        with refused("`table`"):
            opened(lambda w, x, y: plain(w, x + table[y], y))


@pytest.mark.parametrize("name", ["tokens", "two_divisors", "negatives"])
def test_an_index_gives_the_scores_and_self_influence_of_any_objective(name, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MAX_SHARD_ROWS", 2)  # which cuts the batches
    methods = ("exact", "cos")
    fitted = ensemble([fit(LOSSES[name], W, DATA, method=method, batch_size=3) for method in methods], [2, 1])
    found, more = index(fitted, tmp_path), examples(5, start=90)
    found.append(more)
    for ask in (lambda source: source.scores(QUERIES, plain), lambda source: source.self_influence()):
        assert_close(ask(found), torch.cat([ask(fitted), ask(fitted.on(more))], -1), 1e-8)


# Each folder has a fit and an index of each loss, and the scores that they gave.


@pytest.mark.parametrize("name", ["weighted", "tokens"])
def test_format_1_stays_with_the_plain_mean(name, tmp_path):
    folder, loss = shutil.copytree(FIXTURES / "weighted1", tmp_path / "copy"), LOSSES[name]
    expected = fgrad.load(folder / "scores.safetensors")[name]
    load(folder / f"{name}.safetensors", loss, W, DATA).save(folder / "again")
    for found in (
        load(folder / f"{name}.safetensors", loss, W, DATA),
        load(folder / "again", loss, W, DATA),
        index(fit(loss, W, DATA), folder / name),
    ):
        assert "format 1" in repr(found)
        assert_close(found.scores(QUERIES), expected["scores"], 1e-8)
        assert_close(found.self_influence(), expected["self_influence"], 1e-8)
    assert found.append(examples(5)) == range(11, 16)
    assert_close(found.scores(QUERIES)[:, 11:], expected["scores"][:, :5], 1e-8)
    assert fgrad.load(folder / name / store.MANIFEST)["version"] == 1
    with refused("damping is 0.5"):
        index(fit(loss, W, DATA, damping=0.5), folder / name)


def test_an_unfinished_index_of_format_1_resumes_as_it_began(tmp_path):
    folder = shutil.copytree(FIXTURES / "weighted1" / "weighted", tmp_path / "copy")
    fgrad.save(folder / store.MANIFEST, fgrad.load(folder / store.MANIFEST) | {"parts": []})
    max(folder.glob("rows-*")).unlink()
    expected = fgrad.load(FIXTURES / "weighted1" / "scores.safetensors")["weighted"]["scores"]
    assert_close(index(fit(weighted, W, DATA), folder).scores(QUERIES), expected, 1e-8)


@pytest.mark.parametrize("name", ["plain", "weighted", "negatives"])
def test_format_2_gives_its_scores(name):
    expected, loss = fgrad.load(FIXTURES / "fit2" / "scores.safetensors")[name], LOSSES[name]
    for found in (
        load(FIXTURES / "fit2" / f"{name}.safetensors", loss, W, DATA),
        index(fit(loss, W, DATA, method="exact", damping=0.1, batch_size=4), FIXTURES / "index2" / name),
    ):
        assert_close(found.scores(QUERIES), expected["scores"], 1e-8)
        assert_close(found.self_influence(), expected["self_influence"], 1e-8)
