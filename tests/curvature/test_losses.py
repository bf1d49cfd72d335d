"""The model's output is found in every standard loss, and what is left over is never ignored."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fgrad
from fgrad.curvature import CurvatureError, ggn, output
from tests.dense_curvature import decay, dense_ggn, dense_hessian, small_network, whole_ggn
from tests.truth import assert_close, flat, functional

pytestmark = pytest.mark.usefixtures("float64")

CLASSES = torch.tensor([0.5, 2.0, 1.0], dtype=torch.float64)


def signs(t):
    return torch.where(t > 0.3, 1.0, -1.0)


def added_in_place(o, y, t):
    total = F.cross_entropy(o, y)
    total += F.mse_loss(o, t)
    total /= 3
    return total


def also_logged(o, y, t):
    F.mse_loss(o, t)
    with torch.no_grad():
        F.cross_entropy(o, y)
    return F.cross_entropy(o, y)


# Of the output (1, 3), a label (1,) and probabilities (1, 3).
HEADS = {
    "cross entropy": lambda o, y, t: nn.CrossEntropyLoss()(o, y),
    "scaled sum": lambda o, y, t: 2.5 * F.cross_entropy(o, y, reduction="sum") + 1,
    "class weights": lambda o, y, t: F.cross_entropy(o, y, CLASSES, label_smoothing=0.2),
    "class weights, summed": lambda o, y, t: F.cross_entropy(o, y, CLASSES, reduction="sum"),
    "ignored": lambda o, y, t: F.cross_entropy(o, y, ignore_index=1, reduction="sum", label_smoothing=0.1),
    "soft": lambda o, y, t: F.cross_entropy(o, 2 * t, CLASSES, label_smoothing=0.1),
    "unbatched": lambda o, y, t: F.cross_entropy(o[0], y[0]),
    "example weights": lambda o, y, t: (F.cross_entropy(o, y, reduction="none") * t[:, 0]).mean(),
    "positions": lambda o, y, t: F.cross_entropy(torch.stack([o, 2 * o], 2), torch.stack([y, 0 * y], 1)),
    "temperature": lambda o, y, t: F.cross_entropy(input=o / 3, target=y),
    "masked class": lambda o, y, t: F.cross_entropy(F.pad(o, (0, 1), value=-torch.inf), y),
    "nll": lambda o, y, t: F.nll_loss(o.log_softmax(1), y, CLASSES, reduction="sum"),
    "nll of log of softmax": lambda o, y, t: F.nll_loss(o.softmax(1).log(), y),
    "kl": lambda o, y, t: F.kl_div(o.log_softmax(1), t, reduction="batchmean"),
    "kl of logs": lambda o, y, t: F.kl_div(
        o.T.log_softmax(0) + 0, t.T.log(), reduction="sum", log_target=True
    ),
    "mse": lambda o, y, t: F.mse_loss(o, t),
    "weighted mse": lambda o, y, t: F.mse_loss(o, t, weight=t),
    "both sides": lambda o, y, t: F.mse_loss(o[:, :2], o[:, 1:]),
    "output as the target": lambda o, y, t: F.mse_loss(t, o),
    "huber": lambda o, y, t: F.huber_loss(o, t, delta=1.5),
    "smooth l1": lambda o, y, t: F.smooth_l1_loss(o, t, beta=2.0),
    "l1 beside mse": lambda o, y, t: F.l1_loss(o, t) + F.mse_loss(o, t),
    "hinges beside mse": lambda o, y, t: (
        F.hinge_embedding_loss(o, signs(t)) + F.margin_ranking_loss(o, 2 * o, signs(t)) + F.mse_loss(o, t)
    ),
    "bce with logits": lambda o, y, t: F.binary_cross_entropy_with_logits(o, t, CLASSES, pos_weight=CLASSES),
    "bce": lambda o, y, t: F.binary_cross_entropy(o.sigmoid(), t.round(), CLASSES),
    "soft margin": lambda o, y, t: F.soft_margin_loss(o, signs(t)),
    "multilabel": lambda o, y, t: F.multilabel_soft_margin_loss(o, t.round()),
    "poisson": lambda o, y, t: F.poisson_nll_loss(o, t),
    "poisson rate": lambda o, y, t: F.poisson_nll_loss(o.exp(), t, log_input=False, eps=0),
    "gaussian": lambda o, y, t: F.gaussian_nll_loss(o, t, t + 1),
    "added in place": added_in_place,
    "also logged": also_logged,
    "by a branch": lambda o, y, t: F.cross_entropy(o, y) if y == 0 else F.mse_loss(o[t > 0.2], t[t > 0.2]),
    "marked": lambda o, y, t: (output(o) - t).cosh().mean(),
    "marked and coupled": lambda o, y, t: ((m := output(o)).logsumexp(1) - (m * t).sum(1)).mean(),
    "marked twice": lambda o, y, t: (output(o[:, :1]) - output({"rest": o[:, 1:]})["rest"]).square().mean(),
    "marked, under a root": lambda o, y, t: (
        (1 + F.mse_loss(output(o), t, reduction="none").sum(1)).sqrt().mean()
    ),
}
OF_ONE_EXAMPLE = {"unbatched", "by a branch"}
SUMS = {"scaled sum", "class weights, summed", "ignored", "nll", "kl of logs"}


def examples(size=7):
    return torch.randn(size, 3), torch.arange(size) % 3, torch.randn(size, 3).softmax(1)


def assert_matrix(matrix, expected, params):
    """The factored columns and the products take different paths."""
    assert_close(matrix.dense(), expected)
    v = {name: torch.randn(2, *tensor.shape) for name, tensor in params.items()}
    assert_close(flat(matrix(v), 1), flat(v, 1) @ expected)


@pytest.mark.parametrize("name", HEADS)
def test_the_gauss_newton_matrix_of_each_loss(name):
    (model, params), data, head = small_network(), examples(), HEADS[name]
    matrix = ggn(lambda p, x, *rest: head(model(p, x), *rest) + decay(p), params, data, batch_size=4)
    if name in OF_ONE_EXAMPLE:
        expected = dense_ggn(model, lambda o, x, *rest: head(o, *rest), params, data, decay)
    else:
        expected = whole_ggn(model, lambda o, x, *rest: head(o, *rest), params, data, decay)
    assert_matrix(matrix, expected / 7 if name in SUMS else expected, params)


def test_a_predicted_variance_gets_its_fisher_information():
    (model, params), data = small_network(2), examples()

    def loss(p, x, y, t):
        mean, log_variance = model(p, x).unbind(1)
        return F.gaussian_nll_loss(mean, t[:, 0], log_variance.exp(), eps=1e-30)

    def information(o, *_):
        return (o[:, 0].square() / o[:, 1].detach().exp() / 2 + o[:, 1].square() / 4).sum()

    assert_matrix(ggn(loss, params, data), dense_ggn(model, information, params, data), params)


@pytest.mark.parametrize(
    "penalty",
    [
        lambda p: p["w1"].square().sum(),
        lambda p: sum(tensor.norm() for tensor in p.values()),
        lambda p: (p["w2"].T @ p["w2"] - torch.eye(4)).square().sum(),
        lambda p: F.mse_loss(p["w1"], torch.ones(4, 3)),
    ],
)
def test_terms_of_the_parameters_alone_keep_their_hessian(penalty):
    (model, params), (x, y, _) = small_network(), examples()
    matrix = ggn(lambda p, x, y: F.cross_entropy(model(p, x), y) + penalty(p), params, (x, y))
    expected = dense_ggn(model, lambda o, x, y: F.cross_entropy(o, y), params, (x, y), penalty)
    assert_matrix(matrix, expected, params)
    assert_close(flat(matrix.diagonal()), expected.diagonal())


def test_a_mark_that_only_a_late_example_reaches():
    def loss(w, x):
        return output(x @ w).square().sum() if x.sum() > 2 else F.mse_loss(x @ w, x[:, 0])

    with pytest.raises(CurvatureError, match=r"the marked outputs.*examples 0 and 1"):
        ggn(loss, torch.ones(2), torch.tensor([[1.0, 0.0], [2.0, 2.0]]), batch_size=1)


def test_the_loop_gives_the_same():
    (model, params), (x, y, _) = small_network(), examples()

    def loss(p, x, y):
        return F.cross_entropy(model(p, x + 0 * torch.rand(3, generator=torch.Generator())), y) + decay(p)

    with pytest.warns(fgrad.FgradWarning, match="plain loop"):
        assert_matrix(
            ggn(loss, params, (x, y)),
            dense_ggn(model, lambda o, x, y: F.cross_entropy(o, y), params, (x, y), decay),
            params,
        )


def test_a_hugging_face_loss_with_padding():
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=7, hidden_size=4, num_hidden_layers=1, num_attention_heads=2, intermediate_size=4
    )
    config.initializer_range = 0.5
    model = transformers.BertForMaskedLM(config).eval()
    ids, mask = torch.randint(7, (3, 4)), torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0], [1, 1, 1, 0]])
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    chosen = ["**.word_embeddings", "**.query.weight"]
    loss, params = functional(model, lambda forward, batch: forward(**batch).loss, chosen)
    logits, _ = functional(model, lambda forward, batch: forward(**batch).logits.flatten(0, 1), chosen)
    expected = whole_ggn(
        logits, lambda o, batch: F.cross_entropy(o, batch["labels"].flatten()), params, (batch,)
    )
    assert_matrix(ggn(loss, params, batch), expected, params)


REMAINDERS = {
    "small": lambda p, o, y, t: F.mse_loss(o, t) + 1e-4 * o.cosh().mean(),
    "in a late example": lambda p, o, y, t: F.mse_loss(o, t) + ((y == 2) * o.cosh().sum(1)).mean(),
    "in the target": lambda p, o, y, t: F.mse_loss(o, t) + F.kl_div(t.log(), o.exp(), reduction="batchmean"),
    "after the loss": lambda p, o, y, t: F.mse_loss(o, t, reduction="none").exp().mean(),
    "subtracted": lambda p, o, y, t: F.mse_loss(o, t) - 0.1 * F.cross_entropy(o, y),
    "no log-probabilities": lambda p, o, y, t: F.nll_loss(o.exp().neg(), y),
}


@pytest.mark.parametrize("name", REMAINDERS)
def test_what_a_standard_loss_leaves_over_is_not_ignored(name):
    (model, params), data = small_network(), examples(3)
    matrix = ggn(lambda p, x, y, t: REMAINDERS[name](p, model(p, x), y, t), params, data, batch_size=2)
    expected = dense_ggn(model, lambda o, x, y, t: REMAINDERS[name](None, o, y, t), params, data)
    assert_close(matrix.dense(), expected)


REFUSED = {
    "no standard loss": lambda p, o, y, t: (o.cosh() + (o @ p["w2"]).cosh()[:, :3]).mean(),
    "examples 0 and 1": lambda p, o, y, t: F.mse_loss(output(o), t) + 1e-4 * o.square().mean(),
    "does more with the result of cross_entropy": lambda p, o, y, t: F.cross_entropy(o, y) * decay(p),
    "no curvature": lambda p, o, y, t: F.l1_loss(o, t),
    "not convex": lambda p, o, y, t: output(o).cos().mean(),
    "computed from another": lambda p, o, y, t: output(output(o).exp()).square().mean(),
}


@pytest.mark.parametrize("message", REFUSED)
def test_any_other_remainder_is_an_error_that_offers_another_curvature(message):
    (model, params), data = small_network(), examples()

    def loss(p, x, y, t):
        return REFUSED[message](p, model(p, x), y, t)

    with pytest.raises(CurvatureError, match=message) as caught:
        ggn(loss, params, data, batch_size=2)
    assert 'curvature="' in str(caught.value)
    assert_close(fgrad.curvature.hessian(loss, params, data).dense(), dense_hessian(loss, params, data), 1e-9)


def test_bfloat16_hides_no_remainder_and_couples_no_outputs():
    w, x = torch.randn(4, 1500, dtype=torch.bfloat16), torch.randn(3, 4, dtype=torch.bfloat16)
    matrix = ggn(lambda w, x: (output(x @ w) - 1).square().sum(1).mean(), w, x)
    assert_close(matrix.diagonal(1)[:, 0], 2 * x.double().square().mean(0), 0.05)
    with pytest.raises(CurvatureError, match="Part of the loss"):
        ggn(
            lambda w, x: (
                F.mse_loss(output(x @ w), x @ w.detach())
                + 0.03 * (x @ w).square().mean()
                + 1e-3 * w.square().sum()
            ),
            w,
            x,
        )


def test_a_norm_at_zero_is_named():
    params = {"w": torch.ones(2), "b": torch.zeros(2)}
    with pytest.raises(FloatingPointError, match='"b" is all zero'):
        ggn(lambda p, x: F.mse_loss(x[0] * p["w"], p["b"]) + p["b"].norm() ** 2, params, torch.eye(2)).dense()


def test_a_penalty_that_couples_single_numbers():
    def loss(p, x):
        return F.mse_loss(p["a"] * x, x) + (p["a"] - p["b"]).square()

    params, data = {"a": torch.tensor(1.0), "b": torch.tensor(3.0)}, (torch.randn(3),)
    assert_matrix(ggn(loss, params, data), dense_hessian(loss, params, data), params)
