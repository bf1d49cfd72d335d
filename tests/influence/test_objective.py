"""Removing an example is calling the user's own loss without it: against that, and against retraining."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import fgrad
from fgrad.influence import evaluate, fit, tracin, unrolled
from tests.truth import assert_close

pytestmark = pytest.mark.usefixtures("float64")

N, CLASS_WEIGHTS = 60, torch.tensor([1.0, 5.0, 0.3], dtype=torch.float64)


def make_data(size):
    """Sequences of 4 tokens, of which some have a label and one example has none, and a weight for each."""
    x = torch.randn(size, 4, 3)
    y = torch.multinomial(x.flatten(0, 1).softmax(1), 1).view(size, 4)
    y[torch.arange(4) > torch.randint(4, (size, 1))] = -100
    y[7:8, 1:] = -100
    return x, y, torch.rand(size) + 0.1


def decay(w):
    return 0.02 * w.square().sum()


def first(w, x, y, **options):
    return F.cross_entropy(x[:, 0] @ w, y[:, 0], **options)


def tokens(w, x, y, **options):
    return F.cross_entropy((x @ w)[:, 1:].flatten(0, 1), y[:, 1:].flatten(), **options)


def masked(w, x, y):
    return F.cross_entropy((x @ w).mT, y.clamp(min=0), reduction="none")[:, 1:], (y >= 0)[:, 1:]


def info_nce(a, b):
    return F.cross_entropy(a @ b.T, torch.arange(len(a)))


def cox(w, x, y, s):
    risks = (x[:, 0] @ w)[:, 0]
    at_risk = torch.where(s[None] >= s[:, None], risks[None], -torch.inf)
    return -((risks - at_risk.logsumexp(1)) * (y[:, 0] > 0)).mean() + decay(w)


def by_hand(spelling):
    return lambda w, x, y, s: spelling(*masked(w, x, y)) + decay(w)


UNCOUPLED = {
    "class weights": lambda w, x, y, s: first(w, x, y, weight=CLASS_WEIGHTS) + decay(w),
    "token mean": lambda w, x, y, s: tokens(w, x, y) + decay(w),
    "weighted, smoothed tokens": lambda w, x, y, s: tokens(
        w, x, y, weight=CLASS_WEIGHTS, label_smoothing=0.1
    ),
    "masked mean": by_hand(lambda losses, mask: (losses * mask).sum() / mask.sum()),
    "clamped divisor": by_hand(lambda losses, mask: (losses * mask).sum() / mask.sum().clamp(min=1)),
    "divisor in Python": by_hand(lambda losses, mask: (losses * mask).sum() / max(mask.sum().item(), 1)),
    "mean of means": by_hand(lambda losses, mask: (losses * mask).mean() / mask.double().mean()),
    "selection": by_hand(lambda losses, mask: losses[mask].mean()),
    "normalised weights": lambda w, x, y, s: first(w, x, y, reduction="none") @ (s / s.sum()) + decay(w),
    "two divisors": lambda w, x, y, s: (
        tokens(w, x, y) + 0.5 * first(w, x, y, weight=CLASS_WEIGHTS) + decay(w)
    ),
    "tokens and a mean": lambda w, x, y, s: tokens(w, x, y) + first(w, x, y, reduction="sum") / len(x),
    "sum and penalty": lambda w, x, y, s: first(w, x, y, reduction="sum") + 50 * decay(w),
    "sum of squares as a norm": lambda w, x, y, s: (x[:, 0] @ w - x[:, 1]).norm() ** 2 + 50 * decay(w),
    "counted selection": by_hand(lambda losses, mask: losses[mask].sum() / max(len(losses[mask]), 1)),
    "counted by its padding": by_hand(
        lambda losses, mask: (losses * mask).sum() / (mask.numel() - (~mask).sum())
    ),
    "counted by its positives": lambda w, x, y, s: (
        first(w, x, y, reduction="sum") / (y[:, 0] > 0).sum().clamp(min=1) + decay(w)
    ),
    "divided penalty": lambda w, x, y, s: F.mse_loss(x[:, 0] @ w, x[:, 1]) + 50 * decay(w) / len(x),
    "divided penalty and tokens": lambda w, x, y, s: tokens(w, x, y) + 50 * decay(w) / len(x),
    "squeezed": lambda w, x, y, s: (
        F.binary_cross_entropy_with_logits((x[:, 0] @ w[:, :1]).squeeze(), s / 2, s, reduction="sum")
        / s.sum()
        + decay(w)
    ),
    "sum and tokens": lambda w, x, y, s: first(w, x, y, reduction="sum") + 20 * tokens(w, x, y) + decay(w),
}
COUPLED = {
    "in-batch negatives": lambda w, x, y, s: info_nce(x[:, 0] @ w, x[:, 0] + x[:, 1]) + decay(w),
    "Cox": cox,
    "ranking": lambda w, x, y, s: (
        F.softplus(-(s[:, None] - s).sign() * ((x[:, None, 0] - x[:, 0]) @ w[:, 0])).mean() + decay(w)
    ),
    "labels and negatives": lambda w, x, y, s: (
        first(w, x, y) + 0.3 * info_nce(x[:, 0] @ w, x[:, 0]) + decay(w)
    ),
}
LOSSES = UNCOUPLED | COUPLED


def measure(w, x, y, s):
    return first(w, x, y) + (x[:, 1] @ w)[:, 0].mean()


def without(data, *indices):
    kept = [index for index in range(len(data[0])) if index not in indices]
    return [tensor[kept] for tensor in data]


def gradient(loss, w, data):
    w = w.detach().requires_grad_()
    return torch.autograd.grad(loss(w, *data), w)[0].flatten()


def hessian(loss, w, data):
    return torch.autograd.functional.hessian(lambda w: loss(w, *data), w).reshape(9, 9)


def newton(loss, w, data, steps):
    for _ in range(steps):
        w = w - (torch.linalg.pinv(hessian(loss, w, data), 1e-10) @ gradient(loss, w, data)).view(3, 3)
    return w


@functools.cache
def solved(name):
    """At the minimum: the loss, its weights, data and queries, the queries' gradients, and the shares."""
    torch.manual_seed(1)
    loss, data, queries = LOSSES[name], make_data(N), make_data(3)
    w = newton(loss, torch.zeros(3, 3), data, 9)
    asked = torch.stack([gradient(measure, w, [t[q : q + 1] for t in queries]) for q in range(3)])
    shares = torch.stack([gradient(loss, w, data) - gradient(loss, w, without(data, i)) for i in range(N)])
    return loss, w, data, queries, asked, shares


