"""A loss that is written by hand needs no mark."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.functional import hessian, jacobian

import fgrad
from fgrad.curvature import CurvatureError, ggn
from fgrad.curvature.operators import matrix_of
from fgrad.influence import fit
from tests.curvature.test_losses import assert_matrix, examples
from tests.dense_curvature import decay, dense_ggn, dense_hessian, small_network, unflat
from tests.truth import assert_close, flat

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore:.*plain loop")]


def picked(rows, y):
    return rows.gather(-1, y[..., None])[..., 0]


def focal(o, y, t=None):
    each = F.cross_entropy(o.flatten(0, -2), y.flatten(), reduction="none")
    return ((1 - (-each).exp()) ** 2 * each).mean()


def bce(p, t):
    return -(t * p.log() + (1 - t) * (1 - p).log()).mean()


CONVEX, APPLY, LAYERS = "last convex operations", "output of apply", "last layers"
HEADS = {
    "power": (CONVEX, lambda o, y, t: ((o - t) ** 2).mean()),
    "product": (CONVEX, lambda o, y, t: ((e := o - t) * e).mean() + F.cross_entropy(o, y)),
    "logsigmoid": (CONVEX, lambda o, y, t: -F.logsigmoid(o[:, 0] - o[:, 1]).mean()),
    "softplus": (CONVEX, lambda o, y, t: F.softplus(-o * t, 2).mean()),
    "log_softmax": (CONVEX, lambda o, y, t: -picked(o.log_softmax(-1), y).mean()),
    "length": (None, lambda o, y, t: (o - t).norm(dim=1).square().mean()),
    "bce": (None, lambda o, y, t: bce(o.sigmoid(), t)),
    "log-cosh": (None, lambda o, y, t: (o - t).cosh().log().mean()),
    "logsumexp": ("inputs of logsumexp", lambda o, y, t: (o.logsumexp(1) - picked(o, y)).mean()),
}


class Normed(nn.Module):
    """With convex operations inside it, and an output that no loss uses."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(3, 4), nn.Linear(4, 3)

    def forward(self, x):
        h = F.softplus(self.first(x))
        return self.last(h * h.pow(2).mean(-1, keepdim=True).rsqrt()), h


def network(has_apply):
    if not has_apply:
        return small_network()
    apply, params, _ = fgrad.nn.make_functional(Normed())
    return (lambda p, x, *_: apply(p, x)[0]), dict(params)


@pytest.mark.parametrize("has_apply", [False, True])
@pytest.mark.parametrize("name", HEADS)
def test_the_output_is_found(name, has_apply):
    (model, params), data, (where, head) = network(has_apply), examples(4), HEADS[name]
    matrix = ggn(lambda p, x, *rest: head(model(p, x), *rest) + decay(p), params, data)
    assert (where or (APPLY if has_apply else LAYERS)) in repr(matrix)
    assert matrix_of(matrix).width <= 6  # the penalty is no output
    assert_matrix(matrix, dense_ggn(model, lambda o, x, *rest: head(o, *rest), params, data, decay), params)


def test_probabilities_count_as_their_logits():
    apply, params, _ = fgrad.nn.make_functional(nn.Sequential(nn.Linear(3, 3), nn.Sigmoid()))

    def loss(p, x, y, t):
        return bce(apply(p, x), t)

    assert_close(ggn(loss, params, data := examples()).dense(), dense_hessian(loss, dict(params), data))


def test_a_masked_mean_over_batches_of_two_lengths():
    def loss(w, x, mask):
        return ((x @ w - 1).square() * mask).sum() / mask.sum() + w.square().sum()

    def collate(rows):
        x = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return x, x[..., 0] != 0

    rows, w = [torch.randn(length, 3) for length in (1, 2, 5, 3)], torch.randn(3)
    matrix = ggn(loss, w, torch.utils.data.DataLoader(rows, 2, collate_fn=collate))
    assert_close(matrix.dense(), hessian(lambda v: loss(v, *collate(rows)), w))


def powered(o, y, t):
    each = -picked(o.softmax(1), y).log()
    return each.pow(1.5).mean()


@pytest.mark.parametrize("head", [focal, powered, HEADS["logsumexp"][1]], ids=["focal", "power", "logsumexp"])
def test_the_logits_of_a_language_model(head):
    apply, params, _ = fgrad.nn.make_functional(nn.Linear(2, 300, bias=False))
    data = torch.randn(2, 4, 2), torch.randint(300, (2, 4))

    def loss(p, x, y):
        return head(apply(p, x).flatten(0, 1), y.flatten(), None)

    v = {"weight": torch.randn(300, 2)}
    want = torch.autograd.functional.hvp(lambda w: loss({"weight": w}, *data), params["weight"], v["weight"])
    matrix = ggn(loss, params, data)
    assert ("positive part" in repr(matrix)) == (head is focal)
    if head is focal:
        assert (matrix(v)["weight"] * v["weight"]).sum() > (want[1] * v["weight"]).sum()
    else:
        assert_close(matrix(v)["weight"], want[1])
    fitted = fit(loss, params, data, method="dot")
    assert_close(fitted.token_scores(data, data).sum(2), fitted.scores(data))


