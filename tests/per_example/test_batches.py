"""Batches and losses for which one example is an awkward case."""

import types

import pytest
import torch
import torch.nn.functional as F

import fgrad
from tests.truth import assert_close

pytestmark = pytest.mark.usefixtures("float64")


def loop(loss, w, examples):
    return torch.stack([torch.func.grad(loss)(w, *example) for example in examples])


def logistic(w, x, y):
    return F.binary_cross_entropy_with_logits((x @ w)[:, 0], y)


SQUEEZED = {
    "all axes": lambda w, x, y: F.binary_cross_entropy_with_logits((x @ w).squeeze(), y),
    "an axis that a batch lacks": lambda w, x, y: F.binary_cross_entropy(
        torch.squeeze(x @ w[:, 0], -1).sigmoid(), y
    ),
    "after pooling": lambda w, x, y: logistic(w, x[:, :, None, None].squeeze(), y),
    "two on a line": lambda w, x, y: F.binary_cross_entropy_with_logits(
        (x @ w).T.squeeze()[:], y[:, None].squeeze()
    ),
    "in place": lambda w, x, y: F.binary_cross_entropy_with_logits((x @ w).squeeze_(), y),
}


@pytest.mark.parametrize("name", SQUEEZED)
def test_a_squeeze_keeps_the_example_axis_if_the_loss_needs_it(name):
    loss, w, x, y = SQUEEZED[name], torch.randn(4, 1), torch.randn(6, 4), torch.rand(6)
    expected = loop(logistic, w, zip(x.split(1), y.split(1), strict=True))
    for size, chunk_size in (6, None), (1, None), (6, 4):
        each = fgrad.per_example_grad(loss, chunk_size=chunk_size)(w, x[:size], y[:size])
        assert_close(each.dense(), expected[:size])
    assert fgrad.check(loss, w, x, y).ok


def test_curvature_after_a_squeeze():
    w, data = torch.randn(4, 1), (torch.randn(6, 4), torch.rand(6))
    expected = torch.func.hessian(logistic)(w, *data).reshape(4, 4)
    for kind in fgrad.curvature.ggn, fgrad.curvature.hessian:
        assert_close(kind(SQUEEZED["all axes"], w, data).dense(), expected)


def test_a_loss_for_one_example_still_squeezes_its_axis_away():
    w, x = torch.randn(()), torch.randn(5, 3)
    assert_close(fgrad.per_example_grad(lambda w, x: (w * x.squeeze()[0]).sum())(w, x).dense(), x[:, 0])


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_an_empty_batch_has_no_gradients_and_a_sum_of_zero(chunk_size):
    apply, params, _ = fgrad.nn.make_functional(torch.nn.Linear(4, 3))
    x, y = torch.zeros(0, 4), torch.zeros(0, dtype=torch.long)

    def loss(params, x, y):
        return F.cross_entropy(logits := apply(params, x), y), logits

    each, logits = fgrad.per_example_grad(loss, has_aux=True, chunk_size=chunk_size)(params, x, y)
    assert (len(each), logits.shape, each.dense()["weight"].shape) == (0, (0, 1, 3), (0, 3, 4))
    assert each.loss.shape == each.norm().shape == each.dot(params).shape == (0,)
    assert (each.gram().shape, each.project(8, fgrad.random.key(0)).shape) == ((0, 0), (0, 8))
    for total in each.sum(), each.clipped_sum(1.0):
        assert fgrad.tree.allclose(total, fgrad.tree.scale(params, 0.0))
    for reduction in each.mean, each.var:
        with pytest.raises(ValueError, match="no examples"):
            reduction()
    assert "0 examples" in repr(each)


def test_vmap_of_an_empty_batch():
    found = fgrad.vmap(lambda x, i: {"row": x.outer(x)[i]}, (1, 0), 1)(torch.zeros(3, 0), torch.arange(0))
    assert found["row"].shape == (3, 0)


def test_a_list_as_the_only_batch():
    def loss(w, texts):
        return sum(w[len(text)] ** 2 for text in texts)

    w, texts = torch.randn(4), ["a", "abc", "", "b"]
    assert_close(fgrad.per_example_grad(loss)(w, texts).dense(), loop(loss, w, [([text],) for text in texts]))


@pytest.mark.filterwarnings("ignore:.*nested tensor")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=["jagged", "strided"])
def test_the_rows_of_a_nested_tensor_are_its_examples(layout):
    rows, w = [torch.randn(size, 3) for size in (2, 5, 1)], torch.randn(3, 3)
    x = torch.nested.as_nested_tensor(rows, layout=layout)

    def loss(w, x, y):
        errors = F.linear(x, w) - y
        return sum(error.square().sum() for error in errors.unbind())

    assert_close(fgrad.vmap(lambda row: row.mean(0))(x), torch.stack([row.mean(0) for row in rows]))
    expected = loop(loss, w, [(row[None], 2 * row[None]) for row in rows])
    assert_close(fgrad.per_example_grad(loss)(w, x, 2 * x).dense(), expected)


