"""`likeness` and `most_like`, against cosines of the plain loop's gradients of the log-odds."""

import pytest
import torch
import torch.nn.functional as F

import fgrad
from fgrad.influence import ensemble, fit
from tests.dense_curvature import gradients
from tests.influence.language import tokenizer
from tests.influence.test_large import first, logits, loss, problem
from tests.truth import assert_close

pytestmark = pytest.mark.usefixtures("float64")


def log_odds(p, ids, labels):
    counted = labels.flatten() >= 0
    chances = logits(p, ids)[counted].softmax(1).gather(1, labels.flatten()[counted, None])
    return -chances.logit().sum()


def cosines(g, inverse):
    products = g @ inverse @ g.T
    return products / products.diagonal().sqrt() / products.diagonal().sqrt()[:, None]


@pytest.mark.parametrize("method", ["dot", "cos", "exact", "ekfac", "ekfac_cg", "cg"])
def test_likeness_is_a_cosine_in_the_inner_product_of_the_fit(method):
    params, data = problem(7, 2)
    fitted, g = fit(loss, params, data, method=method, damping=0.1), gradients(log_odds, params, data)
    matrix, identity = fgrad.curvature.ggn(loss, params, data), torch.eye(g.shape[1])
    inverse = identity
    if method in ("exact", "ekfac", "ekfac_cg"):
        inverse = ((matrix if method == "exact" else matrix.ekfac()).dense() + 0.1 * identity).inverse()
    want, like = cosines(g, inverse), fitted.likeness()
    assert_close(like.scores(data), want, 1e-7)
    assert_close(like.scores(first(data, 2), lambda *args: 3 * loss(*args)), want[:2], 1e-7)
    assert_close(sum(like.scores_by(first(data, 2)).values()), want[:2], 1e-7)
    assert_close(like.on(first(data, 3)).self_influence(), torch.ones(3), 1e-7)
    assert torch.equal(fitted.most_like(data, 2).indices, want.topk(2).indices)


def test_a_learnt_prediction_counts_as_much_as_one_that_cannot_be_learnt():
    """In float32, the chance of the first label rounds to 1."""
    w = torch.tensor([[60.0, 0.0], [0.0, 0.0]], dtype=torch.float32)
    ids, labels = torch.tensor([[0, 1]]), torch.tensor([[0, 0]])
    fitted = fit(lambda w, x, y: F.cross_entropy(w[x].mT, y), w, (ids, labels), method="dot")
    found = fitted.likeness().scores((ids.repeat(2, 1), torch.tensor([[0, -100], [-100, 0]])))
    assert_close(found, torch.full((2, 1), 0.5**0.5, dtype=torch.float32), 1e-5)


@pytest.mark.parametrize("options", [{}, {"by": "label"}, {"of": "query"}])
def test_likeness_splits_over_tokens(options):
    def next_token(p, ids):
        hidden = F.linear(F.embedding(ids, p["table"]).cumsum(1), p["mix"]).tanh()
        return F.cross_entropy(F.linear(hidden, p["table"])[:, :-1].flatten(0, 1), ids[:, 1:].flatten())

    params, ids = {"table": torch.randn(12, 3), "mix": torch.randn(3, 3)}, torch.randint(1, 12, (6, 5))
    like = fit(next_token, params, ids, method="ekfac").likeness()
    top = like.top_k(ids[:2], 3)
    found = like.scores_by_token(ids[:2], top, tokenizer(), **options)
    assert_close(torch.tensor([[part.sum() for part in row] for row in found.values]), top.values, 1e-6)


def test_an_ensemble_has_the_mean_likeness_and_none_can_be_stored(tmp_path):
    params, data = problem(5, 2)
    fits = [fit(loss, p, data, method="dot") for p in (params, problem(5, 2)[0])]
    like = ensemble(fits, [1.0, 3.0]).likeness()
    assert_close(
        like.scores(data), (fits[0].likeness().scores(data) + 3 * fits[1].likeness().scores(data)) / 4
    )
    with pytest.raises(TypeError, match="Save or index the fit"):
        like.save(tmp_path / "fit")
    with pytest.raises(TypeError, match="index the fit"):
        fgrad.influence.index(like, tmp_path / "index")


def test_a_text_without_labels_is_like_nothing():
    params, (ids, labels) = problem(5, 2)
    none = labels.where(torch.arange(5)[:, None] != 2, -100)
    scores = fit(loss, params, (ids, labels), method="ekfac").on((ids, none)).likeness().scores((ids, labels))
    assert scores.isfinite().all()
    assert scores.any(0).tolist() == [True, True, False, True, True]


def test_token_scores_are_of_an_example_as_its_batch_pads_it():
    def collate(rows):
        return torch.nn.utils.rnn.pad_sequence(rows, True, 1)

    rows, table = [torch.tensor([2, 3]), torch.tensor([4, 1, 5, 6])], torch.randn(12, 3)
    loader = torch.utils.data.DataLoader(rows, 2, collate_fn=collate)
    fitted = fit(lambda w, ids: F.embedding(ids, w).square().sum(), table, loader, method="dot")
    top = fitted.top_k(rows[1][None], 2)
    found = fitted.scores_by_token(rows[1][None], top, tokenizer())
    assert top.values.all()
    assert_close(torch.stack([part.sum() for part in found.values[0]]) + found.rest[0], top.values[0])