def test_focal_loss_keeps_the_positive_part():
    (model, params), (x, y, _) = small_network(), examples(5)
    want = 0
    for row, label in zip(x[:, None], y[:, None], strict=True):
        slopes = jacobian(lambda v, row=row: model(unflat(v, params), row)[0], flat(params))
        values, basis = torch.linalg.eigh(
            hessian(lambda o, y=label: focal(o[None], y), model(params, row)[0])
        )
        want = want + slopes.T @ (basis * values.clamp(min=0)) @ basis.T @ slopes / 5
    assert_matrix(ggn(lambda p, x, y: focal(model(p, x), y), params, (x, y)), want, params)


def cox(w, x, time):
    risk = x @ w[:, 0]
    return (
        risk.masked_fill(time[:, None] > time, 0).exp().mul(time[:, None] <= time).sum(1).log() - risk
    ).mean()


LINEAR = {
    "gaussian": lambda w, x, t: (x @ w[:, 1] + (t - x @ w[:, 0]).square() / (x @ w[:, 1]).exp()).mean(),
    "cox": cox,
    "ranking": lambda w, x, t: (F.softplus((s := x @ w[:, 0]) - s[:, None]) * (t[:, None] > t)).mean(),
}


@pytest.mark.parametrize("name", LINEAR)
def test_a_linear_model_gets_its_hessian(name, tmp_path):
    data, w = (torch.randn(12, 3), torch.randn(12)), 0.1 * torch.randn(3, 2)
    fitted = fit(LINEAR[name], w, data, damping=10.0)
    assert ('curvature="hessian"' in repr(fitted)) == (name == "gaussian")
    want = fit(LINEAR[name], w, data, curvature="hessian", damping=10.0).self_influence()
    fitted.save(tmp_path / "fit")
    assert_close(fgrad.influence.load(tmp_path / "fit", LINEAR[name], w, data).self_influence(), want)


def test_info_nce_by_hand_equals_the_standard_loss():
    (model, params), data = small_network(), (torch.randn(9, 3), torch.randn(9, 3))

    def matrix(head):
        return ggn(lambda p, a, b: head(model(p, a) @ model(p, b).T / 4), params, data).dense()

    want = matrix(lambda s: F.cross_entropy(s, torch.arange(len(s))))
    assert_close(matrix(lambda s: (s.logsumexp(1) - s.diagonal()).mean()), want)
    assert_close(matrix(lambda s: -s.log_softmax(1).diagonal().mean()), want)


def test_many_coupled_outputs():
    data, w = (torch.randn(70, 3), torch.randn(70)), 0.1 * torch.randn(3, 1)
    assert_close(ggn(cox, w, data).dense(), hessian(lambda v: cox(v[:, None], *data), w[:, 0]))


def test_the_hessian_is_the_last_resort():
    def loss(p, x):
        hidden = x @ p["a"]
        return (hidden.cosh() + (hidden @ p["b"]).cosh()).mean()

    params, x = {"a": 0.3 * torch.randn(2, 2), "b": torch.randn(2, 2)}, torch.randn(5, 2)
    assert 'curvature="hessian"' in repr(fit(loss, params, x))
    with pytest.raises(CurvatureError, match='"ekfac" needs a sum of squares'):
        fit(loss, params, x, method="ekfac")
    with pytest.raises(CurvatureError, match="no curvature"):
        fit(lambda p, x: (x @ p["a"] @ p["b"]).abs().mean(), params, x)


def test_a_loss_without_second_derivatives_is_named():
    def loss(w, x, y):
        return F.ctc_loss((x @ w).log_softmax(2).transpose(0, 1), y, [4] * len(x), [1] * len(x))

    with pytest.raises(CurvatureError, match="second derivatives of the loss fail"):
        fit(loss, torch.randn(2, 3), (torch.randn(2, 4, 2), torch.ones(2, 1, dtype=torch.long)))


@pytest.mark.parametrize("route", ["branch", "loop", "index"])
@pytest.mark.parametrize("error", [F.mse_loss, lambda a, b: (a - b).square().mean()], ids=["mse", "by hand"])
def test_a_penalty_is_told_once_python_has_read_the_examples(route, error):
    (model, params), (table, _, t) = small_network(), examples(4)

    def penalty(p):
        return error(p["w1"].T @ p["w1"], torch.eye(3))

    def loss(p, i):
        if route == "loop":
            torch.rand(1, generator=torch.Generator())
        rows = i.tolist() if route == "index" else i if (i >= 0).all() else None
        return error(model(p, table[rows]), t[rows]) + penalty(p)

    data = (torch.arange(4),)
    want = dense_ggn(lambda p, i: model(p, table[i]), lambda o, i: error(o, t[i]), params, data, penalty)
    assert_matrix(ggn(loss, params, data), want, params)


def test_a_penalty_beside_one_batch_of_examples_that_interact():
    def loss(w, a, b):
        torch.rand(1, generator=torch.Generator())
        return -(a @ w @ b.T).log_softmax(1).diagonal().mean() + w.square().sum()

    matrix = ggn(loss, torch.randn(3, 3), (torch.randn(4, 3), torch.randn(4, 3)))
    assert matrix_of(matrix).penalty.multiples[0] > 1.99
