"""Removing an example is calling the user's own loss without it: against that, and against retraining."""

import functools
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import fgrad
from fgrad.influence import evaluate, fit, tracin
from tests.dataset.objective.losses import (
    COUPLED,
    KINDS,
    LOSSES,
    UNCOUPLED,
    N,
    error,
    gradient,
    hessian,
    info_nce,
    make_data,
    measure,
    newton,
    solved,
    tokens,
    unit,
    without,
)
from tests.truth import assert_close

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("name", LOSSES)
def test_scores_follow_the_definition_and_retraining(name):
    loss, w, data, queries, asked, shares = solved(name)
    fitted = fit(loss, w, data, curvature="hessian", damping=1e-9)
    found = fitted.scores(queries, measure)
    expected = asked @ torch.linalg.pinv(hessian(loss, w, data), 1e-10) @ shares.T
    assert ("interact" in repr(fitted)) == (name in COUPLED)
    # A weighted mean counts the removal to first order in its divisor.
    assert error(found, expected) < (1e-6 if name in COUPLED or name == "sum and penalty" else 0.07)

    def measured(v):
        return torch.stack([measure(v, *(t[q : q + 1] for t in queries)) for q in range(3)])

    real = torch.stack([measured(newton(loss, w, without(data, i), 2)) - measured(w) for i in range(12)], 1)
    assert error(found[:, :12], real) < (0.5 if name in COUPLED else 0.35)


@pytest.mark.parametrize("name", [name for name in UNCOUPLED if not name.startswith(("sum", "divided"))])
def test_a_share_is_the_slope_by_how_often_the_example_stands(name):
    """200 copies of the data are the same objective, and one example more is a small change."""
    loss, w, data, queries, asked, _ = solved(name)
    many = [tensor.repeat(200, *[1] * (tensor.ndim - 1)) for tensor in data]
    whole = gradient(loss, w, many)
    shares = torch.stack([whole - gradient(loss, w, without(many, i)) for i in range(5, 9)]) * 200 * N
    assert error(fit(loss, w, data, method="dot").scores(queries, measure)[:, 5:9], asked @ shares.T) < 5e-4


@pytest.mark.parametrize("name", LOSSES)
def test_the_curvature_is_the_objectives(name):
    loss, w, data, *_ = solved(name)
    expected = hessian(loss, w, data) / unit(name)
    assert_close(fgrad.curvature.hessian(loss, w, data).dense(), expected)
    if name not in ("Cox", "ranking"):  # these models are linear up to a standard loss
        assert_close(fgrad.curvature.ggn(loss, w, data).dense(), expected)


def test_a_squeeze_that_fails_only_on_the_way_back():
    def loss(w, x, y):
        return F.cross_entropy((x @ w)[:, :, None].squeeze(), y)

    w, data = torch.randn(3, 3), (torch.randn(5, 3), torch.arange(5) % 3)
    assert_close(fgrad.curvature.hessian(loss, w, data).dense(), hessian(loss, w, data))


# With their options, and how far they may be from the exact solution. The last two only rank alike.
METHODS = {
    "exact": ({}, 1e-6),
    "cg": ({}, 1e-6),
    "lissa": ({"iterations": 2000}, 1e-5),
    "arnoldi": ({"rank": 9}, 1e-6),
    "ekfac": ({}, 0.3),
    "trak": ({}, None),
    "datainf": ({}, None),
}


@pytest.mark.parametrize(
    ("name", "method"),
    # The iterative solvers see a loss through the same products, so one of them meets each kind.
    [
        pair
        for pair in itertools.product(KINDS, METHODS)
        if pair[0] == "masked mean" or pair[1] not in ("lissa", "arnoldi")
    ],
)
def test_every_method(name, method):
    loss, w, data, queries, asked, _ = solved(name)
    options, tolerance = METHODS[method]
    if name in COUPLED and method in ("trak", "datainf"):
        with pytest.raises(ValueError, match="examples of a batch interact"):
            fit(loss, w, data, method=method)
        return
    shares = fit(loss, w, data, method="dot").scores(torch.eye(9), lambda w, v: v[0] @ w.flatten())
    expected = asked @ torch.linalg.inv(hessian(loss, w, data) / unit(name) + 0.1 * torch.eye(9)) @ shares / N
    found = fit(loss, w, data, method=method, damping=0.1, **options).scores(queries, measure)
    assert tolerance is None or error(found, expected) < tolerance
    assert torch.corrcoef(torch.stack([found.flatten(), expected.flatten()]))[0, 1] > 0.9


