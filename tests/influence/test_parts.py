"""Questions about parts: of the parameters, of the queries, of the data and of an example."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import fgrad
from fgrad.influence import fit
from tests.dense_curvature import dense_ggn, gradients
from tests.truth import assert_close, flat, functional

pytestmark = pytest.mark.usefixtures("float64")


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.conv, self.head = nn.Embedding(5, 2), nn.Conv1d(2, 3, 2), nn.Linear(3, 4)

    def forward(self, ids):
        return self.head(self.conv(F.pad(self.table(ids).mT, (1, 0))).mT.tanh()).mT


class Task:
    def __init__(self):
        self.model = Tagger()
        self.loss, self.params = functional(
            self.model, lambda forward, ids, y: F.cross_entropy(forward(ids), y)
        )
        self.data, self.queries = ((torch.randint(5, (n, 2)), torch.randint(4, (n, 2))) for n in (9, 3))
        self.g, self.q = (gradients(self.loss, self.params, batch) for batch in (self.data, self.queries))

    def fit(self, method="exact", **options):
        return fit(self.loss, self.params, self.data, method=method, damping=0.1, batch_size=5, **options)

    def ggn(self):
        logits, _ = functional(self.model, lambda forward, ids, y: forward(ids))
        return dense_ggn(logits, lambda o, ids, y: F.cross_entropy(o, y), self.params, self.data)

    def mask(self, indices, others):
        masks = {name: torch.full(t.shape, others and name not in indices) for name, t in self.params.items()}
        for name, index in indices.items():
            masks[name][index] = True
        return flat(masks)


@pytest.fixture
def task(float64):
    return Task()


PARTS = [
    {"head.weight": np.s_[1:3], "head.bias": [0, 3]},
    {"head.weight": np.s_[:, [2, 0]], "table.weight": torch.tensor([4, 1])},
    {"conv.weight": np.s_[1:], "table.weight": np.s_[1:4, 1]},
    {"conv.weight": np.s_[:, 0], "head.weight": torch.eye(4, 3, dtype=torch.bool)},
    {"table.weight": ([0, 3], [0, 1])},
]


@pytest.mark.parametrize(("indices", "method"), [*((part, "exact") for part in PARTS), (PARTS[3], "cg")])
def test_within_inverts_the_curvature_of_those_entries_alone(task, indices, method):
    kept = task.mask(indices, others=True)
    damped = task.ggn()[kept][:, kept] + 0.1 * torch.eye(int(kept.sum()))
    expected = task.q[:, kept] @ torch.linalg.solve(damped, task.g[:, kept].T) / 9
    assert_close(task.fit(method, within=indices).scores(task.queries), expected, 1e-7)


@pytest.mark.parametrize("method", ["dot", "cos", "ekfac", "trak", "projected"])
def test_splits_add_up(task, method):
    settings = {"method": "trak", "dim": 8} if method == "projected" else {"method": method}
    found = task.fit(**settings, within={"conv.weight": np.s_[:2]})
    whole, by_leaf = found.scores(task.queries), found.scores_by(task.queries)
    assert set(by_leaf) == set(task.params)
    assert_close(sum(by_leaf.values()), whole)
    groups = {f"row {n}": {"conv.weight": n} for n in range(3)} | {"rest": ~fgrad.tree.select("conv.weight")}
    parts = found.scores_by(task.queries, groups)
    assert not parts["row 2"].any()
    assert_close(parts["row 0"] + parts["row 1"], by_leaf["conv.weight"])
    assert_close(sum(parts.values()), whole)


def test_groups_take_one_pass(task):
    class Counted(torch.utils.data.TensorDataset):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    data = Counted(*task.data)
    fitted = fit(task.loss, task.params, data, method="dot")
    fitted.scores(task.queries)  # the first pass also checks the dataset
    data.reads = 0
    parts = fitted.scores_by(task.queries, dict(enumerate(PARTS)))
    assert data.reads == 9
    for number, indices in enumerate(PARTS):
        assert_close(parts[number], task.q * task.mask(indices, others=False) @ task.g.T)


def test_summed_queries_and_removed_groups(task):
    found = task.fit()
    scores = found.scores(task.queries)
    assert_close(found.scores(task.queries, reduction="sum"), scores.sum(0, keepdim=True))
    assert_close(found.top_k(task.queries, 2, reduction="mean").values[0], scores.mean(0).topk(2).values)
    effects = found.group_effect(task.queries, [[8, 0], torch.arange(9) > 4, np.array([3]), []])
    expected = [scores[:, [0, 8]].sum(1), scores[:, 5:].sum(1), scores[:, 3], torch.zeros(3)]
    assert_close(effects, torch.stack(expected, 1))
    assert_close(found.on(tuple(part[[7, 2]] for part in task.data)).scores(task.queries), scores[:, [7, 2]])


@pytest.mark.parametrize("method", ["dot", "cos", "ekfac"])
@pytest.mark.filterwarnings("ignore:.*neither the mean")
def test_token_scores_add_up_on_ragged_batches(task, method):
    def padded(pairs):
        ids, labels = zip(*pairs, strict=True)
        return pad_sequence(ids, True), pad_sequence(labels, True, -100)

    pairs = [(torch.randint(5, (n,)), torch.randint(4, (n,))) for n in (2, 1, 4)]
    loader = DataLoader(pairs, 2, collate_fn=padded)
    found = fit(task.loss, task.params, loader, method=method)
    tokens = found.token_scores(task.queries, loader)
    assert (tokens != 0).sum(2).tolist() == [[2, 1, 4]] * 3
    assert_close(tokens.sum(2), found.scores(task.queries))


def test_a_token_score_is_the_score_of_that_tokens_loss(task):
    second, _ = functional(
        task.model, lambda forward, ids, y: F.cross_entropy(forward(ids)[..., 1], y[:, 1]) / 2
    )
    expected = task.q @ gradients(second, task.params, task.data).T
    assert_close(task.fit("dot").token_scores(task.queries, task.data)[..., 1], expected)


def test_token_scores_of_masked_predictions_and_of_a_loss_with_more_in_it():
    def loss(w, x, y):
        return F.cross_entropy((x @ w)[y > 0], y[y > 0])

    w, data = torch.randn(2, 3), (torch.randn(2, 3, 2), torch.tensor([[1, 0, 0], [2, 1, 0]]))
    found = fit(loss, w, data, method="dot")
    tokens = found.token_scores(data, data)
    assert tokens.shape == (2, 2, 2)
    assert_close(tokens.sum(2), found.scores(data))

    def more(w, x, y):
        return loss(w, x, y) + (x @ w).square().mean()

    same = data[0], torch.tensor([[1, 0, 0], [0, 2, 0]])  # so that no divisor differs from its mean
    found = fit(more, w, same, method="dot")
    assert_close(found.token_scores(same, same).sum(2), found.scores(same))


@pytest.mark.parametrize("rows", [[3], [3, 3]])
def test_token_scores_of_one_example_drop_nothing_but_weight_decay(rows):
    def loss(p, ids, z=0.0, decay=0.1):
        logits = F.linear(F.embedding(ids[:, :-1], p["table"]), p["head"])
        more = z * logits.logsumexp(-1).square().mean() + decay * p["head"].square().sum()
        return F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()) + more

    params, ids = {"table": torch.randn(7, 4), "head": torch.randn(7, 4)}, torch.randint(7, (4, 5))
    plain = gradients(lambda p, ids: loss(p, ids, decay=0), params, (ids[rows],))
    found = fit(loss, params, ids, method="dot").token_scores(ids, ids[rows])
    assert_close(found.sum(2), gradients(loss, params, (ids,)) @ plain.T)
    with_z = functools.partial(loss, z=0.1)
    plain = gradients(functools.partial(with_z, decay=0), params, (ids[rows],))
    found = fit(with_z, params, ids, method="dot").token_scores(ids, ids[rows])
    assert_close(found.sum(2), gradients(with_z, params, (ids,)) @ plain.T)


def test_bad_parts(task):
    with pytest.raises(ValueError, match="dtype bool"):
        task.fit("dot").group_effect(task.queries, [[0, 1, 1, 0, 0, 0, 0, 0, 0]])
    with pytest.raises(IndexError, match=r'"head.bias", which has shape \(4,\), does not fit'):
        task.fit(within={"head": np.s_[:, 0]})
    with pytest.raises(IndexError, match="selects nothing"):
        task.fit(within={"head.bias": np.s_[9:]})
    found = task.fit("dot")
    with pytest.raises(fgrad.tree.SelectionError, match='Did you mean "head'):
        found.scores_by(task.queries, {"last": "haed"})
    with pytest.raises(ValueError, match=r"pass \[group\]"):
        found.group_effect(task.queries, [1, 2])
    with pytest.raises(ValueError, match="from 0 to 8"):
        found.group_effect(task.queries, [[9]])
    with pytest.raises(ValueError, match="reduction must be"):
        found.scores(task.queries, reduction="max")
