"""K-FAC and EK-FAC against their definitions, and against kronfluence."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import fgrad
from fgrad import curvature
from fgrad.curvature import basis, kronecker
from fgrad.curvature.operators import matrix_of
from tests.dense_curvature import decay, small_network
from tests.truth import assert_close, functional

# The padded losses here are means over all tokens. The truth is that of each example alone.
pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore:.*neither the mean")]


def test_kfac_is_exact_for_a_linear_model_with_squared_error():
    def loss(w, x, y):
        return F.mse_loss(x @ w.T, y) + 0.3 * w.square().sum()

    matrix = curvature.ggn(loss, torch.randn(3, 4), (torch.randn(9, 4), torch.randn(9, 3)), batch_size=4)
    assert_close(matrix.kfac(None).dense(), matrix.dense())
    assert_close(matrix.ekfac(None).dense(), matrix.dense())


@pytest.mark.parametrize("band", [128, 3])
def test_kfac_of_a_convolution_is_the_product_of_its_two_moments(band, monkeypatch):
    monkeypatch.setattr(kronecker, "_BAND", band)
    w, x, t = torch.randn(3, 2, 2, 2), torch.randn(5, 2, 4, 4), torch.randn(5, 3, 2, 2)
    matrix = curvature.empirical_fisher(lambda w, x, t: (F.conv2d(x, w, stride=2) * t).sum(), w, (x, t))
    patches, slopes = F.unfold(x, 2, stride=2).mT.flatten(0, 1), t.flatten(2).mT.flatten(0, 1)
    assert_close(matrix.kfac().dense(), torch.kron(slopes.T @ slopes / 5, patches.T @ patches / 20))
    monkeypatch.setattr(basis, "MAX_SIDE", 3)
    diagonal = torch.diag(patches.square().mean(0))
    assert_close(matrix.kfac().dense(), torch.kron(slopes.T @ slopes / 5, diagonal))


def test_kfac_of_a_wide_layer_with_few_examples():
    def loss(w, x, y):
        return F.mse_loss(x @ w.T, y)

    matrix = curvature.ggn(loss, torch.randn(2, 60), (torch.randn(3, 60), torch.randn(3, 2)))
    blocks = matrix.kfac(None)
    assert_close(blocks.dense(), matrix.dense())
    assert_is_the_diagonal_in_its_basis(blocks, matrix.dense())


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(6, 4), nn.LayerNorm(4)
        self.mix, self.grouped = nn.Linear(4, 4), nn.Conv1d(4, 4, 1, groups=2, bias=False)
        self.bare, self.scale = nn.Parameter(torch.randn(2, 2)), nn.Parameter(torch.tensor(1.5))

    def forward(self, ids):
        h = self.mix(self.norm(self.table(ids))).tanh() * self.bare.flatten().exp()
        return self.scale * self.grouped(h.mT).mT @ self.table.weight.T


def padded(sequences):
    return pad_sequence(sequences, True), pad_sequence([s.flip(0) for s in sequences], True, -100)


@pytest.fixture
def mixed(float64):
    loss, params = functional(Mixed(), lambda forward, ids, y: F.cross_entropy(forward(ids).mT, y))
    sequences = [torch.randint(6, (length,)) for length in (2, 5, 1, 3, 4, 2, 9)]
    return lambda size: curvature.ggn(loss, params, DataLoader(sequences, size, collate_fn=padded))


def test_every_leaf_gets_a_block_and_the_repr_says_which(mixed):
    lines = [line.split(maxsplit=1) for line in repr(mixed(3).ekfac()).splitlines()[2:]]
    assert {name: rest.rpartition("  ")[2] for name, rest in lines} == {
        "bare": "Kronecker, 2 x 2",
        "grouped.weight": "Kronecker, 4 x 2",
        "mix.bias": "full",
        "mix.weight": "Kronecker, 4 x 4",
        "norm.bias": "full",
        "norm.weight": "full",
        "scale": "diagonal",
        "table.weight": "Kronecker, 6 diagonal x 4",
    }


def assert_is_the_diagonal_in_its_basis(blocks, dense):
    turned = matrix_of(blocks).leave(torch.eye(len(dense)))
    assert_close(turned @ turned.T, torch.eye(len(dense)))
    assert_close(blocks.dense(), turned.T * (turned @ dense @ turned.T).diagonal() @ turned)


@pytest.mark.parametrize("max_side", [3, 4096])
def test_ekfac_holds_the_true_diagonal_in_its_basis(mixed, max_side, monkeypatch):
    monkeypatch.setattr(basis, "MAX_SIDE", max_side)
    matrix = mixed(7)
    assert_is_the_diagonal_in_its_basis(matrix.ekfac(None), matrix.dense())


@pytest.mark.parametrize("kind", ["ggn", "empirical_fisher"])
@pytest.mark.parametrize("penalty", [decay, lambda p: p["w1"].norm()])
def test_ekfac_includes_penalties(kind, penalty):
    model, params = small_network()
    data = torch.randn(9, 3), torch.randint(3, (9,))
    matrix = getattr(curvature, kind)(
        lambda p, x, y: F.cross_entropy(model(p, x), y) + penalty(p), params, data
    )
    blocks = matrix.ekfac(None)
    assert_is_the_diagonal_in_its_basis(blocks, matrix.dense())
    assert_close(fgrad.tree.add(blocks(x := blocks.solve(params, 1.0)), x), params)


@pytest.mark.parametrize("form", ["kfac", "ekfac"])
def test_neither_batches_nor_their_padding_change_the_sampled_blocks(mixed, form):
    first, second = (getattr(mixed(size), form)().dense() for size in (3, 7))
    assert_close(second, first, 1e-7)


@pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::UserWarning:torch", "ignore::DeprecationWarning"
)
@pytest.mark.slow
def test_scores_agree_with_kronfluence(tmp_path):
    kronfluence = pytest.importorskip("kronfluence")

    class Classify(kronfluence.Task):
        def compute_train_loss(self, batch, model, sample=False):
            return F.cross_entropy(model(batch[0]), batch[1], reduction="sum")

        def compute_measurement(self, batch, model):
            return self.compute_train_loss(batch, model)

    layers = nn.Conv2d(2, 3, 2, bias=False), nn.Linear(12, 5, bias=False), nn.Linear(5, 4, bias=False)
    model = nn.Sequential(layers[0], nn.Tanh(), nn.Flatten(), layers[1], nn.Tanh(), layers[2])
    data, queries = (
        torch.utils.data.TensorDataset(torch.randn(n, 2, 3, 3), torch.randint(4, (n,))) for n in (40, 3)
    )
    loss, params = functional(model, lambda forward, x, y: F.cross_entropy(forward(x), y))
    fitted = fgrad.influence.fit(
        loss, params, data, method="ekfac", curvature="empirical_fisher", damping=1e-3
    )

    def in_float64(kind, **settings):
        return kind(**{name: torch.float64 for name in vars(kind()) if name.endswith("_dtype")} | settings)

    task = Classify()
    peer = kronfluence.Analyzer(
        "test",
        kronfluence.prepare_model(model, task),
        task,
        True,
        output_dir=str(tmp_path),
        disable_tqdm=True,
    )
    peer.fit_all_factors(
        "ekfac",
        data,
        16,
        factor_args=in_float64(kronfluence.FactorArguments, use_empirical_fisher=True, amp_dtype=None),
    )
    settings = in_float64(kronfluence.ScoreArguments, damping_factor=1e-3, amp_dtype=None)
    peer.compute_pairwise_scores("scores", "ekfac", queries, data, 3, 16, score_args=settings)
    assert_close(fitted.scores(queries), peer.load_pairwise_scores("scores")["all_modules"] / 40, 1e-7)


def test_blocks_are_solved_like_any_curvature():
    matrix = curvature.empirical_fisher(lambda w, x: (x @ w).sum(), torch.ones(3), torch.randn(2, 3))
    v = torch.randn(4, 3)
    direct, iterated = matrix.ekfac().solve(v, 0.5), matrix.solve(v, 0.5)
    assert_close(direct, iterated.value, 1e-7)
    with pytest.raises(curvature.NotPositiveError):
        matrix.ekfac().solve(v)


def test_a_few_outliers_count_wherever_they_stand():
    def loss(w, x):
        return F.mse_loss((x[..., :3] @ w).tanh(), x[..., 3:])

    w, x = torch.randn(3, 1).float() / 100, torch.randn(1100, 16, 4).float()
    x[:2] *= 30
    first, *others = (
        fgrad.influence.fit(loss, w, x.roll(shift, 0), method="ekfac", curvature="empirical_fisher")
        .self_influence()
        .roll(-shift)
        for shift in (0, 400, 1098)
    )
    for other in others:
        torch.testing.assert_close(other, first, rtol=1e-3, atol=0)