@pytest.mark.parametrize(
    ("name", "method"),
    [*itertools.product(KINDS, ["dot"]), *itertools.product(KINDS[1::3], ["cos", "exact"])],
)
def test_the_questions_agree_with_each_other(name, method):
    loss, w, data, queries, *_ = solved(name)

    def new():  # the first question of a fit finds the total weight on its way
        return fit(loss, w, data, method=method, **({"damping": 0.1} if method == "exact" else {}))

    fitted = new()
    scores = fitted.scores(queries, measure)
    assert_close(fitted.scores(queries, measure), scores)
    assert_close(new().top_k(queries, 4, measure).values, scores.topk(4).values)
    assert_close(new().group_effect(queries, [[1, 5]], measure)[:, 0], scores[:, 1] + scores[:, 5])
    assert_close(
        sum(new().scores_by(queries, {"a": {"": 0}, "b": {"": slice(1, 3)}}, measure).values()), scores
    )
    if name not in COUPLED:
        assert_close(new().on(without(data, *range(9, N))).scores(queries, measure), scores[:, :9])
    rows = list(range(N)) if name in COUPLED else (data[1][:, 1] >= 0).nonzero()[:5, 0]
    labelled = [tensor[rows] for tensor in data]
    assert_close(new().self_influence()[rows], fitted.scores(labelled)[:, rows].diagonal())


@pytest.mark.parametrize("name", UNCOUPLED)
def test_the_batch_size_changes_nothing_if_examples_do_not_interact(name):
    loss, w, data, queries, *_ = solved(name)
    data = [tensor[4:12] for tensor in data]
    given, size = (data, 1) if name in KINDS else (DataLoader(TensorDataset(*data), 5), None)
    # The curvature comes from the same terms as the shares, so a few kinds are enough for it.
    options = (
        {"damping": 0.1} if name in ("masked mean", "sum and tokens", "selection") else {"method": "dot"}
    )
    expected = fit(loss, w, data, **options).scores(queries, measure)
    assert_close(fit(loss, w, given, batch_size=size, **options).scores(queries, measure), expected)


def test_a_weighted_mean_with_equal_weights_is_the_plain_mean():
    w, (x, y, s) = torch.randn(3, 3), make_data(20)
    data = x, y.clamp(min=0), s
    found = fit(LOSSES["token mean"], w, data, method="dot").scores(data)
    assert_close(found, fgrad.per_example_grad(LOSSES["token mean"])(w, *data).gram())


def test_token_scores_add_up_to_the_weighted_score():
    _, w, data, queries, *_ = solved("token mean")
    fitted = fit(lambda w, x, y, s: tokens(w, x, y), w, data, damping=0.1)
    few = [tensor[:9] for tensor in data]
    assert_close(fitted.token_scores(queries, few, measure).sum(2), fitted.scores(queries, measure)[:, :9])


# ---------------------------------------------------------------- examples that interact through a model


def towers(norm=torch.nn.Identity):
    model = torch.nn.Sequential(torch.nn.Linear(3, 5), norm(5), torch.nn.Tanh(), torch.nn.Linear(5, 4))
    apply, params, frozen = fgrad.nn.make_functional(model)
    calls = []
    params = params | {"heat": torch.tensor(2.0)}

    def embed(params, x):
        state = {name: tensor for name, tensor in (params | frozen).items() if name != "heat"}
        return apply.using(method=lambda model, x: calls.append(len(x)) or model(x))(state, x)

    return embed, params, calls


HEADS = {
    "two calls": lambda embed, x: (embed(x[:, 0]), embed(x[:, 1])),
    "in blocks": lambda embed, x: embed(torch.cat([x[:, 0], x[:, 1]])).chunk(2),
    "side by side": lambda embed, x: embed(x[:, :2].flatten(0, 1)).unflatten(0, (-1, 2)).unbind(1),
    "centred inputs": lambda embed, x: (embed(x[:, 0] - x[:, 0].mean(0)), embed(x[:, 1])),
    "chained": lambda embed, x: (embed(embed(x[:, 0])[:, :3]), embed(x[:, 1])),
}


def flat_gradient(loss, params, *batch):
    return fgrad.tree.ravel(torch.func.grad(loss)(params, *batch))[0]


