"""Operators, solvers and eigenpairs against dense matrices."""

import contextlib

import numpy as np
import pytest
import scipy.sparse.linalg
import torch
import torch.nn.functional as F
from torch import nn

import fgrad
from fgrad import curvature
from tests.dense_curvature import decay, dense_fisher, dense_ggn, dense_hessian, small_network
from tests.truth import assert_close, flat, functional

pytestmark = pytest.mark.usefixtures("float64")
KINDS = ["ggn", "hessian", "empirical_fisher"]


class Task:
    def __init__(self):
        self.model, self.params = small_network()
        self.data = torch.randn(11, 3), torch.randint(3, (11,))

    def loss(self, params, x, y):
        return F.cross_entropy(self.model(params, x), y) + decay(params)

    def matrix(self, kind, **options):
        return getattr(curvature, kind)(self.loss, self.params, self.data, **options)

    def dense(self, kind):
        if kind == "ggn":
            return dense_ggn(self.model, lambda o, x, y: F.cross_entropy(o, y), self.params, self.data, decay)
        return (dense_hessian if kind == "hessian" else dense_fisher)(self.loss, self.params, self.data)

    def stack(self, count):
        return {name: torch.randn(count, *tensor.shape) for name, tensor in self.params.items()}


@pytest.fixture
def task(float64):
    return Task()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("batch_size", [5, None])  # 5 leaves a batch of one
def test_products_diagonal_and_dense_form(task, kind, batch_size):
    matrix, expected, v = task.matrix(kind, batch_size=batch_size), task.dense(kind), task.stack(3)
    assert_close(matrix.dense(), expected)
    assert_close(flat(matrix(v), 1), flat(v, 1) @ expected)
    assert_close(flat(matrix(task.params)), expected @ flat(task.params))
    assert_close(flat(matrix.diagonal()), expected.diagonal())


