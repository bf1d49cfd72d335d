"""Features and gradients of extreme scales."""

import pytest
import torch
import torch.nn.functional as F

import fgrad
from fgrad.influence import fit
from tests.truth import assert_close

SCALES = torch.tensor([1000, 1, 0.1, 10], dtype=torch.float64)
LOSSES = {
    "least squares": lambda w, x, y: (x @ w.view(4, 2) - F.one_hot(y, 2)).square().mean(),
    "softmax": lambda w, x, y: F.cross_entropy(x @ w.view(4, 2), y),  # singular
}


def newton(f, w, steps):
    scales = SCALES.repeat_interleave(2)
    for _ in range(steps):
        hessian = torch.autograd.functional.hessian(f, w) / scales / scales[:, None]
        w = w - hessian.pinverse(1e-10) @ (torch.autograd.functional.jacobian(f, w) / scales) / scales
    return w


def problem(loss):
    z = torch.randn(200, 4, dtype=torch.float64)
    x, y = z * SCALES, (z.sum(1) + 3 * torch.randn(200) > 0).long()
    return x, y, newton(lambda v: loss(v, x, y), torch.zeros(8, dtype=torch.float64), 6)


@pytest.mark.parametrize("name", LOSSES)
def test_automatic_damping_leaves_unscaled_features_their_effect(name):
    x, y, w = problem(loss := LOSSES[name])
    rests = [torch.arange(200) != i for i in range(1, 7)]
    moved = [newton(lambda v, rest=rest: loss(v, x[rest], y[rest]), w, 2) for rest in rests]
    want = torch.stack([loss(v, x[:1], y[:1]) - loss(w, x[:1], y[:1]) for v in moved])
    x, w = x.float(), w.float()
    for options in {"method": "exact"}, {"method": "cg"}, {"curvature": "hessian"}:
        assert_close(fit(loss, w, (x, y), **options).scores((x[:1], y[:1]))[0, 1:7], want, 0.1)


def test_ekfac_tells_unscaled_features_apart_in_float32():
    x, y, w = problem(LOSSES["least squares"])

    def scores(dtype, method):
        data = x.to(dtype), y
        return fit(LOSSES["least squares"], w.to(dtype), data, method=method).self_influence()

    assert_close(scores(torch.float32, "ekfac"), scores(torch.float64, "exact"), 0.3)


def test_damping_stays_where_only_the_large_features_have_converged():
    x, y, _ = problem(loss := LOSSES["least squares"])
    w = torch.zeros(4, 2, dtype=torch.float64)
    w[[0, 3]] = torch.linalg.lstsq(x[:, [0, 3]], F.one_hot(y, 2).double()).solution
    assert fit(loss, w.flatten(), (x, y)).damping > 0.9


@pytest.mark.parametrize("margin", [40, 60, 90])
def test_cos_of_confident_examples(margin, tmp_path):
    def loss(p, x, y):
        return F.softplus(-F.linear(x, p["w"], p["b"])[:, 0] * y).mean()

    x, y = torch.randn(6, 3), torch.ones(6)
    x[:, 0], y[1] = torch.tensor([1, 1, 0.9, 0.01, 1, 0.5]), 0
    params = {"w": torch.tensor([[float(margin), 0, 0]]), "b": torch.zeros(1)}
    units = F.normalize(F.pad(x, (0, 1), value=1.0), dim=1) * y[:, None]
    fitted = fit(loss, params, (x, y), method="cos")
    assert_close(fitted.scores((x, y)), units @ units.T, 1e-4)
    assert_close(fitted.self_influence(), y, 1e-4)
    index = fgrad.influence.index(fitted, tmp_path / "index")
    assert_close(index.scores((x, y)), units @ units.T, 1e-2)
