"""Scores split over the tokens of training examples and of queries."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import fgrad
from fgrad.influence import ensemble, fit, from_trainer
from fgrad.influence.methods import METHODS
from fgrad.influence.texts import pieces
from tests.influence import language
from tests.influence.language import WORDS, trainer_for
from tests.truth import assert_close

pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("float64")

TOKENIZER = language.tokenizer()
T = 5


def tiny(params, ids, widened=False):
    """Tied, with as many features as positions. `widened` gives each position its own parameters."""
    if not widened:
        hidden = F.embedding(ids[:, :-1], params["table"]) + params["places"]
        hidden = F.layer_norm(hidden.cumsum(1), (T,), params["scale"])
        hidden = F.linear(hidden, params["w"].T, params["b"]).tanh_()
        logits = hidden @ params["table"].T
    else:
        hidden = (params["table"][range(T), ids[0, :-1]] + params["places"][range(T), range(T)])[None]
        hidden = F.layer_norm(hidden.cumsum(1), (T,)) * params["scale"]
        hidden = (torch.einsum("bti,tio->bto", hidden, params["w"]) + params["b"]).tanh()
        logits = torch.einsum("bti,tvi->btv", hidden, params["table"])
    return F.cross_entropy(logits[:, 2:].mT, ids[:, 3:], reduction="none")  # after a prompt of three


def loss(params, ids):
    return tiny(params, ids).mean()


def problem():
    shapes = {"table": (12, T), "places": (T, T), "scale": (T,), "w": (T, T), "b": (T,)}
    return {name: torch.randn(shape) for name, shape in shapes.items()}, torch.randint(1, 12, (8, T + 1))


def parts_of(params, ids, by):
    """(T + 1, P): each token's part of the gradient, by plain autograd."""
    if by == "label":
        found = torch.func.jacrev(lambda p: tiny(p, ids[None])[0] / 3)(params)
    else:
        wide = {name: p.expand(T, *p.shape).clone() for name, p in params.items()}
        found = torch.func.grad(lambda p: tiny(p, ids[None], True).mean())(wide)
    rows = torch.cat([found[name].flatten(1) for name in sorted(params)], 1)
    return F.pad(rows, (0, 0, 3, 0) if by == "label" else (0, 0, 0, 1))


@pytest.mark.parametrize("by", ["input", "label"])
@pytest.mark.parametrize("method", ["exact", "cos"])
def test_each_token_has_the_share_of_its_own_parameters_or_label(method, by):
    params, ids = problem()
    fitted = fit(loss, params, ids[:6], method=method, damping=0.5)
    top = fitted.top_k(ids[6:], 2)
    matrix = fgrad.curvature.ggn(loss, params, ids[:6]).dense()
    inverse = torch.linalg.inv(matrix + 0.5 * torch.eye(len(matrix))) / 6
    sides = [fitted.scores_by_token(ids[6:], top, TOKENIZER, of=of, by=by) for of in ("query", "example")]
    for q, j in (0, 0), (1, 0), (1, 1):
        texts = ids[6 + q], ids[top.indices[q, j]]
        query, example = (parts_of(params, text, by) for text in texts)
        if method == "exact":
            pairs = query @ inverse @ example.T
        else:
            pairs = query @ example.T / (query.sum(0).norm() * example.sum(0).norm())
        for found, text, axis in zip(sides, texts, (1, 0), strict=True):
            assert [token.strip() for token in found.tokens[q][j]] == [WORDS[n] for n in text]
            assert_close(found.values[q][j], pairs.sum(axis))
            assert_close(found.scores, top.values)


@pytest.mark.parametrize("method", [name for name in METHODS if name != "lissa"])  # it is slow, and as "cg"
def test_every_method_leaves_no_rest(method):
    params, ids = problem()
    fitted = fit(loss, params, ids[:4], method=method, damping=300.0, within={"w": 0})
    for of in ("example", "query"):
        found = fitted.scores_by_token(ids[:1], [3, 1], TOKENIZER, of=of)
        assert_close(found.scores, fitted.scores(ids[:1])[:, [3, 1]], 1e-5)
        assert_close(found.rest, 0 * found.rest, 1e-5, float(found.scores.abs().max()))


