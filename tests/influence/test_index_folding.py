"""Rows that come from the two sides of each layer's factors."""

import pytest
import torch
import torch.nn.functional as F

import fgrad
from fgrad._factors.convolution import Convolution, Geometry
from fgrad._factors.leaf import LeafGrads, TensorSpec
from fgrad._factors.terms import Dense, LowRank, Outer, Rows
from fgrad.curvature.basis import Basis
from fgrad.influence import fit, index
from fgrad.influence.indexing import planning
from fgrad.influence.indexing.folding import Fold
from tests.truth import assert_close

pytestmark = pytest.mark.usefixtures("float64")
SHAPE = (12, 5, 2)
TERMS = {
    "outer": lambda: Outer(SHAPE, torch.randn(3, 4, 12), torch.randn(3, 4, 10)),
    "rows": lambda: Rows(SHAPE, torch.randint(12, (3, 9)), torch.randn(3, 9, 10)),
    "dense": lambda: Dense.of(torch.randn(3, *SHAPE)),
    "low rank": lambda: LowRank(SHAPE, torch.randn(3, 2), torch.randn(2, *SHAPE)),
    "short convolution": lambda: convolution(3),
    "long convolution": lambda: convolution(30),
}


def convolution(length):
    images, grads = torch.randn(3, 1, 5, length), torch.randn(3, 1, 12, length - 1)
    return Convolution(SHAPE, images, grads, Geometry((1,), (0,), (1,), 1))


@pytest.mark.parametrize("is_rotated", [False, True])
@pytest.mark.parametrize("name", TERMS)
def test_each_term_is_folded_as_its_gradient_would_be(name, is_rotated):
    term, spec = TERMS[name](), TensorSpec(SHAPE, torch.float64, torch.empty(0).device)
    basis = Basis(spec, *(torch.linalg.qr(torch.randn(n, n))[0] for n in (12, 10) if is_rotated))
    bins, weights = [torch.arange(12) % 4, torch.arange(10) % 3], [torch.randn(12), torch.randn(10)]
    plan = {"bins": bins, "weights": weights, "scales": torch.rand(4, 3)}
    for power in 1, -1:
        left, right = (F.one_hot(b) * w[:, None] ** power for b, w in zip(bins, weights, strict=True))
        expected = left.T @ basis.enter(term.dense()).flatten(2) @ right * plan["scales"] ** power
        assert_close(Fold(basis, plan, power)(LeafGrads(spec, 3, [term])).dense(), expected, 1e-12)


def language(params, ids):
    """With a tied table, of which the texts use only a part."""
    hidden = F.embedding(ids[:, :-1], params["table"])
    hidden = hidden + F.linear(F.linear(hidden, params["up"], params["bias"]).tanh(), params["down"])
    return F.cross_entropy(F.linear(hidden, params["table"]).mT, ids[:, 1:], ignore_index=0)


def language_fit(method, size):
    shapes = {"table": (60, 24), "up": (48, 24), "bias": (48,), "down": (24, 48)}
    params = {name: torch.randn(shape) / 4 for name, shape in shapes.items()}
    return fit(language, params, torch.randint(50, (size, 6)), method=method, damping=1e-3, progress=False)


@pytest.mark.parametrize("method", ["dot", "cos", "ekfac"])
def test_an_index_of_texts_builds_no_gradient_and_finds_the_top(method, tmp_path, monkeypatch):
    fitted, queries = language_fit(method, 300), torch.randint(1, 60, (8, 6))
    monkeypatch.setattr(planning, "_PLAIN_CELLS", 2)
    with monkeypatch.context() as patch:
        patch.delattr(Outer, "dense")
        found = index(fitted, tmp_path, dim=1024)
    expected, top = fitted.scores(queries), found.top_k(queries, 5)
    assert_close(top.values, expected.gather(1, top.indices), 1e-9)
    assert (expected.topk(5).indices[:, :, None] == top.indices[:, None]).sum() >= 38
    ratios = found.self_influence() / fitted.self_influence()
    assert abs(ratios.mean() - 1) < 0.1
    assert ratios.std() < 0.2


@pytest.mark.parametrize("method", ["dot", "ekfac"])
def test_the_mean_over_seeds_is_the_score(method, tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "_LEAST_CELLS", 64)
    fitted, queries, count = language_fit(method, 20), torch.randint(1, 60, (4, 6)), 12
    expected = fitted.scores(queries)
    indexes = (index(fitted, tmp_path / str(seed), dim=128, seed=seed) for seed in range(count))
    errors = torch.stack([found.scores(queries) for found in indexes]) - expected
    assert errors.mean(0).square().mean() < 1.8 * errors.square().mean() / count
    assert abs((errors.mean(0) * expected).sum() / expected.square().sum()) < 0.15


def test_strong_directions_get_bins_of_their_own_and_none_is_empty():
    energy = torch.tensor([1.0, 90, 1, 1, 30, 1, 1, 1])
    assert planning._bins(energy, 4).tolist() == [2, 0, 2, 2, 1, 3, 3, 3]
    assert planning._bins(energy, 1).tolist() == [0] * 8


def test_leaves_that_are_empty_unused_scalar_or_in_half_precision(tmp_path):
    def loss(p, x):
        return (F.linear(x.to(p["w"]), p["w"]).float().tanh() * p["scale"] + p["empty"].sum()).square().mean()

    params = {"w": torch.randn(40, 40).bfloat16() / 8, "scale": torch.ones((), dtype=torch.float32)}
    params |= {"empty": torch.ones(0, 3).float(), "unused": torch.ones(40, 40).float()}
    x = torch.randn(20, 3, 40).float()
    with pytest.warns(fgrad.FgradWarning, match="unused"):  # noqa: PT031
        fitted = fit(loss, params, x, method="ekfac", curvature="empirical_fisher", progress=False)
        expected = fitted.top_k(x[:3], 2)
    top = index(fitted, tmp_path, dim=256).top_k(x[:3], 2)
    assert torch.equal(top.indices, expected.indices)
    assert_close(top.values, expected.values, 1e-2)


def test_queries_that_do_not_fit_whole_are_built_a_few_at_a_time(tmp_path, monkeypatch):
    found, queries = index(language_fit("ekfac", 20), tmp_path, dim=128), torch.randint(1, 60, (5, 6))
    expected = found.scores(queries)
    monkeypatch.setattr("fgrad.influence.queries._SLICE_BYTES", 2**17)
    assert_close(found.scores(queries), expected, 1e-9)