class Holder:
    def __init__(self, x):
        self.store = types.SimpleNamespace(features={"x": x})

    def __call__(self):
        return self.store.features["x"]


def test_a_callable_that_holds_the_batch_is_refused():
    w, x, y = torch.randn(3), torch.randn(5, 3), torch.randn(5)

    def loss(w, holder, y):
        return (holder() @ w - y).square().mean()

    for run in fgrad.per_example_grad(loss), lambda *args: fgrad.check(loss, *args):
        with pytest.raises(TypeError, match="seems to hold all 5 examples"):
            run(w, Holder(x), y)
        with pytest.raises(TypeError, match="seems to hold all 5 examples"):
            run(w, Holder(x).__call__, y)
    assert fgrad.per_example_grad(loss, in_axes=(None, 0))(w, Holder(x), y).norm().shape == (5,)


def test_a_model_or_function_among_the_arguments_is_no_batch():
    model, x = torch.nn.Linear(5, 5).requires_grad_(False), torch.randn(5, 5)
    model.offsets = x
    apply, _, frozen = fgrad.nn.make_functional(model)
    for f in model, model.forward, lambda x: model(x):
        assert_close(fgrad.vmap(lambda f, x: f(x))(f, x), model(x))
    assert_close(fgrad.vmap(lambda f, x: f(frozen, x))(apply, x), model(x))


def info_nce(w, a, b):
    return F.cross_entropy(a @ w @ b.T, torch.arange(len(a)))


def cox(w, a, b):
    risks = (a @ w).sum(1)
    return -(risks - (risks.exp().cumsum(0) + 1e-8).log()).mean()


COMPARING = {
    "in-batch negatives": info_nce,
    "with weight decay": lambda w, a, b: info_nce(w, a, b) + 0.1 * w.square().sum(),
    "Cox": cox,
    "a mean over no pairs": lambda w, a, b: torch.pdist(a @ w).mean(),
    "a variance": lambda w, a, b: (a @ w).var(0, correction=0).sum(),
}


@pytest.mark.parametrize("chunk_size", [None, 1, 4])
@pytest.mark.parametrize("name", COMPARING)
def test_a_loss_that_only_compares_examples_is_refused(name, chunk_size):
    with pytest.raises(ValueError, match="in-batch negatives"):
        fgrad.per_example_grad(COMPARING[name], chunk_size=chunk_size)(
            0.3 * torch.randn(3, 3), *torch.randn(2, 6, 3)
        )


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_equal_losses_alone_are_no_reason_to_refuse(reduction):
    def loss(w, x, y):
        return F.cross_entropy(x @ w, y, reduction=reduction) + w.square().sum()

    def hinge(w, x, y):
        return (x @ w - 100).relu().sum()

    x, y = F.normalize(torch.randn(6, 3)), torch.arange(6) % 2
    for f, w, rows in (
        (loss, torch.zeros(3, 2), range(6)),
        (loss, x[:2].T, [0] * 6),
        (hinge, x[:2].T, range(6)),
    ):
        expected = loop(f, w, zip(x[rows, None], y[rows, None], strict=True))
        assert_close(fgrad.per_example_grad(f)(w, x[rows], y[rows]).dense(), expected)


@pytest.mark.parametrize("form", ["tolist", "item", "names"])
def test_the_output_is_found_where_python_picks_the_examples(form):
    x, y, w = torch.randn(6, 3), torch.randint(2, (6,)), torch.randn(3, 2)

    def loss(w, picks):
        rows = list(map(int, picks.tolist() if form == "tolist" else picks))
        return F.cross_entropy(x[rows] @ w, y[rows]) + F.mse_loss(w, torch.ones(3, 2))

    data = ([str(row) for row in range(6)],) if form == "names" else torch.arange(6)
    expected = torch.func.hessian(loss)(w, torch.arange(6)).reshape(6, 6)
    assert_close(fgrad.curvature.ggn(loss, w, data).dense(), expected)


def test_a_ranking_loss_is_refused_though_the_first_chunk_has_nothing_to_rank():
    def loss(w, x, y):
        return (F.softplus((x @ w)[:, None] - x @ w) * (y[:, None] < y)).mean()

    with pytest.raises(ValueError, match="in-batch negatives"):
        fgrad.per_example_grad(loss, chunk_size=8)(torch.randn(4), torch.randn(32, 4), torch.arange(32) // 8)