def test_samplers_ensembles_and_reductions():
    params, ids = problem()
    sampler = WeightedRandomSampler([0, 3, 1, 1, 1, 1, 1, 2], 8)
    data = DataLoader(TensorDataset(ids), 4, sampler=sampler)
    fitted = ensemble([fit(loss, p, data, method="dot") for p in (params, problem()[0])], [1.0, 0.5])
    found = fitted.scores_by_token(ids[:2], [0, 1, 7], TOKENIZER, reduction="mean")
    assert_close(found.scores, fitted.scores(ids[:2], reduction="mean")[:, [0, 1, 7]])
    assert_close(torch.stack([values.sum() for values in found.values[0]]), found.scores[0])


def words(ids):
    return [WORDS[n] for n in ids]


@pytest.mark.parametrize(
    ("task", "options"), [("causal", {}), ("lora", {"label_smoothing_factor": 0.1})], ids=["causal", "lora"]
)
def test_prompts_have_shares_by_input_and_none_by_label(task, options, tmp_path):
    trainer = trainer_for(task, tmp_path, **options)
    for row in trainer.train_dataset:
        row["labels"] = [-100] * 3 + row["labels"][3:]
    fitted, queries = fit(*from_trainer(trainer), method="dot"), trainer.eval_dataset
    top = fitted.top_k(queries, 1)
    inputs, labels = (fitted.scores_by_token(queries, top, TOKENIZER, by=by) for by in ("input", "label"))
    for q, (index,) in enumerate(top.indices.tolist()):
        row = trainer.train_dataset[index]
        assert "".join(inputs.tokens[q][0]) == " ".join(words(row["input_ids"]))
        assert inputs.values[q][0][:-1].all()
        predictions = fitted.token_scores(queries, [row])[q, 0]
        assert_close(labels.values[q][0], F.pad(predictions, (1, 0))[: len(row["labels"])])
        assert_close(inputs.values[q][0].sum(), top.values[q, 0])
    asked = fitted.scores_by_token(queries, top, TOKENIZER, of="query")
    assert [len(row[0]) for row in asked.tokens] == [len(query["input_ids"]) for query in queries]


def test_a_decoder_is_told_from_an_encoder_of_the_same_length(tmp_path):
    row = {"input_ids": [1, 4, 3, 5], "labels": [6, 7, 8, 9]}
    trainer = trainer_for("seq2seq", tmp_path)
    trainer.train_dataset[0] = row

    def split(trainable, by="input"):
        fitted = fit(*from_trainer(trainer, trainable), method="dot")
        found = fitted.scores_by_token([row], [0], TOKENIZER, by=by)
        assert_close(found.values[0][0].sum(), found.scores[0, 0])
        return [token.strip() for token in found.tokens[0][0]], found.values[0][0].ne(0).tolist()

    assert split("**.encoder_attn.v_proj") == (words([1, 4, 3, 5, 2, 6, 7, 8]), [True] * 4 + [False] * 4)
    assert split("**.encoder_attn.q_proj")[1] == [False] * 4 + [True] * 4
    assert split(None, "label") == (words([1, 4, 3, 5, 2, 6, 7, 8, 9]), [False] * 5 + [True] * 4)


def test_what_follows_the_pooling_is_the_rest(tmp_path):
    trainer = trainer_for("classes", tmp_path)
    fitted, queries = fit(*from_trainer(trainer), method="dot"), trainer.eval_dataset
    pooled = fitted.scores_by(queries, {"pooled": ["bert.pooler", "classifier"]})["pooled"]
    assert_close(fitted.scores_by_token(queries, range(6), TOKENIZER).rest, pooled)
    with pytest.raises(ValueError, match="a label for each token"):
        fitted.scores_by_token(queries, [0], TOKENIZER, by="label")
    with pytest.raises(ValueError, match="nothing to split"):
        fit(*from_trainer(trainer, "classifier"), method="dot").scores_by_token(queries, [0], TOKENIZER)