def unit(name):
    """A sum is divided by N."""
    return N if name.startswith("sum") else 1


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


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


KINDS = ["class weights", "masked mean", "two divisors", "sum and penalty", "in-batch negatives"]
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


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", KINDS)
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


@pytest.mark.parametrize("method", ["dot", "cos", "exact"])
@pytest.mark.parametrize("name", KINDS)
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
    expected = fit(loss, w, data, damping=0.1).scores(queries, measure)
    given, size = (data, 1) if name in KINDS else (DataLoader(TensorDataset(*data), 5), None)
    assert_close(fit(loss, w, given, damping=0.1, batch_size=size).scores(queries, measure), expected)


RARE = {
    "clamped": lambda losses, mask: (losses * mask).sum() / mask.sum().clamp(min=1),
    "behind an if": lambda losses, mask: losses[mask].mean() if mask.any() else 0,
}


@pytest.mark.parametrize("name", RARE)
def test_a_term_that_few_batches_have(name):
    def loss(w, x, y, mask):
        return first(w, x, y) + RARE[name]((x[:, 1] @ w).square().sum(1), mask)

    (x, y, _), w, mask = make_data(N), torch.randn(3, 3), torch.zeros(N, dtype=torch.bool)
    mask[[41, 42, 43]] = True
    data = x, y.clamp(min=0), mask
    found = fgrad.curvature.hessian(loss, w, DataLoader(TensorDataset(*data), 4)).dense()
    assert_close(found, hessian(loss, w, data))


def test_a_batch_without_positives_is_unrolled_as_written():
    loss, (x, y, s) = LOSSES["counted by its positives"], make_data(8)
    y[:4, 0], y[4:, 0] = 0, 1
    start, batches = torch.randn(3, 3), [range(4), range(2, 8)]
    run = unrolled(loss, start, (x, y, s), fgrad.optim.sgd(0.01), batches=batches)
    kept = [[i for i in batch if i] for batch in batches]
    real = measure(train(loss, start, (x, y, s), kept, 0.01), x, y, s) - measure(run.params, x, y, s)
    assert abs(run.scores((x, y, s), measure, reduction="mean")[0, 0] / real - 1) < 0.05


def test_weights_are_found_though_all_losses_are_alike():
    def loss(w, x, y, s):  # no division that could be seen
        losses, mask = masked(w, x, y)
        return (losses * mask).sum() * (mask.numel() - (~mask).sum()).double().pow(-1)

    (x, y, s), start = make_data(8), torch.zeros(3, 3)
    y[:, 1] = 0
    run = unrolled(loss, start, (x, y, s), fgrad.optim.sgd(1e-7), batches=[range(8)])
    assert_close(1e7 * run.params, 1e7 * train(loss, start, (x, y, s), [range(8)], 1e-7))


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


# ---------------------------------------------------------------- unrolling


def train(loss, w, data, batches, rate):
    for indices in batches:
        w = w - rate * gradient(loss, w, [tensor[indices] for tensor in data]).view(w.shape)
    return w


