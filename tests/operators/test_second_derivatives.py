"""Backward passes that are differentiated at a zero cotangent, or that fail only after the forward pass."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.functional import hessian, jacobian

import fgrad
from fgrad._kernels.cumulative import logcumsumexp

pytestmark = pytest.mark.usefixtures("float64")
MAY_LOOP = pytest.mark.filterwarnings("ignore:per_example_grad ran the plain loop")


class InLogSpace(torch.autograd.Function):
    """`exp`, with a backward that is linear but has a derivative of zero at zero."""

    @staticmethod
    def forward(ctx, z):
        ctx.save_for_backward(z)
        return z.exp()

    @staticmethod
    def backward(ctx, g):
        return g.sign() * (g.abs().clamp(min=1e-200).log() + ctx.saved_tensors[0]).exp()


class MappedInLogSpace(InLogSpace):
    generate_vmap_rule = True
    forward = staticmethod(lambda z: z.exp())
    setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))


@pytest.mark.parametrize("length", [1, 2, 5, 8, 9])
@pytest.mark.parametrize("spread", [1, 500])
def test_logcumsumexp_in_plain_operations(length, spread):
    def formula(x):
        return torch.stack([x[:, : n + 1].logsumexp(1) for n in range(length)], 1)

    x, ours = spread * torch.randn(2, length), functools.partial(logcumsumexp, dim=-1)
    assert torch.equal(ours(x), x.logcumsumexp(-1))
    torch.testing.assert_close(jacobian(ours, x), jacobian(formula, x))
    torch.testing.assert_close(*(hessian(lambda x, f=f: f(x).sin().sum(), x) for f in (ours, formula)))


def test_logcumsumexp_past_masked_entries():
    x = torch.tensor([-math.inf, -math.inf, -900.0, -math.inf, -901.0])
    want = torch.zeros(5, 5)
    want[2::2, 2::2] = hessian(lambda x: x.logsumexp(0), x[2::2])
    torch.testing.assert_close(fgrad.hessian(lambda x: x.logcumsumexp(0)[2:].sum())(x), want)


def test_hessian_at_a_perfect_fit():
    x = torch.randn(4)
    slopes, y = jacobian(lambda x: x.logcumsumexp(0), x), x.logcumsumexp(0)
    found = fgrad.hessian(lambda x: (torch.logcumsumexp(x, 0) - y).square().sum() / 2)(x)
    torch.testing.assert_close(found, slopes.T @ slopes)


@pytest.mark.parametrize("f", [lambda x: x.logcumsumexp(0)[:3], InLogSpace.apply], ids=["torch", "custom"])
def test_tangents_by_reverse_mode(f):
    @fgrad.custom_vjp
    def wrapped(x):
        return f(x)

    wrapped.defvjp(lambda x: (f(x), x), lambda x, g: fgrad.vjp(f, x)[1](g))
    x, v = torch.randn(2, 5)
    want = jacobian(f, x) @ v
    torch.testing.assert_close(fgrad.linearize(f, x)[1](v), want)
    torch.testing.assert_close(fgrad.jvp(f, (x,), (v,))[1], want)
    torch.testing.assert_close(fgrad.jvp(wrapped, (x,), (v,))[1], want)


def curvature_problem(layer):
    w, x, y = torch.randn(3, 2), torch.randn(5, 2), torch.randint(3, (5,))

    def predict(w, x):
        return layer(x @ w.T)

    def loss(w, x, y):
        return F.cross_entropy(predict(w, x), y) + w.pow(4).sum()

    slopes, logits = jacobian(lambda w: predict(w, x), w).view(15, 6), predict(w, x)
    inner = hessian(lambda z: F.cross_entropy(z, y), logits).view(15, 15)
    return loss, w, (x, y), slopes.T @ inner @ slopes + (12 * w.square()).flatten().diag()


def as_matrix(curvature):
    return curvature(torch.eye(6).view(6, 3, 2)).view(6, 6)


@pytest.mark.parametrize(
    "layer",
    [
        lambda z: z.flip(1).logcumsumexp(1),
        pytest.param(
            lambda z: z.tanh().to_sparse().to_dense(), marks=[MAY_LOOP] * (torch.__version__ < (2, 14))
        ),
    ],
    ids=["scan", "sparse"],
)
def test_gauss_newton_products(layer):
    loss, w, data, want = curvature_problem(layer)
    torch.testing.assert_close(as_matrix(fgrad.curvature.ggn(loss, w, data, batch_size=3)), want)


BY_COLUMNS = {
    "kink at zero": lambda z: InLogSpace.apply(z),
    "bound beforehand": InLogSpace.apply,
    "bound, with a rule for vmap": MappedInLogSpace.apply,
    "infinite second derivative": lambda z: z + (z - z.detach()).abs().pow(1.5),
    "no second derivative": lambda z: z * F.multi_margin_loss(z, z.argmin(1), reduction="none")[:, None],
}


@MAY_LOOP
@pytest.mark.parametrize("name", BY_COLUMNS)
def test_gauss_newton_products_need_only_first_derivatives(name):
    loss, w, data, want = curvature_problem(BY_COLUMNS[name])
    with pytest.warns(fgrad.FgradWarning, match="3 gradients of each example"):
        found = as_matrix(fgrad.curvature.ggn(loss, w, data, batch_size=3))
    torch.testing.assert_close(found, want)


def test_hessian_products_of_a_backward_that_fails_under_vmap():
    loss, w, data, _ = curvature_problem(lambda z: z.sin().to_sparse().to_dense())
    want = hessian(lambda w: loss(w, *data), w).view(6, 6)
    torch.testing.assert_close(as_matrix(fgrad.curvature.hessian(loss, w, data)), want)


def test_tangent_of_cholesky_inverse():
    """torch's forward rule is wrong."""
    factor, v = torch.randn(4, 4).tril() + 4 * torch.eye(4), torch.randn(4, 4).tril()
    want = fgrad.jvp(lambda a: torch.linalg.inv(a @ a.T), (factor,), (v,))[1]
    torch.testing.assert_close(fgrad.jvp(torch.cholesky_inverse, (factor,), (v,))[1], want)