def test_reordered_rows_are_given_to_no_token():
    def routed(params, ids):
        hidden, order = params["table"][ids].flatten(0, 1), ids.flatten().argsort()
        return (hidden.index_add(0, order, hidden[order] @ params["w"]) @ params["b"]).square().mean()

    params, ids = problem()
    fitted = fit(
        routed, {name: params[name] for name in ("table", "w")} | {"b": params["w"]}, ids, method="dot"
    )
    found = fitted.scores_by_token(ids[:1], [1], TOKENIZER)
    assert_close(found.rest, fitted.scores_by(ids[:1])["w"][:, [1]])


def test_a_masked_token_has_its_own_label():
    model = nn.Sequential(nn.Embedding(12, 4), nn.Linear(4, 12))
    apply, params, _ = fgrad.nn.make_functional(model)
    data = torch.tensor([[1, 11, 3, 11]]), torch.tensor([[-100, 2, -100, 4]])
    fitted = fit(lambda p, x, y: F.cross_entropy(apply(p, x).mT, y), params, data, method="dot")
    found = fitted.scores_by_token(data, [0], TOKENIZER, by="label")
    assert found.values[0][0].ne(0).tolist() == [False, True, False, True]


def test_labels_are_found_behind_a_tuned_prompt():
    def prompted(prompt, ids):
        logits = torch.cat([prompt, F.embedding(ids[0], table)]).cumsum(0)
        return F.cross_entropy(logits[:-1], F.pad(ids[0], (1, 0), value=-100), reduction="sum")

    table, prompt, ids = torch.randn(12, 12), torch.randn(2, 12), torch.tensor([[4, 2, 7]])
    found = fit(prompted, prompt, ids, method="dot").scores_by_token(ids, [0], TOKENIZER, by="label")
    slopes = torch.cat([prompt, table[ids[0]]]).cumsum(0)[1:-1].softmax(1) - F.one_hot(ids[0], 12)
    assert_close(found.values[0][0], 2 * slopes @ slopes.sum(0))


def test_it_shows_itself():
    params, ids = problem()
    ids[:, 0] = WORDS.index("<b>")
    found = fit(loss, params, ids, method="dot").scores_by_token(ids, [0, 1, 2], TOKENIZER)
    assert len(repr(found).splitlines()) <= 41
    assert repr(found[7]).startswith("query 7: <b>")
    page = found[0]._repr_html_()
    assert page.count("<span") == 3 * T
    assert page.count(">&lt;b&gt;</span>") == 3
    frame = found.to_pandas()
    assert_close(torch.tensor(frame.groupby(["query", "rank"]).score.sum().tolist()), found.scores.flatten())
    pytest.importorskip("matplotlib")
    assert len(fgrad.plot.tokens(found.tokens[0], found.values[0]).axes[0].texts) == 3 * (T + 1)


def test_a_character_of_several_tokens_is_whole():
    class Bytes:
        def decode(self, ids):
            return bytes(ids).decode(errors="replace").lstrip()

    assert pieces(list("a €b".encode()), Bytes()) == ["a", " ", "", "", "€", "b"]


@pytest.mark.parametrize(
    ("message", "top", "options"),
    [
        ("from 0 to 7", [8], {}),
        ("from 0 to 7", [0.5], {}),
        ("top has 3 rows", [[0]] * 3, {}),
        ("of must be", [0], {"by": "prompt"}),
        ("no one text", [0], {"of": "query", "reduction": "sum"}),
    ],
)
def test_bad_arguments(message, top, options):
    params, ids = problem()
    with pytest.raises(ValueError, match=message):
        fit(loss, params, ids, method="dot").scores_by_token(ids[:2], top, TOKENIZER, **options)