@pytest.mark.filterwarnings("ignore:The batch norm layers")  # of the queries, which stand alone
@pytest.mark.parametrize("count", [2, 9], ids=["few queries", "many"])
@pytest.mark.parametrize("name", [*HEADS, "batch norm"])
def test_the_objective_is_the_mean_over_the_batches(name, count):
    norm = functools.partial(torch.nn.BatchNorm1d, track_running_stats=False)
    embed, params, calls = towers(norm if name == "batch norm" else torch.nn.Identity)

    def loss(params, x):
        a, b = HEADS.get(name, HEADS["two calls"])(functools.partial(embed, params), x)
        return info_nce(F.normalize(a) * params["heat"], F.normalize(b))

    def similarity(params, x):
        return embed(params, x[0]).prod(0).sum()

    x, queries = torch.randn(17, 4, 3), torch.randn(count, 4, 3)
    shares = [
        flat_gradient(loss, params, batch) - flat_gradient(loss, params, *without([batch], i))
        for batch in x.split(7)
        for i in range(len(batch))
    ]
    asked = torch.stack([flat_gradient(similarity, params, query[None]) for query in queries])
    fitted = fit(loss, params, x, method="dot", batch_size=7)
    calls.clear()
    assert_close(fitted.scores(queries, similarity), asked @ torch.stack(shares).T * 17 / 3)
    if name in ("two calls", "in blocks", "side by side", "chained"):
        assert len(calls) <= 2 + 2 + 3 * 3 + 2, "the model ran again for each example"
    assert ("what follows the model" in repr(fitted)) == (name != "batch norm")


def test_a_query_is_measured_by_what_it_adds_to_the_others():
    loss, w, data, queries, _, shares = solved("in-batch negatives")
    asked = torch.stack(
        [3 * gradient(loss, w, queries) - 2 * gradient(loss, w, without(queries, q)) for q in range(3)]
    )
    assert_close(tracin(loss, [w], data).scores(queries), N * asked @ shares.T)
    with pytest.raises(ValueError, match="a query that stands alone"):
        tracin(loss, [w], data).scores([tensor[:1] for tensor in queries])


def test_batches_that_leave_nothing_to_compare_or_too_much():
    loss, w, data, *_ = solved("in-batch negatives")
    with pytest.raises(ValueError, match="each batch has just one"):
        fit(loss, w, data, batch_size=1)
    with pytest.raises(ValueError, match="limit is 8,192"):
        fit(loss, w, make_data(8193))


def test_a_fixed_key_does_not_make_examples_interact():
    apply, params, _ = fgrad.nn.make_functional(
        torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Dropout())
    )
    x = torch.randn(10, 3)

    def loss(params, x):
        return F.mse_loss(apply.using(key=fgrad.random.key(0))(params, x), x)

    assert_close(fit(loss, params, x, method="dot").scores(x), fgrad.per_example_grad(loss)(params, x).gram())


def test_a_loss_that_draws_from_numpy_is_refused():
    with pytest.raises(ValueError, match="draws from NumPy"):
        fit(lambda w, x: (x @ w).mean() * np.random.rand(), torch.ones(3), torch.randn(9, 3), method="dot")


def test_retraining_measures_a_query_by_what_it_adds_to_the_others():
    loss, w, data, queries, *_ = solved("in-batch negatives")
    trainer = evaluate.Trainer(loss, w / 2, data, optimizer=fgrad.optim.sgd(0.1), epochs=2)
    w = trainer.train()
    expected = torch.stack([3 * loss(w, *queries) - 2 * loss(w, *without(queries, q)) for q in range(3)])
    assert_close(trainer.retrain(torch.ones(1, N, dtype=torch.bool), queries)[0, 0], expected)


def test_scores_of_a_weighted_loss_agree_with_the_trainers_retraining():
    loss, w, data, queries, *_ = solved("class weights")
    trainer = evaluate.Trainer(loss, w, data, optimizer=fgrad.optim.sgd(2.0), epochs=30)
    subsets = evaluate.leave_one_out_subsets(N, range(12))
    measured = trainer.retrain(subsets, queries, measure, paired=True)
    correlation, _ = evaluate.leave_one_out(
        fit(loss, w, data).scores(queries, measure), subsets, measured, resamples=0
    )
    assert correlation.value > 0.98