@pytest.mark.parametrize("kind", ["ggn", "hessian"])
def test_a_sampled_diagonal_is_unbiased(kind):
    size = 3000 if kind == "ggn" else 1  # its draws are by example
    x, y = torch.randn(1, 2).expand(size, 2), torch.zeros(size, dtype=torch.long)
    matrix = getattr(curvature, kind)(lambda w, x, y: F.cross_entropy(x @ w, y), torch.randn(2, 4), (x, y))
    assert_close(matrix.diagonal(samples=2 if kind == "ggn" else 3000), matrix.diagonal(), 0.1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("method", ["cg", "lissa"])
def test_solvers_report_their_true_residual(task, kind, method):
    matrix, v = task.matrix(kind, batch_size=6), task.stack(3)
    v = {
        name: stack * torch.tensor([1, 0, 1e-200]).reshape(3, *[1] * (stack.ndim - 1))
        for name, stack in v.items()
    }
    damped = task.dense(kind) + 5 * torch.eye(28)
    found = matrix.solve(v, 5.0, method=method)
    expected = torch.linalg.solve(damped, flat(v, 1).T).T
    assert found.converged
    for row in (0, 2):
        assert_close(flat(found.value, 1)[row], expected[row], 1e-7)
    assert not flat(found.value, 1)[1].any()

    with pytest.warns(fgrad.FgradWarning, match=f"{method} did not converge: after 2 iterations"):
        short = matrix.solve(v, 5.0, method=method, iterations=2)
    b = flat(v, 1)[0]
    assert not short.converged
    assert_close(short.residual[0], (b - damped @ flat(short.value, 1)[0]).norm() / b.norm())


def test_lissa_survives_one_batch_with_far_more_curvature():
    x = torch.cat([torch.randn(16, 2), 30 * torch.randn(2, 2)])
    matrix = curvature.hessian(lambda w, x: (x @ w).square().sum() / 2, torch.ones(2), x, batch_size=2)
    found = matrix.solve(torch.ones(2), 1.0, method="lissa", tolerance=1e-4)
    assert_close(found.value, torch.linalg.solve(x.T @ x / 18 + torch.eye(2), torch.ones(2)), 1e-3)


def test_ekfac_shortens_conjugate_gradients():
    x = torch.randn(200, 12) * torch.logspace(-2, 1, 12)
    matrix = curvature.ggn(lambda w, x: F.mse_loss(x @ w, x[:, :3]), torch.ones(12, 3), x)
    v = torch.randn(12, 3)
    plain, helped = (matrix.solve(v, 1e-4, preconditioner=p) for p in (None, matrix.ekfac(None)))
    assert_close(helped.value, plain.value, 1e-6)
    assert helped.iterations <= 2 < 12 <= plain.iterations


def test_a_matrix_that_is_not_positive_is_refused():
    matrix = curvature.hessian(lambda w, x: -(x @ w).square().sum(), torch.ones(2), torch.eye(2))
    with pytest.raises(ValueError, match="not positive definite"):
        matrix.solve(torch.ones(2), 0.5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("k", [1, 5, 28])
def test_top_eigenpairs(task, kind, k):
    has_zeros = kind == "empirical_fisher" and k > 11
    with pytest.warns(fgrad.FgradWarning, match="17 of the 28") if has_zeros else contextlib.nullcontext():
        found, expected = task.matrix(kind).top_eigenpairs(k), task.dense(kind)
    vectors = flat(found.vectors, 1)
    assert_close(found.values, torch.linalg.eigvalsh(expected).flip(0)[:k], 1e-7)
    assert_close(vectors @ expected, found.values[:, None] * vectors, 1e-6)
    assert_close(vectors @ vectors.T, torch.eye(k))


def test_eigenpairs_across_restarts_and_repeated_values():
    scales = torch.cat([torch.full((3,), 2.0), torch.linspace(0, 1.9, 297)])
    matrix = curvature.hessian(lambda w, x: (x * w.square()).sum() / 2, torch.ones(300), scales[None])
    assert_close(matrix.top_eigenpairs(4, tolerance=1e-6).values, torch.tensor([2, 2, 2, 1.9]), 1e-8)
    with pytest.warns(fgrad.FgradWarning, match="did not converge"):
        matrix.top_eigenpairs(4, iterations=2)


def test_one_dominant_eigenvalue_does_not_pass_the_others():
    def loss(w, x):
        return F.mse_loss(x @ w, x[:, 1])

    x, w = torch.randn(200, 80) * torch.linspace(1, 3, 80), torch.zeros(80)
    x[:, 0] *= 100
    values, vectors = torch.linalg.eigh(x.T @ x / 100)
    found = curvature.hessian(loss, w.float(), x.float()).top_eigenpairs(3)
    assert_close(found.values / values.flip(0)[:3], torch.ones(3), 1e-4)

    top, g = vectors[:, -5:], -2 * x[:, 1:2] * x
    inverse = torch.eye(80) + (top * (1 / (values[-5:] + 1) - 1)) @ top.T
    fitted = fgrad.influence.fit(loss, w.float(), x.float(), method="arnoldi", rank=5, damping=1.0)
    assert_close(fitted.scores(x[:3].float()), g[:3] @ inverse @ g.T / 200, 1e-2)

    x[:, 0] *= 100
    with pytest.warns(fgrad.FgradWarning, match="Rounding leaves 2 of the 3.*use float64"):
        curvature.hessian(loss, w.float(), x.float()).top_eigenpairs(3)
    found = curvature.hessian(loss, w, x).top_eigenpairs(3, tolerance=1e-6)
    assert_close(found.values / torch.linalg.eigvalsh(x.T @ x / 100).flip(0)[:3], torch.ones(3), 1e-6)


def test_scipy_view(task):
    view, expected = task.matrix("ggn").as_scipy(), task.dense("ggn").numpy()
    np.testing.assert_allclose(view @ np.eye(28)[:, :3], expected[:, :3], atol=1e-12)
    top = scipy.sparse.linalg.eigsh(view, 1, return_eigenvectors=False, v0=np.ones(28))
    np.testing.assert_allclose(top, np.linalg.eigvalsh(expected)[-1:])


def test_a_time_major_lstm_with_attention():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.attention = nn.LSTM(1, 2), nn.MultiheadAttention(2, 1)

        def forward(self, x):
            h = self.lstm(x)[0]
            return self.attention(h, h, h, need_weights=False)[0]

    model, data = Model(), (torch.randn(3, 4, 1), torch.randn(3, 4, 2))
    chosen = ["lstm.weight_hh_l0", "attention.in_proj_weight"]
    loss, params = functional(model, lambda forward, x, y: F.mse_loss(forward(x), y), chosen)
    outputs, _ = functional(model, lambda forward, x, y: forward(x), chosen)
    expected = dense_ggn(outputs, lambda o, x, y: F.mse_loss(o, y), params, data, in_axes=1)
    matrix = curvature.ggn(loss, params, data, in_axes=1)
    assert_close(matrix.dense(), expected)
    assert_close(flat(matrix(params)), expected @ flat(params))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = dense_hessian(loss, params, data, in_axes=1)
    assert_close(curvature.hessian(loss, params, data, in_axes=1).dense(), expected)


def test_bad_input(task):
    matrix = task.matrix("hessian")
    with pytest.raises(ValueError, match=r'"b1", where the parameter has shape \(4,\)'):
        matrix(task.params | {"b1": torch.ones(5)})
    with pytest.raises(ValueError, match="damping must be a number, zero or more"):
        matrix.solve(task.params, -1.0)
    with pytest.raises(ValueError, match="29 eigenpairs"):
        matrix.top_eigenpairs(29)
    with pytest.raises(ValueError, match="no Kronecker factors"):
        matrix.ekfac()
    with pytest.raises(TypeError, match="view_as_real"):
        curvature.hessian(
            lambda w, x: (x * w).abs().sum(), torch.ones(1, dtype=torch.complex128), torch.ones(2)
        )
    with pytest.raises(MemoryError, match="dense"):
        curvature.hessian(lambda w, x: (x * w).sum(), torch.ones(10**6), torch.ones(2)).dense()
    with pytest.raises(FloatingPointError, match="second derivatives"):
        curvature.hessian(lambda w, x: (x * w.pow(1.5)).sum(), torch.zeros(1), torch.ones(2)).dense()