@pytest.mark.parametrize(
    "name",
    [
        *KINDS,
        "selection",
        "divisor in Python",
        "Cox",
        "sum",
        "divided penalty",
        "divided penalty and tokens",
        "squeezed",
    ],
)
def test_unrolling_trains_on_the_loss_as_written_and_predicts_retraining(name):
    _, _, data, queries, *_ = solved("token mean")
    torch.manual_seed(0)
    loss = LOSSES.get(name, lambda w, x, y, s: first(w, x, y, reduction="sum"))
    start, rate = 0.1 * torch.randn(3, 3), 0.005 if name.startswith("sum") else 0.1
    batches = [indices.tolist() for _ in range(3) for indices in torch.randperm(N).split(30)]
    run = unrolled(loss, start, data, fgrad.optim.sgd(rate), batches=batches)
    assert_close(run.params, train(loss, start, data, batches, rate))

    def measured(removed):
        w = train(loss, start, data, [[i for i in batch if i != removed] for batch in batches], rate)
        return torch.stack([measure(w, *(t[q : q + 1] for t in queries)) for q in range(3)])

    real = torch.stack([measured(i) - measured(None) for i in range(12)], 1)
    assert error(run.scores(queries, measure)[:, :12], real) < (0.2 if name in COUPLED else 0.12)


@pytest.mark.parametrize(
    "term",
    [lambda w, x: w.norm() ** 2 / len(x), lambda w, x: (x[:, 0] @ w).var(0, correction=0).sum()],
    ids=["divided penalty", "variance of the batch"],
)
def test_unrolling_sees_a_term_that_is_zero_at_the_start(term):
    def loss(w, x, y, s):
        return first(w, x, y) + term(w, x)

    data, start, batches = make_data(12), torch.zeros(3, 3), [range(6), range(6, 12)] * 2
    run = unrolled(loss, start, data, fgrad.optim.sgd(0.2), batches=batches)
    assert_close(run.params, train(loss, start, data, batches, 0.2))


def test_retraining_measures_a_query_by_what_it_adds_to_the_others():
    loss, w, data, queries, *_ = solved("in-batch negatives")
    trainer = evaluate.Trainer(loss, w / 2, data, optimizer=fgrad.optim.sgd(0.1), epochs=2)
    w = trainer.train()
    expected = torch.stack([3 * loss(w, *queries) - 2 * loss(w, *without(queries, q)) for q in range(3)])
    assert_close(trainer.retrain(torch.ones(1, N, dtype=torch.bool), queries)[0, 0], expected)


def frozen(w, after):
    with torch.no_grad():
        target = after @ w
        target += 0.1 * target.tanh()
    return target


TARGETS = {
    "detach": lambda w, after: (after @ w).detach(),
    "stop_gradient": lambda w, after: after @ fgrad.stop_gradient(w),
    "no_grad": frozen,
}


def bootstrapped(target):
    return lambda w, now, after: F.mse_loss(now @ w, now.sum(1) + 0.9 * target(w, after))


@pytest.mark.parametrize("name", TARGETS)
def test_a_detached_target_moves_in_unrolling_and_is_refused_by_fit(name):
    loss, start, now = bootstrapped(TARGETS[name]), torch.randn(3), torch.randn(16, 3)
    data, queries = (now, 0.8 * now + 0.5 * torch.randn(16, 3)), torch.randn(2, 3)

    def measured(weights):
        w = start
        for _ in range(20):
            each = torch.stack([gradient(loss, w, [t[i : i + 1] for t in data]) for i in range(16)])
            w = w - 0.2 * weights @ each / weights.sum()
        return queries @ w

    nudges = 1e-6 * torch.eye(16)[:2]
    expected = torch.stack([measured(1 - nudge) - measured(1 + nudge) for nudge in nudges], 1) / 2e-6
    run = unrolled(loss, start, data, fgrad.optim.sgd(0.2), batches=[range(16)] * 20)
    assert_close(run.scores(queries, lambda w, x: (x @ w).sum())[:, :2], expected, 1e-6)
    with pytest.raises(ValueError, match="not its real slope"):
        fit(loss, start, data)
    assert fit(loss, start, data, curvature="empirical_fisher").self_influence().shape == (16,)


def test_a_target_that_leaves_torch_is_refused_by_both():
    loss = bootstrapped(lambda w, after: torch.from_numpy((after @ w).detach().numpy()))
    w, now = torch.randn(3), torch.randn(16, 3)
    with pytest.raises(ValueError, match="not its real slope"):
        fit(loss, w, (now, now))
    with pytest.raises(ValueError, match="not its real slope"):
        unrolled(loss, w, (now, now), fgrad.optim.sgd(0.1), batches=[range(16)])


def test_scores_of_a_weighted_loss_agree_with_the_trainers_retraining():
    loss, w, data, queries, *_ = solved("class weights")
    trainer = evaluate.Trainer(loss, w, data, optimizer=fgrad.optim.sgd(2.0), epochs=30)
    subsets = evaluate.leave_one_out_subsets(N, range(12))
    measured = trainer.retrain(subsets, queries, measure, paired=True)
    correlation, _ = evaluate.leave_one_out(
        fit(loss, w, data).scores(queries, measure), subsets, measured, resamples=0
    )
    assert correlation.value > 0.98
