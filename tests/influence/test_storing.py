"""A stored fit gives the same scores, and refuses arguments that it was not made from."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import fgrad
from fgrad.influence import fit, load, tracin
from fgrad.influence.methods import METHODS
from tests.influence.ranks import loss
from tests.influence.ranks import task as whole_task
from tests.truth import assert_close

FIXTURES = Path(__file__).parents[1] / "fixtures" / "fit1"
SETTINGS = {name: {"method": name} for name in METHODS} | {
    "lissa": {"method": "lissa", "damping": 3.0},
    "arnoldi": {"method": "arnoldi", "rank": 3},
    "projected": {"method": "trak", "dim": 5, "seed": 2},
    "kernel": {"method": "exact", "batch_size": 2},
    "hessian": {"method": "exact", "curvature": "hessian"},
    "within": {"method": "ekfac", "within": {"w1": slice(2), "w2": torch.eye(4, 3, dtype=torch.bool)}},
}


def task(name=None):
    params, data, queries = whole_task()
    return params, tuple(part[:5] for part in data) if name == "kernel" else data, queries


@pytest.mark.parametrize("name", SETTINGS)
def test_a_fit_comes_back_with_its_scores(name, tmp_path):
    params, data, queries = task(name)
    fitted = fit(loss, params, data, **SETTINGS[name])
    fitted.save(tmp_path / "fit")
    loaded = load(tmp_path / "fit", loss, params, data, batch_size=6)
    assert repr(loaded) == repr(fitted)
    assert_close(loaded.scores(queries, reduction="sum"), fitted.scores(queries, reduction="sum"), 1e-6)


@pytest.mark.parametrize("name", [name for name in SETTINGS if (FIXTURES / f"{name}.safetensors").exists()])
def test_fits_of_version_1_still_give_their_scores(name):
    params, data, queries = task(name)
    found = load(FIXTURES / f"{name}.safetensors", loss, params, data).scores(queries, reduction="sum")
    assert_close(found, fgrad.load(FIXTURES / "scores.safetensors")[name], 1e-6)


def test_checkpoints_come_back_as_a_list(tmp_path):
    params, data, queries = task()
    checkpoints = [params, fgrad.tree.scale(params, 0.5)]
    fitted = tracin(loss, checkpoints, data, [0.1, 0.2])
    fitted.save(tmp_path / "fit")
    assert_close(load(tmp_path / "fit", loss, checkpoints, data).scores(queries), fitted.scores(queries))
    with pytest.raises(ValueError, match="holds 2 fits"):
        load(tmp_path / "fit", loss, params, data)


def test_padding_to_another_batch_size_is_the_same_data(tmp_path):
    def summed(w, x):
        return F.mse_loss(x.sum(1) @ w, torch.ones(len(x)))

    rows = [torch.randn(length, 2) for length in (1, 3, 2, 5)]
    first, second = (
        DataLoader(rows, size, collate_fn=lambda part: pad_sequence(part, True)) for size in (1, 3)
    )
    fitted = fit(summed, torch.ones(2), first)
    fitted.save(tmp_path / "fit")
    assert_close(
        load(tmp_path / "fit", summed, torch.ones(2), second).scores(first), fitted.scores(first), 1e-5
    )


def test_what_changed_is_named(tmp_path):
    params, (x, y), _ = task()
    path = tmp_path / "fit"
    fit(loss, params, (x, y), method="ekfac").save(path)
    for message, arguments in {
        'the weights differ in "w2"': (loss, params | {"w2": params["w2"] + 1e-9}, (x, y)),
        'the selected tensors differ in "more"': (loss, params | {"more": x}, (x, y)),
        "has 10 examples, and had 11": (loss, params, (x[1:], y[1:])),
        "the examples or their order": (loss, params, (x.flip(0), y.flip(0))),
        "the loss, or the frozen state": (lambda *given: 2 * loss(*given), params, (x, y)),
    }.items():
        with pytest.raises(fgrad.StorageError, match=message) as caught:
            load(path, *arguments)
        assert str(path) in str(caught.value)


def test_other_files_and_fits_that_could_not_be_loaded(tmp_path):
    params, data, queries = task()
    path = tmp_path / "fit"
    fitted = fit(loss, params, data)
    with pytest.raises(ValueError, match="other data than it was fitted on"):
        fitted.on(queries).save(path)
    fitted.save(path)
    fgrad.save(path, fgrad.load(path) | {"version": 3})
    with pytest.raises(fgrad.StorageError, match="Upgrade fgrad"):
        load(path, loss, params, data)
    fgrad.save(path, params)
    with pytest.raises(fgrad.StorageError, match="holds no fit"):
        load(path, loss, params, data)


def test_a_little_weight_decay_is_another_loss(tmp_path):
    def decayed(strength):
        return lambda w, x: F.mse_loss(x @ w, x[:, 0]) + strength * w.square().sum()

    w, x = torch.ones(400) / 20, torch.randn(40, 400)
    fit(decayed(1e-2), w, x, method="dot").save(tmp_path / "fit")
    with pytest.raises(fgrad.StorageError, match="the loss"):
        load(tmp_path / "fit", decayed(0), w, x)


def test_the_digest_is_of_the_data_that_was_fitted(tmp_path):
    params, (x, y), _ = task()
    labels = y.numpy().copy()
    fitted = fit(loss, params, (x, labels), method="ekfac")
    labels[-1] = 0
    fitted.save(tmp_path / "fit")
    with pytest.raises(fgrad.StorageError, match="the examples"):
        load(tmp_path / "fit", loss, params, (x, labels))
    x[-1] = 0
    with pytest.raises(ValueError, match="changed in place"):
        fitted.save(tmp_path / "fit")


def test_a_single_checkpoint_loads_from_its_list(tmp_path):
    params, data, queries = task()
    fitted = tracin(loss, [params], data, 0.1)
    fitted.save(tmp_path / "fit")
    assert_close(load(tmp_path / "fit", loss, [params], data).scores(queries), fitted.scores(queries))
