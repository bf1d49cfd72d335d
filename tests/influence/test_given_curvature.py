"""`fit` with a `Curvature` of the user's own."""

import pytest
import torch

import fgrad
from fgrad.curvature import empirical_fisher, ggn, hessian
from fgrad.influence import fit, index, load
from tests.dense_curvature import gradients
from tests.influence.test_methods import DAMPING, Task
from tests.truth import assert_close

pytestmark = pytest.mark.usefixtures("float64")


@pytest.fixture
def task(float64):
    return Task()


def of_sample(task, kind=ggn, size=6):
    return kind(task.loss, task.params, tuple(part[:size] for part in task.data))


def of_all(task):
    return ggn(task.loss, task.params, task.data)


def of_another_loss(task):
    return ggn(lambda *args: 2 * task.loss(*args), task.params, tuple(part[:6] for part in task.data))


@pytest.mark.parametrize(
    ("make", "method"),
    [
        (of_sample, "auto"),  # through the sample's kernel
        (lambda task: of_sample(task, size=12), "exact"),
        (lambda task: of_sample(task, empirical_fisher), "trak"),
        (lambda task: of_sample(task, hessian), "cg"),
        (lambda task: ggn(task.measure, task.params, task.data), "arnoldi"),
        (lambda task: of_sample(task).kfac(), "auto"),
    ],
)
def test_scores_invert_that_curvature_in_the_unit_of_the_fit(task, make, method):
    matrix = make(task)
    fitted = task.fit(method, 3.0, curvature=matrix)
    assert "(given" in repr(fitted)
    assert_close(
        fitted.scores(task.queries), task.q @ task.inverse(matrix.dense(), 3.0) @ task.g.T / 13, 1e-7
    )


def test_datainf_averages_over_the_sample(task):
    sample = tuple(part[:6] for part in task.data)
    found = task.fit("datainf", curvature=of_sample(task)).scores(task.queries)
    alone = fit(task.loss, task.params, sample, method="datainf", damping=DAMPING).on(task.data)
    assert_close(found * 13, alone.scores(task.queries) * 6)


def test_that_of_the_same_loss_and_data_is_as_if_named(task, tmp_path):
    matrix = ggn(task.loss, task.params, task.data)
    task.fit("auto", "auto", curvature=matrix).save(tmp_path / "fit")
    found = load(tmp_path / "fit", task.loss, task.params, task.data)
    assert_close(found.scores(task.queries), task.fit("auto", "auto").scores(task.queries))
    blocks = task.fit("auto", "auto", curvature=matrix.ekfac())
    assert_close(blocks.scores(task.queries), task.fit("ekfac", "auto").scores(task.queries))


def test_a_sample_never_takes_the_damping_of_a_minimum():
    def loss(w, x):
        return torch.nn.functional.mse_loss(x[:, :3] @ w, x[:, 3])

    x = torch.randn(20, 4)
    w = torch.linalg.lstsq(x[:, :3], x[:, 3:]).solution[:, 0]
    sample = ggn(loss, w, x[:2])
    assert fit(loss, w, x, curvature=ggn(loss, w, x)).damping < 1e-4
    fitted = fit(loss, w, x, curvature=sample)
    assert_close(torch.tensor(fitted.damping), 0.01 * sample.top_eigenpairs(1).values[0], 0.1)
    g = gradients(lambda p, x: loss(p["w"], x), {"w": w}, (x,))
    assert_close(fitted.scores(x), g @ (sample.dense() + fitted.damping * torch.eye(3)).inverse() @ g.T / 20)


@pytest.mark.parametrize("method", ["ekfac", "arnoldi"])
def test_a_fit_that_stands_alone_is_saved_and_indexed(task, method, tmp_path):
    fitted = task.fit(method, curvature=of_sample(task))
    want = fitted.scores(task.queries)
    fitted.save(tmp_path / "fit")
    loaded = load(tmp_path / "fit", task.loss, task.params, task.data)
    assert "given, of 6 examples" in repr(loaded)
    assert_close(loaded.scores(task.queries), want)
    for again in (fitted, loaded):
        assert_close(index(again, tmp_path / "index").scores(task.queries), want)
    other = ggn(task.loss, task.params, tuple(part[6:12] for part in task.data))
    for curvature in (other, "ggn"):
        with pytest.raises(ValueError, match=r"built from something else.*curvature"):
            index(task.fit(method, curvature=curvature), tmp_path / "index")


@pytest.mark.parametrize(
    ("method", "first", "second"),
    [
        ("arnoldi", of_sample, of_another_loss),
        ("auto", lambda task: of_sample(task).ekfac(), lambda task: of_another_loss(task).ekfac()),
        ("auto", lambda task: of_all(task).ekfac(), lambda task: of_all(task).ekfac(samples=None)),
    ],
    ids=["loss", "loss of blocks", "samples"],
)
def test_an_index_tells_curvatures_of_the_same_data_apart(task, method, first, second, tmp_path):
    fitted = task.fit(method, curvature=first(task))
    fitted.save(tmp_path / "fit")
    index(load(tmp_path / "fit", task.loss, task.params, task.data), tmp_path / "index")
    again = index(task.fit(method, curvature=first(task)), tmp_path / "index")
    assert_close(again.scores(task.queries), fitted.scores(task.queries))
    with pytest.raises(ValueError, match=r"built from something else.*given curvature"):
        index(task.fit(method, curvature=second(task)), tmp_path / "index")


def test_one_that_needs_the_sample_again_is_not(task, tmp_path):
    fitted = task.fit("exact", curvature=of_sample(task))
    for store in (fitted.save, lambda path: index(fitted, path)):
        with pytest.raises(ValueError, match='method="ekfac" or "arnoldi"'):
            store(tmp_path / "stored")
    assert not list(tmp_path.iterdir())


def test_a_curvature_that_does_not_suit_is_refused(task):
    blocks = of_sample(task).ekfac()
    moved = task.params | {"w2": 2 * task.params["w2"]}
    fewer = fgrad.tree.map(torch.clone, {"w1": task.params["w1"]})
    for message, settings in {
        'the weights differ in "w2"': {"curvature": ggn(task.loss, moved, task.data)},
        "the selected tensors differ": {
            "curvature": ggn(lambda p, *batch: task.loss(task.params | p, *batch), fewer, task.data)
        },
        "within narrows": {"curvature": blocks, "within": {"w1": 0}},
        "fitted already": {"curvature": blocks, "method": "cg"},
        "needs a sum of squares": {"curvature": of_sample(task, hessian), "method": "trak"},
    }.items():
        with pytest.raises(ValueError, match=message):
            task.fit(**{"method": "auto"} | settings)
